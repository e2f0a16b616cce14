"""fx similar"""

from collections.abc import Sequence
from pathlib import Path

from fx.cli.common import parse_workflow_arguments, print_info
from fx.workflows.similarity import find_similar

_MAX_LINES = 100  # printed when --out has the full results


def main(arguments: Sequence[str]) -> None:
    types = {"query": Sequence[str], "out": Path | None, "model": Path | None}
    kwargs = parse_workflow_arguments("similar", arguments, find_similar, types)
    matches, out = find_similar(**kwargs), kwargs.get("out")
    print_info(f"{matches.format_summary(_MAX_LINES)}\n\nSaved {out}" if out else str(matches))

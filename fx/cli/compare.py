"""fx compare"""

from collections.abc import Sequence
from pathlib import Path

from fx.cli.common import parse_workflow_arguments, print_info
from fx.workflows.comparison import compare_methods


def main(arguments: Sequence[str]) -> None:
    types = {"out": Path, "group": str | None}
    options = parse_workflow_arguments("compare", arguments, compare_methods, types)
    comparison = compare_methods(**options)
    print_info(f"{comparison}\nSaved {options['out']}")
    if comparison.command is not None:
        action = "Embed with" if "weights" in options else "Fit it with"
        print_info(f"{action}: {comparison.command}")

"""fx drift"""

from collections.abc import Sequence
from pathlib import Path

from fx.cli.common import parse_workflow_arguments, print_info
from fx.workflows.drift import detect_drift


def main(arguments: Sequence[str]) -> None:
    types = {"reference": str, "current": str, "out": Path | None, "model": Path | None}
    kwargs = parse_workflow_arguments("drift", arguments, detect_drift, types)
    report, out = detect_drift(**kwargs), kwargs.get("out")
    print_info(f"{report}\nSaved {out}" if out else str(report))

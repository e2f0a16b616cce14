"""fx inspect"""

from collections.abc import Sequence
from pathlib import Path

from fx.cli.common import parse_workflow_arguments, print_info
from fx.workflows.inspection import FILE_NAMES, inspect_dataset


def main(arguments: Sequence[str]) -> None:
    types = {"out": Path, "model": Path | None}
    kwargs = parse_workflow_arguments("inspect", arguments, inspect_dataset, types)
    print_info(f"{inspect_dataset(**kwargs)}\nSaved {', '.join(FILE_NAMES)} in {kwargs['out']}")

"""fx select"""

from collections.abc import Sequence
from pathlib import Path

from fx.cli.common import get_method_options, parse_workflow_arguments, print_info
from fx.selection.chain import ChainSelector
from fx.workflows.selection import FILE_NAMES, select_features


def main(arguments: Sequence[str]) -> None:
    options = get_method_options(ChainSelector)
    kwargs = parse_workflow_arguments(
        "select", arguments, select_features, {"out": Path, "group": str | None}, method=options
    )
    selection, out = select_features(**kwargs), kwargs["out"]
    print_info(f"{selection}\n{selection.format_width_summary()}")
    print_info(f"Saved {', '.join(FILE_NAMES)} in {out}")
    print_info(f"Apply it to new rows with: {selection.format_command(out)}")

"""fx classify"""

from collections.abc import Sequence
from pathlib import Path

from fx.cli.common import parse_workflow_arguments, print_info
from fx.workflows.classification import classify_images


def main(arguments: Sequence[str]) -> None:
    types = {"out": Path | None, "model": Path | None}
    kwargs = parse_workflow_arguments("classify", arguments, classify_images, types)
    result, out = classify_images(**kwargs), kwargs.get("out")
    print_info(f"{result}\nSaved {out}" if out else f"{result}\nTo save the labels, add --out FILE")

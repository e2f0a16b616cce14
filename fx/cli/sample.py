"""fx sample"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fx.cli.common import READ_OPTIONS, print_info
from fx.cli.options import get_options, parse_arguments
from fx.formatting import pluralize
from fx.workflows.sampling import select_samples


def main(arguments: Sequence[str]) -> None:
    types = {"data": str, "labeled": Sequence[str] | None, "out": Path, "model": Path | None}
    options = get_options(select_samples, ["options"], types)
    count_option = replace(options.pop("n_samples"), name="n", is_positional=False)
    sections = {"": {"n": count_option, **options}, "reading": READ_OPTIONS}
    kwargs = parse_arguments("sample", arguments, select_samples, **sections)
    indices = select_samples(n_samples=kwargs.pop("n"), **kwargs)
    print_info(f"Saved {pluralize(len(indices), 'row')} to label in {kwargs['out']}")

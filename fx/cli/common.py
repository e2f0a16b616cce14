"""Helpers shared by the commands: parsing options and printing."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fx.cli.console import print_line
from fx.cli.options import Command, Option, Options, get_options, parse_arguments, pop_options
from fx.io.options import ReadOptions
from fx.runtime.distributed import get_rank

READ_OPTIONS = get_options(ReadOptions, exclude=["sample_weight"])  # Few commands take weights.


def get_method_options(method: type) -> dict[str, Option]:
    return get_options(method, exclude=["groups", *READ_OPTIONS])


def run_command(
    name: str,
    arguments: Sequence[str],
    command: Callable[..., None],
    method: type | None = None,
    **extra_kwargs: Any,
) -> None:
    """Call `command` with its parsed options, `read_options` and the `parameters` of `method`."""
    groups = {"method": get_method_options(method)} if method else {}
    options = parse_arguments(name, arguments, command, **groups, reading=READ_OPTIONS)
    kwargs: dict[str, Any] = {"read_options": ReadOptions(**pop_options(options, READ_OPTIONS))}
    if method:
        kwargs["parameters"] = pop_options(options, groups["method"])
    command(**options, **kwargs, **extra_kwargs)


def parse_workflow_arguments(
    name: str,
    arguments: Sequence[str],
    function: Command,
    types: Mapping[str, object],
    **groups: Options,
) -> dict[str, Any]:
    """Return the keywords for `function`. `types` narrow its parameters to files and strings."""
    options = get_options(function, ["target", "options"], {"data": str, **types})
    sections = {"": options, **groups, "reading": READ_OPTIONS}
    return parse_arguments(name, arguments, function, **sections)


def print_info(message: str) -> None:
    if get_rank() == 0:
        print_line(message, sys.stdout)

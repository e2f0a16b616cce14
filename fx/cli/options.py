"""Command-line options and YAML keys, derived from a signature and its docstring."""

import argparse
import inspect
import re
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_args, get_origin, get_type_hints

import yaml
from pydantic import TypeAdapter

from fx.core.parameters import make_validator, validate_parameter
from fx.exceptions import FxError
from fx.formatting import format_suggestion

# Selectors use n_features. A command with only one of the two names accepts both.
_ALIASES = {"n_components": "n_features", "n_features": "n_components"}
_INJECTED_NAMES = ("read_options", "parameters", "method_class")  # passed by `run_command`

type Command = Callable[..., object]
type Options = dict[str, Option]


@dataclass(frozen=True)
class Option:
    name: str
    validator: TypeAdapter[object]
    types: set[object]
    default: object
    help: str
    is_positional: bool

    @property
    def flag(self) -> str:
        return ("--" if len(self.name) > 1 else "-") + self.name.replace("_", "-")

    def parse_value(self, value: object, label: str) -> object:
        if Sequence in self.types and value is not None and not self.is_positional:
            tokens = value if isinstance(value, list) else [value]
            value = [*map(str, tokens)]
            if self.types.isdisjoint((str, Path)):  # Names and paths may contain commas.
                value = [part for token in value for part in token.split(",")]
        if {int, float} <= self.types and re.fullmatch(r"\d+\.\d*", str(value)):
            value = float(str(value))  # Otherwise the fraction 1.0 would become the count 1.
        try:
            return validate_parameter(label, value, self.validator, parse=True)
        except FxError:
            if type(None) in self.types and str(value).strip("[']").lower() in ("none", "null"):
                return None
            raise


def _collect_types(hint: object) -> set[object]:
    if get_origin(hint) is Annotated:
        return _collect_types(get_args(hint)[0])
    return {get_origin(hint) or hint}.union(*(_collect_types(part) for part in get_args(hint)))


def get_options(
    definition: Command, exclude: Collection[str] = (), types: Mapping[str, object] = {}
) -> Options:
    """Return the options of a class or a function. Only a function has positional ones.

    `types` replace annotations, and make an option required unless they allow None. A help text
    ends before any sentence that starts with "In Python".
    """
    is_class = isinstance(definition, type)
    function = definition.__init__ if is_class else definition  # type: ignore[misc]
    args_section = (inspect.getdoc(definition) or "").partition("Args:")[2]
    help_texts = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", args_section, re.MULTILINE))
    hints, options = {**get_type_hints(function, include_extras=True), **types}, {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in hints and name not in exclude:
            hint_types = _collect_types(hints[name])
            is_required = name in types and type(None) not in hint_types
            default = parameter.empty if is_required else parameter.default
            help_text = " ".join(help_texts.get(name, "").split()).partition(" In Python")[0]
            is_positional = not is_class and parameter.kind is not parameter.KEYWORD_ONLY
            is_positional &= not types or parameter.default is parameter.empty
            validator = make_validator(hints[name])
            options[name] = Option(name, validator, hint_types, default, help_text, is_positional)
    return options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FxError(f"{message}; see '{self.prog} --help'")


def _build_parser(
    name: str, command: Command, groups: dict[str, Options], *, is_lenient: bool = False
) -> tuple[_Parser, Options]:
    summary = (inspect.getdoc(command) or "").partition("Args:")[0]
    parser = _Parser(f"fx {name}", description=summary, allow_abbrev=False, add_help=not is_lenient)
    sections = groups if "" in groups else {"": get_options(command, _INJECTED_NAMES), **groups}
    registry = dict(ChainMap(*sections.values()))
    for title, options in sections.items():
        group = parser.add_argument_group(title) if title else parser
        for option in (option for key, option in options.items() if registry[key] is option):
            alias = _ALIASES.get(option.name)
            flags = [] if alias is None or alias in registry else ["--" + alias.replace("_", "-")]
            _add_option(group, replace(option, default=None) if is_lenient else option, flags)
    metavars = " ".join(o.name.upper() for o in sections[""].values() if o.is_positional)
    parser.usage = f"fx {name} {metavars} [options]"
    return parser, registry


def find_first_positional(
    name: str, arguments: Sequence[str], command: Command, **groups: Options
) -> str | None:
    """Return the command's first positional argument, if any, without validating the others."""
    parser, _ = _build_parser(name, command, groups, is_lenient=True)
    parsed_args = vars(parser.parse_known_intermixed_args(arguments)[0])
    return parsed_args[next(iter(get_options(command, _INJECTED_NAMES)))]


def parse_arguments(
    name: str, arguments: Sequence[str], command: Command, **groups: Options
) -> dict[str, Any]:
    """Return the values given in `arguments` for the options of `command` and of `groups`."""
    parser, options = _build_parser(name, command, groups)
    namespace, extras = parser.parse_known_intermixed_args(arguments)
    if flag := next((token.partition("=")[0] for token in extras if token.startswith("--")), None):
        flags = [option.flag for option in options.values()]
        raise FxError(f"fx {name} has no option {flag}{format_suggestion(flag, flags)}")
    if extras:
        parser.error(f"unrecognized arguments: {' '.join(extras)}")
    pairs = [(options[key], value) for key, value in vars(namespace).items() if value is not None]
    return {option.name: option.parse_value(value, option.flag) for option, value in pairs}


def _add_option(group: Any, option: Option, aliases: list[str]) -> None:
    is_required = option.default is inspect.Parameter.empty
    has_default = not is_required and option.default not in (None, (), False)
    help_text = option.help + (f" (default: {option.default})" if has_default else "")
    kwargs: dict[str, Any] = {"help": help_text.replace("%", "%%")}
    if option.is_positional:
        nargs = "+" if Sequence in option.types else None if is_required else "?"
        group.add_argument(option.name, metavar=option.name.upper(), nargs=nargs, **kwargs)
    elif bool in option.types and int not in option.types:
        group.add_argument(option.flag, action=argparse.BooleanOptionalAction, **kwargs)
    elif Sequence in option.types:
        group.add_argument(option.flag, nargs="+", action="extend", metavar="X", **kwargs)
    else:
        group.add_argument(option.flag, *aliases, required=is_required, metavar="X", **kwargs)


def read_config(path: Path, options: Options) -> dict[str, Any]:
    """Read option values from a YAML file whose keys are the option names."""
    try:
        document = yaml.safe_load(path.read_bytes()) or {}
    except (yaml.YAMLError, ValueError) as error:  # An invalid date raises ValueError.
        raise FxError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(document, dict):
        raise FxError(f"{path} should contain lines of the form 'name: value'")
    config = {}
    for key, value in document.items():
        name = str(key).replace("-", "_")
        if name not in options:
            raise FxError(f"{path} has an unknown key {key!r}{format_suggestion(name, options)}")
        config[name] = options[name].parse_value(value, f"{path}: {key}")
    return config


def pop_options[T](values: dict[str, T], options: Collection[str]) -> dict[str, T]:
    return {name: values.pop(name) for name in list(values) if name in options}

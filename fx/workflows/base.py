"""Argument handling and the result interface that the workflows share."""

import os
import shlex
from collections.abc import Callable, Collection
from dataclasses import asdict, fields, replace
from typing import get_type_hints

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fx.core.batch import Batch
from fx.core.parameters import make_validator, validate_parameter
from fx.core.source import Source, as_source
from fx.exceptions import FxError
from fx.formatting import format_suggestion
from fx.io.discovery import Location
from fx.io.frames import convert_file_table, convert_to_pandas
from fx.io.items import SUFFIXES
from fx.io.options import ReadOptions
from fx.io.paths import escape_file_name, get_suffix
from fx.runtime.files import PathLike
from fx.typing import DataLike, JsonDict

type Data = PathLike | DataLike | Result
type TargetLike = str | ArrayLike | None


class Result:
    """The result of a workflow. It prints as a summary, and a notebook shows it as a page."""

    def format_summary(self) -> str:
        raise NotImplementedError

    def to_html(self) -> str:
        raise NotImplementedError

    def to_source(self) -> Source:
        raise FxError(f"a {type(self).__name__} is not data: pass one of its data frames")

    def __repr__(self) -> str:
        return self.format_summary()

    def _repr_html_(self) -> str:
        from fx.viz.pages import format_iframe

        return format_iframe(self.to_html())


def resolve_arguments(
    data: Data, target: TargetLike, options: JsonDict, other_names: Collection[str] = ()
) -> tuple[Location, ReadOptions]:
    """Resolve `data`, and remove the read options from `options`, which may keep `other_names`."""
    read_keys = [field.name for field in fields(ReadOptions)]
    for name in options.keys() - {*read_keys, *other_names}:
        hint = format_suggestion(name, [*read_keys, *other_names])
        raise FxError(f"there is no option {name!r}{hint}")
    kwargs = {name: options.pop(name) for name in read_keys if name in options}
    labels = None if isinstance(target, str) else target
    kwargs["target"] = target if isinstance(target, str) else None
    data = data.to_source() if isinstance(data, Result) else data
    if isinstance(data, str | os.PathLike | Source):
        if labels is not None:
            raise FxError("target should be a column name, unless data is an array or a data frame")
        return Location(data), ReadOptions(**kwargs)
    if (table := convert_file_table(data)) is not None and labels is None:
        return Location(table), ReadOptions(**kwargs)
    dataset = convert_to_pandas(data)
    elements = dataset if isinstance(dataset, list | tuple | pd.Series | np.ndarray) else ()
    if isinstance(first_element := next(iter(elements), None), str | os.PathLike):
        is_paths = any(get_suffix(str(first_element)) in suffixes for suffixes in SUFFIXES.values())
        dataset = pd.DataFrame(
            {"path": [*map(str, elements)]} if is_paths else {"text": list(elements)}
        )
        kwargs |= {} if is_paths else {"text": "text"}
    if not isinstance(dataset, pd.DataFrame):
        if isinstance(target, str):
            raise FxError(f"an array has no column {target!r}: pass the labels as target")
        return Location(as_source(dataset, labels).collect()), ReadOptions(**kwargs)
    if labels is not None:
        kwargs["target"] = str(getattr(labels, "name", None) or "label")
        dataset = _add_labels(dataset, kwargs["target"], labels, "target")
    return Location(dataset), ReadOptions(**kwargs)


def resolve_group(
    location: Location, options: ReadOptions, group: TargetLike
) -> tuple[Location, ReadOptions, str | None]:
    """Make `group`, a column name or a label for each row, an identifier, and return its name."""
    if group is None:
        return location, options, None
    data = location.data
    if isinstance(group, str):
        name = group
        if name in (*options.keep, *options.categorical, *options.drop, options.text):
            raise FxError(f"the group column {name!r} cannot be in keep, categorical, drop or text")
    elif isinstance(data, pd.DataFrame):
        name = str(getattr(group, "name", None) or "group")
        location = Location(_add_labels(data, name, group, "group"))
    elif isinstance(data, Batch):
        name = "group"
        frame = _add_labels(pd.DataFrame(index=range(len(data))), name, group, "group")
        location = Location(replace(data, ids={name: frame[name].to_numpy()}))
    else:
        raise FxError("group should be a column name, unless data is an array or a data frame")
    if not isinstance(data, Source | Batch) and name not in options.id:
        options = replace(options, id=[*options.id, name])
    return location, options, name


def _add_labels(frame: pd.DataFrame, name: str, labels: ArrayLike, parameter: str) -> pd.DataFrame:
    column = np.asarray(labels)
    if name in frame or column.shape[:1] != (len(frame),):
        raise FxError(f"{parameter} should be a column name, or {len(frame):,} labels not in data")
    return frame.assign(**{name: column})


def validate_arguments(function: Callable[..., object], **arguments: object) -> None:
    """Raise FxError if one of `arguments` does not match its annotation in `function`."""
    hints = get_type_hints(function, include_extras=True)
    for name, value in arguments.items():
        validate_parameter(name, value, make_validator(hints[name]))


def format_command(
    *args: object, read_options: ReadOptions | None = None, **options: object
) -> str:
    """Return an fx shell command with `options` and the non-default `read_options`."""
    read_kwargs = asdict(read_options or ReadOptions())
    overrides = {k: v for k, v in read_kwargs.items() if v not in (getattr(ReadOptions, k), [])}
    tokens = ["fx", *map(str, args)]
    for name, value in {**overrides, **options}.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            tokens += [f"--{flag}"] if value else [f"--no-{flag}"] * (name == "header")
            continue
        for item in value if isinstance(value, list | tuple) else [value]:
            # A value that starts with a dash would be parsed as an option.
            has_dash = str(item).startswith("-")
            tokens += [f"--{flag}={item}"] if has_dash else [f"--{flag}", str(item)]
    return escape_file_name(shlex.join(tokens))

"""The columns that accompany items: their types, class names, and a directory's metadata table."""

import ast
import json
import posixpath
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fx.core.batch import Batch
from fx.core.schema import TargetKind
from fx.formatting import format_label, format_list
from fx.io.item_columns import RESERVED_COLUMNS, escape_column_name
from fx.io.options import ReadOptions
from fx.io.tables.reader import TableReader
from fx.io.tables.table import Table
from fx.typing import JsonDict

METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


def is_file_dtype(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is binary, or Hugging Face's struct of `bytes` and `path`."""
    if pa.types.is_struct(dtype):
        return "bytes" in dtype.names and dtype.field("bytes").type in (*_BINARY_TYPES, pa.null())
    return dtype in _BINARY_TYPES


def has_bytes(dtype: pa.DataType) -> bool:
    """Return whether `dtype` holds files at any depth. Outputs omit such columns."""
    return is_file_dtype(dtype) or any(
        has_bytes(dtype.field(i).type) for i in range(dtype.num_fields)
    )


def _read_features(schema: pa.Schema) -> dict[str, JsonDict]:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {k: v for k, v in features.items() if isinstance(v, dict) and k in schema.names}
    return {}


def get_features(schema: pa.Schema) -> dict[str, str | None]:
    """Return each column's Hugging Face feature type, such as Image or ClassLabel."""
    return {name: feature.get("_type") for name, feature in _read_features(schema).items()}


def decode_class_labels(table: pa.Table) -> pa.Table:
    """Replace the indices in Hugging Face's `ClassLabel` columns with names. -1 means no label."""
    for name, feature in _read_features(table.schema).items():
        if feature.get("_type") == "ClassLabel" and pa.types.is_integer(table[name].type):
            names = pa.array(map(str, feature.get("names") or ()), pa.string())
            indices = pc.if_else(pc.less(table[name], 0), None, table[name])
            if (pc.max(indices).as_py() or 0) < len(names):
                table = table.set_column(table.column_names.index(name), name, names.take(indices))
    return table


def restore_type(strings: pa.Array, dtype: pa.DataType | None) -> pa.Array:
    """Invert the reader's conversion of a `dtype` column to `strings`, if all cells allow it."""
    if dtype is None or pa.types.is_dictionary(dtype):
        return strings
    with suppress(pa.ArrowException, ValueError, SyntaxError, TypeError):
        if pa.types.is_nested(dtype):
            return pa.array(
                [text and ast.literal_eval(text) for text in strings.to_pylist()], dtype
            )
        if pa.types.is_duration(dtype):
            return strings.cast(pa.int64()).cast(dtype)
        if pa.types.is_time(dtype):
            times = pa.array([text and f"1970-01-01 {text}" for text in strings.to_pylist()])
            return times.cast(pa.timestamp(dtype.unit)).cast(dtype)
        return strings.cast(dtype)
    return strings


@dataclass
class StringColumns:
    """A table's `columns` as strings, with its target as `label`, and their original `types`."""

    columns: dict[str, np.ndarray] = field(default_factory=dict)
    types: dict[str, pa.DataType] = field(default_factory=dict)
    target_kind: TargetKind = "classes"
    row_numbers: Sequence[int] = ()
    missing_names: Sequence[str] = ()  # files that a metadata table lists, and that do not exist


def read_as_strings(table: Table, item_column: str, *reserved_names: str) -> StringColumns:
    """Read all of `table`. Column names that an output reserves get a suffix."""
    roles = table.assign_roles([], [])
    if roles.target is not None and table.names[roles.target] == item_column:
        roles.target = None
    roles.is_target_numeric = roles.target_kind == "quantity"
    batch: Batch = TableReader(table, roles).make_source().collect()
    target = None if roles.target is None else table.names[roles.target]
    labels = np.full(len(batch), None) if batch.labels is None else batch.labels
    if roles.is_target_numeric:  # independent of the decimal separator
        labels = np.array([None if np.isnan(x) else format_label(float(x)) for x in labels], object)
    reserved_names = (*RESERVED_COLUMNS, *reserved_names)
    names = {
        n: "label" if n == target else escape_column_name(n, reserved_names) for n in batch.ids
    }
    columns = {names[name]: cells for name, cells in batch.ids.items() if name != target}
    types = {names[name]: dtype for name, dtype in get_column_types(table).items() if name in names}
    row_numbers = np.asarray(range(len(batch)) if batch.numbers is None else batch.numbers).tolist()
    kind = roles.target_kind or "classes"
    return StringColumns({"label": labels} | columns, types, kind, row_numbers)


def get_column_types(table: Table) -> dict[str, pa.DataType]:
    """Return the type of each column on which all files of a typed format agree."""
    types = [set(zip(file.names, file.types or (), strict=False)) for file in table.files]
    types_by_name = dict(set.intersection(*types))
    return {name: dtype for name, dtype in types_by_name.items() if dtype != pa.null()}


def join_metadata(
    paths: Sequence[str], tables: Mapping[str, Path], options: ReadOptions
) -> StringColumns:
    """Return the rows of `tables` for `paths`. Each table's `file_name` is relative to its name.

    A table without that column is not about the files, and is ignored.
    """
    joined, indices = StringColumns(), {path: index for index, path in enumerate(paths)}
    missing_names: list[str] = []
    for table_name, path in tables.items():
        table = Table.from_paths([path], replace(options, drop=(), text=None), as_text=False)
        if table.files[0].is_prose:  # A single column of names has no separator.
            table = Table.from_paths([path], replace(table.options, header=True))
        if not (key_indices := table.match_columns(["file_name"])):
            continue
        if options.target is None and (label_indices := table.match_columns(["label"])):
            table.options = replace(table.options, target=table.names[label_indices[0]])
        rows = read_as_strings(table, key := table.names[key_indices[0]], "path")
        directory, repeated_names = posixpath.dirname(table_name), []
        row_by_index: dict[int, int] = {}
        for row, cell in enumerate(rows.columns.pop(key)):
            name = posixpath.join(directory, (cell or "").strip().replace("\\", "/"))
            if (index := indices.get(posixpath.normpath(name))) is None:
                missing_names.append(name)
            elif row_by_index.setdefault(index, row) != row:
                repeated_names.append(name)
        if repeated_names:
            names_text = format_list([*dict.fromkeys(repeated_names)], 5)
            warnings.warn(
                f"{path} has several rows for {names_text}: the first is used", stacklevel=1
            )
        if not any(rows.columns["label"]):
            del rows.columns["label"]
        for name, cells in rows.columns.items():
            column = joined.columns.setdefault(name, np.full(len(paths), None))
            column[[*row_by_index]] = cells[[*row_by_index.values()]]
        joined.types |= rows.types
        joined.target_kind = rows.target_kind
    return replace(joined, missing_names=missing_names)

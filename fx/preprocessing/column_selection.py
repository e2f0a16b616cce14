"""The kind of each column of a `TablePreparation`'s input."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from fx.core.batch import Batch
from fx.core.layout import find_columns, normalize_name
from fx.core.schema import ENCODABLE_KINDS, ColumnKind, Dialect, Schema
from fx.core.source import Source
from fx.io.tables.cells import nullify_na_values
from fx.io.tables.column_types import SHARED_IDENTIFIER, infer_encodable_kind, is_date_name
from fx.io.tables.dataframes import convert_to_strings, inspect_frame
from fx.io.tables.table import SAMPLE_ROWS

ENCODED_KINDS: dict[str, ColumnKind] = {kind: kind for kind in ENCODABLE_KINDS} | {
    SHARED_IDENTIFIER: "category"
}
"""The kind of a passthrough column that the full preset encodes, by its exclusion reason."""


@dataclass
class ColumnKinds:
    """The columns that are not numbers. Free text with repeated values is also a category."""

    categories: list[str] = field(default_factory=list)
    encoded: dict[str, ColumnKind] = field(default_factory=dict)  # dates and free text
    drop_reasons: dict[str, str] = field(default_factory=dict)
    dialect: Dialect | None = None  # of a data frame's numeric strings


def classify_columns(
    source: Source,
    names: list[str],
    keep: Sequence[str],
    encodable_kinds: Collection[str],
    max_categories: int,
) -> ColumnKinds:
    """Classify the columns `names` by their first rows. Only `encodable_kinds` are encoded."""
    if not isinstance(source.head.values, pd.DataFrame):
        return ColumnKinds()
    frame = source.head.values.iloc[:SAMPLE_ROWS].set_axis(names, axis=1)
    dtypes = dict(zip(names, frame.dtypes.tolist(), strict=True))
    typed_names = {name for name, t in dtypes.items() if t.kind == "b" or t == "category"}
    kinds = ColumnKinds([name for name, dtype in dtypes.items() if dtype.kind not in "fiu"])
    reasons = {n: r for n, r in source.schema.exclusion_reasons.items() if n in dtypes}
    if not source.schema.is_inferred:
        keep_names = {names[i] for i in find_columns([*keep], names, source.head.source_name)}
        candidates = names if source.schema.kinds else kinds.categories
        candidates = [name for name in candidates if name not in typed_names]
        numeric_names, reasons, kinds.dialect = inspect_frame(frame[candidates], keep_names)
        kinds.categories = [name for name in kinds.categories if name not in numeric_names]
    if SHARED_IDENTIFIER in encodable_kinds:  # It is a category.
        reasons = {name: reason for name, reason in reasons.items() if reason != SHARED_IDENTIFIER}
    kinds.encoded = {
        n: k for n, r in reasons.items() for k in ENCODABLE_KINDS if r == k and k in encodable_kinds
    }
    kinds.drop_reasons = {name: r for name, r in reasons.items() if name not in kinds.encoded}
    kinds.categories = [name for name in kinds.categories if name not in reasons]
    for name in names if encodable_kinds else ():
        is_category = name in kinds.categories
        if name in reasons or name in typed_names or not (is_category or is_date_name(name)):
            continue
        texts = nullify_na_values(convert_to_strings(frame[name].drop_duplicates())).drop_null()
        kind = infer_encodable_kind(name, texts)
        if kind and kind in encodable_kinds and (kind == "date" or len(texts) > max_categories):
            kinds.encoded[name] = kind
    kinds.categories = [name for name in kinds.categories if kinds.encoded.get(name) != "date"]
    return kinds


def list_passthrough_columns(
    schema: Schema, kinds: Collection[str] = ENCODED_KINDS.keys()
) -> list[str]:
    """Return the columns that a reader passed through for being of `kinds`."""
    return [name for name, reason in schema.exclusion_reasons.items() if reason in kinds]


def include_passthrough_columns(source: Source, kinds: Collection[str]) -> Source:
    """Add to the values the columns that a reader passed through for being of `kinds`."""
    schema = source.schema
    if not (names := list_passthrough_columns(schema, kinds)):
        return source
    order = [n for n, kind in schema.kinds.items() if kind != "identifier" or n in names]

    def add_columns(batch: Batch) -> Batch:
        return batch.replace_values(join_passthrough_columns(batch, names).values[order])

    if source.in_memory_batch is None:
        return source.map(add_columns)
    return Source.from_batch(add_columns(source.in_memory_batch), schema)


def mark_encoded_columns(source: Source, names: Collection[str] | None = None) -> Source:
    """Turn the passthrough columns `names` from identifiers into values, as a model reads them.

    By default, `names` are those that the full preset encodes if there is a target.
    """
    schema = source.schema
    names = [n for n in list_passthrough_columns(schema) if names is None or n in names]
    kinds = {name: ENCODED_KINDS[schema.exclusion_reasons[name]] for name in names}

    def move_columns(batch: Batch) -> Batch:
        ids = {name: column for name, column in batch.ids.items() if name not in kinds}
        return replace(join_passthrough_columns(batch, kinds), ids=ids)

    return source.map(move_columns, schema.assign_kinds(kinds)) if kinds else source


def join_passthrough_columns(batch: Batch, names: Collection[str]) -> Batch:
    """Return `batch` with those of `names` that it has only as identifiers among its values."""
    if not (batch.ids and names and isinstance(batch.values, pd.DataFrame)):
        return batch
    keys = {normalize_name(name) for name in names if name not in batch.values}
    frame = batch.values.copy(deep=False)
    for name in (name for name in batch.ids if normalize_name(name) in keys):
        frame[name] = pd.array(batch.ids[name], "str")
    return replace(batch, values=frame)

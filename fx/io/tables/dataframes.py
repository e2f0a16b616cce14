"""Conversion of data frames to tables, and parsing of their string columns as in a file."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa

from fx.core.batch import Batch
from fx.core.schema import Dialect
from fx.exceptions import FxError
from fx.io.tables import cells
from fx.io.tables.blocks import TableFile
from fx.io.tables.column_types import get_drop_reason, parse_sample


def open_frame(frame: pd.DataFrame) -> TableFile:
    """Open `frame` as the table "X". A named or non-range index becomes its first columns."""
    if not (names := [*map(str, frame.columns)]):
        raise FxError("X has no columns")
    levels = {}
    if frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex):
        index_frame = frame.iloc[:, :0].reset_index(allow_duplicates=True)
        levels = {str(n): level for n, level in index_frame.items() if str(n) not in names}
    columns = [*levels.values(), *(series for _, series in frame.items())]
    table = pa.table([*map(convert_series, columns)], names=[*levels, *names])
    return replace(TableFile.from_arrow(Path("X"), table), index_names=list(levels))


def convert_series(series: pd.Series) -> pa.Array:
    """Convert `series` to Arrow, as strings if it has categories or values of several types."""
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    try:
        column = pa.array(series, from_pandas=True)
        dtype = cells.normalize_text_type(column.type)
        dtype = pa.string() if pa.types.is_dictionary(dtype) else dtype
        return column if dtype == column.type else column.cast(dtype)
    except (pa.ArrowException, OverflowError, TypeError):
        return convert_to_strings(series)


def inspect_frame(frame: pd.DataFrame, keep: set[str]) -> tuple[list[str], dict[str, str], Dialect]:
    """Return the numeric string columns, the drop reason by column, and their dialect."""
    text_columns, drop_reasons = {}, {}
    for index, (name, series) in enumerate(frame.items()):
        is_typed = series.dtype.kind in "fiuM"
        column = convert_series(series) if is_typed else convert_to_strings(series)
        numbers = parse_sample(column, is_typed, sample_size=200)
        reason = get_drop_reason(name, column, numbers, index)
        if reason not in (None, "empty") and name not in keep:
            drop_reasons[name] = reason
        elif numbers is not None and not is_typed:
            text_columns[name] = column
    decimals = cells.DecimalResolver(lambda: text_columns).get_separators(text_columns)
    currency_names = [name for name, column in text_columns.items() if cells.has_currency(column)]
    return list(text_columns), drop_reasons, Dialect(decimals, currency_columns=currency_names)


def parse_text_columns(frame: pd.DataFrame, dialect: Dialect, batch: Batch) -> pd.DataFrame:
    """Return `frame` with its string columns parsed. Errors give the location in `batch`."""
    names = [name for name, dtype in frame.dtypes.items() if dtype.kind not in "fiub"]
    columns, arrays = {name: convert_to_strings(frame[name]) for name in names}, {}
    resolver = cells.DecimalResolver(lambda: columns, priors=dialect.decimals)
    for name, text in columns.items():
        if name in dialect.currency_columns or cells.has_currency(text):
            text, _ = cells.replace_dashes(text)
        decimal = resolver.resolve_separator(name, text, batch.source_name)
        numbers, is_invalid = cells.parse_numbers(text, decimal)
        if is_invalid is not None:
            row = is_invalid.index(True).as_py()
            raise FxError(
                f"{batch.locate_row(row)}, column {name!r}: {text[row].as_py()!r} is not a number. "
                "If the column holds categories, give it the dtype category"
            )
        arrays[name] = numbers.to_numpy(zero_copy_only=False)
    return frame.assign(**arrays)


def convert_to_strings(series: pd.Series) -> pa.Array:
    """Convert `series` to Arrow strings, with null for a missing value."""
    if pd.api.types.infer_dtype(series) != "string":
        series = series.astype(object).map(str, na_action="ignore")
    strings = pa.array(series, pa.string(), from_pandas=True)
    return strings.combine_chunks() if isinstance(strings, pa.ChunkedArray) else strings

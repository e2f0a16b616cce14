"""Timestamps and calendar parts of date columns."""

from collections.abc import Callable
from typing import TypedDict

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fx.core.batch import Batch
from fx.core.schema import DateOrder, Schema
from fx.core.source import Source
from fx.io.tables.dataframes import convert_to_strings
from fx.io.tables.dates import DAY_SECONDS, DateCells
from fx.preprocessing.column_selection import classify_columns, include_passthrough_columns

_MONTH_STARTS = (0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334)  # in a common year
_EPOCH_DAYS = 719_162  # from 0001-01-01 to 1970-01-01


class DateEncoding(TypedDict):
    """A fitted date column. `fills` has the training mean of each part that becomes a feature."""

    order: DateOrder | None
    fills: dict[str, float]
    range: list[float]
    has_missing_values: bool


def parse_dates(column: pd.Series, order: DateOrder | None, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the UTC and the local time of each cell in seconds since 1970, NaN if missing."""
    if column.dtype.kind == "M" and not isinstance(column.dtype, pd.ArrowDtype):
        times = (
            column.dt.tz_convert(None) if column.dt.tz else column,
            column.dt.tz_localize(None),
        )
        epoch, second = np.datetime64(0, "s"), np.timedelta64(1, "s")
        utc, local = ((time.to_numpy() - epoch) / second for time in times)
    else:
        codes, cells, locate_cell = _factorize_dates(column, batch)
        seconds = cells.parse(order, locate_cell)
        utc, local = (seconds - cells.get_utc_offsets())[codes], seconds[codes]
    return torch.from_numpy(utc), torch.from_numpy(local)


def infer_date_orders(batch: Batch, schema: Schema) -> dict[str, DateOrder]:
    """Return the order of day, month and year of each date column for which it matters."""
    source = include_passthrough_columns(Source.from_batch(batch, schema), ["date"])
    frame = source.collect().values
    names = classify_columns(source, [*frame], (), ["date"], max_categories=0).encoded
    return {name: order for name in names if (order := _infer_date_order(frame[name], batch))}


def fit_date_encoding(column: pd.Series, order: DateOrder | None, batch: Batch) -> DateEncoding:
    """Learn the order of day and month, and keep the timestamp and each part that varies."""
    order = order or _infer_date_order(column, batch)
    utc, local = parse_dates(column, order, batch)
    is_present = ~utc.isnan()
    if not is_present.any():
        return DateEncoding(
            order=order, fills={"timestamp": 0.0}, range=[0, 0], has_missing_values=True
        )
    weights = None if batch.weights is None else batch.weights[is_present.numpy()]
    utc, local = utc[is_present], local[is_present]
    fills = {
        name: float(np.average(values.numpy(), weights=weights))
        for name, values in compute_date_parts(utc, local).items()
        if name == "timestamp" or values.min() < values.max()
    }
    bounds, is_incomplete = [float(utc.min()), float(utc.max())], len(utc) < len(column)
    return DateEncoding(order=order, fills=fills, range=bounds, has_missing_values=is_incomplete)


def encode_dates(utc: Tensor, local: Tensor, encoding: DateEncoding) -> Tensor:
    """Return the fitted parts of the dates, shape (rows, parts), with missing dates imputed."""
    parts, fills = compute_date_parts(utc, local), encoding["fills"]
    features = torch.stack([parts[name] for name in fills], dim=1)
    return torch.where(utc.isnan()[:, None], utc.new_tensor([*fills.values()]), features)


def compute_date_parts(utc: Tensor, local: Tensor) -> dict[str, Tensor]:
    """Return the timestamp, and the calendar parts of the local time. ONNX has no date type."""

    def get_first_day(year: Tensor) -> Tensor:
        leap_days = [((year - 1) / period).floor() for period in (4, 100, 400)]
        return 365 * (year - 1) + leap_days[0] - leap_days[1] + leap_days[2] - _EPOCH_DAYS

    days = (local / DAY_SECONDS).floor()
    year = (days / 365.2425).floor() + 1970  # off by at most one
    year = year - (days < get_first_day(year)).double() + (days >= get_first_day(year + 1)).double()
    first_day = get_first_day(year)
    elapsed_days, leap_day = days - first_day, get_first_day(year + 1) - first_day - 365
    starts = local.new_tensor(_MONTH_STARTS)
    starts = starts + leap_day[:, None] * (starts > 31).double()
    has_started = (elapsed_days[:, None] >= starts).double()
    return {
        "timestamp": utc,
        "year": year,
        "month": has_started.sum(dim=1),
        "day": elapsed_days - (starts * has_started).amax(dim=1) + 1,
        "weekday": days + 3 - 7 * ((days + 3) / 7).floor(),  # 0 is Monday
        "day_of_year": elapsed_days + 1,
        "hour": (local - days * DAY_SECONDS) / 3600,
    }


def _infer_date_order(column: pd.Series, batch: Batch) -> DateOrder | None:
    if column.dtype.kind == "M":
        return None
    _, cells, locate_cell = _factorize_dates(column, batch)
    return cells.infer_order(locate_cell)


def _factorize_dates(
    column: pd.Series, batch: Batch
) -> tuple[np.ndarray, DateCells, Callable[[int], str]]:
    """Return each cell's code, the distinct cells, and a function that locates a code's row."""
    encoded = convert_to_strings(column).dictionary_encode(null_encoding="encode")
    codes = encoded.indices.to_numpy()

    def locate_cell(code: int) -> str:
        return f"{batch.locate_row(int((codes == code).argmax()))}, column {column.name!r}"

    return codes, DateCells(encoded.dictionary), locate_cell

"""Warnings about columns whose values differ from the training data."""

import warnings

import numpy as np
import pandas as pd

from fx.core.batch import Batch
from fx.preprocessing.categories import MISSING_CATEGORY

_RANGE_FACTOR = 10  # A value this many training ranges away probably has another unit.
_MIN_ROW_COUNT = 5  # With fewer rows, a column may be empty or all unseen by chance.
type Names = list[str]


def warn_drift(
    batch: Batch, x: np.ndarray, bounds: np.ndarray, names: Names, unused: Names, sparse: Names
) -> None:
    """Warn of columns of `x` that are far outside `bounds`, or empty but not fitted as `sparse`."""
    minima, maxima = np.fmin.reduce(x, axis=0), np.fmax.reduce(x, axis=0)
    (low, high), has_min_rows = bounds, len(x) >= _MIN_ROW_COUNT
    with np.errstate(invalid="ignore"):  # A column without values has an infinite range.
        margin = _RANGE_FACTOR * np.where(high > low, high - low, np.inf)
        is_outlier = (minima < low - margin) | (maxima > high + margin)
        is_outlier |= has_min_rows & (maxima < low / _RANGE_FACTOR) & (minima > 0)
    is_used = ~pd.Index(names, dtype=object).isin(unused)
    for i in np.flatnonzero(is_used & (is_outlier | (has_min_rows & np.isnan(minima)))):
        if is_outlier[i]:
            message = f"is far outside the fitted range, {low[i]:g} to {high[i]:g}"
            _warn_about_column(batch, names[i], f"{message}: is it in another unit?")
        elif names[i] not in sparse:
            _warn_about_column(batch, names[i], "is empty, so it is imputed with the training mean")


def warn_unseen_categories(
    batch: Batch, name: str, values: list[str], is_unseen: np.ndarray, is_complete: bool
) -> None:
    """Warn of unseen `values`. `is_complete`: every training category has an indicator."""
    if not is_unseen.any():
        return
    example = values[int(is_unseen.argmax())] or MISSING_CATEGORY
    description = f"categories that fitting never saw, such as {example!r}"
    if is_unseen.all() and len(batch) >= _MIN_ROW_COUNT:
        _warn_about_column(batch, name, f"has only {description}")
    elif is_complete:
        _warn_about_column(batch, name, f"has {description}: they count as none of the known ones")


def _warn_about_column(batch: Batch, name: str, message: str) -> None:
    warnings.warn(f"{batch.source_name}, column {name!r} {message}", stacklevel=3)

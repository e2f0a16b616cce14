"""Inference of each column's role: numeric feature, categorical feature or non-feature."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fx.core.schema import ColumnKind, TargetKind, are_distinct_integers, is_row_id_column
from fx.io.tables import cells
from fx.io.tables.dates import are_dates

_DATE_NAME_PATTERN = re.compile(r"(?i)(^|[\W_])(date|datum)$")
_MIN_DAY, _MAX_DAY = 20_000, 60_000  # a spreadsheet's day numbers for the years 1954 to 2064
_DEFAULT_NAME = re.compile(r"column1|[01]")
_FEATURE_NAME_PATTERN = re.compile(r"(pca|lda|lsa|kmeans|code|tsne|umap|embedding_)\d+")
_CODE_PATTERN = r"^\s*(0\d+|\d{16,})\s*$"  # such as 007, or more digits than a float holds
# A word starts with two letters. In scripts without spaces, any two characters count as one.
_WORD_PATTERN = re.compile(r"[\u0e01-\u0eff\u3041-\u30ff\u3400-\u9fff]{2}|(?<!\S)[^\W\d_]{2}")
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}

SHARED_IDENTIFIER = "shared identifier"
"""The drop reason of mostly distinct values that many rows share, such as household numbers."""

_MIN_SHARED_FRACTION, _MIN_SHARED_ROWS = 0.2, 50  # of the rows whose value occurs more than once
_MAX_ERROR_FRACTION = 0.1  # Up to this fraction of non-numeric cells are errors, reported by row.
_LOW_CARDINALITY = 10  # Up to this many distinct strings are categories, however rare each is.
_MAX_NAME_WORDS = 2  # Values with more words than this on average are free text.
_INSPECTED_VALUE_COUNT = 200
_MIN_RECORD_ID = 10_000  # Smaller distinct integers are often measurements or counts.


@dataclass
class ColumnRoles:
    """Column indices by role. `passthrough` maps columns copied as strings to the reason."""

    numeric: list[int] = field(default_factory=list)
    categorical: list[int] = field(default_factory=list)
    passthrough: dict[int, str] = field(default_factory=dict)
    ignored: list[int] = field(default_factory=list)  # neither features nor passed through
    numeric_kind: ColumnKind = "number"
    categorical_kind: ColumnKind = "category"
    target: int | None = None
    weight: int | None = None
    target_kind: TargetKind | None = None
    is_target_numeric: bool = False
    na_labels: Collection[str] = cells.NA_LABELS
    cased_classes: list[str] = field(default_factory=list)
    target_typos: dict[str, str] = field(default_factory=dict)


def is_vector(dtype: pa.DataType) -> bool:
    list_types = (pa.FixedSizeListType, pa.ListType, pa.LargeListType)
    return isinstance(dtype, list_types) and is_numeric(dtype.value_type)


def is_numeric(dtype: pa.DataType) -> bool:
    return pa.types.is_floating(dtype) or pa.types.is_integer(dtype) or pa.types.is_decimal(dtype)


def count_trailing_features(names: list[str]) -> int:
    """Count the trailing columns that have fx's feature names, such as pca0, pca1."""
    if not (match := _FEATURE_NAME_PATTERN.fullmatch(names[-1])):
        return 0
    feature_count = int(names[-1].removeprefix(match[1])) + 1
    expected_names = [f"{match[1]}{i}" for i in range(min(feature_count, len(names) + 1))]
    return feature_count if names[-feature_count:] == expected_names else 0


def parse_sample(column: pa.Array, is_typed: bool, sample_size: int = 0) -> np.ndarray | None:
    """Return the non-missing numbers of `column`, or None if it is a text column.

    Either decimal separator is accepted, since it is inferred later. If about `sample_size` evenly
    spaced cells are all numbers and not all integers, return only those.
    """
    if sample_size and len(column) > 2 * sample_size:
        strided_cells = column.take(np.arange(0, len(column), len(column) // sample_size))
        sample = parse_sample(strided_cells, is_typed)
        min_count = len(strided_cells) - strided_cells.null_count
        if sample is not None and len(sample) >= min_count and (sample % 1).any():
            return sample
    if is_typed:
        if not is_numeric(column.type):
            return None
        numbers, error_count = pc.cast(column, pa.float64(), safe=False), 0
    else:
        numbers, error_count = cells.parse_any_decimal(column)
    values = numbers.to_numpy(zero_copy_only=False)
    values = values[~np.isnan(values)]
    if error_count and len(values):  # Flagged numbers are reported as errors, not categories.
        error_count -= pc.match_substring_regex(column, cells.FLAGGED_NUMBER).true_count
    max_error_count = max(1, _MAX_ERROR_FRACTION * (error_count + len(values)))
    if error_count and (error_count >= len(values) or error_count > max_error_count):
        return None
    if is_typed or (values % 1).any():
        return values
    # Strings such as "None" are missing values only in numeric columns.
    is_text = not len(values) or pc.match_substring_regex(column, _CODE_PATTERN).true_count
    return None if is_text else values


def get_drop_reason(
    name: str, column: pa.Array, values: np.ndarray | None, index: int
) -> str | None:
    """Return why column `index` is no feature, or None. `values` are from `parse_sample`."""
    if values is not None:
        if not len(values):
            return "empty"
        if is_date_name(name) and _MIN_DAY < values.min() <= values.max() < _MAX_DAY:
            return "date"
        # An unnamed first column of large, distinct integers is a record identifier.
        is_unnamed = index == 0 and _DEFAULT_NAME.fullmatch(name) and len(column) > _LOW_CARDINALITY
        is_large = is_unnamed and np.median(values) >= _MIN_RECORD_ID
        is_record_id = is_large and are_distinct_integers(values, len(column))
        return "identifier" if is_record_id or is_row_id_column(name, values, len(column)) else None
    if pa.types.is_temporal(column.type):
        is_date = pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)
        return "date" if is_date else "time"
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        return "neither numbers nor text"
    texts, counts = pc.value_counts(cells.cast_to_string(column)).flatten()
    texts = cells.nullify_values(pc.utf8_trim_whitespace(texts), [*cells.NA_LABELS])
    texts, counts = texts.drop_null(), counts.filter(texts.is_valid()).to_numpy()
    if not len(texts):
        return "empty"
    present_count = counts[np.asarray(cells.nullify_na_values(texts).is_valid())].sum()
    date_count = counts[np.asarray(pc.match_substring_regex(texts, cells.DATE_PATTERN))].sum()
    if date_count >= 0.9 * present_count > 0:
        return "date"
    unique_count = len(texts.unique())
    if name.casefold() == "split" and {*pc.utf8_lower(texts).to_pylist()} <= _SPLIT_NAMES:
        return "split"
    if unique_count <= _LOW_CARDINALITY:
        is_distinct = unique_count == len(column) > 2
    else:  # in two thirds of all rows, or in 90% of the non-missing ones
        is_distinct = 3 * unique_count > 2 * len(column) or unique_count >= 0.9 * counts.sum()
    if not is_distinct:
        return None
    is_shared = counts[counts > 1].sum() >= max(
        _MIN_SHARED_FRACTION * counts.sum(), _MIN_SHARED_ROWS
    )
    return infer_encodable_kind(name, texts) or (SHARED_IDENTIFIER if is_shared else "identifier")


def infer_encodable_kind(name: str, texts: pa.Array) -> ColumnKind | None:
    """Return "date" or "free text" if that describes the distinct, non-null strings `texts`."""
    texts = texts[:: len(texts) // _INSPECTED_VALUE_COUNT + 1]
    has_numbers = pc.match_substring_regex(texts, r"^\s*\d+(\.\d+)?\s*$").true_count
    if (is_date_name(name) or not has_numbers) and are_dates(texts):
        return "date"
    word_count = sum(len(_WORD_PATTERN.findall(text, 0, 1000)) for text in texts.to_pylist())
    return "free text" if word_count > _MAX_NAME_WORDS * len(texts) else None


def is_date_name(name: str) -> bool:
    return bool(_DATE_NAME_PATTERN.search(name))

"""The shape and column names of a model's input, and validation of batches against them."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

from fx.core.batch import Batch
from fx.exceptions import FxError
from fx.formatting import format_suggestion
from fx.runtime.arrays import Rows, get_column_names, to_tensor


class NotFiniteError(FxError):
    """The input contains NaN or infinity."""


@dataclass(frozen=True)
class Layout:
    """The shape of one row, and the column names if there are any."""

    shape: tuple[int, ...]
    names: list[str] | None = None

    @classmethod
    def from_values(cls, values: Rows) -> "Layout":
        _require_matrix(values)
        names = get_column_names(values)
        if names is not None and len(set(names)) < len(names):
            raise FxError(f"two columns are named {Counter(names).most_common(1)[0][0]!r}")
        return cls(tuple(values.shape[1:]), names)

    @property
    def n_features(self) -> int:
        return math.prod(self.shape)

    def describe_column(self, index: int) -> str:
        return f"column {index if self.names is None else repr(self.names[index])}"

    def align_columns(self, batch: Batch, model_name: str) -> Any:
        """Return the batch's values with the expected columns in the expected order."""
        values = batch.values
        _require_matrix(values)
        actual_names = get_column_names(values)
        if self.names is None and actual_names is not None:  # Integer column names, reordered.
            index_names = [str(i) for i in range(self.n_features)]
            if sorted(actual_names) == sorted(index_names):
                return values.iloc[:, find_columns(index_names, actual_names, batch.source_name)]
        if self.names is not None and actual_names is not None and actual_names != self.names:
            return values.iloc[:, find_columns(self.names, actual_names, batch.source_name)]
        shape = tuple(values.shape[1:])
        if shape != self.shape and math.prod(shape) != self.n_features:
            raise FxError(
                f"{batch.source_name} has {math.prod(shape)} features, but {model_name} is "
                f"expecting {self.n_features} features as input"
            )
        is_flat = min(len(shape), len(self.shape)) <= 1
        if not is_flat and [n for n in shape if n != 1] != [n for n in self.shape if n != 1]:
            raise FxError(f"{model_name} expects rows of shape {self.shape}, not {shape}")
        return values

    def to_matrix(self, batch: Batch, model_name: str) -> Batch:
        """Convert the values to a tensor, or SciPy matrix if sparse, of shape (rows, features)."""
        values = self.align_columns(batch, model_name)
        if not sp.issparse(values):
            values = to_tensor(values)
            values = values if values.ndim == 2 else values.flatten(1)
        return batch.replace_values(values)

    def require_finite(self, batch: Batch) -> None:
        """Raise NotFiniteError for the first NaN or infinite value in a numeric batch."""
        x = batch.values
        if sp.issparse(x):
            if np.isfinite(x.data).all():
                return
            coo_matrix = x.tocoo()
            index = np.argmin(np.isfinite(coo_matrix.data))
            row_index, column_index = coo_matrix.row[index], coo_matrix.col[index]
        else:
            # A sum is the cheapest reduction that propagates NaN and infinity.
            if not x.is_floating_point() or math.isfinite(x.sum()) or x.isfinite().all():
                return
            row_index, column_index = torch.argwhere(~x.isfinite())[0].tolist()
        reason = "NaN (a missing value)" if math.isnan(x[row_index, column_index]) else "infinite"
        raise NotFiniteError(
            f"{batch.locate_row(row_index)}, {self.describe_column(column_index)} is {reason}"
        )

    def require_no_infinity(self, batch: Batch) -> None:
        """Raise NotFiniteError for the first infinite value in a dense batch. NaN is allowed."""
        x = batch.values
        if x.is_floating_point() and not math.isfinite(x.nansum()):
            self.require_finite(batch.replace_values(x.masked_fill(x.isnan(), 0)))


def find_columns(expected: list[str], actual: list[str], source_name: str) -> list[int]:
    """Return the index in `actual` of each `expected` name, falling back to normalized names."""
    if not expected:
        return []
    exact_indices: dict[str, list[int]] = {}
    fuzzy_indices: dict[str, list[int]] = {}
    expected_set = set(expected)
    for index, name in enumerate(actual):
        exact_indices.setdefault(name, []).append(index)
        if name not in expected_set:
            fuzzy_indices.setdefault(normalize_name(name), []).append(index)
    indices = []
    for name in expected:
        matches = exact_indices.get(name) or fuzzy_indices.pop(normalize_name(name), None)
        if not matches:
            hint = format_suggestion(name, (other for other in actual if other not in expected_set))
            raise FxError(f"{source_name} has no column {name!r}{hint}")
        if len(matches) > 1:
            raise FxError(f"{source_name} has {len(matches)} columns named {name!r}")
        indices.append(matches[0])
    return indices


def normalize_name(name: str) -> str:
    return "".join(name.replace("_", " ").split()).casefold()


def _require_matrix(values: Rows) -> None:
    shape = tuple(values.shape)
    if len(shape) < 2:
        raise FxError(
            f"expected rows and columns, got shape {shape}. Reshape your data: "
            "X.reshape(1, -1) is one row, X.reshape(-1, 1) one column"
        )
    if 0 in shape[1:]:
        raise FxError(f"found 0 feature(s) (shape={shape}) while a minimum of 1 is required.")

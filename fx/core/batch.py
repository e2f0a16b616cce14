"""A batch of rows with their labels, identifiers and sample weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from fx.runtime.arrays import concatenate_rows, take_rows


@dataclass(frozen=True)
class Batch:
    """Rows with their labels, identifiers and sample weights.

    `values` is an array, tensor, data frame or sparse matrix. `ids` are pass-through string
    columns. `source_name` and `numbers` (row numbers) locate the rows in error messages. `weights`
    are frequency weights. `categories` are the strings of columns that `values` encodes in part.
    """

    values: Any
    labels: np.ndarray | None = None
    ids: dict[str, np.ndarray] = field(default_factory=dict)
    source_name: str = "X"
    numbers: range | np.ndarray | None = None
    weights: np.ndarray | None = None
    categories: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.values.shape[0]

    def locate_row(self, index: int) -> str:
        return f"{self.source_name}, row {index if self.numbers is None else self.numbers[index]}"

    def replace_values(self, values: object) -> "Batch":
        return replace(self, values=values)

    def take_rows(self, index: slice | np.ndarray) -> "Batch":
        row_numbers = range(len(self)) if self.numbers is None else self.numbers
        return Batch(
            take_rows(self.values, index),
            None if self.labels is None else self.labels[index],
            {name: column[index] for name, column in self.ids.items()},
            self.source_name,
            row_numbers[index] if isinstance(index, slice) else np.asarray(row_numbers)[index],
            None if self.weights is None else self.weights[index],
            {name: column[index] for name, column in self.categories.items()},
        )

    def get_chunk_slices(self, max_rows: int) -> list[slice]:
        """Return slices of up to about `max_rows` rows: an even count, to balance two cores."""
        chunk_size = -(-len(self) // (2 * math.ceil(len(self) / max_rows / 2)))
        chunk_size += -chunk_size % 64 if chunk_size > 1024 else 0
        return [slice(start, start + chunk_size) for start in range(0, len(self), chunk_size)]

    @property
    def nbytes(self) -> int:
        if isinstance(self.values, pd.DataFrame):
            return 8 * self.values.size
        return 12 * self.values.nnz if sp.issparse(self.values) else self.values.nbytes

    @staticmethod
    def from_batches(batches: Sequence["Batch"]) -> "Batch":
        head = batches[0]
        if len(batches) == 1:
            return head
        is_same_source = all(batch.source_name == head.source_name for batch in batches)
        row_numbers = None
        if is_same_source and all(batch.numbers is not None for batch in batches):
            row_numbers = concatenate_rows([np.asarray(batch.numbers) for batch in batches])
        return Batch(
            concatenate_rows([batch.values for batch in batches]),
            None if head.labels is None else concatenate_rows([b.labels for b in batches]),
            {name: concatenate_rows([b.ids[name] for b in batches]) for name in head.ids},
            "the data" if row_numbers is None else head.source_name,
            row_numbers,
            None if head.weights is None else concatenate_rows([b.weights for b in batches]),
            {n: concatenate_rows([b.categories[n] for b in batches]) for n in head.categories},
        )

"""Cross-validation folds that never separate duplicate rows or the rows of one group."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fx.core.batch import Batch
from fx.core.schema import Schema
from fx.exceptions import FxError
from fx.formatting import pluralize
from fx.preprocessing.column_selection import join_passthrough_columns, list_passthrough_columns
from fx.preprocessing.row_groups import (
    factorize_groups,
    find_duplicates,
    find_group_column,
    join_groups,
)

Fold = tuple[np.ndarray, np.ndarray]
"""Train indices and test indices."""


@dataclass(frozen=True)
class RowGroups:
    """Groups of rows that are not independent. `codes` numbers each row's group from 0.

    `duplicate_count` counts the rows that repeat an earlier row. `column` is the user's column of
    groups, which has `value_count` distinct values.
    """

    codes: np.ndarray
    duplicate_count: int = 0
    column: str | None = None
    value_count: int = 0

    @classmethod
    def from_batch(cls, batch: Batch, schema: Schema, column: str | None = None) -> Self:
        """Group the rows that have equal features, or an equal value of the identifier `column`."""
        if batch.labels is not None:  # With a target, dates and texts are features too.
            batch = join_passthrough_columns(batch, list_passthrough_columns(schema))
        codes = find_duplicates(batch, schema.is_text)
        duplicate_count = len(batch) - int(codes.max()) - 1
        if column is None:
            return cls(codes, duplicate_count)
        column = find_group_column(batch, schema, column)
        value_codes, values = factorize_groups(batch, column)
        codes = join_groups(value_codes, codes)
        if not codes.any():
            cause = (
                "one value" if len(values) == 1 else "duplicate rows that join all of its groups"
            )
            raise FxError(f"the group column {column!r} has {cause}, but folds need 2 groups")
        return cls(codes, duplicate_count, column, len(values))

    @property
    def count(self) -> int:
        return int(self.codes.max()) + 1

    def make_folds(
        self, max_fold_count: int, strata: np.ndarray | None, seed: int = 0
    ) -> list[Fold]:
        """Assign the groups to folds in random order, balancing the row counts of each stratum.

        `strata` has an integer code for each row. A group has the stratum of its first row.
        """
        fold_count = min(max_fold_count, self.count)
        _, first_rows, sizes = np.unique(self.codes, return_index=True, return_counts=True)
        strata = np.zeros(self.count, int) if strata is None else strata[first_rows]
        order = np.random.default_rng(seed).permutation(self.count)
        stratum_sizes = [[0] * fold_count for _ in range(strata.max() + 1)]
        fold_sizes, fold_indices = [0] * fold_count, np.empty(self.count, int)
        for group in order[np.argsort(strata[order], kind="stable")]:
            counts = stratum_sizes[strata[group]]
            *_, index = min(zip(counts, fold_sizes, range(fold_count), strict=True))
            counts[index] += sizes[group]
            fold_sizes[index] += sizes[group]
            fold_indices[group] = index
        test_masks = (fold_indices[self.codes] == index for index in range(fold_count))
        return [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in test_masks]

    def format_notes(self) -> list[str]:
        """Return a sentence for each reason why rows share a fold."""
        notes = []
        if self.duplicate_count:
            verb = "repeats" if self.duplicate_count == 1 else "repeat"
            notes.append(
                f"{self.duplicate_count:,} of {pluralize(len(self.codes), 'row')} {verb} the "
                "features of an earlier row. Copies stay in one fold."
            )
        if self.column is not None:
            groups_text = pluralize(self.value_count, "group")
            notes.append(f"Each of the {groups_text} of {self.column} stays in one fold.")
        return notes

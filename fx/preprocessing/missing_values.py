"""Sufficient statistics of missing values, for re-imputing them after an incremental fit.

A model stores only the moments of its imputed rows. New rows change the imputation means, and these
statistics give the moments that the earlier rows would have had with the new means.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fx.core.batch import Batch
from fx.linalg.moments import Moments

type Classes = Sequence[object] | None


@dataclass(frozen=True)
class MissingStats:
    """Weighted sums over rows, in float64 on the CPU, that complement the rows' `Moments`."""

    columns: Tensor  # (k,): sorted indices of the features with missing values
    counts: Tensor  # (classes, k): rows in which each is missing
    pairs: Tensor  # (k, k): rows in which both are missing
    sums: Tensor  # (features, k): feature minus fill value, over the rows where each is missing

    @classmethod
    def zeros(cls, columns: Tensor, class_count: int, feature_count: int) -> "MissingStats":
        first_dims = (class_count, len(columns), feature_count)
        tensors = (columns.new_zeros(n, len(columns), dtype=torch.double) for n in first_dims)
        return cls(columns, *tensors)

    @classmethod
    def from_rows(cls, residuals: Tensor, batch: Batch, classes: Classes) -> "MissingStats":
        """Compute from `residuals`: the features minus their fill values, NaN where missing."""
        is_missing, labels, weights = residuals.isnan(), batch.labels, batch.weights
        column_indices = is_missing.any(dim=0).nonzero()[:, 0]
        indicators = is_missing[:, column_indices].double()
        weighted_mask = (
            indicators if weights is None else indicators * torch.tensor(weights)[:, None]
        )
        class_indices = np.zeros(len(residuals), np.int64)
        if classes is not None and labels is not None:
            labels = labels.view(np.int64) if labels.dtype.kind in "mM" else labels
            class_indices = pd.Index(classes).get_indexer(labels)
        counts = weighted_mask.new_zeros(len(classes or [None]), len(column_indices))
        counts.index_add_(0, torch.from_numpy(class_indices), weighted_mask)
        sums = residuals.nan_to_num().T @ weighted_mask
        return cls(column_indices, counts, indicators.T @ weighted_mask, sums)

    def merge(self, other: "MissingStats") -> "MissingStats":
        """Add `other`, which must have the same classes and fill values."""
        column_indices = torch.cat([self.columns, other.columns]).unique()
        merged_stats = self.zeros(column_indices, len(self.counts), len(self.sums))
        for stats in (self, other):
            indices = torch.searchsorted(column_indices, stats.columns)
            merged_stats.counts[:, indices] += stats.counts
            merged_stats.pairs[indices[:, None], indices] += stats.pairs
            merged_stats.sums[:, indices] += stats.sums
        return merged_stats

    def count_by_feature(self) -> Tensor:
        return self.sums.new_zeros(len(self.sums)).index_add_(0, self.columns, self.counts.sum(0))

    def reindex_classes(self, old_classes: Classes, classes: Classes) -> "MissingStats":
        """Reindex `counts` from `old_classes` to `classes`, with zeros for new classes."""
        if classes is None:
            return self
        counts = self.counts.new_zeros(len(classes), len(self.columns))
        counts[torch.from_numpy(pd.Index(classes).get_indexer(old_classes))] = self.counts
        return replace(self, counts=counts)

    def replace_fills(self, moments: Moments, old: Tensor, new: Tensor) -> tuple[Moments, Self]:
        """Return `moments` and these statistics as if the fill values were `new`, not `old`."""
        assert moments.within is not None
        indices, counts = self.columns, self.counts
        fractions = counts / moments.counts[:, None]
        delta, offsets = (new - old)[indices], old - moments.means
        means, squares, within = map(torch.clone, (moments.means, moments.squares, moments.within))
        means[:, indices] += fractions * delta
        squares[:, indices] += counts * delta * (2 * offsets[:, indices] + delta * (1 - fractions))
        # Each row changes by `delta` times its missing indicators. Add the indicators' within-class
        # scatter with the features and with themselves.
        cross_scatter = (self.sums + offsets.T @ counts) * delta
        within[:, indices] += cross_scatter
        within[indices] += cross_scatter.T
        indicator_scatter = self.pairs - fractions.T @ counts
        within[indices[:, None], indices] += indicator_scatter * delta.outer(delta)
        observed_counts = counts.sum(dim=0).repeat(len(old), 1)
        observed_counts[indices] -= self.pairs
        new_moments = replace(moments, means=means, squares=squares.clamp_(min=0), within=within)
        sums = self.sums - (new - old)[:, None] * observed_counts
        return new_moments, replace(self, sums=sums)

"""The expectation step of EM for a normal distribution, on groups of rows with missing values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fx.linalg.matmul import compute_gram
from fx.runtime.memory import get_chunk_size

_MAX_KERNEL_COUNT = 32  # of missing values per row. LAPACK inverts larger matrices faster.


@dataclass(frozen=True)
class RowGroup:
    """Consecutive rows with the same number of missing values."""

    rows: slice
    is_missing: np.ndarray  # (rows, all columns)
    columns: Tensor  # (rows, count): the indices of each row's missing values
    weights: np.ndarray  # (rows,)

    def impute_rows(
        self, precision: Tensor, observed: Tensor, completed: Tensor, use_kernel: bool
    ) -> Tensor:
        """Write the conditional means into `completed`. `observed` is 0 where missing.

        Return the rows' Gram matrix, stacked on the weighted sum of their conditional covariances.
        """
        observed, completed = observed[self.rows], completed[self.rows]
        scatter, count = torch.zeros_like(precision), self.columns.shape[1]
        if use_kernel and 0 < count <= _MAX_KERNEL_COUNT:
            from fx.linear import expectation_kernels

            tensors = (self.columns, precision, observed, completed, scatter)
            expectation_kernels.impute_rows(self.weights, *(t.numpy() for t in tensors))
        elif count:
            patterns, codes, weights = self._patterns
            cells = patterns[:, :, None], patterns[:, None, :]
            covariances = torch.linalg.inv_ex(precision[cells]).inverse
            gradients = (observed @ precision).gather(1, self.columns)
            means = (covariances.index_select(0, codes) * gradients[:, None]).sum(dim=2)
            completed.scatter_(1, self.columns, means.neg_())
            scatter.index_put_(cells, covariances * weights, accumulate=True)
        return torch.stack([compute_gram(completed), scatter])

    @cached_property
    def _patterns(self) -> list[Tensor]:
        """The distinct rows of `columns`, each row's index among them, and their total weights."""
        bits = np.ascontiguousarray(np.packbits(self.is_missing, axis=1))
        _, indices, codes = np.unique(bits.view(f"S{bits.shape[1]}")[:, 0], True, True)
        arrays = (indices, codes, np.bincount(codes, self.weights)[:, None, None])
        first_rows, *tensors = (torch.from_numpy(a).to(self.columns.device) for a in arrays)
        return [self.columns[first_rows], *tensors]


def group_rows(is_missing: np.ndarray, weights: np.ndarray, device: torch.device) -> list[RowGroup]:
    """Group rows that are sorted by their number of missing values."""
    groups, counts = [], is_missing.sum(axis=1)
    for count, first_row, size in zip(*np.unique(counts, True, return_counts=True), strict=True):
        chunk_size = get_chunk_size(count**2, device, reused=True)
        for start in range(first_row, first_row + size, chunk_size):
            rows = slice(start, min(start + chunk_size, first_row + size))
            mask = is_missing[rows]
            columns = (np.flatnonzero(mask) % mask.shape[1]).reshape(len(mask), count)
            groups.append(RowGroup(rows, mask, torch.from_numpy(columns).to(device), weights[rows]))
    return groups

"""Mergeable per-class means, ranges and scatter: the linear methods' sufficient statistics."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

from fx.exceptions import FxError
from fx.linalg.eigen import estimate_noise
from fx.linalg.matmul import compute_gram, sum_outer_products
from fx.runtime.arrays import get_dtype, get_epsilon
from fx.runtime.memory import get_chunk_size
from fx.runtime.transfers import upload_tensor

MAX_COLUMNS = 16_384
"""The maximum column count for which a covariance matrix (2 GiB in float64) is computed."""

MIN_FLOAT32_FLOPS = 1 << 31
"""Below this multiplication count, the speedup of float32 does not justify an attempt."""


type Label = str | int | float


@dataclass
class Moments:
    """Mergeable float64 statistics. Unlabeled rows form a single class."""

    counts: Tensor  # (classes,): row counts, or sums of sample weights
    means: Tensor  # (classes, columns)
    squares: Tensor  # (classes, columns): squared deviations from the class mean, summed
    low: Tensor  # (columns,)
    high: Tensor  # (columns,)
    rounding: Tensor  # (columns,): the relative precision of the input
    within: Tensor | None  # (columns, columns): within-class scatter, if requested
    classes: list[Label] | None  # sorted
    in_float32: bool  # whether any products were float32

    @classmethod
    def from_dense(
        cls,
        x: Tensor,
        labels: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        *,
        scatter_dtype: torch.dtype | None = torch.float64,
    ) -> "Moments":
        """Compute the moments of matrix `x`. If `scatter_dtype` is None, omit the scatter."""
        low, high = (_reduce_columns(op, x).double() for op in (torch.amin, torch.amax))
        groups = _ClassGroups(labels, weights, len(x), x.device)
        counts = groups.counts[:, None]
        values = x.to(scatter_dtype or torch.float64)
        w = None if weights is None else values.new_tensor(weights)[:, None]

        def compute_means(rows: Tensor) -> Tensor:
            return groups.sum_rows(rows if w is None else rows * w) / counts

        # Center first: products of raw values lose the variance to cancellation. Clamping makes a
        # constant column's mean exact, and therefore its variance exactly zero.
        shift = compute_means(values).clamp(low, high).to(values.dtype)
        deviations = torch.empty_like(x) if values is x else values
        groups.subtract_means(values, shift, out=deviations)
        in_float32 = scatter_dtype == torch.float32
        residual = compute_means(deviations) if in_float32 else None  # Rounding error of the shift.
        if w is not None:
            deviations *= w.sqrt()
        within = sum_outer_products(deviations, deviations) if scatter_dtype else None
        if within is not None and labels is None:
            squares = within.diagonal()[None].clone()
        else:
            squares = groups.sum_rows(deviations.square_()).double()
        means = shift.double()
        if within is not None and residual is not None:
            means += residual
            squares = (squares - counts * residual.square()).clamp_(min=0)
            within.addmm_((counts * residual).T, residual, alpha=-1)
        eps = torch.full_like(low, get_epsilon(x.dtype))
        return cls(counts[:, 0], means, squares, low, high, eps, within, groups.classes, in_float32)

    @classmethod
    def from_sparse(
        cls, x: sp.csr_array, labels: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> "Moments":
        """Compute the moments, without scatter, of a sparse matrix in canonical format."""
        groups = _ClassGroups(labels, weights, x.shape[0], torch.device("cpu"))
        counts = groups.counts[:, None].numpy()
        bins = x.indices.astype(np.int64)
        if labels is not None:
            bins += np.repeat(groups.codes.numpy(), np.diff(x.indptr)) * x.shape[1]

        def sum_bins(values: np.ndarray | None) -> np.ndarray:
            if weights is not None:
                values = np.repeat(weights, np.diff(x.indptr)) * (1 if values is None else values)
            return np.bincount(bins, values, len(counts) * x.shape[1]).reshape(len(counts), -1)

        low, high = (v.toarray().ravel().astype(float) for v in (x.min(axis=0), x.max(axis=0)))
        means = (sum_bins(x.data) / counts).clip(low, high)
        zero_counts = counts - sum_bins(None)
        squares = sum_bins((x.data - means.ravel()[bins]) ** 2) + zero_counts * means**2
        mean, square, minimum, maximum = map(torch.from_numpy, (means, squares, low, high))
        eps = torch.full_like(minimum, get_epsilon(get_dtype(x)))
        return cls(groups.counts, mean, square, minimum, maximum, eps, None, groups.classes, False)

    def merge(self, other: "Moments", *, in_place: bool = False) -> "Moments":
        """Merge two sets of moments (Chan's update). `in_place` may overwrite `self.within`."""
        classes = _merge_classes(self.classes, other.classes)
        a, b = self._reindex_classes(classes), other._reindex_classes(classes)
        counts = a.counts + b.counts
        delta = b.means - a.means
        scaled_delta = (a.counts * b.counts / counts)[:, None] * delta
        within = None
        if a.within is not None and b.within is not None:
            within = a.within.add_(b.within) if in_place else a.within + b.within
            within.addmm_(scaled_delta.T, delta)
        means = a.means + (b.counts / counts)[:, None] * delta
        squares = a.squares + b.squares + scaled_delta * delta
        low, high = a.low.minimum(b.low), a.high.maximum(b.high)
        rounding = a.rounding.maximum(b.rounding)
        in_float32 = a.in_float32 or b.in_float32
        return Moments(counts, means, squares, low, high, rounding, within, classes, in_float32)

    def _reindex_classes(self, classes: list[Label] | None) -> "Moments":
        """Return the moments indexed by `classes`, with zero rows for unseen classes."""
        if classes is None or classes == self.classes:
            return self
        indices = torch.tensor(pd.Index(classes).get_indexer(self.classes), device=self.low.device)

        def pad_rows(tensor: Tensor) -> Tensor:
            return tensor.new_zeros(len(classes), *tensor.shape[1:]).index_copy_(0, indices, tensor)

        counts, means, squares = map(pad_rows, (self.counts, self.means, self.squares))
        return replace(self, counts=counts, means=means, squares=squares, classes=classes)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device | str, *, copy: bool = False) -> "Moments":
        if self.low.device == torch.device(device) and not copy:
            return self
        tensors: Any = {n: t.to(device, copy=copy) for n, t in self.get_tensors().items()}
        return replace(self, **tensors)

    @property
    def count(self) -> float:
        """The number of rows, or the sum of their weights."""
        return float(self.counts.sum())

    def validate_total_weight(self) -> None:
        """Raise if fractional weights sum to less than 2: the sample variance divides by n − 1."""
        if (weight_sum := self.count) < 2 and (self.counts % 1 != 0).any():
            raise FxError(
                f"the weights add up to {weight_sum:.3g}, but they count rows, and at least two "
                "are needed: scale them to a mean of 1"
            )

    @property
    def constant_mask(self) -> Tensor:
        """The mask of exactly constant columns. No tolerance is applied."""
        return self.low == self.high

    @property
    def mean(self) -> Tensor:
        if len(self.counts) == 1:
            return self.means[0]
        return (self.counts @ self.means / self.counts.sum()).clamp(self.low, self.high)

    @property
    def between_factor(self) -> Tensor:
        """B, shape (classes, columns), such that BᵀB is the scatter of the class means."""
        return self.counts.sqrt()[:, None] * (self.means - self.mean)

    @property
    def variance(self) -> Tensor:
        """Each column's sample variance."""
        squares = self.squares.sum(dim=0)
        if len(self.counts) > 1:
            squares += self.between_factor.square().sum(dim=0)
        return squares / max(self.count - 1, 1)

    @property
    def scale(self) -> Tensor:
        """Each column's standard deviation, or 1 where that is 0."""
        variance = self.variance
        return torch.where(variance > 0, variance.sqrt(), 1.0)

    @property
    def covariance(self) -> Tensor:
        assert self.within is not None, "these moments have no scatter matrix"
        if len(self.counts) == 1:
            return self.within / max(self.count - 1, 1)
        return compute_gram(self.between_factor).add_(self.within).div_(max(self.count - 1, 1))

    @property
    def correlation(self) -> Tensor:
        """The Pearson correlation matrix. A constant column has 0, also on the diagonal."""
        if self.count < 2:
            raise FxError("correlations need at least two rows; got 1 sample")
        scale = self.scale
        return self.covariance.div_(scale).div_(scale[:, None]).clamp_(-1, 1)

    @property
    def noise(self) -> Tensor:
        """An upper bound on the variance that input rounding adds to each column."""
        return estimate_noise(self.mean, self.variance, self.rounding)

    def fits_float32(self) -> bool:
        """Return whether float32 products of this data neither overflow nor underflow."""
        variance = self.variance
        return bool((self.constant_mask | ((variance > 1e-28) & (variance < 1e28))).all())

    def compute_variability(self, pool: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """Return the SEPCOR class separability of each column, or of each group under `pool`."""
        between_var = torch.where(self.constant_mask, 0.0, self.means.var(dim=0, correction=0))
        within_var = (self.squares / self.counts[:, None]).mean(dim=0)
        return (pool(between_var) / pool(within_var)).nan_to_num(nan=0.0, posinf=torch.inf)


class _ClassGroups:
    """Deterministic per-class reductions over rows."""

    def __init__(
        self, labels: np.ndarray | None, weights: np.ndarray | None, n: int, device: torch.device
    ) -> None:
        self.classes: list[Label] | None = None
        if labels is None:
            weight_sum = n if weights is None else float(weights.sum())
            self.counts = torch.full((1,), weight_sum, dtype=torch.float64, device=device)
            return
        codes, classes = pd.factorize(labels, sort=True)
        counts = np.bincount(codes)
        # Store dates as integers, which JSON supports.
        self.classes = (classes.view(np.int64) if classes.dtype.kind in "mM" else classes).tolist()
        self.counts = upload_tensor(torch.from_numpy(np.bincount(codes, weights)).double(), device)
        self.codes = upload_tensor(torch.from_numpy(codes), device)
        if device.type != "cpu":
            return
        # NumPy radix-sorts 8- and 16-bit integers, ten times faster than a comparison sort.
        order = codes.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")
        self.order = torch.from_numpy(order)
        self.offsets = torch.from_numpy(counts.cumsum() - counts)

    def sum_rows(self, x: Tensor) -> Tensor:
        if self.classes is None:
            return _reduce_columns(torch.sum, x)[None]
        if x.is_cpu:
            return F.embedding_bag(self.order, x.contiguous(), self.offsets, mode="sum")
        # On a GPU, embedding_bag uses one thread per class. A one-hot product has full occupancy.
        classes = torch.arange(len(self.classes), device=x.device)
        chunk_size = get_chunk_size(len(classes), x.device)
        chunks = zip(self.codes.split(chunk_size), x.split(chunk_size), strict=True)
        sums = (sum_outer_products((c[:, None] == classes).to(x.dtype), rows) for c, rows in chunks)
        return reduce(torch.add, sums)

    def subtract_means(self, x: Tensor, means: Tensor, out: Tensor) -> None:
        """Subtract from each row of `x` the row of `means` for its class."""
        if self.classes is not None:
            torch.sub(x, means.index_select(0, self.codes), out=out)
        elif (factor := _get_fold_factor(x)) > 1:
            n_rows = len(x) // factor
            torch.sub(x.view(n_rows, -1), means.repeat(1, factor), out=out.view(n_rows, -1))
        else:
            torch.sub(x, means, out=out)


def _get_fold_factor(x: Tensor) -> int:
    """Return how many narrow rows to view as one, so that they fill the CPU's SIMD registers."""
    is_narrow = x.shape[1] < 128 and x.numel() > 1 << 15 and x.is_contiguous()
    return math.gcd(len(x), 64) if is_narrow else 1


def _reduce_columns(reduction: Callable[..., Tensor], x: Tensor) -> Tensor:
    if (factor := _get_fold_factor(x)) > 1:
        x = reduction(x.view(len(x) // factor, -1), dim=0).view(factor, -1)
    return reduction(x, dim=0)


def _merge_classes(a: list[Label] | None, b: list[Label] | None) -> list[Label] | None:
    if a == b:
        return a
    if a is None or b is None:
        raise FxError("some rows came with labels and some without")
    try:
        return sorted({*a, *b})
    except TypeError:
        raise FxError(f"labels of two types cannot be mixed: {a[0]!r} and {b[0]!r}") from None

"""Expectation-maximization for the mean and covariance of rows with missing values.

Tall data gets the maximum-likelihood estimate of a multivariate normal distribution. If the rows
are too few for that, or each lacks too many values, the covariance is low-rank plus noise.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fx.core.batch import Batch
from fx.core.layout import Layout
from fx.core.source import Source
from fx.exceptions import FxError
from fx.linalg.eigen import factorize_covariance, orthonormalize_rows, solve_eigh
from fx.linalg.matmul import compute_gram
from fx.linalg.moments import Moments
from fx.linear.expectation import group_rows
from fx.linear.imputation import MIN_RIDGE, Imputer, get_ridge, invert_scale
from fx.runtime.arrays import as_float
from fx.runtime.parallel import limit_intra_op_threads, parallel_map

_SAMPLE_ROWS, _SAMPLE_CELLS, _MIN_SAMPLE_ROWS = 50_000, 1 << 22, 2000
_MIN_ROWS_PER_COLUMN = 3  # for a full covariance matrix
_MAX_MISSING_PER_ROW = 32  # likewise, as a root mean square: each row inverts a matrix of this size
_MAX_PADDED_NUMEL = 1 << 16
_MIN_KERNEL_NUMEL = 1 << 19  # For fewer elements, importing Numba costs more than it saves.
_MAX_RANK = 48
_MAX_ITERATIONS = 300
_MOMENT_TOLERANCE = 0.02  # the change per iteration, in standard errors of a correlation
_VALUE_TOLERANCE = 0.01  # the change per iteration, in standard deviations of the noise


@dataclass(frozen=True)
class Completion:
    """Rows with their missing values imputed, and the variance that imputed values lack."""

    source: Source
    imputer: Imputer
    covariance: Tensor  # the rows' mean conditional covariance: a matrix, or only its diagonal
    observed_fraction: float

    def add_variance(self, moments: Moments) -> Moments:
        """Return the expected moments of the complete data, given the `moments` of `source`."""
        is_diagonal, within = self.covariance.ndim == 1, moments.within
        variance = self.covariance if is_diagonal else self.covariance.diagonal()
        if within is not None:
            within = within + moments.count * (variance.diag() if is_diagonal else self.covariance)
        squares = moments.squares + moments.counts[:, None] * variance
        return replace(moments, squares=squares, within=within)


def complete_source(
    source: Source,
    to_matrix: Callable[[Batch], Batch],
    layout: Layout,
    prior: Moments | None = None,
) -> Completion:
    """Estimate the distribution on a sample of `source` and on `prior`, and impute all rows.

    `to_matrix` converts a batch to a matrix that has no infinite values.
    """
    source = source.materialize()
    if not source.is_repeatable:
        raise FxError("missing='em' reads X more than once, which a generator does not allow")
    max_rows = max(min(_SAMPLE_CELLS // layout.n_features, _SAMPLE_ROWS), _MIN_SAMPLE_ROWS)
    sample = source.in_memory_batch
    if sample is None or len(sample) > max_rows:
        sample = Batch.from_batches(source.gather_results(lambda: source.sample_rows(max_rows, 0)))
    is_whole, sample = sample is source.in_memory_batch, to_matrix(sample)
    x, row_count = sample.values.double(), len(sample)
    weights = x.new_ones(row_count) if sample.weights is None else x.new_tensor(sample.weights)
    if prior is not None:
        prior_rows = _make_equivalent_rows(prior)
        x = torch.cat([x, prior_rows])
        weights = F.pad(weights, (0, len(prior_rows)), value=prior.count / len(prior_rows))
    is_missing = x.isnan()
    if (is_empty := is_missing.all(dim=0)).any():
        column = layout.describe_column(int(is_empty.int().argmax()))
        raise FxError(f"{column} is NaN in all {row_count:,} rows used by missing='em': drop it")
    with limit_intra_op_threads(x.numel() <= _MAX_PADDED_NUMEL):  # Threads slow tiny operations.
        x, imputer, covariance = _run_em(x, is_missing, weights)
    sample_weights = weights[:row_count]
    covariance /= sample_weights.sum()
    missing_fraction = sample_weights @ is_missing[:row_count].double() / sample_weights.sum()

    def impute_batch(batch: Batch) -> Batch:
        return batch.replace_values(imputer.impute_rows(to_matrix(batch).values))

    if is_whole:
        rows = x[:row_count].to(as_float(sample.values[:0]).dtype)
        source = Source.from_batch(sample.replace_values(rows), source.schema)
    else:
        source = source.map(impute_batch, source.schema)
    return Completion(source, imputer, covariance, 1 - float(missing_fraction.mean()))


def _make_equivalent_rows(moments: Moments) -> Tensor:
    """Return two rows per column that have the mean and the covariance of `moments`."""
    factor = factorize_covariance(moments.covariance, moments.noise)
    return moments.mean + len(factor) ** 0.5 * torch.cat([factor, -factor])


def _run_em(x: Tensor, is_missing: Tensor, weights: Tensor) -> tuple[Tensor, Imputer, Tensor]:
    """Return the imputed rows, their distribution, and the sum of their conditional covariances."""
    row_count, column_count = float(weights.sum()), x.shape[1]
    observed_counts = weights @ (~is_missing).double()
    # Shifting by an observed value makes a constant column's mean exact.
    shift = x.nan_to_num(-torch.inf).amax(dim=0)
    mean = shift + weights @ (x - shift).nan_to_num_(0) / observed_counts
    z = (x - mean).nan_to_num_(0)
    scale = (weights @ z.square() / observed_counts).sqrt()
    if not scale.isfinite().all():
        raise FxError("X holds values too large to square: rescale it")
    z *= invert_scale(scale)
    mean_square = float(weights @ is_missing.sum(dim=1).double().square()) / row_count
    is_tall = row_count >= _MIN_ROWS_PER_COLUMN * column_count
    if is_tall and mean_square <= _MAX_MISSING_PER_ROW**2:
        z, center, covariance, scatter = _fit_full_covariance(z, is_missing, weights)
        units = scale.outer(scale)
        imputer = Imputer.from_covariance(mean + center * scale, covariance * units, row_count)
    else:
        z, center, factor, noise_variance = _fit_low_rank(z, is_missing, weights)
        scatter, units = noise_variance * (weights.sum() - observed_counts).clamp(min=0), scale**2
        imputer = Imputer(mean + center * scale, scale, factor)
    return torch.where(is_missing, torch.addcmul(mean, z, scale), x), imputer, scatter * units


def _fit_full_covariance(z: Tensor, is_missing: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    """Return the imputed rows, their mean and covariance, and the summed conditional covariance.

    `z` is standardized, and 0 where missing. With a column of ones appended, the matrix of second
    moments holds both parameters, and its inverse gives both conditional moments.
    """
    size, row_count, mask = z.shape[1], float(weights.sum()), is_missing.cpu().numpy()
    counts = mask.sum(axis=1)
    # A small problem is dominated by the overhead per group, so make one group: give each row
    # additional missing values, in columns that are independent of the others.
    pad_count = counts.max() if len(z) * counts.max() ** 2 <= _MAX_PADDED_NUMEL else 0
    padding = (np.arange(pad_count) < pad_count - counts[:, None]) & (counts[:, None] > 0)
    mask = np.hstack([mask, padding])
    order = torch.from_numpy(np.argsort(mask.sum(axis=1), kind="stable"))
    fractions = (weights / row_count).cpu()[order]
    groups = group_rows(mask[order.numpy()], fractions.numpy(), z.device)
    order, roots = order.to(z.device), fractions.to(z.device).sqrt()[:, None]
    # Rows are scaled by the roots of their weights, so that their Gram matrix is the moments.
    observed = F.pad(F.pad(z.index_select(0, order), (0, pad_count)), (0, 1), value=1).mul_(roots)
    completed = observed.clone()
    ridge = [get_ridge(row_count, size)] * size + [1.0] * pad_count + [0.0]
    regularizer = z.new_tensor(ridge).diag()
    scatter, is_used = torch.zeros_like(regularizer), (regularizer.diagonal() < 1).double()
    used_mask = is_used.outer(is_used)  # The moments of the padding are reset in each iteration.

    block_numel = (counts**2).sum() if z.is_cpu else 0
    is_parallel, use_kernel = block_numel > 4 * _MAX_PADDED_NUMEL, block_numel > _MIN_KERNEL_NUMEL

    def run_iteration(moments: Tensor) -> Tensor:
        precision = torch.linalg.inv_ex(moments + regularizer).inverse.contiguous()
        terms = parallel_map(
            lambda group: group.impute_rows(precision, observed, completed, use_kernel),
            groups,
            enabled=is_parallel,
        )
        product, row_scatter = reduce(torch.add, terms)
        return (product + scatter.copy_(row_scatter)).mul_(used_mask)

    def is_valid(moments: Tensor) -> bool:
        return not torch.linalg.cholesky_ex(moments + regularizer).info

    # Start from the pairwise correlations, if they are consistent with each other.
    is_observed = F.pad(~is_missing.index_select(0, order), (0, pad_count + 1), value=1) * roots
    start = compute_gram(observed) / compute_gram(is_observed).clamp(min=1e-12)
    eigvals, axes = solve_eigh(start, len(start))
    start = (axes.T * eigvals.abs()) @ axes
    moments = _find_fixed_point(run_iteration, start, is_valid, _MOMENT_TOLERANCE / row_count**0.5)
    mean = moments[-1, :size]
    z = torch.empty_like(z).index_copy_(0, order, completed[:, :size] / roots)
    return z, mean, moments[:size, :size] - mean.outer(mean), scatter[:size, :size] * row_count


def _find_fixed_point(
    update: Callable[[Tensor], Tensor],
    state: Tensor,
    is_valid: Callable[[Tensor], bool],
    tolerance: float,
) -> Tensor:
    """Iterate `update` with squared extrapolation (SQUAREM), and return its last result."""
    max_step = 4.0
    for _ in range(_MAX_ITERATIONS // 3):
        first = update(state)
        if (change := first - state).abs().max() < tolerance:
            return first
        second = update(first)
        if (next_change := second - first).abs().max() < tolerance:
            return second
        curvature = next_change - change
        step = min(max(float(change.norm() / curvature.norm()), 1), max_step)
        candidate = state.add(change, alpha=2 * step).add_(curvature, alpha=step**2)
        if is_valid(candidate):
            state, max_step = update(candidate), max(max_step, 2 * step)
        else:
            state, max_step = second, max(step / 2, 1.5)
    _warn_not_converged()
    return update(state)


def _fit_low_rank(z: Tensor, is_missing: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    """Return the imputed rows, their mean, the `Imputer.factor` and the variance of the noise.

    This is regularized iterative PCA (Josse and Husson, 2012), with one step of subspace iteration
    in place of each SVD. The rank is doubled after each convergence, because surplus components
    would fit the errors of the first imputations and then preserve them.
    """
    row_count, size, fractions = float(weights.sum()), z.shape[1], weights / weights.sum()
    observed_count = float(weights @ (~is_missing).sum(dim=1).double())
    max_rank = max(int(min(observed_count / max(row_count, size) / 4, len(z), _MAX_RANK)), 1)
    random_axes = torch.from_numpy(np.random.default_rng(0).normal(size=(max_rank, size))).to(z)
    axes, missing_mask = random_axes[:1], is_missing.double()
    missing_count = max(int(is_missing.sum()), 1)
    for _ in range(_MAX_ITERATIONS):
        rank = len(axes)
        degrees_of_freedom = max(observed_count - size - rank * (row_count + size - rank - 1), 1)
        mean = fractions @ z
        centered = z - mean
        axes = orthonormalize_rows((axes @ centered.T * fractions) @ centered)
        scores = centered @ axes.T
        eigvals, rotation = solve_eigh((scores.T * fractions) @ scores, rank)
        residual = fractions @ centered.square().sum(dim=1) - eigvals.sum()
        noise_variance = (residual * row_count / degrees_of_freedom).clamp(MIN_RIDGE, 1)
        # In wide data, noise alone gives eigenvalues of about its variance times columns / rows.
        threshold = noise_variance * max(size / row_count, 1)
        shrinkage = (1 - threshold / eigvals.clamp(min=threshold)).sqrt()[:, None] * rotation
        factor = shrinkage @ axes
        change = centered.addmm_(scores @ shrinkage.T, factor, beta=-1).mul_(missing_mask)
        z = z + change
        if change.square().sum() < _VALUE_TOLERANCE**2 * noise_variance * missing_count:
            if rank == max_rank:
                break
            axes = torch.cat([axes, random_axes[rank : 2 * rank]])
    else:
        _warn_not_converged()
    return z, mean, factor, noise_variance


def _warn_not_converged() -> None:
    warnings.warn(
        f"missing='em' has not converged after {_MAX_ITERATIONS} iterations: drop the columns that "
        "are mostly missing",
        stacklevel=1,
    )

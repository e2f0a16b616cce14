"""k-means on rows in memory, and the weighted summary that stands in for a stream."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fx.cluster.seeding import draw_indices, seed_centers
from fx.neighbors.lloyd import Assignment, WeightedRows
from fx.runtime.parallel import limit_intra_op_threads

DEFAULT_TOL = 5e-4

_MAX_SMALL_ROWS = 2048
_MIN_SAMPLE_SIZE, _SAMPLES_PER_CLUSTER = 512, 10  # for k-means++
_MIN_BATCH_SIZE, _BATCH_ROWS_PER_CLUSTER = 512, 50
_BATCH_COUNT, _STEP_COUNT, _AVERAGED_STEP_COUNT = 12, 28, 10
_MINI_BATCH_TOL = 5e-3
_MIN_SUMMARY_SIZE, _SUMMARY_ROWS_PER_CLUSTER = 512, 8
_MAX_SUMMARY_GROWTH = 8
_MAX_SERIAL_NUMEL = 1 << 20  # For a smaller sample, threads cost more than they save.


def solve_kmeans(
    rows: WeightedRows,
    n_clusters: int,
    seed: int,
    n_init: int = 1,
    max_iter: int = 300,
    tol: float | None = None,
) -> Assignment:
    """Return the assignment of `rows` with the lowest inertia in `n_init` runs."""
    rng, is_small = np.random.default_rng(seed), len(rows) <= _MAX_SMALL_ROWS
    fit_rows = _merge_equal_rows(rows) if is_small else rows
    fit_rows = fit_rows if len(fit_rows) >= n_clusters else rows
    sample_size = max(_MIN_SAMPLE_SIZE, _SAMPLES_PER_CLUSTER * n_clusters)
    batch_size = max(_MIN_BATCH_SIZE, _BATCH_ROWS_PER_CLUSTER * n_clusters)
    is_sampled = not is_small and len(rows) > sample_size
    has_mini_batches = len(rows) > 3 * _STEP_COUNT * batch_size
    if tol is None:
        tol = 0 if is_small else _MINI_BATCH_TOL if has_mini_batches else DEFAULT_TOL

    def run_once(importance: Tensor | None = None) -> Assignment:
        with limit_intra_op_threads(sample_size * rows.x.shape[1] <= _MAX_SERIAL_NUMEL):
            seed_size = sample_size if importance is None else 4 * sample_size
            size = _BATCH_COUNT * batch_size if has_mini_batches else seed_size
            sample = _draw_sample(rows, size, importance, rng) if is_sampled else fit_rows
            centers = seed_centers(sample[:seed_size] if is_sampled else sample, n_clusters, rng)
            if has_mini_batches:
                centers = _run_mini_batches(sample, centers, batch_size)
        return fit_rows.run_lloyd(centers, max_iter, tol)

    best = min((run_once() for _ in range(n_init)), key=lambda run: run.inertia)
    if is_sampled and _has_distant_rows(best, fit_rows):
        best = min(best, run_once(best.sq_distances), key=lambda run: run.inertia)
    if fit_rows is rows:
        return best
    return replace(rows.assign(best.centers), iteration_count=best.iteration_count)


def extend_summary(
    summary: WeightedRows | None, rows: WeightedRows, n_clusters: int, seed: int
) -> WeightedRows:
    """Append `rows` to `summary`, and replace a large result by the means of many small clusters.

    Unlike mini-batch updates, this leaves centers for groups that arrive late in a sorted stream.
    """
    if summary is not None:
        x, weights = torch.cat([summary.x, rows.x]), torch.cat([summary.weights, rows.weights])
        rows = WeightedRows(x, weights)
    size = max(_MIN_SUMMARY_SIZE, _SUMMARY_ROWS_PER_CLUSTER * n_clusters)
    if len(rows) <= _MAX_SUMMARY_GROWTH * size:
        return rows
    rows = WeightedRows.from_tensor(rows.x, size, rows.weights)
    clusters = rows.assign(seed_centers(rows, size, np.random.default_rng(seed), is_greedy=False))
    is_used = clusters.sizes > 0
    return replace(
        rows, x=clusters.means[is_used].to(rows.x.dtype), weights=clusters.sizes[is_used]
    )


def _run_mini_batches(sample: WeightedRows, centers: Tensor, batch_size: int) -> Tensor:
    """Run each iteration on another batch, whose noise escapes local minima. Average the last."""
    means, totals = centers.double().cpu().numpy().copy(), np.zeros(())
    for step in range(_STEP_COUNT):
        start, is_averaged = (
            step % _BATCH_COUNT * batch_size,
            step > _STEP_COUNT - _AVERAGED_STEP_COUNT,
        )
        totals = is_averaged * totals + sample.sum_clusters(slice(start, start + batch_size), means)
        np.divide(totals[:, :-1], totals[:, -1:], out=means, where=totals[:, -1:] > 0)
    return torch.from_numpy(means).to(centers.device)


def _merge_equal_rows(rows: WeightedRows) -> WeightedRows:
    """Sort and deduplicate `rows`, so that neither order nor repetition changes the draws."""
    x, inverse = np.unique(rows.x.cpu().numpy(), axis=0, return_inverse=True)
    weights = np.bincount(inverse, rows.weights.cpu().numpy())
    device = rows.x.device
    return WeightedRows(torch.from_numpy(x).to(device), torch.from_numpy(weights).to(device))


def _draw_sample(
    rows: WeightedRows, size: int, importance: Tensor | None, rng: np.random.Generator
) -> WeightedRows:
    """Draw rows by weight, half of them by `importance` too, and weight them to be unbiased."""
    if importance is None and rows.weights.min() == rows.weights.max():
        indices = torch.from_numpy(rng.integers(len(rows), size=size)).to(rows.x.device)
        return replace(rows, x=rows.x.index_select(0, indices), weights=rows.weights.new_ones(size))
    boosts = torch.ones_like(rows.weights)
    if importance is not None:
        boosts = 1 + importance * (rows.weights.sum() / (importance * rows.weights).sum())
    indices = torch.from_numpy(draw_indices(rows.weights * boosts, size, rng)).to(rows.x.device)
    return replace(rows, x=rows.x.index_select(0, indices), weights=1 / boosts[indices])


def _has_distant_rows(assignment: Assignment, rows: WeightedRows) -> bool:
    """Return whether 1% of the inertia is in a few rows, such as a group that the sample missed."""
    sq_distances, weights = assignment.sq_distances.cpu().numpy(), rows.weights.cpu().numpy()
    is_distant = sq_distances > 10 * assignment.inertia / weights.sum()
    return bool((sq_distances[is_distant] * weights[is_distant]).sum() > 0.01 * assignment.inertia)

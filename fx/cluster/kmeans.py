"""k-means clustering as an estimator."""

import math
import warnings
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from sklearn.base import ClusterMixin
from torch import Tensor

from fx.cluster.solver import DEFAULT_TOL, extend_summary, solve_kmeans
from fx.core.accumulation import accumulate_moments
from fx.core.batch import Batch
from fx.core.matrix_extractor import MatrixExtractor
from fx.core.parameters import Count, Device, NonNegative, Seed, draw_seed
from fx.core.source import Source
from fx.core.state import Fitted, expose_buffer
from fx.exceptions import FxError
from fx.formatting import pluralize
from fx.linear.scaling import compute_table_scale
from fx.neighbors.exact import find_nearest_point
from fx.neighbors.lloyd import Assignment, WeightedRows, iterate_lloyd
from fx.runtime.arrays import as_float
from fx.runtime.devices import use_cpu_by_default, use_full_precision
from fx.runtime.parallel import ForkSafeLock
from fx.typing import DataLike

_solve_lock = ForkSafeLock()


class KMeans(ClusterMixin, MatrixExtractor):
    """k-means clustering with k-means++ initialization. Cluster 0 is the largest.

    `predict` returns each row's cluster, and `transform` its distance to every center.

    Args:
        n_clusters: The number of clusters.
        standardize: Divide each column by its standard deviation, except indicators of only 0
            and 1. `fx fit` does so for a table, unless it is given --no-standardize.
        n_init: The number of runs, of which the one with the lowest inertia is kept.
        max_iter: The maximum number of iterations of a run.
        tol: Stop when moving the centers to their means would gain at most this fraction of the
            inertia. By default 0 up to 2,048 rows, and then 0.0005, or 0.005 if the rows are so
            many that mini-batches come first.
        random_state: The seed for the initialization.
        device: Where to fit: auto, cpu or cuda.

    Attributes:
        cluster_centers_: The centers, of shape (n_clusters, n_features).
        cluster_sizes_: The number of rows in each cluster, or their total weight.
        labels_: The cluster of each row. It is absent after `partial_fit`.
        inertia_: The weighted sum of squared distances from the rows to their centers.
        n_iter_: The number of iterations on all rows.

    Examples:
        >>> kmeans = fx.KMeans(2).fit([[0, 0], [0, 1], [0, 2], [9, 8], [9, 10]])
        >>> kmeans.labels_.tolist(), kmeans.cluster_centers_.tolist()
        ([0, 0, 0, 1, 1], [[0.0, 1.0], [9.0, 9.0]])
    """

    _accepts_weights = True
    _oom_hint = "reduce the rows by PCA first"

    _centers: Tensor  # of the scaled rows
    _scale: Tensor  # only with `standardize`
    _sizes: Tensor
    _labels: Tensor | None
    _summary_rows: Tensor | None  # These two buffers stand in for the rows of `partial_fit`.
    _summary_weights: Tensor | None
    _inertia = Fitted[float | None](default=None)
    _is_solved = Fitted[bool](default=False)

    n_iter_ = Fitted[int]("The number of iterations on all rows.")
    cluster_sizes_ = expose_buffer("_sizes", "The number or total weight of each cluster's rows.")

    def __init__(
        self,
        n_clusters: Count = 8,
        *,
        standardize: bool = False,
        n_init: Count = 1,
        max_iter: Count = 300,
        tol: NonNegative | None = None,
        random_state: Seed = 0,
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.n_clusters = n_clusters
        self.standardize = standardize
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.device = device

    @property
    def cluster_centers_(self) -> np.ndarray:
        """The centers in the units of the input, of shape (n_clusters, n_features)."""
        self.ensure_ready()
        return (self._centers * self._buffers.get("_scale", 1)).cpu().numpy()  # type: ignore[operator]

    @property
    def labels_(self) -> np.ndarray:
        """The cluster of each row."""
        self.require_fitted()
        if (labels := self._buffers.get("_labels")) is None:
            raise AttributeError("rows that were read only once have no labels_: call predict")
        return labels.to("cpu", copy=True).numpy()

    @property
    def inertia_(self) -> float:
        """The weighted sum of squared distances from the rows to their centers."""
        self.require_fitted()
        if self._inertia is None:
            raise AttributeError("rows that were read only once have no inertia_: call score")
        return self._inertia

    def fit(
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Cluster the rows of `X`, which are streamed if they exceed 1 GB and are not in memory.

        A row with a `sample_weight` of 3 counts as three rows.
        """
        source = self._make_source(X).materialize()
        weighted_source = source.apply_weights(sample_weight)
        return self._run_fit(partial(self._fit_clusters, source), weighted_source, None)

    def partial_fit(
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add any number of rows, in any order, to a summary of bounded size that is clustered."""
        source = self._make_source(X).apply_weights(sample_weight)
        return self._run_fit(self._update_summary, source, None, reset=not self._state)

    def predict(self, X: DataLike) -> Any:
        """Return the index of the nearest center for each row of `X`."""
        return self._transform_batches(lambda x: self._find_nearest_center(x)[0], X)

    def score(
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the negative inertia of `X`, so that a higher score is better."""
        self.ensure_ready()
        self._require_same_embedder(X)
        with use_full_precision(self.device_), use_cpu_by_default():
            source = self._make_source(X).apply_weights(sample_weight)
            return -self._assign_source(source, self._centers).inertia

    def forward(self, x: Tensor) -> Tensor:
        self.ensure_ready()
        x, centers = self._scale_rows(x.flatten(1)), self._centers.double()
        # Centered and in float64, because the expanded square cancels near a center.
        rows, centers = x.double() - centers[0], centers - centers[0]
        products = F.linear(rows, -2 * centers, centers.square().sum(dim=1))
        sq_distances = products + rows.square().sum(dim=1, keepdim=True)
        is_positive = sq_distances > 0  # The gradient of sqrt is infinite at 0.
        return (torch.where(is_positive, sq_distances, 1).sqrt() * is_positive).to(x.dtype)

    def ensure_ready(self) -> None:
        """Cluster the summary if `partial_fit` has changed it."""
        self.require_fitted()
        if not self._is_solved:
            with _solve_lock, torch.inference_mode(False), use_cpu_by_default():
                if not self._is_solved and (summary := self._get_summary()):
                    with use_full_precision(self.device_):
                        self._store_clusters(self._solve(summary), has_all_rows=False)

    def _fit_clusters(self, all_rows: Source, source: Source) -> None:
        """Fit on `source`, and label `all_rows`, which include those of weight 0."""
        if self.standardize:
            self._fit_scale(source)
        if (batch := source.in_memory_batch) is not None:
            assignment = self._solve(self._convert_batch(batch, check_finite=False))
            if not math.isfinite(assignment.inertia + float(assignment.sums.sum())):
                rows = self._convert_batch(batch)  # This raises, unless float32 has overflowed.
                assignment = self._solve(replace(rows, x=rows.x.double()))
        else:
            assignment = self._solve_stream(source)
        self._store_clusters(assignment, source.is_repeatable)
        has_zero_weights = source is not all_rows and len(assignment.labels) != all_rows.row_count
        if source.is_repeatable and has_zero_weights:
            self._set_buffers(labels=torch.as_tensor(self.predict(all_rows)).to(self.device_))

    def _fit_scale(self, source: Source) -> None:
        layout = self._layout
        to_matrix = partial(self._validate_batch, check_finite=False)
        moments = accumulate_moments(
            source, to_matrix, layout, self.device_, use_labels=False, scatter_dtype=None
        )
        self._set_buffers(scale=compute_table_scale(moments))

    def _scale_rows(self, x: Tensor) -> Tensor:
        x = as_float(x)
        return x / self._scale.to(x.dtype) if "_scale" in self._buffers else x

    def _solve(self, rows: WeightedRows, seed: int | None = None) -> Assignment:
        if len(rows) < self.n_clusters:
            raise FxError(
                f"n_clusters is {self.n_clusters}, but there are only {len(rows)} sample(s)"
            )
        seed = draw_seed(self.random_state) if seed is None else seed
        return solve_kmeans(rows, int(self.n_clusters), seed, self.n_init, self.max_iter, self.tol)

    def _solve_stream(self, source: Source) -> Assignment:
        """Cluster a summary of the stream, and refine the result with further passes."""

        def summarize_shard() -> tuple[WeightedRows | None, int]:
            summary = self._summarize_source(source, None)
            cpu_summary = summary and WeightedRows(summary.x.cpu(), summary.weights.cpu())
            return cpu_summary, draw_seed(self.random_state)

        shards, seeds = zip(*source.gather_results(summarize_shard), strict=True)
        x, weights = (
            torch.cat(tensors).to(self.device_)
            for tensors in zip(
                *((shard.x, shard.weights) for shard in shards if shard), strict=True
            )
        )
        assignment = self._solve(WeightedRows.from_tensor(x, self.n_clusters, weights), seeds[0])
        if not source.is_repeatable:
            return assignment

        def assign_next(previous: Assignment) -> Assignment:
            return self._assign_source(source, previous.means)

        tol = DEFAULT_TOL if self.tol is None else self.tol
        return iterate_lloyd(assign_next(assignment), assign_next, self.max_iter, tol)

    def _assign_source(self, source: Source, centers: Tensor) -> Assignment:
        """Assign all rows. The totals include those of other processes, but the labels do not."""
        labels = [centers.new_empty(0, dtype=torch.long)]

        def assign_shard() -> tuple[Tensor, Tensor, float]:
            sums = torch.zeros_like(centers, dtype=torch.float64)
            sizes, inertia = sums.new_zeros(len(sums)), 0.0
            for batch in source:
                assignment = self._convert_batch(batch).assign(centers)
                labels.append(assignment.labels)
                sums += assignment.sums
                sizes += assignment.sizes
                inertia += assignment.inertia
            return sums.cpu(), sizes.cpu(), inertia

        sums, sizes, inertias = zip(*source.gather_results(assign_shard), strict=True)
        total_sums, total_sizes = (
            torch.stack(t).sum(dim=0).to(self.device_) for t in (sums, sizes)
        )
        no_distances = centers.new_empty(0)
        return Assignment(
            centers, torch.cat(labels), no_distances, total_sums, total_sizes, sum(inertias)
        )

    def _update_summary(self, source: Source) -> None:
        if self.standardize and "_scale" not in self._buffers:
            raise FxError(
                "standardize=True needs the scale of all rows: call fit before partial_fit"
            )
        if summary := self._summarize_source(source, self._get_summary()):
            x, weights = summary.x.clone(), summary.weights.clone()  # The caller may reuse them.
            self._set_buffers(summary_rows=x, summary_weights=weights, labels=None)
            self._is_solved, self._inertia = False, None

    def _summarize_source(
        self, source: Source, summary: WeightedRows | None
    ) -> WeightedRows | None:
        for rows in map(self._convert_batch, source):
            summary = extend_summary(summary, rows, self.n_clusters, draw_seed(self.random_state))
        return summary

    def _get_summary(self) -> WeightedRows | None:
        """Return the summary of `partial_fit`, or else the weighted centers of `fit`, if any."""
        for names in (("_summary_rows", "_summary_weights"), ("_centers", "_sizes")):
            x, weights = map(self._buffers.get, names)
            if x is not None and weights is not None:
                return WeightedRows.from_tensor(
                    x[weights > 0], self.n_clusters, weights[weights > 0]
                )
        return None

    def _store_clusters(self, assignment: Assignment, has_all_rows: bool) -> None:
        order = assignment.sizes.argsort(descending=True, stable=True)
        labels = order.argsort().take(assignment.labels) if has_all_rows else None
        centers, sizes = assignment.centers[order], assignment.sizes[order]
        if empty_count := int((sizes == 0).sum()):
            message = (
                f"n_clusters is {len(sizes)}, which leaves {pluralize(empty_count, 'cluster')}"
            )
            warnings.warn(f"{message} empty: are there fewer distinct rows?", stacklevel=1)
        self._set_buffers(centers=centers, sizes=sizes, labels=labels)
        self._inertia = assignment.inertia if has_all_rows else None
        self.n_iter_, self._is_solved = assignment.iteration_count, True

    def _convert_batch(self, batch: Batch, *, check_finite: bool = True) -> WeightedRows:
        weights = None if batch.weights is None else torch.from_numpy(batch.weights.astype(float))
        x = _widen_extreme_values(
            self._scale_rows(self._validate_batch(batch, check_finite=check_finite).values)
        )
        return WeightedRows.from_tensor(x, self.n_clusters, weights)

    def _find_nearest_center(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = _widen_extreme_values(self._scale_rows(x))
        dtype = torch.promote_types(x.dtype, self._centers.dtype)
        return find_nearest_point(self._centers.to(dtype), x.to(dtype))

    def _should_use_gpu(self, row_count: int, feature_count: int) -> bool:
        return row_count * feature_count * self.n_clusters >= 1 << 31

    def _get_output_names(self, input_features: Collection[str] | None) -> list[str]:
        self._get_input_names(input_features)
        return [f"kmeans{index}" for index in range(len(self._centers))]


def _widen_extreme_values(x: Tensor) -> Tensor:
    """Return `x` in float64 if the squares of a sample would overflow or underflow in float32."""
    magnitude = float(x[:: len(x) // 200 + 1].abs().max()) if len(x) else 1
    return x if 1e-12 < magnitude < 1e12 else x.double()

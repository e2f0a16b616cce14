"""The fitting of a PCA: the choice of solver, and the selection of components."""

from functools import partial
from typing import Literal

import scipy.sparse as sp
import torch
from torch import Tensor

from fx.core.accumulation import accumulate_moments, require_labels
from fx.core.batch import Batch
from fx.core.layout import Layout
from fx.core.moment_extractor import MomentExtractor
from fx.core.source import Source
from fx.core.state import Fitted
from fx.exceptions import FxError
from fx.linalg import eigen
from fx.linalg.lanczos import solve_eigenpairs
from fx.linalg.moments import MAX_COLUMNS, Moments
from fx.linear import dimensionality, solvers
from fx.linear.em import Completion, complete_source
from fx.linear.imputation import Imputer
from fx.linear.projection import compute_offset, compute_row_errors, project_rows
from fx.linear.solvers import Eigensolver, run_gram_solver, run_lanczos_solver, run_sparse_solver
from fx.linear.wide_matrix import compute_weight_roots, load_wide_source
from fx.runtime.arrays import to_tensor
from fx.runtime.memory import get_chunk_size


class BasePCA(MomentExtractor):
    """The fitted state of `PCA`, which documents the parameters, and the code that computes it."""

    n_components: float | Literal["mle", "parallel"] | None
    whiten: bool
    standardize: bool
    missing: str
    solver: str
    rank_by: str
    precision: str

    _accepts_sparse = _propagates_nan = True

    _mean: Tensor
    _scale: Tensor
    _components: Tensor
    _projection: Tensor  # The components, including standardization and whitening.
    _offset: Tensor  # Present if centering can follow the projection.
    _variance: Tensor
    _variance_ratio: Tensor
    _scores: Tensor
    _q_dispersion: Tensor  # The variance of Q over its squared mean, if there is no scatter matrix.
    _imputer_mean: Tensor  # These three are present with missing="em".
    _imputer_scale: Tensor
    _imputer_factor: Tensor
    _whitened = Fitted[bool]()
    _observed_fraction = Fitted[float](default=1.0)
    _residual_sums = Fitted[list[float] | None](default=None)  # cached for the control limits

    @property
    def imputes_missing_values(self) -> bool:
        return self.missing == "em"

    @property
    def _imputer(self) -> Imputer | None:
        if self._buffers.get("_imputer_factor") is None:
            return None
        return Imputer(self._imputer_mean, self._imputer_scale, self._imputer_factor)

    def _store_imputer(self, imputer: Imputer | None) -> None:
        names = ("mean", "scale", "factor")
        self._set_buffers(**{f"imputer_{name}": getattr(imputer, name, None) for name in names})

    def _validate_incomplete_batch(self, batch: Batch) -> Batch:
        """Validate `batch`, in which NaN is allowed."""
        batch = super()._validate_batch(batch, check_finite=False)
        if sp.issparse(batch.values):
            raise FxError("missing='em' does not take sparse input: use X.toarray()")
        self._layout.require_no_infinity(batch)
        return batch

    def _uses_labels(self) -> bool:
        return self.rank_by != "variance"

    def _allows_float32(self) -> bool:
        return self.precision == "auto" and not self._needs_all_components()

    def _is_float32_accurate(self) -> bool:
        return bool(self._variance.min() >= eigen.FLOAT32_RTOL * self._variance.max())

    def _needs_all_components(self) -> bool:
        return self.n_components in (None, "mle", "parallel") or self._uses_labels()

    def _fit(self, source: Source) -> None:
        completion = None
        if self.imputes_missing_values:
            completion = complete_source(source, self._validate_incomplete_batch, self._layout)
            source, self._observed_fraction = completion.source, completion.observed_fraction
        source = load_wide_source(source, self._layout.n_features, self.solver)
        solver = self._choose_solver(source)
        if solver == "covariance" and self.rank_by != "variability" and not completion:
            return super()._fit(source)
        if not source.is_repeatable and source.in_memory_batch is None:
            raise FxError("these settings read X more than once, which a generator does not allow")
        if source.is_distributed and solver != "covariance":
            raise FxError("only solver='covariance' can run in several processes")
        if solver in ("gram", "iterative"):
            upload_batch = partial(self._validate_batch, check_finite=False)
            source = solvers.upload_source(source, upload_batch, self.device_)
        moments, eigensolver = self._prepare_solver(source, solver, completion)
        is_iterative = solver in ("sparse", "iterative")
        solve = partial(self._solve_moments, source=source, iterative=is_iterative)
        self._store_moments(moments, partial(solve, eigensolver=eigensolver))
        self._store_imputer(completion.imputer if completion else None)
        if moments.within is None:
            self._set_buffers(q_dispersion=self._measure_q_dispersion(source.head))

    def _measure_q_dispersion(self, batch: Batch) -> Tensor:
        """Return the variance of Q over its squared mean, on evenly spaced rows of `batch`."""
        row_count = min(max(get_chunk_size(self._layout.n_features), 64), 1024)
        batch = batch.take_rows(slice(None, None, -(-len(batch) // row_count)))
        x = self._validate_batch(batch, check_finite=False).values
        errors = compute_row_errors(self._mean, self._scale, self._components, x).double()
        weights = torch.ones_like(errors)
        weights = weights if batch.weights is None else errors.new_tensor(batch.weights.copy())
        return (weights @ errors**2 * weights.sum() / (weights @ errors) ** 2 - 1).nan_to_num(0, 0)

    def _prepare_solver(
        self, source: Source, solver: str, completion: Completion | None
    ) -> tuple[Moments, Eigensolver | None]:
        """Return the moments and, unless they include the scatter, an eigensolver for it."""
        add_variance = completion.add_variance if completion else lambda moments: moments
        if solver == "covariance":
            return add_variance(self._accumulate_moments(source, torch.float64)), None
        if solver == "sparse":
            batch, use_labels = self._validate_batch(source.collect()), self._uses_labels()
            if use_labels:
                require_labels(batch)
            x, device = batch.values, self.device_
            moments = Moments.from_sparse(x, batch.labels if use_labels else None, batch.weights)
            moments, roots = moments.to(device), compute_weight_roots(batch, device)
            scaling = self._get_column_weights(moments) if self.standardize else None
            return moments, lambda k: run_sparse_solver(x, moments.mean, scaling, k, device, roots)
        moments = add_variance(self._accumulate_moments(source, None))
        weights = self._get_column_weights(moments)
        is_float32 = bool(moments.rounding.min() > 1e-8)
        try_float32 = self.precision == "auto" and is_float32 and moments.fits_float32()
        if solver == "gram":
            batch = source.collect()
            x, roots = to_tensor(batch.values).flatten(1), compute_weight_roots(batch, self.device_)
            return moments, lambda k: run_gram_solver(x, roots, moments, weights, k, try_float32)
        chunks = source.map(partial(self._validate_batch, check_finite=False))
        return moments, lambda k: run_lanczos_solver(chunks, moments, weights, k, try_float32)

    def _choose_solver(self, source: Source) -> str:
        if sp.issparse(source.head.values):
            if self.solver not in ("auto", "iterative"):
                raise FxError(f"solver={self.solver!r} would make sparse input dense")
            return "sparse"
        if self.solver != "auto":
            return self.solver
        n_samples, n_features = source.row_count, self._layout.n_features
        if source.in_memory_batch is None or n_samples is None:
            return "covariance" if n_features <= MAX_COLUMNS else "iterative"
        rank = min(n_samples, n_features)
        is_truncated = isinstance(self.n_components, int) and not self._needs_all_components()
        if rank > MAX_COLUMNS or (is_truncated and rank > 2500 + 40 * int(self.n_components or 0)):
            return "iterative"
        return "gram" if n_features > max(n_samples, _MAX_NARROW_COLUMNS) else "covariance"

    def _update_moments(self, source: Source) -> None:
        if sp.issparse(source.head.values):
            raise FxError("partial_fit forms the covariance, so it does not take sparse input")
        if self.rank_by == "variability":
            raise FxError(_SECOND_PASS_MESSAGE)
        if not self.imputes_missing_values:
            return super()._update_moments(source)
        prior = self._get_full_moments() if "_moments_counts" in self._buffers else None
        completion = complete_source(source, self._validate_incomplete_batch, self._layout, prior)
        moments, _ = self._prepare_solver(completion.source, "covariance", completion)
        weight = moments.count / (moments.count + (prior.count if prior else 0))
        self._observed_fraction += weight * (completion.observed_fraction - self._observed_fraction)
        self._store_moments(moments.merge(prior) if prior else moments, solve=None)

    def _solve_stored_moments(self) -> None:
        moments, imputer = self.moments_, None
        if self.imputes_missing_values:
            with torch.inference_mode(False):
                imputer = Imputer.from_covariance(moments.mean, moments.covariance, moments.count)
        self._store_imputer(imputer)
        super()._solve_stored_moments()

    def _get_column_weights(self, moments: Moments) -> Tensor:
        return 1 / moments.scale if self.standardize else torch.ones_like(moments.low)

    def _solve_moments(
        self,
        moments: Moments,
        eigensolver: Eigensolver | None = None,
        source: Source | None = None,
        iterative: bool = False,
    ) -> None:
        """Compute and store the components. Without `eigensolver`, decompose the covariance."""
        n_rows = source.row_count if source is not None and eigensolver is not None else None
        is_narrow = len(moments.low) <= _MAX_NARROW_COLUMNS  # Then weights always count as rows.
        max_rank = self._get_max_rank(moments, None if is_narrow else n_rows)
        weights, rank = self._get_column_weights(moments), min(max_rank, n_rows or max_rank)
        n_axes = None if isinstance(self.n_components, str) else self.n_components
        total_var = moments.variance @ weights**2
        total_var = total_var.clamp(min=torch.finfo(total_var.dtype).tiny)
        fraction = n_axes if n_axes is not None and n_axes < 1 else None

        k = max_rank if self._needs_all_components() or fraction else int(n_axes or max_rank)
        if eigensolver is None:
            variance, axes = solve_eigenpairs(self._compute_covariance(moments), k)
        else:
            if iterative and fraction and not self._needs_all_components():
                min_scatter = fraction * total_var * (moments.count - 1)
                scatter, axes = solvers.grow_eigenpairs(eigensolver, min_scatter, rank)
            else:
                scatter, axes = eigensolver(min(k, rank))
            variance = scatter / (moments.count - 1)
        variance, axes = self._refine_axes(moments, variance, axes, None if iterative else source)
        variance, axes = eigen.complete_basis(variance, axes, len(axes) if fraction else k)
        scores = variance
        if isinstance(self.n_components, str):
            n_axes = self._select_component_count(moments, variance)

        if self._uses_labels():
            separation = self._score_separation(moments, axes * weights, variance, source)
            scores, order = separation.where(variance > 0, 0.0).sort(descending=True, stable=True)
            variance, axes = variance[order], axes[order]
        if fraction:
            last_index = int((variance.cumsum(0) < fraction * total_var * (1 - 1e-12)).sum())
            n_axes = max(1, min(last_index + 1, int(variance.count_nonzero())))
        variance, axes = variance[:n_axes], eigen.normalize_signs(axes[:n_axes])

        projection = axes * weights
        if self.whiten:
            projection *= torch.where(variance > 0, variance.rsqrt(), 0.0)[:, None]
        self._set_buffers(offset=compute_offset(moments, projection, moments.mean))
        self._whitened, self._residual_sums = bool(self.whiten), None
        self._set_buffers(mean=moments.mean, scale=1 / weights, scores=scores[:n_axes])
        self._set_buffers(components=axes, projection=projection)
        self._set_buffers(variance=variance, variance_ratio=variance / total_var)

    def _select_component_count(self, moments: Moments, variance: Tensor) -> int:
        row_count = moments.count * self._observed_fraction**2  # per pair of columns
        if self.n_components == "mle":
            return dimensionality.select_by_evidence(variance, row_count)
        column_var = moments.variance * self._get_column_weights(moments) ** 2
        return dimensionality.select_by_parallel_analysis(variance, column_var, row_count)

    def _compute_covariance(self, moments: Moments) -> Tensor:
        return moments.correlation if self.standardize else moments.covariance

    def _refine_axes(
        self, moments: Moments, variance: Tensor, axes: Tensor, source: Source | None
    ) -> tuple[Tensor, Tensor]:
        """Apply the rank cutoff, recomputing by SVD if a small-scale column is unresolved."""
        weights = self._get_column_weights(moments)
        noise, column_var = moments.noise * weights**2, moments.variance * weights**2
        if not eigen.has_unresolved_column(variance, axes, column_var, noise):
            return eigen.apply_rank_cutoff(variance, axes, noise)
        if moments.within is not None:
            factor = eigen.factorize_covariance(self._compute_covariance(moments), noise)
            return eigen.run_svd_solver(factor, len(axes), noise)
        if source is None:
            raise FxError(
                f"{self._layout.describe_column(int(column_var.argmax()))} is over a million times "
                "larger than others, which the iterative solver cannot resolve: set standardize, "
                "or for dense data solver='covariance'"
            )
        batch = self._validate_batch(source.collect(), check_finite=False)
        x = (batch.values - moments.mean) * (weights / (moments.count - 1) ** 0.5)
        roots = compute_weight_roots(batch, self.device_)
        return eigen.run_svd_solver(x if roots is None else x * roots, len(axes), noise)

    def _get_max_rank(self, moments: Moments, row_count: int | None) -> int:
        """Validate `n_components` and return its maximum. `row_count` overrides the weight sum."""
        n_samples, n_features = row_count or round(moments.count), len(moments.low)
        if n_samples < 2:
            raise FxError("PCA needs at least two rows; got 1 sample")
        max_rank = min(n_samples, n_features)
        if isinstance(self.n_components, str):
            dimensionality.check_rule(self.n_components, n_samples, n_features)
        elif (self.n_components or 0) > max_rank:
            raise FxError(
                f"n_components={self.n_components} is too large: it must be at most {max_rank}, "
                f"the smaller of n_samples={n_samples} and n_features={n_features}"
            )
        return max_rank

    def _score_separation(
        self, moments: Moments, axes: Tensor, variance: Tensor, source: Source | None
    ) -> Tensor:
        """Return the `rank_by` class separability of each axis, shape (axes,)."""
        if self.rank_by == "j_measure":
            class_var = (moments.between_factor @ axes.T).square().sum(dim=0) / (moments.count - 1)
            return class_var / variance
        if source is None:
            raise FxError(_SECOND_PASS_MESSAGE)

        def project_batch(batch: Batch) -> Batch:
            x = self._validate_batch(batch, check_finite=False).values
            x = x.astype("float64") if sp.issparse(x) else x.double()
            return batch.replace_values(project_rows(x, moments.mean, axes))

        layout = Layout((len(axes),))
        axis_moments = accumulate_moments(
            source, project_batch, layout, self.device_, use_labels=True, scatter_dtype=None
        )
        return axis_moments.compute_variability()


_MAX_NARROW_COLUMNS = 256
_SECOND_PASS_MESSAGE = (
    "rank_by='variability' reads the rows a second time, so it needs fit; "
    "rank_by='j_measure' works from the moments alone"
)

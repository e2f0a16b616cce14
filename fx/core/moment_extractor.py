"""The base class of extractors computed from moments, which support updates and merging."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from sklearn.base import clone
from torch import Tensor

from fx.core.accumulation import accumulate_moments
from fx.core.matrix_extractor import MatrixExtractor
from fx.core.parameters import to_builtin
from fx.core.schema import find_conflicts
from fx.core.source import Source
from fx.core.state import Fitted
from fx.exceptions import FxError
from fx.linalg.eigen import run_adaptive_solver
from fx.linalg.moments import MIN_FLOAT32_FLOPS, Label, Moments
from fx.runtime.arrays import get_compute_dtype
from fx.runtime.devices import use_full_precision
from fx.runtime.parallel import ForkSafeLock
from fx.typing import DataLike, JsonDict

_TENSOR_FIELDS = ("counts", "means", "squares", "low", "high", "rounding", "within")
_solve_lock = ForkSafeLock()


class MomentExtractor(MatrixExtractor):
    """Base class whose subclasses implement `_solve_moments` to derive the fitted state."""

    _accepts_weights = True

    _moments_counts: Tensor
    _moments_means: Tensor
    _moments_squares: Tensor
    _moments_low: Tensor
    _moments_high: Tensor
    _moments_rounding: Tensor
    _moments_within: Tensor  # Absent if the solver did not compute it.
    _classes = Fitted[list[Label] | None]()
    _in_float32 = Fitted[bool]()
    _solved = Fitted[bool](default=False)
    _float32_checked_for = Fitted[JsonDict | None](default=None)  # parameters

    def fit(
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the model to `X` from scratch. On failure, the model is unchanged.

        `X` is an array, tensor or data frame, the result of `fx.read`, or an iterable of batches,
        such as a DataLoader, each either values or `(values, labels)`. A row with a `sample_weight`
        of 3 counts as three rows.
        """
        source = self._make_source(X, y).apply_weights(sample_weight)
        if self._uses_labels():
            source.require_classes()
        return super().fit(source)

    def partial_fit(
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Update the model with any number of rows. The result equals one `fit` on all rows."""
        source = self._make_source(X, y).apply_weights(sample_weight)
        return self._run_fit(self._update_moments, source, None, reset=not self._state)

    def merged_with(self, *others: Self) -> Self:
        """Return a new model with these parameters, as if also fitted on the data of `others`."""
        return self.refit_from_moments(reduce(Moments.merge, self.get_mergeable_moments(*others)))

    def get_mergeable_moments(self, *others: Self) -> list[Moments]:
        """Return the moments of this model and of `others`, which must be compatible with it."""
        moments, schema = [self._get_full_moments()], self.schema_
        for other in others:
            moments.append(other._get_full_moments().to(self.device_))
            if type(other) is not type(self) or other._layout != self._layout:
                raise FxError("only models of one kind with the same columns can be merged")
            if find_conflicts(other.schema_.provenance.embedder, schema.provenance.embedder):
                raise FxError("these models were fitted on embeddings with different settings")
        return moments

    def refit(self, **parameters: object) -> Self:
        """Return a new model with different `parameters`, computed from the stored moments."""
        return self.refit_from_moments(self._get_full_moments(), **parameters)

    @property
    def moments_(self) -> Moments:
        """The statistics of all rows seen. They share memory with the model."""
        tensors: dict[str, Any] = {n: self._buffers.get(f"_moments_{n}") for n in _TENSOR_FIELDS}
        return Moments(**tensors, classes=self._classes, in_float32=self._in_float32)

    def ensure_ready(self) -> None:
        """Run the solver if `partial_fit` deferred it."""
        self.require_fitted()
        if not self._solved:
            with _solve_lock:  # Several threads may make the first call concurrently.
                if not self._solved:
                    self._solve_stored_moments()

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        """Run any deferred solve first: torch.export calls this just before it starts tracing."""
        with suppress(ValueError):  # It is not fitted, or has too few rows so far.
            self.ensure_ready()
        return super().named_modules(*args, **kwargs)

    def generate_sample_rows(self, row_count: int, generator: torch.Generator) -> Tensor:
        moments = self.moments_
        noise = torch.randn(row_count, len(moments.low), generator=generator)
        return (moments.mean + moments.variance.sqrt() * noise).unflatten(1, self._shape)

    # Subclass hooks.

    def _solve_moments(self, moments: Moments) -> None:
        raise NotImplementedError

    def _uses_labels(self) -> bool:
        return self.needs_labels

    def _allows_float32(self) -> bool:
        """Return whether the parameters permit float32 accumulation."""
        return False

    def _is_float32_accurate(self) -> bool:
        """Return whether the solution is provably accurate with float32 accumulation."""
        return False

    # Helpers for subclasses.

    def _fit(self, source: Source) -> None:
        def fit_in_dtype(dtype: torch.dtype) -> None:
            moments = self._accumulate_moments(source, dtype)
            is_solvable = not moments.in_float32 or moments.fits_float32()
            self._store_moments(moments, self._solve_moments if is_solvable else None)

        def is_accurate(_: None) -> bool:
            return self._solved and self._is_float32_accurate()

        run_adaptive_solver(fit_in_dtype, is_accurate, self._should_try_float32(source))
        if self._in_float32:
            self._float32_checked_for = to_builtin(self.get_params())

    def _should_try_float32(self, source: Source) -> bool:
        n_samples, n_features = source.row_count or 0, self._layout.n_features
        is_large = n_features >= 128 and n_samples * n_features**2 >= MIN_FLOAT32_FLOPS
        if not (is_large and source.is_repeatable and self._allows_float32()):
            return False
        first_row = self._validate_batch(source.head.take_rows(slice(1)), check_finite=False).values
        return get_compute_dtype(first_row.dtype) == torch.float32

    def _accumulate_moments(self, source: Source, dtype: torch.dtype | None) -> Moments:
        layout = self._layout
        to_matrix = partial(self._validate_batch, layout=layout, check_finite=False)
        use_labels = self._uses_labels()
        return accumulate_moments(
            source, to_matrix, layout, self.device_, use_labels=use_labels, scatter_dtype=dtype
        )

    def _store_moments(self, moments: Moments, solve: Callable[[Moments], None] | None) -> None:
        """Store `moments` and call `solve` on them. None defers the solver until first use."""
        self._set_buffers(**{f"moments_{name}": t for name, t in moments.get_tensors().items()})
        self._classes, self._in_float32 = moments.classes, moments.in_float32
        self._solved = solve is not None
        if solve:
            moments.validate_total_weight()
            solve(moments)

    def _get_full_moments(self) -> Moments:
        moments = self.moments_
        if moments.within is None:
            raise FxError(
                f"this {type(self).__name__} was fitted without forming the covariance, so it "
                "cannot take more data: fit it with solver='covariance', or by partial_fit alone"
            )
        return moments

    def _update_moments(self, source: Source) -> None:
        old_moments = self._get_full_moments() if "_moments_counts" in self._buffers else None
        moments = self._accumulate_moments(source, torch.float64)
        moments = moments.merge(old_moments, in_place=True) if old_moments else moments
        self._store_moments(moments, solve=None)

    def refit_from_moments(self, moments: Moments, **parameters: object) -> Self:
        """Return a new model with updated `parameters`, fitted from `moments`."""
        model = clone(self).set_params(**parameters)
        model.check_parameters()
        if model._uses_labels() and moments.classes is None:
            raise FxError("these parameters need labels, and the model was fitted without any")
        model.share_state(self)
        model.borrows_gpu_ = self.borrows_gpu_
        model._store_moments(moments.to(self.device_, copy=True), solve=None)
        model.ensure_ready()
        return model

    def _solve_stored_moments(self) -> None:
        with torch.inference_mode(False), use_full_precision(self.device_):
            self.moments_.validate_total_weight()
            self._solve_moments(self.moments_)
        # More rows only increase eigenvalues, but new parameters may need smaller ones.
        needs_check = self._float32_checked_for != to_builtin(self.get_params())
        if self._in_float32 and needs_check and not self._is_float32_accurate():
            raise FxError(
                "the stored moments were accumulated in float32, which is too imprecise for "
                "these parameters: fit again, with precision='float64' to allow any"
            )
        self._solved = True

"""Fisher's linear discriminant, and multiple discriminant analysis."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning
from torch import Tensor

from fx.core.moment_extractor import MomentExtractor
from fx.core.parameters import Count, Device, Positive, UnitInterval
from fx.core.source import Source
from fx.core.state import Fitted, expose_buffer
from fx.exceptions import FxError
from fx.linalg.eigen import FLOAT32_RTOL, normalize_signs
from fx.linalg.moments import Moments
from fx.linear import fisher
from fx.linear.projection import compute_offset, project_rows
from fx.linear.wide_matrix import WideMatrix, compute_weight_roots, load_wide_source
from fx.runtime.arrays import to_tensor
from fx.runtime.memory import apply_in_chunks
from fx.typing import DataLike


class LDA(ClassifierMixin, MomentExtractor):
    """Linear discriminant analysis: class-separating directions and their Gaussian classifier.

    Args:
        n_components: The number of components: at most, and by default, the class count minus 1.
        shrinkage: Shrinkage of the within-class correlations toward zero, from 0 to 1;
            auto estimates it by OAS.
        priors: Each class's probability, in sorted order of labels; by default its frequency.
        solver: covariance for tall data, gram for wide. Both give the same result.
        precision: auto multiplies large data in float32 where that is provably accurate.
        device: Where to fit: auto, cpu or cuda.

    Attributes:
        components_: Axes of unit within-class variance, shape (axes, columns).
        fisher_criterion_: The between-class variance along each axis.
        explained_variance_ratio_: Each axis's fraction of the sum of `fisher_criterion_`.
        classes_, priors_, means_: The sorted labels, their probabilities and means.
        mean_: The class means, averaged by the priors.
        coef_, intercept_: The weights and the constants of `decision_function`.
        shrinkage_: The shrinkage that was used.
        temperature_: The divisor of the log odds in `predict_proba`; above 1 only for wide data.
        moments_: The statistics of all rows seen, for `partial_fit`, `merged_with` and `refit`.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True, as_frame=True)
        >>> lda = fx.LDA().fit(X, y)
        >>> lda.transform(X).shape, lda.score(X, y)
        ((150, 2), 0.98)
    """

    needs_labels = _propagates_nan = True

    _mean: Tensor
    _priors: Tensor
    _axes: Tensor  # All discriminant axes, which `predict` uses.
    _components: Tensor
    _offset: Tensor  # Present if centering can follow the projection.
    _criterion: Tensor
    _variance_ratio: Tensor
    _centroids: Tensor  # The projected class means.
    _bias: Tensor
    _label_dtype = Fitted[str]()
    _resolution = Fitted[float]()  # The smallest variance that an axis uses, over the largest.

    def __init__(
        self,
        n_components: Count | None = None,
        *,
        shrinkage: Literal["auto"] | UnitInterval | None = "auto",
        priors: Sequence[Positive] | None = None,
        solver: Literal["auto", "covariance", "gram"] = "auto",
        precision: Literal["auto", "float64"] = "auto",
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.n_components = n_components
        self.shrinkage = shrinkage
        self.priors = priors
        self.solver = solver
        self.precision = precision
        self.device = device

    components_ = expose_buffer("_components", "Discriminant axes, shape (axes, columns).")
    mean_ = expose_buffer("_mean", "The class means, averaged by the priors.")
    means_ = expose_buffer("_moments_means", "Each class's mean, shape (classes, columns).")
    priors_ = expose_buffer("_priors", "Each class's probability.")
    fisher_criterion_ = expose_buffer("_criterion", "The between-class variance along each axis.")
    explained_variance_ratio_ = expose_buffer("_variance_ratio", "Each criterion over their sum.")
    shrinkage_ = Fitted[float]("The shrinkage that was used.")
    temperature_ = Fitted[float]("The divisor of the log odds in `predict_proba`.", default=1.0)

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted."""
        classes, dtype = self.moments_.classes or [], np.dtype(self._label_dtype)
        if dtype.kind in "OUS":
            return np.fromiter(classes, dtype=object, count=len(classes))
        with suppress(OverflowError):  # `dtype` is the first batch's, and later ones may be wider.
            labels = np.array(classes, dtype)
            if dtype.kind in "mM" or labels.tolist() == classes:
                return labels
        return np.array(classes)

    @property
    def coef_(self) -> np.ndarray:
        """The weights of `decision_function`: a row for each class, or one row for two classes."""
        self.ensure_ready()
        return _collapse_binary(self._centroids @ self._axes).cpu().numpy()

    @property
    def intercept_(self) -> np.ndarray:
        """The bias of `decision_function`."""
        self.ensure_ready()
        bias = self._bias - self._centroids @ (self._axes @ self._mean)
        return _collapse_binary(bias).cpu().numpy()

    def forward(self, x: Tensor) -> Tensor:
        self.ensure_ready()
        return project_rows(x, self._mean, self._components, self._buffers.get("_offset"))

    def partial_fit(  # type: ignore[override]
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        classes: object = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Update the model with more rows. `classes` is ignored: new ones may appear any time."""
        return super().partial_fit(X, y, sample_weight)

    def predict(self, X: DataLike) -> np.ndarray:
        """Return the most probable class of each row."""
        indices = self._map_log_odds(partial(torch.argmax, dim=1), X)
        return self.classes_[indices.cpu().numpy() if isinstance(indices, Tensor) else indices]

    def predict_proba(self, X: DataLike) -> Any:
        """Return the probability of each class in `classes_`, shape (rows, classes)."""
        return self._map_log_odds(lambda odds: _compute_softmax(odds.div_(self.temperature_)), X)

    def decision_function(self, X: DataLike) -> Any:
        """Return the log odds of each class, or with two classes those of the second."""
        return self._map_log_odds(lambda odds: _collapse_binary(odds.T).T.squeeze(1), X)

    def log_odds(self, x: Tensor) -> Tensor:
        """Return unnormalized class log probabilities in plain torch, using all axes."""
        self.ensure_ready()
        features = project_rows(x, self._mean, self._axes).double()
        return F.linear(features, self._centroids, self._bias)

    def _map_log_odds(self, function: Callable[[Tensor], Tensor], X: DataLike) -> Any:
        """Apply `function` to the log odds of X's rows, shape (rows, classes)."""
        self.ensure_ready()
        row_size = 2 * len(self._bias)  # Doubled, because the log odds are float64.
        map_batch = partial(apply_in_chunks, lambda x: function(self.log_odds(x)), row_size)
        return self._transform_batches(map_batch, X)

    def _get_output_names(self, input_features: object) -> list[str]:
        return [f"lda{index}" for index in range(len(self._components))]

    def _make_source(self, X: DataLike, y: ArrayLike | None = None) -> Source:
        if getattr(y, "shape", ())[1:] == (1,):  # as scikit-learn's classifiers do
            message = "A column-vector y was passed when a 1d array was expected"
            warnings.warn(message, DataConversionWarning, stacklevel=4)
        return super()._make_source(X, y)

    def _record_input_schema(self, source: Source) -> None:
        assert source.head.labels is not None
        super()._record_input_schema(source)
        self._label_dtype = source.head.labels.dtype.str

    def _allows_float32(self) -> bool:
        return self.precision == "auto" and bool(self.shrinkage)

    def _is_float32_accurate(self) -> bool:
        return self._resolution >= FLOAT32_RTOL

    def _fit(self, source: Source) -> None:
        n_features = self._layout.n_features
        source = load_wide_source(source, n_features, self.solver)
        batch = source.in_memory_batch
        is_wide = batch is not None and n_features > max(len(batch), 256)
        if self.solver == "covariance" or (self.solver == "auto" and not is_wide):
            return super()._fit(source)
        if batch is None:
            raise FxError("solver='gram' needs the rows in memory, in one process")
        moments = self._accumulate_moments(source, None)
        x = to_tensor(batch.values).flatten(1)
        class_indices = torch.tensor(pd.factorize(batch.labels, sort=True)[0]).to(self.device_)
        column_weights = fisher.compute_column_weights(moments)
        sqrt_weights = compute_weight_roots(batch, self.device_)
        wide_matrix = WideMatrix(x, moments.means, column_weights, class_indices, sqrt_weights)
        self._store_moments(moments, partial(self._solve_moments, rows=wide_matrix))

    def _solve_moments(self, moments: Moments, rows: WideMatrix | None = None) -> None:
        n_classes, n_features = moments.means.shape
        if n_classes < 2:
            raise FxError("LDA needs at least two classes; the labels hold only 1 class")
        max_rank = min(n_classes - 1, n_features)
        if (self.n_components or 0) > max_rank:
            raise FxError(
                f"n_components={self.n_components} must be at most {max_rank}, "
                f"for {n_classes} classes and n_features={n_features}"
            )
        priors = moments.counts if self.priors is None else moments.counts.new_tensor(self.priors)
        if len(priors) != n_classes:
            raise FxError(f"priors has {len(priors)} entries, but there are {n_classes} classes")
        priors = priors / priors.sum()
        mean = priors @ moments.means
        weights, shrinkage = fisher.compute_column_weights(moments), self.shrinkage or 0.0
        if rows is None:
            whitening = fisher.fit_cholesky_whitening(moments, weights, shrinkage)
        else:
            whitening = fisher.fit_gram_whitening(rows, moments, shrinkage)
        centered_means = moments.means - mean
        between_factor = priors.sqrt()[:, None] * centered_means * weights
        criterion, axes = fisher.compute_discriminants(between_factor, whitening)
        # An axis of length a lies where the scaled covariance is 1/a²: float32 must resolve that.
        resolution = 1 / max(float(axes.square().sum(dim=1).max()) * whitening.norm, 1.0)
        self.temperature_ = fisher.estimate_temperature(moments, whitening, criterion, axes)
        axes = normalize_signs(axes) * weights
        centroids = centered_means @ axes.T
        variance_ratio = criterion / criterion.sum().clamp(min=torch.finfo(criterion.dtype).tiny)
        k = self.n_components
        self.shrinkage_, self._resolution = float(whitening.shrinkage), resolution
        self._set_buffers(offset=compute_offset(moments, axes[:k], mean))
        self._set_buffers(mean=mean, priors=priors, axes=axes, components=axes[:k])
        self._set_buffers(
            criterion=criterion[:k], variance_ratio=variance_ratio[:k], centroids=centroids
        )
        self._set_buffers(bias=priors.log() - centroids.square().sum(dim=1) / 2)


def _collapse_binary(scores: Tensor) -> Tensor:
    """For two classes, return the second row minus the first, as scikit-learn does."""
    return scores[1:] - scores[:1] if len(scores) == 2 else scores


def _compute_softmax(log_odds: Tensor) -> Tensor:
    if log_odds.shape[1] < 32:  # Short rows would not fill the CPU's SIMD registers.
        return log_odds.T.softmax(dim=0).T.contiguous()
    return log_odds.softmax(dim=1)

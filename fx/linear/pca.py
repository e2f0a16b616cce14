"""Principal component analysis."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from torch import Tensor

from fx.core.batch import Batch
from fx.core.layout import Layout
from fx.core.parameters import Count, Device, OpenUnitInterval
from fx.core.state import expose_buffer
from fx.exceptions import FxError
from fx.linalg.eigen import EIGH_RTOL, estimate_noise
from fx.linear.diagnostics import ControlLimits, Subspace, compute_limits
from fx.linear.pca_fitting import BasePCA
from fx.linear.projection import compute_row_errors, project_rows, reconstruct_rows
from fx.runtime.arrays import Matrix, as_float, match_input_type, to_tensor
from fx.runtime.memory import get_chunk_size
from fx.typing import DataLike


class PCA(BasePCA):
    """The directions of greatest variance, or the ones among them that best separate classes.

    Args:
        n_components: The number of components, the fraction of variance to keep, mle (Minka's
            estimate) or parallel (Horn's parallel analysis); default all.
        whiten: Scale each feature to variance 1. Zero-variance components give 0.
        standardize: Divide each column by its standard deviation first.
        missing: error rejects NaN. em fits by expectation-maximization, and imputes each NaN from
            the rest of its row, in new rows too.
        solver: covariance for tall data, gram for wide, iterative for few components of a
            large or sparse matrix. All give the same result.
        rank_by: Order components by variance, or with labels by j_measure or variability.
        precision: auto multiplies large data in float32 where that is provably accurate.
        device: Where to fit: auto, cpu or cuda.

    Attributes:
        components_: Unit axes, shape (components, columns).
        n_components_: The number of components.
        explained_variance_: The sample variance along each component.
        explained_variance_ratio_: Each component's fraction of the total variance.
        noise_variance_: The mean variance of the directions that were not kept.
        singular_values_: The singular values of the centered training data.
        scores_: The `rank_by` measure of each component.
        loadings_: The axes times their standard deviations, as a data frame.
        mean_, scale_: The offset subtracted from each column, and its subsequent divisor.
        moments_: The statistics of all rows seen, for `partial_fit`, `merged_with` and `refit`.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True, as_frame=True)
        >>> pca = fx.PCA(0.95).fit(X)
        >>> pca.explained_variance_ratio_.round(3)
        array([0.925, 0.053])
        >>> pca.transform(X).shape
        (150, 2)
    """

    def __init__(
        self,
        n_components: Count | OpenUnitInterval | Literal["mle", "parallel"] | None = None,
        *,
        whiten: bool = False,
        standardize: bool = False,
        missing: Literal["error", "em"] = "error",
        solver: Literal["auto", "covariance", "gram", "iterative"] = "auto",
        rank_by: Literal["variance", "j_measure", "variability"] = "variance",
        precision: Literal["auto", "float64"] = "auto",
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.n_components = n_components
        self.whiten = whiten
        self.standardize = standardize
        self.missing = missing
        self.solver = solver
        self.rank_by = rank_by
        self.precision = precision
        self.device = device

    components_ = expose_buffer("_components", "Unit axes, shape (components, columns).")
    mean_ = expose_buffer("_mean", "Each column's mean.")
    scale_ = expose_buffer("_scale", "Each column's divisor: 1 without `standardize`.")
    explained_variance_ = expose_buffer("_variance", "The sample variance along each component.")
    explained_variance_ratio_ = expose_buffer("_variance_ratio", "Fractions of the total variance.")
    scores_ = expose_buffer("_scores", "The `rank_by` measure of each component.")

    @property
    def n_components_(self) -> int:
        """The number of components that were kept."""
        self.ensure_ready()
        return len(self._components)

    @property
    def noise_variance_(self) -> float:
        """The mean variance of the directions that were not kept, or 0 if there are none."""
        residual_count = self.n_features_in_ - self.n_components_
        return self._compute_residual_variance() / residual_count if residual_count else 0.0

    @property
    def singular_values_(self) -> np.ndarray:
        """The singular values of the centered, and optionally standardized, training data."""
        return (self.explained_variance_ * (self.moments_.count - 1)) ** 0.5

    @property
    def loadings_(self) -> pd.DataFrame:
        """The axes times their standard deviations, shape (columns, components)."""
        loadings = self.components_.T * self.explained_variance_**0.5
        return pd.DataFrame(loadings, self._get_input_names(), self.get_feature_names_out())

    def forward(self, x: Tensor) -> Tensor:
        self.ensure_ready()
        imputer = self._imputer
        return self._project_rows(imputer.impute_unrolled(x.flatten(1)) if imputer else x)

    def inverse_transform(self, X: DataLike) -> Any:
        """Reconstruct rows, in their original units and shape, from the features `X`."""
        self.ensure_ready()
        axes = self._components * self._scale
        if self._whitened:
            axes = axes * self._variance.sqrt()[:, None]
        reconstruct = partial(reconstruct_rows, self._mean, axes)
        rows = self._transform_batches(reconstruct, X, Layout((len(axes),)))
        return rows.reshape(-1, *self._layout.shape)

    def reconstruction_error(self, X: DataLike) -> Any:
        """Return each row's squared distance from its reconstruction, in units of `scale_`."""
        self.ensure_ready()
        compute_errors = partial(compute_row_errors, self._mean, self._scale, self._components)
        return self._transform_batches(lambda x: compute_errors(self._impute_rows(x)), X)

    def column_errors(self, X: DataLike, codes: DataLike | None = None) -> Any:
        """Return each column's contribution to `reconstruction_error`, shape (rows, columns).

        If `codes` is given, compare `X` with the reconstruction of `codes`.
        """
        rows = to_tensor(self._map_dense_rows(lambda x: x, X))
        codes = self.transform(rows) if codes is None else codes
        X_hat = to_tensor(self.inverse_transform(codes)).flatten(1).to(rows)
        return match_input_type(((rows - X_hat) / self._scale.to(rows)).square(), X)

    def impute_missing(self, X: DataLike) -> Any:
        """Return `X` with each NaN replaced by its conditional mean. Requires missing="em"."""
        return self._map_dense_rows(lambda x: x.clone(), X).reshape(-1, *self._layout.shape)

    def score_samples(self, X: DataLike) -> Any:
        """Return each row's log-likelihood under probabilistic PCA, in the units of `X`.

        For a row with missing values, it is that of the observed values.
        """
        subspace = self._get_subspace()
        is_complete = len(subspace.axes) == self.n_features_in_
        noise_variance = float(self._variance.min()) if is_complete else self.noise_variance_
        if not noise_variance:
            raise FxError(
                f"the likelihood is infinite, because {len(subspace.axes)} components explain all "
                f"variance of {self.n_features_in_} columns: lower n_components"
            )
        compute_density = partial(subspace.compute_log_density, noise_variance)
        return self._map_dense_rows(compute_density, X, impute=False)

    def score(self, X: DataLike, y: ArrayLike | None = None) -> float:
        """Return the mean of `score_samples`, which cross-validation can maximize."""
        return float(self.score_samples(X).mean())

    def compute_control_limits(self, alpha: float = 0.01) -> ControlLimits:
        """Return the values of T² and Q that a new normal row exceeds with probability `alpha`."""
        return self._compute_limits(alpha)[0]

    def score_anomalies(self, X: DataLike, alpha: float = 0.01) -> pd.DataFrame:
        """Return each row's `t2`, `q` and `anomaly_score`.

        Hotelling's T² is the squared distance within the components, in standard deviations, and Q
        the squared distance from them. The score combines both, and exceeds 1 for a fraction
        `alpha` of normal rows.
        """
        divisors = self._compute_limits(alpha)[1]
        statistics = self._map_dense_rows(self._get_subspace().compute_statistics, X)
        t2, q = to_tensor(statistics).cpu().numpy().T
        columns = {"t2": t2, "q": q, "anomaly_score": t2 / divisors.t2 + q / divisors.q}
        return pd.DataFrame(columns, X.index if isinstance(X, pd.DataFrame) else None)

    def explain_anomalies(self, X: DataLike, alpha: float = 0.01) -> Any:
        """Return each column's contribution to the anomaly score, shape (rows, columns)."""
        divisors = self._compute_limits(alpha)[1]
        return self._map_dense_rows(
            partial(self._get_subspace().compute_contributions, divisors), X
        )

    def _get_output_names(self, input_features: object) -> list[str]:
        return [f"pca{index}" for index in range(self.n_components_)]

    def _validate_batch(
        self, batch: Batch, layout: Layout | None = None, *, check_finite: bool = True
    ) -> Batch:
        if layout is None and self._imputer:
            return self._validate_incomplete_batch(batch)
        return super()._validate_batch(batch, layout, check_finite=check_finite)

    def _compute_features(self, x: Matrix) -> Tensor:
        return self._project_rows(self._impute_rows(x))

    def _project_rows(self, x: Matrix) -> Tensor:
        return project_rows(x, self._mean, self._projection, self._buffers.get("_offset"))

    def _impute_rows(self, x: Matrix) -> Matrix:
        return imputer.impute_rows(x) if (imputer := self._imputer) else x

    def _map_dense_rows(
        self, function: Callable[[Tensor], Tensor], X: DataLike, *, impute: bool = True
    ) -> Any:
        """Apply `function` to the rows of `X`. Sparse rows are made dense one chunk at a time."""

        def map_batch(x: Matrix) -> Tensor:
            if isinstance(x, Tensor):
                return function(as_float(self._impute_rows(x) if impute else x))
            size = get_chunk_size(x.shape[1])
            chunks = (
                x[start : start + size].toarray() for start in range(0, x.shape[0] or 1, size)
            )
            return torch.cat([map_batch(to_tensor(chunk).to(self.device_)) for chunk in chunks])

        return self._transform_batches(map_batch, X)

    def _get_subspace(self) -> Subspace:
        self.ensure_ready()
        mask = self._variance > 0
        return Subspace(self._mean, self._scale, self._components[mask], self._variance[mask])

    def _compute_residual_variance(self) -> float:
        """Return the variance outside the components, or 0 if it is within rounding error."""
        moments, weights = self.moments_, self._scale**-2
        residual = moments.variance @ weights - self._variance.sum()
        cutoff = (moments.noise + EIGH_RTOL * moments.variance) @ weights
        return float(residual.where(residual > cutoff, 0.0))

    def _compute_limits(self, alpha: float) -> tuple[ControlLimits, ControlLimits]:
        component_count = len(self._get_subspace().axes)
        self._residual_sums = sums = self._residual_sums or self._compute_residual_sums()
        return compute_limits(component_count, self.moments_.count, sums, alpha)

    def _compute_residual_sums(self) -> list[float]:
        """Return the sums of the discarded eigenvalues, of their squares and of their cubes."""
        moments, total = self.moments_, self._compute_residual_variance()
        if not total:  # Then any residual above the rounding error of float32 is anomalous.
            noise = estimate_noise(moments.mean, moments.variance, torch.finfo(torch.float32).eps)
            total = max(100 * float(noise @ self._scale**-2), 1e-60)
            return [total, total**2, total**3]
        if moments.within is None:  # Match the mean and the variance of the training rows' Q.
            if self._buffers.get("_q_dispersion") is None:
                raise FxError("an earlier fx version saved no control limits: fit the PCA again")
            unit = total * max(float(self._q_dispersion) / 2, 1 / self.n_features_in_)
            return [total, total * unit, total * unit**2]
        residual = moments.covariance / self._scale / self._scale[:, None]
        residual.addmm_(self._components.T * self._variance, self._components, alpha=-1)
        return [
            total,
            float(residual.square().sum()),
            float((residual @ residual * residual).sum()),
        ]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.imputes_missing_values
        tags.input_tags.sparse = not self.imputes_missing_values
        return tags

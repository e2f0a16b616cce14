"""Hierarchical dimensionality reduction: merge the most correlated pair, and repeat."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from sklearn.utils.metaestimators import available_if
from torch import Tensor

from fx.core.moment_extractor import MomentExtractor
from fx.core.parameters import Count, Device, UnitInterval
from fx.core.state import Fitted
from fx.linalg.moments import Moments
from fx.linear.projection import project_rows
from fx.selection.base import SelectionResult, Selector, drop_features
from fx.selection.features import RTOL, FeatureBasis, Features, Groups, find_argmax, take_submatrix
from fx.typing import DataLike


def _is_selection_only(model: "CorrelationMerger") -> bool:
    return model.merge == "keep"


@dataclass(frozen=True)
class Merge:
    """One merge step: feature `target` becomes a·target + b·source."""

    target: int
    source: int
    correlation: float
    a: float
    b: float


def merge_pairs(matrix: Tensor, max_merges: int, threshold: float, rule: str) -> list[Merge]:
    """Merge up to `max_merges` pairs correlated above `threshold`. Overwrites `matrix`."""
    matrix.fill_diagonal_(0)
    l1_norms = torch.linalg.vector_norm(matrix, 1, dim=1).tolist()
    # An upper bound on each feature's maximum correlation, tightened lazily.
    bounds = torch.linalg.vector_norm(matrix, torch.inf, dim=1)
    active_mask = torch.ones_like(bounds)
    n_cols, stds = [1] * len(matrix), [1.0] * len(matrix)
    merges: list[Merge] = []
    while len(merges) < max_merges:
        i = find_argmax(bounds)
        r_vector = matrix[i].abs().mul_(active_mask)
        bound, max_r = float(bounds[i]), float(r_vector.max())
        if bound <= threshold + RTOL:
            break
        if max_r < bound * (1 - RTOL):
            bounds[i] = max_r
            continue
        i, j = sorted((i, find_argmax(r_vector)))
        r, a, b = float(matrix[i, j]), 1.0, 0.0
        if rule == "keep":  # Keep the feature with the lower total absolute correlation.
            i, j = (j, i) if l1_norms[j] < l1_norms[i] * (1 - RTOL) else (i, j)
        else:
            a = n_cols[i] / (n_cols[i] + n_cols[j]) if rule == "weighted" else 0.5
            b = 1 - a if r > 0 else a - 1
            scale_i, scale_j = a * stds[i], b * stds[j]
            stds[i] = (scale_i**2 + scale_j**2 + 2 * scale_i * scale_j * r) ** 0.5
            r_vector = (scale_i * matrix[i] + scale_j * matrix[j]) / stds[i]
            r_vector[i] = r_vector[j] = 0
            matrix[i] = matrix[:, i] = r_vector
            r_vector = r_vector.abs().mul_(active_mask)
            bounds = bounds.maximum(r_vector)
            bounds[i] = r_vector.max()
        n_cols[i] += n_cols[j]
        active_mask[j] = bounds[j] = 0
        merges.append(Merge(i, j, r, a, b))
    return merges


class CorrelationMerger(Selector, MomentExtractor):
    """Merges the most correlated pair of features, updates the correlations, and repeats.

    Args:
        n_features: Stop when this many are left.
        max_correlation: Stop when no absolute correlation is above this; 0 never stops early.
        merge: keep one of the pair; or take the mean of the standardized, sign-aligned pair; or
            a mean weighted by how many columns each side represents.
        groups: Each column's group. Columns of one name are never averaged or split.
        device: Where to fit: auto, cpu or cuda.

    Attributes:
        merges_: The merged pairs of features, in order.
        reasons_: For each column, whether it is kept, its score, and why it was dropped.
        scores_: Those scores, as an array.
        moments_: The statistics of the rows so far, which `partial_fit`, `merged_with` and `refit`
            use.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True, as_frame=True)
        >>> fx.CorrelationMerger(max_correlation=0.9).fit(X).merges_["merged"].tolist()
        ['petal length (cm)']
    """

    _mean: Tensor
    _weights: Tensor  # present if columns are averaged
    _merges = Fitted[list[tuple[str, str, float]]]()

    def __init__(
        self,
        n_features: Count | None = None,
        *,
        max_correlation: UnitInterval = 0.9,
        merge: Literal["keep", "mean", "weighted"] = "keep",
        groups: Groups = None,
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.n_features = n_features
        self.max_correlation = max_correlation
        self.merge = merge
        self.groups = groups
        self.device = device

    @property
    def merges_(self) -> pd.DataFrame:
        """The merge tree in order: each `merged` feature and the feature it was merged `into`."""
        self.ensure_ready()
        return pd.DataFrame(self._merges, columns=["merged", "into", "correlation"])

    @available_if(_is_selection_only)
    def get_support(self, indices: bool = False) -> np.ndarray:
        """Return a mask of the selected columns, or their indices if `indices` is true."""
        return super().get_support(indices)

    @available_if(_is_selection_only)
    def inverse_transform(self, X: DataLike) -> Any:
        """Return `X` in the original column layout, with zeros in the dropped columns."""
        return super().inverse_transform(X)

    def forward(self, x: Tensor) -> Tensor:
        self.ensure_ready()
        if "_weights" not in self._buffers:
            return super().forward(x)
        return project_rows(x, self._mean, self._weights)

    def _get_output_names(self, input_features: Any) -> list[str]:
        names = super()._get_output_names(input_features)
        if "_weights" not in self._buffers:
            return names
        counts = self._weights.count_nonzero(dim=1).tolist()
        return [f"{name}+{n - 1}" if n > 1 else name for name, n in zip(names, counts, strict=True)]

    def _solve_moments(self, moments: Moments) -> None:
        features = self._group_columns()
        matrix, constant_mask = self._compute_correlations(moments, features)
        results = [SelectionResult() for _ in features.names]
        drop_features(constant_mask, "constant", results)
        varying_count = constant_mask.count(False)
        max_merges = varying_count - (self.n_features or 1)
        merges = merge_pairs(matrix, max_merges, self.max_correlation, self.merge)
        if self.n_features and len(merges) < max_merges:
            warnings.warn(
                f"{varying_count - len(merges)} features are left, not {self.n_features}:"
                f" no correlation is above max_correlation={self.max_correlation}",
                stacklevel=2,
            )
        roots, weights = list(range(len(features))), [1.0] * len(features)
        for step in reversed(merges):  # from the root down to the columns
            roots[step.source] = roots[step.target]
            weights[step.source] = weights[step.target] * step.b
            weights[step.target] *= step.a
            r, root_name = abs(step.correlation), features.names[roots[step.source]]
            results[step.source] = SelectionResult(r, "correlation", r, root_name)
        names = features.names
        self._merges = [(names[m.source], names[m.target], m.correlation) for m in merges]
        self._store_selection(features, results)
        self._buffers.pop("_weights", None)
        if self.merge != "keep":
            self._store_weights(moments, features, roots, weights)

    def _compute_correlations(
        self, moments: Moments, features: Features
    ) -> tuple[Tensor, list[bool]]:
        """Return the correlations of mergeable features on the CPU, and a mask of constant ones."""
        constant_mask = (features.sum_columns(moments.variance) == 0).tolist()
        group_indices = [i for i, columns in enumerate(features.columns) if len(columns) > 1]
        if group_indices and self.merge == "keep":
            correlations = FeatureBasis.from_moments(moments, features).compute_multiple_r()
            return correlations.minimum(correlations.T), constant_mask
        first_columns = torch.tensor([columns[0] for columns in features.columns])
        matrix = take_submatrix(moments.correlation.cpu(), first_columns)
        matrix[group_indices] = matrix[:, group_indices] = 0
        return matrix, constant_mask

    def _store_weights(
        self, moments: Moments, features: Features, roots: list[int], weights: list[float]
    ) -> None:
        """Store each column's weight in each feature, shape (features, columns)."""
        output_index = {column: index for index, column in enumerate(self._support.tolist())}
        matrix = torch.zeros(len(output_index), len(moments.low), dtype=torch.float64)
        for feature, columns in enumerate(features.columns):
            for column, target in zip(columns, features.columns[roots[feature]], strict=True):
                if target in output_index:
                    matrix[output_index[target], column] = weights[feature]
        self._set_buffers(mean=moments.mean, weights=matrix.to(self.device_).div_(moments.scale))

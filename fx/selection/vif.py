"""Variance inflation factors (VIF), and backward elimination by VIF.

A column's VIF is its diagonal entry in the inverse correlation matrix. The rank cutoff is added to
the diagonal before inversion, so exact collinearity needs no special case: a VIF that is dominated
by the cutoff is reported as infinite.
"""

import math
from itertools import accumulate, pairwise
from typing import Annotated, Any

import pandas as pd
import torch
from numpy.typing import ArrayLike
from pydantic import Field
from torch import Tensor

from fx.core.layout import Layout
from fx.core.moment_extractor import MomentExtractor
from fx.core.parameters import Device
from fx.linalg.eigen import EIGH_RTOL
from fx.linalg.matmul import compute_gram
from fx.linalg.moments import Moments
from fx.runtime.arrays import match_input_type
from fx.selection.base import Results, SelectionResult, Selector, drop_features
from fx.selection.features import RTOL, FeatureBasis, Features, Groups, find_argmax, take_submatrix
from fx.typing import DataLike

MaxVIF = Annotated[float, Field(ge=1)]
_UPDATE_BATCH_SIZE = 256  # rank-one downdates per update of the full inverse


def vif(X: DataLike, *, sample_weight: ArrayLike | None = None, device: Device = "auto") -> Any:
    """Return each column's variance inflation factor: a Series for a data frame, else like `X`.

    It is infinite for a column that is constant or linearly dependent on others.
    """
    model = VIFSelector(device=device)
    model.partial_fit(X, sample_weight=sample_weight)  # only accumulates the moments
    schema = model.schema_
    features = Features.from_layout(Layout(schema.shape, list(schema.kinds) or None), None)
    basis = FeatureBasis.from_moments(model.moments_, features)
    indices = basis.feature_indices
    root, cutoff = _invert_cholesky(basis, torch.arange(len(indices), device=indices.device))
    inverse = compute_gram(root)
    diagonal, bias = inverse.diagonal(), inverse.square() @ cutoff
    vifs = torch.where(2 * bias > diagonal, torch.inf, (diagonal + bias).clamp(min=1))
    vifs = vifs.new_full((len(features),), torch.inf).index_copy_(0, indices, vifs)
    vifs = features.to_column_order(vifs)
    if isinstance(X, pd.DataFrame):
        return pd.Series(vifs.cpu().numpy(), X.columns, name="vif")
    return match_input_type(vifs, X)


class VIFSelector(Selector, MomentExtractor):
    """Drops the column with the largest variance inflation factor, updates the rest, and repeats.

    A column's score is its factor when it was dropped, or at the end.

    Args:
        max_vif: The largest factor that may remain.
        groups: Each column's group. Columns of one name are kept or dropped together.
        device: Where to fit: auto, cpu or cuda.

    Attributes:
        reasons_: For each column, whether it is kept, its score, and why it was dropped.
        scores_: Those scores, as an array.
        moments_: The statistics of the rows so far, which `partial_fit`, `merged_with` and `refit`
            use.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True, as_frame=True)
        >>> fx.VIFSelector(10).fit(X).reasons_["reason"].dropna().to_dict()
        {'petal length (cm)': 'VIF 31.26'}
    """

    def __init__(
        self, max_vif: MaxVIF = 10, *, groups: Groups = None, device: Device = "auto"
    ) -> None:
        super().__init__()
        self.max_vif = max_vif
        self.groups = groups
        self.device = device

    def _solve_moments(self, moments: Moments) -> None:
        features = self._group_columns()
        basis = FeatureBasis.from_moments(moments, features)
        self._store_selection(features, _select_features(basis, self.max_vif))


def _invert_cholesky(basis: FeatureBasis, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return lower-triangular W with WᵀW = (R + cutoff)⁻¹ for `indices`, and the cutoff."""
    matrix = take_submatrix(basis.correlation, indices)
    norm = torch.linalg.matrix_norm(matrix)  # an upper bound on the largest eigenvalue
    cutoff = basis.noise[indices] + EIGH_RTOL * norm
    cholesky_factor = torch.linalg.cholesky(matrix.diagonal_scatter(1 + cutoff))
    identity = torch.eye(len(indices), dtype=cholesky_factor.dtype, device=cholesky_factor.device)
    return torch.linalg.solve_triangular(cholesky_factor, identity, upper=False), cutoff


def _select_features(basis: FeatureBasis, max_vif: float) -> list[SelectionResult]:
    """Repeatedly drop the feature with the largest VIF above `max_vif`."""
    results = [SelectionResult(math.inf) for _ in basis.names]
    drop_features([rank == 0 for rank in basis.ranks], "constant", results)
    feature_indices = basis.feature_indices
    while active_indices := [i for i, result in enumerate(results) if result.reason is None]:
        mask = torch.isin(feature_indices, feature_indices.new_tensor(active_indices))
        root, cutoff = _invert_cholesky(basis, mask.nonzero()[:, 0])
        # Row i of the root regresses basis vector i on the preceding ones, which finds all linearly
        # dependent features at once. Dropping a group may make later ones independent.
        independent_mask = 2 * (root.square() @ cutoff) <= 1
        independent_indices = set(feature_indices[mask][independent_mask].tolist())
        if dependent_indices := [i for i in active_indices if i not in independent_indices]:
            for feature in dependent_indices:
                results[feature].mark_dropped("VIF", math.inf)
                if basis.ranks[feature] > 1:
                    break
            continue
        ranks = [basis.ranks[feature] for feature in active_indices]
        inverse = _InverseCorrelation(compute_gram(root).cpu(), ranks)  # avoids GPU synchronization
        if _eliminate_features(inverse, max_vif, [results[i] for i in active_indices]):
            break
    kept_indices = [i for i, result in enumerate(results) if result.reason is None]
    dropped_indices = [i for i, result in enumerate(results) if result.reason == "VIF"]
    if dropped_indices and kept_indices:
        correlations = basis.compute_multiple_r()[kept_indices][:, dropped_indices]
        for feature, r_values in zip(dropped_indices, correlations.T, strict=True):
            results[feature].stand_in = basis.names[kept_indices[find_argmax(r_values)]]
    return results


def _eliminate_features(inverse: "_InverseCorrelation", max_vif: float, results: Results) -> bool:
    """Drop and score the features of `inverse` in `results`. Return whether that is complete.

    Downdates lose precision as the VIFs decrease, so a decrease by 1e4 requires a new inverse.
    """
    vifs = inverse.get_vifs()
    active_mask, initial_vif = torch.ones_like(vifs, dtype=torch.bool), float(vifs.max())
    while True:
        violations = torch.where(active_mask & (vifs > max_vif * (1 + RTOL)), vifs, 0.0)
        highest_vif = float(violations.max())
        if max(highest_vif, max_vif) < 1e-4 * initial_vif and not active_mask.all():
            return False
        if not highest_vif:
            for result, factor in zip(results, vifs.clamp(min=1).tolist(), strict=True):
                result.score = factor if result.reason is None else result.score
            return True
        # Ties drop the later feature. The tolerance grows, since large VIFs are less precise.
        tie_mask = violations >= highest_vif * (1 - RTOL - 1e-15 * highest_vif)
        index = int(tie_mask.nonzero()[-1])
        results[index].score = factor = float(vifs[index])
        results[index].mark_dropped("VIF", factor)
        active_mask[index] = False
        inverse.remove_feature(index)
        vifs = inverse.get_vifs()


class _InverseCorrelation:
    """An inverse correlation matrix with rank-one downdates.

    Only the diagonal blocks are always current. Downdates of the other entries are batched.
    """

    def __init__(self, matrix: Tensor, ranks: list[int]) -> None:
        self.matrix, self.diagonal = matrix, matrix.diagonal().clone()
        self.pending_rows, self.pending_count = matrix.new_empty(_UPDATE_BATCH_SIZE, len(matrix)), 0
        self.slices = [slice(*bounds) for bounds in pairwise([0, *accumulate(ranks)])]
        self.start_indices = torch.tensor([s.start for s in self.slices], device=matrix.device)
        self.blocks = {i: matrix[s, s].clone() for i, s in enumerate(self.slices) if ranks[i] > 1}

    def get_vifs(self) -> Tensor:
        """Return 1 / (1 − R²) for each feature regressed on the others."""
        vifs = self.diagonal[self.start_indices]
        for index, block in self.blocks.items():
            vifs[index] = len(block) / torch.linalg.inv(block).trace()
        return vifs

    def remove_feature(self, index: int) -> None:
        self.blocks.pop(index, None)
        for i in range(self.slices[index].start, self.slices[index].stop):
            pending_rows = self.pending_rows[: self.pending_count]
            row = self.matrix[i] - pending_rows[:, i] @ pending_rows
            row = self.pending_rows[self.pending_count] = row * row[i].rsqrt()
            self.diagonal -= row.square()
            for j, block in self.blocks.items():
                block.addr_(row[self.slices[j]], row[self.slices[j]], alpha=-1)
            self.pending_count = (self.pending_count + 1) % _UPDATE_BATCH_SIZE
            if not self.pending_count:
                self.matrix.sub_(compute_gram(self.pending_rows))

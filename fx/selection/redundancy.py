"""Detection of features that higher-ranked features make redundant."""

from collections.abc import Collection
from itertools import accumulate

import numpy as np

from fx.selection.base import SelectionResult
from fx.selection.features import RTOL, FeatureBasis

_DUPLICATE_R = 1 - 1e-8


def find_redundancies(
    basis: FeatureBasis,
    max_correlation: float,
    max_vif: float,
    keep_indices: Collection[int],
    exempt_indices: Collection[int] = (),
    skip_indices: Collection[int] = (),
) -> dict[int, SelectionResult]:
    """Return the result for each redundant feature. Features are indexed in rank order.

    A feature is compared only with selected features of higher rank. `keep_indices` are always
    kept, `exempt_indices` are kept unless they are duplicates, and `skip_indices` are skipped.
    """
    multiple_r, correlation = basis.compute_multiple_r().numpy(), basis.correlation.cpu().numpy()
    offsets, noise = [0, *accumulate(basis.ranks)], basis.noise.cpu().numpy()
    tracker, results = _IncrementalVIF(correlation, noise, max_vif), {}
    selection: list[int] = []
    for feature in (i for i in range(len(basis.names)) if i not in skip_indices):
        if feature and feature not in keep_indices:
            mutual_r = np.minimum(multiple_r[:feature, feature], multiple_r[feature, :feature])
            if mutual_r.max() > _DUPLICATE_R:
                stand_in = basis.names[int((mutual_r > _DUPLICATE_R).argmax())]
                results[feature] = SelectionResult(reason="duplicate", stand_in=stand_in)
                continue
        is_forced = feature in keep_indices or feature in exempt_indices
        selected_r = multiple_r[np.array(selection, int), feature]
        if selection and not is_forced and selected_r.max() > max_correlation + RTOL:
            results[feature] = SelectionResult(reason="correlation", value=float(selected_r.max()))
        elif vif := tracker.add_feature(np.arange(*offsets[feature : feature + 2]), is_forced):
            results[feature] = SelectionResult(reason="VIF", value=vif)
        else:
            selection.append(feature)
            continue
        results[feature].stand_in = basis.names[selection[int(selected_r.argmax())]]
    return results


class _IncrementalVIF:
    """The VIFs of a growing feature set, from its inverse Cholesky factor."""

    def __init__(self, correlation: np.ndarray, noise: np.ndarray, limit: float) -> None:
        self.correlation, self.noise_floor = correlation, noise + 1e-10
        self.limit = limit * (1 + RTOL)
        self.root = np.zeros_like(correlation)
        self.indices, self.vifs = np.empty(0, int), np.empty(0)
        self.checked_mask = np.empty(0, bool)  # single columns that are within the limit

    def add_feature(self, indices: np.ndarray, is_forced: bool) -> float | None:
        """Add the basis vectors `indices`, or return the VIF above `limit` that they cause."""
        if not len(indices) or np.isinf(self.limit):
            return None
        rank = len(self.indices)
        inverse_factor = self.root[:rank, :rank]
        projection = inverse_factor @ self.correlation[np.ix_(self.indices, indices)]
        residual = self.correlation[np.ix_(indices, indices)] - projection.T @ projection
        eigvals, eigvecs = np.linalg.eigh(residual)
        vif = 1 / eigvals.mean() if eigvals.mean() > self.noise_floor[indices].max() else np.inf
        whitening = (eigvecs / np.sqrt(eigvals.clip(min=self.noise_floor[indices].max()))).T
        factor_rows = np.hstack([-whitening @ (projection.T @ inverse_factor), whitening])
        vifs = np.append(self.vifs, np.zeros(len(indices))) + np.square(factor_rows).sum(axis=0)
        max_vif = vifs[:rank][self.checked_mask].max(initial=vif)
        if max_vif > self.limit and rank and not is_forced:
            return float(vif if np.isinf(vif) else max_vif)
        self.root[rank : rank + len(indices), : rank + len(indices)] = factor_rows
        self.indices, self.vifs = np.append(self.indices, indices), vifs
        mask = np.append(self.checked_mask, [len(indices) == 1] * len(indices))
        self.checked_mask = mask & (vifs <= self.limit)
        return None

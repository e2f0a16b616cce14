"""Label error detection by a vote of the nearest neighbors, weighed with a linear classifier."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse as sp

from fx.core.parameters import Device
from fx.formatting import format_label
from fx.quality.ridge import RidgeBasis
from fx.runtime.memory import get_chunk_size
from fx.runtime.parallel import limit_intra_op_threads

_MIN_MARGIN = 0.1  # of another label over the assigned one
_MAX_LEAD = 0.1  # of the assigned label in the classifier, above which a row needs no search
_MAX_PREDICTION = 2  # of an indicator, in magnitude
_MAX_DISTANCE_RATIO = 5  # of a fitted row from the median, over the 90th percentile

NeighborSearch = Callable[[np.ndarray], np.ndarray]
"""Maps row indices to the indices of their neighbors, of shape (rows, k)."""


def find_label_errors(
    labels: np.ndarray | None,
    find_neighbors: NeighborSearch,
    groups: np.ndarray,
    x: np.ndarray,
    device: Device = "auto",
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the rows that probably have another label, by descending margin, with their votes.

    `groups` has the first row index of each row's duplicate group, which counts once. The margin
    is that of the neighbors' votes, averaged with that of a ridge classifier on `x`.
    """
    codes, classes = pd.factorize(np.full(len(x), np.nan) if labels is None else labels)
    roots = np.flatnonzero((groups == np.arange(len(x))) & (codes >= 0))
    if len(roots) < 2:
        scores = dict.fromkeys(["votes_for_likely", "votes_for_given", "score"], np.empty(0))
        return np.empty(0, int), {"likely_label": np.empty(0, str), **scores}
    classifier = _Classifier.from_features(x, codes, groups, roots, device)
    rows = np.flatnonzero((classifier.compute_leads() <= _MAX_LEAD) & (codes >= 0))
    neighbors = find_neighbors(rows)
    # A linear model underrates small and nonconvex classes. It doubts their correct labels, and
    # supports wrong labels among them, so add the neighbors that differ from a confirmed label.
    is_confirmed = _count_votes(codes, groups, rows, neighbors)[1] > 0.5
    differs = (codes[neighbors] != codes[rows, None]) & (codes[neighbors] >= 0)
    is_added = np.isin(groups, neighbors[is_confirmed[:, None] & differs]) & (codes >= 0)
    is_added[rows] = False
    added_rows = np.flatnonzero(is_added)
    rows, neighbors = np.r_[rows, added_rows], np.r_[neighbors, find_neighbors(added_rows)]

    votes, label_votes = _count_votes(codes, groups, rows, neighbors)
    is_suspect = label_votes <= 0.5  # The classifier cannot overrule a majority.
    rows, neighbor_codes = rows[is_suspect], codes[neighbors[is_suspect]]
    votes, label_votes = votes[is_suspect], label_votes[is_suspect]
    predictions = classifier.predict_candidates(rows, np.c_[codes[rows], neighbor_codes])
    margins = (votes - label_votes[:, None] + predictions[:, 1:] - predictions[:, :1]) / 2
    margins[neighbor_codes < 0] = 0
    order = np.lexsort((rows, -margins.max(axis=1)))
    order = order[margins.max(axis=1)[order] > _MIN_MARGIN]
    cells = order, margins.argmax(axis=1)[order]
    return rows[order], {
        "likely_label": np.array([*map(format_label, classes)], object)[neighbor_codes[cells]],
        "votes_for_likely": votes[cells].round(2),
        "votes_for_given": label_votes[order].round(2),
        "score": margins[cells].round(2),
    }


def _count_votes(
    codes: np.ndarray, groups: np.ndarray, rows: np.ndarray, neighbors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the votes for the label of each of `neighbors`, and for the labels of `rows`."""
    neighbor_codes, weights = codes[neighbors], 1 / np.sqrt(np.arange(1, neighbors.shape[1] + 1))
    # A class smaller than the neighbor count cannot get every vote, so normalize each class's votes
    # by its attainable maximum, with a floor of three votes.
    root_codes = codes[groups == np.arange(len(groups))]
    class_sizes = np.bincount(root_codes + 1, minlength=codes.max() + 2)[1:]
    peer_counts = class_sizes[neighbor_codes] - (neighbor_codes == codes[groups[rows], None])
    max_votes = weights.cumsum()[peer_counts.clip(min(3, len(weights)), len(weights)) - 1]
    # For each neighbor, sum the votes of all neighbors with the same label.
    is_same_label = neighbor_codes[:, :, None] == neighbor_codes[:, None]
    votes = np.einsum("ijk,k->ij", is_same_label, weights) / max_votes * (neighbor_codes >= 0)
    return votes, np.where(neighbor_codes == codes[rows, None], votes, 0).max(axis=1)


def _exclude_distant_rows(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `rows` without extreme outliers, one of which can determine a least-squares fit."""
    deviations = x - np.median(x[rows[:: -(-len(rows) // 64)]], axis=0)
    with np.errstate(over="ignore"):
        sq_distances = np.vecdot(deviations, deviations)[rows]
    typical = np.quantile(sq_distances, 0.9, method="higher")
    return rows[sq_distances / _MAX_DISTANCE_RATIO**2 <= typical]


@dataclass(frozen=True)
class _Classifier:
    """Ridge regression of the class indicators. It predicts a row without its duplicate group."""

    ridge: RidgeBasis
    coefficients: np.ndarray  # (classes, basis columns)
    codes: np.ndarray
    groups: np.ndarray

    @classmethod
    def from_features(
        cls, x: np.ndarray, codes: np.ndarray, groups: np.ndarray, roots: np.ndarray, device: Device
    ) -> "_Classifier":
        roots = _exclude_distant_rows(x, roots)
        ridge, shape = RidgeBasis.from_features(x, roots, device), (codes.max() + 1, len(x))
        indicators = sp.csr_array((np.ones(len(roots), np.float32), (codes[roots], roots)), shape)
        return cls(ridge, indicators @ ridge.basis, codes, groups)

    def compute_leads(self) -> np.ndarray:
        """Return each row's prediction for its label minus that for the best other class."""
        class_count, column_count = self.coefficients.shape
        if class_count > column_count:  # Leads would be small, and larger in size than the basis.
            return np.zeros(len(self.codes))
        is_label = self.codes[:, None] == np.arange(class_count)
        with limit_intra_op_threads():  # NumPy's BLAS threads would spin during the search.
            predictions = (self.ridge.basis @ self.coefficients.T)[self.groups]
        predictions = self.ridge.remove_own_target(self.groups, predictions, is_label[self.groups])
        best_other = predictions.max(axis=1, where=~is_label, initial=0)
        return predictions.sum(axis=1, where=is_label) - best_other

    def predict_candidates(self, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Predict the indicators of the classes `candidates`, of shape (rows, candidates)."""
        roots, predictions = self.groups[rows], np.empty(candidates.shape, np.float32)
        chunk_size = get_chunk_size(candidates.shape[1] * self.coefficients.shape[1])
        for span in (slice(start, start + chunk_size) for start in range(0, len(rows), chunk_size)):
            coefficients = self.coefficients[candidates[span]]
            predictions[span] = np.matvec(coefficients, self.ridge.basis[roots[span]])
        is_own_label = candidates == self.codes[roots, None]
        predictions = self.ridge.remove_own_target(roots, predictions, is_own_label)
        # An outlier's predictions are extrapolations, which would outrank every real label error.
        return predictions * (abs(predictions) <= _MAX_PREDICTION).all(axis=1, keepdims=True)

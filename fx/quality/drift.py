"""Two-sample permutation tests on features, and a score for each row of the second sample.

Every model here is fitted on the pooled rows without knowing their sample. Permuting the sample
labels therefore gives exact p-values, and needs no refitting.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.optimize import nnls
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score

from fx.core.parameters import Device
from fx.neighbors.estimator import Neighbors
from fx.quality.ridge import RidgeBasis
from fx.runtime.memory import get_chunk_size

MAX_TEST_ROWS = 5000
"""The rows of each sample that the tests use."""

_NEIGHBOR_COUNT = 14
_MIN_PERMUTATION_COUNT = 999
_TEST_NAMES = ("linear", "neighbors", "spread")


@dataclass(frozen=True)
class FeatureDrift:
    """The `p_values` of the tests, and the `scores` of the current rows with their `auc`."""

    p_values: dict[str, float]
    scores: np.ndarray  # in standard deviations of the reference rows' scores, above their mean
    auc: float


def compare_features(
    x: np.ndarray, reference_count: int, alpha: float, seed: int, device: Device
) -> FeatureDrift:
    """Test whether the rows of `x` after the first `reference_count` differ from those before.

    `linear` detects a shift along any direction, `neighbors` regions in which current rows
    concentrate, and `spread` rows that are more or less isolated than the reference rows.
    """
    rng, is_current = np.random.default_rng(seed), np.arange(len(x)) >= reference_count
    samples = [
        rng.permutation(np.flatnonzero(m))[:MAX_TEST_ROWS] for m in (~is_current, is_current)
    ]
    # Shuffled, because the search breaks ties between equal rows by their order.
    rows = rng.permutation(np.concatenate(samples))
    other_rows = np.setdiff1d(np.flatnonzero(is_current), rows)
    x, y = x[np.r_[rows, other_rows]], is_current[rows]
    row_count, k = len(rows), min(_NEIGHBOR_COUNT, len(rows) // 2)
    index = Neighbors(k, metric="euclidean", device=device).fit(x[:row_count])
    distances, neighbors = index.kneighbors()
    if len(other_rows):
        pairs = zip((distances, neighbors), index.kneighbors(x[row_count:]), strict=True)
        distances, neighbors = map(np.concatenate, pairs)
    ridge = RidgeBasis.from_features(x, np.arange(row_count), device)
    isolation = rankdata(distances.mean(axis=1)).astype(np.float32) / len(x)

    targets, basis = (y - y.mean()).astype(np.float32), ridge.basis[:row_count]
    members = np.c_[np.arange(row_count), neighbors[:row_count]].ravel()
    offsets = np.arange(0, len(members) + 1, k + 1)
    graph = sp.csr_array((np.ones(len(members), np.float32), members, offsets), (row_count,) * 2)

    def compute_statistics(targets: np.ndarray) -> np.ndarray:
        """Return each test's statistic for each column of centered `targets`."""
        fit = np.square(basis.T @ targets).sum(axis=0) - ridge.leverage[:row_count] @ targets**2
        # The exponential lets a few neighborhoods of only current rows outweigh all the others.
        excess = np.exp(graph @ targets).sum(axis=0, dtype=float)
        return np.stack([fit, excess, abs(isolation[:row_count] @ targets)])

    observed = compute_statistics(targets[:, None])
    observed -= 1e-4 * abs(observed) + 1e-4  # Ties count as reaching it, despite rounding.
    permutation_count = max(_MIN_PERMUTATION_COUNT, math.ceil(20 / alpha))
    counts, chunk_size = np.ones(len(_TEST_NAMES)), get_chunk_size(row_count)
    for start in range(0, permutation_count, chunk_size):
        permutations = np.tile(targets, (min(chunk_size, permutation_count - start), 1))
        permutations = np.ascontiguousarray(rng.permuted(permutations, axis=1).T)
        counts += (compute_statistics(permutations) >= observed).sum(axis=1)
    p_values = dict(zip(_TEST_NAMES, (counts / (permutation_count + 1)).tolist(), strict=True))

    predictions = ridge.basis @ (basis.T @ targets[:, None])
    own_targets = np.pad(targets, (0, len(other_rows)))[:, None]
    linear_scores = ridge.remove_own_target(np.arange(len(x)), predictions, own_targets)
    scores = _combine_scores(
        np.c_[linear_scores, y[neighbors].mean(axis=1), isolation, -isolation], y
    )
    order = np.r_[rows, other_rows].argsort()[len(samples[0]) :]
    # A held-out row's copy in the other sample has the opposite label, which inverts the scores.
    auc = max(float(roc_auc_score(y, scores[:row_count])), 0.5)
    return FeatureDrift(p_values, scores[order], auc)


def _combine_scores(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the sum of the held-out `scores`, with nonnegative weights, that best predicts `y`."""
    row_count = len(y)
    scores = scores - scores[:row_count].mean(axis=0)
    weights = nnls(scores[:row_count], y - y.mean())[0]
    combined = scores @ weights if weights.any() else scores[:, 0]
    reference_scores = combined[:row_count][~y]
    return (combined - reference_scores.mean()) / (reference_scores.std() or combined.std() or 1)

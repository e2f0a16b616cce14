"""Selection of representative rows: the most central row of each k-means cluster."""

import numpy as np

from fx.cluster.kmeans import KMeans
from fx.core.parameters import Device
from fx.neighbors.estimator import Neighbors
from fx.runtime.suppression import suppress_warnings

_MAX_RUN_COUNT = 5  # Several runs more often give a small group a cluster of its own.
_RUN_BUDGET_FLOPS = 1 << 29
_MAX_LABELED_CLUSTERS = 1000


def select_representatives(
    x: np.ndarray, sample_count: int, is_labeled: np.ndarray, seed: int, device: Device
) -> np.ndarray:
    """Return the indices of `sample_count` unlabeled rows, the most useful first.

    There is a cluster for each labeled row too. The new rows come from the clusters whose members
    they bring nearest to a label or, without labels, from all clusters by descending size.
    """
    extra_count = min(int(is_labeled.sum()), max(4 * sample_count, _MAX_LABELED_CLUSTERS))
    cluster_count = sample_count + extra_count
    run_count = int(np.clip(_RUN_BUDGET_FLOPS // (x.size * cluster_count), 1, _MAX_RUN_COUNT))
    with suppress_warnings():  # Duplicates may leave clusters empty.
        kmeans = KMeans(cluster_count, n_init=run_count, random_state=seed, device=device).fit(x)
    labels = kmeans.labels_
    center_distances = _compute_sq_distances(x, kmeans.cluster_centers_[labels])
    # A text without known terms is all zeros, which is near any diffuse cluster's center.
    center_distances[~x.any(axis=1)] = np.inf
    order = np.lexsort((center_distances, labels))
    order = order[~is_labeled[order]]
    clusters, first_indices = np.unique(labels[order], return_index=True)
    candidates = order[first_indices]

    representatives = np.arange(len(x))[:cluster_count]
    representatives[clusters] = candidates
    new_distances = _compute_sq_distances(x, x[representatives[labels]])
    if is_labeled.any():
        index = Neighbors(1, metric="euclidean", device=device).fit(x[is_labeled])
        old_distances = np.square(index.transform(x)[:, 0], dtype=float)
        gains = np.bincount(labels, (old_distances - new_distances).clip(0))[clusters]
        candidates = candidates[np.argsort(-gains, kind="stable")]
    # If clusters are empty or fully labeled, continue with the least represented rows.
    remainder = np.setdiff1d(order, candidates)
    remainder = remainder[np.argsort(-new_distances[remainder], kind="stable")]
    return np.r_[candidates, remainder][:sample_count]


def _compute_sq_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    differences = a - b
    return np.einsum("ij,ij->i", differences, differences, dtype=float)

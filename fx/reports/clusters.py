"""The clusters of a map: k-means on its coordinates, so that each is one region."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.cluster.vq import vq
from scipy.spatial.distance import cdist
from sklearn.metrics import silhouette_score

from fx.cluster.kmeans import KMeans
from fx.exceptions import FxError
from fx.formatting import pluralize

_SAMPLE_SIZE = 1000  # points on which the cluster count is selected
_MAX_AUTO_COUNT = 20  # the size of the palette
_MIN_MEAN_SIZE = 10
_COUNT_EXPONENT = 0.15  # Favors more clusters, or one distant group would make two the best.


@dataclass(frozen=True)
class MapClusters:
    """The `names` of the clusters, largest first, and their `centers` in map coordinates."""

    centers: np.ndarray
    names: list[str]

    def get_names(self, points: np.ndarray) -> np.ndarray:
        """Return the name of each point's cluster."""
        return np.array(self.names, object)[assign_points(points, self.centers)]

    def find_anchors(self, points: np.ndarray) -> np.ndarray:
        """Return the index of the point at which to write each name. A center may be in a gap."""
        codes = assign_points(points, self.centers)
        medians = [np.median(points[codes == code], axis=0) for code in range(len(self.names))]
        return assign_points(np.array(medians), points)


def assign_points(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the index of the nearest of `centers` for each of `points`."""
    return vq(points.astype(float), centers.astype(float))[0]


def find_centers(points: np.ndarray, n_clusters: int | None = None) -> np.ndarray:
    """Return the centers of `n_clusters` clusters, by default as many as the silhouette favors.

    The default finds none in a map that is too small for two clusters.
    """
    distinct_count = len(np.unique(points, axis=0))
    if n_clusters is None:
        n_clusters = _select_cluster_count(points)
    if n_clusters > distinct_count:
        count_text = pluralize(distinct_count, "distinct point")
        raise FxError(f"--clusters is {n_clusters}, but the map has only {count_text}")
    return _fit_kmeans(points, n_clusters).cluster_centers_ if n_clusters else points[:0]


def _fit_kmeans(points: np.ndarray, n_clusters: int) -> KMeans:
    return KMeans(n_clusters, n_init=3, device="cpu").fit(points)


def _select_cluster_count(points: np.ndarray) -> int:
    sample = np.random.default_rng(0).permutation(points)[:_SAMPLE_SIZE]
    min_count = min(max(2, round(math.sqrt(len(points)) / 8)), _MAX_AUTO_COUNT // 2)
    distinct_count = len(np.unique(sample, axis=0))
    max_count = min(_MAX_AUTO_COUNT, len(sample) // _MIN_MEAN_SIZE, distinct_count)
    distances = cdist(sample, sample)

    def compute_score(n_clusters: int) -> float:
        labels = _fit_kmeans(sample, n_clusters).labels_
        return n_clusters**_COUNT_EXPONENT * silhouette_score(
            distances, labels, metric="precomputed"
        )

    counts = range(max(2, min(min_count, max_count)), max_count + 1)
    return max(counts, key=compute_score, default=0)

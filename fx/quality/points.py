"""Features as points whose Euclidean distances rank like a metric."""

import numpy as np

from fx.collection import Collection, Metric


def convert_to_points(x: np.ndarray, metric: Metric) -> np.ndarray:
    """Return `x` as floats, scaled to unit length for the cosine metric."""
    x = x.astype(np.result_type(x.dtype, np.float32), copy=False)
    if metric == "euclidean":
        return x
    norms = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=float))[:, None]
    return x / np.where((norms > 0) & np.isfinite(norms), norms, 1).astype(x.dtype)


def compute_points(collection: Collection, metric: Metric | None) -> np.ndarray:
    """Return the points of the collection's features, or else of its default features."""
    collection = collection.fit_default_steps(max_features=None)
    return convert_to_points(collection.matrix, metric or collection.default_metric)

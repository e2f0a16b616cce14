"""Outlier detection by the distance to the nearest neighbors."""

import numpy as np

_NEIGHBOR_COUNT = 3
_MIN_SCORE = 3.0  # robust standard deviations above the median
_MAX_FRACTION = 0.05  # A larger fraction of the rows is a long tail, not outliers.


def find_outliers(
    distances: np.ndarray, roots: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the outliers' row indices, by descending score, and their distances and scores.

    `distances` has each row's sorted neighbor distances. `roots` has one row per duplicate group.
    """
    distance = distances[:, :_NEIGHBOR_COUNT].mean(axis=1) if distances.size else distances.sum(1)
    median, quartile = np.quantile(distance[roots], [0.5, 0.75])
    # For a normal distribution, the upper quartile is 0.6745 deviations above the median.
    score = (distance - median) / (max(quartile - median, 0.05 * median) / 0.6745 or 1.0)
    rows = np.argsort(-score, kind="stable")[: int(np.ceil(_MAX_FRACTION * len(distance)))]
    rows = rows[score[rows] > _MIN_SCORE]
    return rows, {"distance": distance[rows], "score": score[rows].round(2)}

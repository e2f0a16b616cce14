"""The duplicates, outliers and label errors of a collection, as data frames."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fx.collection import Collection, Metric
from fx.exceptions import FxError
from fx.neighbors.estimator import Neighbors
from fx.quality.duplicates import find_duplicate_groups
from fx.quality.label_errors import find_label_errors
from fx.quality.outliers import find_outliers
from fx.quality.points import convert_to_points

_NEIGHBOR_COUNT = 10


@dataclass
class Findings:
    """Data frames indexed by row position. Each is computed on first use, from shared searches."""

    collection: Collection
    metric: Metric
    threshold: float | None = None

    def __post_init__(self) -> None:
        if len(self.collection.rows) < 2:
            raise FxError("inspection needs at least 2 rows, but there is only one row")

    @cached_property
    def duplicates(self) -> pd.DataFrame:
        collection, (groups, similarity) = self.collection, self._duplicate_groups
        rows = np.flatnonzero(np.bincount(groups)[groups] > 1)
        rows = rows[groups[rows].argsort(kind="stable")]
        group_ids = np.unique(groups[rows], return_inverse=True)[1] + 1
        a, b = (
            convert_to_points(collection.matrix[indices].astype(float), self.metric)
            for indices in (rows, groups[rows])
        )
        sq_distances = np.square(a - b).sum(axis=1)
        distances = sq_distances / 2 if self.metric == "cosine" else np.sqrt(sq_distances)

        def has_mixed_values(values: np.ndarray | None) -> np.ndarray:
            series = pd.Series(np.zeros(len(rows)) if values is None else values[rows])
            return series.groupby(group_ids).transform("nunique").to_numpy() > 1

        columns, _ = collection.get_all_columns()
        splits = [values for name, values in columns.items() if name.casefold() == "split"]
        metrics = {
            "distance": distances.round(6),
            "similarity": similarity[rows].round(3),
            "crosses_labels": has_mixed_values(collection.rows.labels),
            "crosses_splits": has_mixed_values(splits[0] if splits else None),
        }
        return collection.build_table(rows, {"group": group_ids}, metrics)

    @cached_property
    def outliers(self) -> pd.DataFrame:
        rows, scores = find_outliers(self._group_graph[0], np.unique(self._duplicate_groups[0]))
        return self.collection.build_table(rows, {}, scores)

    @cached_property
    def label_errors(self) -> pd.DataFrame:
        collection, groups = self.collection, self._duplicate_groups[0]
        x = convert_to_points(collection.matrix, self.metric)
        search, device = self._find_row_neighbors, collection.device
        rows, votes = find_label_errors(self.labels, search, groups, x, device)
        return collection.build_table(rows, {}, votes)

    @cached_property
    def labels(self) -> np.ndarray | None:
        """The class of each row, or None if the target is absent or a quantity."""
        labels = self.collection.rows.labels
        if labels is None or self.collection.source.get_target_kind(labels) != "classes":
            return None
        return None if pd.isna(labels).all() else labels

    @property
    def neighbors(self) -> np.ndarray:
        """The indices of each row's neighbors outside its duplicate group, one per group."""
        return self._group_graph[1]

    def _find_row_neighbors(self, rows: np.ndarray) -> np.ndarray:
        """Return `neighbors[rows]`. Unless all rows were searched already, search only these."""
        groups = self._duplicate_groups[0]
        if "_row_graph" in vars(self) or "_group_graph" in vars(self):
            return self.neighbors[rows]
        roots = np.flatnonzero(groups == np.arange(len(groups)))
        if not len(rows):
            return np.empty((0, min(_NEIGHBOR_COUNT, len(roots) - 1)), int)
        matches = roots[self._root_index.kneighbors(self.collection.matrix[groups[rows]])[1]]
        # If the root is not the first match, the first is equally near and can replace it.
        return np.where(matches == groups[rows, None], matches[:, :1], matches)[:, 1:]

    @cached_property
    def _root_index(self) -> Neighbors:
        x, roots = self.collection.matrix, np.unique(self._duplicate_groups[0])
        k, device = min(_NEIGHBOR_COUNT + 1, len(roots)), self.collection.device
        index = Neighbors(k, metric=self.metric, device=device)
        return index.fit(x if len(roots) == len(x) else x[roots])

    @cached_property
    def _row_graph(self) -> tuple[np.ndarray, np.ndarray]:
        return self.collection.find_neighbors(_NEIGHBOR_COUNT, self.metric)

    @cached_property
    def _duplicate_groups(self) -> tuple[np.ndarray, np.ndarray]:
        collection = self.collection
        if collection.files is None and collection.texts is None:  # Only equal rows match.
            neighbors = np.empty((len(collection.rows), 0), int)
        else:
            neighbors = self._row_graph[1]
        return find_duplicate_groups(collection, self.metric, neighbors, self.threshold)

    @cached_property
    def _group_graph(self) -> tuple[np.ndarray, np.ndarray]:
        """The neighbor distances and indices, with each group once: copies support each other."""
        roots, inverse = np.unique(self._duplicate_groups[0], return_inverse=True)
        if len(roots) == len(inverse):
            return self._row_graph
        distances, neighbors = self.collection.find_neighbors(_NEIGHBOR_COUNT, self.metric, roots)
        return distances[inverse], roots[neighbors][inverse]

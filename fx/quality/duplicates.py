"""Duplicate detection: features propose candidate pairs, and the raw items confirm them.

A feature threshold is not sufficient: in embedding space, a cropped duplicate is as far from its
source as a different image of the same subject.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components
from sklearn.feature_extraction.text import HashingVectorizer

from fx.collection import Collection, Metric
from fx.core.schema import ENCODABLE_KINDS
from fx.neighbors.estimator import Neighbors
from fx.preprocessing.column_selection import include_passthrough_columns
from fx.quality.image_duplicates import Thumbnails, compute_layout_vectors
from fx.runtime.arrays import hash_rows, to_tensor

IMAGE_THRESHOLD, TEXT_THRESHOLD = 0.92, 0.8

_LAYOUT_NEIGHBORS = 3

Comparator = Callable[[np.ndarray], np.ndarray]
"""Maps row index pairs of shape (n_pairs, 2) to their similarities."""


def find_duplicate_groups(
    collection: Collection, metric: Metric, neighbors: np.ndarray, threshold: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's group as its first row index, and its best similarity within the group.

    `neighbors` has each row's neighbor indices. Except for images and texts, only equal rows match.
    """
    rows, exact_groups = np.arange(len(neighbors)), _group_equal_rows(collection)
    comparator: Comparator
    if collection.files is not None:
        images = Thumbnails.from_files(collection.files)
        index = Neighbors(min(_LAYOUT_NEIGHBORS, len(rows) - 1), device="cpu")
        index.fit(compute_layout_vectors(images.images))
        candidates, comparator = index.kneighbors()[1], partial(images.compare_pairs, exact_groups)
        threshold = threshold or IMAGE_THRESHOLD
    elif collection.texts is not None:
        # Texts of unknown tokens have equal features, so neighbors may miss exact duplicates.
        candidates = _find_first_indices(pd.factorize(collection.texts)[0])
        comparator, threshold = _make_text_comparator(collection.texts), threshold or TEXT_THRESHOLD
    else:
        return exact_groups, np.ones(len(rows))
    graph = _DuplicateGraph(len(rows), comparator, threshold)
    graph.add_pairs(_list_pairs(rows, np.c_[exact_groups, neighbors, candidates]))
    # Members of a large group fill each other's neighbor lists, so search again among roots.
    group_count = len(rows)
    while len(roots := np.unique(components := graph.find_components())) < group_count:
        group_count, is_group = len(roots), np.bincount(components)[roots] > 1
        if group_count > 1:
            k = min(neighbors.shape[1], group_count - 1) + 1
            root_index = Neighbors(k, metric=metric, device=collection.device)
            root_index.fit(collection.matrix[roots])
            matches = root_index.kneighbors(collection.matrix[roots[is_group]])[1]
            graph.add_pairs(_list_pairs(roots[is_group], roots[matches]))
    return graph.split_components()


class _DuplicateGraph:
    """The compared row pairs. Those whose similarity reaches `threshold` are edges."""

    def __init__(self, row_count: int, comparator: Comparator, threshold: float) -> None:
        self.row_count, self.comparator, self.threshold = row_count, comparator, threshold - 1e-6
        self.compared_keys = np.empty(0, np.int64)
        self.edges: dict[int, dict[int, float]] = defaultdict(dict)

    def add_pairs(self, pairs: np.ndarray) -> None:
        keys = np.unique(np.sort(pairs, axis=1) @ [self.row_count, 1])
        keys = keys[~np.isin(keys, self.compared_keys)]
        self.compared_keys = np.r_[self.compared_keys, keys]
        self._add_edges(np.c_[np.divmod(keys, self.row_count)])

    def find_components(self) -> np.ndarray:
        """Return the first row index of each row's connected component."""
        pairs = np.array([(i, j) for i, neighbors in self.edges.items() for j in neighbors], int)
        shape = (self.row_count, self.row_count)
        matrix = sp.coo_array((np.ones(len(pairs)), pairs.reshape(-1, 2).T), shape=shape)
        return _find_first_indices(connected_components(matrix, directed=False)[1])

    def split_components(self) -> tuple[np.ndarray, np.ndarray]:
        """Group only direct duplicates of each root, because similarity is not transitive."""
        groups, similarity, edges = np.arange(self.row_count), np.zeros(self.row_count), self.edges
        open_set = set(edges)
        for root in (row for row in sorted(edges) if row in open_set):
            members, visit_set = {root}, {root}
            while frontier := {j for i in members for j in edges[i] if j in open_set} - visit_set:
                visit_set |= frontier
                pairs = [(root, row) for row in sorted(frontier) if row not in edges[root]]
                self._add_edges(np.array(pairs, int))
                members |= frontier & edges[root].keys()
            open_set -= members
            for row in members:
                groups[row] = root
                similarity[row] = max((s for r, s in edges[row].items() if r in members), default=0)
        return groups, similarity

    def _add_edges(self, pairs: np.ndarray) -> None:
        if len(pairs):
            scores = self.comparator(pairs)
            is_duplicate = scores >= self.threshold
            pairs, scores = pairs[is_duplicate], scores[is_duplicate]
            for (i, j), score in zip(pairs.tolist(), scores.tolist(), strict=True):
                self.edges[i][j] = self.edges[j][i] = score


def _list_pairs(rows: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    pairs = np.c_[rows.repeat(neighbors.shape[1]), neighbors.ravel()]
    return pairs[pairs[:, 0] != pairs[:, 1]]


def _group_equal_rows(collection: Collection) -> np.ndarray:
    """Hash the raw values, because features of equal rows may differ by rounding.

    A table's dates and free text count too, even if they are not features.
    """
    hashes, source = [], collection.source
    if source.schema.is_table:
        source = include_passthrough_columns(source, ENCODABLE_KINDS)
    for batch in source:
        matrix = batch.values
        if isinstance(matrix, pd.DataFrame):
            hashes.append(pd.util.hash_pandas_object(matrix, index=False).to_numpy())
        else:
            hashes.append(hash_rows(matrix if sp.issparse(matrix) else to_tensor(matrix)))
    return _find_first_indices(np.concatenate(hashes))


def _find_first_indices(keys: np.ndarray) -> np.ndarray:
    _, first_indices, codes = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices[codes]


def _make_text_comparator(texts: np.ndarray) -> Comparator:
    """Return a function that computes the Jaccard index of character 4-gram sets."""
    documents = [f"  {' '.join(str(text).casefold().split())}  " if text else "" for text in texts]
    vectorizer = HashingVectorizer(analyzer="char", ngram_range=(4, 4), binary=True, norm=None)
    ngrams = sp.csr_array(vectorizer.transform(documents))
    ngram_counts = ngrams.sum(axis=1)

    def compare_pairs(pairs: np.ndarray) -> np.ndarray:
        chunks = np.array_split(pairs, 1 + len(pairs) * ngrams.nnz // len(documents) // 10_000_000)
        products = (ngrams[chunk[:, 0]].multiply(ngrams[chunk[:, 1]]) for chunk in chunks)
        overlap = np.concatenate([product.sum(axis=1) for product in products])
        return overlap / np.maximum(ngram_counts[pairs].sum(axis=1) - overlap, 1)

    return compare_pairs

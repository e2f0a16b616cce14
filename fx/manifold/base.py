"""Base class of t-SNE and UMAP: PCA reduction, neighbor graph and out-of-sample embedding."""

import warnings
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from sklearn.preprocessing import normalize
from torch import Tensor

from fx.core.batch import Batch
from fx.core.matrix_extractor import MatrixExtractor, offload_to_gpu
from fx.core.parameters import draw_seed
from fx.core.source import Source
from fx.core.state import Fitted, expose_buffer
from fx.exceptions import FxError
from fx.formatting import format_label
from fx.linear.pca import PCA
from fx.linear.projection import project_rows
from fx.neighbors.exact import SearchResult, search_all_points
from fx.neighbors.index import Index
from fx.runtime.arrays import (
    Matrix,
    as_float,
    get_compute_dtype,
    get_dtype,
    hash_rows,
    match_input_type,
    to_tensor,
)
from fx.runtime.devices import use_full_precision
from fx.runtime.transfers import upload_tensor
from fx.typing import DataLike

Metric = Literal["euclidean", "cosine", "precomputed"]

MAX_EXACT_SEARCH_ROWS = {"cpu": 2000, "cuda": 46_000}
"""Up to this row count, exact neighbor search is faster than the inverted file index."""


class NeighborEmbedding(MatrixExtractor):
    """Base class of estimators that embed a k-nearest-neighbor graph."""

    title: ClassVar[str]
    n_components: int
    metric: Metric
    pca_components: int | None
    random_state: int | None

    not_exportable = "embedding a new row requires a neighbor search and an optimization"
    _accepts_sparse = True

    _embedding: Tensor
    _points: Tensor  # the reduced training rows; this and the next three form an `Index`
    _rows: Tensor
    _centroids: Tensor
    _offsets: Tensor
    _mean: Tensor
    _axes: Tensor  # present if PCA reduces the rows
    _scale: Tensor
    _class_codes: Tensor  # present with `_classes`
    _row_metadata: Tensor  # UTF-8, present after `set_row_metadata`
    _classes = Fitted[list[str] | None](default=None)
    _probes = Fitted[int](default=0)
    _metric = Fitted[str]()
    _is_float64 = Fitted[bool]()

    embedding_ = expose_buffer("_embedding", "The embedding, shape (rows, n_components).")
    neighbor_recall_ = Fitted[float]("The fraction of 10 nearest neighbors kept.")
    n_iter_ = Fitted[int]("The number of iterations run.")

    @property
    def labels_(self) -> np.ndarray | None:
        """Each fitted row's class as text, or None if `fit` was given no classes."""
        self.require_fitted()
        if self._classes is None:
            return None
        return np.array([*self._classes, None], object)[self._class_codes.cpu().numpy()]

    def fit_transform(self, X: DataLike, y: ArrayLike | None = None, **kwargs: object) -> Any:
        """Fit to `X` and return its embedding."""
        self.fit(X, y, **kwargs)
        dtype = torch.float64 if self._is_float64 else torch.float32
        return match_input_type(self._embedding.to(dtype, copy=True), X)

    @offload_to_gpu
    def transform(self, X: DataLike) -> Any:
        """Embed new rows into the fitted embedding."""
        return super().transform(X)

    @offload_to_gpu
    def nearest_rows(self, X: DataLike, n_neighbors: int = 1) -> Any:
        """Return the indices of each row's `n_neighbors` nearest training rows, nearest first."""
        return self._transform_batches(lambda x: self._find_neighbors(x, n_neighbors).indices, X)

    @offload_to_gpu
    def kneighbors(self, X: DataLike, n_neighbors: int = 1) -> tuple[Any, Any]:
        """Return the distances, after the PCA reduction, and the indices of `nearest_rows`."""
        self.require_fitted()
        if self._metric == "precomputed":
            raise FxError("with metric='precomputed', X holds the distances: call nearest_rows")

        def search_rows(x: Matrix) -> Tensor:
            neighbors = self._find_neighbors(x, n_neighbors)
            distances = neighbors.sq_distances.double().sqrt() * self._scale
            distances = distances.square() / 2 if self._metric == "cosine" else distances
            return torch.cat([distances, neighbors.indices.double()], dim=1)

        distances, indices = to_tensor(self._transform_batches(search_rows, X)).chunk(2, dim=1)
        return match_input_type(distances, X), match_input_type(indices.long(), X)

    def get_row_metadata(self) -> str | None:
        """Return the text that `set_row_metadata` stored since the last fit, if any."""
        buffer = self._buffers.get("_row_metadata")
        return None if buffer is None else buffer.cpu().numpy().tobytes().decode()

    def set_row_metadata(self, text: str) -> None:
        """Store a description of the fitted rows, which is saved with the model."""
        buffer = torch.frombuffer(bytearray(text, "utf-8"), dtype=torch.uint8)
        self._set_buffers(row_metadata=buffer.to(self.device_))

    def forward(self, x: Tensor) -> Tensor:
        self.ensure_ready()
        with use_full_precision(self.device_):
            return self._compute_features(x.detach().flatten(1))

    def _get_graph_k(self) -> int:
        """Return the number of neighbors per row in the kNN graph."""
        raise NotImplementedError

    def _optimize_embedding(
        self, neighbors: SearchResult, init: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Return the embedding, optimized from `init`, whose standard deviation is about 1."""
        raise NotImplementedError

    def _get_transform_k(self) -> int:
        raise NotImplementedError

    def _embed_new_points(self, neighbors: SearchResult) -> Tensor:
        """Embed new rows from their `neighbors` among the training rows."""
        raise NotImplementedError

    def _check_row_count(self, row_count: int) -> None:
        if row_count < 2:
            raise FxError(f"{self.title} needs at least two rows; got 1 sample")

    def _compute_features(self, x: Matrix) -> Tensor:
        dtype = get_compute_dtype(get_dtype(x))
        if not x.shape[0]:
            return self._embedding[:0].to(dtype)
        neighbors = self._find_neighbors(x, self._get_transform_k())
        # A duplicate of a training row gets that row's embedding.
        duplicate_mask = neighbors.sq_distances[:, :1] <= 1e-9 * neighbors.sq_distances[:, -1:]
        nearest_y = self._embedding[neighbors.indices[:, 0]]
        return torch.where(duplicate_mask, nearest_y, self._embed_new_points(neighbors)).to(dtype)

    def _find_neighbors(self, x: Matrix, k: int) -> SearchResult:
        if k < 1:
            raise FxError(f"n_neighbors should be at least 1; got {k}")
        if self._metric == "precomputed":
            return _build_knn_graph(x, min(k, len(self._embedding)), self.device_, is_square=False)
        queries = (self._project_rows(self._normalize_rows(x)) / self._scale).float()
        index = Index.from_buffers(self._buffers)
        return index.search(queries, min(k, len(index.points)), self._probes)

    def _should_use_gpu(self, row_count: int, feature_count: int) -> bool:
        return row_count >= 5000

    def _get_output_names(self, input_features: object) -> list[str]:
        return [f"{type(self).__name__.lower()}{i}" for i in range(self._embedding.shape[1])]

    def _fit(self, source: Source) -> None:
        if source.is_distributed:
            raise FxError(f"{self.title} runs in one process")
        source = source.materialize()
        dtype = get_dtype(self._check_host_batch(source.head.take_rows(slice(1))).values)
        self._metric, self._is_float64 = self.metric, get_compute_dtype(dtype) == torch.float64
        if source.row_count is not None:
            self._check_row_count(source.row_count)
        generator = torch.Generator().manual_seed(draw_seed(self.random_state))
        fit_input = self._fit_distances if self.metric == "precomputed" else self._fit_rows
        labels = fit_input(source, generator)
        if labels is not None and labels.ndim == 1 and source.get_target_kind(labels) == "classes":
            codes, classes = pd.factorize(labels)
            self._classes = [format_label(label) for label in classes]
            self._set_buffers(class_codes=torch.from_numpy(codes).to(self.device_, torch.int32))

    def _fit_distances(self, source: Source, generator: torch.Generator) -> np.ndarray | None:
        batch = self._check_host_batch(source.collect())  # Only the kNN graph is copied to a GPU.
        self._check_row_count(len(batch))
        k = min(self._get_graph_k(), len(batch) - 1)
        graph = _build_knn_graph(batch.values, k, self.device_, is_square=True)
        init = torch.randn(len(batch), self.n_components, generator=generator).to(self.device_)
        self._set_buffers(embedding=self._fit_embedding(graph, init, generator))
        return batch.labels

    def _fit_rows(self, source: Source, generator: torch.Generator) -> np.ndarray | None:
        points, hashes, labels = self._fit_reduction(source)
        self._check_row_count(len(points))
        index_arrays = _deduplicate_rows(hashes, self._get_graph_k())
        unique_rows, inverse = (torch.from_numpy(array).to(self.device_) for array in index_arrays)
        points = points[unique_rows]
        is_exact = len(points) <= MAX_EXACT_SEARCH_ROWS[self.device_.type]
        index = Index(points) if is_exact else Index.from_clustering(points)
        order = torch.arange(len(points), device=self.device_) if index.rows is None else index.rows
        self._set_buffers(**vars(replace(index, rows=unique_rows[order])))
        k = min(self._get_graph_k(), len(points) - 1)
        self._probes = index.calibrate_probe_count(k)
        noise = torch.randn(len(points), self.n_components, generator=generator).to(self.device_)
        init = self._compute_pca_init(index.points) + 0.01 * noise if k else noise
        y = self._fit_embedding(index.build_knn_graph(k, self._probes), init, generator)
        self._set_buffers(embedding=y[order.argsort()][inverse])
        return labels

    def _fit_embedding(
        self, graph: SearchResult, init: Tensor, generator: torch.Generator
    ) -> Tensor:
        y = self._optimize_embedding(graph, init, generator)
        if len(y) == 1:
            warnings.warn("all rows are the same, so the embedding is a single point", stacklevel=2)
        self.neighbor_recall_ = 1.0 if len(y) == 1 else _compute_recall(y, graph)
        return y

    def _check_host_batch(self, batch: Batch) -> Batch:
        batch = self._layout.to_matrix(batch, type(self).__name__)
        self._layout.require_finite(batch)
        return batch

    def _normalize_rows(self, x: Matrix) -> Matrix:
        """L2-normalize rows if the metric is cosine, so that Euclidean search applies."""
        if self._metric != "cosine":
            return x
        if isinstance(x, Tensor):
            return F.normalize(as_float(x), eps=1e-30)
        return sp.csr_array(normalize(x))

    def _fit_reduction(self, source: Source) -> tuple[Tensor, np.ndarray, np.ndarray | None]:
        """Fit centering, PCA and scaling. Return the transformed rows, row hashes and labels."""

        def prepare_rows(batch: Batch) -> Batch:  # Batches are uploaded later, one at a time.
            return batch.replace_values(self._normalize_rows(self._check_host_batch(batch).values))

        batch = source.in_memory_batch
        rows = source.map(prepare_rows) if batch is None else Source.from_batch(prepare_rows(batch))
        n_features, pca_dim = self._layout.n_features, self.pca_components
        if pca_dim is not None and n_features > pca_dim and (source.row_count or np.inf) > pca_dim:
            pca = PCA(pca_dim, device=self.device_).fit(rows)
            mean, axes = torch.from_numpy(pca.mean_), torch.from_numpy(pca.components_)
            self._set_buffers(mean=mean.to(self.device_), axes=axes.to(self.device_))
        else:
            sample = _densify_rows(rows.head.values[:10_000])
            self._set_buffers(mean=sample.double().mean(dim=0).to(self.device_))
        # Hash rows before the projection, whose rounding can make duplicates differ.
        batches = ((self._upload_rows(batch.values), batch.labels) for batch in rows)
        outputs = [(self._project_rows(x), hash_rows(x), labels) for x, labels in batches]
        chunks, hashes, labels = zip(*outputs, strict=True)
        points = torch.cat(chunks)
        self._set_buffers(scale=self._mean.new_tensor(float(points.abs().max()) or 1.0))
        all_labels = None if labels[0] is None else np.concatenate(labels)
        return (points / self._scale).float(), np.concatenate(hashes), all_labels

    def _upload_rows(self, x: Matrix) -> Matrix:
        return upload_tensor(x, self.device_) if isinstance(x, Tensor) else x

    def _project_rows(self, x: Matrix) -> Tensor:
        if "_axes" in self._buffers:
            return project_rows(self._upload_rows(x), self._mean, self._axes)
        x = as_float(upload_tensor(_densify_rows(x), self.device_))
        return x - self._mean.to(x.dtype)

    def _compute_pca_init(self, points: Tensor) -> Tensor:
        """Return the leading principal components, scaled to unit variance along the first."""
        rank = min(self.n_components, *points.shape)
        features = PCA(rank, device=self.device_).fit_transform(points)
        features = features / features[:, 0].std().clamp(min=1e-30)
        return F.pad(features, (0, self.n_components - rank))


def select_initial_positions(weights: Tensor, anchors: Tensor) -> Tensor:
    """Return the weighted medoid of each new point's `anchors`, shape (points, k, dimensions).

    The weighted mean could lie between two clusters.
    """
    costs = [
        (weights * (anchor[:, None] - anchors).square().sum(dim=2).log1p()).sum(dim=1)
        for anchor in anchors.unbind(1)
    ]
    return anchors.take_along_dim(torch.stack(costs).argmin(dim=0)[:, None, None], dim=1)[:, 0]


def _densify_rows(x: Matrix) -> Tensor:
    return x if isinstance(x, Tensor) else to_tensor(x.toarray())


def _deduplicate_rows(hashes: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the rows to embed, and each row's index among those.

    Duplicates become one point, since they would repel each other. With at most `k` distinct rows,
    some duplicates are kept to fill the neighborhoods, which separates their groups.
    """
    if np.diff(np.sort(hashes)).all():  # Sorting is several times quicker than grouping.
        return np.arange(len(hashes)), np.arange(len(hashes))
    groups = pd.Series(hashes).groupby(hashes, sort=False)
    copy_index, group_codes = groups.cumcount().to_numpy(), groups.ngroup().to_numpy()
    unique_rows = np.flatnonzero(copy_index <= (k if 1 < groups.ngroups <= k else 0))
    return unique_rows, np.flatnonzero(copy_index[unique_rows] == 0)[group_codes]


def _compute_recall(y: Tensor, graph: SearchResult, sample_size: int = 1000) -> float:
    """Return the fraction of 10 nearest neighbors that `y` preserves, on a sample of rows."""
    k = min(10, graph.indices.shape[1])
    rows = torch.linspace(0, len(y) - 1, min(len(y), sample_size), dtype=torch.float64).long()
    embedded_knn = search_all_points(y, y[rows], k + 1).indices
    return float((graph.indices[rows, :k, None] == embedded_knn[:, None]).any(dim=2).float().mean())


def _build_knn_graph(
    distances: Matrix, k: int, device: torch.device, *, is_square: bool
) -> SearchResult:
    """Return up to `k` neighbors per row of a dense or sparse distance matrix.

    If `is_square`, rows and columns are the same points, and the diagonal is excluded.
    """
    n_rows, n_cols = distances.shape
    if is_square and n_rows != n_cols:
        raise FxError(f"precomputed distances should be square; got shape {(n_rows, n_cols)}")
    if distances.min() < -1e-5 * max(float(distances.max()), 0.1):  # beyond rounding error
        raise FxError("precomputed distances should not be negative")
    if not isinstance(distances, torch.Tensor):
        entries = distances.tocoo()
        mask = entries.row != entries.col if is_square else slice(None)
        rows, columns, data = entries.row[mask], entries.col[mask], entries.data[mask]
        degrees = np.bincount(rows, minlength=n_rows)
        if not degrees.min():
            raise FxError(f"row {degrees.argmin()} of the precomputed distances has no neighbor")
        offsets = (degrees.cumsum() - degrees)[:, None] + np.arange(min(k, int(degrees.min())))
        positions = np.lexsort((data, rows))[offsets]
        indices, top_k = torch.from_numpy(columns[positions]), torch.from_numpy(data[positions])
    else:
        matrix = distances.to(torch.float64, copy=True)
        matrix = matrix.fill_diagonal_(torch.inf) if is_square else matrix
        top_k, indices = matrix.topk(k, largest=False)
    top_k = top_k.double().clamp(min=0) / (float(top_k.max()) or 1.0)
    return SearchResult(indices.to(device, torch.long), top_k.square().to(device, torch.float32))

"""Nearest neighbor search as an estimator."""

import math
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field
from torch import Tensor

from fx.core.matrix_extractor import MatrixExtractor, offload_to_gpu
from fx.core.parameters import Count, Device, get_validators, validate_parameter
from fx.core.source import Source
from fx.core.state import Fitted
from fx.exceptions import FxError
from fx.neighbors.exact import SearchResult
from fx.neighbors.index import DEFAULT_RECALL, Index
from fx.runtime.arrays import allocate_rows, as_float, get_compute_dtype, match_input_type
from fx.runtime.devices import use_full_precision
from fx.typing import DataLike

MAX_EXACT_ROWS = 10_000


class Neighbors(MatrixExtractor):
    """A nearest neighbor index. It is not differentiable.

    `kneighbors` returns distances and indices. `transform` returns only the distances, which
    are large for an outlier. The model stores every row, in float32.

    Args:
        n_neighbors: The number of neighbors to find for each query.
        metric: cosine, which is 1 minus the cosine similarity, or euclidean.
        recall: Above 10,000 rows, the fraction of the true neighbors to find for queries
            distributed like the rows; 1 is exact at any size.
        device: Where to fit: auto, cpu or cuda.

    Attributes:
        n_samples_fit_: The number of rows in the index.

    Examples:
        >>> index = fx.Neighbors(2, metric="euclidean").fit([[0, 0], [3, 4], [9, 9]])
        >>> index.kneighbors([[3, 4]])
        (array([[0., 5.]]), array([[1, 0]]))
    """

    not_exportable = "its search is no fixed graph of operators"
    _oom_hint = "reduce the rows by PCA first"

    _points: Tensor  # This buffer and the next three are the fields of an `Index`.
    _rows: Tensor
    _centroids: Tensor
    _offsets: Tensor
    _mean: Tensor  # only for metric="euclidean"
    _scale = Fitted[float]()
    _k = Fitted[int]()
    _recall = Fitted[float]()
    _n_probes = Fitted[int]()

    def __init__(
        self,
        n_neighbors: Count = 10,
        *,
        metric: Literal["cosine", "euclidean"] = "cosine",
        recall: Annotated[float, Field(gt=0, le=1)] = DEFAULT_RECALL,
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.recall = recall
        self.device = device

    @property
    def n_samples_fit_(self) -> int:
        """The number of rows in the index."""
        self.require_fitted()
        return len(self._points)

    def kneighbors(
        self, X: DataLike | None = None, n_neighbors: int | None = None
    ) -> tuple[Any, Any]:
        """Return the distances and indices of each query's neighbors, nearest first.

        If `X` is None, the queries are the fitted rows, and each excludes itself.
        """
        self.require_fitted()
        k = self._k if n_neighbors is None else n_neighbors
        k = validate_parameter("n_neighbors", k, get_validators(Neighbors.__init__)["n_neighbors"])
        _check_neighbor_count(k, len(self._points) - (X is None))
        return self._search_fitted_rows(k) if X is None else self._search_queries(X, k)

    def transform(self, X: DataLike) -> Any:
        """Return the distances to each row's neighbors. A fitted row's nearest is itself."""
        return self._search_queries(X, self._k)[0]

    def forward(self, x: Tensor) -> Tensor:
        self.ensure_ready()
        with use_full_precision(self.device_):
            return self._search_batch(x.detach().flatten(1), self._k, self._n_probes)[0]

    @offload_to_gpu
    def _search_queries(self, X: DataLike, k: int) -> tuple[ArrayLike, ArrayLike]:
        with use_full_precision(self.device_), self._translate_oom_error():
            source, n_probes = self._make_source(X), self._get_probe_count(k)
            batches = source if source.in_memory_batch is None else [source.in_memory_batch]
            queries = (self._validate_batch(batch).values for batch in batches)
            batch_results = [self._search_batch(x, k, n_probes) for x in queries]
            distances, indices = map(torch.cat, zip(*batch_results, strict=True))
            return match_input_type(distances, X), match_input_type(indices, X)

    def _search_fitted_rows(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        with use_full_precision(self.device_), self._translate_oom_error():
            index = self._index
            graph = index.build_knn_graph(k, self._get_probe_count(k), self._recall)
            if index.rows is not None:
                order = index.rows.argsort()
                graph = SearchResult(index.rows[graph.indices][order], graph.sq_distances[order])
            distances = self._convert_distances(graph.sq_distances)
            return distances.cpu().numpy(), graph.indices.cpu().numpy()

    def _search_batch(self, x: Tensor, k: int, n_probes: int) -> tuple[Tensor, Tensor]:
        neighbors = self._index.search(self._convert_to_points(x), k, n_probes, self._recall)
        sq_distances = neighbors.sq_distances.to(get_compute_dtype(x.dtype))
        return self._convert_distances(sq_distances), neighbors.indices

    def _get_probe_count(self, k: int) -> int:
        if k <= self._k:
            return self._n_probes
        return self._index.calibrate_probe_count(k, self._recall)

    @property
    def _index(self) -> Index:
        return Index.from_buffers(self._buffers)

    def _fit(self, source: Source) -> None:
        if source.is_distributed:
            raise FxError("Neighbors runs in one process")
        x = as_float(self._validate_batch(source.collect()).values)
        _check_neighbor_count(self.n_neighbors, len(x))
        self._k, self._recall, self._scale = int(self.n_neighbors), float(self.recall), 1.0
        if self.metric == "euclidean":
            # Float32 is most precise near the origin, and scaling by a power of two is exact.
            sample = x[:: -(-len(x) // 1000)]
            self._set_buffers(mean=sample.median(dim=0).values.double())
            max_deviation = float((sample - self._mean).abs().max()) or 1.0
            self._scale = 2.0 ** round(math.log2(max_deviation))
        points = self._convert_to_points(x)
        is_exact = self.recall == 1 or len(points) <= MAX_EXACT_ROWS
        index = Index(points) if is_exact else Index.from_clustering(points)
        self._set_buffers(**vars(index))
        self._n_probes = index.calibrate_probe_count(self._k, self._recall)

    def _convert_to_points(self, x: Tensor) -> Tensor:
        """Convert `x` to float32 points whose Euclidean distances determine the metric."""
        x = as_float(x)
        if "_mean" in self._buffers:
            deviations = torch.sub(x, self._mean.to(x.dtype), out=allocate_rows(x, len(x)))
            return deviations.div_(self._scale).float()
        # A zero row has no direction, so an extra axis makes it orthogonal to all other rows.
        max_abs = torch.maximum(x.amax(dim=1, keepdim=True), -x.amin(dim=1, keepdim=True))
        points = allocate_rows(x.new_empty(0, x.shape[1] + 1), len(x))
        # Dividing by the maximum first prevents overflow and underflow in the squares.
        unit_rows = torch.div(x, torch.where(max_abs > 0, max_abs, 1), out=points[:, :-1])
        unit_rows /= torch.linalg.vector_norm(unit_rows, dim=1, keepdim=True).clamp_(min=1)
        points[:, -1:] = max_abs == 0
        return points.float()

    def _convert_distances(self, sq_distances: Tensor) -> Tensor:
        if "_mean" not in self._buffers:
            return sq_distances / 2
        fits_float32 = 1e-20 < self._scale < 1e20
        return (sq_distances if fits_float32 else sq_distances.double()).sqrt() * self._scale

    def _should_use_gpu(self, row_count: int, feature_count: int) -> bool:
        return row_count * feature_count >= 1 << 24

    def _get_output_names(self, input_features: object) -> list[str]:
        return [f"distance{index}" for index in range(self._k)]


def _check_neighbor_count(k: int, n_samples: int) -> None:
    if k > n_samples:
        raise FxError(f"n_neighbors is {k}, but there are only {n_samples} sample(s)")

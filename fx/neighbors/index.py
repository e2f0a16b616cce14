"""Inverted file index: points are grouped into k-means cells, and a query probes a few cells."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from scipy.cluster.hierarchy import leaves_list, linkage
from torch import Tensor

from fx.neighbors import exact
from fx.neighbors.exact import SearchResult, find_nearest_indices, search_all_points
from fx.neighbors.lloyd import WeightedRows
from fx.runtime.arrays import allocate_rows
from fx.runtime.memory import get_chunk_size
from fx.runtime.triton_loader import load_kernels

DEFAULT_RECALL = 0.98

MAX_BINNED_ROWS = 4_000_000
"""Up to this row count, a GPU's binned brute-force search is faster than probing cells."""

_SAMPLES_PER_CELL, _ITERATIONS = 20, 3  # Larger values do not improve the search.
_CALIBRATION_ROWS = 300
_CALIBRATION_MARGIN = 0.7  # fraction of the allowed misses, to cover sampling error


@dataclass(frozen=True)
class Index:
    """Cell c contains `points[offsets[c] : offsets[c + 1]]`. Without cells, search is exact."""

    points: Tensor  # float32
    rows: Tensor | None = None  # the index of each point before sorting by cell
    centroids: Tensor | None = None
    offsets: Tensor | None = None

    @classmethod
    def from_buffers(cls, buffers: Mapping[str, Tensor | None]) -> "Index":
        """Create the index from a model's private `buffers`."""
        points, *cell_tensors = map(buffers.get, ("_points", "_rows", "_centroids", "_offsets"))
        assert points is not None
        return cls(points, *cell_tensors)

    @classmethod
    def from_clustering(cls, points: Tensor) -> "Index":
        # A GPU searches one cell at a time, and needs larger cells for full utilization.
        n_cells = math.ceil((1 if points.is_cpu else 0.5) * math.sqrt(len(points)))
        centroids = _fit_centroids(points, n_cells)
        rows, offsets = _group_by_cell(find_nearest_indices(centroids, points, 1)[:, 0], n_cells)
        buffer = allocate_rows(points, len(points))
        return cls(torch.index_select(points, 0, rows, out=buffer), rows, centroids, offsets)

    def calibrate_probe_count(self, k: int, recall: float = DEFAULT_RECALL) -> int:
        """Return the number of cells to probe to find `recall` of a query's `k` neighbors.

        It is estimated by leave-one-out search on a sample of the points.
        """
        if self.centroids is None or self.offsets is None:
            return 0
        generator, n_cells = torch.Generator().manual_seed(1), len(self.centroids)
        sample_indices = torch.randint(len(self.points), (_CALIBRATION_ROWS,), generator=generator)
        queries = self.points[sample_indices]
        cell_order = find_nearest_indices(self.centroids, queries, n_cells)
        cell_ranks, quantile = cell_order.argsort(dim=1), 1 - _CALIBRATION_MARGIN * (1 - recall)
        max_probes = min(32, n_cells) if self.points.is_cpu else n_cells
        search_k = min(k + 1, len(self.points))
        while True:  # Probing four times the required cells approximates an exhaustive search.
            if self.points.is_cpu:
                result = self._search_cells(queries, search_k, cell_order[:, :max_probes])
            else:
                result = search_all_points(self.points, queries, search_k)
            cells = torch.searchsorted(self.offsets, result.indices[:, 1:].contiguous(), right=True)
            ranks = cell_ranks.gather(1, cells - 1).flatten().sort().values
            n_probes = int(ranks[math.ceil(quantile * (len(ranks) - 1))]) + 1
            if max_probes >= min(4 * n_probes, n_cells):
                return n_probes
            max_probes = min(6 * n_probes, n_cells)

    def search(
        self, queries: Tensor, k: int, n_probes: int, recall: float = DEFAULT_RECALL
    ) -> SearchResult:
        """Return the nearest rows among the `n_probes` cells nearest to each query.

        A GPU's binned search ignores the cells, and finds `recall` of the true neighbors.
        """
        device = self.points.device
        can_bin = len(self.points) <= MAX_BINNED_ROWS
        is_wide = self.points.shape[1] > exact.BLOCK_WIDTH
        if self.centroids is None or not len(queries):
            result = search_all_points(self.points, queries, k)
        elif can_bin and (kernels := load_kernels("fx.neighbors.triton_kernels", device, is_wide)):
            bin_count = kernels.get_bin_count(k, recall)
            result = kernels.BinnedPoints(self.points, bin_count).search(queries, k)
        else:
            probe_cells = find_nearest_indices(self.centroids, queries, n_probes)
            result = self._search_cells(queries, k, probe_cells)
        return result if self.rows is None else replace(result, indices=self.rows[result.indices])

    def build_knn_graph(
        self, k: int, n_probes: int, recall: float = DEFAULT_RECALL
    ) -> SearchResult:
        """Return the `k` neighbors of each point, excluding itself, as indices into `points`."""
        return replace(self, rows=None).search(self.points, k + 1, n_probes, recall).exclude_self()

    def _search_cells(self, queries: Tensor, k: int, probe_cells: Tensor) -> SearchResult:
        assert self.offsets is not None
        if self.points.is_cpu:
            result = exact.search_cells_cpu(self.points, queries, k, probe_cells, self.offsets)
        else:
            result = self.search_cells_torch(queries, k, probe_cells)
        underfilled_mask = self.offsets.diff()[probe_cells].sum(dim=1) < k
        return exact.refine_neighbors(result, underfilled_mask, self.points, queries)

    def search_cells_torch(self, queries: Tensor, k: int, probe_cells: Tensor) -> SearchResult:
        """Search cell by cell, with one matmul for all queries that probe the cell."""
        assert self.centroids is not None and self.offsets is not None
        indices = queries.new_zeros((len(queries), k), dtype=torch.long)
        sq_distances = queries.new_full(indices.shape, torch.inf)
        probe_order, starts = _group_by_cell(probe_cells.flatten(), len(self.centroids))
        cell_queries = (probe_order // probe_cells.shape[1]).split(starts.diff().tolist())
        cell_sizes = self.offsets.diff().tolist()
        members = torch.arange(len(self.points), device=queries.device).split(cell_sizes)
        for cell, points in enumerate(self.points.split(cell_sizes)):
            if not len(points) or not len(cell_queries[cell]):
                continue
            # Subtracting the centroid lets float32 resolve smaller distances.
            residuals = points - self.centroids[cell]
            norms = residuals.square().sum(dim=1)
            for rows in cell_queries[cell].split(get_chunk_size(len(points) + k, queries.device)):
                x = queries[rows] - self.centroids[cell]
                distances = (x @ residuals.T).mul_(-2).add_(norms).add_(x.square().sum(1, True))
                candidates = torch.cat([indices[rows], members[cell].expand(len(rows), -1)], dim=1)
                distances = torch.cat([sq_distances[rows], distances], 1)
                sq_distances[rows], top_indices = distances.topk(k, largest=False)
                indices[rows] = candidates.gather(1, top_indices)
        sq_norms = (queries - self.centroids[probe_cells[:, 0]]).square_().sum(dim=1)
        return exact.correct_matmul_rounding(indices, self.points, queries, k, sq_norms)


def _fit_centroids(points: Tensor, n_cells: int) -> Tensor:
    """Return `n_cells` k-means centroids, which are deterministic for the same `points`."""
    generator = torch.Generator().manual_seed(0)
    sample = points[torch.randperm(len(points), generator=generator)[: _SAMPLES_PER_CELL * n_cells]]
    rows = WeightedRows.from_tensor(sample, n_cells)
    # The rows are shuffled. k-means++ would take longer than all iterations.
    centroids = rows.run_lloyd(sample[:n_cells], _ITERATIONS).means.float()
    # Reorder so that nearby cells are adjacent in memory.
    return centroids[leaves_list(linkage(centroids.cpu().numpy(), "ward"))]


def _group_by_cell(labels: Tensor, n_cells: int) -> tuple[Tensor, Tensor]:
    """Return the indices that sort `labels`, and the start offset of each cell among them."""
    labels, order = labels.sort(stable=True)
    return order, torch.searchsorted(labels, torch.arange(n_cells + 1, device=labels.device))

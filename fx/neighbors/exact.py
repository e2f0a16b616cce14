"""Exact nearest neighbor search by brute force."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from fx.linalg.matmul import multiply_matrices
from fx.runtime.jit import KernelPool
from fx.runtime.memory import get_chunk_size, retry_on_oom
from fx.runtime.parallel import parallel_map

BLOCK_WIDTH = 64
"""Features per matmul in a GPU's binned search. Wider rows use another variant of its kernel."""

_MIN_KERNEL_PAIR_COUNT = 1 << 25  # For fewer pairs, importing Numba costs more than it saves.
_INFINITE_KEY = 0x7F800000 << 32  # the key of an infinite distance
_EXTRA_CANDIDATES = 8  # beyond k, reranked by exact distance to correct matmul rounding


@dataclass(frozen=True)
class SearchResult:
    """The neighbors of each query, nearest first."""

    indices: Tensor  # (rows, k)
    sq_distances: Tensor  # (rows, k): squared distances

    @classmethod
    def from_candidates(cls, candidates: Tensor, sq_distances: Tensor, k: int) -> "SearchResult":
        """Select the `k` of each row's `candidates` with the smallest `sq_distances`."""
        sq_distances, order = sq_distances.sort(dim=1, stable=True)
        return cls(candidates.gather(1, order[:, :k]), sq_distances[:, :k].contiguous())

    def exclude_self(self) -> "SearchResult":
        """Drop each row from its own neighbors or, if duplicates displaced it, one duplicate."""
        row_count = len(self.indices)
        self_mask = self.indices == torch.arange(row_count, device=self.indices.device)[:, None]
        # If the row is not first, the first neighbor is equally near and can replace it.
        self_column = self_mask.byte().argmax(dim=1, keepdim=True)
        indices = self.indices.scatter(1, self_column, self.indices[:, :1])
        return SearchResult(indices[:, 1:], self.sq_distances[:, 1:])


def _find_top_indices(points: Tensor, queries: Tensor, k: int) -> Tensor:
    """Return the indices of the `k` nearest points, of shape (queries, k), by chunked matmul."""
    half_norms = points.square().sum(dim=1) / 2
    chunk_size = max(2 * get_chunk_size(len(points), points.device, reused=True), 32)

    def search_block(row_slice: slice) -> Tensor:
        scores = multiply_matrices(queries[row_slice], points.T).sub_(half_norms)
        return scores.topk(k).indices if k > 1 else scores.max(dim=1, keepdim=True).indices

    def search_chunk(start: int) -> list[Tensor]:
        return list(retry_on_oom(search_block, min(chunk_size, len(queries) - start), start))

    starts = range(0, len(queries), chunk_size)
    is_parallel = points.is_cpu and len(starts) > 1
    return torch.cat([*chain(*parallel_map(search_chunk, starts, enabled=is_parallel))])


def find_nearest_indices(points: Tensor, queries: Tensor, k: int) -> Tensor:
    """Return the indices of the `k` nearest points, optimized for many queries."""
    if not points.is_cpu:
        return _find_top_indices(points, queries, k)
    return _search_one_cell(points, queries, k).indices


def find_nearest_point(
    points: Tensor, queries: Tensor, *, use_kernel: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the index of each query's nearest point, and the squared distance to it."""
    if not len(queries):
        return queries.new_empty(0, dtype=torch.long), queries.new_empty(0)
    if use_kernel and points.dtype == torch.float32:
        result = _search_one_cell(points, queries, 1)
    else:
        points, queries = points - points[0], queries - points[0]  # Smaller norms round less.
        candidates, sq_norms = _find_top_indices(points, queries, 1), queries.square().sum(dim=1)
        result = correct_matmul_rounding(candidates, points, queries, 1, sq_norms)
    return result.indices[:, 0], result.sq_distances[:, 0]


def _search_one_cell(points: Tensor, queries: Tensor, k: int) -> SearchResult:
    cells = torch.zeros(len(queries), 1, dtype=torch.long)
    return search_cells_cpu(points, queries, k, cells, torch.tensor([0, len(points)]))


def search_all_points(points: Tensor, queries: Tensor, k: int) -> SearchResult:
    if not len(queries):
        return SearchResult(queries.new_empty((0, k), dtype=torch.long), queries.new_empty((0, k)))
    if points.is_cpu and len(points) * len(queries) > _MIN_KERNEL_PAIR_COUNT:
        return rerank_candidates(find_nearest_indices(points, queries, k), points, queries, k)
    candidates = _find_top_indices(points, queries, min(k + _EXTRA_CANDIDATES, len(points)))
    return correct_matmul_rounding(candidates, points, queries, k, queries.square().sum(dim=1))


def search_cells_cpu(
    points: Tensor, queries: Tensor, k: int, probe_cells: Tensor, offsets: Tensor
) -> SearchResult:
    """Search the `probe_cells` of each query with the Numba kernel.

    Cell c contains `points[offsets[c] : offsets[c + 1]]`.
    """
    from fx.neighbors import kernels

    cell_count, keys = len(offsets) - 1, np.full((len(queries), k), _INFINITE_KEY)
    arrays = [np.ascontiguousarray(tensor) for tensor in (queries, probe_cells, points, offsets)]
    # Sort the queries so that those of one thread probe the same few cells.
    order = arrays[1][:, 0].astype(np.uint16).argsort(kind="stable")
    pair_count = probe_cells.numel() * len(points) // cell_count
    # Each task transposes its points again, so extra tasks pay off only for a single cell.
    task_count = max(1, len(queries) // 2000) if cell_count == 1 else 1
    kernel, args = kernels.search_cells, (order, *arrays, keys)
    with KernelPool.open_pool(pair_count > 1 << 17) as pool:
        pool.submit_kernel(kernel, len(queries), pair_count, *args, chunks_per_thread=task_count)()
    keys = keys[:, ::-1]
    sq_distances = (keys >> 32).astype(np.int32).view(np.float32)
    return SearchResult(torch.from_numpy(keys & 0xFFFFFFFF), torch.from_numpy(sq_distances))


def correct_matmul_rounding(
    candidates: Tensor, points: Tensor, queries: Tensor, k: int, sq_norms: Tensor
) -> SearchResult:
    """Rerank `candidates`, and search again where a float32 matmul may have missed a neighbor.

    Its rounding error is proportional to `sq_norms`, so it hides small distances in a cluster far
    from the origin. A distance of 0 cannot be improved.
    """
    neighbors = rerank_candidates(candidates, points, queries, k)
    kth_distance = neighbors.sq_distances[:, -1]
    imprecise_mask = (kth_distance > 0) & (kth_distance < 1e-4 * sq_norms)
    return refine_neighbors(neighbors, imprecise_mask, points, queries)


def refine_neighbors(
    result: SearchResult, mask: Tensor, points: Tensor, queries: Tensor
) -> SearchResult:
    """Update `result` in place by a float64 brute-force search for the rows in `mask`."""
    if len(indices := mask.nonzero()[:, 0]):
        k = result.indices.shape[1]
        candidates = _find_top_indices(points.double(), queries[indices].double(), k)
        update = rerank_candidates(candidates, points, queries[indices], k)
        result.indices[indices], result.sq_distances[indices] = update.indices, update.sq_distances
    return result


def rerank_candidates(candidates: Tensor, points: Tensor, queries: Tensor, k: int) -> SearchResult:
    """Select the `k` nearest `candidates`, with distances from differences instead of matmul."""
    sq_distances = measure_candidates(candidates, points, queries)
    return SearchResult.from_candidates(candidates, sq_distances, k)


def measure_candidates(candidates: Tensor, points: Tensor, queries: Tensor) -> Tensor:
    """Return the squared distance from each query to each of its `candidates`."""
    chunk_size = get_chunk_size(candidates.shape[1] * points.shape[1], points.device, reused=True)

    def measure_chunk(indices: Tensor, chunk: Tensor) -> Tensor:
        neighbors = points.index_select(0, indices.flatten()).unflatten(0, indices.shape)
        return neighbors.sub_(chunk[:, None]).square_().sum(dim=2)

    return torch.cat([*map(measure_chunk, candidates.split(chunk_size), queries.split(chunk_size))])

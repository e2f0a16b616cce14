"""Brute-force GPU search that does not materialize the distance matrix.

The points are shuffled into bins. One kernel computes the distances and keeps only the nearest
point of each bin; `topk` then selects among the bins, and exact distances rank those candidates.
Two neighbors that share a bin lose one of them, so recall is about 1 − k / (2 · bin_count). The
binning is that of TPU-KNN (Chern and others, 2022).
"""

import math
from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton import JITFunction

from fx.neighbors import exact
from fx.neighbors.exact import BLOCK_WIDTH, SearchResult, measure_candidates, rerank_candidates
from fx.runtime.memory import retry_on_oom
from fx.runtime.triton_loader import launch_kernel

_BLOCK_QUERIES, _BLOCK_BINS = 128, 64
_MIN_BIN_COUNT = 1024
_EXTRA_CANDIDATES = 16  # beyond k, among which exact distances correct float16's rounding
_RECALL_MARGIN = 0.6  # the fraction of the allowed misses that shared bins may cause
_MAX_MINIMA = 1 << 28  # in memory at a time
_MAX_HALF = 60_000.0  # below float16's limit
_PADDING_DISTANCE = 1e30
_TIE_TOLERANCE = 1e-3  # Squared distances within this fraction of each other are interchangeable.

type _Search = Callable[[Tensor, int], tuple[Tensor, ...]]


@triton.jit
def _update_minima(
    minima: tl.tensor, distances: tl.tensor, chunk: tl.tensor, chunk_mask: tl.tensor
) -> tl.tensor:
    """Store `chunk` in the lowest mantissa bits, so that one minimum tracks value and index.

    Positive floats sort like their integer bits. Values that rounding made negative sort first.
    """
    return tl.minimum(minima, (distances.to(tl.int32, bitcast=True) & ~chunk_mask) | chunk)


@triton.jit(do_not_specialize=["query_count", "chunk_count", "chunk_mask"])
def minimize_half_distances(
    negated_queries: tl.tensor,
    query_half_norms: tl.tensor,
    points: tl.tensor,
    point_half_norms: tl.tensor,
    output: tl.tensor,
    query_count: tl.tensor,
    chunk_count: tl.tensor,
    chunk_mask: tl.tensor,
    bin_count: tl.tensor,
    dim: tl.tensor,
    IS_WIDE: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
) -> None:
    """Write each bin's minimum |q − p|² / 2, from float16 products on the tensor cores."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    bins = tl.program_id(1) * BLOCK_BINS + tl.arange(0, BLOCK_BINS)
    features = tl.arange(0, BLOCK_WIDTH)[None, :]
    rows = tl.minimum(rows, query_count - 1)[:, None]  # Surplus lanes repeat the last query.
    query_norms = tl.load(query_half_norms + rows)
    query_tile = tl.load(negated_queries + rows * dim + features)
    minima = tl.full((BLOCK_QUERIES, BLOCK_BINS), 0x7FFFFFFF, tl.int32)
    for chunk in range(chunk_count):
        columns = (chunk * bin_count + bins).to(tl.int64)
        point_tile = tl.load(points + columns[:, None] * dim + features)
        distances = query_norms + tl.load(point_half_norms + columns)[None, :]
        distances = tl.dot(query_tile, tl.trans(point_tile), distances)
        if IS_WIDE:
            for offset in range(BLOCK_WIDTH, dim, BLOCK_WIDTH):
                query_block = tl.load(negated_queries + rows * dim + offset + features)
                point_block = tl.load(points + columns[:, None] * dim + offset + features)
                distances = tl.dot(query_block, tl.trans(point_block), distances)
        minima = _update_minima(minima, distances, chunk, chunk_mask)
    tl.store(output + rows * bin_count + bins[None, :], minima)


@triton.jit(do_not_specialize=["query_count", "chunk_count", "chunk_mask", "dim"])
def minimize_sq_distances(
    queries: tl.tensor,
    transposed_points: tl.tensor,
    output: tl.tensor,
    query_count: tl.tensor,
    chunk_count: tl.tensor,
    chunk_mask: tl.tensor,
    bin_count: tl.tensor,
    dim: tl.tensor,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
) -> None:
    """Write each bin's minimum |q − p|², from float32 differences, which resolve any distance."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    bins = tl.program_id(1) * BLOCK_BINS + tl.arange(0, BLOCK_BINS)
    rows = tl.minimum(rows, query_count - 1)[:, None]
    point_count = chunk_count.to(tl.int64) * bin_count
    minima = tl.full((BLOCK_QUERIES, BLOCK_BINS), 0x7FFFFFFF, tl.int32)
    for chunk in range(chunk_count):
        distances = tl.zeros((BLOCK_QUERIES, BLOCK_BINS), tl.float32)
        for feature in range(dim):
            column = tl.load(transposed_points + feature * point_count + chunk * bin_count + bins)
            differences = tl.load(queries + rows * dim + feature) - column[None, :]
            distances += differences * differences
        minima = _update_minima(minima, distances, chunk, chunk_mask)
    tl.store(output + rows * bin_count + bins[None, :], minima)


def get_bin_count(k: int, recall: float) -> int:
    """Return the number of bins required to find `recall` of `k` neighbors."""
    min_count = k / (2 * _RECALL_MARGIN * (1 - recall))
    return _BLOCK_BINS * math.ceil(max(min_count, _MIN_BIN_COUNT, 2 * k) / _BLOCK_BINS)


class BinnedPoints:
    """Float32 `points` in a fixed random order, in which position p belongs to bin p % bins."""

    def __init__(self, points: Tensor, bin_count: int) -> None:
        self.points, self.bin_count = points, bin_count
        self.chunk_count = math.ceil(len(points) / bin_count)
        self.chunk_mask = (1 << (self.chunk_count - 1).bit_length()) - 1
        generator = torch.Generator(points.device).manual_seed(0)
        self.order = torch.randperm(len(points), generator=generator, device=points.device)
        self.padding = self.chunk_count * bin_count - len(points)
        # Medians, so that an outlier does not push all other rows into float16's underflow.
        sample = points[self.order[:1024]]
        self.center = sample.sort(dim=0).values[len(sample) // 2]
        extents = (sample - self.center).abs_().amax(dim=1).sort().values
        typical_extent = extents[len(extents) // 2]
        self.scale = torch.where(typical_extent > 1e-15, 16 / typical_extent, 1.0)
        half_points, half_norms = self._quantize_rows(points[self.order])
        self.half_points = F.pad(half_points, (0, 0, 0, self.padding))
        self.half_norms = F.pad(half_norms, (0, self.padding), value=_PADDING_DISTANCE)

    def search(self, queries: Tensor, k: int) -> SearchResult:
        """Search by float16 products, and again by differences where those were too coarse."""
        indices, sq_dists, is_unresolved = self._map_batches(self._search_half_points, queries, k)
        if len(rows := is_unresolved.nonzero()[:, 0]):
            indices[rows], sq_dists[rows] = self._map_batches(self._search_points, queries[rows], k)
        return SearchResult(indices, sq_dists)

    @cached_property
    def transposed_points(self) -> Tensor:
        return F.pad(self.points[self.order].T, (0, self.padding), value=torch.inf).contiguous()

    def _map_batches(self, search: _Search, queries: Tensor, k: int) -> list[Tensor]:
        results = [
            result
            for batch in queries.split(max(1, _MAX_MINIMA // self.bin_count))
            for result in retry_on_oom(lambda rows, batch=batch: search(batch[rows], k), len(batch))  # type: ignore[misc]
        ]
        return [torch.cat(tensors) for tensors in zip(*results, strict=True)]

    def _search_half_points(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        half_queries, half_norms = self._quantize_rows(queries)
        dim = half_queries.shape[1]
        operands = (half_queries.neg_(), half_norms, self.half_points, self.half_norms)
        constants = (dim, dim > BLOCK_WIDTH, BLOCK_WIDTH)
        minima = self._launch_kernel(minimize_half_distances, operands, *constants)
        candidates, estimates = self._select_candidates(minima, k)
        sq_distances = measure_candidates(candidates, self.points, queries)
        result = SearchResult.from_candidates(candidates, sq_distances, k)
        estimates = estimates * (2 / self.scale**2)
        # No point outside the candidates is nearer, in float16, than the farthest of them. So the
        # result stands if that margin exceeds the rounding error seen among the candidates.
        error = (estimates - sq_distances).abs_().amax(dim=1)
        kth_distance = result.sq_distances[:, -1]
        is_resolved = estimates.amax(dim=1) - error >= (1 - _TIE_TOLERANCE) * kth_distance
        return result.indices, result.sq_distances, ~is_resolved & (kth_distance > 0)

    def _search_points(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        operands = (queries.contiguous(), self.transposed_points)
        minima = self._launch_kernel(minimize_sq_distances, operands, queries.shape[1])
        result = rerank_candidates(self._select_candidates(minima, k)[0], self.points, queries, k)
        return result.indices, result.sq_distances

    def _launch_kernel(
        self, kernel: JITFunction, operands: tuple[Tensor, ...], *constants: int
    ) -> Tensor:
        query_count = len(operands[0])
        minima = self.points.new_empty(query_count, self.bin_count, dtype=torch.int32)
        grid = (triton.cdiv(query_count, _BLOCK_QUERIES), self.bin_count // _BLOCK_BINS)
        scalars = (query_count, self.chunk_count, self.chunk_mask, self.bin_count, *constants)
        launch_kernel(kernel, grid, *operands, minima, *scalars, _BLOCK_QUERIES, _BLOCK_BINS)
        return minima

    def _select_candidates(self, minima: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return the indices of the best bins' points, and the kernel's distances to them."""
        candidate_count = min(k + max(_EXTRA_CANDIDATES, k // 8), len(self.points))
        keys, bins = minima.topk(candidate_count, largest=False, sorted=False)
        positions = (keys & self.chunk_mask).long() * self.bin_count + bins
        return self.order[positions.clamp_(max=len(self.order) - 1)], keys.view(torch.float32)

    def _quantize_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return centered and scaled float16 rows, and half of their squared lengths.

        Clamping an outlier only shortens its distances, so it is never missed as a candidate.
        """
        scaled_rows = (rows - self.center).mul_(self.scale).clamp_(-_MAX_HALF, _MAX_HALF)
        half_rows = F.pad(scaled_rows.half(), (0, -rows.shape[1] % BLOCK_WIDTH)).contiguous()
        return half_rows, half_rows.float().square_().sum(dim=1) / 2


def check_kernels(device: torch.device, is_wide: int) -> None:
    """Raise AssertionError unless both kernels match the torch implementation."""
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(700, 5 + is_wide * BLOCK_WIDTH, generator=generator).to(device)
    queries = points[:40] + 0.1
    expected = exact.search_all_points(points, queries, 1).indices
    index = BinnedPoints(points, 4 * _BLOCK_BINS)
    torch.testing.assert_close(index._search_half_points(queries, 1)[0], expected)
    torch.testing.assert_close(index._search_points(queries, 1)[0], expected)

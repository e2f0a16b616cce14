"""High-dimensional affinities: t-SNE's joint probabilities and UMAP's fuzzy simplicial set."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import scipy.sparse as sp
import torch
from torch import Tensor

from fx.neighbors.exact import SearchResult
from fx.runtime.parallel import parallel_map


def compute_conditional_probabilities(sq_distances: Tensor, perplexity: float) -> Tensor:
    """Return p(j|i) over each row's neighbors, with the Gaussian bandwidth set by `perplexity`."""

    def search_bandwidth(chunk: Tensor) -> Tensor:
        distances = chunk - chunk[:, :1]
        # Normalize by a reference distance, for invariance to the data's scale and outliers.
        scale = distances[:, min(int(perplexity), chunk.shape[1] - 1), None]
        distances = distances / torch.where(scale > 0, scale, distances[:, -1:]).clamp(min=1e-30)
        log_beta = torch.zeros_like(scale)
        for step in range(18):  # bisection
            energy = (distances * -log_beta.exp()).clamp_(min=-60)
            weights = energy.exp()
            row_sums = weights.sum(dim=1, keepdim=True)
            entropy = row_sums.log() - energy.mul_(weights).sum(dim=1, keepdim=True) / row_sums
            log_beta += (entropy - math.log(perplexity)).sign() * (8 / 2**step)
        # Smaller values would be denormal in products, which slows a CPU tenfold.
        return weights.div_(row_sums).clamp_(min=1e-15)

    return _map_chunks(search_bandwidth, sq_distances)


def compute_memberships(sq_distances: Tensor) -> Tensor:
    """Return UMAP's membership strengths: 1 for the nearest neighbor, summing to log₂(k + 1)."""

    def search_bandwidth(chunk: Tensor) -> Tensor:
        distances = chunk.sqrt() - chunk[:, :1].sqrt()
        distances /= distances[:, -1:].clamp(min=1e-30)
        log_rate, target_sum = torch.zeros_like(distances[:, :1]), math.log2(chunk.shape[1] + 1)
        for step in range(14):  # bisection
            weights = (distances * -log_rate.exp()).clamp_(min=-20).exp_()
            log_rate += (weights.sum(dim=1, keepdim=True) - target_sum).sign_() * (4 / 2**step)
        return weights

    return _map_chunks(search_bandwidth, sq_distances)


def _map_chunks(function: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    chunks = matrix.split(max(1, (1 << 17 if matrix.is_cpu else 1 << 25) // matrix.shape[1]))
    is_parallel = matrix.is_cpu and len(chunks) > 1
    return torch.cat(list(parallel_map(function, chunks, enabled=is_parallel)))


@dataclass(frozen=True)
class Affinities:
    """A symmetric matrix of pairwise affinities, in CSR format."""

    offsets: Tensor
    columns: Tensor
    values: Tensor

    @classmethod
    def from_perplexity(cls, neighbors: SearchResult, perplexity: float) -> "Affinities":
        """Return t-SNE's joint probabilities P times the row count, so a row sums to about 1."""
        probabilities = compute_conditional_probabilities(neighbors.sq_distances, perplexity)
        return cls(*_symmetrize_graph(neighbors.indices, probabilities / 2))

    @classmethod
    def from_fuzzy_union(cls, neighbors: SearchResult) -> "Affinities":
        """Return UMAP's fuzzy union a + b − ab of the directed membership strengths a and b."""
        memberships = compute_memberships(neighbors.sq_distances)
        # The union equals 1 − (1 − a)(1 − b), so the logarithms of the complements add.
        log_complements = memberships.neg_().clamp_(min=1e-7 - 1).log1p_()
        offsets, columns, sums = _symmetrize_graph(neighbors.indices, log_complements)
        return cls(offsets, columns, -sums.expm1())

    @cached_property
    def rows(self) -> Tensor:
        """Each entry's row index, in int32 like `columns`."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.values)).int()

    def compute_deltas(self, points: Tensor) -> Tensor:
        """Return pointsᵢ − pointsⱼ for each entry (i, j), shape (entries, dimensions)."""
        return points.index_select(0, self.rows).sub_(points.index_select(0, self.columns))

    def sum_rows(self, terms: Tensor) -> Tensor:
        """Sum `terms`, one per entry, over each row."""
        # Unlike index_add, this is deterministic. `unsafe` skips checks that synchronize the GPU.
        return torch.segment_reduce(terms, "sum", offsets=self.offsets, unsafe=True, initial=0)


def symmetrize_graph_torch(indices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return A + Aᵀ in CSR format, where row i of A has `weights[i]` at `indices[i]`."""
    n_rows = len(indices)
    row_ids = torch.arange(n_rows + 1, device=indices.device)
    keys = torch.cat([row_ids[:-1, None] * n_rows + indices, indices * n_rows + row_ids[:-1, None]])
    keys, inverse = keys.flatten().unique(return_inverse=True)
    sums = weights.new_zeros(len(keys))
    for positions in inverse.chunk(2):  # Indices are unique within A and within Aᵀ.
        sums[positions] += weights.flatten()
    return torch.searchsorted(keys, row_ids * n_rows), (keys % n_rows).int(), sums


def _symmetrize_graph(indices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return A + Aᵀ. On a CPU, where sorting is slow, SciPy computes it without sorting."""
    if not weights.is_cpu:
        return symmetrize_graph_torch(indices, weights)
    n_rows, k = indices.shape
    offsets = (torch.arange(n_rows + 1) * k).to(torch.int32 if n_rows * k < 2**30 else torch.int64)
    csr_arrays = (weights.flatten().numpy(), indices.flatten().int().numpy(), offsets.numpy())
    transpose = sp.csr_array(csr_arrays, shape=(n_rows, n_rows)).T.tocsr()
    matrix = transpose + transpose.T.tocsr()
    offsets, columns, sums = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return offsets.long(), columns.int(), sums

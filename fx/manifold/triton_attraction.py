"""Triton code shared by t-SNE and UMAP: sums over each point's edges.

An embedding has shape (points, DIMENSIONS). AXES is DIMENSIONS rounded up to a power of two.
"""

import torch
import triton
import triton.language as tl

from fx.manifold.affinities import Affinities


@triton.jit
def load_points(
    y: tl.tensor, indices: tl.tensor, DIMENSIONS: tl.constexpr, AXES: tl.constexpr
) -> tl.tensor:
    """Return the coordinates of a block of indices along a new last axis."""
    axes = tl.arange(0, AXES)
    pointers = y + tl.expand_dims(indices, -1) * DIMENSIONS + axes
    return tl.load(pointers) if AXES == DIMENSIONS else tl.load(pointers, axes < DIMENSIONS, 0.0)


@triton.jit
def sum_attraction(
    y: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    affinities: tl.tensor,
    rows: tl.tensor,
    points: tl.tensor,
    compute_weight: tl.constexpr,
    a: tl.tensor,
    b: tl.tensor,
    DIMENSIONS: tl.constexpr,
    AXES: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Return Σⱼ affinityᵢⱼ · compute_weight(|yᵢ − yⱼ|², a, b) · (yᵢ − yⱼ) over CSR `rows`."""
    begin, end = tl.load(offsets + rows), tl.load(offsets + rows + 1)
    forces = tl.zeros((rows.shape[0], LANES, AXES), tl.float32)
    for first_edge in range(0, tl.max(end - begin).to(tl.int32), LANES):
        edges = begin[:, None] + first_edge + tl.arange(0, LANES)[None, :]
        is_edge = edges < end[:, None]
        neighbors = tl.load(columns + edges, is_edge, 0).to(tl.int64)
        differences = points[:, None, :] - load_points(y, neighbors, DIMENSIONS, AXES)
        weights = compute_weight(tl.sum(differences * differences, 2), a, b)
        forces += (tl.load(affinities + edges, is_edge, 0.0) * weights)[:, :, None] * differences
    return tl.sum(forces, 1)


def make_sample_graph(
    row_count: int, generator: torch.Generator, device: torch.device
) -> Affinities:
    """Return a random graph with rows of uneven length, for checking kernels."""
    degrees = torch.randint(1, 70, (row_count,), generator=generator)
    offsets = torch.cat([degrees.new_zeros(1), degrees.cumsum(0)])
    neighbors = torch.randint(row_count, (int(offsets[-1]),), generator=generator).int()
    weights = torch.rand(len(neighbors), generator=generator) / 20
    return Affinities(offsets.to(device), neighbors.to(device), weights.to(device))

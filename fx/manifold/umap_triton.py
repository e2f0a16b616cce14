"""A fused Triton kernel for a UMAP step. `AdamDescent` is the reference implementation."""

import torch
import triton
import triton.language as tl

from fx.manifold.triton_attraction import load_points, make_sample_graph, sum_attraction
from fx.manifold.umap_loss import EPS, FORCE_CLIP, N_NEGATIVES, Curve
from fx.manifold.umap_optimizer import BETAS, AdamDescent
from fx.runtime.jit import KernelPool
from fx.runtime.triton_loader import launch_kernel

_BLOCK_COORDINATE_COUNT = 32  # coordinates per program
_EDGE_LANES = 16


@triton.jit
def _compute_power(sq_distance: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp2(exponent * tl.log2(tl.maximum(sq_distance, 1e-30)))


@triton.jit
def _compute_weight(sq_distance: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    power = a * _compute_power(sq_distance, b)
    return 2 * b * power / ((power + 1) * (sq_distance + 1e-12))


@triton.jit(do_not_specialize=["row_count", "shift"])
def update_embedding(
    y: tl.tensor,
    next_y: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    permutation: tl.tensor,
    strengths: tl.tensor,
    first_moments: tl.tensor,
    second_moments: tl.tensor,
    row_count: tl.tensor,
    shift: tl.tensor,
    repulsion: tl.tensor,
    lr: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    BETA_1: tl.constexpr,
    BETA_2: tl.constexpr,
    N_NEGATIVES: tl.constexpr,
    FORCE_CLIP: tl.constexpr,
    EPS: tl.constexpr,
    DIMENSIONS: tl.constexpr,
    AXES: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Sum each point's forces, and write its position after one step of Adam to `next_y`."""
    block_rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.minimum(block_rows, row_count - 1)
    points = load_points(y, rows, DIMENSIONS, AXES)
    negatives = tl.load(permutation + shift + rows[:, None] + tl.arange(0, N_NEGATIVES)[None, :])
    differences = points[:, None, :] - load_points(y, negatives, DIMENSIONS, AXES)
    sq_distance = tl.sum(differences * differences, 2)
    weights = 2 * b / ((a * _compute_power(sq_distance, b) + 1) * (sq_distance + EPS))
    terms = tl.minimum(tl.maximum(weights[:, :, None] * differences, -FORCE_CLIP), FORCE_CLIP)
    force = tl.sum(terms, 1) * (repulsion * tl.load(strengths + rows))[:, None]
    force -= sum_attraction(
        y, offsets, columns, values, rows, points, _compute_weight, a, b, DIMENSIONS, AXES, LANES
    )
    axis_indices = tl.arange(0, AXES)[None, :]
    cells = block_rows[:, None] * DIMENSIONS + axis_indices
    is_cell = (block_rows[:, None] < row_count) & (axis_indices < DIMENSIONS)
    moment_1 = BETA_1 * tl.load(first_moments + cells, is_cell, 0.0) + (1 - BETA_1) * force
    moment_2 = BETA_2 * tl.load(second_moments + cells, is_cell, 0.0) + (1 - BETA_2) * force * force
    tl.store(first_moments + cells, moment_1, is_cell)
    tl.store(second_moments + cells, moment_2, is_cell)
    tl.store(next_y + cells, points + lr * moment_1 / (tl.sqrt(moment_2) + 1e-6), is_cell)


class FusedAdamDescent(AdamDescent):
    """`AdamDescent` in one kernel per step, which reads `y.T` as a contiguous matrix."""

    def __post_init__(self) -> None:
        self.y = self.init.clone(memory_format=torch.contiguous_format).T
        self._next_y = torch.empty_like(self.y)
        self._moments = (torch.zeros_like(self.y.T), torch.zeros_like(self.y.T))

    def take_step(self, shift: int, repulsion: float, learning_rate: float) -> None:
        graph, (dim, row_count) = self.graph, self.y.shape
        axis_count = triton.next_power_of_2(dim)
        block_size = max(1, _BLOCK_COORDINATE_COUNT // axis_count)
        launch_kernel(
            update_embedding,
            triton.cdiv(row_count, block_size),
            *(self.y.T, self._next_y.T, graph.offsets, graph.columns, graph.values),
            *(self.permutation, self.strengths, *self._moments, row_count),
            *(shift, repulsion, learning_rate, *self.curve),
            *(*BETAS, N_NEGATIVES, FORCE_CLIP, EPS, dim, axis_count, block_size, _EDGE_LANES),
        )
        self.y, self._next_y = self._next_y, self.y


def check_kernels(device: torch.device, dimensions: int) -> None:
    """Raise AssertionError unless two fused steps match the torch implementation."""
    generator = torch.Generator().manual_seed(0)
    init = torch.randn(35, dimensions, generator=generator).to(device)
    graph, curve = make_sample_graph(len(init), generator, device), Curve(1.6, 0.9)
    permutation = torch.randperm(len(init), generator=generator).repeat(3).to(device)
    embeddings = []
    for descent_class in (FusedAdamDescent, AdamDescent):
        descent = descent_class(init, graph, curve, init[:, 0].abs(), permutation, KernelPool())
        descent.take_step(3, 0.5, 0.2)
        descent.take_step(20, 1.0, 0.1)
        embeddings.append(descent.y)
    torch.testing.assert_close(*embeddings, rtol=1e-3, atol=1e-3)

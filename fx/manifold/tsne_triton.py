"""Fused Triton kernels for a t-SNE step. `GradientDescent` is the reference implementation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fx.manifold.grid import FIXED_POINT, DeviceGrid
from fx.manifold.triton_attraction import load_points, make_sample_graph, sum_attraction
from fx.manifold.tsne_optimizer import MAX_STEP, MOMENTUM, GradientDescent
from fx.runtime.jit import KernelPool
from fx.runtime.triton_loader import launch_kernel

_GRID_BLOCK = 64  # points that a program spreads or interpolates
_EDGE_BLOCK, _EDGE_LANES = 4, 32  # rows per program, and edges per row and iteration
_PAIR_BLOCK, _PAIR_LANES = 8, 128  # likewise, for exact repulsion
_NODE_BLOCK = 1024
_REPLICATED_NODE_COUNT = 1 << 19


@triton.jit
def _compute_spline(
    coordinates: tl.tensor, offset: tl.tensor, density: tl.tensor, node_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return four nodes along one axis for each point, and their cubic B-spline weights."""
    position = tl.minimum(tl.maximum(offset + coordinates * density, 0.0), node_count - 3.001)
    first_node = position.to(tl.int32)
    fraction, tap = (position - first_node)[:, None], tl.arange(0, 4)[None, :]
    u = tl.where(tap < 2, fraction, 1 - fraction)
    is_outer = (tap == 0) | (tap == 3)
    weights = tl.where(is_outer, (1 - u) * (1 - u) * (1 - u), (3 * u - 6) * u * u + 4) / 6
    return first_node[:, None] + tap, weights


@triton.jit
def _compute_stencil(
    y: tl.tensor,
    rows: tl.tensor,
    offset: tl.tensor,
    density: tl.tensor,
    node_count: tl.tensor,
    stride: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return each point's 4×4 offsets into a grid with this row `stride`, and their weights."""
    origin, scale = tl.load(offset), tl.load(density)
    nodes_0, weights_0 = _compute_spline(tl.load(y + 2 * rows), origin, scale, node_count)
    nodes_1, weights_1 = _compute_spline(tl.load(y + 2 * rows + 1), origin, scale, node_count)
    nodes = nodes_0[:, :, None] * stride + nodes_1[:, None, :]
    return nodes, weights_0[:, :, None] * weights_1[:, None, :]


@triton.jit(do_not_specialize=["row_count", "node_count", "replica_count"])
def spread_charges(
    y: tl.tensor,
    offset: tl.tensor,
    density: tl.tensor,
    replicas: tl.tensor,
    row_count: tl.tensor,
    node_count: tl.tensor,
    replica_count: tl.tensor,
    FIXED_POINT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add each point's weights to a replica of the grid. Integer sums are the same in any order."""
    row_indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    nodes, weights = _compute_stencil(
        y, tl.minimum(row_indices, row_count - 1), offset, density, node_count, node_count
    )
    replica = replicas + tl.program_id(0) % replica_count * node_count * node_count
    is_row = (row_indices < row_count)[:, None, None]
    tl.atomic_add(replica + nodes, (weights * FIXED_POINT).to(tl.int64), is_row, sem="relaxed")


@triton.jit(do_not_specialize=["node_count", "replica_count"])
def merge_charges(
    replicas: tl.tensor,
    charges: tl.tensor,
    node_count: tl.tensor,
    replica_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Sum the replicas into a corner of the FFT's padded input, and clear them for reuse."""
    nodes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_node = nodes < node_count * node_count
    charge = tl.zeros((BLOCK,), tl.int64)
    for replica in range(replica_count):
        pointers = replicas + replica * node_count * node_count + nodes
        charge += tl.load(pointers, is_node, 0)
        tl.store(pointers, 0, is_node)
    tl.store(charges + nodes + nodes // node_count * node_count, charge.to(tl.float32), is_node)


@triton.jit(do_not_specialize=["row_count", "node_count"])
def interpolate_fields(
    y: tl.tensor,
    offset: tl.tensor,
    density: tl.tensor,
    fields: tl.tensor,
    forces: tl.tensor,
    w_sums: tl.tensor,
    row_count: tl.tensor,
    node_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write each point's repulsion, and its sum of w over the other points."""
    rows = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), row_count - 1)
    nodes, weights = _compute_stencil(y, rows, offset, density, node_count, 2 * node_count)
    for field in tl.static_range(3):
        terms = tl.load(fields + field * 4 * node_count * node_count + nodes) * weights
        field_value = tl.sum(tl.sum(terms, 2), 1)
        if field < 2:
            tl.store(forces + 2 * rows + field, field_value)
        else:
            tl.store(w_sums + rows, field_value - 1)


@triton.jit(do_not_specialize=["row_count"])
def compute_exact_repulsion(
    y: tl.tensor,
    forces: tl.tensor,
    w_sums: tl.tensor,
    row_count: tl.tensor,
    DIMENSIONS: tl.constexpr,
    AXES: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Write what `interpolate_fields` approximates, by summing over all pairs."""
    rows = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), row_count - 1)
    points = load_points(y, rows, DIMENSIONS, AXES)
    force_terms = tl.zeros((BLOCK, LANES, AXES), tl.float32)
    sum_terms = tl.zeros((BLOCK, LANES), tl.float32)
    for start in range(0, row_count, LANES):
        columns = start + tl.arange(0, LANES)[None, :]
        other_points = load_points(y, tl.minimum(columns, row_count - 1), DIMENSIONS, AXES)
        differences = points[:, None, :] - other_points
        is_pair = (columns < row_count) & (columns != rows[:, None])
        w = tl.where(is_pair, 1 / (1 + tl.sum(differences * differences, 2)), 0.0)
        sum_terms += w
        force_terms += (w * w)[:, :, None] * differences
    axes = tl.arange(0, AXES)[None, :]
    tl.store(forces + rows[:, None] * DIMENSIONS + axes, tl.sum(force_terms, 1), axes < DIMENSIONS)
    tl.store(w_sums + rows, tl.sum(sum_terms, 1))


@triton.jit
def _compute_weight(sq_distance: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return 1 / (1 + sq_distance)


@triton.jit(do_not_specialize=["row_count"])
def update_velocity(
    y: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    weights: tl.tensor,
    repulsion: tl.tensor,
    normalizer: tl.tensor,
    velocity: tl.tensor,
    gains: tl.tensor,
    row_count: tl.tensor,
    repulsion_scale: tl.tensor,
    MOMENTUM: tl.constexpr,
    MAX_STEP: tl.constexpr,
    DIMENSIONS: tl.constexpr,
    AXES: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Sum the attraction, and update the gains and the velocity with the whole gradient."""
    block_rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.minimum(block_rows, row_count - 1)
    points = load_points(y, rows, DIMENSIONS, AXES)
    gradient = sum_attraction(
        y, offsets, columns, weights, rows, points, _compute_weight, 0, 0, DIMENSIONS, AXES, LANES
    )
    axis_indices = tl.arange(0, AXES)[None, :]
    cells = block_rows[:, None] * DIMENSIONS + axis_indices
    is_cell = (block_rows[:, None] < row_count) & (axis_indices < DIMENSIONS)
    scale = repulsion_scale / tl.maximum(tl.load(normalizer), 1e-6)
    gradient -= scale * tl.load(repulsion + cells, is_cell, 0.0)
    step, gain = tl.load(velocity + cells, is_cell, 0.0), tl.load(gains + cells, is_cell, 0.0)
    gain = tl.where(gradient * step < 0, gain + 0.2, 0.8 * gain + 0.01)
    step = tl.minimum(tl.maximum(MOMENTUM * step - gain * gradient, -MAX_STEP), MAX_STEP)
    tl.store(gains + cells, gain, is_cell)
    tl.store(velocity + cells, step, is_cell)


class FusedGradientDescent(GradientDescent):
    """`GradientDescent` in nine kernels per step with a grid, and four without."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._forces, self._w_sums = torch.empty_like(self.y), self.y.new_empty(len(self.y))
        self._dimensions = (self.y.shape[1], triton.next_power_of_2(self.y.shape[1]))
        self._charges = self.y.new_empty(0, 0)

    def take_step(self, exaggeration: float) -> None:
        y, graph = self.y, self.affinities
        launch_kernel(
            update_velocity,
            triton.cdiv(len(y), _EDGE_BLOCK),
            *(y, graph.offsets, graph.columns, graph.values, *self.compute_repulsion()),
            *(self.velocity, self.gains, len(y), len(y) / exaggeration, MOMENTUM, MAX_STEP),
            *(*self._dimensions, _EDGE_BLOCK, _EDGE_LANES),
        )
        y += self.velocity

    def compute_repulsion(self) -> tuple[Tensor, Tensor]:
        y, outputs = self.y, (self._forces, self._w_sums)
        if isinstance(grid := self.grid, DeviceGrid):
            fields = grid.convolve_charges(self._spread_charges(grid)).contiguous()
            args = (y, grid.offset, grid.density, fields, *outputs, len(y), grid.n_nodes)
            launch_kernel(interpolate_fields, triton.cdiv(len(y), _GRID_BLOCK), *args, _GRID_BLOCK)
        else:
            block_count = triton.cdiv(len(y), _PAIR_BLOCK)
            constants = (*self._dimensions, _PAIR_BLOCK, _PAIR_LANES)
            launch_kernel(compute_exact_repulsion, block_count, y, *outputs, len(y), *constants)
        return self._forces, self._w_sums.sum()

    def _spread_charges(self, grid: DeviceGrid) -> Tensor:
        y, node_count = self.y, grid.n_nodes
        if len(self._charges) != 2 * node_count:
            # Atomic adds to one address serialize, and an early embedding covers few nodes.
            replica_count = max(1, _REPLICATED_NODE_COUNT // node_count**2)
            self._replicas = y.new_zeros(replica_count, node_count**2, dtype=torch.int64)
            self._charges = y.new_zeros(2 * node_count, 2 * node_count)
        counts = (node_count, len(self._replicas))
        spread_args = (y, grid.offset, grid.density, self._replicas, len(y), *counts, FIXED_POINT)
        launch_kernel(spread_charges, triton.cdiv(len(y), _GRID_BLOCK), *spread_args, _GRID_BLOCK)
        merge_args = (self._replicas, self._charges, *counts, _NODE_BLOCK)
        launch_kernel(merge_charges, triton.cdiv(node_count**2, _NODE_BLOCK), *merge_args)
        return self._charges


def check_kernels(device: torch.device, dimensions: int, uses_grid: int) -> None:
    """Raise AssertionError unless two fused steps match the torch implementation."""
    generator = torch.Generator().manual_seed(0)
    init = torch.randn(70, dimensions, generator=generator).to(device)
    graph, embeddings = make_sample_graph(len(init), generator, device), []
    for descent_class in (FusedGradientDescent, GradientDescent):
        grid = DeviceGrid(init) if uses_grid else None
        descent = descent_class(init.clone(), graph, grid, KernelPool())
        descent.take_step(4.0)
        descent.take_step(1.0)
        embeddings.append(descent.y)
    torch.testing.assert_close(*embeddings, rtol=1e-3, atol=1e-3)

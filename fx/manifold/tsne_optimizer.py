"""t-SNE's optimizer, its forces and its KL divergence, with wᵢⱼ = 1 / (1 + |yᵢ − yⱼ|²)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fx.manifold.affinities import Affinities
from fx.manifold.grid import DeviceGrid, Grid, Repulsion
from fx.runtime.arrays import concatenate_rows
from fx.runtime.jit import KernelPool
from fx.runtime.memory import get_chunk_size

MOMENTUM = 0.8
MAX_STEP = 5.0
MAX_PAIRWISE_ROWS = 2000
"""Up to this row count, exact repulsion is faster than grid interpolation."""


def make_grid(y: Tensor) -> Grid | DeviceGrid | None:
    """Return an interpolation grid for the device of `y`, or None for exact repulsion."""
    if y.shape[1] != 2 or len(y) <= MAX_PAIRWISE_ROWS:
        return None
    return Grid() if y.is_cpu else DeviceGrid(y)


@dataclass
class GradientDescent:
    """An optimizer that updates `y` in place. Without a `grid`, repulsion is exact."""

    y: Tensor
    affinities: Affinities
    grid: Grid | DeviceGrid | None
    workers: KernelPool

    def __post_init__(self) -> None:
        self._unit_scalar = self.y.new_ones(())
        self.gains, self.velocity = torch.ones_like(self.y), torch.zeros_like(self.y)

    def take_step(self, exaggeration: float) -> None:
        await_attraction = self.submit_attraction()
        repulsion, normalizer = self.compute_repulsion()
        # The gradient times a learning rate of rows / exaggeration.
        scale = len(self.y) / exaggeration
        gradient = await_attraction().addcdiv_(repulsion, normalizer, value=-scale)
        # Update with momentum and delta-bar-delta adaptive gains.
        gains, descent_mask = self.gains, (gradient * self.velocity).lt_(0)
        torch.lerp(torch.rsub(gains, 0.01, alpha=-0.8), gains + 0.2, descent_mask, out=gains)
        self.velocity.mul_(MOMENTUM).addcmul_(gains, gradient, value=-1).clamp_(-MAX_STEP, MAX_STEP)
        self.y += self.velocity

    def submit_attraction(self) -> Callable[[], Tensor]:
        """Start computing Σⱼ pᵢⱼ·wᵢⱼ·(yᵢ − yⱼ). Return a function that waits for the result."""
        y, p = self.y, self.affinities
        if not y.is_cpu or y.shape[1] != 2:
            return self.compute_attraction_torch
        from fx.manifold.tsne_kernels import compute_attraction

        offsets, columns = p.offsets.numpy().view(np.uint64), p.columns.numpy().view(np.uint32)
        args = (torch.view_as_complex(y), offsets, columns, p.values, torch.empty_like(y))
        return self.workers.submit_kernel(compute_attraction, len(y), len(p.values), *args)

    def compute_attraction_torch(self) -> Tensor:
        p, denominator = self.affinities, self._unit_scalar
        deltas = p.compute_deltas(self.y)
        for axis_deltas in deltas.unbind(1):
            denominator = torch.addcmul(denominator, axis_deltas, axis_deltas)
        return p.sum_rows(deltas.mul_((p.values / denominator)[:, None]))

    def compute_repulsion(self) -> tuple[Tensor, Tensor]:
        """Return Σⱼ wᵢⱼ²·(yᵢ − yⱼ), shaped like `y`, and the normalizer Z = Σ wᵢⱼ over i ≠ j."""
        if self.grid is None:
            forces, w_sums = compute_exact_repulsion(self.y, self.y, self.workers)
            return forces, (w_sums - 1).sum().clamp(min=1e-6)
        if isinstance(self.grid, Grid):
            self.grid.update_bounds(self.y, can_split=True)
        return self.grid.compute_repulsion(self.y)


def compute_exact_repulsion(y: Tensor, charges: Tensor, workers: KernelPool) -> Repulsion:
    """Return the repulsion of `y` from all `charges`."""
    if not y.is_cpu:
        return compute_repulsion_with_torch(y, charges)
    from fx.manifold import tsne_kernels

    inputs = [F.pad(points.T, (0, 0, 0, 3 - y.shape[1])).contiguous() for points in (y, charges)]
    cost = len(y) * len(charges) // 4
    args = (*inputs, torch.empty(len(y), 4))
    out = workers.submit_kernel(tsne_kernels.compute_repulsion, len(y), cost, *args)()
    return out[:, : y.shape[1]], out[:, 3]


def compute_repulsion_with_torch(y: Tensor, charges: Tensor) -> Repulsion:
    forces, w_sums = [], []
    for chunk in y.split(get_chunk_size(charges.numel(), y.device)):
        deltas = chunk[:, :, None] - charges.T
        w = deltas.square().sum(dim=1, keepdim=True).add_(1).reciprocal_()
        w_sums.append(w.sum(dim=(1, 2)))
        forces.append(deltas.mul_(w.square_()).sum(dim=2))
    return concatenate_rows(forces), concatenate_rows(w_sums)


def compute_kl_divergence(y: Tensor, p: Affinities, normalizer: float) -> float:
    """Return KL(P‖Q), where `normalizer` is the sum of w over all pairs."""
    shift = 12 if y.is_cpu else 17  # log₂ of the rows per chunk
    kl_sum, bounds = y.new_zeros((), dtype=torch.float64), p.offsets[:: 1 << shift].tolist()
    for index, (start, stop) in enumerate(zip(bounds, [*bounds[1:], len(p.values)], strict=True)):
        row_slice = slice(index << shift, (index + 1) << shift)
        degrees = p.offsets[row_slice.start : row_slice.stop + 1].diff()
        inverse_w = torch.ones(stop - start, device=y.device)
        for coordinates in y.T:
            deltas = coordinates[row_slice].repeat_interleave(degrees, output_size=stop - start)
            deltas -= coordinates.index_select(0, p.columns[start:stop])
            inverse_w.addcmul_(deltas, deltas)
        p_chunk = p.values[start:stop]
        kl_sum += (p_chunk * inverse_w.mul_(p_chunk).log_()).sum()
    return float(kl_sum) / len(y) + math.log(normalizer / len(y))


def prepare_repulsion(reference: Tensor, workers: KernelPool) -> Callable[[Tensor], Repulsion]:
    """Return a function that computes the repulsion of new points from the fixed `reference`."""
    if (grid := make_grid(reference)) is None:
        return lambda y: compute_exact_repulsion(y, reference, workers)
    return grid.prepare_repulsion(reference)

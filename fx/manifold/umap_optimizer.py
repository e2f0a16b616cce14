"""UMAP's forces and optimizer.

The forces are those of McInnes, Healy and Melville, whose threads apply them per edge with data
races. Here each step sums them per point and applies one Adam update, so the result does not depend
on the core count and tensor shapes are static for a GPU.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from fx.manifold.affinities import Affinities
from fx.manifold.umap_loss import FORCE_CLIP, N_NEGATIVES, Curve
from fx.runtime.jit import KernelPool

BETAS = (0.9, 0.95)  # Adam's
_SMOOTHING_STEP_COUNT = 30


@dataclass
class AdamDescent:
    """An Adam optimizer for the embedding `y`, shape (dimensions, points), from `init.T`.

    `permutation` is a repeated random permutation of the points. The negative samples of point i
    are its `N_NEGATIVES` entries from `shift + i`, each with the weight `strengths[i]`.
    """

    init: Tensor
    graph: Affinities
    curve: Curve
    strengths: Tensor
    permutation: Tensor
    workers: KernelPool

    def __post_init__(self) -> None:
        self.y = self.init.T.clone(memory_format=torch.contiguous_format)
        self._moments = (torch.zeros_like(self.y), torch.zeros_like(self.y))

    def take_step(self, shift: int, repulsion: float, learning_rate: float) -> None:
        y, (first_moment, second_moment) = self.y, self._moments
        indices = self.permutation[shift : shift + y.shape[1] + N_NEGATIVES - 1]
        negatives = y.gather(1, indices.expand(len(y), -1))
        force = self.compute_forces(negatives, self.strengths * repulsion)
        first_moment.lerp_(force, 1 - BETAS[0])
        second_moment.lerp_(force.square_(), 1 - BETAS[1])
        y.addcdiv_(first_moment * learning_rate, second_moment.sqrt().add_(1e-6))

    def compute_forces(self, negatives: Tensor, strengths: Tensor) -> Tensor:
        """Return the forces, shape (dimensions, points). `negatives[:, i : i + 16]` repel i."""
        y, graph, (a, b) = self.y, self.graph, self.curve
        if not y.is_cpu:
            return self.compute_forces_torch(negatives, strengths)
        from fx.manifold import umap_kernels

        heads, tails = (index.numpy().view(np.uint32) for index in (graph.rows, graph.columns))
        edges = (graph.offsets, heads, tails, graph.values)
        args = (y, *edges, negatives, strengths, np.float32(a), np.float32(b), torch.empty_like(y))
        kernel, cost = umap_kernels.compute_forces, len(graph.values) + N_NEGATIVES * y.shape[1]
        return self.workers.submit_kernel(kernel, y.shape[1], cost, *args, chunks_per_thread=4)()

    def compute_forces_torch(self, negatives: Tensor, strengths: Tensor) -> Tensor:
        deltas = self.graph.compute_deltas(self.y.T)
        coefficients = self.curve.compute_attraction(deltas.square().sum(dim=1))
        deltas *= coefficients.mul_(self.graph.values)[:, None]
        attraction = self.graph.sum_rows(deltas)
        deltas = self.y[:, :, None] - negatives.unfold(1, N_NEGATIVES, 1)
        deltas.mul_(self.curve.compute_repulsion(deltas.square().sum(dim=0)))
        repulsion = deltas.clamp_(-FORCE_CLIP, FORCE_CLIP)
        return repulsion.sum(dim=2).mul_(strengths).sub_(attraction.T)


def smooth_embedding(init: Tensor, graph: Affinities, degrees: Tensor) -> Tensor:
    """Smooth `init` by repeatedly averaging each point's neighbors.

    This approximates spectral initialization and keeps overlapping clusters from splitting. A small
    multiple of `init` is added to keep the points distinct.
    """
    y, previous_y = init, init
    for _ in range(_SMOOTHING_STEP_COUNT):  # Momentum gives the effect of n² iterations in n.
        neighbor_means = _sum_neighbors(graph, y) / degrees[:, None]
        y, previous_y = torch.lerp(previous_y, neighbor_means, 1.8), y
    y = y - y.mean(dim=0)
    return y / y[:, 0].std().clamp(min=1e-30) + 0.02 * init


def _sum_neighbors(graph: Affinities, points: Tensor) -> Tensor:
    """Multiply the adjacency matrix by `points`, shape (points, dimensions)."""
    if not points.is_cpu:
        return graph.sum_rows(points.index_select(0, graph.columns).mul_(graph.values[:, None]))
    adjacency = sp.csr_array((graph.values, graph.columns, graph.offsets.int()), (len(points),) * 2)
    return torch.from_numpy(np.stack([adjacency @ column for column in points.numpy().T], axis=1))

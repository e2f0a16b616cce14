"""t-SNE, with a `transform` for new points."""

import math
import warnings
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fx.core.parameters import Count, Device, Seed, hide_annotations
from fx.core.state import Fitted
from fx.exceptions import FxError
from fx.manifold import tsne_optimizer
from fx.manifold.affinities import Affinities, compute_conditional_probabilities
from fx.manifold.base import Metric, NeighborEmbedding, select_initial_positions
from fx.manifold.grid import DeviceGrid
from fx.neighbors.exact import SearchResult
from fx.runtime.cuda_graphs import GraphedStep
from fx.runtime.jit import KernelPool
from fx.runtime.progress import make_progress_bar
from fx.runtime.triton_loader import load_kernels

MAX_EXACT_ROWS = 20_000
_TRANSFORM_PERPLEXITY = 5.0
_TRANSFORM_STEP_COUNT = 100


@hide_annotations
@dataclass(eq=False, repr=False)
class TSNE(NeighborEmbedding):
    """t-distributed stochastic neighbor embedding. It is not differentiable.

    `transform` embeds new rows into the fitted embedding, which stays fixed.

    Args:
        n_components: The embedding's dimensions: 2 at any size, 1 or 3 up to 20,000 rows.
        perplexity: The effective number of neighbors of each point.
        metric: euclidean, cosine, or precomputed for a matrix of distances, which may be sparse
            and hold only each row's nearest neighbors.
        pca_components: Wider input is first reduced to this many by PCA; none disables that.
        max_iter: The number of iterations. The first third use early exaggeration.
        early_exaggeration: The factor on the attraction in the first third of the iterations.
        device: Where to fit: auto, cpu or cuda.
        random_state: The seed of the noise that is added to the initial embedding.

    Attributes:
        embedding_: The embedding, shape (rows, n_components).
        labels_: Each row's class as text, if `fit` was given classes. They do not affect the fit.
        kl_divergence_: The final Kullback-Leibler divergence, in nats.
        neighbor_recall_: The fraction of each row's 10 nearest neighbors that are preserved.
        perplexity_: The perplexity that was used, which is lower if there are few rows.
        n_iter_: The number of iterations run.

    Examples:
        >>> rows = fx.read("digits").collect().values
        >>> fx.TSNE(random_state=0).fit_transform(rows[:300]).shape
        (300, 2)
    """

    n_components: Annotated[int, Field(ge=1, le=3)] = 2
    _: KW_ONLY
    perplexity: Annotated[float, Field(gt=0, le=1000)] = 30
    metric: Metric = "euclidean"
    pca_components: Count | None = 50
    max_iter: Count = 750
    early_exaggeration: Annotated[float, Field(ge=1, le=1000)] = 12
    device: Device = "auto"
    random_state: Seed = None

    title = "t-SNE"
    _oom_hint = "use fewer rows, or a lower perplexity"

    kl_divergence_ = Fitted[float]("The final Kullback-Leibler divergence, in nats.")
    perplexity_ = Fitted[float]("The perplexity that was used.")

    def _get_graph_k(self) -> int:
        return math.ceil(3 * self.perplexity)

    def _optimize_embedding(
        self, neighbors: SearchResult, init: Tensor, generator: torch.Generator
    ) -> Tensor:
        self.n_iter_ = int(self.max_iter)
        if len(init) == 1:
            self.kl_divergence_, self.perplexity_ = 0.0, 1.0
            return torch.zeros_like(init)
        perplexity, neighbor_count = self.perplexity, neighbors.indices.shape[1]
        if neighbor_count < int(3 * perplexity):
            perplexity = max(neighbor_count / 3, 1.0)
            warnings.warn(
                f"perplexity is lowered from {self.perplexity:g} to {perplexity:.3g}, "
                f"because each row has only {neighbor_count} neighbors",
                stacklevel=2,
            )
        self.perplexity_ = float(perplexity)
        affinities = Affinities.from_perplexity(neighbors, perplexity)
        return self._run_gradient_descent((1e-4 * init).contiguous(), affinities)

    def _run_gradient_descent(self, y: Tensor, affinities: Affinities) -> Tensor:
        early_count = self.max_iter // 3
        phases = [(early_count, self.early_exaggeration), (self.max_iter - early_count, 1.0)]
        grid = tsne_optimizer.make_grid(y)
        kernels = load_kernels("fx.manifold.tsne_triton", y.device, y.shape[1], grid is not None)
        descent_class = kernels.FusedGradientDescent if kernels else tsne_optimizer.GradientDescent
        progress_bar = make_progress_bar(self.title, self.max_iter, "steps")
        with KernelPool.open_pool(y.is_cpu) as workers, progress_bar as bar:
            descent = descent_class(y, affinities, grid, workers)
            for step_count, exaggeration in phases:
                descent.velocity.zero_()
                with GraphedStep(partial(descent.take_step, exaggeration), y.device) as take_step:
                    for step in range(step_count):
                        if isinstance(grid, DeviceGrid) and grid.update_grid(y, step):
                            take_step.release_graph()
                        take_step()
                        bar.update()
            if isinstance(grid, DeviceGrid):
                grid.update_grid(y)
            normalizer = max(float(descent.compute_repulsion()[1]), 1e-6)
        self.kl_divergence_ = tsne_optimizer.compute_kl_divergence(y, affinities, normalizer)
        return y - y.mean(dim=0)

    def _get_transform_k(self) -> int:
        return math.ceil(3 * min(_TRANSFORM_PERPLEXITY, self.perplexity_))

    def _embed_new_points(self, neighbors: SearchResult) -> Tensor:
        """Embed each new point independently, by minimizing its own KL divergence."""
        perplexity = min(_TRANSFORM_PERPLEXITY, self.perplexity_)
        p = compute_conditional_probabilities(neighbors.sq_distances.double(), perplexity).float()
        anchors = self._embedding[neighbors.indices]  # (new, k, dimensions)
        y = select_initial_positions(p, anchors)
        with KernelPool.open_pool(y.is_cpu and len(y) > 100) as workers:
            compute_repulsion = tsne_optimizer.prepare_repulsion(self._embedding, workers)
            velocity = torch.zeros_like(y)
            for _ in range(_TRANSFORM_STEP_COUNT):
                deltas = y[:, None] - anchors
                inverse_w = 1 + deltas.square().sum(dim=2, keepdim=True)
                forces, w_sums = compute_repulsion(y)
                gradient = (p[..., None] * deltas / inverse_w).sum(dim=1) - forces / w_sums[:, None]
                velocity = tsne_optimizer.MOMENTUM * velocity - 0.3 * gradient
                y = y + velocity
        return y

    def _check_row_count(self, row_count: int) -> None:
        super()._check_row_count(row_count)
        if self.n_components != 2 and row_count > MAX_EXACT_ROWS:
            raise FxError(
                f"n_components={self.n_components} is limited to {MAX_EXACT_ROWS:,} rows, and "
                f"there are {row_count:,}; two dimensions have no limit"
            )

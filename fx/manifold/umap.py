"""UMAP, with a `transform` for new points."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fx.core.parameters import Count, Device, Seed, UnitInterval, hide_annotations
from fx.core.state import Fitted
from fx.manifold.affinities import Affinities, compute_memberships
from fx.manifold.base import Metric, NeighborEmbedding, select_initial_positions
from fx.manifold.umap_loss import EPS, N_NEGATIVES, Curve
from fx.manifold.umap_optimizer import BETAS, AdamDescent, smooth_embedding
from fx.neighbors.exact import SearchResult
from fx.runtime.jit import KernelPool
from fx.runtime.progress import make_progress_bar
from fx.runtime.triton_loader import load_kernels

_LARGE_ROW_COUNT = 10_000
_NEGATIVE_SAMPLE_RATE = 5.0  # negative samples per edge, as in the paper
_INIT_STD, _LEARNING_RATE = 3.0, 2.0
_TRANSFORM_STEP_COUNT = 10
_WARMUP_FRACTION = 0.3  # of the steps; repulsion ramps up so that clusters form first


@hide_annotations
@dataclass(eq=False, repr=False)
class UMAP(NeighborEmbedding):
    """Uniform manifold approximation and projection. It is not differentiable.

    Clusters are tighter than t-SNE's. `transform` embeds each new row independently into the
    fitted embedding, which stays fixed.

    Args:
        n_components: The embedding's dimensions.
        n_neighbors: The neighborhood size, including the row itself. Larger values preserve more
            global structure and less local structure.
        min_dist: The minimum distance between embedded points, from 0 to 1.
        metric: euclidean, cosine, or precomputed for a matrix of distances, which may be sparse
            and hold only each row's nearest neighbors.
        pca_components: Wider input is first reduced to this many by PCA; none disables that.
        max_iter: The number of iterations; by default 500, or 300 above 10,000 rows.
        device: Where to fit: auto, cpu or cuda.
        random_state: The same seed gives the same embedding, on any number of cores.

    Attributes:
        embedding_: The embedding, shape (rows, n_components).
        labels_: Each row's class as text, if `fit` was given classes. They do not affect the fit.
        neighbor_recall_: The fraction of each row's 10 nearest neighbors that are preserved.
        n_iter_: The number of iterations run.

    Examples:
        >>> rows = fx.read("digits").collect().values
        >>> umap = fx.UMAP(random_state=0).fit(rows[:300])
        >>> umap.embedding_.shape, umap.transform(rows[300:305]).shape
        ((300, 2), (5, 2))
    """

    n_components: Annotated[int, Field(ge=1, le=100)] = 2
    _: KW_ONLY
    n_neighbors: Annotated[int, Field(ge=2, le=1000)] = 15
    min_dist: UnitInterval = 0.1
    metric: Metric = "euclidean"
    pca_components: Count | None = 50
    max_iter: Count | None = None
    device: Device = "auto"
    random_state: Seed = None

    title = "UMAP"
    _oom_hint = "use fewer rows, or fewer neighbors"

    _curve = Fitted[list[float]]()
    _k = Fitted[int]()

    def _get_graph_k(self) -> int:
        return self.n_neighbors - 1

    def _optimize_embedding(
        self, neighbors: SearchResult, init: Tensor, generator: torch.Generator
    ) -> Tensor:
        row_count = len(init)
        curve = Curve.from_min_dist(self.min_dist)
        self._curve, self._k = list(curve), int(self.n_neighbors)
        n_iter = int(self.max_iter or (300 if row_count > _LARGE_ROW_COUNT else 500))
        self.n_iter_ = n_iter
        if row_count == 1:
            return torch.zeros_like(init)
        graph = Affinities.from_fuzzy_union(neighbors)
        degrees = graph.sum_rows(graph.values)
        init = _INIT_STD * smooth_embedding(init, graph, degrees)
        strengths = degrees * (_NEGATIVE_SAMPLE_RATE / N_NEGATIVES)
        order = torch.randperm(row_count, generator=generator).to(init.device)
        permutation = order.repeat(3 + N_NEGATIVES // row_count)
        shifts = torch.randint(row_count, (n_iter,), generator=generator).tolist()
        kernels = load_kernels("fx.manifold.umap_triton", init.device, init.shape[1])
        descent_class = kernels.FusedAdamDescent if kernels else AdamDescent
        progress_bar = make_progress_bar(self.title, n_iter, "steps")
        with KernelPool.open_pool(init.is_cpu) as workers, progress_bar as bar:
            descent = descent_class(init, graph, curve, strengths, permutation, workers)
            for step, shift in enumerate(shifts, 1):
                bias_correction = (1 - BETAS[1] ** step) ** 0.5 / (1 - BETAS[0] ** step)
                learning_rate = _LEARNING_RATE * (1 - (step - 1) / n_iter) ** 2
                repulsion = 0.05 + 0.95 * min(step / (_WARMUP_FRACTION * n_iter), 1.0) ** 2
                descent.take_step(shift, repulsion, learning_rate * bias_correction)
                bar.update()
        y = descent.y.T
        return (y - y.mean(dim=0)).contiguous()

    def _get_transform_k(self) -> int:
        return self._k

    def _embed_new_points(self, neighbors: SearchResult) -> Tensor:
        """Embed each new point where its neighbors' attractive forces sum to zero."""
        weights = compute_memberships(neighbors.sq_distances)
        anchors = self._embedding[neighbors.indices]
        curve = Curve(*self._curve)
        y = select_initial_positions(weights, anchors)
        for _ in range(_TRANSFORM_STEP_COUNT):
            sq_distances = (y[:, None] - anchors).square().sum(dim=2)
            coefficients = (weights * curve.compute_attraction(sq_distances + EPS))[..., None]
            y = (coefficients * anchors).sum(dim=1) / coefficients.sum(dim=1)
        return y

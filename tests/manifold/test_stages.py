import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.spatial.distance import cdist

from fx.manifold import affinities, grid, tsne_optimizer, umap_optimizer
from fx.manifold.affinities import Affinities
from fx.manifold.grid import DeviceGrid
from fx.neighbors.index import Index
from fx.runtime.jit import KernelPool


@pytest.fixture
def points(digits):
    return torch.tensor(digits[0] + np.random.default_rng(0).random(digits[0].shape) / 10).float()


def compute_exact_repulsion(y):
    y = y.double().numpy()
    similarities = 1 / (1 + cdist(y, y, "sqeuclidean"))
    weights = similarities**2
    return weights.sum(axis=1)[:, None] * y - weights @ y, similarities.sum(axis=1)


def densify_graph(graph):
    matrix = torch.zeros(len(graph.offsets) - 1, len(graph.offsets) - 1)
    return matrix.index_put_((graph.rows, graph.columns), graph.values)


def test_affinities_match_perplexity_and_are_symmetric(points):
    graph = Index(points).build_knn_graph(90, 0)
    p = affinities.compute_conditional_probabilities(graph.sq_distances, 30)
    np.testing.assert_allclose((-p * p.log()).sum(dim=1).exp(), 30, rtol=1e-3)
    dense_p = torch.zeros(len(p), len(p)).scatter_(1, graph.indices, p / 2)
    torch_affinities = Affinities(*affinities.symmetrize_graph_torch(graph.indices, p / 2))
    for actual in (Affinities.from_perplexity(graph, 30), torch_affinities):
        torch.testing.assert_close(densify_graph(actual), dense_p + dense_p.T)


def test_attraction_and_kl_divergence_match_definition(points):
    graph = Affinities.from_perplexity(Index(points).build_knn_graph(30, 0), 10)
    y, p = points[:, 20:22].contiguous(), densify_graph(graph).double().numpy()
    similarities = 1 / (1 + cdist(y, y, "sqeuclidean")) - np.eye(len(y))
    expected = (p * similarities).sum(axis=1)[:, None] * y.numpy() - (p * similarities) @ y.numpy()
    with KernelPool.open_pool() as pool:
        descent = tsne_optimizer.GradientDescent(y, graph, None, pool)
        np.testing.assert_allclose(descent.submit_attraction()(), expected, atol=1e-5)
    np.testing.assert_allclose(descent.compute_attraction_torch(), expected, atol=1e-5)
    p, q = p[p > 0] / len(y), similarities[p > 0] / similarities.sum()
    divergence = tsne_optimizer.compute_kl_divergence(y, graph, similarities.sum())
    assert divergence == pytest.approx((p * np.log(p / q)).sum(), 1e-4)


@pytest.mark.parametrize("n_components", [1, 2, 3])
def test_exact_repulsion_matches_definition(n_components, rng):
    y = torch.tensor(rng.normal(size=(300, n_components)) * 5).float()
    kernel_result = tsne_optimizer.compute_exact_repulsion(y, y, KernelPool())
    for repulsion_terms in (kernel_result, tsne_optimizer.compute_repulsion_with_torch(y, y)):
        for actual, expected in zip(repulsion_terms, compute_exact_repulsion(y), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("scale", "is_split"), [(1e-3, False), (1, False), (8, False), (25, True)])
def test_grid_repulsion_approximates_exact_repulsion(scale, is_split, rng):
    clusters = rng.normal(size=(2000, 2)) / 3 + rng.integers(3, size=(2000, 2))
    y, cpu_grid = torch.tensor(clusters * scale).float(), grid.Grid()
    cpu_grid.update_bounds(y, can_split=is_split)
    assert bool(cpu_grid.cutoff) == is_split
    expected, row_sums = compute_exact_repulsion(y)
    for actual, normalizer in (cpu_grid.compute_repulsion(y), DeviceGrid(y).compute_repulsion(y)):
        assert np.linalg.norm(actual.numpy() - expected) < 0.03 * np.linalg.norm(expected)
        assert float(normalizer) == pytest.approx(row_sums.sum() - len(y), rel=2e-3)


def test_near_field_kernel_matches_torch_implementation():
    positions = torch.rand(500, 2) * 28.9
    differences = positions[:, None] - positions
    similarities, repulsion = grid.compute_near_kernels(differences.square().sum(dim=2), 4.0)
    expected = ((repulsion[..., None] * differences).sum(dim=1), similarities.sum(dim=1))
    torch.testing.assert_close(grid.compute_near_repulsion(positions, 0.0, 29.0, 4.0), expected)


def test_umap_fuzzy_graph_matches_definition(points):
    def compute_sum_error(bandwidth, offsets):
        return np.exp(-offsets / bandwidth).sum() - np.log2(15)

    graph = Index(points[:400]).build_knn_graph(14, 0)
    weights = np.zeros((400, 400))
    for row, distances in enumerate(graph.sq_distances.sqrt()):
        offsets = (distances - distances[0]).double().numpy()
        bandwidth = brentq(compute_sum_error, 1e-6, 1e3, args=(offsets,))
        weights[row, graph.indices[row]] = np.exp(-offsets / bandwidth)
    expected = weights + weights.T - weights * weights.T
    np.testing.assert_allclose(
        densify_graph(Affinities.from_fuzzy_union(graph)), expected, atol=2e-3
    )


def test_umap_curve_matches_published_parameters():
    np.testing.assert_allclose(umap_optimizer.Curve.from_min_dist(0.1), (1.577, 0.895), atol=1e-3)


@pytest.mark.parametrize("n_components", [1, 2, 5])
def test_umap_forces_match_loss_gradient(n_components, points, rng):
    graph = Affinities.from_fuzzy_union(Index(points[:300]).build_knn_graph(14, 0))
    y = torch.tensor(rng.normal(size=(n_components, 300)) * 5).float().requires_grad_()
    negative_samples, edge_weights = torch.randn(n_components, 315) + 30, torch.rand(300) * 300
    curve = umap_optimizer.Curve.from_min_dist(0.1)

    def compute_similarity(differences):
        return 1 / (1 + curve.a * differences.square().sum(dim=0) ** curve.b)

    edge_similarities = compute_similarity(y[:, graph.rows] - y.detach()[:, graph.columns])
    non_edge_similarities = compute_similarity(y[:, :, None] - negative_samples.unfold(1, 16, 1))
    loss = (
        -(graph.values * edge_similarities.log()).sum()
        - (edge_weights[:, None] * (-non_edge_similarities).log1p()).sum()
    )
    loss.backward()
    order = torch.arange(300)
    descent = umap_optimizer.AdamDescent(
        y.detach().T, graph, curve, edge_weights, order, KernelPool()
    )
    for compute_forces in (descent.compute_forces, descent.compute_forces_torch):
        actual = compute_forces(negative_samples, edge_weights)
        torch.testing.assert_close(actual, -y.grad, atol=5e-3, rtol=2e-3)

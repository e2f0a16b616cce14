"""Triton kernels compared with reference implementations, on a GPU or in the interpreter."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import fx
from fx.manifold import tsne_optimizer, umap_optimizer
from fx.manifold.affinities import Affinities
from fx.manifold.grid import DeviceGrid
from fx.neighbors.index import Index
from fx.runtime import triton_loader
from fx.runtime.jit import KernelPool

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("triton_kernels")]


def load_kernels(module_name, *variant):
    return triton_loader.load_kernels(module_name, torch.device("cuda", 0), *variant)


def make_rows(data_kind, rng):
    rows = rng.normal(size=(2500, 70 if data_kind == "wide" else 12))
    if data_kind == "far clusters":
        rows += 1e4 * rng.integers(3, size=(len(rows), 1))
    elif data_kind == "duplicates":
        rows = rows[rng.integers(len(rows) // 4, size=len(rows))]
        rows[::5] = rows[0]
    elif data_kind == "outlier":
        rows[0] *= 1e9
    elif data_kind == "periodic":  # In this order, all of a row's neighbors would share its bin.
        rows = np.tile(rows[:1024], (3, 1)) + 0.01 * rng.normal(size=(3072, 12))
    return rows.astype(np.float32)


@pytest.mark.parametrize(
    "data_kind", ["plain", "wide", "far clusters", "duplicates", "outlier", "periodic"]
)
def test_binned_search_meets_recall_threshold(data_kind, rng):
    rows, k = make_rows(data_kind, rng), 2 if data_kind == "periodic" else 10
    index = Index.from_clustering(torch.from_numpy(rows).cuda())
    neighbors = index.search(torch.from_numpy(rows[:120]).cuda(), k, n_probes=1)
    distances = cdist(rows[:120], rows, "sqeuclidean")
    actual_distances = np.take_along_axis(distances, neighbors.indices.cpu().numpy(), axis=1)
    kth_distance = np.sort(distances, axis=1)[:, k - 1 : k]
    assert (actual_distances <= kth_distance * (1 + 1e-5)).mean() >= 0.98
    assert all(len(set(indices)) == k for indices in neighbors.indices.tolist())
    np.testing.assert_allclose(neighbors.sq_distances.cpu(), actual_distances, rtol=1e-4)


def make_graph(row_count, rng):
    return Index(torch.from_numpy(rng.normal(size=(row_count, 4))).float().cuda()).build_knn_graph(
        20, 0
    )


@pytest.mark.parametrize(("n_components", "uses_grid"), [(1, 0), (3, 0), (2, 1)])
def test_fused_tsne_step_matches_exact_gradient(n_components, uses_grid, rng):
    affinities = Affinities.from_perplexity(make_graph(65, rng), 5)
    y = rng.normal(size=(65, n_components)) * 3
    joint_probabilities = np.zeros((65, 65))
    joint_probabilities[affinities.rows.cpu(), affinities.columns.cpu()] = affinities.values.cpu()
    similarities = 1 / (1 + cdist(y, y, "sqeuclidean")) - np.eye(65)
    weights = (joint_probabilities - 65 / 2 * similarities / similarities.sum()) * similarities
    gradient = weights.sum(axis=1)[:, None] * y - weights @ y
    initial_positions = torch.from_numpy(y).float().cuda()
    kernels = load_kernels("fx.manifold.tsne_triton", n_components, uses_grid)
    grid = DeviceGrid(initial_positions) if uses_grid else None
    optimizer = kernels.FusedGradientDescent(initial_positions, affinities, grid, KernelPool())
    optimizer.take_step(exaggeration=2.0)
    expected = y - 0.81 * gradient  # The first step decays the gain from its initial 1.
    np.testing.assert_allclose(optimizer.y.cpu(), expected, atol=3e-3 if uses_grid else 1e-5)


@pytest.mark.parametrize("n_components", [2, 5])
def test_fused_umap_steps_match_torch_implementation(n_components, rng):
    graph = Affinities.from_fuzzy_union(make_graph(50, rng))
    curve = umap_optimizer.Curve.from_min_dist(0.1)
    initial_positions = torch.from_numpy(rng.normal(size=(50, n_components)) * 3).float().cuda()
    initial_positions[1] = initial_positions[0]
    permutation = torch.from_numpy(np.tile(rng.permutation(50), 3)).cuda()
    embeddings = []
    fused_class = load_kernels("fx.manifold.umap_triton", n_components).FusedAdamDescent
    for optimizer_class in (fused_class, umap_optimizer.AdamDescent):
        optimizer = optimizer_class(
            initial_positions,
            graph,
            curve,
            initial_positions[:, 0].abs(),
            permutation,
            KernelPool(),
        )
        for shift in (0, 49, 7):
            optimizer.take_step(shift, 0.7, 0.1)
        embeddings.append(optimizer.y.cpu())
    torch.testing.assert_close(*embeddings, atol=1e-3, rtol=0)


@pytest.mark.parametrize("model", [fx.TSNE(perplexity=3), fx.UMAP(n_neighbors=5)], ids=str)
def test_same_seed_gives_identical_embedding(model, rng, monkeypatch):
    monkeypatch.setattr(tsne_optimizer, "MAX_PAIRWISE_ROWS", 10)
    rows = rng.normal(size=(12, 5))
    model.set_params(max_iter=2, random_state=0, device="cuda")
    np.testing.assert_array_equal(model.fit_transform(rows), model.fit_transform(rows))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError("no C compiler"), "cannot compile.*no C compiler"),
        (AssertionError(), "differ"),
    ],
)
def test_unusable_kernels_warn_once_and_fall_back(error, message, rng, monkeypatch):
    def raise_error(*_):
        raise error

    monkeypatch.setattr("fx.manifold.umap_triton.check_kernels", raise_error)
    monkeypatch.setattr("fx.manifold.umap_triton.FusedAdamDescent", None)
    monkeypatch.setattr(triton_loader, "_reported_failures", set())
    uncached_import = triton_loader._import_verified_module.__wrapped__
    monkeypatch.setattr(triton_loader, "_import_verified_module", uncached_import)
    model = fx.UMAP(n_neighbors=4, max_iter=3, device="cuda")
    with pytest.warns(UserWarning, match=message) as warning_records:
        embeddings = [model.fit_transform(rng.normal(size=(20, 3))) for _ in range(2)]
    assert len(warning_records) == 1
    assert np.isfinite(embeddings).all()


def test_no_op_kernel_fails_self_check(monkeypatch):
    from fx.manifold import tsne_triton

    monkeypatch.setattr(tsne_triton, "launch_kernel", lambda *_: None)
    with pytest.raises(AssertionError):
        tsne_triton.check_kernels(torch.device("cuda", 0), 2, False)

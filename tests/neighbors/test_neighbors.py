import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import fx
from fx.neighbors.exact import find_nearest_indices, search_all_points
from fx.neighbors.index import Index

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_clustered_data(rng, row_count, feature_count=16):
    centers = np.random.default_rng(1).normal(size=(30, feature_count)) * 2
    rows = centers[rng.integers(30, size=row_count)] + rng.normal(size=(row_count, feature_count))
    return rows.astype("f4")


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
def test_small_index_search_is_exact(metric, scale, rng):
    x, queries = (make_clustered_data(rng, n_rows) * np.float32(scale) for n_rows in (500, 40))
    exact_distances = cdist(queries, x, metric)
    model = fx.Neighbors(7, metric=metric).fit(x)
    distances, indices = model.kneighbors(queries)
    np.testing.assert_array_equal(indices, exact_distances.argsort(axis=1)[:, :7])
    np.testing.assert_allclose(distances, np.sort(exact_distances, axis=1)[:, :7], rtol=1e-4)
    expected_indices = cdist(x, x, metric).argsort(axis=1)[:, 1:4]
    np.testing.assert_array_equal(model.kneighbors(n_neighbors=3)[1], expected_indices)


@pytest.mark.parametrize("device", DEVICES)
def test_loaded_large_index_meets_requested_recall(device, rng, working_directory):
    x, queries = make_clustered_data(rng, 12_000), make_clustered_data(rng, 500)
    expected_indices = cdist(queries, x).argsort(axis=1)[:, :10]
    recalls = []
    for recall in (0.7, 0.98):
        fx.Neighbors(metric="euclidean", recall=recall, device=device).fit(x).save("index")
        distances, indices = fx.load("index", device).kneighbors(queries)
        expected_distances = np.linalg.norm(x[indices] - queries[:, None], axis=2)
        np.testing.assert_allclose(distances, expected_distances, rtol=1e-4)
        recalls.append((indices[:, :, None] == expected_indices[:, None]).any(axis=2).mean())
    assert recalls[0] > 0.7
    assert recalls[1] > 0.98
    # On CUDA, the minimum bin count already gives a higher recall.
    assert recalls[0] < 0.98 or device == "cuda"


def test_large_index_self_query_meets_recall_threshold(rng):
    x = make_clustered_data(rng, 12_000)
    indices = fx.Neighbors(5).fit(x).kneighbors()[1][:300]
    expected_indices = cdist(x[:300], x, "cosine").argsort(axis=1)[:, 1:6]
    assert (indices[:, :, None] == expected_indices[:, None]).any(axis=2).mean() > 0.97


@pytest.mark.parametrize("seed", range(8))
def test_search_kernel_matches_torch_implementation(seed):
    rng = np.random.default_rng(seed)
    row_count, feature_count, k = rng.integers([200, 1, 1], [900, 70, 20]).tolist()
    points = torch.from_numpy(make_clustered_data(rng, row_count, feature_count))
    queries = torch.from_numpy(make_clustered_data(rng, rng.integers(1, 70), feature_count))
    index = Index.from_clustering(points)
    probe_cells = find_nearest_indices(index.centroids, queries, 6)
    expected = index.search_cells_torch(queries, k, probe_cells)
    torch.testing.assert_close(index.search(queries, k, 6).sq_distances, expected.sq_distances)


@pytest.mark.parametrize("device", DEVICES)
def test_search_is_accurate_in_distant_clusters(device, rng):
    x = rng.normal(size=(2000, 8)) + 1e4 * rng.integers(2, size=(2000, 1))
    points = torch.tensor(x).float().to(device)
    expected = np.sort(cdist(points.cpu(), points.cpu(), "sqeuclidean"), axis=1)[:, :10]
    index = Index.from_clustering(points)
    cell_result = index.search(points, 10, len(index.centroids))
    for search_result in (search_all_points(points, points, 10), cell_result):
        np.testing.assert_allclose(search_result.sq_distances.cpu(), expected, rtol=1e-5)
    multi_cell_indices = index.search(points[:5], 400, 1).indices
    assert all(len(set(row)) == 400 for row in multi_cell_indices.tolist())


def test_search_handles_duplicate_and_zero_rows():
    indices = fx.Neighbors(5).fit(np.ones((40, 2))).kneighbors()[1]
    assert all(len({row, *neighbors}) == 6 for row, neighbors in enumerate(indices.tolist()))
    model = fx.Neighbors(3).fit([[0, 0], [1, 0], [-1, 0]])
    np.testing.assert_allclose(model.transform([[2, 0], [0, 0]]), [[0, 1, 2], [0, 1, 1]])
    with pytest.raises(ValueError, match="n_neighbors is 3, but there are only 2"):
        model.kneighbors()

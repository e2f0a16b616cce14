import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN
from sklearn.manifold import trustworthiness
from sklearn.neighbors import KNeighborsClassifier

import fx
from fx.exceptions import FxError


def test_embedding_is_trustworthy_and_preserves_classes(digits):
    x, y = digits
    points = fx.UMAP(random_state=0).fit_transform(x)
    assert trustworthiness(x, points) > 0.985
    assert KNeighborsClassifier().fit(points[::2], y[::2]).score(points[1::2], y[1::2]) > 0.97


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_large_embedding_is_deterministic_and_transform_is_row_independent(
    device, digits, rng, working_directory
):
    x, y = np.tile(digits[0], (2, 1)) + 2 * rng.normal(size=(3594, 64)), np.tile(digits[1], 2)
    model = fx.UMAP(max_iter=200, random_state=1, device=device)
    points, thread_count = model.fit_transform(x[:3000]), torch.get_num_threads()
    torch.set_num_threads(3 if device == "cpu" else thread_count)
    try:
        np.testing.assert_array_equal(model.fit_transform(x[:3000], y[:3000]), points)
    finally:
        torch.set_num_threads(thread_count)
    model.save("map")
    loaded_model = fx.load("map", device)
    new_points = loaded_model.transform(x[3000:])
    assert KNeighborsClassifier().fit(points, y[:3000]).score(new_points, y[3000:]) > 0.96
    np.testing.assert_allclose(model.transform(x[3007:3008]), new_points[7:8], atol=1e-3)
    np.testing.assert_array_equal(model.transform(x[:9]), points[:9])
    nearest_labels = loaded_model.labels_[loaded_model.nearest_rows(x[3000:])[:, 0]]
    assert (nearest_labels == y[3000:].astype(str)).mean() > 0.97


def test_nearest_rows_rejects_zero_neighbors(digits):
    model = fx.UMAP(max_iter=1).fit(digits[0][:50])
    with pytest.raises(FxError, match="n_neighbors should be at least 1; got 0"):
        model.nearest_rows(digits[0][:2], 0)


def test_min_dist_increases_neighbor_distance(digits):
    def compute_median_distance(min_dist):
        points = fx.UMAP(min_dist=min_dist, random_state=0).fit_transform(digits[0][:500])
        return np.median(np.sort(cdist(points, points), axis=1)[:, 1])

    assert compute_median_distance(0.8) > 2 * compute_median_distance(0.0)


def test_fit_supports_5d_precomputed_and_three_row_inputs(digits):
    x = digits[0][:400]
    assert trustworthiness(x, fx.UMAP(5, random_state=0).fit_transform(x)) > 0.98
    precomputed_embedding = fx.UMAP(metric="precomputed", random_state=0).fit_transform(cdist(x, x))
    assert trustworthiness(x, precomputed_embedding) > 0.97
    assert np.isfinite(fx.UMAP().fit_transform(x[:3])).all()


def test_mnist_classes_are_not_fragmented(data_directory):
    batch = fx.read(data_directory / "mnist").collect().take_rows(slice(20_000, 50_000))
    points = fx.UMAP(max_iter=200, random_state=0).fit_transform(batch.values)
    for digit in range(10):
        cluster_labels = DBSCAN(0.3).fit_predict(points[batch.labels == digit])
        assert np.bincount(cluster_labels + 1).max() > 0.85 * len(cluster_labels), digit

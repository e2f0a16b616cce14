import numpy as np
import pytest
import scipy.sparse as sp
from scipy.spatial.distance import cdist
from sklearn.manifold import trustworthiness
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph

import fx


def compute_knn_accuracy(points, labels):
    return KNeighborsClassifier().fit(points[::2], labels[::2]).score(points[1::2], labels[1::2])


def find_neighbors(x):
    return np.argsort(cdist(x, x), axis=1)[:, 1:11]


def compute_recall(x, y):
    return (find_neighbors(x)[:, :, None] == find_neighbors(y)[:, None]).any(axis=2).mean()


@pytest.fixture(scope="module")
def noisy_digits(digits):
    """Two noisy copies of the digits: enough rows for the grid and the approximate search."""
    noise = np.random.default_rng(0).normal(size=(2 * len(digits[0]), 64))
    return np.tile(digits[0], (2, 1)) + 2 * noise, np.tile(digits[1], 2)


def test_embedding_quality_matches_sklearn(digits):
    tsne = fx.TSNE(random_state=0)
    points = tsne.fit_transform(digits[0])
    # scikit-learn 1.9 reaches 0.995 and 0.75 here.
    assert trustworthiness(digits[0], points) > 0.993
    assert tsne.kl_divergence_ < 0.78
    assert tsne.neighbor_recall_ == pytest.approx(compute_recall(digits[0], points), abs=0.02)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_large_embedding_is_deterministic_and_transforms_new_rows(
    device, noisy_digits, working_directory
):
    x, y = noisy_digits
    step_count = 750 if device == "cpu" else 350  # Large grids are slow to simulate.
    tsne = fx.TSNE(max_iter=step_count, random_state=1, device=device)
    points = tsne.fit_transform(x[:3000])
    short_tsne = fx.TSNE(max_iter=60, random_state=1, device=device)  # Differences appear early.
    np.testing.assert_array_equal(*(short_tsne.fit_transform(x[:3000]) for _ in range(2)))
    tsne.save("map")
    new_points = fx.load("map", device).transform(x[3000:])
    assert compute_knn_accuracy(points, y[:3000]) > 0.96
    assert KNeighborsClassifier().fit(points, y[:3000]).score(new_points, y[3000:]) > 0.96
    np.testing.assert_allclose(tsne.transform(x[3000:3005]), new_points[:5], atol=1e-2)
    np.testing.assert_array_equal(tsne.transform(x[:9]), points[:9])
    np.testing.assert_array_equal(tsne.embedding_, points)


@pytest.mark.parametrize("n_components", [1, 3])
def test_1d_and_3d_embeddings_preserve_classes_and_limit_row_count(n_components, digits):
    x, y = digits[0][:600], digits[1][:600]
    points = fx.TSNE(n_components, random_state=0).fit_transform(x)
    assert compute_knn_accuracy(points, y) > compute_knn_accuracy(x, y) - 0.05
    with pytest.raises(ValueError, match="limited to 20,000 rows"):
        fx.TSNE(n_components).fit(np.zeros((20_001, 2)))


def test_cosine_metric_ignores_row_norm(digits, rng):
    x, y = digits[0][:600] * rng.lognormal(0, 3, (600, 1)), digits[1][:600]
    points = fx.TSNE(metric="cosine", random_state=0).fit_transform(x)
    assert compute_knn_accuracy(points, y) > compute_knn_accuracy(digits[0][:600], y) - 0.03


def test_precomputed_metric_accepts_sparse_and_dense_distances(digits):
    x, y = digits[0][:600], digits[1][:600]
    for distances in (kneighbors_graph(x, 90, mode="distance"), cdist(x, x)):
        tsne = fx.TSNE(metric="precomputed", random_state=0).fit(distances)
        new_points = tsne.transform(cdist(digits[0][600:700], x))
        assert compute_knn_accuracy(tsne.embedding_, y) > compute_knn_accuracy(x, y) - 0.03
        classifier = KNeighborsClassifier().fit(tsne.embedding_, y)
        assert classifier.score(new_points, digits[1][600:700]) > 0.85


def test_degenerate_inputs_give_finite_embedding(rng):
    points = fx.TSNE(random_state=0).fit_transform(np.repeat(np.eye(4), 50, 0))
    duplicate_mask = np.repeat(np.repeat(np.eye(4, dtype=bool), 50, 0), 50, 1)
    assert len(np.unique(points, axis=0)) == 4
    distances = cdist(points, points)
    assert distances[duplicate_mask].max() + 1 < distances[~duplicate_mask].min()
    for row_count in (100, 2500):
        assert np.isfinite(fx.TSNE(max_iter=300).fit_transform(np.zeros((row_count, 3)))).all()
    with pytest.warns(UserWarning, match="perplexity is lowered from 30 to 3"):
        assert np.isfinite(fx.TSNE().fit_transform(rng.normal(size=(10, 3)))).all()


def test_embedding_is_invariant_to_scale_and_offset(digits):
    x = digits[0][:400]
    expected = fx.TSNE(random_state=0).fit(x)
    for x_transformed in (x * 1e-6, x * 1e6, x + 1e6):
        tsne = fx.TSNE(random_state=0).fit(x_transformed.astype("f4"))
        assert compute_recall(expected.embedding_, tsne.embedding_) > 0.85
        assert tsne.kl_divergence_ == pytest.approx(expected.kl_divergence_, rel=0.05)


@pytest.mark.parametrize(("pca_components", "expected"), [(50, 50), (None, 64)])
def test_pca_components_sets_reduced_feature_count(pca_components, expected, digits):
    tsne = fx.TSNE(pca_components=pca_components, max_iter=3).fit(digits[0][:200])
    assert tsne._points.shape[1] == expected


@pytest.mark.parametrize("array_type", [np.array, sp.csr_array])
def test_duplicate_rows_map_to_same_point(array_type, digits):
    x = np.r_[digits[0][:200], np.repeat(digits[0][:1], 100, axis=0)]
    tsne = fx.TSNE(max_iter=100, random_state=0)
    points = tsne.fit_transform(array_type(x))
    assert (points[200:] == points[0]).all()
    assert len(np.unique(points, axis=0)) == 200
    with pytest.warns(UserWarning, match="all rows are the same"):
        assert not tsne.fit_transform(array_type(x[200:])).any()

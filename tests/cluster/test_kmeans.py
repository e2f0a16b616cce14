import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn import cluster
from sklearn.metrics import adjusted_rand_score

import fx
from fx.core.source import Source
from fx.neighbors.lloyd import WeightedRows

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_blobs(rng, sizes, feature_count=8, spread=20):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    centers = rng.normal(size=(len(sizes), feature_count)) * spread
    return centers[labels] + rng.normal(size=(len(labels), feature_count)), labels


def compute_inertia(x, centers):
    return cdist(x, centers, "sqeuclidean").min(axis=1).sum()


@pytest.fixture
def disable_materialization(monkeypatch):
    monkeypatch.setattr(Source, "materialize", lambda source, *_: source)


@pytest.mark.parametrize("n_clusters", [10, 100])
def test_inertia_is_close_to_sklearn(n_clusters, digits):
    expected = cluster.KMeans(n_clusters, n_init=3, random_state=0).fit(digits[0]).inertia_
    assert fx.KMeans(n_clusters, n_init=3).fit(digits[0]).inertia_ < 1.015 * expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("row_count", "n_clusters"), [(300, 7), (3000, 400), (50_000, 10)])
def test_attributes_are_consistent_with_centers(row_count, n_clusters, device, rng):
    x = rng.normal(size=(row_count, 35)).astype("f4")
    model = fx.KMeans(n_clusters, device=device).fit(x)
    distances = cdist(x, model.cluster_centers_)
    np.testing.assert_allclose(distances[range(len(x)), model.labels_], distances.min(1), rtol=1e-5)
    np.testing.assert_array_equal(model.predict(x[:300]), model.labels_[:300])
    np.testing.assert_allclose(model.transform(x[:300]), distances[:300], atol=1e-5)
    np.testing.assert_array_equal(model.cluster_sizes_, np.sort(np.bincount(model.labels_))[::-1])
    assert model.inertia_ == pytest.approx((distances.min(axis=1) ** 2).sum(), rel=1e-5)
    assert model.score(x) == pytest.approx(-model.inertia_, rel=1e-5)


@pytest.mark.parametrize("use_kernel", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_lloyd_matches_sklearn_from_same_centers(seed, use_kernel):
    rng = np.random.default_rng(seed)
    x, weights = rng.normal(size=(400, rng.integers(2, 40))).astype("f4"), rng.uniform(1, 3, 400)
    centers = x[: rng.integers(1, 30)]
    expected = cluster.KMeans(len(centers), init=centers, tol=0).fit(x, sample_weight=weights)
    rows = WeightedRows(torch.from_numpy(x), torch.from_numpy(weights), use_kernel)
    actual = rows.run_lloyd(torch.from_numpy(centers), 300)
    np.testing.assert_allclose(actual.centers, expected.cluster_centers_, atol=1e-5)


def test_seeding_finds_each_of_many_blobs(rng):
    x, labels = make_blobs(rng, [15] * 200, spread=50)
    assert adjusted_rand_score(labels, fx.KMeans(200).fit(x).labels_) == 1


def test_distant_group_outside_sample_gets_center(rng):
    x, labels = make_blobs(rng, [10_000, 10_000, 2], spread=100)
    assert adjusted_rand_score(labels, fx.KMeans(3).fit(x).labels_) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("scale", "offset"), [(1e-25, 0), (1e25, 0), (1, 1e6)])
def test_float32_clusters_ignore_scale_and_offset(scale, offset, device, rng):
    x, labels = make_blobs(rng, [60, 50, 40])
    x = (x * scale + offset).astype("f4")
    model = fx.KMeans(3, device=device).fit(x)
    np.testing.assert_array_equal(model.labels_, labels)
    np.testing.assert_array_equal(model.predict(x), labels)


def test_weights_equal_repeated_rows_in_any_order(rng):
    x, weights = rng.normal(size=(100, 3)), rng.integers(0, 4, 100)
    model = fx.KMeans(6).fit(x, sample_weight=weights)
    expected = fx.KMeans(6).fit(rng.permutation(x.repeat(weights, axis=0)))
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_)
    np.testing.assert_array_equal(model.labels_, expected.predict(x))  # weight 0 included


@pytest.mark.parametrize("device", DEVICES)
def test_sorted_stream_finds_late_clusters(device, disable_materialization, rng):
    x, labels = make_blobs(rng, [3000, 2000, 1000, 10])
    model = fx.KMeans(4, device=device).fit(np.array_split(x, 7))
    np.testing.assert_array_equal(model.labels_, labels)
    np.testing.assert_allclose(model.cluster_centers_, pd.DataFrame(x).groupby(labels).mean())


def test_generator_is_read_once(disable_materialization, rng):
    x, labels = make_blobs(rng, [30, 20])
    model = fx.KMeans(2).fit(iter(np.array_split(x, 5)))
    np.testing.assert_array_equal(model.predict(x), labels)
    assert not hasattr(model, "labels_")


def test_partial_fit_on_sorted_rows_matches_fit_in_bounded_memory(rng, working_directory):
    x, model = make_blobs(rng, [1000] * 9, spread=2)[0], fx.KMeans(9, n_init=3)
    for batch in np.split(x, [1, 2, *range(500, 9000, 500)]):
        model.partial_fit(batch)
    model.save("model")
    inertia = compute_inertia(x, fx.load("model").cluster_centers_)
    assert inertia < 1.01 * cluster.KMeans(9, n_init=3, random_state=0).fit(x).inertia_
    assert (working_directory / "model").stat().st_size < x.nbytes * 0.6


def test_partial_fit_extends_fit(rng):
    x = make_blobs(rng, [40, 40])[0]
    model = fx.KMeans(2).fit(x[::2]).partial_fit(x[1:40:2])
    np.testing.assert_allclose(model.cluster_centers_, [x[:40].mean(0), x[40::2].mean(0)])


def test_too_few_rows_raise_and_too_few_distinct_rows_warn():
    with pytest.raises(fx.FxError, match="n_clusters is 3, but there are only 2"):
        fx.KMeans(3).fit(np.eye(2))
    with pytest.warns(UserWarning, match="leaves 1 cluster empty"):
        model = fx.KMeans(3).fit(np.eye(2).repeat(5, axis=0))
    assert model.cluster_sizes_.tolist() == [5, 5, 0]


def test_standardize_matches_scaled_columns(rng):
    x = make_blobs(rng, [30, 20, 10], 3)[0] * [1, 1e3, 1e-3]
    model, scale = fx.KMeans(3, standardize=True).fit(x), x.std(axis=0, ddof=1)
    expected = fx.KMeans(3).fit(x / scale)
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_ * scale)
    np.testing.assert_allclose(model.transform(x), expected.transform(x / scale))


def test_commands_cluster_table_despite_units_and_rare_categories(run_cli, rng):
    x, labels = make_blobs(rng, [60, 40], 4, spread=50)
    table = pd.DataFrame(x).add_prefix("m").assign(noise=rng.normal(size=100) * 1e6)
    table.assign(town=["x"] * 98 + ["y"] * 2, street=["u"] * 98 + ["v"] * 2).to_csv("data.csv")
    assert "sizes 60, 40" in run_cli(
        "fit", "kmeans", "data.csv", "--n-clusters", 2, "--out", "model"
    )
    run_cli("transform", "model", "data.csv", "--out", "clusters.csv")
    np.testing.assert_array_equal(pd.read_csv("clusters.csv")["cluster"], labels)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("row_count", "n_clusters"), [(50, 3), (3000, 200), (50_000, 10)])
def test_nonfinite_value_is_located(row_count, n_clusters, value, rng):
    x = rng.random((row_count, 35), "f4")
    x[33, 4] = value
    with pytest.raises(fx.FxError, match="row 33, column 4 is"):
        fx.KMeans(n_clusters).fit(x)


def test_single_huge_value_gets_own_cluster(rng):
    x = rng.random((1000, 3), "f4")
    x[1, 0] = 1e30
    assert fx.KMeans(2).fit(x).cluster_sizes_.tolist() == [999, 1]

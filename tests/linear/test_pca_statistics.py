"""The likelihood, T², Q and their limits, and the rules for the number of components."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy import stats
from sklearn import decomposition

import fx


def make_rows(rng, row_count, column_count, rank=3):
    axes = rng.normal(size=(rank, column_count))
    return rng.normal(size=(row_count, rank)) @ axes + rng.normal(size=(row_count, column_count))


@pytest.mark.parametrize("n_components", [2, None])
def test_score_samples_matches_sklearn(n_components, iris):
    expected = decomposition.PCA(n_components).fit(iris[0]).score_samples(iris[0])
    np.testing.assert_allclose(fx.PCA(n_components).fit(iris[0]).score_samples(iris[0]), expected)


def test_score_samples_is_the_density_of_observed_values(iris):
    pca = fx.PCA(2, standardize=True, whiten=True, missing="em").fit(iris[0])
    signal = pca.components_.T * (pca.explained_variance_ - pca.noise_variance_) @ pca.components_
    covariance = (signal + pca.noise_variance_ * np.eye(4)) * np.outer(pca.scale_, pca.scale_)
    x = iris[0][:9].copy()
    x[:, 0] = np.nan
    expected = stats.multivariate_normal(pca.mean_[1:], covariance[1:, 1:]).logpdf(x[:, 1:])
    np.testing.assert_allclose(pca.score_samples(x), expected)


def test_singular_likelihood_is_an_error(iris):
    x = np.c_[iris[0], iris[0].sum(axis=1)]
    with pytest.raises(ValueError, match="lower n_components"):
        fx.PCA(4).fit(x).score_samples(x)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_t2_and_q_match_svd(convert, iris):
    u, s, _ = np.linalg.svd(iris[0] - iris[0].mean(axis=0), full_matrices=False)
    scores = fx.PCA(2).fit(x := convert(iris[0])).score_anomalies(x)
    np.testing.assert_allclose(scores.t2, 149 * (u[:, :2] ** 2).sum(axis=1), rtol=1e-5)
    np.testing.assert_allclose(scores.q, ((u * s)[:, 2:] ** 2).sum(axis=1), rtol=1e-5)


def test_limits_match_f_distribution_and_jackson_and_mudholkar(rng):
    x = make_rows(rng, 2000, 10)
    limits = fx.PCA(3).fit(x).compute_control_limits(0.05)
    assert limits.t2 == pytest.approx(3 * 1999 * 2001 / 2000 / 1997 * stats.f.isf(0.05, 3, 1997))
    a, b, c = ((np.linalg.eigvalsh(np.cov(x.T))[:-3] ** power).sum() for power in (1, 2, 3))
    h = 1 - 2 * a * c / (3 * b**2)
    base = stats.norm.isf(0.05) * h * (2 * b) ** 0.5 / a + 1 + b * h * (h - 1) / a**2
    assert limits.q == pytest.approx(a * base ** (1 / h), rel=0.01)


@pytest.mark.parametrize(("row_count", "column_count"), [(1000, 8), (200, 300)])
def test_false_alarm_rate_is_near_alpha(row_count, column_count, rng):
    x = make_rows(rng, row_count + 2000, column_count)
    scores = fx.PCA(3).fit(x[:row_count]).score_anomalies(x[row_count:], alpha=0.1)
    assert (scores.anomaly_score > 1).mean() == pytest.approx(0.1, abs=0.04)


def test_anomaly_score_finds_outliers_inside_and_outside_the_subspace(rng):
    frame = pd.DataFrame(rng.normal(size=(300, 1)) + rng.normal(size=(300, 4)) / 9).add_prefix("c")
    frame = frame.assign(kind=rng.choice(["a", "b"], 300)).set_axis(range(1, 301))
    model = fx.Model.of(fx.TablePreparation(), fx.PCA(2)).fit(frame)
    frame.loc[10, frame.columns[:4]] = 6.0
    frame.loc[20, "c2"] += 1
    scores, contributions = model.score_anomalies(frame), model.explain_anomalies(frame)
    assert set(scores.anomaly_score.nlargest(2).index) == {10, 20}
    assert contributions.iloc[19].idxmax() == "c2"
    np.testing.assert_allclose(contributions.sum(axis=1), scores.anomaly_score)


def test_limits_follow_partial_fit(rng):
    x = make_rows(rng, 200, 6)
    pca = fx.PCA(2).fit(x[:50])
    pca.compute_control_limits()
    expected = fx.PCA(2).fit(x).compute_control_limits()
    assert pca.partial_fit(x[50:]).compute_control_limits() == pytest.approx(expected)


def test_mle_matches_sklearn(rng):
    for _ in range(15):
        column_count = rng.integers(4, 15)
        x = make_rows(rng, rng.integers(20, 200), column_count) * rng.uniform(1, 2, column_count)
        assert fx.PCA("mle").fit(x).n_components_ == decomposition.PCA("mle").fit(x).n_components_


def test_mle_ignores_constant_columns_and_rejects_wide_data(rng):
    x = np.c_[make_rows(rng, 500, 10), np.ones(500)]
    assert fx.PCA("mle").fit(x).n_components_ == 3
    with pytest.raises(ValueError, match="n_samples=5 and n_features=11"):
        fx.PCA("mle").fit(x[:5])


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("shape", [(300, 20), (30, 300)])
def test_parallel_analysis_finds_the_rank(shape, standardize, rng):
    pca = fx.PCA("parallel", standardize=standardize).fit(make_rows(rng, *shape))
    assert pca.n_components_ == 3


def test_parallel_analysis_warns_about_pure_noise(rng):
    x = np.where(rng.random((300, 12)) < 0.3, np.nan, rng.normal(size=(300, 12)))
    with pytest.warns(UserWarning, match="no component above the noise"):
        fx.PCA("parallel", standardize=True, missing="em").fit(x)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", ["mle", "parallel"])
def test_rules_on_gpu_match_cpu(rule, rng):
    x = make_rows(rng, 300, 12)
    expected, actual = (fx.PCA(rule, device=device).fit(x) for device in ("cpu", "cuda"))
    assert actual.n_components_ == expected.n_components_

"""PCA(missing="em") against a row-by-row EM, and against the complete data."""

import numpy as np
import pandas as pd
import pytest
import torch

import fx
from fx.linear import em


def make_rows(rng, row_count, column_count, noise=0.3, missing_fraction=0.2):
    x = rng.normal(size=(row_count, 2)) @ rng.normal(size=(2, column_count))
    x = (x + noise * rng.normal(size=x.shape)) * rng.uniform(1, 9, column_count) + 50
    return x, np.where(rng.random(x.shape) < missing_fraction, np.nan, x)


def impute_reference(x, mean, covariance):
    """Return the conditional means, and the sum of the conditional covariances."""
    x, scatter = x.copy(), np.zeros_like(covariance)
    for row, mask in zip(x, np.isnan(x), strict=True):
        slopes = np.linalg.solve(covariance[~mask][:, ~mask], covariance[~mask][:, mask])
        row[mask] = mean[mask] + (row - mean)[~mask] @ slopes
        scatter[np.ix_(mask, mask)] += (covariance[mask] - slopes.T @ covariance[~mask])[:, mask]
    return x, scatter


@pytest.mark.parametrize("max_padded_numel", [0, 1 << 16])
def test_covariance_matches_maximum_likelihood(max_padded_numel, rng, monkeypatch):
    monkeypatch.setattr(em, "_MAX_PADDED_NUMEL", max_padded_numel)
    x = make_rows(rng, 120, 4)[1]
    x[5] = np.nan
    mean, covariance = np.nanmean(x, axis=0), np.diag(np.nanvar(x, axis=0))
    for _ in range(30):
        completed, scatter = impute_reference(x, mean, covariance)
        mean, covariance = completed.mean(axis=0), np.cov(completed.T, ddof=0) + scatter / len(x)
    expected = np.linalg.eigvalsh(covariance * 120 / 119)[::-1]
    np.testing.assert_allclose(fx.PCA(missing="em").fit(x).explained_variance_, expected, rtol=0.03)


def test_first_ratio_of_auto_mpg_is_within_two_points(data_directory, rng):
    x = pd.read_csv(data_directory / "tables/mpg.csv").select_dtypes("number").dropna().to_numpy()
    pca = fx.PCA(2, standardize=True, missing="em")
    pca.fit(np.where(rng.random(x.shape) < 0.2, np.nan, x))
    expected = np.linalg.eigvalsh(np.corrcoef(x.T))[-1] / 7
    assert pca.explained_variance_ratio_[0] == pytest.approx(expected, abs=0.02)


def test_new_rows_get_conditional_means(rng, tmp_path):
    x, incomplete = make_rows(rng, 2000, 6)
    fx.PCA(2, missing="em").fit(x).save(tmp_path / "model")
    pca, rows = fx.load(tmp_path / "model"), incomplete[:50]
    expected = impute_reference(rows, x.mean(axis=0), np.cov(x.T))[0]
    np.testing.assert_allclose(pca.impute_missing(rows), expected, atol=1e-2)
    np.testing.assert_allclose(pca.transform(rows), pca.transform(expected), atol=1e-2)
    np.testing.assert_allclose(pca(torch.tensor(rows)), pca.transform(rows), atol=1e-8)


@pytest.mark.parametrize("shape", [(40, 300), (30, 60), (400, 200)])
def test_low_rank_model_recovers_wide_data(shape, rng, monkeypatch):
    monkeypatch.setattr(em, "_MAX_RANK", 4)
    x, incomplete = make_rows(rng, *shape, noise=0.01)
    pca, expected = fx.PCA(2, missing="em").fit(incomplete), fx.PCA(2).fit(x)
    np.testing.assert_allclose(pca.explained_variance_, expected.explained_variance_, rtol=0.01)
    assert np.abs(pca.impute_missing(incomplete) - x).mean() < 0.05


def test_sampled_and_incremental_fits_approximate_one_fit(rng, monkeypatch):
    x = make_rows(rng, 3000, 5)[1]
    expected = fx.PCA(3, missing="em").fit(x).explained_variance_
    incremental = fx.PCA(3, missing="em")
    for batch in np.split(x, [1000, 1001, 2000]):
        incremental.partial_fit(batch)
    np.testing.assert_allclose(incremental.explained_variance_, expected, rtol=0.05)
    monkeypatch.setattr(em, "_SAMPLE_ROWS", 0)
    sampled = fx.PCA(3, missing="em").fit(x)
    np.testing.assert_allclose(sampled.explained_variance_, expected, rtol=0.05)


def test_weights_count_as_copies(rng):
    x, weights = make_rows(rng, 100, 4)[1], rng.integers(0, 4, 100)
    actual = fx.PCA(missing="em").fit(x, sample_weight=weights).explained_variance_
    expected = fx.PCA(missing="em").fit(x.repeat(weights, axis=0)).explained_variance_
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_constant_and_collinear_columns_stay_exact(rng):
    x = rng.normal(size=(500, 2))
    x = np.c_[x, x.sum(axis=1), np.full(500, 0.1)]
    incomplete = x.copy()
    incomplete[np.arange(200), rng.integers(4, size=200)] = np.nan
    pca = fx.PCA(standardize=True, missing="em").fit(incomplete)
    assert pca.explained_variance_[-1] == 0
    np.testing.assert_allclose(pca.impute_missing(incomplete), x, atol=0.02)


def test_empty_column_and_infinity_are_errors(rng):
    frame = pd.DataFrame(make_rows(rng, 50, 3)[1], columns=list("abc"))
    with pytest.raises(ValueError, match="column 'b' is NaN in all 50 rows"):
        fx.PCA(missing="em").fit(frame.assign(b=np.nan))
    pca = fx.PCA(missing="em").fit(frame)
    frame.loc[7, "c"] = np.inf
    with pytest.raises(ValueError, match="row 7, column 'c' is infinite"):
        pca.transform(frame)


def test_command_uses_em_for_table_with_missing_values(run_cli, rng):
    frame = pd.DataFrame(make_rows(rng, 400, 4)[1], columns=list("abcd")).dropna(how="all")
    frame.to_csv("all.csv", index=False)
    frame[:200].to_csv("first.csv", index=False)
    frame[200:].to_csv("second.csv", index=False)
    expected = fx.PCA(2, missing="em").fit(frame).transform(frame)
    assert "expectation" in run_cli("fit", "pca", "all.csv", "--n-components", 2, "--out", "all")
    np.testing.assert_allclose(fx.load("all").transform(frame), expected, atol=1e-8)
    run_cli("fit", "pca", "first.csv", "--n-components", 2, "--out", "first")
    run_cli("update", "first", "--data", "second.csv", "--out", "updated")
    np.testing.assert_allclose(fx.load("updated").transform(frame), expected, atol=0.5)
    run_cli("fit", "pca", "all.csv", "--impute", "mean", "--out", "mean")
    assert fx.load("mean")[0].fills_ == pytest.approx(frame.mean().to_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(100, 5), (12, 30)])
def test_gpu_fit_with_missing_values_matches_cpu(shape, rng):
    x = make_rows(rng, *shape)[1]
    expected, actual = (fx.PCA(2, missing="em", device=d).fit(x) for d in ("cpu", "cuda"))
    np.testing.assert_allclose(actual.transform(x), expected.transform(x), atol=1e-6)
    np.testing.assert_allclose(actual.score_samples(x), expected.score_samples(x), atol=1e-6)
    pd.testing.assert_frame_equal(actual.score_anomalies(x), expected.score_anomalies(x))


@pytest.mark.parametrize("attribute", ["explained_variance_", "mean_"])
def test_kernel_matches_torch_form(rng, monkeypatch, attribute):
    x = rng.normal(size=(300, 8)) @ rng.normal(size=(8, 8))
    x[rng.random(x.shape) < 0.25] = np.nan
    weights = rng.integers(1, 4, len(x))
    monkeypatch.setattr(em, "_MAX_PADDED_NUMEL", 0)
    expected = fx.PCA(missing="em").fit(x, sample_weight=weights)
    monkeypatch.setattr(em, "_MIN_KERNEL_NUMEL", 0)
    actual = fx.PCA(missing="em").fit(x, sample_weight=weights)
    np.testing.assert_allclose(getattr(actual, attribute), getattr(expected, attribute), 1e-8)

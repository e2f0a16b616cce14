"""A `sample_weight` of n is equivalent to n copies of the row, for every solver."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy.special import softmax
from sklearn.base import clone
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import fx

MODELS = {
    "covariance": fx.PCA(3, standardize=True, whiten=True),
    "gram": fx.PCA(3, solver="gram"),
    "iterative": fx.PCA(3, solver="iterative"),
    "sparse": fx.PCA(3, standardize=True),
    "sparse-wide": fx.PCA(3),
    "variability": fx.PCA(3, rank_by="variability"),
    "lda": fx.LDA(),
    "lda-gram": fx.LDA(solver="gram"),
    "sepcor": fx.SEPCOR(4),
    "merger": fx.CorrelationMerger(4, max_correlation=0, merge="weighted"),
    "vif": fx.VIFSelector(1.3),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MODELS)
def test_integer_weights_match_repeated_rows(name, device, rng):
    x, y = rng.normal(size=(60, 90 if "wide" in name else 9)) + 2, np.arange(60) % 3
    weights, model = rng.integers(0, 5, 60), clone(MODELS[name]).set_params(device=device)
    x[weights == 0] *= 100
    convert_input = (
        (lambda array: sp.csr_array(array * (array > 2))) if "sparse" in name else np.asarray
    )
    expected = model.fit(convert_input(x.repeat(weights, axis=0)), y.repeat(weights)).transform(
        convert_input(x)
    )
    actual = model.fit_transform(convert_input(x), y, sample_weight=weights)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    unweighted_features = model.fit_transform(convert_input(x), y)
    assert unweighted_features.shape != actual.shape or not np.allclose(
        unweighted_features, actual, atol=1e-3
    )


def test_fractional_weights_are_accurate_in_fit_and_partial_fit(rng):
    x, weights = (rng.normal(size=(40_000, 256)) + 50).astype("f4"), rng.exponential(size=40_000)
    x_centered = x - np.average(x, axis=0, weights=weights)
    expected = np.linalg.eigvalsh((x_centered.T * weights) @ x_centered / (weights.sum() - 1))[
        ::-1
    ][:3]
    batch_pca, incremental_pca = fx.PCA(3).fit(x, sample_weight=weights), fx.PCA(3)
    for row_slice in (slice(1), slice(1, None)):
        incremental_pca.partial_fit(x[row_slice], sample_weight=weights[row_slice])
    assert batch_pca.moments_.in_float32
    for model in (batch_pca, incremental_pca):
        np.testing.assert_allclose(model.explained_variance_, expected, rtol=1e-5)


def test_sample_weight_option_matches_repeated_rows(run_cli, iris, rng):
    table = pd.DataFrame(iris[0], columns=list("abcd")).assign(label=iris[1])
    table = table.assign(town=rng.choice(["x", "y", "z"], 150), n=rng.integers(0, 4, 150))
    table.loc[::7, "a"] = np.nan
    table.to_csv("weighted.csv", index=False)
    table.loc[table.index.repeat(table.n)].drop(columns="n").to_csv("repeated.csv", index=False)
    assert "n (weights)" in run_cli(
        "fit", "lda", "weighted.csv", "--sample-weight", "n", "--out", "w"
    )
    run_cli("fit", "lda", "repeated.csv", "--out", "r")
    run_cli("update", "w", "--data", "weighted.csv", "--out", "w2")
    run_cli("update", "r", "--data", "repeated.csv", "--out", "r2")
    model = fx.Model.of(fx.TablePreparation(preset="basic"), fx.LDA())
    model.fit(table.drop(columns=["n", "label"]), table.label, sample_weight=table.n).save("p")
    for weighted_path, repeated_path in (("w", "r"), ("w2", "r2"), ("p", "r")):
        actual, expected = (
            fx.load(path).transform(table) for path in (weighted_path, repeated_path)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    arguments = ("weighted.csv", "--out", "no", "--sample-weight")
    assert "takes no weights" in run_cli("fit", "gain", *arguments, "n", fails=True)
    assert "row 2 has the weight nan" in run_cli("fit", "pca", *arguments, "a", fails=True)


def test_invalid_weights_raise(iris):
    weights_by_message = {
        "row 0 has the weight -1": -np.ones(150),
        "add up to 1,": np.full(150, 1 / 150),
    }
    for message, weights in (
        weights_by_message | {"is zero": np.zeros(150), "shape": [1, 2]}
    ).items():
        with pytest.raises(ValueError, match=message):
            fx.PCA().fit(iris[0], sample_weight=weights)


def test_fitted_attributes_match_sklearn(iris, run_cli, working_directory):
    x, y = iris
    np.testing.assert_allclose(fx.PCA().fit(x).singular_values_, PCA().fit(x).singular_values_)
    model, reference_model = fx.LSA(3).fit(x), TruncatedSVD(3).fit(x)
    np.testing.assert_allclose(
        model.explained_variance_ratio_, reference_model.explained_variance_ratio_
    )
    for row_slice in (slice(None), slice(30, 100)):
        model = fx.LDA(shrinkage=None).fit(x[row_slice], y[row_slice])
        reference_model = LinearDiscriminantAnalysis().fit(x[row_slice], y[row_slice])
        # Recent scikit-learn normalizes the scatter by n_samples, not the degrees of freedom.
        np.testing.assert_allclose(model.coef_, reference_model.coef_, rtol=0.03)
        logits = (x @ model.coef_.T + model.intercept_).squeeze()
        np.testing.assert_allclose(model.decision_function(x), logits)
        probabilities = softmax(logits if logits.ndim == 2 else np.c_[0 * logits, logits], axis=1)
        np.testing.assert_allclose(model.predict_proba(x), probabilities, atol=1e-9)
    texts = ["the fox", "the hen"]
    assert fx.LSA(1, max_df=1.0).fit(texts).terms_ == ["fox", "hen", "the"]
    assert fx.LSA(1, max_df=1).fit(texts).terms_ == ["fox", "hen"]
    (working_directory / "texts.csv").write_text("id,body\n1,the fox\n2,the hen\n")
    run_cli("fit", "lsa", "texts.csv", "--n-components", 1, "--max-df", "1.0", "--out", "lsa")
    assert "the" in fx.load("lsa").terms_

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.covariance import oas

import fx


def subtract_class_means(x, y):
    return x - pd.DataFrame(x).groupby(y).transform("mean").to_numpy()


def test_iris_variance_ratios_and_fisher_criteria_match_reference(iris):
    x, y = iris
    lda = fx.LDA(shrinkage=None).fit(x, y)
    assert lda.explained_variance_ratio_.round(4).tolist() == [0.9912, 0.0088]
    within_cov, between_cov = (
        subtract_class_means(x, y).T @ subtract_class_means(x, y) / 147,
        np.cov((x - subtract_class_means(x, y)).T, ddof=0),
    )
    expected = scipy.linalg.eigvalsh(between_cov, within_cov)[:1:-1]
    np.testing.assert_allclose(lda.fisher_criterion_, expected, rtol=1e-7)
    np.testing.assert_allclose(
        lda.components_ @ within_cov @ lda.components_.T, np.eye(2), atol=1e-7
    )


def test_predict_proba_follows_bayes_rule_with_fewer_components(iris):
    (x, y), priors = iris, np.array([0.1, 0.2, 0.7])
    within_cov = subtract_class_means(x, y).T @ subtract_class_means(x, y) / 147
    likelihoods = np.array(
        [multivariate_normal(x[y == label].mean(axis=0), within_cov).pdf(x) for label in range(3)]
    )
    expected = likelihoods.T * priors / (likelihoods.T @ priors)[:, None]
    lda = fx.LDA(1, shrinkage=0, priors=priors).fit(x, y)
    np.testing.assert_allclose(lda.predict_proba(x), expected, atol=1e-7)


@pytest.mark.parametrize("class_count", [2, 400])
def test_predictions_match_mahalanobis_distance(class_count, rng):
    y = np.arange(8000) % class_count
    centers = 3 * rng.normal(size=(class_count, 4))
    x = centers[y] + rng.normal(size=(8000, 4))
    class_means = np.array([x[y == label].mean(axis=0) for label in range(class_count)])
    precision_matrix = np.linalg.inv(
        (x - class_means[y]).T @ (x - class_means[y]) / (len(x) - class_count)
    )
    expected = softmax(
        -(cdist(x, class_means, "mahalanobis", VI=precision_matrix) ** 2) / 2, axis=1
    )
    lda = fx.LDA(shrinkage=0).fit(x, y)
    np.testing.assert_allclose(lda.predict_proba(x), expected, atol=1e-7)
    np.testing.assert_array_equal(lda.predict(x), expected.argmax(axis=1))


def test_shrinkage_matches_oas_and_is_scale_invariant(rng):
    y = rng.integers(3, size=80)
    x = rng.normal(size=(80, 12)) @ rng.normal(size=(12, 12)) + y[:, None]
    lda = fx.LDA().fit(x, y)
    assert lda.shrinkage_ == pytest.approx(
        oas(subtract_class_means(x, y) / subtract_class_means(x, y).std(axis=0))[1]
    )
    x_scaled = x * np.logspace(-8, 8, 12)
    np.testing.assert_allclose(fx.LDA().fit_transform(x_scaled, y), lda.transform(x), atol=1e-8)


def test_mnist_accuracy_meets_threshold_and_matches_float64(data_directory):
    test_set = fx.read(data_directory / "mnist", split="test").collect()
    train_set = fx.read(data_directory / "mnist")
    auto_lda, float64_lda = fx.LDA().fit(train_set), fx.LDA(precision="float64").fit(train_set)
    assert auto_lda.score(test_set.values, test_set.labels) >= 0.87
    np.testing.assert_allclose(auto_lda.fisher_criterion_, float64_lda.fisher_criterion_, rtol=1e-4)


def test_tumor_accuracy_meets_threshold(data_directory):
    table = pd.read_csv(data_directory / "tables/khan_genes.csv")
    train_set, test_set = (table[table["split"] == split] for split in ("train", "test"))
    lda = fx.LDA().fit(train_set.iloc[:, 2:], train_set["tumour_class"])
    assert (lda.predict(test_set) == test_set["tumour_class"]).sum() >= 19


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_label_column_is_recovered_despite_large_noise(solver, rng):
    y = rng.integers(2, size=200)
    x = np.c_[1e6 * rng.normal(size=(200, 2)), y].astype("f4")
    lda = fx.LDA(solver=solver).fit(x, y)
    assert abs(np.corrcoef(lda.transform(x)[:, 0], y)[0, 1]) > 0.999999
    assert lda.score(x, y) == 1


@pytest.mark.parametrize("shrinkage", ["auto", 0.3])
def test_gram_solver_matches_covariance_on_wide_data(shrinkage, rng):
    y = np.arange(60) % 3
    x = rng.normal(size=(60, 100)) + rng.normal(size=(60, 1)) + rng.normal(size=(3, 100))[y]
    covariance_lda, gram_lda = (
        fx.LDA(shrinkage=shrinkage, solver=solver).fit(x[:30], y[:30])
        for solver in ("covariance", "gram")
    )
    np.testing.assert_allclose(gram_lda.components_, covariance_lda.components_, atol=1e-9)
    assert gram_lda.score(x[30:], y[30:]) == 1


def test_fit_handles_degenerate_classes(rng):
    y = np.repeat([0, 1, 2], 20)
    x_collinear = np.tile(rng.normal(size=(20, 3)), (3, 1)) + np.outer(y, [5, 0, 0])
    lda = fx.LDA(2).fit(x_collinear, y)
    assert np.isfinite(lda.transform(x_collinear)).all()
    assert lda.fisher_criterion_[1] < 1e-20
    with pytest.raises(ValueError, match="at most 2, for 3 classes"):
        fx.LDA(3).fit(x_collinear, y)
    assert fx.LDA().fit(x_collinear[:41], y[:41]).predict(x_collinear[40:41]) == [2]
    assert fx.LDA().fit(x_collinear[::20], y[::20]).predict(x_collinear[::20]).tolist() == [0, 1, 2]
    assert fx.LDA().fit_transform(rng.standard_normal((20, 200_000), "f4"), y[10:30]).shape == (
        20,
        1,
    )


@pytest.mark.parametrize(
    "class_labels",
    [["b", "a", "c"], [True, False, True], [10, -5, 2**60], np.array([3, 1, 2], "datetime64[D]")],
)
def test_label_types_round_trip_through_model_file(class_labels, iris, working_directory):
    labels = np.asarray(class_labels)[iris[1]]
    lda = fx.LDA().fit(iris[0], labels)
    lda.save("model")
    assert fx.load("model").predict(iris[0][:1])[0] == lda.predict(iris[0][:1])[0] == labels[0]


def test_missing_label_error_names_row(iris):
    labels = iris[1].astype(object)
    labels[17] = None
    with pytest.raises(ValueError, match="row 17 has no label"):
        fx.LDA().fit(iris[0], labels)


@pytest.mark.parametrize(
    ("column_count", "solver"), [(600, "gram"), (600, "covariance"), (90, "auto")]
)
def test_probabilities_are_calibrated_on_wide_data(column_count, solver, rng):
    y, mixing_matrix = np.arange(3100) % 3, rng.normal(size=(40, column_count)) / 3
    x = rng.normal(size=(3100, 40)) @ mixing_matrix + rng.normal(size=(3100, column_count))
    x += rng.normal(size=(3, column_count))[y] * 5 / column_count**0.6
    lda = fx.LDA(solver=solver, priors=[1, 1, 1.2]).fit(x[:100], y[:100])
    probabilities, predictions = lda.predict_proba(x[100:]), lda.predict(x[100:])
    assert (probabilities.argmax(axis=1) == predictions).all()
    assert lda.temperature_ > 1.5
    assert probabilities.max(axis=1).mean() == pytest.approx(
        (predictions == y[100:]).mean(), abs=0.07
    )


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint64", "float32", "bool", "datetime64[s]"])
def test_classes_and_predictions_keep_label_dtype(dtype, iris, tmp_path):
    x, y = iris[0], iris[1].astype(dtype)
    fx.LDA().fit(x, y).save(tmp_path / "lda")
    lda = fx.load(tmp_path / "lda")
    np.testing.assert_array_equal(lda.classes_, np.unique(y), strict=True)
    assert lda.predict(x).dtype == dtype


@pytest.mark.parametrize(("dtype", "label"), [("uint8", 300), ("float32", 2.0**24 + 1)])
def test_classes_widen_if_later_labels_exceed_first_dtype(dtype, label, iris):
    x, y = iris
    lda = fx.LDA().partial_fit(x[:100], y[:100].astype(dtype))
    assert lda.partial_fit(x[100:], np.full(50, label)).classes_.tolist() == [0, 1, label]

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_circles
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

import fx
from fx.quality.ridge import RidgeBasis


@pytest.fixture
def blobs(rng):
    y = np.arange(150) % 3
    return rng.normal(size=(150, 5)) + 8 * np.eye(5)[y], y


def test_find_duplicates_groups_equal_rows(blobs):
    x, y = blobs
    x[[40, 91]], x[77] = x[4], x[8]
    duplicates = fx.find_duplicates(x, y)
    assert duplicates["group"].to_dict() == {4: 1, 40: 1, 91: 1, 8: 2, 77: 2}


def test_find_duplicates_matches_near_copies_of_texts():
    texts = ["Call me when you land", "The soup is cold", "call me when  you land"]
    assert fx.find_duplicates(texts).index.tolist() == [0, 2]


def test_find_outliers_ranks_duplicated_outlier_first(blobs):
    x = blobs[0]
    x[[5, 6, 7, 8]] = 30
    assert fx.find_outliers(x).index[:4].tolist() == [5, 6, 7, 8]


def test_find_label_errors_gives_likely_label_and_votes(blobs):
    x, y = blobs
    labels = np.array(["a", "b", "c"], object)[y]
    labels[[10, 20]] = "a", None
    errors = fx.find_label_errors(x, labels)
    actual = errors[["likely_label", "votes_for_likely", "votes_for_given"]].to_dict("split")
    assert (actual["index"], actual["data"]) == ([10], [["b", 1, 0]])


def test_findings_equal_tables_of_inspection(blobs):
    x, y = blobs
    x[3], x[9], y[1] = x[0], 40, 0
    frame = pd.DataFrame(x).add_prefix("m").assign(kind=y)
    inspection = fx.inspect_dataset(frame, "kind")
    pd.testing.assert_frame_equal(fx.find_duplicates(frame, "kind"), inspection.duplicates)
    pd.testing.assert_frame_equal(fx.find_outliers(frame, target="kind"), inspection.outliers)
    pd.testing.assert_frame_equal(fx.find_label_errors(frame, "kind"), inspection.label_errors)


def test_find_label_errors_requires_classes(blobs):
    with pytest.raises(fx.FxError, match="needs classes"):
        fx.find_label_errors(blobs[0], blobs[0][:, 0])


def test_nan_is_reported_with_row_and_column(blobs):
    blobs[0][7, 2] = np.nan
    with pytest.raises(fx.FxError, match="row 7, column 2 is NaN"):
        fx.find_duplicates(blobs[0])


def test_ridge_predictions_equal_refits_without_each_row(rng):
    x, y, rows = rng.normal(size=(20, 4)), rng.normal(size=(20, 2)), np.arange(20)
    ridge = RidgeBasis.from_features(x, rows, "cpu")
    actual = ridge.remove_own_target(rows, ridge.basis @ ridge.basis.T @ y, y)
    expected = cross_val_predict(Ridge(20 * x.var(axis=0).sum() / 200), x, y, cv=LeaveOneOut())
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("column_count", [3, 600])
def test_ridge_basis_of_equal_rows_predicts_the_mean(column_count):
    basis = RidgeBasis.from_features(np.full((6, column_count), 0.1), np.arange(6), "cpu").basis
    np.testing.assert_allclose(basis @ basis.T, 1 / 6, rtol=1e-5)


def test_find_label_errors_finds_label_that_the_classifier_supports():
    x, y = make_circles((240, 80), noise=0.05, factor=0.3, random_state=0)
    y[row := np.flatnonzero(y)[0]] = 0  # A linear model predicts the majority class everywhere.
    assert fx.find_label_errors(x, y).index.tolist() == [row]


def test_find_label_errors_accepts_one_group_of_equal_rows():
    assert fx.find_label_errors(np.ones((4, 2)), [0, 0, 1, 1]).empty

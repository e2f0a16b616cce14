import numpy as np
import pytest
from sklearn.base import clone

import fx

MODELS = [
    fx.PCA(3),
    fx.PCA(3, rank_by="j_measure"),
    fx.LDA(),
    fx.SEPCOR(9),
    fx.CorrelationMerger(max_correlation=0.6, merge="mean"),
    fx.VIFSelector(3),
]


@pytest.fixture(scope="module")
def sorted_digits(digits):
    order = np.argsort(digits[1][:300], kind="stable")[::-1]
    return digits[0][order] + 1e4, digits[1][order]


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("batch_size", [1, 37])
def test_partial_fit_matches_fit_for_any_batch_size(model, batch_size, sorted_digits):
    (x, y), incremental_model = sorted_digits, clone(model)
    for start in range(0, len(x), batch_size):
        incremental_model.partial_fit(x[start : start + batch_size], y[start : start + batch_size])
    np.testing.assert_allclose(
        incremental_model.transform(x), clone(model).fit(x, y).transform(x), atol=1e-6
    )


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_loaded_model_supports_partial_fit_and_merge(model, sorted_digits, working_directory):
    x, y = sorted_digits
    expected = clone(model).fit(x, y).transform(x)
    clone(model).fit(x[:120], y[:120]).save("first")
    first_model, second_model = fx.load("first"), clone(model).fit(x[120:], y[120:])
    initial_features = first_model.transform(x)
    np.testing.assert_allclose(
        first_model.merged_with(second_model).transform(x), expected, atol=1e-6
    )
    with pytest.raises(ValueError, match="NaN"):
        first_model.partial_fit(x * np.nan, y)
    np.testing.assert_array_equal(first_model.transform(x), initial_features)
    np.testing.assert_allclose(
        first_model.partial_fit(x[120:], y[120:]).transform(x), expected, atol=1e-6
    )


def test_refit_changes_n_components_without_data(digits):
    refitted_model = fx.PCA(2).fit(digits[0]).refit(n_components=0.9, whiten=True)
    expected = fx.PCA(0.9, whiten=True).fit_transform(digits[0])
    np.testing.assert_allclose(refitted_model.transform(digits[0]), expected, atol=1e-9)

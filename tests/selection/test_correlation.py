"""SEPCOR and correlation merging."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest

import fx


def make_correlated_data(rng, row_count=200, column_count=14):
    signal = rng.normal(size=(row_count, 5)) @ rng.normal(size=(5, column_count))
    return signal + rng.normal(size=signal.shape)


def test_sepcor_matches_reference_scores_on_iris(iris):
    frame = pd.DataFrame(iris[0], columns=["sepal l", "sepal w", "petal l", "petal w"])
    sepcor = fx.SEPCOR().fit(frame, iris[1])
    assert sepcor.scores_.round(3).tolist() == [1.623, 0.669, 16.057, 13.061]
    assert sepcor.get_support().tolist() == [True, True, True, False]
    assert sepcor.reasons_.loc["petal w", "stand_in"] == "petal l"
    assert fx.SEPCOR(1).fit(frame, iris[1]).get_feature_names_out().tolist() == ["petal l"]


@pytest.mark.parametrize("seed", range(5))
def test_sepcor_matches_naive_implementation(seed):
    x = make_correlated_data(np.random.default_rng(seed))
    y = np.digitize(x[:, 0], [-1, 1])
    groups = pd.DataFrame(x).groupby(y)
    scores, selected_columns = groups.mean().var(ddof=0) / groups.var(ddof=0).mean(), []
    for column in scores.sort_values(ascending=False).index:
        if (np.abs(np.corrcoef(x.T)[column, selected_columns]) <= 0.5).all():
            selected_columns.append(column)
    support = fx.SEPCOR(max_correlation=0.5).fit(x, y).get_support(True)
    assert support.tolist() == sorted(selected_columns)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("merge_method", ["mean", "weighted"])
def test_merger_matches_naive_implementation(merge_method, seed):
    x = make_correlated_data(np.random.default_rng(seed))
    features, group_sizes = list(((x - x.mean(axis=0)) / x.std(axis=0, ddof=1)).T), [1] * 14
    while len(features) > 4:
        correlations = np.triu(np.corrcoef(features), 1)
        i, j = np.unravel_index(np.abs(correlations).argmax(), correlations.shape)
        weight = (
            group_sizes[i] / (group_sizes[i] + group_sizes[j])
            if merge_method == "weighted"
            else 0.5
        )
        aligned_feature = np.sign(correlations[i, j]) * features.pop(j)
        features[i] = weight * features[i] + (1 - weight) * aligned_feature
        group_sizes[i] += group_sizes.pop(j)
    merger = fx.CorrelationMerger(4, max_correlation=0, merge=merge_method)
    np.testing.assert_allclose(merger.fit_transform(x), np.transpose(features), atol=1e-10)
    assert len(merger.merges_) == 10
    assert not hasattr(merger, "get_support")


def test_merger_stops_at_max_correlation_and_reports_representatives(rng):
    x = make_correlated_data(rng)
    merger = fx.CorrelationMerger(max_correlation=0.6).fit(x)
    assert np.abs(np.triu(np.corrcoef(merger.transform(x).T), 1)).max() <= 0.6
    assert (merger.merges_["correlation"].abs() > 0.6).all()
    assert set(merger.reasons_["stand_in"].dropna()) <= set(merger.get_feature_names_out())
    with pytest.warns(UserWarning, match="not 2: no correlation is above"):
        fx.CorrelationMerger(2).fit(x)


@pytest.mark.parametrize(
    "model",
    [
        fx.SEPCOR(max_correlation=0.6),
        fx.CorrelationMerger(max_correlation=0.6),
        fx.CorrelationMerger(max_correlation=0.6, merge="mean"),
        fx.VIFSelector(),
        fx.InformationGainSelector(2),
        fx.ChainSelector(max_correlation=0.6),
    ],
    ids=repr,
)
def test_selection_is_independent_of_column_order(model, rng):
    u, v = rng.normal(size=(2, 300))
    u, v = np.r_[u, v], np.r_[v, u]  # so that u and v tie exactly
    for columns in ({"u": u, "v": v, "w": u + v}, {"u": u, "-u": -u, "v": v}):
        frame = pd.DataFrame(columns)
        selectors = (model.fit(frame[list(order)], u + v > 0) for order in permutations(frame))
        assert len({frozenset(selector.get_feature_names_out()) for selector in selectors}) == 1


def test_negatively_correlated_columns_do_not_cancel(rng):
    signal = rng.normal(size=100)
    features = fx.CorrelationMerger(merge="mean").fit_transform(np.c_[signal, -signal])
    np.testing.assert_allclose(features[:, 0], (signal - signal.mean()) / signal.std(ddof=1))


@pytest.mark.parametrize(
    "model",
    [fx.SEPCOR(), fx.CorrelationMerger(), fx.VIFSelector(), fx.InformationGainSelector(2)],
    ids=repr,
)
def test_constant_column_is_dropped_and_low_variance_column_is_kept(model, rng):
    x = np.c_[np.full(1000, 14.62), 1e-12 * rng.normal(size=1000)]
    assert model.fit(x, x[:, 1] > 0).reasons_["reason"].fillna("").tolist() == ["constant", ""]


@pytest.mark.parametrize(
    "model", [fx.SEPCOR(), fx.CorrelationMerger(), fx.VIFSelector(), fx.ChainSelector()], ids=repr
)
def test_one_hot_columns_are_selected_as_a_group(model, rng):
    codes, numeric_column = rng.integers(4, size=300), rng.normal(size=300)
    table = pd.DataFrame({"town": np.take([*"wxyz"], codes), "code": np.take([*"dacb"], codes)})
    preprocessor = fx.TablePreparation().set_output(transform="pandas")
    x = preprocessor.fit_transform(table.assign(size=numeric_column))
    model.set_params(groups=preprocessor.groups_).fit(x, codes + 2 * numeric_column > 2)
    expected = ["code=a", "code=b", "code=c", "code=d", "size"]
    assert model.get_feature_names_out().tolist() == expected
    assert model.reasons_.loc["town", "stand_in"] == "code"


@pytest.mark.parametrize("order", "CF")
def test_transform_selects_columns_for_any_memory_order_and_row_count(order, rng):
    x = np.asarray(rng.normal(size=(150_000, 10)).repeat(2, axis=1), order=order)
    model = fx.CorrelationMerger().fit(x)
    for rows in (x, x[:50], x[:1]):
        np.testing.assert_array_equal(model.transform(rows), rows[:, ::2])

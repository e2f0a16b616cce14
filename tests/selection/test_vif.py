import numpy as np
import pandas as pd
import pytest

import fx


def compute_vif_by_regression(x):
    x = x - x.mean(axis=0)
    residuals = (np.linalg.lstsq(np.delete(x, i, 1), x[:, i])[1][0] for i in range(x.shape[1]))
    return (x**2).sum(axis=0) / list(residuals)


def test_vif_matches_reference_values_on_longley(data_directory):
    factors = fx.vif(pd.read_csv(data_directory / "tables/longley.csv").drop(columns="y"))
    assert factors.round(2).tolist() == [135.53, 1788.51, 33.62, 3.59, 399.15, 758.98]


def test_displacement_is_dropped_first_on_mpg(data_directory):
    cars = pd.read_csv(data_directory / "tables/mpg.csv").dropna()
    selector = fx.VIFSelector().fit(cars.drop(columns=["mpg", "origin", "name"]))
    reason_row = selector.reasons_.loc["displacement"]
    assert not reason_row["kept"]
    assert round(reason_row["score"], 1) == 19.6


def test_vif_is_invariant_to_shift_and_scale(rng):
    x = rng.normal(size=(500, 3)) + 100
    np.testing.assert_allclose(fx.vif(x), compute_vif_by_regression(x))
    np.testing.assert_allclose(fx.vif(x * [1e-9, 1, 1e9] + [0, 1e6, 0]), fx.vif(x))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_only_collinear_columns_have_infinite_vif(dtype, rng):
    u, v, independent_column = (rng.normal(size=(3, 400)) + 100).astype(dtype)
    one_hot = np.eye(3, dtype=dtype)[rng.integers(3, size=400)]
    for x in (np.c_[u, v, u + v, independent_column], np.c_[one_hot, independent_column]):
        factors = fx.vif(x)
        assert np.isinf(factors[:3]).all()
        assert 1 <= factors[3] < 1.05
        assert fx.VIFSelector().fit(x).get_support().tolist() == [True, True, False, True]


@pytest.mark.parametrize("has_categories", [False, True])
def test_float32_collinearity_is_detected_in_mixed_dtype_table(has_categories, run_cli, rng):
    u, v = (rng.normal(size=(2, 400)) + 100).astype("f4")
    table = pd.DataFrame({"u": u, "count": rng.integers(9, size=400), "v": v, "w": u + v})
    if has_categories:
        table["kind"] = rng.choice(["a", "b"], 400)
    table.to_parquet("a.parquet")
    run_cli("fit", "vif", "a.parquet", "--max-vif", 1e300, "--out", "model")
    reasons = fx.load("model")[-1].reasons_
    assert reasons.index[~reasons["kept"]].tolist() == ["w"]
    assert np.isinf(reasons["score"]["w"])


def test_one_of_two_near_duplicate_columns_is_kept(rng):
    base_column = rng.normal(80, 5, 100)
    near_duplicate = base_column + rng.normal(0, 0.01, 100)
    frame = pd.DataFrame({"left": base_column, "right": near_duplicate, "age": rng.random(100)})
    assert fx.VIFSelector().fit(frame).get_support().tolist() in ([1, 0, 1], [0, 1, 1])


@pytest.mark.parametrize(("seed", "column_count"), [(0, 12), (1, 12), (2, 40), (3, 330)])
def test_incremental_vif_matches_recomputed_vif(seed, column_count):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(900, column_count)) * np.logspace(-3.5, -0.5, column_count)
    x = rng.normal(size=(900, 5)) @ rng.normal(size=(5, column_count)) + noise
    correlations, support = np.corrcoef(x.T), list(range(column_count))
    while (factors := np.linalg.inv(correlations[np.ix_(support, support)]).diagonal()).max() > 10:
        support.pop(factors.argmax())
    selector = fx.VIFSelector().fit(x)
    assert selector.get_support(True).tolist() == support
    np.testing.assert_allclose(selector.scores_[support], factors, rtol=1e-6)


def test_selector_meets_max_vif_with_more_columns_than_rows(rng):
    x = rng.normal(size=(20, 60))
    assert np.isinf(fx.vif(x)).all()
    assert compute_vif_by_regression(fx.VIFSelector().fit_transform(x)).max() <= 10


def test_group_vif_is_based_on_explained_variance_fraction(rng):
    codes = rng.integers(4, size=500)
    other_codes = np.where(codes == 0, 0, 1 + rng.integers(3, size=500))  # one category in common
    one_hots = [np.eye(4)[codes], np.eye(4)[other_codes]]
    selector = fx.VIFSelector(groups=list("aaaabbbb")).fit(np.hstack(one_hots))
    bases = [np.linalg.qr(x[:, 1:] - x[:, 1:].mean(axis=0))[0] for x in one_hots]
    explained_fraction = np.square(bases[0].T @ bases[1]).sum() / 3
    assert selector.get_support().all()
    np.testing.assert_allclose(selector.scores_, 1 / (1 - explained_fraction), rtol=1e-3)

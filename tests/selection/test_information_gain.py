import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mutual_info_score

import fx


def compute_mutual_information(x, y):
    return mutual_info_score(x, y) / np.log(2)


def test_gain_matches_reference_values_on_titanic(data_directory):
    table = pd.read_csv(data_directory / "tables/titanic.csv")
    y = table.pop("Survived")
    assert fx.information_gain(table, y)[["Sex", "Pclass"]].round(4).tolist() == [0.2177, 0.0838]
    selector = fx.InformationGainSelector(3).fit(table, y)
    assert selector.reasons_["score"].idxmax() == "Sex"
    assert selector.reasons_["score"]["Name"] == pytest.approx(0, abs=1e-9)
    assert "male" in selector.transform(table)[0]


@pytest.mark.parametrize("is_discrete", [True, False])
def test_gain_matches_sklearn_for_all_input_types(is_discrete, digits):
    x, y = digits
    expected = [compute_mutual_information(column, y) for column in x.T]
    options = {"discrete_features": is_discrete, "bins": 17}
    stream = list(zip(np.array_split(x, 7), np.array_split(y, 7), strict=True))
    for arguments in ((x.astype("u1"), y), (x, y), (x / 3 - 1, y), (stream,)):
        np.testing.assert_allclose(fx.information_gain(*arguments, **options), expected, atol=1e-12)
    assert fx.information_gain(x, y)[0] == 0
    expected = fx.information_gain(x / 3, y, bins=4)
    np.testing.assert_allclose(fx.information_gain(x, y, bins=4), expected)


def test_gain_handles_quantile_bins_missing_values_and_numeric_target(rng):
    x = rng.lognormal(size=1000)
    y = np.log(x) ** 2 + rng.normal(size=1000)
    deciles = [pd.qcut(values, 10, labels=False) for values in (x, y)]
    expected = compute_mutual_information(*deciles)
    assert fx.information_gain(x[:, None], y)[0] == pytest.approx(expected)
    missing_mask = np.arange(1000) % 2 == 0
    table = pd.DataFrame({"number": np.where(missing_mask, np.nan, x)})
    table["word"] = np.where(missing_mask, None, "a")
    np.testing.assert_allclose(fx.information_gain(table, missing_mask), 1)


def test_bias_correction_equals_mean_gain_over_permutations(rng):
    y = rng.choice(3, 600, p=[0.8, 0.15, 0.05])
    x = np.c_[rng.integers(2, size=600), rng.integers(150, size=600)]
    scores = fx.InformationGainSelector(1, discrete_features=True).fit(x, y).scores_
    permuted_gains = [
        fx.information_gain(x, rng.permutation(y), discrete_features=True) for _ in range(200)
    ]
    tolerance = 4 * np.std(permuted_gains, axis=0) / np.sqrt(200)
    correction = fx.information_gain(x, y, discrete_features=True) - scores
    assert (np.abs(correction - np.mean(permuted_gains, axis=0)) < tolerance).all()


@pytest.mark.parametrize("seed", range(4))
def test_noise_and_identifier_columns_are_dropped(seed):
    rng, y = np.random.default_rng(seed), np.arange(600) // 200
    table = pd.DataFrame(rng.normal(size=(600, 100))).add_prefix("noise")
    table = table.assign(signal=y + 2 * rng.normal(size=600), row=np.arange(600))
    table["name"] = [f"n{index}" for index in range(600)]
    table["town"] = rng.integers(200, size=600).astype(str)
    selector = fx.InformationGainSelector().fit(table, y)
    assert selector.get_feature_names_out().tolist() == ["signal"]
    assert selector.reasons_["reason"]["row"] == "identifier"
    numeric_table = table[["signal", "row"]]
    batches = [(numeric_table[i : i + 8], y[i : i + 8]) for i in range(0, 600, 8)]
    for model in (fx.InformationGainSelector(1), fx.ChainSelector(1)):
        features = model.fit(batches).transform(rows for rows, _ in batches)
        np.testing.assert_array_equal(features[:, 0], table["signal"])

"""Updating and merging models matches a single fit on all rows, also with missing values."""

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA

import fx


def make_table(rng, row_count, shift, nan_columns):
    labels = rng.choice(["p", "q", "r"][: 2 + (shift > 0)], row_count)
    x = rng.normal(size=(row_count, 4)) @ rng.normal(size=(4, 4)) + shift + (labels == "p")[:, None]
    table = pd.DataFrame(x + np.array([0, 0, 1e6, 0]), columns=[*"abcd"])
    for name in nan_columns:
        table.loc[rng.random(row_count) < 0.3, name] = np.nan
    towns = np.resize(["x", "x", "y"], row_count)
    return table.assign(town=towns, label=labels, count=rng.integers(1, 4, row_count))


@pytest.mark.parametrize("method", ["pca", "lda", "sepcor"])
@pytest.mark.parametrize("nan_columns", [("ab", "bc", "d"), ("", "a", "")], ids=["all", "later"])
def test_update_and_merge_match_single_fit(method, nan_columns, run_cli, rng):
    partitions = [
        make_table(rng, 60 + 9 * i, 3 * i, column_names)
        for i, column_names in enumerate(nan_columns)
    ]
    for key, table in enumerate([*partitions, pd.concat(partitions)]):
        table.to_csv(f"{key}.csv", index=False)
        options = ("--sample-weight", "count", "--impute", "mean")
        run_cli("fit", method, f"{key}.csv", *options, "--out", f"model{key}")
    run_cli("update", "model0", "--data", "1.csv", "--out", "updated")
    run_cli("update", "updated", "--data", "2.csv", "--out", "updated", "--overwrite")
    run_cli("update", "model0", "model1", "model2", "--out", "merged")
    expected = fx.load("model3")
    for model in map(fx.load, ("updated", "merged")):
        assert model[0].fills_ == pytest.approx(expected[0].fills_)
        for key, tensor in expected[1].moments_.get_tensors().items():
            np.testing.assert_allclose(getattr(model[1].moments_, key), tensor, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*column")
def test_update_handles_initially_empty_column(rng, working_directory):
    table = pd.DataFrame(rng.normal(size=(80, 3)) + 9, columns=[*"abc"]).assign(constant=5.1)
    table.loc[:39, ["c", "constant"]] = np.nan
    model = fx.Model.of(fx.TablePreparation(), fx.PCA(2)).fit(table[:40])
    table[40:].to_csv("more.csv", index=False)
    model = model.with_rows(model.read("more.csv"))
    expected = PCA(2).fit(table.fillna(table.mean())).explained_variance_
    np.testing.assert_allclose(model[1].explained_variance_, expected)
    assert model[1].moments_.constant_mask.tolist() == [False, False, False, True]

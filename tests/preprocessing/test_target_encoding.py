"""Target and frequency encoding of large categories."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fx
from fx.exceptions import FxError


@pytest.fixture
def stores(rng):
    codes = rng.integers(60, size=600)
    table = pd.DataFrame({"store": [f"s{code}" for code in codes], "size": rng.normal(size=600)})
    return table, rng.normal(size=60)[codes] + rng.normal(size=600)


def test_new_rows_get_random_effects_estimate(stores):
    table, y = stores
    groups = pd.Series(y).groupby(table.store)
    counts, means = groups.size(), groups.mean()
    within = (groups.var(ddof=0) * counts).sum() / (600 - 60)
    mean_square = (counts * (means - y.mean()) ** 2).sum() / 59
    between = (mean_square - within) / ((600 - (counts**2).sum() / 600) / 59)
    expected = y.mean() + (means - y.mean()) * counts / (counts + within / between)
    new_rows = pd.DataFrame({"store": [*means.index, "unseen"], "size": 0.0})
    features = fx.TablePreparation().fit(table, y).transform(new_rows)
    np.testing.assert_allclose(features[:, 0], [*expected, y.mean()])
    np.testing.assert_allclose(features[:, 1], [*counts / 600, 0])


@pytest.mark.parametrize("columns", [["store", "size"], ["store"]])
@pytest.mark.parametrize("row", [0, 311])
def test_own_target_does_not_change_features(stores, columns, row):
    table, y = stores[0][columns], stores[1]
    other_y = np.where(np.arange(600) == row, 1000, y)
    features, other_features = (fx.TablePreparation().fit_transform(table, t) for t in (y, other_y))
    np.testing.assert_allclose(features[row], other_features[row], atol=1e-9)
    assert not np.allclose(features, other_features)


def test_training_rows_are_recognized_in_any_order(stores):
    table, y = stores
    preparation = fx.TablePreparation()
    expected = preparation.fit_transform(table, y)[::-3]
    np.testing.assert_array_equal(preparation.transform(table[::-3]), expected)


def test_copies_do_not_leak_target(stores, rng):
    table, y = pd.concat([stores[0]] * 2), np.tile(rng.integers(2, size=600), 2)
    assert roc_auc_score(y, fx.TablePreparation().fit_transform(table, y)[:, 0]) < 0.56


def test_single_column_keeps_its_signal(stores):
    features = fx.TablePreparation().fit_transform(stores[0][["store"]], stores[1])
    assert np.corrcoef(features[:, 0], stores[1])[0, 1] > 0.5


def test_later_step_is_fitted_on_cross_fitted_features(stores):
    model = fx.Model.of(fx.TablePreparation(), fx.PCA()).fit(*stores)
    expected = fx.TablePreparation().fit_transform(*stores)
    np.testing.assert_allclose(model[1].mean_, expected.mean(axis=0))


@pytest.mark.parametrize("is_file", [False, True])
def test_training_rows_are_recognized_after_selection(stores, is_file, working_directory):
    table, y = stores
    table.to_csv("stores.csv", index=False)
    preparation = fx.TablePreparation()
    expected = preparation.fit_transform(table, y)[:, :2]
    preparation.set_required_columns(["store"])
    rows = fx.Model.of(preparation).read("stores.csv") if is_file else table
    np.testing.assert_allclose(preparation.transform(rows)[:, :2], expected)
    assert preparation.transform(table[["store"]]).shape == (600, 3)


def test_weights_equal_repeated_rows(stores, rng):
    (table, y), weights = stores, rng.integers(3, size=600)
    weighted = fx.TablePreparation().fit(table, y, sample_weight=weights)
    repeated = fx.TablePreparation().fit(table.loc[table.index.repeat(weights)], y.repeat(weights))
    np.testing.assert_allclose(weighted.transform(table), repeated.transform(table))


def test_classes_get_one_feature_each_and_missing_labels_are_ignored(stores, rng):
    labels = rng.choice(np.array(["a", "b", "c", None]), 600)
    features = fx.TablePreparation().set_output(transform="pandas").fit_transform(stores[0], labels)
    is_b = np.where(pd.isna(labels), np.nan, labels == "b") + 0.5  # a quantity
    expected = fx.TablePreparation().fit_transform(stores[0], is_b)[:, 0] - 0.5
    np.testing.assert_allclose(features["store_target=b"], expected, atol=1e-9)


def test_full_preset_without_target_encodes_frequencies(stores):
    table = stores[0]
    features = fx.TablePreparation(preset="full").fit_transform(table)
    np.testing.assert_allclose(features[:, 0], table.store.map(table.store.value_counts()) / 600)


def test_target_encoding_without_target_raises(stores):
    with pytest.raises(FxError, match="large_categories='target' requires a target"):
        fx.TablePreparation(large_categories="target").fit(stores[0])


def test_frequent_copies_share_a_fold(stores):
    table, y = pd.concat([stores[0]] * 3), np.tile(stores[1], 3)
    other_y = np.where(np.arange(1800) % 600 == 7, 1000, y)
    features, other_features = (fx.TablePreparation().fit_transform(table, t) for t in (y, other_y))
    np.testing.assert_allclose(features[7], other_features[7], atol=1e-9)


@pytest.mark.parametrize("columns", [["store", "size"], ["store"]])
def test_targets_of_own_group_do_not_change_features(stores, columns, run_cli):
    table = stores[0][columns].assign(patient=np.arange(600) // 10)

    def encode_rows(y):
        table.assign(y=y).to_csv("a.csv", index=False)
        options = ("--target", "y", "--group", "patient", "--overwrite")
        run_cli("fit", "table", "a.csv", *options, "--out", "a.safetensors")
        model = fx.Model.of(fx.load("a.safetensors"))
        return model.transform(model.read("a.csv"))

    features, other_features = map(encode_rows, (stores[1], stores[1] + (table.patient == 0)))
    np.testing.assert_allclose(features[:10], other_features[:10], atol=1e-9)
    assert not np.allclose(features, other_features)


def test_training_row_is_not_counted_in_its_frequency(stores):
    expected = (stores[0].groupby("store")["size"].transform("size") - 1) / 600
    np.testing.assert_allclose(fx.TablePreparation().fit_transform(*stores)[:, 1], expected)


@pytest.mark.parametrize("is_file", [False, True])
@pytest.mark.parametrize(
    ("pair_count", "has_target", "is_encoded"),
    [(50, True, True), (5, True, False), (50, False, False)],
)
def test_shared_identifier_is_large_category(
    pair_count, has_target, is_encoded, is_file, rng, working_directory
):
    codes = [*range(300 - pair_count), *range(pair_count)]
    table = pd.DataFrame({"household": [f"H{code}" for code in codes], "size": rng.random(300)})
    table.assign(y=(y := rng.random(300))).to_csv("a.csv", index=False)
    options = {"target": "y"} if has_target else {"drop": ["y"]}
    arguments = [fx.read("a.csv", **options)] if is_file else [table, y if has_target else None]
    features = fx.TablePreparation(preset="full").fit_transform(*arguments)
    assert features.shape == (300, 3 if is_encoded else 1)


def test_text_features_omit_terms_of_one_text():
    names = pd.DataFrame(
        {"name": [f"{t} given{t}{i} family{t}{i}" for t in ("dr", "rev") for i in range(9)]}
    )
    preparation = fx.TablePreparation(preset="full").fit(names)
    new_name = pd.DataFrame({"name": ["dr unseen name"]})
    np.testing.assert_allclose(preparation.transform(names[:1]), preparation.transform(new_name))

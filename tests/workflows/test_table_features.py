"""`select_features` and `compare_methods` on dates, free text and large categories."""

import shlex

import numpy as np
import pandas as pd
import pytest

import fx
from fx.core.batch import Batch
from fx.core.schema import Schema
from fx.io.options import ReadOptions
from fx.reports.candidates import list_methods
from fx.reports.comparison import Comparison
from fx.reports.holdout import TableFold
from fx.workflows.comparison import _format_fit_command

SIGNAL_COLUMNS = {"opened", "body", "customer"}


@pytest.fixture
def tickets(rng, working_directory):
    """The file a.csv, whose target depends only on a date, a text and a large category."""
    row_count = 420
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.permutation(2000)[:row_count], "D")
    topics, customers = rng.integers(2, size=row_count), rng.integers(60, size=row_count)

    def make_texts(prefixes):
        words = rng.choice([f"word{i}" for i in range(12)], (row_count, 4))
        return [" ".join([prefix, *row]) for prefix, row in zip(prefixes, words, strict=True)]

    columns = {
        "id": np.arange(row_count),
        "opened": dates.strftime("%d %b %Y"),
        "body": make_texts(np.array(["invoice", "outage"])[topics]),
        "customer": [f"shop{i}" for i in customers],
        "footer": make_texts(["regards"] * row_count),
        "cost": rng.normal(size=row_count),
        "y": (dates.day_of_week >= 4) + topics + customers % 2 + rng.normal(size=row_count) / 10,
    }
    (table := pd.DataFrame(columns)).to_csv("a.csv", index=False)
    return table


def test_select_outputs_agree_on_encoded_columns(tickets, run_cli, monkeypatch):
    monkeypatch.setattr("fx.reports.width_curve._MAX_REPEAT_COUNT", 1)
    monkeypatch.setattr("fx.reports.width_curve._FOLD_COUNT", 3)
    selection = fx.select_features("a.csv", "y", out="out")
    selected_table, model = pd.read_csv("out/selected.csv"), fx.load("out/model.safetensors")
    assert set(selection.columns) == set(model.get_selected_columns()) == SIGNAL_COLUMNS
    assert selection.scores["score"][3] > 0.7
    assert selection.format_summary().startswith("Kept 3 of 6 columns")
    assert selection.format_summary().endswith("Dropped 2 and set aside 1.")
    assert [*selected_table] == [*selection.table] == ["id", "y", "opened", "body", "customer"]
    assert selected_table["opened"].equals(tickets["opened"])
    all_features = fx.TablePreparation().set_output(transform="pandas")
    all_features = all_features.fit_transform(tickets.drop(columns="y"), tickets["y"])
    expected = all_features.filter(regex="^(opened|body|customer)_")
    np.testing.assert_allclose(model.transform(model.read("a.csv")), expected, atol=1e-6)
    run_cli(*shlex.split(selection.format_command("out"))[1:])
    assert pd.read_csv("selected_again.csv").equals(selected_table)


@pytest.mark.parametrize("method_name", ["Information gain", "Autoencoder"])
def test_compare_prints_command_for_scored_features(method_name, tickets, run_cli, monkeypatch):
    def list_one_method(*arguments):
        return [method for method in list_methods(*arguments) if method.name == method_name]

    monkeypatch.setattr("fx.reports.comparison.list_methods", list_one_method)
    monkeypatch.setattr("fx.reports.candidates._AUTOENCODER_STEP_COUNT", 1)
    tickets.drop(columns="cost").assign(day=tickets["id"] // 4).to_csv("a.csv", index=False)
    result = fx.compare_methods("a.csv", "y", widths=[3], group="day")
    options, row = ReadOptions(target="y", id=["day"]), result.scores.iloc[1]
    command = _format_fit_command(result._page.comparison, row, "a.csv", options)
    assert result.scores["score"][0] > 0.7
    assert "--group day" in command
    for step in command.split(" && "):
        run_cli(*shlex.split(step)[1:], *["--out", "run"] * step.startswith("fx train"))
    if method_name == "Autoencoder":
        assert fx.load("run/model.safetensors").n_features_in_ == result.scores["features"][0]
    else:
        assert set(fx.load("model.safetensors").get_selected_columns()) == SIGNAL_COLUMNS
        assert len(fx.load("model.safetensors").get_feature_names_out()) == row["features"]


def test_compare_prints_imputation_that_it_scored(rng):
    frame = pd.DataFrame({"size": rng.normal(size=30), "mass": [np.nan, *rng.normal(size=29)]})
    comparison = Comparison(Batch(frame), Schema.from_values(frame))
    row = pd.Series({"method": "PCA", "width": 1})
    assert "--impute mean" in _format_fit_command(comparison, row, "a.csv", ReadOptions())


def test_keep_does_not_turn_dates_and_texts_into_categories(tickets):
    source = fx.read("a.csv", target="y", keep=["opened", "body"])
    names = fx.TablePreparation().fit(source).get_feature_names_out()
    assert {"opened_weekday", "body_lsa0"} <= set(names)


def test_fold_infers_date_orders_from_all_rows(working_directory):
    dates = [f"0{1 + i % 9}/0{1 + i // 9}/2024" for i in range(30)]
    columns = {"opened": [*dates, "25/03/2024"], "closed": [*dates, "03/25/2024"]}
    pd.DataFrame(columns).assign(cost=np.arange(31) % 4, y=np.arange(31) % 2).to_csv(
        "a.csv", index=False
    )
    source, fold = fx.read("a.csv", target="y"), (np.arange(30), np.array([30]))
    features = TableFold.from_batch(source.collect(), source.schema, fold)
    row = dict(zip(features.preparation.get_feature_names_out(), features.X_test[0], strict=True))
    assert row["opened_day"] == row["closed_day"] == 25


def test_projection_shows_most_informative_feature_of_date(tickets):
    table = tickets[["opened", "cost"]].assign(
        y=pd.to_datetime(tickets["opened"]).dt.day_of_week > 3
    )
    table.to_csv("b.csv", index=False)
    source = fx.read("b.csv", target="y")
    comparison = Comparison(source.collect(), source.schema)
    holdout, fold = comparison.holdouts[0], comparison.folds[0]
    comparison._fit_method("SEPCOR", fx.SEPCOR(1, groups=holdout.groups), 1, holdout, fold)
    assert [*comparison.projections["SEPCOR"]] == ["opened_weekday"]


def test_kmeans_uses_full_preset(tickets, run_cli):
    run_cli("fit", "kmeans", "a.csv", "--target", "y", "--preset", "full", "--out", "kmeans")
    preparation, kmeans = fx.load("kmeans")
    assert set(preparation.groups_) >= SIGNAL_COLUMNS and kmeans.standardize


def test_distances_scale_features_of_table_model(tickets):
    table = tickets[["opened", "cost"]].copy()
    table.loc[7, "cost"] = 50
    model = fx.TablePreparation(preset="full").fit(table)
    assert fx.find_outliers(table, model=model).index[0] == 7


@pytest.mark.parametrize("name", ["opened", "body"])
def test_rows_with_different_dates_or_texts_are_not_duplicates(name, tickets):
    table = tickets[[name]].drop_duplicates().assign(cost=lambda rows: rows.index % 5 / 2)
    table = pd.concat([table, table[:1]], ignore_index=True)
    assert fx.find_duplicates(table).index.tolist() == [0, len(table) - 1]

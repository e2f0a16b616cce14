"""The presets, dates, texts, missing values and feature names of `TablePreparation`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor

import fx
from fx.exceptions import FxError


def fit_frame(table, **parameters):
    preparation = fx.TablePreparation(preset="full", **parameters).set_output(transform="pandas")
    return preparation.fit_transform(table)


def test_target_enables_all_columns(tickets):
    preparation = fx.TablePreparation().fit(tickets, tickets.pop("urgent"))
    counts = {"opened": 7, "body": 30, "customer": 2, "channel": 2, "cost": 2}
    assert pd.Series(preparation.groups_).value_counts().to_dict() == counts


@pytest.mark.parametrize(("preset", "target"), [("auto", None), ("basic", "urgent")])
def test_basic_features_are_numbers_and_indicators(tickets, preset, target):
    preparation = fx.TablePreparation(preset=preset).fit(tickets, tickets.get(target))
    counts = {"customer": 50, "channel": 2, "cost": 1, "urgent": 1}
    assert pd.Series(preparation.groups_).value_counts().to_dict() == counts


@pytest.mark.parametrize("time_zone", [None, "Asia/Kolkata"])
@pytest.mark.parametrize("as_text", [False, True])
def test_date_parts_match_pandas(time_zone, as_text, rng):
    seconds = rng.integers(0 if time_zone else -(2**32), 2**32, 2000)
    times = pd.Series(pd.to_datetime(seconds, unit="s"))
    times = times.dt.tz_localize("UTC").dt.tz_convert(time_zone) if time_zone else times
    parts = [getattr(times.dt, name) for name in ("year", "month", "day", "day_of_week")]
    hours = times.dt.hour + times.dt.minute / 60 + times.dt.second / 3600
    expected = np.column_stack([seconds, *parts, times.dt.day_of_year, hours])
    features = fit_frame(pd.DataFrame({"t": times.astype(str) if as_text else times}))
    np.testing.assert_allclose(features, expected, rtol=1e-12)


def test_missing_date_is_imputed_and_constant_parts_are_omitted():
    features = fit_frame(pd.DataFrame({"t": ["2024-01-01", None, "2024-01-15"]}))
    expected = {"t_timestamp": 1704672000, "t_day": 8, "t_day_of_year": 8, "t_missing": 1}
    assert features.loc[1].to_dict() == expected


def test_fitted_date_order_applies_to_later_rows():
    preparation = fx.TablePreparation(dates="encode")
    preparation.fit(pd.DataFrame({"t": ["01/13/1970", "02/14/1970"]}))
    assert preparation.transform(pd.DataFrame({"t": ["01/02/1970"]}))[0, 0] == 86_400


def test_ambiguous_dates_need_date_order():
    table = pd.DataFrame({"t": ["02/01/1970", "03/01/1970"]})
    with pytest.raises(FxError, match=r"column 't'.*date_order="):
        fit_frame(table)
    assert fit_frame(table, date_order="dmy").t_timestamp.tolist() == [86_400, 172_800]


def test_integers_under_date_name_are_dates():
    assert fit_frame(pd.DataFrame({"due_date": [19700102, 19700102, 19700201]})).iat[0, 0] == 86_400


def test_text_features_match_lsa(tickets):
    expected = fx.LSA(4).fit_transform(tickets.body)
    np.testing.assert_allclose(fit_frame(tickets[["body"]], text_components=4), expected, atol=1e-4)


def test_text_embedder_is_stored_in_model_file(tickets, text_model, working_directory):
    weights, table = shutil.copytree(text_model, "weights"), tickets[["body"]][:20]
    embedder = fx.TextEmbedder(weights, precision="float32")
    expected = embedder.transform(table.body)
    fx.TablePreparation(texts=embedder).fit(table).save("model")
    shutil.rmtree(weights)
    np.testing.assert_allclose(fx.load("model").transform(table), expected, atol=1e-5)


def test_missing_indicator_marks_missing_cells(tickets):
    table = tickets[["cost", "body"]].assign(body=tickets.body.where(tickets.id > 2))
    np.testing.assert_array_equal(fit_frame(table)[["cost_missing", "body_missing"]], table.isna())


def test_feature_names_are_safe_and_hold_no_sentences():
    values = [
        "<5",
        "a,b",
        "a:b",
        "a b",
        'x["k"]',
        "my card was charged twice",
        "我的卡被扣了两次钱请退款",
    ]
    features = fit_frame(pd.DataFrame({"v": values * 3, "price\n[EUR]": 1.5}))
    expected = ["v=lt5", "v=a b", "v=a_b_2", "v=a_b_3", "v=category4", "v=x('k')", "v=category6"]
    assert features.columns.tolist() == [*expected, "price (EUR)"]
    LGBMRegressor(n_estimators=1, verbose=-1, n_jobs=1).fit(features, np.arange(21))


def test_renamed_numbers_reach_later_step(tickets, working_directory):
    tickets[["cost"]].dropna().add_suffix(" [EUR]").to_csv("costs.csv", index=False)
    model = fx.Model.fitted(fx.PCA(), fx.read("costs.csv"))
    assert model.transform_source(model.read("costs.csv")).collect().values.shape[1] == 1


def test_command_writes_cross_fitted_features_of_data_frame(tickets, run_cli):
    tickets.to_csv("tickets.csv", index=False)
    output = run_cli("fit", "table", "tickets.csv", "--target", "urgent", "--out", "model")
    assert "Used as dates (1): opened\nUsed as free text (1): body" in output
    run_cli("transform", "model", "tickets.csv", "--out", "features.npy")
    expected = fx.TablePreparation().fit_transform(tickets, tickets.pop("urgent"))
    np.testing.assert_allclose(np.load("features.npy"), expected, atol=1e-6)


def test_command_takes_date_order(run_cli):
    table = pd.DataFrame({"t": ["02/01/1970", "03/01/1970"], "label": ["a", "b"]})
    table.to_csv("dates.csv", index=False)
    arguments = ("fit", "table", "dates.csv", "--out", "model")
    assert "dates.csv, row 2, column 't'" in run_cli(*arguments, fails=True)
    run_cli(*arguments, "--date-order", "dmy")
    run_cli("transform", "model", "dates.csv", "--out", "a.npy")
    run_cli("transform", "model", "dates.csv", "--out", "b.npy", "--date-order", "mdy")
    assert [np.load(path)[0, 0] / 86_400 for path in ("a.npy", "b.npy")] == [1, 31]


@pytest.mark.parametrize(("options", "count"), [((), 53), (("--preset", "full"), 43)])
def test_other_methods_use_full_preset_only_on_request(tickets, run_cli, options, count):
    tickets.to_csv("tickets.csv", index=False)
    run_cli("fit", "lda", "tickets.csv", "--target", "urgent", "--out", "model", *options)
    assert fx.load("model")[-1].n_features_in_ == count


def test_added_rows_use_fitted_encodings(tickets, working_directory):
    tickets = tickets.drop(columns=["id", "opened"]).rename(columns={"urgent": "label"})
    tickets[:250].to_csv("old.csv", index=False), tickets[250:].to_csv("new.csv", index=False)
    model = fx.Model.of(fx.TablePreparation(), fx.PCA(2)).fit(fx.read("old.csv"))
    model = model.with_rows(model.read("new.csv"))
    expected = fx.PCA(2).fit(model[0].transform(tickets)).explained_variance_
    np.testing.assert_allclose(model[1].explained_variance_, expected)


def test_merging_different_encodings_raises(tickets):
    tables = tickets[["body"]][:150], tickets[["body"]][150:]
    models = [fx.Model.of(fx.TablePreparation(texts="lsa"), fx.PCA(2)).fit(t) for t in tables]
    with pytest.raises(FxError, match="cannot be merged"):
        models[0].merged_with(models[1])


@pytest.mark.parametrize("columns", [["opened", "customer", "channel", "cost"], ["channel"]])
def test_onnx_file_takes_category_strings(tickets, columns, working_directory):
    import onnxruntime

    preparation = fx.TablePreparation().fit(tickets[columns], tickets.urgent)
    info = fx.export(preparation, "model.onnx")
    table = tickets[:40].assign(cost=tickets.cost + 1, opened="29/02/2024 18:30")
    table.loc[:3, "customer"] = ["unseen", "", "SHOP7", "shop8"]
    feed = {"categories": table[info.categories].to_numpy(object)}
    if info.columns:
        feed["rows"] = table.assign(opened=1_709_231_400)[info.columns].to_numpy(float)
    session = onnxruntime.InferenceSession("model.onnx")
    np.testing.assert_allclose(session.run(None, feed)[0], preparation.transform(table), rtol=1e-6)
    assert json.loads(session.get_modelmeta().custom_metadata_map["categories"]) == info.categories


def test_export_of_text_raises(tickets, working_directory):
    with pytest.raises(FxError, match="ONNX cannot tokenize the text in body"):
        fx.export(fx.TablePreparation(texts="lsa").fit(tickets), "model.onnx")

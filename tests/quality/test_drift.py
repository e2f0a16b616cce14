import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fx
from fx.quality import drift
from fx.quality.column_drift import compare_columns


def make_table(rng, row_count=200):
    table = pd.DataFrame(rng.normal(size=(row_count, 4)) * [1, 10, 100, 1], columns=list("abcd"))
    return table.assign(town=rng.choice(["x", "y", "z"], row_count))


@pytest.mark.parametrize("is_discrete", [False, True])
def test_clean_samples_rarely_raise_alarms(is_discrete, rng):
    trials = rng.integers(2, size=(30, 50, 2)) if is_discrete else rng.normal(size=(30, 50, 4))
    p_values = [fx.detect_drift(x[:35], x[35:]).p_value for x in trials]
    assert sum(p_value <= 0.05 for p_value in p_values) <= 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("max_rows", [5000, 150])
def test_new_group_is_detected_and_ranked_first(max_rows, device, rng, monkeypatch):
    monkeypatch.setattr(drift, "MAX_TEST_ROWS", max_rows)
    reference, current = rng.normal(size=(2, 200, 10))
    current[50:70] += 3
    report = fx.detect_drift(reference, current, device=device)
    assert report.has_drift
    assert report.rows.index[:20].isin(range(50, 70)).sum() >= 18


def test_auc_is_close_to_that_of_optimal_classifier(rng):
    reference, current = rng.normal(size=(2, 600, 5))
    report = fx.detect_drift(reference, current + np.eye(5)[0])
    assert report.auc == pytest.approx(stats.norm.cdf(0.5**0.5), abs=0.04)


def test_identical_samples_have_no_drift(rng):
    x = rng.normal(size=(50, 4))
    assert fx.detect_drift(x, x).p_value > 0.5


def test_identical_samples_have_auc_of_chance(rng):
    x = rng.normal(size=(60, 20))
    assert fx.detect_drift(x, x).auc == 0.5


def test_texts_are_compared_with_pooled_vocabulary():
    reference = [f"{a} {b} soup" for a in ("hot", "cold", "thin") for b in ("pea", "leek", "fish")]
    assert fx.detect_drift(reference, [f"win {n} pounds now" for n in range(10, 19)]).has_drift


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("b", lambda values: values + 6),
        ("c", lambda values: values.mask(values.index % 5 == 0)),
        ("town", lambda values: values.mask(values.index % 5 == 0, "new")),
    ],
    ids=["shift", "missing", "category"],
)
def test_only_changed_column_is_significant(column, change, rng):
    reference, current = make_table(rng), make_table(rng)
    current[column] = change(current[column])
    columns = fx.detect_drift(reference, current.iloc[:, ::-1]).columns
    assert columns.query("p_value <= 0.05")["column"].tolist() == [column]


def test_column_tests_match_scipy(rng):
    table = make_table(rng).round(1)
    is_current = table.index >= 120
    ks_test = stats.ks_2samp(table["a"][:120], table["a"][120:])
    chi2_test = stats.chi2_contingency(pd.crosstab(table["town"], is_current))
    assert compare_columns(table[["a"]], 120)["distance"][0] == pytest.approx(ks_test.statistic)
    assert compare_columns(table[["town"]], 120)["p_value"][0] == pytest.approx(chi2_test.pvalue)


@pytest.mark.parametrize(
    ("current", "message"),
    [
        (np.eye(3), "current has 3 rows"),
        (np.eye(6), "current has 6 features"),
        (np.full((6, 3), np.nan), "current, row 0, column 0 is NaN"),
    ],
)
def test_invalid_current_rows_raise(current, message, rng):
    with pytest.raises(fx.FxError, match=message):
        fx.detect_drift(rng.normal(size=(9, 3)), current)


def test_command_reports_column_without_needing_target(run_cli, rng, working_directory):
    make_table(rng).assign(sold=1).rename(columns={"a": "<a>"}).to_csv("old.csv", index=False)
    make_table(rng).eval("a = a + 1").rename(columns={"a": "<a>"}).to_csv("new.csv", index=False)
    output = run_cli("drift", "old.csv", "new.csv", "--target", "sold", "--out", "drift.html")
    assert "1 column changed:\n  <a>: from mean" in output
    assert "<td>&lt;a&gt;</td>" in (working_directory / "drift.html").read_text("utf-8")


def test_directory_is_embedded_like_reference(make_audio_files, working_directory):
    make_audio_files(working_directory / "old", 6)
    make_audio_files(working_directory / "new", 6, start=6)
    report = fx.detect_drift(fx.embed_dataset("old"), "new")
    assert "low/006.wav" in report.rows["path"].tolist()

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fx
from fx.core.batch import Batch
from fx.core.parameters import to_builtin
from fx.core.schema import Schema
from fx.io.datasets import load_dataset
from fx.io.options import ReadOptions
from fx.reports.candidates import list_methods
from fx.reports.comparison import Comparison
from fx.reports.comparison_page import ComparisonPage
from fx.workflows.comparison import _format_fit_command


@pytest.fixture
def skip_autoencoder(monkeypatch):
    """Omit the autoencoder from comparisons, because it takes most of their time."""

    def list_other_methods(*arguments):
        return [method for method in list_methods(*arguments) if method.name != "Autoencoder"]

    monkeypatch.setattr("fx.reports.comparison.list_methods", list_other_methods)


@pytest.fixture
def patients(rng):
    """Six similar rows for each of 30 patients, whose labels are independent of the features."""
    x = rng.normal(size=(30, 6)).repeat(6, axis=0) + rng.normal(size=(180, 6)) / 100
    patient = np.arange(30).repeat(6)
    return pd.DataFrame(x).add_prefix("x").assign(patient=patient, y=patient % 2)


def test_select_ranks_and_audits_titanic_columns(run_cli, data_directory):
    output = run_cli(
        "select", data_directory / "tables/titanic.csv", "--target", "Survived", "--out", "out"
    )
    audit_table = pd.read_csv("out/audit.csv", index_col="column")
    assert "best first: Sex," in output
    assert "Kept 10 of 11 columns" in output
    assert "Set aside 1." in output
    assert audit_table["outcome"].value_counts().to_dict() == {
        "kept": 10,
        "set aside": 1,
        "target": 1,
    }
    assert re.search(r"within 0.01 of all 10 .* has [3-7] columns: Sex, Pclass,", output)
    assert "891 distinct values in 891" in audit_table.loc["PassengerId", "reason"]
    assert re.search(r"on its own \(p = [\d.e-]+\)", audit_table.loc["SibSp", "reason"])
    assert "linear model" not in audit_table.loc["SibSp", "note"]
    assert "suspicious" not in output
    assert len(audit_table) == 12
    assert "never saw" not in output  # Categories are unseen only within a fold.
    assert (
        audit_table.loc["Embarked", "outcome"] == "kept"
    )  # Its missing values all share one cabin.
    assert audit_table.loc[["Name", "PassengerId"], "outcome"].tolist() == ["kept", "set aside"]
    run_cli(
        "transform",
        "out/model.safetensors",
        data_directory / "tables/titanic.csv",
        "--out",
        "again.csv",
    )
    table = pd.read_csv("out/selected.csv")
    assert table.equals(pd.read_csv("again.csv"))
    assert table.loc[0, ["Sex", "Fare"]].tolist() == [
        "male",
        7.25,
    ]


@pytest.mark.parametrize("is_classification", [True, False])
def test_select_flags_leakage_and_nonmonotonic_features(is_classification, run_cli, rng):
    monotonic_feature, quadratic_feature, noise = rng.normal(size=(3, 800))
    target = monotonic_feature + quadratic_feature**2
    table = pd.DataFrame(
        {
            "steady": monotonic_feature,
            "bent": quadratic_feature,
            "noise": noise,
            "leak": 3 * target + 1,
            "flat": 1,
        }
    )
    table.assign(y=target > 0.3 if is_classification else target).to_csv("a.csv", index=False)
    run_cli(
        "select", "a.csv", "--target", "y", "--keep", "noise", "--n-features", 3, "--out", "out"
    )
    audit_table = pd.read_csv("out/audit.csv", index_col="column")
    audit_notes = audit_table["note"].dropna()
    assert set(audit_notes.index) == {"leak", "bent"}
    assert "suspicious" in audit_notes["leak"]
    assert "non-monotonic" in audit_notes["bent"]
    assert audit_table["outcome"]["noise"] == "kept"
    assert (audit_table["outcome"] == "kept").sum() == 3
    assert audit_table["step"]["flat"] == "constant"


def test_select_on_noise_scores_at_chance(run_cli, rng, page, working_directory):
    table = pd.DataFrame(rng.normal(size=(120, 400))).add_prefix("<img src=x onerror=alert(1)>")
    table.assign(y=np.arange(120) % 2).to_csv("a.csv", index=False)
    output = run_cli("select", "a.csv", "--target", "y", "--n-features", 20, "--out", "out")
    page.goto((working_directory / "out/report.html").as_uri())
    assert "none of the columns are informative" in output
    assert "nan" not in page.inner_text("body")
    assert page.inner_text(".answer").startswith("None of the 400 columns")
    assert "Nothing beats chance" in page.inner_text("body")
    assert page.locator("tr").count() == 51
    assert len(pd.read_csv("out/audit.csv")) == 401


def test_report_scores_match_selected_columns(run_cli, data_directory, page, working_directory):
    shutil.copy(data_directory / "tables/titanic.csv", "it's.csv")
    options = ("--target", "Survived", "--keep", "Parch", "--n-features", 3, "--out", "out")
    run_cli("select", "it's.csv", *options)
    page.goto((working_directory / "out/report.html").as_uri())
    assert page.inner_text(".answer") == (
        "Kept 3 of 11 columns to predict Survived, best first: Sex, Pclass; "
        "required by --keep: Parch. Dropped 7 and set aside 1."
    )
    assert page.locator("table >> nth=1").locator(".marked").count() == 3
    assert "Required by --keep" in page.inner_text("table >> nth=1 >> .marked >> nth=0")
    page_text, survived = page.inner_text("body"), pd.read_csv("it's.csv")["Survived"]
    assert f"constant baseline {1 - survived.mean():.3f}" in page_text
    score = re.search(r"Selecting 3 columns within each training fold scores (\S+)", page_text)[1]
    assert f"\n3\t{score}\t" in page_text
    assert (
        len(set(re.findall(r"(?i)all (?:10 )?usable columns (?:score |\()([\d.]+)", page_text)))
        == 1
    )
    run_cli(*shlex.split(page.inner_text("body > :last-child"))[1:])
    assert pd.read_csv("selected_again.csv").equals(pd.read_csv("out/selected.csv"))


def test_select_handles_few_rows_and_unseen_fold_categories(run_cli, data_directory):
    run_cli("select", data_directory / "tables/longley.csv", "--target", "y", "--out", "a")
    selected_table, y = (
        pd.read_csv("a/selected.csv"),
        pd.read_csv(data_directory / "tables/longley.csv")["y"],
    )
    assert len(selected_table) == 16
    assert selected_table.drop(columns="y").corrwith(y).abs().max() > 0.95
    assert not re.search(
        r"\bnan\b", re.sub(r"data:.*", "", Path("a/report.html").read_text("utf-8"))
    )
    pd.read_csv(data_directory / "as_found/ames_train.csv").iloc[:300, [*range(1, 20), -1]].to_csv(
        "ames.csv"
    )
    assert "never saw" not in run_cli("select", "ames.csv", "--target", "SalePrice", "--out", "b")


def test_compare_never_fits_on_held_out_rows(iris, monkeypatch):
    from fx.core.matrix_extractor import MatrixExtractor as Extractor

    row_counts, original_fit = set(), Extractor._run_fit

    def record_fit_size(self, fit, X, y, **options):
        row_counts.add(len(self._make_source(X).collect()))
        return original_fit(self, fit, X, y, **options)

    monkeypatch.setattr(Extractor, "_run_fit", record_fit_size)
    frame = pd.DataFrame(iris[0]).add_prefix("x")
    comparison = Comparison(Batch(frame, iris[1]), Schema.from_values(frame)).evaluate_methods()
    mean_scores = comparison.mean_scores.set_index(["method", "width"])
    assert max(row_counts) == max(len(train) for train, _ in comparison.folds)
    assert len(mean_scores) == 13
    assert mean_scores["linear"]["LDA", 1] > 0.95
    assert mean_scores["variance lost"]["PCA", 2] == pytest.approx(0.04, abs=0.02)
    assert ComparisonPage(comparison).format_summary()[0].startswith("Use LDA with 1 feature")
    assert comparison.task.baseline == pytest.approx(1 / 3)
    model = make_pipeline(StandardScaler(), LogisticRegression())
    accuracy = (cross_val_predict(model, *iris, cv=comparison.folds) == iris[1]).mean()
    assert mean_scores["linear"]["All columns", 4] == pytest.approx(accuracy)


def test_recommended_command_reproduces_compared_model(run_cli, rng, working_directory):
    sizes, towns = rng.normal(size=90), rng.choice(list("abcde"), 90)
    table = pd.DataFrame({"size": sizes, "mass": 900 * sizes + rng.normal(size=90), "town": towns})
    table.assign(y=(sizes > -0.5) & (towns < "c"), code=rng.random(90)).to_csv(
        "a.csv", sep="|", index=False
    )
    read_options = ReadOptions(target="y", id=["code"], separator="|")
    train_batch = load_dataset("a.csv", read_options).train.collect()
    comparison = Comparison(
        train_batch, load_dataset("a.csv", read_options).schema
    ).evaluate_methods([2])
    merger_result = comparison.mean_scores.set_index("method").loc["Correlation merging"]
    assert (merger_result["width"], merger_result["features"]) == (2, 6)
    for _, score_row in comparison.mean_scores[1:].iterrows():
        run_cli(
            *shlex.split(_format_fit_command(comparison, score_row, "a.csv", read_options))[1:],
            "--overwrite",
        )
        method, n_components = comparison.methods[score_row["method"]], score_row["width"]
        [model_path] = working_directory.glob(
            "runs/*/model.*" if method.name == "Autoencoder" else "model.*"
        )
        fitted_model, compared_model = (
            fx.load(model_path),
            method.build_estimator(n_components, None, "auto"),
        )
        actual_params, expected_params = (
            to_builtin(model.get_params() | {"log_dir": None})
            for model in (fitted_model[-1], compared_model)
        )
        assert actual_params == expected_params
        assert len(fitted_model.get_feature_names_out()) == score_row["features"]


def test_compare_writes_report_for_each_data_type(run_cli, working_directory, rng):
    phrases = np.array([["cat dog", "dog fur", "fur cat"], ["tax fee", "fee loan", "loan tax"]])
    y = np.arange(60) % 2
    table = pd.DataFrame({"body": phrases[y, rng.integers(3, size=60)], "y": y})
    table.to_csv("texts.csv", index=False)
    table.assign(size=rng.random(60), y=y + rng.random(60)).to_csv("mixed.csv", index=False)
    np.save("plain.npy", rng.normal(size=(60, 2)) @ rng.normal(size=(2, 4)))
    assert "LSA with 1 feature: it scores 1.000" in run_cli(
        "compare", "texts.csv", "--text", "body", "--target", "y", "--out", "a.html"
    )
    assert "2 features: it keeps 100%" in run_cli("compare", "plain.npy", "--out", "b.html")
    run_cli("compare", "mixed.csv", "--target", "y", "--widths", 2, "--out", "c.html")
    assert "A score is R²" in (working_directory / "c.html").read_text("utf-8")


def test_compare_reports_target_leakage(run_cli, working_directory, rng):
    valid_feature, noise = rng.normal(size=(2, 60))
    y = valid_feature + noise > 0
    table = pd.DataFrame({"honest": valid_feature, "refund": y * 20 + rng.random(60), "y": y})
    table.to_csv("a.csv", index=False)
    output = run_cli("compare", "a.csv", "--target", "y", "--out", "a.html")
    for report_text in (output, (working_directory / "a.html").read_text("utf-8")):
        assert "refund: predicts the target suspiciously well" in report_text
        assert "honest:" not in report_text
    assert "with 1 feature: it scores" in output


def test_compare_scores_untrained_autoencoder_equal_to_pca(digits):
    comparison = Comparison(Batch((digits[0] * 15).astype(np.uint8)), Schema((64,)))
    untrained_model = fx.DenseAutoencoder(
        20, learning_rate=1e-12, max_epochs=1, validation_fraction=0
    )
    fold = (comparison.holdouts[0], comparison.folds[0])
    autoencoder_loss, pca_loss = (
        comparison._fit_method(name, model, 20, *fold)[0]["variance lost"]
        for name, model in (("Autoencoder", untrained_model), ("PCA", fx.PCA(20)))
    )
    assert autoencoder_loss == pytest.approx(pca_loss, rel=1e-3)


@pytest.mark.usefixtures("skip_autoencoder")
def test_compare_recommends_nothing_on_noise(run_cli, rng):
    table = pd.DataFrame(rng.normal(size=(100, 10))).add_prefix("x")
    table.assign(y=np.arange(100) % 2).to_csv("a.csv", index=False)
    output = run_cli("compare", "a.csv", "--target", "y", "--widths", "2,4", "--out", "a.html")
    assert "Nothing beats chance" in output
    assert "fx fit" not in output + Path("a.html").read_text("utf-8")


@pytest.mark.usefixtures("skip_autoencoder")
def test_compare_does_not_reward_memorized_copies(run_cli, patients):
    table = patients.groupby("patient").transform("first")
    table.to_csv("a.csv", index=False)
    output = run_cli("compare", "a.csv", "--target", "y", "--widths", 4, "--out", "a.html")
    assert "150 of 180 rows repeat" in output
    assert "150 of 180 rows repeat" in Path("a.html").read_text("utf-8")
    assert "Nothing beats chance" in output


@pytest.mark.usefixtures("skip_autoencoder")
def test_compare_does_not_reward_memorized_groups(patients):
    x, y = patients.filter(like="x").to_numpy(), patients["y"]
    assert fx.compare_methods(x, y, widths=[4]).best["corrected score"] > 0.9
    assert fx.compare_methods(x, y, widths=[4], group=patients["patient"]).command is None


def test_select_does_not_reward_memorized_groups(run_cli, patients):
    patients.to_csv("a.csv", index=False)
    options = ("--target", "y", "--group", "patient", "--out", "out")
    output = run_cli("select", "a.csv", *options)
    assert "Each of the 30 groups of patient stays in one fold" in output
    assert "Nothing beats chance" in output
    assert pd.read_csv("out/audit.csv", index_col="column")["step"]["patient"] == "group"


@pytest.mark.parametrize("function", [fx.select_features, fx.compare_methods])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "patent"}, "no column 'patent'; did you mean 'patient'"),
        ({"group": "y"}, "both the group and the target"),
        ({"group": "patient", "keep": ["patient"]}, "cannot be in keep"),
        ({"group": [1, 2]}, "group should be a column name, or 180 labels"),
        ({"group": [1] * 180}, "has one value"),
        ({"group": ["a", "b", None] * 60}, "row . has no value in the group column"),
    ],
)
def test_invalid_group_is_rejected(function, options, message, patients):
    with pytest.raises(fx.FxError, match=message):
        function(patients, "y", **options)


def test_named_columns_are_those_that_n_features_keeps(rng):
    x = rng.normal(size=(700, 3))
    table = pd.DataFrame(x, columns=[*"abc"]).assign(y=x @ [3, 2, 0.2] + rng.normal(size=700) / 9)
    selection = fx.select_features(table, "y")
    assert "has 2 columns: a, b. " in selection.format_width_summary()
    assert selection.format_width_summary().endswith("--n-features 2.")
    assert selection.scores["difference"][1] == pytest.approx(-4 / 13, abs=0.05)
    assert fx.select_features(table, "y", n_features=2).columns == ["a", "b"]


@pytest.mark.filterwarnings("ignore:town")
@pytest.mark.usefixtures("skip_autoencoder")
def test_compare_counts_and_plots_categorical_column_once(rng):
    table = pd.DataFrame({name: rng.choice([*"abc"], 150) for name in ("town", "shop", "team")})
    table = table.assign(size=rng.normal(size=150), mass=rng.random(150), y=table["town"] == "a")
    result = fx.compare_methods(table, "y", widths=[1, 2, 5])
    comparison, scores = result._page.comparison, result.scores.set_index("method")
    assert scores.loc[["Correlation merging"], "width"].tolist() == [4]
    assert comparison.projections["Information gain"].columns[0] == "town"
    assert comparison.projections["Information gain"].columns[1] in ("shop", "team", "size", "mass")
    assert scores.loc["Information gain", "width"].tolist() == [1, 2]
    assert "Projections" in result.to_html()
    comparison.candidates = result.scores.query("method == 'Information gain'")
    del comparison.choice, comparison.best_result
    command = _format_fit_command(comparison, comparison.best_result, "a.csv", ReadOptions())
    assert comparison.best_result["features"] == 3
    assert result.format_summary().startswith("Use Information gain with 1 column:")
    assert "--n-features 1 " in command


def test_compare_prefers_lda_on_red_wine(data_directory, monkeypatch):
    def list_projections(*arguments):
        return [method for method in list_methods(*arguments) if method.name in ("PCA", "LDA")]

    monkeypatch.setattr("fx.reports.comparison.list_methods", list_projections)
    path = data_directory / "tables/winequality-red.csv"
    result = fx.compare_methods(path, "quality", widths=[8])
    assert result._page.comparison.groups.duplicate_count == 240
    assert result.best["method"] == "LDA"
    assert result.scores["score"].max() < 0.61

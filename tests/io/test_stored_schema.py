"""New files are parsed with the schema stored at fit time, not one inferred from their rows."""

import numpy as np
import pandas as pd
import pytest

import fx


def test_dash_in_currency_column_stays_zero(run_cli, working_directory):
    (working_directory / "a.csv").write_text("a,b\n$1.5,1\n-,2\n$3,4\n")
    (working_directory / "later.csv").write_text("a,b\n-,2\n")
    run_cli("fit", "pca", "a.csv", "--out", "model")
    for name in ("a", "later"):
        run_cli("transform", "model", f"{name}.csv", "--out", f"{name}.npy")
    np.testing.assert_allclose(np.load("later.npy")[0], np.load("a.npy")[1])
    preprocessor = fx.TablePreparation().fit(pd.read_csv("a.csv"))
    assert preprocessor.transform(pd.read_csv("later.csv")).tolist() == [[0, 2]]


def test_fitted_class_is_not_merged_as_case_variant(run_cli, rng):
    for name, labels in (("a", ["AA", "Aa", "aa"] * 30), ("later", ["AA"] * 60 + ["Aa"])):
        frame = pd.DataFrame(rng.normal(size=(len(labels), 3))).add_prefix("c")
        frame.assign(label=labels).to_csv(f"{name}.csv", index=False)
    run_cli("fit", "lda", "a.csv", "--out", "model")
    run_cli("update", "model", "--data", "later.csv", "--out", "updated")
    np.testing.assert_allclose(fx.load("updated")[-1].priors_ * 151, [90, 31, 30], rtol=1e-6)


def test_period_is_ambiguous_after_fit_on_decimal_commas(run_cli, working_directory):
    (working_directory / "a.csv").write_text("a;b\n4.250;12,50\n3.100;7,25\n1.900;3,5\n")
    (working_directory / "later.tsv").write_text("a\tb\n4.250\t12\n")
    run_cli("fit", "pca", "a.csv", "--out", "model")
    assert "--decimal" in run_cli("transform", "model", "later.tsv", "--out", "b.npy", fails=True)


@pytest.mark.parametrize(
    "lines", [["cat dog, 5, sun moon"], ["cat 5 dog"], ["sun, moon", "cat, 5", "dog, 7"]]
)
def test_documents_with_numbers_are_not_split(lines, run_cli, working_directory):
    (working_directory / "a.txt").write_text(
        "cat dog, 1990\nsun moon, 1991\ncat sun, 1990\ndog moon, 1991\n" * 5
    )
    (working_directory / "later.txt").write_text("\n".join(lines) + "\n")
    run_cli("fit", "lsa", "a.txt", "--n-components", 2, "--out", "model")
    run_cli("transform", "model", "later.txt", "--out", "b.npy")
    np.testing.assert_allclose(np.load("b.npy"), fx.load("model").transform(lines), atol=1e-6)


def test_frame_with_only_dates_raises():
    with pytest.raises(ValueError, match=r"no column to use as a feature: day \(date\)"):
        fx.TablePreparation().fit(pd.DataFrame({"day": ["2020-01-05", "2020-02-07"]}))

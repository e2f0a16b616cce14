import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

import fx
from fx.cli.fit import METHODS
from fx.cli.main import COMMANDS, main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def iris_table(iris, working_directory):
    frame = pd.DataFrame(iris[0], columns=list("abcd")).assign(kind=np.array(list("xyz"))[iris[1]])
    frame.insert(0, "code", [f"{row_index:03}" for row_index in range(150)])
    frame.to_csv("flowers.csv", index=False)
    return frame


def test_help_does_not_import_numpy(spawn_process):
    script = "import sys; from fx.cli.main import main; main([]); sys.exit('numpy' in sys.modules)"
    process = spawn_process("-c", script)
    assert process.wait(30) == 0
    assert "transform" in process.stdout.read()


def test_fit_does_not_import_scipy_stats(spawn_process, iris_table):
    script = (
        "import sys; from fx.cli.main import main; main(sys.argv[1:]); "
        "assert 'scipy.stats._stats_py' not in sys.modules; "
        "from scipy import stats; assert stats.norm.cdf(0) == 0.5"
    )
    process = spawn_process("-c", script, "fit", "pca", "flowers.csv", "--out", "model")
    assert process.wait(60) == 0
    assert "Saved" in process.stdout.read()


@pytest.mark.parametrize("command", [*COMMANDS, *(f"fit {name}" for name in METHODS)])
def test_every_option_has_help(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    option_helps = capsys.readouterr().out.split("\n  --")[1:]
    assert option_helps
    assert all(
        option_help.split("\n\n")[0].rstrip().endswith((".", ")")) for option_help in option_helps
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "did you mean 'train'"),
        ("fit pac flowers.csv --out m", "did you mean 'pca'"),
        ("fit pca flowers.csv --out m --withen", "did you mean '--whiten'"),
        ("fit pca flower.csv --out m", "did you mean 'flowers.csv'"),
        ("fit pca flowers.csv --out m --target kinds", "did you mean 'kind'"),
        ("fit pca flowers.csv --out m --n-components many", "--n-components should be"),
        ("fit pca flowers.csv", "required: --out"),
        ("fit lda flowers.csv --out m", "--target"),
        ("fit pca flowers.csv --out flowers.csv --overwrite", "is the input too"),
        ("transform flowers.csv flowers.csv --out o.csv", "not an fx model file"),
        ("tsne digits --out map.doc", "should end in"),
        ("train digits --channels 8", "does not apply to --model dense"),
        ("train digits --config wrong.yaml", "did you mean 'max_epochs'"),
    ],
)
def test_usage_error_prints_one_line_and_writes_nothing(
    arguments, message, run_cli, iris_table, working_directory
):
    (working_directory / "wrong.yaml").write_text("max_epoch: 3")
    assert message in run_cli(*arguments.split(), fails=True)
    assert len(list(working_directory.iterdir())) == 2


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"kmeans", "lsa", "sift"}))
def test_fit_and_transform_match_python_api(method, run_cli, iris_table):
    output = run_cli("fit", method, "flowers.csv", "--target", "kind", "--out", "model")
    assert "Used as numbers (4): a, b, c, d" in output
    assert "code (identifier), kind (target)" in output
    assert "exists" in run_cli("fit", method, "flowers.csv", "--out", "model", fails=True)
    expected = getattr(fx, METHODS[method])().fit_transform(
        iris_table[list("abcd")], iris_table["kind"]
    )
    iris_table[["d", "kind", "c", "b", "code", "a"]].rename(columns={"a": " A"}).to_csv(
        "next.csv", index=False, sep=";"
    )
    run_cli("transform", "model", "next.csv", "--out", "out.parquet")
    table = pd.read_parquet("out.parquet")
    assert (
        table[["code", "kind"]].to_numpy().tolist()
        == iris_table[["code", "kind"]].to_numpy().tolist()
    )
    np.testing.assert_allclose(table.iloc[:, 2:], expected, atol=1e-9)
    np.testing.assert_allclose(fx.load("model").transform(iris_table), expected, atol=1e-9)
    iris_table.drop(columns="b").to_csv("next.csv")
    assert "no column 'b'" in run_cli(
        "transform", "model", "next.csv", "--out", "o.csv", fails=True
    )


def test_selector_requires_only_selected_columns(run_cli, iris_table, working_directory):
    iris_table.assign(c=[f"{percentage}%" for percentage in iris_table["c"]]).to_csv(
        "shares.csv", index=False
    )
    run_cli(
        "select", "shares.csv", "--target", "kind", "--keep", "c", "--n-features", 1, "--out", "out"
    )
    new_table = pd.read_csv("shares.csv")[["code", "c", "a"]].assign(a="no longer measured")
    new_table.to_csv("later.csv", index=False)
    run_cli("transform", "out/model.safetensors", "later.csv", "--out", "later.parquet")
    assert list(pd.read_parquet("later.parquet")) == ["code", "c"]
    np.testing.assert_allclose(
        fx.load("out/model.safetensors").transform(new_table), iris_table[["c"]] / 100
    )
    (working_directory / "mine.rows.csv").write_text("mine")
    output = run_cli(
        "transform", "out/model.safetensors", "later.csv", "--out", "mine.npy", fails=True
    )
    assert "mine.rows.csv exists" in output


def test_missing_values_are_imputed_with_training_mean(run_cli, iris_table):
    incomplete_table = iris_table.assign(a=iris_table["a"].where(iris_table.index % 7 > 0))
    incomplete_table.to_csv("gappy.csv", index=False, na_rep="n/a")
    for name, train_table in (("flowers", iris_table), ("gappy", incomplete_table)):
        run_cli("fit", "pca", f"{name}.csv", "--target", "kind", "--impute", "mean", "--out", name)
        run_cli("transform", name, "gappy.csv", "--out", f"{name}.npy")
        fill_values = {"a": train_table["a"].mean()}
        pca = fx.PCA().fit(train_table[list("abcd")].fillna(fill_values))
        np.testing.assert_allclose(
            np.load(f"{name}.npy"), pca.transform(incomplete_table.fillna(fill_values)), atol=1e-9
        )


def test_rows_without_target_are_excluded_with_warning(run_cli, iris_table):
    iris_table.assign(kind=[None, None, *[1] * 48, *[2] * 100]).to_csv("some.csv", index=False)
    output = run_cli("fit", "lda", "some.csv", "--target", "kind", "--out", "model")
    assert "some.csv, row 2 has no target, nor have 1 later rows" in output
    assert fx.load("model")[-1].priors_.tolist() == pytest.approx([48 / 148, 100 / 148])
    run_cli("select", "some.csv", "--target", "kind", "--out", "out")
    assert len(pd.read_csv("out/selected.csv")) == 150


def test_update_matches_single_fit(run_cli, iris_table):
    for name, partition in (("one", iris_table[:70]), ("two", iris_table[70:])):
        partition.to_csv(f"{name}.csv", index=False)
        run_cli("fit", "pca", f"{name}.csv", "--target", "kind", "--n-components", 1, "--out", name)
    run_cli("update", "one", "two", "--n-components", 3, "--out", "merged")
    run_cli("update", "one", "--data", "two.csv", "--n-components", 3, "--out", "grown")
    for name in ("merged", "grown"):
        expected = fx.PCA(3).fit_transform(iris_table[list("abcd")])
        np.testing.assert_allclose(fx.load(name).transform(iris_table), expected, atol=1e-9)
        assert fx.load(name)[0].fills_["a"] == pytest.approx(iris_table["a"].mean())


def test_update_accepts_selector_option(run_cli, iris_table):
    iris_table.to_csv("all.csv", index=False)
    run_cli("fit", "sepcor", "all.csv", "--target", "kind", "--n-features", 2, "--out", "two")
    run_cli("update", "two", "--n-features", 1, "--out", "one")
    [best_feature] = (
        fx.SEPCOR(1).fit(iris_table[list("abcd")], iris_table["kind"]).get_feature_names_out()
    )
    assert fx.load("one")[-1].get_feature_names_out().tolist() == [best_feature]


def test_lsa_reads_text_column_or_lines(run_cli, working_directory):
    texts = ["cats, purr loudly", 'dogs "bark; loudly', "", "cats and dogs", "fish swim"]
    (working_directory / "lines.txt").write_text("\n".join(texts) + "\n")
    pd.DataFrame({"label": list("ababa"), "body": texts}).to_csv("table.csv", index=False)
    for file_name in ("lines.txt", "table.csv"):
        run_cli("fit", "lsa", file_name, "--n-components", 2, "--out", "model", "--overwrite")
        run_cli("transform", "model", file_name, "--out", "out.npy", "--overwrite")
        np.testing.assert_allclose(np.load("out.npy"), fx.LSA(2).fit_transform(texts), atol=1e-12)


def test_saved_config_reproduces_run(run_cli, working_directory):
    output = run_cli("train", "digits", "--n-components", 4, "--hidden", "16,8", "--max-epochs", 2)
    assert "Test error with 4 features" in output
    assert "--logdir runs/digits-dense" in output
    run_directory = Path("runs/digits-dense")
    assert yaml.safe_load((run_directory / "config.yaml").read_text())["batch_size"] == 64
    run_cli("train", "--config", run_directory / "config.yaml")
    first_codes, second_codes = (
        fx.load(f"{run}/model.safetensors").transform(fx.read("digits"))
        for run in (run_directory, f"{run_directory}-2")
    )
    np.testing.assert_array_equal(first_codes, second_codes)
    assert "--resume or --overwrite" in run_cli(
        "train", "digits", "--out", run_directory, fails=True
    )
    assert output.splitlines()[1] in run_cli("train", "--out", run_directory, "--resume")
    assert "with 2 features" in run_cli(
        "train",
        "digits",
        "--out",
        run_directory,
        "--overwrite",
        "--n-components",
        2,
        "--max-epochs",
        1,
    )


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_bundled_configs_train(config, run_cli):
    assert "Test error" in run_cli("train", "digits", "--config", config.stem, "--max-epochs", 1)


def test_missing_config_path_does_not_resolve_to_bundled_config(run_cli):
    message = run_cli("train", "digits", "--config", "configs/mnist_dense.yaml", fails=True)
    assert "there is no file configs/mnist_dense.yaml" in message
    assert "--config mnist_dense" in message


def test_train_accepts_images_and_tables(run_cli, make_image_files, iris_table):
    make_image_files(12)
    run_cli(
        "train",
        "photos",
        "--model",
        "conv",
        "--image-size",
        12,
        "--n-components",
        3,
        "--max-epochs",
        1,
        "--out",
        "conv",
    )
    run_cli("transform", "conv/model.safetensors", "photos", "--out", "codes.csv")
    assert pd.read_csv("codes.csv").shape == (12, 5)
    run_cli("train", "flowers.csv", "--n-components", 2, "--max-epochs", 1, "--out", "table")
    assert fx.load("table/model.safetensors").transform(iris_table).shape == (150, 2)


def test_tsne_writes_outputs_and_embeds_new_rows(run_cli, iris_table, working_directory):
    output_paths = ["map.png", "map.svg", "map.html", "map.csv"]
    output = run_cli(
        "tsne",
        "flowers.csv",
        "--target",
        "kind",
        "--out",
        *output_paths,
        "--save",
        "map",
        "--logdir",
        "logs",
    )
    assert "Mapped 150 points" in output
    assert list(working_directory.glob("logs/events*"))
    assert Image.open("map.png").width > 500
    iris_table[::10].to_csv("some.csv", index=False)
    assert "Projected 15 points" in run_cli(
        "tsne", "some.csv", "--model", "map", "--out", "some.html", "placed.csv"
    )
    new_points = pd.read_csv("placed.csv")
    assert new_points.pop("nearest_class").equals(new_points["kind"])
    expected = pd.read_csv("map.csv")[::10].reset_index(drop=True)
    pd.testing.assert_frame_equal(new_points, expected, atol=1e-4)


def test_tsne_image_model_embeds_new_images(run_cli, make_image_files, weights, monkeypatch):
    monkeypatch.setattr(fx.ResNet50Embedder.__init__, "__defaults__", (weights,))
    make_image_files(8), make_image_files(2, start=8, directory="new")
    run_cli("tsne", "photos", "--out", "map.html", "--save", "map")
    run_cli("tsne", "new", "--model", "map", "--out", "new.png", "new.parquet")
    assert pd.read_parquet("new.parquet")["path"].tolist() == ["a/008.png", "b/009.png"]
    assert "data:image/jpeg" in Path("map.html").read_text("utf-8")


def test_scripts_delegate_to_cli_commands(fork_process):
    script_commands = {
        "train_autoencoder": "train",
        "extract_embeddings": "embed",
        "visualize_tsne": "tsne",
    }
    processes = {
        command: fork_process(ROOT / "scripts" / f"{name}.py", "--help")
        for name, command in script_commands.items()
    }
    assert all(
        f"usage: fx {command}" in process.communicate()[0] for command, process in processes.items()
    )


def test_dominant_variance_column_is_reported(run_cli, iris_table):
    iris_table.assign(b=iris_table["b"] * 1e4).to_csv("wide.csv", index=False)
    output = run_cli("fit", "pca", "wide.csv", "--out", "plain")
    assert "column 'b' alone is 100.0% of the variance" in output
    assert "--standardize" in output
    assert "alone" not in run_cli("fit", "pca", "wide.csv", "--standardize", "--out", "scaled")
    assert "alone" not in run_cli("fit", "pca", "flowers.csv", "--out", "alike")


def test_saving_map_warns_about_stored_training_data(run_cli, iris_table, digits):
    options = ("--max-iter", 30, "--out", "map.csv", "--save", "map", "--overwrite")
    assert "the original values can be recovered" in run_cli("tsne", "flowers.csv", *options)
    np.save("wide.npy", digits[0][:100])
    assert "holds 50 features of every row" in run_cli("tsne", "wide.npy", *options)


def test_non_utf8_file_names_are_supported(
    run_cli, iris_table, make_image_files, weights, working_directory, monkeypatch
):
    monkeypatch.setattr(fx.ResNet50Embedder.__init__, "__defaults__", (weights,))
    non_utf8_name = os.fsdecode(b"caf\xe9")
    make_image_files(4, directory=non_utf8_name)[0].rename(
        working_directory / non_utf8_name / "a" / f"{non_utf8_name}.png"
    )
    (working_directory / non_utf8_name / "b").rename(
        working_directory / non_utf8_name / non_utf8_name
    )
    output_paths = [f"{non_utf8_name}.{suffix}" for suffix in ("html", "svg", "parquet", "npy")]
    output = run_cli("tsne", non_utf8_name, "--out", *output_paths, "--logdir", "logs")
    assert "Mapped 4 points" in output
    assert "grey" not in output
    assert fx.read(output_paths[2]).collect().ids["path"].tolist()[1:3] == [
        r"a/caf\xe9.png",
        r"caf\xe9/001.png",
    ]
    assert "4 embedded" in run_cli("embed", non_utf8_name, "--out", "e.parquet")
    (working_directory / "flowers.csv").rename(f"{non_utf8_name}.csv")
    assert "Mapped 150 points" in run_cli(
        "tsne", f"{non_utf8_name}.csv", "--out", "map.html", "--save", f"{non_utf8_name}.map"
    )
    assert "Projected 150" in run_cli(
        "tsne", f"{non_utf8_name}.csv", "--model", f"{non_utf8_name}.map", "--out", "placed.csv"
    )


def test_unexpected_value_error_keeps_its_traceback(monkeypatch, working_directory):
    monkeypatch.setattr(fx.PCA, "_solve_moments", lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        main(["fit", "pca", "digits", "--out", "model"])

import json
import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.linear_model import LogisticRegression

import fx
from fx.io.manifest import MANIFEST_FILE, record_files
from fx.runs.job import TrainingJob

FAST_OPTIONS = ("--hidden", 16, "--max-epochs", 2)
CUSTOM_MODULE_SOURCE = """
from torch import nn

def encoder(n_components=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, n_components))

class Decoder(nn.Linear):
    def __init__(self, n_components=3):
        super().__init__(n_components, 64)
"""


def test_sweep_writes_one_row_per_width(run_cli):
    output = run_cli("train", "--n-components", "8,2", "digits", *FAST_OPTIONS, "--out", "s")
    metrics, digits = pd.read_csv("s/sweep.csv"), fx.read("digits")
    assert metrics["n_components"].tolist() == [2, 8]
    assert "pca_error" in output
    train_batch, test_batch = (split.collect() for split in digits.split_rows(0.2, seed=0))
    model = fx.load("s/width-8/model.safetensors")
    assert metrics["error"][1] == pytest.approx(
        model.reconstruction_error(test_batch.values).mean()
    )
    classifier = LogisticRegression(max_iter=500).fit(
        model.transform(train_batch.values), train_batch.labels
    )
    accuracy = classifier.score(model.transform(test_batch.values), test_batch.labels)
    assert metrics["score"][1] == pytest.approx(accuracy, abs=0.02)
    assert (
        f"regression: autoencoder {metrics['score'][1]:.3f}, PCA {metrics['pca_score'][1]:.3f}"
        in output
    )
    sweep_results = fx.sweep(
        fx.DenseAutoencoder(hidden=[16], max_epochs=2, random_state=0), [8, 2], digits
    )
    pd.testing.assert_frame_equal(sweep_results.drop(columns="model"), metrics)
    assert (
        fx.plot.sweep(sweep_results).axes[0].lines[1].get_ydata().tolist()
        == sweep_results["pca_error"].tolist()
    )
    assert "--overwrite" in run_cli(
        "train", "digits", "--n-components", "2,8", "--out", "s", fails=True
    )
    run_cli("train", "--out", "s", "--resume", "--max-epochs", 4)
    assert (pd.read_csv("s/sweep.csv")["error"] < metrics["error"]).all()
    assert Path("s/sweep.png").exists()


def test_custom_modules_load_from_yaml(run_cli, working_directory):
    (working_directory / "own.py").write_text(CUSTOM_MODULE_SOURCE)
    module_references = {"encoder": "own.py:encoder", "decoder": "own.py:Decoder"}
    config = module_references | {
        "data": "digits",
        "loss": "torch.nn:L1Loss",
        "n_components": 5,
        "max_epochs": 2,
    }
    (working_directory / "own.yaml").write_text(yaml.safe_dump(config))
    output = run_cli("train", "--config", "own.yaml", "--out", "a", "--allow-code")
    [result_line] = [line for line in output.splitlines() if "with 5 features" in line]
    assert result_line in run_cli("train", "--config", "a/config.yaml", "--allow-code")
    transform_command = ("transform", "a/model.safetensors", "digits", "--out", "codes.csv")
    assert "--encoder and --decoder" in run_cli(*transform_command, fails=True)
    options = [
        argument
        for name, import_path in module_references.items()
        for argument in (f"--{name}", import_path)
    ]
    run_cli(*transform_command, *options)
    assert pd.read_csv("codes.csv").shape == (1797, 6)
    assert "with 5 features" in run_cli(
        "train", "--config", "own.yaml", "--init", "a", "--allow-code"
    )
    assert "--hidden does not apply" in run_cli(
        "train", "digits", *options, "--hidden", 4, fails=True
    )


@pytest.fixture
def cars(rng, working_directory):
    """Correlated car measurements. In new.csv, row 7 has an outlier and row 11 a missing value."""
    car_sizes = rng.normal(size=300)
    car_sizes[9] = -2
    table = pd.DataFrame(
        {
            "weight": 1500 + 300 * car_sizes,
            "power": 90 + 20 * car_sizes,
            "length": 4 + car_sizes / 3,
        }
    )
    table += rng.normal(size=(300, 3)) * [20, 1, 0.02]
    table["fuel"] = np.where(car_sizes > 0, "diesel", "petrol")
    table.to_csv("cars.csv", index=False)
    table.loc[7, "power"], table.loc[11, "weight"] = 200, np.nan
    table.to_csv("new.csv", index=False)
    return table


def test_fine_tuning_preserves_table_preprocessing(run_cli, cars):
    run_cli("train", "cars.csv", *FAST_OPTIONS, "--masking", 0.1, "--out", "first")
    cars[cars.columns[::-1]].to_csv("more.csv", index=False)
    run_cli(
        "train",
        "more.csv",
        "--init",
        "first",
        "--learning-rate",
        1e-9,
        "--max-epochs",
        1,
        "--out",
        "b",
    )
    initial_model, tuned_model = (fx.load(f"{run}/model.safetensors") for run in ("first", "b"))
    np.testing.assert_allclose(
        tuned_model.transform(cars), initial_model.transform(cars), atol=1e-4
    )
    assert tuned_model[-1].masking == 0.1
    assert not tuned_model[-1].warm_start
    assert "Test error" in run_cli("train", "--out", "b", "--resume", "--max-epochs", 2)
    assert "other hidden" in run_cli(
        "train", "more.csv", "--init", "first", "--hidden", 3, fails=True
    )


def test_clean_option_sets_reconstruction_targets(run_cli, cars):
    pd.read_csv("cars.csv").eval("power = power + 40").to_csv("biased.csv", index=False)
    options = ("--hidden", 32, "--max-epochs", 40, "--out", "run")
    run_cli("train", "biased.csv", "--clean", "cars.csv", *options)
    model, biased_table = fx.load("run/model.safetensors"), pd.read_csv("biased.csv")
    assert model.inverse_transform(model.transform(biased_table))["power"].mean() == pytest.approx(
        90, abs=5
    )
    cars[:50].to_csv("few.csv", index=False)
    assert "same order" in run_cli("train", "biased.csv", "--clean", "few.csv", fails=True)


@pytest.mark.parametrize("method", ["pca", "autoencoder"])
def test_transform_error_identifies_anomalous_row_and_column(method, run_cli, cars):
    if method == "pca":
        run_cli(
            "fit",
            "pca",
            "cars.csv",
            "--standardize",
            "--n-components",
            2,
            "--out",
            "model.safetensors",
        )
    else:
        run_cli("train", "cars.csv", *FAST_OPTIONS, "--n-components", 2, "--out", ".")
    model = fx.load("model.safetensors")
    for output_path in ("out.csv", "out.parquet", "out.npy"):
        run_cli("transform", "model.safetensors", "new.csv", "--error", "--out", output_path)
        output_batch = fx.read(output_path).collect()
        errors = output_batch.ids["reconstruction_error"].astype(float)
        assert output_batch.values.shape == (300, 2)
        assert errors.argmax() == 7
        assert output_batch.ids["odd_columns"][7].startswith("power (")
        np.testing.assert_allclose(errors, model.reconstruction_error(cars), rtol=1e-3, atol=1e-6)
    column_errors = model.column_errors(cars)
    reconstruction = model.inverse_transform(model.transform(cars))
    assert list(column_errors) == list(reconstruction) == list(cars)
    assert (reconstruction.fuel == cars.fuel).mean() > 0.95
    expected = ((reconstruction.power - cars.power) / pd.read_csv("cars.csv").power.std()) ** 2
    np.testing.assert_allclose(column_errors["power"], expected, rtol=0.2, atol=1e-4)


def test_pipeline_reconstruction_error_includes_every_step(digits):
    model = fx.Model.of(fx.PCA(20, whiten=True), fx.DenseAutoencoder(3, hidden=[8], max_epochs=1))
    reconstruction = model.inverse_transform(model.fit_transform(x := digits[0]))
    np.testing.assert_allclose(
        model.reconstruction_error(x), ((reconstruction - x) ** 2).sum(axis=1)
    )
    with pytest.raises(ValueError, match="PCA or an autoencoder"):
        fx.Model.of(fx.LDA().fit(*digits)).reconstruction_error(x)


def test_unknown_config_name_suggests_closest_match(run_cli):
    assert "did you mean 'mnist_dense'" in run_cli("train", "--config", "mnist_dens", fails=True)


def test_config_file_imports_code_only_with_allow_code(run_cli, working_directory):
    (working_directory / "own.py").write_text(
        CUSTOM_MODULE_SOURCE + "open('imported', 'w').close()"
    )
    options = ["--encoder", "own.py:encoder", "--decoder", "own.py:Decoder"]
    run_cli("train", "digits", *options, "--max-epochs", 1, "--out", "theirs")
    (working_directory / "imported").unlink()
    config_yaml = (working_directory / "theirs/config.yaml").read_text()
    (working_directory / "allowing.yaml").write_text(config_yaml + "allow_code: true")
    resume_command = ("train", "--out", "theirs", "--resume")
    for command in (
        resume_command,
        (*resume_command, *options[:2]),
        ("train", "--config", "theirs/config.yaml"),
    ):
        assert "own.py:Decoder): if you trust it, add --allow-code" in run_cli(*command, fails=True)
    assert "unknown key 'allow_code'" in run_cli("train", "--config", "allowing.yaml", fails=True)
    assert not (working_directory / "imported").exists()
    assert "Saved" in run_cli(*resume_command, *options)


def test_truncated_checkpoint_is_reported(run_cli, working_directory):
    run_cli("train", "digits", *FAST_OPTIONS, "--out", "run")
    checkpoint_path = working_directory / "run/checkpoints/last.ckpt"
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[: checkpoint_path.stat().st_size // 2])
    assert "last.ckpt is truncated" in run_cli("train", "--out", "run", "--resume", fails=True)


@pytest.mark.parametrize("finished_count", [0, 1])
def test_interrupted_sweep_overwrite_resumes(finished_count, run_cli, monkeypatch):
    sweep_command = ("train", "digits", "--n-components", "2,3", *FAST_OPTIONS, "--out")
    run_cli(*sweep_command, "old")
    run_cli(*sweep_command, "expected", "--learning-rate", 0.02)
    original_fit, fitted_models = TrainingJob._fit_model, []

    def fit_until_interrupt(*arguments, **keywords):
        if len(fitted_models) == finished_count:
            raise KeyboardInterrupt
        fitted_models.append(original_fit(*arguments, **keywords))
        return fitted_models[-1]

    with monkeypatch.context() as patch:
        patch.setattr(TrainingJob, "_fit_model", fit_until_interrupt)
        run_cli(*sweep_command, "old", "--learning-rate", 0.02, "--overwrite", fails=True)
    run_cli("train", "--out", "old", "--resume")
    pd.testing.assert_frame_equal(pd.read_csv("old/sweep.csv"), pd.read_csv("expected/sweep.csv"))


@pytest.mark.parametrize(("rank", "expected"), [(0, "100% done\n"), (1, "")])
def test_log_records_are_printed_on_rank_zero(rank, expected, run_cli, monkeypatch):
    logger = logging.getLogger("fx")
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.setattr("fx.cli.train.main", lambda _: logger.info("100% done"))
    assert run_cli("train") == expected
    assert not logger.handlers


@pytest.mark.parametrize("code_sizes", ["2", "2,3"])
@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_directory_without_manifest_is_reused(code_sizes, flag, run_cli, working_directory):
    command = ("train", "digits", "--n-components", code_sizes, *FAST_OPTIONS, "--out", "run")
    run_cli(*command)

    def read_manifests():
        manifest_paths = working_directory.rglob(MANIFEST_FILE)
        return {path: set(json.loads(path.read_text())["files"]) for path in manifest_paths}

    manifests = read_manifests()
    for path in manifests:
        path.unlink()
    run_cli(*command, flag)
    assert read_manifests() == manifests


def test_user_model_in_interrupted_run_is_refused(run_cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fx.runs.job._finish_run", lambda *_: Path("interrupted").stat())
        run_cli("train", "digits", *FAST_OPTIONS, "--out", "run", fails=True)
    Path("run/model.safetensors").write_text("user content")
    assert "fx did not write it" in run_cli("train", "--out", "run", "--resume", fails=True)


def test_overwrite_does_not_delete_paths_listed_in_manifest(run_cli, working_directory):
    command = ("train", "digits", *FAST_OPTIONS, "--out", "run")
    run_cli(*command)
    Path("notes.txt").write_text("user content")
    record_files(working_directory / "run", ["../notes.txt"])
    run_cli(*command, "--overwrite")
    assert Path("notes.txt").exists()


def test_factory_without_signature_is_reported(run_cli):
    options = ("--encoder", "torch:relu", "--decoder", "torch.nn:Identity")
    assert "cannot call torch:relu" in run_cli("train", "digits", *options, fails=True)

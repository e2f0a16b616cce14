"""fx overwrites only its own outputs, on request, after the new result is complete."""

import errno
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fx
from fx.autoencoders.training.tensorboard import TensorBoardCallback
from fx.io.outputs import Inputs
from fx.runs.directory import lock_run
from fx.viz import projector

FAST_OPTIONS = ("--hidden", 4, "--max-epochs", 2)


def snapshot_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def input_files(iris, working_directory, run_cli):
    frame = pd.DataFrame(iris[0], columns=list("abcd")).assign(label=np.array(list("xyz"))[iris[1]])
    (working_directory / "shards").mkdir()
    frame.to_csv("all.csv", index=False)
    frame[::2].to_csv("shards/1.csv", index=False), frame[1::2].to_csv("shards/2.csv", index=False)
    frame.to_parquet("mine.parquet"), frame.to_csv("x.rows.csv", index=False)
    np.save("y.npy", iris[0]), frame[["label"]].to_csv("y.rows.csv", index=False)
    (working_directory / "link").symlink_to("shards")
    os.link("shards/1.csv", "hard.csv")
    run_cli("fit", "pca", "all.csv", "--out", "model")
    return frame


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("transform model shards --out shards/1.csv", "is the input too"),
        ("transform model shards/*.csv --out link/2.csv", "is the input too"),
        ("transform model shards --out hard.csv", "is the input too"),
        ("transform model x.rows.csv --out x.npy", "is the input too"),
        ("transform model y.npy --out y.rows.csv", "is the input too"),
        ("update model --data all.csv --out all.csv", "is the input too"),
        ("tsne all.csv --model model --out a.csv --save model", "is the input too"),
        ("transform model shards --out shards/kept.csv", "among the inputs"),
        ("transform model link --out shards/deeper/kept.npy", "among the inputs"),
        ("transform model shards/*.csv --out link/kept.csv", "among the inputs"),
        ("transform model shards/**/*.csv --out shards/a/b/kept.csv", "among the inputs"),
        ("select shards --out shards/chosen", "among the inputs"),
        ("tsne shards --out a.csv --logdir shards/logs", "among the inputs"),
        ("train shards --out shards/run", "among the inputs"),
        ("transform model all.csv --out y.npy", "y.rows.csv exists, and fx did not write it"),
        ("transform model all.csv --out mine.parquet", "fx did not write it"),
        ("fit pca all.csv --out x.rows.csv", "fx did not write it"),
        ("tsne all.csv --out a.npy a.rows.csv", "two outputs"),
    ],
)
def test_overwrite_rejects_inputs_and_user_files(command, message, input_files, run_cli):
    snapshot = snapshot_files()
    assert message in run_cli(*command.split(), "--overwrite", fails=True)
    assert snapshot_files() == snapshot


def test_outputs_disjoint_from_inputs_are_allowed(input_files, run_cli):
    run_cli("transform", "model", "a*.csv", "--out", "out/all.csv")
    run_cli("fit", "pca", "shards", "--out", "shards/model.safetensors")
    run_cli("update", "model", "--n-components", 2, "--out", "model", "--overwrite")
    for _ in range(2):
        run_cli("transform", "model", "all.csv", "--out", "own.npy", "--overwrite")
    assert np.load("own.npy").shape == (150, 2)


def test_concurrently_created_output_is_preserved(input_files, run_cli, monkeypatch):
    def fit_with_concurrent_write(*arguments, original_fit=fx.Model.fitted):
        shutil.copy("model", "second")
        return original_fit(*arguments)

    monkeypatch.setattr(fx.Model, "fitted", fit_with_concurrent_write)
    assert "second exists" in run_cli("fit", "lda", "all.csv", "--out", "second", fails=True)
    assert Path("second").read_bytes() == Path("model").read_bytes()


def test_overwrite_preserves_permissions(input_files, run_cli):
    commands = ["transform model all.csv --out out/a.npy", "select all.csv --out out"]
    commands += ["train all.csv --hidden 4 --max-epochs 1 --out out/run"]
    for command in commands:
        run_cli(*command.split())
    private_paths = [path for path in snapshot_files("out") if "tfevents" not in path.name]
    for path in private_paths:
        path.chmod(0o600)
    for command in commands:
        run_cli(*command.split(), "--overwrite")
    assert {stat.S_IMODE(path.stat().st_mode) for path in private_paths} == {0o600}


@pytest.mark.parametrize(
    "command",
    ["select all.csv --out out", "tsne all.csv --max-iter 9 --out out/a.npy --save out/map"],
)
def test_full_disk_preserves_previous_outputs(command, input_files, run_cli, monkeypatch):
    run_cli(*command.split())
    snapshot, remaining_syncs = snapshot_files("out"), iter(range(3))

    def sync_until_disk_full(_):
        if next(remaining_syncs, None) is None:
            raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "fsync", sync_until_disk_full)
    output = run_cli(*command.split(), "--id", "a", "--overwrite", fails=True)
    assert "cannot write out/m" in output
    assert "No space left" in output
    assert snapshot_files("out") == snapshot


def test_select_does_not_overwrite_user_files(input_files, run_cli, working_directory):
    (working_directory / "report.html").write_text("my own")
    assert "fx did not write it" in run_cli(
        "select", "all.csv", "--out", ".", "--overwrite", fails=True
    )


FILE_SIZE_LIMIT_SCRIPT = """
import os, resource, sys
from fx.cli.main import main

resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
assert main("train digits --max-epochs 1 --out big".split()) == 1  # at the first checkpoint
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
assert main("train digits --max-epochs 1 --out events".split()) == 1
"""


def test_train_on_full_disk_prints_one_line_error(fork_process):
    process = fork_process("-c", FILE_SIZE_LIMIT_SCRIPT)
    output = process.communicate(timeout=90)[0]
    assert process.returncode == 0, output
    assert "Traceback" not in output, output
    assert output.count("fx: error: cannot write") == 2


def test_closed_stdout_does_not_prevent_saving(input_files):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    command = [sys.executable, "-m", "fx", "fit", "pca", "all.csv", "--out", "unseen"]
    assert (
        subprocess.run(
            command, stdout=write_descriptor, stderr=write_descriptor, timeout=60
        ).returncode
        == 0
    )
    os.close(write_descriptor)
    assert fx.load("unseen").transform(input_files).shape == (150, 4)


def test_train_preserves_user_files_in_run_directory(input_files, run_cli, working_directory):
    for relative_path in (
        "train/notes.txt",
        "validation/events.out.tfevents.1.host",
        "checkpoints/a.ckpt",
    ):
        (working_directory / "data" / relative_path).parent.mkdir(parents=True)
        (working_directory / "data" / relative_path).write_text("mine")
    projector.write_projector(working_directory / "data", "photos", np.eye(2), {})
    user_files = {
        path: content for path, content in snapshot_files("data").items() if path.suffix != ".pbtxt"
    }
    run_cli("train", "all.csv", *FAST_OPTIONS, "--out", "data")
    run_cli("train", "all.csv", "--hidden", 4, "--max-epochs", 1, "--out", "data", "--overwrite")
    assert user_files.items() <= snapshot_files("data").items()
    assert [path.name for path in working_directory.glob("data/.*")] == [".fx-manifest.json"]
    assert [entry.tensor_name for entry in projector.read_entries(working_directory / "data")] == [
        "photos",
        "codes",
    ]
    pca_events = EventAccumulator("data/pca").Reload()
    assert (
        len(pca_events.Scalars(*pca_events.Tags()["scalars"])) == 2
    )  # Only the new run's events remain.
    shutil.rmtree("data/train"), shutil.copytree("shards", "data/train")
    assert "among the inputs" in run_cli(
        "train", "data/train", "--out", "data", "--overwrite", fails=True
    )


@pytest.mark.parametrize("flags", [[], ["--resume"], ["--overwrite"]])
@pytest.mark.parametrize("name", ["config.yaml", "model.safetensors", "checkpoints/last.ckpt"])
def test_train_refuses_to_replace_user_files(name, flags, run_cli, working_directory):
    (working_directory / "exp" / name).parent.mkdir(parents=True)
    (working_directory / "exp" / name).write_text("max_epochs: 1")
    assert "fx did not write it" in run_cli("train", "digits", "--out", "exp", *flags, fails=True)
    assert list(snapshot_files().values()) == [b"max_epochs: 1"]


def test_previous_run_is_preserved_until_new_run_completes(
    input_files, run_cli, working_directory, monkeypatch
):
    run_cli("train", "all.csv", *FAST_OPTIONS, "--out", "run")
    snapshot, overwrite_options = snapshot_files("run"), ("--out", "run", "--overwrite")
    np.save("gap.npy", np.full((50, 4), np.nan))
    run_cli("train", "gap.npy", *overwrite_options, fails=True)
    run_cli("train", "all.csv", "--device", "cuda:9", *overwrite_options, fails=True)
    run_cli("train", "all.csv", "--learning-rate", 1e12, *overwrite_options, fails=True)
    assert snapshot_files("run") == snapshot
    with monkeypatch.context() as patch:
        patch.setattr(TensorBoardCallback, "on_train_end", lambda *_: Path("interrupted").stat())
        run_cli(
            "train", "all.csv", *FAST_OPTIONS, "--n-components", 3, *overwrite_options, fails=True
        )
    assert snapshot.items() < snapshot_files("run").items()
    assert "with 3 features" in run_cli("train", "--out", "run", "--resume")
    assert fx.load("run/model.safetensors").transform(input_files).shape == (150, 3)
    shutil.rmtree("run/checkpoints")
    assert "no checkpoint to resume" in run_cli("train", "--out", "run", "--resume", fails=True)


def test_concurrent_runs_use_separate_directories(run_cli, working_directory):
    with lock_run(None, "digits-dense", Inputs(None), overwrite=False, resume=False) as active_run:
        assert "Training in runs/digits-dense-2" in run_cli("train", "digits", *FAST_OPTIONS)
        assert "another fx train" in run_cli(
            "train", "digits", "--out", active_run.path, fails=True
        )

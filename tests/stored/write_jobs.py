"""Write `jobs`: interrupted jobs and command outputs, with e32782b's fx on PYTHONPATH."""

import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from fx.autoencoders.callbacks import Checkpoints

import fx
from fx.cli.main import main
from fx.embedding.journal import Journal

STORED_DIRECTORY = Path(__file__).resolve().parent


def interrupt_after(owner, method_name, call_count):
    """Return a patch that raises KeyboardInterrupt when the method has run `call_count` times."""
    method, calls = getattr(owner, method_name), []

    def call_method(*arguments, **keywords):
        method(*arguments, **keywords)
        calls.append(None)
        if len(calls) == call_count:
            raise KeyboardInterrupt

    return patch.object(owner, method_name, call_method)


def run_command(line):
    assert main(line.split()) == 0


def write_training_run():
    command = "train digits --out run --n-components 2 --hidden 4 --max-epochs 6 --batch-size 32"
    with interrupt_after(Checkpoints, "on_train_epoch_end", 3):
        assert main(command.split()) == 130
    shutil.copytree("run", "completed")
    assert main(["train", "--out", "completed", "--resume"]) == 0
    fx.load("completed/model.safetensors").history_.to_csv("history.csv", index=False)
    shutil.rmtree("completed")
    for path in Path("run").rglob("events.*"):  # The file name contains the host name.
        path.unlink()


def write_embedding_job():
    shutil.copytree(STORED_DIRECTORY / "collections/sentences", "sentences")
    Path("texts.csv").write_text("id,body\n1,red fox\n2,brown hen\n3,red hen\n4,fox jumps\n")
    command = ["embed", "texts.csv", "--weights", "sentences", "--precision", "float32", "--out"]
    assert main([*command, "complete.parquet"]) == 0
    with interrupt_after(Journal, "add", 2):
        assert main([*command, "texts.parquet"]) == 130
    shutil.rmtree("sentences")


def write_table_outputs():
    rng = np.random.default_rng(0)
    size, noise = rng.normal(size=(2, 120)).round(2)
    table = pd.DataFrame({"size": size, "copy": size, "noise": noise, "constant": 1})
    table["similar"] = (size + noise / 50).round(3)
    table["town"] = np.where(size > 1, "x", "y")
    table["price"] = [f"€ {value:.2f}".replace(".", ",") for value in rng.uniform(1, 9, 120)]
    table["label"] = np.where(size + rng.normal(size=120) / 2 > 0, "high", "low")
    table.loc[3, "noise"] = -999
    table.to_csv("table.csv", sep=";", decimal=",", index=False)
    run_command("select table.csv --target label --missing=-999 --out selection")
    run_command("fit pca table.csv --missing=-999 --out pca.safetensors")
    run_command("transform pca.safetensors table.csv --out pca.csv")
    selector = fx.load("selection/model.safetensors")[-1]
    selector.reasons_.to_csv("reasons.csv")
    selector.evidence_.to_csv("evidence.csv")
    Path("selection/report.html").write_text("")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        write_training_run()
        write_embedding_job()
        write_table_outputs()
        shutil.copytree(directory, STORED_DIRECTORY / "jobs")

"""Jobs that commit e32782b left unfinished resume, and its models keep their fitted attributes."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fx

STORED_DIRECTORY = Path(__file__).parent


@pytest.fixture(autouse=True)
def stored_jobs(working_directory):
    shutil.copytree(STORED_DIRECTORY / "jobs", working_directory, dirs_exist_ok=True)


def test_interrupted_training_run_resumes_with_its_history(run_cli):
    run_cli("train", "--out", "run", "--resume")
    history, expected = fx.load("run/model.safetensors").history_, pd.read_csv("history.csv")
    pd.testing.assert_frame_equal(history[:3], expected[:3])
    pd.testing.assert_frame_equal(history, expected, rtol=1e-2)


def test_interrupted_embedding_job_reuses_its_journal(run_cli):
    shutil.copytree(STORED_DIRECTORY / "collections/sentences", "sentences")
    options = ("--weights", "sentences", "--precision", "float32", "--out", "texts.parquet")
    assert "(2 now, 2 before)" in run_cli("embed", "texts.csv", *options)
    actual, expected = (fx.read(f"{name}.parquet").collect() for name in ("texts", "complete"))
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-5)


def test_table_model_keeps_its_recorded_dialect(run_cli):
    run_cli("transform", "pca.safetensors", "table.csv", "--out", "again.csv")
    pd.testing.assert_frame_equal(pd.read_csv("again.csv"), pd.read_csv("pca.csv"), atol=1e-5)


@pytest.mark.parametrize("name", ["reasons", "evidence"])
def test_selector_keeps_its_result_tables(name):
    selector = fx.load("selection/model.safetensors")[-1]
    assert getattr(selector, f"{name}_").to_csv() == Path(f"{name}.csv").read_text("utf-8")

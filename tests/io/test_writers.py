import signal

import numpy as np
import pandas as pd
import pytest

import fx
from fx.core.batch import Batch
from fx.io.writers import SUFFIXES, convert_to_table, write_rows

TEXTS = ["=1+1", "'=a", "@x", "-5", "tab\tand\nline", "007", None, "<script>"]


def make_table(start=0):
    features = np.arange(start, start + 16.0).reshape(8, 2) / 3
    return convert_to_table(Batch(features, ids={"=name": np.array(TEXTS, object)}), ["a", "b"])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_written_rows_round_trip(suffix, working_directory):
    assert write_rows(working_directory / f"a{suffix}", [make_table(), make_table(16)]) == 16
    batch = fx.read(f"a{suffix}", id=["=name"]).collect()
    np.testing.assert_array_equal(batch.values, np.arange(32.0).reshape(16, 2) / 3)
    assert batch.ids["=name"].tolist() == TEXTS * 2


def test_csv_escapes_spreadsheet_formulas(working_directory):
    write_rows(working_directory / "a.csv", [make_table()])
    assert pd.read_csv("a.csv")["'=name"][:4].tolist() == ["'=1+1", "''=a", "'@x", "-5"]


def test_npz_reads_splits_and_rejects_object_arrays(working_directory):
    np.savez(
        "a.npz", x_train=np.eye(3), y_train=[[1], [2], [3]], x_test=np.ones((1, 3)), y_test=[4]
    )
    assert fx.read("a.npz", split="all").collect().labels.tolist() == [1, 2, 3, 4]
    np.savez("b.npz", X=np.array([[{}]]))
    with pytest.raises(ValueError, match=r"b\.npz"):
        fx.read("b.npz")


SIGKILL_SCRIPT = """
import os, pathlib, sys
import pyarrow as pa
from fx.io.writers import SUFFIXES, write_rows

def iter_tables():
    yield pa.table({"id": ["x"] * 10**5, "a": [1.0] * 10**5})
    os.kill(os.getpid(), 9)

for suffix in SUFFIXES:
    if os.fork() == 0:
        write_rows(pathlib.Path("a" + suffix), iter_tables())
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -9
os.kill(os.getpid(), 9)
"""


def test_sigkill_during_write_preserves_existing_files(working_directory, spawn_process):
    for suffix in SUFFIXES:
        write_rows(working_directory / f"a{suffix}", [make_table()])
    snapshot = {path.name: path.read_bytes() for path in working_directory.iterdir()}
    assert spawn_process("-c", SIGKILL_SCRIPT).wait(60) == -signal.SIGKILL
    assert {path.name: path.read_bytes() for path in working_directory.glob("[!.]*")} == snapshot


def test_corrupt_npy_metadata_raises(working_directory):
    np.save(working_directory / "features.npy", np.ones((2, 2)))
    (working_directory / "features.notes.json").write_text("{")
    with pytest.raises(fx.FxError, match=r"features\.notes\.json is not valid JSON"):
        fx.read(working_directory / "features.npy")

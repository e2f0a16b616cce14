import shutil
from pathlib import Path

import pytest

from fx.exceptions import FxError
from fx.io.manifest import MANIFEST_FILE, make_recorded_outputs, record_files
from fx.runtime.files import atomic_transaction, write_text

STORED_JOBS = Path(__file__).parents[1] / "stored/jobs"


def is_file_recorded(directory, name):
    [output] = make_recorded_outputs(directory, [name])
    return output.is_fx_file(output.path)


def test_record_files_merges_with_existing_names(tmp_path):
    record_files(tmp_path, ["a.csv"])
    record_files(tmp_path, ["b/c.csv"])
    assert [is_file_recorded(tmp_path, name) for name in ("a.csv", "b/c.csv", "c.csv")] == [
        True,
        True,
        False,
    ]


def test_failed_transaction_records_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_transaction():
        record_files(tmp_path, ["a.csv"])
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_only_recorded_outputs_are_replaceable(tmp_path):
    record_files(tmp_path, ["a.csv"])
    recorded_output, unrecorded_output = make_recorded_outputs(tmp_path, ["a.csv", "b.csv"])
    for output in (recorded_output, unrecorded_output):
        output.path.write_text("content")
    recorded_output.check_existing_file()
    with pytest.raises(FileExistsError, match="fx did not write it"):
        unrecorded_output.check_existing_file()


def test_replaced_file_is_no_longer_recorded(tmp_path):
    with atomic_transaction():
        write_text(tmp_path / "a.csv", "from fx")
        record_files(tmp_path, ["a.csv"])
    assert is_file_recorded(tmp_path, "a.csv")
    (tmp_path / "a.csv").write_text("from the user")
    assert not is_file_recorded(tmp_path, "a.csv")


@pytest.mark.parametrize("content", ["", "[]", '{"files": 1}'])
def test_invalid_manifest_is_not_replaced(content, tmp_path):
    (tmp_path / MANIFEST_FILE).write_text(content)
    with pytest.raises(FxError, match="is not a valid manifest"):
        record_files(tmp_path, ["a.csv"])


@pytest.mark.parametrize("job_name", ["run", "selection"])
def test_legacy_files_remain_recorded_after_first_manifest_write(job_name, tmp_path):
    directory = shutil.copytree(STORED_JOBS / job_name, tmp_path / job_name)
    relative_paths = [path.relative_to(directory).as_posix() for path in directory.rglob("*.*")]
    record_files(directory, ["a.csv"])
    assert [
        relative_path
        for relative_path in relative_paths
        if not is_file_recorded(directory, relative_path)
    ] == []


@pytest.mark.parametrize("name", ["config.yaml", "model.safetensors"])
def test_legacy_checkpoint_does_not_imply_user_files(name, tmp_path):
    directory = shutil.copytree(STORED_JOBS / "run", tmp_path / "run")
    (directory / name).write_text("max_epochs: 1")
    assert not is_file_recorded(directory, name)


@pytest.mark.parametrize(
    ("marker_name", "content", "implied_name"),
    [
        ("map.html", "<html><title>Inspection of photos</title>", "outliers.csv"),
        ("sweep.yaml", "# The options of a sweep by fx train.\ndata: digits", "sweep.csv"),
    ],
)
def test_legacy_marker_implies_unmarked_files(marker_name, content, implied_name, tmp_path):
    (tmp_path / marker_name).write_text("user content")
    assert not is_file_recorded(tmp_path, implied_name)
    (tmp_path / marker_name).write_text(content)
    assert is_file_recorded(tmp_path, implied_name)

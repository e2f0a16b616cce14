"""The columns that accompany items: their types, and the options that name them."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import fx
from fx.io.archives.archive_set import conform_table
from fx.io.item_tables import restore_type
from fx.io.tables.cells import cast_to_string
from fx.onnx_export import _load_model_file

pytestmark = pytest.mark.usefixtures("working_directory")

LABELS = ["a", "b"] * 2
EMAILS = [f"{index}@example.org" for index in range(4)]


def encode_clips():
    buffers = [io.BytesIO() for _ in LABELS]
    for index, buffer in enumerate(buffers):
        soundfile.write(buffer, np.sin(np.arange(800) / (index + 2)) / 2, 16000, format="WAV")
    return [buffer.getvalue() for buffer in buffers]


def write_collection(layout, row_count=4):
    """Write `row_count` clips with the columns `label` and `Email`, and return their path."""
    clips, names = encode_clips()[:row_count], [f"{index}.wav" for index in range(row_count)]
    frame = pd.DataFrame({"label": LABELS, "Email": EMAILS})[:row_count]
    if layout == "parquet":
        frame.assign(audio=clips).to_parquet("clips.parquet")
        return "clips.parquet"
    if layout == "tar":
        with tarfile.open("clips.tar", "w") as archive:
            for index, record in enumerate(frame.to_dict("records")):
                for suffix, content in ("wav", clips[index]), ("json", json.dumps(record).encode()):
                    member = tarfile.TarInfo(f"{index}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
        return "clips.tar"
    Path("clips").mkdir(exist_ok=True)
    for path in Path("clips").iterdir():
        path.unlink()
    for name, content in zip(names, clips, strict=True):
        Path("clips", name).write_bytes(content)
    frame.assign(file_name=names).to_csv("clips/metadata.csv", index=False)
    return "clips"


@pytest.mark.parametrize("layout", ["parquet", "tar", "directory"])
def test_drop_removes_column_from_current_and_retained_rows(layout):
    assert "Email" in fx.embed_dataset(write_collection(layout), "out.parquet").rows
    rows = fx.embed_dataset(write_collection(layout, 3), "out.parquet", drop="email").rows
    assert list(rows) == ["path", "label"]
    assert rows["label"].tolist() == LABELS


@pytest.mark.parametrize("layout", ["parquet", "tar", "directory"])
def test_drop_removes_label_and_reports_unknown_column(layout):
    path = write_collection(layout)
    assert fx.embed_dataset(path, drop="label").rows["label"].isna().all()
    message = "no column 'Emial'.*did you mean 'Email'"
    with (
        pytest.warns(UserWarning, match=message)
        if layout == "tar"
        else pytest.raises(fx.FxError, match=message)
    ):
        fx.embed_dataset(path, drop="Emial")


def test_directory_rejects_unknown_target():
    Path(write_collection("directory"), "metadata.csv").unlink()
    with pytest.raises(fx.FxError, match="clips has no column 'age'"):
        fx.embed_dataset("clips", target="age")


def test_files_in_memory_accept_label_array():
    for data in encode_clips(), pd.DataFrame({"audio": encode_clips()}):
        assert fx.embed_dataset(data, target=LABELS).rows["label"].tolist() == LABELS


def test_string_view_columns_are_kept():
    views = pa.array(EMAILS, pa.string_view())
    columns = {
        "email": views,
        "category": pa.DictionaryArray.from_arrays([0, 1, 0, 1], views),
        "tags": pa.array([[email] for email in EMAILS], pa.large_list(views.type)),
        "record": pa.StructArray.from_arrays([views], ["email"]),
    }
    fx.embed_dataset(pa.table({"audio": encode_clips()} | columns), "out.parquet")
    output = pq.read_table("out.parquet")
    for name, column in columns.items():
        assert output[name].to_pylist() == column.to_pylist()


@pytest.mark.parametrize("dtype", [pa.duration("ms"), pa.time64("us")])
def test_durations_and_times_are_restored(dtype):
    column = pa.array([1, None, 5000], dtype)
    assert restore_type(cast_to_string(column), dtype) == column


def test_quantity_target_keeps_all_digits():
    values = [0.1 + 0.2, 1 / 3, 2.0, 1e-7]
    paths = sorted(map(str, Path(write_collection("directory")).glob("*.wav")))
    frame = pd.DataFrame({"path": paths, "weight": values})
    assert fx.embed_dataset(frame, target="weight").rows["label"].tolist() == values


def test_model_embeds_files_instead_of_using_unrecorded_embeddings(run_cli):
    dataset = fx.embed_dataset(write_collection("parquet"), "out.parquet")
    run_cli("fit", "pca", "out.parquet", "--n-components", 1, "--out", "pca.safetensors")
    embeddings = list(np.zeros_like(dataset.embeddings))
    pd.DataFrame({"audio": encode_clips(), "embedding": embeddings}).to_parquet("other.parquet")
    run_cli("transform", "pca.safetensors", "other.parquet", "--out", "features.npy")
    expected = fx.load("pca.safetensors").transform(dataset.embeddings)
    np.testing.assert_allclose(np.load("features.npy"), expected, atol=1e-3)


def test_export_loads_embedder_of_parts_and_batches():
    path, embedder = write_collection("parquet"), fx.MFCC(deltas=1)
    fx.embed_dataset(path, "parts", shard="0/1", model=embedder)
    pq.write_table(fx.BatchEmbedder(embedder, "audio")(pq.read_table(path)), "batch.parquet")
    for name in "parts", "batch.parquet":
        assert _load_model_file(Path(name)).deltas == 1


def test_large_integers_conform_to_float_column():
    table = conform_table(pa.table({"value": [2**60 + 1]}), pa.schema({"value": pa.float64()}))
    assert table["value"].to_pylist() == [2.0**60]


@pytest.mark.parametrize("layout", ["tar", "directory"])
def test_run_without_readable_items_leaves_no_checkpoint(layout):
    path = write_collection(layout)
    for clip_path in Path("clips").glob("*.wav"):
        clip_path.write_bytes(b"invalid")
    with pytest.raises(fx.FxError, match="none of the sounds"):
        fx.embed_dataset(path, "out.parquet", audio="flac", deltas=1)
    assert len(fx.embed_dataset(write_collection(layout), "out.parquet").rows) == len(LABELS)

"""`BatchEmbedder`, and the commands on the files that a framework writes from its batches."""

import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray_cluster
from packing import make_embedder
from PIL import Image

import fx

BATCH_CONVERTERS = {
    "arrow": lambda table: table,
    "record_batch": lambda table: table.to_batches()[0],
    "pandas": lambda table: table.to_pandas(),
    "numpy": lambda table: {name: table[name].to_numpy() for name in table.column_names},
}


@pytest.fixture
def paths(make_image_files):
    return make_image_files(12)


@pytest.fixture
def photos(paths):
    """A table as Ray's `read_binary_files` returns it, with labels. Rows 2 and 9 are bad."""
    contents = [path.read_bytes() for path in paths]
    contents[2], contents[9] = b"not an image", contents[9][:90]
    labels = [path.parent.name for path in paths]
    return pa.table({"bytes": contents, "path": [*map(str, paths)], "label": labels})


@pytest.fixture(scope="module")
def timm_embedder(make_timm_model):
    return fx.ImageEmbedder(make_timm_model("convnext_atto"), image_size=32, precision="float32")


def get_matrix(batch):
    return np.array([row.as_py() if hasattr(row, "as_py") else row for row in batch["embedding"]])


def embed_table(table, embedder=None, column="bytes"):
    return fx.BatchEmbedder(embedder or make_embedder(), column)(table)


def write_files(*tables):
    """Write a file for each table, without schema metadata."""
    Path("out").mkdir(exist_ok=True)
    for index, table in enumerate(tables):
        pq.write_table(table, f"out/{index}.parquet", row_group_size=4)
    return "out"


def edit_settings(table, old, new):
    cells = [cell.replace(old, new) for cell in table["embedding_settings"].to_pylist()]
    return table.drop_columns("embedding_settings").append_column("embedding_settings", [cells])


@pytest.mark.parametrize("batch_format", BATCH_CONVERTERS)
@pytest.mark.parametrize("cell_format", ["bytes", "path", "struct", "path_struct"])
def test_images_match_transform(paths, batch_format, cell_format):
    convert_path = {
        "bytes": Path.read_bytes,
        "path": str,
        "struct": lambda path: {"bytes": path.read_bytes(), "path": path.name},
        "path_struct": lambda path: {"bytes": None, "path": str(path)},
    }[cell_format]
    batch = BATCH_CONVERTERS[batch_format](pa.table({"image": [*map(convert_path, paths)]}))
    result = embed_table(batch, column="image")
    assert type(result) is type(batch)
    np.testing.assert_allclose(get_matrix(result), make_embedder().transform(paths), atol=1e-5)


def test_decoded_images_match_transform(rng):
    images = rng.integers(0, 256, (3, 20, 20, 3), np.uint8)
    result = embed_table({"image": images}, column="image")
    np.testing.assert_allclose(result["embedding"], make_embedder().transform(images), atol=1e-5)


def test_sounds_match_transform(make_audio_files, tmp_path):
    paths = make_audio_files(tmp_path, 3)
    cells = [paths[0].read_bytes(), str(paths[1]), {"bytes": paths[2].read_bytes()}, b"noise"]
    result = embed_table({"audio": cells}, fx.MFCC(), "audio")
    np.testing.assert_allclose(result["embedding"][:3], fx.MFCC().transform(paths), atol=1e-4)
    assert [*map(bool, result["embedding_error"])] == [False, False, False, True]


def test_texts_match_transform(text_model, tmp_path):
    embedder, texts = fx.TextEmbedder(text_model, precision="float32"), ["a", "red fox", "hen", "b"]
    (path := tmp_path / "hen.txt").write_text("hen")
    result = embed_table({"body": ["a", b"red fox", path, {"bytes": b"b"}]}, embedder, "body")
    np.testing.assert_allclose(result["embedding"], embedder.transform(texts), atol=1e-5)
    assert result["body"].tolist() == texts


def test_features_do_not_depend_on_batches(paths, timm_embedder, rng):
    embed_batch, paths = fx.BatchEmbedder(timm_embedder, "path"), np.array(paths * 3)
    parts = np.split(order := rng.permutation(len(paths)), [1, 3])
    actual = np.concatenate([embed_batch({"path": paths[part]})["embedding"] for part in parts])
    np.testing.assert_array_equal(actual, embed_batch({"path": paths})["embedding"][order])


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        (b"", "the file is empty"),
        (None, "the cell is empty"),
        (np.nan, "the cell is empty"),
        ({"bytes": None, "path": None}, "the cell is empty"),
        ({"bytes": None, "path": 3}, "the cell is empty"),
        ("missing.png", "No such file"),
        ("memory://photos/a.png", "only a URL"),
        (7, "of type int"),
        (np.zeros((2, 2, 9), np.uint8), "shape (2, 2, 9)"),
    ],
)
def test_bad_item_is_reported(paths, cell, reason):
    result = embed_table({"bytes": [paths[0], cell, paths[1]]})
    assert reason in result["embedding_error"][1]
    assert [*map(bool, result["embedding_error"])] == [False, True, False]
    assert np.isnan(result["embedding"]).any(axis=1).tolist() == [False, True, False]


def test_16_bit_image_needs_pixel_range(rng):
    Image.fromarray(rng.integers(0, 4096, (20, 20), np.uint16)).save(file := io.BytesIO(), "PNG")
    batch = {"bytes": [file.getvalue()]}
    assert "pixel_range" in embed_table(batch)["embedding_error"][0]
    embedder = fx.ImageEmbedder(make_embedder().weights, image_size=16, pixel_range=(0, 4095))
    assert embed_table(batch, embedder)["embedding_error"][0] == ""


def test_other_columns_keep_their_types(paths):
    columns = {
        "count": pd.array([2**62 + 1, None], "Int64"),
        "kind": pd.Categorical(["x", "y"]),
        "time": pd.to_datetime(["2020-01-01", None], utc=True),
    }
    frame = pd.DataFrame(columns | {"bytes": [paths[0].read_bytes(), None]}, index=[7, 7])
    pd.testing.assert_frame_equal(embed_table(frame)[[*columns]], frame[[*columns]])
    table = pa.Table.from_pandas(frame, preserve_index=False)
    assert embed_table(table).select([*columns]).equals(table.select([*columns]))


def test_existing_embedding_column_is_renamed(photos):
    result = embed_table(photos.append_column("embedding", photos["label"]))
    assert result["embedding_in_table"] == photos["label"]


def test_schema_does_not_depend_on_rows(photos):
    schemas = {embed_table(batch).schema for batch in (photos, photos[:0], photos[2:3])}
    assert len(schemas) == 1


def test_copies_in_one_process_load_weights_once(text_model, monkeypatch):
    loaded_embedders, load_state = [], fx.TextEmbedder._load_state
    monkeypatch.setattr(
        fx.TextEmbedder, "_load_state", lambda *a: loaded_embedders.append(load_state(*a))
    )
    content = pickle.dumps(fx.BatchEmbedder(fx.TextEmbedder(text_model), "body"))
    assert not loaded_embedders
    for _ in range(3):
        pickle.loads(content)({"body": ["red fox"]})
    assert len(loaded_embedders) == 1


@pytest.mark.parametrize(
    ("batch", "message"),
    [({"image": []}, "bytes"), ([b"a"], "got a list"), ({"bytes": b"a"}, "one row")],
)
def test_invalid_batch_raises(batch, message):
    with pytest.raises(fx.FxError, match=message):
        embed_table(batch)


@pytest.mark.parametrize("vector_type", [None, pa.list_(pa.float32()), "tensor"])
def test_reader_omits_bad_items_with_warning(photos, paths, vector_type):
    table = embed_table(photos)
    column = table["embedding"].combine_chunks()
    if vector_type == "tensor":
        column = pa.FixedShapeTensorArray.from_numpy_ndarray(get_matrix(table).astype("f4"))
    elif vector_type:
        column = column.cast(vector_type)
    table = table.drop_columns("embedding").append_column("embedding", column)
    directory = write_files(table[2:3], table[:2], table[3:])
    with pytest.warns(UserWarning, match=r"left out 2 of 12 rows .*002\.png: "):
        source = fx.read(directory)
    batch, good_paths = source.collect(), np.delete(paths, [2, 9]).tolist()
    assert source.row_count == 10
    assert [*batch.ids] == ["path", "label"]
    assert batch.ids["path"].tolist() == [*map(str, good_paths)]
    np.testing.assert_allclose(batch.values, make_embedder().transform(good_paths), atol=1e-5)


@pytest.mark.parametrize("is_one_file", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"precision": "float32"}', '"precision": "float16"}', "differ in their precision"),
        ('"normalize": false', '"normalize": true', "differ in normalize"),
        ('"batch_format": 1', '"batch_format": 2', "upgrade fx"),
        ("{", "", "not from fx.BatchEmbedder"),
    ],
)
def test_other_settings_are_refused(photos, is_one_file, old, new, message):
    table = embed_table(photos[:2])
    tables = [table, edit_settings(table, old, new)]
    with pytest.raises(fx.FxError, match=message):
        fx.read(write_files(*[pa.concat_tables(tables)] if is_one_file else tables))


@pytest.mark.filterwarnings("ignore:left out")
def test_commands_accept_image_output(photos, paths, timm_embedder, run_cli):
    table = embed_table(photos, timm_embedder)
    write_files(table[:5], table[5:])
    run_cli("fit", "lda", "out", "--out", "lda.safetensors")
    run_cli("transform", "lda.safetensors", "out", "--out", "features.parquet")
    assert pq.read_metadata("features.parquet").num_rows == 10
    run_cli("inspect", "out", "--out", "report")
    Path("new.png").write_bytes(paths[4].read_bytes())
    similar = fx.find_similar("out", "new.png", k=1, out="sheet.png")
    assert similar.table["path"].tolist() == [str(paths[4])]


def test_text_output_is_searchable_by_new_text(text_model, working_directory):
    batch = pa.table({"body": ["red fox", " ", "brown hen"], "stars": [1, 2, 3]})
    write_files(embed_table(batch, fx.TextEmbedder(text_model), "body"))
    with pytest.warns(UserWarning, match="1 of 3 rows .*row 1: the text is empty"):
        assert fx.find_similar("out", "brown  hen", k=1).table["stars"].tolist() == ["3"]


def test_frame_output_is_accepted_in_memory(photos):
    with pytest.warns(UserWarning, match="left out 2 of 12 rows"):
        similar = fx.find_similar(embed_table(photos.to_pandas()), 0, k=20)
    assert len(similar.table) == 9


def test_embed_does_not_add_to_batch_output(photos):
    write_files(embed_table(photos))
    with pytest.raises(FileExistsError, match="did not write it"):
        fx.embed_dataset("photos", "out/0.parquet", model=make_embedder())


def test_ray_cluster_writes_each_row_once_after_worker_dies(
    make_image_files, weights, working_directory
):
    if requirement := ray_cluster.find_missing_requirement():
        pytest.skip(f"needs {requirement}")
    make_image_files(48)[5].write_bytes(b"not an image")
    embedder = fx.ResNet50Embedder(weights, layer="layer1", precision="float32").fit()
    fx.save(embedder, model_path := working_directory / "model.safetensors")
    process_ids, addresses = ray_cluster.run_cluster(working_directory, "photos", model_path, 2)
    assert Path("killed").exists()
    assert len(set(process_ids)) >= ray_cluster.WORKER_COUNT
    assert {address.is_loopback for address in addresses} == {True}
    with pytest.warns(UserWarning, match="left out 1 of 48 rows"):
        batch = fx.read("embeddings").collect()
    expected = fx.embed_dataset("photos", model=model_path)
    order = batch.ids["path"].argsort()
    expected_paths = [str(working_directory / "photos" / path) for path in expected.rows["path"]]
    assert batch.ids["path"][order].tolist() == expected_paths
    np.testing.assert_array_equal(batch.values.to_numpy()[order], expected.embeddings)

"""Archives, metadata tables and documents, against the directory that they were made from."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from packing import embed_images, make_embedder, make_hub_table, write_tar
from PIL import Image
from pyarrow import feather

import fx
from fx.io.archives import columns, members


@pytest.fixture
def files(make_image_files):
    return {path.relative_to(path.parents[1]).as_posix(): path for path in make_image_files(6)}


def pack_files(files, name):
    """Write `files` in the format of `name`, in sorted order, and return the data to pass."""
    contents = {key: files[key].read_bytes() for key in sorted(files)}
    labels = [key[0] for key in contents]
    if name.endswith(".zip"):
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            for key in reversed(contents):
                archive.writestr(f"photos/{key}", contents[key])
            archive.writestr("__MACOSX/photos/._a.png", b"junk")
    elif ".tar" in name:
        write_tar(name, {f"./{key}": content for key, content in contents.items()})
    elif name == "hub.parquet":
        pq.write_table(make_hub_table(contents.values(), labels), name, row_group_size=4)
    elif name == "hub.arrow":
        table = make_hub_table(contents.values(), labels)
        with pa.ipc.new_stream(name, table.schema) as writer:
            writer.write_table(table)
    else:
        frame = pd.DataFrame({"photo": list(contents.values()), "label": labels})
        if name != "binary.parquet":
            return frame if name == "pandas" else polars.from_pandas(frame)
        frame.to_parquet(name)
    return name


FILE_NAMES = ["x.tar", "x.tar.gz", "x.zip", "hub.parquet", "hub.arrow", "binary.parquet"]


@pytest.mark.parametrize("name", [*FILE_NAMES, "pandas", "polars"])
def test_archive_gives_features_and_labels_of_directory(name, files):
    expected, actual = embed_images("photos"), embed_images(pack_files(files, name))
    np.testing.assert_allclose(actual.embeddings, expected.embeddings, atol=1e-6)
    assert actual.rows["label"].tolist() == list("aaabbb")


@pytest.mark.parametrize("name", FILE_NAMES)
def test_read_gives_pixels_of_directory(name, files):
    actual = fx.read(pack_files(files, name)).collect()
    np.testing.assert_array_equal(actual.values, fx.read("photos").collect().values)


@pytest.mark.parametrize("name", FILE_NAMES)
def test_output_gives_thumbnails_in_any_order(name, files):
    embed_images("photos", "expected.parquet")
    embed_images(pack_files(files, name), "actual.parquet")
    expected, actual = (
        fx.find_similar(f"{stem}.parquet", 4)._collection.load_thumbnails(32, [5, 0, 3, 1])
        for stem in ("expected", "actual")
    )
    assert [image.tolist() for image in actual] == [image.tolist() for image in expected]


@pytest.mark.parametrize("name", ["x.tar", "pandas"])
def test_embedder_transforms_archive(name, files):
    actual = make_embedder().transform(pack_files(files, name))
    np.testing.assert_array_equal(actual, make_embedder().transform("photos"))


def test_hub_dataset_keeps_selection_and_class_names(files):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset(pq.read_table(pack_files(files, "hub.parquet"))).select([4, 0])
    actual = embed_images(dataset)
    np.testing.assert_allclose(
        actual.embeddings, embed_images("photos").embeddings[[4, 0]], atol=1e-6
    )
    assert actual.rows["label"].tolist() == ["b", "a"]


@pytest.mark.parametrize("name", ["x.tar", "binary.parquet"])
def test_sounds_give_features_of_directory(name, make_audio_files, working_directory):
    paths = make_audio_files(working_directory / "speech", 4)
    data = pack_files({f"{path.parent.name}/{path.name}": path for path in paths}, name)
    actual = fx.embed_dataset(data, "out.parquet").embeddings
    np.testing.assert_array_equal(actual, fx.MFCC().transform("speech"))
    assert fx.find_similar("out.parquet", 0)._collection.files is None


def test_webdataset_siblings_become_typed_columns(files):
    image = files["a/000.png"].read_bytes()
    record = {"width": 7, "score": 0.5, "tags": ["x"], "exif": {"iso": 1}}
    sample = {
        "0.png": image,
        "0.cls": b"3\n",
        "0.txt": "é".encode(),
        "0.json": json.dumps(record).encode(),
    }
    write_tar("x.tar", sample | {"1.cls": b"4", "1.png": image})
    embed_images("x.tar", "out.parquet")
    table = pq.read_table("out.parquet").drop_columns(["embedding", "fingerprint"])
    expected = {"path": "x.tar/0.png", "label": 3, "txt": "é", **record, "exif": '{"iso": 1}'}
    assert table.to_pylist() == [
        expected,
        dict.fromkeys(expected) | {"path": "x.tar/1.png", "label": 4},
    ]
    assert fx.read("out.parquet").schema.target.kind == "classes"


def test_target_names_a_json_key(files):
    image = files["a/000.png"].read_bytes()
    write_tar("x.tar", {"0.png": image, "0.cls": b"3", "0.json": b'{"price": 1.5}'})
    embed_images("x.tar", "out.parquet", target="price")
    assert fx.read("out.parquet").collect().labels.tolist() == [1.5]


def test_shards_of_one_class_keep_their_labels(files, working_directory):
    for label in "ab":
        write_tar(
            f"shards/{label}{label}.tar",
            {k: v.read_bytes() for k, v in files.items() if k[0] == label},
        )
    assert embed_images("shards").rows["label"].tolist() == list("aaabbb")


def test_shard_names_give_splits(files):
    Path("data").mkdir()
    pack_files(files, "hub.parquet")
    pq.write_table(pq.read_table("hub.parquet")[:4], "data/train-00000-of-00001.parquet")
    pq.write_table(pq.read_table("hub.parquet")[4:], "data/test-00000-of-00001.parquet")
    assert len(fx.read("data", split="train").collect()) == 4


def test_range_names_shards_and_reports_a_missing_one(files):
    for index in (8, 10, 11):
        write_tar(f"s-{index:02}.tar", {"0.png": files["a/000.png"].read_bytes()})
    result = embed_images("s-{08..10}.tar")
    assert result.rows["path"].tolist() == ["s-08.tar/0.png", "s-10.tar/0.png"]
    assert result.skipped["path"].tolist() == ["s-09.tar"]


@pytest.mark.parametrize("name", ["x.tar", "x.tar.gz"])
def test_tar_cut_anywhere_is_named_and_keeps_complete_items(name, files, rng):
    content = Path(pack_files(files, name)).read_bytes()
    expected = embed_images(name).embeddings
    write_tar("shards/good.tar", {"0.png": files["a/000.png"].read_bytes()})
    with tarfile.open(name) as archive:
        boundary = archive.getmembers()[3].offset
    last_byte = len(content.rstrip(b"\0")) if name == "x.tar" else len(content) - 1
    for size in [0, min(boundary, last_byte), *rng.integers(1, last_byte, 5)]:
        Path("shards", name).write_bytes(content[:size])
        result = embed_images("shards")
        assert f"Damaged, so items may be missing: {name}" in str(result)
        np.testing.assert_array_equal(result.embeddings[1:], expected[: len(result.rows) - 1])


def test_tar_continues_after_corrupt_header(files):
    content = bytearray(Path(pack_files(files, "x.tar")).read_bytes())
    with tarfile.open("x.tar") as archive:
        content[archive.getmembers()[2].offset + 3] ^= 1
    Path("x.tar").write_bytes(content)
    result = embed_images("x.tar")
    assert len(result.rows) == 5
    assert "corrupt header" in result.skipped["reason"].item()


@pytest.mark.parametrize("name", ["x.zip", "hub.parquet"])
def test_damaged_shard_is_named_and_others_are_kept(name, files):
    content, suffix = Path(pack_files(files, name)).read_bytes(), Path(name).suffix
    Path("shards").mkdir()
    Path(f"shards/0{suffix}").write_bytes(content[:-200])
    Path(f"shards/1{suffix}").write_bytes(content)
    result = embed_images("shards")
    assert len(result.rows) == 6
    assert result.skipped["path"].tolist() == [f"0{suffix}"]
    with pytest.raises(fx.FxError, match=f"0{suffix}.*damaged"):
        embed_images("shards", strict=True)


def test_unusual_members_are_listed_and_nothing_is_unpacked(files, working_directory):
    image = files["a/000.png"].read_bytes()
    Path("data").mkdir()
    write_tar(
        "data/x.tar", {"../up.png": image, "/root.png": image, "bad.png": b"x", "clip.mp4": b"x"}
    )
    with tarfile.open("data/x.tar", "a") as archive:
        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(files["a/000.png"])
        archive.addfile(link)
        archive.add(files["b/001.png"], "root.png")
    files_before = set(working_directory.rglob("*"))
    result = embed_images("data/x.tar")
    assert result.rows["path"].tolist() == ["x.tar/../up.png", "x.tar/root.png"]
    skipped_names = {"x.tar/bad.png", "x.tar/clip.mp4", "x.tar/link.png", "x.tar/root.png"}
    assert set(result.skipped["path"]) == skipped_names
    assert set(working_directory.rglob("*")) == files_before


@pytest.mark.parametrize("name", ["x.tar", "x.zip", "hub.parquet"])
def test_member_above_limit_is_skipped(name, files, monkeypatch):
    for module in (members, columns):
        monkeypatch.setattr(module, "MAX_MEMBER_BYTES", 100_000)
    files["a/002.png"].write_bytes(files["a/002.png"].read_bytes() + bytes(100_000))
    result = embed_images(pack_files(files, name))
    assert len(result.rows) == 5
    assert "the limit is" in result.skipped["reason"].item()


def test_compressed_tar_stops_at_member_above_limit(files, monkeypatch):
    monkeypatch.setattr(members, "MAX_MEMBER_BYTES", 100_000)
    files["a/002.png"].write_bytes(bytes(200_000))
    assert (
        "reading stopped at a/002.png"
        in embed_images(pack_files(files, "x.tar.gz")).skipped["reason"].iloc[-1]
    )


@pytest.mark.parametrize("kind", ["list", "parquet", "struct", "arrow"])
def test_column_of_files_needs_no_other_column(kind, files):
    data = contents = [files[name].read_bytes() for name in sorted(files)]
    if kind != "list":
        cells = [{"bytes": content} for content in contents] if kind == "struct" else contents
        write_table = feather.write_feather if kind == "arrow" else pq.write_table
        write_table(pa.table({"x": cells}), data := "x.arrow" if kind == "arrow" else "x.parquet")
    expected = embed_images("photos").embeddings
    np.testing.assert_allclose(embed_images(data).embeddings, expected, atol=1e-6)


def test_two_file_columns_need_an_option(files):
    frame = pack_files(files, "pandas")
    frame["mask"] = frame["photo"][::-1].tolist()
    with pytest.raises(fx.FxError, match="--image or --audio"):
        embed_images(frame)
    expected = embed_images(frame, image="photo").embeddings[::-1]
    np.testing.assert_array_equal(embed_images(frame, image="mask").embeddings, expected)


def test_struct_without_bytes_reads_local_file_and_no_url(files):
    cells = [{"bytes": None, "path": "photos/a/000.png"}, {"bytes": None, "path": "s3://b/x.png"}]
    dtype = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    pq.write_table(pa.table({"image": pa.array(cells, dtype)}), "x.parquet")
    result = embed_images("x.parquet")
    assert result.rows["file_name"].tolist() == ["photos/a/000.png"]
    assert "URL" in result.skipped["reason"].item()


def test_high_bit_depth_images_share_the_range_of_all_shards(working_directory):
    Path("photos").mkdir()
    for index, level in enumerate((900, 4000)):
        buffer = io.BytesIO()
        Image.fromarray(np.full((16, 16), level, np.uint16)).save(buffer, "PNG")
        Path(f"photos/{index}.png").write_bytes(buffer.getvalue())
        write_tar(f"shards/{index}.tar", {"0.png": buffer.getvalue()})
    expected = embed_images("photos").embeddings
    np.testing.assert_allclose(embed_images("shards").embeddings, expected, atol=1e-6)
    np.testing.assert_allclose(
        embed_images("shards", "a", shard="0/2").embeddings, expected[:1], atol=1e-6
    )


@pytest.mark.parametrize("is_zipped", [False, True])
def test_metadata_table_adds_typed_columns(is_zipped, files):
    records = [{"file_name": "b/001.png", "label": "dog", "age": 3}, {"file_name": "gone.png"}]
    Path("photos/metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    files["metadata.jsonl"] = Path("photos/metadata.jsonl")
    result = embed_images(pack_files(files, "x.zip") if is_zipped else "photos", "out.parquet")
    assert pq.read_table("out.parquet")["age"].to_pylist() == [None, None, None, 3, None, None]
    assert result.rows["label"][3] == "dog"
    assert result.skipped["path"].item().endswith("gone.png")


def test_metadata_tables_are_relative_to_their_directory(files):
    Path("photos/a/metadata.csv").write_text("File_Name;price\n000.png;1,5\n002.png;2,5\n")
    embed_images("photos", "out.parquet", target="price")
    np.testing.assert_array_equal(fx.read("out.parquet").collect().labels[:3], [1.5, 2.5, np.nan])


def test_metadata_label_matches_any_letter_case(files):
    Path("photos/metadata.csv").write_text("FILE_NAME,LABEL\na/000.png,cat\n")
    assert embed_images("photos").rows["label"][0] == "cat"


def test_zip_of_a_table_is_read_as_that_table(working_directory):
    with zipfile.ZipFile("x.zip", "w") as archive:
        archive.writestr("data/table.csv", "a,b\n1.5,2\n3.5,4\n")
        archive.writestr("data/README.txt", "About this table")
    with pytest.warns(match="README.txt"):
        assert fx.read("x.zip").collect().values.to_numpy().tolist() == [[1.5, 2], [3.5, 4]]


def test_backup_archive_beside_table_is_not_the_data(working_directory):
    write_tar("data/backup.tar", {"0.txt": b"text"})
    Path("data/table.csv").write_text("a,b\n1.5,2\n3.5,4\n")
    with pytest.warns(match="backup.tar"):
        assert fx.read("data").schema.is_table


@pytest.fixture
def documents(working_directory):
    texts = {
        "news/a.txt": "Rain falls\nall day",
        "news/b.md": "Café opens",
        "sport/c.txt": "A goal",
    }
    for name, text in texts.items():
        Path("docs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("docs", name).write_text(text, "utf-16" if "b." in name else "utf-8", newline="\r\n")
    return texts


@pytest.mark.parametrize("data", ["docs", "docs/*/*", "x.zip", "x.tar"])
def test_each_document_is_one_text(data, documents, text_model):
    if data.startswith("x."):
        pack_files({name: Path("docs", name) for name in documents}, data)
    result = fx.embed_dataset(data, weights=text_model)
    expected = fx.TextEmbedder(text_model).transform(list(documents.values()))
    np.testing.assert_allclose(result.embeddings, expected, atol=1e-5)
    assert result.rows["label"].tolist() == ["news", "news", "sport"]
    assert fx.read(data).collect().values["text"].tolist() == list(documents.values())


def test_edited_document_replaces_its_row(documents, text_model):
    fx.embed_dataset("docs", "out.parquet", weights=text_model)
    Path("docs/news/a.txt").write_text("Sun")
    Path("docs/news/binary.txt").write_bytes(b"ascii\0\0\0")
    result = fx.embed_dataset("docs", "out.parquet", weights=text_model)
    assert "3 embedded (1 now, 2 before), 1 skipped" in str(result)
    assert result.rows["text"].tolist() == ["Sun", "Café opens", "A goal"]


def test_text_option_embeds_captions(files, text_model):
    write_tar("x.tar", {"0.png": files["a/000.png"].read_bytes(), "0.txt": b"a cat", "0.cls": b"1"})
    rows = fx.embed_dataset("x.tar", text="txt", weights=text_model).rows
    assert rows.to_dict("records") == [{"path": "x.tar/0.txt", "label": 1, "text": "a cat"}]


def test_text_table_keeps_types_and_class_names(working_directory, text_model, run_cli):
    columns = {
        "text": ["a", "b c"],
        "n": [1, None],
        "day": pa.array([1, 2], pa.date32()),
        "box": [[1.5], []],
    }
    table = make_hub_table([b"x", b"y"], ["no", "yes"])
    for name, column in columns.items():
        table = table.append_column(name, pa.array(column))
    pq.write_table(table, "x.parquet")
    fx.embed_dataset("x.parquet", "out.parquet", text="text", weights=text_model)
    output = pq.read_table("out.parquet")
    assert output.select(list(columns)).to_pylist() == table.select(list(columns)).to_pylist()
    assert output["label"].to_pylist() == ["no", "yes"]
    run_cli("fit", "pca", "out.parquet", "--n-components", 1, "--out", "pca.safetensors")
    run_cli("transform", "pca.safetensors", "out.parquet", "--out", "features.parquet")
    assert pq.read_table("features.parquet").select(["n", "day"]) == output.select(["n", "day"])

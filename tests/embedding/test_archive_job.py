"""Incremental jobs on archives, `--shard`, and URLs."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from packing import embed_images, make_embedder, make_hub_table, write_tar

import fx
from fx.embedding.journal import Journal
from fx.io.archives.members import TarArchive


@pytest.fixture
def images(make_image_files):
    return [path.read_bytes() for path in make_image_files(9)]


def write_shard(index, contents):
    samples = (
        {f"{i}.png": content, f"{i}.cls": b"%d" % index} for i, content in enumerate(contents)
    )
    write_tar(f"shards/{index}.tar", {name: v for sample in samples for name, v in sample.items()})


@pytest.fixture
def shards(images):
    for index in range(3):
        write_shard(index, images[3 * index : 3 * index + 3] + [b"bad"] * (index == 1))
    return "shards"


def read_rows(path):
    batch = fx.read(path).collect()
    return sorted(zip(batch.ids["path"], np.asarray(batch.values).tolist(), strict=True))


@pytest.fixture
def scanned_names(monkeypatch):
    names, scan_items = [], TarArchive.scan_items

    def record_scan(archive, should_read):
        names.append(archive.path.name)
        return scan_items(archive, should_read)

    monkeypatch.setattr(TarArchive, "scan_items", record_scan)
    return names


@pytest.mark.parametrize("out", ["out.parquet", "out.npy"])
def test_rerun_opens_only_changed_shards(out, shards, images, scanned_names):
    first_result = embed_images(shards, out)
    scanned_names.clear()
    second_result = embed_images(shards, out)
    assert scanned_names == []
    assert second_result.skipped.equals(first_result.skipped)
    write_shard(2, [*images[6:], images[0] + b"changed"])
    assert "10 embedded (1 now, 9 before), 1 skipped" in str(embed_images(shards, out))
    assert scanned_names == ["2.tar"]
    embed_images(shards, "fresh.parquet")
    assert read_rows(out) == read_rows("fresh.parquet")


def test_changed_option_or_deleted_skip_list_rescans(shards):
    embed_images(shards, "out.parquet")
    Path("out.skipped.csv").unlink()
    assert len(embed_images(shards, "out.parquet").skipped) == 1
    assert "label" in embed_images(shards, "out.parquet", target="cls").rows


@pytest.mark.parametrize("out", ["out.parquet", "out.npy"])
def test_interrupted_job_resumes_to_the_same_bytes(out, shards, monkeypatch, scanned_names):
    embed_images(shards, f"unbroken/{out}")
    add_embedding, calls = Journal.add_embedding, iter(range(100))

    def add_until_interrupted(*args, **kwargs):
        if next(calls) == 7:
            raise KeyboardInterrupt
        add_embedding(*args, **kwargs)

    monkeypatch.setattr(Journal, "add_embedding", add_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        embed_images(shards, f"resumed/{out}")
    scanned_names.clear()
    assert "(2 now, 7 before)" in str(embed_images(shards, f"resumed/{out}"))
    assert "0.tar" not in scanned_names
    assert Path("resumed", out).read_bytes() == Path("unbroken", out).read_bytes()


def test_rows_of_deleted_shard_stay_until_pruned(shards):
    embed_images(shards, "out.parquet")
    Path("shards/0.tar").unlink()
    for _ in range(2):
        result = embed_images(shards, "out.parquet")
        assert "gone: 3, kept" in str(result)
    assert result.rows["path"].tolist()[-3:] == [f"0.tar/{i}.png" for i in range(3)]
    assert len(embed_images(shards, "out.parquet", prune=True).rows) == 6


def test_damaged_shard_keeps_its_rows_even_when_pruning(shards):
    expected = embed_images(shards, "out.parquet").rows["path"].tolist()
    os.truncate("shards/0.tar", 100)
    assert sorted(embed_images(shards, "out.parquet", prune=True).rows["path"]) == expected


def test_renamed_shard_is_neither_embedded_nor_listed_twice(shards):
    embed_images(shards, "out.parquet")
    Path("shards/0.tar").rename("shards/5.tar")
    result = embed_images(shards, "out.parquet")
    assert "(0 now, 9 before)" in str(result)
    assert len(result.rows) == 9


def test_moved_directory_is_recognized_and_another_refused(shards, images):
    embed_images(shards, "out.parquet")
    shutil.move("shards", "moved")
    assert "(0 now, 9 before)" in str(embed_images("moved", "out.parquet"))
    write_shard(7, images[:1])
    with pytest.raises(fx.FxError, match="holds other images"):
        embed_images("shards", "out.parquet")


@pytest.mark.parametrize(
    ("data", "total"), [("shards", 2), ("shards", 4), ("photos", 3), ("shards/0.tar", 6)]
)
def test_parts_have_each_row_exactly_once(data, total, shards):
    expected = embed_images(data, "whole.parquet")
    results = [embed_images(data, "parts", shard=(index, total)) for index in range(total)]
    assert read_rows("parts") == read_rows("whole.parquet")
    assert sum(len(result.skipped) for result in results) == len(expected.skipped)
    assert len(pd.read_parquet("parts")) == len(expected.rows)


def test_text_parts_have_each_row_exactly_once(working_directory, text_model):
    frame = pd.DataFrame({"text": ["a b", "c", "a b", "d e f", "g"]})
    for index in range(2):
        fx.embed_dataset(frame, "parts", shard=(index, 2), weights=text_model)
    assert sorted(fx.read("parts").collect().ids["text"]) == sorted(frame["text"])


def test_parts_with_different_columns_are_one_table(images):
    write_tar("shards/0.tar", {"0.png": images[0]})
    write_tar("shards/1.tar", {"0.png": images[1], "0.json": b'{"label": 2, "size": 5}'})
    for index in range(2):
        embed_images("shards", "parts", shard=(index, 2))
    assert pd.isna(fx.read("parts").collect().ids["size"]).tolist() == [True, False]


def test_missing_part_is_named(shards):
    embed_images(shards, "parts", shard="0/2")
    with pytest.raises(fx.FxError, match=r"lacks 1 of its 2 parts.*--shard 1/2"):
        fx.read("parts")
    with pytest.raises(fx.FxError, match="parts of 2 shards with parts of 3"):
        embed_images(shards, "parts", shard="1/3")


def test_parts_of_different_shard_lists_are_refused_until_all_run_again(shards, images):
    for index in range(2):
        embed_images(shards, "parts", shard=(index, 2))
    write_tar("shards/00.tar", {"0.png": images[0] + b"new"})
    embed_images(shards, "parts", shard="0/2")
    with pytest.raises(fx.FxError, match="list of archives"):
        fx.read("parts")
    embed_images(shards, "parts", shard="1/2")
    embed_images(shards, "whole.parquet")
    assert read_rows("parts") == read_rows("whole.parquet")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'["float32"]', b'["float16"]', "precision"),
        (b'"normalize": false', b'"normalize": true', "normalize"),
    ],
)
def test_parts_with_different_settings_are_refused(old, new, message, shards):
    for index in range(2):
        embed_images(shards, "parts", shard=(index, 2))
    table = pq.read_table(path := "parts/part-00001-of-00002.parquet")
    metadata = {"fx": table.schema.metadata[b"fx"].replace(old, new)}
    pq.write_table(table.replace_schema_metadata(metadata), path)
    with pytest.raises(fx.FxError, match=message):
        fx.read("parts")


@pytest.mark.parametrize("shard", ["2/2", "1", "-1/2", "0/0"])
def test_invalid_shard_is_refused(shard, shards):
    with pytest.raises(fx.FxError, match="I from 0 to N - 1"):
        embed_images(shards, "parts", shard=shard)


def test_commands_take_parts_and_shards(shards, run_cli, weights):
    for index in range(2):
        options = ("--weights", weights, "--layer", "layer1", "--shard", f"{index}/2")
        run_cli("embed", shards, "--out", "parts", *options)
    assert "0.tar/1.png" in run_cli(
        "similar", "parts", "photos/b/001.png", "-k", 1, "--out", "a.png"
    )
    assert "could not be read" not in run_cli("inspect", "parts", "--out", "findings")
    run_cli("fit", "pca", "parts", "--n-components", 2, "--out", "pca.safetensors")
    assert "Saved 9 rows" in run_cli("transform", "pca.safetensors", shards, "--out", "a.csv")


@pytest.fixture(scope="module")
def s3_server():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "test")
        yield
    server.stop()


@pytest.fixture
def bucket(s3_server, shards, images, tmp_path):
    import s3fs

    pq.write_table(make_hub_table(images, list("aaabbbccc")), "hub.parquet")
    shutil.make_archive("photos", "zip", "photos")
    Path("table.csv").write_text("a,b\n1.5,2\n3.5,4\n")
    filesystem, name = s3fs.S3FileSystem(skip_instance_cache=True), "bucket"
    filesystem.mkdirs(name, exist_ok=True)
    filesystem.put(f"{tmp_path}/", name, recursive=True)
    return f"s3://{name}"


def test_s3_urls_give_rows_of_local_files(bucket):
    names = ["shards", "shards/*.tar", "shards/{0..2}.tar", "hub.parquet", "photos.zip", "photos"]
    for name in names:
        expected, actual = embed_images(name), embed_images(f"{bucket}/{name}")
        pd.testing.assert_frame_equal(actual.rows, expected.rows)
        np.testing.assert_array_equal(actual.embeddings, expected.embeddings)
    assert fx.read(f"{bucket}/table.csv").collect().values.shape == (2, 2)
    with pytest.raises(FileNotFoundError, match=f"there is no {bucket}/other"):
        embed_images(f"{bucket}/other")


def test_url_in_output_is_opened_only_when_named(bucket, scanned_names):
    for _ in range(2):
        embed_images(f"{bucket}/shards", "out.parquet")
    assert fx.find_similar("out.parquet", 0)._collection.files is None
    assert scanned_names == ["0.tar", "1.tar", "2.tar"]
    result = fx.find_similar("out.parquet", 0, item_root=f"{bucket}/shards")
    expected = make_embedder().transform("shards/0.tar")
    np.testing.assert_array_equal(make_embedder().transform(result._collection.files[:3]), expected)


def test_url_as_output_is_refused(shards):
    with pytest.raises(fx.FxError, match="writes only local files"):
        embed_images(shards, "s3://bucket/out.parquet")


def test_another_frame_replaces_rows_only_on_request(images):
    embed_images(pd.DataFrame({"photo": images[:4]}), "out.parquet")
    edited_frame = pd.DataFrame({"photo": [*images[:3], images[8]]})
    assert "changed: 1, replaced" in str(embed_images(edited_frame, "out.parquet"))
    other_frame = pd.DataFrame({"photo": images[4:8]})
    with pytest.raises(fx.FxError, match="4 of its 4 rows would be replaced"):
        embed_images(other_frame, "out.parquet")
    assert len(embed_images(other_frame, "out.parquet", prune=True).rows) == 4


@pytest.mark.parametrize("out", ["out.parquet", "out.npy"])
def test_model_is_fitted_on_training_rows_of_an_output(out, images, run_cli):
    frame = pd.DataFrame({"photo": images, "split": ["train"] * 6 + ["Test"] * 3})
    embeddings = embed_images(frame, out).embeddings
    run_cli("fit", "pca", out, "--n-components", 2, "--out", "pca.safetensors")
    np.testing.assert_allclose(fx.load("pca.safetensors").mean_, embeddings[:6].mean(0), atol=1e-6)
    assert "Saved 9 rows" in run_cli("transform", "pca.safetensors", out, "--out", "all.csv")
    assert len(fx.read(out, split="test").collect()) == 3


def test_unusual_columns_do_not_break_later_commands(images, run_cli):
    columns = {
        "photo": images,
        "uuid": pa.array([bytes([i]) * 16 for i in range(9)], pa.binary(16)).cast(pa.uuid()),
        "embedding_0": range(9),
        "key": [2**63 - 1 - i for i in range(9)],
    }
    embed_images(pa.table(columns), "out.parquet")
    assert "Saved" in run_cli("inspect", "out.parquet", "--out", "findings")

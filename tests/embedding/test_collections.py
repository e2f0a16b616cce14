"""Every item of a dataset is either embedded with a shared pixel range or reported."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from torch import nn

import fx

PIXEL_VALUES = [1000, 1100, 4000, 4200]


def save_16_bit_images(directory, pixel_values):
    Path(directory).mkdir(exist_ok=True)
    for pixel_value in pixel_values:
        Image.fromarray(np.full((8, 8), pixel_value, np.uint16)).save(
            f"{directory}/{pixel_value}.png"
        )


def read_values(path):
    return np.asarray(fx.read(path).collect().values)


def make_channel_mean_embedder(**options):
    """Return an embedder whose features are the channel means, in the range 0 to 255."""
    return fx.ImageEmbedder(nn.Identity(), image_size=8, mean=[0] * 3, std=[1 / 255] * 3, **options)


@pytest.fixture
def run_embed(run_cli, make_timm_model):
    weights_directory = make_timm_model("convnext_atto")

    def run_command(data_path, output_path, *arguments, **options):
        settings = ("--weights", weights_directory, "--image-size", 32, "--precision", "float32")
        return run_cli("embed", data_path, "--out", output_path, *settings, *arguments, **options)

    return run_command


def test_16_bit_images_share_one_pixel_range(working_directory):
    save_16_bit_images("deep", PIXEL_VALUES)
    expected = np.round(np.array(PIXEL_VALUES) * 255 / 16383)
    np.testing.assert_allclose(
        make_channel_mean_embedder().transform("deep")[:, 0], expected, atol=0.01
    )
    np.testing.assert_array_equal(read_values("deep")[:, 0, 0, 0], expected)
    embedder = make_channel_mean_embedder().fit("deep")
    assert embedder.settings_["pixel_range"] == [0, 16383]
    assert embedder.transform("deep/1000.png")[0, 0] == pytest.approx(expected[0], abs=0.01)
    per_image_means = make_channel_mean_embedder(pixel_range="image").transform("deep")[:, 0]
    np.testing.assert_allclose(per_image_means, [249, 68, 249, 65], atol=0.01)
    with pytest.warns(UserWarning, match="2 of 4 images were clipped"):
        actual = make_channel_mean_embedder(pixel_range=(0, 2000)).transform("deep")[:, 0]
    np.testing.assert_allclose(actual, [128, 140, 255, 255], atol=0.01)


def test_recorded_pixel_range_applies_to_new_images(run_embed, run_cli):
    save_16_bit_images("deep", PIXEL_VALUES)
    save_16_bit_images("dark", [1000])
    run_embed("deep", "out.parquet")
    shutil.copy("deep/1000.png", "deep/copy.png")
    Path("deep/4200.png").unlink()
    assert "(1 now" in run_embed("deep", "out.parquet", "--prune")
    np.testing.assert_allclose(*read_values("out.parquet")[[0, -1]], atol=1e-5)
    for data_path in ("out.parquet", "deep"):
        run_cli("fit", "pca", data_path, "--n-components", 1, "--out", "pca", "--overwrite")
        for image_directory in ("deep", "dark"):
            run_cli(
                "transform",
                "pca",
                image_directory,
                "--out",
                f"{image_directory}.csv",
                "--overwrite",
            )
        first_scores = [pd.read_csv(name)["pca0"][0] for name in ("deep.csv", "dark.csv")]
        assert first_scores[0] == pytest.approx(first_scores[1], abs=1e-3)
    Path("shards").mkdir()
    run_embed("dark", "shards/a.parquet")
    shutil.copy("out.parquet", "shards/b.parquet")
    with pytest.raises(ValueError, match="differ in pixel_range"):
        fx.read("shards")


def test_embeddings_with_mismatched_settings_are_rejected(run_embed, run_cli, make_image_files):
    make_image_files(4)
    run_embed("photos", "shards/a.parquet")
    run_embed("photos", "shards/b.parquet", "--pooling", "max")
    run_cli("fit", "pca", "shards/a.parquet", "--n-components", 1, "--out", "pca")
    for command in (
        "fit pca shards --out new",
        "similar shards a",
        "transform pca shards --out x.csv",
    ):
        assert "differ in pooling" in run_cli(*command.split(), fails=True)
    model, other_shard = fx.load("pca"), fx.read("shards/b.parquet")
    for method in (model.transform, model.partial_fit, model.reconstruction_error):
        with pytest.raises(ValueError, match=r"b\.parquet was embedded with other pooling"):
            method(other_shard)


def test_unread_pages_and_unsupported_files_are_reported(run_embed, make_image_files):
    first_page, second_page = (Image.open(path) for path in make_image_files(2))
    first_page.save("photos/a/scan.tif", save_all=True, append_images=[second_page])
    Path("photos/a/raw.CR2").write_bytes(b"raw")
    Path("photos/README.txt").write_text("notes")
    for _ in range(2):  # The second run must ignore the output files inside the input directory.
        output = run_embed("photos", "photos/out.parquet", "--overwrite")
        assert "1 of 3 images has several pages" in output
        assert "a/scan.tif" in output
        assert pd.read_csv("photos/out.skipped.csv")["path"].tolist() == ["README.txt", "a/raw.CR2"]
    for read_images in (
        make_channel_mean_embedder().transform,
        lambda name: fx.read(name).collect(),
    ):
        with pytest.warns(UserWarning) as warning_records:
            read_images("photos")
        format_warning, pages_warning = (str(warning.message) for warning in warning_records)
        assert format_warning.endswith(": a/raw.CR2")
        assert "several pages" in pages_warning


@pytest.mark.parametrize("extra_file", ["preview.png", "unsorted/1.png"])
def test_file_outside_splits_does_not_disable_split_detection(extra_file, make_image_files):
    make_image_files(4, directory="data/train")
    [path, _] = make_image_files(2, start=4, directory="data/test")
    Path("data", extra_file).parent.mkdir(exist_ok=True)
    shutil.copy(path, f"data/{extra_file}")
    with pytest.warns(UserWarning, match=f"neither fitted nor tested on.*{extra_file}"):
        train_set, test_set, all_rows = (
            fx.read("data", split=split).collect() for split in ("train", "test", "all")
        )
    assert train_set.labels.tolist() == [*"aabb"]
    assert test_set.labels.tolist() == [*"ab"]
    assert len(all_rows) == 7


def test_outputs_with_same_stem_have_separate_skip_lists(run_embed, make_image_files):
    for name in "ab":
        make_image_files(1, directory=name)
        Path(name, f"broken_{name}.png").touch()
    for _ in range(2):
        run_embed("a", "x.parquet")
        assert "x.npy.skipped.csv" in run_embed("b", "x.npy")
    skipped_paths = {
        report_path.name: pd.read_csv(report_path)["path"].tolist()
        for report_path in Path().glob("*.skipped.csv")
    }
    assert skipped_paths == {
        "x.skipped.csv": ["broken_a.png"],
        "x.npy.skipped.csv": ["broken_b.png"],
    }


@pytest.mark.parametrize("cell", [b"\x89PNG", {"bytes": b"\x89PNG", "path": "a.png"}])
def test_labels_of_image_table_are_not_embedded_as_text(cell, run_cli):
    pq.write_table(pa.table({"image": [cell] * 2, "label": ["cat", "dog"]}), "data.parquet")
    error = run_cli("embed", "data.parquet", "--out", "out.parquet", fails=True)
    assert "none of the images could be read" in error


@pytest.fixture
def embed_texts(run_cli, text_model):
    def run_command(texts, *arguments, has_ids=False, **options):
        columns = {"id": range(len(texts))} if has_ids else {"stars": [3] * len(texts)}
        pd.DataFrame(columns | {"body": texts}).to_csv("notes.csv", index=False)
        run_cli(
            "embed", "notes.csv", "--weights", text_model, "--out", "x.npy", *arguments, **options
        )
        return fx.read("x.npy").collect().ids["body"].tolist()

    return run_command


@pytest.mark.parametrize("has_ids", [False, True])
def test_replaced_table_is_rejected_without_prune(has_ids, embed_texts):
    old_texts, new_texts = [f"old text {i}" for i in range(20)], [f"new text {i}" for i in range(8)]
    embed_texts(old_texts, has_ids=has_ids)
    assert embed_texts(new_texts, has_ids=has_ids, fails=True) == old_texts
    assert embed_texts(new_texts, "--prune", has_ids=has_ids) == new_texts


def test_edit_is_detected_after_empty_and_inserted_rows(embed_texts):
    embed_texts(["", "a a", "b b", "c c", "d d"])
    assert embed_texts(["", "a a", "b x", "c c", "d d"]) == ["a a", "b x", "c c", "d d"]
    assert embed_texts(["z z", "a a", "b x", "c x", "d d"]) == ["z z", "a a", "b x", "c x", "d d"]
    assert embed_texts(["z z", "a a", "b x", "c x"])[-1] == "d d"
    assert embed_texts(["z z", "a a", "b x", "c x", "e e"])[-2:] == ["e e", "d d"]

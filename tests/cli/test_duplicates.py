"""Duplicate groups and outliers reported by fx inspect."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

import fx
from fx.collection import Collection
from fx.io.outputs import Inputs
from fx.quality.image_duplicates import Thumbnails, compute_image_similarity
from fx.workflows.inspection import DatasetInspection


@pytest.fixture(scope="module")
def sample_images():
    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def save_image(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def find_duplicates(path, **read_options):
    collection = Collection(
        fx.read(path, split="all", **read_options), fx.Model.of(), "cpu"
    ).fit_default_steps()
    return DatasetInspection(
        collection, collection.default_metric, None, Inputs(None), ""
    ).duplicates


def test_large_groups_of_same_image_are_merged(sample_images, working_directory):
    for index in range(11):
        save_image(sample_images[0].resize((200, 140)), f"photos/train/{index}.png")
        save_image(
            sample_images[0].resize((200, 140)), f"photos/test/{index}.jpg", quality=50 + index
        )
    save_image(sample_images[1], "photos/train/other.jpg")
    duplicates = find_duplicates("photos")
    assert duplicates["group"].tolist() == [1] * 22
    assert duplicates["crosses_splits"].all()


def test_large_groups_of_same_text_are_merged(working_directory):
    sentence = "the committee met on Tuesday and put off the vote until the auditors had reported"
    distinct_texts = [
        f"{animal} eats {food} daily" for animal in ("fox", "hen") for food in ("figs", "corn")
    ]
    texts = [sentence] * 11 + [f"{sentence} fox"] * 11 + distinct_texts
    pd.DataFrame({"body": texts, "split": ["train"] * 11 + ["test"] * 15}).to_csv("texts.csv")
    duplicates = find_duplicates("texts.csv", text="body")
    assert duplicates["group"].tolist() == [1] * 22
    assert duplicates["crosses_splits"].all()


@pytest.mark.filterwarnings("ignore:.*does not know")
def test_unknown_token_texts_are_duplicates_only_if_equal(run_cli, text_model):
    texts = [chr(0x0E01 + index) * 9 for index in range(30)]
    pd.DataFrame({"body": [*texts, texts[20]], "stars": 1}).to_csv("texts.csv", index=False)
    run_cli("embed", "texts.csv", "--weights", text_model, "--out", "texts.parquet")
    assert find_duplicates("texts.parquet").index.tolist() == [20, 30]


@pytest.mark.parametrize("image_size", [110, 300, 600])
def test_small_images_on_uniform_background_are_compared_by_content(
    image_size, sample_images, working_directory
):
    foregrounds = [
        sample_images[0],
        sample_images[1],
        sample_images[0].crop((0, 0, 300, 300)),
        sample_images[0],
    ]
    for index, foreground in enumerate(foregrounds):
        canvas = Image.new("RGB", (1200, 800))
        canvas.paste(foreground.resize((image_size, image_size)), (400, 100))
        save_image(canvas, f"photos/{index}.jpg", quality=90 - 5 * index)
    assert find_duplicates("photos")["path"].tolist() == ["0.jpg", "3.jpg"]


def test_group_members_are_similar_to_first_row(sample_images, working_directory):
    for index in range(41):
        save_image(sample_images[0].crop((index, 150, index + 128, 278)), f"photos/{index:02}.png")
    duplicates = find_duplicates("photos")
    first_indices = duplicates.index.to_series().groupby(duplicates["group"]).transform("first")
    thumbnails = Thumbnails.from_files(sorted(Path("photos").iterdir())).images
    assert len(duplicates) > 20
    assert (duplicates.index - first_indices).max() < 20
    assert (
        compute_image_similarity(thumbnails, np.c_[first_indices, duplicates.index]).min()
        >= 0.92 - 1e-6
    )


@pytest.mark.filterwarnings("ignore:some images have several pages")
def test_multipage_files_with_same_first_page_are_not_duplicates(sample_images, working_directory):
    for name, page_index in (("a", 0), ("b", 1), ("c", 0)):
        first_page, second_page = (
            sample_images[0].copy(),
            sample_images[page_index].copy(),
        )  # Pillow retains save options.
        save_image(first_page, f"photos/{name}.tif", save_all=True, append_images=[second_page])
    with pytest.warns(UserWarning, match="3 files with several pages"):
        assert find_duplicates("photos")["path"].tolist() == ["a.tif", "c.tif"]


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_outlier_detection_is_scale_invariant(scale, run_cli, rng):
    x = rng.normal(size=(200, 5))
    x[17, 2] = 40
    np.save("rows.npy", x * scale)
    run_cli("inspect", "rows.npy", "--out", "found")
    assert pd.read_csv("found/outliers.csv")["row"][0] == 17

"""Search by words and zero-shot classification, from Python and the command line."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fx


@pytest.fixture(scope="module")
def embedder(image_text_models):
    return fx.ImageTextEmbedder(image_text_models["clip"], precision="float32").fit()


@pytest.fixture
def paths(embedder, make_image_files, run_cli):
    """The sorted paths of six photos, whose embeddings are in photos.parquet."""
    paths = sorted(make_image_files(6))
    options = ("--weights", embedder.weights, "--precision", "float32")
    run_cli("embed", "photos", *options, "--out", "photos.parquet")
    return paths


def test_job_adds_only_new_images(embedder, paths, make_image_files):
    paths = sorted(paths + make_image_files(2, start=6))
    result = fx.embed_dataset("photos", "photos.parquet", model=embedder)
    assert "6 before" in str(result)
    order = result.rows["path"].argsort()
    np.testing.assert_allclose(result.embeddings[order], embedder.transform(paths), atol=1e-5)


def test_words_and_files_find_nearest_images(embedder, paths):
    texts = ["a yellow flower", "~5 cm"]
    table = fx.find_similar("photos.parquet", [texts[0], paths[2], texts[1]], k=6).table
    features = embedder.transform(paths)
    queries = np.insert(embedder.transform_texts(texts), 1, features[2], axis=0)
    expected = 1 - queries @ features.T
    assert table.index.tolist() == expected.argsort(axis=1).ravel().tolist()
    np.testing.assert_allclose(table["distance"], np.sort(expected).ravel(), atol=1e-4)


def test_search_by_words_draws_contact_sheet(paths, run_cli):
    run_cli("similar", "photos.parquet", "a yellow flower", "-k", 3, "--out", "sheet.png")
    assert Image.open("sheet.png").width > 4 * 160


def test_missing_image_file_is_not_searched_as_words(paths, run_cli):
    assert "matches no file" in run_cli("similar", "photos.parquet", "typo.jpg", fails=True)


def test_search_by_words_refuses_fitted_model(paths):
    pca = fx.PCA(2).fit(fx.read("photos.parquet"))
    with pytest.raises(fx.FxError, match="cannot apply a fitted model"):
        fx.find_similar("photos.parquet", "a flower", model=pca)


def test_embeddings_without_text_tower_suggest_clip(make_image_files, make_vision_model):
    make_image_files(2)
    photos = fx.embed_dataset("photos", weights=make_vision_model("vit"))
    with pytest.raises(fx.FxError, match="To search by words, first run fx embed --weights"):
        fx.find_similar(photos, "a yellow flower")
    with pytest.raises(fx.FxError, match="neither images nor their embeddings by CLIP"):
        fx.classify_images(photos, ["a", "b"])


@pytest.mark.parametrize("data", ["photos", "photos.parquet", "photos.csv"])
def test_classify_writes_label_and_probability(data, embedder, paths, run_cli):
    true_labels = [path.parent.name for path in paths]
    pd.DataFrame({"file": paths, "label": true_labels}).to_csv("photos.csv", index=False)
    options = [] if data == "photos.parquet" else ["--weights", embedder.weights]
    output = run_cli("classify", data, "a", "b", "--template", "{} {x}", *options, "--out", "o.csv")
    expected = embedder.score_labels(embedder.transform(paths), ["a", "b"], template="{} {x}")
    table = pd.read_csv("o.csv")
    assert table["predicted_label"].tolist() == expected.idxmax(axis=1).tolist()
    np.testing.assert_allclose(table["probability"], expected.max(axis=1), atol=0.03)
    assert f"Accuracy: {(expected.idxmax(axis=1) == true_labels).mean():.1%} on 6" in output


def test_classify_takes_file_list_and_array(embedder, make_image_files, rng):
    paths, pixels = make_image_files(2), rng.integers(0, 256, (2, 40, 40, 3), np.uint8)
    for images in (paths[0], paths, pixels):
        table = fx.classify_images(images, ["fox", "hen"], model=embedder).table
        assert table["predicted_label"].tolist() == [*embedder.classify(images, ["fox", "hen"])]


def test_accuracy_counts_only_images_with_one_of_the_labels(embedder, paths):
    result = fx.classify_images("photos.parquet", ["a", "fox"], model=embedder)
    assert result.accuracy == (result.table["predicted_label"][:3] == "a").mean()


def test_classify_refuses_weights_that_did_not_make_embeddings(image_text_models, paths):
    with pytest.raises(fx.FxError, match=r"other .*weights_sha256"):
        fx.classify_images("photos.parquet", ["a", "b"], weights=image_text_models["siglip"])


def test_classify_checks_template_and_output_before_loading(make_image_files, run_cli):
    make_image_files(1)
    Path("out.csv").write_text("mine")
    arguments = ("classify", "photos", "a", "b", "--weights", "./missing")
    assert "should contain {}" in run_cli(*arguments, "--template", "x", fails=True)
    assert "--overwrite" in run_cli(*arguments, "--out", "out.csv", fails=True)

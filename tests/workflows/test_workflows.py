"""Each Python function gives its command's result, takes data in memory and writes nothing."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

import fx

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/collections"
IMAGE_OPTIONS = {
    "weights": str(STORED_DIRECTORY / "timm"),
    "image_size": 32,
    "precision": "float32",
}
TEXT_OPTIONS = {"weights": str(STORED_DIRECTORY / "sentences"), "precision": "float32"}


@pytest.fixture
def frame(rng, working_directory):
    x = rng.normal(size=(120, 4)).round(3)
    table = pd.DataFrame(x, columns=list("abcd")).assign(town=rng.choice(["x", "y"], 120))
    return table.assign(churned=np.where(x[:, 0] + x[:, 2] > 0, "yes", "no"))


def list_files():
    return sorted(str(path) for path in Path().rglob("*"))


def test_select_features_on_frame_matches_command(frame, run_cli):
    selection = fx.select_features(frame, "churned", n_features=2)
    assert list_files() == []
    assert sorted(selection.columns) == ["a", "c"]
    frame.to_csv("table.csv", index=False)
    run_cli("select", "table.csv", "--target", "churned", "--n-features", 2, "--out", "command")
    pd.testing.assert_frame_equal(
        selection.table, pd.read_csv("command/selected.csv"), check_dtype=False
    )
    selection.save("python")
    assert Path("python/audit.csv").read_text() == Path("command/audit.csv").read_text()
    np.testing.assert_array_equal(selection.model.transform(frame), frame[["a", "c"]])


def test_select_features_accepts_matrix_and_labels(frame):
    selection = fx.select_features(frame[list("abcd")].to_numpy(), frame["churned"], n_features=2)
    assert sorted(selection.columns) == ["x0", "x2"]


def test_compare_methods_accepts_array_and_labels(iris, working_directory):
    comparison = fx.compare_methods(*iris, widths=[1, 2])
    assert list_files() == []
    assert {"PCA", "LDA"} <= set(comparison.scores["method"])
    assert comparison.best["score"] > 0.9
    comparison.save("report.html")
    assert comparison.format_summary() in Path("report.html").read_text("utf-8")


def test_inspect_dataset_finds_injected_anomalies(rng, working_directory):
    labels = np.arange(200) % 2
    x = rng.normal(size=(200, 3)) + 10 * labels[:, None]
    x[7], x[50], labels[20] = x[3], 300, 1
    inspection = fx.inspect_dataset(x, labels)
    assert inspection.duplicates.index.tolist() == [3, 7]
    assert inspection.outliers.index[0] == 50
    assert inspection.label_errors.index[0] == 20
    assert list_files() == []


def test_saved_result_is_replaced_only_on_request(frame):
    inspection = fx.inspect_dataset(frame, "churned", out="findings")
    with pytest.raises(FileExistsError, match="overwrite"):
        inspection.save("findings")
    inspection.save("findings", overwrite=True)
    Path("own").mkdir()
    Path("own/outliers.csv").write_text("mine")
    with pytest.raises(FileExistsError, match="fx did not write it"):
        inspection.save("own", overwrite=True)


def test_find_similar_matches_brute_force(rng):
    x = rng.normal(size=(50, 4))
    table = fx.find_similar(x, [3, 9], k=4).table
    expected = cdist(x[[3, 9]], x).argsort(axis=1)[:, 1:5]
    assert table["row"].tolist() == expected.ravel().tolist()


def test_embed_dataset_in_memory_lists_skipped_files(make_image_files):
    make_image_files(4)
    expected = fx.ImageEmbedder(**IMAGE_OPTIONS).transform("photos")
    Path("photos/broken.png").write_text("no image")
    initial_files = list_files()
    collection = fx.embed_dataset("photos", **IMAGE_OPTIONS)
    assert list_files() == initial_files
    np.testing.assert_allclose(collection.embeddings, expected, atol=1e-5)
    assert collection.skipped["path"].tolist() == ["broken.png"]
    neighbors = fx.find_similar(
        collection, Path("photos", collection.rows["path"][2]).resolve(), k=1
    )
    assert neighbors.table["path"].tolist() == [collection.rows["path"][2]]
    assert "<img" in neighbors._repr_html_()


@pytest.mark.parametrize("name", ["photos.parquet", "photos.npy"])
def test_saved_embeddings_accept_new_items(name, make_image_files):
    make_image_files(3)
    fx.embed_dataset("photos", **IMAGE_OPTIONS).save(name)
    make_image_files(1, start=3)
    collection = fx.embed_dataset("photos", name, **IMAGE_OPTIONS)
    assert "(1 now, 3 before)" in repr(collection)
    assert (
        fx.PCA(2).fit(collection.to_source()).schema_.provenance.embedder["class"]
        == "ImageEmbedder"
    )


@pytest.mark.parametrize("convert_texts", [list, pd.Series, lambda x: pd.DataFrame({"body": x})])
def test_embed_dataset_accepts_texts_in_memory(convert_texts):
    texts = ["red fox", "brown hen", "fox jumps"]
    collection = fx.embed_dataset(convert_texts(texts), **TEXT_OPTIONS)
    expected = fx.TextEmbedder(**TEXT_OPTIONS).transform(texts)
    np.testing.assert_allclose(collection.embeddings, expected, atol=1e-5)


def test_embed_dataset_accepts_paths_and_arrays(rng, working_directory):
    pixels = rng.integers(256, size=(3, 40, 40, 3), dtype=np.uint8)
    paths = [Path(f"{index}.png") for index in range(3)]
    for path, image in zip(paths, pixels, strict=True):
        Image.fromarray(image).save(path)
    embedder = fx.ImageEmbedder(**IMAGE_OPTIONS)
    for images in (paths, pixels, pixels.transpose(0, 3, 1, 2)):
        actual = fx.embed_dataset(images, model=embedder).embeddings
        np.testing.assert_allclose(actual, embedder.transform(pixels), atol=1e-4)
    waveforms = rng.normal(size=(2, 4000)) / 9
    actual = fx.embed_dataset(waveforms, model=fx.MFCC()).embeddings
    np.testing.assert_allclose(actual, fx.MFCC().transform(waveforms), atol=1e-3)


def test_notebook_views_escape_cells(frame):
    frame = frame.rename(columns={"a": "<script>x"}).assign(id=[f"<b>{i}" for i in range(120)])
    assert "<script>x" not in fx.select_features(frame, "churned")._repr_html_()
    assert "<b>" not in fx.find_similar(frame, "<b>3")._repr_html_()


@pytest.mark.parametrize(
    ("run_workflow", "message"),
    [
        (lambda x: fx.select_features(x, "churned", n_feature=2), "did you mean 'n_features'"),
        (lambda x: fx.select_features(x, [0, 1]), "120 labels"),
        (lambda x: fx.find_similar(x, 3, k=0), "k should be"),
        (lambda x: fx.find_similar(x, [0.5, 0.1]), "query should be"),
        (lambda x: fx.inspect_dataset(x, metric="manhattan"), "metric should be"),
        (lambda x: fx.compare_methods(np.eye(20), "label"), "an array has no column 'label'"),
        (lambda x: fx.embed_dataset(np.eye(20)), "uint8 images"),
    ],
)
def test_error_names_invalid_argument(run_workflow, message, frame):
    with pytest.raises(fx.FxError, match=message):
        run_workflow(frame)

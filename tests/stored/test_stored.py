"""Files written by earlier versions still load and reproduce their recorded outputs."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from torch import nn

import fx
from fx.core.extractor import Extractor
from fx.core.schema import Provenance
from fx.core.state import pack_state
from fx.embedding.indexed_job import IndexedJob
from fx.io.items import FileItems

FORMAT_DIRECTORIES = sorted(Path(__file__).parent.glob("format*"))
MODEL_PATHS = [
    path for directory in FORMAT_DIRECTORIES for path in sorted(directory.glob("*.safetensors"))
]


def load_model(path):
    custom_modules = {"encoder": nn.Linear(4, 4), "decoder": nn.Linear(2, 4)}
    return fx.load(path, **custom_modules if path.stem.endswith("-Autoencoder") else {})


@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_stored_model_reproduces_recorded_output(path):
    recorded_arrays, input_kind = np.load(path.parent / "results.npz"), path.stem.partition("-")[0]
    table_path = path.parent / f"{input_kind}.csv"
    is_table = input_kind in ("table", "tickets")
    X = pd.read_csv(table_path) if is_table else recorded_arrays[input_kind]
    model = load_model(path)
    if input_kind != "images":
        np.testing.assert_allclose(
            model.transform(X), recorded_arrays[path.stem], rtol=1e-4, atol=1e-4
        )
        return
    # Pillow resized these images, and torch's resize rounds a few pixels the other way.
    model.precision, expected = "float32", recorded_arrays[path.stem]
    errors = np.linalg.norm(model.transform(X) - expected, axis=1)
    np.testing.assert_array_less(errors, 2e-3 * np.linalg.norm(expected, axis=1))


def test_every_public_extractor_has_a_stored_model():
    public_objects = (getattr(fx, name) for name in fx.__all__)
    extractor_classes = {
        cls for cls in public_objects if isinstance(cls, type) and issubclass(cls, Extractor)
    }
    models = [load_model(path) for path in MODEL_PATHS]
    assert extractor_classes == {
        type(step) for model in models for step in (model if hasattr(model, "steps") else [model])
    }


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_pca_supports_partial_fit_and_checkpoint_resumes(directory, working_directory):
    recorded_arrays = np.load(directory / "results.npz")
    x, pca = recorded_arrays["matrix"], fx.load(directory / "matrix-PCA.safetensors")
    expected = fx.PCA(2).fit(np.r_[x, 2 * x]).explained_variance_
    np.testing.assert_allclose(pca.partial_fit(2 * x).explained_variance_, expected)
    (working_directory / "run/checkpoints").mkdir(parents=True)
    shutil.copy(directory / "last.ckpt", "run/checkpoints")
    model = fx.load(directory / "matrix-DenseAutoencoder.safetensors").set_params(
        resume=True, device="cpu"
    )
    np.testing.assert_allclose(
        model.fit_transform(x), recorded_arrays["matrix-DenseAutoencoder"], atol=1e-4
    )


@pytest.mark.parametrize("file_name", ["embeddings.parquet", "embeddings.npy"])
@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_image_embeddings_load_and_append_new_images(
    directory, file_name, working_directory
):
    shutil.copytree(directory, working_directory, dirs_exist_ok=True)
    expected, batch = (
        np.load("results.npz")["images-ResNet50Embedder"],
        fx.read(file_name).collect(),
    )
    np.testing.assert_allclose(batch.values, expected, rtol=1e-4, atol=1e-4)
    assert batch.ids["path"].tolist() == ["a/0.png", "a/1.png"]
    assert batch.labels.tolist() == ["a"] * 2
    shutil.copy("photos/a/0.png", "photos/a/2.png")
    embedder = fx.load("images-ResNet50Embedder.safetensors")
    outcome = IndexedJob(
        embedder,
        FileItems.from_directory("images", working_directory / "photos"),
        working_directory / file_name,
    ).run()
    assert (outcome.reused_count, outcome.new_count) == (2, 1)
    np.testing.assert_allclose(
        fx.read(file_name).collect().values, expected[[0, 1, 0]], rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    "directory", [path for path in FORMAT_DIRECTORIES if (path / "texts.parquet").exists()]
)
def test_stored_text_embeddings_append_new_rows(directory, run_cli, working_directory):
    shutil.copytree(directory, working_directory, dirs_exist_ok=True)
    (working_directory / "texts.csv").write_text(
        (working_directory / "texts.csv").read_text() + "10,brown hen\n"
    )
    options = ("--model", "texts-TextEmbedder.safetensors", "--out", "texts.parquet")
    assert "(1 now, 3 before)" in run_cli("embed", "texts.csv", *options)
    expected = np.load("results.npz")["texts-TextEmbedder"]
    np.testing.assert_allclose(fx.read("texts.parquet").collect().values[:3], expected, atol=1e-5)


def test_format_1_models_preserve_provenance_and_missing_value_tokens(tmp_path):
    pca = fx.load(FORMAT_DIRECTORIES[0] / "matrix-PCA.safetensors")
    provenance = {"embedder": {"pooling": "max"}, "parameters": {"weights": "some/name"}}
    state = pca.state_dict() | {"_extra_state": pack_state(pca._state | {"origin": provenance})}
    pca.load_state_dict(state), pca.save(tmp_path / "again")
    assert fx.load(tmp_path / "again").schema_.provenance == Provenance(**provenance)
    preparation = fx.load(FORMAT_DIRECTORIES[0] / "table-Pipeline.safetensors")[0]
    preparation._categories["town"] = ["(missing)", "x"]  # Format 1 parsed these as missing.
    table = pd.read_csv(FORMAT_DIRECTORIES[0] / "table.csv")[:4].assign(
        town=["None", "?", None, "X"]
    )
    assert preparation.transform(table)[:, -2:].tolist() == [[1, 0], [1, 0], [1, 0], [0, 1]]


def test_appended_embeddings_use_recorded_settings(run_cli, working_directory):
    shutil.copytree(Path(__file__).with_name("collections"), working_directory, dirs_exist_ok=True)
    image_arguments = ["photos", "--weights", "timm", "--layer", "stages.0.blocks.0.norm"]
    text_arguments = ["texts.csv", "--weights", "sentences"]
    for index in (3, 4):  # The second iteration reads metadata written by this version.
        shutil.copy("photos/1000.png", f"photos/copy{index}.png")
        with Path("texts.csv").open("a") as file:
            file.write(f"{index},red{' ' * index}fox\n")
        for arguments, output_name in (
            (image_arguments, "photos.parquet"),
            (text_arguments, "texts.parquet"),
        ):
            assert "(1 now" in run_cli(
                "embed", *arguments, "--precision", "float32", "--out", output_name
            )
            embeddings = np.asarray(fx.read(output_name).collect().values)
            np.testing.assert_allclose(embeddings[-1], embeddings[0], atol=2e-3)
            run_cli("embed", *arguments, "--out", "new.parquet", "--overwrite")
            assert fx.read("new.parquet").schema.shape == (4,) != embeddings.shape[1:]
    run_cli("fit", "pca", "photos.parquet", "--n-components", 1, "--out", "pca")
    expected = fx.load("pca").transform(fx.read("photos.parquet"))
    actual = fx.load("pca", with_embedder=True).transform("photos")
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("name", ["archives.parquet", "interrupted.parquet", "parts"])
def test_stored_archive_job_continues(name, working_directory):
    shutil.copytree(Path(__file__).with_name("format3-more-kinds"), ".", dirs_exist_ok=True)
    for shard in ["0/2", "1/2"] if name == "parts" else [None]:
        result = fx.embed_dataset(
            "shards", name, model="images-ImageEmbedder.safetensors", shard=shard
        )
        assert "(0 now," in str(result)
    batch = fx.read(name).collect()
    expected = np.load("results.npz")["images-ImageEmbedder"]
    np.testing.assert_allclose(
        np.asarray(batch.values)[batch.ids["path"].argsort()], expected, atol=1e-4
    )

"""ONNX export, verified on rows that the export's internal check does not use."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from onnx_registry import cached_onnx_registry  # noqa: F401
from PIL import Image
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fx

INFERENCE_SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
numpy.save("actual.npy", session.run(None, {"rows": numpy.load("rows.npy")})[0])
assert not {"torch", "fx"} & set(sys.modules)
"""


def create_session(path="model.onnx"):
    import onnxruntime

    return onnxruntime.InferenceSession(path)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    "steps",
    [
        [fx.SEPCOR(40), fx.CorrelationMerger(max_correlation=0.7, merge="mean"), fx.LSA(5)],
        [fx.ConvAutoencoder(8, channels=[4], max_epochs=2), fx.PCA(5, whiten=True)],
        [fx.PCA(20), fx.DenseAutoencoder(3, hidden=[8], variational=True, max_epochs=2)],
    ],
    ids=lambda steps: type(steps[0]).__name__,
)
def test_exported_pipeline_matches_transform(steps, digits, working_directory):
    x = (digits[0][:300] / 16).astype("f4").reshape(-1, 8, 8)
    model = fx.Model.of(*steps).fit(x, digits[1][:300])
    assert fx.export(model, "model.onnx").input.startswith("rows, float32 of shape (batch, 8, 8)")
    assert_close(create_session().run(None, {"rows": x})[0], model.transform(x))
    assert str(Path(fx.__file__).parent).encode() not in Path("model.onnx").read_bytes()


def test_exported_table_model_needs_only_selected_columns_and_no_torch(
    run_cli, iris, rng, spawn_process, working_directory
):
    table = pd.DataFrame(iris[0], columns=list("abcd")).assign(label=iris[1])
    table.insert(1, "town", rng.choice(["x", "y"], 150))
    table.loc[::9, "c"] = np.nan
    table.to_csv("table.csv", index=False)
    run_cli("fit", "pca", "table.csv", "--out", "pca")
    assert "the categories town" in run_cli("export", "pca", "--out", "pca.onnx")
    run_cli("fit", "gain", "table.csv", "--n-features", 2, "--out", "gain")
    assert "the columns c, d" in run_cli("export", "gain", "--out", "model.onnx")
    np.save("rows.npy", table[["c", "d"]].to_numpy("f4"))
    assert spawn_process("-c", INFERENCE_SCRIPT).wait(60) == 0
    assert_close(np.load("actual.npy"), table[["c", "d"]].fillna(table.c.mean()).to_numpy())


@pytest.mark.parametrize(
    ("architecture", "resize"), [("vit_tiny_patch16_224", "crop"), ("convnext_atto", "pad")]
)
def test_exported_classifier_accepts_any_image_size(
    architecture, resize, run_cli, make_image_files, make_timm_model
):
    paths = make_image_files(8)
    arguments = ("--resize", resize, "--image-size", 64, "--precision", "float32")
    run_cli(
        "embed",
        "photos",
        "--weights",
        make_timm_model(architecture),
        *arguments,
        "--out",
        "photos.parquet",
    )
    run_cli("fit", "lda", "photos.parquet", "--out", "lda")
    assert "(batch, height, width, 3)" in run_cli("export", "lda", "--out", "model.onnx")
    lda, onnx_session = fx.load("lda"), create_session()
    embedder = fx.ImageEmbedder(
        make_timm_model(architecture), resize=resize, image_size=64, precision="float32"
    )
    for path in paths[:3]:
        pixels = np.array(Image.open(path))[None]
        features, probabilities = onnx_session.run(None, {"images": pixels})
        embeddings = embedder.transform(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
        np.testing.assert_allclose(features, lda.transform(embeddings), rtol=1e-3)
        classes = json.loads(onnx_session.get_modelmeta().custom_metadata_map["classes"])
        assert classes[probabilities.argmax()] == path.parent.name


class ExportDivergentLinear(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.compiler.is_exporting()


def test_unsupported_export_raises_and_writes_nothing(
    iris, run_cli, working_directory, make_audio_files
):
    custom_autoencoder = fx.Autoencoder(
        ExportDivergentLinear(4, 2), torch.nn.Linear(2, 4), max_epochs=1
    )
    models_by_message = {
        "UMAP cannot": fx.Model.of(fx.PCA(2), fx.UMAP(max_iter=2)).fit(iris[0]),
        "StandardScaler cannot": make_pipeline(StandardScaler(), fx.PCA(2)).fit(iris[0]),
        "LSA cannot": fx.LSA(1).fit(["red fox", "red hen"]),
        "differs from fx": custom_autoencoder.fit(iris[0]),
    }
    for message, model in models_by_message.items():
        with pytest.raises(ValueError, match=message):
            fx.export(model, "model.onnx")
    assert not [*working_directory.iterdir()]
    make_audio_files(working_directory / "sounds", 4)
    run_cli("fit", "pca", "sounds", "--out", "pca")
    assert "(batch, 26)" in run_cli("export", "pca", "--out", "model.onnx", "--no-embedder")


def test_missing_onnxruntime_error_suggests_python_3_14(iris, working_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(
        "fx.runtime.optional_dependencies.sys", SimpleNamespace(version_info=(3, 15))
    )
    with pytest.raises(ImportError, match=r"needs onnxruntime.*Use Python 3\.14"):
        fx.export(fx.PCA(2).fit(iris[0]), "model.onnx")


def test_export_disables_onnxruntime_telemetry(iris, working_directory, monkeypatch):
    import onnxruntime

    session_class, telemetry_values = onnxruntime.InferenceSession, []

    def record_and_create_session(*arguments, **options):
        telemetry_values.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
        return session_class(*arguments, **options)

    monkeypatch.setattr(onnxruntime, "InferenceSession", record_and_create_session)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    fx.export(fx.PCA(2).fit(iris[0]), "model.onnx")
    assert telemetry_values == ["1"]
    assert "ORT_DISABLE_TELEMETRY" not in os.environ


def test_load_with_embedder_accepts_images(run_cli, make_image_files, weights):
    paths = make_image_files(6)
    run_cli("embed", "photos", "--weights", weights, "--layer", "layer1", "--out", "e.parquet")
    run_cli("fit", "pca", "e.parquet", "--n-components", 2, "--out", "pca")
    with pytest.raises(ValueError, match="with_embedder=True"):
        fx.load("pca").transform(paths[0].read_bytes())
    expected = fx.load("pca").transform(fx.read("e.parquet"))[:1]
    fx.load("pca", with_embedder=True).save("pipeline")
    actual = fx.load("pipeline").transform(paths[0].read_bytes())
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_image_autoencoder_export_reports_pixel_range(digits, working_directory):
    fx.DenseAutoencoder(2, hidden=[4], max_epochs=1).fit(digits[0].reshape(-1, 8, 8) / 16).save("m")
    assert fx.export("m", "m.onnx").input.endswith("pixels in 0 to 1")


@pytest.mark.parametrize(
    "steps",
    [
        [fx.TablePreparation(), fx.PCA(2, standardize=True)],
        [fx.DenseAutoencoder(2, hidden=[4], max_epochs=1)],
    ],
)
def test_export_uses_float64_input_when_float32_is_insufficient(steps, rng, working_directory):
    x = np.c_[1.7e9 + 3600 * rng.random(200), rng.normal(size=(200, 2))]
    model = fx.Model.of(*steps).fit(x)
    assert fx.export(model, "model.onnx").input.startswith("rows, float64")
    assert_close(create_session().run(None, {"rows": x})[0], model.transform(x))

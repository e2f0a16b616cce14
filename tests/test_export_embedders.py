"""ONNX export of embedders, verified on items that the export's internal check does not use."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx_registry import cached_onnx_registry  # noqa: F401
from PIL import Image

import fx

TEXTS = ["one Brown hen", "x", "a red fox and a hen"]


def run_onnx(path, **inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return session.run(None, {node.name: inputs[node.name] for node in session.get_inputs()})[0]


def tokenize_texts(texts):
    from tokenizers import Tokenizer

    encodings = Tokenizer.from_file("model.tokenizer.json").encode_batch(texts)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings]),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
    }


def test_exported_mfcc_takes_clips_of_any_length(rng, working_directory):
    import onnx

    mfcc = fx.MFCC(sample_rate=8000, deltas=1)
    model = fx.Model.of(mfcc, fx.PCA(3)).fit(rng.normal(size=(8, 3000)).astype("f4"))
    fx.export(model, "model.onnx")
    for shape in ((5, 7001), (1, 40)):
        clips = rng.normal(size=shape).astype("f4")
        actual = run_onnx("model.onnx", waveforms=clips)
        np.testing.assert_allclose(actual, model.transform(clips), atol=2e-3)
    metadata = {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}
    assert json.loads(metadata["sample_rate"]) == 8000


def test_export_writes_both_towers(image_text_models, make_image_files, run_cli):
    [path], weights = make_image_files(1), image_text_models["clip"]
    run_cli("embed", "photos", "--weights", weights, "--out", "photos.parquet")
    assert "model.text.onnx" in run_cli("export", "photos.parquet", "--out", "model.onnx")
    embedder = fx.ImageTextEmbedder(weights, precision="float32")
    pixels = np.array(Image.open(path))[None]
    expected = embedder(torch.tensor(pixels).permute(0, 3, 1, 2))
    np.testing.assert_allclose(run_onnx("model.onnx", images=pixels), expected, atol=3e-4)
    actual = run_onnx("model.text.onnx", **tokenize_texts(TEXTS))
    np.testing.assert_allclose(actual, embedder.transform_texts(TEXTS), atol=1e-5)


@pytest.mark.filterwarnings("ignore:the exported tokenizer cuts")
def test_exported_tokenizer_adds_prompt(text_model, working_directory):
    embedder = fx.TextEmbedder(text_model, prompt="Query: ", precision="float32")
    fx.export(embedder, "model.onnx")
    actual = run_onnx("model.onnx", **tokenize_texts(TEXTS))
    np.testing.assert_allclose(actual, embedder.transform(TEXTS), atol=1e-5)


def test_export_keeps_foreign_tokenizer_file(image_text_models, working_directory):
    Path("model.tokenizer.json").write_text("mine")
    with pytest.raises(FileExistsError, match="fx did not write it"):
        fx.export(fx.ImageTextEmbedder(image_text_models["clip"]), "model.onnx")


def test_failed_text_tower_leaves_no_file(image_text_models, working_directory, monkeypatch):
    def write_image_tower_only(graph, path, runtime):
        if graph.tokenizer is not None:
            raise fx.FxError("the text tower failed")
        fx.runtime.files.write_bytes(path, b"image tower")

    monkeypatch.setattr("fx.onnx_export._write_graph", write_image_tower_only)
    with pytest.raises(fx.FxError, match="text tower failed"):
        fx.export(fx.ImageTextEmbedder(image_text_models["clip"]), "model.onnx")
    assert not [*working_directory.iterdir()]

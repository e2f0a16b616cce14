"""`ImageTextEmbedder`, against transformers' own models and processors."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fx

TEXTS = ["a red fox", "", "two brown hens on a wall.", "a red fox", "ox"]


@pytest.fixture(scope="module", params=["clip", "siglip"])
def embedder(request, image_text_models):
    return fx.ImageTextEmbedder(image_text_models[request.param], precision="float32").fit()


@pytest.fixture
def editable_model(image_text_models, tmp_path):
    return shutil.copytree(image_text_models["clip"], tmp_path / "model")


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def run_transformers(directory, paths, texts):
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

    images = AutoImageProcessor.from_pretrained(directory)([*map(Image.open, paths)])
    tokens = AutoTokenizer.from_pretrained(directory)(
        texts, padding="max_length", max_length=32, truncation=True, return_tensors="pt"
    )
    with torch.no_grad():
        model = AutoModel.from_pretrained(directory)
        return model(tokens["input_ids"], torch.stack([*map(torch.as_tensor, images.pixel_values)]))


def test_embeddings_and_probabilities_match_transformers(embedder, make_image_files):
    paths, labels = make_image_files(9), ["fox", "brown hen", "ox"]
    expected = run_transformers(embedder.weights, paths, [f"a photo of {x}." for x in labels])
    np.testing.assert_allclose(
        features := embedder.transform(paths), expected.image_embeds, 0, 1e-5
    )
    probabilities = expected.logits_per_image.softmax(dim=1)
    np.testing.assert_allclose(embedder.score_labels(features, labels), probabilities, atol=1e-4)
    assert embedder.classify(paths, labels).tolist() == [labels[i] for i in probabilities.argmax(1)]


def test_large_jpeg_matches_transformers(embedder, rng, tmp_path):
    from transformers import AutoImageProcessor

    # At a reduced scale the size is rounded up, which would move this image's crop by a pixel.
    path, colors = tmp_path / "large.jpg", rng.integers(0, 256, (20, 30, 3), np.uint8)
    Image.fromarray(colors).resize((1601, 1025)).save(path)
    resized = AutoImageProcessor.from_pretrained(embedder.weights)(
        Image.open(path), do_normalize=False, return_tensors="pt"
    )
    expected = embedder(resized.pixel_values).numpy()
    assert (embedder.transform([path]) * expected).sum() > 0.9995


def test_texts_match_transformers_in_any_batch(embedder, make_image_files, rng, monkeypatch):
    monkeypatch.setattr("fx.embedding.image_text.embedder._WINDOW_SIZE", 40)
    texts = TEXTS + ["".join(rng.choice([*"abc "], n)) for n in rng.integers(1, 32, 60)]
    expected = run_transformers(embedder.weights, make_image_files(1), texts).text_embeds
    np.testing.assert_allclose(embedder.transform_texts(texts), expected, atol=1e-5)
    np.testing.assert_allclose(embedder.transform_texts(texts[:1]), expected[:1], atol=1e-5)
    np.testing.assert_allclose(embedder.forward_tokens(embedder.tokenize(texts)), expected, 0, 1e-5)


def test_texts_are_lowercased_as_in_training(embedder):
    features = embedder.transform_texts(["A Red FOX", "a red fox"])
    np.testing.assert_allclose(features[0], features[1], atol=1e-6)


def test_long_text_is_truncated_with_warning(embedder):
    with pytest.warns(UserWarning, match=r"1 of 2 texts was cut to 32 tokens \(row 1\)"):
        features = embedder.transform_texts(["a" * 31, "a" * 10**6])
    np.testing.assert_allclose(features[0], features[1], atol=1e-6)


def test_no_texts_give_no_rows(embedder):
    assert embedder.transform_texts([]).shape == (0, len(embedder.get_feature_names_out()))


def test_saved_model_embeds_texts_without_original_files(editable_model, tmp_path):
    embedder = fx.ImageTextEmbedder(str(editable_model))
    expected = embedder.transform_texts(TEXTS)
    embedder.save(tmp_path / "saved")
    shutil.rmtree(editable_model)
    np.testing.assert_allclose(
        fx.load(tmp_path / "saved").transform_texts(TEXTS), expected, 0, 1e-6
    )


def test_sharded_weights_give_same_features(editable_model):
    from transformers import AutoModel

    expected = fx.ImageTextEmbedder(str(editable_model)).transform_texts(TEXTS)
    model = AutoModel.from_pretrained(editable_model)
    (editable_model / "model.safetensors").unlink()
    model.save_pretrained(editable_model, max_shard_size="20KB")
    actual = fx.ImageTextEmbedder(str(editable_model)).transform_texts(TEXTS)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.gpu
def test_texts_on_gpu_match_cpu(embedder):
    actual = fx.ImageTextEmbedder(embedder.weights, device="cuda").transform_texts(TEXTS)
    expected = fx.ImageTextEmbedder(embedder.weights, device="cpu").transform_texts(TEXTS)
    assert (actual * expected).sum(axis=1).min() > 0.999


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("transform_texts", ["one text"], "not one text"),
        ("transform_texts", [["a", None]], "row 1 is not a text"),
        ("classify", [[], "fox"], "at least two class names"),
        ("classify", [[], ["red_fox", "Red fox"]], "one class twice"),
        ("score_labels", [np.zeros((2, 3)), ["a", "b"]], r"should have shape \(images, "),
    ],
)
def test_invalid_argument_is_named(embedder, method, arguments, message):
    with pytest.raises(fx.FxError, match=message):
        getattr(embedder, method)(*arguments)


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("config.json", {"model_type": "siglip2"}, "NaFlex"),
        ("config.json", {"model_type": "bert"}, "not a CLIP or SigLIP model"),
        ("config.json", {"auto_map": {"AutoModel": "custom.Model"}}, "never runs"),
        ("config.json", {"projection_dim": 5}, "cannot load the weights"),
        ("preprocessor_config.json", {"do_pad": True}, "sets do_pad=True"),
        ("preprocessor_config.json", {"do_center_crop": False}, "sets size="),
        ("preprocessor_config.json", {"resample": 0}, "sets resample=0"),
    ],
)
def test_unsupported_setting_is_refused(editable_model, file, values, message):
    update_json(editable_model / file, **values)
    with pytest.raises(fx.FxError, match=message):
        fx.ImageTextEmbedder(str(editable_model)).fit()


def test_truncated_weights_raise_fx_error(editable_model):
    path = Path(editable_model, "model.safetensors")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(fx.FxError, match="cannot load the weights"):
        fx.ImageTextEmbedder(str(editable_model)).fit()


def test_missing_transformers_error_gives_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"pip install 'fx-features\[text\]'"):
        fx.ImageTextEmbedder().fit()

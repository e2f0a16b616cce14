"""Common embedder contract, parametrized over all embedders."""

import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from speech_model import write_speech_model
from tracing import assert_traceable

import fx


@pytest.fixture(
    params=[
        "transformer",
        "convolutions",
        "vit",
        "clip",
        "texts",
        "mfcc",
        "whisper",
        "wav2vec2",
        "sift",
    ]
)
def embedder_case(request, make_timm_model, rng):
    """An unfitted embedder, an input for `transform`, and a tensor for `forward`."""
    thumbnails = rng.integers(0, 256, (3, 9, 9, 3), np.uint8)
    images = np.stack([Image.fromarray(thumbnail).resize((64, 64)) for thumbnail in thumbnails])
    pixels = torch.tensor(images).permute(0, 3, 1, 2) / 255
    if request.param == "texts":
        embedder = fx.TextEmbedder(request.getfixturevalue("text_model"), precision="float32")
        texts = ["red fox", "a", "brown hen"]
        return embedder, texts, clone(embedder).tokenize(texts)
    if request.param == "mfcc":
        clips = rng.normal(size=(3, 2000)).astype("f4")
        return fx.MFCC(deltas=2), clips, torch.tensor(clips)
    if request.param in ("whisper", "wav2vec2"):
        directory = request.getfixturevalue("tmp_path_factory").mktemp("speech")
        weights = write_speech_model(directory, request.param)
        clips = rng.normal(size=(3, 2000)).astype("f4") / 9
        return fx.AudioEmbedder(weights, precision="float32"), clips, torch.tensor(clips)
    if request.param == "sift":
        return fx.SIFT(3), images, pixels
    if request.param == "vit":
        directory = request.getfixturevalue("make_vision_model")("vit")
        return fx.ImageEmbedder(directory, precision="float32"), images, pixels
    if request.param == "clip":
        directory = request.getfixturevalue("image_text_models")["clip"]
        return fx.ImageTextEmbedder(directory, precision="float32"), images, pixels
    architecture = "vit_tiny_patch16_224" if request.param == "transformer" else "convnext_atto"
    return (
        fx.ImageEmbedder(make_timm_model(architecture), image_size=64, precision="float32"),
        images,
        pixels,
    )


def assert_cosine_similar(actual, expected):
    assert torch.cosine_similarity(torch.as_tensor(actual), torch.as_tensor(expected)).min() > 0.999


def test_serialization_preserves_transform(embedder_case, tmp_path):
    embedder, X, x = embedder_case
    rng_state = torch.get_rng_state()
    expected = embedder.set_params(device="cpu").fit_transform(X)
    assert expected.shape == (3, len(embedder.get_feature_names_out()))
    assert expected.dtype == "f4"
    assert embedder.transform(X[:0]).shape == (0, expected.shape[1])
    assert_cosine_similar(embedder(x), expected)
    fx.save(fx.Model.of(embedder, fx.PCA(1).fit(expected)), tmp_path / "model")
    restored_model = clone(embedder)
    torch.nn.Sequential(restored_model).load_state_dict(torch.nn.Sequential(embedder).state_dict())
    loaded_model, unpickled_model = (
        fx.load(tmp_path / "model")[0],
        pickle.loads(pickle.dumps(embedder)),
    )
    for model_copy in (
        loaded_model,
        unpickled_model,
        restored_model,
        copy.deepcopy(embedder),
        clone(embedder).fit(X),
    ):
        np.testing.assert_allclose(model_copy.transform(X), expected, atol=1e-5)
        assert model_copy.settings_ == embedder.settings_
    assert rng_state.equal(torch.get_rng_state())
    assert str(tmp_path.parent).encode() not in (tmp_path / "model").read_bytes()


def test_embedder_is_frozen_but_propagates_gradients(embedder_case):
    embedder, X, x = embedder_case
    initial_state, expected = copy.deepcopy(embedder.fit(X).state_dict()), embedder(x)
    model = torch.nn.Sequential(embedder, torch.nn.Linear(expected.shape[1], 1))
    optimizer = torch.optim.AdamW(model.train().requires_grad_().parameters())
    is_differentiable = x.is_floating_point() and not embedder.requires_fit
    model(x.requires_grad_(is_differentiable)).sum().backward()
    optimizer.step()
    assert not is_differentiable or x.grad.abs().sum() > 0
    torch.testing.assert_close(embedder.state_dict(), initial_state, rtol=0, atol=0)
    torch.testing.assert_close(embedder(x), expected)


def test_embedder_is_traceable(embedder_case):
    embedder, _, x = embedder_case
    if not embedder.requires_fit:
        assert_traceable(embedder, x)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_gpu_matches_cpu(embedder_case, device, tmp_path):
    embedder, X, x = embedder_case
    expected = clone(embedder).set_params(device="cpu").fit_transform(X)
    if has_network := "precision" in embedder.get_params():
        embedder.set_params(precision="auto")
    with torch.device("cuda"):
        assert_cosine_similar(
            torch.tensor(embedder.set_params(device=device).fit_transform(X)).cpu(), expected
        )
    assert embedder.precision_ == ("float16" if has_network else "float32")
    embedder.save(tmp_path / "model")
    gpu_features = fx.load(tmp_path / "model", "cuda")(x.cuda())
    assert gpu_features.is_cuda
    assert_cosine_similar(gpu_features.cpu(), expected)


@pytest.mark.gpu
def test_long_audio_on_gpu_matches_cpu(rng):
    audio = rng.normal(size=700_000)
    actual, expected = (
        fx.MFCC(deltas=1, device=device).transform(audio) for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_interrupted_fit_preserves_state(embedder_case, monkeypatch):
    embedder, X, _ = embedder_case
    expected, settings = embedder.fit_transform(X), embedder.settings_

    def clear_state_and_interrupt(*arguments):
        arguments[0]._state.clear()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(embedder), "move_to_device", clear_state_and_interrupt)
        embedder.fit(X)
    assert embedder._state
    assert embedder.settings_ == settings
    np.testing.assert_array_equal(embedder.transform(X), expected)

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from torchvision.models import ResNet50_Weights
from torchvision.models.feature_extraction import create_feature_extractor

import fx
from fx.embedding.image import fused
from fx.runtime.devices import has_fast_bfloat16


def compute_cosine_similarity(actual, expected):
    return torch.cosine_similarity(torch.as_tensor(actual), torch.as_tensor(expected)).numpy()


def preprocess_images(paths):
    return torch.stack(
        [ResNet50_Weights.IMAGENET1K_V1.transforms()(Image.open(path)) for path in paths]
    )


@pytest.fixture(scope="module")
def embedder(weights):
    return fx.ResNet50Embedder(weights, precision="float32", device="cpu")


@pytest.mark.parametrize("use_fusion", [True, False])
def test_fused_and_unfused_outputs_match_torchvision(
    use_fusion, embedder, torchvision_resnet, make_image_files, monkeypatch
):
    if not use_fusion:  # as in a build of torch without oneDNN
        monkeypatch.setattr(fused, "can_fuse", lambda *_: False)
    embedder = clone(embedder)
    paths = make_image_files(32)
    expected = torchvision_resnet(preprocess_images(paths[:3]))
    single_output, small_output, large_output = (
        embedder.transform(inputs) for inputs in (paths[0], paths[:3], paths)
    )
    assert single_output.shape == (1, 2048)
    for actual in (single_output, small_output, large_output[:3]):
        np.testing.assert_allclose(actual, expected[: len(actual)], rtol=2e-3, atol=2e-3)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_cpu_inference_uses_fused_convolutions(embedder, make_image_files):
    with torch.profiler.profile() as profile:
        embedder.transform(make_image_files(1))
    assert sum("_convolution_pointwise" in event.name for event in profile.events()) >= 53
    assert fused.can_fuse(torch.bfloat16) or not has_fast_bfloat16(torch.device("cpu"))


def test_bfloat16_keeps_first_block_in_float32(embedder, make_image_files):
    network = embedder.fit()._network.copy_for_inference(torch.bfloat16, torch.device("cpu"))
    layer_dtypes = {
        n: module.weight.dtype for n, module in network.named_modules() if hasattr(module, "weight")
    }
    float32_layers = [name for name, dtype in layer_dtypes.items() if dtype == torch.float32]
    assert float32_layers == [
        "conv1",
        *(f"layer1.0.{n}" for n in ("conv1", "conv2", "conv3", "downsample")),
    ]
    paths = make_image_files(1)
    bfloat16_features = np.stack(
        [batch.values for batch in embedder.embed_items(paths, 1, "bfloat16")]
    )
    assert (
        0.999 < compute_cosine_similarity(bfloat16_features, embedder.transform(paths)).item() < 1
    )


def test_concurrent_first_calls_match_serial_call(weights, make_image_files):
    paths, embedder = make_image_files(8), fx.ResNet50Embedder(weights, layer="layer1")
    with ThreadPoolExecutor(8) as pool:
        actual = np.concatenate(list(pool.map(embedder.transform, paths)))
    np.testing.assert_allclose(actual, embedder.transform(paths), atol=1e-5)


def test_default_weights_match_timm(data_directory):
    import timm

    try:
        embedder = fx.ResNet50Embedder().fit()
    except ConnectionError:
        pytest.skip("the model hub cannot be reached")
    paths = sorted(data_directory.glob("photos/*/*"))[::4]
    timm_model = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(timm_model))
    with torch.no_grad():
        expected = torch.cat([timm_model(transform(Image.open(path))[None]) for path in paths[::5]])
    features = embedder.transform(paths)
    assert compute_cosine_similarity(features[::5], expected).min() > 0.999
    assert (
        cross_val_score(LogisticRegression(), features, [p.parent.name for p in paths]).mean() > 0.7
    )


@pytest.mark.parametrize("pooling", ["average", "max", "gem", "none"])
def test_layer_and_pooling_options_match_torchvision(
    pooling, weights, torchvision_resnet, make_image_files
):
    paths, layer_names = make_image_files(2), ["layer2", "layer1"]
    feature_maps = create_feature_extractor(torchvision_resnet, layer_names)(
        preprocess_images(paths)
    )
    pooling_function = {
        "average": lambda x: x.mean(dim=(2, 3)),
        "max": lambda x: x.amax(dim=(2, 3)),
        "gem": lambda x: (x**3).mean(dim=(2, 3)) ** (1 / 3),
        "none": lambda x: x.flatten(1),
    }[pooling]
    expected = torch.nn.functional.normalize(
        torch.cat([pooling_function(feature_maps[name]) for name in layer_names], dim=1)
    )
    embedder = fx.ResNet50Embedder(
        weights,
        layer=layer_names,
        pooling=pooling,
        normalize=True,
        precision="float32",
        device="cpu",
    )
    np.testing.assert_allclose(embedder.transform(paths), expected, atol=2e-4)


@pytest.mark.parametrize("resize", ["crop", "pad"])
def test_all_input_types_give_same_embedding(resize, weights, make_image_files):
    [path] = make_image_files(1)
    embedder = fx.ResNet50Embedder(
        weights, layer="layer1", resize=resize, precision="float32", device="cpu"
    )
    expected, pixels = embedder.transform([path]), np.array(Image.open(path))[None]
    nchw_pixels = torch.tensor(pixels).permute(0, 3, 1, 2)
    for X in (
        "photos",
        [Image.open(path)],
        pixels,
        nchw_pixels,
        np.array([str(path)]),
        torch.utils.data.DataLoader(nchw_pixels),
    ):
        np.testing.assert_array_equal(embedder.transform(X), expected)
    for actual in (embedder.transform(pixels / 255), embedder(nchw_pixels / 255)):
        np.testing.assert_allclose(actual, expected, atol=0.01)
    with pytest.raises(ValueError, match="floats in 0 to 1"):
        embedder.transform(pixels.astype(float))


def test_pad_resize_keeps_edges_of_tall_image(weights):
    blank_image, marked_image = np.zeros((2, 300, 60, 3), "u1")
    marked_image[:40] = 255
    for resize in ("crop", "pad"):
        blank_features, marked_features = fx.ResNet50Embedder(
            weights, layer="layer1", resize=resize
        ).transform([blank_image, marked_image])
        assert np.array_equal(blank_features, marked_features) == (resize == "crop")


def test_embedder_is_frozen_but_propagates_gradients(embedder):
    model = torch.nn.Sequential(copy.deepcopy(embedder.fit()), torch.nn.Linear(2048, 1)).train()
    x, optimizer = (
        torch.rand(1, 3, 32, 32, requires_grad=True),
        torch.optim.AdamW(model.parameters()),
    )
    model.requires_grad_()(x).sum().backward()
    optimizer.step()
    assert x.grad.abs().sum() > 0
    torch.testing.assert_close(model[0].state_dict(), embedder.state_dict(), rtol=0, atol=0)


def test_embedder_fits_in_pipeline_and_serializes(weights, make_image_files):
    paths, labels = make_image_files(40), np.arange(40) % 2
    pipeline = make_pipeline(
        fx.ResNet50Embedder(weights, layer="layer1"), fx.PCA(3), LogisticRegression(alpha=1e-5)
    )
    assert pipeline.fit(paths[:32], labels[:32]).score(paths[32:], labels[32:]) == 1
    fx.save(pipeline[:2], "model")
    restored_model = fx.ResNet50Embedder("nowhere")
    restored_model.load_state_dict(pipeline[0].state_dict())
    np.testing.assert_allclose(
        restored_model.transform(paths[:1]), pipeline[0].transform(paths[:1]), atol=1e-2
    )
    for model_copy in (fx.load("model"), pickle.loads(pickle.dumps(pipeline[:2]))):
        np.testing.assert_allclose(
            model_copy.transform(paths[:2]), pipeline[:2].transform(paths[:2]), atol=1e-2
        )


def test_decode_error_names_file(embedder, make_image_files, working_directory):
    (working_directory / "bad.jpg").write_text("text")
    with pytest.raises(ValueError, match=r"bad\.jpg: not an image"):
        embedder.transform([*make_image_files(1), "bad.jpg"])


def test_unavailable_or_incomplete_weights_raise(
    torchvision_resnet, working_directory, monkeypatch
):
    def raise_network_error(*arguments):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_network_error)
    monkeypatch.setattr("torch.hub.download_url_to_file", raise_network_error)
    monkeypatch.setenv("TORCH_HOME", str(working_directory))
    state_dict = torchvision_resnet.state_dict()
    torch.save(
        {key: tensor for key, tensor in state_dict.items() if "layer3" not in key}, "part.pth"
    )
    (working_directory / "page.pth").write_text("<html>")
    for name, message in (
        ("some/model", "could not download"),
        ("IMAGENET1K_V2", "could not download"),
        ("missing.pth", "there are no weights"),
        ("page.pth", "not a complete weights file"),
        ("part.pth", "layer3.0.conv1.weight is missing"),
    ):
        with pytest.raises((ValueError, OSError), match=message):
            fx.ResNet50Embedder(name).fit()
    torch.save(state_dict, working_directory / "hub/checkpoints/resnet50-11ad3fa6.pth")
    settings = fx.ResNet50Embedder("IMAGENET1K_V2").settings_
    assert settings["preprocessing"]["short_side"] == 232


@pytest.mark.gpu
def test_gpu_matches_cpu(embedder, weights, make_image_files):
    paths, x = make_image_files(3), torch.rand(3, 3, 40, 50)
    gpu_embedder = fx.ResNet50Embedder(weights, batch_size=2, device="cuda")
    assert (
        compute_cosine_similarity(gpu_embedder.transform(paths), embedder.transform(paths)).min()
        > 0.999
    )
    with torch.device("cuda"):
        features = gpu_embedder.transform(x), embedder.transform(x)
    assert compute_cosine_similarity(*features).min() > 0.999
    assert compute_cosine_similarity(gpu_embedder(x.cuda()).cpu(), embedder(x)).min() > 0.999


@pytest.mark.gpu
def test_float16_overflow_falls_back_to_float32(weights, make_image_files):
    embedder = fx.ResNet50Embedder(weights, layer="layer1", device="cuda").fit()
    embedder._network.conv1.weight *= 1e6
    for X in (make_image_files(1), torch.rand(1, 3, 32, 32)):
        features = np.asarray(embedder.transform(X))
        assert np.isfinite(features).all()
        assert features.max() > 65_504

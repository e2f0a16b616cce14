import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from torchvision import transforms

import fx
from fx.embedding.image.resnet import ResNet
from fx.embedding.registry import select_embedder_class

VIT, CONVNEXT = "vit_tiny_patch16_224", "convnext_atto"


def load_timm_reference(name, paths, image_size=224, **arguments):
    """Return timm's model and `paths` as a batch preprocessed by timm."""
    source = f"local-dir:{name}" if Path(name).exists() else name
    model = timm.create_model(source, pretrained=True, num_classes=0, **arguments).eval()
    config = timm.data.resolve_model_data_config(model) | {
        "input_size": (3, image_size, image_size)
    }
    preprocess = timm.data.create_transform(**config)
    return model.requires_grad_(False), torch.stack([preprocess(Image.open(p)) for p in paths])


@pytest.mark.parametrize(
    ("architecture", "config", "image_size"),
    [
        (VIT, {}, None),
        (VIT, {}, 288),
        (CONVNEXT, {}, None),
        (CONVNEXT, {"crop_mode": "squash"}, 96),
    ],
)
def test_embedding_matches_timm(
    architecture, config, image_size, make_timm_model, make_image_files
):
    directory, paths = make_timm_model(architecture, **config), make_image_files(3)
    size_options = {"img_size": image_size or 224} if architecture == VIT else {}
    model, x = load_timm_reference(directory, paths, image_size or 224, **size_options)
    embedder = fx.ImageEmbedder(directory, image_size=image_size, precision="float32", device="cpu")
    np.testing.assert_allclose(embedder.transform(paths), model(x), atol=2e-3)
    pixels = torch.tensor(np.array(Image.open(paths[0]))).permute(2, 0, 1)[None]
    np.testing.assert_allclose(embedder(pixels / 255), model(x[:1]), atol=0.03)


def test_fixed_size_model_defaults_to_native_image_size(make_timm_model, make_image_files):
    # With fixed_input_size=False, fx does not pass img_size to timm.
    directory, paths = make_timm_model(VIT, fixed_input_size=False), make_image_files(1)
    model, x = load_timm_reference(directory, paths, 288)
    actual = fx.ImageEmbedder(directory, precision="float32", device="cpu").transform(paths)
    np.testing.assert_allclose(actual, model(x), atol=2e-3)
    with pytest.raises(ValueError, match="at 96 pixels"):
        fx.ImageEmbedder(directory, image_size=96).fit()


def test_layer_and_pooling_options_match_timm(make_timm_model, make_image_files):
    paths = make_image_files(2)

    def compute_features(directory, **options):
        return fx.ImageEmbedder(directory, precision="float32", device="cpu", **options).transform(
            paths
        )

    model, x = load_timm_reference(directory := make_timm_model(CONVNEXT), paths)
    feature_maps = model.forward_intermediates(x, [2, 0], intermediates_only=True)
    expected = torch.cat([stage.amax(dim=(2, 3)) for stage in reversed(feature_maps)], dim=1)
    actual = compute_features(directory, layer=["stages.2", "stages.0"], pooling="max")
    np.testing.assert_allclose(actual, expected, atol=0.02)
    for options, message in (
        ({"layer": "stage2"}, "stages.2"),
        ({"pooling": "token"}, "class token"),
    ):
        with pytest.raises(ValueError, match=message):
            compute_features(directory, **options)
    model, x = load_timm_reference(directory := make_timm_model(VIT), paths, img_size=224)
    [(patch_tokens, class_token)] = model.forward_intermediates(
        x, [0], return_prefix_tokens=True, intermediates_only=True
    )
    np.testing.assert_allclose(
        compute_features(directory, layer="blocks.0"), class_token[:, 0], atol=2e-3
    )
    actual = compute_features(directory, layer="blocks.0", pooling="average")
    np.testing.assert_allclose(actual, patch_tokens.mean(dim=(2, 3)), atol=2e-3)
    swin_options = {"embed_dim": 6, "depths": [1] * 4, "num_heads": [1] * 4}  # channels-last output
    model, x = load_timm_reference(
        directory := make_timm_model("swin_tiny_patch4_window7_224", swin_options), paths
    )
    np.testing.assert_allclose(compute_features(directory, pooling="average"), model(x), atol=2e-3)


@pytest.fixture(scope="module")
def resnet_directory(make_timm_model):
    """A ResNet-26 whose batch norms are far from the identity."""
    path, generator = Path(make_timm_model("resnet26", {}), "model.safetensors"), torch.Generator()
    state_dict = {key: tensor.clone() for key, tensor in load_file(path).items()}
    for tensor in state_dict.values():
        if tensor.ndim == 1:
            tensor.uniform_(0.3, 0.9, generator=generator)
    save_file(state_dict, path)
    return str(path.parent)


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({}, True),
        ({"layer": ["layer2", "layer1"], "pooling": "none"}, True),
        ({"layer": "layer1.0"}, False),
    ],
)
def test_plain_resnet_is_fused_and_matches_timm(options, is_fused, resnet_directory):
    embedder = fx.ImageEmbedder(
        resnet_directory, image_size=32, precision="float32", device="cpu", **options
    )
    x = torch.rand(2, 3, 40, 40)
    expected = embedder(x)  # `forward` runs timm's module
    torch.testing.assert_close(embedder.transform(x), expected, rtol=1e-4, atol=1e-4)
    assert isinstance(embedder._get_inference_network(torch.float32), ResNet) == is_fused


def test_resnet_with_model_arguments_is_not_fused(make_timm_model):
    embedder = fx.ImageEmbedder(make_timm_model("resnet26", {"act_layer": "gelu"}), image_size=32)
    assert not isinstance(embedder.fit()._get_inference_network(torch.float32), ResNet)


@pytest.mark.simulated
@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_plain_resnet_replays_graph_on_gpu(
    device, resnet_directory, count_kernels, make_image_files
):
    paths, options = make_image_files(8), {"layer": "layer1", "image_size": 16, "batch_size": 1}
    with count_kernels() as counters:
        actual = fx.ImageEmbedder(resnet_directory, device=device, **options).transform(paths)
    expected = fx.ImageEmbedder(resnet_directory, device="cpu", **options).transform(paths)
    assert counters.kernels["replay"] == 7
    assert counters.kernels["cudnn_convolution_add_relu"]
    assert torch.cosine_similarity(torch.tensor(actual), torch.tensor(expected)).min() > 0.999


def test_batch_is_split_when_memory_runs_out():
    class MemoryLimitedNetwork(nn.Module):
        def forward(self, x):
            batch_sizes.append(len(x))
            if len(x) > 1:
                raise torch.OutOfMemoryError
            return x

    batch_sizes, x = [], torch.rand(32, 3, 8, 8)
    options = {"image_size": 8, "precision": "float32", "device": "cpu"}
    actual = fx.ImageEmbedder(MemoryLimitedNetwork(), **options).transform(x)
    torch.testing.assert_close(actual, fx.ImageEmbedder(nn.Identity(), **options).transform(x))
    assert batch_sizes[-4:] == [1] * 4


class CustomNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.ReLU(inplace=True))

    def forward(self, x):
        return self.stem(x).view(len(x), -1)


def test_custom_module_is_embedded_saved_and_loaded(make_image_files):
    network, paths = CustomNetwork(), make_image_files(2)
    embedder = fx.ImageEmbedder(
        network, image_size=28, mean=[0] * 3, std=[1] * 3, precision="float32"
    )
    actual = embedder.set_params(device="cpu").transform(paths)
    assert network.training
    assert network.stem[0].weight.requires_grad
    assert not list(embedder.parameters())
    preprocess = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(28)])
    x = torch.stack([transforms.ToTensor()(preprocess(Image.open(path))) for path in paths])
    np.testing.assert_allclose(actual, network.eval()(x).detach(), atol=0.01)
    embedder.save("model")
    with pytest.raises(ValueError, match=r"fx\.load\(path, weights=CustomNetwork\(\.\.\.\)\)"):
        fx.load("model")
    with pytest.raises(ValueError, match="do not fit"):
        fx.load("model", weights=nn.Conv2d(3, 2, 1))
    np.testing.assert_array_equal(
        fx.load("model", weights=CustomNetwork()).transform(paths), actual
    )
    pre_relu_features = embedder.set_params(layer="stem.1", pooling="none").transform(paths)
    assert pre_relu_features.min() < 0  # The following in-place ReLU must not overwrite it.


def test_transform_accepts_bytes_and_file_objects(make_timm_model, make_image_files):
    [path], embedder = make_image_files(1), fx.ImageEmbedder(make_timm_model(CONVNEXT))
    expected, image_bytes = embedder.transform(path), path.read_bytes()
    file_object = type("Upload", (), {"read": lambda _: image_bytes})()
    with path.open("rb") as file:
        for X in (image_bytes, [image_bytes], file, file, [io.BytesIO(image_bytes)], file_object):
            np.testing.assert_array_equal(embedder.transform(X), expected)
    with pytest.raises(ValueError, match="X, row 1: not an image"):
        embedder.transform([image_bytes, b"<html>"])


def test_auto_precision_uses_float32_for_unstable_network(make_image_files, monkeypatch):
    monkeypatch.setattr("fx.embedding.network_embedder.has_fast_bfloat16", lambda _: True)
    stable_network, unstable_network = (
        nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1)) for _ in range(2)
    )
    with torch.no_grad():  # Layer 1 subtracts layer 0's offset: catastrophic cancellation.
        unstable_network[0].bias += 300
        unstable_network[1].bias -= 300 * unstable_network[1].weight.sum(dim=(1, 2, 3))
    paths = make_image_files(2)
    for module, precision in ((stable_network, "bfloat16"), (unstable_network, "float32")):
        auto_embedder, float32_embedder = (
            fx.ImageEmbedder(module, image_size=16, precision=p, device="cpu")
            for p in ("auto", "float32")
        )
        is_equal = np.array_equal(auto_embedder.transform(paths), float32_embedder.transform(paths))
        assert auto_embedder.precision_ == precision
        assert is_equal == (precision == "float32")


def test_config_cannot_trigger_download_or_code_execution(make_timm_model):
    config_path = Path(make_timm_model(CONVNEXT)) / "config.json"
    config = json.loads(config_path.read_text())
    for modified_config, message in (
        (config | {"architecture": "hf-hub:some/model"}, "no architecture"),
        (config | {"model_args": {"checkpoint_path": "other.pth"}}, "may not set"),
        ({"epochs": 3}, "not a timm or transformers model"),
    ):
        config_path.write_text(json.dumps(modified_config))
        with pytest.raises(ValueError, match=message):
            fx.ImageEmbedder(str(config_path.parent)).fit()


def test_bare_checkpoint_selects_resnet50_despite_adjacent_config(working_directory):
    (working_directory / "best.pth").touch()
    (working_directory / "config.json").write_text('{"epochs": 3}')
    assert select_embedder_class("images", "best.pth") is fx.ResNet50Embedder


def test_embed_command_accepts_timm_model(run_cli, make_timm_model, make_image_files):
    directory, paths = make_timm_model(VIT), make_image_files(6)
    arguments = ("embed", "photos", "--weights", directory, "--out", "e.parquet")
    assert "6 now" in run_cli(*arguments, "--image-size", 64)
    assert "other" in run_cli(*arguments, fails=True)
    assert "--n-mfcc does not apply to images" in run_cli(*arguments, "--n-mfcc", 3, fails=True)
    expected = fx.ImageEmbedder(directory, image_size=64).transform(sorted(paths))
    np.testing.assert_allclose(fx.read("e.parquet").collect().values, expected, atol=1e-5)
    run_cli("fit", "pca", "e.parquet", "--n-components", 2, "--out", "pca")
    run_cli("transform", "pca", "photos", "--out", "direct.csv")
    actual = pd.read_csv("direct.csv")[["pca0", "pca1"]]
    np.testing.assert_allclose(actual, fx.load("pca").transform(expected), atol=1e-4)


def test_dinov2_matches_timm_and_classifies_flowers(data_directory):
    model_id = "timm/vit_small_patch14_dinov2.lvd142m"
    try:
        embedder = fx.ImageEmbedder(model_id).fit()
    except ConnectionError:
        pytest.skip("the model hub cannot be reached")
    paths = sorted(data_directory.glob("photos/*/*"))[::16]
    features = embedder.transform(paths)
    model, x = load_timm_reference(model_id.removeprefix("timm/"), paths[:2], img_size=224)
    assert torch.cosine_similarity(torch.tensor(features[:2]), model(x)).min() > 0.999
    labels = [path.parent.name for path in paths]
    assert cross_val_score(KNeighborsClassifier(1), features, labels).mean() > 0.8

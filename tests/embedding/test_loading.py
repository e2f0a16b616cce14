"""Models load as in their upstream libraries, or raise an error that names the setting."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sklearn.base import clone
from torch import nn

import fx
from fx.exceptions import FxError

FLOAT32_CPU_OPTIONS = {"precision": "float32", "device": "cpu"}
TEXTS = ["Red fox", "a red hen, 12 eggs.", "word " * 5]

pytestmark = pytest.mark.filterwarnings("ignore:.* cut to")


def rewrite_weights(directory, rename_key):
    path = Path(directory, "model.safetensors")
    state_dict = {rename_key(key): tensor.clone() for key, tensor in load_file(path).items()}
    save_file({key: tensor for key, tensor in state_dict.items() if key}, path)


def update_json(path, **settings):
    config = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(config | settings))


@pytest.mark.parametrize(
    "prefix",
    ["_orig_mod.", "model.", "model._orig_mod.", "module.", "model.module.", "module.model."],
)
def test_wrapper_prefix_is_stripped_from_weight_keys(prefix, make_timm_model, make_image_files):
    directory, paths = make_timm_model("resnet10t", {}), make_image_files(1)
    expected = fx.ImageEmbedder(directory, image_size=32, **FLOAT32_CPU_OPTIONS).transform(paths)
    rewrite_weights(directory, lambda key: prefix + key)
    actual = fx.ImageEmbedder(directory, image_size=32, **FLOAT32_CPU_OPTIONS).transform(paths)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("rename_key", "message"),
    [
        (lambda key: "" if key.startswith("layer4") else key, "Missing.*layer4.0.conv1.weight"),
        (lambda key: f"backbone.{key}", "Missing.*conv1"),
        (lambda key: key.replace("fc.bias", "layer5.bias"), "Unexpected.*layer5.bias"),
    ],
)
def test_weight_mismatch_error_names_keys(rename_key, message, make_timm_model):
    rewrite_weights(directory := make_timm_model("resnet10t", {}), rename_key)
    with pytest.raises(ValueError, match=message):
        fx.ImageEmbedder(directory).fit()


@pytest.mark.parametrize(
    "config",
    [
        {"crop_mode": "border", "crop_pct": 1.0},
        {"crop_mode": "border", "crop_pct": 0.9},
        {"crop_pct": 1.15},
        {"crop_mode": "squash", "crop_pct": 1.15},
    ],
)
@pytest.mark.parametrize("image_size", [(300, 170), (231, 240)])
def test_crop_modes_match_timm(config, image_size, make_timm_model, make_image_files):
    directory = make_timm_model("convnext_atto", **config)
    image = Image.open(make_image_files(1)[0]).resize(image_size)
    model = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0).eval()
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]
    embedder = fx.ImageEmbedder(directory, **FLOAT32_CPU_OPTIONS)
    np.testing.assert_allclose(embedder.transform([image]), model(x).detach(), atol=2e-3)
    pixels = torch.tensor(np.array(image)).permute(2, 0, 1)[None]
    np.testing.assert_allclose(embedder(pixels / 255), model(x).detach(), atol=0.02)


def test_invalid_model_argument_error_names_weights(make_timm_model):
    directory = make_timm_model("resnet26", {})
    indivisible_groups = {"cardinality": 3, "block_reduce_first": 5}
    update_json(Path(directory, "config.json"), model_args=indivisible_groups)
    with pytest.raises(FxError, match=f"cannot load {directory}"):
        fx.ImageEmbedder(directory).fit()


def test_unknown_crop_mode_raises(make_timm_model):
    with pytest.raises(ValueError, match="crop_mode, 'spiral'"):
        fx.ImageEmbedder(make_timm_model("convnext_atto", crop_mode="spiral")).fit()


def test_channel_axis_is_detected_for_any_layer(make_timm_model, make_image_files):
    paths = make_image_files(2)
    swin_network = torchvision.models.SwinTransformer([4, 4], 6, [1, 1], [1, 1], [7, 7]).eval()
    embedder = fx.ImageEmbedder(swin_network, layer="norm", **FLOAT32_CPU_OPTIONS)
    swin_network.head = nn.Identity()
    expected = fx.ImageEmbedder(swin_network, **FLOAT32_CPU_OPTIONS).transform(paths)
    np.testing.assert_allclose(embedder.transform(paths), expected, atol=1e-5)
    embedder.save("model")
    np.testing.assert_allclose(
        fx.load("model", weights=swin_network).transform(paths), expected, atol=1e-5
    )
    model_args = {"embed_dim": 12, "depth": 1, "num_heads": 1, "img_size": 224, "window_size": 7}
    sam_directory = make_timm_model("samvit_base_patch16", model_args)
    assert fx.ImageEmbedder(sam_directory, layer="blocks.0").transform(paths).shape == (2, 12)
    with pytest.raises(ValueError, match="windows"):
        fx.ImageEmbedder(sam_directory, layer="blocks.0.attn").fit()


def test_loaded_weights_persist_through_set_params_fit_and_clone(make_image_files):
    def make_network():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())

    paths, embedder = (
        make_image_files(2),
        fx.ImageEmbedder(make_network(), image_size=16, **FLOAT32_CPU_OPTIONS),
    )
    embedder.save("own")
    for operation in (
        lambda model: model.set_params(batch_size=8),
        lambda model: model.set_params(device="cpu"),
        lambda model: model.fit(paths),
        lambda model: clone(model).fit(),
        lambda model: model.set_params(pooling="max"),
        lambda model: clone(model).set_params(layer="0"),
    ):
        actual = operation(fx.load("own", weights=make_network())).transform(paths)
        np.testing.assert_array_equal(actual, operation(clone(embedder)).transform(paths))


def test_model_file_is_self_contained_until_settings_change(
    make_timm_model, make_image_files, monkeypatch
):
    monkeypatch.setenv("FX_CACHE", "cache")  # an empty cache, with no other path to these weights
    shutil.copytree(make_timm_model("convnext_atto"), "network")
    paths, embedder = make_image_files(2), fx.ImageEmbedder("network", **FLOAT32_CPU_OPTIONS)
    expected, max_pool_embedder = (
        embedder.transform(paths),
        clone(embedder).set_params(pooling="max"),
    )
    embedder.save("model")
    actual = fx.load("model").set_params(pooling="max").transform(paths)
    np.testing.assert_array_equal(actual, max_pool_embedder.transform(paths))
    state_dict = load_file("network/model.safetensors")
    save_file({key: tensor + 1 for key, tensor in state_dict.items()}, "network/model.safetensors")
    np.testing.assert_array_equal(clone(fx.load("model")).fit().transform(paths), expected)
    with pytest.raises(ValueError, match="other weights than this embedder was saved with"):
        fx.load("model").set_params(pooling="max").transform(paths)


@pytest.fixture
def model_directory(text_model, working_directory):
    return Path(shutil.copytree(text_model, working_directory / "model"))


def assert_equals_sentence_transformers(directory):
    expected = SentenceTransformer(str(directory), device="cpu").encode(TEXTS)
    embedder = fx.TextEmbedder(str(directory), long_texts="truncate", **FLOAT32_CPU_OPTIONS)
    embedder.save("saved")
    for model in (embedder, fx.load("saved")):
        np.testing.assert_allclose(model.transform(TEXTS), expected, atol=1e-5)


def test_truncate_dim_and_alternate_config_filenames_are_applied(model_directory):
    (model_directory / "sentence_bert_config.json").unlink()
    update_json(model_directory / "sentence_roberta_config.json", max_seq_length=6)
    update_json(model_directory / "config_sentence_transformers.json", truncate_dim=5)
    assert_equals_sentence_transformers(model_directory)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("sentence_bert_config.json", "processing_kwargs", {"text": {"max_length": 4}}),
        ("sentence_bert_config.json", "tokenizer_args", {"truncation_side": "left"}),
        ("sentence_bert_config.json", "config_args", {"hidden_act": "relu"}),
        ("sentence_bert_config.json", "modality_config", {"message": {"method": "forward"}}),
        ("sentence_bert_config.json", "transformer_task", "fill-mask"),
        ("config_sentence_transformers.json", "model_type", "SparseEncoder"),
        ("1_Pooling/config.json", "future_setting", 3),
    ],
)
def test_unsupported_setting_error_names_key(file, key, value, model_directory):
    update_json(model_directory / file, **{key: value})
    with pytest.raises(ValueError, match=f"{Path(file).name} sets {key}"):
        fx.TextEmbedder(str(model_directory)).fit()


@pytest.mark.parametrize("model_type", ["nomic_bert", "longt5", "bart"])
def test_builtin_transformers_architectures_match_reference(model_type, model_directory):
    model_args = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 90,
    }
    extra_options = {
        "nomic_bert": {"intermediate_size": 8, "auto_map": {"AutoModel": "own.NomicBertModel"}},
        "longt5": {"d_kv": 8, "d_ff": 8},
        "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "pad_token_id": 0},
    }
    config = transformers.AutoConfig.for_model(
        model_type, **model_args, **extra_options[model_type]
    )
    model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    model.save_pretrained(model_directory)
    assert_equals_sentence_transformers(model_directory)


def test_unknown_token_warning_counts_texts(text_model):
    texts = ["red fox", "อาหารอร่อยมาก", "😍😍", "", "red hen 😍"]
    with pytest.warns(UserWarning, match=r"2 of 5 texts .* not know.*multilingual.*first: row 1"):
        fx.TextEmbedder(text_model, prompt="query: ").transform(texts)


@pytest.mark.parametrize("X", [{"q1": "Tea"}, {"Tea", "Milk"}])
def test_dict_or_set_input_raises(X, text_model):
    for embedder in (fx.TextEmbedder(text_model), fx.ImageEmbedder(nn.Conv2d(3, 1, 1))):
        with pytest.raises(ValueError, match=f"X is a {type(X).__name__}"):
            embedder.transform(X)

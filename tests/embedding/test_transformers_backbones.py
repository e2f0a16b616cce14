"""`ImageEmbedder` with transformers' vision models, against these models themselves."""

import numpy as np
import pytest
import torch
from PIL import Image

import fx


def run_transformers(directory, paths, **options):
    """Return the input of the classifier's final layer, and the output of the base model."""
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    processor = AutoImageProcessor.from_pretrained(directory)
    x = processor([*map(Image.open, paths)], return_tensors="pt", **options).pixel_values
    model = AutoModelForImageClassification.from_pretrained(directory).requires_grad_(False)
    model.classifier = torch.nn.Flatten()
    model_options = {"interpolate_pos_encoding": True} if options else {}
    outputs = model.base_model(x, output_hidden_states=True, **model_options)
    return model(x, **model_options).logits, outputs


def embed_images(directory, paths, **parameters):
    return fx.ImageEmbedder(directory, precision="float32", **parameters).transform(paths)


@pytest.mark.parametrize("model_type", ["vit", "dinov2_with_registers", "resnet"])
def test_default_features_are_classifier_input(model_type, make_vision_model, make_image_files):
    directory, paths = make_vision_model(model_type), make_image_files(6)
    actual = fx.embed_dataset("photos", weights=directory, precision="float32").embeddings
    expected = run_transformers(directory, sorted(paths))[0]
    # DINOv2's classifier appends the mean of the patches to the class token.
    np.testing.assert_allclose(actual, expected[:, :16], atol=1e-4)


def test_average_pooling_excludes_class_and_register_tokens(make_vision_model, make_image_files):
    directory, paths = make_vision_model("dinov2_with_registers"), make_image_files(2)
    expected = run_transformers(directory, paths)[1].hidden_states[1][:, -16:].mean(dim=1)
    actual = embed_images(directory, paths, layer="encoder.layer.0", pooling="average")
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_other_image_size_interpolates_positions(make_vision_model, make_image_files):
    directory, paths = make_vision_model("vit"), make_image_files(2)
    expected = run_transformers(directory, paths, size={"height": 48, "width": 48})[0]
    np.testing.assert_allclose(embed_images(directory, paths, image_size=48), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "message"), [("vit_mae", "fx runs beit"), ("clip", "fx.ImageTextEmbedder")]
)
def test_unsupported_model_type_is_refused(model_type, message, tmp_path):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(fx.FxError, match=message):
        fx.ImageEmbedder(str(tmp_path)).fit()

"""Embedder lookup by modality and weights, or by the provenance that an output records."""

import json
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any

from torch import nn

from fx.core.extractor import Extractor
from fx.core.parameters import Device, is_code_reference
from fx.core.schema import Modality, Schema, find_conflicts, require_same_settings
from fx.core.serialization import compute_checksum, load_steps
from fx.embedding.base import Embedder
from fx.embedding.image.weights import DEFAULT_WEIGHTS, IMAGE_TEXT_TYPES, load_image_config
from fx.exceptions import FxError
from fx.io.metadata import cache_weights_path, lookup_weights_path
from fx.typing import JsonDict

_MODULE_BY_CLASS = {  # Modules are imported lazily.
    "ResNet50Embedder": "image.resnet_embedder",
    "ImageEmbedder": "image.embedder",
    "ImageTextEmbedder": "image_text.embedder",
    "TextEmbedder": "text.embedder",
    "AudioEmbedder": "audio.embedder",
    "MFCC": "audio.mfcc",
    "SIFT": "image.sift",
}


def get_embedder_class(name: str) -> Any:
    if name not in _MODULE_BY_CLASS:
        raise FxError(f"{name} is not an embedder class in this version of fx")
    return getattr(import_module(f"fx.embedding.{_MODULE_BY_CLASS[name]}"), name)


def select_embedder_class(modality: Modality, weights: object, revision: str | None = None) -> Any:
    """Return the class for `modality`. Image weights without a config default to ResNet50."""
    if modality == "sounds":
        return get_embedder_class("MFCC" if weights is None else "AudioEmbedder")
    if modality == "texts":
        return get_embedder_class("TextEmbedder")
    if isinstance(weights, nn.Module):
        return get_embedder_class("ImageEmbedder")
    config = {} if weights is None else load_image_config(str(weights), revision)
    if config.get("model_type") in IMAGE_TEXT_TYPES:
        return get_embedder_class("ImageTextEmbedder")
    # A config.json that is neither timm's nor transformers' may be an unrelated user file.
    is_resnet = config.get("architecture", config.get("model_type", "resnet50")) == "resnet50"
    return get_embedder_class("ResNet50Embedder" if is_resnet else "ImageEmbedder")


def get_recorded_class(schema: Schema) -> Any:
    """Return the class of the embedder recorded in `schema`."""
    return get_embedder_class(schema.provenance.embedder_class)


def get_input_modality(schema: Schema) -> Modality | None:
    """Return the modality of the items that the embedder recorded in `schema` takes, if any."""
    return get_recorded_class(schema).modality if schema.provenance.embedder else None


def create_embedder(modality: Modality, parameters: JsonDict) -> Embedder:
    """Return an embedder for `modality`, of the class that `parameters` imply."""
    if modality == "sounds" and str(parameters.get("weights")).lower() == "mfcc":
        parameters = {name: value for name, value in parameters.items() if name != "weights"}
    cls = select_embedder_class(modality, parameters.get("weights"), parameters.get("revision"))
    if cls.__name__ == "ResNet50Embedder" and parameters.keys() & {"image_size", "mean", "std"}:
        cls = get_embedder_class("ImageEmbedder")
        parameters = {"weights": DEFAULT_WEIGHTS} | parameters
    for name in parameters.keys() - signature(cls).parameters.keys():
        raise FxError(
            f"--{name.replace('_', '-')} does not apply to {modality} with {cls.__name__}"
        )
    return cls(**parameters)


def register_model_file(embedder: Embedder, file: Path) -> None:
    """Record in the local cache that `file` produces embeddings with these settings."""
    cache_weights_path(file, _hash_settings(embedder.settings_))


def restore_embedder(schema: Schema, device: Device) -> Embedder:
    """Recreate the embedder recorded in `schema`."""
    assert schema.provenance.embedder is not None
    cls, settings = get_recorded_class(schema), schema.provenance.embedder
    if file := lookup_weights_path(_hash_settings(settings)):
        [embedder, *_] = load_steps(file, get_embedder_class)
        if not find_conflicts(embedder.settings_, settings):  # The file may have been replaced.
            if precision := schema.provenance.parameters.get("precision"):
                embedder.precision = precision
            return embedder.move_to_device(device).adapt_to_dataset((), settings)
    parameters = schema.provenance.parameters
    if cls.requires_fit or is_code_reference(parameters.get("weights")):
        raise FxError(
            f"the model was fitted on features from a saved {cls.__name__}: embed the "
            f"{cls.modality} with that first, by fx embed --model"
        )
    if "weights" in parameters and (local_path := lookup_weights_path(settings["weights_sha256"])):
        parameters = parameters | {"weights": local_path, "revision": None}
    embedder = cls(**parameters, device=device).adapt_to_provenance(schema.provenance)
    return embedder.adapt_to_dataset((), settings)


def load_input_embedders(first_step: Extractor, device: Device) -> list[Embedder]:
    """Return a list of the embedder that produced the input of `first_step`, if there is one."""
    schema = first_step.schema_
    if schema.provenance.embedder is None or schema.modality:
        return []
    embedder = restore_embedder(schema, device)
    require_same_settings(embedder.settings_, schema, "new items")
    return [embedder]


def _hash_settings(settings: JsonDict) -> str:
    model_settings = {name: value for name, value in settings.items() if name != "pixel_range"}
    return compute_checksum(json.dumps(model_settings, sort_keys=True), {})

"""Image embedding with a timm model, a transformers vision model or a custom module."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from fx.core.parameters import Count, Device
from fx.core.serialization import compute_checksum
from fx.core.state import Fitted
from fx.embedding.hub import compute_file_sha256, read_adjacent_config, read_state_dict
from fx.embedding.image.backbones import Backbone, create_timm_model, load_timm_model
from fx.embedding.image.base import PixelRangeChoice
from fx.embedding.image.network_embedder import ImageNetworkEmbedder
from fx.embedding.image.preprocessing import Preprocessing
from fx.embedding.image.pretrained import PretrainedFiles, create_pretrained_model
from fx.embedding.image.transformers_backbone import MODEL_TYPES, TransformersBackbone
from fx.embedding.image.weights import (
    IMAGE_TEXT_TYPES,
    find_weights,
    get_timm_config,
    load_image_config,
)
from fx.exceptions import FxError
from fx.typing import JsonDict

RGBValues = Annotated[Sequence[float], Field(min_length=3, max_length=3)]

DEFAULT_SIDE = 224


class ImageEmbedder(ImageNetworkEmbedder):
    """Image embedder that uses a frozen timm, transformers or custom model. It needs no `fit`.

    `transform` takes a directory, paths, bytes, open files, PIL images, or a batch of uint8 or of
    floats in 0 to 1. No code from the hub is ever run.

    Args:
        weights: The name on the Hugging Face hub or the directory of a timm or transformers model,
            or a torch module. transformers' models need the extra `text`.
        revision: The commit, branch or tag of a model on the hub.
        layer: One or more submodules to take features from, such as blocks.8 or stages.2.
        pooling: average, max, gem, token (the class token) or none; by default the model's own.
        normalize: Scale each embedding to unit L2 norm.
        resize: crop takes a center crop; pad fits the entire image on a white background.
        image_size: The side length in pixels of the network's input; 224 if the model allows it.
        mean: The per-channel mean to subtract, in 0 to 1; by default the model's, or ImageNet's.
        std: The per-channel standard deviation to divide by.
        pixel_range: The black and white levels of images with over 8 bits: two numbers; collection
            for the range of all images; or image for the range of each image.
        precision: auto is float16 on a GPU and bfloat16 on a CPU that has it, if the features
            stay the same; or float32.
        batch_size: Images per batch on a GPU, 128 by default; halved if memory runs out.
        device: Where to run: cpu or cuda. auto keeps the module on the CPU, and embeds on a GPU.

    Attributes:
        settings_: The settings that determine the features.
        precision_: The compute dtype of `transform`.

    Examples:
        >>> from sklearn.datasets import load_sample_images
        >>> paths = load_sample_images().filenames
        >>> embedder = fx.ImageEmbedder("timm/vit_small_patch14_dinov2.lvd142m")
        >>> len(embedder.transform(paths))
        2
    """

    _network: Backbone
    _architecture = Fitted[str | None]()  # None for a custom module
    _arguments = Fitted[JsonDict]()  # timm's model_args, or transformers' config
    _library = Fitted[str](default="timm")
    _layout_from_shape = Fitted[bool](default=False)

    def __init__(
        self,
        weights: str | nn.Module,
        *,
        revision: str | None = None,
        layer: str | Sequence[str] | None = None,
        pooling: Literal["average", "max", "gem", "token", "none"] | None = None,
        normalize: bool = False,
        resize: Literal["crop", "pad"] = "crop",
        image_size: Annotated[int, Field(ge=8, le=4096)] | None = None,
        mean: RGBValues | None = None,
        std: RGBValues | None = None,
        pixel_range: PixelRangeChoice = "collection",
        precision: Literal["auto", "float32"] = "auto",
        batch_size: Count | None = None,
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.weights = weights
        self.revision = revision
        self.layer = layer
        self.pooling = pooling
        self.normalize = normalize
        self.resize = resize
        self.image_size = image_size
        self.mean = mean
        self.std = std
        self.pixel_range = pixel_range
        self.precision = precision
        self.batch_size = batch_size
        self.device = device

    def _load_state(self, X: object) -> None:
        if self.std is not None and min(self.std) <= 0:
            raise FxError(f"std should be above 0; got {self.std!r}")
        if isinstance(self.weights, nn.Module):
            return self._load_custom_module(self.weights)
        config = load_image_config(name := os.fspath(self.weights), self.revision)
        if "architecture" in config:
            return self._load_timm_model(name)
        _check_model_type(name, config.get("model_type"))
        self._load_transformers_model(PretrainedFiles.from_name(name, self.revision))

    def _load_custom_module(self, module: nn.Module) -> None:
        config = getattr(module, "pretrained_cfg", None)  # which a timm model has
        image_size = self.image_size or DEFAULT_SIDE
        preprocessing = Preprocessing(image_size, image_size * 256 // DEFAULT_SIDE)
        if config:
            preprocessing = Preprocessing.from_timm_config(config, self.image_size)
        state_dict = {k: v.cpu() for k, v in module.state_dict().items() if isinstance(v, Tensor)}
        self._architecture, self._arguments, self._commit = None, {}, None
        self._resolve_settings(compute_checksum("", state_dict), preprocessing)
        self._build_modules()
        self._infer_output_shape()

    def _load_transformers_model(self, files: PretrainedFiles) -> None:
        self._library, self._commit = "transformers", files.commit
        self._arguments = files.read_config()
        self._architecture = self._arguments["model_type"]
        preprocessing = files.read_preprocessing(self.image_size)
        self._resolve_settings(files.compute_weights_sha256(), preprocessing)
        self._set_network(create_pretrained_model(self._arguments, files))
        try:
            self._infer_output_shape()
        except RuntimeError as error:
            reason = f"at {preprocessing.side} pixels: {error!s:.200}"
            raise FxError(f"cannot run {files.name} {reason}") from None

    def _load_timm_model(self, name: str) -> None:
        weights_path, self._commit = find_weights(name, self.revision)
        config = read_adjacent_config(weights_path)
        state = read_state_dict(weights_path, should_unwrap_all=not self._is_unversioned)
        if not self._is_unversioned:
            timm_config = get_timm_config(name)
            if timm_config.get("architecture", config["architecture"]) != config["architecture"]:
                config = timm_config  # Variants such as quickgelu share another one's repository.
        data_config = config.get("pretrained_cfg", config)
        channel_count, height, width = data_config["input_size"]
        if channel_count != 3 or height != width:
            raise FxError(f"{name} takes {data_config['input_size']}, not square RGB images")
        sha256, class_count = compute_file_sha256(weights_path), config.get("num_classes", 1000)
        self._architecture = architecture = config["architecture"]
        candidate_sides = [
            *dict.fromkeys([self.image_size or DEFAULT_SIDE, self.image_size or width])
        ]
        for side in candidate_sides:
            needs_resize = data_config.get("fixed_input_size") and side != width
            size_args = {"img_size": side} if needs_resize else {}
            self._arguments = config.get("model_args", {}) | {"num_classes": 0} | size_args
            self._resolve_settings(sha256, Preprocessing.from_timm_config(data_config, side))
            try:
                model = load_timm_model(architecture, self._arguments, state, class_count, name)
                self._set_network(model)
                return self._infer_output_shape()
            except (AssertionError, RuntimeError, TypeError) as error:
                if side == candidate_sides[-1]:
                    raise FxError(f"cannot run {name} at {side} pixels: {error!s:.200}") from None

    def _resolve_settings(self, sha256: str, preprocessing: Preprocessing) -> None:
        mean = preprocessing.mean if self.mean is None else self.mean
        std = preprocessing.std if self.std is None else self.std
        self._store_settings(sha256, replace(preprocessing, mean=mean, std=std))

    def _build_modules(self) -> None:
        if self._library == "transformers":
            return self._set_network(create_pretrained_model(self._arguments))
        if self._architecture is not None:
            return self._set_network(create_timm_model(self._architecture, self._arguments))
        if not isinstance(self.weights, nn.Module):
            raise FxError("the weights were saved from a custom module: pass it as weights")
        self._set_network(copy.deepcopy(self.weights))
        self._network.probe_channels_last(self._make_dummy_input())

    def _set_network(self, module: nn.Module) -> None:
        if self._library == "transformers":
            self._network = TransformersBackbone(module, self._layers, self._pooling)
        else:
            has_head = self._architecture is not None
            self._network = Backbone(module, self._layers, self._pooling, has_head=has_head)
        self._network.uses_inferred_layout = self._layout_from_shape
        if self._arguments == {"num_classes": 0}:
            self._network.plain_architecture = self._architecture

    def _capture_checkpoint(self) -> None:
        if isinstance(self.weights, nn.Module):
            self.weights = copy.deepcopy(self.weights)
            self.weights.load_state_dict(self._network.module.state_dict())
        super()._capture_checkpoint()

    def _make_dummy_input(self) -> Tensor:
        return torch.zeros(1, 3, self._preprocessing.side, self._preprocessing.side)

    def _infer_output_shape(self) -> None:
        x = self._make_dummy_input()
        with torch.no_grad():
            feature_maps = self._network.probe_outputs(x, use_shape=not self._is_unversioned)
            self._n_features = self._pool_maps(feature_maps).shape[1]
        if self._network.uses_inferred_layout:
            self._layout_from_shape = True


def _check_model_type(name: str, model_type: str | None) -> None:
    if model_type is None:
        raise FxError(
            f"{name} is not a timm or transformers model: it needs a config.json that names its "
            "architecture or model_type. timm's own are on the hub under timm/"
        )
    if model_type in IMAGE_TEXT_TYPES:
        raise FxError(f"{name} embeds both images and texts: load it with fx.ImageTextEmbedder")
    if model_type not in MODEL_TYPES:
        raise FxError(
            f"{name} has model_type={model_type!r}. Of transformers' vision models, fx runs "
            f"{', '.join(MODEL_TYPES)}; timm has many others"
        )

"""Image embedding with an optimized implementation of ResNet50."""

import os
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field

from fx.core.parameters import Count, Device
from fx.embedding.hub import compute_file_sha256, read_state_dict
from fx.embedding.image.base import PixelRangeChoice
from fx.embedding.image.network_embedder import ImageNetworkEmbedder
from fx.embedding.image.preprocessing import Preprocessing
from fx.embedding.image.resnet import CHANNELS, STAGES, ResNet
from fx.embedding.image.weights import DEFAULT_WEIGHTS, find_resnet50_weights
from fx.typing import JsonDict

Stage = Literal["layer1", "layer2", "layer3", "layer4"]

_PREPROCESSING_BY_HASH = {
    "773525d5": Preprocessing(short_side=235, interpolation="bicubic"),  # the default
    "11ad3fa6": Preprocessing(short_side=232),  # torchvision's IMAGENET1K_V2
}


class ResNet50Embedder(ImageNetworkEmbedder):
    """A frozen, pretrained ResNet50. It needs no `fit`: the weights load on first use.

    `transform` takes a directory, paths, bytes, open files, PIL images, or a batch of uint8 or of
    floats in 0 to 1.

    Args:
        weights: A Hugging Face name, a torchvision name such as IMAGENET1K_V2, or a local file.
        revision: The commit, branch or tag of a model on the hub.
        layer: One or more of layer1 to layer4, which have 256, 512, 1,024 and 2,048 channels.
        pooling: The spatial pooling of each channel: average, max, gem, or none to keep all.
        normalize: Scale each embedding to unit L2 norm.
        resize: crop takes a center crop; pad fits the entire image on a white background.
        pixel_range: The black and white levels of images with over 8 bits: two numbers; collection
            for the range of all images; or image for the range of each image.
        precision: auto is float16 on a GPU, and mostly bfloat16 on a CPU that has it; or float32.
        batch_size: Images per batch on a GPU, 128 by default; halved if memory runs out.
        device: Where to run: cpu or cuda. auto keeps the module on the CPU, and embeds on a GPU.

    Attributes:
        settings_: The settings that determine the features.
        precision_: The compute dtype of `transform`.

    Examples:
        >>> from sklearn.datasets import load_sample_images
        >>> paths = load_sample_images().filenames
        >>> fx.ResNet50Embedder().transform(paths).shape
        (2, 2048)
    """

    weights: str
    _network: ResNet

    def __init__(
        self,
        weights: str = DEFAULT_WEIGHTS,
        *,
        revision: str | None = None,
        layer: Stage | Annotated[Sequence[Stage], Field(min_length=1)] = "layer4",
        pooling: Literal["average", "max", "gem", "none"] = "average",
        normalize: bool = False,
        resize: Literal["crop", "pad"] = "crop",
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
        self.pixel_range = pixel_range
        self.precision = precision
        self.batch_size = batch_size
        self.device = device

    @property
    def settings_(self) -> JsonDict:
        """The settings that determine the features. A missing "class" key implies this class."""
        return {name: value for name, value in super().settings_.items() if name != "class"}

    def _load_state(self, X: object) -> None:
        name = os.fspath(self.weights)
        path, self._commit, preprocessing = find_resnet50_weights(name, self.revision)
        sha256 = compute_file_sha256(path)
        self._store_settings(sha256, _PREPROCESSING_BY_HASH.get(sha256[:8], preprocessing))
        self._build_modules()
        self._network.load_and_fold_weights(read_state_dict(path), name)

    def _build_modules(self) -> None:
        self._network = ResNet("resnet50", self._layers)

    def _is_dtype_accurate(self, dtype: torch.dtype) -> bool:
        # Without pooling, bfloat16's rounding error lowers the cosine similarity below 0.999.
        return dtype == torch.float16 or self._pooling != "none"

    @property
    def _embedding_dim(self) -> int:
        sides = (-(-self._preprocessing.side // (4 << STAGES.index(n))) for n in self._layers)
        areas = (side**2 if self._pooling == "none" else 1 for side in sides)
        return sum(CHANNELS[name] * area for name, area in zip(self._layers, areas, strict=True))

"""Base class of neural image embedders: input handling, preprocessing and pooling."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from functools import cache
from importlib import resources
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fx.core.state import Fitted, restore_on_error
from fx.embedding.base import ResultStream
from fx.embedding.image.base import BaseImageEmbedder, validate_images
from fx.embedding.image.engine import CPU_BATCH_SIZE, InferenceEngine
from fx.embedding.image.preprocessing import Preprocessing
from fx.embedding.network_embedder import NetworkEmbedder
from fx.exceptions import FxError
from fx.io.errors import is_file
from fx.io.image_decoding import decode_image
from fx.runtime.arrays import match_input_type
from fx.runtime.devices import CPU
from fx.runtime.progress import make_progress_bar
from fx.typing import DataLike, JsonDict

_POOLING_FUNCTIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    "average": lambda x: x.mean(dim=2),
    "max": lambda x: x.amax(dim=2),
    "gem": lambda x: x.clamp(min=1e-6).pow(3).mean(dim=2).pow(1 / 3),
    "none": lambda x: x.flatten(1),
}


class ImageNetworkEmbedder(BaseImageEmbedder, NetworkEmbedder):
    """`_network` maps normalized images to vectors or (rows, channels, positions) maps to pool."""

    layer: str | Sequence[str] | None
    pooling: str | None
    normalize: bool
    resize: str
    batch_size: int | None

    _layers = Fitted[list[str]]()
    _pooling = Fitted[str | None]()
    _normalize = Fitted[bool]()
    _data_config = Fitted[JsonDict](key="preprocessing")

    def fit(self, X: DataLike | None = None, y: object = None) -> Self:
        """Load the weights, and learn the pixel range if `X` has images with over 8 bits."""
        with restore_on_error(self):
            return super().fit()._fit_pixel_range(X)

    def fit_transform(self, X: DataLike, y: object = None) -> Any:
        """Fit without reloading the weights, and transform `X`."""
        self.ensure_ready()
        X = validate_images(X) if isinstance(X, list | tuple | Iterator) or is_file(X) else X
        with restore_on_error(self):
            return self._fit_pixel_range(X).transform(X)

    def transform(self, X: DataLike) -> Any:
        """Return one row per image, sorted by path for a directory. Raise if one is unreadable."""
        self.ensure_ready()
        batches: Iterator[Any]
        if isinstance(X, DataLoader):
            batches = (validate_images(b[0] if isinstance(b, list | tuple) else b) for b in X)
            image_count = len(X.dataset) if isinstance(X.dataset, Sized) else None
        else:
            batches, image_count = iter([images := validate_images(X)]), len(images)
        first_batch: Sequence[object] | Tensor = next(batches, [])
        batches = chain([first_batch], batches)
        job_size = sys.maxsize if image_count is None else image_count
        if not isinstance(first_batch, Tensor):
            embedder = self if isinstance(X, DataLoader) else self.adapt_to_dataset(first_batch)
            results = embedder.embed_items(chain.from_iterable(batches), job_size)
            return self._stack_rows(self._unwrap_results(results, image_count), X)
        output_device = X.device if isinstance(X, Tensor) else CPU
        outputs = [torch.empty(0, self._embedding_dim, device=output_device)]
        progress = make_progress_bar("Embedding", image_count, "images")
        with progress as progress_bar, self._translate_oom_error():
            for features in self._create_engine(job_size).embed_tensors(batches):
                outputs.append(features.to(output_device))
                progress_bar.update(len(features))
        return match_input_type(torch.cat(outputs), X)

    def embed_items(
        self, items: Iterable[object], job_size: int, precision: str | None = None
    ) -> ResultStream:
        with self._translate_oom_error():
            yield from self._create_engine(job_size, precision).embed_images(items)

    def forward(self, x: Tensor) -> Tensor:
        """Compute differentiable features for `x` in [0, 1], of shape (rows, 3, height, width)."""
        self.ensure_ready()
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise FxError(f"expected shape (rows, 3, height, width), got {tuple(x.shape)}")
        x = x / 255 if x.dtype == torch.uint8 else x.float()
        x = self._preprocessing.make_normalizer(x.device)(self._preprocessing.resize_batch(x))
        return self._pool_maps(self._network(x))

    def _fit_pixel_range(self, X: DataLike | None) -> Self:
        """Learn the pixel range from `X`, unless it was restored from a model file."""
        is_saved = self._checkpoint and self._checkpoint.state.get("pixel_range", "image")
        if not (is_saved or X is None or isinstance(X, DataLoader)):
            images = validate_images(X)
            self._store_pixel_range(() if isinstance(images, Tensor) else images)
        return self

    def _store_settings(self, sha256: str, preprocessing: Preprocessing) -> None:
        layers = [self.layer] if isinstance(self.layer, str) else self.layer or ()
        self._layers = [*dict.fromkeys(layers)]
        self._pooling, self._normalize = self.pooling, bool(self.normalize)
        self._weights_sha256 = sha256
        if self.resize == "pad" or self._is_unversioned:
            preprocessing = replace(preprocessing, bordered=False, fill=None)
        self._data_config = replace(preprocessing, padded=self.resize == "pad").to_dict()
        self._store_pixel_range()

    def _create_engine(self, job_size: int, precision: str | None = None) -> InferenceEngine:
        self.ensure_ready()
        device, dtype = self._get_compute_device(), getattr(torch, precision or self.precision_)
        return InferenceEngine(
            self._get_inference_network,
            self._preprocessing,
            self._pixel_range,
            self._pool_maps,
            device,
            dtype,
            job_size,
            self.batch_size,
            self._cpu_batch_size,
        )

    def _pool_maps(self, feature_maps: list[Tensor]) -> Tensor:
        pool = _POOLING_FUNCTIONS.get(self._pooling, _POOLING_FUNCTIONS["average"])
        vectors = [x.float() if x.ndim == 2 else pool(x.float().flatten(2)) for x in feature_maps]
        features = torch.cat(vectors, dim=1)
        return F.normalize(features) if self._normalize else features

    def _embed_probe_samples(self, network: nn.Module) -> Tensor:
        pixels = np.stack([self._preprocessing.load_pixels(x) for x in _load_probe_images()])
        x = torch.from_numpy(pixels).permute(0, 3, 1, 2).to(self._get_compute_device())
        return self._pool_maps(network(self._preprocessing.make_normalizer(x.device, 255)(x)))

    @property
    def _preprocessing(self) -> Preprocessing:
        return Preprocessing(**self._data_config)

    @property
    def _cpu_batch_size(self) -> int:
        return CPU_BATCH_SIZE


@cache
def _load_probe_images() -> list[np.ndarray]:
    """Return scikit-learn's two sample images and a crop of each. Noise is not representative."""
    directory = resources.files("sklearn.datasets.images")
    contents = (directory.joinpath(name).read_bytes() for name in ("china.jpg", "flower.jpg"))
    images = [np.asarray(decode_image(content)) for content in contents]
    return [*images, *(image[:200, -200:] for image in images)]

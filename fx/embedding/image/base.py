"""Base class of image embedders: input validation and pixel range."""

import copy
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field, FiniteFloat
from torch import Tensor

from fx.core.parameters import to_builtin
from fx.core.schema import infer_data_range
from fx.core.source import Source
from fx.core.state import Fitted
from fx.embedding.base import Embedder, list_items
from fx.exceptions import FxError
from fx.io.errors import is_file, read_file_object
from fx.io.image_decoding import PixelRange, find_pixel_range
from fx.io.images import infer_image_layout
from fx.runtime.arrays import to_tensor
from fx.typing import DataLike, JsonDict

PixelRangeChoice = (
    Literal["collection", "image"]
    | Annotated[Sequence[FiniteFloat], Field(min_length=2, max_length=2)]
)

_RANGE_TOLERANCE = 0.01  # allowed overshoot of [0, 1], as caused by resampling


class BaseImageEmbedder(Embedder):
    """An image embedder. `_pixel_range` is None until it sees images with over 8 bits."""

    modality = "images"

    pixel_range: PixelRangeChoice
    _pixel_range = Fitted[PixelRange](default="image")

    def adapt_to_dataset(self, items: Iterable[object], settings: JsonDict | None = None) -> Self:
        self.ensure_ready()
        if self._pixel_range is not None:
            return self
        stored_range = None if settings is None else settings.get("pixel_range", "image")
        embedder = copy.copy(self)
        embedder._state = self._state | {"pixel_range": stored_range or find_pixel_range(items)}
        return embedder

    def _store_pixel_range(self, items: Iterable[object] = ()) -> None:
        choice = to_builtin(self.pixel_range)
        if isinstance(choice, list) and choice[0] >= choice[1]:
            raise FxError(f"pixel_range should be (black, white) with black < white; got {choice}")
        self._pixel_range = find_pixel_range(items) if choice == "collection" else choice


def validate_images(X: DataLike) -> Sequence[object] | Tensor:
    """Return a list of decodable items, or a tensor of shape (rows, channels, height, width)."""
    if isinstance(X, Source):
        raise FxError("fx.read shrinks images: pass the embedder the directory or paths")
    if not isinstance(X, Tensor | np.ndarray) or getattr(X.dtype, "kind", "") in ("O", "U"):
        items = [X] if isinstance(X, Image.Image) else list_items(X, "images")
        for index, item in enumerate(items):
            is_array = isinstance(item, np.ndarray) and item.dtype == np.uint8
            if not (is_array or is_file(item) or isinstance(item, Image.Image)):
                raise FxError(
                    f"X, row {index} is not a path, bytes, an open file, a PIL image or a uint8 "
                    f"array: {item!r:.40}"
                )
        return [read_file_object(item) for item in items]
    x = to_tensor(X).detach()
    layout = infer_image_layout(tuple(x.shape[1:]))
    if layout is None or layout[0][0] not in (1, 3) or (x.ndim == 3 and x.shape[2] == 3):
        raise FxError(f"expected a batch of gray or RGB images, got shape {tuple(x.shape)}")
    x = x.permute(0, 3, 1, 2) if layout[1] else x.reshape(-1, *layout[0])
    if x.dtype == torch.uint8:
        return x if x.is_cuda else list(x.permute(0, 2, 3, 1).squeeze(3).numpy())
    if not x.is_floating_point() or (len(x) and not _is_in_unit_range(x)):
        raise FxError("images should be uint8, or floats in 0 to 1 that are not yet normalized")
    return x


def _is_in_unit_range(x: Tensor) -> bool:
    low, high = float(x.min()) + _RANGE_TOLERANCE, float(x.max()) - _RANGE_TOLERANCE
    return bool(infer_data_range(False, low, high))

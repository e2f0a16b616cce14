"""Reading image files as rows of pixels."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fx.core.schema import Dialect
from fx.core.source import Source
from fx.io.errors import catch_decode_error
from fx.io.image_decoding import PixelRange, decode_image
from fx.io.item_results import ItemResult, map_items
from fx.io.resizing import crop_center
from fx.runtime.parallel import get_worker_count, parallel_map


def make_pixel_source(
    images: Source, shape: tuple[int, ...], pixel_range: list[float] | None
) -> Source:
    """Return the files of `images` as uint8 arrays of `shape`."""

    @catch_decode_error
    def decode_file(path: Path) -> ItemResult:
        notices: set[str] = set()
        return ItemResult(read_pixels(path, shape, pixel_range, notices), notices)

    worker_count = get_worker_count()  # Query now: a fit limits its thread to one core.
    dialect = Dialect(pixel_range=pixel_range or "collection")
    schema = replace(images.schema, shape=shape, modality=None, dialect=dialect)
    return map_items(images, partial(parallel_map, decode_file, worker_count=worker_count), schema)


def infer_image_layout(shape: tuple[int, ...]) -> tuple[tuple[int, int, int], bool] | None:
    """Return (channels, height, width) for rows of `shape`, and whether channels are last."""
    if len(shape) == 2:
        return (1, shape[0], shape[1]), False
    if len(shape) != 3:
        return None
    if shape[2] < shape[0] and shape[1] != shape[2]:
        return (shape[2], shape[0], shape[1]), True
    return (shape[0], shape[1], shape[2]), False


def read_pixels(
    path: Path,
    shape: tuple[int, ...],
    pixel_range: PixelRange = None,
    messages: set[str] | None = None,
) -> np.ndarray:
    """Read the center crop of an image file as grayscale or RGB uint8 of `shape`."""
    layout = infer_image_layout(shape)
    assert layout is not None
    (channel_count, height, width), channels_last = layout
    image = decode_image(path, max(height, width), pixel_range, messages)
    pixels = np.asarray(
        crop_center(image, (width, height)).convert("L" if channel_count == 1 else "RGB")
    )
    return (pixels if channels_last or channel_count == 1 else pixels.transpose(2, 0, 1)).reshape(
        shape
    )

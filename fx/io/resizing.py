"""Scaling and cropping decoded RGB images."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from PIL import Image
from PIL.Image import Resampling

_TORCH_INTERPOLATIONS = ("bilinear", "bicubic")
_MAX_SCALED_AREA = 4  # as a multiple of the crop's. Pillow scales only the part that it keeps.


def get_crop_geometry(
    image: Image.Image, size: tuple[int, int], margin: float, floor_offset: bool = False
) -> list[tuple[int, int]]:
    """Return the scaled length and the crop's offset, for the width and then for the height.

    They are integers, rounded as torchvision's Resize and CenterCrop round them. With
    `floor_offset`, the offset is rounded down, as in transformers.
    """
    scale = margin * max(size[0] / image.width, size[1] / image.height)
    lengths = (max(int(n * scale + 1e-9), crop) for n, crop in zip(image.size, size, strict=True))
    to_integer = int if floor_offset else round
    return [(n, to_integer((n - crop) / 2)) for n, crop in zip(lengths, size, strict=True)]


def crop_center(
    image: Image.Image,
    size: tuple[int, int],
    margin: float = 1.0,
    resample: Resampling = Resampling.BICUBIC,
    floor_offset: bool = False,
) -> Image.Image:
    """Scale until the image covers `margin` times `size` (width, height); crop the center."""
    (width, left), (height, top) = get_crop_geometry(image, size, margin, floor_offset)
    box = (
        left * image.width / width,
        top * image.height / height,
        (left + size[0]) * image.width / width,
        (top + size[1]) * image.height / height,
    )
    return image.resize(size, resample, box)


def crop_square_rgbx(
    image: Image.Image,
    side: int,
    short_side: int,
    interpolation: str,
    *,
    ignore_aspect: bool,
    floor_offset: bool = False,
) -> np.ndarray:
    """Return `crop_center`'s square as RGBX, by torch's vectorized resize, in a third of the time.

    With `ignore_aspect`, both sides are scaled to `short_side`. The two differ only by rounding.
    """
    resample = Resampling[interpolation.upper()]
    geometry = get_crop_geometry(image, (side, side), short_side / side, floor_offset)
    if ignore_aspect:
        offset = max(short_side - side, 0) / 2
        geometry = [(max(short_side, side), int(offset) if floor_offset else round(offset))] * 2
    (width, left), (height, top) = geometry
    if interpolation not in _TORCH_INTERPOLATIONS or width * height > _MAX_SCALED_AREA * side**2:
        image = image.resize((short_side, short_side), resample) if ignore_aspect else image
        return view_rgbx(
            crop_center(image, (side, side), short_side / side, resample, floor_offset)
        )
    pixels = torch.from_dlpack(view_rgbx(image))[None].permute(0, 3, 1, 2)
    resized = F.interpolate(pixels, (height, width), mode=interpolation, antialias=True)
    return resized.numpy()[0, :, top : top + side, left : left + side].transpose(1, 2, 0)


def pad_to_square(
    image: Image.Image, size: Sequence[int], side: int, resample: Resampling, fill: Sequence[int]
) -> Image.Image:
    """Return the image scaled to `size`, and then cropped or padded with `fill` to a square."""
    width, height = (min(length, side) for length in size)
    left, top = (round(max(length - side, 0) / 2) for length in size)
    x_scale, y_scale = image.width / size[0], image.height / size[1]
    right = min((left + width) * x_scale, image.width)
    bottom = min((top + height) * y_scale, image.height)
    crop = image.resize((width, height), resample, (left * x_scale, top * y_scale, right, bottom))
    square = Image.new("RGB", (side, side), tuple(fill))
    square.paste(crop, ((side - width) // 2, (side - height) // 2))
    return square


def view_rgbx(image: Image.Image) -> np.ndarray:
    """Return an RGB image's pixels as Pillow stores them, shape (height, width, 4), read-only."""
    try:
        pixels = pa.array(image).values.to_numpy()
    except ValueError:  # Pillow spreads a large image over several blocks of memory.
        pixels = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8)
    return pixels.reshape(image.height, image.width, 4)

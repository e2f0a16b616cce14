"""Reading images above 8 bits per channel, and choosing the range that maps to 0..255.

Files do not declare their effective range: a 12-bit camera stores 16 bits, and floats extend to 1
or to 255. The white level is the smallest standard one that covers the values.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, ImageFile

from fx.exceptions import FxError

_WHITE_LEVELS = [2**bits - 1 for bits in (8, 10, 12, 14, 16, 24, 31, 32)]
SAMPLE_FORMAT = 339  # a TIFF tag, in which 1 means unsigned and 2 signed
_SWAPPED_MODES = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B"}
_SWAPPED_MODES["RGB;16N"] = "RGB;16B" if sys.byteorder == "little" else "RGB;16L"


@dataclass(frozen=True)
class PixelStatistics:
    """The statistics that determine the pixel range of an image or a collection."""

    low: float
    high: float
    is_float: bool
    is_widened: bool  # 8-bit values multiplied by 257

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        is_float = values.dtype.kind == "f"
        samples = values[np.isfinite(values)] if is_float else values
        low, high = (float(samples.min()), float(samples.max())) if samples.size else (0.0, 0.0)
        is_widened = not is_float and high <= 65535 and not (samples % 257).any()
        return cls(low, high, is_float, is_widened)

    def merge(self, other: "PixelStatistics") -> "PixelStatistics":
        if self.is_float != other.is_float:
            raise FxError(
                "the images mix floats with integers of over 8 bits, which share no scale: embed "
                "them separately, or set pixel_range to image"
            )
        low, high = min(self.low, other.low), max(self.high, other.high)
        return PixelStatistics(low, high, self.is_float, self.is_widened and other.is_widened)

    def choose_range(self) -> list[float]:
        """Return the black and white levels, or the extremes if no standard range fits."""
        if self.is_widened and self.low >= 0:
            return [0.0, 65535.0]
        tolerance = 0.25 if self.is_float else 0  # Resampling and sharpening overshoot.
        for white in [1, *_WHITE_LEVELS] if self.is_float else _WHITE_LEVELS:
            if -tolerance * white <= self.low and self.high <= (1 + tolerance) * white:
                return [0.0, float(white)]
        return [self.low, self.high if self.high > self.low else self.low + 1]


def exceeds_8_bits(image: Image.Image) -> bool:
    """Return whether `image`, before loading, has more than 8 readable bits per channel."""
    is_16_bit_rgb = get_raw_mode(image) in _SWAPPED_MODES and not image.has_transparency_data
    return image.mode.startswith("I") or image.mode == "F" or is_16_bit_rgb


def read_raw_values(image: Image.Image, reopen: Callable[[], ImageFile.ImageFile]) -> np.ndarray:
    """Return the full-precision values of an image for which `exceeds_8_bits` is true."""
    raw_mode, values = get_raw_mode(image), np.asarray(image)
    if image.mode != "RGB":
        tags = getattr(image, "tag_v2", {})
        is_unsigned = values.dtype == np.int32 and tags and tags.get(SAMPLE_FORMAT, (1,))[0] == 1
        return values.view(np.uint32) if is_unsigned else values  # Pillow reads those as signed.
    # Pillow keeps only the high byte of RGB. With the byte order swapped, it gives the low one.
    mode, low_bytes = _SWAPPED_MODES[raw_mode], reopen()
    low_bytes.tile = [
        tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
        for tile in low_bytes.tile
    ]
    return values.astype(np.uint16) << 8 | np.asarray(low_bytes)


def scale_to_uint8(values: np.ndarray, pixel_range: Sequence[float]) -> tuple[np.ndarray, bool]:
    """Return `values` as uint8, and whether over 1% of them are well outside `pixel_range`."""
    black, white = pixel_range
    levels = np.nan_to_num((values.astype(np.float32) - black) * np.float32(255 / (white - black)))
    tolerance = 64 if values.dtype.kind == "f" else 1
    is_clipped = ((levels < -tolerance) | (levels > 255 + tolerance)).mean() > 0.01
    return levels.round().clip(0, 255).astype(np.uint8), bool(is_clipped)


def get_raw_mode(image: Image.Image) -> str:
    """Return the pixel format in the file, such as "RGB;16B". Loading the image discards it."""
    arguments = tiles[0].args if (tiles := getattr(image, "tile", None)) else None
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)

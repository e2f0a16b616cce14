"""Image decoding to 8-bit RGB, with EXIF orientation applied and alpha composited on white."""

import io
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import length_hint
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps

from fx.io import bit_depth
from fx.io.bit_depth import PixelStatistics, exceeds_8_bits, read_raw_values
from fx.io.errors import DecodeError, is_local_path, open_item
from fx.io.paths import get_suffix
from fx.runtime.parallel import get_worker_count, parallel_map
from fx.runtime.progress import make_progress_bar

MAX_PIXELS = 250_000_000
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}
SUFFIXES |= {".avif", ".heic", ".heif", ".ppm", ".pgm"}
MULTIPAGE_WARNING = "have several pages or frames, of which only the first is read"
CLIPPING_WARNING = "were clipped, for values outside pixel_range"
PER_IMAGE_SCALE_WARNING = "were scaled to 8 bits individually, since no pixel_range is recorded"

PixelRange = Sequence[float] | Literal["image"] | None
"""Black and white levels of images above 8 bits. With "image" or None they are per image."""

_8_BIT_SUFFIXES = SUFFIXES - {".png", ".tif", ".tiff"}
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))


def decode_image(
    item: object,
    min_size: int | None = None,
    pixel_range: PixelRange = None,
    messages: set[str] | None = None,
) -> Image.Image:
    """Decode a path, bytes, PIL image or channels-last uint8 array to an RGB image.

    A JPEG may be downscaled to `2 * min_size` per side; `info` then has its oriented `full_size`.
    Warnings for the user are added to `messages`.
    """
    item = Image.fromarray(item) if isinstance(item, np.ndarray) else item
    messages = set() if messages is None else messages
    if isinstance(item, Image.Image):
        try:
            return _convert_to_rgb(item, None, pixel_range, messages)
        except (OSError, SyntaxError, ValueError) as error:
            raise DecodeError(getattr(item, "filename", None) or item, str(error)) from None
    with open_item(item) as file:
        image = _open_image(file)
        full_size = image.size
        # The extra frames of an MPO file are previews or depth maps.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            messages.add(MULTIPAGE_WARNING)
        if min_size:
            image.draft(None, (2 * min_size, 2 * min_size))
        rgb_image = _convert_to_rgb(image, file, pixel_range, messages)
        if image.size != full_size:
            rgb_image.info["full_size"] = (
                full_size if rgb_image.size == image.size else full_size[::-1]
            )
        return rgb_image


def map_images[T, R](function: Callable[[T], R], items: Iterable[T], title: str) -> Iterator[R]:
    """Map `function` over `items` on background threads, with a progress bar."""
    with make_progress_bar(title, length_hint(items) or None, "images") as progress_bar:
        for result in parallel_map(function, items, worker_count=get_worker_count()):
            yield result
            progress_bar.update()


def find_pixel_range(items: Iterable[object]) -> list[float] | None:
    """Return a common pixel range for the images above 8 bits, or None if there are none."""

    def measure_image(item: object) -> PixelStatistics | None:
        with suppress(DecodeError, OSError):  # Decoding reports it.
            if isinstance(item, Image.Image):
                is_gray = item.mode != "RGB" and exceeds_8_bits(item)
                return PixelStatistics.from_values(np.asarray(item)) if is_gray else None
            with open_item(item) as file:
                if exceeds_8_bits(image := _open_image(file)) and image.format != "PPM":
                    raw_pixels = read_raw_values(image, lambda: _open_image(file))
                    return PixelStatistics.from_values(raw_pixels)
        return None

    candidates = filter(_may_exceed_8_bits, items)
    statistics = filter(None, map_images(measure_image, candidates, "Measuring"))
    first = next(statistics, None)
    return (
        None if first is None else reduce(PixelStatistics.merge, statistics, first).choose_range()
    )


def allows_high_bit_depth(name: str) -> bool:
    return get_suffix(name) not in _8_BIT_SUFFIXES


def _may_exceed_8_bits(item: object) -> bool:
    is_named = isinstance(item, str) or hasattr(item, "read_bytes")
    if is_named and not allows_high_bit_depth(str(item)):
        return False
    if is_local_path(item):
        try:
            with Path(item).open("rb", buffering=0) as file:  # type: ignore[arg-type]
                item = file.read(32)
        except (OSError, ValueError):
            return False
    if isinstance(item, bytes) and item.startswith(b"\x89PNG"):
        return item[24:25] == b"\x10"  # the bit depth, without Pillow's slower parsing
    return not isinstance(item, np.ndarray)


def _open_image(file: BinaryIO) -> ImageFile.ImageFile:
    """Open `file` with the limit `MAX_PIXELS`; Pillow's rejects 200-megapixel phone images."""
    file.seek(0)
    prefix = file.read(16)
    file.seek(0)
    if prefix[4:8] == b"ftyp" and prefix[8:11] != b"avi":
        from pillow_heif import HeifImageFile

        image: ImageFile.ImageFile = HeifImageFile(file)
    else:
        image = _find_plugin(prefix)(file, "")
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}×{image.height} is above 250 megapixels")
    if ImageFile.LOAD_TRUNCATED_IMAGES:
        _reject_truncation(image, file)
    return image


def _find_plugin(prefix: bytes) -> Callable[[BinaryIO, str], ImageFile.ImageFile]:
    Image.preinit()
    for name in _FORMATS:
        if name not in Image.OPEN:
            Image.init()
        plugin, accept = Image.OPEN.get(name, (None, None))
        if plugin and accept and accept(prefix) is True:
            return plugin
    raise ValueError("not an image in a known format")


def _reject_truncation(image: Any, file: BinaryIO) -> None:
    """Make truncated files raise although the host program set `LOAD_TRUNCATED_IMAGES`."""
    read_bytes = image.load_read if image.format == "PNG" else file.read

    def read_chunk(byte_count: int) -> bytes:
        with suppress(IndexError, struct.error):
            if content := read_bytes(byte_count):
                return content
        raise ValueError("image file is truncated")

    image.load_read = read_chunk


def _convert_to_rgb(
    image: Image.Image, file: BinaryIO | None, pixel_range: PixelRange, messages: set[str]
) -> Image.Image:
    is_16_bit_png = image.format == "PNG" and bit_depth.get_raw_mode(image) == "RGB;16B"
    raw_pixels = None
    if exceeds_8_bits(image) and (file or image.mode != "RGB"):
        raw_pixels = read_raw_values(image, lambda: _open_image(file))  # type: ignore[arg-type]
    image.load()
    try:
        transpose = _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, OSError):  # corrupt EXIF does not affect the pixels
        transpose = None
    tags = getattr(image, "tag_v2", {})
    if raw_pixels is not None:
        if image.format == "PPM" and image.mode != "F":  # Pillow has scaled it by its header.
            pixel_range = (0, 65535)
        if pixel_range is None or isinstance(pixel_range, str):
            messages.update([PER_IMAGE_SCALE_WARNING] * (pixel_range is None))
            pixel_range = PixelStatistics.from_values(raw_pixels).choose_range()
        levels, is_clipped = bit_depth.scale_to_uint8(raw_pixels, pixel_range)
        messages.update([CLIPPING_WARNING] * is_clipped)
        if image.mode != "RGB" or tuple(pixel_range) != (0, 65535):  # else Pillow's bytes are right
            levels[raw_pixels == image.info.get("transparency")] = 255
            image = Image.fromarray(levels)
            if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # TIFF's WhiteIsZero
                image = ImageOps.invert(image)
    elif image.mode == "L" and tags.get(bit_depth.SAMPLE_FORMAT) == (2,):
        image = Image.fromarray(np.asarray(image) ^ np.uint8(128))
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        profile = io.BytesIO(image.info["icc_profile"])
        image = ImageCms.profileToProfile(image, profile, _SRGB, outputMode="RGB") or image
    elif image.has_transparency_data:
        if is_16_bit_png:  # Pillow reduces the pixels to 8 bits, but not the transparent color.
            image = image.copy()
            image.info["transparency"] = tuple(level >> 8 for level in image.info["transparency"])
        rgba_image = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba_image, mask=rgba_image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if transpose is None else image.transpose(transpose)

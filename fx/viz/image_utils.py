"""Thumbnails and image grids from arrays and image files."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from fx.formatting import pluralize
from fx.io.errors import DecodeError, catch_decode_error
from fx.io.image_decoding import decode_image, map_images
from fx.io.images import infer_image_layout, read_pixels
from fx.viz.pages import to_data_url


def to_images(
    rows: np.ndarray, shape: tuple[int, ...], value_range: tuple[float, float] | None = None
) -> np.ndarray | None:
    """Return uint8 images, shape (rows, height, width, 1 or 3), scaled from `value_range`.

    Return None unless `shape` is an image shape or a flattened square of at least 8×8.
    """
    if len(shape) == 1 and shape[0] >= 64 and math.isqrt(shape[0]) ** 2 == shape[0]:
        shape = (math.isqrt(shape[0]),) * 2
    layout = infer_image_layout(shape)
    if layout is None:
        return None
    (channels, height, width), channels_last = layout
    if channels_last:
        images = rows.reshape(-1, height, width, channels)
    else:
        images = rows.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
    images = images[..., : 3 if channels >= 3 else 1]
    if value_range is None and images.dtype == np.uint8:
        return images
    low, high = map(float, value_range or (images.min(), images.max()))
    return ((images - low) * (255 / ((high - low) or 1))).clip(0, 255).round().astype(np.uint8)


def downsample_images(images: np.ndarray, size: int) -> np.ndarray:
    """Subsample pixels so that each side is at most `max(size, 32)`."""
    stride = -(-max(images.shape[1:3]) // max(size, 32))
    return images[:, ::stride, ::stride]


def load_center_crops(files: Sequence[Path], size: int) -> np.ndarray:
    """Return the center crop of each file, shape (files, size, size, 3)."""
    return np.stack(_load_images(files, size, lambda path: read_pixels(path, (size, size, 3))))


def load_thumbnails(files: Sequence[Path], size: int) -> list[np.ndarray]:
    """Load each file with its aspect ratio preserved, at most `size` pixels per side."""

    def read_thumbnail(path: Path) -> np.ndarray:
        image = decode_image(path, size // 2)
        image.thumbnail((size, size))
        return np.asarray(image)

    return _load_images(files, size, read_thumbnail)


def _load_images(
    paths: Sequence[Path], size: int, read_image: Callable[[Path], np.ndarray]
) -> list[np.ndarray]:
    """Load `paths` in parallel, substituting a gray square for each unreadable one."""
    results = list(map_images(catch_decode_error(read_image), paths, "Thumbnails"))
    if errors := [result for result in results if isinstance(result, DecodeError)]:
        count_text = pluralize(len(errors), "thumbnail")
        warnings.warn(f"{count_text} could not be read: {errors[0]}", stacklevel=3)
    placeholder = np.full((size, size, 3), 200, np.uint8)
    return [placeholder if isinstance(result, DecodeError) else result for result in results]


def encode_jpeg_url(pixels: np.ndarray) -> str:
    """Return a data URL of the uint8 `pixels`, shape (height, width, 1 or 3)."""
    buffer = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(buffer, "JPEG")
    return to_data_url(buffer.getvalue(), "image/jpeg")


def tile_images(
    images: np.ndarray, n_cols: int, n_rows: int | None = None, padding: int = 0
) -> np.ndarray:
    """Arrange `images` in a row-major grid, separated by gray `padding`."""
    n_images, height, width, channels = images.shape
    n_rows = n_rows or math.ceil(n_images / n_cols)
    cells = np.full((n_rows * n_cols, height + padding, width + padding, channels), 128, np.uint8)
    cells[:n_images, :height, :width] = images
    grid = cells.reshape(n_rows, n_cols, *cells.shape[1:]).swapaxes(1, 2)
    grid = grid.reshape(n_rows * (height + padding), n_cols * (width + padding), channels)
    return grid[: len(grid) - padding, : grid.shape[1] - padding]


def draw_labeled_rows(rows: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return an RGB image with one row of images per entry of `rows`, labeled with its key."""
    images = np.concatenate(list(rows.values()))
    zoom_factor = max(1, 64 // max(images.shape[1:3]))
    images = images.repeat(zoom_factor, axis=1).repeat(zoom_factor, axis=2)
    grid = tile_images(images, len(images) // len(rows), padding=2)
    font = ImageFont.load_default(max(18, grid.shape[1] // 20))
    margin = round(max(map(font.getlength, rows))) + 16
    canvas = Image.new("RGB", (margin + grid.shape[1], len(grid)), "white")
    canvas.paste(Image.fromarray(grid.squeeze(2) if grid.shape[2] == 1 else grid), (margin, 0))
    for index, name in enumerate(rows):
        center_y = (index + 0.5) * len(grid) / len(rows)
        ImageDraw.Draw(canvas).text((8, center_y), name, "black", font, anchor="lm")
    return np.asarray(canvas)


def draw_text_tile(text: str, size: int) -> np.ndarray:
    """Return a square RGB image with the start of `text`, wrapped and centered."""
    tile, font = Image.new("RGB", (size, size), "#eee"), ImageFont.load_default(size // 9)
    lines = "\n".join(textwrap.wrap(text[:200], 14, max_lines=6, placeholder="…"))
    ImageDraw.Draw(tile).text((size / 2, size / 2), lines, "black", font, "mm", align="center")
    return np.asarray(tile)


def draw_contact_sheet(rows: Sequence[Sequence[tuple[np.ndarray, str]]], size: int) -> Image.Image:
    """Draw images with two-line captions. A row starts with its query, and may wrap."""
    font, max_per_line, padding = ImageFont.load_default(13), 5, 12
    width, height = size + padding, size + 36 + padding
    row_heights = [
        max(1, math.ceil((len(row) - 1) / max_per_line)) * height + padding for row in rows
    ]
    n_cols = min(max(map(len, rows)), max_per_line + 1)
    canvas = Image.new("RGB", (n_cols * width + 3 * padding, sum(row_heights)), "white")
    draw = ImageDraw.Draw(canvas)
    draw.line([(width + padding, 0), (width + padding, canvas.height)], "gray")
    for row_top, row in zip(np.cumsum([padding, *row_heights]).tolist(), rows, strict=False):
        for index, (pixels, caption) in enumerate(row):
            grid_y, grid_x = divmod(index - 1, max_per_line) if index else (0, -1)
            left = (2 * padding if index else padding) + (grid_x + 1) * width
            top = row_top + grid_y * height
            image = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
            thumbnail = ImageOps.pad(image.convert("RGB"), (size, size), color="#eee")
            canvas.paste(thumbnail, (left, top))
            for line_index, line in enumerate(caption.split("\n", 1)):
                line = " ".join(line.split())
                while font.getlength(line) > size:  # Keep the suffix, which identifies a path.
                    line = "…" + line[2:]
                draw.text((left, top + size + 3 + 16 * line_index), line, "black", font)
    return canvas

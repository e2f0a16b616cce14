"""Image similarity that tolerates resizing, brightening, mirroring and slight cropping."""

import hashlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from fx.formatting import pluralize
from fx.io.errors import DecodeError, catch_decode_error, open_item
from fx.io.image_decoding import MULTIPAGE_WARNING, decode_image, map_images
from fx.runtime.parallel import parallel_map
from fx.runtime.progress import make_progress_bar

_SIZE, _COARSE_SIZE, _FINE_SIZE = 64, 16, 32  # side lengths of the grayscale thumbnails
_EDGE_SCALE = 4.0  # gray levels; stronger edges saturate
_BACKGROUND_TOLERANCE = 12  # gray levels
_MIN_CONTENT_AREA = 0.3  # as a fraction of the image
_MIN_COARSE_CORRELATION = 0.9

# A crop is the pair of fractions removed from the two ends of an axis.
_CROPS = np.array([*product([0.0, 0.025, 0.05, 0.075, 0.1], repeat=2)])
_CROP_OFFSETS = [step * np.array([*product([0, -1, 1], repeat=2)]) for step in (0.011, 0.004)]


@dataclass(frozen=True)
class Thumbnails:
    """Square grayscale thumbnails of image files."""

    images: np.ndarray
    unreadable_mask: np.ndarray
    file_hashes: np.ndarray  # SHA-256 of multi-page files, otherwise ""

    @classmethod
    def from_files(cls, files: Sequence[Path]) -> Self:
        images, errors = np.zeros((len(files), _SIZE, _SIZE), np.uint8), {}
        hashes = np.full(len(files), "", object)
        read_thumbnail = catch_decode_error(_read_thumbnail)
        for index, thumbnail_or_error in enumerate(map_images(read_thumbnail, files, "Reading")):
            if isinstance(thumbnail_or_error, DecodeError):
                errors[index] = thumbnail_or_error
            else:
                images[index], hashes[index] = thumbnail_or_error
        if errors:
            subject, cause = pluralize(len(errors), "image"), next(iter(errors.values()))
            warnings.warn(f"only exact copies can be found of {subject}: {cause}", stacklevel=1)
        if multipage_count := int(np.count_nonzero(hashes)):
            subject = f"{pluralize(multipage_count, 'file')} with several pages"
            warnings.warn(f"only exact copies can be found of {subject}", stacklevel=1)
        return cls(images, np.isin(np.arange(len(files)), [*errors]), hashes)

    def compare_pairs(self, feature_groups: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """Return each pair's similarity. Unreadable images match only on equal features."""
        is_same_hash = np.equal(*self.file_hashes[pairs].T)
        similarity = compute_image_similarity(self.images, pairs) * is_same_hash
        is_equal = np.equal(*feature_groups[pairs].T)
        return np.where(self.unreadable_mask[pairs].any(axis=1), is_equal, similarity)


def _read_thumbnail(path: Path) -> tuple[np.ndarray, str]:
    """Crop a uniform background around small content, whose outline would otherwise dominate."""
    image = decode_image(path, _SIZE, messages=(messages := set[str]())).convert("L")
    thumbnail = image.resize((_SIZE, _SIZE))
    left, top, right, bottom = _find_content_box(thumbnail)
    if (right - left) * (bottom - top) < _MIN_CONTENT_AREA * _SIZE**2:
        image = decode_image(path, 8 * _SIZE).convert("L")
        thumbnail = image.crop(_find_content_box(image)).resize((_SIZE, _SIZE))
    if MULTIPAGE_WARNING not in messages:
        return np.asarray(thumbnail), ""
    with open_item(path) as file:
        return np.asarray(thumbnail), hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def _find_content_box(image: Image.Image) -> tuple[int, int, int, int]:
    background = image.crop((0, 0, 1, 1)).tobytes()[0]  # the first pixel's gray level
    mask = image.point([abs(level - background) > _BACKGROUND_TOLERANCE for level in range(256)])
    return mask.getbbox() or (0, 0, *image.size)


def compute_layout_vectors(images: np.ndarray) -> np.ndarray:
    """Return 8×8 mirror-invariant vectors, which find compressed duplicates that networks miss."""
    weights = _build_filters(_CROPS[:1], 8)[0]
    pixels = np.concatenate([weights @ chunk @ weights.T for chunk in np.array_split(images, 100)])
    return _standardize_images(pixels + pixels[:, :, ::-1])


def compute_image_similarity(images: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the edge correlation of each pair under the best flip and crop, or 0 if none fits.

    Coarse thumbnails select the crop. They would match any two shirts on a white background, so the
    score is computed from the edges of finer ones.
    """
    sources, targets = np.r_[pairs, pairs[:, ::-1]].T  # Either image may be the cropped one.
    order, filters = sources.argsort(kind="stable"), _build_filters(_CROPS, _COARSE_SIZE)

    def score_group(indices: np.ndarray) -> np.ndarray:
        image = images[sources[indices[0]]].astype("f4")
        candidates = images[targets[indices]].astype("f4")
        variants = np.concatenate([candidates, candidates[:, :, ::-1]])
        templates = _standardize_images(_resample_crops(image, filters, filters))
        correlations = _standardize_images(filters[0] @ variants @ filters[0].T) @ templates.T
        scores = (candidates == image).all(axis=(1, 2)).astype(float)
        for i in np.flatnonzero(correlations.max(axis=1) >= _MIN_COARSE_CORRELATION):
            if scores[j := i % len(candidates)] < 1:
                y_crop, x_crop = _CROPS[[*divmod(correlations[i].argmax(), len(filters))]]
                scores[j] = max(scores[j], _refine_match(image, variants[i], y_crop, x_crop))
        return scores

    similarity = np.zeros(len(order))
    groups = np.split(order, np.flatnonzero(np.diff(sources[order])) + 1) if len(order) else []
    with make_progress_bar("Comparing", len(groups), "images") as progress_bar:
        for indices, scores in zip(groups, parallel_map(score_group, groups), strict=True):
            similarity[indices] = scores
            progress_bar.update()
    return similarity.reshape(2, -1).max(axis=0)


def _refine_match(
    image: np.ndarray, patch: np.ndarray, crop_y: np.ndarray, crop_x: np.ndarray
) -> float:
    """Return the maximum edge correlation of `patch` with crops of `image` near the given crop."""
    weights = _build_filters(_CROPS[:1], _FINE_SIZE)
    [patch_edges] = _compute_edges(_resample_crops(patch, weights, weights))
    for offsets in _CROP_OFFSETS:
        filters = (_build_filters(crop + offsets, _FINE_SIZE) for crop in (crop_y, crop_x))
        scores = _compute_edges(_resample_crops(image, *filters)) @ patch_edges
        indices = divmod(scores.argmax(), len(offsets))
        crop_y, crop_x = crop_y + offsets[indices[0]], crop_x + offsets[indices[1]]
    return float(scores.max())


def _build_filters(crops: np.ndarray, size: int) -> np.ndarray:
    """Return, for each crop, the matrix that resamples the cropped axis to `size` pixels."""
    start, end = crops.T[:, :, None, None].astype("f4")
    stride = _SIZE * (1 - start - end) / size
    centers = _SIZE * start + (np.arange(size, dtype="f4")[:, None] + 0.5) * stride
    weights = (1 - np.abs(np.arange(_SIZE, dtype="f4") + 0.5 - centers) / stride).clip(0)
    return weights / weights.sum(axis=2, keepdims=True)


def _resample_crops(image: np.ndarray, y_filters: np.ndarray, x_filters: np.ndarray) -> np.ndarray:
    """Apply every pair of filters to `image`, giving shape (n_pairs, size, size)."""
    side = y_filters.shape[1]
    crops = y_filters.reshape(-1, _SIZE) @ image @ x_filters.reshape(-1, _SIZE).T
    return crops.reshape(len(y_filters), side, -1, side).swapaxes(1, 2).reshape(-1, side, side)


def _compute_edges(images: np.ndarray) -> np.ndarray:
    """Return the Laplacian, saturated by tanh so that outlines do not dominate."""
    neighbor_sum = images[:, :-2, 1:-1] + images[:, 2:, 1:-1]
    neighbor_sum += images[:, 1:-1, :-2] + images[:, 1:-1, 2:]
    return _standardize_images(np.tanh((images[:, 1:-1, 1:-1] - neighbor_sum / 4) / _EDGE_SCALE))


def _standardize_images(images: np.ndarray) -> np.ndarray:
    """Return centered unit vectors, whose products are correlations. Constant images give 0."""
    vectors = images.reshape(len(images), math.prod(images.shape[1:]))
    vectors = vectors - vectors.mean(axis=1, keepdims=True)
    return vectors / np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 0.1)[:, None]

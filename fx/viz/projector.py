"""Export of features, labels and thumbnails to the TensorBoard embedding projector."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from google.protobuf import text_format
from PIL import Image, ImageOps
from tensorboard.plugins.projector import EmbeddingInfo, ProjectorConfig

from fx.core.batch import Batch
from fx.exceptions import FxError
from fx.io.datasets import load_dataset
from fx.io.item_discovery import resolve_images
from fx.io.options import ReadOptions
from fx.io.paths import escape_file_name
from fx.runtime.files import atomic_transaction, write_atomically, write_text
from fx.viz.events import EventWriter, find_event_files
from fx.viz.image_utils import load_center_crops, tile_images

MAX_POINTS = 10_000
"""The sample limit of the projector's t-SNE. More points are also slow to load in a browser."""

MAX_SPRITE_SIZE = 8192
_CONFIG_FILENAME = "projector_config.pbtxt"


def export_dataset(directory: Path, path: Path, item_root: str | None = None) -> str | None:
    """Add the embeddings in `path` to the projector. Return a message if they were subsampled."""
    dataset = load_dataset(path, ReadOptions(item_root=item_root))
    source, has_classes = dataset.get_split("all"), dataset.schema.target.kind == "classes"
    metadata = source.map(lambda batch: batch.replace_values(np.empty((len(batch), 0)))).collect()
    sample_mask = np.zeros(len(metadata), bool)
    labels = metadata.labels if has_classes else None
    sample_mask[sample_row_indices(len(metadata), labels, MAX_POINTS)] = True
    batches, start = [], 0
    for batch in source:
        batches.append(batch.take_rows(np.flatnonzero(sample_mask[start : start + len(batch)])))
        start += len(batch)
    sample = Batch.from_batches([chunk for chunk in batches if len(chunk)])
    files = resolve_images(dataset.schema, sample)
    images = None if files is None else load_center_crops(files, 64)
    columns = {"label": sample.ids["label"]} if "label" in sample.ids else {}
    write_projector(directory, path.stem, np.asarray(sample.values), columns | sample.ids, images)
    # From a parent directory, TensorBoard finds only the runs that have an event file.
    if not find_event_files(directory, "embed"):
        EventWriter(directory, "embed")
    if len(sample) == len(metadata):
        return None
    message = f"The projector shows a sample of {len(sample):,} of the {len(metadata):,} rows"
    return message + (", stratified by class" if has_classes else "")


def sample_row_indices(row_count: int, labels: np.ndarray | None, limit: int) -> np.ndarray:
    """Return at most `limit` sorted random row indices.

    Half are divided equally among the classes, where possible, and the rest by class size.
    """
    order = np.random.default_rng(0).permutation(row_count)
    if labels is not None and labels.ndim == 1 and row_count > limit:
        codes = pd.Series(pd.factorize(labels[order], use_na_sentinel=False)[0])
        rank, class_sizes = codes.groupby(codes).cumcount().to_numpy(), np.bincount(codes)
        quota_mask = rank < max(1, limit // (2 * len(class_sizes)))
        order = order[np.argsort(np.where(quota_mask, 0, rank / class_sizes[codes]), kind="stable")]
    return np.sort(order[:limit])


def get_projector_paths(name: str) -> list[str]:
    """Return the tensor, metadata and sprite paths for `name`, relative to the log directory."""
    slug = re.sub(r"[^\w.-]|^\.", "_", name)
    return [f"projector/{slug}/{file}" for file in ("tensors.tsv", "metadata.tsv", "sprite.png")]


def read_entries(directory: Path) -> list[EmbeddingInfo]:
    """Return the embeddings listed in the projector config of `directory`."""
    if not (config_path := directory / _CONFIG_FILENAME).exists():
        return []
    try:
        return list(text_format.Parse(config_path.read_text("utf-8"), ProjectorConfig()).embeddings)
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise FxError(f"{config_path} is not a valid projector config: {error}") from None


def add_entry(directory: Path, entry: EmbeddingInfo) -> None:
    """Add `entry` to the projector config, replacing any entry with the same tensor path."""
    entries = [item for item in read_entries(directory) if item.tensor_path != entry.tensor_path]
    config = ProjectorConfig(embeddings=[*entries, entry])
    write_text(directory / _CONFIG_FILENAME, text_format.MessageToString(config))


@atomic_transaction()
def write_projector(
    directory: Path,
    name: str,
    features: np.ndarray,
    columns: Mapping[str, np.ndarray],
    images: np.ndarray | None = None,
) -> None:
    """Add `features` to the projector in `directory`, replacing any with the same `name`."""
    tensor_path, metadata_path, sprite_path = get_projector_paths(name)
    entry = EmbeddingInfo(tensor_name=escape_file_name(name), tensor_path=tensor_path)
    with write_atomically(directory / tensor_path) as temp_path:
        # The projector requires at least two columns.
        matrix = np.pad(features, ((0, 0), (0, max(0, 2 - features.shape[1]))))
        np.savetxt(temp_path, matrix, fmt="%.6g", delimiter="\t")
    columns = {title: values for title, values in columns.items() if not pd.isna(values).all()}
    if columns:
        entry.metadata_path = metadata_path
        rows = list(zip(*columns.values(), strict=True))
        lines = [tuple(columns), *rows] if len(columns) > 1 else rows  # one column has no header
        tsv_text = "".join("\t".join(map(_format_cell, line)) + "\n" for line in lines)
        write_text(directory / metadata_path, tsv_text)
    if images is not None:
        grid_size = math.ceil(math.sqrt(len(images)))
        tile_size = min(max(*images.shape[1:3], 16), 64, MAX_SPRITE_SIZE // grid_size)
        entry.sprite.image_path = sprite_path
        entry.sprite.single_image_dim.extend([tile_size, tile_size])
        sprite = tile_images(_pad_images(_invert_images(images), tile_size), grid_size, grid_size)
        with write_atomically(directory / sprite_path) as temp_path:
            Image.fromarray(sprite).save(temp_path, "PNG", compress_level=1)
    add_entry(directory, entry)


def _format_cell(value: object) -> str:
    """Format `value` as one nonblank line. The projector drops blank lines, misaligning labels."""
    return ("" if pd.isna(value) else " ".join(str(value).split()).strip("\ufeff")) or "(none)"


def _invert_images(images: np.ndarray) -> np.ndarray:
    """Invert grayscale images on black, because the projector's class tint leaves black as is."""
    border_pixels = np.concatenate([images[:, [0, -1]].ravel(), images[:, :, [0, -1]].ravel()])
    return 255 - images if images.shape[3] == 1 and np.median(border_pixels) < 32 else images


def _pad_images(images: np.ndarray, size: int) -> np.ndarray:
    images = np.broadcast_to(images, (*images.shape[:3], 3))
    if images.shape[1:3] == (size, size):
        return images
    return np.array([ImageOps.pad(Image.fromarray(image), (size, size)) for image in images])

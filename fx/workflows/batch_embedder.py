"""`BatchEmbedder`, which embeds batches for a framework that distributes them."""

import copy
import json
import os
import sys
import uuid
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image

from fx.core.layout import find_columns
from fx.core.schema import Modality
from fx.embedding.base import Embedder
from fx.exceptions import FxError
from fx.formatting import replace_surrogates
from fx.io.batch_outputs import ERROR_COLUMN, FORMAT_VERSION, SETTINGS_COLUMN
from fx.io.documents import MAX_DOCUMENT_BYTES, decode_document
from fx.io.errors import DecodeError, catch_decode_error, open_item
from fx.io.image_decoding import PER_IMAGE_SCALE_WARNING
from fx.io.item_columns import escape_column_name
from fx.io.item_results import ItemResult, format_notices
from fx.io.items import EMPTY_TEXT
from fx.io.paths import escape_file_name
from fx.io.virtual_paths import is_url
from fx.model import ModelLike
from fx.runtime.parallel import ForkSafeLock
from fx.workflows.embedding import configure_embedder

_NEW_COLUMNS = ("embedding", ERROR_COLUMN, SETTINGS_COLUMN)
_HIGH_BIT_DEPTH = "it has over 8 bits, and the embedder has no pixel_range to scale it by"
_MAX_CACHED_EMBEDDERS = 4

# A framework may unpickle a new copy of the callable for each task.
_embedder_cache: dict[str, Embedder] = {}
_cache_lock = ForkSafeLock()


class BatchEmbedder:
    """A picklable callable that embeds one column of a batch, for Ray's `map_batches` and its like.

    A batch is an Arrow table, a pandas frame or a dict of arrays. The result has the same type, and
    these columns after the batch's own: `embedding`; `embedding_error`, which is empty or says why
    an item's embedding is NaN; and `embedding_settings`, which lets every command read the rows.
    A column of images or sounds is replaced by `path`, their file names, unless that column exists.

    An image's features are the same in any batch. Texts and speech are padded to the length of
    their neighbors, which changes only the rounding.

    Args:
        model: An embedder, or the file of a saved one. Each process loads its weights once.
        column: The column of items: bytes, Hugging Face's structs of `bytes` and `path`, or
            strings, which are local paths for images and sounds. Images may also be uint8 arrays.

    Examples:
        >>> embed_batch = fx.BatchEmbedder(fx.TextEmbedder(), "body")
        >>> embed_batch({"body": ["very good", None]})["embedding_error"].tolist()
        ['', 'the cell is empty']
    """

    def __init__(self, model: ModelLike, column: str) -> None:
        self.column = column
        self._embedder = copy.deepcopy(configure_embedder(model, {}))
        self._cache_key = uuid.uuid4().hex

    def __call__(self, batch: Any) -> Any:
        """Return `batch` with the embedding of each row, in order."""
        names = _get_column_names(batch)
        [index] = find_columns([self.column], [*map(str, names)], "the batch")
        column, cells = names[index], _list_cells(batch[names[index]])
        embedder = self._load_embedder()
        convert_cell = catch_decode_error(lambda cell: _convert_cell(cell, embedder.modality))
        items, precision = [*map(convert_cell, cells)], embedder.precision_
        embeddings, errors = _embed_items(embedder, items, precision)
        metadata = {
            "batch_format": FORMAT_VERSION,
            "embedder": embedder.settings_,
            "parameters": embedder.schema_.provenance.parameters,
            "precision": precision,
        }
        new_columns: dict[str, Any] = {}
        if embedder.modality == "texts":
            metadata["text"] = text_column = escape_column_name(str(column), _NEW_COLUMNS)
            new_columns[text_column] = [item if isinstance(item, str) else None for item in items]
        elif column == "path" or "path" not in names:
            new_columns["path"] = [*map(_get_file_name, cells)]
        settings = [json.dumps(metadata, sort_keys=True)] * len(items)
        new_columns |= zip(_NEW_COLUMNS, (embeddings, errors, settings), strict=True)
        return _build_batch(batch, [name for name in names if name != column], new_columns)

    def _load_embedder(self) -> Embedder:
        """Return the embedder that all copies of this callable share in this process."""
        with _cache_lock:
            if (embedder := _embedder_cache.pop(self._cache_key, None)) is None:
                embedder = self._embedder
                embedder.require_one_row_per_item()
                embedder.register_weights_path()
            _embedder_cache[self._cache_key] = embedder
            if len(_embedder_cache) > _MAX_CACHED_EMBEDDERS:
                del _embedder_cache[next(iter(_embedder_cache))]
        return embedder


def _get_column_names(batch: object) -> list[Any]:
    if isinstance(batch, pa.Table | pa.RecordBatch):
        return batch.column_names
    if isinstance(batch, pd.DataFrame | Mapping):
        return list(batch)
    raise FxError(
        "a batch should be an Arrow table, a pandas frame or a dict of arrays; got a "
        f"{type(batch).__name__}"
    )


def _list_cells(column: Any) -> list[Any]:
    if isinstance(column, str | bytes | Mapping):
        raise FxError("got one row, not a batch: use map_batches, or map with batched=True")
    return column.to_pylist() if hasattr(column, "to_pylist") else list(column)


def _get_file_name(cell: object) -> str | None:
    name = cell.get("path") if isinstance(cell, Mapping) else cell
    return escape_file_name(os.fspath(name)) if isinstance(name, str | os.PathLike) else None


def _convert_cell(cell: Any, modality: Modality) -> object:
    """Return the item for `embed_items` that `cell` holds, or raise DecodeError."""
    is_path = isinstance(cell, os.PathLike) or (isinstance(cell, str) and modality != "texts")
    if isinstance(cell, Mapping) and "bytes" in cell:
        is_path = cell["bytes"] is None and isinstance(cell.get("path"), str)
        cell = cell["path" if is_path else "bytes"]
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        raise DecodeError(None, "the cell is empty")
    if is_path and is_url(cell):
        raise DecodeError(None, "the cell has only a URL, which fx opens only as an argument")
    if is_path or isinstance(cell, bytes | bytearray | memoryview):
        item = Path(cell) if is_path else bytes(cell)
        if modality != "texts":
            return item
        with open_item(item) as file:
            content = file.read(MAX_DOCUMENT_BYTES + 1)
        cell = decode_document(content, None)
    if modality == "texts" and isinstance(cell, str):
        if not cell.strip():
            raise DecodeError(None, EMPTY_TEXT)
        return replace_surrogates(cell)
    if modality == "images" and isinstance(cell, np.ndarray):
        has_image_shape = cell.ndim == 2 or cell.shape[2:] in ((3,), (4,))
        if cell.dtype == np.uint8 and has_image_shape and cell.size:
            return cell
        raise DecodeError(None, f"a {cell.dtype} array of shape {cell.shape} is not a uint8 image")
    if modality == "images" and isinstance(cell, Image.Image):
        return cell
    raise DecodeError(None, f"a cell of type {type(cell).__name__} cannot hold {modality}")


def _embed_items(
    embedder: Embedder, items: Sequence[object], precision: str
) -> tuple[np.ndarray, list[str]]:
    """Return the embeddings, with NaN for a bad item, and each item's error or an empty string."""
    embeddings = np.full((len(items), len(embedder.get_feature_names_out())), np.nan, np.float32)
    errors = [item.reason if isinstance(item, DecodeError) else "" for item in items]
    rows, notices = [row for row, error in enumerate(errors) if not error], {}
    # The job size determines the shape of the network's batches, and so their rounding.
    with closing(embedder.embed_items([items[r] for r in rows], sys.maxsize, precision)) as results:
        for row, result in zip(rows, results, strict=True):
            if not isinstance(result, ItemResult):
                errors[row] = result.reason
            elif PER_IMAGE_SCALE_WARNING in result.notices:  # No worker sees the whole collection.
                errors[row] = _HIGH_BIT_DEPTH
            else:
                embeddings[row], notices[f"row {row} of a batch"] = result
    for line in format_notices(notices, len(items), embedder.modality):
        warnings.warn(line, stacklevel=3)
    return embeddings, errors


def _build_batch(batch: Any, names: list[Any], new_columns: dict[str, Any]) -> Any:
    """Return the columns `names` of `batch`, then `new_columns`: lists of strings, and a matrix."""
    columns = {
        escape_column_name(n, _NEW_COLUMNS) if n in _NEW_COLUMNS else n: batch[n] for n in names
    }
    embeddings = new_columns["embedding"]
    strings = {name: cells for name, cells in new_columns.items() if name != "embedding"}
    if isinstance(batch, Mapping):
        return columns | new_columns | {k: np.array(v, object) for k, v in strings.items()}
    if isinstance(batch, pd.DataFrame):
        arrays = {name: pd.array(cells, "str") for name, cells in strings.items()}
        arrays["embedding"] = np.fromiter(embeddings, object)
        return pd.DataFrame(columns | new_columns | arrays, batch.index)
    arrays = {name: pa.array(cells, pa.string()) for name, cells in strings.items()}
    arrays["embedding"] = pa.FixedSizeListArray.from_arrays(embeddings.ravel(), embeddings.shape[1])
    return type(batch).from_pydict(columns | new_columns | arrays)

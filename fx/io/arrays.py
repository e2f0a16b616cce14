"""Readers for the npy, npz and libsvm matrix formats."""

import math
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from fx.core.batch import Batch
from fx.core.schema import Dialect, Schema
from fx.exceptions import FxError
from fx.io.metadata import decode_metadata, get_provenance
from fx.io.options import ReadOptions
from fx.io.tables.formats import check_file_size
from fx.io.tables.reader import TableReader
from fx.io.tables.table import Table
from fx.runtime.arrays import cast_to_int_if_exact
from fx.runtime.memory import MAX_CACHE_BYTES
from fx.typing import JsonDict

MAX_NPZ_BYTES = 16 << 30
MAX_LIBSVM_COLUMNS = 20_000_000
_FEATURE_KEYS = ("x", "x_train", "train_x", "data", "images", "features", "embeddings", "arr_0")
_LABEL_KEYS = ("y", "y_train", "train_y", "labels", "label", "target", "arr_1")


def get_ids_path(path: Path) -> Path:
    """Return the path of the sidecar CSV with the row identifiers of an npy file."""
    return path.with_suffix(".rows.csv")


def get_metadata_path(path: Path) -> Path:
    """Return the path of the sidecar JSON with the metadata of an npy file."""
    return path.with_suffix(".notes.json")


def get_sidecar_paths(path: Path) -> list[Path]:
    """Return the sidecar files that are read and replaced together with `path`."""
    return [get_ids_path(path), get_metadata_path(path)] if path.suffix.lower() == ".npy" else []


def _load_numpy(path: Path) -> Any:
    try:
        return np.load(path, mmap_mode="r")
    except (ValueError, EOFError, SyntaxError, zipfile.BadZipFile) as error:
        raise FxError(f"{path} is not a complete numeric NumPy file ({error})") from None


def read_npy_metadata(path: Path) -> JsonDict:
    sidecar = get_metadata_path(path)
    try:
        return decode_metadata(sidecar.read_bytes(), path) if sidecar.exists() else {}
    except ValueError as error:
        raise FxError(f"{sidecar} is not valid JSON: {error}") from None


def read_npy(
    path: Path, options: ReadOptions, *, include_internal: bool = False
) -> tuple[Batch, Schema]:
    """Memory-map an npy file, and read its identifiers and labels from the sidecar files."""
    values, metadata = _load_numpy(path), read_npy_metadata(path)
    if not isinstance(values, np.ndarray) or values.ndim < 2:
        raise FxError(f"{path} must contain an array with ndim >= 2")
    values = values.swapaxes(0, 1) if options.transpose else values
    schema = Schema(values.shape[1:], provenance=get_provenance(metadata))
    if not (ids_path := get_ids_path(path)).exists():
        if options.target is not None:
            raise FxError(f"{path} has no column {options.target!r}: there is no {ids_path}")
        return Batch(values, source_name=str(path)), schema
    id_options = ReadOptions(target=options.target, target_kind=options.target_kind, header=True)
    table = Table.from_paths([ids_path], id_options)
    table.metadata, table.keeps_empty_rows = metadata, True
    source = TableReader(table, table.assign_roles([], []), include_internal).make_source()
    if len(id_batch := source.collect()) != len(values):
        raise FxError(f"{path} has {len(values):,} rows, {ids_path} has {len(id_batch):,}")
    schema = replace(schema, target=source.schema.target)
    return Batch(values, id_batch.labels, id_batch.ids, str(path)), schema


def read_libsvm(path: Path, schema: Schema) -> tuple[Batch, Schema]:
    """Read a libsvm file, as a dense array if that fits in memory.

    The model's `schema` gives the index base and the column count, which the file does not store.
    """
    from sklearn.datasets import load_svmlight_file

    check_file_size(path)
    try:
        x, labels = load_svmlight_file(str(path), zero_based=True)
    except (ValueError, OverflowError) as error:
        example = "lines such as '1 3:0.5 7:2'"
        raise FxError(f"cannot read {path} as libsvm, which has {example}: {error}") from None
    if not len(labels):
        raise FxError(f"{path} is empty")
    if (max_index := x.shape[1] - 1) > MAX_LIBSVM_COLUMNS:
        raise FxError(f"{path} has a column {max_index:,}, and the limit is {MAX_LIBSVM_COLUMNS:,}")
    has_column_0 = (x.indices == 0).any()
    if (offset := schema.dialect.first_index) is None:
        offset = 0 if has_column_0 else 1
    if offset and has_column_0:
        raise FxError(f"{path} has a column 0, and the model's columns start at 1")
    x = sp.csr_array(x[:, offset:])
    x.resize(x.shape[0], max([x.shape[1], *schema.shape]))
    values = x.toarray() if 8 * math.prod(x.shape) <= MAX_CACHE_BYTES else x
    batch = Batch(values, cast_to_int_if_exact(labels), source_name=str(path))
    return batch, Schema(x.shape[1:], dialect=Dialect(first_index=offset))


def read_npz(path: Path, target: str | None) -> tuple[Batch, Batch | None]:
    """Read the training split, and the test split from `x_test` and `y_test` if present."""
    archive = _load_numpy(path)
    if isinstance(archive, np.ndarray):
        raise FxError(f"{path} contains a single array: change its suffix to .npy")
    with archive:
        keys = {key.lower(): key for key in archive.files}
        if sum(entry.file_size for entry in archive.zip.infolist()) > MAX_NPZ_BYTES:
            raise FxError(f"{path} unpacks to more than 16 GiB: save it as npy, which streams")

        def load_first_match(names: tuple[str, ...]) -> np.ndarray | None:
            try:
                return next((archive[keys[name]] for name in names if name in keys), None)
            except (ValueError, EOFError, zipfile.BadZipFile) as error:
                raise FxError(f"cannot read {path}: {error}") from None

        def make_batch(values: np.ndarray, labels: np.ndarray | None) -> Batch:
            if values.ndim < 2 or (labels is not None and labels.size != len(values)):
                raise FxError(f"{path} must contain an array with ndim >= 2 and a label per row")
            return Batch(values, None if labels is None else labels.ravel(), source_name=str(path))

        values = load_first_match(_FEATURE_KEYS if len(keys) > 1 else tuple(keys))
        labels = load_first_match(_LABEL_KEYS if target is None else (target.lower(),))
        if values is None or (target is not None and labels is None):
            raise FxError(f"{path} contains {archive.files}; expected 'X' and {target or 'y'!r}")
        test_values = load_first_match(("x_test", "test_x"))
        label_key = "y" if target is None or target.lower() in _LABEL_KEYS else target.lower()
        label_key = label_key.removesuffix("_train").removeprefix("train_")
        test_labels = load_first_match((f"{label_key}_test", f"test_{label_key}"))
        train_batch = make_batch(values, labels)
        return train_batch, None if test_values is None else make_batch(test_values, test_labels)

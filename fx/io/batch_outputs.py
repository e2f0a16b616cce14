"""Tables that `BatchEmbedder` produced, read like an output of `fx embed`.

The framework that writes them need not keep schema metadata, and may join batches of several
workers in one file. So each row has its settings in a column.
"""

import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fx.core.schema import find_conflicts
from fx.exceptions import FxError
from fx.formatting import pluralize
from fx.io.paths import get_archive_format
from fx.io.tables.blocks import Block, Partition, TableFile, open_arrow_file, translate_read_errors
from fx.typing import JsonDict

ERROR_COLUMN = "embedding_error"
SETTINGS_COLUMN = "embedding_settings"
FORMAT_VERSION = 1


def convert_batch_output(file: TableFile) -> TableFile:
    """Move the settings of `file`, if it has any, to its metadata, and omit its bad items."""
    if not (file.types and file.row_count and {"embedding", SETTINGS_COLUMN} <= {*file.names}):
        return file
    table = _read_columns(
        file, [n for n in (SETTINGS_COLUMN, ERROR_COLUMN, "path") if n in file.names]
    )
    metadata = _parse_settings(table[SETTINGS_COLUMN], file.path)
    is_skipped = np.zeros(len(table), bool)
    if ERROR_COLUMN in file.names:
        is_skipped = pc.not_equal(
            table[ERROR_COLUMN].cast(pa.string()).fill_null(""), ""
        ).to_numpy()
    if len(skipped_rows := np.flatnonzero(is_skipped)):
        row = table.slice(skipped_rows[0], 1).to_pylist()[0]
        item_name = row.get("path") or f"{file.path.name}, row {skipped_rows[0]}"
        metadata["skipped_count"] = len(skipped_rows)
        metadata["first_error"] = f"{item_name}: {row[ERROR_COLUMN]}"
    if "path" in file.names:
        metadata |= _find_root(table["path"].filter(~is_skipped))
    column_mask = [name not in (SETTINGS_COLUMN, ERROR_COLUMN) for name in file.names]
    names = [*compress(file.names, column_mask)]
    # Ray stores a matrix as a tensor extension type, whose storage is a list.
    types = [getattr(t, "storage_type", t) for t in compress(file.types, column_mask)]

    def read_blocks(partition: Partition) -> Iterator[Block]:
        for block in partition():
            columns = [getattr(c, "storage", c) for c in compress(block.columns, column_mask)]
            start, stop = np.searchsorted(skipped_rows, [block.first_row, block.row_numbers.stop])
            if start < stop:
                row_mask = ~np.isin(block.row_numbers, skipped_rows[start:stop])
                columns = [column.filter(row_mask) for column in columns]
            if len(columns[0]):
                yield Block(columns, block.first_row - int(start))

    return replace(
        file,
        names=names,
        types=types,
        partitions=[partial(read_blocks, partition) for partition in file.partitions],
        row_count=file.row_count - len(skipped_rows),
        metadata=metadata | {"ids": [name for name in names if name != "embedding"]},
    )


def check_batch_outputs(files: Sequence[TableFile], data_name: str) -> None:
    """Raise if `files` differ in their settings or precision, and warn of their bad items."""
    files = [file for file in files if "batch_format" in file.metadata]
    for file in files[1:]:
        _require_same_settings(files[0].metadata, file.metadata, f"{files[0].path} and {file.path}")
    if entries := [file.metadata for file in files if "skipped_count" in file.metadata]:
        skipped_count = sum(entry["skipped_count"] for entry in entries)
        total_text = pluralize(skipped_count + sum(file.row_count or 0 for file in files), "row")
        warnings.warn(
            f"left out {skipped_count:,} of {total_text} of {data_name}, which could not be "
            f"embedded (first: {entries[0]['first_error']}); the column {ERROR_COLUMN} has the "
            "reasons",
            stacklevel=1,
        )


def _read_columns(file: TableFile, names: list[str]) -> pa.Table:
    """Read the columns `names`, without the embeddings if the format allows that."""
    if get_archive_format(file.path.name) != "parquet":
        blocks = (pa.table(block.columns, file.names).select(names) for block in file.read_blocks())
        return pa.concat_tables(blocks)
    with translate_read_errors(file.path), open_arrow_file(file.path) as stream:
        parquet_file = pq.ParquetFile(stream, read_dictionary=[SETTINGS_COLUMN])
        return parquet_file.read(names, use_threads=False)


def _parse_settings(column: pa.ChunkedArray, path: Path) -> JsonDict:
    """Return the settings that all cells of `column` share."""
    try:
        entries = [*map(json.loads, column.unique().to_pylist())]
        version = max(int(entry["batch_format"]) for entry in entries)
    except (ValueError, TypeError, KeyError):
        message = f"{path}, column {SETTINGS_COLUMN!r} has cells that are not from fx.BatchEmbedder"
        raise FxError(message) from None
    if version > FORMAT_VERSION:
        raise FxError(f"{path} has format {version}; this fx reads {FORMAT_VERSION}: upgrade fx")
    for entry in entries[1:]:
        _require_same_settings(entries[0], entry, f"the rows of {path}")
    return entries[0]


def _require_same_settings(first: JsonDict, other: JsonDict, subject: str) -> None:
    if conflicts := find_conflicts(first["embedder"], other["embedder"]):
        raise FxError(f"{subject} were not embedded alike: they differ in {conflicts}")
    if first["precision"] != other["precision"]:
        raise FxError(
            f"{subject} differ in their precision, {first['precision']} and {other['precision']}: "
            "embed them on one kind of hardware, or with precision='float32'"
        )


def _find_root(paths: pa.ChunkedArray) -> JsonDict:
    """Return the `root` for thumbnails, if `paths` are absolute and exist on this machine."""
    path = Path(str(paths[0].as_py()) if len(paths) and not paths.null_count else "")
    return {"root": path.anchor} if path.is_absolute() and path.is_file() else {}

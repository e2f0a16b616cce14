"""Reading and writing of the output file of `fx embed`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from fx.core.source import Source
from fx.exceptions import FxError
from fx.io.arrays import read_npy, read_npy_metadata
from fx.io.items import Row
from fx.io.options import ReadOptions
from fx.io.parts import parse_part_name
from fx.io.tables.blocks import open_arrow_file
from fx.io.tables.cells import cast_to_string, unescape_formulas
from fx.io.tables.table import Table
from fx.io.writers import write_rows
from fx.runtime.files import remove_file
from fx.runtime.memory import get_chunk_size
from fx.typing import JsonDict

FORMAT_VERSION = 1
PASSAGE_COLUMNS = ("text_row", "start", "end")
"""The position of each passage, in an output of `--chunks`."""


def get_skip_list_path(path: Path) -> Path:
    """Return the path of the list of skipped items, distinct for x.npy and x.parquet."""
    if parse_part_name(path) is not None:  # Readers of Parquet directories ignore this prefix.
        return path.with_name(f"_{path.stem}.skipped.csv")
    sibling_path = path.with_suffix(".parquet" if path.suffix.lower() == ".npy" else ".npy")
    has_long_name = read_output_metadata(path).get("long_list_name", sibling_path.exists())
    return Path(f"{path}.skipped.csv") if has_long_name else path.with_suffix(".skipped.csv")


def read_output_metadata(path: Path) -> JsonDict:
    """Return the metadata of an output, or an empty dict if `path` is not a valid output."""
    with suppress(OSError, ValueError):
        is_npy = path.suffix.lower() == ".npy"
        metadata = read_npy_metadata(path) if is_npy else Table.from_paths([path]).metadata
        if path.exists() and "embedder" in metadata:
            return {"long_list_name": False} | metadata
    return {}


def is_skip_list(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(100) in (b'"path","reason"\n', b'"row","reason"\n')


def write_skip_list(path: Path, header: str, entries: list[tuple[str | int, str]]) -> None:
    if not entries:
        return remove_file(path)
    names, reasons = zip(*entries, strict=True)
    write_rows(path, [pa.table({header: names, "reason": reasons})])


def read_skip_list(path: Path) -> list[tuple[str, str]]:
    """Return the entries of a skip list, or none if it is missing or invalid."""
    with suppress(OSError, ValueError), open_arrow_file(path) as file:
        table = csv.read_csv(file, parse_options=csv.ParseOptions(newlines_in_values=True))
        columns = (unescape_formulas(column.combine_chunks()).to_pylist() for column in table)
        return list(zip(*columns, strict=True))
    return []


@dataclass(frozen=True)
class _OutputRows:
    """The rows of an output, which can be read repeatedly."""

    path: Path

    def __iter__(self) -> Iterator[pa.Table]:
        if self.path.suffix.lower() != ".npy":
            [file] = Table.from_paths([self.path]).files
            yield from (pa.table(block.columns, names=file.names) for block in file.read_blocks())
            return
        for batch in Source.from_batch(*read_npy(self.path, ReadOptions(), include_internal=True)):
            columns = {k: pa.array(v, pa.string(), from_pandas=True) for k, v in batch.ids.items()}
            yield _insert_embeddings(pa.table(columns), np.asarray(batch.values))


def read_output(path: Path) -> tuple[JsonDict, Iterable[pa.Table]]:
    """Return the metadata of an output, and its rows with all columns."""
    is_npy = path.suffix.lower() == ".npy"
    metadata = read_npy_metadata(path) if is_npy else Table.from_paths([path]).metadata
    if not {"embedder", "format"} <= metadata.keys():
        raise FileExistsError(f"{path} exists, and fx embed did not write it: add --overwrite")
    if (version := metadata["format"]) != FORMAT_VERSION:
        raise FxError(f"{path} has format {version}; this fx reads {FORMAT_VERSION}: upgrade fx")
    return metadata, _OutputRows(path)


def list_rows(table: pa.Table) -> list[Row]:
    """Return each row's cells as text, without its embedding."""
    return _convert_to_strings(table).drop_columns("embedding").to_pylist()


def get_embeddings(table: pa.Table) -> np.ndarray:
    column = table["embedding"].combine_chunks()
    return column.flatten().to_numpy().reshape(-1, column.type.list_size)


def attach_embeddings(
    rows: pa.Table, key_column: str, get_embedding: Callable[[str], np.ndarray], embedding_dim: int
) -> Iterator[pa.Table]:
    """Yield `rows` in at least one chunk, with the embedding of each one's key."""
    chunk_size = get_chunk_size(8 * embedding_dim)
    for start in range(0, max(len(rows), 1), chunk_size):
        chunk = rows[start : start + chunk_size]
        vectors = map(get_embedding, chunk[key_column].to_pylist())
        yield _insert_embeddings(chunk, np.fromiter(vectors, np.dtype(("f4", (embedding_dim,)))))


def _insert_embeddings(rows: pa.Table, embeddings: np.ndarray) -> pa.Table:
    column = pa.FixedSizeListArray.from_arrays(embeddings.ravel(), embeddings.shape[1])
    return rows.add_column(2, "embedding", column)


def _convert_to_strings(table: pa.Table) -> pa.Table:
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    return pa.table({k: v if k == "embedding" else cast_to_string(v) for k, v in columns.items()})


def write_output(path: Path, tables: Iterable[pa.Table], metadata: JsonDict) -> None:
    """Write `tables` of one schema. Beside an npy file, all other columns become text."""
    is_npy = path.suffix.lower() == ".npy"
    tables = map(_convert_to_strings, filter(len, tables)) if is_npy else iter(tables)
    first_table = next(tables)
    id_names = [name for name in first_table.column_names if name != "embedding"]
    layout = {"ids": id_names, "target": "label", "bookkeeping": ["fingerprint"]}
    write_rows(path, chain([first_table], tables), metadata | layout | {"format": FORMAT_VERSION})

"""Atomic, constant-memory writers for Parquet, CSV and npy."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from fx.core.batch import Batch
from fx.exceptions import FxError
from fx.io.arrays import get_ids_path, get_metadata_path, get_sidecar_paths
from fx.io.metadata import encode_metadata
from fx.io.tables.blocks import open_arrow_file
from fx.io.tables.cells import escape_formulas, is_text
from fx.io.tables.column_types import is_vector
from fx.runtime.files import atomic_transaction, remove_file, write_atomically, write_text
from fx.typing import JsonDict

SUFFIXES = (".parquet", ".csv", ".tsv", ".npy")
_ROW_GROUP_BYTES = 16 << 20

type Tables = Iterable[pa.Table]


def convert_to_table(batch: Batch, names: Sequence[str]) -> pa.Table:
    """Return an Arrow table of the batch's identifiers as strings, then its values as `names`."""
    if duplicates := set(batch.ids) & set(names):
        name = min(duplicates)
        raise FxError(f"{batch.source_name} already has a column named {name!r}: rename it")
    columns = [pa.array(column, pa.string(), from_pandas=True) for column in batch.ids.values()]
    if isinstance(batch.values, pd.DataFrame):
        for _, column in batch.values.items():
            is_numeric = column.dtype.kind in "fiu"
            columns.append(pa.array(column, pa.float64() if is_numeric else pa.string()))
    else:
        columns += list(np.ascontiguousarray(batch.values.T))
    return pa.table(columns, names=[*batch.ids, *names])


def write_frame(path: Path, frame: pd.DataFrame) -> None:
    """Write `frame` without its index, in the format of the suffix of `path`."""
    write_rows(path, [pa.Table.from_pandas(frame, preserve_index=False)])


def write_rows(path: Path, tables: Tables, metadata: JsonDict | None = None) -> int:
    """Write `tables` of one schema in the format of the suffix of `path`; return the row count.

    For npy, string columns are written to a sidecar CSV.
    """
    tables = iter(tables)
    if (first_table := next(tables, None)) is None:
        raise FxError("there are no rows to write")
    schema, suffix = first_table.schema, path.suffix.lower()
    row_count = 0

    def iter_tables() -> Iterator[pa.Table]:
        nonlocal row_count
        for table in chain([first_table], tables):
            row_count += table.num_rows
            yield table if table.schema == schema else table.cast(schema)

    if suffix == ".npy":
        _write_npy(path, iter_tables(), schema, metadata or {})
        return row_count
    with write_atomically(path) as temp_path, open_arrow_file(temp_path, "wb") as file:
        if suffix == ".parquet":
            _write_parquet(file, iter_tables(), schema, encode_metadata(metadata or {}, path))
        else:
            with _open_csv_writer(file, schema, "\t" if suffix == ".tsv" else ",") as writer:
                for table in iter_tables():
                    writer.write_table(_escape_table(table))
    return row_count


def _write_parquet(file: pa.OSFile, tables: Tables, schema: pa.Schema, metadata: str) -> None:
    schema = schema.with_metadata({"fx": metadata})
    text_names = [field.name for field in schema if is_text(field)]
    # Dictionary encoding and compression do not shrink features, and dominate the write time.
    compression = dict.fromkeys(text_names, "snappy") or "none"
    options = dict.fromkeys(("use_dictionary", "write_statistics"), text_names)
    with pq.ParquetWriter(file, schema, compression=compression, **options) as writer:
        pending: list[pa.Table] = []
        for table in chain(tables, [None]):
            pending += [] if table is None else [table]
            if pending and (table is None or sum(t.nbytes for t in pending) >= _ROW_GROUP_BYTES):
                writer.write_table(pa.concat_tables(pending))
                pending = []


def _open_csv_writer(file: pa.OSFile, schema: pa.Schema, delimiter: str = ",") -> pa.csv.CSVWriter:
    options = pa.csv.WriteOptions(delimiter=delimiter)
    return pa.csv.CSVWriter(file, _escape_table(schema.empty_table()).schema, write_options=options)


def _escape_table(table: pa.Table) -> pa.Table:
    columns = [escape_formulas(column) if is_text(column) else column for column in table.columns]
    names = escape_formulas(pa.array(table.column_names, pa.string())).to_pylist()
    return pa.table(columns, names=names)


def _write_npy(path: Path, tables: Tables, schema: pa.Schema, metadata: JsonDict) -> None:
    text_names = [field.name for field in schema if is_text(field)]
    with atomic_transaction(), ExitStack() as stack:
        # Remove the array first and commit it last, so that it never has stale sidecar files.
        remove_file(path)
        for sidecar in () if text_names else get_sidecar_paths(path):
            remove_file(sidecar)
        file = stack.enter_context(stack.enter_context(write_atomically(path)).open("wb"))
        if text_names:
            temp_path = stack.enter_context(write_atomically(get_ids_path(path)))
            id_file = stack.enter_context(open_arrow_file(temp_path, "wb"))
            id_schema = schema.empty_table().select(text_names).schema
            id_writer = stack.enter_context(_open_csv_writer(id_file, id_schema))
        row_count = 0
        for table in tables:
            columns = table.drop_columns(text_names).columns
            matrix = np.column_stack([_expand_vector_column(c.combine_chunks()) for c in columns])
            header = np.lib.format.header_data_from_array_1_0(matrix) | {"fortran_order": False}
            if not file.tell():
                np.lib.format.write_array_header_1_0(file, header)
            file.write(matrix.tobytes())
            row_count += len(matrix)
            if text_names:
                id_writer.write_table(_escape_table(table.select(text_names)))
        file.seek(0)  # NumPy pads the header so that the number of rows can grow in place
        header["shape"] = (row_count, matrix.shape[1])
        np.lib.format.write_array_header_1_0(file, header)
        if text_names:
            full_metadata = {"ids": text_names, "target": None} | metadata
            write_text(get_metadata_path(path), encode_metadata(full_metadata, path))


def _expand_vector_column(array: pa.Array) -> np.ndarray | pa.Array:
    return np.asarray(array.flatten()).reshape(len(array), -1) if is_vector(array.type) else array

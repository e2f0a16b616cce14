"""Opening a table by its suffix, and the readers for Parquet, JSON Lines, ARFF and Excel."""

import datetime
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pa_json
import pyarrow.parquet as pq

from fx.core.layout import find_columns, normalize_name
from fx.core.schema import is_identifier_name
from fx.exceptions import FxError
from fx.io.metadata import decode_metadata
from fx.io.options import ReadOptions
from fx.io.paths import get_suffix
from fx.io.tables import blocks, cells
from fx.io.tables.blocks import Block, Partition, TableFile, open_arrow_file, translate_read_errors
from fx.io.tables.dataframes import convert_series, open_frame
from fx.io.tables.footer import drop_footer
from fx.io.tables.header import find_header
from fx.io.tables.text import open_text_file
from fx.runtime.memory import CPU_BATCH_NUMEL, get_chunk_size
from fx.runtime.parallel import get_worker_count

_PARQUET_SUFFIXES = {".parquet", ".pq"}
_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xls"}
_UNTYPED_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".data", ".dat", *_WORKBOOK_SUFFIXES}
MAX_WORKBOOK_BYTES = 256 << 20
MAX_UNSTREAMED_BYTES = 2 << 30  # for `TABLE_READERS` and a table to transpose

_JSON_CONSTANTS = {"Infinity": np.inf, "-Infinity": -np.inf}  # NaN becomes a missing value.
_MIN_MONOTONIC_DIFFS = 5  # Fewer numbers are often in order by chance.
_ARFF_QUOTED_PATTERN = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ARFF_ATTRIBUTE_PATTERN = re.compile(
    rf"(?i)@attribute\s+({_ARFF_QUOTED_PATTERN}|[^\s{{]+)\s*(numeric|real|integer)?"
)
_ARFF_CELL_PATTERN = re.compile(rf"(?:^|[,\t]) *({_ARFF_QUOTED_PATTERN}|[^,\t]*)")


def is_typed_format(path: Path) -> bool:
    """Return whether the format stores column types, so that its cells are not read as strings."""
    return get_suffix(path.name) in {*TABLE_READERS, *_PARQUET_SUFFIXES}


def is_table_format(path: Path) -> bool:
    return is_typed_format(path) or get_suffix(path.name) in _UNTYPED_SUFFIXES


def check_file_size(path: Path) -> None:
    if path.stat().st_size > MAX_UNSTREAMED_BYTES:
        raise FxError(f"{path} is above 2 GiB, the limit for a table that is read whole")


def open_table_file(
    source: Path | pd.DataFrame, options: ReadOptions, is_only_file: bool, as_text: bool
) -> TableFile:
    """Open a table. A file that is small and `is_only_file` is read once in parallel and cached.

    With `as_text`, a numeric column is not sufficient for a .txt file to count as a table.
    """
    if isinstance(source, pd.DataFrame):
        file = open_frame(source)
    else:
        with translate_read_errors(source):
            file = _open_path(source, options, is_only_file, as_text)
    drop_names = list(options.drop)
    if options.transpose and not file.is_prose:  # Drop the file's columns first, and others after.
        normalized_names = set(map(normalize_name, file.names))
        file_names = [name for name in drop_names if normalize_name(name) in normalized_names]
        file = _transpose_table(_drop_columns(file, file_names))
        drop_names = [name for name in drop_names if name not in file_names]
    return file if file.is_prose else _drop_columns(file, drop_names)


def _open_path(path: Path, options: ReadOptions, is_only_file: bool, as_text: bool) -> TableFile:
    suffix, is_small = get_suffix(path.name), path.stat().st_size <= 8 * CPU_BATCH_NUMEL
    is_eager = is_only_file and is_small and path.suffix.lower() != ".gz"
    if options.transpose or suffix in TABLE_READERS:
        check_file_size(path)
    if read_table := TABLE_READERS.get(suffix):
        table = read_table(path, options)
        schema = pa.schema(f.with_type(cells.normalize_text_type(f.type)) for f in table.schema)
        file = TableFile.from_arrow(path, table.cast(schema))
        return replace(file, has_weak_types=read_table is _read_json_lines)
    if suffix in _PARQUET_SUFFIXES:
        return _open_parquet(path, is_eager)
    if suffix in _WORKBOOK_SUFFIXES:
        file = _open_workbook(path, options)
    elif (file := open_text_file(path, options, is_eager, as_text)).is_prose:
        return file
    partitions = map(_cache_blocks, file.partitions) if is_eager else file.partitions
    trim = partial(drop_footer, path, options)
    if read_typed := file.read_typed:
        file = replace(file, read_typed=lambda *arguments: trim(partial(read_typed, *arguments)))
    return replace(file, partitions=[partial(trim, partition) for partition in partitions])


def _cache_blocks(partition: Partition) -> Partition:
    return cache(lambda: list(partition()))


def _drop_columns(file: TableFile, names: list[str]) -> TableFile:
    if not (indices := set(find_columns(names, file.names, str(file.path)))):
        return file
    if len(indices) == len(file.names):
        raise FxError(f"--drop names every column of {file.path}")
    mask = [index not in indices for index in range(len(file.names))]

    def read_blocks(partition: Partition) -> Iterator[Block]:
        return (Block([*compress(block.columns, mask)], block.first_row) for block in partition())

    partitions = [partial(read_blocks, partition) for partition in file.partitions]
    types = file.types and [*compress(file.types, mask)]
    file = replace(file, names=[*compress(file.names, mask)], types=types, read_typed=None)
    return replace(file, partitions=partitions)


def _transpose_table(file: TableFile) -> TableFile:
    """Transpose `file`, so that its header and a first column of labels change roles."""
    chunks = zip(*(block.columns for block in file.read_blocks()), strict=True)
    if not (columns := [pa.concat_arrays([*map(cells.cast_to_string, c)]) for c in chunks]):
        return file
    row_mask = pa.array(np.any([column.is_valid() for column in columns], axis=0))
    columns, labels = [column.filter(row_mask) for column in columns], file.names
    row_count, has_labels = len(columns[0]), _is_label_column(labels[0], columns[0])
    names = [f"column{i + 2}" for i in range(row_count)]
    if has_labels:
        names = [cell or name for cell, name in zip(columns[0].to_pylist(), names, strict=True)]
        columns, labels = columns[1:], labels[1:]
    indices = np.arange(len(columns) * row_count).reshape(len(columns), row_count).T.ravel()
    flat_cells = pa.chunked_array(columns, pa.string()).take(indices).combine_chunks()
    new_columns = [flat_cells.slice(i * len(labels), len(labels)) for i in range(row_count)]
    return TableFile(
        file.path,
        ["column1" if has_labels else "name", *names],
        [lambda: [Block([pa.array(labels), *new_columns], 1 + has_labels)]],
        len(labels),
        header_summary=", transposed",
        separator=file.separator,
        has_commas=file.has_commas,
        point_columns=frozenset(names if file.point_columns else ()),
    )


def _is_label_column(name: str, column: pa.Array) -> bool:
    """Return whether `column` has strings, identifiers, or a monotonic axis such as years."""
    if not cells.is_mostly_numeric(column) or is_identifier_name(name):
        return True
    diffs = np.diff(cells.parse_any_decimal(column)[0].to_numpy(zero_copy_only=False))
    return len(diffs) >= _MIN_MONOTONIC_DIFFS and bool((diffs > 0).all() or (diffs < 0).all())


def _read_json_lines(path: Path, options: ReadOptions) -> pa.Table:
    """Read with Arrow, or with `json` if Arrow would alter timestamps or large integers."""
    content = blocks.open_stream(path).read()
    with suppress(pa.ArrowInvalid):  # also for NaN, which Python's json writes
        json_options = pa_json.ReadOptions(block_size=blocks.MAX_ROW_BYTES)
        table = pa_json.read_json(pa.BufferReader(content), json_options)
        float_columns = (column for column in table.columns if column.type == pa.float64())
        may_round = any((pc.max(pc.abs(column)).as_py() or 0) >= 2**53 for column in float_columns)
        has_timestamps = any(map(pa.types.is_timestamp, table.schema.types))
        if table.num_columns and not may_round and not has_timestamps:
            return table
    records = []
    for line_number, line in enumerate(content.splitlines(), 1):
        try:
            if line.strip():
                records.append({**json.loads(line, parse_constant=_JSON_CONSTANTS.get)})
        except (ValueError, TypeError):
            raise FxError(f"{path}, line {line_number} is not a JSON object") from None
    if not (names := dict.fromkeys(name for record in records for name in record)):
        raise FxError(f"{path} is empty")
    columns = (pd.Series([record.get(name) for record in records], dtype=object) for name in names)
    return pa.table([*map(convert_series, columns)], names=list(names))


def _read_arff(path: Path, options: ReadOptions) -> pa.Table:
    """Read a Weka file. SciPy's reader fails on quotes after the first row, and cuts long rows."""
    types, rows = {}, []
    lines = blocks.iter_lines(path, options.encoding or "utf-8-sig")
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if match := _ARFF_ATTRIBUTE_PATTERN.match(line):
            types[_unquote_arff(match[1]) or "?"] = pa.float64() if match[2] else pa.string()
        elif line and line[0] not in "@%":
            rows.append([_unquote_arff(cell.strip()) for cell in _ARFF_CELL_PATTERN.findall(line)])
            if len(rows[-1]) != len(types) or line[0] == "{":
                raise FxError(
                    f"{path}, line {line_number} is not a dense ARFF row with a cell for each "
                    f"of the {len(types)} attributes: {line[:60]!r}"
                )
    if not rows:
        raise FxError(f"{path} has no rows")
    columns = [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]
    return pa.table(columns, names=list(types)).cast(pa.schema(types))


def _unquote_arff(cell: str) -> str | None:
    if cell[:1] in ("'", '"'):
        return re.sub(r"\\(['\"\\%])", r"\1", cell[1:-1])
    return None if cell in ("?", "") else cell


def read_arrow_file(path: Path) -> pa.Table:
    """Read Arrow's file format, or the stream format of Hugging Face. A local file is mapped."""
    source = pa.memory_map(os.fsencode(path)) if isinstance(path, Path) else open_arrow_file(path)
    is_file_format = source.read(6) == b"ARROW1"
    source.seek(0)
    return (pa.ipc.open_file if is_file_format else pa.ipc.open_stream)(source).read_all()


TABLE_READERS: dict[str, Callable[[Path, ReadOptions], pa.Table]] = {
    ".arrow": lambda path, _: read_arrow_file(path),
    ".arff": _read_arff,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
}
"""The reader of each typed format by lowercase suffix, except Parquet, which is streamed."""


def _open_parquet(path: Path, is_eager: bool) -> TableFile:
    with open_arrow_file(path) as stream:
        metadata = pq.read_metadata(stream)
    schema, row_count = metadata.schema.to_arrow_schema(), metadata.num_rows
    types = [*map(cells.normalize_text_type, schema.types)]
    row_counts = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    is_small = np.count_nonzero(row_counts) == 1 and row_count * len(schema) <= 2 * CPU_BATCH_NUMEL
    is_eager = is_eager and is_small and not any(map(pa.types.is_nested, types))

    def read_batches(stream: pa.OSFile, group: int) -> Iterator[pa.RecordBatch]:
        if is_eager:
            file = pq.ParquetFile(stream, metadata=metadata)
            return file.read(use_threads=get_worker_count() > 1).combine_chunks().to_batches()
        row_group = metadata.row_group(group)
        value_count = sum(row_group.column(i).num_values for i in range(row_group.num_columns))
        # A small read buffer bounds memory use regardless of the row group size.
        buffer_size = max(1 << 14, (1 << 23) // row_group.num_columns)
        file = pq.ParquetFile(stream, metadata=metadata, buffer_size=buffer_size, pre_buffer=False)
        batch_size = get_chunk_size(value_count // row_counts[group])
        return file.iter_batches(batch_size, row_groups=[group], use_threads=False)

    def read_row_group(group: int, start: int) -> Iterator[Block]:
        with open_arrow_file(path) as stream:
            for batch in read_batches(stream, group):
                pairs = zip(batch.columns, types, strict=True)
                yield Block([c if c.type == dtype else c.cast(dtype) for c, dtype in pairs], start)
                start += batch.num_rows

    starts = np.cumsum([0, *row_counts]).tolist()
    group_readers = [partial(read_row_group, i, starts[i]) for i, n in enumerate(row_counts) if n]
    partitions = [_cache_blocks(group) if is_eager else group for group in group_readers]
    tags = metadata.metadata or {}
    fx_metadata = decode_metadata(tags.get(b"fx", b"{}"), path)
    index_names = json.loads(tags.get(b"pandas", b"{}")).get("index_columns", [])
    file = TableFile(path, schema.names, partitions, row_count, types, fx_metadata)
    return replace(file, index_names=[name for name in index_names if name in schema.names])


def _open_workbook(path: Path, options: ReadOptions) -> TableFile:
    from python_calamine import CalamineError, CalamineWorkbook

    if path.stat().st_size > MAX_WORKBOOK_BYTES:
        raise FxError(f"{path} is above 256 MiB, the limit for a workbook: save it as CSV")
    try:
        get_sheet = (workbook := CalamineWorkbook.from_path(os.fspath(path))).get_sheet_by_name
        sheets = {n: get_sheet(n, load_merged_cells=False) for n in workbook.sheet_names}
    except CalamineError as error:
        raise FxError(f"cannot read {path}: {error}") from None
    # Ignore sheets below a tenth of the largest, such as a cover page.
    cell_counts = {name: sheet.height * sheet.width for name, sheet in sheets.items()}
    titles = [name for name, n in cell_counts.items() if 10 * n >= max(cell_counts.values())]
    if options.sheet not in sheets and (options.sheet is not None or len(titles) > 1):
        raise FxError(f"{path} has the sheets {list(sheets)}: name one with --sheet")
    grid = sheets[options.sheet or titles[0]].to_python(skip_empty_area=False)[options.skip_rows :]
    rows = [[*map(_format_cell, row)] for row in grid]
    names, data_row, summary = find_header(rows[:200], path, options)
    block = Block(blocks.make_text_columns(rows[data_row:]), options.skip_rows + data_row + 1)
    columns = zip(names, zip(*grid[data_row:], strict=True), strict=False)
    point_columns = (n for n, c in columns if any(isinstance(v, float) and v % 1 for v in c))
    file = TableFile(path, names, [lambda: [block]] if block.columns else [], has_commas=True)
    return replace(file, header_summary=summary, point_columns=frozenset(point_columns))


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        if abs(cell) >= 1e15:  # In positional notation, it would be mistaken for an identifier.
            return np.format_float_scientific(cell)
        return str(int(cell)) if cell.is_integer() else repr(cell)
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell)

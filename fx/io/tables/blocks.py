"""The common representation of all table formats: named columns in blocks of Arrow arrays."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from importlib.util import find_spec, module_from_spec
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fx.core.schema import DecimalSeparator
from fx.exceptions import FxError
from fx.io.virtual_paths import VirtualPath
from fx.runtime.memory import get_chunk_size
from fx.typing import JsonDict

MAX_ROW_BYTES = 64 << 20

# The csv module rejects cells above 131,072 characters. The limit is module state, so raise it in a
# private instance of the module, without affecting the host program.
_csv_spec: Any = find_spec("_csv")
private_csv = module_from_spec(_csv_spec)
_csv_spec.loader.exec_module(private_csv)
private_csv.field_size_limit(2 * MAX_ROW_BYTES)

type Row = list[str]
type RowNumbers = range | np.ndarray
type Partition = Callable[[], Iterable[Block]]
type TypedReader = Callable[[Sequence[int], DecimalSeparator], Iterable[Block]]


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a file. `first_row` is the row number to report to the user.

    A row with too few or too many cells is a separate block, which has them in `ragged_cells`.
    `matrix`, of shape (columns, rows), is the memory of the numeric columns if they share one.
    """

    columns: list[pa.Array]
    first_row: int
    ragged_cells: Sequence[str] = ()
    matrix: np.ndarray | None = None

    @property
    def row_numbers(self) -> range:
        return range(self.first_row, self.first_row + len(self.columns[0]))

    def find_nonempty_rows(self) -> RowNumbers:
        """Return the numbers of the rows with content. The first cell may hold only whitespace."""
        first_column, *columns = self.columns
        if not all(column.null_count for column in columns or self.columns):
            return self.row_numbers
        first_cells = pc.ascii_trim_whitespace(first_column.cast(pa.string()))
        has_first_cell = pc.not_equal(first_cells, "").fill_null(False)
        mask = reduce(pc.or_, (column.is_valid() for column in columns), has_first_cell)
        return self.first_row + np.flatnonzero(mask)

    def slice_rows(self, start: int = 0, stop: int = sys.maxsize) -> "Block":
        """Return the rows whose row numbers are at least `start` and below `stop`."""
        row_slice = slice(max(start - self.first_row, 0), max(stop - self.first_row, 0))
        columns = [column[row_slice] for column in self.columns]
        matrix = None if self.matrix is None else self.matrix[:, row_slice]
        return Block(columns, self.first_row + row_slice.start, self.ragged_cells, matrix)


@dataclass(frozen=True)
class TableFile:
    """A table in one file. If the format has no `types`, every column is a string."""

    path: Path
    names: list[str]
    partitions: Sequence[Partition]
    row_count: int | None = None
    types: list[pa.DataType] | None = None
    metadata: JsonDict = field(default_factory=dict)  # what fx stored in a Parquet file
    header_summary: str = ""  # a clause on the header's location
    separator: str | None = None
    has_commas: bool = False  # whether a cell near the start may contain a comma
    has_quoted_header: bool = False  # whether all names are quoted
    is_prose: bool = False
    has_weak_types: bool = False  # whether strings may contain numbers, as in JSON
    index_names: Sequence[str] = ()  # columns that hold a data frame's index
    point_columns: frozenset[str] = frozenset()  # formatted by fx, with a decimal point
    # Replaces the only partition, with the given columns as float64 in the blocks where they parse.
    read_typed: TypedReader | None = None

    @classmethod
    def from_arrow(cls, path: Path, table: pa.Table) -> "TableFile":
        partitions, start = [], 0
        for batch in table.combine_chunks().to_batches(get_chunk_size(table.num_columns)):
            partitions.append(partial(iter, [Block(batch.columns, start)]))
            start += batch.num_rows
        return cls(path, table.column_names, partitions, table.num_rows, table.schema.types)

    def read_blocks(self, *partitions: Partition) -> Iterator[Block]:
        """Yield the blocks of `partitions`, by default all, with read errors as `FxError`."""
        with translate_read_errors(self.path):
            for partition in partitions or self.partitions:
                yield from partition()


def make_text_columns(rows: Iterable[Row]) -> list[pa.Array]:
    """Convert `rows` of equal length to string columns, in which an empty cell is null."""
    return [pa.array([c or None for c in cells], pa.string()) for cells in zip(*rows, strict=True)]


def open_arrow_file(path: Path, mode: str = "rb") -> pa.NativeFile:
    """Open `path` for Arrow, which accepts a non-UTF-8 file name only as bytes."""
    if isinstance(path, VirtualPath):
        return pa.PythonFile(path.open(), "r")
    return pa.OSFile(os.fsencode(path), mode)


def open_stream(path: Path) -> pa.NativeFile:
    is_gzipped = path.suffix.lower() == ".gz"
    return pa.input_stream(open_arrow_file(path), compression="gzip" if is_gzipped else None)


def iter_lines(path: Path, encoding: str) -> Iterator[str]:
    with io.TextIOWrapper(open_stream(path), encoding) as file:
        yield from file


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Re-raise I/O and parser errors as an `FxError` that names `path`."""
    try:
        yield
    except (FileNotFoundError, GeneratorExit):  # At shutdown, the modules below may be None.
        raise
    except (pa.ArrowException, UnicodeError, OSError, JSONDecodeError, private_csv.Error) as error:
        hint = ". Name its encoding with --encoding" * isinstance(error, UnicodeError)
        raise FxError(f"cannot read {path}: {error}{hint}") from None


def make_row_size_error(path: Path, row_number: int) -> FxError:
    return FxError(
        f"{path}, row {row_number} or one soon after it is above 64 MiB, the limit for a row, or "
        "has a quote that is never closed"
    )

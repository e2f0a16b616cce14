"""Parquet files, Arrow files and data frames with a column of encoded images or sounds."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fx.core.layout import find_columns
from fx.core.schema import Modality
from fx.io.archives.base import MAX_MEMBER_BYTES, Archive, ItemReader, format_size_error
from fx.io.errors import DecodeError
from fx.io.item_columns import match_column_names
from fx.io.item_tables import decode_class_labels, get_features, has_bytes, is_file_dtype
from fx.io.paths import resolve_file
from fx.io.tables.blocks import open_arrow_file
from fx.io.tables.formats import read_arrow_file
from fx.io.virtual_paths import VirtualPath

_BATCH_BYTES = 16 << 20
_MAX_BATCH_ROWS = 256
_SNIFFED_ROW_COUNT = 100
_SIGNATURES: dict[Modality, bytes] = {
    "images": rb"\xff\xd8\xff|\x89PNG|GIF8|BM....\0\0|II\*\0|MM\0\*|P[56]\s|RIFF....WEBP"
    rb"|....ftyp(avi|hei|mif)",
    "sounds": rb"RIFF....WAVE|fLaC|OggS|ID3[\2-\4]|FORM....AIF|#!AMR|\x1aE\xdf\xa3|....ftyp"
    rb"|\xff[\xf1-\xf3\xfa\xfb\xe3].{200}",
}


@dataclass(eq=False)
class ArrowArchive(Archive):
    """An Arrow file, or `table` in memory. An item's name is its `column` and row, as image/17."""

    column: str = ""
    table: pa.Table | None = None
    _other_columns: pa.Table = field(default=None, init=False)

    def read_schema(self) -> pa.Schema:
        return self._load_table().schema

    def _load_table(self) -> pa.Table:
        self.table = read_arrow_file(self.path) if self.table is None else self.table
        return self.table

    def _read_columns(self, names: Sequence[str]) -> pa.Table:
        table = self._load_table()
        flat_table = table.select([self.column]).flatten()
        for name in set(names) - set(table.column_names):
            table = table.append_column(name, flat_table[name])
        return table.select(names)

    def _list_items(self, stack: ExitStack) -> None:
        schema = self.read_schema()
        find_columns([self.column], schema.names, str(self.path))
        known_names = [*dict.fromkeys([*schema.names, "label", "file_name"])]
        find_columns(list(self.options.drop), known_names, str(self.path))
        names = [field.name for field in schema if not has_bytes(field.type)]
        dtype = schema.field(self.column).type
        if pa.types.is_struct(dtype) and "path" in dtype.names:
            names.append(f"{self.column}.path")
        table = self._read_columns(names)  # Without columns, a derived table has no rows.
        self.item_names = [f"{self.column}/{row}" for row in range(table.num_rows)]
        self._other_columns = table.replace_schema_metadata(schema.metadata)

    def _build_table(self) -> pa.Table:
        table = self._other_columns
        class_names = [k for k, v in get_features(table.schema).items() if v == "ClassLabel"]
        table = decode_class_labels(table)
        columns = {f.name: table[f.name].cast(_replace_string_views(f.type)) for f in table.schema}
        if (file_names := columns.pop(f"{self.column}.path", None)) and file_names.drop_null():
            columns.setdefault("file_name", file_names)
        label_name = next((name for name in ("label", *class_names) if name in columns), None)
        if self.options.target or label_name in match_column_names(columns, self.options.drop):
            label_name = None
        label = columns.pop(label_name) if label_name else None
        return self._assemble_table(columns, label)

    def open_reader(self, stack: ExitStack) -> ItemReader:
        column = self._load_table()[self.column]
        return lambda index: self._read_cell(column[index])

    def _read_cell(self, cell: pa.Scalar) -> bytes:
        is_struct = cell.is_valid and isinstance(cell, pa.StructScalar)
        content = cell["bytes"] if is_struct else cell
        if content.is_valid:
            if (size := content.as_buffer().size) > MAX_MEMBER_BYTES:
                raise DecodeError(None, format_size_error(size, MAX_MEMBER_BYTES))
            return content.as_py()
        if not is_struct or not (name := cell.as_py().get("path")):
            raise DecodeError(None, "the cell is empty")
        self.is_stable = False  # The file may change while the table does not.
        if isinstance(self.path, VirtualPath) or "://" in name:
            raise DecodeError(None, "the cell has only a URL, which fx opens only as an argument")
        return resolve_file(self.path.parent, name).read_bytes()


@dataclass(eq=False)
class ParquetArchive(ArrowArchive):
    is_sequential = True

    def read_schema(self) -> pa.Schema:
        with open_arrow_file(self.path) as file:
            return pq.read_schema(file)

    def _read_columns(self, names: Sequence[str]) -> pa.Table:
        with open_arrow_file(self.path) as file:
            table = pq.ParquetFile(file).read(list(names), use_threads=False)
        if self.column not in table.column_names:
            return table
        file_names = table.select([self.column]).flatten()
        return table.drop_columns(self.column).append_column(names[-1], file_names[0])

    def open_reader(self, stack: ExitStack) -> ItemReader:
        stream = stack.enter_context(open_arrow_file(self.path))
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        starts = np.cumsum([0, *(group.num_rows for group in groups)]).tolist()
        cells: Iterator[pa.Scalar] = iter(())
        position = stop = 0

        def iter_cells(group: int) -> Iterator[pa.Scalar]:
            row_bytes = groups[group].total_byte_size // groups[group].num_rows
            if row_bytes > MAX_MEMBER_BYTES:
                raise DecodeError(None, format_size_error(row_bytes, MAX_MEMBER_BYTES))
            batch_size = min(1 + _BATCH_BYTES // (1 + row_bytes), _MAX_BATCH_ROWS)
            for batch in file.iter_batches(batch_size, [group], [self.column], use_threads=False):
                yield from batch[0]

        def read_item(index: int) -> bytes:
            nonlocal cells, position, stop
            if not position <= index < stop:
                group = int(np.searchsorted(starts, index, "right")) - 1
                cells, position, stop = iter_cells(group), starts[group], starts[group + 1]
            for cell in cells:
                if (position := position + 1) > index:
                    return self._read_cell(cell)
            raise OSError("an earlier row of its row group cannot be read")

        return read_item


def _replace_string_views(dtype: pa.DataType) -> pa.DataType:
    """Return `dtype` without `string_view`, which polars writes and Arrow cannot filter."""
    if pa.types.is_dictionary(dtype):
        value_type = _replace_string_views(dtype.value_type)
        return pa.dictionary(dtype.index_type, value_type, dtype.ordered)
    children = [dtype.field(index) for index in range(dtype.num_fields)]
    fields = [child.with_type(_replace_string_views(child.type)) for child in children]
    if fields == children:
        return pa.string() if dtype == pa.string_view() else dtype
    if pa.types.is_map(dtype):
        return pa.map_(*fields[0].type.fields)
    return pa.struct(fields) if pa.types.is_struct(dtype) else pa.large_list(fields[0])


def find_file_columns(archive: ArrowArchive, *, is_known: bool) -> dict[str, Modality | None]:
    """Map the columns of images or sounds to their modality, which `is_known` leaves as None."""
    schema = archive.read_schema()
    modalities: dict[str, Modality | None] = {}
    dropped_names = match_column_names(schema.names, archive.options.drop)
    for name in schema.names:
        if name in dropped_names or not is_file_dtype(schema.field(name).type):
            continue
        feature_type = get_features(schema).get(name)
        if feature_type in ("Image", "Audio"):
            modalities[name] = "images" if feature_type == "Image" else "sounds"
        elif is_known:
            modalities[name] = None
        elif modality := _sniff_column(archive, name):
            modalities[name] = modality
    return modalities


def _sniff_column(archive: ArrowArchive, name: str) -> Modality | None:
    """Return the modality of the first cell that is recognizably an image or a sound."""
    archive.column = name
    with ExitStack() as stack:
        read_item = archive.open_reader(stack)
        for index in range(_SNIFFED_ROW_COUNT):
            content = archive.read_content(read_item, index)
            if isinstance(content, bytes) and (modality := sniff_modality(content)):
                return modality
    return None


def sniff_modality(content: bytes) -> Modality | None:
    return next(
        (m for m, regex in _SIGNATURES.items() if re.match(regex, content, re.DOTALL)), None
    )

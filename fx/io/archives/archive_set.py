"""The archives of one `DATA` argument, and random access to their items."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Lock
from weakref import finalize

import numpy as np
import pyarrow as pa

from fx.core.schema import Modality, Schema, TargetKind
from fx.exceptions import FxError
from fx.io.archives.base import Archive, Content
from fx.io.archives.columns import ArrowArchive, ParquetArchive
from fx.io.archives.members import TarArchive, ZipArchive
from fx.io.documents import DocumentItems, decode_document
from fx.io.errors import DecodeError, catch_decode_error
from fx.io.item_columns import TEST_SPLITS, TRAIN_SPLITS
from fx.io.items import FileItems, format_suffix_error
from fx.io.options import ReadOptions
from fx.io.paths import get_archive_format, resolve_file
from fx.io.tables.blocks import TableFile
from fx.io.tables.cells import cast_to_string
from fx.io.tables.table import Table
from fx.runtime.progress import make_progress_bar

DAMAGE_PREFIX = "the file is damaged, so items may be missing: "
_MAX_OPEN_ARCHIVES = 16
_WINDOW_SIZE, _WINDOW_BYTES = 256, 256 << 20


def open_columnar_file(path: Path, options: ReadOptions, column: str = "") -> ArrowArchive:
    """Return the archive of a Parquet or Arrow file, whose modality does not affect reading."""
    archive_class = ArrowArchive if get_archive_format(path.name) == "arrow" else ParquetArchive
    return archive_class(path, "images", options, column=column)


@dataclass(eq=False)
class ArchiveSet:
    """The archives `names` under `root`, or one `table` in memory. Creating it reads nothing.

    An item's key is its archive's name, a slash, and its name in the archive.
    """

    modality: Modality
    root: Path
    names: Sequence[str]
    options: ReadOptions = field(default_factory=ReadOptions)
    column: str = ""
    table: pa.Table | None = None

    def __post_init__(self) -> None:
        self._lock = Lock()
        self._archives: dict[str, Archive] = {}
        self._cursors: dict[str, _Cursor] = {}  # in the order of their last use

    @property
    def metadata(self) -> dict[str, str]:
        """The location of the items, as recorded in an output file."""
        root = {} if self.table is not None else {"root": str(self.root.resolve())}
        return root | ({"text": "text"} if self.modality == "texts" else {})

    @cached_property
    def splits(self) -> dict[str, str | None]:
        """The split that each archive's name has as a word, if there are training and test ones."""
        known_names = TRAIN_SPLITS | TEST_SPLITS
        splits = {
            name: next((w for w in re.findall("[a-z]+", name.lower()) if w in known_names), None)
            for name in self.names
        }
        split_names = set(splits.values())
        return splits if split_names & TRAIN_SPLITS and split_names & TEST_SPLITS else {}

    def get_path(self, name: str) -> Path:
        return resolve_file(self.root, name)

    def open_archive(self, name: str) -> Archive:
        """Return a new, unscanned `Archive`."""
        path, options = self.get_path(name), self.options
        if self.table is not None:
            return ArrowArchive(path, self.modality, options, column=self.column, table=self.table)
        if (archive_format := get_archive_format(name)) not in ("tar", "zip"):
            return open_columnar_file(path, options, self.column)
        archive_class = TarArchive if archive_format == "tar" else ZipArchive
        return archive_class(path, self.modality, options, is_alone=len(self.names) == 1)

    def build_table(self, name: str, archive: Archive) -> pa.Table:
        """Return the rows of the scanned `archive`, with their keys as `path`."""
        table = archive.build_table()
        keys = pa.array([f"{name}/{item}" for item in table["path"].to_pylist()], pa.string())
        if self.splits and "split" not in table.column_names:
            table = table.add_column(
                2, "split", pa.repeat(pa.scalar(self.splits[name], pa.string()), len(table))
            )
        return table.set_column(0, "path", keys)

    def list_items(self) -> FileItems | DocumentItems:
        """Scan all archives, and return their items. Only texts are read."""
        tables, skip_list, texts = [], [], {}
        decode = catch_decode_error(lambda content: decode_document(content, self.options.encoding))
        with make_progress_bar("Listing", len(self.names), "files") as progress_bar:
            for name in self.names:
                archive = self._archives[name] = self.open_archive(name)
                for item, content in archive.scan_items(lambda _: self.modality == "texts"):
                    texts[f"{name}/{item}"] = (
                        decode(content) if isinstance(content, bytes) else content
                    )
                tables.append(self.build_table(name, archive))
                skip_list += list_skipped_members(name, archive)
                progress_bar.update()
        schema = unify_schemas(table.schema for table in tables)
        table = pa.concat_tables(conform_table(table, schema) for table in tables)
        if not len(table):
            details = "".join(f" ({name}: {reason})" for name, reason in skip_list[:1])
            raise FxError(f"there are no {self.modality} in {self.root / self.names[0]}{details}")
        strings = {name: cast_to_string(table[name].combine_chunks()) for name in schema.names}
        suffix_error = format_suffix_error(self.modality)
        items = ArchiveItems(
            self.modality,
            self.root,
            {name: np.array(cells.to_pylist(), object) for name, cells in strings.items()},
            self.infer_target_kind(table["label"]),
            archives=self,
            column_types=dict(zip(schema.names, schema.types, strict=True)),
            unknown_files=[name for name, reason in skip_list if reason == suffix_error],
            unreadable_files=[entry for entry in skip_list if entry[1] != suffix_error],
        )
        return DocumentItems.from_texts(items, texts) if self.modality == "texts" else items

    def infer_target_kind(self, labels: pa.ChunkedArray) -> TargetKind:
        """Return the kind of `labels`. Integers are classes, unless `target` names them."""
        if self.options.target is None and not pa.types.is_floating(labels.type):
            return self.options.target_kind or "classes"
        file = TableFile.from_arrow(self.root, pa.table({"label": labels}))
        options = ReadOptions(target_kind=self.options.target_kind)
        return Table([file], options, Schema()).assign_roles([], []).target_kind or "classes"

    def read_item(self, key: str) -> bytes:
        """Return the content of an item. Threads may call this in roughly the stored order."""
        with self._lock:  # One lock, because reads from one disk or stream gain nothing by overlap.
            name = find_archive_name(key, self._name_set.__contains__) or ""
            if name not in self._archives:
                self._archives[name] = self.open_archive(name)
            cursor = self._cursors.pop(name, None) or _Cursor(self._archives[name])
            self._cursors[name] = cursor
            if len(self._cursors) > _MAX_OPEN_ARCHIVES:
                del self._cursors[next(iter(self._cursors))]
            content = cursor.read_content(key[len(name) + 1 :])
        if isinstance(content, DecodeError):
            raise ValueError(content.reason)
        return content

    @cached_property
    def _name_set(self) -> set[str]:
        return set(self.names)


class _Cursor:
    """An open archive. In a sequential one, it caches the items that it passes on the way."""

    def __init__(self, archive: Archive) -> None:
        self.archive, self.position = archive, 0
        self.cache: dict[int, Content] = {}
        self.read_item = archive.open_reader(stack := ExitStack())
        finalize(self, stack.close)

    def read_content(self, name: str) -> Content:
        archive, cache = self.archive, self.cache
        if (index := archive.item_indices.get(name)) is None:
            return DecodeError(None, archive.damage or "it is not in the archive")
        if index not in cache:
            is_ahead = archive.is_sequential and index >= self.position
            for position in range(
                max(self.position, index - _WINDOW_SIZE) if is_ahead else index, index + 1
            ):
                cache[position] = archive.read_content(self.read_item, position)
                while len(cache) > 1 and self._is_cache_full():
                    del cache[next(iter(cache))]
            self.position = index + 1
        return cache.pop(index)

    def _is_cache_full(self) -> bool:
        sizes = [len(content) for content in self.cache.values() if isinstance(content, bytes)]
        return len(self.cache) > _WINDOW_SIZE or sum(sizes) > _WINDOW_BYTES


@dataclass(frozen=True, slots=True)
class Member:
    """An item in an archive, which decoders read as they read a path."""

    archives: ArchiveSet
    key: str

    def read_bytes(self) -> bytes:
        return self.archives.read_item(self.key)

    def __str__(self) -> str:
        return self.key if self.archives.table is not None else f"{self.archives.root}/{self.key}"


@dataclass(frozen=True)
class ArchiveItems(FileItems):
    archives: ArchiveSet = field(kw_only=True)

    @property
    def metadata(self) -> dict[str, str]:
        return self.archives.metadata

    def get_item(self, key: str) -> Member:  # type: ignore[override]
        return Member(self.archives, key)


def list_skipped_members(name: str, archive: Archive) -> list[tuple[str, str]]:
    """Return the keys and reasons that a scan of the archive `name` has skipped."""
    entries = [(f"{name}/{member}", reason) for member, reason in archive.skip_list]
    return entries + ([(name, f"{DAMAGE_PREFIX}{archive.damage}")] if archive.damage else [])


def resolve_members(root: Path, keys: Sequence[str]) -> list[Member] | None:
    """Return the images that an output's `keys` name, or None if they are not in archives."""

    name = find_archive_name(keys[0], get_archive_format)
    if name is None or resolve_file(root, name).is_dir():
        return None
    names = [*dict.fromkeys(find_archive_name(key, get_archive_format) or "" for key in keys)]
    archives = ArchiveSet("images", root, names, column=keys[0][len(name) + 1 :].rpartition("/")[0])
    return [Member(archives, key) for key in keys]


def find_archive_name(key: str, is_archive: Callable[[str], object]) -> str | None:
    prefixes = (key[: match.start()] for match in re.finditer("/", key))
    return next(filter(is_archive, prefixes), None)


def unify_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return a schema with the columns of all `schemas`. Incompatible types become strings."""
    types: dict[str, pa.DataType] = {}
    for name, dtype in dict.fromkeys((f.name, f.type) for schema in schemas for f in schema):
        pair = [pa.schema({name: t}) for t in (types.get(name, dtype), dtype)]
        try:
            types[name] = pa.unify_schemas(pair, promote_options="permissive").types[0]
        except pa.ArrowException:
            types[name] = pa.string()
    return pa.schema(types)


def conform_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast `table` to `schema`, with nulls in the columns that it lacks."""

    def conform_column(name: str, dtype: pa.DataType) -> pa.Array:
        if name not in table.column_names:
            return pa.nulls(len(table), dtype)
        column = table[name].combine_chunks()
        if dtype == pa.string():
            return cast_to_string(column)
        return column.cast(dtype, safe=not pa.types.is_floating(dtype))  # Rounds above 2**53.

    return pa.table([*map(conform_column, schema.names, schema.types)], schema=schema)

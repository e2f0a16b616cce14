"""Resolution of a `DATA` argument to its files and their format."""

import glob
import os
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import cast

import pandas as pd
import pyarrow as pa

from fx.core.batch import Batch
from fx.core.source import Source
from fx.exceptions import FxError
from fx.formatting import format_list, format_suggestion
from fx.io import download, idx, items
from fx.io.arrays import get_sidecar_paths
from fx.io.frames import convert_file_table
from fx.io.item_tables import METADATA_NAMES
from fx.io.parts import require_all_parts
from fx.io.paths import escape_file_name, get_archive_format, get_suffix, list_files
from fx.io.tables.formats import is_table_format, is_typed_format
from fx.io.virtual_paths import VirtualPath, parse_path
from fx.runtime.files import PathLike

DATASET_NAMES = ("digits", *download.MIRRORS)

_RANGE_PATTERN = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_PATTERN_SYNTAX = re.compile(rf"[*?[]|{_RANGE_PATTERN.pattern}")
_MAX_RANGE_LENGTH = 1_000_000


def is_dataset_name(data: PathLike) -> bool:
    """Return whether `data` names a bundled or downloadable dataset."""
    return str(data) in DATASET_NAMES and not Path(data).exists()


def infer_format(file: Path) -> str | None:
    """Return images, sounds, archive, idx, table, libsvm, .npy or .npz, by the file name."""
    extension = get_suffix(file.name)
    for kind, suffixes in items.SUFFIXES.items():
        if extension in suffixes:
            return kind
    if get_archive_format(file.name) in ("tar", "zip"):
        return "archive"
    if idx.is_idx(file):
        return "idx"
    if is_table_format(file):
        return "table"
    if extension in (".libsvm", ".svm", ".svmlight"):
        return "libsvm"
    return extension if extension in (".npy", ".npz") else None


class Location:
    """A `DATA` argument, resolved once: a dataset name, a path, glob or URL, or rows in memory."""

    def __init__(self, data: PathLike | pd.DataFrame | pa.Table | Batch | Source) -> None:
        file_table = convert_file_table(data) if isinstance(data, pd.DataFrame) else None
        self.data = data if file_table is None else file_table
        self.name = str(data) if isinstance(data, str | os.PathLike) else "X"
        is_path = isinstance(data, str | os.PathLike) and not is_dataset_name(data)
        self.path = parse_path(self.name) if is_path and not isinstance(data, VirtualPath) else None
        if isinstance(virtual_path := self.path or data, VirtualPath):
            self.path, self.name = cast(Path, virtual_path), str(virtual_path)

    @property
    def title(self) -> str:
        return escape_file_name(Path(self.name).name)

    @cached_property
    def directory_names(self) -> list[str] | None:
        """The relative paths of all files, if the data is a directory."""
        return (
            list_files(self.path) if self.path and self._is_literal and self.path.is_dir() else None
        )

    @cached_property
    def _is_literal(self) -> bool:
        """Whether the path names one file or directory, rather than a glob or a range."""
        assert self.path is not None
        return not _PATTERN_SYNTAX.search(self.name) or (
            isinstance(self.path, Path) and self.path.exists()
        )

    @cached_property
    def root(self) -> Path:
        """The directory itself, or the deepest one that contains the file or the whole pattern."""
        assert self.path is not None
        if self.directory_names is not None:
            return self.path
        parents = self.path.parents
        if isinstance(self.path, Path):
            return next(parent for parent in parents if parent.is_dir())
        return next(parent for parent in parents if not _PATTERN_SYNTAX.search(str(parent)))

    @cached_property
    def all_files(self) -> list[Path]:
        """The file itself, the files under the directory, or the matches of the glob."""
        if (path := self.path) is None:
            return []
        if self.directory_names is not None:
            return [path / name for name in self.directory_names]
        patterns = [path] if self._is_literal else _expand_range(path)
        if files := sorted(file for pattern in patterns for file in self._match_files(pattern)):
            return files
        siblings = islice(path.parent.glob("*"), 1000) if isinstance(path, Path) else ()
        candidates = [*DATASET_NAMES, *map(str, siblings)]
        hint = format_suggestion(self.name, candidates)
        raise FileNotFoundError(f"there is no {self.name}{hint}")

    def _match_files(self, pattern: Path) -> Sequence[Path]:
        if self._is_literal:
            return [pattern] if pattern.exists() else []
        if not _PATTERN_SYNTAX.search(str(pattern)):  # A file that a range names must exist.
            return [pattern]
        if isinstance(pattern, VirtualPath):
            return pattern.find_files(as_glob=True)
        matches = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
        return [file for file in matches if not file.is_dir()]

    @cached_property
    def formats(self) -> dict[Path, str | None]:
        """The format of each file that is not a sidecar, as named by `infer_format`."""
        files = self.all_files
        sidecars = {sidecar for file in files for sidecar in get_sidecar_paths(file)}
        formats = {file: infer_format(file) for file in files if file not in sidecars}
        # img2dataset writes a table beside each tar file, and fx a skip list beside each part.
        tar_stems = {file.with_suffix("") for file in formats if file.suffix == ".tar"}
        for file in [file for file, name in formats.items() if name in ("table", None)]:
            if get_suffix(file.name) in items.ITEM_SUFFIXES["texts"]:
                formats[file] = "texts" if len(files) > 1 else formats[file] or "texts"
            elif file.with_suffix("") in tar_stems or (
                len(files) > 1 and file.name.startswith("_part-")
            ):
                formats[file] = None
        return formats

    @cached_property
    def format(self) -> str:
        """The most common format, as for images with a CSV index. Without files: table or array."""
        if self.path is None:
            return "table" if isinstance(self.data, pd.DataFrame | pa.Table) else "array"
        counts = Counter(filter(None, self.formats.values()))
        # Beside other data, text files are more likely documentation, and an archive a backup.
        metadata_count = sum(file.name.lower() in METADATA_NAMES for file in self.formats)
        if counts.pop("texts", 0) and counts.total() == metadata_count:
            return "texts"
        if not counts:
            raise FxError(
                f"{self.name} holds nothing that fx reads: images, sounds, texts, tar, zip, IDX, "
                "tables, libsvm, npy or npz"
            )
        return max(
            counts, key=lambda n: (n == "idx", counts[n], n in items.SUFFIXES, n != "archive")
        )

    def get_files(self, data_format: str | None = None) -> list[Path]:
        """Return the files of `data_format`, by default of the most common format."""
        data_format = data_format or self.format
        return [file for file, file_format in self.formats.items() if file_format == data_format]

    @cached_property
    def shards(self) -> Sequence[Path | pd.DataFrame]:
        """The parts of a table. Other files among them cause a warning."""
        if isinstance(self.data, pd.DataFrame):
            return [self.data]
        if isinstance(self.data, pa.Table):
            return [self.data.to_pandas()]
        _require_shards(self.name, files := self.get_files())
        if self.directory_names is not None or not self._is_literal:
            require_all_parts(self.name, files)
        # Spark and Hadoop write marker files such as _SUCCESS.
        if names := [f.name for f, k in self.formats.items() if k != "table" and f.name[0] != "_"]:
            warnings.warn(f"not read as shards of {self.name}: {format_list(names)}", stacklevel=1)
        directories = {d for file in files for d in file.parent.parts} - {*Path(self.name).parts}
        if keys := sorted({name.partition("=")[0] for name in directories if "=" in name}):
            message = f"directory names in {self.name} add no columns: {format_list(keys)}"
            warnings.warn(message, stacklevel=1)
        return files


def _expand_range(pattern: Path) -> list[Path]:
    """Expand WebDataset's notation for numbered shards, as in train-{000..127}.tar."""
    if not (match := _RANGE_PATTERN.search(pattern.name)):
        return [pattern]
    if len(numbers := range(int(match[1]), int(match[2]) + 1)) > _MAX_RANGE_LENGTH:
        raise FxError(f"{pattern} names {len(numbers):,} files; the limit is {_MAX_RANGE_LENGTH:,}")
    names = (pattern.name.replace(match[0], str(n).zfill(len(match[1]))) for n in numbers)
    return [pattern.with_name(name) for name in names]


def _require_shards(data: PathLike, tables: list[Path]) -> None:
    """Raise if `tables` are more likely copies in different formats than shards of one table."""
    files_by_stem: dict[tuple[Path, str], Path] = {}
    for file in tables:
        stem = Path(file.name.removesuffix(".gz")).stem
        other_file = files_by_stem.setdefault((file.parent, stem), file)
        if other_file == file and is_typed_format(file) != is_typed_format(tables[0]):
            other_file = tables[0]
        if other_file != file:
            raise FxError(
                f"{data} holds both {other_file.name} and {file.name}, which may be the same rows "
                f"in two formats: choose with a glob such as '{file.parent / ('*' + file.suffix)}'"
            )

"""Collections of embedder inputs: image files, audio files and texts."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from fx.core.batch import Batch
from fx.core.schema import Modality, Schema, Target, TargetKind
from fx.core.source import Source
from fx.exceptions import FxError
from fx.formatting import format_list
from fx.io import audio, image_decoding
from fx.io.errors import DecodeError, describe_error, is_local_path
from fx.io.item_columns import find_test_rows, infer_directory_columns
from fx.io.metadata import get_provenance
from fx.io.parts import Shard
from fx.io.paths import (
    escape_file_name,
    get_suffix,
    is_directory_unavailable,
    list_files,
    resolve_file,
)
from fx.io.virtual_paths import get_file_version

Item = Path | str | bytes | np.ndarray
Row = dict[str, Any]

EMPTY_TEXT = "the text is empty"
MODALITY_NOUNS: dict[Modality, str] = {"images": "image", "sounds": "sound", "texts": "text"}
SUFFIXES: dict[Modality, set[str]] = {"images": image_decoding.SUFFIXES, "sounds": audio.SUFFIXES}
ITEM_SUFFIXES: dict[Modality, set[str]] = SUFFIXES | {"texts": {".txt", ".text", ".md", ".rst"}}
_SIDECAR_SUFFIXES = {".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml"}
_SIDECAR_SUFFIXES |= {".db", ".ini", ".xmp", ".html", ".parquet", ".npy", ".safetensors"}


@dataclass(frozen=True)
class Items:
    """A collection whose `columns` hold each item's `label` and other attributes as strings.

    The column named by `key` identifies the item of each row. Rows may share an item.
    `column_types` has the types that columns had in the input, and get again in a Parquet output.
    """

    modality: Modality
    root: Path
    columns: dict[str, np.ndarray]
    target_kind: TargetKind = "classes"
    row_numbers: Sequence[int] = ()  # in the table or array; files are named by their path
    unknown_files: Sequence[str] = field(default=(), kw_only=True)  # with an unsupported suffix
    unreadable_files: Sequence[tuple[str, str]] = field(default=(), kw_only=True)  # with reasons
    column_types: Mapping[str, pa.DataType] = field(default_factory=dict, kw_only=True)

    key: ClassVar[str]

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def keys(self) -> np.ndarray:
        return self.columns[self.key]

    @property
    def metadata(self) -> dict[str, str]:
        """The location of the items, as recorded in an output file."""
        return {}

    @property
    def row_names(self) -> tuple[str, Sequence[str | int]]:
        """A column heading, and the name that identifies each row to the user."""
        return "row", self.row_numbers

    def get_item(self, key: str) -> Item:
        """Return the embedder input for `key`."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Item]:
        return map(self.get_item, self.keys)

    def compute_fingerprint(self, key: str, cached_value: str | None = None) -> str:
        """Return a string that ends in the content hash, reusing `cached_value` if still valid."""
        raise NotImplementedError

    def find_removed_rows(self, old_rows: list[Row], retained_count: int) -> list[Row]:
        """Return the `old_rows` of a previous output that no current row replaces.

        The last `retained_count` of them had already been removed from the input.
        """
        raise NotImplementedError

    def is_directory_unavailable(self, key: str) -> bool:
        """Return whether the item's directory is missing or empty, as when it is unmounted."""
        return False

    def take_rows(self, index: np.ndarray) -> Self:
        columns = {name: cells[index] for name, cells in self.columns.items()}
        row_numbers = np.array(self.row_numbers)[index].tolist() if self.row_numbers else ()
        return replace(self, columns=columns, row_numbers=row_numbers)

    def take_shard(self, shard: Shard) -> Self:
        """Return the rows that belong to `shard`, regardless of which other rows there are."""
        identities = zip(*(self.columns[name] for name in self.identity_columns), strict=True)
        return replace(
            self.take_rows(np.array([shard.contains_key(str(i)) for i in identities], bool)),
            unknown_files=[*filter(shard.contains_key, self.unknown_files)],
            unreadable_files=[e for e in self.unreadable_files if shard.contains_key(e[0])],
        )

    @property
    def identity_columns(self) -> Sequence[str]:
        return [self.key]

    def warn_unknown_files(self) -> None:
        if entries := [f"{name} ({reason})" for name, reason in self.unreadable_files]:
            warnings.warn(f"left out of {self.root}: {format_list(entries, 5)}", stacklevel=2)
        if names := [n for n in self.unknown_files if get_suffix(n) not in _SIDECAR_SUFFIXES]:
            warnings.warn(
                f"left out of {self.root}, since fx reads no {self.modality} with such a suffix: "
                f"{format_list(names, 5)}",
                stacklevel=2,
            )

    def make_source(self) -> Source:
        """Return a source whose values are the items, for an embedder or an image decoder."""
        has_labels = any(self.columns["label"])
        labels = self.columns["label"] if has_labels else None
        if labels is not None and self.target_kind == "quantity":
            labels = labels.astype(float)
        target = Target("label", self.target_kind) if has_labels else Target()
        provenance = get_provenance(self.metadata)
        schema = Schema(modality=self.modality, target=target, provenance=provenance)
        ids = {name: cells for name, cells in self.columns.items() if name != "fingerprint"}
        row_numbers = np.array(self.row_numbers) if self.row_numbers else None
        all_rows = Batch(self.keys, labels, ids, str(self.root), row_numbers)

        def read_partition(start: int, stop: int) -> Iterator[Batch]:
            batch = all_rows.take_rows(slice(start, stop))
            yield batch.replace_values(np.fromiter(map(self.get_item, batch.values), object))

        # The first partition is small, because it is read again to inspect the data.
        chunk_size = 4096 if self.modality == "texts" else 256
        bounds = pairwise(sorted({0, *range(2, len(self), chunk_size), len(self)}))
        partitions = [partial(read_partition, *bound_pair) for bound_pair in bounds]
        return Source(partitions, len(self), declared_schema=schema)

    def split_train_test(self) -> tuple[Self, Self | None]:
        return self, None

    def make_error(self, row: int, reason: str) -> DecodeError:
        return DecodeError(f"{self.root}, row {self.row_numbers[row]}", reason)


@dataclass(frozen=True)
class FileItems(Items):
    """Image or audio files. The column `path` is relative to `root`."""

    has_unassigned: bool = False  # files outside the split directories

    key = "path"

    @classmethod
    def from_directory(
        cls, modality: Modality, directory: Path, files: list[str] | None = None
    ) -> Self:
        """Collect the files of `modality` under `directory`, labeled by their subdirectory.

        Top-level directories such as train and val are splits, and not part of the label.
        """
        names = [*map(escape_file_name, files or list_files(directory))]
        suffixes = ITEM_SUFFIXES[modality]
        if not (paths := [name for name in names if get_suffix(name) in suffixes]):
            raise FxError(f"there are no {modality} in {directory}")
        columns = {"path": paths} | infer_directory_columns(paths)
        return cls(
            modality,
            directory,
            {name: np.array(cells, object) for name, cells in columns.items()},
            has_unassigned=not all(columns.get("split", ())),
            unknown_files=[name for name in names if get_suffix(name) not in suffixes],
        )

    def split_train_test(self) -> tuple[Self, Self | None]:
        """Return the training and test files, or `(self, None)` without splits."""
        split_names = self.columns.get("split", ())
        is_test = find_test_rows(split_names)
        if not is_test.any() or is_test.all():
            return self, None
        is_unassigned = np.array([self.has_unassigned and name is None for name in split_names])
        if is_unassigned.any():
            warnings.warn(
                f"neither fitted nor tested on, since they are outside the splits of {self.root}: "
                f"{format_list(self.keys[is_unassigned].tolist(), 5)}",
                stacklevel=2,
            )
        return self.take_rows(~is_test & ~is_unassigned), self.take_rows(is_test)

    @property
    def metadata(self) -> dict[str, str]:
        return {"root": str(self.root.resolve())}

    @property
    def row_names(self) -> tuple[str, Sequence[str | int]]:
        return "path", self.keys.tolist()

    def get_item(self, key: str) -> Path:
        return resolve_file(self.root, key)

    def compute_fingerprint(self, key: str, cached_value: str | None = None) -> str:
        """Return `size:mtime:hash`. Hash only if size or mtime differs from `cached_value`."""
        path = self.get_item(key)
        try:
            prefix = f"{(version := get_file_version(path))}:"
            if version and cached_value is not None and cached_value.startswith(prefix):
                return cached_value
            if version and not is_local_path(path):  # Hashing would download the file twice.
                return prefix + compute_hash(version.encode())
            with path.open("rb") as stream:
                return prefix + hashlib.file_digest(stream, "sha256").hexdigest()[:24]
        except OSError as error:
            raise DecodeError(path, describe_error(error) if key else "the path is empty") from None

    def find_removed_rows(self, old_rows: list[Row], retained_count: int) -> list[Row]:
        keys = set(self.keys) & {row["path"] for row in old_rows}
        existing_keys = {key for key in keys if self.get_item(key).exists()}
        return [row for row in old_rows if row["path"] not in existing_keys]

    def is_directory_unavailable(self, key: str) -> bool:
        return is_directory_unavailable(self.get_item(key).parent)

    def make_error(self, row: int, reason: str) -> DecodeError:
        return DecodeError(self.get_item(self.keys[row]), reason)


@dataclass(frozen=True)
class TextItems(Items):
    """One text column of the table `root`. The `id_columns` identify a row across runs."""

    column: str = ""
    id_columns: Sequence[str] = ()

    key = "fingerprint"

    def __post_init__(self) -> None:
        texts = self.columns[self.column]
        hashes = [compute_hash((text or "").encode()) for text in texts]
        self.columns["fingerprint"] = np.array(hashes, object)
        vars(self)["_by_hash"] = dict(zip(hashes, texts, strict=True))

    @property
    def identity_columns(self) -> Sequence[str]:
        return self.id_columns or [self.key]

    @property
    def metadata(self) -> dict[str, str]:
        return {"table": escape_file_name(self.root.name), "text": self.column}

    def get_item(self, key: str) -> str:
        return vars(self)["_by_hash"][key] or ""

    def compute_fingerprint(self, key: str, cached_value: str | None = None) -> str:
        if not self.get_item(key).strip():
            raise DecodeError(self.root, EMPTY_TEXT)
        return key

    def find_removed_rows(self, old_rows: list[Row], retained_count: int) -> list[Row]:
        id_names = self.id_columns
        if id_names and all(name in row for row in old_rows[:1] for name in id_names):
            current_keys = set(zip(*(self.columns[name] for name in id_names), strict=True))
            return [r for r in old_rows if tuple(r[name] for name in id_names) not in current_keys]
        # Without `id_columns`, a row is identified by its text, and a new text at its index is an
        # edit. Indices are relative to the last unchanged text, to allow insertions and deletions.
        current_keys, old_keys = set(self.keys), [row["fingerprint"] for row in old_rows]
        index_by_key = {key: index for index, key in reversed(list(enumerate(old_keys)))}
        edited_indices, index = set(), 0
        for key in (key for key in self.keys if self.get_item(key).strip()):
            if key in index_by_key:
                index = 1 + (index if old_keys[index : index + 1] == [key] else index_by_key[key])
            elif index < len(old_keys) - retained_count and old_keys[index] not in current_keys:
                edited_indices.add(index)
                index += 1
        unedited_rows = (row for i, row in enumerate(old_rows) if i not in edited_indices)
        return [row for row in unedited_rows if row["fingerprint"] not in current_keys]


@dataclass(frozen=True)
class ArrayItems(Items):
    """Images or waveforms in memory. An item's key is its row number."""

    arrays: Sequence[np.ndarray] = ()

    key = "row"

    def get_item(self, key: str) -> np.ndarray:
        return self.arrays[int(key)]

    def compute_fingerprint(self, key: str, cached_value: str | None = None) -> str:
        array = np.ascontiguousarray(self.get_item(key))
        return compute_hash(f"{array.shape}".encode() + array.tobytes())

    def find_removed_rows(self, old_rows: list[Row], retained_count: int) -> list[Row]:
        return [row for row in old_rows if int(row["row"]) >= len(self)]


def compute_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def format_suffix_error(modality: Modality) -> str:
    return f"fx reads no {modality} with this suffix"

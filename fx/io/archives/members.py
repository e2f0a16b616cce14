"""Tar and zip files, whose members are read in place. A member's name is never used as a path."""

import json
import tarfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Self

import pyarrow as pa

from fx.exceptions import FxError
from fx.formatting import format_suggestion, replace_surrogates
from fx.io.archives.base import MAX_MEMBER_BYTES, Archive, Content, ItemReader, format_size_error
from fx.io.documents import MAX_DOCUMENT_BYTES, decode_document
from fx.io.errors import DecodeError
from fx.io.item_columns import infer_directory_columns, match_column_names
from fx.io.item_tables import METADATA_NAMES, join_metadata, restore_type
from fx.io.items import ITEM_SUFFIXES, format_suffix_error
from fx.io.paths import escape_file_name, get_suffix, is_hidden
from fx.io.virtual_paths import mount_archive
from fx.typing import JsonDict

MAX_COLUMN_COUNT = 1000  # distinct keys in a shard's .json members
_SIBLING_EXTENSIONS = ("cls", "txt", "json")
_PEEK_COUNT = 200  # members that decide the modality of a tar file


@dataclass(eq=False)
class MemberArchive(Archive):
    """An archive of named files, labeled by their directories and any metadata tables."""

    _metadata_names: dict[str, str] = field(default_factory=dict, init=False)  # to the stored name
    _seen_names: set[str] = field(default_factory=set, init=False)

    protocol: ClassVar[str]

    def _has_item_suffix(self, name: str) -> bool:
        options = self.options
        if extension := options.image or options.audio or options.text:
            return name.lower().endswith("." + extension.lower().lstrip("."))
        return get_suffix(name) in ITEM_SUFFIXES[self.modality]

    def _accept_item(self, name: str, size: int) -> bool:
        """Add the member `name` to the items, or else to the skip list."""
        limit = MAX_DOCUMENT_BYTES if self.modality == "texts" else MAX_MEMBER_BYTES
        if name in self._seen_names:
            self.skip_list.append((name, "an earlier member has the same name"))
        elif size > limit:
            self.skip_list.append((name, format_size_error(size, limit)))
        else:
            self._seen_names.add(name)
            self.item_names.append(name)
            return True
        return False

    def _build_table(self) -> pa.Table:
        names = self.item_names
        top_name = names[0].partition("/")[0]
        # A shard may hold only one class, whose directory must not be taken for a wrapper.
        is_wrapper = self.is_alone or top_name == self.path.name.partition(".")[0]
        is_wrapper &= any(name.count("/") > 1 for name in names)
        is_wrapper &= all(name.startswith(f"{top_name}/") for name in names)
        paths = [name[len(top_name) + 1 :] for name in names] if is_wrapper else names
        cells = infer_directory_columns(paths, is_partial=not self.is_alone)
        columns = {name: pa.array(column) for name, column in cells.items()}
        label = columns.pop("label")
        if self._metadata_names:
            root = mount_archive(self.path, self.protocol)
            tables = {name: root / stored for name, stored in self._metadata_names.items()}
            joined = join_metadata(names, tables, self.options)
            self.skip_list += [(name, "it is not in the archive") for name in joined.missing_names]
            for name, column in joined.columns.items():
                columns[name] = restore_type(pa.array(column, pa.string()), joined.types.get(name))
            if self.options.target and "label" in columns:
                columns[self.options.target] = columns.pop("label")
        columns |= self._get_sibling_columns()
        for name in self.options.drop:  # Not an error, because other shards may have that key.
            if not match_column_names(["label", *columns], [name]):
                message = f"an archive has no column {name!r} to drop"
                warnings.warn(message + format_suggestion(name, columns), stacklevel=1)
        dropped_names = match_column_names(columns, self.options.drop)
        label_name = next((name for name in ("cls", "label") if name in columns), None)
        if label_name and label_name not in dropped_names and not self.options.target:
            label = columns.pop(label_name)
        return self._assemble_table(columns, label)

    def _get_sibling_columns(self) -> dict[str, pa.Array]:
        return {}


@dataclass(eq=False)
class ZipArchive(MemberArchive):
    """A zip file, read as the directory that it holds."""

    _entries: list[zipfile.ZipInfo] = field(default_factory=list, init=False)

    protocol = "zip"

    @staticmethod
    def peek_names(path: Path) -> list[str]:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            return [name for name in map(_normalize_name, archive.namelist()) if name]

    def _list_items(self, stack: ExitStack) -> None:
        with self.path.open("rb") as file, zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
        for entry in entries:
            if not (name := _normalize_name(entry.filename)):
                continue
            if name.rpartition("/")[2].lower() in METADATA_NAMES:
                self._metadata_names[name] = entry.filename
            elif not self._has_item_suffix(name):
                self.skip_list.append((name, format_suffix_error(self.modality)))
            elif self._accept_item(name, entry.file_size):
                self._entries.append(entry)

    def open_reader(self, stack: ExitStack) -> ItemReader:
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(self.path.open("rb"))))

        def read_item(index: int) -> bytes:
            with archive.open(entry := self._entries[index]) as member:
                return member.read(entry.file_size + 1)  # A limit, in case the size is false.

        return read_item

    def _build_table(self) -> pa.Table:
        return super()._build_table().sort_by("path")


@dataclass(eq=False)
class TarArchive(MemberArchive):
    """A tar file. As in WebDataset, members whose names agree up to the first dot are a sample."""

    _spans: list[tuple[int, int]] = field(default_factory=list, init=False)  # offset and size
    _samples: dict[str, JsonDict] = field(default_factory=dict, init=False)  # the siblings' values

    protocol = "tar"

    @property
    def is_sequential(self) -> bool:  # type: ignore[override]
        return self.path.suffix.lower() != ".tar"

    @staticmethod
    def peek_names(path: Path) -> list[str]:
        names: list[str] = []
        with (
            path.open("rb") as file,
            tarfile.open(fileobj=file) as archive,
            suppress(tarfile.ReadError, EOFError),
        ):
            for member in islice(archive, _PEEK_COUNT):
                names += [_normalize_name(member.name)] * member.isfile()
                if member.size > MAX_MEMBER_BYTES:  # Passing it could mean unpacking it.
                    break
        return names

    def scan_items(self, should_read: Callable[[str], bool]) -> Iterator[tuple[str, Content]]:
        other_names = []
        with self._record_damage(), self.path.open("rb", 1 << 18) as file:
            for name, member, read_bytes in self._iter_members(file):
                stem, extension = _split_name(name)
                if not member.isfile() or member.issparse():
                    self.skip_list.append((name, "it is a link or a special file"))
                elif self._has_item_suffix(name):
                    if self._accept_item(name, member.size):
                        self._spans.append((member.offset_data, member.size))
                        if should_read(name):
                            yield name, read_bytes()
                elif name.rpartition("/")[2].lower() in METADATA_NAMES:
                    self._metadata_names[name] = member.name
                elif extension not in _SIBLING_EXTENSIONS:
                    other_names.append(name)
                elif member.size > MAX_DOCUMENT_BYTES:
                    reason = format_size_error(member.size, MAX_DOCUMENT_BYTES)
                    self.skip_list.append((name, reason))
                else:
                    other_names += [] if stem in self._samples else [name]
                    self._add_sibling(name, extension, read_bytes(), stem)
                if member.size > MAX_MEMBER_BYTES and self.is_sequential:
                    size_error = format_size_error(member.size, MAX_MEMBER_BYTES)
                    raise tarfile.ReadError(f"reading stopped at {name}: {size_error}")
        stems = {_split_name(name)[0] for name in (*self.item_names, *dict(self.skip_list))}
        reason = format_suffix_error(self.modality)
        self.skip_list += [(n, reason) for n in other_names if _split_name(n)[0] not in stems]

    def _iter_members(
        self, file: Any
    ) -> Iterator[tuple[str, tarfile.TarInfo, Callable[[], bytes]]]:
        """Yield each visible member with a function that reads it. Raise if the file is damaged."""
        header_errors: list[tuple[type, int]] = []

        class RecordingInfo(tarfile.TarInfo):
            """Records the header errors, which `tarfile` treats as the normal end of the file."""

            @classmethod
            def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
                try:
                    return super().fromtarfile(archive)
                except tarfile.HeaderError as error:
                    if not header_errors or header_errors[-1][0] is not type(error):
                        header_errors.append((type(error), archive.offset))
                    raise

        # With `ignore_zeros`, reading continues after a corrupt header or the end of a joined file.
        with tarfile.open(fileobj=file, tarinfo=RecordingInfo, ignore_zeros=True) as archive:
            member_offset = 0
            while (member := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]
                member_offset = member.offset
                if not member.isdir() and (name := _normalize_name(member.name)):
                    yield name, member, lambda size=member.size: _read_exactly(archive, size)  # type: ignore[misc]
        offsets = {error_type.__name__: offset for error_type, offset in header_errors}
        if "InvalidHeaderError" in offsets:
            raise tarfile.ReadError(
                f"it has a corrupt header at byte {offsets['InvalidHeaderError']:,}"
            )
        if offsets.get("EOFHeaderError", -1) < member_offset:
            raise tarfile.ReadError("it is truncated")

    def open_reader(self, stack: ExitStack) -> ItemReader:
        file = stack.enter_context(self.path.open("rb"))
        archive = stack.enter_context(tarfile.open(fileobj=file, ignore_zeros=True))  # noqa: SIM115

        def read_item(index: int) -> bytes:
            offset, size = self._spans[index]
            archive.fileobj.seek(offset)
            return _read_exactly(archive, size)

        return read_item

    def _add_sibling(self, name: str, extension: str, content: bytes, stem: str) -> None:
        sample = self._samples.setdefault(stem, {})
        try:
            if extension == "json":
                value = json.loads(content)
                sample |= (value if isinstance(value, dict) else {"json": value}) | sample
            else:
                text = decode_document(content, self.options.encoding).strip()
                is_index = extension == "cls" and text.isdecimal() and str(int(text)) == text
                sample[extension] = int(text) if is_index else text
        except DecodeError as error:
            self.skip_list.append((name, error.reason))
        except (ValueError, RecursionError) as error:
            self.skip_list.append((name, f"it is not valid JSON: {error}"))

    def _get_sibling_columns(self) -> dict[str, pa.Array]:
        if not self._samples:
            return {}
        samples = [self._samples.get(_split_name(name)[0], {}) for name in self.item_names]
        keys = dict.fromkeys(key for sample in samples for key in sample)
        if len(keys) > MAX_COLUMN_COUNT:
            raise FxError(
                f"the .json members of {self.path} have {len(keys):,} different keys, and the "
                f"limit is {MAX_COLUMN_COUNT:,}"
            )
        return {key: _convert_values([sample.get(key) for sample in samples]) for key in keys}


def _normalize_name(name: str) -> str:
    """Return a member's name without leading slashes, or "" for a directory or a hidden file."""
    name = escape_file_name(name.replace("\\", "/")).removeprefix("./").lstrip("/")
    return "" if name.endswith("/") or is_hidden(name) else name


def _split_name(name: str) -> tuple[str, str]:
    """Split `name` at the first dot after its directory."""
    index = name.find(".", name.rfind("/") + 1)
    return (name, "") if index < 0 else (name[:index], name[index + 1 :].lower())


def _read_exactly(archive: tarfile.TarFile, size: int) -> bytes:
    if len(content := archive.fileobj.read(size)) < size:
        raise tarfile.ReadError("it is truncated")
    return content


def _convert_values(values: list[Any]) -> pa.Array:
    """Convert JSON values to one type. Objects and mixed values become JSON text."""
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        if "struct" not in str((column := pa.array(values)).type):
            return column
    texts = (v if v is None or isinstance(v, str) else json.dumps(v) for v in values)
    return pa.array([text and replace_surrogates(text) for text in texts], pa.string())

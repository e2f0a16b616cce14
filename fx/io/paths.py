"""Directory listing and file name utilities."""

import os
import re
from contextlib import suppress
from pathlib import Path

from fx.io.virtual_paths import VirtualPath

_IGNORED_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "_temporary"}
_ARCHIVE_PATTERN = re.compile(r"(?i)\.(tar(?=(\.(gz|bz2|xz|zst))?$)|(tgz|zip|parquet|pq|arrow)$)")


def is_hidden(relative_path: str) -> bool:
    """Return whether `list_files` would omit the file at `relative_path`."""
    names = relative_path.split("/")
    return any(name in _IGNORED_NAMES or (name[:1] == "." and name.strip(".")) for name in names)


def get_archive_format(name: str) -> str | None:
    """Return tar, zip, parquet or arrow if a file called `name` may hold items."""
    extension = match[1].lower() if (match := _ARCHIVE_PATTERN.search(name)) else None
    return {"tgz": "tar", "pq": "parquet"}.get(extension or "", extension)


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of all non-hidden files under `directory`."""
    if isinstance(directory, VirtualPath):
        offset = len(str(directory).rstrip("/")) + 1
        return [
            name for file in directory.find_files() if not is_hidden(name := str(file)[offset:])
        ]
    paths: list[str] = []

    def scan_directory(path: str, prefix: str, ancestors: frozenset[str]) -> None:
        real_path = os.path.realpath(path)
        if real_path in ancestors:  # symlink cycle
            return
        with os.scandir(path) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _IGNORED_NAMES:
                    continue
                if entry.is_dir():
                    scan_directory(entry.path, f"{prefix}{entry.name}/", ancestors | {real_path})
                elif entry.is_file() or entry.is_symlink():
                    paths.append(prefix + entry.name)

    scan_directory(str(directory), "", frozenset())
    return sorted(paths)


def get_suffix(name: str) -> str:
    """Return the lowercase suffix of the file `name`, ignoring a final `.gz`."""
    _, dot, extension = name.lower().removesuffix(".gz").rpartition(".")
    return dot + extension if dot else ""


def escape_file_name(name: str) -> str:
    r"""Return the file `name` with each byte that is not valid UTF-8 escaped as \xNN."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def resolve_file(root: Path, name: str) -> Path:
    """Return the path under `root` for a `name` that `escape_file_name` produced."""
    raw_name = re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), name)
    return root / (name if raw_name == name or (root / name).exists() else raw_name)


def is_directory_unavailable(directory: Path) -> bool:
    """Return whether `directory` is missing or empty, as when it is unmounted."""
    if isinstance(directory, VirtualPath):  # A listing of a URL either succeeds or raises.
        return False
    with suppress(OSError), os.scandir(directory) as entries:
        return all(entry.name.startswith(".") for entry in entries)
    return True

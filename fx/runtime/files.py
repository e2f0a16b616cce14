"""Atomic file writes and the cache directory."""

import atexit
import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

PathLike = str | os.PathLike[str]

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
UNWRITABLE_ERRNOS = (*_DISK_FULL_ERRNOS, errno.EACCES, errno.EROFS)

# The open transaction: (target path, staged file), where None stands for a deletion.
_staged_changes: ContextVar[list[tuple[Path, Path | None]]] = ContextVar("changes")


@contextmanager
def atomic_transaction() -> Iterator[None]:
    """Stage file writes and deletions, and commit them in order when the block exits.

    If the block raises, delete the staged files. A nested call joins the outer transaction.
    """
    if _staged_changes.get(None) is not None:
        yield
        return
    changes: list[tuple[Path, Path | None]] = []
    token = _staged_changes.set(changes)
    try:
        yield
        for path, temp_path in changes:
            if temp_path is None:
                path.unlink(missing_ok=True)
            else:
                temp_path.replace(path)
    finally:
        _staged_changes.reset(token)
        for _, temp_path in changes:
            if temp_path is not None:
                temp_path.unlink(missing_ok=True)


def get_staged_path(path: Path) -> Path:
    """Return the file with the content that `path` will have after the open transaction."""
    return dict(_staged_changes.get([])).get(path.resolve()) or path


def remove_file(path: Path) -> None:
    """Delete `path` if it exists. Inside `atomic_transaction`, defer that until the commit."""
    with atomic_transaction():
        _staged_changes.get().append((path.resolve(), None))


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a hidden temporary path next to `path`, which replaces `path` if the block succeeds.

    The new file inherits the replaced file's permissions and, if permitted, its owner.
    """
    target_path = Path(path).resolve()
    target_exists = target_path.exists()
    if target_exists and not target_path.is_file():
        raise FileExistsError(f"{path} is not a regular file: choose another output path")
    temp_path = target_path.with_name(f".{target_path.name[:50]}.{uuid.uuid4().hex[:8]}.partial")
    with atomic_transaction(), translate_disk_full_error(path):
        try:
            target_path.parent.mkdir(parents=True, exist_ok=True)
            temp_path.touch(0o600 if target_exists else 0o666)
            yield temp_path
            with temp_path.open("rb+") as stream:
                os.fsync(stream.fileno())
            with suppress(FileNotFoundError):
                _copy_permissions(target_path, temp_path)
        except BaseException:
            with suppress(OSError):
                temp_path.unlink()
            raise
        _staged_changes.get().append((target_path, temp_path))


def is_temp_file_of(file: Path, path: Path) -> bool:
    """Return whether `file` is a temporary file left by a killed `write_atomically(path)`."""
    return file.suffix == ".partial" and file.name.rsplit(".", 2)[0] == f".{path.name[:50]}"


def _copy_permissions(source_path: Path, target_path: Path) -> None:
    file_stat = source_path.stat()
    for owner in ((-1, file_stat.st_gid), (file_stat.st_uid, -1)) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(target_path, *owner)
    with suppress(PermissionError):  # FAT and some network file systems have no modes.
        shutil.copymode(source_path, target_path)


@contextmanager
def translate_disk_full_error(path: PathLike) -> Iterator[None]:
    """Add `path` to a disk-full error, whose original message names no file."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise OSError(f"cannot write {path}: {os.strerror(error.errno)}") from None


def write_bytes(path: PathLike, content: bytes | bytearray | memoryview) -> None:
    """Write a file atomically."""
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(content)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def get_cache_directory() -> Path:
    """Return the download cache: FX_CACHE, or `fx` in the user's cache directory."""
    if directory := os.environ.get("FX_CACHE"):
        return Path(directory)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fx")
    except RuntimeError:  # The user has no home directory, as in many containers.
        return make_temporary_cache()


@cache
def make_temporary_cache() -> Path:
    """Return a private directory that lasts as long as this process."""
    path = tempfile.mkdtemp(prefix="fx-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)


def strip_directory(path: PathLike) -> str:
    """Return the file name of an absolute `path`, whose directories could identify the user."""
    return Path(path).name if Path(path).is_absolute() else str(path)

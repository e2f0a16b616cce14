"""`DecodeError`, and opening an image or audio item from a path, bytes or a file object."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from fx.exceptions import FxError
from fx.io.virtual_paths import VirtualPath


class DecodeError(FxError):
    """An item cannot be decoded, for example because its file is truncated."""

    def __init__(self, item: object, reason: str) -> None:
        self.has_name = isinstance(item, str | os.PathLike) or hasattr(item, "read_bytes")
        self.reason = reason
        super().__init__(str(item) if self.has_name else "the item", reason)

    def attach_row(self, row: int) -> "DecodeError":
        """Return this error, with `row` of `X` as the item's name if it has none."""
        return self if self.has_name else DecodeError(f"X, row {row}", self.reason)

    def __str__(self) -> str:
        return f"cannot read {self.args[0]}: {self.reason}"


def is_file(item: object) -> bool:
    """Return whether `item` is a path, an archive's member, bytes or a file object."""
    file_types = (str, os.PathLike, bytes, bytearray, memoryview)
    return isinstance(item, file_types) or hasattr(item, "read") or hasattr(item, "read_bytes")


def read_file_object(item: Any) -> Any:
    """Return the bytes of a file object, and any other `item` unchanged.

    An upload may not be seekable, and threads cannot share a file object. A seekable one is read
    from its start, as in Pillow, so it can be passed again.
    """
    if not hasattr(item, "read"):
        return item
    if getattr(item, "seekable", bool)():
        item.seek(0)
    if not isinstance(content := item.read(), bytes):
        raise FxError("an open file should be in binary mode, and not asynchronous")
    return content


@contextmanager
def open_item(item: Any, buffering: int = -1) -> Iterator[BinaryIO]:
    """Open a path, a member or bytes as a binary file. Errors in the block become `DecodeError`."""
    try:
        is_local = is_local_path(item)
        content = item.read_bytes() if hasattr(item, "read_bytes") and not is_local else item
        with Path(item).open("rb", buffering) if is_local else io.BytesIO(content) as file:
            if not file.read(1):
                raise ValueError("the file is empty")
            file.seek(0)
            yield file  # type: ignore[misc]
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise many exception types on corrupt files.
        raise DecodeError(item, describe_error(error)) from None


def is_local_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike) and not isinstance(item, VirtualPath)


def describe_error(error: Exception) -> str:
    """Return the first line of the reason for `error`."""
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return reason.partition("\n")[0].removesuffix(":")


def catch_decode_error[R](read_item: Callable[[Any], R]) -> Callable[[Any], R | DecodeError]:
    """Wrap `read_item` so that it returns a `DecodeError` instead of raising it."""

    def try_read(item: object) -> R | DecodeError:
        try:
            return read_item(item)
        except DecodeError as error:
            return error

    return try_read

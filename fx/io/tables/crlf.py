"""Block boundaries for Arrow's CSV reader that never separate a CR from its LF.

Arrow drops an LF that starts a block after a CR, even inside a quoted cell.
"""

import atexit
import io
from collections.abc import Generator, Iterator
from contextlib import suppress
from copy import copy
from itertools import count
from weakref import WeakSet

import pyarrow as pa
from pyarrow import csv

type CsvOptions = tuple[csv.ReadOptions, csv.ParseOptions, csv.ConvertOptions]
_open_generators: WeakSet[Generator[pa.RecordBatch]] = WeakSet()


def find_block_size(content: pa.Buffer, min_size: int) -> int:
    """Return the smallest block size from `min_size` on that splits no CRLF of `content`."""
    view = memoryview(content).cast("B")
    return next(
        size
        for size in count(min_size)
        if all(view[stop - 1 : stop + 1] != b"\r\n" for stop in range(size, len(view), size))
    )


def find_last_line_end(block: bytes) -> int:
    """Return the offset after the last line break, or 0. The last byte may only complete a CRLF."""
    end = max(block.rfind(b"\n", 0, -1), block.rfind(b"\r", 0, -1)) + 1
    return end + block.startswith(b"\r\n", end - 1) if end else 0


def stream_batches(stream: pa.NativeFile, options: CsvOptions) -> Iterator[pa.RecordBatch]:
    """Yield the rows that end in each block of `stream`, as `csv.open_csv` does."""
    read_options, *other_options = options
    file = pa.PythonFile(_BlockStream(stream, read_options.block_size), "r")
    read_options = copy(read_options)
    read_options.block_size += 1  # for the LF

    def read_batches() -> Generator[pa.RecordBatch]:
        # No variable holds the reader, because a traceback would then keep it open.
        yield from csv.open_csv(file, read_options, *other_options)

    _open_generators.add(generator := read_batches())
    return generator


class _BlockStream(io.RawIOBase):
    """A stream whose reads end at multiples of `block_size`, or after the LF of a CRLF there."""

    def __init__(self, stream: pa.NativeFile, block_size: int) -> None:
        self.stream, self.block_size = stream, block_size
        self.lookahead, self.read_size = b"", block_size + 1

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        content = self.lookahead + self.stream.read(self.read_size)
        end = len(self.lookahead) + self.read_size - (not content.endswith(b"\r\n"))
        self.lookahead, self.read_size = content[end:], self.block_size
        return content[:end]


@atexit.register
def _close_generators() -> None:
    """Stop Arrow's prefetching, which deadlocks if it calls a Python stream during shutdown."""
    for generator in list(_open_generators):
        with suppress(ValueError):  # A daemon thread is executing it.
            generator.close()

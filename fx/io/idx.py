"""Reader for IDX, the MNIST format: a type code, big-endian sizes, then the values."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from fx.core.batch import Batch
from fx.exceptions import FxError

MAX_BYTES = 16 << 30
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME_PATTERN = re.compile(r"(?i)(?P<split>.*?)[-_.]?(?P<role>images|labels)[-_.]idx\d.*")


def read_idx(path: Path) -> np.ndarray:
    """Read the array in an IDX file, which may be gzipped."""
    with path.open("rb") as raw_file:
        file = gzip.GzipFile(fileobj=raw_file) if raw_file.peek(2)[:2] == b"\x1f\x8b" else raw_file
        try:
            magic = file.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES:
                raise FxError(f"{path} is not an IDX file")
            shape_bytes = file.read(4 * magic[3])
            if not 1 <= magic[3] <= 8 or len(shape_bytes) < 4 * magic[3]:
                raise FxError(f"{path} has a corrupt IDX header")
            dtype, shape = np.dtype(_DTYPES[magic[2]]), np.frombuffer(shape_bytes, ">u4").tolist()
            byte_count = math.prod(shape) * dtype.itemsize
            if not 0 < byte_count <= MAX_BYTES:
                raise FxError(f"{path} declares {byte_count:,} bytes; fx reads up to 16 GiB")
            # Read in chunks, so that a corrupt header cannot cause a huge allocation.
            content = bytearray()
            while len(content) <= byte_count and (chunk := file.read(1 << 24)):
                content += chunk
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise FxError(f"{path} is truncated or corrupt: {error}") from None
    if len(content) != byte_count:
        size_text = "more" if len(content) > byte_count else f"{len(content):,}"
        raise FxError(f"{path} declares {byte_count:,} bytes of values, but contains {size_text}")
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def is_idx(path: Path) -> bool:
    return _NAME_PATTERN.fullmatch(path.name) is not None


def read_splits(files: list[Path]) -> tuple[Batch, Batch | None]:
    """Read the training and test splits from MNIST-style file names. Labels are optional."""
    paths_by_key: dict[tuple[bool, str], Path] = {}
    for path in sorted(files):
        match = _NAME_PATTERN.fullmatch(path.name)
        assert match is not None
        key = (match["split"].lower().endswith(("t10k", "test")), match["role"].lower())
        first_path = paths_by_key.setdefault(key, path)
        if first_path.name.removesuffix(".gz") != path.name.removesuffix(".gz"):
            raise FxError(f"{first_path} and {path} are the same split: keep one per directory")
    splits = []
    for (is_test, role), path in sorted(paths_by_key.items()):  # training split first
        if role == "images":
            labels_path = paths_by_key.get((is_test, "labels"))
            images, labels = read_idx(path), read_idx(labels_path) if labels_path else None
            if labels is not None and labels.shape != images.shape[:1]:
                raise FxError(f"{path} has {len(images):,} rows, {labels_path} has {len(labels):,}")
            splits.append(Batch(images, labels, source_name=str(path)))
    if not splits:
        raise FxError(f"{files[0].parent} has IDX labels, but no images")
    return splits[0], splits[1] if len(splits) > 1 else None

import functools
import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pytest

import fx
from fx.io import download
from fx.io.idx import read_idx

DTYPE_CODES = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}


def encode_idx(array):
    header = struct.pack(
        f">HBB{array.ndim}I", 0, DTYPE_CODES[array.dtype.str[1:]], array.ndim, *array.shape
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("dtype", DTYPE_CODES)
def test_idx_values_round_trip(dtype, compress, rng, working_directory):
    array = (rng.random((5, 3, 2)) * 120).astype(dtype)
    (working_directory / "file").write_bytes(compress(encode_idx(array)))
    np.testing.assert_array_equal(read_idx(working_directory / "file"), array, strict=True)


def test_header_size_above_file_size_raises(working_directory):
    for shape in ((2**32 - 1,) * 3, (2**30, 2, 2)):
        (working_directory / "file").write_bytes(struct.pack(">HBB3I", 0, 8, 3, *shape) + bytes(9))
        with pytest.raises(ValueError, match="file declares"):
            read_idx(working_directory / "file")


def test_corrupt_file_raises_or_preserves_size(rng, working_directory):
    original_bytes = encode_idx(rng.integers(255, size=(4, 3), dtype="u1"))
    for trial_index in range(600):
        corrupt_bytes = bytearray(
            gzip.compress(original_bytes) if trial_index % 2 else original_bytes
        )
        corrupt_bytes[rng.integers(len(corrupt_bytes))] = rng.integers(256)
        (working_directory / "file").write_bytes(
            corrupt_bytes[: None if trial_index % 3 else rng.integers(len(corrupt_bytes))]
        )
        try:
            assert read_idx(working_directory / "file").size == 12
        except ValueError as error:
            assert "file" in str(error)


@pytest.fixture
def mirror(working_directory, monkeypatch):
    """A small MNIST mirror, served from a local directory."""
    (directory := working_directory / "served").mkdir()
    arrays = [
        np.ones((6, 2, 2), "u1"),
        np.arange(6, dtype="u1"),
        np.ones((3, 2, 2), "u1"),
        np.ones(3, "u1"),
    ]
    gzip_payloads = [gzip.compress(encode_idx(array)) for array in arrays]
    for file_name, payload in zip(download._FILE_NAMES, gzip_payloads, strict=True):
        (directory / file_name).write_bytes(payload)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        base_url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setitem(download.MIRRORS, "mnist", (base_url + "missing/", base_url))
        monkeypatch.setitem(
            download.CHECKSUMS,
            "mnist",
            [hashlib.md5(payload).hexdigest() for payload in gzip_payloads],
        )
        monkeypatch.setenv("FX_CACHE", str(working_directory / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield directory
        server.shutdown()


def test_download_is_cached(mirror):
    assert fx.read("mnist").collect().labels.tolist() == list(range(6))
    for served_path in mirror.iterdir():
        served_path.unlink()
    assert (
        fx.read("mnist", split="all").collect().ids["split"].tolist()
        == ["train"] * 6 + ["test"] * 3
    )


@pytest.mark.parametrize(
    "corrupt_content", [lambda _: b"<html>Sign in</html>", lambda content: content[:20]]
)
def test_corrupt_download_is_not_cached(corrupt_content, mirror, working_directory):
    served_path = mirror / download._FILE_NAMES[0]
    served_path.write_bytes(corrupt_content(served_path.read_bytes()))
    with pytest.raises(ConnectionError, match=r"wrong checksum.*cache.mnist manually"):
        fx.read("mnist")
    assert not list(working_directory.glob("cache/*/*"))


def test_unwritable_cache_is_skipped(mirror, working_directory):
    (working_directory / "cache").write_text("a file, in which no directory can be made")
    assert fx.read("mnist").collect().labels.tolist() == list(range(6))

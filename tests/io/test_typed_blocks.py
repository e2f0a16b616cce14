"""Chunks that are parsed as numbers give the results of streaming the file as text."""

import gzip
import warnings
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import csv

import fx
from fx.io.tables import crlf, formats, table, text

EDITS = {
    "none": {},
    "marker": {150: "NA,007,k,1"},
    "padding": {150: " 1.5 ,007,k, "},
    "currency": {150: "$1.50,007,k,1"},
    "word": {150: "many,007,k,1"},
    "not finite": {150: "nan,007,k,-inf"},
    "empty rows": {150: "", 151: ",,,", 152: " "},
    "ragged row": {150: "1.5,007"},
    "quotes": {150: '"1.5","007","k",""'},
    "line breaks": dict.fromkeys(range(100, 200), '1.5,007,"a\n\nb",2'),
    "last cell open": {150: '1.5,007,k,"2' + "\n" * 600 + '"'},
    "byte order marks": dict.fromkeys(range(150, 200), "\ufeff1.5,007,k,2"),
    "footnote": {300: "Source: census"},
    "padded footnote": {300: ",,,", 301: "Source: census,,,"},
    "total": {300: "45000,,Total,600"},
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, working_directory):
    monkeypatch.setattr(formats, "CPU_BATCH_NUMEL", 0)
    monkeypatch.setattr(table, "SAMPLE_ROWS", 50)
    monkeypatch.setattr(text._BodyReader, "_get_block_size", lambda self: 256)
    monkeypatch.setattr(text._BodyReader, "_get_batch_count", lambda self, size: 2)


def write_table(edits, has_decimal_commas=False, newline="\n"):
    lines = {row: f"{row + 0.5},00{row % 3},k,2" for row in range(300)} | edits
    content = "\n".join(["x,code,kind,y", *lines.values(), ""])
    with Path("a.csv").open("w", encoding="utf-8", newline=newline) as file:
        file.write(content.translate(str.maketrans(",.", ";,")) if has_decimal_commas else content)


def read_outcome():
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        try:
            batch = fx.read("a.csv").collect()
        except fx.FxError as error:
            return str(error)
    return list(batch.numbers), batch.values.to_csv(), {str(record.message) for record in records}


@pytest.mark.parametrize(("has_decimal_commas", "newline"), [(False, "\n"), (True, "\r\n")])
@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("min_kernel_bytes", [0, 1 << 30])
def test_chunks_match_streamed_text(
    min_kernel_bytes, name, has_decimal_commas, newline, monkeypatch
):
    monkeypatch.setattr(text, "_MIN_KERNEL_BYTES", min_kernel_bytes)
    write_table(EDITS[name], has_decimal_commas, newline)
    actual = read_outcome()
    monkeypatch.setattr(text._BodyReader, "_iter_chunks", lambda self: ())
    assert actual == read_outcome()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("route", ["eager", "chunks", "gzip", "footnote"])
def test_quoted_crlf_is_kept_at_every_offset(route, encoding, monkeypatch):
    if route in ("eager", "footnote"):
        monkeypatch.setattr(formats, "CPU_BATCH_NUMEL", 1 << 20)
    expected = "é" + "\r\n" * 4 + "\r\r\nab"
    row = f'1.5,"{expected}",2\r\n'
    assert len(row.encode()) % 2  # so that the boundaries of 256-byte blocks reach every offset
    content = ("x,note,y\r\n" + row * 300 + "Source: a" * (route == "footnote")).encode(encoding)
    path = Path("a.csv.gz" if route == "gzip" else "a.csv")
    path.write_bytes(gzip.compress(content) if route == "gzip" else content)
    with warnings.catch_warnings(action="ignore"):
        batch = fx.read(path, encoding=encoding).collect()
    assert batch.values.note.tolist() == [expected] * 300


@pytest.mark.parametrize("newline", ["\r\n", "\n", "\r"])
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_batches_end_with_arrows_blocks(name, newline):
    """Seeded splits depend on the boundaries of batches."""
    row = "1.5,2".ljust(9 - len(newline), "5") + newline
    content = (f"x,y{newline}" + row * 1000).encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    with csv.open_csv(pa.py_buffer(content), csv.ReadOptions(block_size=256)) as reader:
        expected = [sum(pair) for pair in batched(map(len, reader), 2)]
    assert [len(batch) for batch in fx.read(name)] == expected


def test_large_file_is_parsed_by_the_kernel(monkeypatch):
    monkeypatch.setattr(text, "_MIN_KERNEL_BYTES", 0)
    write_table({})
    [file] = table.Table.from_paths([Path("a.csv")]).files
    blocks = file.read_typed([0, 3], ".")
    assert {block.matrix is not None for block in blocks} == {True}


def test_kernel_skips_the_byte_order_mark(monkeypatch):
    monkeypatch.setattr(text, "_MIN_KERNEL_BYTES", 0)
    Path("a.csv").write_text("k,1.5\n" * 100, encoding="utf-8-sig")
    assert set(fx.read("a.csv", header=False).collect().values.column1) == {"k"}


def test_exit_handler_stops_a_suspended_stream():
    Path("a.csv.gz").write_bytes(gzip.compress(b"x,y\n" + b"1.5,2\n" * 1000))
    options = csv.ReadOptions(block_size=256), csv.ParseOptions(), csv.ConvertOptions()
    batches = crlf.stream_batches(pa.input_stream("a.csv.gz"), options)
    next(batches)
    crlf._close_generators()
    assert next(batches, None) is None


def test_only_the_failing_chunk_is_text():
    write_table(EDITS["marker"])
    [file] = table.Table.from_paths([Path("a.csv")]).files
    blocks = file.read_typed([0, 3], ".")
    [text_block] = [block for block in blocks if block.columns[0].type == pa.string()]
    assert 152 in text_block.row_numbers


def test_codes_keep_their_leading_zeros():
    write_table(EDITS["marker"])
    expected = pd.read_csv("a.csv", dtype={"code": str})
    actual = fx.read("a.csv").collect().values
    assert actual.code.tolist() == expected.code.tolist()
    np.testing.assert_array_equal(actual.x, expected.x)

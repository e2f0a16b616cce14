"""The Numba parser gives Python's floats, or declines the rows."""

import numpy as np
import pyarrow as pa
import pytest

from fx.io.tables.csv_kernels import parse_rows


def parse_text(content, column_count, numeric_indices, decimal="."):
    return parse_rows(pa.py_buffer(content.encode()), ";", column_count, numeric_indices, decimal)


@pytest.mark.parametrize("decimal", ".,")
def test_numbers_are_correctly_rounded(decimal, rng):
    cells = ["-0", "-0.0", "5.", ".5", "+1", "1e-7", "-inf", "1e400", "0." + "0" * 30 + "1"]
    cells += [str(number + offset) for number in (2**53, 2**63, 2**64) for offset in (-1, 0, 1)]
    for length in rng.integers(1, 24, 10_000):
        digits, point = "".join(map(str, rng.integers(10, size=length))), rng.integers(length + 1)
        cells.append("-" * rng.integers(2) + f"{digits[:point]}.{digits[point:]}")
    block = parse_text("\n".join([*cells, ""]).replace(".", decimal), 1, [0], decimal)
    expected = np.array([*map(float, cells)])
    np.testing.assert_array_equal(block.matrix[0].view(np.int64), expected.view(np.int64))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_is_unchanged_and_empty_cells_are_null(newline):
    block = parse_text("007;1;é;\n;;-;2e1\n1.50;3;;4\n".replace("\n", newline), 4, [1, 3])
    expected = [["007", None, "1.50"], [1, None, 3], ["é", "-", None], [None, 20, 4]]
    assert [column.to_pylist() for column in block.columns] == expected


@pytest.mark.parametrize(
    "row",
    ['1;"a"\n', "1\n", "1;a;b\n", "\n", "1;a", "1;a\r2;b\n", "1\r;a\n"]
    + [f"{cell};a\n" for cell in ("-", ".", "1.2.3", "1,5", "1-", "--1", "1 2", "nan", "NA")],
)
def test_irregular_row_is_declined(row):
    assert parse_text("1.25;a\n" + row, 2, [0]) is None

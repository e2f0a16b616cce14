"""A Numba parser for CSV rows without quotes, which writes numbers directly into a matrix.

It converts only decimals whose digits are an exact float64, so that one division rounds them
correctly. It defers all other cells to Arrow, as strings.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from fx.core.schema import DecimalSeparator
from fx.io.tables.blocks import Block
from fx.io.tables.cells import parse_plain_numbers
from fx.runtime.jit import compile_kernel

_LF, _CR, _QUOTE, _MINUS, _ZERO = b'\n\r"-0'
_MAX_DIGITS = 18  # More could overflow int64.
_MAX_MANTISSA = 2**53
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(_MAX_DIGITS + 1)])


def parse_rows(
    content: pa.Buffer,
    separator: str,
    column_count: int,
    numeric_indices: Sequence[int],
    decimal: DecimalSeparator,
) -> Block | None:
    """Return the rows, numbered from 0, with the columns `numeric_indices` as float64.

    Return None for a quote, a ragged row, an invalid number, or a row without a final LF or CRLF.
    """
    data = np.frombuffer(content, np.uint8)
    if not len(data) or data[-1] != _LF:
        return None
    row_count, numeric_count = _count_lines(data), len(numeric_indices)
    if (cell_count := row_count * column_count) > len(data):
        return None
    text_indices = sorted({*range(column_count)} - {*numeric_indices})
    ranks = np.argsort([*numeric_indices, *text_indices])  # numeric columns first
    matrix, has_nulls = np.empty((numeric_count, row_count)), np.zeros(numeric_count, bool)
    offsets, targets = np.empty(cell_count + 1, np.int32), np.empty(cell_count, np.int32)
    text = np.empty_like(data)
    outputs = (matrix, has_nulls, text, offsets, targets)
    if (deferred_count := _parse_cells(data, ord(separator), ord(decimal), ranks, *outputs)) < 0:
        return None
    strings = pa.StringArray.from_buffers(deferred_count, *map(pa.py_buffer, (offsets, text)))
    targets = targets[:deferred_count]
    if (is_numeric := targets < matrix.size).any():
        if (numbers := parse_plain_numbers([strings.filter(is_numeric)], [decimal])) is None:
            return None
        if np.isnan(values := numbers.to_numpy()).any():  # Below, NaN denotes an empty cell.
            return None
        matrix.put(targets[is_numeric], values)
    text_positions = np.full((len(text_indices), row_count), -1, np.int32)
    text_positions.put(targets[~is_numeric] - matrix.size, np.flatnonzero(~is_numeric))
    columns = [pa.array(row, from_pandas=bool(has_nulls[i])) for i, row in enumerate(matrix)]
    columns += [strings.take(pa.array(row, mask=row < 0)) for row in text_positions]
    return Block([columns[rank] for rank in ranks], 0, matrix=matrix)


@compile_kernel
def _count_lines(data: np.ndarray) -> int:
    line_count = 0
    for index in range(len(data)):
        line_count += data[index] == _LF
    return line_count


@partial(compile_kernel, fastmath=False)
def _parse_cells(
    data: np.ndarray,
    separator: int,
    decimal: int,
    ranks: np.ndarray,
    matrix: np.ndarray,
    has_nulls: np.ndarray,
    text: np.ndarray,
    offsets: np.ndarray,
    targets: np.ndarray,
) -> int:
    """Fill `matrix`, and return the number of deferred cells, or -1 for an irregular row.

    Deferred cell i is `text[offsets[i] : offsets[i + 1]]`, and `targets[i]` is its flat index in
    an array of shape (`ranks`, rows). Every scan ends at the final LF of `data`. Indices are
    unsigned, which spares Numba's check for negative ones.
    """
    numeric_count, row_count = matrix.shape
    position = deferred_count = text_size = offsets[0] = 0
    for row in range(row_count):
        for column in range(len(ranks)):
            rank, start = ranks[column], position
            is_negative = data[np.uint64(position)] == _MINUS
            position += is_negative
            mantissa, point, first_digit = np.int64(0), -1, position
            while True:
                char = np.int64(data[np.uint64(position)])
                if np.uint64(char - _ZERO) < np.uint64(10):
                    mantissa = 10 * mantissa + char - _ZERO
                elif char == decimal and point < 0:
                    point = position
                else:
                    break
                position += 1
            is_exact = 0 < position - first_digit - (point >= 0) <= _MAX_DIGITS
            while char != separator and char != _LF and char != _CR:
                if char == _QUOTE:
                    return -1
                is_exact, position = False, position + 1
                char = np.int64(data[np.uint64(position)])
            if is_exact and mantissa <= _MAX_MANTISSA and rank < numeric_count:
                scale = _POWERS_OF_TEN[np.uint64(position - point - 1 if point >= 0 else 0)]
                matrix[np.uint64(rank), row] = mantissa / scale * (1 - 2 * is_negative)
            elif position > start:
                for index in range(start, position):
                    text[np.uint64(text_size + index - start)] = data[np.uint64(index)]
                text_size += position - start
                targets[deferred_count] = rank * row_count + row
                deferred_count += 1
                offsets[deferred_count] = text_size
            elif rank < numeric_count:
                matrix[rank, row], has_nulls[rank] = np.nan, True
            if column + 1 < len(ranks):
                if char != separator:
                    return -1
            else:
                position += char == _CR
                if data[np.uint64(position)] != _LF:
                    return -1
            position += 1
    return deferred_count

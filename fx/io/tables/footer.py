"""Removal of footer rows: those in `skip_footer`, footnotes, and a row of totals."""

import math
import re
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from fx.exceptions import FxError
from fx.formatting import pluralize, truncate_text
from fx.io.options import ReadOptions
from fx.io.tables import cells
from fx.io.tables.blocks import Block, Partition, Row, RowNumbers

_FOOTNOTE_PATTERN = re.compile(r":\s|^[^\w\s]|^_")  # such as "Source: census" or "* provisional"
_TOTAL_PATTERN = re.compile(r"(?i)\b(totals?|sum|summe|(ins)?gesamt)\b")
_MAX_P_VALUE = 1e-3
_SUM_TOLERANCE = 2e-3  # Spreadsheets sum exact values but export rounded ones.
_MAX_COLUMN_COUNT = 50
_WINDOW_ROWS = 100
_warn = partial(warnings.warn, stacklevel=1)


def drop_footer(path: Path, options: ReadOptions, partition: Partition) -> Iterator[Block]:
    """Yield the blocks without their footer. A ragged row above the footer is an error."""
    tail: deque[tuple[Block, RowNumbers]] = deque()  # with the non-empty rows' numbers
    window_size = _WINDOW_ROWS + (options.skip_footer or 0)
    for block in partition():
        tail.append((block, block.find_nonempty_rows()))
        while sum(len(numbers) for _, numbers in tail) - len(tail[0][1]) > window_size:
            yield _require_regular_rows(path, tail.popleft()[0])
    tail_rows = [(block, int(row)) for block, numbers in tail for row in numbers[-window_size:]]
    n_rows = options.skip_footer
    end = max(0, len(tail_rows) - (_count_footnotes(path, tail_rows) if n_rows is None else n_rows))
    stop = tail_rows[end][1] if end < len(tail_rows) else sys.maxsize
    if end and not options.keep_totals and not tail_rows[end - 1][0].ragged_cells:
        block, row = tail_rows[end - 1]
        label = _get_cells(block, row, 1)[0]
        if _is_total_row(block, row, label, partition):
            stop = row
            _warn(f"{path}, row {row} holds totals: left out, unless --keep-totals is given")
        elif _TOTAL_PATTERN.fullmatch(label):
            _warn(f"{path} ends in {label!r}, which is no sum: kept, unless --skip-footer is given")
    for block, _ in tail:
        if block.first_row < stop:
            yield _require_regular_rows(path, block.slice_rows(0, stop))


def _require_regular_rows(path: Path, block: Block) -> Block:
    if not block.ragged_cells:
        return block
    raise FxError(
        f"{path}, row {block.first_row} has {len(block.ragged_cells)} cells where the table has "
        f"{len(block.columns)}: {block.columns[0][0].as_py()[:60]!r}. "
        "If it is below the table, pass --skip-footer"
    )


def _get_cells(block: Block, row: int, column_count: int | None = None) -> Row:
    columns = (c.slice(row - block.first_row, 1) for c in block.columns[:column_count])
    scalars = (column.cast(pa.string()).view(pa.binary())[0] for column in columns)
    return [(scalar.as_py() or b"").decode(errors="replace").strip() for scalar in scalars]


def _count_footnotes(path: Path, last_rows: list[tuple[Block, int]]) -> int:
    """Count the trailing rows that have no numbers and do not resemble data rows."""
    row_count = 0
    for index in range(len(last_rows) - 1, 0, -1):
        block, row_number = last_rows[index]
        first_cell, *other_cells = row_cells = block.ragged_cells or _get_cells(block, row_number)
        is_full_row = any(other_cells) and not block.ragged_cells
        if len(block.columns) < 2 or is_full_row or any(map(cells.is_number, row_cells)):
            break
        data_row = _get_cells(*last_rows[0])
        is_mismatch = cells.is_number(data_row[0]) and not cells.is_na_value(first_cell)
        follows_blank = row_number > last_rows[index - 1][1] + 1
        is_footnote = follows_blank or is_mismatch or _FOOTNOTE_PATTERN.search(first_cell)
        if block.ragged_cells or (is_footnote and any(map(cells.is_number, data_row))):
            row_count = len(last_rows) - index
            prefix = f"{path}, row {row_number} ({truncate_text(first_cell)!r}) starts"
    if row_count:
        _warn(f"{prefix} {pluralize(row_count, 'row')} of notes: left out, unless --skip-footer 0")
    return row_count


def _is_total_row(block: Block, row: int, label: str, partition: Partition) -> bool:
    """Return whether row number `row` is the sum of the rows above it, whatever its `label`."""
    is_labeled = bool(_TOTAL_PATTERN.search(label))
    head = replace(block, columns=block.columns[:_MAX_COLUMN_COUNT])
    columns, last_row = head.slice_rows(row - _WINDOW_ROWS, row + 1).columns, _get_cells(head, row)
    window = {i: _parse_numbers(c) for i, c in enumerate(columns) if cells.is_number(last_row[i])}
    totals = {index: numbers[-1] for index, numbers in window.items() if abs(numbers[-1]) > 0}
    # Sum the whole file only if the row exceeds the preceding rows, as a total would.
    large_count = sum(not (abs(window[i]) > abs(total)).any() for i, total in totals.items())
    if not is_labeled and 3 * large_count < max(len(totals), 1):
        return False
    sums, term_counts = dict.fromkeys(totals, 0.0), dict.fromkeys(totals, 0)
    for data_block in partition():
        columns = data_block.slice_rows(0, row).columns
        for index in totals:
            numbers = np.nan_to_num(_parse_numbers(columns[index]))
            sums[index] += numbers.sum()
            term_counts[index] += int(np.count_nonzero(numbers))
    errors = {i: abs(sums[i] / total - 1) for i, total in totals.items() if term_counts[i] > 1}
    sum_indices = [index for index, error in errors.items() if error <= _SUM_TOLERANCE]
    if is_labeled or not sum_indices or 2 * len(sum_indices) < len(totals):
        return is_labeled and bool(sum_indices)
    # In a series that doubles, the row before is about the sum of those above it too.
    pairs = [(sums[index], window[index][-2]) for index in sum_indices if len(window[index]) > 3]
    if pairs and all(abs(total - 2 * term) <= 0.02 * abs(term) for total, term in pairs):
        return False
    # Small integers match by chance: a sum of n has a probability of about 1/n.
    p_values = (max(errors[i], 1e-6 if totals[i] % 1 else 1 / abs(totals[i])) for i in sum_indices)
    min_terms = 4 if len(totals) < len(block.columns) else 8
    is_exact = len(sum_indices) > 1 or errors[sum_indices[0]] < 1e-6
    has_terms = sum(term_counts[index] for index in sum_indices) >= min_terms
    return is_exact and has_terms and math.prod(p_values) <= _MAX_P_VALUE


def _parse_numbers(column: pa.Array) -> np.ndarray:
    if not cells.is_text(column):
        return column.to_numpy(zero_copy_only=False)
    may_be_plain = len(column) and not cells.has_char(column, ",")
    if may_be_plain and (plain_numbers := cells.parse_plain_numbers([column], ["."])) is not None:
        return plain_numbers.to_numpy()
    numbers, _ = cells.parse_numbers(column, cells.infer_separator(column[-_WINDOW_ROWS:]) or ".")
    return numbers.to_numpy(zero_copy_only=False)

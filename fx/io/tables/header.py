"""Detection of a table's header and column names in a grid of strings, below any title rows."""

import re
from collections import Counter
from itertools import filterfalse, islice, pairwise
from pathlib import Path

import pyarrow as pa

from fx.core.schema import YEAR_VALUES
from fx.exceptions import FxError
from fx.io.options import ReadOptions
from fx.io.tables.blocks import Row
from fx.io.tables.cells import FLAGGED_NUMBER, is_na_value, is_number, unescape_formulas

_PLAIN_NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_LONG_AXIS_LENGTH = 10  # This many sorted numbers are no coincidence; for four, the chance is 1/24.
_SHORT_AXIS_LENGTH = 4
_LARGE_SAMPLE_ROW_COUNT = 20  # Above this, a single repeat of a name may be a coincidence.


def count_nonempty(row: Row) -> int:
    return sum(map(bool, map(str.strip, row)))


def get_modal_length(rows: list[Row]) -> tuple[int, float]:
    """Return the most common length of the non-empty `rows`, and the fraction that have it."""
    counts = Counter(len(row) for row in rows if count_nonempty(row))
    length = max(counts, key=lambda length: (counts[length], length), default=0)
    return length, counts[length] / max(counts.total(), 1)


def find_header(rows: list[Row], path: Path, options: ReadOptions) -> tuple[Row, int, str]:
    """Return the column names, the index of the first data row in `rows`, and a summary clause."""
    has_header = options.header
    length, _ = get_modal_length(rows)
    row_indices = [index for index, row in enumerate(rows) if count_nonempty(row)]
    if not row_indices:
        raise FxError(f"{path} is empty")
    sample = [rows[i] for i in row_indices[len(row_indices) // 2 :] if len(rows[i]) == length]
    reversed_columns = ((row[i] for row in reversed(sample)) for i in range(length))
    columns = [[*islice(filterfalse(is_na_value, cells), 20)] for cells in reversed_columns]
    used_indices = [i for i in range(length) if columns[i]]
    numeric_indices = [i for i, c in enumerate(columns) if 2 * sum(map(is_number, c)) > len(c)]

    def get_row(index: int) -> Row:
        return (rows[index] + [""] * length)[:length]

    def count_words(index: int) -> int:
        row = get_row(index)
        return sum(not is_na_value(row[i]) and not is_number(row[i]) for i in numeric_indices)

    def is_title(index: int, next_index: int) -> bool:
        row = get_row(index)
        if row[0].startswith(("#", "sep=")) and len(rows[index]) != length:
            return True
        if has_header is False and len(rows[index]) == length:
            return False
        is_automatic = not options.header_rows
        precedes_header = is_automatic and 2 * count_words(next_index) > len(numeric_indices) > 0
        if count_nonempty(rows[index][length:]):
            return count_words(next_index) > 0
        blank_count = sum(not row[i].strip() for i in used_indices)
        is_sparse = 2 * blank_count > len(used_indices) > 2 and is_automatic
        is_note = is_sparse or (count_nonempty(row) == 1 and bool(row[used_indices[0]].strip()))
        return blank_count > 0 and (precedes_header or (is_note and not any(map(is_number, row))))

    start = next((i for i, j in pairwise(row_indices) if not is_title(i, j)), row_indices[-1])
    first_row, body = get_row(start), [get_row(index) for index in row_indices if index > start]
    # One non-numeric cell among many numeric ones may be a typo in a data row.
    if has_header is None and count_words(start) <= (len(numeric_indices) > 3):
        option_names = {options.target, options.text, *options.id}
        option_names |= {*options.categorical, *options.drop}
        is_index = numeric_indices == [0] and not first_row[0].strip()  # pandas' unnamed index
        if any(cell in option_names for cell in first_row):
            has_header = True
        elif not numeric_indices or is_index:  # A column name does not recur in its column.
            names, *tail = ([cell.strip().casefold() for cell in row] for row in (first_row, *body))
            repeat_count = sum(names[i] == row[i] for row in tail for i in used_indices)
            is_ambiguous = repeat_count == 1 and len(body) > _LARGE_SAMPLE_ROW_COUNT
            has_header = None if is_ambiguous else not repeat_count
        else:
            axis_columns = [i for i in numeric_indices if is_number(first_row[i])]
            has_header = _is_numeric_header(first_row, body, axis_columns)
        if has_header is None:
            raise FxError(
                f"{path}, row {start + 1} may be data or the columns' names: say which with "
                "--header or --no-header"
            )
    row_number = options.skip_rows + start + 1
    if has_header is False:
        summary = ", which has no header" + f" and starts in row {row_number}" * (row_number > 1)
        return [f"column{i + 1}" for i in range(length)], start, summary
    if len(rows[start]) == length - 1 and length - 1 in used_indices:  # R omits the index's name
        first_row = ["", *rows[start]]
    header_row_count = options.header_rows or 1
    if options.header_rows is None and len(body) > 1 and count_nonempty(get_row(start + 1)):
        na_values = set(map(str, options.missing or ()))
        is_header = _is_second_header(first_row, body[0], body[1:], numeric_indices, na_values)
        if is_header is None and options.header is None:
            raise FxError(
                f"{path}, row {start + 2} may be data or a second row of the header: "
                "specify --header-rows 1 or --header-rows 2"
            )
        header_row_count += bool(is_header)
    stop = min(start + header_row_count, len(rows))
    names = _join_names([first_row, *map(get_row, range(start + 1, stop))])
    summary = f", with the header in row {row_number}"
    if header_row_count > 1:
        summary = f", with the header in rows {row_number} to {row_number + header_row_count - 1}"
    return unescape_formulas(pa.array(names)).to_pylist(), start + header_row_count, summary


def _join_names(header_rows: list[Row]) -> list[str]:
    """Name each column from the first row, appending later rows to blank or duplicate names."""
    names, counts, heading = [], Counter(header_rows[0]), ""
    for index, (top_cell, *subcells) in enumerate(zip(*header_rows, strict=True)):
        if top_cell.strip() or not count_nonempty(subcells):  # Otherwise it is a merged cell.
            heading = top_cell
        spans_next = not "".join(header_rows[0][index + 1 : index + 2] or "x").strip()
        is_unique = top_cell.strip() and counts[top_cell] == 1 and not spans_next
        name = top_cell if is_unique else " ".join([heading, *subcells])
        names.append(" ".join(name.split()) or f"column{index + 1}")
    return names


def _is_second_header(
    header: Row, row: Row, body: list[Row], indices: list[int], na_values: set[str]
) -> bool | None:
    """Return whether `row`, below `header`, holds units or survey captions; None if ambiguous."""
    if any(is_number(cell) or re.match(FLAGGED_NUMBER, cell) for cell in row):
        is_axis = _is_long_axis(header, indices) and _is_long_axis(row, indices)
        is_only_axis = is_axis and not any(_is_long_axis(r, indices) for r in body)
        return None if is_only_axis and not _is_in_range(row, body, indices) else False
    columns = [*zip(*body, strict=True)]
    texts = {i: c for i, c in enumerate(row) if not is_na_value(c) and c not in na_values}
    if any(cell in columns[i] for i, cell in texts.items()):
        return False
    if texts.keys() <= set(indices):  # A dash denotes a dimensionless quantity.
        dash_count = sum(row[i].strip() == "-" for i in indices) * (len(indices) < len(row))
        return dash_count > 0 or len(texts) >= min(2, len(indices)) > 0
    categories = [i for i in texts if i not in indices and 4 * len({*columns[i]}) <= len(body)]
    if max(Counter(texts[i] for i in categories).values(), default=0) > 1:
        return True
    is_unseen = len(categories) > 1 and (indices or count_nonempty(header) < len(header))
    return None if is_unseen else False


def _is_numeric_header(row: Row, body: list[Row], indices: list[int]) -> bool | None:
    """Return whether a numeric `row` is a header, such as years or wavelengths; None if unsure."""
    numbers, differences = _parse_row(row, indices), _diff_row(row, indices)
    if not numbers or not (min(differences, default=1) > 0 or max(differences) < 0):
        return False
    body_numbers = [number for other_row in body for number in _parse_row(other_row, indices)]
    if all(number in YEAR_VALUES for number in numbers):
        return 2 * sum(number in YEAR_VALUES for number in body_numbers) < len(body_numbers)
    if len(numbers) >= _LONG_AXIS_LENGTH:
        return not _are_monotonic(body, indices)
    if any(number % 1 for number in numbers) or min(differences, default=1) < 0:
        return False
    is_range = set(differences) == {1} and numbers[0] in (0, 1)
    is_typical = _is_in_range(row, body, indices)
    if is_typical and _are_monotonic(body, indices):
        return False
    if 2 * sum(x % 1 != 0 for x in body_numbers) > len(body_numbers):  # integers above floats
        return is_range or len(numbers) > 2
    if len(numbers) < 2 or row in body or _are_monotonic(body, indices):
        return False
    if len(numbers) >= _SHORT_AXIS_LENGTH and (is_range or numbers[0] == 0):
        return True if is_range or not is_typical or len(numbers) < count_nonempty(row) else None
    if is_range:  # pandas names columns 0, 1, 2 by default. A row of 1, 2 is more likely data.
        return {(0, 1, 2): True, (1, 2): False}.get(tuple(map(int, numbers)))
    return None if len(numbers) > _SHORT_AXIS_LENGTH else False


def _is_in_range(row: Row, body: list[Row], indices: list[int]) -> bool:
    """Return whether each number in `row` is approximately within the range of its column."""
    for i in indices:
        column = [number for r in body for number in _parse_row(r, [i])]
        low, high = min(column, default=0), max(column, default=0)
        if any(abs(2 * x - low - high) > 2 * (high - low) for x in _parse_row(row, [i])):
            return False
    return True


def _parse_row(row: Row, indices: list[int]) -> list[float]:
    cells = (row[i].strip().replace(",", ".") for i in indices)
    return [float(cell) for cell in cells if _PLAIN_NUMBER_PATTERN.fullmatch(cell)]


def _diff_row(row: Row, indices: list[int]) -> list[float]:
    return [right - left for left, right in pairwise(_parse_row(row, indices))]


def _is_long_axis(row: Row, indices: list[int]) -> bool:
    """Return whether `row` is a long monotonic sequence. Rounded values may repeat."""
    steps = _diff_row(row, indices)
    is_monotonic = len(steps) >= _LONG_AXIS_LENGTH - 1 and (min(steps) >= 0 or max(steps) <= 0)
    return is_monotonic and 2 * sum(diff != 0 for diff in steps) > len(steps)


def _are_monotonic(rows: list[Row], indices: list[int]) -> bool:
    """Return whether most `rows` are monotonic, as cumulative counts are."""
    row_diffs = [diffs for row in rows[:20] if (diffs := _diff_row(row, indices))]
    return 2 * sum(min(s) > 0 or (len(s) > 1 and max(s) < 0) for s in row_diffs) > len(row_diffs)

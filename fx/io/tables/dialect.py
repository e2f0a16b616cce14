"""Detection of a text file's encoding and separator from its first rows.

`csv.Sniffer` fails on titles, sep= lines and empty rows, and DuckDB's sniffer needs hints for
padded titles and decimal commas. This module picks the separator with the most regular rows.
"""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from fx.exceptions import FxError
from fx.io.options import ReadOptions
from fx.io.tables.blocks import Row, open_stream, private_csv
from fx.io.tables.cells import is_number
from fx.io.tables.header import count_nonempty, get_modal_length

_SNIFF_ROW_COUNT = 200
_TSV_SNIFF_ROW_COUNT = 5000  # In TSV, quotes are often literal, which only later rows may show.
_SINGLE_COLUMN_PATTERN = re.compile(r"[^,\n]+(\n-?\d+(,\d+)?)+")  # a header above decimal commas
_ENCODINGS = ("utf-8", "utf-16", "gb18030", "cp932", *(f"cp{page}" for page in range(1250, 1255)))
_WORD_PATTERN = re.compile(rb"[@-\xff]{3,}|[\x80-\xff]{2}")  # Shorter words (£, m²) are ambiguous.
_MIN_NON_ASCII_WORDS = 20


def is_prose(rows: list[Row], separator: str, as_text: bool) -> bool:
    """Return whether the lines are documents. A table has tabs or a numeric column.

    With `as_text`, the separator also must not be a space or mostly precede one, as in sentences.
    """
    column_count, fraction = get_modal_length(rows)
    sample = [row for row in rows if len(row) == column_count][-20:]
    has_numbers = any(2 * sum(map(is_number, c)) > len(sample) for c in zip(*sample, strict=True))
    if fraction <= 0.5 or not (has_numbers or (separator == "\t" and column_count > 1)):
        return True
    cells = [cell for row in rows for cell in row[1:]]
    precedes_space = 2 * sum(cell.startswith(" ") for cell in cells) >= len(cells)
    return as_text and (separator == " " or (precedes_space and not (separator == "\t" and cells)))


def _get_first_lines(text: str, skip_rows: int) -> list[str]:
    """Return enough lines for the first rows. A quoted cell may span any number of lines."""
    text_prefix = text[: 1 << 18]
    line_count = skip_rows + (_TSV_SNIFF_ROW_COUNT if "\t" in text_prefix else 2 * _SNIFF_ROW_COUNT)
    if text_prefix.count("\n") > line_count and not text_prefix.count('"') % 2:
        text = text_prefix[: text_prefix.rfind("\n") + 1]
    return list(io.StringIO(text, newline=""))[skip_rows:]


def read_sample(path: Path, byte_count: int, encoding: str | None) -> tuple[str, str, bool]:
    """Return the first lines of a text file, its encoding, and whether they are the whole file."""
    with open_stream(path) as stream:
        sample = stream.read(byte_count)
    is_complete = len(sample) < byte_count
    if not is_complete and (end := sample.rfind(b"\n")) > 0:
        sample = sample[: end + 2 if sample[end + 1 : end + 2] == b"\0" else end + 1]
    return *decode_sample(sample, encoding, path), is_complete


def decode_sample(sample: bytes, encoding: str | None, name: object) -> tuple[str, str]:
    """Return the text of `sample` and its encoding, which is detected if it is None."""
    try:
        encoding = codecs.lookup(encoding or _detect_encoding(sample, name)).name
    except LookupError:
        raise FxError(f"--encoding {encoding} is not an encoding that Python knows") from None
    return sample.decode(encoding).removeprefix("\ufeff"), encoding


def _detect_encoding(sample: bytes, name: object) -> str:
    """Run chardet on the distinct non-ASCII words only, because numeric cells mislead it."""
    if sample.isascii() and b"\0" not in sample[:4]:
        return "utf-8"
    import chardet

    lines = islice((line for line in sample.splitlines() if not line.isascii()), 2000)
    words = dict.fromkeys(w for w in _WORD_PATTERN.findall(b" ".join(lines)) if not w.isascii())
    content = sample if b"\0" in sample[:4] else b" ".join(words)
    detection = chardet.detect(content, include_encodings=_ENCODINGS, empty_input_encoding="cp1252")
    encoding = detection["encoding"] and codecs.lookup(detection["encoding"]).name
    if encoding and (encoding.startswith(("utf", "cp1252")) or len(words) >= _MIN_NON_ASCII_WORDS):
        return encoding
    raise FxError(
        f"{name} has too little text to tell its encoding, which is not UTF-8: name it with "
        f"--encoding, such as {encoding or 'utf-16-le'}, or cp1252 for Western European text"
    )


def split_lines(lines: Iterable[str], separator: str, is_quoted: bool = True) -> Iterator[Row]:
    input_lines = map(_normalize_spaces, lines) if separator == " " else lines
    quoting = private_csv.QUOTE_MINIMAL if is_quoted else private_csv.QUOTE_NONE
    csv_options = {"delimiter": separator, "quoting": quoting, "skipinitialspace": separator == " "}
    return private_csv.reader(input_lines, strict=True, **csv_options)


def _normalize_spaces(line: str) -> str:
    """Convert tabs and no-break spaces to spaces, except no-break thousands separators."""
    line = re.sub(r"(?<!\d)\xa0|\xa0(?!\d)", " ", line) if "\xa0" in line else line
    return line.replace("\t", " ").strip()


def _parse_rows(lines: list[str], separator: str, is_quoted: bool) -> tuple[list[Row], str]:
    """Return the first rows in one dialect, and the parser's error message or an empty string."""
    reader = split_lines(lines, separator, is_quoted)
    rows: list[Row] = []
    try:
        rows.extend(islice(reader, _TSV_SNIFF_ROW_COUNT if separator == "\t" else _SNIFF_ROW_COUNT))
    except private_csv.Error as error:
        return rows[:_SNIFF_ROW_COUNT], str(error)
    return rows[:_SNIFF_ROW_COUNT], ""


def choose_separator(
    text: str, is_complete: bool, suffix: str, options: ReadOptions
) -> tuple[str, bool, list[Row]]:
    """Return the separator (" " for any whitespace), whether quoting applies, and first rows."""
    lines, delimiter = _get_first_lines(text, options.skip_rows), options.delimiter
    head, candidates = "".join(lines[:_SNIFF_ROW_COUNT]), []
    for separator in delimiter or [s for s in "\t;,|" if s in head] or "\t":
        for is_quoted in (True, False) if '"' in text else (True,):
            rows, error = _parse_rows(lines, separator, is_quoted)
            is_valid = not error or ("unexpected end" in error and not is_complete)
            column_count, fraction = get_modal_length(rows)
            has_header = sum(count_nonempty(row) > 1 for row in rows[:1])
            # Rank by: several cells in most rows; no parse error; regular row length; quoting;
            # several cells in the first row.
            is_tabular = column_count > 1 and fraction > 0.5
            rank = (is_tabular, is_valid, round(fraction, 1), is_quoted, fraction, has_header)
            candidates.append((rank, separator, is_quoted, rows))
    (is_tabular, *_), separator, is_quoted, rows = max(candidates, key=lambda c: c[0])
    if not delimiter and not is_tabular:  # A single column: choose an unused separator.
        separator = next(s for s in "\t;|\x1f" if s not in head)
        rows = _parse_rows(lines, separator, is_quoted)[0]
    comma_rows = filter(count_nonempty, rows) if not delimiter and separator == "," else ()
    if _SINGLE_COLUMN_PATTERN.fullmatch("\n".join(map(",".join, comma_rows))):
        return ";", True, _parse_rows(lines, ";", True)[0]
    has_spaces = not delimiter and " " in head.replace("\t", " ")
    if delimiter == " " or (has_spaces and _is_space_separated(lines, rows, separator, suffix)):
        rows = _parse_rows(lines, " ", True)[0]
        if rows and rows[0][:1] == ["#"] and len(rows[0]) == get_modal_length(rows)[0] + 1:
            rows[0] = rows[0][1:]  # numpy.savetxt's header
        return " ", True, rows
    return separator, is_quoted and (separator != "\t" or '"' in text), rows


def _is_space_separated(lines: list[str], rows: list[Row], separator: str, suffix: str) -> bool:
    """Return whether splitting on whitespace gives a regular table with far more numeric cells."""
    space_rows, error = _parse_rows(lines, " ", True)
    column_count, fraction = get_modal_length(space_rows)
    if error or column_count < 2 or fraction < min(0.9, 1 - 1.5 / len(space_rows)):
        return False
    space_score = sum(is_number(cell) for row in space_rows[-10:] for cell in row)
    other_score = sum(is_number(cell) for row in rows[-10:] for cell in row)
    cell_count = sum(map(len, space_rows[-10:]))
    # These suffixes imply another separator, so one column of values like "5 mg" is more likely.
    is_delimited = suffix in (".csv", ".tsv")
    if 3 * space_score < cell_count or (is_delimited and 2 * space_score <= cell_count):
        return False
    # Tabs that are used for alignment are sometimes repeated.
    has_extra_tabs = separator == "\t" and max(map(len, rows)) > column_count
    is_aligned = has_extra_tabs and space_score == other_score
    return space_score > 2 * other_score or (is_aligned and fraction > get_modal_length(rows)[1])

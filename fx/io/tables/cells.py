"""Parsing of cell strings: missing values, dates, formatted numbers and their decimal separator."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fx.core.schema import DecimalSeparator
from fx.exceptions import FxError

NA_VALUES = (
    *("", "na", "n/a", "n.a.", "nan", "-nan", "null", "none", "<na>", "nat", "missing", r"\n"),
    *("-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", ".", ":", ".."),
    *("#n/a", "#div/0!", "#value!", "#num!"),
)
"""Markers of a missing value in numeric columns."""

NA_CATEGORIES = ("", "na", "n/a", "n.a.", "nan", "null", "<na>", "nat", "#n/a", r"\n")
"""Markers of a missing value in categorical columns, where "None", "-" and "?" may be valid."""

NA_LABELS = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null")
FORMULA_PATTERN = r"^'*[=+\-@\t\r]"
"""Strings that a spreadsheet would evaluate. They are escaped with a leading apostrophe."""

_SPACE_PATTERN = "[ \xa0\u202f\u2009'\u2019]"  # with no-break and thin spaces, and apostrophes
_CURRENCIES = "$€£¥"
_UNIT_SYMBOLS = f"{_CURRENCIES}%"
_FLAG_PATTERN = r"(\s+[a-z]{1,3}|\s*[*†]+)\s*$"
FLAGGED_NUMBER = rf"^\s*(([+-]?[\d.,]*\d|:){_FLAG_PATTERN}|[<>≤≥~]\s*[\d.,]+\s*$)"
"""A number with a statistical office's flag, as `104 p`, or at a limit of detection, as `<5`."""

_NON_NUMERIC_LETTER = "(?i)[a-dghj-mo-su-xz]"  # in neither an exponent nor "infinity"
_PLAIN_NUMBER_PATTERN = re.compile(rb"-?\d[\d.,eE+-]*")


def _build_number_pattern(decimal: DecimalSeparator) -> str:
    separator = f"(,|{_SPACE_PATTERN})" if decimal == "." else rf"(\.|{_SPACE_PATTERN})"
    integer = rf"(\d+|[1-9]\d{{0,2}}({separator}\d{{2,3}})*{separator}\d{{3}})"
    mantissa = rf"({integer}([{decimal}]\d*)?|[{decimal}]\d+)"
    return rf"^[+-]?{mantissa}([eE][+-]?\d+)?$|^[+-]?(?i:inf|infinity)$"


_NUMBER_PATTERNS = {decimal: _build_number_pattern(decimal) for decimal in (".", ",")}
_ANY_NUMBER_PATTERN = re.compile("|".join(_NUMBER_PATTERNS.values()))
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(st|nd|rd|th)?"
DATE_PATTERN = (
    r"(?i)^([a-z]{3,9},? )?(\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/.] ?\d{1,2}[-/.] ?(\d\d){1,2}"
    rf"|{_DAY}\.?[- ]{_MONTH},?[- ]\d{{2,4}}|{_MONTH} {_DAY},? \d{{4}})([ T,]+\d{{1,2}}:\d\d.*)?$"
)


def is_na_value(cell: str) -> bool:
    return cell.strip().casefold() in NA_VALUES


def is_number(cell: str) -> bool:
    stripped_cell = cell.strip(f" {_UNIT_SYMBOLS}()").replace("−", "-").removesuffix("-")
    return _ANY_NUMBER_PATTERN.match(stripped_cell) is not None


def drop_flags(column: pa.Array) -> pa.Array:
    """Strip flags: `104 p` and `104*` become 104, and `: z` becomes a missing value."""
    pattern = rf"^\s*([+-]?[\d.,]+|:){_FLAG_PATTERN}"
    return _replace_regex(column, pattern, r"\1") if is_text(column) else column


def is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def normalize_text_type(dtype: pa.DataType) -> pa.DataType:
    """Return `pa.string()` for the text layouts of pandas 3 and polars, and otherwise `dtype`."""
    return pa.string() if dtype in (pa.large_string(), pa.string_view()) else dtype


def is_empty(column: pa.Array) -> bool:
    return column.null_count == len(column)


def has_char(cells: pa.Array, char: str) -> bool:
    """Return whether any of `cells` contains the ASCII `char`, mostly without a pass over each."""
    if char.encode() not in bytes(pa.concat_arrays([cells]).buffers()[2] or b""):
        return False
    # A null cell may have bytes too.
    return any(pc.match_substring(sample, char).true_count for sample in (cells[:100], cells))


def nullify_na_values(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(NA_VALUES)), None, cells)


def _strip_symbols(cells: pa.Array) -> pa.Array:
    """Remove currency and percent signs, and normalize negative numbers to a leading minus."""
    cells = pc.utf8_trim(cells, f"{_UNIT_SYMBOLS} \t\n\r\f\N{NO-BREAK SPACE}")
    cells = _replace_regex(cells, rf"[\s\x{{a0}}]*[{_UNIT_SYMBOLS}][\s\x{{a0}}]*", "")
    return _replace_regex(cells, r"^\((.*)\)$|^−(.*)$|^([\d.,]+)-$", r"-\1\2\3")


def _replace_regex(cells: pa.Array, pattern: str, replacement: str) -> pa.Array:
    """Replace `pattern`, testing for a match first: that is faster, and most columns have none."""
    if not pc.match_substring_regex(cells, pattern).true_count:
        return cells
    return pc.replace_substring_regex(cells, pattern, replacement)


def _normalize_decimal(cells: pa.Array, decimal: DecimalSeparator) -> pa.Array:
    if decimal == ".":
        return cells
    # Concatenation copies a slice's own bytes, out of the buffer of its whole column.
    validity, offsets, raw_bytes = pa.concat_arrays([cells]).buffers()
    # The comma and the point differ in one bit. Unlike `bytes.translate`, NumPy releases the GIL.
    codes, bit = np.frombuffer(raw_bytes or b"", np.uint8), np.uint8(ord(",") ^ ord("."))
    new_bytes = pa.py_buffer(codes ^ (((codes | bit) == ord(".")).view(np.uint8) * bit))
    return pa.Array.from_buffers(cells.type, len(cells), [validity, offsets, new_bytes])


def parse_plain_numbers(
    columns: list[pa.Array], decimals: list[DecimalSeparator]
) -> pa.ChunkedArray | None:
    """Cast the concatenated string `columns` to float64; return None if any cell fails."""
    cells = list(map(_normalize_decimal, columns, decimals))
    with suppress(pa.ArrowInvalid):
        if len(cells[0]) > 500:  # Fail early: Arrow formats an error for every invalid cell.
            pc.cast(pa.chunked_array([column[:16] for column in cells]), pa.float64())
        return pc.cast(pa.chunked_array(cells), pa.float64())
    return None


def parse_numbers(cells: pa.Array, decimal: DecimalSeparator) -> tuple[pa.Array, pa.Array | None]:
    """Return float64 values (null if missing), and a mask of invalid cells or None if all parse."""
    if (plain_numbers := parse_plain_numbers([cells], [decimal])) is None:
        plain_numbers = parse_plain_numbers([cells := nullify_na_values(cells)], [decimal])
    if plain_numbers is not None:
        return plain_numbers.combine_chunks(), None
    dict_array = cells.dictionary_encode()
    numbers = _parse_formatted_numbers(dict_array.dictionary, decimal).take(dict_array.indices)
    is_invalid = pc.and_(cells.is_valid(), numbers.is_null())
    return numbers, is_invalid if is_invalid.true_count else None


def _parse_formatted_numbers(cells: pa.Array, decimal: DecimalSeparator) -> pa.Array:
    """Parse numbers with thousands separators or unit symbols. Other strings become null."""
    if pc.match_substring_regex(cells, _NON_NUMERIC_LETTER).true_count == len(cells):
        return pa.nulls(len(cells), pa.float64())
    texts = _strip_symbols(cells)
    texts = pc.if_else(pc.match_substring_regex(texts, _NUMBER_PATTERNS[decimal]), texts, None)
    digits = pc.replace_substring(_normalize_decimal(texts, decimal), ",", "")
    numbers = pc.cast(_replace_regex(digits, _SPACE_PATTERN, ""), pa.float64())
    return pc.if_else(pc.match_substring(cells, "%"), pc.divide(numbers, 100), numbers)


def parse_any_decimal(cells: pa.Array) -> tuple[pa.Array, int]:
    """Parse `cells` with either decimal separator. Return the values and the invalid count."""
    if len(cells) > 1000 and not is_mostly_numeric(cells):  # Parse each distinct string once.
        dict_array = cells.dictionary_encode()
        if len(dict_array.dictionary) <= 1000:
            texts = nullify_na_values(dict_array.dictionary)
            numbers = parse_any_decimal(texts)[0]
            error_mask = pc.and_(texts.is_valid(), numbers.is_null())
            return numbers.take(dict_array.indices), error_mask.take(dict_array.indices).true_count
    if (numbers := _parse_decimal_commas(cells)) is not None:
        return numbers.combine_chunks(), 0
    point_values, point_errors = parse_numbers(cells, ".")
    if point_errors is None or not has_char(cells, ","):
        return point_values, point_errors.true_count if point_errors is not None else 0
    comma_values, error_mask = parse_numbers(cells, ",")
    error_count = 0 if error_mask is None else pc.and_(error_mask, point_errors).true_count
    return pc.coalesce(comma_values, point_values), error_count


def _parse_decimal_commas(cells: pa.Array) -> pa.ChunkedArray | None:
    """Return the values if all `cells` are plain numbers and a comma cannot mark thousands."""
    head, pattern = cells[:100], r",(\d\d?|\d{4,})$"
    has_decimal_comma = has_char(head, ",") and pc.match_substring_regex(head, pattern).true_count
    return parse_plain_numbers([cells], [","]) if has_decimal_comma else None


def _match_numbers(cells: pa.Array) -> list[pa.Array]:
    """Return masks of the cells that parse with a decimal point, and with a decimal comma."""
    texts = _strip_symbols(nullify_na_values(cells))
    return [pc.match_substring_regex(texts, pattern) for pattern in _NUMBER_PATTERNS.values()]


def is_mostly_numeric(column: pa.Array) -> bool:
    """Return whether most of the first non-missing cells of `column` are numbers."""
    head = column[: 1000 + column.null_count].drop_null()[:1000].view(pa.binary())
    texts = (cell.as_py().decode(errors="replace") for cell in head)
    sample = list(islice((text for text in texts if not is_na_value(text)), 20))
    return 2 * sum(map(is_number, sample)) > len(sample)


def has_currency(cells: pa.Array) -> bool:
    """Return whether `cells` have currency signs; False if the first cell is a plain number."""
    if not is_text(cells) or not len(cells):
        return False
    is_plain = _PLAIN_NUMBER_PATTERN.fullmatch(cells.view(pa.binary())[0].as_py() or b"")
    return not is_plain and pc.match_substring_regex(cells, f"[{_CURRENCIES}]").true_count > 0


def replace_dashes(cells: pa.Array) -> tuple[pa.Array, int]:
    """Replace dashes, the accounting notation for zero, with 0. Also return their count."""
    padding = rf"[\s\x{{a0}}{_CURRENCIES}]*"
    is_dash = pc.match_substring_regex(cells, f"^{padding}[-\N{EN DASH}\N{EM DASH}]+{padding}$")
    return pc.if_else(is_dash, "0", cells), is_dash.true_count


def nullify_values(column: pa.Array, na_values: list[str]) -> pa.Array:
    if is_text(column):
        is_missing = pc.is_in(pc.ascii_trim_whitespace(column), pa.array(na_values))
        return pc.if_else(is_missing, None, column)
    if not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
        return column
    numbers = pc.cast(column, pa.float64(), safe=False)
    return pc.if_else(pc.is_in(numbers, parse_sentinels(na_values)), None, column)


def parse_sentinels(na_values: list[str]) -> pa.Array:
    """Return the `na_values` that are numbers, such as -999."""
    return parse_numbers(pa.array(na_values), ".")[0].drop_null()


def normalize_label(text: str) -> str:
    return normalize("NFC", text.strip())


def cast_to_string(column: pa.Array) -> pa.Array:
    dtype = column.type
    is_opaque = isinstance(dtype, pa.BaseExtensionType) or pa.types.is_fixed_size_binary(dtype)
    if is_opaque or pa.types.is_nested(dtype) or pa.types.is_binary(dtype):
        return pa.array([None if v is None else str(v) for v in column.to_pylist()], pa.string())
    return pc.cast(column, pa.string())


def escape_formulas(cells: pa.Array) -> pa.Array:
    is_numeric = pc.match_substring_regex(cells, _NUMBER_PATTERNS["."])
    is_formula = pc.and_not(pc.match_substring_regex(cells, FORMULA_PATTERN), is_numeric)
    return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)


def unescape_formulas(cells: pa.Array) -> pa.Array:
    if not has_char(cells, "'") or not pc.starts_with(cells, "'").true_count:
        return cells
    return pc.replace_substring_regex(cells, f"^'({FORMULA_PATTERN[1:]})", r"\1")


@dataclass
class DecimalResolver:
    """The decimal separators of one file, whose first rows `get_sample` returns by column name.

    Precedence: `override`; the column's cells; its entry in `priors`, from a model or an earlier
    shard; the file's other columns; the `priors` of any column. Ambiguous values do not
    default to the point.
    """

    get_sample: Callable[[], Mapping[str, pa.Array]]
    has_commas: bool = True  # whether a cell near the start of the file may contain a comma
    has_semicolons: bool = False
    override: DecimalSeparator | None = None
    priors: Mapping[str, DecimalSeparator] = field(default_factory=dict)

    @cached_property
    def is_point_safe(self) -> bool:
        """Whether every cell that parses as a plain number with a decimal point is one."""
        if self.override:
            return self.override == "."
        if self.has_semicolons or "," in self.priors.values():
            return False
        return not self.has_commas or "," not in self._column_separators.values()

    def get_separator(self, name: str) -> DecimalSeparator | None:
        separator = self.override or self._column_separators.get(name) or self.priors.get(name)
        return separator or self._file_separator

    def get_separators(self, names: Iterable[str]) -> dict[str, DecimalSeparator]:
        return {name: separator for name in names if (separator := self.get_separator(name))}

    def resolve_separator(self, name: str, column: pa.Array, source_name: str) -> DecimalSeparator:
        """Return the decimal separator of `column`. Raise if ambiguous values leave it unknown."""
        if self.override or (not self.is_point_safe and self.get_separator(name)):
            return self.get_separator(name) or "."
        pattern = "[,.]" if self.has_semicolons else ","
        if not (mask := pc.match_substring_regex(column, pattern)).true_count:
            return "."
        if separator := self.get_separator(name) or infer_separator(column):
            return separator
        is_ambiguous = pc.and_(mask, pc.and_(*_match_numbers(column)))
        if not is_ambiguous.true_count:
            return "."
        example = column.filter(is_ambiguous)[0].as_py()
        char_name = "comma" if "," in example else "point"
        raise FxError(
            f"{source_name}, column {name!r}: the {char_name} in {example!r} may mark decimals "
            "or thousands. Specify the decimal separator with --decimal , or --decimal ."
        )

    @cached_property
    def _column_separators(self) -> dict[str, DecimalSeparator]:
        columns = {name: c for name, c in self.get_sample().items() if is_mostly_numeric(c)}
        return {name: separator for name, c in columns.items() if (separator := infer_separator(c))}

    @cached_property
    def _file_separator(self) -> DecimalSeparator | None:
        separators = set(self._column_separators.values()) or set(self.priors.values())
        return separators.pop() if len(separators) == 1 else None


def infer_separator(column: pa.Array) -> DecimalSeparator | None:
    """Return the decimal separator that more cells require to parse as numbers, or None."""
    has_point, has_comma = has_char(column, "."), has_char(column, ",")
    if not has_point and not has_comma:
        return None
    if not has_point and _parse_decimal_commas(column[:100]) is not None:
        return ","
    # If only one of the characters occurs, the first 100 cells usually suffice.
    for sample in (column,) if has_point and has_comma else (column[:100], column):
        point_count, comma_count = (mask.true_count for mask in _match_numbers(sample))
        if point_count != comma_count:
            return "." if point_count > comma_count else ","
    return None

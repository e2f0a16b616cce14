"""Parsing of dates in any common spelling, without guessing the order of day and month.

A column has few distinct templates: its strings with every digit replaced by 0. Regular expressions
locate the fields once per template, and NumPy reads the digits of all cells.
"""

import re
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from typing import get_args

import numpy as np
import pyarrow as pa

from fx.core.schema import DateOrder
from fx.exceptions import FxError
from fx.formatting import truncate_text
from fx.io.tables.cells import nullify_na_values

DAY_SECONDS = 86_400

_MONTH_NAMES = (  # in English, German, French, Spanish, Italian, Portuguese and Dutch
    "january januar jänner janvier enero gennaio janeiro januari",
    "february februar février febrero febbraio fevereiro februari",
    "march märz mrz mars marzo março maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre diciembre dicembre dezembro",
)
_MONTHS = {
    name[:length]: month
    for month, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for length in range(3, len(name) + 1)
}
_IGNORED_WORD = re.compile(
    r"(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?|st|nd|rd|th|er|t|of|at|del?|um|uhr"
    r"|[年月日년월일]"
)
_TIME_PATTERN = re.compile(
    r"(?<!0)(?P<hour>00?)(?=:00|\s*[AaPp]\.?[Mm]\b)"
    r"(:(?P<minute>00)(:(?P<second>00)([.,](?P<fraction>0{1,6})0*)?)?)?"
    r"\s*((?P<half>[AaPp])\.?\s?[Mm]\b\.?)?\s*([A-Z]{1,5}\b)?"
    r"\s*((?P<sign>[+-])(?P<offset_hour>00?):?(?P<offset_minute>00)?)?"
)
_TIME_FIELDS = ("hour", "minute", "second", "fraction", "offset_hour", "offset_minute")
_DIGITS_PATTERN = re.compile(r"(?P<digits>0{5}|0{8})(\.(?P<fraction>0{1,12})0*)?")
_SPREADSHEET_EPOCH = 25_569  # a spreadsheet's day number for 1970-01-01
_MAX_TEMPLATE_LENGTH = 100
_FIELD_COUNT = 3 + len(_TIME_FIELDS)

type _Span = tuple[int, int]
_EMPTY: _Span = (0, 0)


@dataclass(frozen=True)
class _Template:
    """The constants of one spelling, or arrays of them with one entry for each cell.

    `is_ordered` means that the three date fields are known to be year, month and day.
    """

    is_valid: bool = False
    is_ordered: bool = True
    is_day_number: bool = False
    has_dashes: bool = False
    named_month: int = 0
    half_day: int = -1  # 0 for AM, 1 for PM
    offset_sign: int = 1


class DateCells:
    """The fields of a string column's cells, from which each `DateOrder` gives other dates."""

    def __init__(self, cells: pa.Array) -> None:
        self.cells = nullify_na_values(cells)
        self.is_present = np.asarray(self.cells.is_valid())
        strings = self.cells.fill_null("").cast(pa.large_string())
        _, offset_buffer, data_buffer = strings.buffers()
        data = np.frombuffer(data_buffer or b"", np.uint8)
        digits = np.append(data - np.uint8(ord("0")), np.uint8(0))
        masked_data = pa.py_buffer(np.where(digits[:-1] < 10, np.uint8(ord("0")), data))
        buffers = [None, offset_buffer, masked_data]
        masked = pa.Array.from_buffers(strings.type, len(strings), buffers, offset=strings.offset)
        encoded = masked.dictionary_encode()
        results = [*map(_parse_template, [*encoded.dictionary.to_pylist(), ""])]
        codes = encoded.indices.to_numpy()
        constants = np.array([astuple(template) for template, _ in results], np.int8)
        spans = np.array([template_spans for _, template_spans in results])
        self.template = _Template(*constants.T[:, codes])
        row_starts = np.frombuffer(offset_buffer, np.int64)[strings.offset :][: len(strings)]
        self.lengths = (spans[:, :, 1] - spans[:, :, 0]).T[:, codes]
        self.fields = np.zeros((_FIELD_COUNT, len(strings)), np.int64)
        for index, (values, lengths) in enumerate(zip(self.fields, self.lengths, strict=True)):
            starts = row_starts + spans[codes, index, 0]
            for position in range(lengths.max(initial=0)):
                digit = digits.take(starts + position, mode="clip")
                np.copyto(values, 10 * values + digit, where=position < lengths)

    def compute_seconds(self, order: DateOrder) -> np.ndarray:
        """Return the local time in seconds since 1970, with NaN for a missing or invalid cell."""
        template, fields, lengths = self.template, self.fields, self.lengths
        # A year of four digits at the end rules out ymd, by giving a day that is too large.
        year, month, day, year_length = (
            np.where(template.is_ordered, array["ymd".index(part)], array[order.index(part)])
            for array, part in ((fields, "y"), (fields, "m"), (fields, "d"), (lengths, "y"))
        )
        year += np.where(year_length == 2, np.where(year < 69, 2000, 1900), 0)  # as in POSIX
        month += template.named_month
        day += lengths[2] == 0  # A month without a day starts on the first.
        months = (year - 1970) * 12 + month - np.array([[1], [0]])
        start, end = months.astype("M8[M]").astype("M8[D]").view(np.int64)
        hour, minute, second, fraction = fields[3:7]
        fraction = fraction / 10.0 ** lengths[6]
        is_valid = (year_length > 1) & (month >= 1) & (month <= 12) & (day >= 1)
        is_valid &= (day <= end - start) & (hour <= 24) & (minute < 60) & (second <= 60)
        has_half_day = (template.half_day >= 0) & (hour <= 12)
        hour = np.where(has_half_day, hour % 12 + 12 * template.half_day, hour)
        seconds = (start + day - 1) * DAY_SECONDS + hour * 3600 + minute * 60 + second + fraction
        seconds = np.where(is_valid & (template.is_valid > 0), seconds, np.nan)
        day_seconds = ((fields[0] - _SPREADSHEET_EPOCH + fraction) * DAY_SECONDS).round()
        return np.where(template.is_day_number, day_seconds, seconds)

    def get_utc_offsets(self) -> np.ndarray:
        """Return each cell's offset from UTC in seconds, which is 0 unless it is written."""
        return self.template.offset_sign * (self.fields[7] * 3600.0 + self.fields[8] * 60)

    def count_valid(self) -> dict[DateOrder, int]:
        """Return the number of valid dates under each order."""
        orders = get_args(DateOrder)
        return {o: int(np.isfinite(self.compute_seconds(o)).sum()) for o in orders}

    def infer_order(self, locate_cell: Callable[[int], str]) -> DateOrder | None:
        """Return the only order that fits the cells, or None if the order makes no difference."""
        if np.all(self.template.is_ordered):
            return None
        counts = self.count_valid()
        orders = [order for order, count in counts.items() if count == max(counts.values())]
        if len(orders) > 1 and not np.any(self.template.has_dashes):  # 25/03/21 is in 2021.
            orders = [order for order in orders if order != "ymd"]
        first_seconds, *other_seconds = map(self.compute_seconds, orders)
        for order, seconds in zip(orders[1:], other_seconds, strict=True):
            if (is_different := np.abs(seconds - first_seconds) > 0).any():
                row = int(is_different.argmax())
                raise FxError(
                    f"{locate_cell(row)}: the order of day, month and year in "
                    f"{self.cells[row].as_py()!r} is ambiguous. Specify --date-order {orders[0]} "
                    f"or --date-order {order} (in Python, date_order={orders[0]!r})"
                )
        return orders[0] if len(orders) == 1 else None

    def parse(self, order: DateOrder | None, locate_cell: Callable[[int], str]) -> np.ndarray:
        """Return `compute_seconds`, or raise FxError for a cell that is not a date."""
        order = order or self.infer_order(locate_cell) or "dmy"
        seconds = self.compute_seconds(order)
        if (is_invalid := self.is_present & np.isnan(seconds)).any():
            row = int(is_invalid.argmax())
            is_ordered = np.asarray(self.template.is_ordered)[row]
            raise FxError(
                f"{locate_cell(row)}: {truncate_text(self.cells[row].as_py(), 40)!r} is not a date"
                + ("" if is_ordered else f" with --date-order {order}")
                + ". Correct it, name it in --missing, or drop the column"
            )
        return seconds


def are_dates(texts: pa.Array) -> bool:
    """Return whether all of `texts` are dates or missing. A spreadsheet's day numbers are not."""
    dates = DateCells(texts)
    if not np.any(dates.template.is_valid) or np.any(dates.template.is_day_number):
        return False
    return max(dates.count_valid().values()) == dates.is_present.sum()


@lru_cache(4096)
def _parse_template(text: str) -> tuple[_Template, list[_Span]]:
    """Return the constants of a template, and the byte spans of its date and time fields."""
    invalid_result = _Template(), [_EMPTY] * _FIELD_COUNT
    if len(text) > _MAX_TEMPLATE_LENGTH:
        return invalid_result
    template, date_text = _Template(is_valid=True), text
    time_spans = dict.fromkeys(_TIME_FIELDS, _EMPTY)
    if number := _DIGITS_PATTERN.fullmatch(text):
        if number["fraction"]:
            time_spans["fraction"] = number.span("fraction")
        is_day_number = len(number["digits"]) == 5
        spans = [(0, 5), _EMPTY, _EMPTY] if is_day_number else [(0, 4), (4, 6), (6, 8)]
        return replace(template, is_day_number=is_day_number), [*spans, *time_spans.values()]
    if time := _TIME_PATTERN.search(text):
        time_spans |= {name: time.span(name) for name in _TIME_FIELDS if time[name]}
        half_day = "ap".index(time["half"].lower()) if time["half"] else -1
        template = replace(template, half_day=half_day, offset_sign=int(f"{time['sign'] or ''}1"))
        date_text = text[: time.start()] + " " * len(time[0]) + text[time.end() :]
    words = re.findall(r"[^\W\d]+|[^\w\s,./'-]", date_text.lower())
    months = [_MONTHS.get(word, 0) for word in words if not _IGNORED_WORD.fullmatch(word)]
    spans = [match.span() for match in re.finditer("0+", date_text)]
    match [end - start for start, end in spans], months:
        case [4, 1 | 2, 1 | 2], []:
            pass
        case [1 | 2, 1 | 2, 2 | 4], []:
            template = replace(template, is_ordered=False, has_dashes="-" in date_text)
        case [4, 2], [] if "." not in date_text:
            spans = [*spans, _EMPTY]
        case [1 | 2, 4], [] if "." not in date_text:
            spans = [*spans[::-1], _EMPTY]
        case [4] | [4, 1 | 2] | [1 | 2, 2 | 4] as lengths, [month] if month:
            year, day, *_ = [*(spans if lengths[0] == 4 else spans[::-1]), _EMPTY]
            spans, template = [year, _EMPTY, day], replace(template, named_month=month)
        case _:
            return invalid_result
    spans += time_spans.values()
    return template, [(len(text[:a].encode()), len(text[:b].encode())) for a, b in spans]

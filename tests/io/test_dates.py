"""Parsing of dates, against Python's datetime."""

from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest

from fx.exceptions import FxError
from fx.io.tables.dates import DateCells, are_dates

EPOCH = datetime(1970, 1, 1)


def parse_texts(texts, order=None):
    seconds = DateCells(pa.array(texts, pa.string())).parse(order, "row {}".format)
    return [None if np.isnan(s) else EPOCH + timedelta(seconds=s) for s in seconds]


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y/%m/%d %H:%M", "%Y-%m-%dT%H:%M:%SZ", "%Y%m%d", "%Y年%m月%d日", "%Y-%m"),
        *("%d.%m.%Y", "%d/%m/%y", "%m/%d/%Y %I:%M:%S %p", "%m-%d-%Y", "%d-%b-%y", "%b-%Y"),
        *("%A, %B %d, %Y at %I %p", "%a %b %d %H:%M:%S UTC %Y", "%d%b%Y", " %d %B %Y "),
    ],
)
def test_dates_match_strptime(date_format, rng):
    times = [EPOCH + timedelta(seconds=int(s)) for s in rng.integers(0, 2**31, 200)]
    texts = [time.strftime(date_format) for time in times]
    assert parse_texts(texts) == [datetime.strptime(text, date_format) for text in texts]


@pytest.mark.parametrize(
    "text",
    [
        *("March 25th, 2021", "25. März 2021", "25 de marzo de 2021", "25 mars 2021"),
        *("3/25/2021", "2021-3-25", "44280", "20210325.0", "Thu, 25 Mar 2021 12:00 a.m."),
    ],
)
def test_other_spellings_are_parsed(text):
    assert parse_texts(["n/a", text, None]) == [None, datetime(2021, 3, 25), None]


def test_fraction_and_utc_offset_are_parsed():
    cells = DateCells(pa.array(["x", "1970-01-01 00:00:01.25-03:30", "1970-01-01T00:00+0100"])[1:])
    assert cells.compute_seconds("dmy").tolist() == [1.25, 0]
    assert cells.get_utc_offsets().tolist() == [-12_600, 3600]


@pytest.mark.parametrize("text", ["01/02/2024", "1.2.2024", "21-03-25"])
def test_ambiguous_order_raises_with_option_name(text):
    with pytest.raises(FxError, match=r"row 1: .* is ambiguous. Specify --date-order dmy"):
        parse_texts(["2024-01-01", text])


def test_equal_day_and_month_are_not_ambiguous():
    assert parse_texts(["02/02/2024"]) == [datetime(2024, 2, 2)]


@pytest.mark.parametrize(
    "text", ["2023-02-29", "2024-13-01", "2024-01-01 25:00", "01/25/2024", "soon", "5 Foo 2024"]
)
def test_invalid_date_raises_with_row(text):
    with pytest.raises(FxError, match=f"row 2: '{text}' is not a date"):
        parse_texts(["13/01/2024", "14/01/2024", text])


@pytest.mark.parametrize("text", ["98105", "2019-20", "1.2020", "10.0.0.1", "May", "10:30", ""])
def test_other_strings_are_not_dates(text):
    assert not are_dates(pa.array([text]))

"""Browser tests of the map's search box, against pandas."""

import numpy as np
import pandas as pd
import pytest
from map_pages import open_map

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture
def table(page, working_directory, rng):
    columns = {
        "Fare": rng.choice([7.25, 999, 1000, 1000.5, 25_000, np.nan], 60),
        "age": rng.integers(1, 90, 60),
        "sex": rng.choice(np.array(["male", "female", None]), 60),
        "code": rng.choice(["007", "7", "12"], 60),
        "sales and costs": rng.choice(["r and d", "other"], 60),
        "day": rng.choice(["2020-01-31", "2021-06-01"], 60),
        "note": np.array(["lorem ipsum " * 30 + "a (Prize) " + "dolor " * 30, "i <3 u", *"x" * 58]),
    }
    open_map(page, rng.random((60, 2)), columns)
    return pd.DataFrame(columns)


def search_rows(page, query):
    page.fill("#search", query)
    return page.evaluate("getSelectedRows() && [...getSelectedRows()]")


def test_comparisons_match_pandas(page, table):
    for query, expression in {
        "fare > 1,000": "Fare > 1000",
        "FARE>=1,000.5": "Fare >= 1000.5",
        "fare == 2.5e4": "Fare == 25000",
        "fare != 999": "Fare != 999 and Fare.notna()",
        "age > 60 and sex = male": "age > 60 and sex == 'male'",
        "sex != male": "sex == 'female'",
        "age < 9 or age > 60 AND sex == 'male'": "age < 9 or (age > 60 and sex == 'male')",
        "code = 007": "code == '007'",
        "code < 10": "code != '12'",
        'sales and costs = "r and d" and row <= 30': "`sales and costs` != 'other' and index <= 30",
        "day > 2020-12-31": "day > '2020-12-31'",
        "i <3": "index == 1",
    }.items():
        assert search_rows(page, query) == table.query(expression).index.tolist(), query


def test_malformed_queries_are_reported_and_match_nothing(page, table):
    for query, reason in {
        "fare > 1,5": "“1,5” is not a number",
        "age > sixty": "“sixty” is not a number",
        "age > 60 sex = male": "is not a number",
        "age >": "needs a value",
        "agee > 60": "does not start with a column",
        "sex != male and agee > 60": "“and agee > 60” does not continue with a column",
        "sex != mal": "has no value “mal”",
        "day > 31/12/2020": "dates like 2024-03-25",
        "sex > 2020-12-31": "dates like 2024-03-25",
    }.items():
        assert search_rows(page, query) is None, query
        assert reason in page.inner_text("#query-error"), query


def test_list_shows_the_text_around_the_match(page, table):
    page.fill("#search", "(prize")
    assert page.inner_text("#items mark") == "(Prize"
    assert "ipsum a (Prize) dolor" in page.inner_text("#items .item")

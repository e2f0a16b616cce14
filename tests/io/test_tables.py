import gzip

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fx
from fx.exceptions import FxError
from fx.io.tables.reader import TableReader
from fx.io.tables.table import Table

ROWS = [
    ["code", "größe", "price", "town", "day", "sold"],
    ["007", "1.5", "1200.25", "Köln", "2024-01-31", "yes"],
    ["9007199254740993", "", "-3", "São Paulo", "2024-02-01", "no"],
    ["", "2.25", "0.5", "Köln", "2024-02-02", "yes"],
    ["=1+1", "4", "17", "Köln", "2024-02-03", "no"],
]


def format_csv(
    separator=",",
    format_cell=lambda value: value,
    header_lines=(),
    footer_lines=(),
    line_terminator="\n",
):
    lines = [separator.join(map(format_cell, row)) for row in ROWS]
    return line_terminator.join([*header_lines, *lines, *footer_lines, ""])


def make_cell_replacer(**replacements):
    return lambda value: replacements.get(value, value)


CSV_VARIANTS = {
    "plain": format_csv().encode(),
    "tabs": format_csv("\t").encode(),
    "bars": format_csv("|").encode(),
    "quoted": format_csv(format_cell='"{}"'.format).encode(),
    "decimal commas": format_csv(";", lambda value: value.replace(".", ",")).encode(),
    "thousands": format_csv(
        format_cell=make_cell_replacer(**{"1200.25": '"$1,200.25"', "-3": "(3)", "0.5": "50%"})
    ).encode(),
    "byte-order mark": format_csv(line_terminator="\r\n").encode("utf-8-sig"),
    "Windows-1252": format_csv(";").encode("cp1252"),
    "UTF-16": format_csv("\t").encode("utf-16"),
    "title": format_csv(header_lines=["Sales, by town", ""]).encode(),
    "padded title": format_csv(header_lines=["Sales,,,,,", "Exported,today,,,,", ",,,,,"]).encode(),
    "sep line": format_csv(";", header_lines=["sep=;"]).encode(),
    "empty rows": format_csv(line_terminator="\n\n", footer_lines=[",,,,,", "  "]).encode(),
    "units": format_csv().replace("sold\n", "sold\n,cm,-,,,\n").encode(),
    "totals": format_csv(footer_lines=["Total,7.75,1214.75,,,", ""]).encode(),
    "trailing minus": format_csv(format_cell=make_cell_replacer(**{"-3": "3-"})).encode(),
    "trailing separator": format_csv(line_terminator=",\n").encode(),
    "#N/A missing value": format_csv().replace(",,-3", ",#N/A,-3").encode(),
    "other dates": format_csv(
        format_cell=make_cell_replacer(**{"2024-01-31": "31 Jan 2024", "2024-02-01": "1/2/24"})
    ).encode(),
}


def assert_expected_table(path):
    batch = fx.read(path, target="sold", id=["code"]).collect()
    assert list(batch.ids) == ["code", "day", "sold"]
    assert list(batch.values) == ["größe", "price", "town"]
    np.testing.assert_array_equal(batch.values["größe"], [1.5, np.nan, 2.25, 4])
    assert batch.values["price"].tolist() == [1200.25, -3, 0.5, 17]
    assert batch.values["town"].tolist() == ["Köln", "São Paulo", "Köln", "Köln"]
    assert [code or "" for code in batch.ids["code"]] == ["007", "9007199254740993", "", "=1+1"]
    assert batch.labels.tolist() == ["yes", "no", "yes", "no"]


@pytest.mark.filterwarnings("ignore:.*row 6 holds totals")
@pytest.mark.parametrize("content", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_dialects_parse_to_same_table(content, working_directory):
    (working_directory / "a.CSV").write_bytes(content)
    assert_expected_table("a.CSV")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_random_characters_preserve_unicode_encoding(encoding, rng, working_directory):
    for _ in range(20):
        words = ["".join(rng.choice(list("äßÉ€§°×|^~1a"), 6)) + " é" for _ in range(3)]
        (working_directory / "a.csv").write_text(
            "n,w\n" + "".join(f"1.5,x{word}\n" for word in words), encoding
        )
        assert fx.read("a.csv", id=["w"]).collect().ids["w"].tolist() == [
            f"x{word}" for word in words
        ]


def test_gzip_parquet_and_xlsx_parse_to_same_table(working_directory):
    (working_directory / "a.csv.gz").write_bytes(gzip.compress(CSV_VARIANTS["plain"]))
    frame = pd.read_csv("a.csv.gz", dtype={"code": str}, parse_dates=["day"])
    frame.to_parquet("a.parquet")
    workbook = openpyxl.Workbook()
    for row in (
        ["Sales"],
        [],
        list(frame),
        *frame.astype(object).where(frame.notna(), None).to_numpy(),
    ):
        workbook.active.append(list(row))
    workbook.active["A7"].data_type = "s"
    workbook.create_sheet("Notes").append(["by the sales office"])
    workbook.save("a.xlsx")
    for path in ("a.csv.gz", "a.parquet", "a.xlsx"):
        assert_expected_table(path)
    workbook.copy_worksheet(workbook.active)
    workbook.save("a.xlsx")
    with pytest.raises(ValueError, match="name one with --sheet"):
        fx.read("a.xlsx")


@pytest.mark.parametrize(
    ("content", "columns", "row_count"),
    [
        ("1.5,2\n3.5,4\n2.5,1\n", ["column1", "column2"], 3),
        ("0,1,2\n3.5,4,1\n2.5,1,7\n", ["0", "1", "2"], 2),
        ("2019,2020\n3.5,4\n2.5,1\n", ["2019", "2020"], 2),
        (",a\nx,4.5\nx,1\n", ["a"], 2),
        ("a,b\nx,4.5,3\nx,1,2\ny,2,2\n", ["a", "b"], 3),
        ("height\n1.5\n2.5\n", ["height"], 2),
        ("height\n1,5\n2,5\n3,25\n", ["height"], 3),
    ],
)
def test_header_is_inferred(content, columns, row_count, working_directory):
    (working_directory / "a.csv").write_text(content)
    frame = fx.read("a.csv").collect().values
    assert (list(frame), len(frame)) == (columns, row_count)


NUMBER_FORMATS = {
    "plain": "{:.2f}".format,
    "grouped": "{:,.2f}".format,
    "spaced": lambda value: f"{value:,.2f}".replace(",", "\N{NO-BREAK SPACE}"),
    "money": lambda value: f"({-value:,.2f} €)" if value < 0 else f"${value:,.2f}",
    "percent": lambda value: f"{100 * value:.1f} %",
}


@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize("number_format", NUMBER_FORMATS)
def test_late_number_format_change_preserves_values(number_format, decimal, rng, working_directory):
    matrix = (rng.normal(size=(1500, 2)) * 10.0 ** rng.integers(7, size=(1500, 2))).round(2)
    matrix[:700, 1] = rng.integers(9, size=700)
    matrix[rng.integers(700, 1500, size=20), 0] = np.nan
    separator_map = str.maketrans(".,", ",." if decimal == "," else ".,")

    def format_cell(row, value):
        format_number = NUMBER_FORMATS[number_format if row >= 700 else "plain"]
        return (
            "NA"
            if np.isnan(value)
            else format_number(value).removesuffix(".00").translate(separator_map)
        )

    lines = (
        ";".join(format_cell(index, value) for value in row) for index, row in enumerate(matrix)
    )
    (working_directory / "a.csv").write_text("\n".join(["a;b", *lines]), "utf-8")
    np.testing.assert_allclose(fx.read("a.csv").collect().values, matrix, rtol=1e-14)


def test_late_non_integer_cell_is_parsed_or_reported(working_directory):
    csv_prefix = "a,b\n" + "1,2\n3,5\n" * 500_000
    (working_directory / "a.csv").write_text(csv_prefix + "1.5,2\n")
    assert fx.read("a.csv").collect().values["a"].iloc[-1] == 1.5
    (working_directory / "a.csv").write_text(csv_prefix + "\n1,A\n")
    with pytest.raises(ValueError, match=r"a\.csv, row 1000003, column 'b': 'A' is not a number"):
        fx.PCA().fit(fx.read("a.csv"))


def test_late_encoding_error_reports_row(working_directory):
    (working_directory / "a.csv").write_bytes(
        b"a,b\n" + b"1.25,some text\n" * 700_000 + "2,é\n".encode("cp1252")
    )
    with pytest.raises(ValueError, match="row 700002, column 'b' is not UTF-8"):
        fx.read("a.csv").collect()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "has no rows"),
        ("a;b\n1,234;5\n2,345;7\n1,000;7\n", "may mark decimals or thousands"),
        ("a,b\n1,2\n3,4\n5,6,7\n8,9\n", "row 4 has 3 cells"),
        ("a,a\n1,2\n3,4\n", "more than one column named 'a'"),
        ("name\nann\nbob\ncy\n", "no column to use"),
        ('a,b\n1,x\n2,x\n3,"y\n4,y\n', None),
    ],
)
def test_invalid_table_raises_descriptive_error(content, message, working_directory):
    (working_directory / "a.csv").write_text(content)
    if message is None:  # An unclosed quote must not consume the following rows.
        assert len(fx.read("a.csv").collect()) == 4
        return
    with pytest.raises(ValueError, match=message):
        fx.read("a.csv").collect()


def test_identifier_columns_are_detected(working_directory, rng):
    columns = {
        "row": rng.permutation(60),
        "name": [f"n{index}" for index in range(60)],
        "CustomerID": rng.choice(10**6, 60),
    }
    pd.DataFrame(columns | {"income": rng.choice(10**6, 60), "zip": ["01", "02"] * 30}).to_csv(
        "a.csv"
    )
    batch = fx.read("a.csv").collect()
    assert list(batch.ids) == ["column1", "row", "name", "CustomerID"]
    assert batch.values["zip"][0] == "01"
    assert "row" in fx.read("a.csv", keep=["row"]).head.values


def test_shard_schema_mismatch_and_invalid_value_are_reported(working_directory, rng):
    frame = pd.DataFrame(rng.normal(size=(30, 2)), columns=["a", "b"])
    frame.to_parquet("0.parquet"), frame[:0].to_parquet("1.parquet")
    frame[["b", "a"]].to_parquet("2.parquet", row_group_size=7)
    np.testing.assert_array_equal(fx.read("*.parquet").collect().values, pd.concat([frame, frame]))
    for mismatched_frame, message in (
        (frame[["a"]], "3.parquet has no column 'b'"),
        (frame.assign(c=1), "3.parquet has a column 'c'"),
        (frame.assign(b="x"), "column 'b' is .*string in"),
    ):
        mismatched_frame.to_parquet("3.parquet")
        with pytest.raises(ValueError, match=message):
            fx.read(working_directory)
    frame.assign(b=frame["b"].where(frame.index != 22, np.inf)).to_parquet(
        "3.parquet", row_group_size=7
    )
    with pytest.raises(ValueError, match=r"3\.parquet, row 22, column 'b' is infinite"):
        fx.PCA().fit(fx.read(working_directory))


def test_tsv_quotes_are_literal_characters(data_directory):
    batch = fx.read(
        data_directory / "text/sms_spam.tsv", target="column1", keep=["column2"]
    ).collect()
    lines = (data_directory / "text/sms_spam.tsv").read_text("utf-8").rstrip("\n").split("\n")
    assert batch.values["column2"].tolist() == [line.split("\t", 1)[1] for line in lines]


def test_preprocessing_uses_only_training_statistics():
    train_frame = pd.DataFrame(
        {"n": [1, np.nan, 3], "c": ["A", "b ", None], "k": ["01", "02", "01"]}
    )
    new_frame = pd.DataFrame({"k": [2.0, np.nan], "c": ["unseen", " a"], "n": [np.nan, 100]})
    preprocessor = fx.TablePreparation().fit(train_frame)
    assert preprocessor.get_feature_names_out().tolist() == [
        "n",
        "c=(missing)",
        "c=a",
        "c=b",
        "k=01",
        "k=02",
    ]
    with pytest.warns(UserWarning, match="never saw"):
        features = preprocessor.transform(new_frame)
    assert features.tolist() == [[2, 0, 0, 0, 0, 1], [100, 0, 1, 0, 0, 0]]


def test_minority_decimal_separator_raises_even_in_first_rows(working_directory):
    lines = [
        f"{row_index}{',' if row_index < 600 else '.'}5;{row_index % 7}"
        for row_index in range(10_000)
    ]
    (working_directory / "a.csv").write_text("\n".join(["a;b", *lines]))
    with pytest.raises(ValueError, match="row 2, column 'a': '0,5' is not a number"):
        fx.read("a.csv").collect()


def read_frame(frame):
    table = Table.from_paths([frame])
    return TableReader(table, table.infer_roles()).make_source().collect()


def test_frame_is_read_like_parquet(working_directory):
    towns = pd.Categorical(["Oslo", "Rome", "Oslo"])
    frame = pd.DataFrame({"age": [20, None, 40], "town": towns, "label": ["a", "b", "a"]})
    frame.to_parquet("a.parquet")
    batch, expected = read_frame(frame), fx.read("a.parquet").collect()
    pd.testing.assert_frame_equal(batch.values, expected.values)
    assert batch.labels.tolist() == expected.labels.tolist()
    assert batch.locate_row(0) == expected.locate_row(0).replace("a.parquet", "X")


def test_frame_with_integer_names_and_mixed_objects():
    frame = pd.DataFrame({0: [1, "a", np.nan, "a"], 1: pd.Categorical([7, 8, 7, 7])})
    parsed_frame = read_frame(frame).values.fillna("")
    assert parsed_frame.to_dict("list") == {"0": ["1", "a", "", "a"], "1": ["7", "8", "7", "7"]}


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.RangeIndex(2), {}),
        (pd.Index([5, 3]), {"index": ["5", "3"]}),
        (pd.RangeIndex(2, name="key"), {"key": ["0", "1"]}),
        (pd.Index([0.5, 1.5], name="a"), {}),
    ],
)
def test_frame_index_is_an_identifier(index, expected):
    batch = read_frame(pd.DataFrame({"a": [0.5, 1.5]}, index=index))
    assert list(batch.values) == ["a"]
    assert {name: ids.tolist() for name, ids in batch.ids.items()} == expected


def test_categorical_option_survives_batches_with_different_categories(working_directory):
    (working_directory / "1.csv").write_text("code,x\n1,0.5\n2,1.5\n")
    (working_directory / "2.csv").write_text("code,x\n3,0.5\n,2.5\n")
    frame = fx.read("*.csv", categorical=["code"]).collect().values
    assert frame["code"].dtype == "category"
    assert fx.TablePreparation().fit(frame).categories_ == {"code": ["(missing)", "1", "2", "3"]}


def test_selected_categorical_column_is_written_as_text(run_cli, rng):
    category_codes = rng.integers(3, size=90)
    pd.DataFrame({"code": category_codes, "x": rng.random(90), "label": category_codes}).to_csv(
        "a.csv", index=False
    )
    run_cli("fit", "gain", "a.csv", "--categorical", "code", "--out", "model")
    run_cli("transform", "model", "a.csv", "--categorical", "code", "--out", "b.parquet")
    assert pd.read_parquet("b.parquet")["code"].tolist() == [*map(str, category_codes)]


def test_parquet_with_invalid_metadata_raises(working_directory):
    pq.write_table(pa.table({"a": [0.5]}, metadata={"fx": "{"}), "a.parquet")
    with pytest.raises(FxError, match=r"cannot read a\.parquet"):
        fx.read("a.parquet")


def test_late_unclosed_quote_is_not_a_footer(working_directory):
    csv_body = "x,1.5,2\ny,2.5,3\n"
    (working_directory / "a.csv").write_text("k,a,b\n" + csv_body * 200 + '"' + csv_body * 5)
    with pytest.raises(FxError, match="row 402 has"):
        fx.read("a.csv").collect()


def test_frame_with_interval_categories_and_sparse_numbers():
    frame = pd.DataFrame({"bin": pd.cut([1, 5], [0, 2, 6]), "x": pd.arrays.SparseArray([0, 1.5])})
    assert read_frame(frame).values.to_dict("list") == {"bin": ["(0, 2]", "(2, 6]"], "x": [0, 1.5]}

"""A possible data row is dropped only by an option, as a verified total, or with a warning."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

import fx

pytestmark = pytest.mark.usefixtures("working_directory")

CSV_TEXT = "name,a,b\n" + "".join(f"{'xy'[row % 2]},{row % 7}.5,{row % 5}\n" for row in range(12))


def read_csv_text(csv_text, file_name="a.csv", **options):
    with open(file_name, "w", encoding="utf-8") as file:  # noqa: PTH123
        file.write(csv_text)
    return fx.read(file_name, **options).collect()


@pytest.mark.parametrize("options", [{}, {"header": True}], ids=str)
@pytest.mark.parametrize("increasing_row_count", [2, 8, 30])
def test_increasing_rows_under_year_header_are_data(increasing_row_count, options, rng):
    spectra = rng.uniform(40, 80, (30, 1)) + rng.random((30, 12))
    spectra[:increasing_row_count] = spectra[:increasing_row_count, :1] + 0.4 * np.arange(12)
    frame = pd.DataFrame(spectra.round(2), columns=range(2000, 2012))
    frame.insert(0, "country", [f"country {row_index}" for row_index in range(30)])
    batch = read_csv_text(frame.to_csv(index=False), **options)
    np.testing.assert_array_equal(batch.values, spectra.round(2))


def test_transpose_uses_wavelengths_as_column_names(rng):
    frame = pd.DataFrame(rng.random((20, 3)), pd.RangeIndex(400, 420, name="nm"), list("abc"))
    batch = read_csv_text(frame.to_csv(), transpose=True)
    assert list(batch.values) == [str(wavelength) for wavelength in range(400, 420)]
    np.testing.assert_allclose(batch.values, frame.T)


def test_drop_applies_before_and_after_transpose():
    csv_text = "gene,Strand,Length,s1,s2,s3\ng1,+,900,1.5,2,3\ng2,-,450,4,5.5,6\ng3,+,70,7,8,9.5\n"
    batch = read_csv_text(csv_text, transpose=True, drop=["Strand", "Length", "g2"])
    assert batch.values.to_dict("list") == {"g1": [1.5, 2, 3], "g3": [7, 8, 9.5]}


def test_dropped_column_is_excluded_from_features_and_ids():
    batch = read_csv_text(CSV_TEXT, drop="a")
    assert [*batch.values, *batch.ids] == ["name", "b"]
    with pytest.raises(ValueError, match="has no column 'c'"):
        read_csv_text(CSV_TEXT, drop="c")


def test_survey_second_header_row_is_excluded(data_directory):
    assert len(fx.read(data_directory / "as_found/steak-risk-survey.csv").collect()) == 550


@pytest.mark.parametrize("answer_cells", ["3,1,2,5", "yes,no,no,yes"])
def test_header_rows_joins_multilevel_names(answer_cells):
    csv_text = (
        "age,Taste,,Price,\n,tea,coffee,tea,coffee\n"
        + f"31,{answer_cells}\n45,{answer_cells}\n" * 6
    )
    try:
        assert len(read_csv_text(csv_text)) == 12
    except ValueError as error:
        assert "--header-rows" in str(error)
    batch = read_csv_text(csv_text, header_rows=2)
    assert list(batch.values) == ["age", "Taste tea", "Taste coffee", "Price tea", "Price coffee"]
    assert len(batch) == 12


def test_ambiguous_second_header_row_requires_header_rows():
    csv_text = "who,q1,q2\nName,How old are you?,How tall?\nx,31,170\nx,45,182\nx,3,90\n"
    with pytest.raises(ValueError, match="--header-rows"):
        read_csv_text(csv_text)
    assert read_csv_text(csv_text, header_rows=2).values["q1"].tolist() == [31, 45, 3]


def test_numeric_second_header_row_requires_header_rows(data_directory):
    path = data_directory / "as_found/honey_spectra.csv"
    with pytest.raises(ValueError, match="--header-rows 2"):
        fx.read(path)
    assert [len(fx.read(path, header_rows=row_count).collect()) for row_count in (1, 2)] == [41, 40]


def test_header_options_override_inference():
    csv_text = "x,y\ncm,kg\n" + "1.5,2\n3,4.5\n" * 10
    assert len(read_csv_text(csv_text)) == 20
    assert len(read_csv_text(csv_text, header_rows=1, missing=["cm", "kg"])) == 21
    assert len(read_csv_text("ann,,\n" + "bob,1.5,2\n" * 3, header=False)) == 4


def test_sparse_numeric_first_row_is_data():
    assert len(read_csv_text("7.5,,,,\n" + "1.5,2,3.5,1,7\n4.5,2,1.5,9,2\n" * 3)) == 7


@pytest.mark.parametrize(
    "footer",
    [
        "\nSource: our office\n",
        "\nSource: our office,,\n",
        "Source: our office,,\n* provisional,,\n,,\n",
        '______\n"Two lines,\nof notes"\nAs of 26.04.2020, 14:30\n',
        "\nA note, with, too, many commas\n",
    ],
)
@pytest.mark.parametrize("repeat_count", [1, 12_000])
def test_text_footer_is_skipped_with_warning(footer, repeat_count):
    csv_text = CSV_TEXT + CSV_TEXT.partition("\n")[2] * (repeat_count - 1) + footer
    with pytest.warns(UserWarning, match="of notes: left out"):
        assert len(read_csv_text(csv_text)) == 12 * repeat_count


def test_footer_is_skipped_in_whitespace_table_and_workbook():
    with pytest.warns(UserWarning, match="row 15 .*Source"):
        batch = read_csv_text(
            CSV_TEXT.replace(",", "  ") + "\nSource: our own small office\n", "a.data"
        )
    assert len(batch) == 12
    workbook = openpyxl.Workbook()
    for row in (["a", "b"], [1.5, 2], [3, 4.5], [2.5, 1], [], ["Source: our office"]):
        workbook.active.append(row)
    workbook.save("a.xlsx")
    with pytest.warns(UserWarning, match="row 6 .*Source"):
        assert fx.read("a.xlsx").collect().values["a"].tolist() == [1.5, 3, 2.5]


def test_numeric_footer_requires_skip_footer():
    csv_text = CSV_TEXT + "\nRows,12\nMean,3.5,2\n\n"
    with pytest.raises(ValueError, match=r"row 15 has 2 cells.*--skip-footer"):
        read_csv_text(csv_text)
    assert len(read_csv_text(csv_text, skip_footer=2)) == 12


def test_skip_footer_overrides_inference():
    assert len(read_csv_text(CSV_TEXT + "\nSource: ours,,\n", skip_footer=0)) == 13
    assert len(read_csv_text(CSV_TEXT, skip_footer=5)) == 7


def test_last_row_with_only_name_is_data():
    assert len(read_csv_text(CSV_TEXT + "zoe,,\n")) == 13


def test_text_line_inside_table_raises():
    with pytest.raises(ValueError, match="row 14 has 1 cells"):
        read_csv_text(CSV_TEXT + "Second part\n" + CSV_TEXT.partition("\n")[2] * 20)


def test_row_named_total_is_kept_unless_it_is_a_sum():
    with pytest.warns(UserWarning, match="which is no sum: kept"):
        batch = read_csv_text("company,sales,staff\nShell,380.5,93\nBP,240.1,67\nTotal,260.3,101\n")
    assert len(batch) == 3


@pytest.mark.filterwarnings("ignore:.*of notes")
@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("12411-0001.csv", {}, (69, 1)),
        ("OO_comma.txt", {}, (2048, 2)),
        ("sdg_08_10.tsv", {"ignore_flags": True}, (80, 23)),
        ("babies.txt", {}, (1236, 7)),
        ("prostate.data", {}, (97, 9)),
        ("cancerprostate.txt", {}, (53, 7)),
        ("breast-cancer-wisconsin.data", {}, (699, 10)),
        ("german.csv", {}, (1000, 21)),
    ],
)
def test_public_tables_have_published_shape(name, options, shape, data_directory):
    assert fx.read(data_directory / "as_found" / name, **options).collect().values.shape == shape


def test_header_is_detected_with_unnamed_index_and_text_columns(working_directory):
    pd.DataFrame({"size": [*"SMLS"], "town": [*"abab"]}).to_csv("a.csv")
    assert fx.read("a.csv").collect().values.to_dict("list") == {
        "size": [*"SMLS"],
        "town": [*"abab"],
    }


def test_case_variant_of_label_is_not_header(working_directory):
    (working_directory / "a.tsv").write_text("HAM \tsee you\nham\tok\nspam\twin\nham\tlate\n")
    assert len(fx.read("a.tsv", text="column2").collect()) == 4


def test_no_break_space_separates_names_but_not_thousands(working_directory):
    (working_directory / "a.data").write_text(
        "size\xa0price\n1.5 2\xa0000\n2.5 3\xa0500\n", "utf-8"
    )
    columns = fx.read("a.data").collect().values.to_dict("list")
    assert columns == {"size": [1.5, 2.5], "price": [2000, 3500]}


@pytest.mark.parametrize("content", ["", "\n", "{}\n"])
def test_empty_jsonl_raises(content, working_directory):
    (working_directory / "a.jsonl").write_text(content)
    with pytest.raises(ValueError, match=r"a\.jsonl is empty"):
        fx.read("a.jsonl")


def test_skip_footer_does_not_count_whitespace_rows():
    assert len(read_csv_text(CSV_TEXT + " ,,\n", skip_footer=1)) == 11

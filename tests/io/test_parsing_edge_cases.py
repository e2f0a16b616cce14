"""Files and options that could silently produce incorrect values."""

import numpy as np
import pandas as pd
import png
import pytest

import fx
from fx.io.image_decoding import decode_image


def read_csv_text(directory, csv_text, **read_options):
    (directory / "a.csv").write_text(csv_text)
    return fx.read("a.csv", **read_options).collect()


def test_parenthesized_percentage_is_negative(working_directory):
    percentages = read_csv_text(working_directory, "a,b\n5.0%,1\n(2.5%),7\n-2.5%,3\n").values["a"]
    assert percentages.tolist() == [0.05, -0.025, -0.025]


@pytest.mark.parametrize("sentinel", ["-999", -999, ["-999.0"]])
@pytest.mark.parametrize("last_cell", ["4", "$4"])
def test_missing_sentinel_matches_any_numeric_format(sentinel, last_cell, working_directory):
    csv_text = f"sku,a\nx,9\ny,-999\nz,-999.0\nx,{last_cell}\n"
    batch = read_csv_text(working_directory, csv_text, missing=sentinel, id="sku")
    np.testing.assert_array_equal(batch.values["a"], [9, np.nan, np.nan, 4])


def test_target_above_int64_range_is_preserved(working_directory):
    batch = read_csv_text(working_directory, "a,mass\n1.5,5.97e24\n2.5,6.4e23\n", target="mass")
    assert batch.labels.tolist() == [5.97e24, 6.4e23]


def test_workbook_mixes_numbers_and_decimal_comma_text(working_directory):
    pd.DataFrame({"a": [1.234, 2.125], "b": ["1,5", "2,25"]}).to_excel("a.xlsx", index=False)
    assert fx.read("a.xlsx").collect().values.to_numpy().tolist() == [[1.234, 1.5], [2.125, 2.25]]


def test_npz_labels_are_resolved(working_directory):
    x, y = np.eye(4), np.arange(4)
    np.savez("a", x_train=x, y_train=y, x_test=x[:2], y_test=y[:2], age=y + 0.5)
    labels = fx.read("a.npz", target="age", split="all").collect().labels
    np.testing.assert_array_equal(labels, [*y + 0.5, np.nan, np.nan])
    np.savez("b", x, y)
    assert fx.read("b.npz").collect().labels.tolist() == [0, 1, 2, 3]
    for invalid_options, message in (
        ({"split": "val"}, "split should"),
        ({"transpose": True}, "transp"),
    ):
        with pytest.raises(ValueError, match=message):
            fx.read("a.npz", **invalid_options)


def test_split_column_is_not_feature(working_directory):
    assert [
        *read_csv_text(working_directory, "a,Split\n1.5,train\n2.5,train\n3,test\n").values
    ] == ["a"]
    assert [*read_csv_text(working_directory, "a,split\n1.5,yes\n2.5,yes\n3,no\n").values] == [
        "a",
        "split",
    ]


def test_ambiguous_first_row_raises(working_directory):
    csv_body = "".join(f"{20 + index % 7},{index % 5},Oslo\n" for index in range(30))
    with pytest.raises(ValueError, match="'unknown' is not a number"):
        read_csv_text(working_directory, f"age,income,city\nunknown,refused,Oslo\n{csv_body}")
    with pytest.raises(ValueError, match="--header"):
        read_csv_text(
            working_directory, "size,colour\n" + "big,red\nsmall,blue\n" * 15 + "size,red\n"
        )


def test_hive_partition_keys_trigger_warning(working_directory):
    for year in (2020, 2021):
        (directory := working_directory / "data" / f"year={year}").mkdir(parents=True)
        pd.DataFrame({"a": [0.5, 2]}).to_parquet(directory / "part.parquet")
    with pytest.warns(UserWarning, match="add no columns: year"):
        fx.read("data")


@pytest.mark.parametrize("bit_depth", [2, 4])
def test_low_bit_depth_png_transparency_becomes_white(bit_depth, working_directory):
    with (working_directory / "a.png").open("wb") as file:
        png.Writer(2, 1, greyscale=True, bitdepth=bit_depth, transparent=1).write(file, [[0, 1]])
    assert np.asarray(decode_image("a.png"))[0, :, 0].tolist() == [0, 255]

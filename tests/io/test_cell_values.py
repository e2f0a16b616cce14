"""Parsing of flags, codes, identifiers and text cells in every format."""

import json

import numpy as np
import pandas as pd
import polars
import pytest
from sklearn.metrics.pairwise import cosine_similarity

import fx

pytestmark = pytest.mark.usefixtures("working_directory")


def test_flagged_number_requires_ignore_flags(run_cli, working_directory):
    cells = [
        f"{100 + row_index}{' p' * (row_index % 4 == 3)},{row_index % 3}.5"
        for row_index in range(0, 120, 3)
    ]
    (working_directory / "a.csv").write_text("\n".join(["gdp,b", *cells, ": z,1"]))
    with pytest.raises(ValueError, match=r"row 3, column 'gdp': '103 p'.*--ignore-flags"):
        fx.read("a.csv").collect()
    run_cli("fit", "pca", "a.csv", "--ignore-flags", "--out", "model")
    gdp_values = fx.load("model").read("a.csv").collect().values["gdp"]
    np.testing.assert_array_equal(gdp_values, [*range(100, 220, 3), np.nan])


def test_option_value_may_contain_comma(run_cli, working_directory):
    (working_directory / "a.csv").write_text("x;size,cm\n" + "4,1;1\n4,3;2\n999,9;1\n" * 3)
    options = ("--missing", "999,9", "--categorical", "size,cm")
    run_cli("fit", "pca", "a.csv", *options, "--impute", "mean", "--out", "model")
    preprocessor = fx.load("model")[0]
    assert preprocessor.fills_ == {"x": pytest.approx(4.2)}
    assert preprocessor.categories_ == {"size,cm": ["1", "2"]}
    run_cli("tsne", "a.csv", *options, "--max-iter", 3, "--out", "a,b.csv")
    assert (working_directory / "a,b.csv").exists()


def test_cp1250_text_requires_encoding_option(working_directory):
    (working_directory / "a.csv").write_text("town,x\n" + "Łódź,1.5\nTřebíč,2\n" * 5, "cp1250")
    with pytest.raises(ValueError, match="--encoding, such as cp1250"):
        fx.read("a.csv")
    assert fx.read("a.csv", encoding="cp1250").head.values["town"][1] == "Třebíč"


def test_cp1252_pound_amounts_parse_as_numbers(working_directory):
    (working_directory / "a.csv").write_text("price,x\n£5,1\n£7.50,3\n£2,2\n", "cp1252")
    assert fx.read("a.csv").collect().values["price"].tolist() == [5, 7.5, 2]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("UDHR_Chinese_GBK.txt", "gbk"),
        ("UDHR_Russian_WINDOWS-1251.txt", "cp1251"),
        ("UDHR_Hindi_UTF-8.txt", "utf-8-sig"),
        ("EU_euro_2004_gr_V.txt", "cp1253"),
    ],
)
def test_non_latin_document_encoding_is_detected(name, encoding, data_directory):
    path = data_directory / "as_found" / name
    expected = path.read_text(encoding).split()
    assert " ".join(fx.read(path).collect().values["text"].fillna("")).split() == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["NA", "DE", "FR", "US", ""], ["(missing)", "NA", "de", "fr", "us"]),
        (["Na", "K", "Fe", "NA", "Cl"], ["(missing)", "Na", "cl", "fe", "k"]),
        (["NA", "yes", "no", "Na", ""], ["(missing)", "no", "yes"]),
    ],
)
def test_na_is_category_among_similar_codes(cells, expected, working_directory):
    (working_directory / "a.csv").write_text(
        "code,x\n" + "".join(f"{cell},1.5\n" for cell in cells * 3)
    )
    preprocessor = fx.TablePreparation().fit(fx.read("a.csv"))
    assert preprocessor.categories_["code"] == expected
    first_row = preprocessor.transform(fx.read("a.csv"))[0, :-1]
    assert expected[first_row.argmax()] == (cells[0] if cells[0] in expected else "(missing)")
    label = fx.read("a.csv", target="code").collect().labels[0]
    assert label == (cells[0] if cells[0] in expected else None)


@pytest.mark.parametrize(("name", "first_value"), [("year", 1960), ("Jahr", 1960), ("age", 18)])
def test_consecutive_measurements_are_numeric(name, first_value, rng):
    pd.DataFrame({name: first_value + np.arange(60), "x": rng.random(60)}).to_csv(
        "a.csv", index=False
    )
    assert fx.read("a.csv").schema.kinds[name] == "number"


def test_stored_index_is_identifier(rng):
    frame = pd.DataFrame(rng.random((20, 2)), columns=["a", "b"])
    pd.concat([frame, frame]).to_parquet("a.parquet")
    assert fx.read("a.parquet").schema.get_columns("identifier") == ["__index_level_0__"]


@pytest.mark.parametrize("library", [pd, polars], ids=lambda library: library.__name__)
def test_parquet_text_column_is_read(library, run_cli, text_model):
    frame = library.DataFrame({"body": ["a red fox", "a brown hen", "a red hen"]})
    (frame.to_parquet if library is pd else frame.write_parquet)("a.parquet")
    assert "1 feature" in run_cli("fit", "lsa", "a.parquet", "--n-components", 1, "--out", "model")
    assert "3 embedded" in run_cli(
        "embed", "a.parquet", "--weights", text_model, "--out", "e.parquet"
    )


@pytest.mark.parametrize(
    "ids",
    [
        [f"2024-01-0{day}T01:00:00+02:00" for day in (1, 2, 3)],
        [2**64 + offset for offset in range(3)],
    ],
)
def test_json_identifiers_are_preserved_as_strings(ids, working_directory):
    json_lines = (
        json.dumps({"id": record_id, "x": row_index + 0.5})
        for row_index, record_id in enumerate(ids)
    )
    (working_directory / "a.jsonl").write_text("\n".join(json_lines))
    assert fx.read("a.jsonl").collect().ids["id"].tolist() == [*map(str, ids)]


ARFF = """% a comment
@RELATION credit
@attribute 'its status' {none,'no checking',été,'it\\'s, ok'}
@ATTRIBUTE amount NUMERIC
@data
none,1.5
'no checking', ?
été,3
'it\\'s, ok',4
none,2
"""


def test_arff_parses_quotes_and_non_ascii_values(working_directory):
    (working_directory / "a.arff").write_text(ARFF, "utf-8")
    frame = fx.read("a.arff").collect().values
    assert frame["its status"].tolist() == ["none", "no checking", "été", "it's, ok", "none"]
    np.testing.assert_array_equal(frame["amount"], [1.5, np.nan, 3, 4, 2])


def test_arff_row_with_extra_cells_raises(working_directory):
    (working_directory / "a.arff").write_text(ARFF + "none,1,2\n", "utf-8")
    with pytest.raises(ValueError, match="line 11"):
        fx.read("a.arff")


def test_frame_and_file_preprocessing_match(data_directory):
    path = data_directory / "tables/titanic.csv"
    frame_preprocessor = fx.TablePreparation().fit(pd.read_csv(path))
    file_preprocessor = fx.TablePreparation().fit(fx.read(path))
    assert [*frame_preprocessor.get_feature_names_out()] == [
        *file_preprocessor.get_feature_names_out()
    ]
    new_frame = pd.read_csv(path).drop(columns=["PassengerId", "Name"])
    np.testing.assert_allclose(
        frame_preprocessor.transform(new_frame), file_preprocessor.transform(fx.read(path))
    )


def test_keep_retains_sequential_column_as_feature(rng):
    frame = pd.DataFrame({"step": np.arange(60), "x": rng.random(60)})
    assert fx.TablePreparation().fit_transform(frame).shape == (60, 1)
    assert fx.TablePreparation(keep=["step"]).fit_transform(frame).shape == (60, 2)


def test_precomputed_distances_tolerate_negative_rounding_error(rng):
    distances = 1 - cosine_similarity(rng.random((40, 30), np.float32))
    assert distances.min() < 0
    model = fx.TSNE(metric="precomputed", perplexity=5, max_iter=9)
    assert np.isfinite(model.fit_transform(distances)).all()
    with pytest.raises(ValueError, match="negative"):
        model.fit(distances - 0.01)


@pytest.mark.parametrize(
    ("name", "prefix"), [("a.csv", "x,text\n1,a\n2,b\n3,"), ("a.txt", "a b\n" * 3)]
)
def test_row_above_size_limit_raises(name, prefix, working_directory):
    (working_directory / name).write_text(prefix + "a" * (65 << 20) + "\n")
    with pytest.raises(ValueError, match=r"row 4 .*64 MiB"):
        fx.read(name, **{"text": "text"} if name == "a.csv" else {}).collect()

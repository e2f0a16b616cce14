"""Table formats and types are inferred or, if ambiguous, raise an error naming the option."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

import fx
from fx.core.schema import infer_target_kind


@pytest.fixture
def read_table(working_directory):
    def read_content(content, name="a.csv", file_encoding="utf-8", **options):
        (working_directory / name).write_text(content, file_encoding)
        return fx.read(name, **options).collect()

    return read_content


def test_integer_prefix_does_not_determine_decimal_separator(read_table):
    csv_prefix = "a;b\n" + "0;1\n0;2\n" * 10_500
    with pytest.raises(ValueError, match="'9,998' may mark decimals or thousands"):
        read_table(csv_prefix + "9,998;1\n")
    assert read_table(csv_prefix + "9,998;1\n", decimal=",").values["a"].iloc[-1] == 9.998
    assert read_table(csv_prefix + "9,998;1\n0,5;1\n").values["a"].iloc[-2] == 9.998


def test_decimal_separator_is_inferred_per_shard(working_directory):
    (working_directory / "1.csv").write_text("a,b\n1.5,2.25\n2.5,3\n")
    (working_directory / "2.csv").write_text("a;b\n4.250;12,50\n1,125;3\n")
    assert fx.read(working_directory).collect().values.to_numpy().tolist()[2:] == [
        [4250, 12.5],
        [1.125, 3],
    ]


@pytest.mark.parametrize(
    ("content", "columns", "row_count"),
    [
        ("gene,0,6,12,24\nx,5,3,9,1\nx,2,8,4,4\n", ["gene", "0", "6", "12", "24"], 2),
        ("gene,1,6,12\nx,5.5,3.1,9.2\nx,2.5,8.1,4.4\n", ["gene", "1", "6", "12"], 2),
        ("5,30,200\n4.6,29.1,190.4\n5.2,31.5,207.7\n", ["column1", "column2", "column3"], 3),
        ("dose\n" + "5 mg\n10 mg\n" * 12, ["dose"], 24),
        ("a,b\n-,-\n1,2\n5,3\n", ["a", "b"], 3),
        ("-,-\n1,2\n5,3\n", ["column1", "column2"], 3),
        ("1,2\n5,3\n4,1\n", ["column1", "column2"], 3),
        ("# x y\n1.5e+00 2.0e+00\n3.0e+00 1.0e+00\n", ["x", "y"], 2),
        ("  1.5   2\n\n 13.5   1\n", ["column1", "column2"], 2),
    ],
)
def test_header_is_inferred(content, columns, row_count, read_table):
    frame = read_table(content).values
    assert (list(frame), len(frame)) == (columns, row_count)


def test_ambiguous_header_raises(read_table):
    with pytest.raises(ValueError, match="--header or --no-header"):
        read_table("1,2,3\n5,3,9\n4,1,2\n")
    assert len(read_table("1,2,3\n5,3,9\n4,1,2\n", header=False)) == 3


@pytest.mark.parametrize("label", ["Total général", "TOTAL SALES", "合計", ""])
@pytest.mark.parametrize("row_count", [5, 70_000])
def test_totals_row_is_detected_by_column_sums(label, row_count, read_table, rng):
    frame = pd.DataFrame(rng.gamma(2, 100, (row_count, 3)).round(2), columns=list("abc"))
    frame.insert(0, "year", rng.integers(2020, 2024, row_count))
    csv_body, column_sums = frame.to_csv(index=False), frame.sum().round(2)
    with pytest.warns(UserWarning, match=f"row {row_count + 2} holds totals"):
        assert (
            len(read_table(csv_body + f"{label},{column_sums.a},{column_sums.b},\n\n")) == row_count
        )
    assert (
        len(read_table(csv_body + f"2021,{column_sums.a * 1.1},{column_sums.b * 0.9},1\n"))
        == row_count + 1
    )


@pytest.mark.parametrize(
    "body",
    [
        "ann,1,2\nbob,2,1\ncy,3,3\n",
        "a,0,0\nb,1,0\nc,0,1\nd,1,1\ne,0,0\nf,2,2\n",
        "".join(f"s{i},{2**i},{3 * 2**i}\n" for i in range(12)),
    ],
)
def test_coincidental_sum_row_is_data(body, read_table):
    assert len(read_table("name,a,b\n" + body)) == body.count("\n")


def test_keep_totals_retains_totals_row(read_table):
    assert len(read_table("name,a\nx,1\ny,2\nTotal,3\n", keep_totals=True)) == 3


@pytest.mark.parametrize("first_cells", [["ND", "<1"], ["not measured"] * 2, ["lost", "broken"]])
def test_first_row_of_missing_values_is_data(first_cells, read_table):
    csv_text = f"name,a,b\nann,{','.join(first_cells)}\n" + "x,1.5,2\ny,3,4.5\n" * 20
    assert len(read_table(csv_text, missing=first_cells)) == 41
    with pytest.raises(ValueError, match="row 2, column 'a'"):
        read_table(csv_text)


def test_increasing_first_row_in_data_range_raises(read_table, rng):
    csv_body = pd.DataFrame(rng.integers(30, size=(50, 4))).to_csv(index=False, header=False)
    with pytest.raises(ValueError, match="--header or --no-header"):
        read_table("0,3,7,9\n" + csv_body)


def test_random_tables_preserve_row_count(read_table, rng):
    for _ in range(150):
        cell_values = rng.integers(-3, 30, size=(rng.integers(3, 9), rng.integers(1, 4)))
        assert len(
            read_table(pd.DataFrame(cell_values).add_prefix("c").to_csv(index=False))
        ) == len(cell_values)


def test_jsonl_libsvm_and_text_formats_give_same_values(working_directory, iris):
    frame = pd.DataFrame(iris[0], columns=list("abcd"))
    frame.to_json("a.jsonl", orient="records", lines=True), frame.T.to_csv("genes.csv")
    np.savetxt("a.data", iris[0]), dump_svmlight_file(*iris, "a.libsvm", zero_based=False)
    (working_directory / "a.csv").write_text(
        "a title\nand 1,2\n" + frame.to_csv(index=False, sep=":")
    )
    options_by_file = {
        "a.csv": {"skip_rows": 2, "separator": ":"},
        "genes.csv": {"transpose": True},
    }
    for file_name in ("a.jsonl", "a.data", "a.libsvm", *options_by_file):
        np.testing.assert_allclose(
            fx.read(file_name, **options_by_file.get(file_name, {})).collect().values, iris[0]
        )
    assert list(fx.read("genes.csv", transpose=True).head.values) == list("abcd")
    frame.astype(str).to_json("quoted.jsonl", orient="records", lines=True)
    np.testing.assert_allclose(fx.read("quoted.jsonl").collect().values, iris[0])
    (working_directory / "later.libsvm").write_text("1 2:3.5\n")
    model = fx.Model.of(fx.PCA().fit(fx.read("a.libsvm")))
    assert model.read("later.libsvm").collect().values.tolist() == [[0, 3.5, 0, 0]]
    (working_directory / "short.data").write_text("1.5 2 3\n" * 30 + "1.5 2\n")
    with pytest.raises(ValueError, match="row 31 has 2 cells"):
        fx.read("short.data").collect()


@pytest.mark.parametrize(
    ("name", "row_count", "numeric_count", "category_count"),
    [
        ("auto-mpg.data", 398, 8, 0),
        ("ozone.txt", 112, 11, 2),
        ("seeds_dataset.txt", 210, 8, 0),
        ("wdbc.data", 569, 30, 1),
        ("diabetes.arff", 768, 8, 1),
    ],
)
def test_public_files_have_expected_schema(
    name, row_count, numeric_count, category_count, data_directory
):
    source = fx.read(data_directory / "as_found" / name)
    assert (len(source.collect()), len(source.schema.get_columns("category"))) == (
        row_count,
        category_count,
    )
    assert len(source.schema.get_columns("number")) == numeric_count


def test_public_files_give_reference_values(data_directory):
    wdbc = fx.read(data_directory / "as_found/wdbc.data", target="2")
    assert fx.PCA(1).fit(wdbc).explained_variance_ratio_[0] == pytest.approx(0.9820, abs=5e-5)
    ames = fx.read(data_directory / "as_found/ames_train.csv", target="SalePrice")
    preprocessor = fx.TablePreparation().fit(ames)
    column_sums = dict(
        zip(
            preprocessor.get_feature_names_out(),
            preprocessor.transform(ames).sum(axis=0),
            strict=True,
        )
    )
    assert (column_sums["MasVnrType=none"], column_sums["MasVnrType=(missing)"]) == (864, 8)
    assert ames.schema.target.kind == "quantity"


@pytest.mark.parametrize(
    ("encoding", "towns"),
    [
        ("cp1251", ["Москва", "Казань"]),
        ("cp1251", ["да", "нет"]),
        ("gbk", ["男", "女"]),
        ("gbk", ["北京", "上海"]),
        ("cp1253", ["Αθήνα", "Πάτρα"]),
    ],
)
def test_non_western_encoding_requires_encoding_option(encoding, towns, read_table, rng):
    frame = pd.DataFrame(rng.normal(size=(40, 12))).add_prefix("c")
    for table in (frame.assign(town=towns * 20), frame.rename(columns={"c0": towns[0]})):
        with pytest.raises(ValueError, match="--encoding"):
            read_table(table.to_csv(index=False), file_encoding=encoding)
        actual_frame = fx.read("a.csv", encoding=encoding).collect().values
        assert actual_frame.astype(str).columns.tolist() == list(table)
        assert actual_frame.iloc[1, -1] == table.iloc[1, -1]


@pytest.mark.parametrize(
    "word", ["größe", "prix (€)", "°C", "São Paulo", "µg/m³", "año", "Größé", "Côte d’Ivoire"]
)
def test_cp1252_encoding_is_detected(word, read_table):
    assert list(read_table(f"{word};b\n1,5;2\n2,5;1\n", file_encoding="cp1252").values) == [
        word,
        "b",
    ]


def test_text_file_type_is_consistent_across_commands(run_cli, iris, working_directory):
    np.savetxt("table.txt", iris[0], delimiter="\t")
    (working_directory / "prose.txt").write_text(
        "one cat, two dogs\nthree cats\nno dogs, at all\nfour fish\n"
    )
    for name, column_usage in (("table", "numbers (4)"), ("prose", "documents (1)")):
        assert f"Used as {column_usage}" in run_cli(
            "tsne", f"{name}.txt", "--max-iter", 9, "--out", f"{name}.csv"
        )
    assert "reads as documents" in run_cli("fit", "pca", "prose.txt", "--out", "model", fails=True)


def test_only_rare_case_variants_are_merged(run_cli, working_directory, rng):
    genes = rng.permutation(["AA"] * 160 + ["Aa"] * 38 + ["aa"] * 2)
    frame = pd.DataFrame(
        {"gene": genes, "town": ["Bonn", "Köln"] * 99 + ["BONN", "köln "], "y": genes}
    )
    frame.assign(answer=["Yes", "No"] * 99 + ["YES", "No"]).to_csv("a.csv", index=False)
    output = run_cli("fit", "gain", "a.csv", "--target", "answer", "--out", "model")
    assert "letter case typos: town (2)" in output
    assert "in the target: YES to Yes (1)" in output
    fitted_categories = fx.load("model")[0].categories_
    assert (fitted_categories["gene"], fitted_categories["town"]) == (
        ["AA", "Aa", "aa"],
        ["bonn", "köln"],
    )
    assert set(fx.read("a.csv", target="y").collect().labels) == {"AA", "Aa", "aa"}


def test_missing_value_tokens_depend_on_column_type(read_table):
    csv_text = "kind,cost,size\nNone,$5,-999\n-,-,2\n?,$7.5,-\n,$ -,4\nNA,$1,1\nNone,,1\n"
    batch = read_table(csv_text)
    np.testing.assert_array_equal(batch.values["cost"], [5, 0, 7.5, 0, 1, np.nan])
    assert fx.TablePreparation().fit(fx.read("a.csv")).categories_["kind"] == [
        "(missing)",
        "-",
        "?",
        "none",
    ]
    source = fx.read("a.csv", missing=["-", "-999", "None"])
    assert source.collect().values[["cost", "size"]].isna().sum().tolist() == [2, 2]
    assert fx.TablePreparation().fit(source).categories_["kind"] == ["(missing)", "?", "na"]


def test_target_kind_is_inferred_from_labels(run_cli, rng):
    for labels, target_kind in (
        (np.arange(500) % 25, "classes"),
        (np.delete(np.arange(25), 7).repeat(40), "classes"),
        (rng.integers(1000, size=5000), "classes"),
        (rng.choice(np.arange(30) * 37 + 10_000, 900), "classes"),
        (rng.integers(18, 90, 5000), "quantity"),
        (rng.geometric(0.1, 2000), "quantity"),
        (rng.integers(50, 700, 1400) * 500, "quantity"),
        (np.array([0.5, 1, 0.5]), "quantity"),
    ):
        assert infer_target_kind(labels) == target_kind
    y = np.arange(500) % 25
    assert fx.information_gain((y % 2)[:, None], y)[0] == pytest.approx(1, abs=0.01)
    table = pd.DataFrame({"a": rng.normal(size=500), "price": rng.integers(50, 700, 500) * 500})
    table.to_csv("a.csv", index=False)
    command = ("fit", "lda", "a.csv", "--target", "price", "--out", "model")
    assert "--target-kind classes" in run_cli(*command, fails=True)
    assert "price, is read as classes" in run_cli(*command, "--target-kind", "classes")
    with pytest.raises(ValueError, match="is a quantity"):
        fx.LDA().fit(table[["a"]], table["price"])


def test_column_types_are_independent_of_partitioning(working_directory, rng):
    frame = pd.DataFrame({"town": list("xyz") * 40, "late": np.r_[[np.nan] * 30, rng.random(90)]})
    frame["age"] = np.r_[1:21, rng.integers(90, size=100)]
    (working_directory / "shards").mkdir()
    frame[:3].to_csv("shards/1.csv", index=False), frame[3:].to_csv("shards/2.csv", index=False)
    frame.to_parquet("a.parquet", row_group_size=20)
    for name in ("shards", "a.parquet"):
        assert fx.read(name).schema.kinds == {"town": "category", "late": "number", "age": "number"}


def test_long_integers_are_identifiers_and_large_floats_are_numeric(read_table, rng):
    csv_text = "".join(f"{rng.integers(10**5, 10**8)},{rng.random():.3f}\n" for _ in range(40))
    assert list(read_table(csv_text).ids) == ["column1"]
    csv_body = "".join(
        f"{10**17 + row_index if row_index % 2 else ''},{row_index % 7}.5\n"
        for row_index in range(120)
    )
    assert list(read_table("card,a\n" + csv_body).ids) == ["card"]
    workbook = openpyxl.Workbook()
    for row_index in (["mass", "a"], [1.2e17, 1.5], [3e16, 2.5], [5, 2.5]):
        workbook.active.append(row_index)
    workbook.save("a.xlsx")
    assert fx.read("a.xlsx").collect().values["mass"].tolist() == [1.2e17, 3e16, 5]


def test_extracted_features_are_not_standardized_in_any_format(run_cli, digits):
    np.savez("a.npz", X=digits[0][:200], y=digits[1][:200])
    run_cli("fit", "pca", "a.npz", "--n-components", 40, "--out", "pca")
    for suffix in ("npy", "parquet", "csv"):
        run_cli("transform", "pca", "a.npz", "--out", f"f.{suffix}")
        run_cli("tsne", f"f.{suffix}", "--max-iter", 15, "--out", f"{suffix}.npy")
        np.testing.assert_allclose(np.load(f"{suffix}.npy"), np.load("npy.npy"), atol=1e-2)


def test_transform_warns_on_distribution_shift(run_cli, rng):
    frame = pd.DataFrame(1 + rng.random((50, 4)), columns=list("abcd")).assign(town=list("xy") * 25)
    frame.assign(a=frame["a"].where(frame.index > 3)).to_csv("a.csv", index=False)
    output = run_cli("fit", "--target", "d", "pca", "a.csv", "--out", "model")
    assert "Read 50 rows of a.csv, with the header in row 1" in output
    assert "Imputed missing values: a (4)" in output
    assert "warning" not in output + run_cli("transform", "model", "a.csv", "--out", "same.csv")
    frame.assign(a=None, b=frame["b"] * 1000, c=frame["c"] / 1000, town="z").to_csv("b.csv")
    output = run_cli("transform", "model", "b.csv", "--out", "other.csv")
    for message in ("'a' is empty", "'b' is far outside", "'c' is far outside", "'town' has only"):
        assert f"b.csv, column {message}" in output


def test_frame_strings_are_parsed_like_file_cells(read_table):
    frame = pd.DataFrame(
        {"n": [1, 2.5, None], "share": ["51%", "7 %", "NA"], "code": ["01", "02", "01"]},
        dtype=object,
    )
    frame["day"] = ["2024-01-31", "2024-02-01", "2024-02-05"]
    preprocessor = fx.TablePreparation().fit(frame.assign(when=pd.to_datetime(frame["day"])))
    assert preprocessor.get_feature_names_out().tolist() == ["n", "share", "code=01", "code=02"]
    assert preprocessor.fills_ == pytest.approx({"n": 1.75, "share": 0.29})
    categorical_frame = read_table("a,b\n1,2.5\n2,3.5\n1,1\n", categorical=["a"]).values
    assert fx.TablePreparation().fit(categorical_frame).categories_ == {"a": ["1", "2"]}


def test_train_and_val_directories_are_splits(make_image_files):
    make_image_files(4, directory="pets/train"), make_image_files(2, start=4, directory="pets/val")
    row_counts = {split: len(fx.read("pets", split=split).collect()) for split in ("train", "test")}
    batch = fx.read("pets", split="all").collect()
    assert row_counts == {"train": 4, "test": 2}
    assert set(batch.labels) == {"a", "b"}
    assert batch.ids["split"].tolist() == ["train"] * 4 + ["val"] * 2


def test_lsa_selects_longest_text_column(run_cli):
    reviews = [
        "とても美味しかったです、また来ます",
        "配達が遅くて冷めていました",
        "とても美味しかったです",
    ]
    pd.DataFrame({"id": ["r 1", "r 2", "r 3"], "body": reviews}).to_csv("a.csv", index=False)
    assert "documents (1): body" in run_cli(
        "fit", "lsa", "a.csv", "--n-components", 1, "--out", "m"
    )


def test_target_name_may_equal_method_name(run_cli, iris):
    pd.DataFrame(iris[0]).add_prefix("c").assign(gain=iris[1]).to_csv("g.csv", index=False)
    assert "LDA: 2 features" in run_cli("fit", "--target", "gain", "lda", "g.csv", "--out", "model")


def test_jsonl_nan_literal_is_missing_value(working_directory):
    (working_directory / "a.jsonl").write_text(
        '{"x": NaN, "NaN": "\\": NaN,"}\n{"x": 2.5, "NaN": "b"}\n'
    )
    frame = fx.read("a.jsonl", keep=["NaN"]).collect().values
    assert frame["NaN"].tolist() == ['": NaN,', "b"]
    np.testing.assert_array_equal(frame["x"], [np.nan, 2.5])


def test_dash_unit_row_and_trailing_blank_lines_are_skipped(working_directory):
    (working_directory / "a.csv").write_text("town,x,y\n,-,-\na,1.5,2\na,2.5,7\nb,0.5,3\na,1,1\n")
    assert fx.read("a.csv").collect().values["x"].tolist() == [1.5, 2.5, 0.5, 1]
    (working_directory / "a.txt").write_text("a red fox\n\na brown hen\n\n  \n")
    assert len(fx.read("a.txt").collect()) == 3


@pytest.mark.parametrize("header", ["", "a,b,c,d\n"])
def test_non_numeric_cell_in_first_row_raises(header, working_directory, iris):
    csv_body = "".join(",".join(map(str, row)) + "\n" for row in iris[0][:40])
    (working_directory / "a.csv").write_text(f"{header}about {csv_body}")
    with pytest.raises(ValueError, match=r"about 5\.1"):
        fx.read("a.csv").collect()

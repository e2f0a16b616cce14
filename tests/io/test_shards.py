"""No shard or row of a table is skipped without a warning or an error."""

import numpy as np
import pandas as pd
import pytest

import fx


def make_shard(start):
    return pd.DataFrame({"a": np.arange(start, start + 5) / 2, "b": [0.5, 1.5, 0.5, 2.5, 1.5]})


def test_mixed_format_shards_are_concatenated(working_directory):
    make_shard(0).to_csv("1.csv", index=False), make_shard(5).to_csv("2.csv.gz", index=False)
    (
        make_shard(10).to_csv("3.tsv", sep="\t", index=False),
        make_shard(15).to_excel("4.xlsx", index=False),
    )
    assert fx.read(working_directory).collect().values["a"].tolist() == [
        row_index / 2 for row_index in range(20)
    ]
    (
        make_shard(20).to_json("5.json"),
        make_shard(25).to_csv("6.txt"),
        (working_directory / "_SUCCESS").touch(),
    )
    with pytest.warns(UserWarning, match=r"not read as shards of .*: 5\.json, 6\.txt$"):
        fx.read(working_directory)


@pytest.mark.parametrize("other_name", ["1.xlsx", "1.csv.gz", "2.parquet"])
def test_possible_duplicate_shard_raises(other_name, working_directory):
    make_shard(0).to_csv("1.csv"), (working_directory / other_name).touch()
    with pytest.raises(ValueError, match=f"holds both 1.csv and {other_name}"):
        fx.read(working_directory)


@pytest.mark.parametrize("cell_length", [200_000, 3_000_000, 9_000_000])
@pytest.mark.parametrize("row", [0, 40_000])
def test_cell_longer_than_block_is_read(row, cell_length, working_directory):
    texts = ["a few words, to fill more than one block"] * 40_003
    texts[row] = "long, with\nbreaks" + "x" * cell_length
    table = pd.DataFrame({"text": texts, "a": np.arange(len(texts)) / 2})
    table[-2:].to_csv("1.csv", index=False), table.to_csv("2.csv", index=False)
    batch = fx.read(working_directory, id=["text"]).collect()
    assert batch.ids["text"][2:].tolist() == texts
    assert batch.values["a"][2:].tolist() == table["a"].tolist()

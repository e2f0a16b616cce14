import numpy as np
import pandas as pd
import pytest

import fx


@pytest.fixture
def blobs(rng):
    y = np.repeat(range(4), [200, 100, 50, 4])
    return rng.normal(size=(len(y), 4)) + 20 * np.eye(4)[y], y


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_samples_are_central_rows_of_groups_by_size(device, blobs):
    x, y = blobs
    distances = np.linalg.norm(x - pd.DataFrame(x).groupby(y).transform("mean"), axis=1)
    expected = pd.Series(distances).groupby(y).idxmin().tolist()
    assert fx.select_samples(x, 4, device=device).tolist() == expected


@pytest.mark.parametrize("labeled", [[0, 1, 310], np.isin(range(354), [0, 1, 310])])
def test_samples_cover_groups_without_labels(labeled, blobs):
    x, y = blobs
    assert sorted(y[fx.select_samples(x, 2, labeled=labeled)]) == [1, 3]


@pytest.mark.parametrize("seed", range(5))
def test_samples_are_distinct_and_unlabeled_despite_duplicates(seed):
    rng = np.random.default_rng(seed)
    x, labeled = rng.integers(2, size=(30, 2)), rng.permutation(30)[: rng.integers(20)]
    indices = fx.select_samples(x, count := rng.integers(1, 31 - len(labeled)), labeled=labeled)
    assert len(set(indices) - set(labeled)) == len(indices) == count


@pytest.mark.parametrize(
    ("count", "labeled", "message"),
    [(354, [0], "only 353 unlabeled rows"), (1, [354], "from 0 to 353"), (1, [True], "a mask")],
)
def test_invalid_arguments_raise(count, labeled, message, blobs):
    with pytest.raises(fx.FxError, match=message):
        fx.select_samples(blobs[0], count, labeled=labeled)


def test_command_adds_to_labeled_column_and_earlier_output(run_cli, blobs):
    x, y = blobs
    table = pd.DataFrame(x).add_prefix("m").assign(group=y)
    table.assign(label=["big"] + [None] * 353).to_csv("data.csv", index=False)
    arguments = ["sample", "data.csv", "--id", "group", "--labeled", "label"]
    run_cli(*arguments, "-n", 2, "--out", "first.csv")
    run_cli(*arguments, "first.csv", "-n", 1, "--out", "second.csv")
    groups = [*pd.read_csv("first.csv")["group"], *pd.read_csv("second.csv")["group"]]
    assert sorted(groups) == [1, 2, 3]


def test_zero_row_is_not_chosen_as_center_of_diffuse_rows():
    assert fx.select_samples(np.eye(9)[:, 1:], 1, metric="cosine")[0] != 0

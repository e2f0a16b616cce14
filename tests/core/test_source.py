import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import fx
from fx.core.batch import Batch
from fx.core.source import Source, as_source


def make_partitioned_source(x, batch_size):
    batches = [
        Batch(x[start : start + batch_size], numbers=range(start, start + batch_size))
        for start in range(0, len(x), batch_size)
    ]
    return Source([lambda batch=batch: [batch] for batch in batches])


@pytest.mark.parametrize("shard_count", [1, 2, 3, 9])
def test_shards_partition_rows_in_order(shard_count):
    x = np.arange(14.0).reshape(7, 2)
    for source in (as_source(x), make_partitioned_source(x, 2)):
        shards = [source.shard(index, shard_count) for index in range(shard_count)]
        np.testing.assert_array_equal(
            np.concatenate([batch.values for shard in shards for batch in shard]), x
        )
        assert all(shard.head.values.shape[1] == 2 for shard in shards)


def test_split_and_sample_are_uniform_and_reproducible():
    x = np.arange(10_000.0)[:, None]
    for source in (as_source(x), make_partitioned_source(x, 100)):
        train_values, test_values = (
            subset.collect().values[:, 0] for subset in source.split_rows(0.2, seed=1)
        )
        assert len(test_values) == 2000
        assert sorted([*train_values, *test_values]) == x[:, 0].tolist()
        np.testing.assert_array_equal(
            source.split_rows(0.2, seed=1)[1].collect().values[:, 0], test_values
        )
        sample = source.sample_rows(500, seed=0).values[:, 0]
        assert len(sample) == 500
        assert (np.diff(sample) > 0).all()
        assert 4500 < sample.mean() < 5500


def test_all_stream_types_give_same_fit(iris):
    x, y = iris

    def iter_reused_buffer():
        buffer = np.empty((10, 4))
        for start in range(0, 150, 10):
            buffer[:] = x[start : start + 10]
            yield buffer, y[start : start + 10]

    loader = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), 7, shuffle=True)
    xy_batches = list(zip(np.split(x, 5), np.split(y, 5), strict=True))
    frame_stream = (
        (pd.DataFrame(rows, copy=False), labels) for rows, labels in iter_reused_buffer()
    )
    for stream in (
        iter_reused_buffer(),
        tqdm(iter_reused_buffer()),
        frame_stream,
        loader,
        xy_batches,
    ):
        np.testing.assert_allclose(fx.LDA().fit(stream).components_, fx.LDA().fit(x, y).components_)


def test_stream_error_reports_row_of_invalid_value(iris):
    x = iris[0].copy()
    x[123, 1] = np.nan
    with pytest.raises(ValueError, match="row 123, column 1 is NaN"):
        fx.PCA().fit(iter(np.split(x, 15)))
    with pytest.raises(ValueError, match="reads X twice"):
        fx.PCA().fit_transform(iter([iris[0]]))


def test_wrapped_one_shot_iterator_loses_no_rows(rng):
    x = rng.normal(size=(1200, 1025))
    assert fx.PCA(2).fit(tqdm(iter(np.split(x, 12)))).moments_.count == 1200
    with pytest.raises(ValueError, match="no rows the second time"):
        fx.PCA(2, solver="iterative").fit(tqdm(iter(np.split(x[:, :9], 12))))
    with pytest.raises(ValueError, match="images or batches"):
        fx.PCA(2).fit(list(np.zeros((5, 8, 8))))

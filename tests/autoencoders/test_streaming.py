"""Training data that is streamed from disk or from a loader in every epoch."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import IterableDataset

import fx
from fx.autoencoders.training.data import TrainingData
from fx.core.layout import Layout

ROW_COUNT = 20_000


def split_sorted_file(file_name):
    rows = np.c_[np.arange(ROW_COUNT) + 0.5, np.ones(ROW_COUNT)]
    np.save("rows.npy", rows)
    pd.DataFrame(rows, columns=["a", "b"]).to_csv("rows.csv.gz", index=False)
    return TrainingData().split_rows(fx.read(file_name), Layout((2,)), "model", 0.1, 0, 100_000)


@pytest.mark.parametrize("file_name", ["rows.csv.gz", "rows.npy"])
def test_batches_of_sorted_file_span_all_row_ranges(file_name, working_directory):
    split = split_sorted_file(file_name)
    train_rows = np.asarray(split.train.collect().values)[:, 0]
    batches = torch.stack([*split.make_batches(len(train_rows), 200)])[:, :, 0].numpy()
    assert all(len(np.unique(batch * 10 // ROW_COUNT)) == 10 for batch in batches[:-2])
    assert len(np.unique(batches)) == batches.size > len(train_rows) - 200
    assert np.isin(batches, train_rows).all()


def test_full_disk_falls_back_to_streaming_with_warning(working_directory, monkeypatch):
    split = split_sorted_file("rows.csv.gz")
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 0}))
    with pytest.warns(UserWarning, match="no room .* shuffled only within memory_limit"):
        assert len([*split.make_batches(1000, 100)]) == 10


class NoisyDataset(IterableDataset):
    def __init__(self, noise):
        self.rows, self.noise = torch.rand(100, 6, generator=torch.Generator()), noise

    def __iter__(self):
        return iter(self.rows + self.noise * torch.randn(100, 6))


def test_nondeterministic_stream_has_no_validation_error():
    model = fx.DenseAutoencoder(2, hidden=[4], max_epochs=1, random_state=0)
    assert model.fit(NoisyDataset(0)).validation_error_ > 0
    with pytest.warns(UserWarning, match="other rows in each pass"):
        assert model.fit(NoisyDataset(0.01)).validation_error_ is None

import numpy as np
import pandas as pd
import pytest

import fx
from fx.workflows.base import resolve_arguments
from fx.workflows.loading import prepare_collection


@pytest.fixture
def table(rng):
    """A table with uniform numbers, in which only row 7 has the category "rare"."""
    kinds = np.where(np.arange(200) == 7, "rare", np.where(np.arange(200) % 2, "odd", "even"))
    numbers = rng.random((200, 4)) * [1, 10, 100, 1000]
    numbers[7] = numbers.mean(axis=0)
    return pd.DataFrame(numbers, columns=[*"abcd"]).assign(kind=kinds)


def test_only_indicators_and_constant_columns_keep_their_scale():
    x = np.array([[0, 0, 0, 5], [0, 0.5, 0, 5], [0, 1, 0, 5], [1, 1, 2, 5]])
    scale = [1, x[:, 1].std(ddof=1), x[:, 2].std(ddof=1), 1]
    np.testing.assert_allclose(fx.TableScaler().fit_transform(x), (x - x.mean(axis=0)) / scale)


def test_rare_category_is_no_outlier(table):
    assert 7 not in fx.find_outliers(table).index


def test_default_steps_scale_like_kmeans_after_saving(table, tmp_path):
    collection = prepare_collection(*resolve_arguments(table, None, {}), None, "cpu")
    collection.steps.save(tmp_path / "steps.safetensors")
    x = fx.load(tmp_path / "steps.safetensors").transform(table)
    kmeans = fx.KMeans(1, standardize=True)
    expected = kmeans.fit_transform(fx.TablePreparation().fit_transform(table))[:, 0]
    np.testing.assert_allclose(np.linalg.norm(x, axis=1), expected, rtol=1e-4)

from functools import reduce

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from fx.linalg.moments import Moments


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("product_dtype", [torch.float64, torch.float32])
def test_merged_moments_match_float64_reference(seed, product_dtype):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(90, 5)) * [1, 2, 3, 4, 0] + 1e4 + 0.1).astype("f4")
    labels = np.sort(rng.choice(["a", "b", "c"], 90))[::-1]
    partitions = np.split(np.arange(90), np.sort(rng.choice(np.arange(1, 90), 12, replace=False)))
    partial_moments = (
        Moments.from_dense(torch.tensor(x[indices]), labels[indices], scatter_dtype=product_dtype)
        for indices in partitions
    )
    moments, x_float64 = reduce(Moments.merge, partial_moments), x.astype("f8")
    tolerance = 1e-9 if product_dtype == torch.float64 else 1e-5
    assert moments.classes == ["a", "b", "c"]
    assert moments.constant_mask.tolist() == [False] * 4 + [True]
    assert moments.variance[4] == 0
    np.testing.assert_allclose(moments.covariance, np.cov(x_float64.T), atol=tolerance)
    for index, name in enumerate(moments.classes):
        class_rows = x_float64[labels == name]
        np.testing.assert_allclose(
            moments.means[index], class_rows.mean(axis=0), atol=tolerance, rtol=0
        )
        np.testing.assert_allclose(
            moments.squares[index] / len(class_rows), class_rows.var(axis=0), atol=tolerance
        )


def test_tiny_variance_is_not_constant(rng):
    moments = Moments.from_dense(
        torch.tensor(np.c_[np.full(1000, 14.62), 1e-12 * rng.normal(size=1000)])
    )
    assert moments.constant_mask.tolist() == [True, False]
    np.testing.assert_allclose(moments.correlation, [[0, 0], [0, 1]], atol=1e-12)


def test_sparse_moments_match_dense(rng):
    x, labels = (
        sp.random_array((60, 9), density=0.3, rng=rng, format="csr"),
        rng.integers(3, size=60),
    )
    sparse_moments, dense_moments = (
        Moments.from_sparse(x, labels),
        Moments.from_dense(torch.tensor(x.toarray()), labels),
    )
    for name, tensor in sparse_moments.get_tensors().items():
        torch.testing.assert_close(tensor, getattr(dense_moments, name))

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fx.linalg import matmul
from fx.runtime.parallel import limit_intra_op_threads


@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("order", "CF")
def test_matmul_backends_match_numpy_values_and_gradients(has_avx512, order, rng, monkeypatch):
    monkeypatch.setattr(matmul, "_HAS_AVX512", has_avx512)
    x_array, weight_array, bias_array = (
        rng.normal(size=shape) for shape in ((400, 300), (50, 300), 50)
    )
    x, weight, bias = (
        torch.tensor(array.astype("f4", order=order))
        for array in (x_array, weight_array, bias_array)
    )
    with limit_intra_op_threads(), torch.no_grad(), matmul.use_fast_linear(x.device, len(x)):
        np.testing.assert_allclose(
            F.linear(x, weight, bias), x_array @ weight_array.T + bias_array, atol=1e-3
        )
        np.testing.assert_allclose(matmul.compute_gram(x), x_array.T @ x_array, atol=1e-2)
    with matmul.use_fast_linear(x.device, len(x)):
        product = F.linear(x.requires_grad_(), weight, bias)
    product.sum().backward()
    np.testing.assert_allclose(product.detach(), x_array @ weight_array.T + bias_array, atol=1e-3)
    np.testing.assert_allclose(x.grad, np.tile(weight_array.sum(axis=0), (400, 1)), atol=1e-4)

"""Matrix multiplication, dispatched to the fastest backend for the input.

On the CPU torch uses MKL, with no symmetric product. On AMD processors with AVX-512, MKL reaches
25-50% of peak throughput, while oneDNN (torch's convolutions) and NumPy's BLAS reach the peak. With
AVX2, MKL is as fast as both, and twice as fast as oneDNN in the backward pass.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fx.runtime.memory import GPU_CHUNK_NUMEL

MAX_FLOAT32_ROWS = 2048
"""The maximum length of a sequential float32 sum of products with a relative error near 1e-5."""

_MIN_DISPATCH_FLOPS = 1 << 22  # multiplications
_MIN_THREADED_FLOPS = 1 << 32
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b, without gradients."""
    # NumPy's BLAS threads keep spinning after a call, which delays torch's threads.
    min_flops = _MIN_DISPATCH_FLOPS >> 4 if torch.get_num_threads() == 1 else _MIN_THREADED_FLOPS
    is_cpu_matrix = a.is_cpu and a.ndim == b.ndim == 2
    if is_cpu_matrix and a.numel() * b.shape[1] > min_flops:
        with np.errstate(all="ignore"):  # As in torch, the caller checks for overflow.
            return torch.from_numpy(a.numpy() @ b.numpy())
    return a @ b


def sum_outer_products(a: Tensor, b: Tensor) -> Tensor:
    """Return aᵀb in float64, for matrices with the same row count.

    CPU BLAS sums in blocks. A GPU may sum sequentially, which in float32 loses one digit per
    tenfold increase in length, so there each block is summed in float32 and the blocks in float64.
    """
    if a.is_cpu or a.dtype == torch.float64 or len(a) <= MAX_FLOAT32_ROWS:
        return multiply_matrices(a.T, b).double()
    end = len(a) // MAX_FLOAT32_ROWS * MAX_FLOAT32_ROWS
    product = (a[end:].T @ b[end:]).double()
    blocks_per_batch = max(1, GPU_CHUNK_NUMEL // product.numel())  # Blocks per batched product.
    a_blocks, b_blocks = (
        x[:end].unflatten(0, (-1, MAX_FLOAT32_ROWS)).split(blocks_per_batch) for x in (a, b)
    )
    for a_block, b_block in zip(a_blocks, b_blocks, strict=True):
        product += (a_block.mT @ b_block).sum(dim=0, dtype=torch.float64)
    return product


def compute_gram(x: Tensor) -> Tensor:
    """Return xᵀx for `x` of shape (..., rows, columns). NumPy exploits the symmetry."""
    return multiply_matrices(x.mT, x)


def use_fast_linear(device: torch.device, n_rows: int) -> AbstractContextManager[object]:
    """Dispatch `F.linear` to the fastest backend in this block, on the calling thread.

    `transform` and training use this, so that `forward` remains plain, exportable torch.
    """
    has_backend = _HAS_AVX512 or (torch.get_num_threads() == 1 and not torch.is_grad_enabled())
    is_faster = device.type == "cpu" and n_rows >= 32 and has_backend
    return _FastLinearMode() if is_faster else nullcontext()


class _FastLinearMode(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        return (_dispatch_linear if function is F.linear else function)(*args, **(kwargs or {}))


def _dispatch_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_large = x.ndim == 2 and len(x) >= 32 and len(x) * weight.numel() > _MIN_DISPATCH_FLOPS
    if not (is_large and x.is_cpu) or x.itemsize < 4 or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    if torch.get_num_threads() == 1 and not torch.is_grad_enabled():
        output = multiply_matrices(x.detach(), weight.detach().T)
        return output if bias is None else output.add_(bias)
    if not (_HAS_AVX512 and x.dtype == torch.float32 and x.is_contiguous()):
        return F.linear(x, weight, bias)
    # A 1×1 convolution over a channels-last column of pixels is the same product.
    pixels = x.view(1, -1, 1, x.shape[1]).permute(0, 3, 1, 2)
    output = F.conv2d(pixels, weight[:, :, None, None], bias)
    return output.permute(0, 2, 3, 1).reshape(-1, len(weight))


def sum_by_cluster(x: Tensor, labels: Tensor, n_clusters: int) -> tuple[Tensor, Tensor]:
    """Return the sum and the count of the rows of `x` in each of `n_clusters` clusters."""
    if x.is_cpu:
        sums = x.new_zeros(n_clusters, x.shape[1]).index_add_(0, labels, x)
        return sums, labels.bincount(minlength=n_clusters)
    # On a GPU, index_add_ is nondeterministic.
    one_hot = (labels[:, None] == torch.arange(n_clusters, device=x.device)).to(x.dtype)
    return sum_outer_products(one_hot, x).to(x.dtype), one_hot.sum(dim=0)

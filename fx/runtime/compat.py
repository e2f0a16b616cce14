"""Wrappers of torch's private APIs, which any release may remove. No other module uses them."""

from collections.abc import Sequence

import torch
from torch import Tensor

type ConvGeometry = tuple[Sequence[int], Sequence[int], Sequence[int], int]
"""A convolution's padding, stride, dilation and group count."""


def is_cuda_unusable_after_fork() -> bool:
    """Return whether this process was forked after its parent had used CUDA. False if unknown."""
    return hasattr(torch.cuda, "_is_in_bad_fork") and torch.cuda._is_in_bad_fork()


def has_avx512_bfloat16() -> bool:
    """Return whether the CPU has AVX-512 bfloat16 instructions. False if unknown."""
    has_query = hasattr(torch.cpu, "_is_avx512_bf16_supported")
    return has_query and torch.cpu._is_avx512_bf16_supported()


def get_tensor_version(tensor: Tensor) -> int:
    """Return the number of in-place writes to `tensor`, or 0 if torch does not count them."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def pack_onednn_weight(weight: Tensor, geometry: ConvGeometry, input_shape: torch.Size) -> Tensor:
    """Reorder a convolution's `weight` into oneDNN's best layout for `input_shape`.

    Raises AttributeError or RuntimeError if the operator is missing or rejects the dtype.
    """
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)


def run_onednn_convolution(
    x: Tensor,
    packed_weight: Tensor,
    bias: Tensor,
    geometry: ConvGeometry,
    *,
    relu: bool,
    shortcut: Tensor | None = None,
) -> Tensor:
    """Convolve `x`, add `shortcut` and apply ReLU in one operator, which overwrites `shortcut`.

    Raises the same errors as `pack_onednn_weight`, so test it on a small input first.
    """
    ops, activation = torch.ops.mkldnn, "relu" if relu else "none"
    operands = (x, packed_weight, bias, *geometry)
    if shortcut is None:
        return ops._convolution_pointwise(*operands, activation, [], "")
    return ops._convolution_pointwise_.binary(shortcut, *operands, "add", 1, activation, [], "")


def run_cudnn_convolution(
    x: Tensor, weight: Tensor, bias: Tensor, geometry: ConvGeometry, shortcut: Tensor | None = None
) -> Tensor:
    """Convolve `x`, add `shortcut` and apply ReLU in one operator. Test it on a small input."""
    padding, stride, dilation, groups = geometry
    arguments = (bias, stride, padding, dilation, groups)
    if shortcut is None:
        return torch.cudnn_convolution_relu(x, weight, *arguments)
    return torch.cudnn_convolution_add_relu(x, weight, shortcut, 1, *arguments)

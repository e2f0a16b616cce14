"""Frozen convolutions, and their fused versions for inference.

A fused oneDNN or cuDNN convolution adds the shortcut and applies ReLU before writing its output. It
has no gradient, and oneDNN's cannot be pickled, so it is used only in copies outside the model.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fx.runtime.compat import pack_onednn_weight, run_cudnn_convolution, run_onednn_convolution
from fx.runtime.devices import CPU


class FrozenConv(nn.Module):
    """A convolution whose weights are buffers, so that optimizers ignore them.

    It adds the optional `shortcut`, and then applies ReLU if `relu` is true.
    """

    weight: Tensor
    bias: Tensor

    def __init__(
        self, in_dim: int, out_dim: int, kernel_size: int, stride: int = 1, relu: bool = True
    ) -> None:
        super().__init__()
        self.stride, self.padding, self.relu = stride, kernel_size // 2, relu
        shape = (out_dim, in_dim, kernel_size, kernel_size)
        self.register_buffer("weight", torch.empty(shape, memory_format=torch.channels_last))
        self.register_buffer("bias", torch.empty(out_dim))

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        x = F.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        x = x if shortcut is None else x.add_(shortcut)
        return x.relu_() if self.relu else x


class FusedConv(nn.Module):
    """A fused `FrozenConv`. On the CPU, it overwrites `shortcut` with its output."""

    def __init__(self, conv: FrozenConv) -> None:
        super().__init__()
        self.weight, self.bias, self.relu = conv.weight, conv.bias, conv.relu
        self.geometry = ([conv.padding] * 2, [conv.stride] * 2, [1, 1], 1)
        self.packed_weight: Tensor | None = None

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if x.is_cuda:
            return run_cudnn_convolution(x, self.weight, self.bias, self.geometry, shortcut)
        if self.packed_weight is None:  # The best layout depends on the input's shape.
            self.packed_weight = pack_onednn_weight(self.weight, self.geometry, x.shape)
        operands = (x, self.packed_weight, self.bias, self.geometry)
        return run_onednn_convolution(*operands, relu=self.relu, shortcut=shortcut)


def fuse_convolution(conv: FrozenConv, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """Convert `conv` in place, and return its fused version if there is one for `dtype`."""
    conv.to(device, dtype)
    has_operator = device == CPU or (dtype == torch.float16 and conv.relu)
    return FusedConv(conv) if has_operator and can_fuse(dtype, device) else conv


@cache
def can_fuse(dtype: torch.dtype, device: torch.device = CPU) -> bool:
    """Return whether torch's private fused operators work for `dtype` on `device`."""
    with CPU:
        conv = FrozenConv(16, 16, 1)
        conv.weight.fill_(1)
        conv.bias.copy_(torch.arange(-24, -8))
        x = torch.ones(1, 16, 2, 2).to(device, dtype, memory_format=torch.channels_last)
    try:
        fused_conv = FusedConv(conv.to(device, dtype))
        return fused_conv(x).equal(conv(x)) and fused_conv(x, x.clone()).equal(conv(x, x))
    except (AttributeError, RuntimeError):
        return False

"""Layers of the built-in encoders and decoders, whose inputs and outputs are flat rows."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EncoderDecoder = tuple[nn.Module, nn.Module]
Shape = tuple[int, ...]

_HIDDEN_SIZE = 256


def make_mlp(layer_sizes: Sequence[int], *, zero_init: bool = False) -> nn.Module:
    """Return linear layers with GELU between them. `zero_init` zeroes the last one."""
    layers = [layer for a, b in pairwise(layer_sizes) for layer in (nn.Linear(a, b), nn.GELU())]
    return nn.Sequential(*layers[:-2], _zero_parameters(layers[-2]) if zero_init else layers[-2])


def make_conv_layers(
    shape: Shape, channels_last: bool, channels: Sequence[int], code_size: int, output_size: int
) -> EncoderDecoder:
    """Return a strided encoder and a pixel-shuffle decoder for (channels, height, width) images."""
    shapes = [shape[1:]]
    for _ in channels:
        shapes.append(((shapes[-1][0] + 1) // 2, (shapes[-1][1] + 1) // 2))
    down_layers: list[nn.Module] = []
    up_layers: list[nn.Module] = []
    for level, (in_channels, out_channels) in enumerate(pairwise([shape[0], *channels])):
        down_layers += [nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1), nn.GELU()]
        up_conv = nn.Conv2d(out_channels, 4 * in_channels, 3, padding=1)
        if level == 0:
            up_layers = [_zero_parameters(up_conv), _Upsample(shapes[0])]
        else:
            down_layers.append(_Residual(out_channels))
            up_layers[:0] = [_Residual(out_channels), up_conv, _Upsample(shapes[level]), nn.GELU()]
    inner_shape = (channels[-1], *shapes[-1])
    head = nn.Linear(math.prod(inner_shape), output_size)
    stem = nn.Linear(code_size, math.prod(inner_shape))
    encoder = nn.Sequential(
        _Unflatten(shape, channels_last), *down_layers, _Flatten(True), _zero_parameters(head)
    )
    decoder = nn.Sequential(
        stem, nn.GELU(), _Unflatten(inner_shape, True), *up_layers, _Flatten(channels_last)
    )
    return _convert_conv_weights(encoder), _convert_conv_weights(decoder)


def make_contrastive_layers(
    shape: Shape, channels_last: bool, channels: Sequence[int], code_size: int
) -> EncoderDecoder:
    """Return a deep encoder and a small decoder, since a coarse reconstruction suffices.

    Batch normalization prevents the codes from collapsing, from the first step on.
    """
    down_layers: list[nn.Module] = []
    map_size = shape[1:]
    for level, (in_size, out_size) in enumerate(pairwise([shape[0], *channels])):
        kernel, map_size = 3 if level else 5, ((map_size[0] + 1) // 2, (map_size[1] + 1) // 2)
        conv = nn.Conv2d(in_size, out_size, kernel, stride=2, padding=kernel // 2, bias=False)
        down_layers += [conv, nn.BatchNorm2d(out_size), nn.ReLU(inplace=True)]
    encoder = nn.Sequential(
        _Unflatten(shape, channels_last),
        *down_layers,
        _Flatten(True),
        nn.Linear(channels[-1] * math.prod(map_size), _HIDDEN_SIZE, bias=False),
        nn.BatchNorm1d(_HIDDEN_SIZE),
        nn.ReLU(inplace=True),
        nn.Linear(_HIDDEN_SIZE, code_size),
    )
    return _convert_conv_weights(encoder), make_mlp([code_size, _HIDDEN_SIZE, math.prod(shape)])


def _convert_conv_weights(layers: nn.Module) -> nn.Module:
    for convolution in layers.modules():
        if isinstance(convolution, nn.Conv2d):
            convolution.weight.data = _to_channels_last(convolution.weight.data)
    return layers


def _to_channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def _zero_parameters(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class _Residual(nn.Conv2d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        return input + F.gelu(super().forward(input))


class _Upsample(nn.Module):
    """Pixel shuffle by a factor of 2, cropped to `size` if that is odd."""

    def __init__(self, size: Shape) -> None:
        super().__init__()
        self.size = size

    def forward(self, images: Tensor) -> Tensor:
        return F.pixel_shuffle(images, 2)[..., : self.size[0], : self.size[1]]


class _Unflatten(nn.Module):
    def __init__(self, shape: Shape, channels_last: bool) -> None:
        super().__init__()
        self.shape, self.channels_last = shape, channels_last

    def forward(self, rows: Tensor) -> Tensor:
        # One channel fits both layouts. Only these strides give a channels-last output.
        if self.channels_last or self.shape[0] == 1:
            return rows.unflatten(1, (*self.shape[1:], self.shape[0])).permute(0, 3, 1, 2)
        return _to_channels_last(rows.unflatten(1, self.shape))


class _Flatten(nn.Module):
    def __init__(self, channels_last: bool) -> None:
        super().__init__()
        self.channels_last = channels_last

    def forward(self, images: Tensor) -> Tensor:
        return (images.permute(0, 2, 3, 1) if self.channels_last else images).flatten(1)

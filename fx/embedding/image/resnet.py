"""Inference-only bottleneck ResNets, with batch normalization folded into the convolutions."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fx.embedding.frozen import FrozenNetwork
from fx.embedding.image.fused import FrozenConv, fuse_convolution
from fx.exceptions import FxError

STAGES = ("layer1", "layer2", "layer3", "layer4")
CHANNELS = dict(zip(STAGES, (256, 512, 1024, 2048), strict=True))
BLOCK_COUNTS = {
    "resnet26": (2, 2, 2, 2),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
}
_BATCH_NORM_EPSILON = 1e-5
_FLOAT32_LAYER_PREFIXES = ("conv1", "layer1.0.")
"""The stem and the first block stay in float32, since they cause most of bfloat16's error."""


class Bottleneck(nn.Module):
    def __init__(self, in_dim: int, out_dim: int, stride: int) -> None:
        super().__init__()
        self.conv1 = FrozenConv(in_dim, out_dim // 4, 1)
        self.conv2 = FrozenConv(out_dim // 4, out_dim // 4, 3, stride)
        self.conv3 = FrozenConv(out_dim // 4, out_dim, 1)
        self.downsample: nn.Module = nn.Identity()
        if in_dim != out_dim:
            self.downsample = FrozenConv(in_dim, out_dim, 1, stride, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.conv1.weight.dtype)
        return self.conv3(self.conv2(self.conv1(x)), self.downsample(x))


class ResNet(FrozenNetwork):
    """A network from normalized images to the feature maps of `stages`, without later stages."""

    def __init__(self, architecture: str, stages: Sequence[str]) -> None:
        super().__init__()
        self.stages = stages
        self.built_stages = STAGES[: max(map(STAGES.index, stages)) + 1]
        self.conv1 = FrozenConv(3, 64, 7, stride=2)
        in_dim = 64
        for stage, block_count in zip(self.built_stages, BLOCK_COUNTS[architecture], strict=False):
            out_dim = CHANNELS[stage]
            first_block = Bottleneck(in_dim, out_dim, stride=1 if stage == STAGES[0] else 2)
            other_blocks = (Bottleneck(out_dim, out_dim, stride=1) for _ in range(block_count - 1))
            self.add_module(stage, nn.Sequential(first_block, *other_blocks))
            in_dim = out_dim

    def forward(self, x: Tensor) -> list[Tensor]:
        x = x.to(self.conv1.weight.dtype, memory_format=torch.channels_last)
        x = F.max_pool2d(self.conv1(x), 3, stride=2, padding=1)
        feature_maps = {}
        for stage in self.built_stages:
            x = feature_maps[stage] = getattr(self, stage)(x)
        return [feature_maps[stage] for stage in self.stages]

    def copy_for_inference(self, dtype: torch.dtype, device: torch.device) -> Self:
        network = self._copy_with_shared_tensors()
        for name, convolution in network._list_convolutions():
            needs_float32 = dtype == torch.bfloat16 and name.startswith(_FLOAT32_LAYER_PREFIXES)
            layer_dtype = torch.float32 if needs_float32 else dtype
            network.set_submodule(name, fuse_convolution(convolution, layer_dtype, device))
        return network

    def _list_convolutions(self) -> list[tuple[str, FrozenConv]]:
        return [(n, layer) for n, layer in self.named_modules() if isinstance(layer, FrozenConv)]

    def load_and_fold_weights(self, state: Mapping[str, Tensor], source_name: str) -> None:
        """Load `state` with torchvision's or timm's keys, and fold in each batch norm."""
        prefixes = ("conv", "bn", *self.built_stages)
        extra_keys = {key for key in state if key.startswith(prefixes) and "tracked" not in key}
        for name, convolution in self._list_convolutions():
            is_shortcut = name.endswith("downsample")
            conv_name = f"{name}.0" if is_shortcut else name
            norm_name = f"{name}.1" if is_shortcut else name.replace("conv", "bn")
            suffixes = ("weight", "bias", "running_mean", "running_var")
            keys = [f"{conv_name}.weight", *(f"{norm_name}.{suffix}" for suffix in suffixes)]
            missing_key = next((key for key in keys if key not in state), None)
            if missing_key or state[keys[0]].shape != convolution.weight.shape:
                raise FxError(
                    f"{source_name} is not a ResNet50 under torchvision's or timm's names: "
                    f"{missing_key or keys[0]} is missing or has another shape"
                )
            weight, gamma, beta, mean, variance = (state[key].float() for key in keys)
            gain = gamma * (variance + _BATCH_NORM_EPSILON).rsqrt()
            torch.mul(weight, gain[:, None, None, None], out=convolution.weight)
            convolution.bias.copy_(beta - mean * gain)
            extra_keys -= set(keys)
        if extra_keys:
            raise FxError(f"{source_name} is not a plain ResNet50: it also has {min(extra_keys)}")

"""Frozen pretrained networks, and their optimized copies for inference."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from fx.exceptions import FxError
from fx.runtime.devices import CPU

_MATMUL_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d)


class FrozenNetwork(nn.Module):
    """A pretrained network whose weights are hidden from optimizers."""

    def iter_tensors(self) -> Iterator[Tensor]:
        return self.buffers()

    def copy_for_inference(self, dtype: torch.dtype, device: torch.device) -> "FrozenNetwork":
        """Return a copy that computes in `dtype`, sharing weights of unchanged dtype and device."""
        raise NotImplementedError

    def _copy_with_shared_tensors(self) -> Self:
        return copy.deepcopy(self, {id(tensor): tensor for tensor in self.iter_tensors()})


class FrozenModule(FrozenNetwork):
    """A float32 wrapper that hides a module from optimizers and from `train()`.

    The module still moves and saves with its parent, and propagates gradients to its input.
    """

    module: Any
    autocast_dtype: torch.dtype | None = None

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        vars(self)["module"] = module.to(CPU, torch.float32).eval().requires_grad_(False)

    def iter_tensors(self) -> Iterator[Tensor]:
        return chain(self.module.parameters(), self.module.buffers())

    def copy_for_inference(self, dtype: torch.dtype, device: torch.device) -> FrozenNetwork:
        """Run matmuls in `dtype`. Normalization and residual sums are cheap, and stay float32."""
        network = self._copy_with_shared_tensors()
        network.autocast_dtype = None if dtype == torch.float32 else dtype
        for layer in network.module.modules():
            new_dtype = dtype if type(layer) in _MATMUL_LAYERS else None
            # Stem and depthwise convolutions are cheap, but cause most of the rounding error.
            is_sensitive = isinstance(layer, nn.Conv2d) and layer.in_channels <= 3 * layer.groups
            if network.autocast_dtype and is_sensitive:
                new_dtype, layer.forward = None, partial(_run_float32_forward, layer.forward)
            for name, weight in layer.named_parameters(recurse=False):
                setattr(layer, name, nn.Parameter(weight.to(device, new_dtype), False))
            for name, buffer in layer.named_buffers(recurse=False):
                setattr(layer, name, buffer.to(device))
        return network

    def _get_autocast(self, device: torch.device) -> AbstractContextManager[object]:
        """Return the inference copy's autocast context. The original inherits its caller's."""
        if self.autocast_dtype is None:
            return nullcontext()
        return torch.autocast(device.type, self.autocast_dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (tensor := next(self.iter_tensors(), None)) is not None:
            self.module.to(fn(tensor.new_empty(0)).device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination |= self.module.state_dict(prefix=prefix)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: object) -> None:
        weights = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        try:
            self.module.load_state_dict(weights)
        except RuntimeError as error:
            raise FxError(f"the stored weights do not fit the network: {error!s:.300}") from None


def _run_float32_forward(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return forward(x.float())

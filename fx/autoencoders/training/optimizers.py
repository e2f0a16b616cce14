"""AdamW, alone or with Muon for the hidden matrices."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fx.autoencoders.networks import Network

_BETAS = (0.9, 0.99)
_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Jordan et al. (2024), for five iterations
_MIN_MUON_WIDTH = 32  # Narrower matrices are input layers, which like output layers use AdamW.
_UPDATE_RMS = 0.4  # relative to the learning rate; about twice that of AdamW


def make_optimizer(network: Network, name: str, lr: float, decay: float, *, fused: bool) -> "AdamW":
    if name == "adamw":
        return AdamW(network.parameters(), lr, _BETAS, weight_decay=decay, fused=fused)
    matrices: list[Tensor] = []
    for child in network.children():
        weights = [w for w in child.parameters() if w.ndim > 1]
        matrices += [w for w in weights[:-1] if min(len(w), w[0].numel()) >= _MIN_MUON_WIDTH]
    return MuonAndAdamW(network.parameters(), matrices, lr=lr, weight_decay=decay)


class AdamW(torch.optim.AdamW):
    def _accelerator_graph_capture_health_check(self) -> None:
        """Skip this slow check, since `use_device_rate` makes a step capturable."""

    @contextmanager
    def use_device_rate(self, rate: Tensor) -> Iterator[None]:
        """Step at a learning `rate` stored on the GPU, reading nothing from the host.

        On exit, restore the options that a checkpoint needs to resume on any device.
        """
        [group] = self.param_groups
        saved_options = {name: group[name] for name in ("lr", "capturable", "fused", "foreach")}
        group |= {"lr": rate, "capturable": True, "fused": True, "foreach": None}
        for state in self.state.values():
            state["step"] = state["step"].to(rate.device)
        try:
            yield
        finally:
            group |= saved_options


class MuonAndAdamW(AdamW):
    """Updates each hidden matrix with its orthogonalized momentum, and the rest with AdamW.

    torch's Muon does not support convolutions and always uses bfloat16, which is very slow on a CPU
    without it. A single optimizer also works with Lightning's automatic optimization.
    """

    def __init__(
        self, weights: Iterable[Tensor], matrices: list[Tensor], lr: float, weight_decay: float
    ) -> None:
        # Not fused: that would unscale float16 gradients itself, and only those of AdamW.
        super().__init__(weights, lr, _BETAS, weight_decay=weight_decay, foreach=True)
        self.matrices = matrices

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        [group] = self.param_groups
        for weight in self.matrices:
            if weight.grad is not None:
                self._update_matrix(weight, group["lr"], group["weight_decay"])
                weight.grad = None  # so that AdamW skips it
        super().step()
        return loss

    @torch.no_grad()
    def _update_matrix(self, weight: Tensor, lr: float | Tensor, weight_decay: float) -> None:
        assert weight.grad is not None
        if not (state := self.state[weight]):
            # AdamW expects a step in every state that it loads.
            state |= {"step": weight.new_zeros(()), "momentum": torch.zeros_like(weight)}
        momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
        direction = _orthogonalize_matrix(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
        scale = _UPDATE_RMS * max(direction.shape) ** 0.5
        direction = direction.view(weight.shape)
        if isinstance(lr, Tensor):
            weight.addcmul_(direction.add(weight, alpha=2 * weight_decay / scale), lr, value=-scale)
        else:
            weight.mul_(1 - 2 * lr * weight_decay).add_(direction, alpha=-lr * scale)


def _orthogonalize_matrix(x: Tensor) -> Tensor:
    """Return the matrix with the singular vectors of `x` and all singular values near 1."""
    if len(x) > x.shape[1]:
        return _orthogonalize_matrix(x.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = x / (x.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x

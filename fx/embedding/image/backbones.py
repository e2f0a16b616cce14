"""Adapter from a timm model or a custom module to feature maps for pooling."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fx.embedding.frozen import FrozenModule, FrozenNetwork
from fx.embedding.image.resnet import BLOCK_COUNTS, STAGES, ResNet
from fx.exceptions import FxError
from fx.formatting import format_list, format_suggestion, truncate_text
from fx.typing import JsonDict

_hook_state = threading.local()


class _StopForward(Exception):
    """Raised to end a forward pass once all requested layers have run."""


class Backbone(FrozenModule):
    """A network that outputs vectors (rows, channels) and maps (rows, channels, positions).

    `layers` names the submodules to capture; if empty, the module's output is used. A timm model
    with `has_head` outputs its pooled features, or its last feature map if `pooling` is set.
    """

    memory_format = torch.contiguous_format
    allows_channels_last = True
    plain_architecture: str | None = None
    """The name of the timm architecture, if no argument modifies it."""
    uses_inferred_layout = False
    """Whether the channel axis is inferred from the shape, overriding `output_fmt`."""

    def __init__(
        self, module: nn.Module, layers: Sequence[str], pooling: str | None, *, has_head: bool
    ) -> None:
        super().__init__(module)
        self.layers, self.pooling, self.has_head = layers, pooling, has_head
        submodules = dict(module.named_modules())
        for name in layers:
            if not name or name not in submodules:
                stage_names = [info["module"] for info in getattr(module, "feature_info", ())]
                choices = format_list(stage_names or [n for n, _ in module.named_children()], 30)
                hint = format_suggestion(name, submodules) or ""
                raise FxError(f"the network has no layer {name!r}; it has {choices}{hint}")
            submodules[name].register_forward_hook(partial(_capture_output, name))

    def forward(self, x: Tensor) -> list[Tensor]:
        x = x.contiguous(memory_format=self.memory_format)
        with self._get_autocast(x.device):
            return [self._to_channels_first(output) for output in self._collect_outputs(x)]

    def probe_outputs(self, x: Tensor, *, use_shape: bool) -> list[Tensor]:
        """Run `forward` on square images, validate the outputs and infer their layout."""
        outputs = self._collect_outputs(x)
        for output in (o for o in outputs if use_shape and isinstance(o, Tensor)):
            if output.shape[:1] != x.shape[:1]:
                raise FxError(
                    f"the network gives shape {tuple(output.shape)} for one image, as a layer that "
                    "works on windows does: choose another layer"
                )
            self.uses_inferred_layout |= _infer_channels_last(output) not in (None, self._is_nhwc)
        return [self._to_channels_first(output) for output in outputs]

    def copy_for_inference(self, dtype: torch.dtype, device: torch.device) -> FrozenNetwork:
        """Fuse a plain ResNet. Otherwise use channels_last, which is up to four times faster."""
        if self.plain_architecture in BLOCK_COUNTS and set(self.layers) <= set(STAGES):
            with next(self.iter_tensors()).device:
                resnet = ResNet(self.plain_architecture, self.layers or STAGES[-1:])
            resnet.load_and_fold_weights(self.module.state_dict(), self.plain_architecture)
            return resnet.copy_for_inference(dtype, device)
        network: Any = super().copy_for_inference(dtype, device)
        if self.allows_channels_last:
            network.memory_format = torch.channels_last
            network.module.to(memory_format=torch.channels_last)
        return network

    def probe_channels_last(self, x: Tensor) -> None:
        """Disable channels_last if the module fails with it, as when it calls `view`."""
        try:
            self.copy_for_inference(torch.float32, x.device)(x)
        except RuntimeError:
            self.allows_channels_last = False

    def _collect_outputs(self, x: Tensor) -> list[object]:
        if not self.layers:
            return [self._run_module(x)]
        _hook_state.outputs = outputs = dict.fromkeys(self.layers)
        try:
            with suppress(_StopForward):
                self._run_module(x)
        finally:
            del _hook_state.outputs
        return list(outputs.values())

    def _run_module(self, x: Tensor) -> object:
        if self.layers or not self.has_head:
            return self.module(x)
        features = self.module.forward_features(x)
        return features if self.pooling else self.module.forward_head(features, pre_logits=True)

    def _get_token_layout(self) -> tuple[int, bool]:
        """Return the count of tokens before the patches, and whether the model pools the first."""
        is_token_pooled = getattr(self.module, "global_pool", None) == "token"
        return getattr(self.module, "num_prefix_tokens", 0), is_token_pooled

    def _to_channels_first(self, x: object) -> Tensor:
        if not isinstance(x, Tensor) or x.ndim not in (2, 3, 4):
            description = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise FxError(
                f"the network gives {description}, not a tensor of vectors, tokens or maps: "
                "choose another layer"
            )
        prefix_count, is_token_pooled = self._get_token_layout() if x.ndim == 3 else (0, False)
        use_token = is_token_pooled and prefix_count
        if self.pooling == "token" or (self.pooling is None and use_token):
            if x.ndim != 3 or (self.has_head and not prefix_count):
                raise FxError("pooling='token' needs a transformer that has a class token")
            return x[:, 0]
        if x.ndim == 3:
            return x[:, prefix_count:].mT
        is_channels_last = _infer_channels_last(x) if self.uses_inferred_layout else None
        if x.ndim == 4 and (self._is_nhwc if is_channels_last is None else is_channels_last):
            return x.flatten(1, 2).mT
        return x.flatten(2) if x.ndim == 4 else x

    @property
    def _is_nhwc(self) -> bool:
        return getattr(self.module, "output_fmt", None) == "NHWC"


def _infer_channels_last(x: Tensor) -> bool | None:
    """Return whether a square feature map is NHWC, or None if its shape is ambiguous."""
    if x.ndim != 4 or (x.shape[1] == x.shape[2]) == (x.shape[2] == x.shape[3]):
        return None
    return x.shape[1] == x.shape[2]


def _capture_output(name: str, layer: nn.Module, inputs: object, output: object) -> None:
    outputs = getattr(_hook_state, "outputs", {})
    if name in outputs:
        # Clone, because the next layer may modify its input in place.
        outputs[name] = output.clone() if isinstance(output, Tensor) else output
        if all(value is not None for value in outputs.values()):
            raise _StopForward


def create_timm_model(architecture: str, model_args: JsonDict, **weights: object) -> Any:
    """Create a built-in timm model. `weights` optionally has `state_dict` and `num_classes`.

    timm adapts the weights to `model_args`: it drops the classifier and resamples positions.
    """
    import timm

    if ":" in architecture or not timm.is_model(architecture):
        raise FxError(f"this timm has no architecture {architecture!r}: upgrade timm")
    if forbidden_keys := [
        name for name in model_args if name.startswith(("pretrained", "checkpoint"))
    ]:
        raise FxError(f"a model's configuration may not set {forbidden_keys[0]}")
    config_overlay = (weights | {"label_offset": 0, "custom_load": False}) if weights else None
    with torch.random.fork_rng(devices=[]):
        return timm.create_model(
            architecture, bool(weights), pretrained_cfg_overlay=config_overlay, **model_args
        )


def load_timm_model(
    architecture: str, model_args: JsonDict, state: dict[str, Tensor], class_count: int, name: str
) -> nn.Module:
    """Return the model without its classifier. Raise FxError if `state` does not match."""
    create_model = partial(create_timm_model, architecture, num_classes=class_count)
    try:
        model = create_model(model_args, state_dict=dict(state))
        classifier = model.pretrained_cfg.get("classifier") or ()
        mismatched_keys = model.state_dict().keys() ^ state.keys()
        # timm ignores missing keys when it drops the classifier, and it renames some keys itself.
        if any(not key.startswith(classifier) for key in mismatched_keys):
            create_model(model_args | {"num_classes": class_count}, state_dict=dict(state))
    except RuntimeError as error:
        if not (reason := str(error).partition("loading state_dict")[2].partition("\n")[2]):
            raise
        reason = truncate_text(reason, 300)
        raise FxError(f"the weights in {name} do not match {architecture}: {reason}") from None
    return model

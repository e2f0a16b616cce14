"""Adapter from a transformers vision model to feature maps for pooling."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

from torch import Tensor

from fx.embedding.image.backbones import Backbone

MODEL_TYPES = (
    *("beit", "bit", "clip_vision_model", "convnext", "convnextv2", "data2vec-vision", "deit"),
    *("dinov2", "dinov2_with_registers", "dinov3_vit", "ijepa", "regnet"),
    *("resnet", "siglip_vision_model", "swin", "swinv2", "vit", "vit_msn"),
)
"""The types that are known to work. Others may mask patches, or need more inputs than pixels."""

_PREFIX_PARAMETERS = ("cls_token", "class_embedding", "distillation_token", "register_tokens")


class TransformersBackbone(Backbone):
    """A vision model that outputs the vector that its classifier takes, or else its last tokens."""

    def __init__(self, model: Any, layers: Sequence[str], pooling: str | None) -> None:
        # A dense pooler is not trained with the classifier, and most checkpoints lack its weights.
        if hasattr(getattr(model, "pooler", None), "dense"):
            model.pooler = None
        super().__init__(model, layers, pooling, has_head=True)
        self._prefix_count = sum(
            parameter.numel() // parameter.shape[-1]
            for name, parameter in model.named_parameters()
            if name.rpartition(".")[2] in _PREFIX_PARAMETERS
        )
        self._can_interpolate = "interpolate_pos_encoding" in signature(model.forward).parameters

    def _run_module(self, x: Tensor) -> object:
        is_resized = self._can_interpolate and x.shape[-1] != self.module.config.image_size
        output = self.module(x, **({"interpolate_pos_encoding": True} if is_resized else {}))
        pooled_output = None if self.pooling else output.get("pooler_output")
        return output.last_hidden_state if pooled_output is None else pooled_output.flatten(1)

    def _collect_outputs(self, x: Tensor) -> list[object]:
        """A block may return its attention weights after its tokens."""
        return [y[0] if isinstance(y, tuple) else y for y in super()._collect_outputs(x)]

    def _get_token_layout(self) -> tuple[int, bool]:
        return self._prefix_count, True

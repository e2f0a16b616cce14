"""The image and text towers of CLIP and SigLIP.

They run the layers of transformers' models, but compute only what the embedding depends on: in the
last block, that is one token's query. They need no attention mask, whose construction would
synchronize with the GPU.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fx.embedding.frozen import FrozenModule, FrozenNetwork
from fx.linalg.matmul import use_fast_linear
from fx.runtime.devices import CPU

_LEGACY_EOS_ID = 2  # Early CLIP configurations have this wrong ID. Their EOS is the highest ID.
_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


class Towers(FrozenModule):
    """A `CLIPModel` or `SiglipModel`. `forward` takes normalized images."""

    is_inference_copy = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.is_clip = model.config.model_type == "clip"
        self.max_length: int = model.config.text_config.max_position_embeddings
        self.patch_count: int = model.vision_model.embeddings.num_patches

    def forward(self, x: Tensor) -> list[Tensor]:
        tower = self.module.vision_model
        with self._select_backend(x.device):
            x = self._embed_patches(x)
            with self._get_autocast(x.device):
                if not self.is_clip:
                    # The head's attention puts tokens first. Unless that view is contiguous,
                    # torch copies the projection's weight for every token.
                    x = _run_encoder(tower.encoder, x).transpose(0, 1).contiguous()
                    return [tower.head(tower.post_layernorm(x).transpose(0, 1))]
                class_index = x.new_zeros(x.shape[0], dtype=torch.long)
                x = _run_encoder(tower.encoder, tower.pre_layrnorm(x), class_index)
                return [self.module.visual_projection(tower.post_layernorm(x[:, 0]))]

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Embed token IDs that are padded on the right; for SigLIP, always to `max_length`."""
        tower = self.module.text_model
        projection = self.module.text_projection if self.is_clip else tower.head
        with self._select_backend(tokens.device), self._get_autocast(tokens.device):
            x, pooled_index = tower.embeddings(tokens), self._find_pooled_index(tokens)
            x = _run_encoder(tower.encoder, x, pooled_index, is_causal=self.is_clip)
            return projection(tower.final_layer_norm(x[:, 0])).float()

    def copy_for_inference(self, dtype: torch.dtype, device: torch.device) -> FrozenNetwork:
        network: Any = super().copy_for_inference(dtype, device)
        network.is_inference_copy = True
        for tower in (network.module.vision_model, network.module.text_model):
            is_tanh = tower.config.hidden_act == "gelu_pytorch_tanh"
            if is_tanh and device == CPU and dtype == torch.float32:
                for layer in tower.encoder.layers:
                    layer.mlp.activation_fn = _SigmoidGELU()
        return network

    @contextmanager
    def _select_backend(self, device: torch.device) -> Iterator[None]:
        """Use the fastest matrix product in an inference copy. The original stays plain torch."""
        if not self.is_inference_copy:
            yield
            return
        with torch.no_grad(), use_fast_linear(device, self.max_length):
            yield

    def _embed_patches(self, x: Tensor) -> Tensor:
        """Return the input tokens. On the CPU, a matrix product is faster than the convolution."""
        embeddings = self.module.vision_model.embeddings
        convolution, size = embeddings.patch_embedding, embeddings.patch_size
        grid = math.isqrt(self.patch_count)
        patches = x[:, :, : grid * size, : grid * size].reshape(-1, 3, grid, size, grid, size)
        patches = patches.permute(0, 2, 4, 1, 3, 5).reshape(-1, 3 * size * size)
        tokens = F.linear(patches, convolution.weight.flatten(1), convolution.bias)
        tokens = tokens.unflatten(0, (-1, self.patch_count))
        if self.is_clip:
            class_tokens = embeddings.class_embedding.expand(tokens.shape[0], 1, -1)
            tokens = torch.cat([class_tokens, tokens], dim=1)
        return tokens + embeddings.position_embedding.weight

    def _find_pooled_index(self, tokens: Tensor) -> Tensor:
        """Return the index of CLIP's first EOS token in each row, or of SigLIP's last token."""
        if not self.is_clip:
            return torch.full_like(tokens[:, 0], self.max_length - 1)
        eos_id = self.module.text_model.eos_token_id
        return (tokens if eos_id == _LEGACY_EOS_ID else (tokens == eos_id).int()).argmax(dim=1)


class _SigmoidGELU(nn.Module):
    """GELU's tanh form, by tanh(y) = 2σ(2y) − 1. torch's CPU kernel for tanh is much slower."""

    def forward(self, x: Tensor) -> Tensor:
        gate = torch.addcmul(x.new_tensor(_GELU_SCALE), x, x, value=_GELU_SCALE * _GELU_CUBIC)
        return gate.mul_(x).sigmoid_().mul_(x)


def _run_encoder(
    encoder: Any, x: Tensor, pooled_index: Tensor | None = None, *, is_causal: bool = False
) -> Tensor:
    """Return the output tokens, or with `pooled_index` only that token of each row."""
    *layers, last_layer = encoder.layers
    for layer in layers:
        x = _run_block(layer, x, None, is_causal)
    return _run_block(last_layer, x, pooled_index, is_causal)


def _run_block(layer: Any, x: Tensor, query_index: Tensor | None, is_causal: bool) -> Tensor:
    """Run a pre-norm block on `x` of shape (rows, tokens, channels), for one or all queries."""
    attention, context, mask = layer.self_attn, layer.layer_norm1(x), None
    queries = context
    if query_index is not None:
        index = query_index[:, None, None].expand(-1, 1, x.shape[2])
        x, queries = x.gather(1, index), context.gather(1, index)
        if is_causal:
            positions = torch.arange(context.shape[1], device=x.device)
            mask, is_causal = positions <= query_index[:, None, None, None], False

    def project_heads(projection: nn.Module, tokens: Tensor) -> Tensor:
        heads = _apply_to_tokens(projection, tokens).unflatten(2, (attention.num_heads, -1))
        return heads.transpose(1, 2)

    heads = F.scaled_dot_product_attention(
        project_heads(attention.q_proj, queries),
        project_heads(attention.k_proj, context),
        project_heads(attention.v_proj, context),
        mask,
        is_causal=is_causal,
    )
    x = x + _apply_to_tokens(attention.out_proj, heads.transpose(1, 2).flatten(2))
    return x + _apply_to_tokens(layer.mlp, layer.layer_norm2(x))


def _apply_to_tokens(module: nn.Module, x: Tensor) -> Tensor:
    """Apply a module that keeps the channel count to a matrix, which `use_fast_linear` needs."""
    return module(x.flatten(0, 1)).view(x.shape)

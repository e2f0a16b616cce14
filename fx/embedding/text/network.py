"""A transformer with pooling, which maps padded token IDs to one vector per text."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fx.embedding.frozen import FrozenModule
from fx.embedding.hub import read_state_dict
from fx.embedding.text.config import ACTIVATIONS, SentenceModelConfig, Step
from fx.embedding.transformers_models import create_auto_config, load_transformer
from fx.exceptions import FxError
from fx.runtime.optional_dependencies import import_optional
from fx.typing import JsonDict

PADDING_ID = -1
"""Distinct from the model's padding token, which some models also use as the EOS token."""

_FULL_ATTENTION_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta")
"""Model types with full attention, which accept a precomputed 4D attention mask.

With a 2D mask, transformers synchronizes with the GPU in each batch to check for padding.
"""


def _select_token(x: Tensor, score: Tensor) -> Tensor:
    return x.take_along_dim(score.argmax(dim=1, keepdim=True), dim=1)[:, 0]


def _average_tokens(x: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    return (x * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=1e-9) ** power


# Arguments: token embeddings, a 0/1 pooling mask, and 1-based token positions.
_POOLING_FUNCTIONS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "cls": lambda x, mask, _: _select_token(x, mask),
    "max": lambda x, mask, _: x.masked_fill(mask == 0, -torch.inf).amax(dim=1),
    "mean": lambda x, mask, _: _average_tokens(x, mask),
    "mean_sqrt_len_tokens": lambda x, mask, _: _average_tokens(x, mask, 0.5),
    "weightedmean": lambda x, mask, position: _average_tokens(x, mask * position),
    "lasttoken": lambda x, mask, position: _select_token(x, mask * position),
}


class SentenceNetwork(FrozenModule):
    """A frozen text encoder. The first `prompt_length` tokens are excluded from pooling."""

    def __init__(
        self, transformer: Any, pooling: list[str], prompt_length: int, steps: list[Step]
    ) -> None:
        if getattr(transformer, "pooler", None) is not None:
            transformer.pooler = None  # It is unused, and many checkpoints lack its weights.
        super().__init__(nn.ModuleList([transformer, *map(_build_layer, steps)]))
        self.pooling, self.prompt_length, self.steps = pooling, prompt_length, steps
        config = transformer.config
        self.pad_token = getattr(config, "pad_token_id", None) or 0
        is_decoder = getattr(config, "is_decoder", False)
        self.accepts_4d_mask = config.model_type in _FULL_ATTENTION_TYPES and not is_decoder

    def load_dense_weights(self, model: SentenceModelConfig) -> None:
        layers = [step[0] for step in self.module[1:] if isinstance(step, nn.Sequential)]
        for layer, weights_path in zip(layers, model.dense_files, strict=True):
            state_dict = read_state_dict(weights_path)
            layer.load_state_dict({k.removeprefix("linear."): v for k, v in state_dict.items()})

    def forward(self, tokens: Tensor) -> Tensor:
        transformer, *layers = self.module
        is_token = tokens != PADDING_ID
        position = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)[:, None]
        mask = (is_token[:, :, None] & (position > self.prompt_length)).float()
        with self._get_autocast(tokens.device):
            use_4d_mask = self.accepts_4d_mask and tokens.is_cuda
            attention_mask = is_token[:, None, None] if use_4d_mask else is_token.long()
            input_ids = tokens.where(is_token, self.pad_token)
            x = transformer(input_ids, attention_mask=attention_mask)[0].float()
            x = torch.cat([_POOLING_FUNCTIONS[mode](x, mask, position) for mode in self.pooling], 1)
            for step, layer in zip(self.steps, layers, strict=True):
                x = layer(x).float()
                x = F.normalize(x) if step is None else x[:, : step.get("truncate_dim")]
        return x


def _build_layer(config: Step) -> nn.Module:
    """Return a step's dense layer, or else an identity, since stored keys have the step's index."""
    if config is None or "truncate_dim" in config:
        return nn.Identity()
    if config["activation"] not in ACTIVATIONS:
        raise FxError(f"there is no activation {config['activation']!r}")
    linear = nn.utils.skip_init(nn.Linear, *config["sizes"], bias=config["bias"])
    return nn.Sequential(linear, getattr(nn, config["activation"])())


def create_transformer(settings: JsonDict, model: SentenceModelConfig | None = None) -> nn.Module:
    """Create a built-in transformers architecture, with the weights of `model` if given."""
    config = create_auto_config(settings)
    return load_transformer(_choose_model_class(config), config, model.directory if model else None)


def _choose_model_class(config: Any) -> Any:
    """Follow sentence-transformers: use only the encoder of T5 variants, but all of BART."""
    transformers = import_optional("transformers", "text")
    if config.model_type == "longt5":
        return transformers.LongT5EncoderModel
    has_decoder = getattr(config, "is_encoder_decoder", False) or config.model_type.endswith("t5")
    if not has_decoder or config.model_type in ("bart", "mbart"):
        return transformers.AutoModel
    if type(config) not in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        raise FxError(f"fx cannot run the model_type {config.model_type!r} as an encoder")
    return transformers.AutoModelForTextEncoding

"""Loading of a model's tokenizer, and its form in a model file."""

import json
from functools import cached_property
from typing import Any

from fx.embedding.text.config import SentenceModelConfig
from fx.embedding.transformers_models import create_auto_config
from fx.exceptions import FxError
from fx.runtime.optional_dependencies import import_optional

_DEFAULT_MAX_LENGTH = 32_768  # tokens, for a model whose files state no limit


class StoredTokenizer:
    """The tokenizer that `json_bytes` describes, with and without its truncation."""

    def __init__(self, json_bytes: bytes) -> None:
        self.truncating = import_optional("tokenizers", "text").Tokenizer.from_buffer(json_bytes)

    @cached_property
    def non_truncating(self) -> Any:
        tokenizer = type(self.truncating).from_str(self.truncating.to_str())
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def unknown_id(self) -> int | None:
        """The unknown token's ID. WordPiece and BPE store its text, and Unigram its ID."""
        tokenizer = self.truncating
        if hasattr(tokenizer.model, "unk_token"):
            return tokenizer.model.unk_token and tokenizer.token_to_id(tokenizer.model.unk_token)
        return json.loads(tokenizer.to_str())["model"].get("unk_id")


def load_tokenizer(model: SentenceModelConfig, name: str, max_length: int | None) -> Any:
    """Return a tokenizer that truncates at `max_length`, or else at the model's limit."""
    config = create_auto_config(model.config)
    wrapper = import_optional("transformers", "text").AutoTokenizer.from_pretrained(
        model.directory, config=config, trust_remote_code=False, local_files_only=True
    )
    has_backend = hasattr(wrapper, "backend_tokenizer")
    if not has_backend or len(wrapper) <= len(wrapper.all_special_ids):
        raise FxError(f"{name} has no tokenizer.json")
    tokenizer = wrapper.backend_tokenizer
    # In RoBERTa variants, position IDs start after the padding token ID.
    offset = 2 if getattr(config, "pad_token_id", 0) == 1 else 0
    position_count = getattr(config, "max_position_embeddings", 0) - offset
    token_limit = position_count if position_count > 0 else _DEFAULT_MAX_LENGTH
    if (max_length or 0) > token_limit:
        raise FxError(f"max_length should be at most {token_limit} for {name}")
    default_length = model.options.get("max_seq_length") or wrapper.model_max_length
    length = max_length or min(default_length, token_limit)
    tokenizer.no_padding()
    tokenizer.enable_truncation(length, direction=wrapper.truncation_side)
    if model.options.get("do_lower_case"):
        normalizers = import_optional("tokenizers", "text").normalizers
        steps = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return tokenizer

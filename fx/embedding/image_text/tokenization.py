"""The tokenizer of an image-text model, with the text normalization that it was trained with."""

from typing import Any

from fx.embedding.hub import read_json
from fx.embedding.image.pretrained import PretrainedFiles
from fx.exceptions import FxError
from fx.runtime.optional_dependencies import import_optional
from fx.typing import JsonDict

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def read_tokenizer(files: PretrainedFiles) -> tuple[bytes, JsonDict]:
    """Return the arguments of `create_tokenizer`. Parsing can take seconds, so it is deferred."""
    path, config_path = (files.directory / name for name in TOKENIZER_FILES)
    if not path.is_file():
        raise FxError(f"{files.name} has no {path.name}: save its tokenizer with transformers")
    config = read_json(config_path)
    pad_token = config.get("pad_token")
    tokenizer_class = config.get("tokenizer_class") or ""
    return path.read_bytes(), {
        "pad_token": pad_token.get("content") if isinstance(pad_token, dict) else pad_token,
        "lowercase": bool(config.get("do_lower_case")),
        "removes_punctuation": tokenizer_class == "SiglipTokenizer",
    }


def create_tokenizer(json_bytes: bytes, options: JsonDict, max_length: int, *, pads: bool) -> Any:
    """Return a tokenizer that truncates at `max_length`, and if `pads` is true also pads to it."""
    tokenizers = import_optional("tokenizers", "text")
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(json_bytes)
    except ValueError as error:
        raise FxError(f"the model's tokenizer.json is invalid: {error!s:.200}") from None
    # The files omit steps of the training: SigLIP 2's lowercasing, and some of SigLIP's symbols.
    normalizers = tokenizers.normalizers
    steps = [normalizers.Lowercase()] * options["lowercase"]
    steps += [normalizers.Replace(tokenizers.Regex("[/<>]"), "")] * options["removes_punctuation"]
    if steps:
        own_steps = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence(steps + own_steps)
    tokenizer.enable_truncation(max_length)
    tokenizer.no_padding()
    if pads:
        if (pad_id := tokenizer.token_to_id(pad_token := options["pad_token"] or "")) is None:
            raise FxError(f"the model's pad_token={pad_token!r} is not in its tokenizer.json")
        tokenizer.enable_padding(pad_id=pad_id, pad_token=pad_token, length=max_length)
    return tokenizer

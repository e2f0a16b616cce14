"""Parser for the configuration files of a sentence-transformers model. It executes no code."""

from dataclasses import dataclass
from pathlib import Path

from fx.embedding.hub import compute_combined_sha256, read_json
from fx.embedding.transformers_models import sanitize_config
from fx.exceptions import FxError
from fx.runtime.optional_dependencies import import_optional
from fx.typing import JsonDict

_POOLING_FLAGS = {  # in concatenation order
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")

OPTIONS_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")  # by preference

_METADATA_KEYS = ("similarity_fn_name", "__version__")
_DIMENSION_KEYS = ("embedding_dimension", "word_embedding_dimension")
# The settings that fx applies, or that cannot change an embedding.
_ACCEPTED_KEYS = {
    "Model": {"prompts", "default_prompt_name", "truncate_dim", *_METADATA_KEYS},
    "Transformer": {"max_seq_length", "do_lower_case", "unpad_inputs", "trust_remote_code"},
    "Pooling": {"pooling_mode", "include_prompt", *_POOLING_FLAGS, *_DIMENSION_KEYS},
    "Dense": {"in_features", "out_features", "bias", "activation_function"},
    "Normalize": set(),
}
# Any other setting must be empty, or have its value from here.
_DEFAULTS: dict[str, list[object]] = {
    "model_type": ["SentenceTransformer"],
    "transformer_task": ["feature-extraction"],
    "modality_config": [{"text": {"method": "forward", "method_output_name": "last_hidden_state"}}],
    "module_input_name": ["sentence_embedding"],
    "module_output_name": ["sentence_embedding", "token_embeddings"],
}


type Step = JsonDict | None
"""A step after the pooling: a dense layer's config, `truncate_dim`, or None to normalize."""


@dataclass(frozen=True)
class SentenceModelConfig:
    directory: Path  # of the transformer and its tokenizer
    config: JsonDict
    options: JsonDict
    prompts: JsonDict
    pooling_modes: list[str]
    pools_prompt: bool
    steps: list[Step]
    dense_files: list[Path]

    def compute_weights_sha256(self) -> str:
        return compute_combined_sha256([*_find_weight_files(self.directory), *self.dense_files])


def read_model_config(root: Path, name: str, *, is_strict: bool) -> SentenceModelConfig:
    """Parse the model in `root`. `is_strict=False` reads it as unversioned outputs did."""
    modules = read_json(root / "modules.json")
    kinds = [get_module_kind(module["type"]) for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise FxError(
            f"{name} is made of {', '.join(kinds)}. fx runs a Transformer and a Pooling, followed "
            "by any Dense and Normalize"
        )
    paths = [root / module["path"] for module in modules]
    config, pooling = (read_json(directory / "config.json") for directory in paths[:2])
    if not _is_built_in(config):
        raise FxError(f"{name} needs custom code from the hub, which fx never runs")
    flag_modes = [mode for key, mode in _POOLING_FLAGS.items() if pooling.get(key)]
    modes = pooling.get("pooling_mode") or flag_modes
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or set(modes) - set(_POOLING_FLAGS.values()):
        path = paths[1] / "config.json"
        raise FxError(f"{path} is missing, or has an unknown pooling: pooling_mode={modes!r}")
    head_modules = list(zip(kinds[2:], paths[2:], strict=True))
    steps = [_read_dense_config(path) if kind == "Dense" else None for kind, path in head_modules]
    option_files = [paths[0] / file for file in OPTIONS_FILES[: None if is_strict else 1]]
    options_file = next(filter(read_json, option_files), option_files[0])
    settings = read_json(model_file := root / "config_sentence_transformers.json")
    if is_strict:
        files = [model_file, options_file, *(directory / "config.json" for directory in paths[1:])]
        for kind, file in zip(["Model", *kinds], files, strict=True):
            _check_supported_settings(file, _ACCEPTED_KEYS[kind])
        if truncate_dim := settings.get("truncate_dim"):
            steps.append({"truncate_dim": truncate_dim})
    return SentenceModelConfig(
        paths[0],
        sanitize_config(config),
        read_json(options_file),
        settings,
        modes,
        pooling.get("include_prompt", True),
        steps,
        [_find_weight_files(directory)[0] for kind, directory in head_modules if kind == "Dense"],
    )


def _find_weight_files(directory: Path) -> list[Path]:
    for pattern in WEIGHT_PATTERNS:
        if files := sorted(directory.glob(pattern)):
            return files
    raise FileNotFoundError(f"{directory} has no model.safetensors")


def get_module_kind(path: str) -> str:
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _is_built_in(config: JsonDict) -> bool:
    """Return whether transformers implements the model, including any class in `auto_map`."""
    if "model_type" not in config or not (path := config.get("auto_map", {}).get("AutoModel")):
        return "model_type" in config
    classes = import_optional("transformers", "text").models.auto.modeling_auto.MODEL_MAPPING_NAMES
    return path.rpartition(".")[2] == classes.get(config["model_type"])


def _check_supported_settings(file: Path, supported_keys: set[str]) -> None:
    for key, value in read_json(file).items():
        if value and key not in supported_keys and value not in _DEFAULTS.get(key, ()):
            is_chat = key == "modality_config" and "message" in value
            raise FxError(
                f"{file} sets {key}{' for a chat template' * is_chat}, which fx does not apply: "
                "embed with sentence-transformers itself, and give fx the features"
            )


def _read_dense_config(directory: Path) -> JsonDict:
    config = read_json(directory / "config.json")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ACTIVATIONS or config.get("use_residual"):
        setting = "use_residual" if activation in ACTIVATIONS else "activation_function"
        raise FxError(f"{directory / 'config.json'} sets {setting}, which fx does not apply")
    feature_counts = [config["in_features"], config["out_features"]]
    return {"sizes": feature_counts, "bias": config.get("bias", True), "activation": activation}

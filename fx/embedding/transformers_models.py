"""Loading of transformers' built-in architectures. No code from the hub is run."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError

from fx.embedding import hub
from fx.exceptions import FxError
from fx.formatting import truncate_text
from fx.runtime.optional_dependencies import import_optional
from fx.runtime.parallel import SharedSetting
from fx.runtime.suppression import suppress_logs
from fx.typing import JsonDict

# With these, transformers would fetch kernels or other code from the hub.
_UNSAFE_KEYS = ("attn_implementation", "experts_implementation", "quantization_config")

_progress_bar_setting = SharedSetting()


@dataclass(frozen=True)
class ModelFiles:
    """The `directory` of the model `name`, and its `commit` if it is from the hub."""

    name: str
    directory: Path
    commit: str | None = None

    def read_config(self) -> JsonDict:
        """Return config.json, or raise if it is missing or names custom code."""
        if not (config := hub.read_json(self.directory / "config.json")):
            raise FileNotFoundError(f"{self.name} is not a model's directory with a config.json")
        if "AutoModel" in (config.get("auto_map") or ()):
            raise FxError(f"{self.name} needs custom code from the hub, which fx never runs")
        return config

    def compute_weights_sha256(self) -> str:
        if not (paths := hub.find_weight_files(self.directory)):
            raise FileNotFoundError(f"{self.name} has no model.safetensors")
        return hub.compute_combined_sha256(paths)


def create_auto_config(settings: JsonDict) -> Any:
    transformers = import_optional("transformers", "text")
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise FxError(f"this transformers has no architecture {settings['model_type']!r}")
    return transformers.AutoConfig.for_model(**sanitize_config(settings))


def sanitize_config(config: JsonDict) -> JsonDict:
    """Return `config` without private keys, which hold paths, and keys that load code."""
    return {
        key: sanitize_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_") and key not in (*_UNSAFE_KEYS, "auto_map")
    }


def load_transformer(model_class: Any, config: Any, directory: Path | None, **options: Any) -> Any:
    """Create a model in float32, with the weights in `directory` if given. Run no hub code."""
    with (
        _progress_bar_setting.apply_override(_disable_progress_bar),
        suppress_logs("transformers", min_level=logging.ERROR),  # It reports unused weights.
        torch.random.fork_rng(devices=[]),
    ):
        if directory is None:
            if not hasattr(model_class, "from_config"):  # Only the Auto classes have it.
                return model_class(config)
            return model_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
        try:
            transformer, load_info = model_class.from_pretrained(
                directory,
                config=config,
                dtype=torch.float32,
                trust_remote_code=False,
                local_files_only=True,
                output_loading_info=True,
                **options,
            )
        except (SafetensorError, UnpicklingError, RuntimeError) as error:
            reason = truncate_text(error, 200)
            raise FxError(f"cannot load the weights in {directory}: {reason}") from error
    if missing_keys := [key for key in load_info["missing_keys"] if not key.startswith("pooler.")]:
        raise FxError(f"the weights in {directory} lack {min(missing_keys)}")
    return transformer


def _disable_progress_bar(stack: ExitStack) -> None:
    set_hook = import_optional("transformers", "text").logging.set_tqdm_hook
    old_hook = set_hook(lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {"disable": True}))
    stack.callback(set_hook, old_hook)

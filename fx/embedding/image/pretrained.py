"""The files and preprocessing of transformers' image models. No code from the hub is run."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from PIL.Image import Resampling

from fx.embedding import hub
from fx.embedding.image.preprocessing import Preprocessing
from fx.embedding.image.weights import resolve_repository
from fx.embedding.transformers_models import ModelFiles, create_auto_config, load_transformer
from fx.exceptions import FxError
from fx.runtime.optional_dependencies import import_optional
from fx.runtime.suppression import suppress_logs
from fx.typing import JsonDict

_PROCESSOR_FILE = "preprocessor_config.json"
_UNUSED_CONFIG_KEYS = ("id2label", "label2id", "transformers_version", "transformers_weights")
_PROCESSOR_FAMILIES = ("Beit", "Bit", "CLIP", "ConvNext", "DeiT", "DINOv3ViT", "Siglip", "ViT")
_PROCESSOR_STEPS = ("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb")
_CONVNEXT_SQUASH_SIDE = 384  # From this size, ConvNeXt's processor ignores the aspect ratio.


class PretrainedFiles(ModelFiles):
    """The files of an image model or an image-text model."""

    @classmethod
    def from_name(cls, name: str, revision: str | None, extra_files: Sequence[str] = ()) -> Self:
        """Find a local model, or download its weights, configuration and `extra_files`."""
        import_optional("transformers", "text")
        if repository := resolve_repository(name):
            snapshot = hub.fetch_model(repository, revision, [_PROCESSOR_FILE, *extra_files])
            return cls(name, snapshot.directory, snapshot.commit)
        hub.require_no_revision(name, revision)
        if not (directory := Path(name).expanduser()).is_dir():
            raise FxError(f"weights should be the directory of a transformers model; got {name}")
        return cls(name, directory)

    def read_config(self) -> JsonDict:
        """Return config.json without local paths and other keys that cannot affect the features."""
        return _drop_unused_keys(super().read_config())

    def read_preprocessing(self, side: int | None = None) -> Preprocessing:
        """Return the image processor's steps, at its own size or at `side`."""
        if not any(self.directory.glob("*processor_config.json")):
            raise FxError(f"{self.name} has no {_PROCESSOR_FILE}, which says how to resize images")
        with suppress_logs("transformers", min_level=logging.ERROR):
            processor = import_optional("transformers", "text").AutoImageProcessor.from_pretrained(
                self.directory, trust_remote_code=False, local_files_only=True
            )
        settings = processor.to_dict()
        geometry = _parse_geometry(settings)
        if key := _find_unsupported_key(settings) or (None if geometry else "size"):
            raise FxError(
                f"{self.directory / _PROCESSOR_FILE} sets {key}={settings.get(key)!r}, which fx "
                "does not apply: embed with transformers itself, and give fx the features"
            )
        assert geometry is not None
        native_side, short_side, is_squashed = geometry
        is_normalized = settings.get("do_normalize")
        return Preprocessing(
            side or native_side,
            short_side * (side or native_side) // native_side,
            Resampling(settings["resample"]).name.lower(),
            settings["image_mean"] if is_normalized else (0, 0, 0),
            settings["image_std"] if is_normalized else (1, 1, 1),
            squashed=is_squashed,
            floors_offset=True,
        )


def create_pretrained_model(config: JsonDict, files: PretrainedFiles | None = None) -> Any:
    """Create the transformers model of `config`, with the weights in `files` if given."""
    with suppress_logs("transformers", min_level=logging.ERROR):  # It reports unused token IDs.
        auto_config = create_auto_config(config)
    model_class = import_optional("transformers", "text").AutoModel
    return load_transformer(model_class, auto_config, files.directory if files else None)


def _drop_unused_keys(config: JsonDict) -> JsonDict:
    return {
        key: _drop_unused_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_") and key not in _UNUSED_CONFIG_KEYS
    }


def _find_unsupported_key(settings: JsonDict) -> str | None:
    """Return the first of an image processor's `settings` that `Preprocessing` cannot express."""
    family = settings["image_processor_type"].partition("ImageProcessor")[0]
    is_supported = {
        "image_processor_type": family in _PROCESSOR_FAMILIES,
        **{k: not v for k, v in settings.items() if k[:3] == "do_" and k not in _PROCESSOR_STEPS},
        "do_resize": settings.get("do_resize"),
        "do_rescale": settings.get("do_rescale"),
        "rescale_factor": abs(settings.get("rescale_factor", 0) * 255 - 1) < 1e-4,
        "resample": settings.get("resample") in (Resampling.BILINEAR, Resampling.BICUBIC),
        "do_reduce_labels": True,  # It applies only to segmentation maps.
    }
    return next((key for key, value in is_supported.items() if not value), None)


def _parse_geometry(settings: JsonDict) -> tuple[int, int, bool] | None:
    """Return the crop's side, the scaled short side, and whether the aspect ratio is ignored.

    Return None unless the output is a square that lies within the scaled image.
    """
    size, crop = settings.get("size") or {}, settings.get("crop_size") or {}
    short_side = size.get("shortest_edge") or size.get("height", 0)
    is_squashed = size == {"height": short_side, "width": short_side}
    if not is_squashed and size != {"shortest_edge": short_side}:
        return None
    if settings["image_processor_type"].startswith("ConvNext"):
        if short_side >= _CONVNEXT_SQUASH_SIDE:
            return short_side, short_side, True
        return short_side, int(short_side / settings["crop_pct"]), False
    if not settings.get("do_center_crop"):
        return (short_side, short_side, True) if is_squashed else None
    side = crop.get("height", 0)
    return (side, short_side, is_squashed) if crop.get("width") == side <= short_side else None

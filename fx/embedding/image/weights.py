"""Lookup of pretrained weights and their preprocessing."""

from pathlib import Path

import torch

from fx.embedding import hub
from fx.embedding.image.preprocessing import Preprocessing
from fx.typing import JsonDict

DEFAULT_WEIGHTS = "timm/resnet50.a1_in1k"
IMAGE_TEXT_WEIGHTS = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
IMAGE_TEXT_TYPES = ("clip", "siglip", "siglip2")
"""transformers' model types with a text tower. SigLIP 2 at a fixed resolution has type siglip."""

_TORCHVISION_NAMES = ("IMAGENET1K_V1", "IMAGENET1K_V2", "DEFAULT")
_WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")


def find_resnet50_weights(
    name: str, revision: str | None
) -> tuple[Path, str | None, Preprocessing]:
    """Extend `find_weights` to torchvision's names, and also return the preprocessing."""
    if (tag := name.removeprefix("ResNet50_Weights.")) not in _TORCHVISION_NAMES:
        path, commit = find_weights(name, revision)
        config = hub.read_adjacent_config(path).get("pretrained_cfg")
        return path, commit, Preprocessing.from_timm_config(config) if config else Preprocessing()
    hub.require_no_revision(name, revision)
    from torchvision.models import ResNet50_Weights

    url = ResNet50_Weights[tag].url
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(path), path.stem.rpartition("-")[2])
        except (OSError, RuntimeError) as error:
            raise hub.make_download_error(url, error) from None
    return path, None, Preprocessing(short_side=ResNet50_Weights[tag].transforms().resize_size[0])


def find_weights(name: str, revision: str | None) -> tuple[Path, str | None]:
    """Return the file of weights for a path or a hub name, and the hub's commit, if any."""
    path = Path(name).expanduser()
    if repository := resolve_repository(name):
        snapshot = hub.Snapshot.from_cache(repository, revision, "config.json")
        if not (snapshot and (snapshot.directory / "model.safetensors").is_file()):
            snapshot = hub.Snapshot.from_hub(repository, revision, "config.json")
            snapshot.download_file("model.safetensors")
        return snapshot.directory / "model.safetensors", snapshot.commit
    if path.is_dir():
        candidate_paths = (path / "model.safetensors", path / "pytorch_model.bin")
        path = next(filter(Path.is_file, candidate_paths), candidate_paths[0])
    if not path.is_file():
        raise FileNotFoundError(
            f"there are no weights {name!r}: pass a path, or a hub name such as {DEFAULT_WEIGHTS}"
        )
    hub.require_no_revision(name, revision)
    return path, None


def resolve_repository(name: str) -> str | None:
    """Return the hub repository for a hub or timm `name`, or None for a local path."""
    if hub.is_local_path(name) or Path(name).suffix in _WEIGHT_SUFFIXES:
        return None
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    return name if "/" in name else get_timm_config(name).get("hf_hub_id")


def get_timm_config(name: str) -> JsonDict:
    """Return timm's built-in config for a `name` such as resnet18.a1_in1k, or an empty dict."""
    if "/" in name or Path(name).exists():
        return {}
    import timm

    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag
        return {}
    return config.to_dict(remove_source=False) if config else {}


def load_image_config(name: str, revision: str | None = None) -> JsonDict:
    """Return the config.json of the weights `name`, without downloading the weights."""
    if name.removeprefix("ResNet50_Weights.") in _TORCHVISION_NAMES:
        return {}
    if not (repository := resolve_repository(name)):
        shards = hub.find_weight_files(Path(name).expanduser())
        return hub.read_adjacent_config(shards[0] if shards else find_weights(name, revision)[0])
    location = (repository, revision, "config.json")
    snapshot = hub.Snapshot.from_cache(*location) or hub.Snapshot.from_hub(*location)
    return hub.read_adjacent_config(snapshot.directory / "model.safetensors")

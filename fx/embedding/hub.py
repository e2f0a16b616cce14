"""Access to the files of pretrained models, on the Hugging Face hub or in a local directory."""

import hashlib
import json
import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import safetensors.torch
import torch
from torch import Tensor

from fx.exceptions import FxError
from fx.runtime.files import get_cache_directory, write_text
from fx.runtime.parallel import SharedSetting
from fx.typing import JsonDict

_client_settings = SharedSetting()
_MAX_TIMEOUT_SECONDS = 24 * 3600  # seconds. The HTTP client overflows on a timeout of some weeks.
_WEIGHT_FILES = (  # by preference
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_TORCH_LOAD_ERRORS = (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, LookupError)


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository in the hub cache. All files of a model come from one commit."""

    repository: str
    directory: Path

    @classmethod
    def from_cache(cls, repository: str, revision: str | None, file: str) -> Self | None:
        """Return the cached commit of `revision`, if it has `file`, which is at the top level."""
        with _wrap_hub_request(repository):
            path = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
        return cls(repository, Path(path).parent) if isinstance(path, str) else None

    @classmethod
    def from_hub(cls, repository: str, revision: str | None, file: str) -> Self:
        """Download `file` from the commit that `revision` currently resolves to."""
        return cls(repository, _download_file(repository, revision, file).parent)

    @property
    def commit(self) -> str:
        return self.directory.name

    def download_file(self, file: str) -> Path:
        return _download_file(self.repository, self.commit, file)

    def is_resolved(self, file: str) -> bool:
        """Return whether `file` is cached, or recorded as absent from this commit."""
        if huggingface_hub.try_to_load_from_cache(self.repository, file, revision=self.commit):
            return True
        return self._file_list_path.is_file() and file not in read_json(self._file_list_path)

    def list_files(self) -> list[str]:
        with _wrap_hub_request(self.repository):
            filenames = huggingface_hub.list_repo_files(self.repository, revision=self.commit)
        with suppress(OSError):  # If caching fails, the next run repeats the request.
            write_text(self._file_list_path, json.dumps(filenames))
        return filenames

    @property
    def _file_list_path(self) -> Path:
        return get_cache_directory() / "commits" / f"{self.commit}.json"


def fetch_model(repository: str, revision: str | None, files: Sequence[str]) -> Snapshot:
    """Return a commit with a transformers model's config, weights and those `files` that exist."""
    snapshot = Snapshot.from_cache(repository, revision, "config.json")
    if snapshot and find_weight_files(snapshot.directory) and all(map(snapshot.is_resolved, files)):
        return snapshot
    snapshot = Snapshot.from_hub(repository, revision, "config.json")
    available_files = snapshot.list_files()
    weights_file = next(filter(available_files.__contains__, _WEIGHT_FILES), _WEIGHT_FILES[0])
    for file in (file for file in files if file in available_files):
        snapshot.download_file(file)
    for shard in _list_shards(snapshot.download_file(weights_file)):
        snapshot.download_file(shard)
    return snapshot


def find_weight_files(directory: Path) -> list[Path]:
    """Return the weight files that transformers reads in `directory`, or [] if any is missing."""
    candidates = (directory / name for name in _WEIGHT_FILES)
    if (path := next(filter(Path.is_file, candidates), None)) is None:
        return []
    paths = [directory / shard for shard in _list_shards(path)] or [path]
    return paths if all(map(Path.is_file, paths)) else []


def _list_shards(path: Path) -> list[str]:
    """Return the file names in an index of shards, or [] if `path` is a weights file."""
    weight_map = read_json(path).get("weight_map", {}) if path.suffix == ".json" else {}
    return sorted(set(weight_map.values()))


def is_local_path(name: str) -> bool:
    """Return whether `name` is an existing path, or cannot be the name of a repository."""
    return name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists()


def require_no_revision(name: str, revision: str | None) -> None:
    if revision is not None:
        raise FxError(f"revision={revision!r} applies to a name on the hub, which {name} is not")


def _download_file(repository: str, revision: str | None, filename: str) -> Path:
    with _wrap_hub_request(repository):
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))


@contextmanager
def _wrap_hub_request(repository: str) -> Iterator[None]:
    try:
        with _client_settings.apply_override(_configure_client):
            yield
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        from huggingface_hub.errors import RemoteEntryNotFoundError

        if isinstance(error, RemoteEntryNotFoundError):
            filename = error.response.url.path.rpartition("/")[2]
            raise FileNotFoundError(f"{repository} on the hub has no {filename}") from None
        raise make_download_error(repository, error) from None


def _configure_client(stack: ExitStack) -> None:
    """Cap the timeout, and disable telemetry, which reports the running coding agent."""
    from huggingface_hub import constants

    for name, value in (
        ("HF_HUB_DISABLE_TELEMETRY", True),
        ("HF_HUB_ETAG_TIMEOUT", min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)),
    ):
        stack.callback(setattr, constants, name, getattr(constants, name))
        setattr(constants, name, value)


def make_download_error(resource: str, error: Exception) -> ConnectionError:
    reason = str(error).strip().partition("\n")[0][:120]
    return ConnectionError(
        f"could not download {resource} ({reason}). Check the name and the connection, or "
        "download the model's repository yourself and pass its directory as weights"
    )


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`, or return an empty dict if it does not exist."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise FxError(f"{path} is not valid JSON: {error}") from None


def read_adjacent_config(weights_path: Path) -> JsonDict:
    return read_json(weights_path.with_name("config.json"))


def read_state_dict(path: Path, *, should_unwrap_all: bool = True) -> dict[str, Tensor]:
    """Return the weights in `path` under the keys that they had before the network was wrapped.

    DataParallel adds `module.`, a Lightning module `model.`, and torch.compile `_orig_mod.`.
    Without `should_unwrap_all`, only the first of these is removed.
    """
    try:
        if path.suffix == ".safetensors":
            state_dict = safetensors.torch.load_file(path)
        else:
            checkpoint = torch.load(path, "cpu", weights_only=True)
            state_dict = checkpoint.get("state_dict", checkpoint)
        keys = [key.replace("_orig_mod.", "") if should_unwrap_all else key for key in state_dict]
        if should_unwrap_all and all(k.startswith(("model.", "module.model.")) for k in keys):
            keys = [key.replace("model.", "", 1) for key in keys]
        return {
            k.removeprefix("module."): v for k, v in zip(keys, state_dict.values(), strict=True)
        }
    except (safetensors.SafetensorError, *_TORCH_LOAD_ERRORS) as error:
        reason = str(error).partition("\n")[0][:100]
        raise FxError(f"{path} is not a complete weights file ({reason})") from None


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_combined_sha256(paths: Sequence[Path]) -> str:
    return hashlib.sha256("".join(map(compute_file_sha256, paths)).encode()).hexdigest()

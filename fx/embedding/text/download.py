"""Lookup and download of a complete sentence-transformers model directory."""

import warnings
from pathlib import Path, PurePosixPath

from fx.embedding.hub import Snapshot, is_local_path, read_json, require_no_revision
from fx.embedding.text.config import OPTIONS_FILES, WEIGHT_PATTERNS, get_module_kind

_DATA_SUFFIXES = (".json", ".txt", ".model")
_OPTIONAL_FILE = "config_sentence_transformers.json"  # Many models, such as E5, have none.


def find_sentence_model(name: str, revision: str | None) -> tuple[Path, str | None]:
    """Return the model's directory and, for a hub name, the commit that all its files are from."""
    path = Path(name).expanduser()
    if not is_local_path(name):
        repository = name if "/" in name else f"sentence-transformers/{name}"
        snapshot = _fetch_snapshot(repository, revision)
        return snapshot.directory, snapshot.commit
    if not (path / "modules.json").is_file():
        raise FileNotFoundError(
            f"{name} is not a sentence-transformers model: it has no modules.json, which says "
            "how its tokens are pooled"
        )
    require_no_revision(name, revision)
    return path, None


def _fetch_snapshot(repository: str, revision: str | None) -> Snapshot:
    cached_snapshot = Snapshot.from_cache(repository, revision, "modules.json")
    missing_files = _list_unresolved_files(cached_snapshot) if cached_snapshot else None
    if cached_snapshot and not missing_files:
        return cached_snapshot
    try:
        _download_model(snapshot := Snapshot.from_hub(repository, revision, "modules.json"))
    except ConnectionError:
        if cached_snapshot is None or missing_files != [_OPTIONAL_FILE]:
            raise
        warnings.warn(
            f"the hub cannot be reached, so {repository} is assumed to have no {_OPTIONAL_FILE}",
            stacklevel=2,
        )
        return cached_snapshot
    return snapshot


def _list_unresolved_files(snapshot: Snapshot) -> list[str]:
    """Return the files that affect the features and that an interrupted download may lack."""
    file_names = [_OPTIONAL_FILE]
    for module in read_json(snapshot.directory / "modules.json"):
        kind, directory = get_module_kind(module["type"]), snapshot.directory / module["path"]
        files = [] if kind == "Normalize" else ["config.json"]
        if kind == "Transformer":
            options = [file for file in OPTIONS_FILES if (directory / file).exists()]
            files += ["tokenizer.json", "tokenizer_config.json", *(options or OPTIONS_FILES)]
        if kind in ("Transformer", "Dense"):
            weight_map = read_json(directory / "model.safetensors.index.json").get("weight_map", {})
            has_weights = any(next(directory.glob(p), None) for p in WEIGHT_PATTERNS)
            files += set(weight_map.values()) if has_weights else ["model.safetensors"]
        file_names += [str(PurePosixPath(module["path"], file)) for file in files]
    return [name for name in file_names if not snapshot.is_resolved(name)]


def _download_model(snapshot: Snapshot) -> None:
    """Download the weights last, so that their presence implies a complete snapshot."""
    files = [PurePosixPath(file) for file in snapshot.list_files()]
    modules = read_json(snapshot.directory / "modules.json")
    directories = {PurePosixPath(), *(PurePosixPath(module["path"]) for module in modules)}
    downloads = [f for f in files if f.parent in directories and f.suffix in _DATA_SUFFIXES]
    for directory in sorted(directories):
        children = [file for file in files if file.parent == directory]
        candidates = ([f for f in children if f.match(pattern)] for pattern in WEIGHT_PATTERNS)
        downloads += next(filter(None, candidates), [])
    for file in downloads:
        snapshot.download_file(str(file))

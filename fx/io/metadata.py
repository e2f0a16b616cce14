"""Metadata that is stored in or next to an output file for later commands to read."""

import json
import os
from contextlib import suppress
from pathlib import Path

from fx.core.schema import Provenance, Schema
from fx.io.virtual_paths import is_url, strip_credentials
from fx.runtime.files import PathLike, get_cache_directory, strip_directory, write_text
from fx.typing import JsonDict


def encode_metadata(metadata: JsonDict, output: Path) -> str:
    """Serialize `metadata` as JSON, with `root` relative to `output` so both can move together."""
    if is_url(root := metadata.get("root", "")):
        metadata = metadata | {"root": strip_credentials(root)}
    elif root and Path(root).drive == output.resolve().drive:
        relative_root = os.path.relpath(root, output.resolve().parent)
        metadata = metadata | {"root": Path(relative_root).as_posix()}
    return json.dumps(metadata, sort_keys=True)


def decode_metadata(text: str | bytes, output: Path) -> JsonDict:
    metadata = json.loads(text)
    if "root" in metadata and not is_url(metadata["root"]):
        metadata["root"] = str((output.resolve().parent / metadata["root"]).resolve())
    return metadata


def build_metadata(schema: Schema, id_names: list[str]) -> JsonDict:
    """Return the metadata of a feature file with `schema` and identifier columns `id_names`."""
    metadata = {"ids": id_names, "target": schema.target.name, "target_kind": schema.target.kind}
    return metadata | ({"root": root} if (root := schema.provenance.file_root) else {})


def get_provenance(metadata: JsonDict) -> Provenance:
    """Return the embedder and the location of the items that `metadata` records."""
    embedder, parameters = metadata.get("embedder"), metadata.get("parameters", {})
    if embedder and isinstance(name := parameters.get("weights"), str) and Path(name).is_absolute():
        cache_weights_path(name, embedder["weights_sha256"])  # 0.1.0 stored the full path.
        parameters = parameters | {"weights": strip_directory(name)}
    root = metadata.get("root")  # A URL in a file is not opened: the user has not named it.
    return Provenance(embedder, parameters, None if is_url(root) else root, metadata.get("text"))


def cache_weights_path(name: PathLike, sha256: str) -> None:
    """Record the path of local weights in this machine's cache, since outputs omit it."""
    path = Path(name).expanduser()
    if path.exists():
        with suppress(OSError):  # The cache is optional, and may be read-only.
            write_text(get_cache_directory() / "weights" / sha256, json.dumps(str(path.absolute())))


def lookup_weights_path(sha256: str) -> str | None:
    """Return the path that `cache_weights_path` recorded for `sha256`, if it still exists."""
    with suppress(OSError, ValueError):
        path = json.loads((get_cache_directory() / "weights" / sha256).read_bytes())
        return path if Path(path).exists() else None
    return None

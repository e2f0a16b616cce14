"""The manifest of an output directory, which has the checksum of each file that fx wrote there.

A manifest may come from someone else's directory, so its entries are only compared with names that
the caller supplies. They are never used as paths.
"""

import hashlib
import json
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from fx.core.serialization import read_step_classes
from fx.exceptions import FxError
from fx.io.outputs import Inputs, Output, OutputTransaction
from fx.runtime.files import PathLike, get_staged_path, write_text

MANIFEST_FILE = ".fx-manifest.json"


def record_files(directory: Path, names: Iterable[str]) -> None:
    """Add `names` to the manifest. Call this once per transaction, after staging those files."""
    paths = {name: directory / name for name in names}
    checksums = {name: _compute_checksum(p, get_staged_path(p)) for name, p in paths.items()}
    manifest = {"files": _read_checksums(directory) | checksums}
    write_text(directory / MANIFEST_FILE, json.dumps(manifest, indent=2, sort_keys=True) + "\n")


def make_recorded_outputs(directory: Path, names: Iterable[str]) -> list[Output]:
    """Return outputs in `directory` that may replace only the unmodified files that fx wrote."""

    def is_fx_file(path: Path) -> bool:
        checksums, name = _read_checksums(directory), path.relative_to(directory).as_posix()
        return name in checksums and checksums[name] in (None, _compute_checksum(path, path))

    return [Output(directory / name, is_fx_file) for name in names]


def open_output_directory(
    directory: PathLike, names: Collection[str], inputs: Inputs, overwrite: bool
) -> AbstractContextManager[None]:
    """Check now that `names` may be written. Return a context that stages and records them."""
    outputs = make_recorded_outputs(Path(directory), names)
    transaction = OutputTransaction(outputs, inputs, overwrite)

    @contextmanager
    def stage_writes() -> Iterator[None]:
        with transaction.stage_writes():
            yield
            record_files(Path(directory), names)

    return stage_writes()


def _compute_checksum(path: Path, content_path: Path) -> str | None:
    """Return None for a run's checkpoints, which change in each epoch, and its editable config."""
    if path.suffix in (".ckpt", ".yaml") or not content_path.exists():
        return None
    with content_path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_checksums(directory: Path) -> dict[str, str | None]:
    if not (path := directory / MANIFEST_FILE).exists():
        return dict.fromkeys(_infer_legacy_names(directory))
    try:
        return {**json.loads(path.read_bytes())["files"]}
    except (ValueError, LookupError, TypeError):
        raise FxError(f"{path} is not a valid manifest: restore it, or delete it") from None


def _infer_legacy_names(directory: Path) -> set[str]:
    """Infer the list from file contents, for a directory that was written without a manifest."""

    def has_markers(name: str, *markers: bytes) -> bool:
        with suppress(OSError), (directory / name).open("rb") as file:
            head = file.read(1 << 16)
            return all(marker in head for marker in markers)
        return False

    names = set()
    model_path = directory / "model.safetensors"
    class_names = "".join(read_step_classes(model_path)) if model_path.is_file() else ""
    if class_names.endswith("Autoencoder"):
        names |= {"model.safetensors"}
    if class_names.endswith("ChainSelector"):
        names |= {"model.safetensors", "selected.csv", "audit.csv", "report.html"}
    for name in ("checkpoints/last.ckpt", "checkpoints/best.ckpt"):
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(directory / name) as archive:
            pickles = (archive.read(n) for n in archive.namelist() if n.endswith("/data.pkl"))
            if any(b"KeepBest" in p or b"BestWeightsCallback" in p for p in pickles):
                names |= {"checkpoints/last.ckpt", "checkpoints/best.ckpt"}
    # Unlike a handwritten config, that of a run lists every option.
    if has_markers("config.yaml", b"\nvalidation_fraction:", b"\nmemory_limit:", b"\nsheet:"):
        names |= {"config.yaml"}
    if has_markers("sweep.yaml", b"# The options of a sweep by fx train.\n"):
        names |= {"sweep.yaml", "sweep.csv", "sweep.png"}
    if has_markers("map.html", b"<title>Inspection of "):
        names |= {"map.html", "duplicates.csv", "outliers.csv", "suspects.csv"}
    return names

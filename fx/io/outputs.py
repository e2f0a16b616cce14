"""Safety checks for every file that a command writes.

fx deletes or replaces only files that it wrote, only on request, and only once the new result is
complete. No output, sidecar file or log may be an input, or be read as one by a later run.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from fx.core.serialization import read_step_classes
from fx.exceptions import FxError
from fx.io.arrays import get_metadata_path, get_sidecar_paths
from fx.io.discovery import Location, infer_format
from fx.io.tables.blocks import open_arrow_file
from fx.runtime.distributed import gather_results, run_on_rank_zero
from fx.runtime.files import PathLike, atomic_transaction

_MULTI_FILE_FORMATS = ("images", "sounds", "idx")


@dataclass(frozen=True)
class Output:
    """An output file. `is_fx_file` tests whether fx wrote the file that exists at `path`.

    CSV, npy, HTML and image files do not identify their writer, so an explicit path and
    `--overwrite` suffice for them. A path that fx derives always requires the test.
    """

    path: Path
    is_fx_file: Callable[[Path], bool] = lambda _: True

    def check_existing_file(self) -> None:
        path = self.path
        if re.fullmatch(r"[a-z][a-z0-9]+:", path.parts[0] if path.parts else ""):
            raise FxError(f"{path} looks like a URL, and fx writes only local files")
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a directory: specify a file in it")
        if path.is_file() and path.stat().st_size and not self.is_fx_file(path):
            raise FileExistsError(
                f"{path} exists, and fx did not write it: move it away, or name another output"
            )


def make_model_output(path: Path) -> Output:
    return Output(path, lambda file: bool(read_step_classes(file)))


def make_outputs(path: Path, suffixes: Sequence[str]) -> list[Output]:
    """Return the outputs for the `--out` file `path` and its sidecar files."""
    if path.suffix.lower() not in suffixes:
        raise FxError(f"--out should end in {', '.join(suffixes)}; got {path}")
    if path.suffix.lower() == ".parquet":
        return [Output(path, _is_fx_parquet)]
    json_path = get_metadata_path(path)
    sidecars = [Output(f, lambda _: _is_fx_metadata(json_path)) for f in get_sidecar_paths(path)]
    return [Output(path), *sidecars]


def _is_fx_parquet(path: Path) -> bool:
    with suppress(pa.ArrowException, OSError), open_arrow_file(path) as file:
        return b"fx" in (pq.read_metadata(file).metadata or {})
    return False


def _is_fx_metadata(path: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return {"ids", "target"} <= json.loads(path.read_bytes()).keys()
    return False


class Inputs:
    """The inputs of a command: `data` (a file, directory or glob) and any other `paths`.

    `kind` restricts a directory to one format, by default the most common one.
    """

    def __init__(
        self, data: PathLike | Location | None, *paths: object, kind: str | None = None
    ) -> None:
        location = data if data is None or isinstance(data, Location) else Location(data)
        self.data = location.path if location and isinstance(location.path, Path) else None
        self.kind = kind
        self.files = [Path(path) for path in paths if isinstance(path, str | os.PathLike)]
        if location and self.data:
            self.kind = kind if kind and self.data.is_dir() else location.format
            for data_path in location.get_files(self.kind):
                self.files += [data_path, *get_sidecar_paths(data_path)]

    def check_output(self, output: Path) -> None:
        """Raise if `output` is an input, or if the same command would read it on its next run."""
        if self._is_input_file(output):
            raise FxError(f"{output} is the input too: name another output")
        output_format = infer_format(output)
        # In a directory of a few tables or arrays, any data file may change the inferred format.
        affects_format = output_format is not None and self.kind not in _MULTI_FILE_FORMATS
        if (output_format == self.kind or affects_format) and self._is_inside_data(output):
            raise FxError(f"{output} would be among the inputs, {self.data}: put it elsewhere")

    def check_log_directory(self, directory: Path, files: Iterable[str], option: str) -> None:
        """Raise if any of `files` in `directory` would be inside the input directory or glob."""
        for log_path in (directory / name for name in files):
            if self._is_input_file(log_path) or self._is_inside_data(log_path):
                raise FxError(
                    f"the logs in {log_path.parent} would be among the inputs, {self.data}: "
                    f"specify another directory with {option}"
                )

    def _is_input_file(self, path: Path) -> bool:
        if path.exists():  # Compare inodes, to handle links and case-insensitive file systems.
            stat = path.stat()
            return any(f.exists() and os.path.samestat(stat, f.stat()) for f in self.files)
        candidates = (input_path for input_path in self.files if input_path.name == path.name)
        return any(input_path.resolve() == path.resolve() for input_path in candidates)

    def _is_inside_data(self, path: Path) -> bool:
        if self.data is None or self.data.is_file():
            return False
        paths = (path.resolve(), path.parent.resolve() / path.name)
        if self.data.is_dir():
            return any(not self._directories.isdisjoint(candidate.parents) for candidate in paths)
        pattern = self.data.resolve()
        if "**" in pattern.parts:
            return any(fnmatch(str(p), str(pattern).replace(f"**{os.sep}", "*")) for p in paths)
        return any(candidate.match(str(pattern)) for candidate in paths)

    @cached_property
    def _directories(self) -> set[Path]:
        """The input directory and the resolved targets of the symlinks in it."""
        assert self.data is not None
        parents = {file.parent for file in self.files if file.is_relative_to(self.data)}
        return {directory.resolve() for directory in (self.data, *parents)}


def check_outputs(outputs: Sequence[Output], inputs: Inputs, *, overwrite: bool) -> None:
    """Raise if `outputs` collide with each other or `inputs`, or may not be overwritten."""
    seen_paths = set()
    for output in outputs:
        if (path := output.path.resolve()) in seen_paths:
            raise FxError(f"two outputs would both be {output.path}: rename one")
        seen_paths.add(path)
        inputs.check_output(output.path)
    for output in outputs:
        output.check_existing_file()
        if output.path.exists() and not overwrite:
            raise FileExistsError(f"{output.path} exists: name another output, or add --overwrite")


@dataclass(frozen=True)
class OutputTransaction:
    """The outputs of one command. The constructor validates them, so call it before any work."""

    outputs: Sequence[Output]
    inputs: Inputs
    overwrite: bool

    def __post_init__(self) -> None:
        run_on_rank_zero(lambda: check_outputs(self.outputs, self.inputs, overwrite=self.overwrite))

    @contextmanager
    def stage_writes(self) -> Iterator[None]:
        """Stage the writes in the block, and commit them together if it succeeds."""
        with atomic_transaction():
            yield
            # Another command may have created the files in the meantime.
            inputs = Inputs(None)
            run_on_rank_zero(lambda: check_outputs(self.outputs, inputs, overwrite=self.overwrite))
        gather_results(lambda: None)  # Barrier: all processes wait until the files exist.


@contextmanager
def lock_directory(directory: Path, error_message: str) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. Raise `OSError(error_message)` if it is locked."""
    lock_path = directory / ".fx.lock"
    lock = FileLock(lock_path, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise OSError(error_message) from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            lock_path.unlink()

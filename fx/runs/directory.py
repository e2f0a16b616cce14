"""The directory of a training run, which may also contain user files."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from fx.autoencoders.training.callbacks import CHECKPOINT_FILES, LAST_CHECKPOINT
from fx.io.manifest import make_recorded_outputs, record_files
from fx.io.outputs import Inputs, check_outputs, lock_directory
from fx.runtime.distributed import get_rank, get_world_size, run_on_rank_zero
from fx.runtime.files import atomic_transaction, remove_file, write_atomically, write_text
from fx.viz import projector
from fx.viz.events import find_event_files

MODEL_FILE, CONFIG_FILE = "model.safetensors", "config.yaml"
_RUN_FILES = (CONFIG_FILE, *CHECKPOINT_FILES, MODEL_FILE)
_EVENT_DIRS = (".", "train", "validation", "pca")
_STAGING_PREFIX = ".unfinished-"
_OUTDATED_MARKER = ".outdated"  # holds the index of the last outdated staging directory

# With --devices, Lightning launches the same command for each additional process.
_LOG_DIR_ENV = "FX_RUN_LOG_DIR"


@dataclass(frozen=True)
class RunDirectory:
    """A run's `path` and `log_dir`, a staging subdirectory while it replaces an earlier run."""

    path: Path
    log_dir: Path

    @contextmanager
    def stage_files(self, *names: str) -> Iterator[None]:
        """Commit the writes in the block together with the manifest entries for `names`."""
        with atomic_transaction():
            yield
            record_files(self.log_dir, names)

    def commit_files(self) -> None:
        """Replace the earlier run with the completed staged run."""
        if self.log_dir != self.path:
            names = [path.relative_to(self.log_dir) for path in _list_run_files(self.log_dir)]
            with atomic_transaction():
                for path in set(_list_run_files(self.path)) - {self.path / name for name in names}:
                    remove_file(path)
                for name in names:
                    with write_atomically(self.path / name) as temp_path:
                        shutil.copyfile(self.log_dir / name, temp_path)
                for entry in projector.read_entries(self.log_dir):
                    projector.add_entry(self.path, entry)
                record_files(self.path, _RUN_FILES)
        for staging_dir in _list_staging_dirs(self.path):
            shutil.rmtree(staging_dir)
        (self.path / _OUTDATED_MARKER).unlink(missing_ok=True)


def invalidate_run(run_dir: Path) -> None:
    """Make `--resume` replace this run, in case its sweep is interrupted before reaching it."""
    if _find_files(run_dir, _RUN_FILES):
        write_text(run_dir / _OUTDATED_MARKER, str(_get_last_index(run_dir)))


def _is_outdated(run_dir: Path) -> bool:
    marker, index = run_dir / _OUTDATED_MARKER, _parse_index(find_latest_log_dir(run_dir))
    return marker.exists() and index <= int(marker.read_bytes())


def find_latest_log_dir(run_dir: Path) -> Path:
    """Return the log directory of the run that `--resume` continues."""
    candidates = [d for d in _list_staging_dirs(run_dir) if _find_files(d, CHECKPOINT_FILES)]
    return candidates[-1] if candidates else run_dir


@contextmanager
def lock_run(
    out: Path | None, name: str, inputs: Inputs, *, overwrite: bool, resume: bool
) -> Iterator[RunDirectory]:
    """Lock the directory `out`, or a new one called `name` in runs/, until the block exits."""
    if get_rank() > 0 and get_world_size() == 1 and _LOG_DIR_ENV in os.environ:
        yield RunDirectory(Path(os.environ[_LOG_DIR_ENV]), Path(os.environ[_LOG_DIR_ENV]))
        return

    def acquire_directory() -> RunDirectory:
        paths = [f"{path}/events" for path in _EVENT_DIRS] + projector.get_projector_paths("codes")
        inputs.check_log_directory(out or Path("runs", name), paths, "--out")
        run_dir = create_run_dir(out, name, stack)
        stack.enter_context(lock_directory(run_dir, f"another fx train is writing {run_dir}"))
        check_outputs(make_recorded_outputs(run_dir, _RUN_FILES), inputs, overwrite=True)
        if not _find_files(run_dir, _RUN_FILES):
            return RunDirectory(run_dir, run_dir)
        if overwrite or (resume and _is_outdated(run_dir)):
            staging_dir = run_dir / f"{_STAGING_PREFIX}{_get_last_index(run_dir) + 1}"
            stack.callback(_remove_unresumable_dir, staging_dir)
            return RunDirectory(run_dir, staging_dir)
        if not resume:
            hint = "add --resume or --overwrite, or name another --out"
            raise FileExistsError(f"{run_dir} holds a run: {hint}")
        log_dir = find_latest_log_dir(run_dir)
        if not _find_files(log_dir, CHECKPOINT_FILES) and (run_dir / MODEL_FILE).exists():
            raise FileExistsError(
                f"{run_dir} has a model but no checkpoint to resume from: add --overwrite to "
                "start a new run, or name another --out"
            )
        return RunDirectory(run_dir, log_dir)

    with ExitStack() as stack:
        run = run_on_rank_zero(acquire_directory)
        os.environ[_LOG_DIR_ENV] = str(run.log_dir)
        stack.callback(os.environ.pop, _LOG_DIR_ENV, None)
        yield run


def create_run_dir(out: Path | None, name: str, stack: ExitStack) -> Path:
    """Create the run directory. `stack` removes the created directories if they stay empty."""
    for parent in reversed((out or Path("runs", name)).parents):
        if not parent.exists():
            parent.mkdir(exist_ok=True)
            stack.callback(_remove_empty_dir, parent)
    candidates = (Path("runs", name if n == 1 else f"{name}-{n}") for n in count(1))
    for run_dir in [out] if out else candidates:
        with suppress(FileExistsError):  # mkdir is atomic across concurrent commands.
            run_dir.mkdir()
            stack.callback(_remove_empty_dir, run_dir)
            break
    return run_dir


def _remove_empty_dir(run_dir: Path) -> None:
    with suppress(OSError):
        run_dir.rmdir()


def _remove_unresumable_dir(staging_dir: Path) -> None:
    if not (staging_dir / LAST_CHECKPOINT).exists():
        shutil.rmtree(staging_dir, ignore_errors=True)


def _list_staging_dirs(run_dir: Path) -> list[Path]:
    return sorted(filter(_parse_index, run_dir.glob(f"{_STAGING_PREFIX}*")), key=_parse_index)


def _parse_index(staging_dir: Path) -> int:
    prefix, _, digits = staging_dir.name.rpartition("-")
    return int(digits) if f"{prefix}-" == _STAGING_PREFIX and digits.isdecimal() else 0


def _get_last_index(run_dir: Path) -> int:
    return max(map(_parse_index, _list_staging_dirs(run_dir)), default=0)


def _find_files(run_dir: Path, names: Iterable[str]) -> list[Path]:
    return [run_dir / name for name in names if (run_dir / name).exists()]


def _list_run_files(run_dir: Path) -> list[Path]:
    paths = [path for name in _EVENT_DIRS for path in find_event_files(run_dir / name, "train")]
    paths += find_event_files(run_dir, "best")
    if any(entry.tensor_name == "codes" for entry in projector.read_entries(run_dir)):
        paths += _find_files(run_dir, projector.get_projector_paths("codes"))
    return paths + _find_files(run_dir, _RUN_FILES)

"""The base class of resumable, incremental jobs that embed a dataset into a file."""

import json
import shutil
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

import pyarrow as pa

from fx.core.schema import find_conflicts
from fx.embedding import output
from fx.embedding.base import Embedder
from fx.embedding.hub import read_json
from fx.embedding.journal import open_merged_journal
from fx.embedding.summary import JobSummary
from fx.exceptions import FxError
from fx.io.archives.archive_set import ArchiveSet
from fx.io.arrays import get_sidecar_paths
from fx.io.errors import DecodeError
from fx.io.item_results import ItemResult
from fx.io.items import Items
from fx.io.metadata import get_provenance
from fx.io.outputs import lock_directory
from fx.io.parts import Shard
from fx.runtime.distributed import run_on_rank_zero
from fx.runtime.files import is_temp_file_of, write_text
from fx.typing import JsonDict

PruneMode = Literal["files", "folders"] | None


@dataclass
class EmbeddingJob[T: Items | ArchiveSet]:
    """A job that checkpoints to a hidden directory beside `output_path`, and resumes from it.

    With `shard`, it embeds only that share of `items`, and writes one part.
    """

    embedder: Embedder
    items: T
    output_path: Path
    strict: bool = False
    prune: PruneMode = None
    overwrite: bool = False
    shard: Shard | None = None
    drop: Sequence[str] = ()  # columns to remove from retained rows too

    def run(self) -> JobSummary:
        self.work_directory = self.output_path.with_name(f".{self.output_path.name}.unfinished")
        self.settings_path = self.work_directory / "settings.json"
        self.skip_list_path = run_on_rank_zero(lambda: output.get_skip_list_path(self.output_path))
        old_metadata = {} if self.overwrite else run_on_rank_zero(self._read_old_metadata)
        if old_metadata:
            self.embedder = self.embedder.adapt_to_provenance(get_provenance(old_metadata))
        self.embedder.require_one_row_per_item()
        self._prepare_embedder(old_metadata.get("embedder"))
        self.embedder.register_weights_path()
        self.precision = self.embedder.precision_
        self.metadata: JsonDict = {
            "embedder": self.embedder.settings_,
            "parameters": self.embedder.schema_.provenance.parameters,
            "precision": [],
            **self.items.metadata,
        }
        if self.skip_list_path.name.startswith(self.output_path.name):
            self.metadata["long_list_name"] = True
        if self.shard is not None:
            self.metadata["shard"] = ""
        self._retained_count: int = old_metadata.get("kept_count", 0)
        with ExitStack() as stack:
            run_on_rank_zero(lambda: self._lock_work_directory(stack))
            return self._process_items()

    # Subclass hooks.

    def _prepare_embedder(self, old_settings: JsonDict | None) -> None:
        """Give the embedder its settings that depend on the data."""
        raise NotImplementedError

    def _process_items(self) -> JobSummary:
        """Embed the items and write the output. Every process calls this."""
        raise NotImplementedError

    # Shared steps.

    def _read_old_metadata(self) -> JsonDict:
        """Return the metadata of a previous run on this output, whether finished or not."""
        return output.read_output_metadata(self.output_path) | read_json(self.settings_path)

    def _lock_work_directory(self, stack: ExitStack) -> None:
        self.work_directory.mkdir(0o700, parents=True, exist_ok=True)  # The output may be private.
        message = f"another fx embed is writing {self.output_path}"
        stack.enter_context(lock_directory(self.work_directory, message))
        stack.callback(self._remove_unused_directory)

    def _remove_unused_directory(self) -> None:
        if not any(self.work_directory.glob("*.sqlite")):
            shutil.rmtree(self.work_directory, ignore_errors=True)

    def _open_previous_run(self) -> tuple[JsonDict, Iterable[pa.Table] | None]:
        """Validate the checkpoint and the output, and return the output's metadata and rows.

        Without an output to add to, return this job's metadata and None.
        """
        checkpoint = read_json(self.settings_path)
        if self.overwrite and self._find_conflicts(checkpoint or self.metadata):
            self._delete_checkpoints()
        elif checkpoint:
            self._resume_from_metadata(checkpoint, f"the unfinished run in {self.work_directory}")
        # An npy output is several files, so a killed run may have replaced only some.
        is_npy, has_output = self.output_path.suffix.lower() == ".npy", self.output_path.exists()
        self._is_incomplete = bool(is_npy and checkpoint and not has_output and not self.overwrite)
        old_metadata, old_tables = self.metadata, None
        if has_output and not self.overwrite:
            old_metadata, old_tables = output.read_output(self.output_path)
            self._resume_from_metadata(old_metadata, str(self.output_path))
        elif not (self.overwrite or self._is_incomplete):
            for file in filter(Path.exists, get_sidecar_paths(self.output_path)):
                raise FileExistsError(f"{file} exists: name another output, or add --overwrite")
        if self.metadata["precision"] == ["float32"]:  # A float32 output stays float32.
            self.precision = "float32"
        self.metadata["precision"] = sorted({*self.metadata["precision"], self.precision})
        write_text(self.settings_path, json.dumps(self.metadata))
        for temp_file in self.output_path.parent.glob(".*.partial"):  # left by an interrupted write
            if is_temp_file_of(temp_file, self.output_path):
                temp_file.unlink()
        return old_metadata, old_tables

    def _find_conflicts(self, metadata: JsonDict) -> str:
        """Return the names of the settings in which this job differs from `metadata`."""
        needs_float32 = getattr(self.embedder, "precision", None) == "float32"
        has_low_precision = needs_float32 and _get_precisions(metadata) != ["float32"]
        conflicts = find_conflicts(self.metadata["embedder"], metadata["embedder"])
        if metadata.get("chunks") != self.metadata.get("chunks"):
            return f"settings ({'with' if 'chunks' in metadata else 'without'} --chunks)"
        return conflicts or ("precision" if has_low_precision else "")

    def _resume_from_metadata(self, metadata: JsonDict, source_name: str) -> None:
        if conflicts := self._find_conflicts(metadata):
            raise FxError(
                f"{source_name} was made with other {conflicts}: use the same settings, "
                "name another file, or add --overwrite"
            )
        precisions = {*self.metadata["precision"], *_get_precisions(metadata)}
        self.metadata["precision"] = sorted(precisions)

    def _find_old_location(self, old_metadata: JsonDict) -> str | None:
        """Return where the previous output's items were, unless they are in the same place."""
        changed_keys = [k for k, v in self.items.metadata.items() if old_metadata.get(k) != v]
        return str(old_metadata.get(changed_keys[0])) if changed_keys else None

    def _raise_other_items(self, old_location: str | None) -> NoReturn:
        raise FxError(
            f"{self.output_path} holds other {self.items.modality}, from {old_location}: name "
            "another file"
        )

    def _check_replaced_rows(self, replaced_count: int, absent_count: int, old_count: int) -> None:
        """Raise if more rows change than stay: the input is probably another table."""
        if replaced_count > old_count - absent_count - replaced_count and not self.prune:
            raise FxError(
                f"{self.output_path} holds other {self.items.modality}, and {replaced_count:,} of "
                f"its {old_count:,} rows would be replaced: name another file, or add --prune or "
                "--overwrite"
            )

    def _embed_stream[K](
        self, inputs: Iterable[tuple[K, object]], job_size: int
    ) -> Generator[tuple[K, ItemResult | DecodeError], None, None]:
        """Embed the items of (key, item) pairs in order, and yield each key with its result."""
        keys: deque[K] = deque()

        def iter_items() -> Iterator[object]:
            for key, item in inputs:
                keys.append(key)
                yield item

        with closing(self.embedder.embed_items(iter_items(), job_size, self.precision)) as results:
            for result in results:
                yield keys.popleft(), result

    def _require_rows(self, summary: JobSummary) -> None:
        """Raise if nothing was embedded. A part may be empty, because the set needs all parts."""
        if summary.new_count + summary.reused_count or self.shard is not None:
            return
        output.write_skip_list(self.skip_list_path, summary.skip_heading, summary.skip_list)
        with open_merged_journal(self.work_directory) as journal:
            is_empty = not journal.get_last_row_id()
        if is_empty:  # An empty checkpoint would refuse the corrected command for its settings.
            self._delete_checkpoints()
        if not summary.skip_list:
            raise FxError(f"there are no {self.items.modality} in {self.items.root}")
        name, reason = summary.skip_list[0]
        raise FxError(
            f"none of the {self.items.modality} could be read ({summary.skip_heading} {name}: "
            f"{reason}): see {self.skip_list_path}"
        )

    def _can_prune_rows(self, is_directory_unavailable: bool) -> bool:
        """An unmounted directory looks missing or empty, so its rows need `prune="folders"`."""
        return self.prune == "folders" or (self.prune == "files" and not is_directory_unavailable)

    def _delete_checkpoints(self) -> None:
        for pattern in ("*.arrow", "*.sqlite*"):
            for file in sorted(self.work_directory.glob(pattern)):
                file.unlink()


def _get_precisions(metadata: JsonDict) -> list[str]:
    """Return the precisions that an output's rows were computed in, by default float32."""
    return metadata.get("precision", ["float32"])

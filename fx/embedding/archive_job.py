"""The job for archives. It reads each once, in order, and holds one archive's rows at a time."""

import json
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field

import pyarrow as pa

from fx.embedding import output
from fx.embedding.archive_output import ArchiveOutput
from fx.embedding.archive_scans import Scan, ScanStore
from fx.embedding.job import EmbeddingJob
from fx.embedding.journal import Journal, open_journal, open_merged_journal
from fx.embedding.summary import JobSummary
from fx.io.archives.archive_set import ArchiveSet, Member, find_archive_name, list_skipped_members
from fx.io.archives.base import Archive
from fx.io.documents import decode_document
from fx.io.errors import DecodeError
from fx.io.image_decoding import PER_IMAGE_SCALE_WARNING, allows_high_bit_depth
from fx.io.item_results import ItemResult, add_notice, format_notice_counts
from fx.io.items import EMPTY_TEXT, compute_hash, format_suffix_error
from fx.io.parts import Shard
from fx.io.paths import is_directory_unavailable
from fx.io.virtual_paths import get_file_version
from fx.runtime.distributed import gather_results, get_rank, get_world_size, run_on_rank_zero
from fx.runtime.files import atomic_transaction, write_text
from fx.runtime.progress import make_progress_bar
from fx.typing import JsonDict


@dataclass
class _OpenScan:
    """An archive whose items are being read or embedded. Dictionaries are by item name."""

    scan: Scan
    archive: Archive
    fingerprints: dict[str, str] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    pending_count: int = 1  # items in the embedder, plus one until the archive has been read


class ArchiveJob(EmbeddingJob[ArchiveSet]):
    """Skips each archive whose version is unchanged, and each item whose content is known."""

    def _prepare_embedder(self, old_settings: JsonDict | None) -> None:
        # Finding a pixel range reads every item, so that waits for an image with over 8 bits.
        self.embedder = self.embedder.adapt_to_dataset((), old_settings)
        self._can_adapt = True

    def _process_items(self) -> JobSummary:
        self._store = ScanStore(self.work_directory)
        names, share = _assign_archives(self.items.names, Shard(), self.shard or Shard())
        self._names, self._share = names, share
        if self.shard is not None:  # Parts of different lists of archives could overlap.
            self.metadata["shard"] = compute_hash(json.dumps(self.items.names).encode())
        self._versions, self._finished, self.precision, summary = run_on_rank_zero(self._plan_scans)
        if summary is not None:
            return summary
        pending_names = [name for name in names if name not in self._finished]
        rank_shard = Shard(get_rank(), get_world_size())
        local_names, local_share = _assign_archives(pending_names, share, rank_shard)
        scans: dict[str, Scan] = {}
        while not all(gather_results(lambda: self._scan_archives(local_names, local_share, scans))):
            self._fit_pixel_range()
        all_scans = [scan for by_name in gather_results(lambda: scans) for scan in by_name.values()]
        return run_on_rank_zero(lambda: self._commit_output(all_scans))

    def _plan_scans(self) -> tuple[dict[str, str | None], dict[str, Scan], str, JobSummary | None]:
        """Return the versions, the finished scans, the precision and, if done, the summary."""
        old_metadata, old_tables = self._open_previous_run()
        versions = {name: self._get_version(name) for name in self._names}
        old_entries = {} if old_tables is None else old_metadata.get("archives")
        old_location = self._find_old_location(old_metadata)
        if old_entries is None or (old_location and not _have_same_sizes(old_entries, versions)):
            self._raise_other_items(old_location or "files or a table")
        self._output = ArchiveOutput(self._store, self.items, self._names, self._share)
        finished = self._find_unchanged_scans(old_entries, versions)
        is_current = list(finished) == list(old_entries) == self._names and old_tables is not None
        is_current &= old_metadata.get("shard") == self.metadata.get("shard") and not old_location
        if is_current and not (self.prune and self._retained_count):
            self._delete_checkpoints()
            summary = self._summarize_scans(finished.values())
            summary.missing_count = self._retained_count
            return versions, finished, self.precision, summary
        with open_merged_journal(self.work_directory) as journal:
            if not self._is_incomplete:
                self._output.import_rows(journal, old_metadata, old_tables, finished)
            self._last_old_row = journal.get_last_row_id()
        for name in self._names:
            scan = self._store.load_scan(name, self._share)
            if scan and self._is_reusable(scan, versions[name]):
                finished[name] = scan
                scan.new_count, scan.notices = 0, {}
        return versions, finished, self.precision, None

    def _get_version(self, name: str) -> str | None:
        """Return the file's size and time, and a hash of all else that determines its rows."""
        items = self.items
        with suppress(OSError):  # The scan reports it.
            if items.table is None and (version := get_file_version(items.get_path(name))):
                context = (items.column, items.splits.get(name), len(items.names) == 1, self._share)
                options = {
                    k: v for k, v in asdict(items.options).items() if v and k != "image_size"
                }
                return f"{version}:{compute_hash(json.dumps([context, options]).encode())[:8]}"
        return None

    def _find_unchanged_scans(
        self, entries: dict[str, JsonDict], versions: dict[str, str | None]
    ) -> dict[str, Scan]:
        """Rebuild the scans of unchanged archives from the output's metadata and skip list."""
        scans = {
            name: Scan(name, self._share, entry["version"], entry["items"], entry["rows"])
            for name, entry in entries.items()
        }
        if any(entry["skipped"] for entry in entries.values()):
            for key, reason in output.read_skip_list(self.skip_list_path):
                if scan := scans.get(find_archive_name(key, scans.__contains__) or ""):
                    scan.skip_list.append((key, reason))
        return {
            name: scan
            for name, scan in scans.items()
            if self._is_reusable(scan, versions.get(name))
            and len(scan.skip_list) == entries[name]["skipped"]
        }

    def _is_reusable(self, scan: Scan, version: str | None) -> bool:
        return (
            version is not None and scan.version == version and not (self.strict and scan.skip_list)
        )

    def _scan_archives(self, names: list[str], share: Shard, scans: dict[str, Scan]) -> bool:
        """Embed the archives that `scans` lacks. Return False if a pixel range is needed first."""
        open_scans: deque[_OpenScan] = deque()

        def finish_scans() -> None:
            while open_scans and not open_scans[0].pending_count:
                journal.commit_rows()
                scan = self._save_scan(open_scans.popleft())
                scans[scan.name] = scan

        def iter_inputs() -> Iterator[tuple[tuple[_OpenScan, str], object]]:
            for name in [name for name in names if name not in scans]:
                scan = Scan(name, share, self._versions[name])
                open_scans.append(state := _OpenScan(scan, self.items.open_archive(name)))
                for item_name, item in self._read_new_items(state, known_rows):
                    yield (state, item_name), item
                state.pending_count -= 1
                finish_scans()

        # With several processes, journal 0 has the known rows, and nobody writes to it meanwhile.
        journal_index = get_rank() + 1 if get_world_size() > 1 else 0
        with ExitStack() as stack:
            journal = known_rows = stack.enter_context(
                open_journal(self.work_directory, journal_index)
            )
            if journal_index:
                known_rows = stack.enter_context(open_journal(self.work_directory, 0))
            self._progress_bar = stack.enter_context(
                make_progress_bar("Embedding", None, self.items.modality)
            )
            # The item count is unknown, and the features must not depend on it.
            results = stack.enter_context(closing(self._embed_stream(iter_inputs(), sys.maxsize)))
            for (state, item_name), result in results:
                if isinstance(result, DecodeError):
                    self._skip_item(state, item_name, result.reason)
                elif self._can_adapt and PER_IMAGE_SCALE_WARNING in result.notices:
                    return False
                else:
                    _record_result(state, item_name, result, journal)
                state.pending_count -= 1
                finish_scans()
        return True

    def _read_new_items(
        self, state: _OpenScan, known_rows: Journal
    ) -> Iterator[tuple[str, object]]:
        """Record the fingerprint of each item, and yield the items that have no embedding yet."""
        scan = state.scan
        item: bytes | str | DecodeError
        for name, content in state.archive.scan_items(
            lambda n: scan.share.contains_key(f"{scan.name}/{n}")
        ):
            scan.item_count += 1
            self._progress_bar.update()
            try:
                if isinstance(item := content, DecodeError):
                    raise item
                if self.items.modality == "texts":
                    item = state.texts[name] = decode_document(item, self.items.options.encoding)
                    if not item.strip():
                        raise DecodeError(None, EMPTY_TEXT)
            except DecodeError as error:
                self._skip_item(state, name, error.reason)
                continue
            fingerprint = compute_hash(item.encode() if isinstance(item, str) else item)
            state.fingerprints[name] = fingerprint
            if (row_id := known_rows.find_row_id(fingerprint)) is None:
                state.pending_count += 1
                yield name, item
            elif not get_rank() and row_id > self._last_old_row:  # a copy of an item of this run
                scan.new_count += 1

    def _skip_item(self, state: _OpenScan, name: str, reason: str) -> None:
        key = f"{state.scan.name}/{name}"
        if self.strict:
            raise DecodeError(Member(self.items, key), reason)
        state.fingerprints.pop(name, None)
        state.scan.skip_list.append((key, reason))

    def _save_scan(self, state: _OpenScan) -> Scan:
        scan, archive = state.scan, state.archive
        rows = self.items.build_table(scan.name, archive)
        scan.skip_list.sort()
        for key, reason in list_skipped_members(scan.name, archive):
            is_item = reason != format_suffix_error(self.items.modality)
            if self.strict and is_item:
                raise DecodeError(Member(self.items, key), reason)
            if scan.share.contains_key(key):
                scan.skip_list.append((key, reason))
                scan.item_count += is_item and key != scan.name
        names = [key[len(scan.name) + 1 :] for key in rows["path"].to_pylist()]
        columns = {"text": state.texts} if self.items.modality == "texts" else {}
        rows = rows.rename_columns({n: f"{n}_in_table" for n in columns if n in rows.column_names})
        for title, values in (columns | {"fingerprint": state.fingerprints}).items():
            rows = rows.append_column(title, pa.array(map(values.get, names), pa.string()))
        rows = rows.append_column("__position", pa.array(range(len(rows)), pa.int64()))
        rows = rows.filter(rows["fingerprint"].is_valid())
        scan.row_count, scan.version = len(rows), scan.version if archive.is_stable else None
        self._store.save_rows(self._store.get_path(scan.name, scan.share), rows, scan)
        return scan

    def _fit_pixel_range(self) -> None:
        """Measure all archives, including those of other parts, which must get the same range."""

        def iter_contents() -> Iterator[object]:
            for name in self.items.names:
                contents = self.items.open_archive(name).scan_items(allows_high_bit_depth)
                yield from (content for _, content in contents if isinstance(content, bytes))

        def measure_images() -> JsonDict:
            self.metadata["embedder"] = self.embedder.adapt_to_dataset(iter_contents()).settings_
            write_text(self.settings_path, json.dumps(self.metadata))
            return self.metadata["embedder"]

        self.embedder = self.embedder.adapt_to_dataset((), run_on_rank_zero(measure_images))
        self._can_adapt = False

    def _summarize_scans(self, scans: Iterable[Scan]) -> JobSummary:
        notices: dict[str, tuple[int, str]] = {}
        summary = JobSummary(0, 0, 0, [], "path", [])
        for scan in scans:
            summary.item_count += scan.item_count
            summary.new_count += scan.new_count
            summary.reused_count += scan.row_count - scan.new_count
            summary.skip_list += scan.skip_list
            for notice, (count, name) in scan.notices.items():
                add_notice(notices, notice, name, count)
        summary.notices = format_notice_counts(notices, summary.new_count, self.items.modality)
        return summary

    def _commit_output(self, new_scans: list[Scan]) -> JobSummary:
        positions = {name: position for position, name in enumerate(self._names)}
        scans = sorted([*self._finished.values(), *new_scans], key=lambda s: positions[s.name])
        summary = self._summarize_scans(scans)
        self._require_rows(summary)

        def can_prune(name: str) -> bool:
            return self._can_prune_rows(is_directory_unavailable(self.items.get_path(name).parent))

        embedding_dim = len(self.embedder.get_feature_names_out())
        with open_merged_journal(self.work_directory) as journal, atomic_transaction():
            output.write_skip_list(self.skip_list_path, "path", summary.skip_list)
            metadata, row_tables = self._output.merge_rows(scans, can_prune, summary)
            self._check_replaced_rows(
                summary.replaced_count, summary.missing_count, self._output.old_count
            )
            tables = (
                table
                for rows in row_tables
                for table in output.attach_embeddings(
                    rows, "fingerprint", journal.get_embedding, embedding_dim
                )
            )
            output.write_output(self.output_path, tables, self.metadata | metadata)
        self._delete_checkpoints()
        return summary


def _record_result(state: _OpenScan, name: str, result: ItemResult, journal: Journal) -> None:
    scan, fingerprint = state.scan, state.fingerprints[name]
    journal.add_embedding(fingerprint, "", result.values, replace=False)
    scan.new_count += 1
    for notice in result.notices:
        add_notice(scan.notices, notice, f"{scan.name}/{name}")


def _assign_archives(names: Sequence[str], share: Shard, worker: Shard) -> tuple[list[str], Shard]:
    """Give `worker` whole archives in turn or, if they are too few, a share of their items."""
    if len(names) >= worker.total:
        return list(names[worker.number :: worker.total]), share
    return list(names), share.subdivide(worker)


def _have_same_sizes(entries: dict[str, JsonDict], versions: dict[str, str | None]) -> bool:
    """Return whether most archives of the previous output are there, as after a move."""
    sizes = {name: version.partition(":")[0] for name, version in versions.items() if version}
    matches = [
        str(entry["version"]).partition(":")[0] == sizes.get(n) for n, entry in entries.items()
    ]
    return 2 * sum(matches) > len(matches) or not matches

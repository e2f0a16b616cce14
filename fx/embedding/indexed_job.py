"""The job for items that are listed before they are read: files, texts and arrays."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import batched, chain

import pyarrow as pa

from fx.embedding import output
from fx.embedding.job import EmbeddingJob
from fx.embedding.journal import Journal, open_journal, open_merged_journal
from fx.embedding.summary import JobSummary
from fx.io.arrays import get_sidecar_paths
from fx.io.errors import DecodeError, catch_decode_error
from fx.io.item_columns import match_column_names
from fx.io.item_results import format_notices
from fx.io.item_tables import restore_type
from fx.io.items import Items, Row, format_suffix_error
from fx.runtime.distributed import gather_results, get_rank, get_world_size, run_on_rank_zero
from fx.runtime.files import atomic_transaction
from fx.runtime.parallel import get_worker_count, parallel_map
from fx.runtime.progress import make_progress_bar
from fx.typing import JsonDict

NoticesByKey = dict[str, Collection[str]]

_HASH_BATCH_SIZE = 16  # Dispatching a single file costs more than checking it.


class IndexedJob(EmbeddingJob[Items]):
    """Compares each item's fingerprint with the previous output, and embeds those that differ."""

    _old_tables: Iterable[pa.Table] | None

    def _prepare_embedder(self, old_settings: JsonDict | None) -> None:
        all_items, embedder = self.items, self.embedder
        self._job_size = len(all_items)
        self.items = all_items if self.shard is None else all_items.take_shard(self.shard)
        self.embedder = embedder.adapt_to_dataset(self.items, old_settings)
        if self.shard is not None and self.embedder.settings_ != embedder.settings_:
            self.embedder = embedder.adapt_to_dataset(all_items, old_settings)  # as other parts do

    def _process_items(self) -> JobSummary:
        for name, reason in self.items.unreadable_files if self.strict else ():
            raise DecodeError(self.items.root / name, reason)
        if self.items.target_kind == "quantity":
            self.metadata["target_kind"] = "quantity"
        keys, self.precision = run_on_rank_zero(self._find_pending_keys)
        local_keys = keys[get_rank() :: get_world_size()]
        results = gather_results(lambda: self._embed_keys(local_keys))
        skip_reasons = {key: reason for reasons, _ in results for key, reason in reasons.items()}
        notices = {key: value for _, by_key in results for key, value in by_key.items()}
        return run_on_rank_zero(lambda: self._commit_output(skip_reasons, notices))

    def _find_pending_keys(self) -> tuple[list[str], str]:
        """Validate existing state, and return the keys to embed and the precision."""
        old_metadata, self._old_tables = self._open_previous_run()
        self._old_location = self._find_old_location(old_metadata)
        self._old_rows = [row for t in self._old_tables or () for row in output.list_rows(t)]
        if any(self.items.key not in row for row in self._old_rows[:1]):
            self._raise_other_items(self._old_location or "other data")
        with open_merged_journal(self.work_directory) as journal:
            if self._is_incomplete:
                self._old_rows = journal.load_previous_rows()
            stored_hashes = {row[self.items.key]: row["fingerprint"] for row in self._old_rows}
            all_hashes = stored_hashes | journal.get_fingerprints()
            self._reused_fingerprints = self._find_unchanged_items(all_hashes)
        if self._old_location and 2 * len(self._reused_fingerprints) <= len(stored_hashes) > 0:
            self._raise_other_items(self._old_location)
        keys = dict.fromkeys(self.items.keys)
        stale_rows = [row for row in self._old_rows if row[self.items.key] not in keys]
        absent_row_ids = set(map(id, self._find_removed_rows() if stale_rows else ()))
        self._replaced_count = sum(id(row) not in absent_row_ids for row in stale_rows)
        absent_count = len(stale_rows) - self._replaced_count
        self._check_replaced_rows(self._replaced_count, absent_count, len(self._old_rows))
        return [key for key in keys if key not in self._reused_fingerprints], self.precision

    def _find_unchanged_items(self, hashes: dict[str, str]) -> dict[str, str]:
        """Return the current fingerprints of items whose content matches `hashes`."""
        keys = list(hashes.keys() & set(self.items.keys))
        pairs = zip(keys, self._hash_items(keys, hashes), strict=True)
        return {k: v for k, v in pairs if isinstance(v, str) and _has_same_hash(v, hashes[k])}

    def _hash_items(self, keys: list[str], hashes: dict[str, str]) -> Iterator[str | DecodeError]:
        """Yield each item's fingerprint or read error, hashing in parallel."""

        @catch_decode_error
        def hash_item(key: str) -> str:
            return self.items.compute_fingerprint(key, hashes.get(key))

        groups, n_workers = batched(keys, _HASH_BATCH_SIZE), get_worker_count(per_rank=True)
        results = parallel_map(lambda g: [*map(hash_item, g)], groups, worker_count=n_workers)
        return chain.from_iterable(results)

    def _embed_keys(self, keys: list[str]) -> tuple[dict[str, str], NoticesByKey]:
        """Embed `keys` into this process's journal, and return skip reasons and notices."""
        skip_reasons: dict[str, str] = {}
        notices: NoticesByKey = {}

        def skip_item(key: str, error: DecodeError) -> None:
            if self.strict:
                raise self.items.make_error(self.items.keys.tolist().index(key), error.reason)
            skip_reasons[key] = error.reason

        # Hash before decoding, so that a file modified in between is embedded again later.
        fingerprints = self._hash_items(keys, {})

        def iter_inputs() -> Iterator[tuple[tuple[str, str], object]]:
            for key, fingerprint in zip(keys, fingerprints, strict=True):
                if isinstance(fingerprint, DecodeError):
                    skip_item(key, fingerprint)
                else:
                    yield (key, fingerprint), self.items.get_item(key)

        if not keys:
            return skip_reasons, notices
        with (
            open_journal(self.work_directory, get_rank()) as journal,
            closing(self._embed_stream(iter_inputs(), self._job_size)) as results,
            make_progress_bar("Embedding", len(keys), self.items.modality) as progress_bar,
        ):
            for (key, fingerprint), result in results:
                if isinstance(result, DecodeError):
                    skip_item(key, result)
                else:
                    journal.add_embedding(key, fingerprint, result.values)
                    notices |= {key: result.notices} if result.notices else {}
                progress_bar.update()
        return skip_reasons, notices

    def _commit_output(self, skip_reasons: dict[str, str], notices: NoticesByKey) -> JobSummary:
        columns, key = self.items.columns, self.items.key
        summary = self._summarize_items(skip_reasons, notices)
        self._require_rows(summary)
        records = zip(*columns.values(), strict=True)
        item_rows = [dict(zip(columns, cells, strict=True)) for cells in records]
        absent_rows = self._find_removed_rows()
        old_names = {name for row in absent_rows[:1] for name in row} - {*columns, "fingerprint"}
        dropped_names = match_column_names(old_names, self.drop)
        orphans = [
            {name: cell for name, cell in row.items() if name not in dropped_names}
            for row in absent_rows
            if not self._can_prune_row(row[key])
        ]
        # A read error may be transient, so the file keeps its previous row.
        failed_keys = {row[key] for row in self._old_rows} & skip_reasons.keys()
        failed_keys -= {row[key] for row in absent_rows}
        with open_merged_journal(self.work_directory) as journal:
            fingerprints = {row[key]: row["fingerprint"] for row in self._old_rows}
            fingerprints |= journal.get_fingerprints() | self._reused_fingerprints
            rows = [r for r in item_rows if r[key] not in skip_reasons or r[key] in failed_keys]
            summary.unreadable_count = len(rows) - summary.new_count - summary.reused_count
            rows = [row | {"fingerprint": fingerprints[row[key]]} for row in rows + orphans]
            with atomic_transaction():
                output.write_skip_list(self.skip_list_path, summary.skip_heading, summary.skip_list)
                is_changed = rows != self._old_rows or len(orphans) != self._retained_count
                if is_changed or self._old_location or self._old_tables is None:
                    self.metadata |= {"kept_count": len(orphans)} if orphans else {}
                    self._write_rows(journal, rows)
        self._delete_checkpoints()
        summary.missing_count, summary.dropped_count = len(orphans), len(absent_rows) - len(orphans)
        return summary

    def _summarize_items(self, skip_reasons: dict[str, str], notices: NoticesByKey) -> JobSummary:
        items, (heading, names) = self.items, self.items.row_names
        name_keys = list(zip(names, items.keys, strict=True))
        failures = [(name, skip_reasons[key]) for name, key in name_keys if key in skip_reasons]
        failures += items.unreadable_files
        item_count = len(items) + len(items.unreadable_files)
        reused_count = sum(key in self._reused_fingerprints for key in items.keys)
        new_count = item_count - len(failures) - reused_count
        prefix, suffix_error = (
            "row " if heading == "row" else "",
            format_suffix_error(items.modality),
        )
        row_notices = {f"{prefix}{name}": notices[key] for name, key in name_keys if key in notices}
        old_keys = self._reused_fingerprints.keys() | skip_reasons.keys()
        new_names = {name for name, key in name_keys if key not in old_keys}
        return JobSummary(
            item_count,
            new_count,
            reused_count,
            [*failures, *((name, suffix_error) for name in self._list_unsupported_files())],
            heading,
            format_notices(row_notices, len(new_names), items.modality),
            replaced_count=self._replaced_count,
        )

    def _list_unsupported_files(self) -> list[str]:
        """List files with unsupported suffixes, excluding outputs and their skip lists."""
        output_names = {f.name for f in (self.output_path, *get_sidecar_paths(self.output_path))}
        names = [n for n in self.items.unknown_files if n.rpartition("/")[2] not in output_names]
        return [name for name in names if not name.endswith(".skipped.csv")]

    def _find_removed_rows(self) -> list[Row]:
        return self.items.find_removed_rows(self._old_rows, self._retained_count)

    def _can_prune_row(self, key: str) -> bool:
        return self._can_prune_rows(
            self.prune == "files" and self.items.is_directory_unavailable(key)
        )

    def _write_rows(self, journal: Journal, rows: list[Row]) -> None:
        """Copy the previous output into `journal`, and replace it with `rows`."""
        key, types = self.items.key, dict(self.items.column_types)
        for table in self._old_tables or ():
            types = dict(zip(table.column_names, table.schema.types, strict=True)) | types
            for row, embedding in zip(
                output.list_rows(table), output.get_embeddings(table), strict=True
            ):
                journal.add_embedding(row[key], row["fingerprint"], embedding, replace=False)
        self._old_tables = None  # Windows cannot replace a file that is still memory-mapped.
        journal.save_previous_rows(self._old_rows)
        names = dict.fromkeys(
            [*self.items.columns, "fingerprint", *(n for row in rows for n in row)]
        )
        types |= dict.fromkeys(
            self.items.columns.keys() - self.items.column_types.keys(), pa.string()
        )
        strings = {name: pa.array([row.get(name) for row in rows], pa.string()) for name in names}
        table = pa.table(
            {name: restore_type(cells, types.get(name)) for name, cells in strings.items()}
        )
        embedding_dim = len(self.embedder.get_feature_names_out())
        tables = output.attach_embeddings(table, key, journal.get_embedding, embedding_dim)
        output.write_output(self.output_path, tables, self.metadata)


def _has_same_hash(fingerprint: str, other_fingerprint: str) -> bool:
    return fingerprint.rpartition(":")[2] == other_fingerprint.rpartition(":")[2]

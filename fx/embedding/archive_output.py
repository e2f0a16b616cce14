"""Merging the scans of archives with the rows of the previous output."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

import pyarrow as pa
import pyarrow.compute as pc

from fx.embedding.archive_scans import Scan, ScanStore
from fx.embedding.journal import Journal
from fx.embedding.output import get_embeddings
from fx.embedding.summary import JobSummary
from fx.io.archives.archive_set import ArchiveSet, conform_table, find_archive_name, unify_schemas
from fx.io.item_columns import match_column_names
from fx.io.parts import Shard
from fx.io.paths import get_archive_format
from fx.typing import JsonDict

_EMPTY_ROWS = pa.schema({"path": "string", "label": "null", "fingerprint": "string"}).empty_table()
_RETAINED = ""  # stands for an archive's name, for the rows whose items were already gone
_LABEL_SAMPLE_SIZE = 20_000


@dataclass
class ArchiveOutput:
    """The rows of one output, which has `share` of the archives `names`, then retained rows."""

    store: ScanStore
    archives: ArchiveSet
    names: Sequence[str]
    share: Shard
    old_count: int = 0  # the previous output's rows, known after `merge_rows`

    def import_rows(
        self,
        journal: Journal,
        metadata: JsonDict,
        tables: Iterable[pa.Table] | None,
        unchanged_scans: Mapping[str, Scan],
    ) -> None:
        """Copy the previous output: its embeddings to `journal`, and its rows to the store."""
        for path in self.store.directory.glob("previous-*.arrow"):
            path.unlink()
        if tables is None:
            return

        def iter_rows() -> Iterator[pa.Table]:
            for table in tables:
                journal.add_embeddings(table["fingerprint"].to_pylist(), get_embeddings(table))
                journal.commit_rows()
                yield table.drop_columns("embedding")

        counts = {name: entry["rows"] for name, entry in metadata["archives"].items()}
        counts[_RETAINED] = metadata.get("kept_count", 0)
        for name, rows in zip(counts, _split_tables(iter_rows(), counts.values()), strict=True):
            if scan := unchanged_scans.get(name):
                self.store.save_rows(self.store.get_path(name, scan.share), rows, scan)
            # Also for an unchanged archive, which may change before an interrupted run resumes.
            self.store.save_rows(self.store.get_path(name), rows)

    def merge_rows(
        self, scans: Sequence[Scan], can_prune: Callable[[str], bool], summary: JobSummary
    ) -> tuple[JsonDict, Iterator[pa.Table]]:
        """Return the output's metadata and rows. Count the fate of earlier rows in `summary`."""
        scans_by_name = {name: [*group] for name, group in groupby(scans, lambda scan: scan.name)}
        retained_rows = self._select_retained_rows(scans_by_name, can_prune, summary)
        other_names = set(retained_rows.column_names) - set(_EMPTY_ROWS.column_names)
        retained_rows = retained_rows.drop_columns(
            match_column_names(other_names, self.archives.options.drop)
        )
        schemas = (self.store.load_schema(self.store.get_path(s.name, s.share)) for s in scans)
        schema = unify_schemas([*schemas, retained_rows.schema] if len(retained_rows) else schemas)
        names = [name for name in schema.names if name not in ("fingerprint", "__position")]
        schema = pa.schema(map(schema.field, [*names, "fingerprint"]))
        entries = {
            name: {
                "version": group[0].version if all(scan.version for scan in group) else None,
                "items": sum(scan.item_count for scan in group),
                "rows": sum(scan.row_count for scan in group),
                "skipped": sum(len(scan.skip_list) for scan in group),
            }
            for name, group in scans_by_name.items()
        }

        def iter_rows() -> Iterator[pa.Table]:
            tables = chain(map(self._load_rows, scans_by_name.values()), [retained_rows])
            return (conform_table(table, schema) for table in tables)

        [labels] = _split_tables((t.select(["label"]) for t in iter_rows()), [_LABEL_SAMPLE_SIZE])
        metadata: JsonDict = {"archives": entries, "kept_count": len(retained_rows)}
        if labels["label"].null_count < len(labels):
            metadata["target_kind"] = self.archives.infer_target_kind(labels["label"])
        return metadata, iter_rows()

    def _load_rows(self, scans: Sequence[Scan]) -> pa.Table:
        """Return the rows of one archive, which several processes may have scanned."""
        tables = [self.store.load_rows(self.store.get_path(s.name, s.share)) for s in scans]
        return tables[0] if len(tables) == 1 else pa.concat_tables(tables).sort_by("__position")

    def _select_retained_rows(
        self,
        scans_by_name: Mapping[str, Sequence[Scan]],
        can_prune: Callable[[str], bool],
        summary: JobSummary,
    ) -> pa.Table:
        """Return the earlier rows that no current row replaces, unless they are to be pruned."""
        rows = self._find_absent_rows(scans_by_name, summary)
        skipped_keys = {key for key, _ in summary.skip_list}
        other_parts = set(self.archives.names) - set(self.names)
        mask = []
        for key in rows["path"].to_pylist():
            name = find_archive_name(key, get_archive_format) or ""
            # A read error may be transient, so the item keeps its previous row.
            is_unreadable = key in skipped_keys or name in skipped_keys
            is_moved = name in other_parts or not self.share.contains_key(key)
            mask.append(is_unreadable or not (is_moved or can_prune(name)))
            summary.unreadable_count += is_unreadable
            summary.dropped_count += not (mask[-1] or is_moved)
        summary.missing_count = sum(mask) - summary.unreadable_count
        return rows.filter(pa.array(mask, pa.bool_()))

    def _find_absent_rows(
        self, scans_by_name: Mapping[str, Sequence[Scan]], summary: JobSummary
    ) -> pa.Table:
        """Return the earlier rows whose content and key are gone, and count those replaced."""
        names_by_path = {self.store.get_path(name): name for name in scans_by_name}
        tables, self.old_count = [_EMPTY_ROWS], 0
        for path in sorted(self.store.directory.glob("previous-*.arrow")):
            rows = self.store.load_rows(path)
            self.old_count += len(rows)
            if name := names_by_path.get(path):
                rows = _exclude_rows(rows, self._load_rows(scans_by_name[name]), "fingerprint")
            tables += [rows] if len(rows) else []
        schema = unify_schemas(table.schema for table in tables)
        rows = pa.concat_tables(conform_table(table, schema) for table in tables)
        for column in ("fingerprint", "path"):
            unmatched_count = len(rows)
            for scans in scans_by_name.values():
                rows = _exclude_rows(rows, self._load_rows(scans), column) if len(rows) else rows
        if self.archives.column:  # A row's key is only its position.
            summary.replaced_count = unmatched_count - len(rows)
        return rows.sort_by("path")


def _exclude_rows(rows: pa.Table, other_rows: pa.Table, column: str) -> pa.Table:
    return rows.filter(pc.invert(pc.is_in(rows[column], other_rows[column].combine_chunks())))


def _split_tables(tables: Iterable[pa.Table], counts: Iterable[int]) -> Iterator[pa.Table]:
    """Yield the rows of `tables` in consecutive groups of `counts` rows, as far as they last."""
    tables = iter(tables)
    buffer = next(tables, _EMPTY_ROWS)
    for count in counts:
        while len(buffer) < count and (table := next(tables, None)) is not None:
            buffer = pa.concat_tables([buffer, table])
        yield buffer[:count]
        buffer = buffer[count:]

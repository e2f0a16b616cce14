"""The checkpointed result of scanning an archive: its rows without their embeddings."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pyarrow as pa

from fx.io.items import compute_hash
from fx.io.parts import Shard
from fx.io.tables.blocks import open_arrow_file
from fx.runtime.files import write_atomically


@dataclass
class Scan:
    """A summary of the rows that `share` of the archive `name` has given.

    `version` identifies the file's state and the read options. It is None if a later run must scan
    the archive again.
    """

    name: str
    share: Shard
    version: str | None
    item_count: int = 0
    row_count: int = 0
    new_count: int = 0
    skip_list: list[tuple[str, str]] = field(default_factory=list)
    notices: dict[str, tuple[int, str]] = field(default_factory=dict)  # count and first item


@dataclass(frozen=True)
class ScanStore:
    """Arrow files in a job's work directory, so that memory holds one archive's rows at a time."""

    directory: Path

    def get_path(self, name: str, share: Shard | None = None) -> Path:
        """Return the file of a scan or, without `share`, of the previous output's rows."""
        kind = "previous" if share is None else f"scan-{share.number}-{share.total}"
        return self.directory / f"{kind}-{compute_hash(name.encode())}.arrow"

    def save_rows(self, path: Path, rows: pa.Table, scan: Scan | None = None) -> None:
        rows = rows.replace_schema_metadata(scan and {"scan": json.dumps(asdict(scan))})
        with (
            write_atomically(path) as temp_path,
            open_arrow_file(temp_path, "wb") as file,
            pa.ipc.new_stream(file, rows.schema) as writer,
        ):
            writer.write_table(rows)

    def load_rows(self, path: Path) -> pa.Table:
        with open_arrow_file(path) as file:
            return pa.ipc.open_stream(file).read_all().replace_schema_metadata()

    def load_schema(self, path: Path) -> pa.Schema:
        with open_arrow_file(path) as file:
            return pa.ipc.open_stream(file).schema

    def load_scan(self, name: str, share: Shard) -> Scan | None:
        if not (path := self.get_path(name, share)).exists():
            return None
        fields = json.loads(self.load_schema(path).metadata[b"scan"])
        return Scan(**fields | {"share": share, "skip_list": [*map(tuple, fields["skip_list"])]})

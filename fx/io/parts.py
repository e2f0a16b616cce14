"""The parts that independent `fx embed --shard` tasks write, and their checks as one table."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from fx.exceptions import FxError
from fx.formatting import format_list
from fx.io.tables.blocks import Block, Partition, TableFile

MAX_PART_COUNT = 99_999
_PART_SETTINGS = {
    "precision": "precision",
    "root": "input directory",
    "table": "input table",
    "text": "text column",
    "chunks": "use of --chunks",
    "shard": "list of archives",
}
_PART_PATTERN = re.compile(r"part-(\d{5})-of-(\d{5})\.parquet")


class Shard(NamedTuple):
    """Share `number` of `total`, counted from 0."""

    number: int = 0
    total: int = 1

    @classmethod
    def parse_argument(cls, argument: str | tuple[int, int]) -> "Shard":
        text = argument if isinstance(argument, str) else "/".join(map(str, argument))
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match or not int(match[1]) < int(match[2]) <= MAX_PART_COUNT:
            raise FxError(
                f"shard should be I/N, with I from 0 to N - 1 and N up to {MAX_PART_COUNT:,}; "
                f"got {argument!r}"
            )
        return cls(int(match[1]), int(match[2]))

    @property
    def file_name(self) -> str:
        return f"part-{self.number:05}-of-{self.total:05}.parquet"

    def contains_key(self, key: str) -> bool:
        """Assign by a hash, so that adding an item moves no other item to another part."""
        if self.total == 1:
            return True
        digest = hashlib.blake2b(key.encode(errors="backslashreplace"), digest_size=8).digest()
        return int.from_bytes(digest) % self.total == self.number

    def subdivide(self, other: "Shard") -> "Shard":
        """Return the share `other` of this share's keys."""
        return Shard(self.number + self.total * other.number, self.total * other.total)


def parse_part_name(path: Path) -> Shard | None:
    match = _PART_PATTERN.fullmatch(path.name)
    return Shard(int(match[1]), int(match[2])) if match else None


def require_same_total(data_name: object, shards: Sequence[Shard]) -> None:
    if len(totals := sorted({shard.total for shard in shards})) > 1:
        raise FxError(
            f"{data_name} would mix parts of {totals[0]} shards with parts of {totals[1]}: delete "
            "one set, or use another directory"
        )


def require_all_parts(data_name: str, files: Sequence[Path]) -> None:
    """Raise if `files` include some parts of a job, and not each of them exactly once."""
    if not (shards := [shard for shard in map(parse_part_name, files) if shard is not None]):
        return
    require_same_total(data_name, shards)
    total = shards[0].total
    if missing_numbers := sorted(set(range(total)) - {shard.number for shard in shards}):
        raise FxError(
            f"{data_name} lacks {len(missing_numbers):,} of its {total:,} parts: run fx embed with "
            f"--shard {format_list([f'{number}/{total}' for number in missing_numbers])}"
        )
    if len(shards) > total:
        raise FxError(f"{data_name} holds the parts of several jobs: name one job's directory")


def join_parts(files: list[TableFile]) -> list[TableFile]:
    """Check that the parts among `files` are of one job, and give them the same columns."""
    parts = [file for file in files if "shard" in file.metadata]
    for key, title in _PART_SETTINGS.items():
        for part in parts:
            if part.metadata.get(key) != parts[0].metadata.get(key):
                raise FxError(
                    f"{part.path} and {parts[0].path} differ in their {title}: run their tasks "
                    "again with the same arguments and hardware, if need be with --overwrite"
                )
    if len(parts) < max(len(files), 2):
        return files
    # A key of the .json members, or the labels, may occur in only some parts.
    parts = [part for part in parts if part.row_count] or parts
    types = {n: t for p in parts for n, t in zip(p.names, p.types or (), strict=True)}
    ids = [name for name in types if name != "embedding"]
    return [_pad_columns(replace(p, metadata=p.metadata | {"ids": ids}), types) for p in parts]


def _pad_columns(file: TableFile, types: dict[str, pa.DataType]) -> TableFile:
    new_types = {name: dtype for name, dtype in types.items() if name not in file.names}

    def read_blocks(partition: Partition) -> Iterator[Block]:
        for block in partition():
            nulls = [pa.nulls(len(block.row_numbers), dtype) for dtype in new_types.values()]
            yield replace(block, columns=[*block.columns, *nulls])

    partitions = [partial(read_blocks, partition) for partition in file.partitions]
    all_types = [*(file.types or ()), *new_types.values()]
    return replace(file, names=[*file.names, *new_types], types=all_types, partitions=partitions)

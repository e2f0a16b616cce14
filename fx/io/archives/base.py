"""The interface of one archive, and the columns of its items."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import pyarrow as pa

from fx.core.layout import find_columns
from fx.core.schema import Modality
from fx.exceptions import FxError
from fx.io.errors import DecodeError, describe_error
from fx.io.item_columns import RESERVED_COLUMNS, escape_column_name, match_column_names
from fx.io.options import ReadOptions

MAX_MEMBER_BYTES = 1 << 30
"""The limit on an unpacked image or sound, which is held in memory while it is decoded."""

type Content = bytes | DecodeError
type ItemReader = Callable[[int], bytes]
"""Maps an index into `Archive.item_names` to the item's bytes."""


@dataclass(eq=False)
class Archive:
    """One file of items. A scan finds `item_names`, in stored order, and the other fields.

    `is_alone` is whether the data has no other archive. `skip_list` has a member's name and a
    reason. `damage` says why items may be missing. `is_stable` is false if another scan of the same
    file may give another result.
    """

    path: Path
    modality: Modality
    options: ReadOptions
    is_alone: bool = True
    item_names: list[str] = field(default_factory=list, init=False)
    skip_list: list[tuple[str, str]] = field(default_factory=list, init=False)
    damage: str | None = field(default=None, init=False)
    is_stable: bool = field(default=True, init=False)

    is_sequential: ClassVar[bool] = False
    """Whether reading an earlier item means decompressing again from far before it."""

    def scan_items(self, should_read: Callable[[str], bool]) -> Iterator[tuple[str, Content]]:
        """Yield the names and contents of the items that `should_read` selects, in one pass."""
        with self._record_damage(), ExitStack() as stack:
            self._list_items(stack)
            read_item = None
            for index, name in enumerate(self.item_names):
                if should_read(name):
                    read_item = read_item or self.open_reader(stack)
                    yield name, self.read_content(read_item, index)

    def read_content(self, read_item: ItemReader, index: int) -> Content:
        try:
            return read_item(index)
        except DecodeError as error:
            return error
        except MemoryError:
            raise
        except Exception as error:  # Decompressors and file systems raise many exception types.
            self.is_stable = False
            return DecodeError(None, describe_error(error))

    def build_table(self) -> pa.Table:
        """After a scan, return the columns `path`, with the item names, `label` and any others."""
        if not self.item_names:
            return pa.table({"path": pa.array([], pa.string()), "label": pa.nulls(0)})
        return self._build_table()

    @cached_property
    def item_indices(self) -> dict[str, int]:
        """The index of each item's name. This scans the archive, unless that has been done."""
        if not self.item_names:
            list(self.scan_items(lambda _: False))
        return {name: index for index, name in enumerate(self.item_names)}

    def open_reader(self, stack: ExitStack) -> ItemReader:
        raise NotImplementedError

    def _list_items(self, stack: ExitStack) -> None:
        raise NotImplementedError

    def _build_table(self) -> pa.Table:
        raise NotImplementedError

    @contextmanager
    def _record_damage(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, FxError):
            raise
        except Exception as error:
            self.damage, self.is_stable = describe_error(error), False

    def _assemble_table(self, columns: Mapping[str, pa.Array], label: pa.Array | None) -> pa.Table:
        """Apply the options `drop` and `target` to `columns`. `label` is the default label."""
        columns, target = dict(columns), self.options.target
        if target is not None:
            names = list(columns)
            label = columns.pop(names[find_columns([target], names, str(self.path))[0]])
        elif match_column_names(["label"], self.options.drop):
            label = None
        dropped_names = match_column_names(columns, self.options.drop)
        other_columns = {
            escape_column_name(name, (*RESERVED_COLUMNS, "path")): column
            for name, column in columns.items()
            if name not in dropped_names
        }
        label = pa.nulls(len(self.item_names)) if label is None else label
        return pa.table({"path": self.item_names, "label": label} | other_columns)


def format_size_error(byte_count: int, limit: int) -> str:
    return f"it unpacks to {byte_count:,} bytes, and the limit is {limit >> 20:,} MiB"

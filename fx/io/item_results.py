"""The per-item results of an embedder or decoder, and their collection into batches."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from fx.core.batch import Batch
from fx.core.schema import Modality, Schema
from fx.core.source import Source
from fx.formatting import pluralize
from fx.io.errors import DecodeError
from fx.io.items import EMPTY_TEXT, MODALITY_NOUNS, Item
from fx.runtime.distributed import get_world_size


class ItemResult(NamedTuple):
    """An item's values. A notice starts with "were" or "have", as in "were truncated"."""

    values: np.ndarray
    notices: Collection[str] = ()


def format_notices(
    notices_by_item: Mapping[str, Iterable[str]], item_count: int, modality: Modality
) -> list[str]:
    """Return one line per distinct notice, with its count and the name of its first item."""
    counts: dict[str, tuple[int, str]] = {}
    for name, notices in notices_by_item.items():
        for notice in notices:
            add_notice(counts, notice, name)
    return format_notice_counts(counts, item_count, modality)


def add_notice(counts: dict[str, tuple[int, str]], notice: str, name: str, count: int = 1) -> None:
    """Add `count` items to `counts[notice]`, which keeps the `name` of its first item."""
    total, first_name = counts.get(notice, (0, name))
    counts[notice] = (total + count, first_name)


def format_notice_counts(
    counts: Mapping[str, tuple[int, str]], item_count: int, modality: Modality
) -> list[str]:
    lines, total_text = [], pluralize(item_count, MODALITY_NOUNS[modality])
    for notice, (count, first_name) in counts.items():
        if count > 1:
            lines.append(f"{count:,} of {total_text} {notice} (first: {first_name})")
        else:
            verb, _, predicate = notice.partition(" ")
            verb = "was" if verb == "were" else "has"
            lines.append(f"1 of {total_text} {verb} {predicate} ({first_name})")
    return lines


def map_items(
    source: Source,
    function: Callable[[list[Item]], Iterable[ItemResult | DecodeError]],
    schema: Schema,
) -> Source:
    """Lazily apply `function` to the items of each batch, skipping unreadable ones with a warning.

    Notices become warnings once every item has been read, or at once if processes share the items.
    """
    seen_rows: set[int] = set()
    notices: dict[str, Collection[str]] = {}
    modality = source.schema.modality or "images"
    is_file = modality != "texts"

    def convert_batch(batch: Batch) -> Batch:
        is_blank = [isinstance(item, str) and not item.strip() for item in batch.values]
        results = iter(list(function(batch.values[np.logical_not(is_blank)].tolist())))
        arrays = {}
        for index, row_number in enumerate(np.asarray(batch.numbers).tolist()):
            result = DecodeError(None, EMPTY_TEXT) if is_blank[index] else next(results)
            if isinstance(result, ItemResult):
                arrays[index] = result.values
                if result.notices and row_number not in seen_rows:
                    name = batch.ids["path"][index] if is_file else f"row {row_number}"
                    notices[name] = result.notices
            elif row_number not in seen_rows:
                name = str(batch.values[index]) if is_file else batch.locate_row(index)
                warnings.warn(f"{DecodeError(name, result.reason)}; it is left out", stacklevel=2)
            seen_rows.add(row_number)
        if len(seen_rows) == source.row_count or get_world_size() > 1:
            for line in format_notices(notices, len(seen_rows), modality):
                warnings.warn(line, stacklevel=2)
            notices.clear()
        values = np.stack(list(arrays.values())) if arrays else np.empty((0, *schema.shape))
        return batch.take_rows(np.array(list(arrays), int)).replace_values(values)

    return source.map(convert_batch, schema)

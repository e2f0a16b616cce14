"""The training and test rows of an embedding output, by its column `split`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Literal

import numpy as np

from fx.core.batch import Batch
from fx.core.source import Source
from fx.io.item_columns import find_test_rows

Split = Literal["train", "test", "all"]


def make_split_loader(source: Source) -> Callable[[Split], Source | None]:
    """Return a function that gives each split of `source`, as the embedded items had them."""

    def get_test_mask(batch: Batch) -> np.ndarray:
        return find_test_rows(batch.ids["split"])

    @cache
    def count_rows() -> dict[bool, int]:
        mask = np.concatenate([*map(get_test_mask, source)])
        return {True: int(mask.sum()), False: int((~mask).sum())}

    def load_split(split: Split) -> Source | None:
        is_test = split == "test"
        if split == "all" or not all(count_rows().values()):
            return None if is_test else source
        rows = source.map(lambda b: b.take_rows(np.flatnonzero(get_test_mask(b) == is_test)))
        return replace(rows, row_count=count_rows()[is_test])

    return cache(load_split)

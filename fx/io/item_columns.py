"""The columns that describe embedder inputs: their names, labels and splits."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from fx.core.layout import normalize_name

RESERVED_COLUMNS = ("label", "embedding", "fingerprint")  # column names of an output file
TRAIN_SPLITS = {"train", "training"}
TEST_SPLITS = {"val", "valid", "validation", "dev", "test", "testing"}


def infer_directory_columns(
    paths: Sequence[str], *, is_partial: bool = False
) -> dict[str, Sequence[str | None]]:
    """Return each file's directory as `label`, and a top directory such as train as `split`.

    With `is_partial`, other splits may be in other shards.
    """
    top_names = [path.partition("/")[0] for path in paths]
    unique_names = {top_name.casefold() for top_name in top_names}
    other_names = unique_names - TRAIN_SPLITS - TEST_SPLITS
    has_train, has_test = unique_names & TRAIN_SPLITS, unique_names & TEST_SPLITS
    has_splits = (has_train and has_test) or (not other_names and (has_train or is_partial))
    splits = [n if has_splits and n.casefold() not in other_names else None for n in top_names]
    subpaths = (p.partition("/")[2] if s else p for p, s in zip(paths, splits, strict=True))
    labels = [path.rpartition("/")[0] or None for path in subpaths]
    return {"label": labels, "split": splits} if has_splits else {"label": labels}


def find_test_rows(split_names: Iterable[object]) -> np.ndarray:
    """Return a mask of the `split_names` that name a test or validation split."""
    return np.array([str(name).casefold() in TEST_SPLITS for name in split_names], bool)


def escape_column_name(name: str, reserved_names: Sequence[str]) -> str:
    is_reserved = name in reserved_names or re.fullmatch(r"embedding_\d+", name)
    return f"{name}_in_table" if is_reserved else name


def match_column_names(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Return the `names` that `patterns` refer to, as in a table, also after escaping."""
    normalized_names = set(map(normalize_name, patterns))
    return [
        name
        for name in names
        if normalized_names & {normalize_name(name), normalize_name(name.removesuffix("_in_table"))}
    ]

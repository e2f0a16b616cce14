"""Category discovery and lookup for categorical columns."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from unicodedata import normalize

import numpy as np
import pandas as pd

from fx.io import label_variants
from fx.io.label_variants import CODE_PATTERNS, find_case_typos, find_case_variants
from fx.io.tables.cells import NA_CATEGORIES, NA_VALUES

MISSING_CATEGORY = "(missing)"
_WHOLE_NUMBER = re.compile(r"-?\d+\.0")
type NaValues = Sequence[str] | None
type Counts = dict[str, Counter[str]]
type Names = dict[str, list[str]]


def factorize_strings(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each cell's code and the distinct values as strings, with "" for a missing one."""
    codes, uniques = pd.factorize(column, use_na_sentinel=False)
    pairs = zip(uniques.to_numpy(object), uniques.isna().tolist(), strict=True)
    return codes, ["" if is_missing else str(value) for value, is_missing in pairs]


def normalize_category(text: str, na_values: NaValues, valid_values: Collection[str]) -> str:
    """Normalize Unicode, whitespace and missing values. `valid_values` are never NA by default."""
    category = " ".join(normalize("NFKC", text).split())
    is_default_na = category.casefold() in NA_CATEGORIES and category not in valid_values
    if not category or (is_default_na if na_values is None else category in na_values):
        return MISSING_CATEGORY
    # A numeric code is one category whether it was parsed as 1, 1.0 or "1".
    return category.removesuffix(".0") if _WHOLE_NUMBER.fullmatch(category) else category


def select_categories(
    columns: Counts, max_count: int | None, na_values: NaValues
) -> tuple[Names, Names]:
    """Return each column's most frequent categories, and the affected columns by type of change.

    Names are casefolded unless that makes them equal to each other or to an NA marker.
    """
    categories, typo_labels, rare_labels, use_default_na = {}, [], [], na_values is None
    for column, spelling_counts in columns.items():
        counts = Counter[str]()
        for spelling, count in spelling_counts.items():
            counts[normalize_category(spelling, na_values, CODE_PATTERNS)] += count
        valid_codes = label_variants.find_valid_codes(counts) if use_default_na else set()
        for category in (
            (CODE_PATTERNS.keys() - valid_codes) & counts.keys() if use_default_na else ()
        ):
            counts[MISSING_CATEGORY] += counts.pop(category)
        if typos := find_case_typos(counts):
            typo_labels.append(f"{column} ({sum(counts[typo] for typo in typos):,})")
        for typo, category in typos.items():
            counts[category] += counts.pop(typo)
        cased_names = {*valid_codes, *find_case_variants(counts)}
        frequencies = {v if v in cased_names else v.casefold(): n for v, n in counts.items()}
        ranked_names = sorted(frequencies, key=lambda name: (-frequencies[name], name))
        categories[column] = sorted(ranked_names[:max_count])
        if rare_count := sum(frequencies[n] for n in ranked_names[len(categories[column]) :]):
            rare_labels.append(f"{column} ({rare_count:,})")
    changes = {"Merged letter case typos": typo_labels}
    return categories, changes | {"Gave no indicator to rare categories": rare_labels}


def find_categories(spellings: Iterable[str], names: list[str], na_values: NaValues) -> list[int]:
    """Return the index of each of `spellings` in the categories `names`, or -1 if absent."""
    indices, aliases = _index_categories(tuple(names))

    def find_index(spelling: str) -> int:
        category = normalize_category(spelling, na_values, indices)
        key = category.casefold()
        # An NA marker such as "None" is a missing value unless it was a category in training.
        na_index = indices.get(MISSING_CATEGORY, -1) if key in NA_VALUES else -1
        return indices.get(category, aliases.get(key, aliases.get(_coerce_category(key), na_index)))

    return [*map(find_index, spellings)]


@lru_cache(32)  # Every batch needs these.
def _index_categories(names: tuple[str, ...]) -> tuple[dict[str, int], dict[str, int]]:
    """Return the index of each name, and of each alternative spelling."""
    indices, variants = {name: i for i, name in enumerate(names)}, set(find_case_variants(names))
    base_indices = {name: i for name, i in indices.items() if name not in variants}
    return indices, {_coerce_category(name): i for name, i in base_indices.items()} | base_indices


def _coerce_category(category: str) -> str:
    """Return `category` as type inference would coerce it: "007" to "7", "true" to "1"."""
    return {"true": "1", "false": "0"}.get(category) or category.lstrip("0") or "0"

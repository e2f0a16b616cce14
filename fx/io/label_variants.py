"""Detection of case variants and NA-like codes among categorical values."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

_MIN_RATIO = 10  # minimum frequency of the dominant variant relative to a typo
_MAX_TYPO_COUNT, _MAX_TYPO_FRACTION = 3, 0.02  # the larger of the two limits applies


def find_case_typos(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each rare value to the common value that differs from it only in letter case.

    If two variants are common, as the genotypes AA and Aa are, case is significant and no variant
    is merged, not even a rare third.
    """
    groups: dict[str, list[str]] = defaultdict(list)
    for value in counts:
        groups[value.casefold()].append(value)
    typos: dict[str, str] = {}
    for variants in (group for group in groups.values() if len(group) > 1):
        common_value, *rare_values = sorted(variants, key=lambda value: -counts[value])
        max_count = max(_MAX_TYPO_COUNT, _MAX_TYPO_FRACTION * counts[common_value])
        if counts[rare_values[0]] <= min(counts[common_value] / _MIN_RATIO, max_count):
            typos |= dict.fromkeys(rare_values, common_value)
    return typos


def find_case_variants(values: Collection[str]) -> list[str]:
    """Return the `values` that differ from another one only in letter case."""
    counts = Counter(map(str.casefold, values))
    return sorted(value for value in values if counts[value.casefold()] > 1)


CODE_PATTERNS = {"NA": re.compile("[A-Z]{2}"), "Na": re.compile("[A-Z][a-z]?")}
"""NA markers that are also valid codes (Namibia, sodium), with the pattern of such codes."""


def find_valid_codes(values: Collection[str]) -> set[str]:
    """Return which of "NA" and "Na" are valid codes, because most `values` match their pattern."""
    labels = [value for value in values if value not in (*CODE_PATTERNS, "", "(missing)")]
    counts = {code: sum(map(bool, map(p.fullmatch, labels))) for code, p in CODE_PATTERNS.items()}
    return {code for code, n in counts.items() if len(labels) > 1 and 3 * n >= 2 * len(labels)}

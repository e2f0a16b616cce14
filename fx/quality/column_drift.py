"""Two-sample tests of each column of a table."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd
from scipy.special import chdtrc, kolmogorov
from scipy.stats import hypergeom

from fx.formatting import truncate_text

_MIN_EXPECTED_COUNT = 5  # for the chi-square approximation


@dataclass(frozen=True)
class _ColumnTest:
    distance: float
    p_value: float
    reference: str  # a description of the sample
    current: str


def compare_columns(table: pd.DataFrame, reference_count: int) -> pd.DataFrame:
    """Compare the first `reference_count` rows of each column with the rest, by ascending p-value.

    `distance` is the largest difference in the fraction of rows below a value, in a set of
    categories, or missing. `p_value` has Holm's correction for the number of columns.
    """
    tests = []
    for _, column in table.items():
        compare = _compare_numbers if column.dtype.kind in "fiu" else _compare_categories
        tests.append(compare(column, reference_count))
    result = pd.DataFrame(tests, columns=[field.name for field in fields(_ColumnTest)])
    result.insert(0, "column", table.columns.astype(str))
    result = result.sort_values(["p_value", "distance"], ascending=[True, False], ignore_index=True)
    p_values = result["p_value"].to_numpy(float) * np.arange(len(result), 0, -1)
    return result.assign(p_value=np.maximum.accumulate(p_values).clip(max=1))


def _compare_numbers(column: pd.Series, reference_count: int) -> _ColumnTest:
    """Apply the Kolmogorov-Smirnov test to the values, and Fisher's test to the missing count."""
    samples = np.split(column.to_numpy(float, na_value=np.nan), [reference_count])
    a, b = (np.sort(sample[~np.isnan(sample)]) for sample in samples)
    tests = []
    if len(a) and len(b):
        values = np.r_[a, b]
        cdf_a, cdf_b = (sample.searchsorted(values, "right") / len(sample) for sample in (a, b))
        distance = float(abs(cdf_a - cdf_b).max())
        p_value = kolmogorov(distance * np.sqrt(len(a) * len(b) / len(values)))
        tests.append(_ColumnTest(distance, p_value, *(f"mean {s.mean():.4g}" for s in (a, b))))
    if len(a) + len(b) < len(column):
        fractions = 1 - len(a) / len(samples[0]), 1 - len(b) / len(samples[1])
        counts = len(column), len(a) + len(b), reference_count
        p_value = 2 * min(hypergeom.cdf(len(a), *counts), hypergeom.sf(len(a) - 1, *counts))
        descriptions = (f"{fraction:.1%} missing" for fraction in fractions)
        tests.append(_ColumnTest(abs(fractions[0] - fractions[1]), p_value, *descriptions))
    test = min(tests, key=lambda test: test.p_value)
    return replace(test, p_value=test.p_value * len(tests))


def _compare_categories(column: pd.Series, reference_count: int) -> _ColumnTest:
    """Apply the chi-square test, with the rare categories merged."""
    codes, categories = pd.factorize(column, use_na_sentinel=False)
    samples = np.split(codes, [reference_count])
    counts = np.stack([np.bincount(sample, minlength=len(categories)) for sample in samples])
    sizes = counts.sum(axis=1, keepdims=True)
    index = abs(np.diff(counts / sizes, axis=0)).argmax()
    name = "missing" if pd.isna(categories[index]) else truncate_text(categories[index])
    descriptions = [f"{fraction:.1%} {name}" for fraction in counts[:, index] / sizes[:, 0]]

    min_total = _MIN_EXPECTED_COUNT * len(codes) / sizes.min()
    is_rare = counts.sum(axis=0) < min_total
    counts = np.c_[counts[:, ~is_rare], counts[:, is_rare].sum(axis=1)]
    distance = float(abs(np.diff(counts / sizes, axis=0)).sum() / 2)
    counts = counts[:, counts.sum(axis=0) >= min_total]
    if counts.shape[1] < 2 or not counts.sum(axis=1).all():
        return _ColumnTest(distance, 1.0, *descriptions)
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    statistic = (np.square(counts - expected) / expected).sum()
    return _ColumnTest(distance, chdtrc(counts.shape[1] - 1, statistic), *descriptions)

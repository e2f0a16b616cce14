"""Warnings about target leakage and non-monotonic columns."""

import math

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from fx.core.batch import Batch
from fx.core.source import Source
from fx.model import Model
from fx.preprocessing.table_preparation import TablePreparation
from fx.reports.scoring import Task
from fx.runtime.suppression import suppress_warnings
from fx.selection.chain import ChainSelector

_LEAKAGE_WARNING = "predicts the target suspiciously well ({}); check it for target leakage"
_TREND_WARNING = (
    "taken alone, has a mostly non-monotonic relation to the target: its rank correlation with the "
    "target accounts for {:.0%} of its information gain"
)


def get_column_warnings(
    batch: Batch,
    task: Task,
    preparation: TablePreparation,
    selector: ChainSelector,
    *,
    report_trends: bool = True,
) -> dict[str, str]:
    """Map each column that may leak the target, or is non-monotonic in it, to a warning."""
    frame, scores = preparation.impute_frame(batch), selector.reasons_["score"]
    categories, evidence, messages = preparation.categories_, selector.evidence_, {}
    for name in evidence.index[evidence["how"] == "alone"]:
        is_numeric = name not in categories
        r2, r2_ratio = _measure_trend(frame[name].to_numpy(), task) if is_numeric else (0.0, 0.0)
        # The mutual information of Gaussians with this squared correlation.
        trend_gain = abs(math.log2(max(1 - r2, 1e-12))) / 2
        if r2_ratio >= 0.98:
            reason = f"its rank correlation is {min(r2_ratio, 1) ** 0.5:.0%} of the maximum"
            messages[name] = _LEAKAGE_WARNING.format(reason)
        elif (fraction := scores[name] / selector.target_entropy_) >= 0.9:
            reason = f"its information gain is {fraction:.0%} of the target's entropy"
            messages[name] = _LEAKAGE_WARNING.format(reason)
        elif report_trends and is_numeric and trend_gain < scores[name] / 4:
            messages[name] = _TREND_WARNING.format(trend_gain / scores[name])
    return messages


def find_leaking_columns(source: Source, task: Task, device: str) -> dict[str, str]:
    """Map each column that may leak the target to a warning."""
    with suppress_warnings():  # that no column is informative
        preparation, selector = Model.fitted(ChainSelector(device=device), source, "full")
    preparation.set_required_columns(None)
    return get_column_warnings(source.collect(), task, preparation, selector, report_trends=False)


def _measure_trend(column: np.ndarray, task: Task) -> tuple[float, float]:
    """Return the R² between the ranks of `column` and the target, and its ratio to the maximum."""
    ranks, labels = rankdata(column), task.labels
    if not ranks.std():
        return 0.0, 0.0
    if task.is_regression:
        correlation = float(np.corrcoef(ranks, rankdata(labels))[0, 1])
        return correlation**2, correlation**2
    between_var = pd.Series(ranks).groupby(labels).transform("mean").var(ddof=0)
    # Perfectly separated classes leave only the within-class variance of the ranks.
    max_r2 = 1 - (pd.Series(labels).value_counts(normalize=True) ** 3).sum()
    return between_var / ranks.var(), between_var / (len(ranks) ** 2 / 12) / max_r2

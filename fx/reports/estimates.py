"""Confidence intervals for cross-validated scores, paired differences, and the best of many."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from fx.reports.folds import Fold, RowGroups
from fx.reports.scoring import Task

MARGIN = 0.01
"""A score that is at most this much lower than another is good enough to replace it."""

INTERVAL_NOTE = "A ± gives a 95% confidence interval."

# Each row also trains the models that predict the other rows. Without signal, that doubles the
# variance of the mean, relative to independent rows.
_VARIANCE_INFLATION = 2
_BOOTSTRAP_COUNT = 200


@dataclass(frozen=True)
class Estimate:
    """A `mean` and the `radius` of its 95% confidence interval."""

    mean: float
    radius: float

    @property
    def is_positive(self) -> bool:
        """Whether the whole interval is above zero."""
        return self.mean > self.radius + 1e-9

    def __format__(self, sign: str) -> str:
        return f"{round(self.mean, 3) + 0:{sign}.3f} ± {self.radius:.3f}"


@dataclass(frozen=True)
class Choice[Key: Hashable]:
    """The chosen `key`. Its `score`, and its `gain` over the baseline, allow for the choice."""

    key: Key
    score: Estimate
    gain: Estimate


class ScoreTable[Key: Hashable]:
    """The out-of-fold score of each row under each candidate, which is any hashable key.

    All candidates must be scored on the same folds, so that their differences are paired. The
    `groups` are the independent units, so repeating the folds does not shrink an interval to zero.
    """

    def __init__(self, task: Task, groups: RowGroups) -> None:
        self.task, self.groups = task, groups
        self._folds: dict[Key, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)

    def add_fold(self, key: Key, fold: Fold, row_scores: np.ndarray) -> None:
        """Record the result of `Task.score_rows` for the test rows of `fold`."""
        self._folds[key].append((fold[1], row_scores))

    def get_fold_scores(self, key: Key) -> list[float]:
        return [float(row_scores.mean()) for _, row_scores in self._folds[key]]

    def get_mean_score(self, key: Key) -> float:
        return float(self._average_repeats(key).mean())

    def estimate_score(self, key: Key) -> Estimate:
        return self._estimate_mean(self._average_repeats(key))

    def estimate_difference(self, key: Key, reference_key: Key) -> Estimate:
        """Estimate the score of `key` minus that of `reference_key`, paired by row."""
        differences = self._average_repeats(key) - self._average_repeats(reference_key)
        return self._estimate_mean(differences)

    def choose_candidate(
        self, keys: Sequence[Key], choose_index: Callable[[np.ndarray], int | np.intp] = np.argmax
    ) -> Choice[Key]:
        """Apply `choose_index` to the mean scores of `keys`, and correct for the selection bias.

        The choice is repeated on bootstrap samples of the groups, and scored on the groups that
        each sample omits (Tsamardinos, Greasidou and Borboudakis, 2018).
        """
        row_scores, codes = np.stack([*map(self._average_repeats, keys)]), self.groups.codes
        index = int(choose_index(row_scores.mean(axis=1)))
        sums = np.stack([np.bincount(codes, scores) for scores in row_scores])
        sizes, rng = np.bincount(codes), np.random.default_rng(0)
        regrets = []  # relative to the choice on all rows, which cancels most sampling noise
        for _ in range(_BOOTSTRAP_COUNT):
            weights = np.bincount(rng.integers(len(sizes), size=len(sizes)), minlength=len(sizes))
            if (omitted_mask := weights == 0).any():
                sample_index = choose_index(sums @ weights / (sizes @ weights))
                regret_sum = (sums[index] - sums[sample_index]) @ omitted_mask
                regrets.append(regret_sum / (sizes @ omitted_mask))
        corrected_scores = row_scores[index] - max(float(np.mean(regrets)), 0)
        gain = self._estimate_mean(corrected_scores - self.task.baseline_scores)
        return Choice(keys[index], self._estimate_mean(corrected_scores), gain)

    def _average_repeats(self, key: Key) -> np.ndarray:
        indices, row_scores = map(np.concatenate, zip(*self._folds[key], strict=True))
        return np.bincount(indices, row_scores) / np.bincount(indices)

    def _estimate_mean(self, row_values: np.ndarray) -> Estimate:
        """Return the mean with a cluster-robust t interval, given the size of each class."""
        strata, codes, group_count = self.task.strata, self.groups.codes, self.groups.count
        residuals = row_values - (np.bincount(strata, row_values) / np.bincount(strata))[strata]
        is_nested = pd.Series(strata).groupby(codes).nunique().max() == 1
        dof = max(group_count - (strata.max() + 1 if is_nested else 1), 1)
        variance = np.square(np.bincount(codes, residuals)).sum() * group_count / dof
        standard_error = np.sqrt(_VARIANCE_INFLATION * variance) / len(row_values)
        return Estimate(float(row_values.mean()), float(stdtrit(dof, 0.975) * standard_error))

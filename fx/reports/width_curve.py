"""Cross-validated scores of a selector by number of columns, paired with those of all columns."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import clone

from fx.core.batch import Batch
from fx.core.schema import Schema
from fx.reports.estimates import MARGIN, Estimate, ScoreTable
from fx.reports.folds import Fold, RowGroups
from fx.reports.holdout import TableFold
from fx.reports.scoring import MODELS, Task, run_jobs
from fx.runtime.progress import make_progress_bar
from fx.runtime.suppression import suppress_warnings
from fx.selection.chain import ChainSelector

_FOLD_COUNT = 5
_MAX_REPEAT_COUNT = 3
_MIN_TEST_ROW_COUNT = 2000  # The folds are repeated until they have predicted so many rows.

type CurveKey = tuple[int | None, str]  # the width, or None for all columns, and the model


@dataclass(frozen=True)
class WidthCurve:
    """The scores of one `model` on the best `widths` columns, which each fold selects anew."""

    table: ScoreTable[CurveKey]
    widths: Sequence[int]
    model: str
    fold_count: int
    repeat_count: int

    @classmethod
    def cross_validate(
        cls,
        rows: Batch,
        schema: Schema,
        selector: ChainSelector,
        widths: Sequence[int],
        task: Task,
        groups: RowGroups,
    ) -> Self:
        """Score both models in the first repeat, and the better one in the remaining repeats."""
        table, models = ScoreTable[CurveKey](task, groups), list(MODELS)
        fold_count = min(_FOLD_COUNT, len(rows) // 2, groups.count)
        repeat_count = min(math.ceil(_MIN_TEST_ROW_COUNT / len(rows)), _MAX_REPEAT_COUNT)
        repeat_count = 1 if fold_count == groups.count else repeat_count

        def score_fold(fold: Fold) -> None:
            features = TableFold.from_batch(rows, schema, fold)
            subsets = dict(_select_columns(features, selector, widths))

            def score_subset(job: tuple[Collection[str], str]) -> np.ndarray:
                return task.score_rows(job[1], *features.take_columns(job[0]), fold)

            jobs = [(names, model) for names in dict.fromkeys(subsets.values()) for model in models]
            row_scores = dict(zip(jobs, run_jobs(score_subset, jobs), strict=True))
            for width, names in subsets.items():
                for model in models:
                    table.add_fold((width, model), fold, row_scores[names, model])

        def get_best_score(model: str) -> float:
            return max(table.get_mean_score((width, model)) for width in (None, *widths))

        with make_progress_bar("Cross-validating", fold_count * repeat_count, "folds") as bar:
            for repeat in range(repeat_count):
                for fold in groups.make_folds(fold_count, task.strata, seed=repeat):
                    score_fold(fold)
                    bar.update()
                models = [max(models, key=get_best_score)]
        return cls(table, widths, models[0], fold_count, repeat_count)

    def estimate_score(self, width: int | None) -> Estimate:
        """Estimate the score of `width` columns, or of all columns for None."""
        return self.table.estimate_score((width, self.model))

    def estimate_difference(self, width: int) -> Estimate:
        """Estimate the score of `width` columns minus that of all columns."""
        return self.table.estimate_difference((width, self.model), (None, self.model))

    @cached_property
    def beats_chance(self) -> bool:
        """Whether the best width, or all columns, is significantly above the constant baseline."""
        keys = [(width, self.model) for width in (*self.widths, None)]
        return self.table.choose_candidate(keys).gain.is_positive

    @cached_property
    def sufficient_width(self) -> int | None:
        """The fewest columns that lose at most `MARGIN` to all columns and to every other width."""
        scores = {width: self.estimate_score(width).mean for width in (*self.widths, None)}
        min_score = max(scores.values()) - MARGIN
        return next(width for width, score in scores.items() if score >= min_score)

    def get_fold_scores(self) -> pd.Series:
        """Return the score of each width in each fold, indexed by width."""
        scores = {width: self.table.get_fold_scores((width, self.model)) for width in self.widths}
        return pd.Series(scores).explode().astype(float)

    def build_table(self) -> pd.DataFrame:
        differences = [*map(self.estimate_difference, self.widths)]
        columns = {
            "score": [self.estimate_score(width).mean for width in self.widths],
            "difference": [difference.mean for difference in differences],
            "radius": [difference.radius for difference in differences],
        }
        return pd.DataFrame(columns, pd.Index(self.widths, name="columns"))


def _select_columns(
    features: TableFold, selector: ChainSelector, widths: Sequence[int]
) -> Iterator[tuple[int | None, frozenset[str]]]:
    """Yield None with all columns, and each width with the columns that the fold ranks best."""
    yield None, frozenset(features.preparation.groups_)
    if widths:
        selector = clone(selector).set_params(n_features=max(widths))
        with suppress_warnings():  # that too few columns are informative
            ranking = selector.fit(features.get_selector_input(selector)).ranking_
        yield from ((width, frozenset(ranking[:width])) for width in widths)

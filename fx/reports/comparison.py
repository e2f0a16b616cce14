"""Cross-validated comparison of extraction methods and output dimensions."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_selection import f_classif, f_regression

from fx.core.batch import Batch
from fx.core.schema import Schema
from fx.core.source import Source, as_source
from fx.exceptions import FxError
from fx.preprocessing.table_preparation import TablePreparation
from fx.reports.candidates import MAX_PAIRWISE_COLUMNS, list_methods
from fx.reports.estimates import MARGIN, Choice, ScoreTable
from fx.reports.folds import Fold, RowGroups
from fx.reports.holdout import Holdout
from fx.reports.leakage import find_leaking_columns
from fx.reports.scoring import MODELS, Task, run_jobs
from fx.runtime.progress import make_progress_bar
from fx.runtime.suppression import suppress_warnings
from fx.selection.base import Selector

MAX_ROWS, N_FOLDS = 9000, 3
ALL_COLUMNS = "All columns"
LOSS_KEY = "variance lost"
MIN_VARIANCE = 0.9

type ResultKey = tuple[str, int, str]  # method, width and model


@dataclass
class Comparison:
    """Scores of each method on `rows`: texts, a table, or a single-scale array such as pixels.

    A result's `dimension` is the requested size, and its `width` is the size that the method
    reached, in the unit of its command's option. `features` counts the output numbers, of which a
    selected table column may have several. Rows that share the identifier `group` share a fold.
    """

    rows: Batch
    schema: Schema
    device: str = "auto"
    group: str | None = None
    results: list[dict[str, Any]] = field(default_factory=list)
    projections: dict[str, pd.DataFrame] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.rows) < 12:
            raise FxError(f"a comparison needs at least 12 rows, got {len(self.rows)}")
        has_labels = self.rows.labels is not None
        self.task = Task.from_batch(self.rows, self.schema.target.kind) if has_labels else None
        self.groups = RowGroups.from_batch(self.rows, self.schema, self.group)
        target = replace(self.schema.target, group_column=self.groups.column)
        self.schema = replace(self.schema, target=target)
        self.folds = self.groups.make_folds(N_FOLDS, self.task.strata if self.task else None)
        self.holdouts = [self._build_holdout(fold) for fold in self.folds]
        is_regression = self.task is not None and self.task.is_regression
        fold_methods = [
            list_methods(holdout, self.schema.is_table, self._get_labels(fold), is_regression)
            for holdout, fold in zip(self.holdouts, self.folds, strict=True)
        ]
        max_dims = [{method.name: method.max_dim for method in methods} for methods in fold_methods]
        self.methods = {
            method.name: replace(method, max_dim=min(limits[method.name] for limits in max_dims))
            for method in fold_methods[0]
            if all(method.name in limits for limits in max_dims)
        }

    def _build_holdout(self, fold: Fold) -> Holdout:
        if self.schema.is_table:
            return Holdout.from_table(self.rows, self.schema, fold)
        if self.schema.is_text:
            return Holdout.from_texts(self.rows, fold, self.device)
        return Holdout.from_array(self.rows, fold)

    @property
    def preparations(self) -> list[TablePreparation]:
        """The fitted preparation of each fold, or none if the rows are not a table."""
        return [holdout.table.preparation for holdout in self.holdouts if holdout.table]

    def _get_labels(self, fold: Fold) -> Any:
        return None if self.task is None else self.task.labels[fold[0]]

    @cached_property
    def leakage_warnings(self) -> list[str]:
        """A warning for each table column that leaks the target and so inflates every score."""
        is_within_limit = self.holdouts[0].matrices[0].shape[1] <= MAX_PAIRWISE_COLUMNS
        if not (self.schema.is_table and is_within_limit) or self.task is None:
            return []
        source = Source.from_batch(self.rows, self.schema)
        messages = find_leaking_columns(source, self.task, self.device)
        return [f"{name}: {message}." for name, message in messages.items()]

    def evaluate_methods(self, dimensions: Sequence[int] | None = None) -> "Comparison":
        n_features = self.holdouts[0].matrices[0].shape[1]
        dimensions = dimensions or [k for k in (1, 2, 4, 8, 16, 32, 64) if k < n_features] or [1]
        jobs = [
            (method, dimension)
            for method in self.methods.values()
            for dimension in sorted({min(dim, method.max_dim) for dim in dimensions})
        ]

        def fit_methods() -> Iterator[tuple[Any, ...]]:
            for holdout, fold in zip(self.holdouts, self.folds, strict=True):
                width = len(set(holdout.groups or range(holdout.matrices[0].shape[1])))
                result = {"method": ALL_COLUMNS, "dimension": 0, "width": width}
                yield fold, result, *holdout.matrices
                for method, dim in jobs:
                    model = method.build_estimator(dim, holdout.groups, self.device)
                    yield fold, *self._fit_method(method.name, model, dim, holdout, fold)
                    progress_bar.update()

        with make_progress_bar("Comparing", len(jobs) * len(self.folds), "fits") as progress_bar:
            self.results = run_jobs(self._score_result, fit_methods())  # concurrent
        return self

    def _fit_method(
        self, name: str, model: Any, dimension: int, holdout: Holdout, fold: Fold
    ) -> tuple[Any, ...]:
        """Return an unscored result, and the fold's train and test features."""
        source = as_source(holdout.X_train, self._get_labels(fold))
        source = replace(source, declared_schema=replace(source.schema, target=self.schema.target))
        if holdout.table is not None and model.reads_categories:
            source = holdout.table.get_selector_input(model)
        with suppress_warnings():
            start_time = time.perf_counter()
            model.fit(source)
            fit_seconds = time.perf_counter() - start_time
            X_train, X_test = model.transform(holdout.X_train), model.transform(holdout.X_test)
        columns = holdout.group_outputs(model.get_feature_names_out(holdout.feature_names))
        if fold is self.folds[0] and columns and len([*self.projections.get(name, ())]) < 2:
            self.projections[name] = self._project_rows(model, holdout, X_train, X_test, columns)
        if name == "Autoencoder":
            loss = holdout.compute_decoder_loss(model, X_test)
        else:
            loss = holdout.compute_linear_loss(X_train, X_test)
        result = {"method": name, "dimension": dimension, "width": len(columns)}
        return result | {LOSS_KEY: loss, "seconds": fit_seconds}, X_train, X_test

    def _project_rows(
        self,
        model: Any,
        holdout: Holdout,
        X_train: np.ndarray,
        X_test: np.ndarray,
        columns: dict[str, list[int]],
    ) -> pd.DataFrame:
        """Return the two best of `columns` for the first fold's test rows, with raw categories.

        Two features of one column, such as a category's indicators, would show only the encoding.
        """
        names = list(columns)
        if isinstance(model, Selector) and len(names) > 2:
            scores = model.reasons_.query("kept")["score"].fillna(0)
            if holdout.groups is None:  # The selector's own names are x0, x1 and so on.
                scores.index = pd.Index(names)
            names.sort(key=lambda name: (-scores.get(name, 0), len(columns[name])))
        view, feature_names = {}, model.get_feature_names_out(holdout.feature_names)
        for name in names[:2]:
            is_category = isinstance(model, Selector) and self.schema.kinds.get(name) == "category"
            if (
                is_category and len(columns[name]) >= self.rows.values[name].nunique() / 2
            ):  # one-hot
                view[name] = pd.Categorical(self.rows.values[name].iloc[self.folds[0][1]])
            else:
                index = columns[name][self._find_best_feature(X_train[:, columns[name]])]
                view[feature_names[index]] = X_test[:, index]
        return pd.DataFrame(view)

    def _find_best_feature(self, X_train: np.ndarray) -> int:
        """Return the index of the feature with the highest F statistic in the first fold."""
        if self.task is None or X_train.shape[1] == 1:
            return 0
        f_test = f_regression if self.task.is_regression else f_classif
        with suppress_warnings():  # about constant features
            scores, _ = f_test(X_train - X_train.mean(axis=0), self._get_labels(self.folds[0]))
        return int(np.nan_to_num(scores).argmax())

    def _score_result(self, trial: tuple[Any, ...]) -> dict[str, Any]:
        fold, result, X_train, X_test = trial
        result = result | {"features": X_test.shape[1], "fold": fold}
        if self.task is None:
            return result
        return result | {m: self.task.score_rows(m, X_train, X_test, fold) for m in MODELS}

    @cached_property
    def fold_table(self) -> pd.DataFrame:
        """One row per method, width and fold. `width` and `features` are the maxima over folds.

        If several dimensions reach the same width, only the closest one remains. A selection of
        every column would repeat the row of all columns, so it is omitted.
        """
        table, keys = pd.DataFrame(self.results), ["method", "dimension"]
        table[["width", "features"]] = table.groupby(keys)[["width", "features"]].transform("max")
        distances = (table["dimension"] - table["width"]).abs()
        closest_rows = distances.groupby([table["method"], table["width"]]).transform("idxmin")
        is_closest = table["dimension"] == closest_rows.map(table["dimension"])
        selectors = [name for name, method in self.methods.items() if method.is_selector]
        is_complete = table["method"].isin(selectors) & (table["width"] >= table["width"][0])
        return table[is_closest & ~is_complete & (table["width"] > 0)].drop(columns="dimension")

    @cached_property
    def score_table(self) -> ScoreTable[ResultKey]:
        assert self.task is not None
        table = ScoreTable[ResultKey](self.task, self.groups)
        for row in self.fold_table.to_dict("records"):
            for model in MODELS:
                table.add_fold((row["method"], row["width"], model), row["fold"], row[model])
        return table

    @cached_property
    def mean_scores(self) -> pd.DataFrame:
        """One row per method and width, after that of all columns. `score` is the best model's."""
        groups = self.fold_table.groupby(["method", "width", "features"], sort=False)
        table = groups[[LOSS_KEY, "seconds"]].mean().reset_index()
        if self.task is None:
            return table
        for model in MODELS:
            keys = self._list_keys(table, [model])
            table[model] = [self.score_table.get_mean_score(key) for key in keys]
        return table.assign(score=table[[*MODELS]].max(axis=1))

    @cached_property
    def candidates(self) -> pd.DataFrame:
        """The rows of `mean_scores` that reduce the feature count, or else all methods' rows."""
        results = self.mean_scores[1:]
        reductions = results[results["features"] < self.mean_scores["features"][0]]
        return reductions if len(reductions) else results

    def choose_result(
        self, results: pd.DataFrame, models: Sequence[str] = MODELS
    ) -> Choice[ResultKey]:
        """Choose the fewest features within `MARGIN` of the best of `results` and `models`."""
        sizes = results["features"].to_numpy().repeat(len(models))
        keys = self._list_keys(results, models)
        return self.score_table.choose_candidate(keys, partial(_find_smallest, sizes))

    @cached_property
    def choice(self) -> Choice[ResultKey]:
        return self.choose_result(self.candidates)

    def get_result(self, choice: Choice[ResultKey]) -> pd.Series:
        """Return the row of `mean_scores` for `choice`, with its `corrected score`."""
        index = self._list_keys(self.mean_scores, MODELS).index(choice.key) // len(MODELS)
        result = self.mean_scores.iloc[index].copy()
        result["corrected score"] = choice.score.mean
        return result

    @cached_property
    def best_result(self) -> pd.Series | None:
        """The recommended row of `mean_scores`, or None if it does not beat the baseline."""
        if self.task is not None:
            return self.get_result(self.choice) if self.choice.gain.is_positive else None
        sizes, scores = self.candidates["features"], 1 - self.candidates[LOSS_KEY]
        index = _find_smallest(sizes.to_numpy(), scores.to_numpy(), MIN_VARIANCE)
        return self.candidates.iloc[index]

    @staticmethod
    def _list_keys(results: pd.DataFrame, models: Sequence[str]) -> list[ResultKey]:
        pairs = zip(results["method"], results["width"], strict=True)
        return [(method, width, model) for method, width in pairs for model in models]


def _find_smallest(sizes: np.ndarray, scores: np.ndarray, min_score: float | None = None) -> int:
    """Return the index of the smallest size that reaches `min_score`, or else of the best score.

    By default, `min_score` is `MARGIN` below the best score.
    """
    min_score = scores.max() - MARGIN if min_score is None else min(min_score, scores.max())
    # Round, so that the earlier and simpler method wins a near tie.
    return int(np.lexsort((-scores.round(3), sizes, scores < min_score))[0])

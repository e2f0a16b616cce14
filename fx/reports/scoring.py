"""Downstream scoring of features with a linear model and gradient boosting."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.preprocessing import StandardScaler

from fx.core.accumulation import require_labels
from fx.core.batch import Batch
from fx.core.schema import TargetKind, infer_target_kind
from fx.exceptions import FxError
from fx.reports.folds import Fold
from fx.runtime.parallel import parallel_map
from fx.runtime.suppression import suppress_warnings

type Matrix = np.ndarray | sp.csr_array

MODELS = ("linear", "boosted")

_MAX_ROUNDS, _MAX_TREES = 50, 300  # Each round has a tree for each class.
_LGBM_PARAMS = {"learning_rate": 0.15, "num_leaves": 15, "max_bin": 63, "min_data_in_bin": 1}
_LGBM_PARAMS |= {"lambda_l2": 1, "num_threads": 1, "force_col_wise": True, "verbosity": -1}


@dataclass(frozen=True)
class Task:
    """Prediction of `labels`. The linear model is ridge or logistic regression."""

    labels: np.ndarray
    is_regression: bool

    @classmethod
    def from_batch(cls, batch: Batch, kind: TargetKind | None = None) -> Self:
        require_labels(batch, classes=False)
        assert batch.labels is not None
        class_count = len(set(batch.labels))
        if class_count < 2:
            raise FxError("the target has only one value, but prediction needs at least 2")
        is_numeric = batch.labels.dtype.kind in "fiu"
        if not is_numeric and 2 * class_count > len(batch):
            raise FxError(f"the target has {class_count} distinct values: is it an identifier?")
        return cls(batch.labels, (kind or infer_target_kind(batch.labels)) == "quantity")

    @cached_property
    def is_imbalanced(self) -> bool:
        """Whether the majority class has more than two thirds of the rows."""
        return 3 * pd.Series(self.labels).value_counts().max() > 2 * len(self.labels)

    @property
    def score_name(self) -> str:
        return f"{self.metric} of {'ridge' if self.is_regression else 'logistic'} regression"

    @property
    def metric(self) -> str:
        if self.is_regression:
            return "R²"
        return "balanced accuracy" if self.is_imbalanced else "accuracy"

    @property
    def explanation(self) -> str:
        """A description of the metric for non-specialists."""
        if self.is_regression:
            return "A score is R², the fraction of the target's variance that is predicted."
        suffix = ", counting each class equally" if self.is_imbalanced else ""
        return f"A score is the fraction of rows whose class is predicted correctly{suffix}."

    @cached_property
    def strata(self) -> np.ndarray:
        """Each row's class index, or zeros for regression."""
        if self.is_regression:
            return np.zeros(len(self.labels), int)
        return pd.factorize(self.labels, sort=True)[0]

    @cached_property
    def baseline_scores(self) -> np.ndarray:
        """The row scores of always predicting the mean or the majority class of all rows."""
        y_pred = self._predict_constant(self.labels, len(self.labels))
        return self._compute_row_scores(self.labels, y_pred, self.labels)

    @property
    def baseline(self) -> float:
        return round(float(self.baseline_scores.mean()), 9) + 0  # never -0.0

    def score_rows(self, model: str, X_train: Matrix, X_test: Matrix, fold: Fold) -> np.ndarray:
        """Fit one of `MODELS`, and return a score for each test row.

        The mean of the row scores over all folds is the metric of the pooled predictions. Unlike a
        fold's own metric, it is defined even if a fold has one class or one target value.
        """
        y_pred = self._predict_labels(model, X_train, self.labels[fold[0]], X_test)
        return self._compute_row_scores(self.labels[fold[1]], y_pred, self.labels)

    def score_linear_model(self, X_train: Matrix, X_test: Matrix, fold: Fold) -> float:
        """Return the metric on the test rows of a single split."""
        y_true = self.labels[fold[1]]
        y_pred = self._predict_labels("linear", X_train, self.labels[fold[0]], X_test)
        return float(self._compute_row_scores(y_true, y_pred, y_true).mean())

    def _predict_labels(
        self, model: str, X_train: Matrix, y_train: np.ndarray, X_test: Matrix
    ) -> np.ndarray:
        if not X_train.shape[1] or len(set(y_train)) < 2:
            return self._predict_constant(y_train, X_test.shape[0])
        predict = self._predict_linear if model == "linear" else self._predict_boosted
        return predict(X_train, y_train, X_test)

    def _predict_constant(self, y_train: np.ndarray, row_count: int) -> np.ndarray:
        prediction = y_train.mean() if self.is_regression else pd.Series(y_train).mode()[0]
        return np.full(row_count, prediction)

    def _predict_linear(self, X_train: Matrix, y_train: np.ndarray, X_test: Matrix) -> np.ndarray:
        if not sp.issparse(X_train):
            scaler = StandardScaler().fit(X_train)
            X_train, X_test = scaler.transform(X_train), scaler.transform(X_test)
        weights = "balanced" if self.is_imbalanced else None
        ridge = RidgeCV(np.logspace(-3, 4, 8))
        model = ridge if self.is_regression else LogisticRegression(class_weight=weights)
        return model.fit(X_train, y_train).predict(X_test)

    def _predict_boosted(self, X_train: Matrix, y_train: np.ndarray, X_test: Matrix) -> np.ndarray:
        """Predict with LightGBM, which is 10 times faster than scikit-learn on small tables."""
        import lightgbm

        leaf_size = min(20, len(y_train) // 12 + 1)
        params: dict[str, object] = _LGBM_PARAMS | {"min_data_in_leaf": leaf_size}
        convert_matrix = sp.csr_matrix if sp.issparse(X_train) else np.asarray
        X_train, X_test = convert_matrix(X_train, dtype=float), convert_matrix(X_test, dtype=float)
        if self.is_regression:  # LightGBM uses float32, so a large offset loses precision.
            mean, std = y_train.mean(), y_train.std()
            dataset = lightgbm.Dataset(X_train, (y_train - mean) / std)
            model = lightgbm.train(params, dataset, _MAX_ROUNDS)
            return np.asarray(model.predict(X_test, num_threads=1)) * std + mean
        codes, classes = pd.factorize(y_train, sort=True)
        multiclass_params = {"objective": "multiclass", "num_class": len(classes)}
        params |= multiclass_params if len(classes) > 2 else {"objective": "binary"}
        class_weights = len(codes) / len(classes) / np.bincount(codes)
        weights = class_weights[codes] if self.is_imbalanced else None
        n_rounds = max(5, min(_MAX_ROUNDS, _MAX_TREES // len(classes)))
        model = lightgbm.train(params, lightgbm.Dataset(X_train, codes, weight=weights), n_rounds)
        proba = np.asarray(model.predict(X_test, num_threads=1))
        predictions = proba.argmax(axis=1) if proba.ndim == 2 else (proba > 0.5).astype(int)
        return np.asarray(classes)[predictions]

    def _compute_row_scores(
        self, y_true: np.ndarray, y_pred: np.ndarray, population: np.ndarray
    ) -> np.ndarray:
        """Return scores whose mean over the labels `population` is the metric."""
        if self.is_regression:
            variance = population.astype(float).var()
            errors = np.square(y_true.astype(float) - y_pred)
            return 1 - errors / variance if variance else (errors == 0).astype(float)
        is_hit = (y_pred == y_true).astype(float)
        if not self.is_imbalanced:
            return is_hit
        fractions = pd.Series(population).value_counts(normalize=True)
        return is_hit / len(fractions) / fractions.reindex(y_true).to_numpy()


def run_jobs[T, R](function: Callable[[T], R], jobs: Iterable[T]) -> list[R]:
    """Map `function` over `jobs` in threads, suppressing convergence and rare-class warnings."""
    # The thread limit keeps NumPy's and SciPy's pools from contending at every solver step.
    return list(parallel_map(suppress_warnings()(function), jobs, prefetch=8))

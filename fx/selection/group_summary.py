"""The reduction of each group of columns to one variable, which the selectors can bin.

| Group | Variable |
| --- | --- |
| One-hot indicators, or few distinct rows | The category |
| A number and its missing-value indicator | The number, with NaN if it is missing |
| Any other, such as date parts or LSA features | A cross-fitted prediction of the target |
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
import torch

from fx.core.batch import Batch
from fx.core.layout import Layout
from fx.core.source import Source
from fx.selection.contingency import compute_bin_edges, get_table, take_floats
from fx.selection.discretization import draw_sample, encode_target
from fx.selection.features import Features

_FOLD_COUNT = 9
_MIN_ROWS_PER_CATEGORY = 20
_MAX_BIN_COUNT, _MAX_TOTAL_BIN_COUNT = 24, 168  # for one column, and for all columns of a group
_MAX_SINGLE_MODEL_COUNT = 12  # Narrower groups also get a candidate model for each column.
_PENALTIES = np.logspace(-1, 5, 13)
_HEAD_ROW_COUNT = 20_000

type Summary = Callable[[np.ndarray, np.ndarray | None], np.ndarray]
"""Maps a group's values and the rows' group labels to floats, or to integer category codes."""


def summarize_groups(source: Source, layout: Layout, features: Features) -> tuple[Source, Features]:
    """Return `source` and `features` with each group as one numeric column or as categories.

    A numeric summary replaces the group's first column. A categorical one is in `Batch.categories`.
    """
    groups = dict(zip(features.names, features.columns, strict=True))
    groups = {n: c for n, c in groups.items() if len(c) > 1 and n not in source.head.categories}
    if groups:
        head = get_table(source.head.take_rows(slice(_HEAD_ROW_COUNT)), layout)
        groups = {n: c for n, c in groups.items() if not _is_one_hot(take_floats(head, c))}
    if not groups:
        return source, features

    def take_values(batch: Batch, name: str) -> tuple[np.ndarray, np.ndarray | None]:
        x = take_floats(get_table(batch, layout), groups[name])
        Layout((x.shape[1],), [name] * x.shape[1]).require_no_infinity(batch.replace_values(x))
        return x.cpu().numpy(), batch.ids.get(source.schema.target.group_column or "")

    sample = draw_sample(source, layout)
    target = encode_target(source, sample)[1]
    summaries = {name: _fit_summary(*take_values(sample, name), target) for name in groups}

    def summarize_batch(batch: Batch) -> Batch:
        table, categories = get_table(batch, layout), dict(batch.categories)
        table = (
            table.double().clone() if isinstance(table, torch.Tensor) else table.copy(deep=False)
        )
        for name, summary in summaries.items():
            values = summary(*take_values(batch, name))
            if values.dtype.kind != "f":
                categories[name] = values
            elif isinstance(table, pd.DataFrame):
                table.isetitem(groups[name][0], values)
            else:
                table[:, groups[name][0]] = table.new_tensor(values)
        table = table.reshape(-1, *layout.shape) if isinstance(table, torch.Tensor) else table
        return replace(batch, values=table, categories=categories)

    numeric_names = groups.keys() - summarize_batch(sample.take_rows(slice(1))).categories.keys()
    pairs = zip(features.names, features.columns, strict=True)
    columns = [indices[:1] if name in numeric_names else indices for name, indices in pairs]
    return source.map(summarize_batch), Features(features.names, columns)


def _is_one_hot(x: torch.Tensor) -> bool:
    return bool(((x == 0) | (x == 1)).all() and (x.sum(dim=1) <= 1).all())


def _fit_summary(x: np.ndarray, group_labels: np.ndarray | None, target: np.ndarray) -> Summary:
    for index in (1, 0) if x.shape[1] == 2 else ():
        indicator, numbers = x[:, index], x[:, 1 - index]
        if np.isin(indicator, (0, 1)).all() and len(np.unique(numbers[indicator == 1])) <= 1:
            return partial(_restore_missing_values, index)
    if len(np.unique(_hash_rows(x))) <= max(len(x) // _MIN_ROWS_PER_CATEGORY, 1):
        return lambda x, _: _hash_rows(x)
    return _CrossFittedRidge.fit(x, group_labels, target).predict


def _restore_missing_values(indicator_index: int, x: np.ndarray, _: object) -> np.ndarray:
    return np.where(x[:, indicator_index] == 1, np.nan, x[:, 1 - indicator_index])


def _hash_rows(x: np.ndarray) -> np.ndarray:
    return pd.util.hash_pandas_object(pd.DataFrame(x), index=False).to_numpy()


def _assign_folds(x: np.ndarray, group_labels: np.ndarray | None) -> np.ndarray:
    """Return a fold for each row, which is equal for equal `group_labels`, or else equal `x`."""
    keys = x if group_labels is None else group_labels
    return (_hash_rows(keys) % _FOLD_COUNT).astype(int)


@dataclass(frozen=True)
class _CrossFittedRidge:
    """Ridge regressions of the target on a group's standardized columns and their quantile bins.

    A fold is predicted from the four folds that follow it cyclically, so no two folds predict each
    other. Mutual predictions would double the variance of the selectors' test statistics.
    """

    mean: np.ndarray
    scale: np.ndarray
    edges: list[np.ndarray]  # of each column's bins
    weights: list[np.ndarray]  # for each fold, shape (terms, outputs)
    term_means: np.ndarray | float = 0

    @classmethod
    def fit(cls, x: np.ndarray, group_labels: np.ndarray | None, target: np.ndarray) -> Self:
        width = x.shape[1]
        bin_count = int(np.clip(_MAX_TOTAL_BIN_COUNT // width, 1, _MAX_BIN_COUNT))
        edges = [compute_bin_edges(column, bin_count) for column in x.T]
        columns = pd.DataFrame(x)
        scale = columns.std().where(lambda std: std > 0, 1).to_numpy()
        model = cls(columns.mean().to_numpy(), scale, [e[np.isfinite(e)] for e in edges], [])
        terms = model._expand_terms(x)
        model = replace(model, term_means=terms.mean(axis=0))
        z, folds = np.hstack([terms - model.term_means, target]), _assign_folds(x, group_labels)
        sizes = np.bincount(folds, minlength=_FOLD_COUNT)
        scatters = np.stack([(block := z[folds == i]).T @ block for i in range(_FOLD_COUNT)])
        owners = np.r_[range(width), np.arange(width).repeat([len(e) + 1 for e in model.edges])]
        candidates = [np.arange(width), np.arange(len(owners))]
        if width <= _MAX_SINGLE_MODEL_COUNT:
            candidates += [np.flatnonzero(owners == index) for index in range(width)]
        for fold in range(_FOLD_COUNT):
            train_folds = (fold + 1 + np.arange(_FOLD_COUNT // 2)) % _FOLD_COUNT
            scatter, row_count = scatters[train_folds].sum(axis=0), int(sizes[train_folds].sum())
            fits = (_solve_ridge(scatter, len(owners), terms, row_count) for terms in candidates)
            model.weights.append(min(fits, key=lambda fit: fit[0])[1])
        return model

    def predict(self, x: np.ndarray, group_labels: np.ndarray | None) -> np.ndarray:
        """Return the prediction for one output, or the code of the two likeliest classes."""
        terms, folds = self._expand_terms(x) - self.term_means, _assign_folds(x, group_labels)
        predictions = np.empty((len(x), self.weights[0].shape[1]))
        for fold, weights in enumerate(self.weights):
            predictions[folds == fold] = terms[folds == fold] @ weights
        if predictions.shape[1] == 1:
            return predictions[:, 0]
        order = np.argsort(-predictions, axis=1, kind="stable")
        return order[:, 0] * order.shape[1] + order[:, 1] * (order.shape[1] <= 4)

    def _expand_terms(self, x: np.ndarray) -> np.ndarray:
        indicators = (
            edges.searchsorted(column)[:, None] == np.arange(len(edges) + 1)
            for edges, column in zip(self.edges, x.T, strict=True)
        )
        return np.hstack([np.nan_to_num((x - self.mean) / self.scale), *indicators])


def _solve_ridge(
    scatter: np.ndarray, term_count: int, terms: np.ndarray, row_count: int
) -> tuple[float, np.ndarray]:
    """Return the generalized cross-validation error and the weights at the best penalty.

    `scatter` is that of all `term_count` terms followed by the outputs. Only `terms` get weights.
    """
    eigvals, eigvecs = np.linalg.eigh(scatter[np.ix_(terms, terms)])
    projections = eigvecs.T @ scatter[terms, term_count:]
    inverses = 1 / (eigvals + _PENALTIES[:, None])
    shrinkage = eigvals * inverses
    explained_ss = (inverses * (2 - shrinkage)) @ np.square(projections).sum(axis=1)
    residual_ss = scatter.diagonal()[term_count:].sum() - explained_ss
    # The usual factor of 1.4 on the degrees of freedom counters the criterion's overfitting.
    errors = residual_ss / (row_count - 1.4 * shrinkage.sum(axis=1)).clip(min=1e-9) ** 2
    weights = np.zeros((term_count, projections.shape[1]))
    weights[terms] = eigvecs @ (inverses[errors.argmin(), :, None] * projections)
    return errors.min(), weights

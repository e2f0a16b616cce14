import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_rel
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fx.core.batch import Batch
from fx.core.schema import Schema
from fx.reports.estimates import ScoreTable
from fx.reports.folds import RowGroups
from fx.reports.scoring import Task


def group_rows(values, column=None, **ids):
    return RowGroups.from_batch(Batch(values, ids=ids), Schema.from_values(values), column)


def build_table(task, row_scores, codes=None):
    indices = np.arange(len(task.labels))
    table = ScoreTable(task, RowGroups(indices if codes is None else codes))
    for key, scores in enumerate(row_scores):
        table.add_fold(key, (indices[:0], indices), scores)
    return table


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize("seed", range(3))
def test_folds_partition_rows_without_separating_copies_or_groups(convert, seed):
    rng = np.random.default_rng(seed)
    originals, speakers = rng.integers(400, size=100), rng.integers(60, size=100)
    groups = group_rows(convert(rng.normal(size=(400, 4))[originals]), "speaker", speaker=speakers)
    folds = groups.make_folds(5, rng.integers(3, size=100), seed)
    assert groups.duplicate_count == pd.Series(originals).duplicated().sum()
    assert sorted(np.concatenate([test for _, test in folds])) == [*range(100)]
    for train, test in folds:
        assert set(originals[train]).isdisjoint(originals[test])
        assert set(speakers[train]).isdisjoint(speakers[test])


def test_folds_are_stratified(rng):
    strata = rng.permutation(np.repeat([0, 1, 2], [60, 30, 10]))
    folds = RowGroups(np.arange(100)).make_folds(5, strata)
    assert [np.bincount(strata[test]).tolist() for _, test in folds] == [[12, 6, 2]] * 5


def test_rows_that_are_equal_by_chance_are_not_copies(rng):
    assert group_rows(pd.DataFrame(rng.integers(3, size=(500, 4)))).duplicate_count == 0


@pytest.mark.parametrize("is_regression", [True, False])
def test_mean_row_score_is_metric_of_pooled_predictions(is_regression, rng):
    x = rng.normal(size=(120, 3))
    y = x[:, 0] + rng.normal(size=120)
    task, groups = Task(y if is_regression else y > 1, is_regression), RowGroups(np.arange(120))
    table, folds = ScoreTable(task, groups), groups.make_folds(3, None)
    for fold in folds:
        table.add_fold(0, fold, task.score_rows("linear", x[fold[0]], x[fold[1]], fold))
    ridge, logistic = RidgeCV(np.logspace(-3, 4, 8)), LogisticRegression(class_weight="balanced")
    model, metric = (ridge, r2_score) if is_regression else (logistic, balanced_accuracy_score)
    y_pred = cross_val_predict(make_pipeline(StandardScaler(), model), x, task.labels, cv=folds)
    assert table.get_mean_score(0) == pytest.approx(metric(task.labels, y_pred))


@pytest.mark.parametrize("group_size", [1, 5])
def test_difference_has_inflated_paired_t_interval_of_groups(group_size, rng):
    scores, codes = rng.normal(size=(2, 40)), np.arange(40).repeat(group_size)
    table = build_table(Task(rng.random(len(codes)), True), scores[:, codes], codes)
    low, high = ttest_rel(*scores).confidence_interval()
    assert table.estimate_difference(0, 1).mean == pytest.approx((high + low) / 2)
    assert table.estimate_difference(0, 1).radius == pytest.approx(2**0.5 * (high - low) / 2)


def test_best_of_random_candidates_scores_at_chance(rng):
    task = Task(np.arange(200) % 2, False)
    tables = [build_table(task, rng.integers(2, size=(50, 200))) for _ in range(20)]
    choices = [table.choose_candidate(range(50)) for table in tables]
    raw_scores = [t.get_mean_score(c.key) for t, c in zip(tables, choices, strict=True)]
    assert np.mean(raw_scores) > 0.57
    assert np.mean([choice.score.mean for choice in choices]) == pytest.approx(0.5, abs=0.02)
    assert not any(choice.gain.is_positive for choice in choices)


def test_clearly_best_candidate_keeps_its_score(rng):
    hits = rng.random((10, 200)) < np.r_[0.9, [0.5] * 9][:, None]
    table = build_table(Task(np.arange(200) % 2, False), hits.astype(float))
    assert table.choose_candidate(range(10)).score.mean == pytest.approx(hits[0].mean())

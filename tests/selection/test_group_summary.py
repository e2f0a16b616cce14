"""The scores of groups of columns that are not one-hot indicators."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import entropy

import fx

SELECTORS = [fx.ChainSelector, fx.InformationGainSelector]
GROUPS = ["wide"] * 8 + ["rival"] + ["noise"] * 8


@pytest.mark.parametrize("selector_class", SELECTORS)
@pytest.mark.parametrize("class_count", [2, 3, None])
def test_group_is_scored_by_its_columns_jointly(selector_class, class_count, rng):
    x = rng.normal(size=(600, 17))
    y = x[:, :8].sum(axis=1) + 1.5 * x[:, 8]  # The rival beats each single column of the group.
    y = y if class_count is None else pd.qcut(y, class_count, labels=False)
    scores = selector_class(groups=GROUPS).fit(x, y).reasons_
    assert scores["score"].idxmax() == "wide"
    assert scores["kept"].to_dict() == {"wide": True, "rival": True, "noise": False}


def test_score_does_not_depend_on_input_type(rng):
    x = rng.normal(size=(300, 17))
    y = x[:, 0] > 0
    inputs = (x, torch.from_numpy(x), pd.DataFrame(x).add_prefix("x"))
    scores = [fx.InformationGainSelector(groups=GROUPS).fit(X, y).scores_ for X in inputs]
    np.testing.assert_allclose(scores[1:], [scores[0]] * 2)


@pytest.mark.parametrize("selector_class", SELECTORS)
def test_indicator_restores_missing_values(selector_class, rng):
    column = pd.DataFrame({"age": np.where(rng.random(500) < 0.1, np.nan, rng.normal(size=500))})
    y = column["age"].isna()
    model = fx.Model.of(fx.TablePreparation(), selector_class()).fit(column, y)
    assert model.get_feature_names_out().tolist() == ["age", "age_missing"]
    assert model[-1].scores_[0] == pytest.approx(entropy(y.value_counts(), base=2), abs=0.02)


@pytest.mark.parametrize("selector_class", [*SELECTORS, fx.SEPCOR])
@pytest.mark.parametrize("day_count", [14, 2000])
def test_timestamp_does_not_hide_weekday(selector_class, day_count, rng):
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(day_count, size=400), "D")
    y = dates.day_of_week >= 4
    table = pd.DataFrame({"opened": dates, "rival": y + rng.normal(size=400)})
    model = fx.Model.of(fx.TablePreparation(), selector_class(1)).fit(table, y)
    assert model.get_selected_columns() == ["opened"]


def test_groups_of_noise_are_not_significant(rng):
    groups = [f"group{index // 5}" for index in range(50)]
    selector = fx.InformationGainSelector(groups=groups)
    assert not selector.fit(rng.normal(size=(200, 50)), np.arange(200) % 2).get_support().any()


def test_large_category_is_tested_by_its_means(rng):
    codes = rng.integers(100, size=500)
    y = 0.45 * rng.normal(size=100)[codes] + rng.normal(size=500)
    table = pd.DataFrame({"store": [f"s{code}" for code in codes]})
    model = fx.Model.of(fx.TablePreparation(), fx.ChainSelector()).fit(table, y)
    assert model.get_selected_columns() == ["store"]

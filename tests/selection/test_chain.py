import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import false_discovery_control
from sklearn.metrics import mutual_info_score

import fx
from fx.selection.discretization import DiscretizedSample
from fx.selection.interactions import Interactions
from fx.selection.significance import SignificanceTests


def fit_selector(table, y, *arguments, **options):
    model = fx.Model.of(fx.TablePreparation(), fx.ChainSelector(*arguments, **options))
    return model.fit(table, y)[-1]


def get_selected_columns(selector):
    return set(selector.reasons_.query("kept").index)


@pytest.fixture
def redundant_data(rng):
    a, b, c, noise = rng.normal(size=(4, 3000))
    columns = {"a": a, "b": b, "c": c, "copy": 3 * a + 1, "flat": 2.0, "noise": noise}
    columns["near"] = a + 0.3 * rng.normal(size=3000)
    columns["mix"] = b - c + 0.2 * rng.normal(size=3000)
    return pd.DataFrame(columns), 6 * a + 3 * b + 2 * c


def test_each_stage_drops_expected_column(redundant_data):
    selector = fx.ChainSelector().fit(*redundant_data)
    assert selector.ranking_ == ["a", "b", "c"]
    assert selector.reasons_["reason"].dropna().str.split().str[0].to_dict() == {
        "copy": "duplicate",
        "flat": "constant",
        "noise": "not",
        "near": "correlation",
        "mix": "VIF",
    }
    selector = fx.ChainSelector(2, keep=["near"]).fit(*redundant_data)
    assert get_selected_columns(selector) == {"b", "near"}


def test_n_features_is_filled_with_redundant_columns_within_limits(redundant_data):
    with pytest.warns(UserWarning, match="only 5 of the columns"):
        selector = fx.ChainSelector(7).fit(*redundant_data)
    assert get_selected_columns(selector) == {"a", "b", "c", "near", "mix"}
    with pytest.warns(UserWarning, match="only 4"):
        selector = fx.ChainSelector(7, max_correlation=0.9).fit(*redundant_data)
    assert "near" not in get_selected_columns(selector)


def test_explicit_max_vif_is_enforced(rng):
    x = rng.normal(size=(500, 8)) @ rng.normal(size=(8, 30)) + rng.normal(size=(500, 30)) / 2
    selector = fx.ChainSelector(max_vif=4, max_correlation=1).fit(x, x.sum(axis=1))
    factors = np.linalg.inv(np.corrcoef(selector.transform(x).T)).diagonal()
    assert 2.5 < factors.max() <= 4


def test_correlated_columns_with_informative_difference_are_selected(rng):
    base_column, difference = rng.normal(size=(2, 3000))
    selector = fit_selector(
        pd.DataFrame({"a": base_column, "b": base_column + difference / 4}),
        base_column + difference,
    )
    assert get_selected_columns(selector) == {"a", "b"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("is_regression", [False, True])
def test_interacting_columns_are_selected(is_regression, device, rng):
    table = pd.DataFrame(rng.normal(size=(1500, 40))).add_prefix("x")
    table["side"] = rng.choice(["left", "right"], 1500)
    y = table.x3 * table.x7 + table.x20 * np.where(table.side == "left", 1, -1)
    selector = fit_selector(table, y if is_regression else y > 0, device=device)
    assert get_selected_columns(selector) == {"x3", "x7", "x20", "side"}
    assert selector.evidence_["partner"][["x3", "side"]].tolist() == ["x7", "x20"]


def test_pair_gain_equals_conditional_mutual_information(rng):
    x = rng.integers(3, size=(6, 900)).astype("u1")
    y = np.where(rng.random(900) < 0.6, (x[1] + x[4]) % 3, rng.integers(3, size=900))
    sample = DiscretizedSample(x, x, np.zeros(x.shape), y, None)
    interactions = Interactions.from_sample(sample, [*range(6)], torch.device("cpu"))
    information_nats = sum(
        (x[4] == level).mean() * mutual_info_score(x[1, x[4] == level], y[x[4] == level])
        for level in range(3)
    )
    assert interactions.partner[1] == 4
    assert (interactions.p_value < 0.01).tolist() == [0, 1, 0, 0, 1, 0]
    assert interactions.gain[1] == pytest.approx((information_nats - 12 / 1800) / np.log(2))


def test_weak_column_is_selected_after_conditioning_on_strong_columns(rng):
    x = rng.normal(size=(600, 30))
    y = x[:, :4] @ [1, 1, 1, 1] + x[:, 4] / 8 + rng.normal(size=600) / 5
    selector = fx.ChainSelector().fit(x, y)
    assert get_selected_columns(selector) == {f"x{index}" for index in range(5)}
    assert selector.evidence_["how"]["x4"] == "later"


@pytest.mark.filterwarnings("ignore:none of")
@pytest.mark.parametrize(
    ("row_count", "target_kind"), [(20, "quantity"), (200, "rare"), (100, "classes")]
)
def test_false_positive_rate_is_within_significance(row_count, target_kind, rng):
    false_positive_count, row_indices = 0, np.arange(row_count)
    for _ in range(40):
        x_normal, x_binary = rng.normal(size=(row_count, 8)), rng.random((row_count, 4)) < 0.05
        x = np.c_[x_normal, x_binary, rng.poisson(1, (row_count, 3))]
        y = {
            "quantity": rng.lognormal(size=row_count),
            "rare": row_indices < 10,
            "classes": row_indices % 5,
        }
        selector = fx.ChainSelector(5, significance=0.1).fit(x, y[target_kind])
        false_positive_count += selector.get_support().any()
    assert false_positive_count <= 4


def test_high_cardinality_noise_does_not_displace_best_column(rng):
    y = rng.normal(size=125)
    names = {key: [f"{key}{n}" for n in rng.integers(80, size=125)] for key in ("first", "last")}
    table = pd.DataFrame(names).assign(best=y + rng.normal(size=125) / 20)
    with pytest.warns(UserWarning, match="only 1"):
        assert get_selected_columns(fit_selector(table, y, 3)) == {"best"}


@pytest.mark.parametrize("selector_class", [fx.ChainSelector, fx.InformationGainSelector])
def test_categorical_column_is_scored_on_all_categories(selector_class, rng):
    store_ids = rng.integers(600, size=20_000)
    y = rng.random(20_000) < np.where(store_ids % 2, 0.15, 0.85)
    table = pd.DataFrame({"store": [f"s{n}" for n in store_ids], "size": rng.normal(size=20_000)})
    selector = fx.Model.of(fx.TablePreparation(), selector_class()).fit(table, y)[-1]
    expected = 1 + 0.15 * np.log2(0.15) + 0.85 * np.log2(0.85)
    assert get_selected_columns(selector) == {"store"}
    assert selector.scores_[0] == pytest.approx(expected, abs=0.02)


def test_column_count_may_exceed_correlation_matrix_limit(rng):
    x = rng.normal(size=(200, 17_000)).astype("f4")
    y = x[:, 5] + x[:, 16_999] > 0
    assert get_selected_columns(fx.ChainSelector().fit(x, y)) == {"x5", "x16999"}


def test_known_features_are_selected_on_titanic_and_madelon(data_directory):
    dataset = fx.read(data_directory / "tables/titanic.csv", target="Survived")
    expected = {"Sex", "Pclass", "Age", "Ticket"}
    assert get_selected_columns(fit_selector(dataset, None, 4)) == expected
    table = pd.read_parquet(data_directory / "tables/madelon.parquet")[:2000]
    x = table.drop(columns="target")
    informative_columns = x.columns[(np.abs(np.corrcoef(x.T)) - np.eye(500)).max(axis=0) > 0.3]
    selected_columns = get_selected_columns(fx.ChainSelector(20).fit(x, table["target"]))
    assert len(informative_columns) == 20
    assert len(selected_columns) >= 19
    assert selected_columns <= set(informative_columns)


@pytest.fixture
def weak_data(rng):
    """One strong column, twelve weak ones, and twelve of noise."""
    y = np.arange(160) % 2
    return rng.normal(size=(160, 25)) + np.outer(y, np.repeat([1.5, 0.35, 0], [1, 12, 12])), y


def test_weak_columns_fill_n_features(weak_data):
    selector = fx.ChainSelector(8).fit(*weak_data)
    assert (selector.get_support(indices=True) <= 12).sum() >= 7
    assert selector.evidence_.query("how == 'weak'")["p_value"].min() >= selector.significance


@pytest.mark.filterwarnings("ignore:.* of the columns are informative")
@pytest.mark.parametrize("options", [{}, {"n_features": 8, "false_discovery_rate": 0}])
def test_weak_columns_need_n_features_and_false_discovery_rate(options, weak_data):
    selector = fx.ChainSelector(**options).fit(*weak_data)
    assert selector.evidence_["p_value"].max() < selector.significance


def test_weak_columns_are_limited_by_row_count(rng):
    y = np.arange(60) % 2
    x = rng.normal(size=(60, 200)) + np.outer(y, np.repeat([3, 0.5], [1, 199]))
    assert len(fx.ChainSelector(5).fit(x, y).above_chance_) == 20


def test_ranking_does_not_depend_on_value_of_n_features(weak_data):
    rankings = [fx.ChainSelector(count).fit(*weak_data).ranking_[:3] for count in (3, 8)]
    assert rankings[0] == rankings[1]


def test_weak_features_are_benjamini_hochberg_discoveries(rng):
    p_values = np.r_[0, rng.random(30) ** 4 + 1e-3]
    tests = SignificanceTests(range(31), 31, 0.01)
    tests.apply_test("alone", p_values, 1)
    tests.admit_weak_features(p_values, 0.3, max_count=31)
    expected = np.flatnonzero(false_discovery_control(p_values[1:]) <= 0.3) + 1
    assert sorted(tests.passed_tests) == [0, *expected]


def test_distinct_column_precedes_similar_ones_when_residuals_are_exhausted(rng):
    y = np.arange(200) % 2
    a, b = rng.normal(size=(2, 200)) + np.outer([2, 1.2], y)
    similar_columns = {f"a{i}": a + rng.normal(size=200) / 2 for i in range(4)}
    table = pd.DataFrame({"best": y + rng.random(200) / 2, "b": b} | similar_columns)
    assert "b" in fx.ChainSelector().fit(table, y).ranking_[:3]

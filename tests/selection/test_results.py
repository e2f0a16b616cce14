"""Typed selection results, and their migration from the text in formats 1 and 2."""

import pytest

import fx
from fx.core.migrations import migrate_attributes
from fx.selection.base import SelectionResult


@pytest.mark.parametrize(
    ("reason_text", "reason", "statistic"),
    [
        (None, None, None),
        ("constant", "constant", None),
        ("identifier", "identifier", None),
        ("duplicate", "duplicate", None),
        ("not clearly above chance", "chance", None),
        ("not among the best 1200000", "rank", 1_200_000),
        ("correlation 0.990", "correlation", 0.99),
        ("VIF 1.234e+05", "VIF", 123_400),
        ("VIF inf", "VIF", float("inf")),
    ],
)
def test_stored_text_becomes_typed_result_with_same_text(reason_text, reason, statistic):
    state = {"verdicts": {"a": {"score": 0.5, "reason": reason_text, "stand_in": "b"}}}
    for _ in range(2):  # The second pass must leave the current format unchanged.
        state = migrate_attributes(fx.ChainSelector, state)
        result = SelectionResult(**state["results"]["a"])
        assert result == SelectionResult(0.5, reason, statistic, "b")
        assert result.format_reason() == reason_text


def test_saved_result_keeps_unrounded_value(iris, working_directory):
    selector = fx.VIFSelector().fit(iris[0])
    selector.save("model")
    score = selector.scores_[2]
    assert fx.load("model").get_results()["x2"] == SelectionResult(score, "VIF", score, "x3")

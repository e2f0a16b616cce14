"""The significance tests of `ChainSelector`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

SignificanceTest = Literal["alone", "pair", "later", "weak"]

_JOINT_SIGNIFICANCE = 0.05


@dataclass
class SignificanceTests:
    """Tests of the features `indices`, with a Bonferroni correction for all `feature_count`.

    `passed_tests` has the first test that each feature passed. `p_values` has that test's corrected
    p-value, or the smallest one for a feature that passed none.
    """

    indices: Sequence[int]
    feature_count: int
    significance: float
    passed_tests: dict[int, SignificanceTest] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.p_values = np.ones(self.feature_count)

    def apply_test(self, test: SignificanceTest, p_values: np.ndarray, weight: float) -> bool:
        """Test with the fraction `weight` of `significance`. Return whether any more passed."""
        indices = self._list_remaining()
        corrected = np.fmin(self.p_values[indices], p_values[indices] * self.feature_count / weight)
        self.p_values[indices] = corrected
        new_indices = indices[corrected < self.significance].tolist()
        self.passed_tests |= dict.fromkeys(new_indices, test)
        return bool(new_indices)

    def admit_weak_features(
        self, p_values: np.ndarray, false_discovery_rate: float, max_count: int
    ) -> bool:
        """Admit the Benjamini-Hochberg discoveries among the rest. Return whether there are any.

        Some feature must have passed a test, so that a table of noise has no discoveries. The rest
        must also pass Simes' joint test, so that a few strong features do not admit noise. The
        admissions stop when `max_count` features have passed in all.
        """
        indices = self._list_remaining()
        if not (0 < len(self.passed_tests) < max_count and len(indices) and false_discovery_rate):
            return False
        indices = indices[np.argsort(p_values[indices], kind="stable")]
        rates = p_values[indices] * len(indices) / np.arange(1, len(indices) + 1)
        if not rates.min() <= min(_JOINT_SIGNIFICANCE, false_discovery_rate):
            return False
        discovery_count = np.flatnonzero(rates <= false_discovery_rate)[-1] + 1
        discovery_count = min(discovery_count, max_count - len(self.passed_tests))
        self.passed_tests |= dict.fromkeys(indices[:discovery_count].tolist(), "weak")
        return True

    def _list_remaining(self) -> np.ndarray:
        return np.array([i for i in self.indices if i not in self.passed_tests], int)

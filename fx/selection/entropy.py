"""Information gain from a contingency table, and its expectation under label permutation."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class InformationGains:
    """Information gains in bits. The tensors have shape (features,)."""

    gain: Tensor
    expected_gain: Tensor  # the expectation under label permutation
    constant_mask: Tensor
    entropy: float  # of the labels
    row_count: int

    @classmethod
    def from_counts(cls, counts: Tensor, feature_indices: Tensor) -> "InformationGains":
        """Compute the gains from `counts`, shape (values, classes), and each value's feature.

        Both are on the CPU, because they are small and GPU summation is nondeterministic.
        """
        value_counts, class_counts = counts.sum(1), counts.sum(0) / (int(feature_indices.max()) + 1)
        class_counts, n_rows = class_counts[class_counts > 0], int(class_counts.sum())
        entropy = float(-torch.xlogy(class_counts / n_rows, class_counts / n_rows).sum())
        constant_mask = feature_indices.bincount((value_counts > 0).double()) <= 1
        value_xlogx = value_counts.xlogy(value_counts)

        def compute_gain(n_log_n: Tensor) -> Tensor:
            """Return H(y) − H(y|x), given the sum of n·log(n) over each value's cells."""
            nats = entropy - feature_indices.bincount(value_xlogx - n_log_n) / n_rows
            return torch.where(constant_mask, 0.0, nats.clamp(min=0)) / math.log(2)

        observed_gain = compute_gain(counts.xlogy(counts).sum(dim=1))
        unique_counts, inverse = value_counts.unique(return_inverse=True)
        expected_n_log_n = _compute_expected_n_log_n(unique_counts, class_counts, n_rows)
        expected_gain = compute_gain(expected_n_log_n[inverse])
        return cls(observed_gain, expected_gain, constant_mask, entropy / math.log(2), n_rows)

    @property
    def corrected_gain(self) -> Tensor:
        return self.gain - self.expected_gain

    @property
    def p_values(self) -> Tensor:
        """The G-test's p-values. Its degrees of freedom match the mean under label permutation."""
        scale = self.row_count * math.log(2)
        half_dof = (scale * self.expected_gain).clamp(min=0.5)
        return torch.special.gammaincc(half_dof, scale * self.gain)

    def is_significant(self, significance: float) -> Tensor:
        """Return a mask of the features that pass a Bonferroni-corrected G-test."""
        return self.p_values < significance / len(self.gain)


def _compute_expected_n_log_n(value_counts: Tensor, class_counts: Tensor, n_rows: int) -> Tensor:
    """Return Σ E[n·log(n)] over classes, with n hypergeometric, for each of `value_counts`."""

    def compute_log_binomial(n: Tensor, k: Tensor) -> Tensor:
        return (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()

    expected_sum = torch.zeros_like(value_counts)
    for n_class, multiplicity in zip(*class_counts.unique(return_counts=True), strict=True):
        mean = value_counts * n_class / n_rows
        variance = mean * (1 - n_class / n_rows) * (n_rows - value_counts) / max(n_rows - 1, 1)
        # Use a Taylor approximation for a large mean, and the exact sum for a small one.
        expectation = mean.xlogy(mean) + variance / (2 * mean)
        small_mask = mean < 40
        a, n = value_counts[small_mask, None], torch.arange(2, 100).to(value_counts)
        is_valid = (n <= a) & (n <= n_class) & (a - n <= n_rows - n_class)
        log_p = compute_log_binomial(n_class, n) + compute_log_binomial(n_rows - n_class, a - n)
        log_p -= compute_log_binomial(class_counts.sum(), a)
        expectation[small_mask] = torch.where(is_valid, log_p.exp() * n.xlogy(n), 0.0).sum(dim=1)
        expected_sum += multiplicity * expectation
    return expected_sum

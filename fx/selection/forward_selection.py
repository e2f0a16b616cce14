"""Greedy forward selection on the residuals of an additive model.

The model has a mean for each bin of each selected feature, and for each cell of some pairs. A
candidate's gain is the chance-corrected fraction of the target's variance that its bins explain in
the residuals.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy.sparse as sp
import torch
from scipy.special import fdtrc, stdtr

from fx.selection.discretization import COARSE_BINS, DiscretizedSample
from fx.selection.features import find_argmax
from fx.selection.interactions import Interactions

MAX_STEPS = 48
_MAX_CANDIDATES = 1024
_PAIR_STEPS, _MAX_PARTNERS, _PAIR_TOP_K = 16, 5, 16
_STANDARD_ERRORS = 1.5  # subtracted from each gain, to penalize features with many bins
_MIN_ANOVA_CATEGORIES, _MAX_ANOVA_KURTOSIS = 20, 4  # The F-test fails for heavier tails.
_MIN_RANK_VARIANCE = 0.06  # Uniform ranks have variance 1/12. Less means that most rows are tied.


@dataclass
class ForwardSelection:
    """Forward selection state. `gains` maps each selected feature to its gain, in order."""

    sample: DiscretizedSample
    pairs: Interactions
    gains: dict[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.residuals = self.sample.target.copy()
        self.total_ss = max(float(np.square(self.residuals).sum()), 1e-300)

    def add_feature(self, feature: int, gain: float = 0.0) -> None:
        """Add `feature` to the model and backfit the previously selected features."""
        sample, predictors = self.sample, list(self.gains)
        self.gains[feature] = gain
        for index in (feature, *predictors[:_PAIR_STEPS], feature) if predictors else (feature,):
            self._update_residuals(sample.fine_codes[index], sample.ranks[index])
        partner = self.pairs.partner
        partners = [i for i in predictors if partner[i] == feature or partner[feature] == i]
        for j in predictors[:_MAX_PARTNERS] + partners:
            self._update_residuals(self.pairs.codes[feature] * COARSE_BINS + self.pairs.codes[j])

    def select_features(self, candidates: Sequence[int]) -> None:
        """Greedily add `candidates`, sorted by descending score, while the gain is positive."""
        unselected_indices = [i for i in candidates if i not in self.gains]
        features = np.sort(unselected_indices[:_MAX_CANDIDATES]).astype(int)
        if not len(features):
            return
        indicators = _BinIndicators(self.sample.fine_codes[features])
        ranks = self.sample.ranks[features].astype(float)
        sq_norms = np.square(ranks).sum(axis=1).clip(min=1e-300)
        candidate_mask = np.ones(len(features), bool)
        while candidate_mask.any() and len(self.gains) < MAX_STEPS:
            trend_ss = np.square(ranks @ self.residuals).sum(axis=1) / sq_norms
            bin_gains = self._correct_gain(*indicators.compute_anova(self.residuals))
            gains = np.maximum(bin_gains, self._correct_gain(trend_ss, 1))
            gains[~candidate_mask] = -np.inf
            if len(self.gains) < _PAIR_STEPS:
                pair_gains = np.where(candidate_mask, self.pairs.gain[features], -np.inf)
                orders = [np.argsort(-scores, kind="stable") for scores in (gains, pair_gains)]
                top_k = np.unique([order[:_PAIR_TOP_K] for order in orders])
                top_k = top_k[candidate_mask[top_k]]
                gains[top_k] = np.maximum(gains[top_k], self._score_pairs(features[top_k]))
            if (gain := gains[best_index := find_argmax(torch.from_numpy(gains))]) <= 0:
                return
            candidate_mask[best_index] = False
            self.add_feature(int(features[best_index]), float(gain) / self.total_ss)

    def rank_features(self, candidates: Sequence[int], pair_mask: np.ndarray) -> list[int]:
        """Return the selected features, and then the other `candidates`.

        On few rows, the residuals soon become too noisy to rank by. Up to `MAX_STEPS`, the next
        feature is then the one with the most relevance that no earlier feature shares: its own
        gain, or its pair's where `pair_mask` is true, times 1 - r² of its nearest earlier feature.
        """
        order, sample = list(self.gains), self.sample
        features = np.sort([i for i in candidates if i not in self.gains][:_MAX_CANDIDATES])
        if len(features) and len(order) < MAX_STEPS:
            ranks = _normalize_rows(sample.ranks[features])
            bin_ss, dof = _BinIndicators(sample.fine_codes[features]).compute_anova(sample.target)
            trend_r2 = np.square(ranks @ sample.target).sum(axis=1) / self.total_ss
            bin_r2 = bin_ss / self.total_ss - (dof - 1) / len(sample.target)
            pair_gains = np.where(pair_mask, self.pairs.gain, 0)[features]
            relevance = np.max([trend_r2, bin_r2, pair_gains], axis=0)
            r2 = np.square(_normalize_rows(sample.ranks[order]) @ ranks.T).max(axis=0, initial=0)
            for _ in range(min(MAX_STEPS - len(order), len(features))):
                scores = np.where(np.isin(features, order), -1, relevance * (1 - r2).round(9))
                index = find_argmax(torch.from_numpy(scores))
                order.append(int(features[index]))
                r2 = np.maximum(r2, np.square(ranks @ ranks[index]))
        return list(dict.fromkeys([*order, *candidates]))

    def compute_trend_p_values(self) -> np.ndarray:
        """Return each feature's p-value for a linear or V-shaped relation to the residuals.

        A feature of many categories has no ranks, and gets an F-test of its means instead.
        """
        n_rows, residuals = len(self.residuals), self.residuals.astype(np.float32)
        squares, max_r2 = np.square(residuals), np.zeros(len(self.sample.ranks))
        for start in range(0, len(max_r2), 2048):
            ranks = self.sample.ranks[start : start + 2048]
            tied_mask = np.square(ranks).mean(axis=1) < _MIN_RANK_VARIANCE
            v_contrast = np.abs(ranks) - np.abs(ranks).mean(axis=1, keepdims=True)
            for contrast in (ranks, v_contrast):
                weights = np.square(contrast)
                variance = np.outer(weights.sum(axis=1), squares.sum(axis=0))
                # Use a robust variance, so that a few outliers with large residuals do not pass.
                robust_variance = np.maximum(variance, n_rows * (weights @ squares))
                robust_mask = tied_mask[:, None] | (contrast is not ranks)
                variance = np.where(robust_mask, robust_variance, variance)
                r2 = np.square(contrast @ residuals) / variance.clip(min=1e-20)
                block = max_r2[start : start + 2048]
                np.maximum(block, r2.max(axis=1), out=block)
        t = np.sqrt(max_r2 * max(n_rows - 2, 0) / (1 - max_r2).clip(min=1e-12))
        p_values = (4 * residuals.shape[1] * stdtr(max(n_rows - 2, 1), -t)).clip(max=1)
        is_large = self.sample.fine_codes.max(axis=1) >= _MIN_ANOVA_CATEGORIES
        if (is_large := is_large & ~self.sample.ranks.any(axis=1)).any():
            p_values[is_large] = self._compute_anova_p_values(self.sample.fine_codes[is_large])
        return p_values

    def _compute_anova_p_values(self, codes: np.ndarray) -> np.ndarray:
        """Return a Bonferroni-corrected p-value over the outputs for each row of `codes`."""
        indicators, p_values = _BinIndicators(codes), np.ones(len(codes))
        for residuals in self.residuals.T:
            total_ss, row_count = residuals @ residuals, len(residuals)
            if row_count * np.power(residuals, 4).sum() < _MAX_ANOVA_KURTOSIS * total_ss**2:
                between_ss, dof = indicators.compute_anova(residuals[:, None])
                within_dof, within_ss = row_count - 1 - dof, (total_ss - between_ss).clip(min=1e-12)
                statistic = between_ss / dof * within_dof / within_ss
                p_values = np.fmin(
                    p_values, fdtrc(dof, within_dof, statistic) * len(self.residuals.T)
                )
        return p_values

    def _score_pairs(self, features: np.ndarray) -> np.ndarray:
        """Return each feature's best joint gain with an early selection or its own partner."""
        codes, partners = self.pairs.codes, self.pairs.partner[features]
        partner_codes = [codes[partners], *(codes[[i]] for i in list(self.gains)[:_MAX_PARTNERS])]
        cells = np.concatenate([codes[features] * COARSE_BINS + z for z in partner_codes])
        gains = self._correct_gain(*_BinIndicators(cells).compute_anova(self.residuals))
        gains = gains.reshape(-1, len(features))
        # Subtract the marginal gain of a partner that is not selected yet.
        main_ss = _BinIndicators(codes[partners]).compute_anova(self.residuals)[0]
        gains[0] = np.where(np.isin(partners, list(self.gains)), gains[0], (gains[0] - main_ss) / 2)
        return gains.max(axis=0)

    def _correct_gain(self, explained_ss: np.ndarray, dof: np.ndarray | int) -> np.ndarray:
        """Estimate the out-of-sample gain from a sum of squares with `dof` degrees of freedom."""
        n_rows, n_outputs = self.residuals.shape
        residual_ss = np.square(self.residuals).sum() - explained_ss
        residual_variance = residual_ss / np.maximum(n_rows - 1 - dof, 1)
        penalty = _STANDARD_ERRORS * np.sqrt(2 * dof / max(n_outputs - 1, 1))
        shrinkage = (1 - residual_variance * dof / explained_ss.clip(min=1e-300)).clip(0, 1)
        return (explained_ss - residual_variance * (dof + penalty)) * shrinkage

    def _update_residuals(self, codes: np.ndarray, ranks: np.ndarray | None = None) -> None:
        """Subtract a linear trend in `ranks`, then the shrunken bin means, from the residuals."""
        residuals = self.residuals
        if ranks is not None and (sq_norm := float(ranks @ ranks)):
            residuals -= np.outer(ranks, ranks @ residuals / sq_norm)
        bin_counts = np.bincount(codes)
        bin_sums = np.stack([np.bincount(codes, column) for column in residuals.T], axis=1)
        bin_means = bin_sums / bin_counts.clip(min=1)[:, None]
        chance_ss = ((bin_counts > 0).sum() - 1) * np.square(residuals).sum() / len(codes)
        if (explained_ss := (bin_sums * bin_means).sum()) > chance_ss:
            residuals -= (bin_means * (1 - chance_ss / explained_ss))[codes]


def _normalize_rows(x: np.ndarray) -> np.ndarray:
    x = x.astype(float)
    return x / np.linalg.norm(x, axis=1, keepdims=True).clip(min=1e-300)


class _BinIndicators:
    """A sparse indicator matrix for several binnings, from `codes` of shape (binnings, rows)."""

    def __init__(self, codes: np.ndarray) -> None:
        (n_binnings, n_rows), n_bins = codes.shape, codes.max(axis=1).astype(np.int32) + 1
        self.offsets = n_bins.cumsum(dtype=np.int32) - n_bins
        bins = (codes.T + self.offsets).ravel()
        offsets = np.arange(n_rows + 1, dtype=np.int32) * n_binnings
        self.matrix = sp.csc_array((np.ones(len(bins)), bins, offsets), (n_bins.sum(), n_rows))
        self.counts = self.matrix @ np.ones(n_rows)

    def compute_anova(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each binning's between-bin sum of squares and degrees of freedom."""
        bin_ss = np.square(self.matrix @ residuals).sum(axis=1) / self.counts.clip(min=1)
        bin_counts = np.add.reduceat(self.counts > 0, self.offsets, dtype=int)
        return np.add.reduceat(bin_ss, self.offsets), bin_counts - 1

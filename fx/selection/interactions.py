"""Pairwise interactions: each feature's information gain conditional on one other feature.

The joint counts of all pairs are one product of indicator matrices per class.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import chdtrc
from torch import Tensor

from fx.runtime.memory import get_chunk_size
from fx.selection.discretization import COARSE_BINS, DiscretizedSample

_MAX_COST = 10**10
"""The limit on pairs times rows for an exhaustive search, such as 1,000 columns of 6,000 rows."""

_MIN_PARTNERS = 32
_TAIL_RANK = 0.375  # on ranks in [-1/2, 1/2], which leaves an eighth of the rows in each tail
_CLASS_COST = 2000  # the cost of computing one class's gain, in equivalent rows counted
_MAX_CLASSES = 6


@dataclass(frozen=True)
class Interactions:
    """Each feature's best `partner`, and its information gain conditional on that partner."""

    partner: np.ndarray
    gain: np.ndarray  # in bits, chance-corrected
    p_value: np.ndarray  # of the gain, adjusted for the number of partners that were tried
    codes: np.ndarray  # (features, rows): the feature's three-bin codes in that pair

    @classmethod
    def from_sample(
        cls, sample: DiscretizedSample, order: list[int], device: torch.device
    ) -> "Interactions":
        """Find the best partners, among the first features in `order` if there are too many pairs.

        Numeric features are binned into tertiles. To detect effects at the extremes, they are also
        binned into two tails and a center and tested against the first `_MIN_PARTNERS` partners.
        """
        n_features, n_rows = sample.coarse_codes.shape
        n_classes = min(int(sample.classes.max()) + 1, _MAX_CLASSES)
        budget = _MAX_COST // (n_features * (n_rows + _CLASS_COST * n_classes))
        tail_codes = (sample.ranks > -_TAIL_RANK).astype(np.uint8) + (sample.ranks > _TAIL_RANK)
        binnings = ((sample.coarse_codes, max(budget, _MIN_PARTNERS)), (tail_codes, _MIN_PARTNERS))
        tertile_test, tail_test = (
            _test_partners(sample, codes, np.sort(order[:limit]), device)
            for codes, limit in binnings
        )
        # Prefer tertiles, which work with any partner.
        tail_mask = (tail_test[2] < tertile_test[2] / 10) & (tertile_test[2] > 1e-9)
        statistics = zip(tertile_test, tail_test, strict=True)
        partner, gain, raw_p = (np.where(tail_mask, b, a) for a, b in statistics)
        p_value = (raw_p * 2 * max(n_features - 1, 1)).clip(max=1)
        codes = np.where(tail_mask[:, None], tail_codes, sample.coarse_codes)
        return cls(partner, gain, p_value, codes)


def _test_partners(
    sample: DiscretizedSample, codes: np.ndarray, partners: np.ndarray, device: torch.device
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each feature's best partner in `partners`, its conditional gain and the p-value."""
    partner_codes, classes = sample.coarse_codes, sample.classes.clip(max=_MAX_CLASSES - 1)
    order, class_sizes = np.argsort(classes, kind="stable"), np.bincount(classes)
    x, z = (torch.from_numpy(a.take(order, 1)).to(device) for a in (codes, partner_codes[partners]))
    indices = np.arange(len(codes))
    self_indices = np.where(np.isin(indices, partners), partners.searchsorted(indices), -1)
    self_index = torch.from_numpy(self_indices).to(device)
    top_indices = _find_partners(x, z, class_sizes[class_sizes > 0].tolist(), self_index)
    partner = partners[top_indices.cpu().numpy()]
    statistic, dof = _compute_conditional_chi2(codes, partner_codes[partner], classes)
    is_pair = (dof > 0) & (partner != indices)
    raw_p = np.where(is_pair, chdtrc(dof.clip(min=1), statistic), 1.0)
    return partner, (statistic - dof) / (2 * len(classes) * math.log(2)), raw_p


def _find_partners(x: Tensor, z: Tensor, class_sizes: list[int], self_indices: Tensor) -> Tensor:
    """Return the index in `z` that maximizes each feature's standardized G statistic.

    `x` and `z` have shape (features, rows), with rows sorted by class. `self_indices`
    holds each feature's own index in `z`, or -1.
    """
    levels = torch.arange(COARSE_BINS, device=x.device, dtype=x.dtype)[:, None, None]
    z_onehot = (z == levels).float()  # (values, partners, rows)
    z_blocks = [block.flatten(0, 1).contiguous() for block in z_onehot.split(class_sizes, dim=2)]
    z_counts = torch.stack([x_block.sum(dim=1) for x_block in z_blocks])
    z_entropy = _compute_xlogx(z_counts.sum(dim=0)) - _compute_xlogx(z_counts).sum(dim=0)
    z_entropy = z_entropy.view(COARSE_BINS, -1).sum(0)
    strata_dof = (z_onehot.sum(dim=2) > 0).sum(dim=0) * (len(class_sizes) - 1)
    best_indices = []
    chunk_size = get_chunk_size(max(COARSE_BINS**2 * len(z), x.shape[1]), x.device)
    for chunk, indices in zip(x.split(chunk_size), self_indices.split(chunk_size), strict=True):
        x_onehot = (chunk == levels[1:]).float()  # The counts of code 0 follow by subtraction.
        xz_counts = entropy = z_counts.new_zeros(())
        x_blocks = x_onehot.split(class_sizes, dim=2)
        for x_block, z_block, z_count in zip(x_blocks, z_blocks, z_counts, strict=True):
            counts = x_block @ z_block.T
            counts = torch.cat([(z_count - counts.sum(dim=0))[None], counts])
            xz_counts, entropy = xz_counts + counts, entropy - _compute_xlogx(counts).sum(dim=0)
        entropy = entropy + _compute_xlogx(xz_counts).sum(dim=0)
        entropy = entropy.unflatten(1, (COARSE_BINS, -1)).sum(dim=1)
        dof = ((chunk == levels).any(dim=2).sum(dim=0) - 1)[:, None] * strata_dof
        scores = (2 * (z_entropy - entropy) - dof) / dof.clamp(min=1).sqrt()
        self_mask = indices[:, None] == torch.arange(len(z), device=x.device)
        best_indices.append(scores.masked_fill_(self_mask, -torch.inf).argmax(dim=1))
    return torch.cat(best_indices)


def _compute_xlogx(counts: Tensor) -> Tensor:
    return counts.clamp(min=1).log_().mul_(counts)


def _compute_conditional_chi2(
    x: np.ndarray, z: np.ndarray, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a chi-squared statistic and its dof for each row of `x` against `classes` given `z`.

    With sparse cells, the G statistic is biased upward and Pearson's has a heavy tail. Their
    minimum keeps the nominal significance level.
    """
    shape = (COARSE_BINS, COARSE_BINS, int(classes.max()) + 1)
    joint_codes = (z_row * COARSE_BINS + x_row for z_row, x_row in zip(z, x, strict=True))
    cells = (codes * np.intp(shape[2]) + classes for codes in joint_codes)
    counts = np.stack([np.bincount(row, minlength=math.prod(shape)) for row in cells])
    counts = counts.reshape(-1, *shape).astype(float)
    x_totals, y_totals = counts.sum(axis=3, keepdims=True), counts.sum(axis=2, keepdims=True)
    stratum_sizes = y_totals.sum(axis=3, keepdims=True).clip(min=1)
    expected = (x_totals * y_totals / stratum_sizes).clip(min=1e-12)
    g = 2 * (counts * np.log(counts.clip(min=1) / expected)).sum(axis=(1, 2, 3))
    pearson = ((counts - expected) ** 2 / expected).sum(axis=(1, 2, 3))
    x_dof, y_dof = (((n > 0).sum(axis=(2, 3)) - 1).clip(min=0) for n in (x_totals, y_totals))
    return np.minimum(g, pearson).clip(min=0), (x_dof * y_dof).sum(axis=1).astype(float)

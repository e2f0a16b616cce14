"""How well rows agree with a PCA: Hotelling's T², Q, their control limits, and the likelihood."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from scipy import special
from torch import Tensor

from fx.exceptions import FxError
from fx.runtime.memory import apply_in_chunks

type PowerSums = Sequence[float]
"""The sums of some eigenvalues, of their squares and of their cubes."""


class ControlLimits(NamedTuple):
    """The values of T² and Q that a new normal row exceeds with probability `alpha`."""

    t2: float
    q: float


@dataclass(frozen=True)
class Subspace:
    """The components of a PCA that have variance. Methods take rows in their original units."""

    mean: Tensor  # (columns,)
    scale: Tensor  # (columns,)
    axes: Tensor  # (components, columns)
    variance: Tensor  # (components,)

    def split_rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the whitened scores and the residuals, whose squared norms are T² and Q."""
        deviations = (x.double() - self.mean) / self.scale
        scores = deviations @ self.axes.T
        return scores / self.variance.sqrt(), deviations.addmm_(scores, self.axes, alpha=-1)

    def compute_statistics(self, x: Tensor) -> Tensor:
        """Return T² and Q, shape (rows, 2)."""
        return torch.stack([part.square().sum(dim=1) for part in self.split_rows(x)], dim=1)

    def compute_contributions(self, divisors: ControlLimits, x: Tensor) -> Tensor:
        """Return each column's term of T² / `divisors.t2` + Q / `divisors.q`."""
        scores, residuals = self.split_rows(x)
        return (scores @ self.axes / divisors.t2**0.5 + residuals / divisors.q**0.5).square()

    def compute_log_density(self, noise_variance: float, x: Tensor) -> Tensor:
        """Return the log density of each row's observed values under probabilistic PCA."""
        is_missing = x.isnan()
        t2, q = self.compute_statistics(x).T
        log_ratios = (self.variance / noise_variance).log()
        deviances = t2 + q / noise_variance + log_ratios.sum()
        if len(rows := is_missing.any(dim=1).nonzero()[:, 0]):
            deviances[rows] = apply_in_chunks(
                lambda chunk: self._compute_marginal_deviances(noise_variance, chunk),
                self.axes.numel(),
                x[rows],
            )
        column_terms = math.log(2 * math.pi * noise_variance) + 2 * self.scale.log()
        return -(deviances + (~is_missing).double() @ column_terms) / 2

    def _compute_marginal_deviances(self, noise_variance: float, x: Tensor) -> Tensor:
        """Return the squared distance plus the log determinant, by the Woodbury identity."""
        deviations = ((x.double() - self.mean) / self.scale).nan_to_num_(0)
        gains, scores = self.variance / noise_variance - 1, deviations @ self.axes.T
        matrices = gains[:, None] * (self.axes * ~x.isnan()[:, None] @ self.axes.T)
        matrices.diagonal(dim1=1, dim2=2).add_(1)
        coefficients = torch.linalg.solve(matrices, (gains * scores)[..., None])[..., 0]
        distances = (deviations.square().sum(1) - (scores * coefficients).sum(1)) / noise_variance
        return distances + torch.linalg.slogdet(matrices).logabsdet


def compute_limits(
    component_count: int, row_count: float, residual_sums: PowerSums, alpha: float
) -> tuple[ControlLimits, ControlLimits]:
    """Return the control limits, and the divisors of T² and Q in the anomaly score.

    The score is the combined index of Yue and Qin (2001), divided by its own control limit.
    """
    k, n = component_count, row_count
    if not 0 < alpha < 1:
        raise FxError(f"alpha should be between 0 and 1; got {alpha!r}")
    if not 0 < k < n - 1:
        raise FxError(
            f"control limits need between 1 and n_samples - 2 components with variance; got {k} "
            f"and n_samples={n:g}"
        )
    t2_limit = k * (n**2 - 1) / (n * (n - k)) * float(special.fdtri(k, n - k, 1 - alpha))
    # As in regression, a new row has larger residuals than the rows that were fitted.
    inflation = (n + k + 1) * (n - 1) / ((n - k - 1) * n)
    q_limit = inflation * _compute_quantile(residual_sums, alpha)
    t2_weight, q_weight = 1 / float(special.chdtri(k, alpha)), inflation / q_limit
    sums = [k * t2_weight**p + total * q_weight**p for p, total in enumerate(residual_sums, 1)]
    score_limit = _compute_quantile(sums, alpha)
    divisors = ControlLimits(t2_limit * score_limit, q_limit * score_limit)
    return ControlLimits(t2_limit, q_limit), divisors


def _compute_quantile(sums: PowerSums, alpha: float) -> float:
    """Return the upper `alpha` quantile of a weighted sum of χ² variables, by three moments.

    Jackson and Mudholkar's formula takes the same sums, but fails if the weights vary widely.
    """
    first, second, third = sums
    unit = third / second
    degrees_of_freedom = second / unit**2
    return first + unit * (float(special.chdtri(degrees_of_freedom, alpha)) - degrees_of_freedom)

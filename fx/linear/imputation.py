"""A multivariate normal distribution that imputes missing values with their conditional means."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fx.linalg.eigen import solve_eigh
from fx.runtime.arrays import as_float

MIN_RIDGE = 1e-6
"""The smallest eigenvalue of a regularized correlation matrix."""

_MAX_UNROLLED_STEPS = 64
_SQUARED_RTOL = 1e-24


def get_ridge(row_count: float, column_count: int) -> float:
    """Return the term that keeps a correlation matrix invertible. It vanishes for tall data."""
    return min(max(0.1 * (column_count / row_count) ** 2, MIN_RIDGE), 0.05)


def invert_scale(scale: Tensor) -> Tensor:
    return torch.where(scale > 0, 1 / scale, 0.0)


@dataclass(frozen=True)
class Imputer:
    """The inverse covariance of (x − mean) / scale is proportional to I − factorᵀ·factor."""

    mean: Tensor  # (columns,)
    scale: Tensor  # (columns,): 0 for a constant column
    factor: Tensor  # (rank, columns)

    @classmethod
    def from_covariance(cls, mean: Tensor, covariance: Tensor, row_count: float) -> "Imputer":
        scale = covariance.diagonal().clamp(min=0).sqrt()
        weights = invert_scale(scale)
        eigvals, axes = solve_eigh(covariance * weights * weights[:, None], len(mean))
        eigvals = eigvals.clamp(min=0) + get_ridge(row_count, len(mean))
        return cls(mean, scale, (1 - eigvals[-1] / eigvals).sqrt()[:, None] * axes)

    def impute_rows(self, x: Tensor) -> Tensor:
        """Return the matrix `x` with each NaN replaced by its mean given the rest of its row."""
        rows = x.isnan().any(dim=1).nonzero()[:, 0]
        if not len(rows):
            return x
        step_count = 10 * len(self.factor) + 10
        return x.index_copy(0, rows, self._solve_rows(x[rows], step_count, stops_early=True))

    def impute_unrolled(self, x: Tensor) -> Tensor:
        """Impute in a fixed number of steps, which can be traced and does not synchronize a GPU."""
        step_count = min(len(self.factor) + 4, _MAX_UNROLLED_STEPS)
        return self._solve_rows(as_float(x), step_count, stops_early=False)

    def _solve_rows(self, x: Tensor, step_count: int, *, stops_early: bool) -> Tensor:
        """Minimize each row's Mahalanobis distance by conjugate gradients.

        That takes about one step per missing value, and only products: ONNX has no linear solver.
        """
        is_missing = x.isnan()
        mask = is_missing.double()
        z = (torch.where(is_missing, self.mean, x.double()) - self.mean) * invert_scale(self.scale)
        direction = residual = (z @ self.factor.T @ self.factor) * mask
        norm = (residual * residual).sum(dim=1, keepdim=True)
        min_norm = _SQUARED_RTOL * norm + 1e-30
        for _ in range(step_count):
            if stops_early and (norm <= min_norm).all():
                break
            product = (direction - direction @ self.factor.T @ self.factor) * mask
            step_size = norm / ((direction * product).sum(dim=1, keepdim=True) + min_norm)
            z, residual = z + step_size * direction, residual - step_size * product
            old_norm, norm = norm, (residual * residual).sum(dim=1, keepdim=True)
            direction = residual + norm / (old_norm + min_norm) * direction
        return torch.where(is_missing, (z * self.scale + self.mean).to(x.dtype), x)

"""Fisher's discriminant: whitening of the within-class covariance, followed by an SVD.

Columns are first scaled by their within-class standard deviation, so results are unit-invariant.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fx.linalg.eigen import solve_eigh
from fx.linalg.moments import Moments
from fx.linear.wide_matrix import WideMatrix

MIN_RELATIVE_STD = 1e-6
"""The lower bound on a column's within-class standard deviation, relative to its total one."""

MIN_RIDGE = 1e-10
"""Keeps the covariance of collinear columns invertible, with negligible effect otherwise."""

_CALIBRATION_RATIO = 0.1  # Columns per row above which the log odds need calibration.


@dataclass
class Whitening:
    """W with W·Σ·Wᵀ = I for the shrunk within-class covariance Σ of the scaled columns."""

    forward: Callable[[Tensor], Tensor]  # rows to rows·Wᵀ
    backward: Callable[[Tensor], Tensor]  # rows to rows·W
    shrinkage: float
    norm: float  # Frobenius norm of the covariance: a bound on its largest eigenvalue
    compute_leverage: Callable[[], float]  # trace(Σ⁻¹·S), for the unshrunk covariance S
    compute_variances: Callable[[Tensor], Tensor]  # the training variance along each axis


def compute_dof(moments: Moments) -> float:
    """Return the within-class degrees of freedom."""
    return max(moments.count - len(moments.counts), 1)


def compute_column_weights(moments: Moments) -> Tensor:
    """Return each column's inverse within-class standard deviation, or 0 if it is constant."""
    std = (moments.squares.sum(dim=0) / compute_dof(moments)).sqrt()
    std = std.maximum(MIN_RELATIVE_STD * moments.scale)
    return torch.where(moments.constant_mask, 0.0, 1 / std)


def _compute_shrinkage(
    matrix: Tensor, moments: Moments, shrinkage: float | str
) -> tuple[float, float, float]:
    """Return the shrinkage, ridge and norm for a covariance or the equivalent Gram matrix."""
    n_features = max(int((~moments.constant_mask).sum()), 1)
    trace, norm = float(matrix.trace()), float(matrix.norm())
    if trace < 0.5:  # no column varies within a class
        return 1.0, 1.0, norm
    if isinstance(shrinkage, str):
        # Oracle approximating shrinkage (Chen, Wiesel, Eldar and Hero), as in scikit-learn's OAS.
        denominator = (moments.count + 1) * (norm**2 - trace**2 / n_features)
        shrinkage = min((norm**2 + trace**2) / denominator, 1.0) if denominator > 0 else 1.0
    # Float32 products can leave the covariance this far from positive semidefinite.
    min_ridge = 5e-8 * norm if moments.in_float32 else MIN_RIDGE
    return shrinkage, max(shrinkage * trace / n_features, min_ridge), norm


def fit_cholesky_whitening(moments: Moments, weights: Tensor, shrinkage: float | str) -> Whitening:
    """Compute the whitening from the Cholesky factor of the within-class covariance."""
    assert moments.within is not None
    covariance = (moments.within * (weights / compute_dof(moments))).mul_(weights[:, None])
    intensity, ridge, norm = _compute_shrinkage(covariance, moments, shrinkage)
    covariance.mul_(1 - intensity).diagonal().add_(ridge)
    cholesky, scatter = torch.linalg.cholesky(covariance), moments.within
    scale = weights / compute_dof(moments) ** 0.5
    return Whitening(
        lambda rows: torch.linalg.solve_triangular(cholesky.T, rows, upper=True, left=False),
        lambda rows: torch.linalg.solve_triangular(cholesky, rows, upper=False, left=False),
        intensity,
        norm,
        lambda: float(scale @ torch.cholesky_inverse(cholesky).mul_(scatter) @ scale),
        lambda axes: ((axes * scale) @ scatter * (axes * scale)).sum(dim=1),
    )


def fit_gram_whitening(rows: WideMatrix, moments: Moments, shrinkage: float | str) -> Whitening:
    """Compute the whitening for wide data. Outside the row space, Σ is the ridge alone."""
    dof = compute_dof(moments)
    gram_matrix = rows.compute_gram() / dof
    intensity, ridge, norm = _compute_shrinkage(gram_matrix, moments, shrinkage)
    eigvals, coefs = solve_eigh(gram_matrix, len(gram_matrix))
    correction = ((1 - intensity) * eigvals + ridge).rsqrt() - ridge**-0.5
    gain = torch.where(eigvals > 1e-12 * eigvals[0], correction / (eigvals * dof), 0.0)

    def whiten_rows(vectors: Tensor) -> Tensor:
        row_weights = (rows.project_vectors(vectors) @ coefs.T * gain) @ coefs
        return vectors * ridge**-0.5 + rows.combine_rows(row_weights)

    return Whitening(
        whiten_rows,
        whiten_rows,
        intensity,
        norm,
        lambda: float((eigvals / ((1 - intensity) * eigvals + ridge)).sum()),
        lambda axes: rows.project_vectors(axes).square().sum(dim=1) / dof,
    )


def estimate_temperature(
    moments: Moments, whitening: Whitening, criterion: Tensor, axes: Tensor
) -> float:
    """Estimate the divisor that calibrates the log odds for unseen rows.

    With many columns per row the axes overfit: unseen rows have a larger variance along them, and
    their classes are closer. Generalized cross-validation estimates both effects from the degrees
    of freedom that the covariance consumes.
    """
    if len(moments.low) <= _CALIBRATION_RATIO * moments.count:
        return 1.0
    dof, leverage = compute_dof(moments), whitening.compute_leverage()
    inflation = 1 / max(1 - (1 - whitening.shrinkage) * leverage / dof, 1e-3)
    train_separation = float(criterion.sum())
    bias = inflation * leverage * len(criterion) / moments.count
    separation = max(train_separation - bias, 0.01 * train_separation)
    variance = inflation**2 * float(criterion @ whitening.compute_variances(axes))
    return max(variance / separation, 1.0) if separation > 0 else 1.0


def compute_discriminants(factor: Tensor, whitening: Whitening) -> tuple[Tensor, Tensor]:
    """Return Fisher criteria and axes of unit within-class variance. `factor` is B of BᵀB."""
    directions, singular_values, _ = torch.linalg.svd(
        whitening.forward(factor).T, full_matrices=False
    )
    rank = min(len(factor) - 1, len(singular_values))
    return singular_values[:rank].square(), whitening.backward(directions.T[:rank])

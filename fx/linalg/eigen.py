"""Eigenpairs of covariance-like matrices, with a common sign convention and rank cutoff.

Eigenvalues are in descending order, shape (..., k). Eigenvectors are rows, shape (..., k, size).
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

type Eigenpairs = tuple[Tensor, Tensor]

EIGH_RTOL = 1e-12
"""Below this fraction of the largest, a float64 eigenvalue's relative error exceeds 1e-4."""

SVD_RTOL = EIGH_RTOL**2
"""The corresponding threshold for an eigenvalue computed as a squared singular value."""

FLOAT32_RTOL = 1e-3
"""Float32 products keep eigenvalues within 1e-4 down to this fraction of the largest."""

_MAX_BATCH_SIZE = 16_384  # cuSOLVER's batched solver is reported to fail above about 32,000.


def run_adaptive_solver[T](
    solve: Callable[[torch.dtype], T], is_accurate: Callable[[T], bool], try_float32: bool
) -> T:
    """Return `solve(float32)` if `try_float32` and it `is_accurate`, or else `solve(float64)`."""
    if try_float32:
        with suppress(torch.linalg.LinAlgError):
            if is_accurate(solution := solve(torch.float32)):
                return solution
            del solution  # Free its memory for the second attempt.
    return solve(torch.float64)


def solve_eigh(matrix: Tensor, k: int) -> Eigenpairs:
    """Return the `k` leading eigenpairs of a symmetric matrix, or of each matrix in a batch."""
    size = matrix.shape[-1]
    if matrix.ndim == 3 and len(matrix) > _MAX_BATCH_SIZE:
        pairs = [solve_eigh(block, k) for block in matrix.split(_MAX_BATCH_SIZE)]
        return torch.cat([block[0] for block in pairs]), torch.cat([block[1] for block in pairs])
    eigvals, vectors = torch.linalg.eigh(matrix)
    return eigvals[..., size - k :].flip(-1), vectors[..., size - k :].mT.flip(-2)


def run_svd_solver(factor: Tensor, k: int, noise: Tensor) -> Eigenpairs:
    """Return the `k` leading eigenpairs of factorᵀ·factor, with null eigenvalues set to zero.

    An eigensolver's error scales with the largest eigenvalue, so large columns mask small ones. The
    SVD is slower, but never forms the product and so has twice the dynamic range.
    """
    _, singular_values, axes = torch.linalg.svd(factor, full_matrices=False)
    return apply_rank_cutoff(singular_values[..., :k].square(), axes[..., :k, :], noise, SVD_RTOL)


def factorize_covariance(covariance: Tensor, noise: Tensor) -> Tensor:
    """Return a factor for `run_svd_solver`, computed from the better-scaled correlation matrix."""
    scale = covariance.diagonal().sqrt()
    weights = torch.where(scale > 0, 1 / scale, 0.0)
    correlation = covariance * weights * weights[:, None]
    eigvals, axes = apply_rank_cutoff(*solve_eigh(correlation, len(scale)), noise * weights**2)
    return eigvals.sqrt()[:, None] * axes * scale


def has_unresolved_column(eigvals: Tensor, axes: Tensor, variance: Tensor, noise: Tensor) -> Tensor:
    """Return whether eigenvalues fell below `EIGH_RTOL` while a column remains unexplained."""
    is_resolved = eigvals > EIGH_RTOL * eigvals[..., :1]
    captured_var = ((eigvals * is_resolved)[..., None, :] @ axes.square())[..., 0, :]
    has_residual = (variance - captured_var - noise > 1e-5 * variance) & (variance > 0)
    return has_residual.any(dim=-1) & ~is_resolved.all(dim=-1)


def normalize_signs(vectors: Tensor) -> Tensor:
    """Make each row's largest-magnitude entry positive. Ties within 0.1% go to the first."""
    magnitudes = vectors.abs()
    is_largest = magnitudes >= 0.999 * magnitudes.amax(dim=-1, keepdim=True)
    pivot = is_largest.view(torch.uint8).argmax(dim=-1, keepdim=True)
    return torch.where(vectors.gather(-1, pivot) < 0, -vectors, vectors)


def estimate_noise(mean: Tensor, variance: Tensor, eps: Tensor | float) -> Tensor:
    """Return an upper bound on the variance added by storage at relative precision `eps`."""
    return torch.addcmul(variance, mean, mean).mul_(variance.sign()).mul_((eps / 2) ** 2)


def compute_rank_cutoff(
    eigvals: Tensor, vectors: Tensor, noise: Tensor, rtol: float = EIGH_RTOL
) -> Tensor:
    """Return the eigenvalue at or below which each direction is null, shape (..., k).

    `noise`, shape (..., size), is the variance that rounding the input adds to each column.
    """
    projected_noise = (vectors.square() @ noise[..., None])[..., 0]
    return projected_noise + rtol * eigvals[..., :1].clamp(min=0)


def apply_rank_cutoff(
    eigvals: Tensor, vectors: Tensor, noise: Tensor, rtol: float = EIGH_RTOL
) -> Eigenpairs:
    """Return the eigenpairs with null eigenvalues set to zero and sorted last."""
    cutoff = compute_rank_cutoff(eigvals, vectors, noise, rtol)
    eigvals, order = torch.where(eigvals > cutoff, eigvals, 0.0).sort(descending=True, stable=True)
    return eigvals, vectors.take_along_dim(order[..., None], dim=-2)


def complete_basis(eigvals: Tensor, vectors: Tensor, k: int) -> Eigenpairs:
    """Return `k` eigenpairs whose null-space vectors depend only on the other eigenvectors.

    A solver's null-space basis depends on rounding error, and new rows have components along it.
    """
    rank = int(eigvals.count_nonzero())
    if rank == k:
        return eigvals, vectors
    basis, shape = vectors[:rank], (k - rank, vectors.shape[1])
    padding = torch.from_numpy(np.random.default_rng(0).normal(size=shape)).to(vectors)
    for _ in range(2):  # The second pass removes the rounding error of the first.
        padding = orthonormalize_rows(padding - padding @ basis.T @ basis)
    return F.pad(eigvals[:rank], (0, k - rank)), torch.cat([basis, padding])


def orthonormalize_rows(vectors: Tensor) -> Tensor:
    """Orthonormalize, in order, rows that are zero or orthogonal up to rounding error."""
    return torch.linalg.qr(vectors.mT).Q.mT


def orthonormalize_batch(vectors: Tensor, valid_mask: Tensor) -> Tensor:
    """Orthonormalize the rows of each matrix in a batch. `valid_mask` marks the non-null rows.

    CUDA runs batched QR sequentially, but has a batched Cholesky decomposition. That requires
    independent rows, so fixed random vectors replace the null ones.
    """
    if vectors.is_cpu:
        return orthonormalize_rows(vectors)
    generator = torch.Generator().manual_seed(0)
    padding = torch.randn(vectors.shape[1:], generator=generator, dtype=vectors.dtype)
    vectors = torch.where(valid_mask[..., None], vectors, padding.to(vectors.device))
    vectors = vectors / vectors.norm(dim=-1, keepdim=True)
    for _ in range(2):  # The second pass removes the rounding error of the first.
        factor = torch.linalg.cholesky_ex(vectors @ vectors.mT).L
        vectors = torch.linalg.solve_triangular(factor, vectors, upper=False)
    return vectors

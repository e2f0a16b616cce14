"""Block Lanczos iteration for the leading eigenpairs of a matrix-free operator."""

from collections.abc import Callable

import torch
from torch import Tensor

from fx.linalg.eigen import EIGH_RTOL, Eigenpairs, solve_eigh
from fx.runtime.progress import make_progress_bar

TOLERANCE = 1e-6
"""Convergence threshold on ‖Av − λv‖ / λ, which also bounds the relative error of λ."""

MAX_STEPS = 5000

Operator = Callable[[Tensor], Tensor]


def solve_eigenpairs(matrix: Tensor, k: int) -> Eigenpairs:
    """Return the `k` leading eigenpairs of a positive semidefinite matrix, by eigh or Lanczos."""
    if matrix.is_cpu and len(matrix) >= 180 + 7 * k:
        return run_lanczos(lambda v: v @ matrix, len(matrix), k, matrix.device, 16 if k > 20 else 8)
    return solve_eigh(matrix, k)


def run_lanczos(
    operator: Operator, size: int, k: int, device: torch.device, block_size: int = 16
) -> Eigenpairs:
    """Return the `k` leading eigenpairs of a positive semidefinite A, where `operator(V)` is V·A.

    V is float64, shape (vectors, size). The initial block is fixed, so the result is deterministic.
    """
    max_rank = max(4 * k, k + 12 * block_size)
    if size <= max_rank + 2 * block_size:
        identity_blocks = torch.eye(size, dtype=torch.float64, device=device).split(
            max(block_size, 64)
        )
        return solve_eigh(torch.cat([operator(chunk) for chunk in identity_blocks]), k)
    eigvals, eigvecs = _run_iterations(operator, size, k, device, block_size, max_rank)
    # An eigenvalue's multiplicity is detected only up to the block size.
    if k > block_size:
        upper_eigvals, lower_eigvals = eigvals[:-block_size], eigvals[block_size - 1 : -1]
        is_repeated = upper_eigvals - lower_eigvals <= TOLERANCE * upper_eigvals
        is_repeated &= lower_eigvals - eigvals[-1] > TOLERANCE * lower_eigvals
        if (is_repeated & (lower_eigvals > EIGH_RTOL * eigvals[0])).any():
            return run_lanczos(operator, size, k, device, 2 * block_size)
    return eigvals, eigvecs


def _run_iterations(
    operator: Operator, dim: int, k: int, device: torch.device, block_size: int, max_rank: int
) -> Eigenpairs:
    generator = torch.Generator().manual_seed(0)

    def draw_block() -> Tensor:
        return torch.randn(block_size, dim, generator=generator).to(device, torch.float64)

    basis = torch.empty(max_rank, dim, dtype=torch.float64, device=device)
    projection = basis.new_zeros(max_rank, max_rank)  # basis · A · basisᵀ, lower triangle
    block = _factorize_lq(draw_block())[0]
    rank = band_start = 0
    check_rank = k + block_size
    with make_progress_bar("Iterating", None, "steps") as bar:
        for _ in range(MAX_STEPS):
            bar.update()
            block_slice = slice(rank, rank + block_size)
            basis[block_slice] = block
            rank += block_size
            # In exact arithmetic only the latest blocks overlap with the product.
            residual, overlap = _project_out(operator(block), basis[band_start:rank])
            projection[block_slice, :rank] = 0
            projection[block_slice, band_start:rank] = overlap
            residual, overlap = _project_out(residual, basis[:rank])
            projection[block_slice, :rank] += overlap
            band_start = block_slice.start
            block, factor, is_stable = _factorize_lq(residual, projection.diagonal().max())
            if not is_stable:  # The Krylov space is exhausted in some direction: use a random one.
                null_mask = factor.norm(dim=0) <= 1e-15 * projection.diagonal().max()
                block[null_mask] = draw_block()[null_mask]
                for _ in range(2):
                    block = _factorize_lq(_project_out(block, basis[:rank])[0])[0]

            is_full = rank + block_size > max_rank
            if rank < check_rank and not is_full:
                continue
            ritz_mat = projection[:rank, :rank]
            n_ritz = (k + max_rank) // 2 - block_size if is_full else k
            eigvals, coefs = solve_eigh(ritz_mat.tril() + ritz_mat.tril(-1).T, n_ritz)
            error_norms = (coefs[:k, block_slice] @ factor).norm(dim=1)
            tolerance = TOLERANCE * eigvals[:k].abs() + 1e-2 * EIGH_RTOL * eigvals[0].abs()
            if (error_norms <= tolerance).all():
                return eigvals[:k], coefs[:k] @ basis[:rank]
            if is_full:  # Thick restart from the leading Ritz vectors.
                basis[:n_ritz] = coefs @ basis[:rank]
                projection[:n_ritz, :n_ritz] = torch.diag(eigvals)
                rank, band_start = n_ritz, 0
            check_rank = rank + max(block_size, k // 4)
    raise ArithmeticError(f"the iterative solver did not converge in {MAX_STEPS} steps")


def _project_out(vectors: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Return the residual of `vectors` orthogonal to `basis`, and their coordinates in `basis`."""
    overlap = vectors @ basis.T
    return vectors.addmm(overlap, basis, alpha=-1), overlap


def _factorize_lq(vectors: Tensor, scale: Tensor | float = 0.0) -> tuple[Tensor, Tensor, bool]:
    """Return orthonormal Q and L with vectors = L·Q, and whether Q is numerically stable."""
    factor, error_code = torch.linalg.cholesky_ex(vectors @ vectors.T)
    if not error_code:
        singular_values = torch.linalg.svdvals(factor)
        if singular_values[-1] > 1e-2 * singular_values[0] and singular_values[-1] > 1e-13 * scale:
            return torch.linalg.inv(factor) @ vectors, factor, True
    q, r = torch.linalg.qr(vectors.T)
    return q.T.contiguous(), r.T, False

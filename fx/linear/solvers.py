"""Principal axes without the covariance matrix: by the Gram matrix, or by iteration.

Each solver returns the `k` leading eigenpairs of the scatter ZᵀZ, where Z = (X − mean) · weights
and `weights` are per column. Each row is also multiplied by the square root of its sample weight.
"""

from collections.abc import Callable
from functools import partial, reduce

import scipy.sparse as sp
import torch
from torch import Tensor

from fx.core.batch import Batch
from fx.core.source import Source
from fx.exceptions import FxError
from fx.linalg.eigen import FLOAT32_RTOL, Eigenpairs, orthonormalize_rows, run_adaptive_solver
from fx.linalg.lanczos import run_lanczos, solve_eigenpairs
from fx.linalg.matmul import multiply_matrices, sum_outer_products
from fx.linalg.moments import MAX_COLUMNS, MIN_FLOAT32_FLOPS, Moments
from fx.linear.projection import is_near_origin
from fx.linear.wide_matrix import WideMatrix
from fx.runtime.arrays import to_sparse_tensor
from fx.runtime.memory import has_free_memory
from fx.runtime.parallel import parallel_map

Eigensolver = Callable[[int], Eigenpairs]


def upload_source(source: Source, upload: Callable[[Batch], Batch], device: torch.device) -> Source:
    """Move `source` to the GPU if it fits, for the solvers that make several passes."""
    if device.type == "cpu" or source.row_count is None:
        return source
    if not has_free_memory(device, source.row_count * source.head.nbytes / len(source.head)):
        return source
    if source.in_memory_batch is not None:
        return Source.from_batch(upload(source.in_memory_batch), source.schema)
    batches = list(source.map(upload))
    return Source([lambda: batches], source.row_count, declared_schema=source.schema)


def grow_eigenpairs(solver: Eigensolver, min_sum: Tensor, max_rank: int) -> Eigenpairs:
    """Double the number of eigenpairs until the eigenvalues sum to `min_sum`, up to `max_rank`."""
    eigvals, eigvecs = solver(min(32, max_rank))
    while len(eigvals) < max_rank and eigvals.sum() < min_sum:
        eigvals, eigvecs = solver(min(2 * len(eigvals), max_rank))
    return eigvals, eigvecs


def _is_float32_accurate(eigenpairs: Eigenpairs) -> bool:
    eigvals, _ = eigenpairs
    return bool(eigvals[-1] >= FLOAT32_RTOL * eigvals[0])


def run_gram_solver(
    x: Tensor, roots: Tensor | None, moments: Moments, weights: Tensor, k: int, try_float32: bool
) -> Eigenpairs:
    """Solve for few rows: ZZᵀ has the same eigenvalues, and Z maps its eigenvectors to axes."""

    def solve_in_dtype(dtype: torch.dtype) -> Eigenpairs:
        matrix = WideMatrix(x, moments.mean[None], weights, slice(None), roots, dtype)
        gram_matrix = matrix.compute_gram()
        # Center again, to remove the error from rounding the mean to `dtype`.
        direction = gram_matrix.new_ones(len(x)) if roots is None else roots[:, 0]
        for view in (gram_matrix, gram_matrix.T):
            view.addr_(view @ direction, direction / (direction @ direction), alpha=-1)
        eigvals, coefs = solve_eigenpairs(gram_matrix, k)
        return eigvals, orthonormalize_rows(matrix.combine_rows(coefs))

    is_faster = len(x) * x.numel() >= MIN_FLOAT32_FLOPS and 4 * k <= len(x)
    return run_adaptive_solver(solve_in_dtype, _is_float32_accurate, try_float32 and is_faster)


def run_lanczos_solver(
    chunks: Source, moments: Moments, weights: Tensor, k: int, try_float32: bool
) -> Eigenpairs:
    """Solve for few axes of a large dense matrix, with one pass over `chunks` per step."""
    mean = moments.mean

    def apply_scatter(vectors: Tensor, dtype: torch.dtype, shift: Tensor | None) -> Tensor:
        residual_mean = mean if shift is None else mean - shift
        vectors = vectors * weights
        axes, offset = vectors.T.to(dtype), (vectors @ residual_mean).to(dtype)

        def multiply_chunk(chunk: Batch) -> Tensor:
            x = chunk.values.to(dtype, copy=shift is not None)
            scores = multiply_matrices(x if shift is None else x.sub_(shift), axes).sub_(offset)
            if chunk.weights is not None:
                scores *= scores.new_tensor(chunk.weights)[:, None]
            product = sum_outer_products(scores, x)
            return product.addr_(scores.sum(dim=0).double(), residual_mean, alpha=-1)

        product_sum = reduce(torch.add, parallel_map(multiply_chunk, chunks, enabled=mean.is_cpu))
        return product_sum * weights

    def solve_in_dtype(dtype: torch.dtype) -> Eigenpairs:
        # Centering the scores instead is equivalent, but loses precision unless the mean is small.
        shift = None if dtype == torch.float32 and is_near_origin(moments) else mean.to(dtype)
        operator = partial(apply_scatter, dtype=dtype, shift=shift)
        # Reading the data dominates each step, so use large blocks and few steps.
        return run_lanczos(operator, len(mean), k, mean.device, block_size=max(32, min(k, 128)))

    return run_adaptive_solver(solve_in_dtype, _is_float32_accurate, try_float32)


def run_sparse_solver(
    x: sp.csr_array,
    mean: Tensor | None,
    weights: Tensor | None,
    k: int,
    device: torch.device,
    roots: Tensor | None = None,
) -> Eigenpairs:
    """Solve for a sparse matrix, which is centered implicitly so that it stays sparse."""
    n_rows, n_cols = x.shape
    if min(n_rows, n_cols, 4 * k) > MAX_COLUMNS:
        raise FxError(f"sparse input is limited to {MAX_COLUMNS // 4:,} components, not {k:,}")
    x = x.astype("float64", copy=False)
    if weights is not None:
        x = x @ sp.diags_array(weights.cpu().numpy())
        mean = None if mean is None else mean * weights
    matrix, transpose = to_sparse_tensor(x, device), to_sparse_tensor(x.T.tocsr(), device)

    def apply_z(axes: Tensor) -> Tensor:  # (columns, b) to (rows, b)
        scores = matrix @ axes
        scores = scores if mean is None else scores.sub_(mean @ axes)
        return scores if roots is None else scores.mul_(roots)

    def apply_zt(coefs: Tensor) -> Tensor:  # (rows, b) to (columns, b)
        coefs = coefs if roots is None else coefs * roots
        axes = transpose @ coefs
        return axes if mean is None else axes.addr_(mean, coefs.sum(dim=0), alpha=-1)

    solve = partial(run_lanczos, k=k, device=device, block_size=8)
    if n_cols <= n_rows:
        return solve(lambda v: apply_zt(apply_z(v.T.contiguous())).T, n_cols)
    eigvals, coefs = solve(lambda v: apply_z(apply_zt(v.T.contiguous())).T, n_rows)
    return eigvals, orthonormalize_rows(apply_zt(coefs.T.contiguous()).T)

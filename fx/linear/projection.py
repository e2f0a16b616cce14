"""Projection of dense or sparse rows onto axes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fx.linalg.matmul import multiply_matrices
from fx.linalg.moments import Moments
from fx.runtime.arrays import Matrix, as_float, get_compute_dtype, get_dtype, to_sparse_tensor


def is_near_origin(moments: Moments) -> bool:
    """Return whether centering after a matrix product loses at most one significant digit."""
    return bool((moments.mean.square() <= 25 * moments.variance).all())


def compute_offset(moments: Moments, axes: Tensor, mean: Tensor) -> Tensor | None:
    """Return the bias −mean·axesᵀ if it can replace centering without loss, and None otherwise."""
    return -(axes @ mean) if is_near_origin(moments) else None


def project_rows(
    x: Matrix, mean: Tensor | None, axes: Tensor, offset: Tensor | None = None
) -> Tensor:
    """Return (x − mean)·axesᵀ in the precision of `x`, shape (rows, axes). Rows are flattened."""
    if isinstance(x, Tensor) and x.layout == torch.strided:
        x = as_float(x if x.ndim <= 2 else x.flatten(1))
        if offset is not None:
            return F.linear(x, axes.to(x.dtype), offset.to(x.dtype))
        return F.linear(x if mean is None else x - mean.to(x.dtype), axes.to(x.dtype))
    if not isinstance(x, Tensor):
        x = to_sparse_tensor(x, axes.device)
    # Centering afterward keeps x sparse, and float64 compensates for the cancellation.
    features = x.double() @ axes.T
    return (features if mean is None else features - axes @ mean).to(get_compute_dtype(x.dtype))


def reconstruct_rows(mean: Tensor | None, axes: Tensor, features: Tensor) -> Tensor:
    """Return features·axes + mean in the precision of `features`, without gradients."""
    features = as_float(features)
    axes = axes.to(features.dtype)
    if mean is not None:  # Appending the mean as an axis saves a pass over the result.
        features, axes = F.pad(features, (0, 1), value=1), torch.cat([axes, mean.to(axes)[None]])
    return multiply_matrices(features, axes)


def compute_row_errors(mean: Tensor, scale: Tensor, axes: Tensor, x: Matrix) -> Tensor:
    """Return each row's squared distance from the span of orthonormal `axes`, after scaling."""
    if isinstance(x, Tensor):
        x = as_float(x)
        deviations, axes = (x - mean.to(x.dtype)) / scale.to(x.dtype), axes.to(x.dtype)
        return deviations.sub_(F.linear(F.linear(deviations, axes), axes.T)).square_().sum(dim=1)
    dtype, x = get_compute_dtype(get_dtype(x)), x.astype("float64")
    weights = scale[None] ** -2
    sq_norms = project_rows(x.power(2), None, weights) - 2 * project_rows(x, None, weights * mean)
    sq_scores = project_rows(x, mean, axes / scale).square().sum(dim=1)
    return (sq_norms[:, 0] + (weights * mean**2).sum() - sq_scores).clamp(min=0).to(dtype)

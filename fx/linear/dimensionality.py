"""Rules that choose the number of principal components from the eigenvalues of the covariance."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from fx.exceptions import FxError

MAX_RANK = 4096
"""The rules need every eigenvalue, and parallel analysis needs them for many random matrices."""

_SIMULATION_FLOPS = 1 << 32
_MIN_SIMULATIONS, _MAX_SIMULATIONS = 20, 200
_QUANTILE = 0.95


def check_rule(rule: str, row_count: float, column_count: int) -> None:
    """Raise if `rule` does not apply to data of this shape."""
    shape = f"n_samples={row_count:,.0f} and n_features={column_count:,}"
    if min(row_count, column_count) > MAX_RANK:
        raise FxError(f"n_components={rule!r} is limited to a rank of {MAX_RANK:,}; got {shape}")
    if rule == "mle" and row_count < column_count:
        message = f"n_components='mle' needs n_samples >= n_features; got {shape}"
        raise FxError(f"{message}. Use n_components='parallel'")


def select_by_evidence(eigvals: Tensor, row_count: float) -> int:
    """Return the rank that maximizes Minka's (2000) Laplace approximation of the evidence.

    Null directions are ignored: constant columns and indicators would make any noise look large.
    """
    eigvals = eigvals[eigvals > 0]
    if (size := len(eigvals)) < 3:
        return 1
    ranks = torch.arange(1, size, dtype=eigvals.dtype, device=eigvals.device)
    noise = eigvals.flip(0).cumsum(0).flip(0)[1:] / (size - ranks)
    log_eigvals, halves = eigvals.log(), (size - ranks + 1) / 2
    log_prior = (halves.lgamma() - halves * math.log(math.pi) - math.log(2)).cumsum(0)
    log_likelihood = -row_count / 2 * (log_eigvals.cumsum(0)[:-1] + (size - ranks) * noise.log())

    def log_gap(larger: Tensor, smaller: Tensor) -> Tensor:
        return (larger - smaller).maximum(1e-15 * larger).log()

    # The Hessian has a factor for each pair i < j whose component i is kept.
    gaps = log_gap(eigvals[:, None], eigvals).triu(1)
    inverse_gaps = (gaps - log_eigvals[:, None] - log_eigvals).triu(1)
    noise_gaps = log_gap(1 / noise, 1 / eigvals[:-1, None]).triu().sum(dim=0) * (size - ranks)
    pair_counts = size * ranks - ranks * (ranks + 1) / 2
    log_hessian = (gaps.sum(dim=1) + inverse_gaps.sum(dim=0)).cumsum(0)[:-1] + noise_gaps
    log_volume = (pair_counts + ranks) / 2 * math.log(2 * math.pi / row_count) - log_hessian / 2
    return int((log_prior + log_likelihood + log_volume).argmax()) + 1


def select_by_parallel_analysis(eigvals: Tensor, variances: Tensor, row_count: float) -> int:
    """Count the leading `eigvals` above the 95th percentile of those of uncorrelated columns.

    The simulated columns are normal and have these sample `variances` (Horn, 1965).
    """
    deviations, rng = variances[variances > 0].sqrt(), np.random.default_rng(0)
    degrees_of_freedom = max(row_count - 1, 1)
    if (rank := min(int(degrees_of_freedom), len(deviations), len(eigvals))) < 2:
        return 1

    def simulate_eigenvalues() -> Tensor:
        # Bartlett's decomposition of a Wishart matrix, whose size does not grow with the rows.
        factor = np.triu(rng.standard_normal((rank, len(deviations))))
        np.fill_diagonal(factor, rng.chisquare(degrees_of_freedom - np.arange(rank)) ** 0.5)
        root = torch.from_numpy(factor / np.linalg.norm(factor, axis=0)).to(eigvals) * deviations
        return torch.linalg.eigvalsh(root @ root.T).flip(0)

    affordable_count = _SIMULATION_FLOPS // (rank**2 * len(deviations))
    simulation_count = min(max(affordable_count, _MIN_SIMULATIONS), _MAX_SIMULATIONS)
    null_eigvals = torch.stack([simulate_eigenvalues() for _ in range(simulation_count)])
    is_above = eigvals[:rank] > null_eigvals.quantile(_QUANTILE, dim=0)
    if not (component_count := int(is_above.cumprod(0).sum())):
        message = "n_components='parallel' found no component above the noise level, and keeps one"
        warnings.warn(message, stacklevel=1)
    return max(component_count, 1)

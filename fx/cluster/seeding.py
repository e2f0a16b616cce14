"""Greedy k-means++ (Arthur and Vassilvitskii, 2007), with several centers per matrix product."""

import math

import numpy as np
import torch
from torch import Tensor

from fx.linalg.matmul import multiply_matrices
from fx.neighbors.lloyd import WeightedRows
from fx.runtime.memory import get_chunk_size


def draw_indices(weights: Tensor, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` indices with replacement, in proportion to `weights`, equally on any device."""
    bounds = weights.cpu().numpy().cumsum()
    thresholds = np.sort(rng.random(count)) * bounds[-1]  # Sorted keys are searched faster.
    return rng.permutation(bounds.searchsorted(thresholds, "right").clip(max=len(bounds) - 1))


def seed_centers(
    rows: WeightedRows, center_count: int, rng: np.random.Generator, *, is_greedy: bool = True
) -> Tensor:
    """Return `center_count` rows, drawn in proportion to their squared distance from earlier ones.

    With `is_greedy`, each is the one of several draws that decreases the inertia most.
    """
    x, weights = rows.x - rows.x.mean(dim=0), rows.weights
    sq_norms, gain_weights = x.square().sum(dim=1), (weights / weights.max()).to(x.dtype)
    trial_count = 2 + int(math.log(center_count)) if is_greedy else 1
    max_group_size = max(1, 2 * get_chunk_size(trial_count * len(x), x.device))

    def compute_sq_distances(indices: Tensor) -> Tensor:
        products = multiply_matrices(x[indices].mul_(-2), x.T)
        return products.add_(sq_norms).add_(sq_norms[indices, None]).clamp_(min=0)

    def draw_rows(probabilities: Tensor, count: int) -> Tensor:
        return torch.from_numpy(draw_indices(probabilities, count, rng)).to(x.device)

    groups = [draw_rows(weights, 1)]
    min_distances, seed_count = compute_sq_distances(groups[0])[0], 1
    while seed_count < center_count:
        size = max(1, min(seed_count // 4, (center_count - seed_count) // 4, max_group_size))
        indices = draw_rows(min_distances * weights, size * trial_count)
        distances = compute_sq_distances(indices)
        torch.minimum(distances, min_distances, out=distances)
        best_trials = (distances @ gain_weights).view(size, trial_count).argmin(dim=1)
        best_trials += torch.arange(0, len(indices), trial_count, device=x.device)
        indices, distances = indices[best_trials], distances[best_trials]
        if size > 1:
            # A draw ignored the group's earlier centers. Rejection sampling corrects for them.
            thresholds = torch.from_numpy(rng.uniform(0.1, 1, size)).to(x) * min_distances[indices]
            is_accepted = ~(distances[:, indices] < thresholds).triu(1).any(dim=0)
            indices, distances = indices[is_accepted], distances[is_accepted]
        groups.append(indices)
        min_distances, seed_count = distances.amin(dim=0), seed_count + len(indices)
    return rows.x[torch.cat(groups)]

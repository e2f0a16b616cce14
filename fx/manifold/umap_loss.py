"""The terms of UMAP's loss, which the torch, Numba and Triton implementations share."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import curve_fit
from torch import Tensor

N_NEGATIVES = 16  # negative samples per point and step
FORCE_CLIP = 4.0
EPS = 1e-3  # added to squared distances in denominators


class Curve(NamedTuple):
    """The low-dimensional similarity 1 / (1 + a·d²ᵇ) at distance d."""

    a: float
    b: float

    @classmethod
    def from_min_dist(cls, min_dist: float) -> "Curve":
        """Fit `a` and `b` to a similarity of 1 up to `min_dist` and exponential decay beyond."""
        d = np.linspace(0, 3, 300)
        target = np.exp(-np.maximum(d - min_dist, 0))
        return cls(*curve_fit(lambda d, a, b: 1 / (1 + a * d ** (2 * b)), d, target)[0].tolist())

    def compute_attraction(self, sq_distances: Tensor) -> Tensor:
        """Return the gradient of −log(similarity), as a coefficient of yᵢ − yⱼ."""
        power = sq_distances.pow(self.b).mul_(self.a)
        return power.mul(2 * self.b).div_(power.add_(1).mul_(sq_distances + 1e-12))

    def compute_repulsion(self, sq_distances: Tensor) -> Tensor:
        """Return the gradient of log(1 − similarity), as a coefficient of yᵢ − yⱼ."""
        power = sq_distances.pow(self.b).mul_(self.a).add_(1)
        return power.mul_(sq_distances + EPS).reciprocal_().mul_(2 * self.b)

"""Ridge regression whose leave-one-out predictions need no refitting."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F

from fx.core.parameters import Device
from fx.linalg.matmul import compute_gram, multiply_matrices
from fx.linear.pca import PCA
from fx.runtime.arrays import to_tensor
from fx.runtime.parallel import limit_intra_op_threads

_MAX_COLUMNS, _MAX_COMPONENTS = 512, 256  # Wider data is reduced to principal components.
_MAX_SERIAL_FLOPS = 1 << 32
_PENALTY = 1 / 200  # as a fraction of the total scatter


@dataclass(frozen=True)
class RidgeBasis:
    """A `basis` in which the fitted values of any targets y are `basis[rows] @ basis[rows].T @ y`.

    The basis has a row for each row of the data, and `rows` are those that the model is fitted on.
    """

    basis: np.ndarray
    rows: np.ndarray

    @classmethod
    def from_features(cls, x: np.ndarray, rows: np.ndarray, device: Device) -> "RidgeBasis":
        """Fit on `x[rows]`, where `rows` are distinct indices in ascending order."""
        fit_rows = slice(None) if len(rows) == len(x) else rows
        if x.shape[1] > _MAX_COLUMNS:
            if ((x_fit := x[fit_rows]) == x_fit[0]).all():
                return cls(np.full((len(x), 1), len(rows) ** -0.5, np.float32), rows)
            x = PCA(min(_MAX_COMPONENTS, len(rows) - 1), device=device).fit(x_fit).transform(x)
        with limit_intra_op_threads(x.size * x.shape[1] <= _MAX_SERIAL_FLOPS):
            basis = _whiten_rows(to_tensor(x), fit_rows)
            return cls(F.pad(basis, (0, 1), value=len(rows) ** -0.5).numpy(), rows)

    @cached_property
    def leverage(self) -> np.ndarray:
        """The weight of each row's own target in its prediction: 0 outside `rows`."""
        leverage = np.zeros(len(self.basis), np.float32)
        leverage[self.rows] = np.vecdot(self.basis, self.basis)[self.rows]
        return leverage

    def remove_own_target(
        self, indices: np.ndarray, predictions: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        """Convert the `predictions` for the rows at `indices` to leave-one-out predictions."""
        leverage = self.leverage[indices, None]
        return (predictions - leverage * targets) / (1 - leverage).clip(1e-6)


def _whiten_rows(x: torch.Tensor, fit_rows: slice | np.ndarray) -> torch.Tensor:
    """Center `x`, and divide it by the Cholesky factor of the penalized scatter of `fit_rows`."""
    z = x - x[fit_rows][0]  # The shift makes the mean of a constant column exact.
    z -= z[fit_rows].mean(dim=0)
    # At unit scale float32 suffices, because the penalty bounds the condition number.
    z = z.div_(float(max(z.max(), -z.min())) or 1).float()
    scatter = compute_gram(z[fit_rows])
    scatter.diagonal().add_(_PENALTY * float(scatter.diagonal().sum()) or 1)
    factor, identity = torch.linalg.cholesky(scatter), torch.eye(len(scatter), device=z.device)
    return multiply_matrices(z, torch.linalg.solve_triangular(factor, identity, upper=False).T)

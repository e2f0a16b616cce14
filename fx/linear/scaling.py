"""The scaling of a table's features under which its rows are compared."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor

from fx.core.accumulation import accumulate_moments
from fx.core.matrix_extractor import MatrixExtractor
from fx.core.parameters import Device
from fx.core.source import Source
from fx.linalg.moments import Moments
from fx.runtime.arrays import as_float


class TableScaler(MatrixExtractor):
    """Center all columns, and standardize those that are not indicators of only 0 and 1.

    A standardized indicator of a rare category would outweigh all other columns in a distance.
    Maps, search and inspection apply this step to a table, after its `TablePreparation`.

    Args:
        device: Where to fit: auto, cpu or cuda.

    Examples:
        >>> fx.TableScaler().fit_transform([[10.0, 0], [20, 0], [30, 1]]).round(2).tolist()
        [[-1.0, -0.33], [0.0, -0.33], [1.0, 0.67]]
    """

    _mean: Tensor
    _scale: Tensor

    def __init__(self, *, device: Device = "auto") -> None:
        super().__init__()
        self.device = device

    def forward(self, x: Tensor) -> Tensor:
        self.ensure_ready()
        x = as_float(x.flatten(1))
        return (x - self._mean.to(x.dtype)) / self._scale.to(x.dtype)

    def _fit(self, source: Source) -> None:
        to_matrix = partial(self._validate_batch, check_finite=False)
        moments = accumulate_moments(
            source, to_matrix, self._layout, self.device_, use_labels=False, scatter_dtype=None
        )
        self._set_buffers(mean=moments.mean, scale=compute_table_scale(moments))

    def _get_output_names(self, input_features: Collection[str] | None) -> list[str]:
        return self._get_input_names(input_features)


def compute_table_scale(moments: Moments) -> Tensor:
    """Return each column's standard deviation, or 1 for an indicator or a constant column."""
    # Values from 0 to 1 reach the variance mean · (1 − mean) only if each of them is 0 or 1.
    max_squares = moments.count * moments.mean * (1 - moments.mean)
    has_max_variance = moments.squares.sum(dim=0) >= 0.999 * max_squares
    is_indicator = (moments.low == 0) & (moments.high == 1) & has_max_variance
    return torch.where(is_indicator | (moments.low == moments.high), 1, moments.scale)

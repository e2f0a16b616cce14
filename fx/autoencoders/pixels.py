"""Pixel scales of inputs and outputs: 0 to 255 for integers, and 0 to 1 for floats."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fx.exceptions import FxError
from fx.linalg.moments import Moments

MAX_RANGE_FACTOR = 4
"""The limit as a multiple of `data_range`. Noisy inputs stay below it, and 0 to 255 exceeds it."""

_MAX_COUNT_VALUE = 16
"""uint8 data that never exceeds this holds indicators, ratings or counts, not pixels."""


@dataclass(frozen=True)
class PixelScale:
    """The scale of the training rows. A tensor's dtype determines its scale, never its values.

    `data_range` is the white level in training units. If not `is_convertible`, the rows were small
    integers, which have the same meaning in any dtype.
    """

    data_range: float
    is_convertible: bool
    is_image: bool

    @classmethod
    def from_range(
        cls, data_range: float, max_value: float, is_binary: bool, is_image: bool
    ) -> "PixelScale":
        is_convertible = not is_binary and (data_range == 1 or max_value > _MAX_COUNT_VALUE)
        return cls(data_range, is_convertible, is_image)

    @property
    def float_unit(self) -> float:
        """The value of a float 1.0 in training units."""
        return self.data_range if self.is_convertible else 1.0

    def to_training_units(self, x: Tensor) -> Tensor:
        if x.dtype == torch.uint8:
            return x / 255 if self.is_convertible and self.data_range == 1 else x
        return x * self.float_unit if x.is_floating_point() and self.float_unit != 1 else x

    def check_range(self, x: Tensor) -> Tensor:
        """Return `x`, or raise FxError if a row is far outside the expected range.

        A compiled, exported or captured graph cannot raise, so there such a row becomes NaN.
        """
        if x.dtype == torch.uint8 and (self.is_convertible or self.data_range == 255):
            return x
        x, unit = x.flatten(1), self.float_unit if x.is_floating_point() else 1
        is_invalid = x.amax(dim=1) > MAX_RANGE_FACTOR * self.data_range / unit
        if self.data_range == 1 and not self.is_image:  # Non-image data may have such outliers.
            is_invalid &= (x.amax(dim=1) % 1 == 0) & (x.sum(dim=1) % 1 == 0)
        if torch.compiler.is_compiling() or (
            x.is_cuda and torch.cuda.is_current_stream_capturing()
        ):
            return torch.where(is_invalid[:, None], torch.nan, x)
        if not is_invalid.any():
            return x
        if self.is_convertible:
            expected = "pixels, as uint8 or as floats in 0 to 1"
        else:
            expected = f"values like those it was fitted on, in 0 to {self.data_range:g}"
        raise FxError(
            f"this model takes {expected}, but X reaches {float(x.detach()[is_invalid].max()):g}. "
            "If its pixels are in 0 to 255, divide them by 255"
        )


def is_binary(moments: Moments) -> bool:
    """Return whether all values are 0 or 1, the only values in [0, 1] that equal their square."""
    mean, variance = moments.mean, moments.squares.sum(dim=0) / moments.count
    is_in_range = moments.low.min() >= 0 and moments.high.max() <= 1
    return bool(is_in_range and (mean - mean.square() - variance).max() < 1e-12)

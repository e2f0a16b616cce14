"""Validation and conversion of the arguments that the plot functions share."""

from collections.abc import Sized

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from torch import Tensor

from fx.core.schema import TargetKind
from fx.exceptions import FxError
from fx.viz import image_utils
from fx.viz.points import Colors
from fx.viz.style import get_colors, to_xy


def check_length(name: str, values: Sized, point_count: int) -> None:
    if len(values) != point_count:
        raise FxError(f"there are {point_count} points, but {len(values)} {name}")


def encode_labels(labels: object, point_count: int, kind: TargetKind | None = None) -> Colors:
    if labels is None:
        return None
    check_length("labels", array := to_numpy(labels), point_count)
    return get_colors(array, kind)


def get_figure(ax: Axes) -> Figure:
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def to_numpy(values: object) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


def get_xy(points: ArrayLike) -> np.ndarray:
    return to_xy(to_numpy(points))


def require_images(rows: np.ndarray, value_range: tuple[float, float] | None = None) -> np.ndarray:
    images = image_utils.to_images(rows, rows.shape[1:], value_range)
    if images is None:
        raise FxError(f"rows of shape {rows.shape[1:]} are not images")
    return images

"""Drawing of colored points on matplotlib axes, with a legend or a colorbar."""

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from fx.formatting import truncate_text
from fx.viz.style import GRAY, ClassColors, ColorScale, apply_style, get_view_range

TEXT_OUTLINE = [withStroke(linewidth=3, foreground="white")]

type Colors = ClassColors | np.ndarray | None


def draw_points(ax: Axes, xy: np.ndarray, colors: Colors, n_background: int = 0) -> None:
    """Draw the points `xy`. The first `n_background` are tinted, and require class colors."""
    # Shuffle the draw order, so that the last class does not occlude the others.
    order = n_background + np.random.default_rng(0).permutation(len(xy) - n_background)
    (x, y), area = xy[order].T, _get_marker_size(len(order))
    style: dict[str, Any] = {"s": area, "linewidths": 0, "alpha": 0.8, "rasterized": len(xy) > 5000}
    if colors is None:
        ax.scatter(x, y, **style)
    elif isinstance(colors, np.ndarray):
        cmap = matplotlib.colormaps["viridis"].with_extremes(bad=GRAY)
        scale = ColorScale.from_values(colors)
        levels = scale.normalize_values(colors[order])
        collection = ax.scatter(x, y, c=levels, cmap=cmap, plotnonfinite=True, **style)
        colorbar = ax.figure.colorbar(collection, ax=ax, shrink=0.7)
        colorbar.set_ticks(scale.normalize_values(scale.stops).tolist(), labels=scale.tick_labels)
    else:
        rgba = to_rgba_array(colors.colors)[colors.codes]
        if n_background:
            draw_background(ax, xy[:n_background], 0.65 + 0.35 * rgba[:n_background])
            style |= {"linewidths": 0.5 * (area > 8), "edgecolors": "black", "alpha": 1}
        ax.scatter(x, y, c=rgba[order], **style)
        handles = [Line2D([], [], marker="o", ls="", color=color) for color in colors.colors]
        labels = colors.legend_labels
        ax.legend(handles, labels, loc="center left", bbox_to_anchor=(1, 0.5), handletextpad=0)


def draw_background(ax: Axes, xy: np.ndarray, color: np.ndarray | str) -> None:
    ax.scatter(xy[:, 0], xy[:, 1], _get_marker_size(len(xy)), color, lw=0, rasterized=True)


def annotate_classes(ax: Axes, xy: np.ndarray, classes: ClassColors) -> None:
    """Label each class at its median, so that classes are distinguishable without color."""
    masks = (classes.codes == code for code in range(len(classes.names)))
    centers = np.array([np.median(xy[mask], axis=0) for mask in masks])
    overlap_mask = (np.abs(centers[:, None] - centers) <= 0.05 * np.ptp(xy, axis=0)).all(axis=2)
    for (x, y), name, n_overlaps in zip(centers, classes.names, overlap_mask.sum(1), strict=True):
        if n_overlaps == 1:
            label = truncate_text(name, 16)
            ax.text(x, y, label, ha="center", va="center", weight="bold", path_effects=TEXT_OUTLINE)


def clip_distant_points(xy: np.ndarray) -> np.ndarray:
    """Return `xy`, with the points beyond `get_view_range` moved to just outside that range."""
    ranges = np.array([get_view_range(values) for values in xy.T])
    low, high = (ranges + np.ptp(ranges, axis=1, keepdims=True) * [-0.08, 0.08]).T
    return xy.clip(low, high)


@apply_style
def annotate_clusters(figure: Figure, xy: np.ndarray, names: Sequence[str]) -> None:
    """Write each of `names` next to its position in `xy`, unless it overlaps or repeats a text."""
    ax = figure.axes[0]
    figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
    boxes = [text.get_window_extent() for text in ax.texts]
    class_names = {text.get_text() for text in ax.texts}
    style: dict[str, Any] = {"ha": "center", "va": "center", "size": 8, "in_layout": False}
    style["path_effects"] = TEXT_OUTLINE
    for (x, y), name in zip(xy, names, strict=True):
        if name in class_names:
            continue
        label = textwrap.fill(truncate_text(name, 60), 22)
        text = ax.annotate(label, (x, y), (0, 0), textcoords="offset points", **style)
        for offset in (10, -10, 24, -24):
            text.set_y(offset)
            if not (box := text.get_window_extent()).count_overlaps(boxes):
                boxes.append(box)
                break
        else:
            text.remove()


def _get_marker_size(point_count: int) -> float:
    return float(np.clip(40_000 / point_count, 1, 24))

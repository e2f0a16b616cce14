"""Plots of a linear method's components, for images, tables and spectra."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike
from sklearn.pipeline import Pipeline

from fx.core.source import Source
from fx.exceptions import FxError
from fx.formatting import truncate_text
from fx.typing import DataLike
from fx.viz.image_utils import to_images
from fx.viz.plot_inputs import encode_labels, get_figure, get_xy, require_images, to_numpy
from fx.viz.points import TEXT_OUTLINE, draw_points
from fx.viz.style import GRAY, PALETTE, NotebookFigure, apply_style

if TYPE_CHECKING:
    import fx

type _LinearModel = fx.PCA | fx.LDA | Pipeline

_MAX_BAR_COUNT = 30  # A longer series of numbered columns is a spectrum.
_NUMBER_PATTERN = re.compile(r"\d+(?:[.,]\d+)?")


@apply_style
def scree(pca: _LinearModel) -> Figure:
    """Plot per-component and cumulative explained variance, with the 90% and 95% thresholds."""
    ratios = _split_model(pca)[1].explained_variance_ratio_
    # A spectrum's hundreds of negligible components would squeeze the others against the axis.
    ratios = ratios[: max(int(np.searchsorted(ratios.cumsum(), 0.999)) + 1, 20)]
    ranks, cumsum = np.arange(1, len(ratios) + 1), ratios.cumsum()
    ax = NotebookFigure((7, 4.2)).subplots()
    bar_width = 0.8 if len(ratios) < 60 else 1
    ax.bar(ranks, ratios, width=bar_width, color=PALETTE[4], label="individual")
    ax.plot(ranks, cumsum, marker="o" if len(ratios) < 30 else None, label="cumulative")
    for level, alignment in ((0.90, "top"), (0.95, "bottom")):
        ax.axhline(level, color=GRAY, linestyle="--", linewidth=1, zorder=0)
        rank = int(np.searchsorted(cumsum, level - 1e-12)) + 1
        label = f"{level:.0%}: " + (f"{rank}" if rank <= len(ratios) else f"over {len(ratios)}")
        transform = ax.get_yaxis_transform()
        ax.text(1.01, level, label, transform=transform, va=alignment, color=PALETTE[5])
        if rank <= len(ratios):
            ax.vlines(rank, 0, cumsum[rank - 1], color=PALETTE[5], linestyle=":")
    ax.set(xlabel="Components", ylabel="Explained variance ratio", ylim=(0, 1.03))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="center right")
    return get_figure(ax)


@apply_style
def biplot(
    pca: "fx.PCA | Pipeline",
    X: DataLike,
    labels: ArrayLike | None = None,
    *,
    axes: tuple[int, int] = (1, 2),
    arrows: int = 10,
) -> Figure:
    """Plot `X` on the two components `axes`, numbered from 1, and the `arrows` largest loadings.

    A spectrum has arrows only at its peaks. `labels` default to the target from `fx.read`.
    """
    model, step, names = _split_model(pca, "loadings_")
    numbers = range(1, step.n_components_ + 1)
    if np.shape(axes) != (2,) or axes[0] == axes[1] or not all(a in numbers for a in axes):
        raise FxError(
            f"a biplot needs a PCA with at least two components, and axes should be two of 1 to "
            f"{step.n_components_}; got {axes!r}"
        )
    if labels is None and isinstance(X, Source):
        labels = (X := X.materialize()).collect().labels
    indices = [int(axis) - 1 for axis in axes]
    xy, ax = get_xy(to_numpy(model.transform(X))[:, indices]), NotebookFigure((7.5, 6)).subplots()
    draw_points(ax, xy, encode_labels(labels, len(xy)))
    loadings = step.loadings_.iloc[:, indices].set_axis(names)
    norms = (loadings**2).sum(axis=1)
    if _parse_spectral_axis(names) is not None:
        norms = norms[norms == norms.rolling(len(norms) // 10, 1, center=True).max()]
    if arrows:
        _draw_arrows(ax, loadings.loc[norms.nlargest(arrows).index], xy)
    x_label, y_label = (_format_title(step, index) for index in indices)
    ax.set(xlabel=x_label, ylabel=y_label)
    return get_figure(ax)


@apply_style
def components(
    model: _LinearModel,
    shape: Sequence[int] | None = None,
    *,
    n: int | None = None,
    kind: Literal["image", "table", "spectrum"] | None = None,
) -> Figure:
    """Plot the first `n` PCA or LDA components: by default 16 images, or 4 bar charts or curves.

    `kind` is inferred from the input's shape and column names. `shape` is that of an image.
    """
    _, step, names = _split_model(model)
    positions = _parse_spectral_axis(names)
    image_shape = tuple(shape or step.schema_.shape)
    if kind is None:
        is_index = positions is not None and positions[0] <= 1 and (np.diff(positions) == 1).all()
        is_image = to_images(step.components_[:1], image_shape) is not None
        is_pixel_grid = len({_NUMBER_PATTERN.sub("", name) for name in names}) == 1
        if shape or (is_image and is_pixel_grid and (is_index or positions is None)):
            kind = "image"
        else:
            kind = "table" if positions is None else "spectrum"
    if kind not in ("image", "table", "spectrum"):
        raise FxError(f"kind should be image, table or spectrum; got {kind!r}")
    if n is not None and n < 1:
        raise FxError(f"n should be at least 1; got {n}")
    axes = step.components_[: n or (16 if kind == "image" else 4)]
    if kind == "image":
        return _plot_images(axes, image_shape, step.get_feature_names_out())
    titles = [_format_title(step, index) for index in range(len(axes))]
    if kind == "table":
        return _plot_bars(axes, names, titles)
    return _plot_curves(axes, np.arange(len(names)) if positions is None else positions, titles)


def _split_model(model: Any, attribute: str = "components_") -> tuple[Any, Any, list[str]]:
    """Return `model` up to its last step with `attribute`, that step, and its input's names."""
    steps = [step for _, step in model.steps] if isinstance(model, Pipeline) else [model]
    indices = [index for index, step in enumerate(steps) if hasattr(type(step), attribute)]
    if not indices:
        raise FxError(f"this plot needs a PCA or a model with one; got {type(steps[-1]).__name__}")
    step = steps[index := indices[-1]]
    step.ensure_ready()
    names = getattr(step, "feature_names_in_", None)
    if names is None and index:
        names = model[:index].get_feature_names_out()
    names = [f"x{i}" for i in range(step.n_features_in_)] if names is None else list(names)
    return model[: index + 1] if index else step, step, names


def _parse_spectral_axis(names: list[str]) -> np.ndarray | None:
    """Return the numbers in `names` such as "950 nm", if they are a long monotonic series."""
    numbers = [_NUMBER_PATTERN.findall(name) for name in names]
    templates = {_NUMBER_PATTERN.sub("0", name) for name in names}
    if len(names) <= _MAX_BAR_COUNT or len(templates) > 1 or len(numbers[0]) != 1:
        return None
    positions = np.array([float(number.replace(",", ".")) for [number] in numbers])
    return positions if len(set(np.sign(np.diff(positions)))) == 1 else None


def _format_title(step: "fx.PCA | fx.LDA", index: int) -> str:
    return f"Component {index + 1} ({step.explained_variance_ratio_[index]:.1%})"


def _draw_arrows(ax: Axes, loadings: pd.DataFrame, xy: np.ndarray) -> None:
    """Draw labeled arrows for `loadings`, scaled to the extent of the points `xy`."""
    endpoints = loadings.to_numpy() * 0.8 * np.abs(xy).max() / (loadings.abs().max(axis=None) or 1)
    ax.update_datalim(endpoints * 1.3)
    spacing = 0.04 * np.ptp(np.r_[xy[:, 1], endpoints[:, 1] * 1.3])
    last_y = {"left": -np.inf, "right": -np.inf}
    annotations = zip(endpoints.tolist(), loadings.index, strict=True)
    for (x, y), name in sorted(annotations, key=lambda item: item[0][1]):
        ax.annotate("", (x, y), (0, 0), arrowprops={"arrowstyle": "->", "color": "black"})
        align = "left" if x > 0 else "right"
        last_y[align] = max(y, last_y[align] + spacing)  # shift labels up to avoid overlap
        label = f" {truncate_text(name)} "
        ax.text(x, last_y[align], label, ha=align, va="center", path_effects=TEXT_OUTLINE)
    ax.autoscale_view()


def _plot_images(axes: np.ndarray, shape: tuple[int, ...], titles: np.ndarray) -> Figure:
    if math.prod(shape) != axes.shape[1]:
        raise FxError(f"shape={shape} does not hold the {axes.shape[1]} values of a component")
    axes = axes / np.maximum(np.abs(axes).max(axis=1, keepdims=True), 1e-30)
    tiles = require_images(axes.reshape(len(axes), *shape), (-1, 1))
    n_cols = min(len(tiles), 8)
    n_rows = math.ceil(len(tiles) / n_cols)
    figure = NotebookFigure((1.2 * n_cols, 1.4 * n_rows))
    for index, (tile, title) in enumerate(zip(tiles, titles, strict=False)):
        ax = figure.add_subplot(n_rows, n_cols, index + 1, title=title)
        ax.imshow(tile, cmap="RdBu_r", vmin=0, vmax=255)
        ax.set_axis_off()
    return figure


def _plot_bars(axes: np.ndarray, names: list[str], titles: list[str]) -> Figure:
    """Plot a bar chart per component, of the columns that have the largest weight in any."""
    relative_weights = np.abs(axes) / np.maximum(np.abs(axes).max(axis=1, keepdims=True), 1e-30)
    indices = np.sort(np.argsort(-relative_weights.max(axis=0), kind="stable")[:_MAX_BAR_COUNT])
    n_cols = min(len(axes), 4)
    n_rows = math.ceil(len(axes) / n_cols)
    figure = NotebookFigure((1.8 + 2.1 * n_cols, (1.1 + 0.22 * len(indices)) * n_rows))
    panels = figure.subplots(n_rows, n_cols, sharex=True, sharey=True, squeeze=False).ravel()
    for ax, weights, title in zip(panels, axes[:, indices], titles, strict=False):
        ax.barh(range(len(indices)), weights, color=np.where(weights < 0, PALETTE[1], PALETTE[0]))
        ax.axvline(0, color=GRAY, linewidth=1)
        ax.set_title(title, fontsize=10)
    for ax in panels[len(axes) :]:
        ax.remove()
    panels[0].set_yticks(range(len(indices)), [truncate_text(names[i], 24) for i in indices])
    panels[0].set_ylim(len(indices) - 0.4, -0.6)
    suffix = f" of {len(indices)} out of {len(names):,} columns" * (len(indices) < len(names))
    figure.supxlabel(f"Weight{suffix}", fontsize=10)
    return figure


def _plot_curves(axes: np.ndarray, positions: np.ndarray, titles: list[str]) -> Figure:
    figure = NotebookFigure((8, 0.6 + 1.5 * len(axes)))
    panels = figure.subplots(len(axes), sharex=True, squeeze=False)[:, 0]
    for ax, weights, title in zip(panels, axes, titles, strict=True):
        ax.axhline(0, color=GRAY, linewidth=1)
        ax.plot(positions, weights)
        ax.set_title(title, loc="left", fontsize=10)
        ax.set(xlim=(positions[0], positions[-1]), ylabel="Weight")
    return figure

"""Plots of features and fitted models. All but `interactive` return a matplotlib figure."""

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from numpy.typing import ArrayLike
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform

from fx.core.schema import TargetKind
from fx.exceptions import FxError
from fx.formatting import truncate_text
from fx.runtime.arrays import as_indexable, get_column_names, take_rows
from fx.typing import DataLike
from fx.viz import image_utils
from fx.viz.component_plots import biplot, components, scree
from fx.viz.interactive import MapPage, get_thumbnail_size
from fx.viz.plot_inputs import (
    check_length,
    encode_labels,
    get_figure,
    get_xy,
    require_images,
    to_numpy,
)
from fx.viz.points import annotate_classes, draw_background, draw_points
from fx.viz.style import ClassColors, NotebookFigure, apply_style, to_xy

__all__ = [
    "beside_pca",
    "biplot",
    "components",
    "correlations",
    "interactive",
    "interpolation",
    "reconstructions",
    "samples",
    "scatter",
    "scree",
    "sweep",
    "thumbnails",
]

if TYPE_CHECKING:
    import fx

type _Autoencoder = fx.DenseAutoencoder | fx.ConvAutoencoder | fx.Autoencoder
type _Invertible = _Autoencoder | fx.PCA | fx.Model


@apply_style
def scatter(
    points: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    title: str = "",
    behind: ArrayLike | None = None,
    behind_labels: ArrayLike | None = None,
    kind: TargetKind | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Plot the first two columns of `points`, colored by class or by a continuous value.

    `behind` are faint background points, such as the fitted embedding, colored by `behind_labels`.
    `kind` is "classes" or "quantity" for numeric labels; by default, more than 20 distinct values
    are a quantity.
    """
    ax = ax or NotebookFigure((7.5, 6.5)).subplots()
    xy = get_xy(points)
    point_count = len(xy)
    colors = encode_labels(labels, point_count, kind)
    if behind is not None and (behind_labels is None or isinstance(colors, np.ndarray)):
        draw_background(ax, get_xy(behind), "#DDDDDD")
    elif behind is not None:
        xy = to_xy(np.r_[to_numpy(behind), to_numpy(points)])
        labels = np.full(point_count, None) if labels is None else to_numpy(labels)
        colors = ClassColors.from_labels(labels, to_numpy(behind_labels))
        check_length("labels", colors.codes, len(xy))
    draw_points(ax, xy, colors, len(xy) - point_count)
    if isinstance(colors, ClassColors) and len(colors.names) <= 12:
        annotate_classes(ax, xy, colors)
    ax.set(title=title, xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
    return get_figure(ax)


def interactive(
    points: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    columns: pd.DataFrame | Mapping[str, ArrayLike] | None = None,
    images: Any = None,
    title: str = "Map",
) -> MapPage:
    """Return a searchable page that displays in a notebook and saves to one HTML file.

    `columns` is a data frame or mapping of additional metadata. `images` is an array or paths.
    """
    xy = to_numpy(points)
    table = {} if labels is None else {"label": to_numpy(labels)}
    if columns is not None:
        table |= {str(name): to_numpy(column) for name, column in columns.items()}
    for name, values in (table | ({} if images is None else {"images": images})).items():
        check_length(f"rows in {name}", values, len(xy))
    if images is not None and isinstance(next(iter(images)), str | os.PathLike):
        images = image_utils.load_thumbnails(list(images), get_thumbnail_size(len(xy)))
    elif images is not None:
        images = require_images(to_numpy(images))
        images = image_utils.downsample_images(images, get_thumbnail_size(len(xy)))
    return MapPage(xy, table, images, title)


@apply_style
def thumbnails(points: ArrayLike, images: Any, *, across: int = 24) -> Figure:
    """Plot `images`, an array or paths, at `points` on a grid that is `across` cells wide."""
    xy = get_xy(points)
    check_length("images", images, len(xy))
    grid_xy = (xy - xy.min(axis=0)) / np.maximum(np.ptp(xy, axis=0), 1e-30) * (across - 1)
    # Show one image per grid cell: the one nearest its center.
    order = np.argsort(np.abs(grid_xy - grid_xy.round()).sum(axis=1))
    indices = order[np.unique(grid_xy.round()[order], axis=0, return_index=True)[1]]
    if isinstance(next(iter(images)), str | os.PathLike):
        tiles = image_utils.load_center_crops(np.asarray(images, object)[indices].tolist(), 64)
    else:
        tiles = require_images(to_numpy(images)[indices])
    ax = NotebookFigure((8, 8)).subplots()
    ax.set(xlim=(-0.6, across - 0.4), ylim=(-0.6, across - 0.4))
    ax.set_axis_off()
    zoom = 0.93 * 8 * 72 / across / max(tiles.shape[1:3])
    for position, tile in zip(grid_xy[indices].round(), tiles, strict=True):
        image = OffsetImage(np.broadcast_to(tile, (*tile.shape[:2], 3)), zoom=zoom)
        ax.add_artist(AnnotationBbox(image, tuple(position), frameon=False))
    return get_figure(ax)


@apply_style
def correlations(X: DataLike) -> Figure:
    """Plot the correlation matrix of `X`, with columns ordered by hierarchical clustering."""
    rows = as_indexable(X)
    frame = pd.DataFrame(to_numpy(rows), columns=get_column_names(rows)).astype(float)
    has_missing = frame.isna().any(axis=None)
    with np.errstate(invalid="ignore", divide="ignore"):
        pearson_r = frame.corr() if has_missing else np.corrcoef(frame, rowvar=False)
    matrix, order = np.nan_to_num(np.atleast_2d(pearson_r)), np.arange(frame.shape[1])
    if len(matrix) > 2:
        distances = squareform(np.clip(1 - np.abs(matrix), 0, 1), checks=False)
        order = leaves_list(linkage(distances, "average", optimal_ordering=len(matrix) <= 300))
    height = min(4.5 + 0.13 * len(matrix), 11)
    ax = NotebookFigure((height + 1, height), layout="compressed").subplots()
    image = ax.imshow(matrix[np.ix_(order, order)], cmap="RdBu_r", vmin=-1, vmax=1)
    names = [truncate_text(name, 24) for name in frame.columns[order]] if len(order) <= 60 else []
    ax.set_xticks(range(len(names)), names, rotation=90, fontsize=8)
    ax.set_yticks(range(len(names)), names, fontsize=8)
    get_figure(ax).colorbar(image, ax=ax, shrink=0.7, label="Correlation")
    return get_figure(ax)


@apply_style
def reconstructions(model: _Invertible, X: DataLike, *, n: int = 10) -> Figure:
    """Plot the first `n` images of `X` above their reconstructions."""
    rows = take_rows(as_indexable(X), slice(n))
    outputs = to_numpy(model.inverse_transform(model.transform(rows)))
    originals = to_numpy(rows).reshape(outputs.shape)
    if originals.dtype == np.uint8 and getattr(model, "takes_pixels_", False):
        originals = originals / 255
    value_range = (originals.min(), originals.max())
    tiles = require_images(np.concatenate([originals, outputs]), value_range)
    ax = NotebookFigure((0.9 * len(rows) + 1.4, 2.1)).subplots()
    ax.imshow(image_utils.tile_images(tiles, len(rows), padding=1), cmap="gray", vmin=0, vmax=255)
    ax.set_yticks(tiles.shape[1] * np.array([0.5, 1.5]), ["Original", "Reconstructed"])
    ax.set_xticks([])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return get_figure(ax)


@apply_style
def interpolation(
    model: _Invertible, first: ArrayLike, last: ArrayLike, *, steps: int = 10
) -> Figure:
    """Plot images decoded along the line between the features of `first` and `last`."""
    if steps < 2:
        raise FxError(f"steps should be at least 2; got {steps}")
    endpoints = to_numpy(model.transform(np.stack([to_numpy(first), to_numpy(last)])))
    outputs = to_numpy(model.inverse_transform(np.linspace(endpoints[0], endpoints[1], steps)))
    return _plot_image_grid(model, outputs, steps)


@apply_style
def samples(model: _Autoencoder, n: int = 64, *, random_state: int | None = 0) -> Figure:
    """Plot a grid of `n` images sampled from a variational autoencoder."""
    images = to_numpy(model.sample(n, random_state=random_state))
    return _plot_image_grid(model, images, math.ceil(n**0.5))


@apply_style
def sweep(table: pd.DataFrame) -> Figure:
    """Plot the errors and scores in `table`, from `fx.sweep` or `fx train`'s sweep.csv."""
    panels = {"error": "Test error (lower is better)"}
    if "score" in table:
        panels["score"] = f"Test {table['measure'].iloc[0]}"
    figure, dimensions = NotebookFigure((5.5 * len(panels), 4)), table["n_components"]
    for ax, name in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        ax.plot(dimensions, table[name], "o-", label="Autoencoder")
        ax.plot(dimensions, table[f"pca_{name}"], "s--", label="PCA")
        ax.set(xscale="log", xlabel="Features", title=panels[name])
        ax.set_xticks(dimensions, dimensions.astype(str))
        ax.set_xticks([], minor=True)
        ax.set_ylim(bottom=0 if name == "error" else None)
        ax.legend()
    return figure


@apply_style
def beside_pca(autoencoder: _Autoencoder, X: DataLike, labels: ArrayLike | None = None) -> Figure:
    """Plot the 2D features of `autoencoder` and of PCA, with their reconstruction errors on `X`."""
    figure = NotebookFigure((12, 5.5))
    views = {"PCA": autoencoder.pca_features(X), "Autoencoder": autoencoder.transform(X)}
    for ax, (name, points) in zip(figure.subplots(1, 2), views.items(), strict=True):
        error = float(autoencoder.reconstruction_error(X, baseline=name == "PCA").mean())
        scatter(points, labels, title=f"{name}: error {error:.3g}", ax=ax)
    if legend := figure.axes[0].get_legend():
        legend.remove()
    return figure


def _plot_image_grid(model: object, images: np.ndarray, n_cols: int) -> Figure:
    has_unit_range = getattr(model, "takes_pixels_", False)
    tiles = require_images(images, (0, 1) if has_unit_range else None)
    grid = image_utils.tile_images(tiles, n_cols, padding=1)
    ax = NotebookFigure((0.8 * n_cols, 0.8 * n_cols * len(grid) / grid.shape[1])).subplots()
    ax.imshow(grid, cmap="gray", vmin=0, vmax=255)
    ax.set_axis_off()
    return get_figure(ax)

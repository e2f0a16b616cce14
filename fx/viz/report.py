"""HTML reports made of sections, and their charts."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fx.core.schema import TargetKind
from fx.formatting import truncate_text
from fx.viz.pages import render_page, to_data_url
from fx.viz.style import GRAY, PALETTE, ClassColors, apply_style, get_colors, render_figure, to_xy

_DPI = 110
_MAX_LEVELS = 7  # of a discrete axis
# The palettes are disjoint, so that no color denotes both a method and a class on one page.
_METHOD_COLORS = ("#332288", "#117733", "#882255", "#222222", "#997700", "#225555")
_CLASS_COLORS = (
    *("#E69F00", "#56B4E9", "#CC79A7", "#BBCC33", "#D55E00", "#44AA99", "#9988DD", "#DDCC77"),
    *("#EE99AA", "#0072B2", "#AA4499", "#88CCEE", "#CC6677", "#99DD99", "#FFAA66", "#6699CC"),
    *("#EE3377", "#33BBEE", "#CCBB44", "#BB88FF"),
)
_HIGHLIGHT_STYLE = {"markersize": 17, "markeredgewidth": 2, "color": "#D55E00", "fillstyle": "none"}


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    figure: Figure | None = None
    table: pd.DataFrame | None = None
    highlights: Collection[int] = ()  # indices of highlighted table rows
    command: str | None = None

    @cached_property
    def image(self) -> str | None:
        return None if self.figure is None else to_data_url(render_figure(self.figure))

    @cached_property
    def rows(self) -> list[dict[Hashable, str]]:
        records = [] if self.table is None else self.table.to_dict("records")
        return [{name: _format_cell(value) for name, value in row.items()} for row in records]


def _format_cell(value: object) -> str:
    return "" if pd.isna(value) else f"{value:.4g}" if isinstance(value, float) else str(value)


def render_report(
    title: str, summary: Sequence[str], sections: Sequence[Section], warnings: Sequence[str]
) -> str:
    """Return an HTML report. The first paragraph of `summary` is emphasized as the result."""
    context = {"title": title, "summary": summary, "sections": sections, "warnings": warnings}
    return render_page("report.html", **context)


@dataclass(frozen=True)
class Panel:
    """One subplot. Each of `lines` has per-fold scores, indexed by feature count.

    `baselines` are horizontal lines, and `highlight` is the recommended point.
    """

    title: str
    lines: Mapping[str, pd.Series]
    baselines: Mapping[str, float]
    highlight: tuple[float, float] | None = None


@apply_style
def plot_score_curves(panels: Sequence[Panel], xlabel: str, ylabel: str) -> Figure:
    """Plot mean scores and their range over folds. The y-axis includes the baseline, or zero."""
    figure = Figure((9, 4.2), dpi=_DPI)
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for ax, panel in zip(axes, panels, strict=True):
        styles = zip("os^Dv<>", _METHOD_COLORS, strict=False)
        for (name, scores), (marker, color) in zip(panel.lines.items(), styles, strict=False):
            stats = scores.groupby(level=0).agg(["mean", "min", "max"])
            ax.plot(stats.index, stats["mean"], marker=marker, label=name, color=color)
            ax.fill_between(stats.index, stats["min"], stats["max"], color=color, alpha=0.12, lw=0)
        for (name, level), style in zip(panel.baselines.items(), ("--", ":"), strict=False):
            ax.axhline(level, color="#555555", linestyle=style, label=name)
        if panel.highlight is not None:
            ax.plot(*panel.highlight, "o", label="recommended", **_HIGHLIGHT_STYLE)
        feature_counts = sorted({int(k) for scores in panel.lines.values() for k in scores.index})
        ticks = feature_counts[:1]
        for count in feature_counts:
            ticks += [count] * (count >= 1.25 * ticks[-1])
        ax.set(xlabel=xlabel, xscale="log", title=panel.title)
        ax.set_xticks(ticks, [str(k) for k in ticks])
        ax.minorticks_off()
    y_min, y_max = axes[0].get_ylim()
    min_baseline = min((level for p in panels for level in p.baselines.values()), default=0)
    bottom = max(min(y_min, min_baseline), min(min_baseline, 0) - 0.5)
    axes[0].set(ylabel=ylabel, ylim=(bottom, y_max + (y_max - y_min) / 20))
    pairs = (zip(*ax.get_legend_handles_labels(), strict=True) for ax in axes)
    handles = {name: handle for pair in pairs for handle, name in pair}
    figure.legend(handles.values(), handles, loc="outside right center", markerscale=0.8)
    return figure


@apply_style
def plot_gain_bars(
    gains: pd.Series, pair_gains: pd.Series, support_mask: pd.Series, label: str
) -> Figure:
    """Plot a bar per column, colored if selected, with a marker where its pair gain is larger."""
    figure, y = Figure((8, 1.4 + 0.22 * len(gains)), dpi=_DPI), np.arange(len(gains))
    ax = figure.subplots()
    ax.barh(y, gains.clip(lower=0), color=np.where(support_mask, PALETTE[0], GRAY))
    handles: dict[str, Artist] = {"kept": Patch(color=PALETTE[0]), "dropped": Patch(color=GRAY)}
    if (mask := (pair_gains > 1.2 * gains).to_numpy()).any():
        [handles["with another column"]] = ax.plot(pair_gains[mask], y[mask], "D", color=PALETTE[1])
    ax.set_yticks(y, [truncate_text(name) for name in gains.index])
    ax.set(xlabel=label, ylim=(len(gains) - 0.4, -0.6), xlim=(0, None))
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=3)
    return figure


@apply_style
def plot_projections(
    views: Mapping[str, pd.DataFrame], labels: np.ndarray | None, target: str, kind: TargetKind
) -> Figure:
    """Draw a scatter plot of the two columns, or the only column, of each of `views`."""
    n_cols = min(len(views), 3)
    n_rows = -(-len(views) // n_cols)
    figure = Figure((3 * n_cols + 1.2, 3 * n_rows), dpi=_DPI)
    colors = None if labels is None else get_colors(labels, kind, _CLASS_COLORS)
    style: dict[str, Any] = {"color": "#444444"} if colors is None else {"c": colors}
    title = truncate_text(target)
    if isinstance(colors, ClassColors):
        style = {"c": np.array(colors.colors)[colors.codes]}
        handles = [Patch(color=color) for color in colors.colors]
        figure.legend(handles, colors.legend_labels, loc="outside right center", title=title)
    for index, (name, view) in enumerate(views.items()):
        ax = figure.add_subplot(n_rows, n_cols, index + 1)
        ax.set(xticks=[], yticks=[])
        rng, axes = np.random.default_rng(0), (ax.xaxis, ax.yaxis)
        coordinates = [_map_to_axis(view[c], a, rng) for c, a in zip(view, axes, strict=False)]
        x, y = to_xy(np.column_stack(coordinates)).T
        collection = ax.scatter(x, y, s=np.clip(3000 / len(view), 3, 16), lw=0, alpha=0.8, **style)
        x_name, y_name = map(truncate_text, [*view.columns, "(random jitter)"][:2])
        ax.set(title=name, xlabel=x_name, ylabel=y_name)
        ax.spines[:].set_visible(True)
    if isinstance(colors, np.ndarray):
        figure.colorbar(collection, ax=figure.axes, shrink=0.7, label=title)
    return figure


def _map_to_axis(column: pd.Series, axis: Axis, rng: np.random.Generator) -> np.ndarray:
    """Return coordinates. Categories and a few distinct numbers get labeled, jittered strips."""
    is_category = column.dtype == "category"
    counts = column.value_counts(dropna=False).loc[lambda count: count > 0]
    if not is_category and len(counts) > _MAX_LEVELS:
        return column.to_numpy(float)
    levels = counts.index[: _MAX_LEVELS - (len(counts) > _MAX_LEVELS)]
    levels = pd.Index([*(levels if is_category else levels.sort_values())])
    texts = (level if is_category else f"{level:.3g}" for level in levels)
    labels = ["(missing)" if pd.isna(text) else truncate_text(text, 10) for text in texts]
    labels += ["(other)"] * (len(counts) > len(levels))
    is_crowded = axis is axis.axes.xaxis and sum(map(len, labels)) > 24
    axis.set_ticks(range(len(labels)), labels, rotation=90 * is_crowded, fontsize=8)
    codes = levels.get_indexer(pd.Index([*column])) % len(labels)
    return codes + rng.uniform(-0.3, 0.3, len(column))

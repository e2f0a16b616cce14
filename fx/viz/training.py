"""Charts of an autoencoder's results."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from fx.formatting import truncate_text
from fx.viz.style import PALETTE, apply_style, render_pixels

_MAX_ROWS, _MAX_COLUMNS = 2, 16
_MARKER_STYLES = {
    "Input": {"marker": "o", "color": "black", "fillstyle": "none", "markersize": 9},
    "Clean": {"marker": "s", "color": PALETTE[2], "fillstyle": "none", "markersize": 9},
    "Autoencoder": {"marker": "o", "color": PALETTE[0], "markersize": 5},
    "PCA": {"marker": "x", "color": PALETTE[1], "markersize": 6},
}


@apply_style
def plot_row_values(
    series: Mapping[str, np.ndarray], columns: Sequence[str], is_standardized: bool
) -> np.ndarray:
    """Plot the first columns of each of `series`, with one panel for each of the first rows."""
    n_rows = min(_MAX_ROWS, *map(len, series.values()))
    names = [truncate_text(name, 22) for name in columns[:_MAX_COLUMNS]]
    figure = Figure((4.6, 1.4 + 0.2 * len(names)), dpi=100)
    axes = figure.subplots(1, n_rows, sharex=True, sharey=True, squeeze=False)[0]
    for row_index, ax in enumerate(axes):
        for name, matrix in series.items():
            x = matrix[row_index, : len(names)]
            style = _MARKER_STYLES.get(name, {"marker": "o", "markersize": 5})
            ax.plot(x, range(len(names)), linestyle="", label=None if row_index else name, **style)
        ax.set_yticks(range(len(names)), names)
        ax.set(title=f"Row {row_index + 1}", ylim=(len(names) - 0.5, -0.5))
        ax.grid(axis="y", color="#EEEEEE")
    is_truncated = len(columns) > len(names)
    suffix = f",\nin the first {len(names)} of {len(columns):,} columns" if is_truncated else ""
    xlabel = "Standard deviations from the mean" if is_standardized else "Value"
    figure.supxlabel(xlabel + suffix, size=10)
    figure.legend(loc="outside upper center", ncols=len(series))
    return render_pixels(figure)

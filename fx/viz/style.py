"""The shared plot style, with a colorblind-safe palette."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from numpy.typing import ArrayLike
from PIL import Image

from fx.core.schema import TargetKind
from fx.exceptions import FxError
from fx.formatting import format_label, truncate_text
from fx.runtime.files import write_bytes

PALETTE = (
    *("#332288", "#E69F00", "#117733", "#CC6677", "#88CCEE"),
    *("#882255", "#44AA99", "#DDCC77", "#AA4499", "#222222"),
    *("#0072B2", "#D55E00", "#999933", "#661100", "#6699CC"),
    *("#EE99AA", "#225555", "#BBCC33", "#997700", "#9988DD"),
)
"""The first twelve are from Paul Tol's muted scheme and Okabe and Ito's."""
DARK_GRAY = "#888888"
GRAY = "#BBBBBB"
NO_LABEL, OTHER_LABEL = "(none)", "(other)"
_MIN_IQR_FRACTION = 0.12  # Below this ratio of interquartile range to range, use quantiles.
_MIN_TRIMMED_COUNT = 200  # Fewer points are legible at any scale.
_TAIL_FRACTION, _TAIL_MARGIN = 0.05, 0.3  # the margin is relative to the range between the tails
_MIN_TRIM_GAIN = 1.3

_RC_PARAMS: Any = {
    "text.parse_math": False,  # labels are literal text, including dollar signs
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=PALETTE),
    "image.cmap": "viridis",
    "legend.frameon": False,
    "font.size": 10,
    "figure.constrained_layout.use": True,
    "figure.dpi": 130,
}
apply_style = matplotlib.rc_context(_RC_PARAMS)  # a decorator that restores the previous rcParams


class NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        return render_figure(self)


@apply_style
def render_figure(figure: Figure, file_format: str = "png") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format)
    return buffer.getvalue()


def render_pixels(figure: Figure) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(render_figure(figure))).convert("RGB"))


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically, in the format given by the suffix of `path`."""
    write_bytes(path, render_figure(figure, path.suffix[1:].lower()))


def to_xy(points: np.ndarray) -> np.ndarray:
    """Return two coordinates per point. One-dimensional points get random vertical jitter."""
    if points.ndim != 2 or not points.size:
        raise FxError(f"points should have shape (rows, 2); got {points.shape}")
    jitter = np.random.default_rng(0).random((len(points), 1)) * np.ptp(points) / 4
    return np.hstack([points, jitter])[:, :2].astype(float)


def get_view_range(values: np.ndarray) -> tuple[float, float]:
    """Return the range of `values`, without a few distant ones that would shrink all others."""
    values = values[np.isfinite(values)]
    if len(values) >= _MIN_TRIMMED_COUNT:
        low, high = np.quantile(values, [_TAIL_FRACTION, 1 - _TAIL_FRACTION])
        margin = _TAIL_MARGIN * (high - low)
        central_values = values[(values >= low - margin) & (values <= high + margin)]
        if high > low and np.ptp(values) > _MIN_TRIM_GAIN * np.ptp(central_values):
            values = central_values
    return (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)


def _format_labels(labels: ArrayLike) -> np.ndarray:
    """Convert `labels` to strings, and missing values to None, to compare them across sources."""
    codes, uniques = pd.factorize(np.asarray(labels))
    return np.array([*map(format_label, uniques), None], object)[codes]


@dataclass(frozen=True)
class ClassColors:
    """Class codes, names and colors. Rare classes beyond the palette size share one color."""

    codes: np.ndarray
    names: list[str]
    colors: list[str]

    @classmethod
    def from_labels(
        cls, labels: ArrayLike, reference: ArrayLike | None = None, palette: Sequence[str] = PALETTE
    ) -> Self:
        """Encode `reference` followed by `labels`, which do not affect the reference's colors."""
        if reference is not None:
            labels = np.r_[_format_labels(reference), _format_labels(labels)]
        codes, uniques = pd.factorize(np.asarray(labels))
        label_texts = [format_label(label).strip() for label in uniques]
        class_counts = np.bincount(codes[codes >= 0], minlength=len(label_texts))
        ref_codes = codes if reference is None else codes[: np.size(reference)]
        ref_counts = np.bincount(ref_codes[ref_codes >= 0], minlength=len(label_texts))
        order = np.lexsort((-np.where(ref_counts > 0, ref_counts, class_counts), ref_counts == 0))
        top_codes = [i for i in order if label_texts[i]][: len(palette)]
        sort_keys = pd.to_numeric(pd.Series(label_texts, dtype=object), errors="coerce").fillna(
            np.inf
        )
        top_codes.sort(key=lambda i: (ref_counts[i] == 0, sort_keys[i], label_texts[i]))
        names = [label_texts[i] for i in top_codes]
        color_codes = np.array([len(names) + (not text) for text in [*label_texts, ""]])
        color_codes[top_codes] = np.arange(len(top_codes))
        used_codes, codes = np.unique(color_codes[codes], return_inverse=True)
        colors = [*palette[: len(names)], GRAY, DARK_GRAY]
        names += [OTHER_LABEL, NO_LABEL]
        return cls(codes, [names[i] for i in used_codes], [colors[i] for i in used_codes])

    @property
    def legend_labels(self) -> list[str]:
        """The truncated names, after a space: matplotlib omits a label that starts with "_"."""
        return [f" {truncate_text(name)}" for name in self.names]


def get_colors(
    labels: ArrayLike, kind: TargetKind | None = None, palette: Sequence[str] = PALETTE
) -> ClassColors | np.ndarray:
    """Return `labels` as floats if they need a colormap, and otherwise their class colors."""
    series = pd.Series(np.asarray(labels))
    if kind != "classes" and pd.to_numeric(series.dropna()[:100], errors="coerce").notna().all():
        floats = pd.to_numeric(series, errors="coerce").replace([np.inf, -np.inf], np.nan)
        max_class_count = 1 if kind == "quantity" else len(palette)
        if floats.count() >= 0.9 * series.count() and floats.nunique() > max_class_count:
            return floats.to_numpy(float)
    return ClassColors.from_labels(labels, palette=palette)


@dataclass(frozen=True)
class ColorScale:
    """A continuous color scale on which the values `stops` are evenly spaced.

    For concentrated values the stops are quantiles, because a linear scale would give nearly every
    point the same color.
    """

    stops: np.ndarray

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        finite_values, levels = values[np.isfinite(values)], np.linspace(0, 1, 5)
        stops = np.quantile(finite_values, levels, method="nearest")
        if stops[3] - stops[1] >= _MIN_IQR_FRACTION * np.ptp(finite_values):
            return cls(np.linspace(stops[0], stops[-1], len(levels)))
        if len(np.unique(stops)) < len(levels):  # such as a count that is mostly zero
            stops = np.quantile(np.unique(finite_values), levels, method="nearest")
        return cls(stops)

    def normalize_values(self, values: np.ndarray) -> np.ndarray:
        """Map `values` to [0, 1]. Missing values stay NaN."""
        return np.interp(values, self.stops, np.linspace(0, 1, len(self.stops)))

    @property
    def tick_labels(self) -> list[str]:
        """The stops as strings, with enough digits to distinguish them."""
        min_step = min(np.diff(np.unique(self.stops)), default=10)  # Huge integers may be equal.
        n_digits = max(0, 1 - int(np.floor(np.log10(min_step))))
        return [f"{round(float(stop), n_digits):,.15g}" for stop in self.stops]

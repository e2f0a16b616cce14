"""An interactive scatter plot in one offline HTML file, drawn on a 2D canvas.

A canvas handles a few hundred thousand points without WebGL or a large embedded library.
"""

import base64
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.colors import to_hex
from numpy.typing import ArrayLike

from fx.core.schema import TargetKind
from fx.runtime.files import PathLike, write_text
from fx.runtime.parallel import get_worker_count, parallel_map
from fx.typing import JsonDict
from fx.viz.image_utils import encode_jpeg_url
from fx.viz.pages import format_iframe, render_page
from fx.viz.review import Review
from fx.viz.style import (
    GRAY,
    NO_LABEL,
    PALETTE,
    ClassColors,
    ColorScale,
    get_colors,
    get_view_range,
    to_xy,
)

_N_TILES = 16  # thumbnails per side of a sprite sheet
_N_COLORS = 64  # of the colormap; the next code denotes a missing value

type Images = Sequence[np.ndarray] | np.ndarray


def get_thumbnail_size(point_count: int, max_size: int = 192) -> int:
    """Return the side length that keeps all thumbnails near 100 million pixels in total."""
    return min(max_size, max(16, int(math.sqrt(1e8 / point_count)) // 8 * 8))


class Highlight(NamedTuple):
    """The indices of `rows` to outline, and the `kind` of the findings that they belong to."""

    name: str
    rows: np.ndarray
    kind: str = ""


class Clusters(NamedTuple):
    """The `names` of clusters, each row's index into them, and the point that each is written at.

    `anchors` are indices of reference points if the page has any. `column` has each row's name.
    """

    names: Sequence[str]
    codes: np.ndarray
    anchors: np.ndarray
    column: str


@dataclass(frozen=True)
class Reference:
    """The `points` and class `labels` of a fitted embedding, into which rows were transformed.

    `captions` describe the points that are neighbors, by index. `images` are in the same order.
    """

    points: np.ndarray
    labels: np.ndarray | None = None
    captions: Mapping[int, str] = field(default_factory=dict)
    images: Images | None = None


@dataclass(repr=False, eq=False)
class MapPage:
    """An interactive plot of points and their metadata, for a notebook or an HTML file.

    Attributes:
        points: Shape (rows, dimensions).
        columns: Values by column name. The first column sets the initial colors.
        images: For each row, uint8 of shape (height, width, 1 or 3).
        row_numbers: Each row's number in its file; by default its index.
        neighbors: The distances and indices of each row's nearest rows or reference points.
        distance_name: The name of those distances.
        reference: The embedding into which `points` were transformed.
        class_columns: The columns whose classes correspond to the reference's labels.
        kinds: Whether a column is categorical or continuous, if known.
        remarks: Messages to display, such as which data is omitted.
    """

    points: np.ndarray
    columns: Mapping[str, ArrayLike] = field(default_factory=dict)
    images: Images | None = None
    title: str = "Map"
    row_numbers: np.ndarray | None = None
    neighbors: tuple[np.ndarray, np.ndarray] | None = None
    distance_name: str = "feature distance"
    highlights: Sequence[Highlight] = ()
    clusters: Clusters | None = None
    review: Review | None = None
    kinds: Mapping[str | None, TargetKind | None] = field(default_factory=dict)
    reference: Reference | None = None
    class_columns: Sequence[str | None] = ()
    remarks: Sequence[str] = ()

    def save(self, path: PathLike) -> None:
        """Write the page to `path` atomically."""
        write_text(Path(path), self.to_html())

    def to_html(self) -> str:
        row_numbers = np.arange(len(self.points)) if self.row_numbers is None else self.row_numbers
        distances, indices = self.neighbors or (np.empty(0), np.empty(0))
        atlas, sheets = self._build_atlas()
        axes, reference = _get_axes(self.points), self.reference
        base_axes = axes if reference is None else _get_axes(reference.points)
        all_axes = axes if reference is None else np.c_[axes, base_axes]
        # Stored view state and decisions apply only to a page with the same rows and findings.
        identity = ([*self.columns], self.review and self.review.findings)
        viridis = matplotlib.colormaps["viridis"](np.linspace(0, 1, _N_COLORS))
        content = {
            "axes": _pack_axes(axes),
            "ranges": [get_view_range(axis) for axis in all_axes],
            "referenceAxes": reference and _pack_axes(base_axes),
            "referenceRows": reference and self._describe_reference_rows(reference),
            "columns": [self._encode_column(name) for name in self.columns],
            "rowNumbers": _pack_array(row_numbers, "Int32"),
            "neighborIndices": _pack_array(indices, "Int32"),
            "neighborDistances": _pack_array(distances, "Float32"),
            "distanceName": self.distance_name,
            "highlights": [
                {"name": name, "rows": _pack_array(rows, "Int32"), "kind": kind}
                for name, rows, kind in self.highlights
            ],
            "clusters": self.clusters and _encode_clusters(self.clusters, base_axes),
            "review": self.review and self.review.to_json(),
            "atlas": atlas,
            "checksum": zlib.crc32(ascii(identity).encode() + self.points.tobytes()),
            "defaultColor": PALETTE[0],
            "colormap": [*map(to_hex, viridis), GRAY],
            "missingLabel": NO_LABEL,
        }
        context = {"title": self.title, "remarks": self.remarks, "sheets": sheets}
        return render_page("map.html", content=content, **context)

    def __repr__(self) -> str:
        return f"<{self.title}: a page of {len(self.points):,} points>"

    def _repr_html_(self) -> str:
        return format_iframe(self.to_html())

    def _build_atlas(self) -> tuple[JsonDict | None, list[str]]:
        """Return the layout and sheets of the rows' images, followed by the reference's."""
        if self.images is None:
            return None, []
        reference = self.reference
        if reference is None or reference.images is None:
            return _build_atlas(self.images, self.points)
        points = np.r_[self.points, reference.points[list(reference.captions)]]
        return _build_atlas([*self.images, *reference.images], points)

    def _describe_reference_rows(self, reference: Reference) -> dict[int, JsonDict]:
        has_images = self.images is not None and reference.images is not None
        return {
            index: {
                "label": "" if reference.labels is None else reference.labels[index] or "",
                "caption": caption,
                "imageIndex": len(self.points) + position if has_images else None,
            }
            for position, (index, caption) in enumerate(reference.captions.items())
        }

    def _encode_column(self, name: str) -> JsonDict:
        """Encode a column as `numbers`, or as `codes` and `texts`, with a color code per row."""
        values = np.asarray(self.columns[name])
        column: JsonDict = {"name": name}
        if values.dtype.kind == "f":
            # Convert through str, so that a float32 0.1 does not become 0.10000000149.
            floats = values if values.itemsize == 8 else values.astype(str)
            column["numbers"] = _pack_array(floats, "Float64")
        else:
            codes, uniques = pd.factorize(values)
            column |= {"codes": _pack_array(codes, "Int32"), "texts": [*map(str, uniques.tolist())]}
        colors: ClassColors | np.ndarray
        if self.reference and self.reference.labels is not None and name in self.class_columns:
            colors = ClassColors.from_labels(values, self.reference.labels)
            column["referenceColorCodes"] = _pack_array(colors.codes[: -len(values)], "Uint8")
        else:
            colors = get_colors(values, self.kinds.get(name))
        if isinstance(colors, ClassColors):
            column |= {"classes": colors.names, "palette": colors.colors}
            return column | {"colorCodes": _pack_array(colors.codes[-len(values) :], "Uint8")}
        scale = ColorScale.from_values(colors)
        levels = np.nan_to_num(scale.normalize_values(colors) * (_N_COLORS - 1), nan=_N_COLORS)
        column["colorCodes"] = _pack_array(levels.round(), "Uint8")
        return column | {"ticks": scale.tick_labels}


def _pack_array(values: ArrayLike, js_type: str) -> dict[str, str]:
    """Encode `values` as base64 for a JavaScript typed array, such as Float32Array."""
    buffer = np.asarray(values).astype(np.dtype(js_type.lower()).newbyteorder("<")).tobytes()
    return {"type": js_type, "base64": base64.b64encode(buffer).decode()}


def _get_axes(points: np.ndarray) -> np.ndarray:
    """Return the coordinates of `points`, shape (at least 2 dimensions, rows)."""
    return (points if points.ndim == 2 and points.shape[1] > 2 else to_xy(points)).T


def _pack_axes(axes: np.ndarray) -> list[dict[str, str]]:
    return [_pack_array(axis, "Float32") for axis in axes]


def _encode_clusters(clusters: Clusters, axes: np.ndarray) -> JsonDict:
    codes, anchor_axes = _pack_array(clusters.codes, "Int32"), _pack_axes(axes[:, clusters.anchors])
    return {
        "names": list(clusters.names),
        "codes": codes,
        "axes": anchor_axes,
        "column": clusters.column,
    }


def _build_atlas(images: Images, points: np.ndarray) -> tuple[JsonDict, list[str]]:
    """Return the atlas layout and its sprite sheets.

    Nearby points share a sheet, so that the browser decodes few sheets per viewport.
    """
    x, y = to_xy(points).T
    strips = x.argsort().argsort() // (_N_TILES**2 * math.isqrt(len(x) // _N_TILES**2 + 1))
    order, shapes = np.lexsort((y, strips)), np.array([image.shape[1::-1] for image in images])
    side = -(-int(shapes.max()) // 8) * 8  # a multiple of the JPEG block size
    channel_count = max(image.shape[2] for image in images)

    def encode_sheet(start: int) -> str:
        rows = order[start : start + _N_TILES**2]
        shape = (-(-len(rows) // _N_TILES) * side, _N_TILES * side, channel_count)
        pixels = np.full(shape, 128, np.uint8)
        for index, row in enumerate(rows):
            top, left, image = index // _N_TILES * side, index % _N_TILES * side, images[row]
            pixels[top : top + len(image), left : left + image.shape[1]] = image
        return encode_jpeg_url(pixels)

    starts = range(0, len(order), _N_TILES**2)
    sheets = list(parallel_map(encode_sheet, starts, worker_count=get_worker_count()))
    atlas = {"tilesPerSide": _N_TILES, "tileSize": side, "sizes": _pack_array(shapes, "Uint16")}
    return atlas | {"tileIndices": _pack_array(order.argsort(), "Int32")}, sheets

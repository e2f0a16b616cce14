"""A t-SNE or UMAP embedding of a dataset, and its output files."""

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fx.collection import Collection, Metric
from fx.formatting import format_list, pluralize
from fx.io.metadata import build_metadata, decode_metadata, encode_metadata
from fx.io.writers import convert_to_table, write_rows
from fx.manifold.base import NeighborEmbedding
from fx.model import Model
from fx.reports.cluster_names import name_clusters
from fx.reports.clusters import MapClusters, assign_points, find_centers
from fx.reports.reference import build_reference, describe_rows
from fx.typing import JsonDict

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fx.viz.interactive import MapPage

_CARD_NEIGHBOR_COUNT = 6


@dataclass
class MapReport:
    """The embedded `points` of a collection.

    Attributes:
        metric: The distance of the neighbors on the page; by default that of the features.
        n_clusters: The number of clusters; by default it is selected.
        word_scores: The words that name the clusters, from `score_words`.
        saved_metadata: If `method` was fitted before, what it records of its rows and clusters.
    """

    collection: Collection
    method: Any
    points: np.ndarray
    name: str
    metric: Metric | None = None
    n_clusters: int | None = None
    word_scores: pd.DataFrame | None = None
    saved_metadata: JsonDict | None = None

    @classmethod
    def from_collection(
        cls, data: Collection, method: NeighborEmbedding, name: str, **options: Any
    ) -> "MapReport":
        """Fit `method` to the features of `data`."""
        max_features = 50 if data.source.schema.is_text else method.pca_components
        data = data.fit_default_steps(max_features, standardize=method.metric == "euclidean")
        metric: Metric | None = "cosine" if method.metric == "cosine" else None
        return cls(data, method, method.fit(data.features).embedding_, name, metric, **options)

    @classmethod
    def from_saved_map(cls, data: Collection, path: Path, name: str) -> "MapReport":
        """Apply the steps of `data`, which were loaded from `path` and end in a map."""
        method, data = data.steps[-1], replace(data, steps=data.steps[:-1])
        metadata = decode_metadata(method.get_row_metadata() or "{}", path)
        return cls(data, method, method.transform(data.features), name, saved_metadata=metadata)

    @property
    def is_out_of_sample(self) -> bool:
        return self.saved_metadata is not None

    @cached_property
    def clusters(self) -> MapClusters | None:
        if self.saved_metadata is not None:
            saved = self.saved_metadata.get("clusters")
            return saved and MapClusters(np.array(saved["centers"]), saved["names"])
        if not len(centers := find_centers(self.points, self.n_clusters)):
            return None
        used_codes, codes = np.unique(assign_points(self.points, centers), return_inverse=True)
        names = name_clusters(self.collection, codes, self.word_scores)
        return MapClusters(centers[used_codes], names)

    @property
    def model(self) -> Model:
        return Model.of(*self.collection.steps, self.method)

    @property
    def title(self) -> str:
        return f"{self.method.title} of {self.name}"

    def format_summary(self) -> str:
        method, count_text = self.method, pluralize(len(self.points), "point")
        if self.is_out_of_sample:
            return f"Projected {count_text} onto a map of {len(method.embedding_):,}"
        divergence = getattr(method, "kl_divergence_", None)
        loss_text = "" if divergence is None else f"KL divergence {divergence:.3f}, "
        summary = f"Mapped {count_text}: {loss_text}neighbor recall {method.neighbor_recall_:.3f}"
        if not self.clusters:
            return summary
        names = [repr(name) for name in self.clusters.names]
        return f"{summary}\n{pluralize(len(names), 'cluster')}: {format_list(names, 20)}"

    def format_disclosure(self) -> str:
        """Describe the training data that a saved map contains in order to embed new rows."""
        method, schema = self.method, self.model.schema_
        parts = ["class"] * (method.labels_ is not None)
        parts += [self._metadata["column"]] if "column" in self._metadata else []
        if method.metric == "precomputed":
            return f"holds each row's {' and '.join([*parts, 'coordinates'])}"
        n_features = min(method.n_features_in_, method.pca_components or method.n_features_in_)
        prefix = f"holds each row's {' and '.join(parts)}, and" if parts else "holds"
        if schema.shape and n_features >= math.prod(schema.shape):
            return f"{prefix} every row, and the original values can be recovered from it"
        count_text = pluralize(n_features, "feature")
        return f"{prefix} {count_text} of every row, from which it can be approximated"

    def save_model(self, path: Path) -> None:
        """Write the steps and the map, with what a later page shows of its rows and clusters."""
        self.method.set_row_metadata(encode_metadata(self._metadata, path))
        self.model.save(path)

    def write_file(self, path: Path) -> None:
        if path.suffix.lower() == ".html":
            self.build_page().save(path)
        elif path.suffix.lower() in (".png", ".svg"):
            from fx.viz.style import save_figure

            save_figure(self._plot_points(), path)
        else:
            batch = self.collection.rows
            ids = batch.ids | self._get_nearest_classes()
            ids |= self._get_cluster_column(ids) if self._are_clusters_requested else {}
            batch = replace(batch, values=self.points, ids=ids)
            table = convert_to_table(batch, list(self.method.get_feature_names_out()))
            metadata = build_metadata(self.collection.source.schema, list(batch.ids))
            write_rows(path, [table], metadata)

    def log_image(self, directory: Path) -> None:
        """Write the scatter plot to the TensorBoard log in `directory`."""
        from fx.viz.events import EventWriter
        from fx.viz.style import render_pixels

        image = render_pixels(self._plot_points())
        EventWriter(directory, type(self.method).__name__.lower()).add_image(self.title, image)

    def build_page(self) -> "MapPage":
        from fx.viz.interactive import Clusters, MapPage

        collection, schema = self.collection, self.collection.source.schema
        # A model reads a file of embeddings as a table, whose columns are of no interest.
        if schema.is_table and schema.provenance.embedder:
            columns, omitted_count = collection.identifiers, 0
        else:
            columns, omitted_count = collection.get_all_columns()
        target = schema.target.name or get_unused_name("label", columns)
        labels = columns.get(target, collection.rows.labels)
        class_columns = {target: labels} if labels is not None and labels.ndim == 1 else {}
        class_columns |= self._get_nearest_classes()
        cluster_column = self._get_cluster_column(columns | class_columns)
        message = f"The last {pluralize(omitted_count, 'column')} did not fit in this page."
        page = MapPage(
            self.points,
            class_columns | cluster_column | columns | class_columns,  # first, and not overridden
            title=self.title,
            row_numbers=collection.row_numbers,
            kinds={target: schema.target.kind},
            class_columns=list(class_columns),
            remarks=[message] * bool(omitted_count),
        )
        self._add_images_and_neighbors(page)
        if clusters := self.clusters:
            codes = assign_points(self.points, clusters.centers)
            anchors = clusters.find_anchors(self.method.embedding_)
            page.clusters = Clusters(clusters.names, codes, anchors, next(iter(cluster_column)))
        return page

    def _add_images_and_neighbors(self, page: "MapPage") -> None:
        from fx.viz.interactive import get_thumbnail_size

        collection, neighbors = self.collection, self._reference_neighbors
        neighbor_rows = np.unique(neighbors[1]) if neighbors else np.empty(0, int)
        size = get_thumbnail_size(len(self.points) + len(neighbor_rows))
        page.images = collection.load_thumbnails(size)
        if self.is_out_of_sample:
            page.reference = build_reference(self.method, self._metadata, neighbor_rows, size)
            page.neighbors = neighbors
            page.distance_name = f"the map's {self.method.metric} distance"
        elif self.method.metric != "precomputed":
            metric = self.metric or collection.default_metric
            page.neighbors = collection.find_neighbors(_CARD_NEIGHBOR_COUNT, metric)
            page.distance_name = f"{metric} distance"

    @cached_property
    def _metadata(self) -> JsonDict:
        if self.saved_metadata is not None:
            return self.saved_metadata
        metadata = describe_rows(self.collection)
        if clusters := self.clusters:
            metadata["clusters"] = {"centers": clusters.centers.tolist(), "names": clusters.names}
        return metadata | {"are_clusters_requested": self._are_clusters_requested}

    @cached_property
    def _reference_neighbors(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The distances and indices of each new row's nearest rows in a saved map."""
        if not self.is_out_of_sample or self.method.metric == "precomputed":
            return None
        return self.method.kneighbors(self.collection.features, _CARD_NEIGHBOR_COUNT)

    @property
    def _are_clusters_requested(self) -> bool:
        is_saved = bool((self.saved_metadata or {}).get("are_clusters_requested"))
        return is_saved or bool(self.n_clusters) or self.word_scores is not None

    def _get_nearest_classes(self) -> dict[str, np.ndarray]:
        if not self.is_out_of_sample or (classes := self.method.labels_) is None:
            return {}
        neighbors = self._reference_neighbors
        indices = neighbors[1] if neighbors else self.method.nearest_rows(self.collection.features)
        return {"nearest_class": classes[indices[:, 0]]}

    def _get_cluster_column(self, used_names: Container[str]) -> dict[str, np.ndarray]:
        name = get_unused_name("cluster", used_names)
        return {name: self.clusters.get_names(self.points)} if self.clusters else {}

    def _plot_points(self) -> "Figure":
        from fx.viz.plot import scatter
        from fx.viz.points import annotate_clusters, clip_distant_points
        from fx.viz.style import to_xy

        labels, n_dims = self.collection.rows.labels, self.points.shape[1]
        title = self.title + (f", dimensions 1 and 2 of {n_dims}" if n_dims > 2 else "")
        base_points = self.method.embedding_
        xy = to_xy(np.r_[base_points, self.points] if self.is_out_of_sample else base_points)
        clipped_xy = clip_distant_points(xy)
        base_xy, row_xy = clipped_xy[: len(base_points)], clipped_xy[-len(self.points) :]
        options: dict[str, Any] = {"kind": self.collection.source.schema.target.kind}
        if self.is_out_of_sample:
            options |= {"behind": base_xy, "behind_labels": self.method.labels_}
        if labels is None and (columns := self._get_nearest_classes()):
            labels, title = columns["nearest_class"], f"{title}, colored by nearest class"
        figure = scatter(row_xy, labels, title=title, **options)
        if moved_count := int((clipped_xy != xy).any(axis=1).sum()):
            caption = f"{pluralize(moved_count, 'distant point')} moved to the edge"
            figure.axes[0].set_xlabel(caption)
        if clusters := self.clusters:
            annotate_clusters(figure, base_xy[clusters.find_anchors(base_points)], clusters.names)
        return figure


def get_unused_name(name: str, used_names: Container[str]) -> str:
    """Return `name`, prefixed if the data has a column of that name already."""
    return get_unused_name(f"map_{name}", used_names) if name in used_names else name

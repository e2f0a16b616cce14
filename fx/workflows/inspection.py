"""`inspect_dataset`, the function behind `fx inspect`."""

from pathlib import Path
from typing import Any

import pandas as pd

from fx.collection import Collection, Metric
from fx.core.parameters import Device
from fx.formatting import pluralize
from fx.io.manifest import open_output_directory
from fx.io.outputs import Inputs
from fx.io.writers import write_frame
from fx.manifold.umap import UMAP
from fx.model import ModelLike
from fx.quality.findings import Findings
from fx.reports.maps import MapReport
from fx.runtime.files import PathLike, write_text
from fx.workflows.base import Data, Result, TargetLike, resolve_arguments, validate_arguments
from fx.workflows.findings import Similarity
from fx.workflows.loading import prepare_collection

FILE_NAMES = ("duplicates.csv", "outliers.csv", "suspects.csv", "map.html")


class DatasetInspection(Result):
    """Data frames of `duplicates`, `outliers` and `label_errors`, indexed by row position."""

    def __init__(
        self, data: Collection, metric: Metric, threshold: float | None, inputs: Inputs, name: str
    ) -> None:
        self._data, self._metric, self._inputs, self._name = data, metric, inputs, name
        self._findings = findings = Findings(data, metric, threshold)
        self.duplicates, self.outliers = findings.duplicates, findings.outliers
        self.label_errors = findings.label_errors

    @property
    def _tables(self) -> dict[str, pd.DataFrame]:
        names = ("Duplicates", "Outliers", "Suspect labels")
        return dict(zip(names, (self.duplicates, self.outliers, self.label_errors), strict=True))

    def format_summary(self) -> str:
        groups = self.duplicates.drop_duplicates("group")
        counts = {field: groups[f"crosses_{field}"].sum() for field in ("labels", "splits")}
        conflicts = [f"{count:,} across {field}" for field, count in counts.items() if count]
        summary = f"{pluralize(len(self.duplicates), 'row')} in {pluralize(len(groups), 'group')}"
        summary += ", equal in all features" if self._data.source.schema.is_table else ""
        summary += f" ({', '.join(conflicts)})" if conflicts else ""
        summary += f"\nOutliers: {pluralize(len(self.outliers), 'row')}, far from all others"
        status = f"{pluralize(len(self.label_errors), 'row')}, outvoted by the nearest neighbors"
        if self._findings.labels is None:
            status = "not checked, because there are no classes; name their column with --target"
        return f"Duplicates: {summary}\nSuspect labels: {status}"

    def to_html(self) -> str:
        from fx.reports.review import add_review

        data = self._data
        umap = UMAP(min_dist=0.5, metric=self._metric, device=data.device, random_state=0)
        points = umap.fit(data.features).embedding_
        page = MapReport(data, umap, points, self._name, self._metric).build_page()
        page.title = f"Inspection of {self._name}"
        add_review(page, data, self._tables, self._findings.neighbors, self._findings.labels)
        return page.to_html()

    def save(self, directory: PathLike, *, overwrite: bool = False) -> None:
        """Write duplicates.csv, outliers.csv, suspects.csv and map.html to `directory`."""
        *table_paths, page_path = (Path(directory, name) for name in FILE_NAMES)
        with open_output_directory(directory, FILE_NAMES, self._inputs, overwrite):
            for path, table in zip(table_paths, self._tables.values(), strict=True):
                write_frame(path, table)
            write_text(page_path, self.to_html())


def inspect_dataset(
    data: Data,
    target: TargetLike = None,
    *,
    threshold: Similarity | None = None,
    metric: Metric | None = None,
    model: ModelLike = None,
    device: Device = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> DatasetInspection:
    """Find duplicates, outliers and labels that may be wrong. The data is never changed.

    Args:
        data: An output of fx embed, a directory of images or audio, texts, a table or an array. In
            Python, also a data frame, an array or a result of `embed_dataset`.
        target: The name of the column of labels, or the labels.
        threshold: The minimum similarity of duplicates: by default 0.92 for images, 0.8 for texts.
        metric: cosine or euclidean; by default cosine for images and texts.
        model: Compare this fitted model's features of the rows.
        device: The device: auto, cpu or cuda.
        out: A directory for duplicates.csv, outliers.csv, suspects.csv and map.html.
        overwrite: Replace those files.
        options: The options of `fx.read`.
    """
    validate_arguments(inspect_dataset, threshold=threshold, metric=metric)
    location, read_options = resolve_arguments(data, target, options)
    inputs = Inputs(location, model)
    if out is not None:
        open_output_directory(out, FILE_NAMES, inputs, overwrite)
    collection = prepare_collection(location, read_options, model, device)
    metric = metric or collection.default_metric
    inspection = DatasetInspection(collection, metric, threshold, inputs, location.title)
    if out is not None:
        inspection.save(out, overwrite=overwrite)
    return inspection

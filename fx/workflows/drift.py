"""`detect_drift`, the function behind `fx drift`."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from pydantic import Field

from fx.collection import Collection, Metric, load_features
from fx.core.batch import Batch
from fx.core.layout import Layout
from fx.core.parameters import Device, Seed, draw_seed
from fx.core.schema import require_same_settings
from fx.core.source import Source
from fx.embedding.base import Embedder
from fx.embedding.registry import get_input_modality, restore_embedder
from fx.exceptions import FxError
from fx.formatting import pluralize, truncate_text
from fx.io.datasets import load_dataset
from fx.io.discovery import Location
from fx.io.options import ReadOptions
from fx.io.outputs import Inputs, OutputTransaction, check_outputs, make_outputs
from fx.io.writers import write_frame
from fx.model import ModelLike, resolve_model
from fx.quality.column_drift import compare_columns
from fx.quality.drift import compare_features
from fx.quality.points import compute_points
from fx.runtime.arrays import to_tensor
from fx.runtime.files import PathLike, write_text
from fx.workflows.base import Data, Result, resolve_arguments, validate_arguments
from fx.workflows.loading import require_finite_values

_SUFFIXES = (".html", ".csv", ".tsv", ".parquet")
_MIN_ROW_COUNT = 5
_MAX_PRINTED_ROWS, _MAX_PAGE_ROWS = 5, 100


@dataclass(repr=False)
class DriftReport(Result):
    """Whether current rows differ from reference rows, how much, and where.

    Attributes:
        p_value: The chance of such a difference between two samples of the same data.
        alpha: The significance level.
        auc: How well a classifier tells the two apart: about 0.5 if not at all, and at most 1.
        rows: The current rows, indexed by position, by descending `score`.
        columns: The `distance` and `p_value` of each column. It is empty for embeddings and texts.
    """

    p_value: float
    alpha: float
    auc: float
    rows: pd.DataFrame
    columns: pd.DataFrame
    _title: str
    _inputs: list[Inputs]

    @property
    def has_drift(self) -> bool:
        """Whether `p_value` is at most `alpha`."""
        return self.p_value <= self.alpha

    def format_summary(self) -> str:
        lines = self._format_verdict()
        if self.has_drift:
            columns = self.columns[self.columns["p_value"] <= self.alpha]
            lines += [f"{pluralize(len(columns), 'column')} changed:"] * (len(columns) > 0)
            for column in columns.head(_MAX_PRINTED_ROWS).to_dict("records"):
                change = f"from {column['reference']} to {column['current']}"
                lines += [f"  {truncate_text(column['column'])}: {change}"]
            rows = self.rows.head(_MAX_PRINTED_ROWS)
            names = rows["path"] if "path" in rows else rows["row"].map("row {}".format)
            lines += [f"Least like the reference: {', '.join(truncate_text(n, 70) for n in names)}"]
        return "\n".join(lines)

    def to_html(self) -> str:
        from fx.viz.report import Section, render_report

        columns, rows = self.columns.head(_MAX_PAGE_ROWS), self.rows.head(_MAX_PAGE_ROWS)
        column_text = (
            "The distance runs from 0 for equal distributions to 1 for disjoint ones. "
            "Marked columns have changed."
        )
        changed_indices = np.flatnonzero(columns["p_value"] <= self.alpha).tolist()
        sections = [Section("Columns", column_text, table=columns, highlights=changed_indices)]
        row_text = (
            f"The {len(rows):,} of {pluralize(len(self.rows), 'current row')} that are least like "
            "the reference. A score is in standard deviations of the reference rows' scores."
        )
        sections = [*sections[: len(columns)], Section("Rows", row_text, table=rows)]
        return render_report(self._title, self._format_verdict(), sections, [])

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the report as .html, or `rows` as .csv, .tsv or .parquet."""
        with _open_output(path, self._inputs, overwrite).stage_writes():
            if Path(path).suffix.lower() == ".html":
                write_text(path, self.to_html())
            else:
                write_frame(Path(path), self.rows)

    def _format_verdict(self) -> list[str]:
        verdict = "Drift detected" if self.has_drift else "No drift detected"
        return [
            f"{verdict}: p = {self.p_value:.2g}, at the {100 * self.alpha:g}% level",
            f"A classifier tells the rows apart with AUC {self.auc:.2f}, where 0.5 is chance",
        ]


def detect_drift(
    reference: Data,
    current: Data,
    *,
    alpha: Annotated[float, Field(ge=0.001, lt=1)] = 0.05,
    metric: Metric | None = None,
    model: ModelLike = None,
    random_state: Seed = 0,
    device: Device = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> DriftReport:
    """Test whether new rows differ from reference rows, and find the rows and columns that do.

    Args:
        reference: An output of fx embed, a directory of images or audio, texts, a table or an
            array. In Python, also a data frame, an array or a result of `embed_dataset`.
        current: The new rows. They are read and embedded like the reference.
        alpha: The significance level: the accepted fraction of false alarms.
        metric: cosine or euclidean; by default cosine for images and texts.
        model: Compare this fitted model's features of the rows.
        random_state: The seed for the permutations.
        device: The device: auto, cpu or cuda.
        out: An .html file for the report, or a .csv, .tsv or .parquet file for the rows' scores.
        overwrite: Replace that file.
        options: The options of `fx.read`. The target is left out of the comparison.
    """
    validate_arguments(detect_drift, alpha=alpha, metric=metric, random_state=random_state)
    location, read_options = resolve_arguments(reference, options.get("target"), options)
    current_location = resolve_arguments(current, None, {})[0]
    inputs = [Inputs(location, model), Inputs(current_location)]
    if out is not None:
        _open_output(out, inputs, overwrite)
    dataset, steps = load_features(location, read_options, resolve_model(model, device), device)
    old = Collection(dataset.get_split("all").materialize(math.inf), steps, device)
    new = _load_like(old, current_location, read_options)
    pool, reference_count = _pool_rows(old, new), len(old.rows)

    x = compute_points(pool, metric)  # Steps fitted on one sample alone would look like drift.
    drift = compare_features(x, reference_count, alpha, draw_seed(random_state), device)
    columns = compare_columns(_get_raw_columns(pool.source), reference_count)
    p_values = [*drift.p_values.values(), *columns["p_value"][:1]]
    p_value = min(1.0, len(p_values) * float(min(p_values)))  # Bonferroni's correction
    # Corrected alike, so that a changed column implies drift.
    columns["p_value"] = (len(p_values) * columns["p_value"]).clip(upper=1)
    order = np.argsort(-drift.scores, kind="stable")
    rows = new.build_table(order, {}, {"score": drift.scores[order].round(2)})
    title = f"Drift from {location.title} to {current_location.title}"
    report = DriftReport(p_value, alpha, drift.auc, rows, columns, title, inputs)
    if out is not None:
        report.save(out, overwrite=overwrite)
    return report


def _load_like(reference: Collection, location: Location, options: ReadOptions) -> Collection:
    """Load `location` with the columns or the embedder of `reference`. It needs no target."""
    schema, device = reference.source.schema, reference.device
    kinds = {
        name: schema.kinds[name] for name in schema.kinds if schema.kinds[name] != "identifier"
    }
    options = replace(options, target=None, target_kind=None, id=(), drop=())
    modality = get_input_modality(schema)
    dataset = load_dataset(location, options, replace(schema, kinds=kinds), modality=modality)
    if dataset.schema.modality:
        embedders = (step for step in reference.steps if isinstance(step, Embedder))
        embedder = next(embedders, None) or restore_embedder(schema, device)
        dataset = embedder.transform_dataset(dataset)[1]
    source = dataset.get_split("all")
    if schema.provenance.embedder and (settings := source.schema.provenance.embedder):
        require_same_settings(settings, schema, location.name)
    batch = source.collect()
    batch = replace(batch, source_name="current") if batch.source_name == "X" else batch
    return Collection(Source.from_batch(batch, source.schema), reference.steps, device)


def _pool_rows(reference: Collection, current: Collection) -> Collection:
    """Return the rows of both collections, in the columns of `reference`."""
    for name, collection in (("reference", reference), ("current", current)):
        if (row_count := len(collection.rows)) < _MIN_ROW_COUNT:
            raise FxError(f"{name} has {pluralize(row_count, 'row')}, but needs {_MIN_ROW_COUNT}")
        require_finite_values(collection)
    old_values, batch = reference.source.collect().values, current.source.collect()
    new_values = Layout.from_values(old_values).align_columns(batch, "the reference")
    if isinstance(old_values, pd.DataFrame):
        values = [old_values, pd.DataFrame(new_values).set_axis(old_values.columns, axis=1)]
    else:
        arrays = (v.toarray() if sp.issparse(v) else v for v in (old_values, new_values))
        values = [to_tensor(v).cpu().numpy().reshape(-1, *old_values.shape[1:]) for v in arrays]
    rows = Batch.from_batches([Batch(part) for part in values])
    return replace(reference, source=Source.from_batch(rows, reference.source.schema))


def _get_raw_columns(source: Source) -> pd.DataFrame:
    """Return the columns of a table or a matrix. Those of embeddings and pixels mean little."""
    schema, values = source.schema, source.collect().values
    if schema.is_table:
        return values[schema.get_columns("number", "category")]
    is_matrix = not schema.kinds and not schema.provenance.embedder and values.ndim == 2
    return pd.DataFrame(values if is_matrix else None)


def _open_output(path: PathLike, inputs: list[Inputs], overwrite: bool) -> OutputTransaction:
    outputs = make_outputs(Path(path), _SUFFIXES)
    check_outputs(outputs, inputs[1], overwrite=overwrite)
    return OutputTransaction(outputs, inputs[0], overwrite)

"""`select_features`, the function behind `fx select`."""

import logging
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fx.core.source import Source
from fx.exceptions import FxError
from fx.feature_writer import write_features
from fx.io.datasets import load_dataset
from fx.io.discovery import Location
from fx.io.manifest import open_output_directory
from fx.io.options import ReadOptions
from fx.io.outputs import Inputs
from fx.io.writers import write_frame
from fx.model import Model
from fx.preprocessing.column_selection import mark_encoded_columns
from fx.preprocessing.row_groups import assign_group_column
from fx.preprocessing.table_preparation import TablePreparation
from fx.reports.selection import SelectionReport
from fx.runtime.files import PathLike, write_text
from fx.selection.chain import ChainSelector
from fx.workflows.base import (
    Data,
    Result,
    TargetLike,
    format_command,
    resolve_arguments,
    resolve_group,
)

FILE_NAMES = ("selected.csv", "model.safetensors", "audit.csv", "report.html")

_logger = logging.getLogger("fx")


@dataclass(repr=False)
class FeatureSelection(Result):
    """The selected `columns`, their `table`, an `audit` of every column, and the fitted `model`."""

    columns: list[str]
    audit: pd.DataFrame
    model: Model
    _report: SelectionReport
    _rows: Source
    _location: Location
    _options: ReadOptions

    @property
    def table(self) -> pd.DataFrame:
        batch = self._rows.collect()
        features = self.model[0].impute_frame(batch)[self.model.get_selected_columns()]
        return pd.concat([pd.DataFrame(batch.ids), features.reset_index(drop=True)], axis=1)

    @property
    def scores(self) -> pd.DataFrame:
        """The cross-validated `score` by number of columns, and its `difference` from all columns.

        `radius` is that of the 95% confidence interval of the difference.
        """
        return self._report.curve.build_table()

    def format_summary(self) -> str:
        return self._report.format_summary()

    def format_width_summary(self) -> str:
        """Return the fewest columns that score nearly as well as all columns, if there are any."""
        return self._report.format_width_summary()

    def format_command(self, directory: PathLike) -> str:
        """Return the command that applies the model that is saved in `directory`."""
        path, name = Path(directory, "model.safetensors"), self._location.name
        return format_transform_command(path, name, self._options, "selected_again.csv")

    def to_html(self, directory: PathLike = ".") -> str:
        return self._report.render_html(self.format_command(directory))

    def save(self, directory: PathLike, *, overwrite: bool = False) -> None:
        """Write selected.csv, model.safetensors, audit.csv and report.html to `directory`."""
        table_path, model_path, audit_path, page_path = (Path(directory, n) for n in FILE_NAMES)
        with open_output_directory(directory, FILE_NAMES, Inputs(self._location), overwrite):
            write_text(page_path, self.to_html(directory))
            write_frame(audit_path, self.audit)
            write_features(self.model, self._rows, table_path)
            self.model.save(model_path)


def format_transform_command(model: PathLike, data: str, options: ReadOptions, out: str) -> str:
    """Return the `fx transform` command, without the `options` that the model file stores."""
    options = replace(options, target=None, target_kind=None, id=(), categorical=(), keep=())
    return format_command("transform", model, data, read_options=options, out=out)


def select_features(
    data: Data,
    target: TargetLike = None,
    *,
    group: TargetLike = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> FeatureSelection:
    """Select the columns that predict the target, and give a reason for every column.

    Args:
        data: A table, or a directory or glob of them. In Python, also a data frame or a matrix.
        target: The name of the column to predict, or the labels.
        group: A column, such as the patient or the speaker, whose rows stay in one fold. It is not
            a feature. In Python, also a label for each row.
        out: A directory for selected.csv, model.safetensors, audit.csv and report.html.
        overwrite: Replace those files.
        options: The parameters of `ChainSelector`, such as `n_features`, and those of `fx.read`.
    """
    if isinstance(data, np.ndarray) and data.ndim == 2:
        data = pd.DataFrame(data).add_prefix("x")
    location, read_options = resolve_arguments(data, target, options, ChainSelector().get_params())
    location, read_options, group = resolve_group(location, read_options, group)
    if out is not None:
        open_output_directory(out, FILE_NAMES, Inputs(location), overwrite)
    dataset = load_dataset(location, read_options)
    if dataset.reader is None or dataset.schema.target.name is None:
        raise FxError("fx select takes a table, and --target to name the column to predict")
    dataset.map_splits(mark_encoded_columns).log_schema()
    source = assign_group_column(dataset.train.materialize(), group)
    labeled_source = source.drop_na_labels()
    selector = ChainSelector(**options, keep=list(read_options.keep))
    model = Model.of(TablePreparation(device="cpu"), selector).fit(labeled_source)
    report = SelectionReport(labeled_source, model, group, read_options.id)
    rows = mark_encoded_columns(source)
    selection = FeatureSelection(
        report.selection, report.audit, model, report, rows, location, read_options
    )
    if out is not None:
        selection.save(out, overwrite=overwrite)
    dataset.log_summary(model)
    for note in report.groups.format_notes():
        _logger.info(note)
    for message in report.format_warnings():
        warnings.warn(message, stacklevel=2)
    return selection

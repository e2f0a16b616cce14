"""`compare_methods`, the function behind `fx compare`."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from fx.collection import load_features
from fx.core.parameters import Count, Device
from fx.exceptions import FxError
from fx.io.discovery import Location
from fx.io.options import ReadOptions
from fx.io.outputs import Inputs, OutputTransaction, make_outputs
from fx.reports.comparison import MAX_ROWS, Comparison
from fx.reports.comparison_page import ComparisonPage
from fx.runtime.files import PathLike, write_text
from fx.workflows.base import (
    Data,
    Result,
    TargetLike,
    format_command,
    resolve_arguments,
    resolve_group,
    validate_arguments,
)
from fx.workflows.network_comparison import NetworkComparison, compare_networks
from fx.workflows.selection import format_transform_command

_logger = logging.getLogger("fx")


@dataclass(repr=False)
class MethodComparison(Result):
    """The mean `scores` by method and width, the `best` row, and the `command` that fits it.

    `best` and `command` are None if no method beats the constant baseline.
    """

    scores: pd.DataFrame
    best: pd.Series | None
    command: str | None
    _page: ComparisonPage
    _location: Location

    def format_summary(self) -> str:
        return self._page.format_summary()[0]

    def to_html(self) -> str:
        return self._page.render_html(f"Methods for {self._location.title}", self.command)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the report to the .html file `path`."""
        with _open_output(path, self._location, overwrite).stage_writes():
            write_text(path, self.to_html())


def compare_methods(
    data: Data,
    target: TargetLike = None,
    *,
    group: TargetLike = None,
    widths: Sequence[Count] = (),
    weights: Sequence[str | Path] = (),
    device: Device = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> MethodComparison | NetworkComparison:
    """Evaluate the applicable methods at several feature counts, and recommend one.

    Args:
        data: A dataset name, a table, an array, texts, or images or audio to embed first. In
            Python, also a data frame, an array or a result of `embed_dataset`.
        target: The name of the column to predict, or the labels.
        group: A column, such as the patient or the speaker, whose rows stay in one fold. It is not
            a feature. In Python, also a label for each row.
        widths: The numbers of components or selected columns to try; by default 1, 2, 4 and so
            on up to 64.
        weights: Compare these networks instead, as fx embed names them, on a sample of labeled
            images, audio or texts. For audio, mfcc is a name too.
        device: The device: auto, cpu or cuda.
        out: An .html file for the report.
        overwrite: Replace that file.
        options: The options of `fx.read`.
    """
    validate_arguments(compare_methods, widths=widths, weights=weights)
    location, read_options = resolve_arguments(data, target, options)
    if weights and widths:
        raise FxError("give weights to compare networks or widths to compare methods, not both")
    if weights:
        return compare_networks(location, read_options, weights, group, device, out, overwrite)
    location, read_options, group = resolve_group(location, read_options, group)
    if out is not None:
        _open_output(out, location, overwrite)
    dataset, _ = load_features(location, read_options, None, device, is_supervised=True)
    sample_batch = dataset.train.drop_na_labels().sample_rows(MAX_ROWS, seed=0)
    comparison = Comparison(sample_batch, dataset.schema, str(device), group)
    best_row, command = comparison.evaluate_methods(list(widths)).best_result, None
    dataset.log_summary()
    for note in comparison.groups.format_notes():
        _logger.info(note)
    if best_row is not None and dataset.items is None:
        command = _format_fit_command(comparison, best_row, location.name, read_options)
    elif best_row is not None:
        command = format_command("embed", location.name, out="embeddings.parquet") + " && "
        command += _format_fit_command(comparison, best_row, "embeddings.parquet", ReadOptions())
    page = ComparisonPage(comparison)
    report = MethodComparison(comparison.mean_scores, best_row, command, page, location)
    if out is not None:
        report.save(out, overwrite=overwrite)
    for message in comparison.leakage_warnings:
        warnings.warn(message, stacklevel=2)
    return report


def _open_output(path: PathLike, location: Location, overwrite: bool) -> OutputTransaction:
    return OutputTransaction(make_outputs(Path(path), [".html"]), Inputs(location), overwrite)


def _format_fit_command(
    comparison: Comparison, result: pd.Series, input_name: str, read_options: ReadOptions
) -> str:
    method = comparison.methods[result["method"]]
    options = method.get_parameters(int(result["width"]))
    options |= {"hidden": ",".join(map(str, options["hidden"]))} if "hidden" in options else {}
    options |= {"out": "model.safetensors"} if method.command[0] == "fit" else {}
    preparations = comparison.preparations
    if method.name == "PCA" and any(step.has_missing_values_ for step in preparations):
        options = {"impute": "mean"} | options  # as in the folds
    if all(step.has_basic_features for step in preparations):
        return format_command(*method.command, input_name, read_options=read_options, **options)
    group = comparison.groups.column
    table_options = {} if group is None else {"group": group}
    read_options = replace(read_options, id=[n for n in read_options.id if n != comparison.group])
    if method.command[0] == "fit":
        options = {"preset": "full"} | table_options | options
        return format_command(*method.command, input_name, read_options=read_options, **options)
    # fx train has no preset, so it reads the features from a file.
    table_options |= {"out": "table.safetensors"}
    commands = [
        format_command("fit", "table", input_name, read_options=read_options, **table_options),
        format_transform_command("table.safetensors", input_name, read_options, "features.parquet"),
        format_command(*method.command, "features.parquet", **options),
    ]
    return " && ".join(commands)

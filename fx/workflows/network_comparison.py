"""The comparison of pretrained networks, behind `fx compare --weights`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from fx.core.batch import Batch
from fx.core.parameters import Device
from fx.core.source import Source
from fx.exceptions import FxError
from fx.io.discovery import Location
from fx.io.item_discovery import load_items
from fx.io.items import Items, TextItems
from fx.io.options import ReadOptions
from fx.io.outputs import Inputs, OutputTransaction, make_outputs
from fx.reports.networks import NetworkScores
from fx.reports.networks_page import NetworksPage
from fx.runtime.files import PathLike, write_text
from fx.typing import JsonDict
from fx.workflows.base import Result, TargetLike, format_command, resolve_group

_logger = logging.getLogger("fx")


@dataclass(repr=False)
class NetworkComparison(Result):
    """The `scores` and speeds by network, the `best` row, and the `command` that embeds with it.

    `best` and `command` are None if no network beats the constant baseline.
    """

    scores: pd.DataFrame
    best: pd.Series | None
    command: str | None
    _page: NetworksPage
    _title: str
    _inputs: Inputs

    def format_summary(self) -> str:
        table = self._page.format_table().to_string(index=False)
        return f"{table}\n{self._page.format_summary()[0]}"

    def to_html(self) -> str:
        return self._page.render_html(f"Networks for {self._title}", self.command)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the report to the .html file `path`."""
        with _open_output(path, self._inputs, overwrite).stage_writes():
            write_text(path, self.to_html())


def compare_networks(
    location: Location,
    options: ReadOptions,
    weights: Sequence[PathLike],
    group: TargetLike,
    device: Device,
    out: PathLike | None,
    overwrite: bool,
) -> NetworkComparison:
    """Score each of `weights` on a sample of the items, and recommend one."""
    names = list(dict.fromkeys(os.fspath(name) for name in weights))
    inputs = Inputs(location, *names)
    if out is not None:
        _open_output(out, inputs, overwrite)
    # The group is an identifier only here: to fx embed, identifiers name a row across runs.
    item_location, item_options, group = resolve_group(location, options, group)
    items = _load_items(item_location, item_options)
    parameters: JsonDict = {"device": device}
    if options.image_size != ReadOptions.image_size:  # As in fx embed, it is the embedder's.
        parameters["image_size"] = options.image_size
    scores = NetworkScores.from_items(items, names, parameters, group)
    for note in scores.table.groups.format_notes():
        _logger.info(note)
    frame, best_row, command = scores.to_frame(), None, None
    if (choice := scores.choice).gain.is_positive:
        best_row = frame.iloc[names.index(choice.key)].copy()
        best_row["corrected score"] = choice.score.mean
        command = format_command(
            "embed",
            location.name,
            read_options=options,
            weights=choice.key,
            out="embeddings.parquet",
        )
    page = NetworksPage(scores)
    report = NetworkComparison(frame, best_row, command, page, location.title, inputs)
    if out is not None:
        report.save(out, overwrite=overwrite)
    return report


def _load_items(location: Location, options: ReadOptions) -> Items:
    if isinstance(location.data, Source):
        raise FxError("weights needs images, sounds or texts, and data holds features: pass a path")
    items = load_items(location, options, None)
    if type(items) is TextItems:
        _logger.info(f"The texts are in the column {items.column!r}")
    if isinstance(location.data, Batch):  # An array's groups are its identifiers.
        return replace(items, columns=items.columns | location.data.ids)
    return items


def _open_output(path: PathLike, inputs: Inputs, overwrite: bool) -> OutputTransaction:
    return OutputTransaction(make_outputs(Path(path), [".html"]), inputs, overwrite)

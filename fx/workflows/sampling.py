"""`select_samples`, the function behind `fx sample`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fx.collection import Collection, Metric
from fx.core.parameters import Count, Device, Seed, draw_seed
from fx.exceptions import FxError
from fx.formatting import pluralize
from fx.io.discovery import Location
from fx.io.options import ReadOptions
from fx.io.outputs import Inputs, OutputTransaction, make_outputs
from fx.io.tables.cells import cast_to_string, unescape_formulas
from fx.io.tables.table import Table
from fx.io.writers import write_frame
from fx.model import ModelLike
from fx.quality.points import compute_points
from fx.quality.sampling import select_representatives
from fx.runtime.files import PathLike
from fx.workflows.base import Data, resolve_arguments, validate_arguments
from fx.workflows.loading import prepare_collection

_SUFFIXES = (".csv", ".tsv", ".parquet")


def select_samples(
    data: Data,
    n_samples: Count,
    *,
    labeled: PathLike | Sequence[PathLike] | ArrayLike | None = None,
    metric: Metric | None = None,
    model: ModelLike = None,
    random_state: Seed = 0,
    device: Device = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> np.ndarray:
    """Choose the rows that are worth labeling: typical rows that together cover all groups.

    In Python, the result is their positions, the most useful first.

    Args:
        data: An output of fx embed, a directory of images or audio, texts, a table or an array. In
            Python, also a data frame, an array or a result of `embed_dataset`.
        n_samples: The number of rows to choose.
        labeled: The rows to add to: earlier outputs of fx sample, or the column of labels that is
            blank in the other rows. In Python, also their positions or a boolean mask.
        metric: cosine or euclidean; by default cosine for images and texts.
        model: Compare this fitted model's features of the rows.
        random_state: The seed for k-means.
        device: The device: auto, cpu or cuda.
        out: A .csv, .tsv or .parquet file for the numbers and identifiers of the chosen rows.
        overwrite: Replace that file.
        options: The options of `fx.read`.
    """
    validate_arguments(
        select_samples, n_samples=n_samples, metric=metric, random_state=random_state
    )
    location, read_options = resolve_arguments(data, options.get("target"), options)
    terms = labeled if isinstance(labeled, list | tuple) else [labeled]
    names = [str(term) for term in terms if isinstance(term, str | os.PathLike)]
    files = [name for name in names if Path(name).suffix.lower() in _SUFFIXES]
    columns = [name for name in names if name not in files]
    if location.format == "table":  # The labels are no feature.
        read_options = replace(read_options, id=[*read_options.id, *columns])
    outputs = [] if out is None else make_outputs(Path(out), _SUFFIXES)
    transaction = OutputTransaction(outputs, Inputs(location, model, *files), overwrite)
    references = {file: _read_references(file) for file in files}

    collection = prepare_collection(location, read_options, model, device, fit_steps=False)
    is_labeled = _convert_to_mask(None if names else labeled, len(collection.rows))
    for file, (column, values) in references.items():
        is_labeled |= _match_rows(collection, file, column, values)
    for column in columns:
        if (labels := collection.rows.ids.get(column)) is None:
            raise FxError(f"labeled is {column!r}, which is neither a table file nor a column")
        is_labeled |= pd.Series(labels, dtype="string").fillna("").str.strip().to_numpy() != ""
    if n_samples > (available_count := int((~is_labeled).sum())):
        rows_text = pluralize(available_count, "unlabeled row" if is_labeled.any() else "row")
        raise FxError(f"n_samples is {n_samples}, but the data has only {rows_text}")
    x = compute_points(collection, metric)
    indices = select_representatives(x, int(n_samples), is_labeled, draw_seed(random_state), device)
    if out is not None:
        with transaction.stage_writes():
            write_frame(Path(out), collection.build_table(indices, {}))
    return indices


def _convert_to_mask(labeled: object, row_count: int) -> np.ndarray:
    mask, rows = np.zeros(row_count, bool), np.asarray([] if labeled is None else labeled)
    is_mask = rows.dtype == bool and rows.shape == mask.shape
    is_indices = rows.dtype.kind in "iu" and ((rows >= 0) & (rows < row_count)).all()
    if rows.size:
        if not (is_mask or is_indices):
            raise FxError(
                f"labeled should be positions from 0 to {row_count - 1}, a mask of {row_count} "
                f"booleans, a column name or files; got {labeled!r:.40}"
            )
        mask[rows] = True
    return mask


def _read_references(file: str) -> tuple[str, np.ndarray]:
    """Return the name and cells of the column that identifies rows in an output of `fx sample`."""
    table = Table.from_paths(Location(file).shards, ReadOptions(header=True), as_text=True)
    # Paths still match after files were added, which shifts the row numbers.
    if (column := next((name for name in ("path", "row") if name in table.names), None)) is None:
        raise FxError(f"{file} has no column 'path' or 'row', as an output of fx sample has")
    index = table.names.index(column)
    blocks = (table.align_block(f, block)[0] for f in table.files for block in f.read_blocks())
    cells = [unescape_formulas(cast_to_string(block[index])).drop_null() for block in blocks]
    return column, np.array([cell for chunk in cells for cell in chunk.to_pylist()], object)


def _match_rows(collection: Collection, file: str, column: str, values: np.ndarray) -> np.ndarray:
    keys = (
        collection.row_numbers.astype(str)
        if column == "row"
        else collection.identifiers.get(column, np.empty(0, object))
    )
    if len(unknown_values := values[~pd.Index(values).isin(keys)]):
        raise FxError(f"{file} lists the {column} {unknown_values[0]!r}, which the data lacks")
    return pd.Index(keys).isin(values)

"""Output of a model's features to one file, from one or several processes."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from fx.cluster.kmeans import KMeans
from fx.core.batch import Batch
from fx.core.source import Source
from fx.exceptions import FxError
from fx.io.metadata import build_metadata
from fx.io.tables.blocks import open_arrow_file
from fx.io.tables.column_types import is_numeric
from fx.io.writers import convert_to_table, write_rows
from fx.model import Model
from fx.runtime.distributed import gather_results, get_rank, get_world_size, run_on_rank_zero

_TOP_COLUMN_COUNT = 3
_MIN_FRACTION = 0.1  # Columns with a smaller fraction of a row's error are not listed.


def write_features(
    model: Model,
    source: Source,
    path: Path,
    *,
    encode: bool = False,
    with_errors: bool = False,
    column_types: Mapping[str, pa.DataType] = {},
) -> int:
    """Write identifiers, optional errors and features in row order, and return the row count.

    In Parquet, identifiers that were numbers, booleans or dates get their `column_types` again.
    """
    schema = source.schema
    is_array = path.suffix.lower() == ".npy"
    selection = None if encode or is_array else model.get_selected_columns()
    names, shard = selection or list(model.get_feature_names_out()), source.get_local_shard()

    def compute_extra_columns(batch: Batch) -> dict[str, pa.Array]:
        rows = Source.from_batch(batch, schema)
        columns = _compute_errors(model, rows) if with_errors else {}
        if isinstance(kmeans := model[-1], KMeans):
            features = model[:-1].transform_source(rows)
            columns["cluster"] = pa.array(kmeans.predict(features)).cast(pa.string())
        return columns

    head = source.head
    extra_columns = compute_extra_columns(head.take_rows(slice(1)))
    if name := min(extra_columns.keys() & head.ids, default=None):
        raise FxError(f"{head.source_name} already has a column named {name!r}: rename it")
    metadata = build_metadata(schema, [*head.ids, *extra_columns])

    def build_table(batch: Batch) -> pa.Table:
        if selection is not None:
            frame = model[0].impute_frame(batch)[selection]
            return convert_to_table(batch.replace_values(frame), names)
        features = model.transform_source(Source.from_batch(batch, schema)).collect().values
        table = convert_to_table(batch.replace_values(np.asarray(features)), names)
        for name, column in compute_extra_columns(batch).items():
            # An npy array holds only features, so errors are stored with the text columns.
            index = table.num_columns - len(names)
            table = table.add_column(index, name, column.cast(pa.string()) if is_array else column)
        return table

    tables = map(build_table, shard.iter_with_progress("Transforming"))
    if path.suffix.lower() == ".parquet":
        types = {k: v for k, v in column_types.items() if k in head.ids and _is_castable(v)}
        tables = map(partial(_cast_columns, types), tables)
    if get_world_size() == 1:
        return write_rows(path, tables, metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:50]}."
    temp_dir = Path(run_on_rank_zero(lambda: tempfile.mkdtemp(".partial", prefix, path.parent)))
    try:
        gather_results(lambda: _write_shard(temp_dir / str(get_rank()), tables))
        return run_on_rank_zero(lambda: write_rows(path, _read_shards(temp_dir), metadata))
    finally:
        shutil.rmtree(temp_dir, ignore_errors=True)


def _is_castable(dtype: pa.DataType) -> bool:
    """Return whether Arrow parses its own strings of `dtype`."""
    is_date = pa.types.is_date(dtype) or pa.types.is_timestamp(dtype)
    return is_numeric(dtype) or pa.types.is_boolean(dtype) or is_date


def _cast_columns(types: Mapping[str, pa.DataType], table: pa.Table) -> pa.Table:
    return table.cast(pa.schema(f.with_type(types.get(f.name, f.type)) for f in table.schema))


def _compute_errors(model: Model, rows: Source) -> dict[str, pa.Array]:
    """Return each row's errors and, for a table, its top contributing columns."""
    columns = {"reconstruction_error": pa.array(model.reconstruction_error(rows))}
    with suppress(FxError):  # Only a PCA has control limits. The line above has checked the rows.
        scores = model.score_anomalies(rows)
        columns |= {name: pa.array(scores[name]) for name in ("t2", "anomaly_score")}
    if not rows.schema.is_table:
        return columns
    errors = model.explain_anomalies(rows) if "t2" in columns else model.column_errors(rows)
    matrix = errors.to_numpy()
    sums, top_k = matrix.sum(axis=1), np.argsort(-matrix, axis=1)[:, :_TOP_COLUMN_COUNT]
    fractions = np.take_along_axis(matrix, top_k, axis=1) / np.where(sums > 0, sums, 1)[:, None]
    top_names = np.asarray(errors.columns, object)[top_k]
    labels = [
        ", ".join(f"{n} ({f:.0%})" for n, f in zip(*row, strict=True) if f >= _MIN_FRACTION)
        for row in zip(top_names.tolist(), fractions.tolist(), strict=True)
    ]
    return columns | {"odd_columns": pa.array(labels, pa.string())}


def _write_shard(path: Path, tables: Iterator[pa.Table]) -> None:
    with path.open("wb") as file:
        for table in tables:
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)


def _read_shards(directory: Path) -> Iterator[pa.Table]:
    for process_rank in range(get_world_size()):
        with open_arrow_file(directory / str(process_rank)) as file:
            while file.tell() < file.size():
                yield pa.ipc.open_stream(file).read_all()

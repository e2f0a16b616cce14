"""Rows that are not independent, and so share a fold: copies, and the rows of one group."""

from dataclasses import replace

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from fx.core.batch import Batch
from fx.core.layout import find_columns
from fx.core.schema import Schema
from fx.core.source import Source
from fx.exceptions import FxError
from fx.runtime.arrays import hash_rows, to_tensor

_MAX_EXPECTED_COUNT = 0.1  # Equal rows that independent columns produce this often are no copies.
_MAX_DUPLICATE_FRACTION = 0.1  # A row that is more frequent than this is a common value.


def assign_group_column(source: Source, name: str | None) -> Source:
    """Return `source` with the identifier `name` as the `group_column` of its schema."""
    if name is None:
        return source
    schema = source.schema
    target = replace(schema.target, group_column=find_group_column(source.head, schema, name))
    return replace(source, declared_schema=replace(schema, target=target))


def find_group_column(batch: Batch, schema: Schema, name: str) -> str:
    """Return the table's spelling of the identifier `name`."""
    name = [*batch.ids][find_columns([name], [*batch.ids], batch.source_name)[0]]
    if name == schema.target.name:
        raise FxError(f"{name!r} cannot be both the group and the target")
    return name


def factorize_groups(batch: Batch, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's code in the identifier `name`, and the distinct values."""
    codes, values = pd.factorize(batch.ids[name])
    if codes.min() < 0:
        row = batch.locate_row(int(codes.argmin()))
        raise FxError(f"{row} has no value in the group column {name!r}")
    return codes, values


def join_groups(codes: np.ndarray, other_codes: np.ndarray) -> np.ndarray:
    """Return codes that are equal for rows that a chain of equal codes of either kind connects."""
    offset = int(codes.max()) + 1
    edges = np.ones(len(codes)), (codes, offset + other_codes)
    graph = sp.coo_array(edges, shape=(offset + len(codes),) * 2)
    return pd.factorize(connected_components(graph, directed=False)[1][codes])[0]


def find_duplicates(batch: Batch, is_text: bool = False) -> np.ndarray:
    """Return a code for each row, which is equal for copies.

    In a table of a few discrete columns, independent rows are often equal. Holding them out
    together would test only unseen combinations, so such rows get distinct codes.
    """
    values, row_count = batch.values, len(batch)
    if isinstance(values, pd.DataFrame):
        hashes = pd.util.hash_pandas_object(values, index=False).to_numpy()
    else:
        hashes = hash_rows(values if sp.issparse(values) else to_tensor(values))
    codes = pd.factorize(hashes)[0]
    counts = np.bincount(codes)[codes]
    is_copy = (counts > 1) & (counts <= max(_MAX_DUPLICATE_FRACTION * row_count, 3))
    if is_copy.any() and not is_text and not sp.issparse(values):
        is_table = isinstance(values, pd.DataFrame)
        frame = values if is_table else pd.DataFrame(to_tensor(values).flatten(1).cpu().numpy())
        expected_counts = np.full(row_count, float(row_count))
        for _, column in frame.items():
            value_codes = pd.factorize(column, use_na_sentinel=False)[0]
            expected_counts *= np.bincount(value_codes)[value_codes] / row_count
        is_copy &= expected_counts < _MAX_EXPECTED_COUNT
    return pd.factorize(np.where(is_copy, codes, row_count + np.arange(row_count)))[0]

"""Tables in memory from other libraries: pandas, polars, Arrow and Hugging Face datasets."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fx.exceptions import FxError
from fx.io.item_tables import decode_class_labels, is_file_dtype
from fx.io.tables.dataframes import convert_series


def convert_to_pandas(data: Any) -> Any:
    """Return a table or a list of files as a data frame with class names, or else `data`."""
    if _is_hub_dataset(data):
        data = decode_class_labels(_convert_hub_dataset(data))
    if _is_file_list(data):
        return pd.DataFrame({"file": list(data)})
    return data.to_pandas() if hasattr(data, "to_pandas") else data


def convert_file_table(data: Any) -> pa.Table | None:
    """Return `data` as an Arrow table if it has, or is, a column of file contents."""
    if _is_file_list(data):
        data = convert_to_pandas(data)
    if isinstance(data, pd.DataFrame):
        if not any(_has_file_cells(series) for _, series in data.items()):
            return None
        frame = data if data.index.name is None else data.reset_index()
        return pa.table({str(name): convert_series(series) for name, series in frame.items()})
    if _is_hub_dataset(data):
        data = _convert_hub_dataset(data)
    elif hasattr(data, "to_arrow"):  # polars
        data = data.to_arrow()
    return (
        data if isinstance(data, pa.Table) and any(map(is_file_dtype, data.schema.types)) else None
    )


def _is_file_list(data: Any) -> bool:
    is_sequence = isinstance(data, list | tuple | pd.Series | np.ndarray)
    return is_sequence and np.ndim(data[:0]) == 1 and _has_file_cells(data)


def _has_file_cells(cells: Any) -> bool:
    if getattr(getattr(cells, "dtype", None), "kind", "O") not in "OS":
        return False
    cell = next((cell for cell in cells if cell is not None and cell is not pd.NA), None)
    return isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell)


def _is_hub_dataset(data: object) -> bool:
    return hasattr(data, "with_format") and hasattr(data, "num_rows")


def _convert_hub_dataset(dataset: Any) -> pa.Table:
    """Return the rows that a `datasets.Dataset` selects, undecoded and with their features."""
    if isinstance(dataset, dict):
        raise FxError(f"this dataset has the splits {list(dataset)}: pass one of them")
    table = dataset.with_format("arrow")[:]
    return table.replace_schema_metadata(dataset.features.arrow_schema.metadata)

"""Conversion between input containers (arrays, data frames, sparse matrices) and tensors."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch import Tensor

from fx.exceptions import FxError
from fx.runtime.suppression import suppress_warnings

type Matrix = Tensor | sp.csr_array
"""Numeric rows, dense or sparse."""

type Rows = Matrix | np.ndarray | pd.DataFrame
"""A container that supports row slicing."""


def as_indexable(values: object) -> Any:
    """Return `values` as `Rows`, without a copy if possible."""
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(_cast_array(values, np.float64), np.nan)
    if isinstance(values, Tensor):
        if values.layout == torch.strided:
            return values.detach()
        coo = values.detach().cpu().to_sparse_coo().coalesce()
        return sp.csr_array((coo.values().numpy(), coo.indices().numpy()), shape=coo.shape)
    if isinstance(values, np.memmap | pd.DataFrame):
        return values
    if sp.issparse(values):
        matrix = sp.csr_array(values)
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return matrix
    if hasattr(values, "to_pandas"):  # polars and Arrow
        return as_indexable(values.to_pandas())
    if isinstance(values, list | tuple) and values and isinstance(values[0], str):
        return np.array(values, dtype=object)  # A string dtype would pad to the longest text.
    try:
        return np.asarray(values)
    except ValueError as error:
        raise FxError(f"the rows of X should have equal lengths: {error}") from None


def _cast_array(array: np.ndarray, dtype: type[np.floating]) -> np.ndarray:
    try:
        return array.astype(dtype)
    except ValueError as error:
        raise FxError(f"X should hold numbers: {error}") from None


def get_column_names(values: object) -> list[str] | None:
    """Return a data frame's column names as strings, or None if the columns are unnamed."""
    if not isinstance(values, pd.DataFrame):
        return None
    columns = values.columns
    if columns.inferred_type == "string" and not columns.hasnans:
        return columns.tolist()
    return None if columns.equals(pd.RangeIndex(len(columns))) else list(map(str, columns))


def take_rows(values: Rows, rows: slice | np.ndarray) -> Any:
    return values.iloc[rows] if isinstance(values, pd.DataFrame) else values[rows]


def concatenate_rows(chunks: Sequence[Any]) -> Any:
    """Concatenate `chunks`, which must all have the same container type, along the first axis."""
    head = chunks[0]
    if len(chunks) == 1:
        return head
    if isinstance(head, Tensor):
        return torch.cat(list(chunks))
    if isinstance(head, pd.DataFrame):
        frame = pd.concat(chunks, ignore_index=True)
        # pandas drops the dtype category if the chunks have different categories.
        lost_names = set(head.select_dtypes("category")) - set(frame.select_dtypes("category"))
        return frame.astype(dict.fromkeys(lost_names, "category")) if lost_names else frame
    return sp.vstack(chunks, format="csr") if sp.issparse(head) else np.concatenate(chunks)


def concatenate_stream(chunks: Iterator[Tensor], row_count: int) -> Tensor:
    """Concatenate `chunks` into `row_count` preallocated rows, releasing each once it is copied."""
    head = next(chunks)
    output, offset = allocate_rows(head, row_count), 0
    for chunk in chain([head], chunks):
        output[offset : offset + len(chunk)] = chunk
        offset += len(chunk)
    return output


def allocate_rows(template: Tensor, row_count: int) -> Tensor:
    """Allocate `row_count` rows with the row shape, dtype and device of `template`."""
    shape = (row_count, *template.shape[1:])
    if not template.is_cpu or 0 in shape:
        return template.new_empty(shape)
    # NumPy requests huge pages, which makes the first write four times faster.
    buffer = torch.from_numpy(np.empty(math.prod(shape) * template.itemsize, np.uint8))
    return buffer.view(template.dtype).view(shape)


def to_tensor(values: Rows) -> Tensor:
    """Convert dense values to a tensor. It may share their memory, so treat it as read-only."""
    if isinstance(values, Tensor):
        if values.is_complex():
            raise FxError("Complex data not supported")
        return values.to(torch.uint8).float() if values.dtype == torch.bool else values
    array = _convert_frame(values) if isinstance(values, pd.DataFrame) else values
    kind = array.dtype.kind
    if kind == "c":
        raise FxError("Complex data not supported")
    if kind in "mM":
        raise FxError("expected numbers, not dates or durations")
    if kind not in "fiu" or array.dtype.itemsize > 8 or (kind == "u" and array.dtype.itemsize > 1):
        array = _cast_array(array, np.float32 if array.itemsize <= 2 else np.float64)
    elif not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="))
    # from_numpy is faster, but warns about read-only memory.
    return torch.from_numpy(array) if array.flags.writeable else torch.from_dlpack(array)


def _convert_frame(frame: pd.DataFrame) -> np.ndarray:
    dtypes = set(frame.dtypes.tolist())
    if all(isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in dtypes):
        return frame.to_numpy()
    numeric_types = {"integer", "floating", "mixed-integer-float", "decimal", "boolean"}
    for name, dtype in frame.dtypes.items():
        if dtype.kind not in "fiub" and pd.api.types.infer_dtype(frame[name]) not in numeric_types:
            raise FxError(
                f"column {name!r} does not hold numbers: drop it, or encode it with "
                "fx.TablePreparation"
            )
    return frame.to_numpy(dtype=np.float64, na_value=np.nan)


def to_sparse_tensor(matrix: sp.csr_array, device: torch.device) -> Tensor:
    """Convert a SciPy CSR matrix to a torch CSR tensor on `device`."""
    offsets, columns, values = map(to_tensor, (matrix.indptr, matrix.indices, matrix.data))
    tensor = torch.sparse_csr_tensor(offsets, columns, values, matrix.shape, check_invariants=False)
    return tensor.to(device)


with suppress_warnings():  # Consume torch's once-per-process warning that CSR is in beta.
    torch.zeros(1, 1, device="cpu").to_sparse_csr()


def get_dtype(x: Matrix) -> torch.dtype:
    return (x if isinstance(x, Tensor) else to_tensor(x.data[:0])).dtype


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return float32 if it can represent all values of `dtype`, and float64 otherwise."""
    fits_float32 = dtype.itemsize <= 2 or dtype == torch.float32
    return torch.float32 if fits_float32 else torch.float64


def as_float(x: Tensor) -> Tensor:
    return x.to(get_compute_dtype(x.dtype))


def get_epsilon(dtype: torch.dtype) -> float:
    """Return the machine epsilon of `dtype`, or 0 for an integer dtype."""
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


def hash_rows(x: Matrix) -> np.ndarray:
    """Return a 64-bit hash of each row of a tensor or CSR matrix. It depends on the device."""
    if not isinstance(x, Tensor):
        bounds = x.indptr[1:-1]
        rows = zip(np.split(x.indices, bounds), np.split(x.data, bounds), strict=True)
        return np.array([hash((i[v != 0].tobytes(), v[v != 0].tobytes())) for i, v in rows])
    x = as_float(x) + 0.0 if x.is_floating_point() else x  # -0.0 becomes 0.0
    if x.is_cpu:
        return np.array([hash(row.tobytes()) for row in x.numpy()])
    # Hash each value's bits plus a column offset with SplitMix64. Integer overflow wraps.
    bits = x.view(torch.int32 if x.itemsize == 4 else torch.int64) if x.is_floating_point() else x
    hashes = bits.flatten(1) + torch.arange(bits[0].numel(), device=x.device) * -0x61C8864680B583EB
    for multiplier in (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15, 1):
        hashes = ((hashes >> 30 & (1 << 34) - 1) ^ hashes) * multiplier
    return hashes.sum(dim=1).cpu().numpy()


def match_input_type(output: Tensor, X: object) -> Any:
    """Return `output` as a tensor on `X`'s device if `X` is a tensor, else as a NumPy array."""
    return output.to(X.device) if isinstance(X, Tensor) else output.cpu().numpy()


def cast_to_int_if_exact(values: np.ndarray) -> np.ndarray:
    """Cast `values` to int64 if all are integers. Floats above 2^53 do not count as integers."""
    is_exact = values.dtype.kind != "f" or ((values % 1 == 0) & (abs(values) <= 2**53)).all()
    return values.astype(np.int64) if is_exact else values

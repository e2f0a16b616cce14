"""Single-pass computation of a source's moments, across threads and processes."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial, reduce

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fx.core.batch import Batch
from fx.core.layout import Layout
from fx.core.source import Source
from fx.exceptions import FxError
from fx.linalg.moments import MAX_COLUMNS, Moments
from fx.runtime.memory import MAX_CACHE_BYTES, get_chunk_size, retry_on_oom
from fx.runtime.parallel import get_worker_count, parallel_map


def accumulate_moments(
    source: Source,
    to_matrix: Callable[[Batch], Batch],
    layout: Layout,
    device: torch.device,
    *,
    use_labels: bool,
    scatter_dtype: torch.dtype | None,
) -> Moments:
    """Return the moments of all rows. `to_matrix` converts a batch to a matrix on `device`."""
    n_features = layout.n_features
    if scatter_dtype and n_features > MAX_COLUMNS:
        raise FxError(
            f"this method needs a covariance matrix, which is limited to {MAX_COLUMNS:,} "
            f"columns; the data has {n_features:,}"
        )
    max_rows, min_rows = _get_chunk_bounds(n_features, device, scatter_dtype is not None)
    is_cpu = device.type == "cpu"

    def reduce_chunk(batches: list[Batch]) -> Moments:
        if is_cpu:
            return compute_moments(batches)
        starts = np.cumsum([0, *map(len, batches)]).tolist()

        def reduce_slice(span: slice) -> Moments:
            slices = (slice(max(span.start - i, 0), max(span.stop - i, 0)) for i in starts)
            return compute_moments([*filter(len, map(Batch.take_rows, batches, slices))])

        return reduce(partial(Moments.merge, in_place=True), retry_on_oom(reduce_slice, starts[-1]))

    pending_checks: list[tuple[Tensor, list[Batch]]] = []  # (sum of squares, last GPU chunk)

    def compute_moments(batches: list[Batch]) -> Moments:
        chunk = [to_matrix(batch) for batch in batches]
        # The check synchronizes the GPU, so run it after the upload, which overlaps the matmul.
        while pending_checks:
            require_finite(*pending_checks.pop())
        for batch in chunk if use_labels else ():
            require_labels(batch)
        rows = Batch.from_batches(chunk)
        labels = rows.labels if use_labels else None
        moments = Moments.from_dense(rows.values, labels, rows.weights, scatter_dtype=scatter_dtype)
        if is_cpu:
            require_finite(moments.squares.sum(), chunk)
        else:
            pending_checks.append((moments.squares.sum(), chunk))
        return moments

    def require_finite(sum_of_squares: Tensor, chunk: list[Batch]) -> None:
        if math.isfinite(sum_of_squares):
            return
        for batch in chunk:
            layout.require_finite(batch)
        if scatter_dtype != torch.float32:
            raise FxError(f"{chunk[0].source_name} holds values too large to square: rescale it")

    def compute_local_moments() -> Moments | None:
        totals, n_rows = None, len(source.in_memory_batch or ())
        is_small = n_rows * n_features < 1 << 18 or (scatter_dtype and 2 * n_rows < n_features)
        if source.in_memory_batch and n_rows <= max_rows and is_small:
            totals = reduce_chunk([source.in_memory_batch])
        else:
            # Each worker holds one float32 and one float64 scatter matrix.
            scatter_bytes = 12 * n_features**2 * get_worker_count() if scatter_dtype else 0
            has_memory = n_features <= 2048 or scatter_bytes <= MAX_CACHE_BYTES // 2
            with closing(_iter_chunks(source, max_rows, min_rows)) as chunks:
                for moments in parallel_map(reduce_chunk, chunks, enabled=is_cpu and has_memory):
                    totals = moments if totals is None else totals.merge(moments, in_place=True)
        while pending_checks:
            require_finite(*pending_checks.pop())
        return totals.to("cpu") if totals and source.is_distributed else totals

    rank_moments = list(filter(None, source.gather_results(compute_local_moments)))
    if not rank_moments:
        raise FxError("there are no rows to fit")
    moments = reduce(Moments.merge, rank_moments).to(device)
    # Promoting mixed dtypes to a common one does not increase a column's precision.
    if layout.names and (precisions := source.schema.precisions):
        eps = moments.rounding.new_tensor([precisions.get(name, 0.0) for name in layout.names])
        moments.rounding = moments.rounding.maximum(eps)
    return moments


def _get_chunk_bounds(n_features: int, device: torch.device, has_scatter: bool) -> tuple[int, int]:
    """Return the maximum and the minimum number of rows per chunk."""
    is_cpu, cpu_rows = device.type == "cpu", max(min(get_chunk_size(4 * n_features), 1 << 15), 32)
    max_rows = cpu_rows if is_cpu else get_chunk_size(n_features, device)
    if has_scatter:  # Amortize the passes over the scatter matrix that end each chunk.
        max_rows = max(max_rows, min(6 * n_features, MAX_CACHE_BYTES // 16 // n_features))
    min_rows = max(4 * n_features, (1 << 16) // n_features) if is_cpu else max_rows
    return max_rows, min(max_rows // 2, min_rows)


def _iter_chunks(source: Source, max_rows: int, min_rows: int) -> Generator[list[Batch]]:
    """Split in-memory rows into chunks of `max_rows`, or group streamed ones up to `min_rows`."""
    if rows := source.in_memory_batch:
        batches = map(rows.take_rows, rows.get_chunk_slices(max_rows))
        source = Source([lambda: batches], source.row_count)
    chunk, row_count = [], 0
    for batch in source.iter_with_progress("Reading"):
        chunk.append(batch)
        row_count += len(batch)
        if rows or row_count >= min_rows:
            yield chunk
            chunk, row_count = [], 0
    if chunk:
        yield chunk


def require_labels(batch: Batch, *, classes: bool = True) -> None:
    """Raise if a label is missing or, with `classes`, is not an integer or a string."""
    labels = batch.labels
    if labels is None:
        raise FxError(f"{batch.source_name} has no labels, and this method requires y")
    if labels.ndim != 1:
        raise FxError(f"y should be a 1d array, one label per row; got shape {labels.shape}")
    missing_mask = ~np.isfinite(labels) if labels.dtype.kind == "f" else pd.isna(labels)
    if missing_mask.any():
        index = int(missing_mask.argmax())
        raise FxError(f"{batch.locate_row(index)} has no label: y is NaN, infinite or empty")
    if classes and labels.dtype.kind == "f" and (fraction_mask := labels % 1 != 0).any():
        index = int(fraction_mask.argmax())
        raise FxError(
            f"Unknown label type: continuous ({batch.locate_row(index)} has {labels[index]}). "
            "This method needs classes: integers or strings"
        )

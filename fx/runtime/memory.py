"""Memory limits, chunk sizes and out-of-memory handling."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fx.runtime.arrays import concatenate_stream

MAX_CACHE_BYTES = 1 << 30
"""Data that is read more than once is kept in memory up to this size, and streamed above it."""

CPU_BATCH_NUMEL = 3 << 20
"""Elements per batch: amortizes Python's overhead, and fits in a CPU's shared cache."""

CORE_CHUNK_NUMEL = 1 << 19
"""Elements per chunk that is read many times, and so should fit in one core's cache."""

GPU_CHUNK_NUMEL = 1 << 25
"""Elements per GPU operation: amortizes the kernel launch overhead."""


def get_chunk_size(
    row_size: int, device: torch.device | None = None, *, reused: bool = False
) -> int:
    """Return the rows per chunk for `row_size` elements per row. `reused` chunks are smaller."""
    is_gpu = device is not None and device.type != "cpu"
    numel = GPU_CHUNK_NUMEL if is_gpu else CORE_CHUNK_NUMEL if reused else CPU_BATCH_NUMEL
    return max(1, numel // max(row_size, 16))


def has_free_memory(device: torch.device, byte_count: float) -> bool:
    """Return whether a GPU has `byte_count` free bytes, plus as many for intermediate results."""
    return 2 * byte_count <= torch.cuda.mem_get_info(device)[0]


def retry_on_oom[R](function: Callable[[slice], R], n_rows: int, start: int = 0) -> Iterator[R]:
    """Yield `function` of a slice of `n_rows` rows, halving the slice recursively on OOM."""
    try:
        output = function(slice(start, start + n_rows))
    except torch.OutOfMemoryError:
        if n_rows <= 1:
            raise
    else:
        yield output
        return
    # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
    yield from retry_on_oom(function, n_rows // 2, start)
    yield from retry_on_oom(function, n_rows - n_rows // 2, start + n_rows // 2)


@contextmanager
def translate_oom_error(operation: str, hint: str) -> Iterator[None]:
    """Replace the allocator's out-of-memory report with a one-line error that includes `hint`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        message = f"{operation} ran out of GPU memory: {hint}, or set device to cpu"
        raise torch.OutOfMemoryError(message) from error
    except RuntimeError as error:  # torch has no exception type for a host allocation failure.
        if "can't allocate memory" not in str(error) and "bad_alloc" not in str(error):
            raise
        raise MemoryError(f"{operation} ran out of memory: {hint}") from error


def apply_in_chunks(function: Callable[[Tensor], Tensor], row_size: int, rows: Tensor) -> Tensor:
    """Apply `function`, which allocates up to `row_size` elements per row, chunk by chunk."""
    chunk_size = get_chunk_size(2 * row_size, rows.device)
    if len(rows) <= chunk_size:
        return function(rows)
    return concatenate_stream(map(function, rows.split(chunk_size)), len(rows))

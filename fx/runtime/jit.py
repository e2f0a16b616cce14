"""Numba compilation of kernels, and their parallel execution over row ranges."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor

from fx.runtime.parallel import limit_intra_op_threads

type Kernel = Callable[..., object]

_MIN_CHUNK_COST = 200_000


def compile_kernel(function: Kernel, *, fastmath: bool = True) -> Any:
    """Compile `function` lazily as a Numba kernel that releases the GIL and is cached on disk."""
    import numba

    jit = partial(numba.njit, nogil=True, fastmath=fastmath, error_model="numpy")
    try:  # Numba caches next to the source or, if that is read-only, in the user's cache directory.
        dispatcher: Any = jit(cache=True)(function)
    except RuntimeError:  # Neither directory is writable.
        return jit()(function)
    save_overload = dispatcher._cache.save_overload

    def try_save_overload(*args: object) -> None:
        with suppress(OSError):  # Numba would fail the call if the disk is full.
            save_overload(*args)

    dispatcher._cache.save_overload = try_save_overload
    return dispatcher


@dataclass(frozen=True)
class KernelPool:
    """A pool of background threads, which the calling thread joins when it awaits a result."""

    pool: ThreadPoolExecutor | None = None
    thread_count: int = 0

    @classmethod
    @contextmanager
    def open_pool(cls, enabled: bool = True) -> Iterator["KernelPool"]:
        with limit_intra_op_threads(enabled) as core_count:
            thread_count = max(core_count - 1, 0)
            with ThreadPoolExecutor(thread_count or 1) as pool:
                yield cls(pool, thread_count)

    def submit_kernel(
        self, kernel: Kernel, n_rows: int, cost: int, *args: object, chunks_per_thread: int = 16
    ) -> Callable[[], Any]:
        """Run `kernel(start, stop, *args)` in the background, and return a completion function.

        That function processes the remaining chunks and returns the last argument, the output.
        """
        kernel_args = [arg.numpy() if isinstance(arg, Tensor) else arg for arg in args]
        n_chunks = max(1, min(cost // _MIN_CHUNK_COST, chunks_per_thread * (self.thread_count + 1)))
        row_ranges = iter([*pairwise(n_rows * i // n_chunks for i in range(n_chunks + 1))])

        def process_chunks() -> None:
            for start, stop in row_ranges:
                kernel(start, stop, *kernel_args)

        n_threads = min(self.thread_count, n_chunks) if cost > _MIN_CHUNK_COST else 0
        futures = [self.pool.submit(process_chunks) for _ in range(n_threads) if self.pool]

        def wait_for_result() -> object:
            process_chunks()
            for future in futures:
                future.result()
            return args[-1]

        return wait_for_result

"""Thread pools and intra-op thread limits that do not affect the host program's other threads."""

import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from itertools import chain, islice
from pathlib import Path

import joblib
import torch
from threadpoolctl import LibController, ThreadpoolController


class ForkSafeLock:
    """A reentrant lock that is reset in a forked child, where its owner may no longer exist."""

    def __init__(self) -> None:
        self._reset_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()


class SharedSetting:
    """A reference-counted override of a process-wide setting. The last thread restores it."""

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._ref_count = 0
        self._exit_stack = ExitStack()

    @contextmanager
    def apply_override(self, override: Callable[[ExitStack], object]) -> Iterator[None]:
        """Call `override`, which changes the setting and pushes undo callbacks onto the stack."""
        with self._lock:
            override(self._exit_stack)
            self._ref_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._ref_count -= 1
                if not self._ref_count:
                    self._exit_stack.close()


def parallel_map[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    enabled: bool = True,
    worker_count: int | None = None,
    prefetch: int = 1,
) -> Generator[R, None, None]:
    """Map `function` over `items` in order, on single-threaded workers if `enabled`.

    By default the workers take all cores, and the calling thread is limited to one until the
    generator ends or is closed. With `worker_count` they run in the background, and the caller
    keeps its threads. At most `prefetch` items wait for a worker, so memory is bounded.
    """
    with limit_intra_op_threads(enabled and worker_count is None) as core_count:
        worker_count = worker_count if enabled and worker_count is not None else core_count
        items = iter(items)
        first_items = list(islice(items, 2))
        is_single, items = len(first_items) < 2, chain(iter(first_items), items)
        del first_items
        if is_single or worker_count < 1:
            yield from map(function, items)
            return
        pool = ThreadPoolExecutor(worker_count, initializer=_set_torch_threads, initargs=(1,))
        futures: deque[Future[R]] = deque()
        try:
            for item in items:
                futures.append(pool.submit(function, item))
                if len(futures) > worker_count + prefetch:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


@cache
def count_available_cores() -> int:
    """Return the usable core count, given the CPU affinity and the container's CPU quota."""
    return joblib.cpu_count()


def get_worker_count(*, per_rank: bool = False) -> int:
    """Return torch's thread count, capped at the number of available cores.

    With `per_rank`, return at least this process's fraction of the cores under torchrun, which sets
    OMP_NUM_THREADS=1 and so would leave one image decoding thread per GPU.
    """
    core_count = count_available_cores()
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) if per_rank else 0
    min_count = core_count // process_count if process_count else 1
    return max(min(torch.get_num_threads(), core_count), min_count)


def enforce_cpu_quota() -> AbstractContextManager[None]:
    """Cap library threads at the worker count. In a container they default to the host's cores."""
    worker_count = get_worker_count()
    return _limit_threads(worker_count) if worker_count < torch.get_num_threads() else nullcontext()


@contextmanager
def limit_intra_op_threads(enabled: bool = True) -> Iterator[int]:
    """Make every operator single-threaded, and yield the number of workers to use.

    One batch per core stays in cache, needs no synchronization, and keeps idle OpenMP and OpenBLAS
    threads from contending. A count of 0 means "run in the calling thread": it is yielded if
    `enabled` is false or this thread has only one core.
    """
    if not enabled:
        yield 0
        return
    worker_count = get_worker_count()
    with _limit_threads(1):
        yield worker_count if worker_count > 1 else 0


_blas_thread_limit = SharedSetting()


@contextmanager
def _limit_threads(thread_count: int) -> Iterator[None]:
    def limit_blas(exit_stack: ExitStack) -> None:
        for library in _get_libraries("blas"):
            if (old_count := library.get_num_threads()) > thread_count:
                exit_stack.callback(library.set_num_threads, old_count)
                library.set_num_threads(thread_count)

    with _blas_thread_limit.apply_override(limit_blas), _set_torch_threads(thread_count):
        yield


def _set_torch_threads(thread_count: int) -> ExitStack:
    """Set torch's thread count for the calling thread only, until the result is closed.

    `torch.set_num_threads` would also change the default of threads that start in the meantime.
    """
    exit_stack = ExitStack()
    torch.get_num_threads()  # A thread's first call applies that default, so trigger it now.
    for library in _get_libraries("openmp"):
        exit_stack.callback(library.set_num_threads, library.get_num_threads())
        library.set_num_threads(thread_count)
    if set_mkl := _load_mkl_setter():
        exit_stack.callback(set_mkl, set_mkl(thread_count))  # It returns the previous value.
    return exit_stack


@cache
def _get_libraries(user_api: str) -> list[LibController]:
    return ThreadpoolController().select(user_api=user_api).lib_controllers


@cache
def _load_mkl_setter() -> Callable[[int], int] | None:
    """Return MKL's thread count setter. threadpoolctl misses MKL, which is linked into torch."""
    library_path = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
    if not library_path.exists():
        return None
    return getattr(ctypes.CDLL(str(library_path)), "MKL_Set_Num_Threads_Local", None)


def _stop_openmp_threads() -> None:
    """Stop GNU OpenMP's threads before a fork, because the child would deadlock waiting for them.

    Both processes start new threads on demand.
    """
    for library in _get_libraries("openmp"):
        if library.prefix == "libgomp" and hasattr(library.dynlib, "omp_pause_resource_all"):
            library.dynlib.omp_pause_resource_all(1)  # omp_pause_soft keeps the settings


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_openmp_threads)

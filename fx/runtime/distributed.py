"""Coordination among the processes that `torchrun` starts."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fx.runtime.devices import resolve_device

_PEER_EXITED_MESSAGE = "another process of this run has ended, so this one stops"


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    # Before initialization, the processes that Lightning starts know only their local rank.
    return dist.get_rank() if _is_initialized() else int(os.environ.get("LOCAL_RANK", 0))


def get_world_size() -> int:
    return dist.get_world_size() if _is_initialized() else 1


@contextmanager
def join_process_group() -> Iterator[None]:
    """Initialize the process group and select this rank's GPU, if running under `torchrun`."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1 or _is_initialized():
        yield
        return
    has_gpu = resolve_device("auto").type == "cuda"
    if has_gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    # Uneven shards can finish far apart, so the heartbeat, not the timeout, detects a dead peer.
    backend = "cpu:gloo,cuda:nccl" if has_gpu else "gloo"
    dist.init_process_group(backend, timeout=timedelta(days=7))
    stop_event = threading.Event()
    heartbeat_group = dist.new_group(backend="gloo", timeout=timedelta(minutes=5))
    heartbeat_thread = threading.Thread(
        target=_run_heartbeat, args=(heartbeat_group, stop_event), daemon=True
    )
    heartbeat_thread.start()
    try:
        yield
    except (ValueError, OSError) as error:
        if getattr(error, "shared", False):  # Every rank raises and reports this error.
            stop_event.set()
            heartbeat_thread.join()
        raise
    stop_event.set()
    heartbeat_thread.join()
    dist.destroy_process_group()


def _run_heartbeat(group: dist.ProcessGroup, stop_event: threading.Event) -> None:
    """Exit this process as soon as a peer dies. Return when all processes have finished."""
    while True:
        active_count = torch.tensor([int(not stop_event.wait(1))])
        try:
            dist.all_reduce(active_count, group=group)
        except RuntimeError:
            print(f"fx: error: {_PEER_EXITED_MESSAGE}", file=sys.stderr, flush=True)
            os._exit(1)
        if not active_count:
            return


def gather_results[T](function: Callable[[], T]) -> list[T]:
    """Return each rank's result of `function`, in rank order. An error is raised on all ranks."""
    if not _is_initialized():
        return [function()]
    try:
        outcome: T | Exception = function()
    except (ValueError, OSError) as error:
        outcome = error
    outcomes: list[Any] = [None] * get_world_size()
    try:
        dist.all_gather_object(outcomes, outcome)
    except RuntimeError as error:
        raise ConnectionError(_PEER_EXITED_MESSAGE) from error
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            outcome.__dict__["shared"] = True
            raise outcome
    return outcomes


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only, and return its result on every rank."""
    is_rank_zero = get_rank() == 0 or not _is_initialized()
    return gather_results(lambda: [function()] if is_rank_zero else [])[0][0]

"""Host-GPU transfers that overlap with computation."""

from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

BUFFER_BYTES = 16 << 20
_BUFFER_COUNT = 4
_MIN_STAGED_BYTES = 1 << 16  # The driver performs smaller uploads without synchronizing.

_copy_streams: dict[torch.device, torch.cuda.Stream] = {}


def upload_tensor(values: Tensor, device: torch.device) -> Tensor:
    """Return `values.to(device)`, in the same dtype, without waiting for the GPU's queued work.

    A copy from pageable memory synchronizes, and reaches only a fraction of the bus bandwidth. Here
    the host fills pinned buffers in rotation, and a side stream copies each while the next is
    filled. torch's allocator reuses a pinned buffer once its copy has finished.
    """
    if device.type != "cuda" or not values.is_cpu or values.requires_grad:
        return values.to(device)
    if values.nbytes < _MIN_STAGED_BYTES:
        return values.to(device, non_blocking=not values.is_pinned())
    compute_stream = torch.cuda.current_stream(device)
    if device not in _copy_streams:
        _copy_streams[device] = torch.cuda.Stream(device)
    copy_stream = _copy_streams[device]
    rows_per_buffer = max(1, BUFFER_BYTES * len(values) // values.nbytes)
    copy_events: deque[torch.cuda.Event] = deque()
    with torch.cuda.stream(copy_stream):
        output = torch.empty(values.shape, dtype=values.dtype, device=device)
        chunk_pairs = zip(values.split(rows_per_buffer), output.split(rows_per_buffer), strict=True)
        for source, target in chunk_pairs:
            if len(copy_events) == _BUFFER_COUNT:
                copy_events.popleft().synchronize()
            buffer = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
            target.copy_(buffer.copy_(source), non_blocking=True)
            copy_events.append(copy_stream.record_event())
    compute_stream.wait_stream(copy_stream)
    output.record_stream(compute_stream)
    return output


class AsyncDownload:
    """An asynchronous copy to the host. Waiting for it does not wait for work queued later."""

    def __init__(self, values: Tensor) -> None:
        self._event = None
        if values.is_cpu or values.nbytes > _BUFFER_COUNT * BUFFER_BYTES:
            self._values = values.cpu()
            return
        self._values = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
        self._values.copy_(values, non_blocking=True)
        self._event = torch.cuda.current_stream(values.device).record_event()

    def wait(self) -> Tensor:
        """Return the values in pageable memory."""
        if self._event is None:
            return self._values
        self._event.synchronize()
        output = torch.empty(self._values.shape, dtype=self._values.dtype, device="cpu")
        return output.copy_(self._values)


def prefetch_items[T](items: Iterable[T]) -> Iterator[T]:
    """Yield each item once the next has been produced, so that a GPU always has queued work."""
    queue: deque[T] = deque()
    for item in items:
        queue.append(item)
        if len(queue) > 1:
            yield queue.popleft()
    yield from queue

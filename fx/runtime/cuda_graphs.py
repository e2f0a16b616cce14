"""CUDA graphs for steps that launch many small kernels and run hundreds of times."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Generator, Tensor

from fx.runtime.parallel import ForkSafeLock

_capture_lock = ForkSafeLock()  # torch allows one capture at a time in a process
_side_streams: dict[torch.device, torch.cuda.Stream] = {}  # Each has its own allocator cache.


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector in the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GraphedStep:
    """A wrapper that, on a GPU, captures `step` on the second call and replays it afterward.

    A replay runs no Python, so `step` must not synchronize, and whatever varies between calls must
    be an argument or a tensor updated in place. Float arguments are passed as tensors. Each replay
    overwrites the previous result. Arguments whose shapes differ from the first call's run eagerly.
    `generator` is the random generator that `step` uses, if any.

    Destroying a graph during another capture invalidates that capture. The owner must therefore
    call `release_graph` or use a `with` block, instead of relying on garbage collection.
    """

    def __init__(
        self, step: Callable[..., Any], device: torch.device, generator: Generator | None = None
    ) -> None:
        self.step, self.device, self.generator = step, device, generator
        self._inputs: list[Tensor] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._output: object = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release_graph()

    def release_graph(self) -> None:
        """Destroy the graph. Later calls capture a new one."""
        with _capture_lock:
            self._inputs = self._graph = self._output = None

    def __call__(self, *args: Tensor | float) -> Any:
        if self.device.type != "cuda":
            return self.step(*args)
        if self._inputs is None:  # Warm-up call: libraries allocate plans and workspaces.
            self._inputs = [self._as_tensor(arg).clone() for arg in args]
            with self._use_side_stream():
                return self.step(*self._inputs)
        if [buffer.shape for buffer in self._inputs] != [getattr(arg, "shape", ()) for arg in args]:
            return self.step(*map(self._as_tensor, args))
        for buffer, argument in zip(self._inputs, args, strict=True):
            buffer.copy_(argument) if isinstance(argument, Tensor) else buffer.fill_(argument)
        if self._graph is None:
            self._graph = self._capture_graph(self._inputs)
        self._graph.replay()
        return self._output

    def _as_tensor(self, value: Tensor | float) -> Tensor:
        return value if isinstance(value, Tensor) else torch.full((), value, device=self.device)

    def _capture_graph(self, inputs: list[Tensor]) -> torch.cuda.CUDAGraph:
        """Capture `step`. Unlike `torch.cuda.graph`, keep the allocator cache (slow to refill)."""
        with self._use_side_stream(), pause_garbage_collection():
            graph = torch.cuda.CUDAGraph()
            # Later versions register the generator automatically, and warn on an explicit call.
            if self.generator is not None and torch.__version__ < "2.16":
                graph.register_generator_state(self.generator)
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._output = self.step(*inputs)
            finally:
                graph.capture_end()
        return graph

    @contextmanager
    def _use_side_stream(self) -> Iterator[None]:
        """Run the block on a side stream, because CUDA cannot capture the default stream."""
        main_stream = torch.cuda.current_stream(self.device)
        if self.device not in _side_streams:
            _side_streams[self.device] = torch.cuda.Stream(self.device)
        side_stream = _side_streams[self.device]
        with _capture_lock:
            side_stream.wait_stream(main_stream)
            with torch.cuda.stream(side_stream):
                yield
            main_stream.wait_stream(side_stream)

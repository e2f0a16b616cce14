"""Triton kernels on the simulated device, run by Triton's interpreter.

The interpreter is slow, so fx uses its torch fallbacks unless a test calls `interpret_kernels`.
Each array is padded with sentinel bytes, which detect out-of-bounds writes and corrupt the result
of out-of-bounds reads.
"""

from contextlib import contextmanager

import simulated_cuda
import torch
from torch.utils._mode_utils import no_dispatch

from fx.runtime import triton_loader

_GUARD_BYTES = 4096
_SENTINEL = 0xFF  # NaN as a float of any size, and -1 as an integer

_original_loader = triton_loader._import_verified_module


def install_interpreter():
    """Patch Triton's interpreter. Set TRITON_INTERPRET=1 before importing Triton."""
    from triton.runtime.interpreter import InterpretedFunction

    original_run = InterpretedFunction.run

    def run_on_device(kernel, *arguments, **options):
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        assert all(tensor.is_cuda and tensor.is_contiguous() for tensor in tensors)
        run_guarded_kernel = lambda: _run_guarded_kernel(original_run, kernel, arguments, options)  # noqa: E731
        simulated_cuda.launch_kernel(kernel.__name__, run_guarded_kernel)

    InterpretedFunction.run = run_on_device
    triton_loader._import_verified_module = lambda *_: None


@contextmanager
def interpret_kernels():
    stub_loader, triton_loader._import_verified_module = (
        triton_loader._import_verified_module,
        _original_loader,
    )
    try:
        yield
    finally:
        triton_loader._import_verified_module = stub_loader


def _run_guarded_kernel(run_kernel, kernel, arguments, options):
    guarded_buffers, operands = [], []
    with no_dispatch():
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                original_tensor = argument.host_tensor
                buffer = torch.full(
                    (original_tensor.nbytes + 2 * _GUARD_BYTES,), _SENTINEL, dtype=torch.uint8
                )
                payload = buffer[_GUARD_BYTES:-_GUARD_BYTES].view(original_tensor.dtype)
                argument = payload.view(original_tensor.shape).copy_(original_tensor)
                guarded_buffers.append((buffer, original_tensor, argument))
            operands.append(argument)
        run_kernel(kernel, *operands, **options)
        for buffer, original_tensor, guarded_copy in guarded_buffers:
            guard_bytes = torch.cat([buffer[:_GUARD_BYTES], buffer[-_GUARD_BYTES:]])
            assert (guard_bytes == _SENTINEL).all(), f"{kernel.__name__} wrote out of bounds"
            original_tensor.copy_(guarded_copy)

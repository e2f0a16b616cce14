"""Loading and launching of Triton kernels, which are first verified against a torch reference."""

import warnings
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from fx.runtime.devices import use_full_precision

_reported_failures: set[str] = set()


def load_kernels(module_name: str, device: torch.device, *variant: int) -> ModuleType | None:
    """Return a module of Triton kernels, or None if the caller must fall back to torch.

    The module's `check_kernels(device, *variant)` runs once per device and variant. It compiles the
    kernels and raises if they differ from the torch reference on a small input. `variant` holds the
    values that select a compiled specialization, such as the embedding dimension.
    """
    return _import_verified_module(module_name, device, variant) if device.type == "cuda" else None


def launch_kernel(kernel: Any, grid: int | tuple[int, ...], *args: Any) -> None:
    """Run `grid` programs of a kernel on the device of its first argument."""
    with torch.cuda.device(args[0].device):
        kernel[grid if isinstance(grid, tuple) else (grid,)](*args, enable_fp_fusion=True)


@cache
def _import_verified_module(
    module_name: str, device: torch.device, variant: tuple[int, ...]
) -> ModuleType | None:
    try:
        module = import_module(module_name)
        with use_full_precision(device):
            module.check_kernels(device, *variant)
    except torch.OutOfMemoryError:
        raise
    except AssertionError:
        message = f"the Triton kernels in {module_name} differ from their torch reference"
    except Exception as error:  # The type differs for a missing compiler, header or driver.
        reason = str(error).strip().partition("\n")[0][:120]
        message = f"Triton cannot compile kernels for {device} ({type(error).__name__}: {reason})"
    else:
        return module
    if (category := message.partition(" (")[0]) not in _reported_failures:
        _reported_failures.add(category)
        warnings.warn(f"{message}, so fx uses slower torch operators", stacklevel=1)
    return None

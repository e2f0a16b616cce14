"""Device selection, and settings for floating-point precision and reproducibility."""

import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from fx.exceptions import FxError
from fx.runtime.compat import has_avx512_bfloat16, is_cuda_unusable_after_fork
from fx.runtime.parallel import SharedSetting, enforce_cpu_quota

_backends: Any = torch.backends
_CPU_BACKENDS = (_backends, _backends.mkldnn.matmul, _backends.mkldnn.conv)
_PRECISION_BACKENDS = {  # Each inherits from the preceding ones unless explicitly set.
    "cpu": _CPU_BACKENDS,
    # GPU code runs its small operations on the CPU.
    "cuda": (*_CPU_BACKENDS, _backends.cudnn, _backends.cuda.matmul, _backends.cudnn.conv),
}
_float32_precision, _cudnn_flags = SharedSetting(), SharedSetting()

CPU = torch.device("cpu")


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device for `name`. "auto" selects a usable GPU, or else the CPU."""
    if name == "auto":
        return _find_usable_gpu() or CPU
    device_type, _, index = str(name).partition(":")
    if device_type not in _PRECISION_BACKENDS or (index and not index.isdecimal()):
        raise FxError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {name!r}")
    if device_type == "cpu":
        return CPU
    gpu_count = torch.cuda.device_count()
    if int(index or 0) >= gpu_count:
        raise FxError(f"device {name!r} is absent: this machine has {gpu_count} CUDA devices")
    device = torch.device("cuda", int(index) if index else torch.cuda.current_device())
    if reason := _check_gpu_support(device):
        raise FxError(f"{reason}: install a build of torch that has them, or set device to cpu")
    return device


def _find_usable_gpu() -> torch.device | None:
    if is_cuda_unusable_after_fork() or not torch.cuda.is_available():
        return None
    device = torch.device("cuda", torch.cuda.current_device())
    if reason := _check_gpu_support(device):
        warnings.warn(f"{reason}, so fx uses the CPU", stacklevel=1)
        return None
    return device


def _check_gpu_support(device: torch.device) -> str | None:
    """Return why this torch build cannot use `device`, or None. `is_available` omits this check.

    Machine code (sm_86) runs on later GPUs of the same major version, and PTX (compute_86) on all.
    """
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    arch = torch.cuda.get_device_capability(device)
    for code_type, major, minor in targets:
        if (int(major), int(minor)) <= arch and (code_type == "compute" or int(major) == arch[0]):
            return None
    name = torch.cuda.get_device_name(device)
    return f"this torch has no kernels for the {name} (sm_{arch[0]}{arch[1]})" if targets else None


def use_cpu_by_default() -> AbstractContextManager[object]:
    """Create tensors on the CPU by default, overriding the caller's default device."""
    return nullcontext() if torch.get_default_device().type == "cpu" else CPU


def use_deterministic_cudnn() -> AbstractContextManager[None]:
    """Make cuDNN select the same, deterministic algorithms on every run."""

    def set_flags(exit_stack: ExitStack) -> None:
        for name, value in (("deterministic", True), ("benchmark", False)):
            if getattr(_backends.cudnn, name) != value:
                exit_stack.callback(setattr, _backends.cudnn, name, not value)
                setattr(_backends.cudnn, name, value)

    return _cudnn_flags.apply_override(set_flags)


@contextmanager
def fork_global_rng(seed: int | None) -> Iterator[None]:
    """Seed torch's global generators for dropout and augmentation, and restore them on exit."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        yield


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return has_avx512_bfloat16()


@contextmanager
def use_full_precision(device: torch.device, *, allow_tf32: bool = False) -> Iterator[None]:
    """Disable gradients, autocast and TF32, and restore the caller's settings on exit."""
    backends = () if allow_tf32 else _PRECISION_BACKENDS.get(device.type, ())
    had_autocast = torch.is_autocast_enabled(device.type)
    ieee_context = _float32_precision.apply_override(partial(_force_ieee_precision, backends))
    with ieee_context, enforce_cpu_quota(), use_cpu_by_default(), torch.no_grad():
        try:
            torch.set_autocast_enabled(device.type, False)
            yield
        finally:
            torch.set_autocast_enabled(device.type, had_autocast)


def _force_ieee_precision(backends: tuple[Any, ...], exit_stack: ExitStack) -> None:
    """Disable reduced precision, starting from the most general backend.

    An inherited `fp32_precision` is indistinguishable from an explicit one, and cuDNN's initial
    state cannot be restored. So a backend is set only if it does not follow its parents.
    """
    lossy_backends = [b for b in backends if b.fp32_precision not in ("ieee", "none")]
    for backend in dict.fromkeys([backends[0], *lossy_backends]) if lossy_backends else ():
        if (old_precision := backend.fp32_precision) != "ieee":
            exit_stack.callback(setattr, backend, "fp32_precision", old_precision)
            backend.fp32_precision = "ieee"


@contextmanager
def preserve_dtypes(buffers: dict[str, torch.Tensor | None], names: list[str]) -> Iterator[None]:
    """Let the buffers in `names` change device with their module, but not dtype (`.half()`)."""
    old_buffers = {name: buffers[name] for name in names}
    yield
    for name, old_buffer in old_buffers.items():
        buffer = buffers[name]
        if old_buffer is not None and buffer is not None and buffer.dtype != old_buffer.dtype:
            buffers[name] = old_buffer.to(buffer.device)

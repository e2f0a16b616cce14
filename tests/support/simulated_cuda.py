"""Two simulated CUDA devices, so that complete fits execute their CUDA branches on a CPU.

A simulated tensor reports the device `cuda:N` and stores its data on the host. Mixing devices,
`.numpy()` and a CPU generator raise as they do on CUDA, and `count_kernels` records the kernels,
copies and synchronizations that a real GPU would execute. CUDA's kernels, rounding and timing are
not modeled.

`install_devices` patches private torch APIs for the rest of the process. Only the calling thread
can create tensors on the devices.
"""

import gc
import sys
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

hardware = SimpleNamespace(
    device_count=2,
    device_index=0,
    capability=(9, 0),
    architectures=["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "compute_120"],
    free_bytes=80 << 30,  # The limit for one tensor. Total usage is not tracked.
)
"""The devices' properties. Tests may patch them."""

MAX_EIGH_BATCH = 32_000  # Near the reported limit of cuSOLVER's batched solver.

# The host blocks on these operators' results or output sizes.
_SYNCHRONIZING_OPERATORS = {
    *("_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd"),
}
# These sum floats in a nondeterministic order, according to torch's reproducibility notes.
_NONDETERMINISTIC_OPERATORS = {"index_add", "scatter_add", "scatter_reduce", "cumsum"}
_INDEXING_OPERATORS = {"index", "index_put", "_index_put_impl"}
_LEFT_OPERAND_INDEX = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1}
_NO_KERNEL_PREFIXES = ("empty", "new_empty", "_unsafe_view", "lift_fresh")


@dataclass
class DeviceCounters:
    """The work submitted to the devices. Each operator counts as one kernel."""

    calls: list = field(default_factory=list)  # each kernel's name and operands (type, shape)
    synchronizations: Counter = field(default_factory=Counter)  # synchronizations, by line of fx
    uploads: list = field(default_factory=list)  # in bytes
    pageable_uploads: list = field(default_factory=list)  # uploads from unpinned memory
    downloads: list = field(default_factory=list)
    graph_sizes: list = field(default_factory=list)  # the kernel count of each captured graph
    nondeterministic_operators: set = field(default_factory=set)  # nondeterministic operators
    longest_float32_sum: int = 0  # in a matrix product

    @property
    def kernels(self):
        return Counter(name for name, _ in self.calls)


_active_counters = []


@contextmanager
def count_kernels():
    _active_counters.append(counters := DeviceCounters())
    try:
        yield counters
    finally:
        _active_counters.pop()


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host_tensor, index):
        is_dense = host_tensor.layout == torch.strided
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host_tensor.shape,
            strides=host_tensor.stride() if is_dense else None,
            storage_offset=host_tensor.storage_offset() if is_dense else None,
            dtype=host_tensor.dtype,
            device=torch.device("cuda", index),
        )
        tensor.host_tensor = host_tensor
        return tensor

    def __init__(self, host_tensor, index):
        pass

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch_operator(operator, args, kwargs or {})

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def record_stream(self, stream):
        pass

    def data_ptr(self):
        return self.host_tensor.data_ptr()

    def __repr__(self):
        return f"{self.host_tensor!r} on {self.device}"

    def __format__(self, spec):
        return repr(self) if self.ndim else format(self.item(), spec)

    def __reduce_ex__(self, protocol):
        return DeviceTensor, (self.host_tensor, self.device.index)

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __tensor_flatten__(self):
        return ["host_tensor"], self.device.index

    @staticmethod
    def __tensor_unflatten__(inner_tensors, index, *_):
        return DeviceTensor(inner_tensors["host_tensor"], index)


class _DeviceDispatchMode(TorchDispatchMode):
    """A mode that also intercepts operators without device operands, such as `to` and `zeros`."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch_operator(operator, args, kwargs or {})


_pinned_storages = weakref.WeakSet()


def _is_pinned(tensor):
    return not _is_on_device(tensor) and tensor.untyped_storage() in _pinned_storages


def _dispatch_operator(operator, args, kwargs):
    operator_name = operator._schema.name.partition("::")[2].removesuffix("_")
    if operator_name == "is_pinned":
        return _is_pinned(args[0])
    if operator_name == "_pin_memory" or kwargs.get("pin_memory"):
        pinned_tensor = (
            args[0].clone()
            if operator_name == "_pin_memory"
            else operator(*args, **kwargs | {"pin_memory": False})
        )
        _pinned_storages.add(pinned_tensor.untyped_storage())
        return pinned_tensor
    operands = list(_iter_tensors([*args, *kwargs.values()]))
    device_operands, target_device = (
        [operand for operand in operands if _is_on_device(operand)],
        kwargs.get("device"),
    )
    if not device_operands and (target_device is None or target_device.type != "cuda"):
        return operator(*args, **kwargs)

    target_device = (
        args[0].device if operator_name == "copy" else target_device or device_operands[0].device
    )
    device_index = hardware.device_index if target_device.index is None else target_device.index
    if operator_name in ("_to_copy", "copy"):
        non_blocking = kwargs.get("non_blocking") or args[2:3] == (True,)
        _record_copy(args[operator_name == "copy"], target_device, non_blocking)
    elif operator_name in _INDEXING_OPERATORS:
        _check_indexing(operator, *args)
    elif "device" not in kwargs:
        _check_same_device(operator, operator_name, args, operands)
    _check_limits(operator_name, args, device_operands)
    if (
        _active_counters
        and not operator.is_view
        and not operator_name.startswith(_NO_KERNEL_PREFIXES)
    ):
        _record_kernel(operator_name, args, operands)

    host_args, host_kwargs = (
        _map_tensors(_unwrap_tensor, args),
        {key: _map_tensors(_unwrap_tensor, value) for key, value in kwargs.items()},
    )
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    generator = kwargs.get("generator")
    if generator is not None and _generator_devices.get(generator._cdata) != torch.device(
        "cuda", device_index
    ):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if operator_name == "_to_copy" and host_args[0].layout != torch.strided:
        host_kwargs.pop("layout", None)
    if _Graph.active_capture:
        outputs = _Graph.active_capture.record_operator(
            operator, operator_name, host_args, host_kwargs
        )
    else:
        outputs = _run_host_operator(operator, operator_name, host_args, host_kwargs)
    if target_device.type != "cuda":
        return outputs
    mutated_tensors = (
        {id(operand.host_tensor): operand for operand in device_operands}
        if operator._schema.is_mutable
        else {}
    )
    return _map_tensors(
        lambda leaf: _wrap_tensor(leaf, device_index, mutated_tensors, operator.is_view), outputs
    )


def _run_host_operator(operator, operator_name, args, kwargs):
    with torch._C._DisableAutocast():
        if operator_name.startswith(
            "cudnn_convolution"
        ):  # x, weight, [shortcut, alpha,] bias, window
            x, weight, *addend, bias = _map_tensors(torch.Tensor.float, args[:-4])
            feature_map = torch.conv2d(x, weight, bias, *args[-4:])
            return (
                (feature_map + addend[0] * addend[1] if addend else feature_map)
                .relu()
                .to(args[0].dtype)
            )
        if operator_name == "convolution" and args[0].dtype == torch.float16:  # slow on most CPUs
            return operator(*_map_tensors(torch.Tensor.float, args)).half()
        return operator(*args, **kwargs)


class _Stream:
    def __init__(self, *_):
        pass

    def wait_stream(self, _):
        pass

    def record_event(self):
        return _Event()


class _Event:
    """A CUDA event. Waiting on it leaves later work queued, so it is not counted as a stall."""

    def synchronize(self):
        pass


class _Graph:
    """A CUDA graph. Capture modifies no tensor, and replay reuses all addresses and scalars."""

    active_capture = None

    def __init__(self):
        self.steps, self.undo_actions, self.generators = [], [], set()

    def register_generator_state(self, generator):
        self.generators.add(generator._cdata)

    def capture_begin(self, **_):
        _Graph.active_capture = self
        assert not gc.isenabled(), "the collector could destroy another graph during this capture"

    def record_operator(self, operator, operator_name, args, kwargs):
        if (generator := kwargs.get("generator")) is not None:
            is_registered = generator._cdata in self.generators or torch.__version__ >= "2.16"
            assert is_registered, "the generator is not registered with the graph"
            self.undo_actions.append(partial(generator.set_state, generator.get_state()))
        if (
            operator._schema.is_mutable or "batch_norm" in operator_name
        ):  # whose schema omits its writes
            bound_arguments = zip(operator._schema.arguments, args, strict=False)
            declared_outputs = [value for parameter, value in bound_arguments if parameter.is_write]
            mutated_tensors = _iter_tensors(
                [
                    args[3:5] if "batch_norm" in operator_name else declared_outputs,
                    kwargs.get("out"),
                ]
            )
            self.undo_actions += [
                partial(tensor.copy_, tensor.clone()) for tensor in mutated_tensors
            ]
        outputs = _run_host_operator(operator, operator_name, args, kwargs)
        if not operator.is_view and not operator_name.startswith(_NO_KERNEL_PREFIXES):
            self.steps.append((operator, operator_name, args, kwargs, outputs))
        return outputs

    def capture_end(self):
        _Graph.active_capture = None
        for counters in _active_counters:
            counters.graph_sizes.append(len(self.steps))
        with torch.no_grad():
            for undo_action in reversed(self.undo_actions):
                undo_action()

    def replay(self):
        for counters in _active_counters:
            counters.calls.append(("replay", len(self.steps)))
        with torch.no_grad(), no_dispatch():
            for step in self.steps:
                if callable(step):
                    step()
                    continue
                *call, captured_result = step
                for captured_output, replayed_output in zip(
                    _iter_tensors([captured_result]),
                    _iter_tensors([_run_host_operator(*call)]),
                    strict=True,
                ):
                    captured_output is replayed_output or captured_output.copy_(replayed_output)


def launch_kernel(name, launch):
    """Count a custom kernel, and call `launch` now or, during capture, on each graph replay."""
    for counters in _active_counters:
        counters.calls.append((name, ()))
    if _Graph.active_capture:
        _Graph.active_capture.steps.append(launch)
    else:
        launch()


def _iter_tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _iter_tensors(value)


def _map_tensors(function, value):
    """Apply `function` to each tensor nested in `value`. torch's `tree_map` is much slower."""
    if isinstance(value, list | tuple):
        return type(value)(_map_tensors(function, element) for element in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def _is_on_device(value):
    return isinstance(value, DeviceTensor)


def _unwrap_tensor(tensor):
    return tensor.host_tensor if _is_on_device(tensor) else tensor


def _wrap_tensor(host_tensor, device_index, mutated_tensors, is_view):
    is_dense, existing_wrapper = (
        host_tensor.layout == torch.strided,
        mutated_tensors.get(id(host_tensor)),
    )
    if existing_wrapper is None:
        if is_dense and not is_view and host_tensor.nbytes > hardware.free_bytes:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {host_tensor.nbytes} B"
            )
        return DeviceTensor(host_tensor, device_index)
    if is_dense and (existing_wrapper.shape, existing_wrapper.stride()) != (
        host_tensor.shape,
        host_tensor.stride(),
    ):  # resized by out=
        with torch.no_grad(), no_dispatch():
            existing_wrapper.data = DeviceTensor(host_tensor, device_index)
    return existing_wrapper


_generator_devices = {}  # Keyed by address: operators receive a new Python wrapper.


class _Generator(torch.Generator):
    """A CPU generator that reports the device that it was created for."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls, "cpu")
        _generator_devices[generator._cdata] = torch.empty(0, device=device).device
        return generator

    @property
    def device(self):
        return _generator_devices[self._cdata]


def _check_same_device(operator, name, args, operands):
    """Raise on mixed devices, except for 0-d host tensors in elementwise operators, as on CUDA."""
    is_scalar_allowed = torch.Tag.pointwise in operator.tags or name.startswith(
        ("fill", "masked_fill", "where", "_foreach")
    )
    host_operands = [operand for operand in operands if not _is_on_device(operand)]
    is_host_mutated = operator._schema.name.endswith("_") and any(
        operand is args[0] for operand in host_operands
    )
    devices = {operand.device for operand in operands if _is_on_device(operand)}
    if len(devices) > 1 or (
        host_operands
        and (
            is_host_mutated
            or not is_scalar_allowed
            or any(operand.ndim for operand in host_operands)
        )
    ):
        device_names = sorted({str(operand.device) for operand in operands})
        raise RuntimeError(
            f"Expected all tensors to be on the same device: {device_names} in {operator}"
        )


def _check_indexing(operator, tensor, indices, values=None, *_):
    if not _is_on_device(tensor) or (
        values is not None and values.ndim and not _is_on_device(values)
    ):
        raise RuntimeError(f"{operator}: indices or values are on another device than the tensor")
    if any(i is not None and (i.dtype == torch.bool or not _is_on_device(i)) for i in indices):
        _record_synchronization()


def _check_limits(name, args, device_operands):
    if name in _LEFT_OPERAND_INDEX and not (
        device_operands[0].is_floating_point() or device_operands[0].is_complex()
    ):
        raise RuntimeError(f"{name} is not implemented for integers on CUDA")
    if name == "_linalg_eigh" and args[0].shape[:-2].numel() > MAX_EIGH_BATCH:
        raise RuntimeError("cusolver error: CUSOLVER_STATUS_INVALID_VALUE")


def _record_copy(source, target_device, non_blocking):
    is_upload = target_device.type == "cuda"
    if _is_on_device(source) == is_upload or (is_upload and not source.ndim):
        return
    for counters in _active_counters:
        byte_count = source.nbytes if source.layout == torch.strided else 0
        (counters.uploads if is_upload else counters.downloads).append(byte_count)
        if is_upload and byte_count and not _is_pinned(source):
            counters.pageable_uploads.append(byte_count)
    if _Graph.active_capture and is_upload:
        raise RuntimeError("a graph would read this host memory again at each replay")
    if not non_blocking:
        _record_synchronization()


def _record_kernel(name, args, operands):
    is_sparse = any(_unwrap_tensor(operand).layout != torch.strided for operand in operands)
    is_nondeterministic = (
        (name in _NONDETERMINISTIC_OPERATORS and args[0].is_floating_point())
        or (name in _LEFT_OPERAND_INDEX and is_sparse)
        or (name == "convolution_backward" and not torch.backends.cudnn.deterministic)
    )
    if name in _SYNCHRONIZING_OPERATORS:
        _record_synchronization()
    for counters in _active_counters:
        counters.calls.append(
            (name, tuple((operand.dtype, tuple(operand.shape)) for operand in operands))
        )
        if is_nondeterministic:
            counters.nondeterministic_operators.add(name)
        if (
            name in _LEFT_OPERAND_INDEX
            and (left_operand := args[_LEFT_OPERAND_INDEX[name]]).dtype == torch.float32
        ):
            counters.longest_float32_sum = max(counters.longest_float32_sum, left_operand.shape[-1])


def _record_synchronization():
    if _Graph.active_capture:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    frame = sys._getframe()
    while frame.f_back and not frame.f_globals.get("__name__", "").startswith("fx."):
        frame = frame.f_back
    for counters in _active_counters:
        counters.synchronizations[f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"] += 1


_torch_backward = torch.autograd.backward


def _run_backward(root, grad_tensors=None, *args, **kwargs):
    """Traverse the autograd graph in Python, since torch's engine needs driver streams."""
    if not _is_on_device(root):
        return _torch_backward(root, grad_tensors, *args, **kwargs)
    pending_counts, stack = Counter(), [root.grad_fn]  # pending gradients for each node
    while stack:
        for node in (node for node, _ in stack.pop().next_functions if node is not None):
            pending_counts[node] += 1
            stack += [node] if pending_counts[node] == 1 else []
    with torch.no_grad():
        root_gradient = torch.ones_like(root) if grad_tensors is None else grad_tensors
        gradients, ready_nodes = {root.grad_fn: {root.output_nr: root_gradient}}, [root.grad_fn]
        while ready_nodes:
            node = ready_nodes.pop()
            output_gradients = gradients.pop(node, {})
            if hasattr(node, "variable") and node.variable.grad is None:
                node.variable.grad = output_gradients.get(0)  # The engine does not copy it either.
                continue
            is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
            input_gradients = (node.apply if is_custom else node)(
                *map(output_gradients.get, range(len(node._input_metadata)))
            )
            input_gradients = (
                input_gradients if isinstance(input_gradients, tuple) else (input_gradients,)
            )
            for gradient, (next_node, input_index) in zip(
                input_gradients, node.next_functions, strict=False
            ):
                if next_node is None:
                    continue
                if gradient is not None:
                    input_metadata, gradient_sums = (
                        next_node._input_metadata[input_index],
                        gradients.setdefault(next_node, {}),
                    )
                    gradient = gradient.sum_to_size(tuple(input_metadata.shape)).to(
                        input_metadata.dtype
                    )
                    gradient_sums[input_index] = (
                        gradient_sums[input_index] + gradient
                        if input_index in gradient_sums
                        else gradient
                    )
                pending_counts[next_node] -= 1
                ready_nodes += [] if pending_counts[next_node] else [next_node]


def _exchange_device(index):
    previous_index = hardware.device_index
    hardware.device_index = index if index >= 0 else previous_index
    return previous_index


def install_devices():
    # These packages probe the CUDA driver on import.
    import lightning  # noqa: F401
    import torchvision  # noqa: F401

    cuda = torch.cuda
    stubs = {
        "is_available": lambda: True,
        "device_count": lambda: hardware.device_count,
        "current_device": lambda: hardware.device_index,
        "set_device": lambda device: _exchange_device(cuda._get_device_index(device, True)),
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "get_arch_list": lambda: hardware.architectures,
        "get_device_capability": lambda *_: hardware.capability,
        "get_device_name": lambda *_: "Simulated GPU",
        "is_bf16_supported": lambda *_, **__: hardware.capability >= (8, 0),
        "mem_get_info": lambda *_: (hardware.free_bytes, 80 << 30),
        "is_current_stream_capturing": lambda: False,
        "get_rng_state_all": list,
        "CUDAGraph": _Graph,
        "stream": nullcontext,
        "Stream": _Stream,
        "current_stream": _Stream,
    }
    no_op_names = ("_lazy_init", "empty_cache", "synchronize", "set_rng_state_all")
    for name, stub in (dict.fromkeys(no_op_names, lambda *_: None) | stubs).items():
        setattr(cuda, name, stub)
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch.accelerator.is_available = lambda: False
    torch.accelerator.current_accelerator = lambda *_, **__: None
    torch.backends.cudnn.enabled = False  # Otherwise batch norm dispatches to cuDNN.
    torch.Generator = _Generator
    torch.autograd.backward = _run_backward
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.serialization.add_safe_globals([DeviceTensor])
    _DeviceDispatchMode().__enter__()

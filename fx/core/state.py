"""Declared fitted state, which can be saved, loaded and moved generically.

Tensors are buffers, declared by an annotation and set through `_set_buffers`. All other state is
declared as `Fitted` attributes and must be JSON-serializable.
"""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from sklearn.exceptions import NotFittedError
from torch import Tensor, nn

from fx.core.migrations import get_renamed_keys, migrate_attributes
from fx.runtime.devices import CPU, preserve_dtypes, use_cpu_by_default
from fx.typing import JsonDict

_REQUIRED: Any = object()


class Fitted[T]:
    """Descriptor for a fitted attribute that is not a tensor. Public attributes return copies.

    `key` is the serialized name, by default the attribute name without outer underscores. `default`
    applies if a file lacks the key.
    """

    def __init__(self, doc: str = "", *, key: str = "", default: T = _REQUIRED) -> None:
        self.__doc__, self.key, self.default = doc, key, default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.key = name, self.key or name.strip("_")

    def __get__(self, module: "FittedModule | None", owner: type | None = None) -> T:
        if module is None:
            return self  # type: ignore[return-value]
        is_public = not self.name.startswith("_")
        if is_public:
            module.ensure_ready()
        value = module._state.get(self.key, self.default)
        if value is _REQUIRED:
            module.require_fitted()
            raise AttributeError(f"this {type(module).__name__} has no {self.name}")
        return copy.deepcopy(value) if is_public else value

    def __set__(self, module: "FittedModule", value: T) -> None:
        module._state[self.key] = value


def expose_buffer(buffer_name: str, doc: str) -> Any:
    """Return a property that exposes a private buffer as a NumPy copy."""

    def get_array(self: "FittedModule") -> np.ndarray:
        self.ensure_ready()
        if self._buffers.get(buffer_name) is None:
            raise AttributeError("an earlier fx version saved no such attribute: fit it again")
        return getattr(self, buffer_name).to("cpu", copy=True).numpy()

    return property(get_array, doc=doc)


def pack_state(state: JsonDict) -> Tensor:
    """Encode `Fitted` attributes as a UTF-8 JSON tensor, so that a state dict has only tensors."""
    json_bytes = bytearray(json.dumps(state, ensure_ascii=False), "utf-8", "surrogatepass")
    return torch.frombuffer(json_bytes, dtype=torch.uint8)


@contextmanager
def restore_on_error(*estimators: object) -> Iterator[None]:
    """Restore the attributes and fitted state of `estimators` if the block raises."""
    mappings = [vars(estimator) for estimator in estimators]
    mappings += [d[n] for d in mappings for n in ("_state", "_buffers", "_modules") if n in d]
    snapshots = [mapping.copy() for mapping in mappings]
    try:
        yield
    except BaseException:
        for mapping, snapshot in zip(mappings, snapshots, strict=True):
            mapping.clear()
            mapping.update(snapshot)
        raise


class FittedModule(nn.Module):
    """A module with fitted state. A subclass with submodules implements `_build_modules`."""

    training = True  # A class attribute: scikit-learn allows only parameters on a new instance.
    _anchor: Tensor  # An empty tensor that tracks the device.

    def __init__(self) -> None:
        nn.Module.__init__(self)
        del self.__dict__["training"]
        self._state: JsonDict = {}

    def __post_init__(self) -> None:
        FittedModule.__init__(self)  # The `__init__` of a dataclass does not call its base's.

    def __sklearn_is_fitted__(self) -> bool:
        return bool(self._state)

    def require_fitted(self) -> None:
        if not self._state:
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call fit first")

    def ensure_ready(self) -> None:
        """Run any work deferred until first use, such as loading weights or solving."""
        self.require_fitted()

    @property
    def device_(self) -> torch.device:
        """The device of the fitted model."""
        self.require_fitted()
        return self._anchor.device

    def _set_buffers(self, **tensors: Tensor | None) -> None:
        """Store each tensor as a private buffer: `mean` becomes `self._mean`."""
        self._buffers.update({f"_{name}": tensor for name, tensor in tensors.items()})

    def _build_modules(self) -> None:
        """Create the submodules that the state describes, before their weights are loaded."""

    def _reset_state(self) -> None:
        for mapping in (self._state, self._buffers, self._modules):
            mapping.clear()

    def share_state(self, other: Self) -> None:
        """Share the state of `other`. The change is atomic for other threads."""
        self._buffers.update(other._buffers)
        self._modules.update(other._modules)
        self._state = dict(other._state)

    # nn.Module overrides.

    def __getattr__(self, name: str) -> Any:
        # Python calls this when a descriptor raises AttributeError. Propagate the original message.
        if isinstance(attribute := getattr(type(self), name, None), property | Fitted):
            return attribute.__get__(self)
        return nn.Module.__getattr__(self, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with preserve_dtypes(self._buffers, list(self._buffers)):
            return super()._apply(fn, recurse)

    def get_extra_state(self) -> Tensor:
        return pack_state(self._state)

    def set_extra_state(self, state: Tensor) -> None:
        self._state = migrate_attributes(type(self), json.loads(state.cpu().numpy().tobytes()))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for old_name, new_name in get_renamed_keys(type(self)).items():
            if prefix + old_name in state:
                state[prefix + new_name] = state.pop(prefix + old_name)
        # A new instance has no buffers, so allocate them with the shapes in `state`.
        if f"{prefix}_extra_state" in state:
            device = self.device_ if self._state else CPU
            local_state = {k[len(prefix) :]: v for k, v in state.items() if k.startswith(prefix)}
            self.set_extra_state(local_state.pop("_extra_state"))
            self._buffers.clear()
            for name, tensor in local_state.items():
                if "." not in name:
                    self._buffers[name] = torch.empty_like(tensor, device=device)
            if self._state and not self._has_matching_modules(local_state):
                with use_cpu_by_default():
                    self._build_modules()
                self.to(device)
        super()._load_from_state_dict(state, prefix, *args)

    def _has_matching_modules(self, state: dict[str, Tensor]) -> bool:
        """Return whether `state` can be loaded in place, which keeps optimizer references valid."""
        shapes = {
            f"{name}.{key}": tensor.shape
            for name, module in self.named_children()
            for key, tensor in module.state_dict().items()
        }
        return bool(shapes) and shapes == {k: v.shape for k, v in state.items() if "." in k}

"""Parameter types, and validation of values against a signature's annotations."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, get_type_hints

import numpy as np
import torch
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from fx.exceptions import FxError
from fx.typing import JsonDict

Count = Annotated[int, Field(ge=1)]
OpenUnitInterval = Annotated[float, Field(gt=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Seed = Annotated[int, Field(ge=0, lt=2**63)] | None
Device = str | torch.device


def to_builtin(value: object) -> Any:
    """Convert `value` to built-in types that JSON, YAML and weights-only checkpoints support."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [to_builtin(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, dict):
        return {key: to_builtin(item) for key, item in value.items()}
    return str(value) if isinstance(value, os.PathLike | torch.device) else value


def serialize_parameters(parameters: Mapping[str, object]) -> JsonDict:
    """Convert `parameters` to built-in types. A custom module or function becomes its name."""
    return {
        key: {"code": getattr(value, "__name__", type(value).__name__)}
        if callable(value)
        else to_builtin(value)
        for key, value in parameters.items()
    }


def is_code_reference(value: object) -> bool:
    """Return whether a serialized parameter refers to a custom module or function."""
    return isinstance(value, dict) and "code" in value


def make_validator(annotation: Any) -> TypeAdapter[Any]:
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    return TypeAdapter(annotation, config=config)


@cache
def get_validators(function: Callable[..., object]) -> dict[str, TypeAdapter[Any]]:
    """Return a validator for each annotated parameter of `function`."""
    annotations = get_type_hints(function, include_extras=True)
    return {n: make_validator(annotation) for n, annotation in annotations.items() if n != "return"}


def hide_annotations[C: type](cls: C) -> C:
    """Hide the verbose constraint annotations of `cls.__init__` from `help` and editors."""
    init_fn = vars(cls)["__init__"]
    parameters = inspect.signature(init_fn).parameters.values()
    init_fn.__signature__ = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return cls


def validate_parameter[T](
    name: str, value: object, validator: TypeAdapter[T], *, parse: bool = False
) -> T:
    """Return the validated `value`, or raise FxError. With `parse`, convert strings first."""
    try:
        return validator.validate_python(to_builtin(value), strict=not parse)
    except ValidationError as error:
        messages = dict.fromkeys(detail["msg"] for detail in error.errors())
        expected = ", or ".join(message.removeprefix("Input should be ") for message in messages)
        raise FxError(f"{name} should be {expected}; got {value!r}") from None


def draw_seed(random_state: int | None) -> int:
    """Return `random_state`, or if it is None a new seed independent of the global generators."""
    if random_state is None:
        return int(np.random.default_rng().integers(2**31))
    return int(random_state)

"""Loading user-defined modules and functions referenced as FILE.py:NAME or MODULE:NAME."""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from torch import nn

from fx.core.serialization import read_latent_dimension
from fx.exceptions import FxError
from fx.formatting import format_suggestion
from fx.runtime.devices import fork_global_rng


def load_module(spec: str, code_size: int | None, seed: int, requires_size: bool) -> nn.Module:
    """Load a torch module, or call a factory with `code_size` as `n_components` if accepted."""
    target = _import_callable(spec, seed)
    factory = (lambda: target) if isinstance(target, nn.Module) else target
    try:
        signature = inspect.signature(factory)
        accepts_size = "n_components" in signature.parameters
        kwargs = {"n_components": code_size} if code_size and accepts_size else {}
        signature.bind(**kwargs)
    except (TypeError, ValueError) as error:
        raise FxError(f"cannot call {spec}: {error}") from None
    if requires_size and not accepts_size:
        raise FxError(f"--n-components needs {spec} to take an argument n_components")
    with fork_global_rng(seed):
        module = factory(**kwargs)
    if not isinstance(module, nn.Module):
        raise FxError(f"{spec} returns {type(module).__name__}, not a torch module")
    return module


def load_modules(references: dict[str, str | None], model: Path) -> dict[str, nn.Module]:
    """Load the modules that the saved `model` needs, passing its `n_components` if accepted."""
    specs = {name: reference for name, reference in references.items() if reference}
    code_size = read_latent_dimension(model) if specs else None
    return {k: load_module(spec, code_size, 0, requires_size=False) for k, spec in specs.items()}


def load_loss(reference: str) -> Callable[..., object]:
    """Load a loss function, or instantiate a class such as torch.nn:L1Loss."""
    target = _import_callable(reference, 0)
    return target() if isinstance(target, type) else target


def resolve_reference(reference: str) -> str:
    location, _, name = reference.rpartition(":")
    return f"{Path(location).resolve()}:{name}" if location.endswith(".py") else reference


def _import_callable(reference: str, seed: int) -> Callable[..., object]:
    location, _, name = reference.rpartition(":")
    if not location:
        raise FxError(f"{reference!r} should be FILE.py:NAME or MODULE:NAME")
    is_file = location.endswith(".py")
    with fork_global_rng(seed):  # Importing the file may create the modules.
        try:
            module = _run_file(Path(location)) if is_file else import_module(location)
        except ModuleNotFoundError as error:
            raise FxError(f"cannot import {location}: {error}") from None
    if not callable(target := getattr(module, name, None)):
        hint = format_suggestion(name, dir(module))
        raise FxError(f"{location} has no class or function {name!r}{hint}")
    return target


def _run_file(path: Path) -> ModuleType:
    spec = spec_from_file_location(f"fx_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise FileNotFoundError(f"there is no {path}")
    module = sys.modules[spec.name] = module_from_spec(spec)
    sys.path.insert(0, directory := str(path.parent.resolve()))  # as when it is run as a script
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(directory)
    return module

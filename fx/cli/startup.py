"""Process-wide settings and import optimizations. Only the command line owns its process."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import LazyLoader, find_spec, module_from_spec
from types import ModuleType

from PIL import Image

_TRAINING_COMMANDS = ("train", "compare")
_SUBMODULES = {"Metric": "metric", "MetricCollection": "collections", "__version__": "__about__"}


@contextmanager
def configure_process() -> Iterator[None]:
    """Configure a process that runs one command in the block and then exits."""
    # Imports create a million long-lived objects. Scanning them for cycles, during import and again
    # at exit, costs up to a second.
    gc.set_threshold(200_000)
    Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below fx's, and its TIFF reader checks it.
    try:
        yield
    finally:
        if "triton" not in sys.modules:  # It would report its objects as leaked.
            gc.freeze()


def import_command(name: str) -> ModuleType:
    """Import the module of the command `name`, deferring slow imports that it may not need."""
    # This imports torch, which inspects every loaded module, so it precedes the lazy modules.
    from fx.runtime.cuda_graphs import pause_garbage_collection

    with pause_garbage_collection():
        _defer_scipy_stats()
        if name in _TRAINING_COMMANDS:
            defer_torchmetrics()
        return import_module(f"fx.cli.{name}")


def _defer_scipy_stats() -> None:
    """Import scipy.stats lazily. scikit-learn's import of it is a tenth of a short command."""
    spec = None if "scipy.stats" in sys.modules else find_spec("scipy.stats")
    if spec and spec.loader:
        spec.loader = LazyLoader(spec.loader)
        sys.modules[spec.name] = vars(sys.modules["scipy"])["stats"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def defer_torchmetrics() -> None:
    """Register torchmetrics, and run its `__init__` only when a deferred attribute is accessed.

    Lightning needs only `_SUBMODULES`, but `__init__` imports every metric, and with them
    torchvision, transformers, librosa and ONNX Runtime. That takes longer than training on MNIST.
    """
    spec = None if "torchmetrics" in sys.modules else find_spec("torchmetrics")
    if spec is None or spec.loader is None:
        return
    package, run_init = module_from_spec(spec), spec.loader.exec_module

    def get_attribute(name: str) -> object:
        if name in _SUBMODULES:
            return getattr(import_module(f"torchmetrics.{_SUBMODULES[name]}"), name)
        if name.startswith("__") and name != "__all__":  # Tools probe these on every module.
            raise AttributeError(f"module 'torchmetrics' has no attribute {name!r}")
        del package.__getattr__
        run_init(package)
        return getattr(package, name)

    vars(package).update(__getattr__=get_attribute, _logger=logging.getLogger("torchmetrics"))
    sys.modules["torchmetrics"] = package
    try:
        import_module("torchmetrics.utilities")  # Its modules import each other only in this order.
        get_attribute("MetricCollection")
    except ImportError:  # Another version may need another order: use the eager import.
        for name in [name for name in sys.modules if name.partition(".")[0] == "torchmetrics"]:
            del sys.modules[name]

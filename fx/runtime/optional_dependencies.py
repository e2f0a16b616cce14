"""Optional dependencies, which are large or conflict with other packages."""

import sys
from importlib import import_module
from typing import Any


class MissingExtraError(ImportError):
    pass


def import_optional(module_name: str, extra: str) -> Any:
    """Import `module_name`, or raise an error that explains how to install `extra`."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name != module_name.partition(".")[0]:
            raise
        hint = f"install it with pip install 'fx-features[{extra}]'"
        if error.name == "onnxruntime" and sys.version_info >= (3, 15):
            hint = (
                "the extra onnx installs it only on Python 3.14, since it had no build for 3.15. "
                "Use Python 3.14, or pip install onnxruntime if there is a build by now"
            )
        raise MissingExtraError(f"this needs {error.name}: {hint}") from None

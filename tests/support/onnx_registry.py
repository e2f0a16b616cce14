"""A cache of the ONNX exporter's operator registry, which torch rebuilds for every export."""

from functools import cache

import pytest


@pytest.fixture(autouse=True, scope="module")
def cached_onnx_registry():
    """Importing this fixture applies it to a test module. The registry depends on no model."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib))
        )
        yield

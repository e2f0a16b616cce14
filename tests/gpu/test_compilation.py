"""The Triton kernels compile for A100 and H100 targets; no GPU is required."""

from contextlib import nullcontext
from importlib import import_module

import pytest
import torch

triton = pytest.importorskip("triton")

VARIANTS = [
    ("fx.neighbors.triton_kernels", (False,)),
    ("fx.neighbors.triton_kernels", (True,)),
    ("fx.manifold.tsne_triton", (2, True)),
    ("fx.manifold.tsne_triton", (3, False)),
    ("fx.manifold.umap_triton", (2,)),
]


@pytest.fixture(scope="module")
def kernel_sources():
    """Each kernel's source, with the argument types and constants that `check_kernels` uses."""
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    sources = {}

    def record_launch(kernel, *arguments, grid, warmup, **options):
        bindings = list(zip(kernel.params, arguments, strict=True))
        constants = {param.name: value for param, value in bindings if param.is_constexpr}
        signature = {
            param.name: "constexpr" if param.is_constexpr else mangle_type(v)
            for param, v in bindings
        }
        alignment_hints = {
            (param.num,): [["tt.divisibility", 16]]
            for param, value in bindings
            if torch.is_tensor(value) or (param.name in ("dim", "bin_count") and value % 16 == 0)
        }
        source = ASTSource(kernel, signature, constants, alignment_hints)
        sources[kernel.__name__, *constants.values()] = (source, options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", record_launch)
        patch.setattr(torch.cuda, "device", nullcontext)
        patch.setattr(torch.testing, "assert_close", lambda *_, **__: None)
        for module_name, variant in VARIANTS:
            import_module(module_name).check_kernels(torch.device("cpu"), *variant)
    return sources


@pytest.mark.parametrize(("architecture", "instruction"), [(80, "mma.sync"), (90, "wgmma")])
def test_kernels_compile_and_search_uses_tensor_cores(architecture, instruction, kernel_sources):
    from triton.backends.compiler import GPUTarget

    assert len({name for name, *_ in kernel_sources}) == 8
    for (name, *_), (source, options) in kernel_sources.items():
        compiled_kernel = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        assert (instruction in compiled_kernel.asm["ptx"]) == (name == "minimize_half_distances")
        assert (
            compiled_kernel.metadata.shared <= 99 << 10
        )  # the shared memory limit of consumer GPUs

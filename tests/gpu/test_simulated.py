"""The simulated device patches torch irreversibly, so its tests run in a subprocess."""

import re
from pathlib import Path

import pytest
import torch


def test_gpu_suite_passes_on_simulated_device(spawn_process):
    marker_expression = "simulated" if torch.cuda.is_available() else "gpu or simulated"
    pytest_arguments = (
        "-q",
        "-p",
        "no:cacheprovider",
        "--tb=short",
        "--basetemp",
        "tmp",
        "-m",
        marker_expression,
    )
    process = spawn_process(
        "-m", "pytest", Path(__file__).parents[1], *pytest_arguments, CUDA_VISIBLE_DEVICES=""
    )
    output = process.communicate(timeout=900)[0]
    assert process.returncode == 0, output
    assert re.search(r"\d\d passed", output), output


@pytest.mark.simulated
def test_simulated_device_rejects_invalid_cuda_operations(count_kernels):
    x = torch.ones(3, device="cuda")
    for invalid_operation in (
        lambda: x + torch.ones(3),
        lambda: x + x.to("cuda:1"),
        lambda: torch.ones(3)[x.long()],
        lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
        x.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError)):
            invalid_operation()
    with count_kernels() as counters:
        assert (x + torch.ones(3).cuda()).sum().item() == 6
    assert counters.uploads == [12]
    assert counters.synchronizations.total() == 2
    assert counters.kernels["add"] == 1

import gc
import json
import os
import shutil
import subprocess
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

os.environ.setdefault("TQDM_DISABLE", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Parallel tests must not busy-wait.
# The reference libraries' HTTP client overflows on a timeout of several weeks.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 3600))
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_digits, load_iris

from fx.cli.main import main

IS_SIMULATED = pytest.StashKey[bool]()


def pytest_configure(config):
    """Install the simulated device if `-m` selects GPU tests and no GPU is available."""
    gc.set_threshold(200_000)  # The same threshold as the CLI.
    requested_markers = {"gpu", "simulated"} & set(config.option.markexpr.split())
    is_gpu_run = bool(requested_markers) and "not" not in config.option.markexpr.split()
    config.stash[IS_SIMULATED] = is_gpu_run and not torch.cuda.is_available()
    if config.stash[IS_SIMULATED]:
        os.environ["TRITON_INTERPRET"] = "1"
        import simulated_cuda
        import simulated_triton

        simulated_cuda.install_devices()
        simulated_triton.install_interpreter()


def pytest_collection_modifyitems(config, items):
    """Deselect tests that need the simulated device, and run first the test that spawns them."""
    if not config.stash[IS_SIMULATED]:
        excluded_markers = {"simulated"} if torch.cuda.is_available() else {"simulated", "gpu"}
        items[:] = [
            item
            for item in items
            if not excluded_markers & {marker.name for marker in item.iter_markers()}
        ]
    items.sort(key=lambda item: item.name != "test_gpu_suite_passes_on_simulated_device")


@pytest.fixture
def count_kernels():
    """A context manager that counts the simulated device's kernels, copies and synchronizations."""
    import simulated_cuda

    return simulated_cuda.count_kernels


@pytest.fixture
def triton_kernels(request):
    """Enable Triton kernels, on the simulated device too, and fail on a fallback to torch."""
    context = nullcontext()
    if request.config.stash[IS_SIMULATED]:
        from simulated_triton import interpret_kernels

        context = interpret_kernels()
    with context, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*so fx uses slower torch operators")
        yield


@pytest.fixture
def hardware():
    """The simulated device's properties, restored after the test."""
    from simulated_cuda import hardware

    original_properties = dict(vars(hardware))
    yield hardware
    vars(hardware).update(original_properties)


@pytest.fixture(autouse=True, scope="session")
def cache_directory(tmp_path_factory):
    """Point `FX_CACHE` at a temporary directory, so that tests leave the user's cache unchanged."""
    os.environ["FX_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="module")
def module_thread_limit(request):
    """Limit torch to one thread, as tests run in parallel, or two for multithreaded code."""
    multithreaded_paths = {
        "core",
        "linalg",
        "io",
        "embedding",
        "manifold",
        "neighbors",
        "test_host_process.py",
    }
    path_names = {request.path.name, request.path.parent.name}
    torch.set_num_threads(
        2 if multithreaded_paths & path_names and not request.config.stash[IS_SIMULATED] else 1
    )


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real datasets, which is outside the repository."""
    if not os.environ.get("FX_TEST_DATA"):
        pytest.skip("FX_TEST_DATA is not set to a directory of real datasets")
    return Path(os.environ["FX_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def iris():
    return load_iris(return_X_y=True)


@pytest.fixture(scope="session")
def digits():
    return load_digits(return_X_y=True)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run_cli(working_directory, capsys):
    """Run a command in-process. Return its output or, with `fails`, its one-line error message."""

    def run_command(*arguments, fails=False):
        exit_status = main([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        assert bool(exit_status) == fails, stderr
        if fails:
            assert stderr.startswith("fx: error:")
            assert stderr.count("\n") == 1
        return stderr if fails else stdout + stderr

    return run_command


def _build_environment(overrides):
    return (
        os.environ
        | {"OMP_NUM_THREADS": "1"}
        | {name: str(value) for name, value in overrides.items()}
    )


@pytest.fixture
def fork_process(working_directory):
    """A faster `spawn_process`, for tests that do not depend on which modules are imported."""
    from forking import ForkedProcess

    processes = []

    def start_process(*arguments, **environment):
        processes.append(ForkedProcess([*map(str, arguments)], _build_environment(environment)))
        return processes[-1]

    yield start_process
    for process in processes:
        process.close()


@pytest.fixture
def spawn_process(working_directory):
    """Start Python in a subprocess, which is killed when the test ends."""
    processes = []

    def start_process(*arguments, **environment):
        command = [sys.executable, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(command, env=_build_environment(environment), **pipes))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def torchvision_resnet():
    """A seeded random ResNet50 whose batch norms are far from the identity."""
    from torchvision.models import resnet50

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = resnet50().eval().requires_grad_(False)
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.uniform_(0.3, 0.9), layer.bias.normal_(0, 0.1)
                layer.running_mean.normal_(0, 0.1), layer.running_var.uniform_(0.5, 1.5)
    network.fc = torch.nn.Identity()
    return network


@pytest.fixture(scope="session")
def weights(torchvision_resnet, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "random.safetensors"
    save_file(torchvision_resnet.state_dict(), path)
    return str(path)


@pytest.fixture
def make_image_files(working_directory):
    """Write smooth random images of several sizes into the class directories `a` and `b`."""

    def write_images(image_count, start=0, directory="photos"):
        paths = []
        for index in range(start, start + image_count):
            rng = np.random.default_rng(index)
            path = working_directory / directory / "ab"[index % 2] / f"{index:03}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            colors = rng.integers(0, 160, (5, 5, 3), np.uint8) + np.uint8(90 * (index % 2))
            Image.fromarray(colors).resize(tuple(rng.integers(40, 90, 2).tolist())).save(path)
            paths.append(path)
        return paths

    return write_images


@pytest.fixture(scope="session")
def browser():
    chromium_path = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium_path is None:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    """A browser tab that fails the test on a script error, a dialog or a network request."""
    tab, violations = browser.new_context(offline=True).new_page(), []
    tab.on("pageerror", violations.append)
    tab.on("dialog", lambda dialog: (violations.append(dialog.message), dialog.dismiss()))
    tab.on(
        "request", lambda request: request.url.startswith("http") and violations.append(request.url)
    )
    yield tab
    tab.context.close()
    assert not violations


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """The directory of a small sentence-transformers model with a character vocabulary."""
    from sentence_model import write_sentence_model

    return str(write_sentence_model(tmp_path_factory.mktemp("text_model")))


@pytest.fixture(scope="session")
def image_text_models(tmp_path_factory):
    """The directories of a small CLIP and a small SigLIP, by model type."""
    from vision_models import write_image_text_model

    model_types = ("clip", "siglip")
    return {x: write_image_text_model(tmp_path_factory.mktemp(x), x) for x in model_types}


@pytest.fixture(scope="session")
def make_vision_model(tmp_path_factory):
    """Write a small transformers classifier of a model type, and return its directory."""
    from vision_models import write_vision_model

    return lambda model_type: write_vision_model(tmp_path_factory.mktemp(model_type), model_type)


@pytest.fixture(scope="session")
def speech_model(tmp_path_factory):
    """The directory of a small Whisper model."""
    from speech_model import write_speech_model

    return write_speech_model(tmp_path_factory.mktemp("speech_model"))


TINY_TIMM_ARGUMENTS = {
    "vit_tiny_patch16_224": {"embed_dim": 24, "depth": 2, "patch_size": 32, "img_size": 288},
    "convnext_atto": {"dims": [8, 8, 16, 16], "depths": [1, 1, 1, 1], "ls_init_value": 1.0},
}


@pytest.fixture(scope="session")
def make_timm_model(tmp_path_factory):
    """Write a small timm model with seeded weights, in the Hugging Face Hub's layout."""
    import timm

    def write_model(architecture, arguments=None, **pretrained_config):
        arguments = TINY_TIMM_ARGUMENTS[architecture] if arguments is None else arguments
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = timm.create_model(architecture, num_classes=7, **arguments)
        image_size = arguments.get("img_size", model.pretrained_cfg["input_size"][-1])
        pretrained_config = (
            model.pretrained_cfg | {"input_size": [3, image_size, image_size]} | pretrained_config
        )
        config = {"architecture": architecture, "num_classes": 7, "model_args": arguments}
        directory = tmp_path_factory.mktemp(architecture)
        (directory / "config.json").write_text(
            json.dumps(config | {"pretrained_cfg": pretrained_config})
        )
        save_file(model.state_dict(), directory / "model.safetensors")
        return str(directory)

    return write_model


@pytest.fixture(scope="session")
def make_audio_files():
    """Write noisy sine tones into the class directories `low` and `high`."""

    def write_audio_files(directory, clip_count, start=0):
        paths = []
        for index in range(start, start + clip_count):
            rng, sample_rate = np.random.default_rng(index), (8000, 44100)[index % 3 == 0]
            timestamps = np.arange(int(sample_rate * rng.uniform(0.2, 0.5))) / sample_rate
            tone = np.sin(2 * np.pi * (300, 2000)[index % 2] * timestamps)
            paths.append(directory / ("low", "high")[index % 2] / f"{index:03}.wav")
            paths[-1].parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(
                paths[-1], tone / 3 + rng.normal(size=len(timestamps)) / 50, sample_rate
            )
        return paths

    return write_audio_files

"""Device selection, model placement and GPU out-of-memory handling."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from sklearn.base import clone

import fx
from fx.core import matrix_extractor as extractor
from fx.runtime.devices import resolve_device

TRAINING_OPTIONS = {"hidden": [8], "max_epochs": 1, "random_state": 0}
LARGE_INPUT_CASES = [
    (fx.PCA(3), (9000, 1000)),
    (fx.LDA(), (9000, 1000)),
    (fx.DenseAutoencoder(2, **TRAINING_OPTIONS), (1100, 1000)),
    (fx.TSNE(max_iter=3, perplexity=2, random_state=0), (5000, 4)),
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "shape"), LARGE_INPUT_CASES, ids=lambda case: type(case).__name__
)
def test_auto_device_leaves_model_on_input_device(model, shape, rng, monkeypatch):
    x, y = rng.random(shape, np.float32), np.arange(shape[0]) % 3
    device_types, original_context = [], extractor.use_full_precision
    monkeypatch.setattr(
        extractor,
        "use_full_precision",
        lambda device, **options: (
            device_types.append(device.type) or original_context(device, **options)
        ),
    )
    model = clone(model).fit(x, y)
    assert device_types[0] == "cuda"
    assert b"cuda" not in pickle.dumps(model)
    assert b"DeviceTensor" not in pickle.dumps(model)
    features = model(torch.tensor(x[:5])).detach()
    np.testing.assert_allclose(model.transform(x)[:5], features, atol=1e-2)
    is_gpu_transform = not isinstance(model, fx.PCA | fx.LDA)
    assert device_types[-1] == ("cuda" if is_gpu_transform else "cpu")
    assert model.device_.type == "cpu"
    model.cpu().transform(x)  # An explicit cpu() overrides device="auto".
    assert device_types[-1] == "cpu"
    x_gpu = torch.tensor(x[:50]).cuda()
    assert model.fit(x_gpu, y[:50])(x_gpu).is_cuda


@pytest.mark.gpu
def test_updated_and_loaded_models_stay_on_cpu(rng, working_directory):
    x = rng.random((9000, 1000), np.float32)
    model = fx.PCA(2).partial_fit(x[:10]).partial_fit(x)
    model.save("model")
    for variant in (model, model.refit(n_components=3), fx.load("model", "auto")):
        assert variant(torch.tensor(x[:2])).is_cpu


@pytest.mark.gpu
def test_embedder_accepts_cpu_tensors_and_pickles_to_cpu(weights, make_image_files):
    embedder = fx.ResNet50Embedder(weights, layer="layer1")
    embedder.transform(make_image_files(2))
    assert embedder.precision_ == "float16"
    assert embedder(torch.rand(1, 3, 32, 32)).is_cpu
    assert all(buffer.is_cpu for buffer in pickle.loads(pickle.dumps(embedder)).buffers())
    assert embedder.cpu().precision_ != "float16"


@pytest.mark.simulated
def test_small_inputs_tables_and_selectors_run_on_cpu(count_kernels, run_cli, iris, digits, rng):
    wide_frame = pd.DataFrame(rng.normal(size=(100, 200))).add_prefix("c")
    wide_frame.assign(label=np.arange(100) % 2, town="x").to_csv("wide.csv", index=False)
    x, y = rng.random((9000, 1000), np.float32), np.arange(9000) % 3
    with count_kernels() as counters:
        for model in (
            fx.PCA(),
            fx.LDA(),
            fx.DenseAutoencoder(**TRAINING_OPTIONS),
            fx.TSNE(max_iter=3),
        ):
            model.fit(*digits).transform(digits[0])
        fx.BatchedPCA(2).fit_transform(iris[0].reshape(3, 50, 4)), fx.LSA(1).fit(["ab cd", "cd"])
        fx.TablePreparation().fit_transform(x), fx.SEPCOR(5).fit_transform(x, y)
        run_cli("fit", "pca", "wide.csv", "--out", "pca")
        run_cli("transform", "pca", "wide.csv", "--out", "features.csv")
    assert not counters.calls


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("capability", "is_supported"),
    [((7, 0), False), ((8, 9), True), ((11, 0), False), ((13, 0), True)],
)
def test_gpu_is_used_only_with_supported_capability(capability, is_supported, hardware):
    hardware.capability = capability
    if is_supported:
        assert resolve_device("auto").type == "cuda"
        return
    with pytest.warns(UserWarning, match="no kernels .* so fx uses the CPU"):
        assert resolve_device("auto").type == "cpu"
    with pytest.raises(ValueError, match="install a build of torch"):
        resolve_device("cuda")


@pytest.mark.gpu
def test_training_supports_fp32_precision_flag(digits):
    from lightning.fabric.accelerators.cuda import _check_cuda_matmul_precision

    _check_cuda_matmul_precision.cache_clear()
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        model = fx.DenseAutoencoder(4, device="cuda", **TRAINING_OPTIONS).fit(digits[0])
        assert model.best_epoch_ == 1
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.mark.gpu
def test_training_on_second_gpu_preserves_current_device(digits):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    device_indices, environment = set(), dict(os.environ)
    callback = LambdaCallback(
        on_train_batch_end=lambda _, module, *__: device_indices.add(module.device.index)
    )
    model = fx.DenseAutoencoder(4, device="cuda:1", noise=0.1, **TRAINING_OPTIONS).fit(
        digits[0], callbacks=[callback]
    )
    assert device_indices == {1} == {model.device_.index}
    assert torch.cuda.current_device() == 0
    assert dict(os.environ) == environment
    assert not torch.backends.cudnn.deterministic


@pytest.mark.gpu
def test_more_processes_than_gpus_is_an_error(run_cli):
    process_count = torch.cuda.device_count() + 1
    output = run_cli("train", "digits", "--devices", process_count, fails=True)
    assert f"{process_count} processes need a GPU each" in output
    assert "lower devices" in output


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (fx.PCA(3), (20_000, 20)),
        (fx.LDA(), (20_000, 20)),
        (fx.InformationGainSelector(3), (20_000, 20)),
        (fx.BatchedPCA(2), (1000, 40, 10)),
        (fx.DenseAutoencoder(2, validation_fraction=0.01, **TRAINING_OPTIONS), (5000, 20)),
    ],
    ids=lambda case: type(case).__name__,
)
def test_out_of_memory_retries_with_smaller_chunks(model, shape, hardware, rng):
    x, y = rng.normal(size=shape), np.arange(shape[0]) % 3
    expected = clone(model).set_params(device="cuda").fit_transform(x, y)
    hardware.free_bytes = x.nbytes // 4
    actual = clone(model).set_params(device="cuda").fit_transform(x, y)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.simulated
def test_out_of_memory_halves_embedder_batch_size(weights, make_image_files, hardware):
    embedder = fx.ResNet50Embedder(weights, layer="layer1", precision="float32", device="cuda")
    paths = make_image_files(9)
    expected = embedder.transform(paths)
    hardware.free_bytes = 8 << 20  # the largest activation for two images
    np.testing.assert_allclose(embedder.transform(paths), expected, atol=1e-5)


@pytest.mark.simulated
def test_unrecoverable_out_of_memory_prints_one_line_error(run_cli, hardware):
    hardware.free_bytes = 1 << 20
    arguments = ("--device", "cuda", "--hidden", 2000, "--batch-size", 1000)
    assert "ran out of GPU memory: lower batch_size" in run_cli(
        "train", "digits", *arguments, fails=True
    )
    assert "use fewer rows" in run_cli(
        "tsne", "digits", "--device", "cuda", "--out", "a.csv", fails=True
    )

import signal

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

import fx
from fx.autoencoders.training.callbacks import ProgressCallback
from fx.autoencoders.training.data import TrainingData
from fx.core.batch import Batch
from fx.core.layout import Layout
from fx.core.source import Source

SMALL_OPTIONS = {"hidden": [32], "max_epochs": 4, "noise": 0.1, "random_state": 0, "device": "cpu"}
SIGNAL_SCRIPT = """
import os, signal, sys, fx
from lightning.pytorch.callbacks import LambdaCallback
from sklearn.datasets import load_digits

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

def send_signal(trainer, *_):
    if trainer.global_step == 60:
        os.kill(os.getpid(), int(sys.argv[1]))

model = fx.DenseAutoencoder(4, log_dir=sys.argv[1], **{options})
model.fit(load_digits().data, callbacks=[LambdaCallback(on_train_batch_end=send_signal)])
"""


def test_resume_after_signal_reproduces_weights(digits, fork_process):
    signal_numbers = [
        int(signal_type) for signal_type in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
    ]
    script = SIGNAL_SCRIPT.format(options=SMALL_OPTIONS)
    processes = [
        fork_process("-c", script, signal_number, OMP_NUM_THREADS=torch.get_num_threads())
        for signal_number in signal_numbers
    ]
    assert all(process.wait(120) != 0 for process in processes)
    reference_model = fx.DenseAutoencoder(4, **SMALL_OPTIONS).fit(digits[0])
    step_calls = []
    step_counter = LambdaCallback(on_train_batch_end=lambda *_: step_calls.append(1))
    for signal_number in signal_numbers:
        step_calls.clear()
        model = fx.DenseAutoencoder(4, log_dir=str(signal_number), resume=True, **SMALL_OPTIONS)
        model.fit(digits[0], callbacks=[step_counter])
        assert len(step_calls) == 52
        assert model.history_.equals(reference_model.history_)
        torch.testing.assert_close(
            model._network.state_dict(), reference_model._network.state_dict(), rtol=0, atol=0
        )


def interrupt_fit(model, x, stop_step, monkeypatch, **arguments):
    def interrupt_training(callback, trainer, *_):
        if trainer.global_step >= stop_step:
            raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(ProgressCallback, "on_train_batch_end", interrupt_training)
        model.fit(x, **arguments)


def test_lightning_step_groups_optimizer_steps(digits, monkeypatch):
    global_steps = []
    monkeypatch.setattr(
        ProgressCallback,
        "on_train_batch_end",
        lambda _, trainer, *__: global_steps.append(trainer.global_step),
    )
    fx.DenseAutoencoder(4, batch_size=20, **SMALL_OPTIONS | {"max_epochs": 2}).fit(digits[0])
    assert global_steps == [27, 54, 81, 108, 135, 162]


@pytest.mark.parametrize("options", [{}, {"optimizer": "muon", "precision": "mixed"}], ids=str)
def test_resume_across_grouped_and_single_steps_is_exact(
    options, digits, working_directory, monkeypatch
):
    options = SMALL_OPTIONS | {"hidden": [32, 32], "max_epochs": 3, "batch_size": 40} | options
    reference_model = fx.DenseAutoencoder(4, **options).fit(digits[0])
    model = fx.DenseAutoencoder(4, log_dir=working_directory, resume=True, **options)
    interrupt_fit(model, digits[0], 50, monkeypatch)
    interrupt_fit(model, digits[0], 90, monkeypatch, callbacks=[LambdaCallback()])
    np.testing.assert_array_equal(
        model.fit_transform(digits[0]), reference_model.transform(digits[0])
    )
    assert model.history_.equals(reference_model.history_)


def test_existing_run_rejects_overwrite_and_changed_settings(digits, working_directory):
    x, model = digits[0], fx.DenseAutoencoder(4, log_dir=working_directory, **SMALL_OPTIONS)
    codes = model.fit_transform(x)
    with pytest.raises(ValueError, match="holds a run already"):
        model.fit(x)
    np.testing.assert_array_equal(model.set_params(resume=True).fit_transform(x), codes)
    with pytest.raises(ValueError, match="its data differed"):
        model.fit(x[::-1])
    with pytest.raises(ValueError, match="its learning_rate differed"):
        model.set_params(learning_rate=1e-4).fit(x)


def test_refit_reinitializes_in_training_mode(digits):
    model, training_modes = fx.DenseAutoencoder(4, **SMALL_OPTIONS), set()
    expected = model.fit_transform(digits[0])
    mode_recorder = LambdaCallback(
        on_train_batch_start=lambda _, module, *__: training_modes.add(module.network.training)
    )
    with torch.no_grad():
        model.eval().fit(digits[0], callbacks=[mode_recorder])
    assert training_modes == {True}
    np.testing.assert_array_equal(model.transform(digits[0]), expected)


def test_nan_loss_raises(digits):
    with pytest.raises(FloatingPointError, match="NaN or infinite in epoch 1: lower learning_rate"):
        fx.DenseAutoencoder(4, learning_rate=1e12, **SMALL_OPTIONS).fit(digits[0])


def test_early_stopping_restores_best_weights(rng, working_directory):
    x = rng.normal(size=(200, 30))
    model = fx.DenseAutoencoder(
        4, max_epochs=100, patience=3, random_state=0, log_dir=working_directory
    ).fit(x)
    assert model.history_["epoch"].max() <= model.best_epoch_ + 4 < 50
    assert model.validation_error_ <= model.history_["validation_error"].min()
    best_state = torch.load(working_directory / "checkpoints/best.ckpt", weights_only=True)[
        "state_dict"
    ]
    torch.testing.assert_close(
        {f"network.{name}": tensor.cpu() for name, tensor in model._network.state_dict().items()},
        best_state,
        check_device=False,
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use_custom_loader", [False, True])
def test_custom_trainer_fits_lightning_module(use_custom_loader, digits, working_directory):
    x, model = torch.tensor(digits[0]).float(), fx.DenseAutoencoder(4, hidden=[64], random_state=0)
    module = model.lightning_module(x)
    loader = DataLoader(TensorDataset(x, x[:, 0]), 64, shuffle=True) if use_custom_loader else None
    trainer = Trainer(max_epochs=5, devices=1, enable_progress_bar=False, gradient_clip_val=5)
    trainer.fit(module, loader)
    assert (
        model.reconstruction_error(x).mean()
        < 0.9 * model.reconstruction_error(x, baseline=True).mean()
    )
    assert {"train_error", "validation_error"} <= set(trainer.callback_metrics)


@pytest.mark.filterwarnings("ignore")
def test_lightning_module_continues_from_fitted_weights(digits):
    x = digits[0]
    model = fx.DenseAutoencoder(4, **SMALL_OPTIONS | {"noise": 0}).fit(x)
    codes, mean_error = model.transform(x), model.reconstruction_error(x).mean()
    module = model.lightning_module(x)
    np.testing.assert_array_equal(model.transform(x), codes)
    Trainer("cpu", max_epochs=4, logger=False, enable_checkpointing=False).fit(module)
    assert model.reconstruction_error(x).mean() < mean_error
    with pytest.raises(ValueError, match="other hidden"):
        model.set_params(hidden=[5]).lightning_module(x)


@pytest.mark.parametrize("task_count", ["1", "4"])
def test_slurm_environment_does_not_affect_fit(task_count, digits, working_directory, monkeypatch):
    expected = fx.DenseAutoencoder(4, **SMALL_OPTIONS).fit_transform(digits[0])
    fx.DenseAutoencoder(4, log_dir="other", **SMALL_OPTIONS).fit(100 * digits[0])
    (working_directory / "other/checkpoints/last.ckpt").rename("hpc_ckpt_1.ckpt")
    for name, value in {
        "NTASKS": task_count,
        "JOB_NAME": "job",
        "PROCID": "0",
        "LOCALID": "0",
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    np.testing.assert_array_equal(
        fx.DenseAutoencoder(4, **SMALL_OPTIONS).fit_transform(digits[0]), expected
    )


@pytest.mark.parametrize("is_streamed", [False, True])
def test_epoch_shuffles_across_shards_and_excludes_validation_rows(is_streamed):
    x = torch.arange(4000.0)[:, None]
    shards = Source([lambda shard=shard: map(Batch, shard.split(50)) for shard in x.split(500)])
    split = TrainingData().split_rows(
        shards, Layout((1,)), "model", 0.1, 0, 8000 if is_streamed else 1 << 20
    )
    validation_rows, train_rows = (
        set(split.validation.values[:, 0].tolist()),
        split.train.collect().values,
    )
    batches = split.make_batches(len(train_rows), 100)
    first_epoch = torch.cat(list(batches))[:, 0].tolist()
    assert 300 < len(validation_rows) < 500
    assert len(validation_rows) + len(train_rows) == 4000
    assert len(set(first_epoch)) == len(first_epoch) > len(train_rows) - 100
    assert not validation_rows & set(first_epoch)
    assert len({row // 500 for row in first_epoch[:100]}) == 8
    batches.set_epoch(1)
    assert torch.cat(list(batches))[:, 0].tolist() != first_epoch


def test_data_above_memory_limit_is_streamed(digits):
    loader = DataLoader(torch.tensor(digits[0]), 100, shuffle=True)
    model = fx.DenseAutoencoder(4, hidden=[64], max_epochs=8, memory_limit=5e-4, random_state=0)
    assert model.fit(loader).validation_error_ < 0.9 * model.pca_validation_error_


@pytest.mark.parametrize(
    "model", [fx.DenseAutoencoder(2, hidden=[8192]), fx.ConvAutoencoder(2, channels=[512])]
)
def test_wide_layers_run_inference_in_chunks(model, rng):
    x = rng.random((500, 8, 8), np.float32)
    model.set_params(max_epochs=1, random_state=0).fit(x[:50])
    with torch.no_grad():
        codes = model(torch.tensor(x))
        reconstruction = model.decode(codes).numpy()
    chunk_sizes = []
    for submodule in (model._network.encoder, model._network.decoder):
        submodule.register_forward_pre_hook(lambda _, inputs: chunk_sizes.append(len(inputs[0])))
    np.testing.assert_allclose(model.transform(x), codes, atol=1e-5)
    np.testing.assert_allclose(model.inverse_transform(codes), reconstruction, atol=1e-5)
    errors = ((reconstruction - x) ** 2).sum(axis=(1, 2))
    np.testing.assert_allclose(model.reconstruction_error(x), errors, rtol=1e-4)
    assert sum(chunk_sizes) == 4 * len(x)
    assert max(chunk_sizes) < 200


def test_default_batch_size_scales_with_device_count(rng, monkeypatch):
    x = rng.random((60_000, 2), np.float32)
    for device_count, batch_size, expected in ((1, None, 256), (8, None, 2048), (8, 512, 512)):
        model = fx.DenseAutoencoder(
            1, hidden=[2], devices=device_count, batch_size=batch_size, device="cpu"
        )
        model.lightning_module(x)
        assert model.recipe_["batch_size"] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_resume_on_gpu_reproduces_weights(precision, digits, working_directory, monkeypatch):
    options = SMALL_OPTIONS | {"device": "cuda", "precision": precision, "max_epochs": 2}
    model = fx.DenseAutoencoder(4, log_dir=working_directory, resume=True, **options)
    interrupt_fit(model, digits[0], 30, monkeypatch)
    expected = fx.DenseAutoencoder(4, **options).fit_transform(digits[0])
    np.testing.assert_array_equal(model.fit_transform(digits[0]), expected)


@pytest.mark.gpu
def test_gpu_model_rejects_out_of_range_pixels(digits):
    model = fx.DenseAutoencoder(4, **SMALL_OPTIONS).fit((digits[0] * 15).astype("u1")).cuda()
    x = torch.tensor(digits[0][:2] * [[1 / 16], [15]]).cuda()
    assert model(x[:1]).isfinite().all()
    for method in (model, model.transform):
        with pytest.raises(ValueError, match="floats in 0 to 1"):
            method(x)


def test_fit_does_not_resume_checkpoint_of_user_callback(digits, working_directory):
    def compute_codes(x):
        callback = ModelCheckpoint(working_directory, save_last=True)
        return fx.DenseAutoencoder(4, **SMALL_OPTIONS).fit_transform(x, callbacks=[callback])

    expected = fx.DenseAutoencoder(4, **SMALL_OPTIONS).fit_transform(digits[0])
    compute_codes(100 * digits[0])
    assert (working_directory / "last.ckpt").exists()
    np.testing.assert_array_equal(compute_codes(digits[0]), expected)

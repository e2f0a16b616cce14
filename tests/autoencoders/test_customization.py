"""User-defined modules, losses, datasets and initial weights."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils import data

import fx

FAST_OPTIONS = {"max_epochs": 4, "random_state": 0, "device": "cpu"}


@pytest.fixture(scope="module")
def images(digits):
    return (digits[0] / 16).reshape(-1, 8, 8).astype("f4")


def build_encoder_decoder(output_size=6):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        stem_layers = [
            nn.Conv2d(1, 8, 3, 2),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Flatten(),
        ]
        encoder = nn.Sequential(*stem_layers, nn.Linear(72, output_size))
        return encoder, nn.Sequential(nn.Linear(6, 64), nn.Sigmoid())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_custom_modules_and_loss_fit_save_and_load(device, images, working_directory):
    encoder, decoder = build_encoder_decoder()
    initial_state, rng_state = copy.deepcopy(encoder.state_dict()), torch.get_rng_state()
    options = FAST_OPTIONS | {"learning_rate": 0.02, "device": device}
    model = fx.Autoencoder(
        encoder, decoder, loss=F.binary_cross_entropy, log_dir=working_directory, **options
    )
    codes = model.fit_transform(pixels := (images * 255).round().astype("u1"))
    torch.testing.assert_close(encoder.state_dict(), initial_state)
    assert rng_state.equal(torch.get_rng_state())
    x = torch.tensor(pixels / 255).float()
    with torch.no_grad():
        expected = model.cpu().encoder_(x[:, None])
        reconstruction = model.decoder_(expected).view(-1, 8, 8)
    np.testing.assert_allclose(codes, expected, atol=1e-4)
    np.testing.assert_allclose(model.inverse_transform(codes), reconstruction, atol=1e-5)
    expected_loss = float(F.binary_cross_entropy(reconstruction, x))
    assert model.history_["validation_loss"].min() == pytest.approx(expected_loss, rel=0.05)
    assert expected_loss < 0.4
    pca = fx.PCA(6).fit(x)
    pca_errors = (pca.inverse_transform(pca.transform(x)).clamp(0, 1) - x).square().sum(dim=(1, 2))
    assert model.reconstruction_error(x, baseline=True).mean() == pytest.approx(
        float(pca_errors.mean()), rel=0.02
    )

    model.save("model")
    with pytest.raises(ValueError, match=r"holds no code.*decoder=Sequential"):
        fx.load("model")
    modules = dict(zip(("encoder", "decoder"), build_encoder_decoder(), strict=True))
    np.testing.assert_allclose(fx.load("model", **modules).transform(pixels), codes, atol=1e-4)
    with pytest.raises(ValueError, match="give your own"):
        fx.AutoencoderModule.load_from_checkpoint(working_directory / "checkpoints/best.ckpt")
    module = fx.AutoencoderModule.load_from_checkpoint(
        working_directory / "checkpoints/best.ckpt", **modules, loss=F.binary_cross_entropy
    )
    np.testing.assert_allclose(module(x).detach(), codes, atol=1e-4)


def test_resume_with_dropout_is_exact(images, working_directory):
    def interrupt_training(trainer, *_):
        if trainer.global_step == 60:
            raise InterruptedError

    model = fx.Autoencoder(
        *build_encoder_decoder(12),
        variational=True,
        log_dir=working_directory,
        resume=True,
        **FAST_OPTIONS,
    )
    with pytest.raises(InterruptedError):
        model.fit(images, callbacks=[LambdaCallback(on_train_batch_end=interrupt_training)])
    expected = fx.Autoencoder(
        *build_encoder_decoder(12), variational=True, **FAST_OPTIONS
    ).fit_transform(images)
    np.testing.assert_array_equal(model.fit_transform(images), expected)
    assert model.sample(3).shape == (3, 8, 8)
    assert expected.shape[1] == 6


def test_module_shape_mismatch_raises(images):
    for encoder, decoder, message in (
        (nn.Linear(64, 2), nn.Linear(2, 64), r"fail on rows of shape \(8, 8\)"),
        (nn.Flatten(), nn.Linear(64, 9), r"decoder gives rows of shape \(9,\)"),
    ):
        with pytest.raises(ValueError, match=message):
            fx.Autoencoder(encoder, decoder).fit(images)


class ReadCountingDataset(data.Dataset):
    """A dataset whose rows contain their index and their read count."""

    def __init__(self, has_labels):
        self.read_counts, self.has_labels = np.zeros(200), has_labels

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.read_counts[index] += 1
        sample = torch.tensor([index, self.read_counts[index], torch.rand(()).item()]).float()
        return (sample, "ab"[index % 2]) if self.has_labels else sample


@pytest.mark.parametrize("input_type", ["dataset", "labelled", "shuffled", "subset", "batches"])
def test_dataset_is_reread_every_epoch(input_type, working_directory):
    dataset, rows_by_epoch = ReadCountingDataset(has_labels=input_type != "dataset"), {}
    X = {
        "shuffled": data.DataLoader(dataset, 7, shuffle=True),
        "subset": data.DataLoader(dataset, 7, sampler=data.SubsetRandomSampler(range(100))),
        "batches": data.DataLoader(BatchedDataset(dataset), batch_size=None),
    }.get(input_type, dataset)

    def record_batch(trainer, module, batch, index):
        rows_by_epoch.setdefault(trainer.current_epoch, []).extend(batch.tolist())

    model = fx.DenseAutoencoder(1, hidden=[4], log_dir=working_directory, **FAST_OPTIONS)
    model.fit(X, callbacks=[LambdaCallback(on_train_batch_start=record_batch)])
    first_epoch_rows, *_, last_epoch_rows = (np.array(rows) for rows in rows_by_epoch.values())
    assert last_epoch_rows[:, 1].min() > first_epoch_rows[:, 1].max()
    if input_type != "batches":
        assert sorted(first_epoch_rows[:, 0]) == sorted(set(last_epoch_rows[:, 0]))
        assert len(first_epoch_rows) == (90 if input_type == "subset" else 180)
        assert (dataset.read_counts[100:].any()) != (input_type == "subset")
    assert (working_directory / "projector/codes/metadata.tsv").exists() == (
        input_type != "dataset"
    )
    assert model.transform(dataset).shape == (200, 1)


class BatchedDataset(data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(data.DataLoader(self.dataset, 10))


def test_warm_start_fine_tunes_fitted_weights(images, digits):
    pretraining_images, tuning_images = images[digits[1] < 5], images[digits[1] >= 5][:120]
    options = FAST_OPTIONS | {"hidden": [64], "max_epochs": 15}
    model = fx.DenseAutoencoder(4, warm_start=True, **options).fit(pretraining_images)
    initial_error, codes = (
        model.reconstruction_error(tuning_images).mean(),
        model.transform(pretraining_images),
    )
    with pytest.raises(FloatingPointError):
        model.set_params(learning_rate=1e12).fit(tuning_images)
    np.testing.assert_array_equal(model.transform(pretraining_images), codes)
    model.requires_grad_(False).set_params(learning_rate=1e-9, max_epochs=1).fit(tuning_images)
    np.testing.assert_allclose(model.transform(pretraining_images), codes, atol=1e-4)
    model.set_params(learning_rate=6e-3, max_epochs=30).fit(tuning_images)
    assert model.reconstruction_error(tuning_images).mean() < 0.6 * initial_error
    reference_model = fx.DenseAutoencoder(4, **options).fit(
        tuning_images
    )  # The PCA baseline is refitted too.
    assert model.pca_validation_error_ == pytest.approx(
        reference_model.pca_validation_error_, rel=1e-3
    )
    with pytest.raises(ValueError, match="other variational"):
        model.set_params(variational=True).fit(tuning_images)


def test_resume_extends_finished_run(images, working_directory):
    model = fx.DenseAutoencoder(
        4, hidden=[64], log_dir=working_directory, resume=True, **FAST_OPTIONS
    ).fit(images)
    history, validation_error = model.history_, model.validation_error_
    model.set_params(max_epochs=10).fit(images)
    assert model.history_[:4].equals(history)
    assert model.history_["epoch"].tolist() == [*range(1, 11)]
    assert model.validation_error_ < 0.95 * validation_error
    with pytest.raises(ValueError, match="max_epochs differed"):
        model.set_params(max_epochs=5).fit(images)


@pytest.mark.filterwarnings("ignore")
def test_lightning_checkpoint_predictions_match_transform(images, digits, working_directory):
    x, model = torch.tensor(images), fx.DenseAutoencoder(4, hidden=[8], random_state=0)
    trainer = Trainer("cpu", max_epochs=1, logger=False, enable_progress_bar=False)
    trainer.fit(model.lightning_module(x))
    loaded_module = fx.AutoencoderModule.load_from_checkpoint(
        trainer.checkpoint_callback.best_model_path
    )
    loader = data.DataLoader(data.TensorDataset(x, torch.tensor(digits[1])), 500)
    torch.testing.assert_close(
        torch.cat(trainer.predict(loaded_module, loader)), model.transform(x)
    )


def test_train_command_import_skips_optional_metrics(spawn_process):
    script = """
import sys, torch
from fx.cli.startup import import_command
import_command("train")
assert "lightning" in sys.modules
assert not {"transformers", "librosa", "onnxruntime", "torchmetrics.text"} & set(sys.modules)
from torchmetrics.classification import BinaryAccuracy
import torchmetrics
assert torchmetrics.MeanMetric()(torch.tensor([1.0, 3.0])) == 2 and torchmetrics.functional
"""
    process = spawn_process("-c", script)
    assert process.wait(120) == 0, process.stdout.read()

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import fx
from fx.autoencoders.training.callbacks import CheckpointCallback
from fx.viz.projector import sample_row_indices

SMALL_OPTIONS = {"hidden": [32], "max_epochs": 4, "random_state": 0, "device": "cpu"}


def load_events(directory):
    return EventAccumulator(str(directory), {"images": 0, "scalars": 0}).Reload()


def load_hparams(directory):
    [plugin_data] = [
        payload
        for tag, payload in load_events(directory).PluginTagToContent("hparams").items()
        if "start" in tag
    ]
    hparams = metadata.parse_session_start_info_plugin_data(plugin_data).hparams
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in hparams.items()}


def test_run_logs_curves_images_projector_and_hparams(digits, working_directory):
    model = fx.DenseAutoencoder(4, log_dir=working_directory, **SMALL_OPTIONS).fit(
        *digits, name="digits"
    )
    dataset_tag, validation_events = (
        load_hparams(working_directory)["Data"],
        load_events(working_directory / "validation"),
    )
    validation_errors = [event.value for event in validation_events.Scalars(f"{dataset_tag}/error")]
    assert validation_errors[1:] == pytest.approx(model.history_["validation_error"].tolist())
    pca_errors = [
        event.value
        for event in load_events(working_directory / "pca").Scalars(f"{dataset_tag}/error")
    ]
    assert pca_errors == pytest.approx([model.pca_validation_error_] * 5)
    assert dataset_tag.startswith("digits-")
    assert [
        event.step for event in validation_events.Images(f"{dataset_tag}/reconstructions by epoch")
    ] == [0, 1, 2, 4]
    assert len((working_directory / "projector/codes/metadata.tsv").read_text().split()) == 180
    sprite = np.asarray(Image.open(working_directory / "projector/codes/sprite.png"))
    assert np.median(sprite[:100]) > 200  # The projector can tint a white background.
    model.set_params(resume=True, max_epochs=6).fit(*digits, name="digits")
    hparams = load_hparams(working_directory)
    assert (hparams["epochs_run"], hparams["epoch_kept"], hparams["Data"]) == (
        6,
        model.best_epoch_,
        dataset_tag,
    )


def test_hparams_distinguish_runs_and_share_metric_tags(digits, working_directory):
    overrides = {"variational": True, "kl_weight": 0.5, "masking": 0.1, "optimizer": "muon"}
    for name, x, options in (("a", digits[0], {}), ("b", digits[0][::-1], overrides)):
        fx.DenseAutoencoder(log_dir=name, **SMALL_OPTIONS | {"max_epochs": 1} | options).fit(
            x[:200]
        )
    assert load_hparams("b").items() >= (overrides | {"Terms": "variational, masking"}).items()
    assert load_hparams("a").items() >= {"sparsity": 0, "contrastive": 0, "augment": 0}.items()
    for name in "ab":
        assert load_events(name).Tags()["scalars"] == ["final/validation", "final/validation_pca"]


def test_long_run_logs_exponentially_spaced_and_best_images(digits, working_directory):
    options = SMALL_OPTIONS | {
        "max_epochs": 24,
        "batch_size": 4,
        "variational": True,
        "hidden": [4],
    }
    model = fx.DenseAutoencoder(2, log_dir=working_directory, **options).fit(digits[0][:90])
    dataset_tag = load_hparams(working_directory)["Data"]
    for image_type in ("reconstructions", "samples"):
        image_events = load_events(working_directory / "validation").Images(
            f"{dataset_tag}/{image_type} by epoch"
        )
        assert [event.step for event in image_events] == [0, 1, 2, 4, 8, 16]
        [best_event] = load_events(working_directory).Images(
            f"{dataset_tag}/{image_type} of the best epoch"
        )
        assert best_event.step == model.best_epoch_


def test_variational_train_and_validation_metrics_match(digits):
    model = fx.DenseAutoencoder(
        4, variational=True, validation_fraction=0, kl_weight=30, **SMALL_OPTIONS
    )
    last_epoch = model.fit(digits[0]).history_.iloc[-1]  # Validation uses the training rows.
    assert last_epoch["train_error"] == pytest.approx(last_epoch["validation_error"], rel=1e-4)
    assert last_epoch["train_loss"] == pytest.approx(last_epoch["validation_loss"], rel=0.02)


def test_resume_logs_no_duplicate_steps(digits, working_directory, monkeypatch):
    def fail_at_second_epoch(checkpoints, trainer, module):
        if trainer.current_epoch == 1:
            raise InterruptedError
        write_checkpoints(checkpoints, trainer, module)

    model = fx.DenseAutoencoder(4, log_dir=working_directory, resume=True, **SMALL_OPTIONS)
    write_checkpoints = CheckpointCallback.on_train_epoch_end
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(CheckpointCallback, "on_train_epoch_end", fail_at_second_epoch)
        model.fit(digits[0])
    model.fit(digits[0])
    # This is the reader that TensorBoard's Python server uses.
    run_events = plugin_event_accumulator.EventAccumulator(
        str(working_directory / "validation")
    ).Reload()
    steps_by_tag = {
        tag.partition("/")[2]: [event.step for event in run_events.Tensors(tag)]
        for tag in run_events.Tags()["tensors"]
    }
    assert steps_by_tag == {"error": [0, 26, 52, 78, 104], "reconstructions by epoch": [0, 1, 2, 4]}


def test_scalar_tags_match_only_for_identical_data(digits, working_directory):
    def fit_and_get_tags(name, x, **options):
        fx.DenseAutoencoder(log_dir=name, **SMALL_OPTIONS | {"max_epochs": 1} | options).fit(x)
        run_directories = [working_directory / name / run for run in ("train", "validation", "pca")]
        return {tag for run in run_directories for tag in load_events(run).Tags()["scalars"]}

    first_tags = fit_and_get_tags("first", digits[0])
    assert first_tags == fit_and_get_tags("again", digits[0], n_components=2, random_state=1)
    assert first_tags
    assert first_tags.isdisjoint(fit_and_get_tags("other", digits[0][::-1]))


def test_square_table_rows_are_logged_as_charts(rng, working_directory):
    column_names = [f"{letter}_{unit}" for letter in "abcdefgh" for unit in "stuvwxyz"]
    table = pd.DataFrame(rng.random((100, 64)), columns=column_names)
    fx.DenseAutoencoder(2, log_dir=working_directory, **SMALL_OPTIONS | {"max_epochs": 1}).fit(
        table
    )
    run_events = load_events(working_directory / "validation")
    image_events = run_events.Images(*run_events.Tags()["images"])
    pixels = np.asarray(Image.open(io.BytesIO(image_events[-1].encoded_image_string)))
    assert [event.step for event in image_events] == [0, 1]
    assert (pixels[..., 0] != pixels[..., 2]).any()  # Pixel images would be grayscale.


def test_stratified_sample_includes_every_class(rng):
    labels = rng.permutation(np.repeat(np.arange(21), [50_000, 25_000, *[2] * 19]))
    row_indices = sample_row_indices(len(labels), labels, 1000)
    class_counts = np.bincount(labels[row_indices])
    assert len(set(row_indices)) == 1000
    assert (class_counts[2:] == 2).all()
    assert abs(class_counts[0] - 2 * class_counts[1]) < 4

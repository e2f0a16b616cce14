"""Lightning callbacks for the best weights, checkpoints and the progress bar."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from fx.autoencoders.training.module import AutoencoderModule
from fx.runtime.files import PathLike, write_bytes
from fx.runtime.progress import make_progress_bar
from fx.typing import JsonDict

LAST_CHECKPOINT = "checkpoints/last.ckpt"
BEST_CHECKPOINT = "checkpoints/best.ckpt"
CHECKPOINT_FILES = (LAST_CHECKPOINT, BEST_CHECKPOINT)
_METRIC_NAMES = ("train_error", "train_loss", "validation_error", "validation_loss")

type State = dict[str, Any]
"""The content of a checkpoint, or a callback's part of it."""


class BestWeightsCallback(Callback):
    """Keeps the weights with the lowest validation loss, and stops early after `patience` epochs.

    The initial weights of `module` are the first candidate.
    """

    is_extended = False  # whether a resumed run has a higher max_epochs

    def __init__(self, module: AutoencoderModule, patience: int | None) -> None:
        self.network, self.patience = module.network, patience
        self.state: State = {"history": [], "stopped": False}
        self._record_best_state(module.compute_metrics(), 0)

    def _record_best_state(self, metrics: dict[str, float], epoch: int) -> None:
        weights = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
        self.state |= {"error": metrics["validation_error"], "loss": _get_loss(metrics)}
        self.state |= {"epoch": epoch, "weights": weights}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop = self.state["stopped"]

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        epoch, metrics = trainer.current_epoch + 1, get_logged_metrics(trainer)
        self.state["history"].append({"epoch": epoch, **metrics})
        if _get_loss(metrics) < self.state["loss"]:
            self._record_best_state(metrics, epoch)
        elif self.patience is not None and epoch - self.state["epoch"] >= self.patience:
            trainer.should_stop = self.state["stopped"] = True

    def state_dict(self) -> State:
        return self.state

    def load_state_dict(self, state_dict: State) -> None:
        self.state = dict(state_dict)
        self.state["stopped"] &= not self.is_extended


def get_logged_metrics(trainer: Trainer) -> dict[str, float]:
    metrics = trainer.callback_metrics
    return {name: float(metrics[name]) for name in _METRIC_NAMES if name in metrics}


def _get_loss(metrics: dict[str, float]) -> float:
    return metrics.get("validation_loss", metrics["validation_error"])


class CheckpointCallback(Callback):
    """Writes `last.ckpt` after each validation and `best.ckpt` after each improvement."""

    def __init__(self, log_dir: Path, tracker: BestWeightsCallback, hparams: JsonDict) -> None:
        self.log_dir, self.tracker, self.hparams = log_dir, tracker, hparams

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.global_step:
            trainer.save_checkpoint(self.log_dir / BEST_CHECKPOINT, weights_only=False)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        epoch, history = trainer.current_epoch + 1, self.tracker.state["history"]
        if epoch == self.tracker.state["epoch"]:
            trainer.save_checkpoint(self.log_dir / BEST_CHECKPOINT, weights_only=False)
        if history and epoch == history[-1]["epoch"]:
            trainer.save_checkpoint(self.log_dir / LAST_CHECKPOINT, weights_only=False)

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, state: State) -> None:
        state["recipe"] = self.hparams


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's writer moves files from the temporary directory, which is not atomic."""

    def save_checkpoint(self, state: State, path: PathLike, storage_options: object = None) -> None:
        buffer = io.BytesIO()  # On a file, torch reports a full disk as a RuntimeError.
        torch.save(state, buffer)
        write_bytes(path, buffer.getbuffer())


class FitStartCallback(Callback):
    """Calls `function` on rank zero. Unlike a user callback, it needs no per-batch hooks."""

    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero:
            self.function()


class ProgressCallback(Callback):
    def __init__(self, step_count: int) -> None:
        self.step_count = step_count

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.bar = make_progress_bar("Training", self.step_count, "steps")
        self.bar.n = self.bar.initial = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *args: object) -> None:
        self.bar.update(trainer.global_step - self.bar.n)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        error = float(trainer.callback_metrics["validation_error"])
        self.bar.set_postfix_str(f"validation error {error:.4g}", refresh=False)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.bar.close()

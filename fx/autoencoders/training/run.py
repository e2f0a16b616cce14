"""One training run: its callbacks, its resume checks, and a Trainer without side effects."""

import hashlib
import logging
import math
import os
import pickle
import signal
import threading
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.plugins import environments
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from fx.autoencoders.settings import DEFAULTS
from fx.autoencoders.training import callbacks
from fx.autoencoders.training.batches import BatchIterable
from fx.autoencoders.training.callbacks import CHECKPOINT_FILES, LAST_CHECKPOINT
from fx.autoencoders.training.data import DataSplit
from fx.autoencoders.training.hparams import RunDescription
from fx.autoencoders.training.module import AutoencoderModule
from fx.autoencoders.training.tensorboard import TensorBoardCallback
from fx.exceptions import FxError
from fx.formatting import format_differing_keys
from fx.runtime.devices import has_fast_bfloat16, use_deterministic_cudnn
from fx.runtime.distributed import get_world_size
from fx.runtime.suppression import suppress_logs, suppress_warnings
from fx.typing import JsonDict

VALIDATION_INTERVAL = 20
"""In steps. On small data, validating and saving after every epoch would dominate the time."""

_RUNTIME_OPTIONS = ("log_dir", "resume", "device", "devices", "warm_start")


class TrainingRun:
    """A run in `log_dir`. `saved_hparams` are those of the interrupted run that it resumes."""

    def __init__(self, log_dir: str | None, resume: bool) -> None:
        self.log_dir = None if log_dir is None else Path(log_dir)
        self.saved_hparams = _read_hparams(self.log_dir) if self.log_dir else {}
        if resume and log_dir is None:
            raise FxError("resume needs the log_dir of the run to continue")
        if self.saved_hparams and not resume:
            raise FxError(f"{log_dir} holds a run already: resume it, or choose another log_dir")

    def train_module(
        self,
        module: AutoencoderModule,
        batches: BatchIterable,
        split: DataSplit,
        run: RunDescription,
        user_callbacks: Sequence[Callback],
    ) -> JsonDict:
        """Train, load the best weights, and return their `error`, `epoch` and `history`."""
        hparams = {name: v for name, v in run.hparams.items() if name not in _RUNTIME_OPTIONS}
        hparams |= {"data": _fingerprint_data(split, batches.row_count), "data_name": run.data_name}
        tracker = callbacks.BestWeightsCallback(module, hparams["patience"])
        if self.saved_hparams:
            # An older checkpoint lacks the settings that have been added since.
            saved_hparams = {name: DEFAULTS.get(name, value) for name, value in hparams.items()}
            saved_hparams |= self.saved_hparams
            tracker.is_extended = hparams["max_epochs"] > saved_hparams["max_epochs"]
            saved_hparams |= {"max_epochs": hparams["max_epochs"]} if tracker.is_extended else {}
            if changed_keys := format_differing_keys(hparams, saved_hparams):
                raise FxError(f"cannot resume {self.log_dir}: its {changed_keys} differed")
        fx_callbacks = [tracker, callbacks.ProgressCallback(len(batches) * hparams["max_epochs"])]
        if self.log_dir:
            logger = TensorBoardCallback(self.log_dir, batches, split.validation, run, tracker)
            fx_callbacks.insert(0, logger)
            fx_callbacks.append(callbacks.CheckpointCallback(self.log_dir, tracker, hparams))
        module.callbacks = [*user_callbacks, *fx_callbacks]
        checkpoint = self.log_dir / LAST_CHECKPOINT if self.log_dir else None
        _run_trainer(module, run.hparams, len(batches), checkpoint)
        module.network.load_state_dict(tracker.state["weights"])
        module.network.eval().zero_grad()
        return tracker.state


def _read_hparams(log_dir: Path) -> JsonDict:
    """Return the hyperparameters in the checkpoints of `log_dir`, or {} if there are none."""
    for checkpoint_path in filter(Path.exists, (log_dir / name for name in CHECKPOINT_FILES)):
        with checkpoint_path.open("rb") as stream:
            if stream.read(2) == b"PK" and not zipfile.is_zipfile(stream):
                hint = "restore it, or delete it to start a new run"
                raise FxError(f"{checkpoint_path} is truncated or damaged: {hint}")
        try:
            return torch.load(checkpoint_path, "cpu", weights_only=True, mmap=True)["recipe"]
        except (RuntimeError, LookupError, TypeError, pickle.UnpicklingError):
            message = f"{checkpoint_path} exists, and fx did not write it: use another directory"
            raise FileExistsError(message) from None
    return {}


def _fingerprint_data(split: DataSplit, row_count: int) -> str:
    """Return a string that detects when a run is resumed on different data."""
    validation_rows = split.validation.values
    if split.is_stochastic:
        return f"about 2^{row_count.bit_length()} rows of {validation_rows.shape[1]} from a loader"
    raw_bytes = validation_rows.cpu().contiguous().view(torch.uint8).numpy().data
    return f"{row_count} rows, {hashlib.sha256(raw_bytes).hexdigest()[:16]}"


def _run_trainer(
    module: AutoencoderModule, hparams: JsonDict, steps_per_epoch: int, checkpoint: Path | None
) -> None:
    """Train `module` on its network's device, resuming from `checkpoint` if that exists."""
    device, max_epochs = module.network.axes.device, hparams["max_epochs"]
    process_count = _count_local_processes(hparams["devices"])
    is_distributed = max(process_count, get_world_size()) > 1
    is_single_gpu = device.type == "cuda" and process_count == 1
    max_interval = math.ceil(VALIDATION_INTERVAL / steps_per_epoch)
    max_interval = min(max_interval, hparams["patience"] or max_epochs)
    # A divisor of the epochs, so that the final weights are validated too.
    validation_interval = max(n for n in range(1, max_interval + 1) if max_epochs % n == 0)
    # Given None, Lightning resumes any hpc_ckpt_*.ckpt in the working directory under SLURM. "last"
    # searches only the Trainer's callbacks, and it has none until `module` attaches its own.
    ckpt_path = checkpoint if checkpoint and checkpoint.exists() else "last"
    with _isolate_lightning(device, is_distributed), torch.enable_grad():
        trainer = Trainer(
            accelerator=_CUDAAccelerator() if device.type == "cuda" else "cpu",
            devices=[device.index] if is_single_gpu else process_count,
            num_nodes=max(1, get_world_size() // process_count),
            # Of the buffers, only batch statistics change, and rank zero saves them.
            strategy=DDPStrategy(forward_sync_buffers=False) if is_distributed else "auto",
            precision=get_precision(device, hparams["precision"]),
            max_epochs=max_epochs,
            check_val_every_n_epoch=validation_interval,
            plugins=[callbacks.AtomicCheckpointIO(), *_get_cluster_plugins()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            use_distributed_sampler=False,
            inference_mode=False,
        )
        try:
            trainer.fit(module, ckpt_path=ckpt_path, weights_only=True)
        except SIGTERMException:  # Lightning would exit with status 0.
            raise SystemExit(128 + signal.SIGTERM) from None
        except SystemExit as error:
            if isinstance(error.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise
        finally:
            module.release_graph()
    module.network.to(device)


def get_precision(device: torch.device, mode: str) -> Literal["32-true", "bf16-mixed", "16-mixed"]:
    """Return Lightning's name for fx's precision `mode` on `device`."""
    if mode != "mixed":
        return "32-true"
    return "bf16-mixed" if device.type == "cpu" or has_fast_bfloat16(device) else "16-mixed"


def _count_local_processes(devices: int) -> int:
    """Return the number of processes on this machine: torchrun's if set, else `devices`."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", devices))


def require_gpus(devices: int, device: torch.device) -> None:
    process_count = _count_local_processes(devices)
    if device.type == "cuda" and process_count > (gpu_count := torch.cuda.device_count()):
        raise FxError(
            f"{process_count} processes need a GPU each, and this machine has {gpu_count}: "
            "lower devices, or set device to cpu"
        )


class _CUDAAccelerator(CUDAAccelerator):
    """Lightning's accelerator without two side effects.

    The base class reads the matmul precision through torch's legacy API, which raises once the new
    API has been used. It also changes the device order for all child processes.
    """

    def setup_device(self, device: torch.device) -> None:
        torch.cuda.set_device(device)

    @staticmethod
    def set_nvidia_flags(local_rank: int) -> None:
        pass


def _get_cluster_plugins() -> list[environments.ClusterEnvironment]:
    """Select the cluster environment. By default Lightning assumes a scheduler launched the job."""
    if environments.TorchElasticEnvironment.detect():
        return [environments.TorchElasticEnvironment()]
    is_external_group = get_world_size() > 1 and "LOCAL_RANK" not in os.environ
    return [] if is_external_group else [environments.LightningEnvironment()]


@contextmanager
def _isolate_lightning(device: torch.device, is_distributed: bool) -> Iterator[None]:
    """Silence Lightning's info logs and warnings, and restore the GPU and the SIGINT handler."""
    with ExitStack() as stack:
        sigint_handler = signal.getsignal(signal.SIGINT)
        if sigint_handler is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, sigint_handler)
        stack.enter_context(suppress_warnings("lightning"))
        logger_names = ("lightning.pytorch", "lightning.fabric")
        stack.enter_context(suppress_logs(*logger_names, min_level=logging.WARNING))
        if device.type == "cuda":
            stack.enter_context(use_deterministic_cudnn())
            if not is_distributed:  # A distributed process keeps its GPU for collective operations.
                stack.enter_context(torch.cuda.device(device))
        yield

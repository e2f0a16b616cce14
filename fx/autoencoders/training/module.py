"""The LightningModule that trains an autoencoder."""

import math
from collections import UserList
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfigType, OptimizerLRScheduler
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from fx.autoencoders.losses import Objective
from fx.autoencoders.networks import Network
from fx.autoencoders.training.batches import BatchIterable
from fx.autoencoders.training.optimizers import make_optimizer
from fx.core.migrations import migrate_checkpoint
from fx.core.parameters import Device
from fx.exceptions import FxError
from fx.linalg.matmul import use_fast_linear
from fx.runtime.cuda_graphs import GraphedStep
from fx.runtime.devices import use_full_precision
from fx.runtime.files import PathLike
from fx.runtime.memory import CORE_CHUNK_NUMEL
from fx.typing import JsonDict

WARMUP_FRACTION = 0.05

type LoaderBatch = Tensor | Sequence[Tensor]
type Gradients = list[tuple[Tensor, Tensor | None]]


class AutoencoderModule(LightningModule):
    """Trains `network` with a short learning rate warmup and then linear decay to zero.

    An autoencoder's `lightning_module` creates one with its data. It logs `train_error`,
    `validation_error` and, if it differs, `validation_loss`. A batch from a custom loader holds
    rows in input units, alone or as the first item of a tuple. `predict` returns codes.
    """

    model_spec: JsonDict | None = None  # saved in checkpoints to rebuild the network
    callbacks: Sequence[Callback] = ()
    seeds_global_generators = False
    uses_cuda_graphs = False  # only for the built-in networks, losses and Trainer

    training_sample: Tensor | None = None
    """Training rows to evaluate like validation rows, if the per-step error is not comparable."""

    def __init__(
        self,
        network: Network,
        train_batches: BatchIterable | None = None,
        validation_rows: Tensor | None = None,
        *,
        objective: Objective | None = None,
        learning_rate: float = 5e-3,
        weight_decay: float = 0.2,
        optimizer: str = "adamw",
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.train_batches, self.validation_rows = train_batches, validation_rows
        self.network, self.objective, self.seed = network, objective or Objective(), seed
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.optimizer_name = optimizer
        self._generator: torch.Generator | None = None
        self._metric_sums: dict[str, tuple[Tensor, int]] = {}  # metric name: (sum, row count)
        self._step_count = 1
        self._graph: GraphedStep | None = None
        self._gradients: Gradients = []

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: PathLike, map_location: Device = "cpu", **modules: object
    ) -> "AutoencoderModule":
        """Load a checkpoint's weights, without data. Pass user-defined `modules` again."""
        checkpoint = torch.load(checkpoint_path, "cpu", weights_only=True)
        if not (spec := checkpoint.get("origin")):
            raise FxError(
                f"{checkpoint_path} does not describe its network. If fx 0.1.0 wrote it, resume "
                "its run, or open the run's model with fx.load"
            )
        module = getattr(import_module("fx"), spec["class"]).build_module(spec["state"], **modules)
        module.load_state_dict(checkpoint["state_dict"])
        return module.to(map_location)

    def configure_callbacks(self) -> Sequence[Callback]:
        return self.callbacks

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate_checkpoint(checkpoint)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["origin"] = self.model_spec

    def forward(self, x: Tensor) -> Tensor:
        """Return the codes of rows in input units."""
        return self.network.encode(self.network.normalize(self.network.check_range(x)))

    def predict_step(
        self, batch: LoaderBatch, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> Tensor:
        return self(_get_rows(batch))

    def on_fit_start(self) -> None:
        self.network.train()
        self.objective.move_loss(self.device)
        if self.uses_cuda_graphs:
            self._graph = self._make_graph()

    def on_fit_end(self) -> None:
        self.network.eval().zero_grad()

    def release_graph(self) -> None:
        """Destroy the CUDA graph, if there is one. Call this after a fit, even one that failed."""
        if self._graph is not None:
            self._graph.release_graph()
        self._graph, self._gradients = None, []

    def on_train_epoch_start(self) -> None:
        if self.seeds_global_generators:  # per epoch, so that a resumed run is reproducible
            seed = hash((self.seed, self.current_epoch, self.global_rank)) % 2**63
            torch.default_generator.manual_seed(seed)
            if self.device.type == "cuda":
                torch.cuda.manual_seed(seed)

    def training_step(self, batch: LoaderBatch, batch_idx: int) -> Tensor:
        rows = _get_rows(batch)
        self._seed_generator(self.global_step + 1)
        gain = self._get_gain(self.global_step)
        if self._graph is None:
            loss, error_sum = self._compute_loss(gain, rows, check=self.global_step == 0)
        else:
            loss, error_sum, self._gradients = self._graph(gain, rows)
        self._add_metric("train_error", error_sum, len(rows))
        return loss

    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        """Assign the gradients of the CUDA graph, which includes the backward pass, if any."""
        if self._graph is None:
            super().backward(loss, *args, **kwargs)
        for weight, gradient in self._gradients:
            weight.grad = gradient

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """With a CUDA graph, match a captured step's rounding, so that resuming is exact."""
        if self._graph is None:
            return super().optimizer_step(*args, **kwargs)
        learning_rate = torch.full((), self._optimizer.param_groups[0]["lr"], device=self.device)
        with self._optimizer.use_device_rate(learning_rate):
            super().optimizer_step(*args, **kwargs)

    def validation_step(self, batch: LoaderBatch, batch_idx: int) -> None:
        self._add_evaluation("validation", _get_rows(batch), batch_idx)

    def compute_metrics(self, *, baseline: bool = False) -> dict[str, float]:
        """Return the validation metrics; with `baseline`, PCA's under the same clamp and noise."""
        assert self.validation_rows is not None
        device, was_training = self.network.axes.device, self.network.training
        self.network.eval()
        self.objective.move_loss(device)
        chunks = enumerate(_split_shard(self.validation_rows))
        sums = [self._evaluate_batch(x.to(device), index, baseline) for index, x in chunks]
        self.network.train(was_training)
        row_count = len(self.validation_rows)
        return {f"validation_{k}": float(sum(s[k] for s in sums)) / row_count for k in sums[0]}

    def on_validation_epoch_end(self) -> None:
        if self.training_sample is not None and "train_error" in self._metric_sums:
            del self._metric_sums["train_error"]
            for index, rows in enumerate(_split_shard(self.training_sample)):
                self._add_evaluation("train", rows.to(self.device), index)
        self._log_metrics()

    def on_train_epoch_end(self) -> None:
        self._log_metrics()

    def train_dataloader(self) -> BatchIterable | None:
        if isinstance(self.train_batches, BatchIterable):
            self.train_batches.set_device(self.device)
        return self.train_batches

    def val_dataloader(self) -> Sequence[Tensor]:
        if self.validation_rows is None:
            return []
        return _split_shard(self.validation_rows, self.global_rank, self.trainer.world_size)

    def get_total_steps(self) -> float:
        """Return the number of optimizer steps in the whole run."""
        return self.trainer.estimated_stepping_batches

    def configure_optimizers(self) -> OptimizerLRScheduler:
        step_count = self.get_total_steps()
        if not 0 <= step_count < math.inf:
            raise FxError("the learning rate decays to the end, so set max_epochs or max_steps")
        self._step_count = max(int(step_count), 1)
        optimizer_args = (self.optimizer_name, self.learning_rate, self.weight_decay)
        is_fused = not self.trainer.gradient_clip_val
        self._optimizer = make_optimizer(self.network, *optimizer_args, fused=is_fused)
        # Unlike a bound method, a lambda is not checkpointed.
        self._scheduler = LambdaLR(self._optimizer, lambda step: self._get_rate_factor(step))
        schedule: LRSchedulerConfigType = {"scheduler": self._scheduler, "interval": "step"}
        return {"optimizer": self._optimizer, "lr_scheduler": schedule}

    def _get_rate_factor(self, step: int) -> float:
        progress = (step + 0.5) / self._step_count
        return max(0.0, min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION)))

    def _get_gain(self, step: int) -> float:
        """Return the augmentation scale, which decays so that training ends on unwarped images."""
        return min(1.0, 2 * (1 - step / self._step_count))

    def _make_graph(self) -> GraphedStep:
        return GraphedStep(self._compute_gradients, self.device, self._seed_generator(0))

    def _compute_loss(
        self, gain: float | Tensor, batch: Tensor, *, check: bool = False
    ) -> tuple[Tensor, Tensor]:
        assert self._generator is not None
        rows, targets = self._prepare_batch(batch, check=check)
        with use_fast_linear(rows.device, len(rows)):
            return self.objective(self.network, rows, targets, self._generator, gain)

    def _compute_gradients(self, gain: Tensor, batch: Tensor) -> tuple[Tensor, Tensor, Gradients]:
        self.network.zero_grad()
        loss, error_sum = self._compute_loss(gain, batch)
        with torch.autocast("cuda", enabled=False):
            loss.backward()
        return loss.detach(), error_sum, [(w, w.grad) for w in self.network.parameters()]

    def _evaluate_batch(self, x: Tensor, index: int, baseline: bool = False) -> dict[str, Tensor]:
        """Return the sum over rows of the `error` and, if it differs, of the `loss`."""
        network, (rows, targets) = self.network, self._prepare_batch(x)
        with use_full_precision(rows.device), use_fast_linear(rows.device, len(rows)):
            inputs = self.objective.corrupt_rows(network, rows, self._seed_generator(-index))
            output = network.compute_pca_output(inputs) if baseline else network(inputs)
            sums = {"error": network.compute_errors(targets, output).sum()}
            if not baseline and not self.objective.is_plain_error(network):
                loss = self.objective(network, rows, targets, self._seed_generator(-index), None)[0]
                sums["loss"] = loss * len(rows) if len(rows) else loss.new_zeros(())
        return sums

    def _add_evaluation(self, prefix: str, batch: Tensor, index: int) -> None:
        for name, batch_sum in self._evaluate_batch(batch, index).items():
            self._add_metric(f"{prefix}_{name}", batch_sum / self.network.error_unit, len(batch))

    def _prepare_batch(self, x: Tensor, *, check: bool = False) -> tuple[Tensor, Tensor]:
        """Return normalized inputs and targets, which are one tensor unless `clean` was set."""
        n_features, holdout, row_shape = len(self.network.mean), self.validation_rows, x.shape[1:]
        is_paired = holdout is not None and holdout.shape[1] == 2 * n_features == row_shape.numel()
        x = x.reshape(-1, n_features) if is_paired else x
        rows = self.network.normalize(self.network.check_range(x) if check else x)
        return (rows[::2], rows[1::2]) if is_paired else (rows, rows)

    def _seed_generator(self, key: int) -> torch.Generator:
        """Seed the generator from `key` and return it, so that a resumed run is reproducible."""
        device = self.network.axes.device
        if self._generator is None or self._generator.device != device:
            self._generator = torch.Generator(device)
        return self._generator.manual_seed(hash((self.seed, key, self.global_rank)) % 2**63)

    def _add_metric(self, name: str, error: Tensor, row_count: int) -> None:
        error_sum, previous_row_count = self._metric_sums.get(name, (0, 0))
        self._metric_sums[name] = (error + error_sum, previous_row_count + row_count)

    def _log_metrics(self) -> None:
        """Log the mean metrics since the last call. This is the only GPU synchronization point."""
        for name in sorted(self._metric_sums):
            local_sum, local_count = self._metric_sums.pop(name)
            local_error = local_sum * self.network.error_unit
            sums = torch.stack([local_error, torch.full_like(local_sum, local_count)])
            error_sum, row_count = self.trainer.strategy.reduce(sums, reduce_op="sum").tolist()
            if not math.isfinite(error_sum):
                raise FloatingPointError(
                    f"the loss became NaN or infinite in epoch {self.current_epoch + 1}: "
                    f"lower learning_rate, which is {self.learning_rate:g}"
                )
            self.log(name, error_sum / max(row_count, 1), prog_bar=True, rank_zero_only=True)


def _get_rows(batch: LoaderBatch) -> Tensor:
    return batch if isinstance(batch, Tensor) else batch[0]


def _split_shard(rows: Tensor, rank: int = 0, world_size: int = 1) -> UserList[Tensor]:
    """Split this process's unpadded `rows`. All processes get the same number of chunks."""
    chunks = rows[rank::world_size].tensor_split(math.ceil(rows.numel() / CORE_CHUNK_NUMEL))
    return UserList(chunks)  # Lightning would treat a list as several loaders.

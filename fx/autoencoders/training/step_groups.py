"""Several optimizer steps per Lightning step, whose overhead dominates for a small network."""

import math
from collections.abc import Callable, Iterator
from itertools import islice, pairwise

import torch
from torch import Tensor

from fx.autoencoders.training.batches import BatchIterable, InMemoryBatches
from fx.autoencoders.training.module import AutoencoderModule
from fx.runtime.cuda_graphs import GraphedStep
from fx.runtime.transfers import upload_tensor

MAX_GROUP_SIZE = 32
"""Optimizer steps per Lightning step. Stop signals are handled between groups."""


class StepGroup:
    """Consecutive `batches` or, for data on a GPU, their `indices` with one row per step.

    Not a dataclass, because Lightning would traverse its fields at every step.
    """

    def __init__(
        self, size: int, batches: Iterator[Tensor] | None = None, indices: Tensor | None = None
    ) -> None:
        self.size, self.batches, self.indices = size, batches, indices


class StepGroups(BatchIterable):
    """An epoch's batches, divided evenly into groups."""

    def __init__(self, batches: BatchIterable, *, as_indices: bool) -> None:
        self.batches, self.as_indices = batches, as_indices
        self.step_count = math.ceil(len(batches) / MAX_GROUP_SIZE)

    def set_epoch(self, epoch: int) -> None:
        self.batches.set_epoch(epoch)

    def __iter__(self) -> Iterator[StepGroup]:
        if self.as_indices:
            assert isinstance(self.batches, InMemoryBatches)
            for indices in self.batches.get_padded_indices().tensor_split(self.step_count):
                yield StepGroup(len(indices), indices=indices)
            return
        batches = iter(self.batches)
        bounds = (len(self.batches) * i // self.step_count for i in range(self.step_count + 1))
        for start, stop in pairwise(bounds):
            yield StepGroup(stop - start, islice(batches, stop - start))


class GroupedStepsModule(AutoencoderModule):
    """Takes the same optimizer steps as `AutoencoderModule`, one `StepGroup` at a time.

    It requires a single process and no user callbacks, which expect every batch. The Trainer's
    `global_step` still counts optimizer steps, so checkpoints are interchangeable between the two
    modules. With CUDA graphs, a step is one replay, which reads its batch indices, learning rate
    and augmentation scale from a table on the GPU.
    """

    train_batches: BatchIterable

    def train_dataloader(self) -> StepGroups:
        batches = self.train_batches
        batches.set_device(self.device)
        is_cuda = isinstance(batches, InMemoryBatches) and batches.values.is_cuda
        return StepGroups(batches, as_indices=self.uses_cuda_graphs and is_cuda)

    def get_total_steps(self) -> float:
        return len(self.train_batches) * (self.trainer.max_epochs or 0)

    def training_step(self, group: StepGroup, batch_idx: int) -> None:  # type: ignore[override]
        steps = range(self.global_step, self.global_step + group.size)
        if self.uses_cuda_graphs:
            self._replay_steps(group, steps)
        else:
            self._run_steps(group, steps)
        # Lightning counts one step, and has no public API to add the others.
        progress = self.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
        progress.optimizer.step.total.ready += group.size - 1
        progress.optimizer.step.total.completed += group.size - 1

    def optimizer_step(  # type: ignore[override]
        self, epoch: int, batch_idx: int, optimizer: object, optimizer_closure: Callable[[], object]
    ) -> None:
        """Only run `training_step`, which steps the optimizer itself."""
        optimizer_closure()

    def lr_scheduler_step(self, scheduler: object, metric: object) -> None:
        """Do nothing, because `training_step` steps the scheduler."""

    def _run_steps(self, group: StepGroup, steps: range) -> None:
        assert group.batches is not None
        for step, batch in zip(steps, group.batches, strict=True):
            self._seed_generator(step + 1)
            error_sum = self._take_step(upload_tensor(batch, self.device), self._get_gain(step))
            self._scheduler.step()
            self._add_metric("train_error", error_sum, len(batch))

    def _take_step(self, batch: Tensor, gain: float | Tensor) -> Tensor:
        """Train on one batch, and return its summed squared error."""
        self._optimizer.zero_grad()
        loss, error_sum = self._compute_loss(gain, batch)
        with torch.autocast(batch.device.type, enabled=False):
            loss.backward()
            self._optimizer.step()
        return error_sum

    def _make_graph(self) -> GraphedStep:
        self._schedule = torch.zeros(MAX_GROUP_SIZE, 2, device=self.device)  # rate and gain
        self._step_index = torch.zeros(1, dtype=torch.long, device=self.device)  # in the group
        self._error_sum = torch.zeros((), device=self.device)
        self._indices: Tensor | None = None
        return GraphedStep(self._take_scheduled_step, self.device, self._seed_generator(0))

    def _replay_steps(self, group: StepGroup, steps: range) -> None:
        assert self._graph is not None
        peak_rate = self._scheduler.base_lrs[0]
        schedule = [(peak_rate * self._get_rate_factor(s), self._get_gain(s)) for s in steps]
        self._schedule[: group.size].copy_(torch.tensor(schedule), non_blocking=True)
        self._step_index.zero_()
        self._error_sum.zero_()
        row_count = 0
        if group.indices is not None:
            if self._indices is None:
                self._indices = group.indices.new_empty(MAX_GROUP_SIZE, group.indices.shape[1])
            self._indices[: group.size].copy_(group.indices)
            row_count = group.indices.numel()
        for step in steps:
            self._seed_generator(step + 1)
            if group.batches is None:
                self._graph()
            else:
                self._graph(batch := upload_tensor(next(group.batches), self.device))
                row_count += len(batch)
            self._scheduler.step()
        self._add_metric("train_error", self._error_sum, row_count)

    def _take_scheduled_step(self, batch: Tensor | None = None) -> None:
        learning_rate, gain = self._schedule.index_select(0, self._step_index)[0]
        if batch is None:
            assert self._indices is not None and isinstance(self.train_batches, InMemoryBatches)
            indices = self._indices.index_select(0, self._step_index)[0]
            batch = self.train_batches.values.index_select(0, indices)
        self._step_index += 1
        with self._optimizer.use_device_rate(learning_rate):
            self._error_sum += self._take_step(batch, gain)

"""TensorBoard logging of a training run.

The runs `train`, `validation` and `pca` use the same tags, so they share charts. Each tag is
prefixed with the dataset name, so that runs on other data get separate charts.
"""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from fx.autoencoders.training.batches import BatchIterable
from fx.autoencoders.training.callbacks import BestWeightsCallback, get_logged_metrics
from fx.autoencoders.training.hparams import RunDescription
from fx.core.batch import Batch
from fx.runtime.devices import use_full_precision
from fx.viz.events import EventWriter, replace_events
from fx.viz.image_utils import draw_labeled_rows, to_images
from fx.viz.projector import sample_row_indices, write_projector

MAX_PROJECTOR_ROWS = 3000

_EXAMPLE_COUNT = 6  # TensorBoard shrinks an image to the width of its card.
_MAX_IMAGES = 10  # TensorBoard keeps this many per tag and drops others at random.
_MAX_CHART_COUNT = 4  # A chart takes longer to render than an epoch on a small table.
_SAMPLE_ROW_COUNT = 3


@dataclass(eq=False)
class TensorBoardCallback(Callback):
    """Logs scalars at each validation, reconstructions at some, and the codes at the end."""

    log_dir: Path
    batches: BatchIterable
    rows: Batch  # the validation rows
    run: RunDescription
    tracker: BestWeightsCallback
    writers: dict[str, EventWriter] = field(default_factory=dict)  # only on rank zero
    pending_epoch: int | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        self.network = self.tracker.network
        step = trainer.global_step
        self.uses_charts = self._to_images(self.network.axes[:1]) is None
        for name in ("train", "validation", "pca"):
            self.writers[name] = EventWriter(self.log_dir / name, "train")
            # Hide what an interrupted run logged after its last checkpoint.
            self.writers[name].purge_from_step(step + 1 if step else 0)
        if not step:
            self._log_scalar("pca", "error", self.run.pca_error, 0)
            self._log_scalar("validation", "error", self.tracker.state["error"], 0)
            self.pending_epoch = 0
        self.rate_interval = max(1, len(self.batches) * self.run.hparams["max_epochs"] // 200)
        self.next_rate_step = 0
        self.timer_start = (time.perf_counter(), step)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._log_pending_images()

    def on_train_batch_end(self, trainer: Trainer, *args: object) -> None:
        step = trainer.global_step
        if self.writers and step >= self.next_rate_step:
            self.next_rate_step = step + self.rate_interval
            learning_rate = trainer.optimizers[0].param_groups[0]["lr"]
            self._log_scalar("train", "learning_rate", learning_rate, step)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.writers:
            start_time, start_step = self.timer_start
            epoch_count = (trainer.global_step - start_step) / len(self.batches)
            throughput = epoch_count * self.batches.row_count / (time.perf_counter() - start_time)
            self._log_scalar("train", "rows_per_second", throughput, trainer.global_step)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.writers:
            return
        step = trainer.global_step
        for key, value in get_logged_metrics(trainer).items():
            run_name, _, metric = key.partition("_")
            self._log_scalar(run_name, metric, value, step)
        self._log_scalar("pca", "error", self.run.pca_error, step)
        epoch = trainer.current_epoch + 1
        previous_epoch = epoch - (trainer.check_val_every_n_epoch or 1)
        if self._count_images(epoch) > self._count_images(previous_epoch):
            self.pending_epoch = epoch
        self.timer_start = (time.perf_counter(), step)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.writers:
            return
        self._log_pending_images()
        network, state = self.network.eval(), self.tracker.state
        network.load_state_dict(state["weights"])
        with replace_events(self.log_dir, "best") as writer:
            self._log_images(writer, "of the best epoch", state["epoch"])
        indices = sample_row_indices(len(self.rows), self.rows.labels, MAX_PROJECTOR_ROWS)
        sample = self.rows.take_rows(indices)
        rows = sample.values[:, : len(network.mean)].to(module.device)
        with use_full_precision(module.device):
            codes = torch.cat([network.encode(network.normalize(x)) for x in rows.split(256)])
            thumbnails = self._to_images(network.normalize(rows))
        labels = {} if sample.labels is None else {"label": sample.labels}
        write_projector(self.log_dir, "codes", codes.cpu().numpy(), labels | sample.ids, thumbnails)
        last_epoch = state["history"][-1]["epoch"] if state["history"] else 0
        self.run.log_hparams(self.log_dir, last_epoch, state["epoch"], validation=state["error"])

    def _log_scalar(self, run_name: str, name: str, value: float, step: int) -> None:
        self.writers[run_name].add_scalar(f"{self.run.data_name}/{name}", value, step)

    def _to_images(self, rows: Tensor) -> np.ndarray | None:
        """Convert normalized rows to images, or return None if they are not images."""
        run, raw_rows = self.run, self.rows.values
        # The names of pixel columns differ only by a numeric suffix.
        has_distinct_names = len({name.rstrip("0123456789") for name in run.columns}) > 1
        if len(run.shape) == 1 and (run.hparams["scale"] == "columns" or has_distinct_names):
            return None
        low, high = (0, run.data_range) if run.data_range else (raw_rows.min(), raw_rows.max())
        pixels = self.network.denormalize(rows).float().cpu().numpy()
        return to_images(pixels, run.shape, (float(low), float(high)))

    def _count_images(self, epoch: int) -> int:
        """Return the number of images to log in epochs 1 to `epoch`.

        The interval doubles, or grows faster if that would exceed the limit.
        """
        max_count = _MAX_CHART_COUNT if self.uses_charts else _MAX_IMAGES
        growth_factor = max(2, self.run.hparams["max_epochs"] ** (1 / (max_count - 2)))
        return int(math.log(epoch, growth_factor) + 1e-9) + 1 if epoch else 0

    def _log_pending_images(self) -> None:
        """Log an epoch's images after its checkpoint, so that a resumed run has no duplicates."""
        if self.pending_epoch is not None:
            self.network.eval()
            self._log_images(self.writers["validation"], "by epoch", self.pending_epoch)
            self.network.train()
        self.pending_epoch = None

    def _log_images(self, writer: EventWriter, title: str, epoch: int) -> None:
        """Log validation rows with their reconstructions, and a variational model's samples."""
        network, prefix = self.network, self.run.data_name
        with use_full_precision(device := network.axes.device):
            chunks = self.rows.values[:_EXAMPLE_COUNT].to(device).split(len(network.mean), dim=1)
            rows, *targets = map(network.normalize, chunks)
            grid = {"Input": rows} | ({"Clean": targets[0]} if targets else {})
            grid |= {"Autoencoder": network(rows), "PCA": network.compute_pca_output(rows)}
            writer.add_image(f"{prefix}/reconstructions {title}", self._render_rows(grid), epoch)
            if network.variant.variational:
                shape = (_SAMPLE_ROW_COUNT, _EXAMPLE_COUNT, len(network.axes))
                codes = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
                grid = {f"Samples {n}": network.decode(row) for n, row in enumerate(codes, 1)}
                writer.add_image(f"{prefix}/samples {title}", self._render_rows(grid), epoch)

    def _render_rows(self, groups: dict[str, Tensor]) -> np.ndarray:
        """Render named groups of normalized rows as an image grid, or else as a chart."""
        images = {k: x for k, rows in groups.items() if (x := self._to_images(rows)) is not None}
        if images:
            return draw_labeled_rows(images)
        from fx.viz.training import plot_row_values

        is_scaled = self.run.hparams["scale"] == "columns"
        rows_by_group = {
            name: (rows if is_scaled else self.network.denormalize(rows)).cpu().numpy()
            for name, rows in groups.items()
        }
        return plot_row_values(rows_by_group, self.run.columns, is_scaled)

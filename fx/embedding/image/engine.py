"""Batched image inference that overlaps decoding with the network's forward pass."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn

from fx.embedding.base import ResultStream
from fx.embedding.image.preprocessing import Preprocessing
from fx.embedding.image.resnet import ResNet
from fx.io.errors import DecodeError
from fx.io.image_decoding import PixelRange
from fx.io.item_results import ItemResult
from fx.runtime.arrays import concatenate_rows
from fx.runtime.cuda_graphs import GraphedStep
from fx.runtime.devices import use_deterministic_cudnn, use_full_precision
from fx.runtime.memory import get_chunk_size, retry_on_oom
from fx.runtime.parallel import get_worker_count, limit_intra_op_threads, parallel_map
from fx.runtime.transfers import AsyncDownload, prefetch_items

DecodeResults = list[DecodeError | set[str]]  # per image: the error, or else its notices
DecodeTask = tuple[Tensor, np.ndarray, Sequence[object], bool]  # batch, slots, items, is_last

CPU_BATCH_SIZE = 4
"""Large enough to reuse cached weights, and small enough that activations stay in cache."""

_BATCHES_PER_SYNC = 4
_MAX_TASK_SIZE = 8  # images per decoding task
_MIN_GRAPH_BATCHES = 8  # minimum that amortizes CUDA graph capture


@dataclass
class InferenceEngine:
    """Runner of one job of `job_size` images on `device`, wherever the network is stored.

    Rounding depends on the batch shape, so the last batch is padded and the shape depends only on
    `job_size`. The features are therefore independent of how the job is partitioned.
    """

    get_network: Callable[[torch.dtype], nn.Module]
    preprocessing: Preprocessing
    pixel_range: PixelRange
    pool: Callable[[list[Tensor]], Tensor]
    device: torch.device
    dtype: torch.dtype
    job_size: int
    batch_size: int | None
    cpu_batch_size: int = CPU_BATCH_SIZE

    def __post_init__(self) -> None:
        if self.device.type == "cpu":
            sizes = (self.cpu_batch_size, min(self.cpu_batch_size, CPU_BATCH_SIZE))
            self.padded_size = next((size for size in sizes if self.job_size >= 8 * size), 1)
        else:
            self.padded_size = min(self.batch_size or 128, max(self.job_size, 1))
        self._chunk_size = self.padded_size  # rows per forward pass; halved when out of memory
        self._network = self.get_network(self.dtype)
        self._normalizers = {
            data_range: self.preprocessing.make_normalizer(self.device, data_range)
            for data_range in (1, 255)
        }

    def embed_images(self, items: Iterable[object]) -> ResultStream:
        """Yield the embedding or decoding error of each file or image, in order."""
        if self.device.type == "cpu":
            yield from self._map_groups(self._embed_group, batched(items, self.padded_size))
            return
        for outcomes, batch, download in prefetch_items(self._submit_batches(items)):
            features = download.wait()
            if not np.isfinite(features.numpy()).all():  # float16 overflow
                features = self._embed_batch(batch, use_float32=True).cpu()
            yield from _merge_results(outcomes, features)

    def embed_tensors(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield the features of `batches` of shape (rows, channels, height, width)."""
        images = (image for batch in batches for image in self._resize_images(batch))
        groups = batched(images, self.padded_size)
        if self.device.type == "cpu":
            yield from self._map_groups(lambda group: [self._embed_window([group])], groups)
            return
        # Reading a result synchronizes with the GPU, so check only once per window of batches.
        for window in batched(groups, _BATCHES_PER_SYNC):
            features = self._embed_window(window)
            if not features.isfinite().all():  # float16 overflow
                features = self._embed_window(window, use_float32=True)
            yield features

    def _map_groups[T, R](self, embed: Callable[[T], list[R]], groups: Iterable[T]) -> Iterator[R]:
        n_jobs = get_worker_count(per_rank=True) if self.job_size > 1 else 1
        prefetch = 4 * n_jobs  # Workers continue while the caller reads items or commits results.
        map_fn = partial(parallel_map, enabled=n_jobs > 1, worker_count=n_jobs, prefetch=prefetch)
        with limit_intra_op_threads(self.job_size > 1):
            for results in map_fn(embed, groups):
                yield from results

    def _submit_batches(
        self, items: Iterable[object]
    ) -> Iterator[tuple[DecodeResults, Tensor, AsyncDownload]]:
        """Queue each batch on the GPU while threads decode the next into pinned memory."""

        def make_tasks() -> Iterator[DecodeTask]:
            for group in batched(items, self.padded_size):
                batch, slots = self._allocate_batch(len(group))
                for start in range(0, len(group), task_size):
                    stop = start + task_size
                    yield batch, slots[start:stop], group[start:stop], stop >= len(group)

        def decode_task(task: DecodeTask) -> tuple[Tensor, DecodeResults, bool]:
            batch, slots, chunk, is_last = task
            return batch, self._decode_items(slots, chunk), is_last

        worker_count = get_worker_count(per_rank=True)
        task_size = max(1, min(_MAX_TASK_SIZE, self.padded_size // worker_count))
        prefetch_count = 2 * self.padded_size // task_size
        map_tasks = partial(parallel_map, worker_count=worker_count, prefetch=prefetch_count)
        # Only ResNet is known to have no GPU synchronization and no host-to-device copy.
        is_long_job = self.job_size >= _MIN_GRAPH_BATCHES * self.padded_size
        use_graph = is_long_job and isinstance(self._network, ResNet)
        outcomes: DecodeResults = []
        with GraphedStep(partial(self._embed_chunks, self._network), self.device) as graph:
            for batch, task_outcomes, is_last in map_tasks(decode_task, make_tasks()):
                outcomes += task_outcomes
                if is_last:
                    features = self._embed_batch(batch, graph=graph if use_graph else None)
                    yield outcomes, batch, AsyncDownload(features)
                    outcomes = []

    def _embed_group(self, items: Sequence[object]) -> list[ItemResult | DecodeError]:
        batch, slots = self._allocate_batch(len(items))
        outcomes = self._decode_items(slots, items)
        return _merge_results(outcomes, self._embed_batch(batch))

    def _allocate_batch(self, item_count: int) -> tuple[Tensor, np.ndarray]:
        """Return a padded RGBX host batch, pinned for a GPU, and a view of the items' slots."""
        side, is_cuda = self.preprocessing.side, self.device.type == "cuda"
        shape = (self.padded_size, side, side, 4)
        batch = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
        slots = batch.numpy()
        slots[item_count:] = 0
        return batch.permute(0, 3, 1, 2), slots[:item_count]

    def _decode_items(self, slots: np.ndarray, items: Sequence[object]) -> DecodeResults:
        outcomes: DecodeResults = []
        for slot, item in zip(slots, items, strict=True):
            notices: set[str] = set()
            try:
                slot[:] = self.preprocessing.load_pixels(item, self.pixel_range, notices)
                outcomes.append(notices)
            except DecodeError as error:
                slot[:] = 0
                outcomes.append(error)
        return outcomes

    def _resize_images(self, batch: Tensor) -> Iterator[Tensor]:
        max_rows = get_chunk_size(math.prod(batch.shape[1:]), self.device)
        for chunk in filter(len, batch.split(max(1, min(self._chunk_size, max_rows)))):
            x = chunk.to(self.device, non_blocking=self.device.type == "cuda")
            x = x / 255 if x.dtype == torch.uint8 else x.float()
            yield from self.preprocessing.resize_batch(x)

    def _embed_window(
        self, groups: Sequence[tuple[Tensor, ...]], *, use_float32: bool = False
    ) -> Tensor:
        """Return the features of resized images. Only the last of `groups` may be partial."""
        padded_groups = (group + group[-1:] * (self.padded_size - len(group)) for group in groups)
        outputs = [self._embed_batch(torch.stack(g), use_float32) for g in padded_groups]
        return concatenate_rows(outputs)[: sum(map(len, groups))]

    def _embed_batch(
        self, batch: Tensor, use_float32: bool = False, graph: GraphedStep | None = None
    ) -> Tensor:
        """Embed a batch of uint8, or of floats in [0, 1], without synchronizing with the GPU."""
        network = self.get_network(torch.float32) if use_float32 else self._network
        embed = graph or partial(self._embed_chunks, network)

        def embed_chunks(first_chunk: slice) -> Tensor:
            self._chunk_size = first_chunk.stop  # Later batches keep the size that fits.
            return embed(batch.to(self.device, non_blocking=True))

        with use_full_precision(self.device), use_deterministic_cudnn():
            return next(retry_on_oom(embed_chunks, self._chunk_size))

    def _embed_chunks(self, network: nn.Module, batch: Tensor) -> Tensor:
        normalize = self._normalizers[255 if batch.dtype == torch.uint8 else 1]
        chunks = batch.split(self._chunk_size)
        return concatenate_rows([self.pool(network(normalize(x))) for x in chunks])


def _merge_results(outcomes: DecodeResults, features: Tensor) -> list[ItemResult | DecodeError]:
    pairs = zip(outcomes, features.numpy(), strict=False)
    return [ItemResult(row, status) if isinstance(status, set) else status for status, row in pairs]

"""Training batches, whose order depends only on the seed and the epoch.

This makes a resumed run exact. Each process takes its shard of every batch. A Dataset or
DataLoader is read in every epoch, because it may augment.
"""

import math
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from fx.core.batch import Batch
from fx.core.source import Source, as_source
from fx.runtime.arrays import to_tensor
from fx.runtime.devices import CPU
from fx.runtime.distributed import get_rank, get_world_size
from fx.runtime.files import get_cache_directory
from fx.runtime.memory import has_free_memory
from fx.runtime.transfers import upload_tensor

_MAX_OPEN_READERS = 16
_CHUNKS_PER_BUFFER = 256
_PLAIN_SAMPLERS = (data.SequentialSampler, data.DistributedSampler)
_READ_BATCH_SIZE = 256


class BatchIterable:
    """An iterable of batches whose epoch Lightning sets, as it does for a sampler."""

    row_count: int
    step_count: int
    epoch = 0
    device = CPU

    @property
    def sampler(self) -> "BatchIterable":
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.step_count

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def set_device(self, device: torch.device) -> None:
        """Prepare to supply batches to a network on `device`."""
        self.device = device


class InMemoryBatches(BatchIterable):
    """Batches indexed from in-memory rows, in their original dtype."""

    def __init__(self, values: Tensor, indices: Tensor, batch_size: int, seed: int) -> None:
        self.values, self.indices, self.seed = values, indices, seed
        self.row_count, self.step_count = len(indices), math.ceil(len(indices) / batch_size)

    def set_device(self, device: torch.device) -> None:
        """Move the rows to the GPU if they fit. Otherwise they are uploaded per batch."""
        self.device = device
        if device.type == "cuda" and has_free_memory(device, self.values.nbytes):
            self.values = upload_tensor(self.values, device)

    def __iter__(self) -> Iterator[Tensor]:
        # A generator, because Lightning creates the iterator before it sets the epoch.
        if self.device.type == "cuda":
            for indices in self.get_padded_indices():
                batch = self.values.index_select(0, indices)
                yield batch.pin_memory() if batch.is_cpu else batch
            return
        for order in self._shuffle_rows().to(self.values.device).tensor_split(self.step_count):
            yield self.values.index_select(0, order[get_rank() :: get_world_size()])

    def get_padded_indices(self) -> Tensor:
        """Return this process's row indices, shape (steps, batch size), on the device of `values`.

        A GPU needs a constant batch shape, so a few rows are repeated.
        """
        order, process_count = self._shuffle_rows(), get_world_size()
        batch_size = math.ceil(self.row_count / self.step_count / process_count)
        indices = np.resize(order.numpy(), self.step_count * batch_size * process_count)
        shard = torch.from_numpy(indices)[get_rank() :: process_count]
        return upload_tensor(shard, self.values.device).reshape(self.step_count, batch_size)

    def _shuffle_rows(self) -> Tensor:
        rng = np.random.default_rng([self.seed, self.epoch])
        return self.indices[rng.permutation(self.row_count)]


@dataclass(eq=False)
class StreamedBatches(BatchIterable):
    """Batches from a source that does not fit in memory, shuffled across its partitions."""

    source: Source
    row_count: int
    batch_size: int
    seed: int
    buffer_bytes: int

    def __post_init__(self) -> None:
        self.step_count = max(1, self.row_count // self.batch_size)

    def __iter__(self) -> Iterator[Tensor]:
        # All processes must take the same number of steps, so an exhausted source restarts.
        batches = self._cycle_batches(max(1, self.batch_size // get_world_size()))
        for batch in islice(batches, self.step_count):
            yield batch.pin_memory() if self.device.type == "cuda" else batch

    def _cycle_batches(self, batch_size: int) -> Iterator[Tensor]:
        buffer: list[Tensor] = []
        for cycle in count():
            rng = np.random.default_rng([self.seed, self.epoch, cycle])
            for values in self._interleave_rows(rng):
                buffer.append(values)
                if sum(chunk.nbytes for chunk in buffer) >= self.buffer_bytes:
                    yield from _drain_buffer(buffer, batch_size, rng)
            yield from _drain_buffer(buffer, batch_size, rng)

    def _interleave_rows(self, rng: np.random.Generator) -> Iterator[Tensor]:
        """Yield this process's rows, reading several partitions in round-robin order."""
        partition_indices = rng.permutation(len(self.source.partitions))
        shard = slice(get_rank(), None, get_world_size())
        use_partitions = len(partition_indices) >= 4 * get_world_size()
        partition_indices = partition_indices[shard] if use_partitions else partition_indices
        pending_readers = (iter(self.source.partitions[index]()) for index in partition_indices)
        readers: list[Iterator[Batch]] = []
        while readers := readers + list(islice(pending_readers, _MAX_OPEN_READERS - len(readers))):
            for reader in list(readers):
                if (batch := next(reader, None)) is None:
                    readers.remove(reader)
                else:
                    yield batch.values if use_partitions else batch.values[shard]


def _drain_buffer(
    buffer: list[Tensor], batch_size: int, rng: np.random.Generator
) -> Iterator[Tensor]:
    """Yield shuffled batches from `buffer`, leaving the remainder in it."""
    if not buffer:
        return
    rows = torch.cat(buffer)
    order = torch.from_numpy(rng.permutation(len(rows)))
    stop = len(rows) // batch_size * batch_size
    buffer[:] = [rows[order[stop:]]]
    for indices in order[:stop].split(batch_size) if stop else ():
        yield rows.index_select(0, indices)


@dataclass(eq=False)
class ChunkedBatches(StreamedBatches):
    """Fills each shuffle buffer with short chunks from random offsets of the on-disk `array`."""

    array: np.ndarray
    read_rows: Callable[[np.ndarray], Tensor]  # returns the training rows among the given indices
    is_shared: bool  # whether all processes have the same array, and each reads different chunks

    def _interleave_rows(self, rng: np.random.Generator) -> Iterator[Tensor]:
        row_count = len(self.array)
        buffer_row_count = min(self.buffer_bytes // self.array[0].nbytes, row_count)
        chunk_size = max(1, buffer_row_count // _CHUNKS_PER_BUFFER)
        offsets = rng.permutation(math.ceil(row_count / chunk_size)) * chunk_size
        offsets = offsets[get_rank() :: get_world_size()] if self.is_shared else offsets
        for group in np.array_split(offsets, math.ceil(len(offsets) / (_CHUNKS_PER_BUFFER // 8))):
            indices = (np.sort(group)[:, None] + np.arange(chunk_size)).ravel()
            yield self.read_rows(indices[indices < row_count])


def spill_batches(
    source: Source, row_count: int, batch_size: int, seed: int, buffer_bytes: int
) -> StreamedBatches:
    """Copy this process's shard to a temporary file for shuffling, since a table may be sorted."""
    args = (row_count, batch_size, seed, buffer_bytes)
    head_values = source.head.values
    row_bytes = head_values.shape[1] * head_values.element_size()

    def read_rows(indices: np.ndarray) -> Tensor:
        return to_tensor(array[indices]).view(head_values.dtype)

    # The cache comes first, because the system's temporary directory may be in memory.
    for directory in (get_cache_directory(), Path(tempfile.gettempdir())):
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(directory).free < 2 * row_count * row_bytes:
                continue
            with tempfile.TemporaryFile(dir=directory) as spill_file:
                for batch in source:
                    shard = batch.values[get_rank() :: get_world_size()].to(head_values.dtype)
                    spill_file.write(shard.contiguous().view(torch.uint8).numpy().data)
                spill_file.flush()
                array = np.memmap(spill_file, np.uint8, "r").reshape(-1, row_bytes)
            return ChunkedBatches(source, *args, array, read_rows, is_shared=False)
    warnings.warn(
        f"there is no room in {get_cache_directory()} for a copy of the rows, so they are shuffled "
        "only within memory_limit: if they are sorted, raise that, or set FX_CACHE to another disk",
        stacklevel=2,
    )
    return StreamedBatches(source, *args)


def is_loader(X: object) -> bool:
    return isinstance(X, data.Dataset | data.DataLoader)


@dataclass(frozen=True)
class IndexedLoader:
    """A map-style loader, whose validation rows can be held out by index."""

    loader: data.DataLoader[object]

    @classmethod
    def from_data(cls, X: object) -> "IndexedLoader | None":
        X = data.DataLoader(X) if isinstance(X, data.Dataset) else X
        if not isinstance(X, data.DataLoader):
            return None
        is_iterable = isinstance(X.dataset, data.IterableDataset)
        return None if X.batch_sampler is None or is_iterable else cls(X)

    @property
    def is_resampling(self) -> bool:
        """Whether the sampler selects rows instead of only ordering them."""
        batch_sampler, sampler = self.loader.batch_sampler, self.loader.sampler
        row_count = len(self.loader.dataset)  # type: ignore[arg-type]
        is_shuffled = type(sampler) is data.RandomSampler and not sampler.replacement
        is_plain = type(sampler) in _PLAIN_SAMPLERS or (is_shuffled and len(sampler) == row_count)  # type: ignore[arg-type]
        return not is_plain or type(batch_sampler) is not data.BatchSampler

    def draw_indices(self) -> np.ndarray:
        """Return the row indices of one pass."""
        if not self.is_resampling:
            return np.arange(len(self.loader.dataset))  # type: ignore[arg-type]
        return np.array([int(row) for batch in self.loader.batch_sampler or () for row in batch])

    def read_batches(self, batches: Iterable[np.ndarray]) -> Iterator[Batch]:
        """Read each array of row indices with the loader's workers and `collate_fn`."""
        keys = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context", "timeout")
        options = {key: getattr(self.loader, key) for key in keys}
        index_lists = [indices.tolist() for indices in batches]
        loader = data.DataLoader(self.loader.dataset, batch_sampler=index_lists, **options)
        for indices, item in zip(index_lists, loader, strict=True):
            yield replace(as_source(iter([item])).collect(), numbers=np.array(indices))

    def make_source(self, indices: np.ndarray) -> Source:
        batches = np.array_split(indices, math.ceil(len(indices) / _READ_BATCH_SIZE))
        return Source([lambda: self.read_batches(batches)], len(indices))


@dataclass(eq=False)
class LoaderBatches(BatchIterable):
    """Batches of the rows in `indices`, which may repeat. A sampler redraws in each epoch."""

    loader: IndexedLoader
    indices: np.ndarray
    holdout: np.ndarray
    validate: Callable[[Batch], Batch]
    batch_size: int
    seed: int

    def __post_init__(self) -> None:
        self.row_count = len(self.indices)
        self.step_count = math.ceil(self.row_count / self.batch_size)

    def __iter__(self) -> Iterator[Tensor]:
        indices = self.loader.draw_indices() if self.loader.is_resampling else self.indices
        indices = indices[~np.isin(indices, self.holdout)]
        order = np.random.default_rng([self.seed, self.epoch]).permutation(indices)
        # Pad, so that the step count is constant and each process has a row in every step.
        order = np.resize(order, max(self.row_count, self.step_count * get_world_size()))
        is_cuda = self.device.type == "cuda"
        if is_cuda:  # Repeat a few rows to keep the batch shape constant.
            shard_count = self.step_count * get_world_size()
            order = np.resize(order, math.ceil(len(order) / shard_count) * shard_count)
        chunks = np.array_split(order, self.step_count)
        for batch in self.loader.read_batches(c[get_rank() :: get_world_size()] for c in chunks):
            values = self.validate(batch).values
            yield values.pin_memory() if is_cuda and values.is_cpu else values

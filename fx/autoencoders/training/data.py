"""Splitting an autoencoder's data into training and validation rows."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fx.autoencoders.training import batches
from fx.autoencoders.training.batches import BatchIterable, InMemoryBatches, is_loader
from fx.core.batch import Batch
from fx.core.layout import Layout
from fx.core.source import Source, as_source
from fx.exceptions import FxError
from fx.runtime.arrays import to_tensor
from fx.typing import DataLike

MAX_VALIDATION_ROWS = 10_000

type Validator = Callable[[Batch], Batch]


@dataclass
class DataSplit:
    """The training rows as a source and as a batch factory, and the validation rows.

    With clean targets, each row of a batch and of `validation` is concatenated with its target, and
    `train` has only the targets.
    """

    train: Source
    make_batches: Callable[[int, int], BatchIterable]  # takes the row count and batch size
    validation: Batch
    is_stochastic: bool = False  # whether another pass may yield different values
    may_leak: bool = False  # whether training may see augmented copies of validation rows


@dataclass(frozen=True)
class TrainingData:
    """The arguments of `fit`. `X` is needed only if it is a Dataset or DataLoader."""

    X: object = None
    clean: DataLike | None = None
    name: str = "data"

    def split_rows(
        self, source: Source, layout: Layout, name: str, fraction: float, seed: int, max_bytes: int
    ) -> DataSplit:
        """Hold out `fraction` of the rows. Data larger than `max_bytes` is streamed."""
        validate = partial(_validate_batch, layout, name)
        if self.clean is not None:
            if is_loader(self.X):
                raise FxError("clean needs rows in a fixed order, not a Dataset or DataLoader")
            targets = replace(as_source(self.clean).collect(), source_name="clean")
            return _split_pairs(validate(source.collect()), validate(targets), fraction, seed)
        if loader := batches.IndexedLoader.from_data(self.X):
            return _split_loader(loader, validate, fraction, seed, max_bytes)
        source = source if is_loader(self.X) else source.materialize(max_bytes)
        dataset = source.in_memory_batch
        is_memmap = dataset is not None and isinstance(dataset.values, np.memmap)
        if dataset is not None and not (is_memmap and dataset.nbytes > max_bytes):
            return _split_in_memory(validate(dataset), fraction, seed)
        if not source.is_repeatable:
            raise FxError("X is above memory_limit, and a generator cannot be read each epoch")
        return _split_stream(source, validate, fraction, seed, max_bytes, is_loader(self.X))

    def make_tag(self, source: Source, row_count: int, scale: str) -> str:
        """Return `name` plus a hash that distinguishes other data or scaling with that name."""
        head = to_tensor(source.head.take_rows(slice(32)).values).cpu().double()
        size_key = source.row_count or round(math.log2(row_count))
        content = repr((scale, self.clean is None, size_key)).encode()
        return f"{self.name}-{hashlib.sha256(content + head.numpy().tobytes()).hexdigest()[:4]}"


def _validate_batch(layout: Layout, model_name: str, batch: Batch) -> Batch:
    batch = layout.to_matrix(batch, model_name)
    if not isinstance(batch.values, Tensor):
        raise FxError(f"{model_name} does not take sparse input")
    layout.require_finite(batch)
    return batch


def _count_holdout_rows(row_count: int, fraction: float) -> int:
    return min(math.ceil(fraction * row_count), MAX_VALIDATION_ROWS, max(row_count - 2, 0))


def _split_pairs(inputs: Batch, targets: Batch, fraction: float, seed: int) -> DataSplit:
    if len(inputs) != len(targets):
        raise FxError(f"X has {len(inputs):,} rows, and clean has {len(targets):,}")
    pair = [inputs.values, targets.values.to(inputs.values.device)]
    if pair[0].dtype != pair[1].dtype:
        pair = [x / 255 if x.dtype == torch.uint8 else x for x in pair]
    split = _split_in_memory(inputs.replace_values(torch.cat(pair, dim=1)), fraction, seed)
    offset = pair[0].shape[1]
    return replace(split, train=split.train.map(lambda b: b.replace_values(b.values[:, offset:])))


def _split_loader(
    loader: batches.IndexedLoader, validate: Validator, fraction: float, seed: int, max_bytes: int
) -> DataSplit:
    """Split by index. The scaling, the PCA and the validation rows come from a single pass."""
    indices = loader.draw_indices()
    order = np.random.default_rng(seed).permutation(np.unique(indices))
    holdout = order[: _count_holdout_rows(len(order), fraction)]
    train_indices = indices[~np.isin(indices, holdout)]
    validation_indices = holdout if len(holdout) else order[:MAX_VALIDATION_ROWS]
    return DataSplit(
        loader.make_source(train_indices).map(validate).materialize(max_bytes),
        lambda _, size: batches.LoaderBatches(loader, train_indices, holdout, validate, size, seed),
        loader.make_source(validation_indices).map(validate).collect(),
        is_stochastic=True,
    )


def _split_in_memory(dataset: Batch, fraction: float, seed: int) -> DataSplit:
    """Hold out random rows of `dataset`. If there are none, validate on the training rows."""
    order = np.random.default_rng(seed).permutation(len(dataset))
    holdout_count = _count_holdout_rows(len(dataset), fraction)
    indices = np.sort(order[holdout_count:])
    mask = np.zeros(len(dataset), bool)
    mask[indices] = True
    rows = Source.from_batch(replace(dataset, numbers=range(len(dataset))))
    source = rows.map(lambda b: b.take_rows(np.flatnonzero(mask[np.asarray(b.numbers)])))
    return DataSplit(
        replace(source, row_count=len(indices)),
        lambda _, size: InMemoryBatches(dataset.values, torch.from_numpy(indices), size, seed),
        dataset.take_rows(order[: holdout_count or MAX_VALIDATION_ROWS]),
    )


def _split_stream(
    data: Source, validate: Validator, fraction: float, seed: int, max_bytes: int, has_loader: bool
) -> DataSplit:
    """Hold out rows by a hash of their values, so that the order of a pass does not matter."""

    def to_cpu_batch(batch: Batch) -> Batch:
        return (batch := validate(batch)).replace_values(batch.values.cpu())

    source = data.map(to_cpu_batch)
    n_features, rng = source.head.values.shape[1], np.random.default_rng(seed)
    weights = torch.from_numpy(rng.integers(2**31, size=n_features, dtype="i4"))

    def hash_rows(batch: Batch) -> np.ndarray:
        """Hash each row to a number between 0 and 1."""
        bits = batch.values.float().contiguous().view(torch.int32)
        digest = ((bits ^ (bits >> 15)) * (weights | 1)).sum(dim=1).numpy().view(np.uint64)
        return (digest * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(11)) / 2**53

    max_rows = min(MAX_VALIDATION_ROWS, max(1, max_bytes // (16 * n_features)))
    threshold, holdout, hashes = fraction or 1.0, source.head.take_rows(slice(0)), np.empty(0)
    for batch in source:
        batch_hashes = hash_rows(batch)
        if (rows := np.flatnonzero(batch_hashes < threshold)).size:
            holdout = Batch.from_batches([holdout, batch.take_rows(rows)])
            hashes = np.append(hashes, batch_hashes[rows])
        if len(hashes) > max_rows:
            order = np.argsort(hashes, kind="stable")
            threshold = hashes[order[max_rows]]
            holdout, hashes = holdout.take_rows(order[:max_rows]), hashes[order[:max_rows]]

    def drop_holdout(batch: Batch) -> Batch:
        return batch.take_rows(np.flatnonzero(hash_rows(batch) >= (threshold if fraction else 0.0)))

    train_rows, dataset = source.map(drop_holdout), data.in_memory_batch

    def make_batches(row_count: int, batch_size: int) -> BatchIterable:
        args = (train_rows, row_count, batch_size, seed, max_bytes // 8)
        if dataset is None:
            return (batches.StreamedBatches if has_loader else batches.spill_batches)(*args)

        def read_rows(indices: np.ndarray) -> Tensor:
            return drop_holdout(to_cpu_batch(dataset.take_rows(indices))).values

        return batches.ChunkedBatches(*args, dataset.values, read_rows, is_shared=True)

    may_leak = False
    if has_loader and fraction:  # Rows that change in each pass cannot be identified by value.
        repeated_count = sum(np.isin(hash_rows(batch), hashes).sum() for batch in source)
        may_leak = bool(repeated_count < 0.9 * len(hashes))
    validation = holdout if len(holdout) else source.head
    train_source = replace(train_rows, row_count=source.row_count)
    return DataSplit(train_source, make_batches, validation, has_loader, may_leak)

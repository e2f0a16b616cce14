"""`Source`, the iterable of batches that every extractor reads."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.utils import data

from fx.core.batch import Batch
from fx.core.schema import CLASS_COUNT_THRESHOLD, Schema, TargetKind, infer_target_kind
from fx.exceptions import FxError
from fx.formatting import pluralize
from fx.runtime.arrays import as_indexable, cast_to_int_if_exact
from fx.runtime.distributed import gather_results, get_rank, get_world_size
from fx.runtime.memory import CPU_BATCH_NUMEL, MAX_CACHE_BYTES, get_chunk_size
from fx.runtime.progress import make_progress_bar

Partition = Callable[[], Iterable[Batch]]


@dataclass(frozen=True)
class Source:
    """Ordered rows in partitions that can be read independently, for sharding or shuffling.

    `in_memory_batch` holds all rows if they are in memory or memory-mapped. `is_distributed` marks
    one process's shard of a distributed fit. `example_batch` replaces the first batch if there may
    be none or reading would consume it. `declared_schema` is set by a reader or an earlier step.
    """

    partitions: Sequence[Partition]
    row_count: int | None = None
    in_memory_batch: Batch | None = None
    is_repeatable: bool = True
    is_distributed: bool = False
    example_batch: Batch | None = None
    declared_schema: Schema | None = None

    def __iter__(self) -> Iterator[Batch]:
        return (batch for partition in self.partitions for batch in partition() if len(batch))

    def __repr__(self) -> str:
        rows_text = "rows" if self.row_count is None else pluralize(self.row_count, "row")
        lines = [f"{self.head.source_name}: {rows_text} of shape {self.schema.shape}"]
        return "\n  ".join([*lines, *self.schema.describe_columns()])

    @cached_property
    def head(self) -> Batch:
        """A representative batch. Accessing it consumes no rows."""
        batch = self.in_memory_batch or self.example_batch or next(iter(self), None)
        if not batch:
            raise FxError("there are no rows: found 0 sample(s), but at least 1 is required")
        return batch

    @cached_property
    def schema(self) -> Schema:
        """The declared schema, or else the schema inferred from the values."""
        return self.declared_schema or Schema.from_values(self.head.values)

    def get_target_kind(self, labels: np.ndarray) -> TargetKind:
        """Return the schema's target kind, or else infer it from `labels`."""
        return self.schema.target.kind or infer_target_kind(labels)

    def require_classes(self) -> None:
        """Raise if an integer target is a quantity, such as a price."""
        labels, kind = self.head.labels, self.schema.target.kind
        if labels is None or labels.ndim != 1 or labels.dtype.kind not in "fiu":
            return
        if kind is None:  # Treat an explicit y as classes, unless most labels occur once.
            counts = np.unique(labels, return_counts=True)[1]
            is_unique = len(counts) > CLASS_COUNT_THRESHOLD and (counts == 1).mean() > 0.5
            kind = infer_target_kind(labels) if is_unique and self.in_memory_batch else None
        if kind == "quantity":
            raise FxError(
                f"Unknown label type: continuous. The target {self.schema.target.name or 'y'} is a "
                "quantity, and this method needs classes. If its numbers are classes, give them "
                "as text, or set --target-kind classes"
            )

    def drop_na_labels(self) -> "Source":
        """Return the rows that have a label, with a warning about the others."""

        def filter_batch(batch: Batch) -> Batch:
            na_mask = pd.isna(batch.labels) if batch.labels is not None else np.zeros(0, bool)
            if na_mask.any():
                row_ref, n_later = batch.locate_row(int(na_mask.argmax())), int(na_mask.sum()) - 1
                suffix = f", nor have {n_later:,} later rows" if n_later else ""
                warnings.warn(f"{row_ref} has no target{suffix}: left out of fitting", stacklevel=1)
                batch = batch.take_rows(np.flatnonzero(~na_mask))
            if batch.labels is None or batch.labels.dtype.kind not in "fiu":
                return batch
            if self.schema.target.kind == "classes" and (batch.labels % 1).any():  # e.g. doses
                return replace(batch, labels=batch.labels.astype(float).astype(str).astype(object))
            is_float = batch.labels.dtype.kind == "f"
            return replace(batch, labels=cast_to_int_if_exact(batch.labels)) if is_float else batch

        if self.in_memory_batch is None:
            return self.map(filter_batch)
        return Source.from_batch(filter_batch(self.in_memory_batch), self.declared_schema)

    def apply_weights(self, weights: Any = None) -> "Source":
        """Attach `weights` if given, validate the sample weights, and drop rows of weight 0."""

        def filter_batch(batch: Batch) -> Batch:
            assert batch.weights is not None
            if (invalid_mask := ~(np.isfinite(batch.weights) & (batch.weights >= 0))).any():
                index = int(invalid_mask.argmax())
                reason = f"has the weight {batch.weights[index]}, which should be 0 or more"
                raise FxError(f"{batch.locate_row(index)} {reason}")
            return batch if batch.weights.all() else batch.take_rows(np.flatnonzero(batch.weights))

        rows = self.in_memory_batch
        if weights is not None:
            if rows is None:
                raise FxError(
                    "sample_weight needs the rows in memory: for a file, name the column of "
                    "weights in fx.read(..., sample_weight=...)"
                )
            array = np.asarray(weights.cpu() if isinstance(weights, Tensor) else weights, float)
            if array.shape != (len(rows),):
                raise FxError(f"X has {len(rows)} rows, but sample_weight has shape {array.shape}")
            rows = replace(rows, weights=array)
        elif self.head.weights is None:
            return self
        if rows is None:
            return replace(self.map(filter_batch), row_count=None, example_batch=self.head)
        if not len(rows := filter_batch(rows)):
            raise FxError("every row's weight is zero, so there is nothing to fit")
        return Source.from_batch(rows, self.declared_schema)

    def get_local_shard(self) -> "Source":
        """Return this process's shard, or all rows if the run is not distributed."""
        return self.shard(get_rank(), get_world_size()) if get_world_size() > 1 else self

    def iter_with_progress(self, description: str) -> Iterator[Batch]:
        with make_progress_bar(description, self.row_count) as bar:
            for batch in self:
                yield batch
                bar.update(len(batch))

    def gather_results[T](self, function: Callable[[], T]) -> list[T]:
        """Return the result of `function` from each process that holds a shard of this source."""
        return gather_results(function) if self.is_distributed else [function()]

    def map(self, function: Callable[[Batch], Batch], schema: Schema | None = None) -> "Source":
        """Apply `function` lazily to each batch. Pass `schema` if `function` changes it."""

        def map_partition(partition: Partition) -> Iterable[Batch]:
            return map(function, filter(len, partition()))

        partitions = [partial(map_partition, partition) for partition in self.partitions]
        example = self.example_batch and function(self.example_batch)
        source = replace(self, partitions=partitions, in_memory_batch=None, example_batch=example)
        return replace(source, declared_schema=schema) if schema else source

    def shard(self, index: int, n_shards: int) -> "Source":
        """Return shard `index` of `n_shards` contiguous shards. It may be empty."""
        rows = self.in_memory_batch
        length = len(self.partitions if rows is None else rows)
        span = slice(length * index // n_shards, length * (index + 1) // n_shards)
        source = self if rows is None else Source.from_batch(rows.take_rows(span))
        partitions = source.partitions[span] if rows is None else source.partitions
        example = self.head.take_rows(slice(1000))
        shard = replace(self, partitions=partitions, row_count=None, in_memory_batch=None)
        return replace(shard, is_distributed=True, example_batch=example)

    def split_rows(self, fraction: float, seed: int) -> tuple["Source", "Source"]:
        """Return (train, test) with a random `fraction` of the rows in test, equal on each pass."""

        def take_split(batch: Batch, is_test: bool) -> Batch:
            first_row = 0 if batch.numbers is None else int(batch.numbers[0])
            rng = np.random.default_rng([seed, first_row])
            test_mask = rng.permutation(len(batch)) < int(fraction * len(batch) + rng.random())
            return batch.take_rows(np.flatnonzero(test_mask == is_test))

        if (rows := self.in_memory_batch) is not None and not isinstance(rows.values, np.memmap):
            train_rows, test_rows = take_split(rows, False), take_split(rows, True)
            schema = self.declared_schema
            return Source.from_batch(train_rows, schema), Source.from_batch(test_rows, schema)
        source = replace(self, row_count=None)
        return source.map(lambda b: take_split(b, False)), source.map(lambda b: take_split(b, True))

    def sample_rows(self, max_rows: int, seed: int) -> Batch:
        """Return at most `max_rows` random rows in their original order, in one pass."""
        rng = np.random.default_rng(seed)
        batches, keys, max_key = [self.head.take_rows(slice(0))], np.empty(0), 1.0
        for batch in chain(self, [None]):
            if batch is not None:
                new_keys = rng.random(len(batch))
                batches.append(batch.take_rows(np.flatnonzero(new_keys < max_key)))
                keys = np.append(keys, new_keys[new_keys < max_key])
            if len(keys) > (max_rows if batch is None else 2 * max_rows):
                max_key = np.partition(keys, max_rows)[max_rows]
                batches = [Batch.from_batches(batches).take_rows(np.flatnonzero(keys < max_key))]
                keys = keys[keys < max_key]
        return Batch.from_batches([batch for batch in batches if len(batch)] or batches)

    def read_first_rows(self, row_count: int) -> Batch:
        """Return the first `row_count` rows, or all rows if there are fewer."""
        batches: list[Batch] = []
        for batch in self if self.in_memory_batch is None else [self.in_memory_batch]:
            batches.append(batch.take_rows(slice(row_count)))
            if (row_count := row_count - len(batch)) <= 0:
                break
        return Batch.from_batches(batches or [self.head])

    def collect(self) -> Batch:
        """Return all rows as one batch."""
        if self.in_memory_batch is not None:
            return self.in_memory_batch
        return Batch.from_batches(list(self) or [self.head])

    def materialize(self, max_bytes: float = MAX_CACHE_BYTES) -> "Source":
        """Load the rows into memory if they fit in `max_bytes`, and otherwise keep streaming."""
        has_items = self.declared_schema and self.declared_schema.modality  # which stay in batches
        if self.in_memory_batch is not None or self.is_distributed or has_items:
            return self
        if self.row_count and self.row_count * self.head.nbytes / len(self.head) > max_bytes:
            return self
        batches, byte_count, iterator = [], 0, iter(self)
        with make_progress_bar("Reading", self.row_count) as bar:
            for batch in iterator:
                batches.append(batch)
                byte_count += batch.nbytes
                bar.update(len(batch))
                if byte_count > max_bytes:
                    if len(self.partitions) > 1:
                        return self
                    restart = self.partitions[0] if self.is_repeatable else None
                    source = _resume_stream(chain(batches, iterator), restart, self.row_count)
                    return replace(source, declared_schema=self.declared_schema)
        return Source.from_batch(Batch.from_batches(batches or [self.head]), self.declared_schema)

    @staticmethod
    def from_batch(batch: Batch, schema: Schema | None = None) -> "Source":
        """Create a source from an in-memory or memory-mapped batch."""
        n_rows = len(batch)
        if sp.issparse(batch.values):
            row_size = batch.values.nnz // max(n_rows, 1)
        else:
            row_size = math.prod(batch.values.shape[1:]) if batch.values.ndim > 1 else 250  # texts
        if 3 * n_rows * row_size <= 2 * CPU_BATCH_NUMEL:  # Too small to amortize starting threads.
            return Source([lambda: (batch,)], n_rows, batch, declared_schema=schema)

        def read_slice(span: slice) -> tuple[Batch]:
            return (batch.take_rows(span),)

        slices = batch.get_chunk_slices(get_chunk_size(row_size))
        partitions = [partial(read_slice, span) for span in slices]
        return Source(partitions, n_rows, batch, declared_schema=schema)


def as_source(X: Any, y: Any = None) -> Source:
    """Wrap in-memory rows, a torch Dataset, or an iterable of `X` or `(X, y)` batches."""
    if isinstance(X, str | os.PathLike):
        raise FxError(f"X should be rows, not the text {str(X)!r}; fx.read opens a file")
    first_item = X[0] if isinstance(X, list | tuple) and X else X
    if isinstance(first_item, bytes | os.PathLike):
        raise FxError(
            "X should be rows of numbers, not files. If the model was fitted on their embeddings, "
            "open it with fx.load(path, with_embedder=True)"
        )
    if isinstance(X, data.Dataset) and not isinstance(X, data.IterableDataset):
        X = data.DataLoader(X, 256, generator=torch.Generator())  # Avoid the global generator.
    if not isinstance(X, Source) and not _is_stream(X):
        return Source.from_batch(_make_batch(X, y))
    if y is not None:
        raise FxError("with batches as X, give the labels in them, as (X, y) pairs, not as y")
    if isinstance(X, Source):
        return X
    restart = None if isinstance(X, Iterator) else partial(_iter_batches, X)
    return _resume_stream(_iter_batches(X), restart)


def _is_stream(X: Any) -> bool:
    if isinstance(X, list | tuple):
        # A list of vectors is a matrix. A list of matrices, or of (X, y) pairs, is batches.
        head = X[0] if X else None
        shape = tuple(getattr(head, "shape", ()))
        is_square = len(shape) == 2 and shape[0] == shape[1]
        is_image = is_square or (len(shape) == 3 and min(shape) <= 4)
        if is_image and all(getattr(item, "shape", None) == shape for item in X):
            raise FxError(
                f"a list of arrays of shape {shape} may be images or batches: "
                "give np.stack(X) for images, np.concatenate(X) for batches"
            )
        head = head[0] if isinstance(head, list | tuple) and head else head
        return getattr(head, "ndim", 0) >= 2
    return isinstance(X, Iterable) and not hasattr(X, "shape") and not hasattr(X, "__array__")


def _make_batch(X: Any, y: Any) -> Batch:
    values = as_indexable(X)
    if values.ndim == 0:
        raise FxError(f"X should be rows of values; got {type(X).__name__}")
    if y is None:
        return Batch(values)
    labels = y.detach().cpu().numpy() if isinstance(y, Tensor) else np.asarray(y)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.shape[:1] != values.shape[:1]:
        raise FxError(f"X has {values.shape[0]} rows, but y has shape {labels.shape}")
    return Batch(values, labels)


def _collate_rows(dataset: Iterable[Any]) -> Iterator[Any]:
    """Yield the batches of an IterableDataset, collating its items if they are single rows."""
    for item in (items := iter(dataset)):
        values = item[0] if isinstance(item, list | tuple) else item
        is_row = getattr(values, "ndim", 0) == 1
        yield data.default_collate([item, *islice(items, 255)]) if is_row else item


def _iter_batches(items: Iterable[Any]) -> Iterator[Batch]:
    offset = 0
    for item in _collate_rows(items) if isinstance(items, data.IterableDataset) else items:
        if isinstance(item, Mapping):
            raise FxError(f"a batch should be rows or (rows, labels), not a dict of {[*item]}")
        is_pair = isinstance(item, list | tuple) and item and getattr(item[0], "ndim", 0) >= 2
        X, y = (*item, None)[:2] if is_pair else (item, None)
        # Copy, because batches are prefetched and a loader may reuse its buffer.
        batch = _make_batch(_copy_values(X), _copy_values(y))
        yield from Source.from_batch(replace(batch, numbers=range(offset, offset + len(batch))))
        offset += len(batch)


def _copy_values(values: Any) -> Any:
    if isinstance(values, Tensor):
        return values.detach().clone()
    return values.copy() if hasattr(values, "copy") else values


def _resume_stream(
    batches: Iterator[Batch], restart: Partition | None, n_rows: int | None = None
) -> Source:
    """Return a source whose first pass resumes `batches` and whose later passes call `restart`.

    Peeking therefore loses no rows, even from an iterable that only appears to be restartable.
    """
    head = next(batches, None)
    first_pass = [batches if head is None else chain([head], batches)]

    def read_batches() -> Iterator[Batch]:
        is_empty = True
        for batch in first_pass.pop() if first_pass else restart() if restart else ():
            is_empty = False
            yield batch
        if is_empty and head is not None:
            raise FxError("this reads X more than once, but X gave no rows the second time")

    return Source([read_batches], n_rows, is_repeatable=restart is not None, example_batch=head)

"""Contingency tables of feature values against classes, in at most two passes."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch import Tensor

from fx.core.accumulation import require_labels
from fx.core.batch import Batch
from fx.core.layout import Layout
from fx.core.source import Source
from fx.exceptions import FxError
from fx.runtime.arrays import to_tensor
from fx.runtime.memory import MAX_CACHE_BYTES, get_chunk_size, retry_on_oom
from fx.runtime.parallel import parallel_map
from fx.selection.discretization import assign_bins
from fx.selection.entropy import InformationGains
from fx.selection.features import Features

MAX_QUANTILE_ROWS = 200_000
"""The maximum size of the random row sample from which bin edges are computed."""

_MAX_CELLS = 1 << 28
_MAX_VALUES = _MAX_CELLS >> 6  # per feature


def buffer_source(source: Source) -> Source:
    """Return `source`, loaded into memory if it can be iterated only once."""
    source = source if source.is_repeatable else source.materialize(2 * MAX_CACHE_BYTES)
    if not source.is_repeatable:
        raise FxError("information gain reads X twice, so a generator must not exceed 2 GiB")
    return source


@dataclass
class ContingencyCounter:
    """Counts feature values per class. Bins numeric features, except `unbinned_indices`."""

    source: Source
    layout: Layout
    features: Features
    bins: int
    device: torch.device
    unbinned_indices: Collection[int] = ()

    def __post_init__(self) -> None:
        self.head = get_table(self.source.head, self.layout)
        dtypes = self.head.dtypes.tolist() if isinstance(self.head, pd.DataFrame) else []
        self.text_columns = {index for index, dtype in enumerate(dtypes) if dtype.kind not in "fiu"}
        discrete_mask = [
            i in self.unbinned_indices or len(columns) > 1 or columns[0] in self.text_columns
            for i, columns in enumerate(self.features.columns)
        ]
        self.numeric_indices = [i for i, is_discrete in enumerate(discrete_mask) if not is_discrete]
        self.discrete_indices = [i for i, is_discrete in enumerate(discrete_mask) if is_discrete]

    def compute_gains(self) -> InformationGains:
        return self._compute_uint8_gains() or self._compute_two_pass_gains()

    def _compute_uint8_gains(self) -> InformationGains | None:
        """Count all 256 values, then merge them into bins. Return None unless all fit in uint8."""
        batch, n_features = self.source.in_memory_batch, len(self.features)
        if batch is None or self.text_columns or n_features != self.layout.n_features:
            return None
        require_labels(batch, classes=False)
        assert batch.labels is not None
        x = to_tensor(self.head)
        if _cast_to_uint8(x[:16]) is None:
            return None
        encode_labels, n_classes = self._make_label_encoder(batch.labels, pd.unique(batch.labels))
        if 256 * n_features * n_classes > _MAX_CELLS // 4:
            return None
        counts = _count_uint8_values(x, encode_labels(batch.labels), n_classes, self.device)
        if counts is None:
            return None
        table = counts[[columns[0] for columns in self.features.columns]]
        bin_map = assign_bins(table.sum(dim=2).numpy(), self.bins)
        bin_map[self.discrete_indices] = np.arange(256)
        bin_count = int(bin_map.max()) + 1
        cells = torch.from_numpy(bin_map + bin_count * np.arange(n_features)[:, None]).flatten()
        bin_counts = table.new_zeros(n_features * bin_count, n_classes)
        bin_counts.index_add_(0, cells, table.flatten(0, 1))
        feature_indices = torch.arange(n_features).repeat_interleave(bin_count)
        return InformationGains.from_counts(bin_counts.double(), feature_indices)

    def _compute_two_pass_gains(self) -> InformationGains:
        scans = self.source.gather_results(self._scan_values)
        sample = Batch.from_batches([sample for sample, _ in scans])
        *uniques, labels = map(_merge_uniques, zip(*(scan[1] for scan in scans), strict=True))
        assert sample.labels is not None
        encode_labels, n_classes = self._make_label_encoder(sample.labels, labels)
        order = self.numeric_indices + self.discrete_indices
        arities = torch.tensor([self.bins + 1] * len(self.numeric_indices) + [*map(len, uniques)])
        if arities.sum() * n_classes > _MAX_CELLS or arities.max() >= _MAX_VALUES:
            feature_name = self.features.names[order[int(arities.argmax())]]
            raise FxError(f"too many values for {n_classes:,} classes: drop {feature_name!r}")
        edges = self._compute_edges(sample.values)
        vocabularies = [pd.Index(values) for values in uniques]
        offsets = (arities.cumsum(0) - arities).to(self.device)  # each feature's first table row
        shape = (int(arities.sum()), n_classes)

        def count_chunk(batch: Batch, rows: slice) -> Tensor:
            batch = batch.take_rows(rows)
            x, categories = self._split_batch(batch)
            assert batch.labels is not None
            x = x.to(self.device).T.contiguous()
            bin_codes = torch.searchsorted(edges, x).masked_fill_(x.isnan(), self.bins)  # NaN's bin
            pairs = zip(vocabularies, categories, strict=True)
            codes = [vocabulary.get_indexer(column) for vocabulary, column in pairs]
            codes_tensor = torch.tensor(np.array(codes, np.int64).reshape(len(codes), len(batch)))
            table_rows = torch.cat([bin_codes, codes_tensor.to(self.device)]).add_(offsets[:, None])
            classes = torch.from_numpy(encode_labels(batch.labels)).to(self.device)
            cells = table_rows.mul_(n_classes).add_(classes)
            return cells.flatten().bincount(minlength=math.prod(shape)).view(shape)

        def count_local_rows() -> Tensor:
            counts = torch.zeros(shape, dtype=torch.long, device=self.device)
            for batch in self.source:
                for chunk_counts in retry_on_oom(partial(count_chunk, batch), len(batch)):
                    counts += chunk_counts
            return counts.cpu()

        counts = reduce(torch.add, self.source.gather_results(count_local_rows))
        feature_indices = torch.tensor(order).repeat_interleave(arities)
        return InformationGains.from_counts(counts.double(), feature_indices)

    def _make_label_encoder(
        self, sample: np.ndarray, classes: np.ndarray
    ) -> tuple[Callable[[np.ndarray], np.ndarray], int]:
        """Return a label-to-index function and the class count. A continuous target is binned."""
        if self.source.get_target_kind(sample) == "quantity":
            return compute_bin_edges(sample.astype(float), self.bins).searchsorted, self.bins
        return pd.Index(classes).get_indexer, len(classes)

    def _scan_values(self) -> tuple[Batch, list[np.ndarray]]:
        """Run pass 1: sample numeric features, and collect unique discrete values and labels."""
        uniques: list[list[np.ndarray]] = [[] for _ in range(len(self.discrete_indices) + 1)]

        def record_uniques(batch: Batch) -> Batch:
            x, categories = self._split_batch(batch)
            for arrays, column in zip(uniques, (*categories, batch.labels), strict=True):
                arrays[:] = [_merge_uniques([*arrays, column])[:_MAX_VALUES]]
            return Batch(x.cpu(), batch.labels)

        max_rows = min(MAX_QUANTILE_ROWS, MAX_CACHE_BYTES // 16 // self.layout.n_features)
        sample = self.source.map(record_uniques).sample_rows(max(max_rows, 1000), seed=0)
        return sample, [arrays[0] for arrays in uniques]

    def _compute_edges(self, sample: Tensor) -> Tensor:
        compute_edges = partial(compute_bin_edges, n_bins=self.bins)
        edges = list(parallel_map(compute_edges, sample.numpy().T, enabled=len(sample) > 4000))
        return torch.tensor(np.array(edges).reshape(len(edges), self.bins - 1), device=self.device)

    def _split_batch(self, batch: Batch) -> tuple[Tensor, list[np.ndarray]]:
        """Return the numeric columns, shape (rows, features), and each discrete one's values."""
        require_labels(batch, classes=False)
        table = get_table(batch, self.layout)
        names, columns = self.features.names, self.features.columns
        x = take_floats(table, [columns[i][0] for i in self.numeric_indices])
        layout = Layout((x.shape[1],), [names[i] for i in self.numeric_indices])
        layout.require_no_infinity(batch.replace_values(x))
        pairs = ((batch.categories.get(names[i]), columns[i]) for i in self.discrete_indices)
        return x, [_take_codes(table, group) if codes is None else codes for codes, group in pairs]


def get_table(batch: Batch, layout: Layout) -> pd.DataFrame | Tensor:
    table = layout.align_columns(batch, "the selector")
    if sp.issparse(table):
        raise FxError("information gain does not take sparse input: use X.toarray()")
    if isinstance(table, np.ndarray) and table.dtype.kind in "OUS":
        table = pd.DataFrame(table.reshape(len(table), -1))
    if isinstance(table, pd.DataFrame):
        return table.infer_objects()
    return to_tensor(table).flatten(1)


def take_floats(table: pd.DataFrame | Tensor, indices: list[int]) -> Tensor:
    x = table[:, indices] if isinstance(table, Tensor) else to_tensor(table.iloc[:, indices])
    return x.double()


def _take_codes(table: pd.DataFrame | Tensor, indices: list[int]) -> np.ndarray:
    if len(indices) > 1:  # Decode one-hot columns to a category code.
        return take_floats(table, indices).cpu().numpy() @ np.arange(1.0, len(indices) + 1)
    if isinstance(table, Tensor):
        return table[:, indices[0]].cpu().numpy()
    column = table.iloc[:, indices[0]]
    column = column.map(str, na_action="ignore") if column.dtype == object else column
    return column.to_numpy(dtype=object, na_value=np.nan)


def _merge_uniques(arrays: Iterable[np.ndarray | None]) -> np.ndarray:
    return pd.unique(np.concatenate(list(arrays)))


def compute_bin_edges(column: np.ndarray, n_bins: int) -> np.ndarray:
    """Return the upper edges of all bins but the last, padded with inf to shape (n_bins − 1,)."""
    uniques, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    edges = uniques[:-1][np.diff(assign_bins(counts, n_bins)) > 0] if len(uniques) else uniques
    return np.concatenate([edges, np.full(n_bins - 1 - len(edges), np.inf)])


def _count_uint8_values(
    x: Tensor, labels: np.ndarray, n_classes: int, device: torch.device
) -> Tensor | None:
    """Return counts of shape (columns, 256, classes), one class at a time for cache locality."""
    n_features = x.shape[1]
    columns = torch.arange(n_features, dtype=torch.int32, device=device)
    order = torch.from_numpy(np.argsort(labels, kind="stable")).to(x.device)
    chunk_size = get_chunk_size(2 * n_features, device)
    groups = enumerate(order.split(np.bincount(labels).tolist()))
    jobs = [(i, rows) for i, group in groups for rows in group.split(chunk_size) if len(rows)]

    def count_chunk(job: tuple[int, Tensor]) -> tuple[int, Tensor | None]:
        label, rows = job
        if (x_uint8 := _cast_to_uint8(x.index_select(0, rows).to(device))) is None:
            return label, None
        # Value-major layout: counts at a stride of 256 would cause cache conflicts.
        cells = torch.add(columns, x_uint8, alpha=n_features)
        return label, cells.flatten().bincount(minlength=256 * n_features)

    counts = torch.zeros(n_classes, 256 * n_features, dtype=torch.long, device=device)
    is_parallel = device.type == "cpu" and x.numel() > 1 << 20
    for label, histogram in parallel_map(count_chunk, jobs, enabled=is_parallel):
        if histogram is None:
            return None
        counts[label] += histogram
    return counts.view(n_classes, 256, n_features).permute(2, 1, 0).contiguous().cpu()


def _cast_to_uint8(x: Tensor) -> Tensor | None:
    codes = x.to(torch.uint8)
    return codes if codes is x or (torch.equal(codes.to(x.dtype), x) and x.min() >= 0) else None

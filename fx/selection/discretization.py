"""Quantile binning, and a row sample with each feature discretized to small integer codes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri

from fx.core.accumulation import require_labels
from fx.core.batch import Batch
from fx.core.layout import Layout
from fx.core.source import Source
from fx.runtime.arrays import to_tensor
from fx.runtime.parallel import parallel_map
from fx.selection.features import Features

COARSE_BINS = 3
"""The bin count of a feature in a pair. More bins would make the joint table too sparse."""

_MAX_SAMPLE_CELLS = 1 << 24
_CHUNK_CELL_COUNT = 1 << 17
_SAMPLE_SIZE_RANGE = (1000, 30_000)
_QUANTILE_COUNT = 32
_MIN_BIN_ROW_COUNT = 25
_MAX_CLASS_COUNT = 16  # Less frequent classes are pooled.


@dataclass(frozen=True)
class DiscretizedSample:
    """Discretized features, shape (features, rows), and the encoded target."""

    fine_codes: np.ndarray  # quantile bins, limited by the row count, or category codes
    coarse_codes: np.ndarray
    ranks: np.ndarray  # centered rank in [-1/2, 1/2]; 0 for more than two categories
    classes: np.ndarray  # (rows,): class index, or tertile of a continuous target
    target: np.ndarray  # (rows, outputs): centered one-hot classes, or normal scores

    @classmethod
    def from_source(
        cls, source: Source, layout: Layout, features: Features, bins: int
    ) -> "DiscretizedSample":
        sample = draw_sample(source, layout)
        x = to_tensor(layout.align_columns(sample, "the selector")).flatten(1).cpu().numpy().T
        shape = (len(features), len(sample))
        fine_codes, coarse_codes = np.empty(shape, np.int16), np.empty(shape, np.uint8)
        ranks = np.zeros(shape, np.float32)
        max_bins = int(np.clip(len(sample) // _MIN_BIN_ROW_COUNT, COARSE_BINS, 2 * bins))
        numeric_indices: list[int] = []

        def bin_features(indices: list[int], feature_values: np.ndarray) -> None:
            if (missing_mask := np.isnan(feature_values)).any():  # the median, and a bin of its own
                medians = pd.DataFrame(feature_values.T).median().fillna(0).to_numpy()
                feature_values = np.where(missing_mask, medians[:, None], feature_values)
            levels, counts = _compute_levels(feature_values)
            midranks = (counts.cumsum(axis=1) - counts / 2) / len(sample) - 0.5
            ranks[indices] = midranks.astype(ranks.dtype).take(levels)
            for codes, n_codes in ((fine_codes, max_bins), (coarse_codes, COARSE_BINS)):
                codes[indices] = assign_bins(counts, n_codes).astype(codes.dtype).take(levels)
            if missing_mask.any():
                fine_codes[indices] = np.where(missing_mask, max_bins, fine_codes[indices])

        for i, (name, columns) in enumerate(zip(features.names, features.columns, strict=True)):
            categories = sample.categories.get(name)
            if categories is None and len(columns) > 1:  # Decode one-hot columns.
                categories = np.arange(1.0, len(columns) + 1) @ x[columns]
            if categories is None:
                numeric_indices.append(i)
            elif (levels := _encode_categories(categories)).max() < 2:
                bin_features([i], levels[None])
            else:
                fine_codes[i] = levels.clip(max=2**15 - 1)
                coarse_codes[i] = levels.clip(max=COARSE_BINS - 1)
        stride = max(1, _CHUNK_CELL_COUNT // len(sample))
        chunks = (numeric_indices[j : j + stride] for j in range(0, len(numeric_indices), stride))
        first_columns = np.array([columns[0] for columns in features.columns])
        list(parallel_map(lambda indices: bin_features(indices, x[first_columns[indices]]), chunks))
        return cls(fine_codes, coarse_codes, ranks, *encode_target(source, sample))


def draw_sample(source: Source, layout: Layout) -> Batch:
    """Return random rows of `source`, which are the same in every process."""
    sample_size = int(np.clip(_MAX_SAMPLE_CELLS // layout.n_features, *_SAMPLE_SIZE_RANGE))
    shards = source.gather_results(lambda: source.sample_rows(sample_size, seed=0))
    return Batch.from_batches([shard for shard in shards if len(shard)])


def encode_target(source: Source, sample: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Return the `classes` and the `target` of a `DiscretizedSample` of the rows `sample`."""
    require_labels(sample, classes=False)
    assert sample.labels is not None
    if source.get_target_kind(sample.labels) == "quantity":
        levels, counts = _compute_levels(sample.labels.astype(float)[None])
        classes = assign_bins(counts, COARSE_BINS).take(levels[0])
        target_ranks = pd.Series(sample.labels).rank().to_numpy()
        target = ndtri((target_ranks - 0.5) / len(sample))[:, None]
    else:
        classes = _encode_categories(sample.labels).clip(max=_MAX_CLASS_COUNT - 1)
        n_codes = int(classes.max()) + 1
        target = (classes[:, None] == np.arange(n_codes if n_codes > 2 else 1)).astype(float)
    return classes, target - target.mean(axis=0)


def assign_bins(counts: np.ndarray, n_bins: int) -> np.ndarray:
    """Return each distinct value's bin, given `counts` in value order along the last axis.

    A value is binned by its midrank. With at most `n_bins` distinct values, each gets its own bin.
    """
    midranks = counts.cumsum(axis=-1) - counts / 2
    row_counts = np.maximum(counts.sum(axis=-1, keepdims=True), 1)
    bin_codes = np.minimum(n_bins * midranks // row_counts, n_bins - 1)
    ranks = (counts > 0).cumsum(axis=-1)
    return np.where(ranks[..., -1:] <= n_bins, np.maximum(ranks - 1, 0), bin_codes).astype(np.int64)


def _compute_levels(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantize each row of `x` to ordered levels. A frequent value gets its own level.

    Return each value's flat index into the level counts, and the counts, shape (len(x), levels).
    """
    x, n_rows = np.ascontiguousarray(x), x.shape[1]
    edges = np.sort(x)[:, n_rows // (2 * _QUANTILE_COUNT) :: max(1, n_rows // _QUANTILE_COUNT)]
    levels, level_count = np.zeros(x.shape, np.uint8), 2 * edges.shape[1] + 1
    for edge in edges.T[:, :, None]:
        levels += (x >= edge).view(np.uint8)
        levels += (x > edge).view(np.uint8)
    flat_indices = levels + level_count * np.arange(len(x))[:, None]
    counts = np.bincount(flat_indices.ravel(), minlength=level_count * len(x))
    return flat_indices, counts.reshape(-1, level_count)


def _encode_categories(categories: np.ndarray) -> np.ndarray:
    """Encode `categories` by descending frequency, with ties broken by value, not row order."""
    codes = pd.factorize(categories, sort=True, use_na_sentinel=False)[0]
    return np.argsort(-np.bincount(codes), kind="stable").argsort()[codes]

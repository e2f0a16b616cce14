"""Merging fitted `TablePreparation` steps and their moments, equivalent to a single fit."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch

from fx.core.source import Source
from fx.exceptions import FxError
from fx.linalg.moments import Moments
from fx.preprocessing.column_stats import compute_extremes
from fx.preprocessing.missing_values import Classes, MissingStats
from fx.preprocessing.table_preparation import TablePreparation


def record_missing_stats(preparation: TablePreparation, source: Source, classes: Classes) -> None:
    """Replace the missing-value statistics and ranges of `preparation` with those of `source`."""
    fills, is_numeric = preparation.get_feature_fills(), preparation.get_numeric_mask()

    def accumulate_stats() -> tuple[MissingStats, torch.Tensor]:
        stats = MissingStats.zeros(fills[:0].long(), len(classes or [None]), len(fills))
        extremes = fills.new_full((2, len(fills)), torch.inf)
        for batch in source:
            x = preparation.encode_batch(batch, warn=False, fill=False).cpu().double()
            rows = x.isnan().any(dim=1).nonzero()[:, 0].numpy()
            stats = stats.merge(stats.from_rows(x[rows] - fills, batch.take_rows(rows), classes))
            extremes = extremes.minimum(compute_extremes(x))
        return stats, extremes

    stats, extremes = zip(*source.gather_results(accumulate_stats), strict=True)
    low, negated_high = torch.stack(extremes).amin(dim=0)[:, is_numeric]
    total_stats = reduce(MissingStats.merge, stats)
    preparation.store_statistics(fills[is_numeric], low, -negated_high, total_stats)


def require_same_encoders(preparations: Sequence[TablePreparation]) -> None:
    if len({preparation.hash_encoders() for preparation in preparations}) > 1:
        raise FxError(
            "these models encode dates, texts or large categories differently, so they cannot be "
            "merged: add the rows to one model instead, or fit them with preset='basic'"
        )


def merge_preparations(
    parts: Sequence[tuple[TablePreparation, Moments]],
) -> tuple[TablePreparation, Moments]:
    """Merge `parts` into one preparation and its moments, imputed with the means of all rows."""
    preparation, is_numeric = copy.deepcopy(parts[0][0]), parts[0][0].get_numeric_mask()
    states = [
        (p.get_missing_stats(len(m.counts)), m.to("cpu"), p.get_feature_fills()) for p, m in parts
    ]
    ranges = torch.stack([p.get_range(m) for p, m in parts])
    low, high = ranges[:, 0].amin(dim=0), ranges[:, 1].amax(dim=0)
    # Subtract the first fill values, so that large offsets lose no precision.
    shift = states[0][2]
    sums, counts = torch.zeros_like(shift), torch.zeros_like(shift)
    for stats, moments, old_fills in states:
        counts += moments.count - (missing_counts := stats.count_by_feature())
        sums += (moments.mean - shift) * moments.count - (old_fills - shift) * missing_counts
    means, fills = (shift + sums / counts)[is_numeric], torch.zeros_like(shift)
    fills[is_numeric] = torch.where(low <= high, means.clamp(low, high), 0)
    new_states = [s.replace_fills(m, f, fills) for s, m, f in states]
    moments = reduce(Moments.merge, (m for m, _ in new_states))
    aligned_stats = (s.reindex_classes(m.classes, moments.classes) for m, s in new_states)
    total_stats = reduce(MissingStats.merge, aligned_stats)
    preparation.store_statistics(fills[is_numeric], low, high, total_stats)
    # An earlier fill value may be out of range, and must not add variance to a constant column.
    minima, maxima = moments.low.clone(), moments.high.clone()
    minima[is_numeric] = low.minimum(fills[is_numeric])
    maxima[is_numeric] = high.maximum(fills[is_numeric])
    is_varying, means = minima < maxima, moments.means.clamp(minima, maxima)
    assert moments.within is not None
    squares, within = moments.squares * is_varying, moments.within * is_varying.outer(is_varying)
    moments = replace(moments, means=means, squares=squares, within=within, low=minima, high=maxima)
    return preparation, moments

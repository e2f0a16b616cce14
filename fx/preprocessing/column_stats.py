"""The means, ranges and category counts of a table's columns, from one pass over its rows."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fx.core.batch import Batch
from fx.core.source import Source
from fx.exceptions import FxError
from fx.preprocessing.categories import Counts, factorize_strings

MAX_CARDINALITY = 1_000_000
type SplitColumns = tuple[Tensor, dict[str, pd.Series]]  # the numeric and the others


def compute_extremes(x: Tensor) -> Tensor:
    """Return the minima and the negated maxima of the columns of `x`, ignoring NaN."""
    return torch.stack([values.nan_to_num(torch.inf, torch.inf).amin(dim=0) for values in (x, -x)])


def summarize_columns(
    source: Source,
    split_columns: Callable[[Batch], SplitColumns],
    numeric_names: list[str],
    text_names: list[str],
) -> tuple[Tensor, Counts]:
    """Return each numeric column's mean, minimum, maximum and observed fraction.

    Also return the count of each spelling in the columns `text_names`.
    """

    def accumulate_stats() -> tuple[Tensor, Tensor, Counts]:
        totals = torch.zeros(3, len(numeric_names), dtype=torch.float64)
        extremes = torch.full_like(totals[:2], torch.inf)
        counts: Counts = {name: Counter() for name in text_names}
        for batch in source.iter_with_progress("Preparing"):
            x, text_columns = split_columns(batch)
            x = x.cpu().double()
            w = x.new_ones(len(x)) if batch.weights is None else x.new_tensor(batch.weights)
            totals[:2] += torch.stack([w @ x.nan_to_num(), w @ (~x.isnan()).double()])
            totals[2] += w.sum()
            extremes = extremes.minimum(compute_extremes(x))
            for name in text_names:
                codes, values = factorize_strings(text_columns[name])
                value_counts: list[Any] = np.bincount(codes, batch.weights).tolist()
                for value, count in zip(values, value_counts, strict=True):
                    counts[name][value] += count
                if len(counts[name]) > MAX_CARDINALITY:
                    raise FxError(f"column {name!r} has over a million categories")
        return totals, extremes, counts

    totals, extremes, shards = zip(*source.gather_results(accumulate_stats), strict=True)
    sums, value_counts, row_counts = torch.stack(totals).sum(dim=0)
    low, negated_high = torch.stack(extremes).amin(dim=0)
    # The clamp keeps a constant column constant once it is filled.
    means = torch.where(value_counts > 0, (sums / value_counts).clamp(low, -negated_high), 0.0)
    counts = {name: sum((shard[name] for shard in shards), Counter[str]()) for name in text_names}
    return torch.stack([means, low, -negated_high, value_counts / row_counts]), counts

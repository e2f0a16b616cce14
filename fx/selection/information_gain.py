"""Information gain, and feature selection by information gain."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from pydantic import Field
from sklearn.utils import Tags

from fx.core.batch import Batch
from fx.core.layout import Layout, find_columns
from fx.core.parameters import Count, Device, OpenUnitInterval
from fx.core.schema import is_row_id_column
from fx.core.source import Source
from fx.runtime.arrays import match_input_type, to_tensor
from fx.selection.base import Results, SelectionResult, Selector, drop_features, keep_top_k
from fx.selection.contingency import ContingencyCounter, buffer_source
from fx.selection.entropy import InformationGains
from fx.selection.features import Features, Groups, rank_scores
from fx.selection.group_summary import summarize_groups
from fx.typing import DataLike

BinCount = Annotated[int, Field(ge=2, le=10_000)]
DiscreteFeatures = bool | Sequence[str]


def information_gain(
    X: DataLike,
    y: ArrayLike | None = None,
    *,
    bins: int = 10,
    discrete_features: DiscreteFeatures = False,
    device: Device = "auto",
) -> Any:
    """Return each column's information gain about `y` in bits, as a Series for a data frame.

    Other input types give a result like `X`. The gain is uncorrected, so it grows with a column's
    cardinality even for noise. The parameters are those of `InformationGainSelector`.
    """
    model = InformationGainSelector(bins=bins, discrete_features=discrete_features, device=device)
    gain = model._compute_raw_gains(X, y)
    if isinstance(X, pd.DataFrame):
        return pd.Series(gain.cpu().numpy(), X.columns, name="information_gain")
    return match_input_type(gain, X)


class InformationGainSelector(Selector):
    """Selects the columns with the highest information gain about a class or numeric target.

    A column's score is its information gain in bits, minus the expected gain for shuffled labels.
    Text is categorical, numbers are binned by quantile, and a missing value is its own category.
    Row identifiers are dropped.

    Args:
        n_features: How many columns to keep; by default those that are clearly above chance.
        bins: The number of quantile bins of a numeric column or target.
        discrete_features: True, or the names of numeric columns that are not binned.
        significance: The probability that any column of pure noise passes as clearly above chance.
        groups: Each column's group, such as `TablePreparation.groups_`. A group is scored, and kept
            or dropped, as one column.
        device: Where to count: auto, cpu or cuda.

    Attributes:
        reasons_: For each column, whether it is kept, its score, and why it was dropped.
        scores_: Those scores, as an array.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True, as_frame=True)
        >>> fx.InformationGainSelector(2).fit(X, y).get_feature_names_out().tolist()
        ['petal length (cm)', 'petal width (cm)']
    """

    needs_labels = reads_categories = True

    def __init__(
        self,
        n_features: Count | None = None,
        *,
        bins: BinCount = 10,
        discrete_features: DiscreteFeatures = False,
        significance: OpenUnitInterval = 0.01,
        groups: Groups = None,
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.n_features = n_features
        self.bins = bins
        self.discrete_features = discrete_features
        self.significance = significance
        self.groups = groups
        self.device = device

    def transform(self, X: DataLike) -> Any:
        """Return the selected columns with any missing values, as objects if there is text."""
        support, source = self.get_support(indices=True), self._make_source(X)
        if (batch := source.in_memory_batch) is None or isinstance(batch.values, torch.Tensor):
            return super().transform(source if batch is None else X)
        table = self._layout.align_columns(batch, type(self).__name__)
        if isinstance(table, pd.DataFrame):
            return table.iloc[:, support].to_numpy()
        return table[:, support] if table.dtype.kind in "OUS" else super().transform(X)

    def _compute_raw_gains(self, X: DataLike, y: ArrayLike | None) -> torch.Tensor:
        """Return each column's uncorrected gain, without selecting."""
        gains = []

        def record_gains(source: Source) -> None:
            features = self._group_columns()
            gain = self._compute_gains(buffer_source(source), features).gain
            gains.append(features.to_column_order(gain))

        self._run_fit(record_gains, X, y)
        return gains[0]

    def _validate_batch(
        self, batch: Batch, layout: Layout | None = None, *, check_finite: bool = True
    ) -> Batch:
        return super()._validate_batch(batch, layout, check_finite=False)

    def _compute_gains(self, source: Source, features: Features) -> InformationGains:
        discrete_names = self.discrete_features
        if isinstance(discrete_names, bool | np.bool_):
            discrete_names = features.names if discrete_names else []
        indices = set(find_columns(list(discrete_names), features.names, "X"))
        source, features = summarize_groups(source, self._layout, features)
        args = (source, self._layout, features, self.bins, self.device_, indices)
        return ContingencyCounter(*args).compute_gains()

    def _fit(self, source: Source) -> None:
        source, features = buffer_source(source), self._group_columns()
        gains = self._compute_gains(source, features)
        results = screen_features(source, features, gains)
        if self.n_features is None:
            drop_features((~gains.is_significant(self.significance)).tolist(), "chance", results)
        keep_top_k(rank_scores(gains.corrected_gain), self.n_features, results)
        self._store_selection(features, results)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


def screen_features(source: Source, features: Features, gains: InformationGains) -> Results:
    """Score each feature by its corrected gain, and drop constants and row identifiers."""
    results = [SelectionResult(score) for score in gains.corrected_gain.tolist()]
    drop_features(gains.constant_mask.tolist(), "constant", results)
    # With an inferred schema, the reader has excluded identifiers or was configured to keep them.
    if not source.schema.is_inferred:
        for feature in _find_row_identifiers(source, features):
            results[feature].reason = "identifier"
    return results


def _find_row_identifiers(source: Source, features: Features) -> Iterator[int]:
    """Yield the features that are row numbers, which rank first in a table sorted by class."""
    table = (source.head if source.is_distributed else source.read_first_rows(20_000)).values
    if is_frame := isinstance(table, pd.DataFrame):
        numeric_mask = [dtype.kind in "fiu" for dtype in table.dtypes]
        head = table.iloc[:100, numeric_mask].to_numpy(float, na_value=np.nan)
    elif getattr(table.dtype, "kind", "f") in "fiu" and table.itemsize > 1:
        table = to_tensor(table).flatten(1).cpu()
        numeric_mask, head = [True] * table.shape[1], table[:100].double().numpy()
    else:
        return
    # The first 100 rows rule out nearly all columns in one vectorized test.
    duplicate_counts = (np.diff(np.sort(head, axis=0), axis=0) == 0).sum(axis=0)
    candidate_mask = (duplicate_counts <= 10) & (head == head.round()).all(axis=0)
    candidates = set(np.flatnonzero(numeric_mask)[candidate_mask])
    for feature, columns in enumerate(features.columns):
        if len(columns) == 1 and (index := columns[0]) in candidates:
            column = table.iloc[:, index] if is_frame else table[:, index].double().numpy()
            floats = np.asarray(column, dtype=np.float64)
            if is_row_id_column(features.names[feature], floats, len(floats)):
                yield feature

"""SEPCOR: rank by separability, prune by correlation."""

from itertools import islice

import torch
from torch import Tensor

from fx.core.moment_extractor import MomentExtractor
from fx.core.parameters import Count, Device, UnitInterval
from fx.exceptions import FxError
from fx.linalg.moments import Moments
from fx.selection.base import SelectionResult, Selector, drop_features, keep_top_k
from fx.selection.features import RTOL, FeatureBasis, Features, Groups, rank_scores


class SEPCOR(Selector, MomentExtractor):
    """Selects the most class-separating column, drops those correlated with it, and repeats.

    A column's score is its variability: the variance of its class means over the mean of its
    class variances. A group of indicators pools both; any other group has its best column's score.

    Args:
        n_features: How many columns to keep at most; by default all that are not discarded.
        max_correlation: Discard a column whose absolute correlation with a kept one is above this.
        groups: Each column's group. Columns of one name are kept or dropped together.
        device: Where to fit: auto, cpu or cuda.

    Attributes:
        reasons_: For each column, whether it is kept, its score, and why it was dropped.
        scores_: Those scores, as an array.
        moments_: The statistics of the rows so far, which `partial_fit`, `merged_with` and `refit`
            use.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True, as_frame=True)
        >>> fx.SEPCOR(2).fit(X, y).get_feature_names_out().tolist()
        ['sepal length (cm)', 'petal length (cm)']
    """

    needs_labels = True

    def __init__(
        self,
        n_features: Count | None = None,
        *,
        max_correlation: UnitInterval = 0.9,
        groups: Groups = None,
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.n_features = n_features
        self.max_correlation = max_correlation
        self.groups = groups
        self.device = device

    def _solve_moments(self, moments: Moments) -> None:
        if len(moments.counts) < 2:
            raise FxError("SEPCOR needs at least two classes; the labels hold only 1 class")
        features = self._group_columns()
        scores = _score_features(moments, features)
        basis = FeatureBasis.from_moments(moments, features)
        results, order = [SelectionResult(score) for score in scores.tolist()], rank_scores(scores)
        drop_features([rank == 0 for rank in basis.ranks], "constant", results)
        multiple_r = basis.compute_multiple_r()
        candidate_mask = torch.tensor(basis.ranks) > 0
        # The generator is lazy, so it skips the features that an earlier iteration dropped.
        for feature in islice((i for i in order if results[i].reason is None), self.n_features):
            candidate_mask[feature], r_values = False, multiple_r[feature]
            correlated_mask = candidate_mask & (r_values > self.max_correlation + RTOL)
            for i in correlated_mask.nonzero()[:, 0].tolist():
                candidate_mask[i] = False
                results[i].mark_dropped("correlation", float(r_values[i]), basis.names[feature])
        keep_top_k(order, self.n_features, results)
        self._store_selection(features, results)


def _score_features(moments: Moments, features: Features) -> Tensor:
    """Return each feature's variability. Only indicators are pooled, since they share a scale."""
    scores, column_scores = (
        moments.compute_variability(features.sum_columns),
        moments.compute_variability(),
    )
    is_indicator = (moments.constant_mask | (moments.low == 0) & (moments.high == 1)).tolist()
    for feature, columns in enumerate(features.columns):
        if len(columns) > 1 and not all(is_indicator[column] for column in columns):
            scores[feature] = column_scores[columns].max()
    return scores

"""The selector of `fx select`: significance tests, forward selection and redundancy pruning."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

import numpy as np
import pandas as pd
import torch

from fx.core.accumulation import accumulate_moments
from fx.core.batch import Batch
from fx.core.layout import Layout, find_columns
from fx.core.parameters import Count, Device, OpenUnitInterval, UnitInterval
from fx.core.source import Source
from fx.core.state import Fitted
from fx.exceptions import FxError
from fx.linalg.moments import MAX_COLUMNS
from fx.runtime.parallel import limit_intra_op_threads
from fx.selection.base import Results, Selector, keep_top_k
from fx.selection.contingency import ContingencyCounter, buffer_source
from fx.selection.discretization import DiscretizedSample
from fx.selection.entropy import InformationGains
from fx.selection.features import FeatureBasis, Features, Groups, rank_scores
from fx.selection.forward_selection import ForwardSelection
from fx.selection.group_summary import summarize_groups
from fx.selection.information_gain import BinCount, screen_features
from fx.selection.interactions import Interactions
from fx.selection.redundancy import find_redundancies
from fx.selection.significance import SignificanceTest, SignificanceTests
from fx.selection.vif import MaxVIF

DEFAULT_MAX_CORRELATION, DEFAULT_MAX_VIF = 0.9, 10.0

_TREND_PASS_COUNT = 3  # Later passes find columns that are significant only given other columns.
_MIN_ROWS_PER_CANDIDATE = 3  # Forward selection overfits if weak columns add more candidates.
_MAX_RANK = 2048  # Lower ranks are dropped, unless n_features is larger.
_MIN_GAIN = 0.004  # A column that explains this fraction of the target's variance is not redundant.


class Evidence(TypedDict):
    """A row of `ChainSelector.evidence_`."""

    how: SignificanceTest
    partner: str | None
    pair_gain: float | None
    adds: float
    p_value: float


class ChainSelector(Selector):
    """Selects informative, non-redundant columns, and none from a table of pure noise.

    A column is informative if it predicts the target marginally, given one other column, or in the
    residuals of the best columns. Forward selection ranks the informative columns. Duplicates are
    dropped, and so are columns that higher-ranked ones make redundant, unless they are needed to
    reach `n_features`. A column's score is its chance-corrected information gain in bits.

    Args:
        n_features: How many columns to keep, if so many are informative; by default, all of them
            that are not redundant.
        keep: Columns that are always kept. They count toward n_features.
        max_correlation: A hard limit on the absolute correlation between two kept columns. By
            default a column above 0.9 is redundant, unless it explains additional variance.
        max_vif: A hard limit on their variance inflation factors; by default a soft limit of 10.
        bins: The number of quantile bins of a numeric column or target, for the information gain.
        significance: The probability that any column of pure noise passes as informative.
        false_discovery_rate: With n_features, weaker columns compete too, at this expected fraction
            of noise among them, if some column is informative and the rest are jointly
            significant. 0 admits none.
        groups: Each column's group, such as `TablePreparation.groups_`. A group is scored, and kept
            or dropped, as one column.
        device: Where to count: auto, cpu or cuda.

    Attributes:
        reasons_: For each column, whether it is kept, its score, and why it was dropped.
        scores_: Those scores, as an array.
        ranking_: The columns that may be kept, in order of selection.
        above_chance_: The columns that are informative, including any weak ones.
        evidence_: For each of those, the test that it passed and the variance that it explains.
        target_entropy_: The entropy of the target, in bits.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True, as_frame=True)
        >>> selector = fx.ChainSelector(2).fit(X.assign(noise=X.index % 7), y)
        >>> selector.transform(X.assign(noise=0)).shape, "noise" in selector.above_chance_
        ((150, 2), False)
    """

    needs_labels = reads_categories = True

    ranking_ = Fitted[list[str]]("The columns that may be kept, in order of selection.")
    above_chance_ = Fitted[list[str]]("The columns that are informative.")
    target_entropy_ = Fitted[float]("The entropy of the target, in bits.")
    _evidence = Fitted[dict[str, Evidence]](default={})

    def __init__(
        self,
        n_features: Count | None = None,
        *,
        keep: Sequence[str] = (),
        max_correlation: UnitInterval | None = None,
        max_vif: MaxVIF | None = None,
        bins: BinCount = 10,
        significance: OpenUnitInterval = 0.01,
        false_discovery_rate: UnitInterval = 0.5,
        groups: Groups = None,
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.n_features = n_features
        self.keep = keep
        self.max_correlation = max_correlation
        self.max_vif = max_vif
        self.bins = bins
        self.significance = significance
        self.false_discovery_rate = false_discovery_rate
        self.groups = groups
        self.device = device

    @property
    def evidence_(self) -> pd.DataFrame:
        """The test that each informative column passed (`how`: alone, pair, later or weak).

        Also its best `partner`, its `pair_gain` in bits, the variance fraction it `adds`, and its
        `p_value`, corrected for the number of columns and tests.
        """
        self.ensure_ready()
        # Older model files have no p_value.
        field_names = list(next(iter(self._evidence.values()), Evidence.__annotations__))
        table = pd.DataFrame(self._evidence.values(), list(self._evidence), field_names)
        return table.rename_axis("column")

    def _fit(self, source: Source) -> None:
        source, layout, features = buffer_source(source), self._layout, self._group_columns()
        keep_indices = find_columns(list(dict.fromkeys(self.keep)), features.names, "the data")
        if len(keep_indices) > (self.n_features or len(features)):
            raise FxError(f"keep has {len(keep_indices)} columns, but n_features={self.n_features}")

        def check_batch(batch: Batch) -> Batch:
            self._validate_batch(batch, layout)
            return batch

        summaries, variables = summarize_groups(source.map(check_batch), layout, features)
        counter = ContingencyCounter(summaries, layout, variables, self.bins, self.device_)
        gains = counter.compute_gains()
        results = screen_features(source, features, gains)
        for feature in keep_indices:
            results[feature].reason = None

        has_summaries = variables is not features  # Otherwise, skip a second validation.
        sample = DiscretizedSample.from_source(
            summaries if has_summaries else source, layout, variables, self.bins
        )
        order = self._rank_features(sample, gains, keep_indices, results)
        order = self._prune_features(source, order, len(keep_indices), results)
        self.ranking_ = [features.names[feature] for feature in order]
        keep_top_k(order, self.n_features, results)
        if len(order) < (self.n_features or 1):
            count_text = f"only {len(order)}" if len(order) else "none"
            message = f"{count_text} of the columns are informative and within the limits"
            warnings.warn(f"{message}; the others would only add noise or duplicates", stacklevel=2)
        self.target_entropy_ = gains.entropy
        self._store_selection(features, results)

    def _rank_features(
        self,
        sample: DiscretizedSample,
        gains: InformationGains,
        keep_indices: list[int],
        results: Results,
    ) -> list[int]:
        """Return `keep_indices`, then the informative features by rank, and drop the others.

        The significance level is divided equally among the three tests.
        """
        names, gain_p_values = self._group_columns().names, gains.p_values.numpy()
        indices = [i for i in rank_scores(gains.corrected_gain) if results[i].reason is None]
        pairs = Interactions.from_sample(sample, indices or [0], self.device_)
        pair_mask = pairs.p_value < self.significance / 3 / len(results)
        scores = np.maximum(gains.corrected_gain.numpy(), np.where(pair_mask, pairs.gain, 0))
        score_order = rank_scores(torch.from_numpy(scores))
        tests = SignificanceTests(indices, len(results), self.significance)
        tests.apply_test("alone", gain_p_values, 1 / 3)
        tests.apply_test("pair", pairs.p_value, 1 / 3)

        def list_candidates() -> list[int]:
            return [i for i in score_order if i in tests.passed_tests]

        def start_selection() -> ForwardSelection:
            selection = ForwardSelection(sample, pairs)
            for feature in keep_indices:
                selection.add_feature(feature)
            selection.select_features(list_candidates())
            return selection

        with limit_intra_op_threads():
            trend_p_values = ForwardSelection(sample, pairs).compute_trend_p_values()
            trend_weight = 1 / 3 / _TREND_PASS_COUNT
            tests.apply_test("alone", trend_p_values, trend_weight)
            selection = start_selection()
            for _ in range(_TREND_PASS_COUNT - 1):
                if not tests.apply_test("later", selection.compute_trend_p_values(), trend_weight):
                    break
                selection.select_features(list_candidates())
            # On few rows a trend has more power than the bins, so it gets 3/4 of the level.
            p_values = np.fmin(trend_p_values * 4 / 3, gain_p_values * 4)
            limits = self.false_discovery_rate, len(sample.target) // _MIN_ROWS_PER_CANDIDATE
            if self.n_features and tests.admit_weak_features(p_values, *limits):
                selection = start_selection()
            order = selection.rank_features(list_candidates(), pair_mask)
        for feature in set(indices) - set(order):
            results[feature].mark_dropped("chance", float(tests.p_values[feature]))
        self.above_chance_ = [names[feature] for feature in sorted(tests.passed_tests)]
        self._evidence = {
            names[feature]: {
                "how": test,
                "partner": names[pairs.partner[feature]] if pair_mask[feature] else None,
                "pair_gain": float(pairs.gain[feature]) if pair_mask[feature] else None,
                "adds": selection.gains.get(feature, 0.0),
                "p_value": float(tests.p_values[feature]),
            }
            for feature, test in tests.passed_tests.items()
        }
        return order

    def _prune_features(
        self, source: Source, order: list[int], keep_count: int, results: Results
    ) -> list[int]:
        """Return the non-redundant features, then any redundant ones that `n_features` needs."""
        features = self._group_columns()
        offsets = np.cumsum([len(features.columns[i]) for i in order])
        max_rank = max(int(np.searchsorted(offsets, _MAX_RANK, "right")), self.n_features or 1)
        max_rank = min(max_rank, int(np.searchsorted(offsets, MAX_COLUMNS, "right")))
        keep_top_k(order, max_rank, results)
        if not (order := order[:max_rank]):
            return []
        basis = self._compute_basis(source, features, order)
        keep_range = range(keep_count)  # They are first in the order.
        gains = {name: evidence["adds"] for name, evidence in self._evidence.items()}
        exemptions = {i for i, name in enumerate(basis.names) if gains.get(name, 0) >= _MIN_GAIN}
        # Apply the user's hard limits first, then the default soft limits to the remainder.
        max_correlation = self.max_correlation
        hard_limits = (1.0 if max_correlation is None else max_correlation, self.max_vif or np.inf)
        soft_correlation = DEFAULT_MAX_CORRELATION if max_correlation is None else 1.0
        soft_limits = (soft_correlation, np.inf if self.max_vif else DEFAULT_MAX_VIF)
        with limit_intra_op_threads():
            hard_drops = find_redundancies(basis, *hard_limits, keep_range)
            soft_drops = find_redundancies(basis, *soft_limits, keep_range, exemptions, hard_drops)
        drops = hard_drops | soft_drops
        selection = [index for index in range(len(order)) if index not in drops]
        restored_indices = list(soft_drops)[: max((self.n_features or 0) - len(selection), 0)]
        for index in drops.keys() - restored_indices:
            results[order[index]] = replace(drops[index], score=results[order[index]].score)
        return [order[index] for index in selection + restored_indices]

    def _compute_basis(self, source: Source, features: Features, order: list[int]) -> FeatureBasis:
        """Compute the correlations of the features in `order` over all rows."""
        column_indices = [column for feature in order for column in features.columns[feature]]
        device = self.device_
        indices = torch.tensor(column_indices, device=device)
        names = self._layout.names and [self._layout.names[column] for column in column_indices]
        layout, positions = Layout((len(column_indices),), names), iter(range(len(column_indices)))

        def select_columns(batch: Batch) -> Batch:
            batch = self._validate_batch(batch, check_finite=False)
            return batch.replace_values(batch.values[:, indices])

        moments = accumulate_moments(
            source, select_columns, layout, device, use_labels=False, scatter_dtype=torch.float64
        )
        groups = [[next(positions) for _ in features.columns[feature]] for feature in order]
        ranked_features = Features([features.names[i] for i in order], groups)
        return FeatureBasis.from_moments(moments, ranked_features)

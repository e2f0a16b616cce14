"""Base class of the feature selectors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fx.core.layout import Layout
from fx.core.matrix_extractor import MatrixExtractor
from fx.core.state import Fitted
from fx.runtime.memory import apply_in_chunks
from fx.selection.features import Features, Groups
from fx.typing import DataLike, JsonDict

DropReason = Literal["constant", "identifier", "chance", "duplicate", "correlation", "VIF", "rank"]

_REASON_TEMPLATES: dict[DropReason, str] = {  # The other reasons are shown as they are.
    "chance": "not clearly above chance",
    "correlation": "correlation {:.3f}",
    "VIF": "VIF {:.4g}",
    "rank": "not among the best {:.0f}",
}


@dataclass
class SelectionResult:
    """One feature's outcome. The field names are keys in model files."""

    score: float | None = None
    reason: DropReason | None = None  # None if the feature is selected
    value: float | None = None  # the correlation, VIF or p-value; for "rank", the number selected
    stand_in: str | None = None  # the feature that replaces it

    def mark_dropped(
        self, reason: DropReason, value: float | None = None, stand_in: str | None = None
    ) -> None:
        self.reason, self.value, self.stand_in = reason, value, stand_in

    def format_reason(self) -> str | None:
        return self.reason and _REASON_TEMPLATES.get(self.reason, self.reason).format(self.value)


type Results = list[SelectionResult]


class Selector(MatrixExtractor):
    """Base selector. Subclasses call `_store_selection`. Output columns keep the input order."""

    groups: Groups

    _support: Tensor  # the indices of the selected columns
    _results = Fitted[dict[str, JsonDict]]()

    @property
    def reasons_(self) -> pd.DataFrame:
        """For each column or group: `kept`, `score` and, if dropped, `reason` and `stand_in`."""
        results = self.get_results()
        records = [(not r.reason, r.score, r.format_reason(), r.stand_in) for r in results.values()]
        table = pd.DataFrame(records, list(results), ["kept", "score", "reason", "stand_in"])
        return table.astype({"score": float}).rename_axis("column")

    @property
    def scores_(self) -> np.ndarray:
        """The score of each column, or group, in the input's order."""
        return self.reasons_["score"].to_numpy()

    def get_results(self) -> dict[str, SelectionResult]:
        """Return the outcome of each column or group, which `reasons_` formats."""
        self.ensure_ready()
        return {name: SelectionResult(**fields) for name, fields in self._results.items()}

    def get_support(self, indices: bool = False) -> np.ndarray:
        """Return a mask of the selected columns, or their indices if `indices` is true."""
        self.ensure_ready()
        support = self._support.cpu().numpy().copy()
        return support if indices else np.isin(np.arange(self.n_features_in_), support)

    def forward(self, x: Tensor) -> Tensor:
        self.ensure_ready()
        x = x if x.ndim <= 2 else x.flatten(1)
        if x.ndim == 2 and x.stride(0) == 1:  # column-major, as in a data frame
            return x.T.index_select(0, self._support).T
        return x.index_select(-1, self._support)

    def inverse_transform(self, X: DataLike) -> Any:
        """Return `X` in the original column layout, with zeros in the dropped columns."""

        def pad_columns(x: Tensor) -> Tensor:
            return x.new_zeros(len(x), self.n_features_in_).index_copy_(1, self._support, x)

        layout = Layout((len(self.get_support(indices=True)),))
        pad_batch = partial(apply_in_chunks, pad_columns, self.n_features_in_)
        return self._transform_batches(pad_batch, X, layout)

    def _get_output_names(self, input_features: Any) -> list[str]:
        names = self._get_input_names(input_features)
        return [names[column] for column in self._support.tolist()]

    def _should_use_gpu(self, row_count: int, feature_count: int) -> bool:
        return False  # Selection is a sequential loop that would synchronize on every step.

    def _group_columns(self) -> Features:
        """Group the columns by the input schema, or else by the `groups` parameter."""
        return Features.from_layout(self._layout, self._schema.get("groups") or self.groups)

    def _store_selection(self, features: Features, results: Results) -> None:
        order = sorted(range(len(features)), key=lambda i: features.columns[i][0])
        self._results = {features.names[i]: vars(results[i]) for i in order}
        support = [j for i in order if results[i].reason is None for j in features.columns[i]]
        self._set_buffers(support=torch.tensor(sorted(support), device=self.device_).long())


def keep_top_k(order: Sequence[int], k: int | None, results: Results) -> None:
    """Drop all but the first `k` features in `order` that are still selected."""
    if k is not None:
        for feature in [i for i in order if results[i].reason is None][k:]:
            results[feature].mark_dropped("rank", int(k))


def drop_features(mask: Iterable[bool], reason: DropReason, results: Results) -> None:
    """Drop the features in `mask` that are still selected."""
    for result, is_dropped in zip(results, mask, strict=True):
        if is_dropped and result.reason is None:
            result.reason = reason

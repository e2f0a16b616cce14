"""Features as selectors see them: a single column, or the group of columns of one variable.

Features are sorted by name, or by index if there are no names. Ties go to the first feature, so the
result does not depend on the order of the input columns.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fx.core.layout import Layout
from fx.exceptions import FxError
from fx.linalg.eigen import compute_rank_cutoff, solve_eigh
from fx.linalg.moments import Moments

Groups = Mapping[str, str] | Sequence[str] | None
"""The group of each column that has one, by name; or a group for every column, in order."""

RTOL = 1e-9
"""The relative tolerance within which scores are tied, to absorb rounding error."""


@dataclass(frozen=True)
class Features:
    names: list[str]
    columns: list[list[int]]

    @classmethod
    def from_layout(cls, layout: Layout, groups: Groups) -> "Features":
        names = layout.names or [f"x{index}" for index in range(layout.n_features)]
        if isinstance(groups, Mapping):
            groups = [groups.get(name, name) for name in names]
        if groups is not None and len(groups) != layout.n_features:
            raise FxError(
                f"groups has {len(groups)} names, for {layout.n_features} columns. After a "
                "TablePreparation, omit groups and fit both steps as one fx.Model"
            )
        if groups is None and layout.names is None:
            return cls(names, [[index] for index in range(len(names))])
        columns_by_label: dict[str, list[int]] = {}
        for column, label in enumerate(names if groups is None else groups):
            columns_by_label.setdefault(label, []).append(column)
        names = sorted(columns_by_label)
        return cls(names, [columns_by_label[name] for name in names])

    def __len__(self) -> int:
        return len(self.names)

    def to_column_order(self, values: Tensor) -> Tensor:
        """Reorder the `values` of single-column features to the input column order."""
        return values[sorted(range(len(self)), key=self.columns.__getitem__)]

    def sum_columns(self, column_values: Tensor) -> Tensor:
        """Sum `column_values` over each feature's columns, shape (features,)."""
        index = torch.tensor([i for i, group in enumerate(self.columns) for _ in group])
        addends = column_values.cpu()[[column for group in self.columns for column in group]]
        return addends.new_zeros(len(self)).index_add_(0, index, addends).to(column_values.device)


def find_argmax(scores: Tensor) -> int:
    """Return the index of the largest score, or the first such index in a tie."""
    max_score = float(scores.max())
    return int((scores >= min(max_score * (1 - RTOL), max_score * (1 + RTOL))).byte().argmax())


def rank_scores(scores: Tensor) -> list[int]:
    """Return indices by descending score, with ties in index order."""
    sorted_scores, order = scores.cpu().sort(descending=True, stable=True)
    decrease_mask = ~torch.isclose(sorted_scores[1:], sorted_scores[:-1], rtol=RTOL, atol=1e-15)
    ranks = torch.cat([torch.zeros(1), decrease_mask]).cumsum(0).tolist()
    return [index for _, index in sorted(zip(ranks, order.tolist(), strict=True))]


@dataclass(frozen=True)
class FeatureBasis:
    """Correlations between features' basis vectors: one per column, or a group's rank.

    A group's basis vectors are uncorrelated with each other. A constant feature has none.
    """

    correlation: Tensor  # (vectors, vectors)
    noise: Tensor  # (vectors,): the variance fraction that may be rounding error
    feature_indices: Tensor  # (vectors,): each vector's feature
    ranks: list[int]  # one per feature
    names: list[str]  # one per feature

    @classmethod
    def from_moments(cls, moments: Moments, features: Features) -> "FeatureBasis":
        correlation, noise = moments.correlation, moments.noise / moments.scale**2
        varying_mask = (~moments.constant_mask).tolist()
        groups: list[list[int]] = []
        for columns in features.columns:
            group = [column for column in columns if varying_mask[column]]
            if len(group) > 1:  # Rotate the group into its first columns, in place.
                eigvals, eigvecs = solve_eigh(correlation[group][:, group], len(group))
                rank_mask = eigvals > compute_rank_cutoff(eigvals, eigvecs, noise[group])
                whitening = eigvecs[rank_mask] * eigvals[rank_mask, None].rsqrt()
                basis_indices = group[: int(rank_mask.sum())]
                correlation[basis_indices] = whitening @ correlation[group]
                correlation[:, basis_indices] = correlation[:, group] @ whitening.T
                noise[basis_indices], group = whitening.square() @ noise[group], basis_indices
            groups.append(group)
        index_list = [i for i, group in enumerate(groups) for _ in group]
        feature_indices = correlation.new_tensor(index_list).long()
        indices = feature_indices.new_tensor([j for group in groups for j in group])
        ranks = [len(group) for group in groups]
        correlation = take_submatrix(correlation, indices)
        return cls(correlation, noise[indices], feature_indices, ranks, features.names)

    def compute_multiple_r(self) -> Tensor:
        """Return the multiple correlation of feature b with feature a at (a, b); |r| for columns.

        The result is on the CPU, where the loops that read it run.
        """
        correlation, index = self.correlation.cpu(), self.feature_indices.cpu()
        if set(self.ranks) == {1}:
            return correlation.abs()
        n_features, squares = len(self.ranks), correlation.square()
        row_sums = squares.new_zeros(n_features, len(squares)).index_add_(0, index, squares)
        block_sums = squares.new_zeros(n_features, n_features).index_add_(1, index, row_sums)
        return block_sums.div_(squares.new_tensor(self.ranks).clamp(min=1)).sqrt_().clamp_(max=1)


def take_submatrix(matrix: Tensor, indices: Tensor) -> Tensor:
    """Return the rows and columns `indices` of `matrix`, without a copy if that is all of it."""
    if len(indices) == len(matrix) and bool((indices.diff() > 0).all()):
        return matrix
    return matrix[indices[:, None], indices]

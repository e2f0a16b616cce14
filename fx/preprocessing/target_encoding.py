"""Frequency encoding and cross-fitted target encoding of columns with many categories.

Each training row belongs to a fold, which a hash of its cells determines. The encoder stores these
hashes, and gives a row that it recognizes the statistics of the other folds. So a row's own target
is excluded from its features in every later `transform`, not only in `fit_transform`. Copies of a
row share its fold, and so do the rows of one group.
"""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from fx.core.batch import Batch
from fx.core.schema import TargetKind
from fx.core.state import Fitted, FittedModule
from fx.exceptions import FxError
from fx.formatting import format_label
from fx.preprocessing.feature_names import format_value_label
from fx.preprocessing.row_groups import factorize_groups, find_duplicates, join_groups

FOLD_COUNT = 5
MAX_CLASS_COUNT = 10  # Only the most frequent classes get a feature.
_MAX_SMOOTHING = 1000  # in rows
_MIN_DISTINCT = 0.95  # the fraction of rows that are not copies
_MIN_CATEGORY_SIZE = 3  # in rows, on average


class CategoryEncoder(FittedModule):
    """One lookup table per column, of shape (folds + 1, categories + 1, features).

    The last fold has the statistics of all rows. The last category stands for unseen ones.
    """

    _row_hashes: Tensor  # sorted; empty without a target
    _row_folds: Tensor  # the fold of each hash
    overfit_mask = Fitted[list[bool]]("Whether a column's category means memorize rows.")
    suffixes = Fitted[list[str]]("The suffix of each feature's name.")

    def fit(
        self,
        rows: Batch,
        category_counts: Sequence[int],
        kind: TargetKind | None,
        read_cells: Callable[[], Batch],
    ) -> Self:
        """Fit to `rows` from `index_rows`. Without a target `kind`, encode only frequencies.

        `read_cells` returns the cells of `rows`, in another pass over the data.
        """
        indices = torch.from_numpy(rows.values[:, :-2]).T
        weights = torch.ones(len(rows)) if rows.weights is None else torch.tensor(rows.weights)
        weights = weights.double()
        targets, suffixes = _encode_targets(rows, kind) if kind else (None, [])
        self.suffixes = [*suffixes, "_frequency"]
        no_rows = torch.arange(0)
        self._set_buffers(anchor=torch.empty(0), row_hashes=no_rows, row_folds=no_rows.byte())
        units, folds = self._assign_folds(rows, read_cells) if kind else (no_rows, no_rows)
        is_dependent = bool(kind and (rows.ids or units.max() + 1 < _MIN_DISTINCT * len(rows)))
        self.overfit_mask = [
            is_dependent or _MIN_CATEGORY_SIZE * n > len(rows) for n in category_counts
        ]
        for number, (codes, count) in enumerate(zip(indices, category_counts, strict=True)):
            codes = codes % (count + 1)
            table = (codes.bincount(weights, count + 1) / weights.sum())[None, :, None]
            if targets is not None:
                # A new row is not counted in its category's frequency, so nor is a training row.
                pairs = torch.from_numpy(pd.unique((units * (count + 1) + codes).numpy()))
                unit_counts = (pairs % (count + 1)).bincount(minlength=count + 1).clamp(min=1)
                others = table - table / unit_counts[:, None]
                frequencies = torch.cat([others.expand(FOLD_COUNT, -1, -1), table])
                means = _compute_means(codes, count + 1, folds, targets, weights)
                table = torch.cat([means, frequencies], dim=2)
            self._set_buffers(**{f"table{number}": table})
        return self

    def _assign_folds(self, rows: Batch, read_cells: Callable[[], Batch]) -> tuple[Tensor, Tensor]:
        """Store each row's hash and fold. Return the codes of inseparable rows, and the folds."""
        hashes, numbered_hashes = rows.values[:, -2:].T
        units, distinct_hashes = pd.factorize(hashes)
        # Rows may be equal without being copies. If most are, as in a table of one column, a fold
        # would get entire categories, and any would join their groups. Row numbers separate them.
        max_row_count = len(distinct_hashes) * (1 if rows.ids else 2)
        if len(rows) > max_row_count:
            copy_codes = find_duplicates(read_cells())
            if copy_codes.max() >= max_row_count:
                is_ambiguous = pd.Series(copy_codes).groupby(hashes).transform("nunique") > 1
                hashes = np.where(is_ambiguous, numbered_hashes, hashes)
                units = join_groups(copy_codes, pd.factorize(hashes)[0])
        for name in rows.ids:
            units = join_groups(factorize_groups(rows, name)[0], units)
        keys = pd.Series(hashes).groupby(units).transform("min").to_numpy()
        # There may be few groups, so deal them out evenly.
        folds = (pd.factorize(keys, sort=True)[0] if rows.ids else keys) % FOLD_COUNT
        hashes, indices = np.unique(hashes, return_index=True)
        row_folds = torch.from_numpy(folds[indices]).byte()
        self._set_buffers(row_hashes=torch.from_numpy(hashes), row_folds=row_folds)
        return torch.from_numpy(units), torch.from_numpy(folds)

    @property
    def has_target(self) -> bool:
        return len(self._row_hashes) > 0

    def find_folds(self, cells: Sequence[Tensor], batch: Batch) -> Tensor | None:
        """Return the fold of each training row and `FOLD_COUNT` for others; None without folds."""
        if not self.has_target:
            return None
        known_hashes, folds = (
            self._row_hashes.cpu(),
            torch.full((len(batch),), FOLD_COUNT, device="cpu"),
        )
        for hashes in map(torch.from_numpy, _hash_rows(cells, batch)):
            positions = torch.searchsorted(known_hashes, hashes).clamp(max=len(known_hashes) - 1)
            is_known = known_hashes[positions] == hashes
            folds = torch.where(is_known, self._row_folds.cpu()[positions], folds)
        return folds

    def forget_rows(self) -> None:
        """Encode all rows as new ones from now on."""
        self._set_buffers(row_hashes=self._row_hashes[:0], row_folds=self._row_folds[:0])

    def encode(self, number: int, indices: Tensor, folds: Tensor | None) -> Tensor:
        """Return the features of the category `indices` of column `number`. -1 is unseen."""
        table = getattr(self, f"_table{number}").cpu()
        indices = torch.where(indices < 0, table.shape[1] - 1, indices.long())
        return table[-1][indices] if folds is None else table[folds, indices]


def index_rows(
    indices: Sequence[Tensor], cells: Sequence[Tensor], batch: Batch, group: str | None
) -> Batch:
    """Return `batch` reduced to its category `indices`, the two hashes of `cells`, and `group`."""
    values = np.column_stack([*(i.long().numpy() for i in indices), *_hash_rows(cells, batch)])
    ids = {} if group is None else {group: batch.ids[group]}
    return Batch(values, batch.labels, ids, batch.source_name, batch.numbers, batch.weights)


def _hash_rows(cells: Sequence[Tensor], batch: Batch) -> list[np.ndarray]:
    """Return a hash of each row of the columns `cells`, without and with its row number."""
    hashes = np.zeros(len(batch), np.uint64)
    for column in cells:  # Adding 0 normalizes -0.0, and NaN has several bit patterns.
        bits = (column.double().nan_to_num(torch.inf) + 0.0).numpy().view(np.uint64)
        hashes = pd.util.hash_array(hashes + bits + np.uint64(1))
    row_numbers = np.asarray(range(len(batch)) if batch.numbers is None else batch.numbers)
    numbered_hashes = pd.util.hash_array(hashes + row_numbers.astype(np.uint64))
    return [hashes.view(np.int64), numbered_hashes.view(np.int64)]


def _encode_targets(rows: Batch, kind: TargetKind) -> tuple[Tensor, list[str]]:
    """Return the targets, shape (rows, outputs) with NaN if missing, and their name suffixes."""
    assert rows.labels is not None
    labels = rows.labels.reshape(len(rows), -1)
    if pd.isna(labels).any(axis=1).all():
        raise FxError("target encoding needs a target, but no row has one")
    if kind == "quantity" or labels.shape[1] > 1:
        try:
            targets = torch.from_numpy(np.where(pd.isna(labels), np.nan, labels).astype(float))
        except ValueError:
            raise FxError(f"y of shape {labels.shape} should be numeric") from None
        if (is_infinite := targets.isinf().any(dim=1)).any():
            raise FxError(f"{rows.locate_row(int(is_infinite.byte().argmax()))} has an infinite y")
        output_count = labels.shape[1]
        return targets, [f"_target{i if output_count > 1 else ''}" for i in range(output_count)]
    codes, classes = pd.factorize(labels[:, 0], sort=True)
    counts = np.bincount(codes + 1, rows.weights)[1:]
    kept_codes = np.sort(np.argsort(-counts, kind="stable")[:MAX_CLASS_COUNT])
    kept_codes = kept_codes[-1:] if len(classes) == 2 else kept_codes
    indicators = np.where(codes[:, None] < 0, np.nan, codes[:, None] == kept_codes)
    names = (format_value_label(format_label(classes[i]), f"class{i}") for i in kept_codes)
    return torch.from_numpy(indicators), [f"_target={name}" for name in names]


def _compute_means(
    codes: Tensor, category_count: int, folds: Tensor, targets: Tensor, weights: Tensor
) -> Tensor:
    """Return each category's mean target without each fold, and then with all folds.

    Means shrink toward the overall mean by the ratio of the variances within and between
    categories, estimated as in one-way random-effects ANOVA. That too excludes the fold.
    """
    weights = weights * ~targets.isnan().any(dim=1)
    shift = targets.nanmedian(dim=0).values  # so that large offsets lose no precision
    targets = (targets - shift).nan_to_num()
    weighted_targets = targets * weights[:, None]
    is_included = F.pad(1 - torch.eye(FOLD_COUNT, dtype=torch.float64), (0, 0, 0, 1), value=1)

    def sum_folds(values: Tensor, cells: Tensor, cell_count: int) -> Tensor:
        size = FOLD_COUNT * cell_count
        sums = torch.stack([(folds * cell_count + cells).bincount(v, size) for v in values.T], 1)
        return (is_included @ sums.view(FOLD_COUNT, -1)).view(FOLD_COUNT + 1, cell_count, -1)

    counts = sum_folds(weights[:, None], codes, category_count)
    sums = sum_folds(weighted_targets, codes, category_count)
    squares = sum_folds(weighted_targets * targets, torch.zeros_like(codes), 1)
    row_count, group_count = counts.sum(1, keepdim=True), (counts > 0).sum(1, keepdim=True)
    prior = (sums.sum(1, keepdim=True) / row_count).nan_to_num()
    explained = (sums.square() / counts).nan_to_num().sum(1, keepdim=True)
    within = (squares - explained).clamp(min=0) / (row_count - group_count)
    between = explained - row_count * prior.square() - (group_count - 1) * within
    between /= row_count - counts.square().sum(1, keepdim=True) / row_count
    smoothing = torch.where(between > 0, within / between, _MAX_SMOOTHING)
    smoothing = smoothing.nan_to_num(_MAX_SMOOTHING).clamp(1e-9, _MAX_SMOOTHING)
    return shift + prior + (sums - counts * prior) / (counts + smoothing)

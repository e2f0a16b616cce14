"""Train and test data for one cross-validation fold."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import scipy.sparse as sp

import fx
from fx.core.batch import Batch
from fx.core.extractor import Extractor
from fx.core.schema import Schema, infer_data_range
from fx.core.source import Source
from fx.linear.lsa import LSA
from fx.preprocessing.date_features import infer_date_orders
from fx.preprocessing.table_preparation import TablePreparation
from fx.reports.folds import Fold
from fx.reports.scoring import Matrix
from fx.runtime.suppression import suppress_warnings
from fx.typing import DataLike


@dataclass(frozen=True)
class TableFold:
    """A table's features in one fold, from a `preparation` fitted on `train_source` only."""

    preparation: TablePreparation
    train_source: Source
    X_train: np.ndarray
    X_test: np.ndarray

    @classmethod
    def from_batch(cls, batch: Batch, schema: Schema, fold: Fold) -> Self:
        sources = [Source.from_batch(batch.take_rows(split), schema) for split in fold]
        # The only row that determines the order of day and month may be a test row.
        infers_orders = batch.labels is not None and schema.dialect.date_order is None
        date_orders = infer_date_orders(batch, schema) if infers_orders else None
        with suppress_warnings():  # about categories missing from this fold
            preparation = TablePreparation(date_order=date_orders, device="cpu").fit(sources[0])
            return cls(preparation, sources[0], *map(preparation.transform, sources))

    def get_selector_input(self, selector: Extractor) -> Source:
        """Return the training features as a `Model` would pass them to `selector`."""
        return self.preparation.transform_training_source(self.train_source, selector).materialize()

    def take_columns(self, names: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the train and test values of all features that come from the columns `names`."""
        mask = pd.Index(self.preparation.groups_).isin(names)
        return self.X_train[:, mask], self.X_test[:, mask]


@dataclass(frozen=True)
class Holdout:
    """Method inputs `X_train` and `X_test`. All statistics are fitted on `X_train` only.

    `matrices` holds both on a common scale: (row − `mean`) / `scale`, or term weights for texts.
    `groups` names the source column of each table feature. For pixels, every method's
    reconstruction is clamped to `data_range`, as the autoencoder's is.
    """

    X_train: DataLike
    X_test: DataLike
    matrices: tuple[Matrix, Matrix]
    mean: np.ndarray | float = 0
    scale: np.ndarray | float = 1
    groups: list[str] | None = None
    data_range: float | None = None
    feature_names: np.ndarray | None = None  # tables only
    table: TableFold | None = None

    @classmethod
    def from_texts(cls, batch: Batch, fold: Fold, device: str) -> Self:
        X_train, X_test = (batch.take_rows(split).values for split in fold)
        lsa = LSA(1, device=device).fit(X_train)
        return cls(X_train, X_test, (lsa.term_matrix(X_train), lsa.term_matrix(X_test)))

    @classmethod
    def from_table(cls, batch: Batch, schema: Schema, fold: Fold) -> Self:
        table = TableFold.from_batch(batch, schema, fold)
        preparation, X_train, X_test = table.preparation, table.X_train, table.X_test
        mean, scale = X_train.mean(0), np.where(np.ptp(X_train, axis=0) == 0, 1, X_train.std(0))
        matrices = (X_train - mean) / scale, (X_test - mean) / scale
        feature_names = preparation.get_feature_names_out()
        groups = None if preparation.groups_ == [*feature_names] else preparation.groups_
        return cls(X_train, X_test, matrices, mean, scale, groups, None, feature_names, table)

    @classmethod
    def from_array(cls, batch: Batch, fold: Fold) -> Self:
        """Split numeric data whose columns have a common scale, such as pixels."""
        X = np.asarray(batch.values).reshape(len(batch), -1)
        X_train, X_test = (X[indices] for indices in fold)
        matrices = X_train.astype(np.float32), X_test.astype(np.float32)
        data_range = infer_data_range(X_train.dtype == np.uint8, X_train.min(), X_train.max())
        return cls(X_train, X_test, matrices, data_range=data_range)

    @property
    def is_text(self) -> bool:
        return sp.issparse(self.matrices[0])

    def group_outputs(self, output_names: Collection[str]) -> dict[str, list[int]]:
        """Map each column that a method outputs to the indices of its features in `output_names`.

        The features of one table column count as one column. Any other feature is its own column.
        """
        input_names = () if self.feature_names is None else self.feature_names
        groups = dict(zip(input_names, self.groups or (), strict=False))
        columns: dict[str, list[int]] = {}
        for index, name in enumerate(output_names):
            columns.setdefault(groups.get(name, name), []).append(index)
        return columns

    def compute_linear_loss(self, Z_train: np.ndarray, Z_test: np.ndarray) -> float:
        """Return the fraction of test variance lost by least-squares reconstruction."""
        X_train, X_test = self.matrices
        if self.is_text:  # LSA's components are orthonormal, and it does not center.
            return float(1 - np.square(Z_test).sum() / max((X_test**2).sum(), 1e-30))
        X_mean, Z_mean = X_train.mean(axis=0), Z_train.mean(axis=0)
        weights = np.linalg.pinv(Z_train - Z_mean) @ (X_train - X_mean)
        return self._compute_loss(X_mean + (Z_test - Z_mean) @ weights)

    def compute_decoder_loss(self, autoencoder: "fx.DenseAutoencoder", codes: np.ndarray) -> float:
        """Return the fraction of test variance lost when `autoencoder` decodes `codes`."""
        X_pred = autoencoder.inverse_transform(codes)
        X_pred *= autoencoder.schema_.data_range if autoencoder.takes_pixels_ else 1
        return self._compute_loss((X_pred - self.mean) / self.scale)

    def _compute_loss(self, X_pred: np.ndarray) -> float:
        X_train, X_test = self.matrices
        X_pred = X_pred.clip(0, self.data_range) if self.data_range else X_pred
        total_scatter = np.square(X_test - X_train.mean(axis=0)).sum()
        return float(np.square(X_pred - X_test).sum() / max(total_scatter, 1e-30))

"""The reconstruction errors and anomaly scores of a `Model`, by input column."""

from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline

from fx.core.source import Source
from fx.exceptions import FxError
from fx.linear.pca import PCA
from fx.preprocessing.table_preparation import TablePreparation
from fx.runtime.arrays import to_tensor
from fx.typing import DataLike


@runtime_checkable
class _Reconstructor(Protocol):
    def column_errors(self, X: DataLike, codes: DataLike | None = None) -> DataLike: ...


class ReconstructionMixin(Pipeline):
    """The methods of `Model` that invert its steps. `Model` provides `transform_source`."""

    def inverse_transform(self, X: DataLike, **params: Any) -> Any:
        """Reconstruct the input from features `X`, as a data frame if the input is a table."""
        for step in reversed([*self]):
            if not hasattr(step, "inverse_transform"):
                raise FxError(f"{type(step).__name__} has no inverse_transform")
            X = step.inverse_transform(X)
        return X

    def reconstruction_error(self, X: DataLike) -> np.ndarray:
        """Return the reconstruction error of each row of `X`. Outliers have larger errors.

        It is in the units of the first PCA or autoencoder, and includes the loss of later steps.
        """
        head, step, tail = self._split_steps()
        if len(tail):
            return self.column_errors(X).sum(axis=1).to_numpy()
        return to_tensor(step.reconstruction_error(head._apply_steps(X))).cpu().numpy()

    def column_errors(self, X: DataLike) -> pd.DataFrame:
        """Return `reconstruction_error` by input column, summed over a category's indicators."""
        head, step, tail = self._split_steps()
        inputs = head._apply_steps(X)
        codes = (
            tail.inverse_transform(tail.transform(step.transform(inputs))) if len(tail) else None
        )
        return self._sum_by_column(step.column_errors(inputs, codes))

    def score_anomalies(self, X: DataLike, alpha: float = 0.01) -> pd.DataFrame:
        """Return the final PCA's `t2`, `q` and `anomaly_score` for each row of `X`."""
        scores = self._get_final_pca().score_anomalies(self[:-1]._apply_steps(X), alpha)
        return scores.set_axis(X.index) if isinstance(X, pd.DataFrame) else scores

    def explain_anomalies(self, X: DataLike, alpha: float = 0.01) -> pd.DataFrame:
        """Return the anomaly score by input column, summed over a category's indicators."""
        pca = self._get_final_pca()
        return self._sum_by_column(pca.explain_anomalies(self[:-1]._apply_steps(X), alpha))

    def _get_final_pca(self) -> PCA:
        if not isinstance(self[-1], PCA) or len(self._split_steps()[2]):
            raise FxError("only a model that ends in its only PCA has anomaly scores")
        return self[-1]

    def _sum_by_column(self, feature_errors: DataLike) -> pd.DataFrame:
        head, step, _ = self._split_steps()
        errors = to_tensor(feature_errors).cpu().numpy()
        names = head.get_feature_names_out() if len(head) else [*step.schema_.kinds] or None
        table = pd.DataFrame(errors, columns=names)
        if not isinstance(self[0], TablePreparation):
            return table
        column_map = dict(zip(self[0].get_feature_names_out(), self[0].groups_, strict=True))
        return table.T.groupby(lambda name: column_map.get(name, name), sort=False).sum().T

    def _split_steps(self) -> tuple[Self, Any, Self]:
        for index, step in enumerate(self):
            if isinstance(step, _Reconstructor):
                return self[:index], step, self[index + 1 :]
        raise FxError("only a model with a PCA or an autoencoder has a reconstruction error")

    def _apply_steps(self, X: DataLike) -> Any:
        if isinstance(X, Source):
            return self.transform_source(X)
        return self.transform(X) if len(self) else X

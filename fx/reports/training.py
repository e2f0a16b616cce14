"""Evaluation of trained autoencoders against PCA, at one or several latent dimensions."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import clone

from fx.autoencoders.base import BaseAutoencoder
from fx.core.batch import Batch
from fx.core.source import Source, as_source
from fx.formatting import pluralize
from fx.model import Model
from fx.reports.scoring import Task, run_jobs
from fx.typing import DataLike

MAX_SCORED_ROWS = 10_000
"""The maximum size of the linear probe's training set and of its test set."""


@dataclass(frozen=True)
class Evaluation:
    """Test-set metrics. The scores are those of a linear probe, if there are labels."""

    n_components: int
    error: float
    pca_error: float
    elbo: float | None = None
    score: float | None = None
    pca_score: float | None = None
    measure: str | None = None

    @classmethod
    def from_model(cls, model: Model, train: Source, test: Source, clean: Source | None) -> Self:
        """Evaluate `model`, whose last step is the autoencoder."""
        autoencoder, preprocess = model[-1], model[:-1].transform_source
        X_test, X_clean = preprocess(test), None if clean is None else preprocess(clean)
        error, pca_error = (
            float(autoencoder.reconstruction_error(X_test, baseline=baseline, clean=X_clean).mean())
            for baseline in (False, True)
        )
        elbo = float(autoencoder.elbo(X_test).mean()) if autoencoder.variational else None
        evaluation = cls(len(autoencoder.get_feature_names_out()), error, pca_error, elbo)
        if train.head.labels is not None and test.head.labels is not None:
            with suppress(ValueError):  # Unusable labels must not fail a finished run.
                return evaluation._add_probe_scores(autoencoder, preprocess(train), X_test)
        return evaluation

    def _add_probe_scores(self, model: BaseAutoencoder, train: Source, test: Source) -> Self:
        batches = [s.drop_na_labels().sample_rows(MAX_SCORED_ROWS, seed=0) for s in (train, test)]
        task = Task.from_batch(Batch.from_batches(batches), train.schema.target.kind)
        fold = (np.arange(len(batches[0])), np.arange(len(batches[0]), len(task.labels)))
        encoders = (model.transform, model.pca_features)
        features = [[np.asarray(encode(batch.values)) for batch in batches] for encode in encoders]
        score, pca_score = run_jobs(lambda x: task.score_linear_model(x[0], x[1], fold), features)
        return replace(self, score=score, pca_score=pca_score, measure=task.score_name)

    def format_summary(self) -> str:
        dim_text = pluralize(self.n_components, "feature")
        lines = [f"error with {dim_text}: autoencoder {self.error:.4g}, PCA {self.pca_error:.4g}"]
        if self.elbo is not None:
            lines.append(f"ELBO: {self.elbo:.2f} nats a row")
        if self.measure is not None:
            lines.append(f"{self.measure}: autoencoder {self.score:.3f}, PCA {self.pca_score:.3f}")
        return "\n".join(f"Test {line}" for line in lines)


def build_results_table(results: Iterable[Evaluation]) -> pd.DataFrame:
    """Return one row per result, without the columns that are entirely missing."""
    return pd.DataFrame(map(asdict, results)).dropna(axis=1, how="all")


def sweep(
    autoencoder: BaseAutoencoder,
    widths: Sequence[int],
    X: DataLike,
    y: ArrayLike | None = None,
    *,
    test_fraction: float = 0.2,
) -> pd.DataFrame:
    """Train a clone of `autoencoder` for each of `widths`, and compare it with PCA on test rows.

    Return a table of reconstruction errors, linear probe scores if `y` is given, and each fitted
    `model`. `fx.plot.sweep` plots it. With `log_dir`, each width gets a subdirectory.
    """
    train_set, test_set = as_source(X, y).materialize().split_rows(test_fraction, seed=0)
    models = []
    for dimension in sorted(set(widths)):
        log_dir = autoencoder.log_dir and f"{autoencoder.log_dir}/{format_run_name(dimension)}"
        estimator = clone(autoencoder).set_params(n_components=dimension, log_dir=log_dir)
        if train_set.declared_schema:
            models.append(Model.fitted(estimator, train_set))
        else:
            models.append(Model.of(estimator.fit(train_set)))
    table = build_results_table(Evaluation.from_model(m, train_set, test_set, None) for m in models)
    return table.assign(model=pd.Series([m if len(m) > 1 else m[0] for m in models], dtype=object))


def format_run_name(n_components: int) -> str:
    return f"width-{n_components}"

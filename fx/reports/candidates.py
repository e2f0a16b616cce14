"""Candidate methods for `fx compare`, configured as their commands would fit them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

import fx
from fx.core.extractor import Extractor
from fx.reports.holdout import Holdout

MAX_PAIRWISE_COLUMNS = 4096  # for methods that correlate every pair of columns

_AUTOENCODER_STEP_COUNT = 200  # on small data, where more would dominate the run time


@dataclass(frozen=True)
class Candidate:
    """An estimator class, its fx subcommand, and its maximum output dimension."""

    name: str
    class_name: str
    command: tuple[str, ...]
    max_dim: int
    options: dict[str, object] = field(default_factory=dict)

    @property
    def is_selector(self) -> bool:
        """Whether the dimension counts input columns, each of which may have several features."""
        return self.command[-1] in ("sepcor", "gain", "merge")

    def get_parameters(self, dimension: int) -> dict[str, Any]:
        return {"n_features" if self.is_selector else "n_components": dimension} | self.options

    def build_estimator(self, dimension: int, groups: list[str] | None, device: str) -> Extractor:
        parameters = self.get_parameters(dimension)
        group_options = {"groups": groups} if self.is_selector else {}
        return getattr(fx, self.class_name)(**parameters, **group_options, device=device)


def list_methods(
    holdout: Holdout, is_table: bool, labels: np.ndarray | None, is_regression: bool
) -> list[Candidate]:
    """Return the methods that apply to `holdout` and `labels`."""
    n_samples, n_features = holdout.matrices[0].shape
    max_rank = min(n_samples, n_features)
    if holdout.is_text:
        return [Candidate("LSA", "LSA", ("fit", "lsa"), max_rank)]
    n_groups = len(set(holdout.groups or range(n_features)))
    options = _get_autoencoder_options(n_samples, n_features, is_table)
    methods = [
        Candidate("PCA", "PCA", ("fit", "pca"), max_rank, {"standardize": is_table}),
        Candidate("Autoencoder", "DenseAutoencoder", ("train",), n_features, options),
    ]
    n_classes = 0 if labels is None or is_regression else len(set(labels))
    if n_classes > 1:
        methods.append(Candidate("LDA", "LDA", ("fit", "lda"), min(n_classes - 1, n_features)))
    if n_classes > 1 and n_features <= MAX_PAIRWISE_COLUMNS:
        methods.append(Candidate("SEPCOR", "SEPCOR", ("fit", "sepcor"), n_groups))
    if labels is not None:
        method = Candidate("Information gain", "InformationGainSelector", ("fit", "gain"), n_groups)
        methods.append(method)
    if n_features <= MAX_PAIRWISE_COLUMNS:
        command, options = ("fit", "merge"), {"max_correlation": 0, "merge": "weighted"}
        merger = Candidate("Correlation merging", "CorrelationMerger", command, n_groups, options)
        methods.append(merger)
    return methods


def _get_autoencoder_options(n_samples: int, n_features: int, is_table: bool) -> dict[str, object]:
    """Return hyperparameters for a small autoencoder that trains quickly."""
    hidden_size = int(np.clip(2 ** np.ceil(np.log2(2 * n_features)), 32, 256))
    batch_size = 64 if n_samples < 2000 else 128
    return {
        "hidden": [hidden_size, hidden_size // 2],
        "max_epochs": int(np.clip(round(_AUTOENCODER_STEP_COUNT * batch_size / n_samples), 10, 40)),
        "batch_size": batch_size,
        "learning_rate": 0.012,
        "scale": "columns" if is_table else "shared",
        "random_state": 0,
    }

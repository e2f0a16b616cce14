"""Cross-validated comparison of pretrained networks on a sample of labeled items."""

import logging
import time
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd

from fx.core.batch import Batch
from fx.core.schema import Modality, Schema, Target
from fx.embedding.base import Embedder
from fx.embedding.registry import create_embedder
from fx.exceptions import FxError
from fx.formatting import format_list, pluralize
from fx.io.errors import DecodeError, describe_error
from fx.io.item_results import ItemResult, format_notices
from fx.io.items import EMPTY_TEXT, MODALITY_NOUNS, Items, compute_hash
from fx.reports.estimates import MARGIN, Choice, ScoreTable
from fx.reports.folds import Fold, RowGroups
from fx.reports.scoring import Task, run_jobs
from fx.runtime.progress import make_progress_bar
from fx.typing import JsonDict

SAMPLE_SIZE, FOLD_COUNT = 1000, 5

_MIN_ITEM_COUNT = 12
_MIN_ITEMS_PER_CLASS = 10  # on average. With many classes, the sample grows.
_WARMUP_ITEM_COUNT = 2

_logger = logging.getLogger("fx")


@dataclass(frozen=True)
class NetworkScores:
    """Each network's scores on the same items and folds, and its speed in items per second.

    `item_count` is the size of the collection that the sample is from.
    """

    modality: Modality
    item_count: int
    table: ScoreTable[str]
    speeds: dict[str, float]
    feature_counts: dict[str, int]

    @classmethod
    def from_items(
        cls, items: Items, weights: Sequence[str], parameters: JsonDict, group: str | None
    ) -> Self:
        """Embed a sample with `parameters` and each of `weights`, and score a linear model."""
        modality, (sample, target) = items.modality, _draw_sample(items)
        hashes = np.array([*map(_hash_item, sample.values)], object)
        indices = _find_readable(sample, [hashes], modality)
        sample, hashes = sample.take_rows(indices), hashes[indices]
        # Raise for invalid labels, groups or weights before the slow steps.
        _create_table(sample, hashes, target, group)
        for name in weights[1:]:
            create_embedder(modality, parameters | {"weights": name}).ensure_ready()
        results, speeds = {}, {}
        for name in weights:  # One network is in memory at a time.
            results[name], speeds[name] = _time_embedder(
                name, create_embedder(modality, parameters | {"weights": name}), sample
            )
        indices = _find_readable(sample, [*results.values()], modality)
        table = _create_table(sample.take_rows(indices), hashes[indices], target, group)
        features = {k: np.stack([v[i].values for i in indices]) for k, v in results.items()}
        _score_features(table, features)
        feature_counts = {name: x.shape[1] for name, x in features.items()}
        return cls(modality, len(items), table, speeds, feature_counts)

    @cached_property
    def choice(self) -> Choice[str]:
        """The fastest network within `MARGIN` of the best score."""
        speeds = np.array([*self.speeds.values()])
        return self.table.choose_candidate(
            list(self.speeds), lambda scores: np.argmax(speeds * (scores >= scores.max() - MARGIN))
        )

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each network. A `difference` is from the chosen network's score."""
        rows = []
        for name, speed in self.speeds.items():
            score = self.table.estimate_score(name)
            difference = self.table.estimate_difference(name, self.choice.key)
            rows.append(
                {"weights": name, "features": self.feature_counts[name]}
                | {"score": score.mean, "score radius": score.radius}
                | {"difference": difference.mean, "difference radius": difference.radius}
                | {"items per second": speed}
            )
        return pd.DataFrame(rows)


def _draw_sample(items: Items) -> tuple[Batch, Target]:
    """Return a seeded sample of the labeled items, outside any test split."""
    items.warn_unknown_files()
    source = items.split_train_test()[0].make_source()
    if (target := source.schema.target).name is None:
        raise FxError(
            f"networks are scored on labels, and {items.root} has none: name a column with "
            "--target, or put each class in a subdirectory"
        )
    class_count = len(set(items.columns["label"])) if target.kind == "classes" else 0
    sample_size = max(SAMPLE_SIZE, _MIN_ITEMS_PER_CLASS * class_count)
    return source.drop_na_labels().sample_rows(sample_size, seed=0), target


def _hash_item(item: Any) -> str | DecodeError:
    """Return a hash of the content. This also caches a file, so no network pays for the disk."""
    if isinstance(item, str):
        return compute_hash(item.encode()) if item.strip() else DecodeError(None, EMPTY_TEXT)
    try:
        return compute_hash(item.tobytes() if isinstance(item, np.ndarray) else item.read_bytes())
    except DecodeError as error:
        return error
    except OSError as error:
        return DecodeError(item, describe_error(error))


def _name_item(sample: Batch, index: int) -> str:
    return sample.ids["path"][index] if "path" in sample.ids else sample.locate_row(index)


def _find_readable(sample: Batch, results: Sequence[Any], modality: Modality) -> np.ndarray:
    """Return the indices at which no list in `results` has an error, and warn about the others."""
    errors = {i: x for row in results for i, x in enumerate(row) if isinstance(x, DecodeError)}
    if entries := [f"{_name_item(sample, i)} ({error.reason})" for i, error in errors.items()]:
        warnings.warn(f"left out of the comparison: {format_list(entries, 5)}", stacklevel=2)
    if (count := len(sample) - len(errors)) < _MIN_ITEM_COUNT:
        raise FxError(
            f"a comparison needs at least {_MIN_ITEM_COUNT} readable {modality} with labels, "
            f"got {count}"
        )
    return np.setdiff1d(np.arange(len(sample)), list(errors))


def _create_table(
    sample: Batch, hashes: np.ndarray, target: Target, group: str | None
) -> ScoreTable[str]:
    """Return an empty table. Copies are found by content, since features vary by rounding."""
    contents = sample.replace_values(pd.DataFrame({"hash": hashes}))
    groups = RowGroups.from_batch(contents, Schema(kinds={"hash": "text"}, target=target), group)
    return ScoreTable(Task.from_batch(sample, target.kind), groups)


def _time_embedder(name: str, embedder: Embedder, sample: Batch) -> tuple[list[Any], float]:
    """Return each item's result, and the items per second with decoding but without loading."""
    items, modality, results = sample.values.tolist(), embedder.modality, []
    _logger.info(f"Embedding {pluralize(len(items), MODALITY_NOUNS[modality])} with {name}")
    embedder = embedder.adapt_to_dataset(items)
    list(embedder.embed_items(items[:_WARMUP_ITEM_COUNT], len(items)))
    start_time = time.perf_counter()
    with (
        make_progress_bar("Embedding", len(items), modality) as progress_bar,
        closing(embedder.embed_items(items, len(items))) as stream,
    ):
        for result in stream:
            results.append(result)
            progress_bar.update()
    items_per_second = len(items) / (time.perf_counter() - start_time)
    notices = {
        _name_item(sample, i): x.notices for i, x in enumerate(results) if isinstance(x, ItemResult)
    }
    for line in format_notices(notices, len(items), modality):
        warnings.warn(f"with {name}, {line}", stacklevel=2)
    return results, items_per_second


def _score_features(table: ScoreTable[str], features: dict[str, np.ndarray]) -> None:
    def score_fold(job: tuple[str, Fold]) -> np.ndarray:
        x, fold = features[job[0]], job[1]
        return table.task.score_rows("linear", x[fold[0]], x[fold[1]], fold)

    jobs = list(product(features, table.groups.make_folds(FOLD_COUNT, table.task.strata)))
    for (name, fold), row_scores in zip(jobs, run_jobs(score_fold, jobs), strict=True):
        table.add_fold(name, fold, row_scores)

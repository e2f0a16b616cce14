"""`find_duplicates`, `find_outliers` and `find_label_errors`: the tables of `fx inspect`."""

from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from fx.collection import Metric
from fx.core.parameters import Device
from fx.exceptions import FxError
from fx.model import ModelLike
from fx.quality.findings import Findings
from fx.typing import JsonDict
from fx.workflows.base import Data, TargetLike, resolve_arguments, validate_arguments
from fx.workflows.loading import prepare_collection

Similarity = Annotated[float, Field(gt=0, le=1)]


def find_duplicates(
    X: Data,
    y: TargetLike = None,
    *,
    threshold: Similarity | None = None,
    metric: Metric | None = None,
    model: ModelLike = None,
    device: Device = "auto",
    **options: Any,
) -> pd.DataFrame:
    """Return every member of each `group` of copies, indexed by row position.

    Images and texts are copies if they reach the similarity `threshold`, and other rows if all
    their features are equal. The arguments are those of `inspect_dataset`.
    """
    validate_arguments(find_duplicates, threshold=threshold)
    return _load_findings(X, y, metric, model, device, options, threshold).duplicates


def find_outliers(
    X: Data,
    *,
    metric: Metric | None = None,
    model: ModelLike = None,
    device: Device = "auto",
    **options: Any,
) -> pd.DataFrame:
    """Return the rows that are far from all others, the farthest first, indexed by row position.

    `score` is the `distance` to the nearest rows, in robust standard deviations above the median.
    The arguments are those of `inspect_dataset`.
    """
    return _load_findings(X, None, metric, model, device, options).outliers


def find_label_errors(
    X: Data,
    y: TargetLike = None,
    *,
    metric: Metric | None = None,
    model: ModelLike = None,
    device: Device = "auto",
    **options: Any,
) -> pd.DataFrame:
    """Return the rows whose label may be wrong, the clearest first, indexed by row position.

    Each has its `likely_label`, its neighbors' `votes_for_likely` and `votes_for_given`, and a
    `score`. `y` is the labels or the name of their column; by default the data's own labels. The
    other arguments are those of `inspect_dataset`.
    """
    findings = _load_findings(X, y, metric, model, device, options)
    if findings.labels is None:
        raise FxError(
            "find_label_errors needs classes: pass the labels or the name of their column as y, "
            "with target_kind='classes' if they are numbers that look like a quantity"
        )
    return findings.label_errors


def _load_findings(
    X: Data,
    y: TargetLike,
    metric: Metric | None,
    model: ModelLike,
    device: Device,
    options: JsonDict,
    threshold: float | None = None,
) -> Findings:
    validate_arguments(_load_findings, metric=metric)
    location, read_options = resolve_arguments(
        X, options.get("target") if y is None else y, options
    )
    collection = prepare_collection(location, read_options, model, device)
    return Findings(collection, metric or collection.default_metric, threshold)

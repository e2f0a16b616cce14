"""fx fit"""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import fx
from fx.cli.common import READ_OPTIONS, get_method_options, print_info, run_command
from fx.cli.kmeans import fit_kmeans, format_clusters
from fx.cli.options import find_first_positional
from fx.core.extractor import Extractor
from fx.core.source import Source
from fx.exceptions import FxError
from fx.formatting import format_list, format_suggestion, pluralize
from fx.io.datasets import Split, load_dataset
from fx.io.discovery import Location
from fx.io.options import ReadOptions
from fx.io.outputs import Inputs, OutputTransaction, make_model_output
from fx.model import Model
from fx.preprocessing.column_selection import mark_encoded_columns
from fx.preprocessing.row_groups import assign_group_column
from fx.preprocessing.table_preparation import TablePreparation
from fx.runtime.distributed import run_on_rank_zero
from fx.workflows.base import resolve_group

METHODS = {
    "pca": "PCA",
    "lda": "LDA",
    "lsa": "LSA",
    "sepcor": "SEPCOR",
    "merge": "CorrelationMerger",
    "vif": "VIFSelector",
    "gain": "InformationGainSelector",
    "kmeans": "KMeans",
    "sift": "SIFT",
    "table": "TablePreparation",
}
_DOMINANT_FRACTION = 0.9  # of the variance


def main(arguments: Sequence[str]) -> None:
    # The options depend on the method, so first parse with those of all methods to find it.
    classes = {method: getattr(fx, cls) for method, cls in METHODS.items()}
    options = dict(ChainMap(*map(get_method_options, classes.values())))
    method = find_first_positional("fit", arguments, run_fit, method=options, reading=READ_OPTIONS)
    if method is not None and method.lower() not in METHODS:
        hint = format_suggestion(method, METHODS) or f"; choose from {', '.join(METHODS)}"
        raise FxError(f"there is no method {method!r}{hint}")
    run_command("fit", arguments, run_fit, classes[method.lower()] if method else None)


def run_fit(
    method: str,
    data: str,
    *,
    out: Path,
    split: Split = "train",
    sample_weight: str | None = None,
    preset: Literal["basic", "full"] | None = None,
    group: str | None = None,
    impute: Literal["em", "mean"] = "em",
    overwrite: bool = False,
    read_options: ReadOptions,
    parameters: dict[str, Any],
) -> None:
    """Fit a method and save it. 'fx fit METHOD --help' lists that method's options.

    Args:
        method: pca, lda, lsa, sepcor, merge (correlated columns), vif, gain (information gain),
            kmeans, sift or table (a table's columns as numbers).
        data: A dataset name, a table, an array, a directory or a glob.
        out: The model file, by convention a .safetensors file.
        split: train, test or all, for data with predefined splits.
        sample_weight: The column of sample weights.
        preset: For a table, basic uses numbers and indicators of categories. full, the default of
            the method table, also encodes dates, free text, large categories and missing values.
        group: A column, such as the patient, that is not a feature. A row's target encoding omits
            all rows with its value.
        impute: How pca imputes a table's missing numbers: by expectation-maximization, or with
            the training mean, as the other methods do.
        overwrite: Replace the model file.
    """
    location, read_options, group = resolve_group(Location(data), read_options, group)
    read_options = replace(read_options, sample_weight=sample_weight)
    transaction = OutputTransaction([make_model_output(out)], Inputs(location), overwrite)
    if method.lower() == "table":
        parameters = {"preset": "full"} | parameters
    extractor = getattr(fx, METHODS[method.lower()])(**parameters)
    if isinstance(extractor, fx.SIFT):
        images = load_dataset(location, read_options, modality="images").get_split(split)
        files = images.collect().values.tolist()
        with transaction.stage_writes():
            run_on_rank_zero(lambda: extractor.fit_readable_items(files).save(out))
        summary = f"{pluralize(extractor.n_words, 'word')} from {pluralize(len(files), 'image')}"
        print_info(f"SIFT: learned {summary}\nSaved {out}")
        print_info(f"Embed images with: fx embed IMAGES --model {out} --out FILE")
        return
    if isinstance(extractor, fx.KMeans) and preset != "full":
        model = fit_kmeans(parameters, location, read_options, split)
        with transaction.stage_writes():
            run_on_rank_zero(lambda: model.save(out))
        _print_result(model[-1], out)
        return
    if isinstance(extractor, fx.KMeans):
        extractor.set_params(**{"standardize": True} | parameters)
    dataset = load_dataset(
        location, read_options, as_items=["sounds"], as_text=extractor.reads_text
    )
    if dataset.schema.modality:  # Clips differ in length.
        _, dataset = fx.MFCC(device=extractor.device).transform_dataset(dataset)
    if extractor.needs_labels and dataset.schema.target.name is None:
        raise FxError(f"{method} needs labels: name their column with --target")
    source = assign_group_column(dataset.get_split(split), group).get_local_shard()
    is_full = isinstance(extractor, TablePreparation) or preset == "full"
    fit_model = _fit_all_columns if is_full else Model.fitted
    if not is_full:
        dataset.log_schema()
    allows_em = isinstance(extractor, fx.PCA) and impute == "em" and dataset.schema.is_table
    if allows_em and source.head.values.select_dtypes("number").isna().any(axis=None):
        extractor.missing = "em"
    model = fit_model(extractor, source)
    if allows_em and extractor.missing != "em" and model[0].has_missing_values_:  # in later rows
        model = fit_model(extractor.set_params(missing="em"), source)
    if is_full:
        names = set(model[0].groups_)
        dataset.map_splits(lambda rows: mark_encoded_columns(rows, names)).log_schema()
    with transaction.stage_writes():
        run_on_rank_zero(lambda: model.save(out))
    dataset.log_summary(model)
    _print_result(extractor, out)


def _print_result(extractor: Extractor, out: Path) -> None:
    if isinstance(extractor, fx.KMeans):
        print_info(f"{format_clusters(extractor)}\nSaved {out}")
        print_info(f"List each row's cluster with: fx transform {out} DATA --out FILE")
    else:
        print_info(f"{format_summary(extractor)}\nSaved {out}")


def _fit_all_columns(extractor: Extractor, source: Source) -> Model:
    if not source.schema.is_table:
        raise FxError(f"{source.head.source_name} is not a table of raw columns to encode")
    if isinstance(extractor, TablePreparation):
        return Model.of(extractor).fit(source)
    return Model.fitted(extractor, source, "full")


def format_summary(model: Any) -> str:
    names = model.get_feature_names_out()
    title = f"{type(model).__name__}: {pluralize(len(names), 'feature')}"
    title += f" from {model.n_features_in_:,}"
    title += " by expectation-maximization" * model.imputes_missing_values
    if hasattr(model, "explained_variance_ratio_"):
        ratios = model.explained_variance_ratio_
        details = format_list([f"{ratio:.4f}" for ratio in ratios], 6) + _format_scale_hint(model)
        quantity = "the separation of the classes" if isinstance(model, fx.LDA) else "the variance"
        return f"{title}, with {ratios.sum():.1%} of {quantity}: {details}"
    has_column_names = hasattr(model, "get_support") or isinstance(model, TablePreparation)
    return f"{title}: {format_list(names, 30)}" if has_column_names else title


def _format_scale_hint(model: Any) -> str:
    """Return a hint if one column dominates the variance of an unstandardized PCA."""
    if not isinstance(model, fx.PCA) or model.standardize or model.n_features_in_ < 2:
        return ""
    variance = model.moments_.variance
    fraction, index = (variance / variance.sum()).max(dim=0)
    if not fraction >= _DOMINANT_FRACTION:
        return ""
    names = list(model.schema_.kinds)
    column_name = f"column {names[int(index)]!r}" if names else f"column {int(index)}"
    return (
        f"\nThe {column_name} alone is {float(fraction):.1%} of the variance. "
        "If the columns have different units, fit with --standardize"
    )

"""The shared implementation of fx tsne and fx umap."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from fx.cli.common import print_info
from fx.collection import load_collection, load_features
from fx.exceptions import FxError
from fx.formatting import format_tensorboard_hint
from fx.io.datasets import Split
from fx.io.discovery import Location
from fx.io.options import ReadOptions
from fx.io.outputs import Inputs, OutputTransaction, make_model_output, make_outputs
from fx.io.writers import SUFFIXES
from fx.manifold.tsne import TSNE
from fx.manifold.umap import UMAP
from fx.model import load_model
from fx.reports.cluster_names import score_words, validate_words
from fx.reports.maps import MapReport


def run_manifold(
    data: str,
    *,
    out: Sequence[Path],
    model: Path | None = None,
    save: Path | None = None,
    clusters: NonNegativeInt | None = None,
    words: Sequence[str] = (),
    split: Split = "all",
    logdir: Path | None = None,
    overwrite: bool = False,
    read_options: ReadOptions,
    parameters: dict[str, Any],
    method_class: type[TSNE | UMAP],
) -> None:
    """Draw a map. Images and audio are embedded first, and a table's columns are standardized.

    Args:
        data: A dataset name, a table, an array, texts, or a directory of images or audio.
        out: One or more files: .html, .png or .svg, or .parquet, .csv or .npy for coordinates.
        model: Map this model's features. If it is a saved map, project the data onto it.
        save: Save the map as a model, to project new data onto it later.
        clusters: The number of named clusters, which tables then get as a column. By default it is
            selected; 0 shows none.
        words: Name each cluster by the nearest of these, if an image-text model embedded the data.
        split: train, test or all, for data with predefined splits.
        logdir: Also add the plot to TensorBoard, in this directory.
        overwrite: Replace the outputs.
    """
    location, suffixes = Location(data), (".html", ".png", ".svg", *SUFFIXES)
    inputs = Inputs(location, model)
    outputs = [output for path in out for output in make_outputs(path, suffixes)]
    outputs += [make_model_output(save)] if save else []
    transaction = OutputTransaction(outputs, inputs, overwrite)
    if logdir:
        inputs.check_log_directory(logdir, ["events"], "--logdir")
    method = method_class(random_state=0).set_params(**parameters)
    saved_model = load_model(model, method.device) if model else None
    saved_map = model if saved_model and isinstance(saved_model[-1], TSNE | UMAP) else None
    flags = [*parameters.keys() - {"device"}, *["clusters"] * (clusters is not None)]
    flags += ["words"] * bool(words)
    if saved_map and flags:
        raise FxError(f"--{min(flags).replace('_', '-')} cannot change the saved map {model}")
    if words and clusters == 0:
        raise FxError("--words names clusters, but --clusters is 0")
    if words:
        validate_words(words)
    dataset, steps = load_features(location, read_options, saved_model, method.device)
    collection = load_collection(dataset, steps, split, method.device)
    if saved_map:
        report = MapReport.from_saved_map(collection, saved_map, location.title)
    else:
        word_scores = score_words(collection, words) if words else None
        options = {"n_clusters": clusters, "word_scores": word_scores}
        report = MapReport.from_collection(collection, method, location.title, **options)
    with transaction.stage_writes():
        for path in out:
            report.write_file(path)
        if save:
            report.save_model(save)
    dataset.log_summary(() if model else report.model)
    print_info(f"{report.format_summary()}\nSaved {', '.join(str(o) for o in [*out, save] if o)}")
    if save:
        hint = "share it only with those who may see the data"
        print_info(f"{save} {report.format_disclosure()}: {hint}")
    if logdir:
        report.log_image(logdir)
        print_info(format_tensorboard_hint(logdir))

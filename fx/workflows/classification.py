"""`classify_images`, the function behind `fx classify`."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fx.collection import load_collection
from fx.core.batch import Batch
from fx.core.parameters import Device
from fx.core.schema import Schema, require_same_settings
from fx.core.source import Source
from fx.embedding.image.weights import IMAGE_TEXT_WEIGHTS
from fx.embedding.image_text.embedder import ImageTextEmbedder
from fx.embedding.image_text.labels import DEFAULT_TEMPLATE, list_labels, make_prompts
from fx.embedding.registry import get_recorded_class, restore_embedder
from fx.exceptions import FxError
from fx.formatting import pluralize, truncate_text
from fx.io.datasets import has_features, load_dataset
from fx.io.outputs import Inputs, OutputTransaction, make_outputs
from fx.io.writers import write_frame
from fx.model import Model, ModelLike, resolve_model
from fx.runtime.files import PathLike
from fx.workflows.base import Data, Result, resolve_arguments

_MAX_SUMMARY_LABELS = 30
_MAX_SUMMARY_IMAGES = 20  # A summary lists each image if there are no more than this.


@dataclass(repr=False)
class ImageClassification(Result):
    """The `table` of predicted labels and the `probabilities` of all labels, by row position.

    `accuracy` is measured on the images whose own label is one of the labels, or is None.
    """

    table: pd.DataFrame
    probabilities: pd.DataFrame
    _is_correct: np.ndarray  # for each image that has one of the labels
    _inputs: Inputs

    @property
    def accuracy(self) -> float | None:
        return float(self._is_correct.mean()) if len(self._is_correct) else None

    def format_summary(self) -> str:
        counts = self.table["predicted_label"].value_counts()
        counts = counts.reindex(self.probabilities.columns, fill_value=0)
        top_counts = counts.sort_values(ascending=False, kind="stable")[:_MAX_SUMMARY_LABELS]
        lines = [f"Labeled {pluralize(len(self.table), 'image')}:"]
        lines += [f"{n:>9,}  {truncate_text(label, 70)}" for label, n in top_counts.items()]
        if other_count := counts.sum() - top_counts.sum():
            lines.append(f"{other_count:>9,}  with other labels")
        if len(self.table) <= _MAX_SUMMARY_IMAGES:
            names = self.table.get("path", "row " + self.table["row"].astype(str))
            rows = zip(names, self.table["predicted_label"], self.table["probability"], strict=True)
            lines += [truncate_text(f"{name}: {label} ({p:.0%})", 200) for name, label, p in rows]
        if self.accuracy is not None:
            images_text = pluralize(len(self._is_correct), "image")
            lines.append(f"Accuracy: {self.accuracy:.1%} on {images_text} with one of these labels")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        table_html = self.table.to_html(index=False, max_rows=20)
        return f"<pre>{escape(self.format_summary())}</pre>{table_html}"

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the table as .csv, .tsv or .parquet."""
        with _open_output(path, self._inputs, overwrite).stage_writes():
            write_frame(Path(path), self.table)


def classify_images(
    data: Data,
    labels: Sequence[str],
    *,
    template: str = DEFAULT_TEMPLATE,
    weights: str | None = None,
    model: ModelLike = None,
    device: Device = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> ImageClassification:
    """Label images from class names alone, with CLIP or SigLIP. Nothing is trained.

    Args:
        data: A directory of images, a table with a column of their paths, or their embeddings from
            fx embed with such a model. In Python, also a list of paths, a data frame, an array of
            uint8 images or a result of `embed_dataset`.
        labels: The class names. Every image gets one of them.
        template: The text that describes a class, with {} for its name.
        weights: The model's hub name or directory; by default that of the embeddings, or else
            laion/CLIP-ViT-B-32-laion2B-s34B-b79K.
        model: A saved ImageTextEmbedder, instead of weights. In Python, also the embedder itself.
        device: The device: auto, cpu or cuda.
        out: A .csv, .tsv or .parquet file for each image's label and its probability.
        overwrite: Replace that file.
        options: The options of `fx.read`.
    """
    make_prompts(labels := list_labels(labels), template)  # Validate before the slow steps.
    location, read_options = resolve_arguments(data, options.pop("target", None), options)
    inputs = Inputs(location, model)
    if out is not None:
        _open_output(out, inputs, overwrite)
    is_embedded = isinstance(location.data, Source) or (
        not isinstance(location.data, Batch) and has_features(location, read_options)
    )
    dataset = load_dataset(location, read_options, modality=None if is_embedded else "images")
    embedder = _resolve_embedder(dataset.schema, weights, model, device, location.name)
    if dataset.schema.modality:
        embedder, dataset = embedder.transform_dataset(dataset)
    else:
        require_same_settings(embedder.settings_, dataset.schema, "the labels")
    collection = load_collection(dataset, Model.of(), "all", device)
    probabilities = embedder.score_labels(collection.matrix, labels, template=template)
    predictions = np.array(labels, object)[probabilities.to_numpy().argmax(axis=1)]
    columns = {"predicted_label": predictions, "probability": probabilities.max(axis=1).to_numpy()}
    table = collection.build_table(np.arange(len(predictions)), {}, columns)
    true_labels = collection.identifiers.get(collection.source.schema.target.name or "")
    is_correct = np.empty(0, bool)
    if true_labels is not None:
        is_correct = (predictions == true_labels)[pd.Index(true_labels).isin(labels)]
    result = ImageClassification(table, probabilities, is_correct, inputs)
    if out is not None:
        result.save(out, overwrite=overwrite)
    return result


def _resolve_embedder(
    schema: Schema, weights: str | None, model: ModelLike, device: Device, data_name: str
) -> ImageTextEmbedder:
    """Return the embedder that the arguments name, or else the one that `schema` records."""
    if not schema.modality and get_recorded_class(schema) is not ImageTextEmbedder:
        raise FxError(
            f"{data_name} holds neither images nor their embeddings by CLIP or SigLIP: give the "
            f"images, or the output of fx embed --weights {IMAGE_TEXT_WEIGHTS}"
        )
    if weights is not None and model is not None:
        raise FxError("give weights or model, not both")
    if (steps := resolve_model(model, device)) is None:
        if schema.modality or weights is not None:
            return ImageTextEmbedder(weights or IMAGE_TEXT_WEIGHTS, device=device)
        steps = Model.of(restore_embedder(schema, device))
    if len(steps) != 1 or not isinstance(steps[0], ImageTextEmbedder):
        raise FxError("model should be an ImageTextEmbedder alone")
    return steps[0]


def _open_output(path: PathLike, inputs: Inputs, overwrite: bool) -> OutputTransaction:
    outputs = make_outputs(Path(path), (".csv", ".tsv", ".parquet"))
    return OutputTransaction(outputs, inputs, overwrite)

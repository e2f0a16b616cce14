"""A dataset with its features and per-row metadata, for maps, search and inspection."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from fx.core.batch import Batch
from fx.core.parameters import Device
from fx.core.source import Source
from fx.embedding.base import Embedder
from fx.embedding.registry import create_embedder, get_input_modality, load_input_embedders
from fx.exceptions import FxError
from fx.io.datasets import Dataset, Split, load_dataset
from fx.io.discovery import Location
from fx.io.item_discovery import resolve_images
from fx.io.items import SUFFIXES, FileItems, Items
from fx.io.options import ReadOptions
from fx.io.virtual_paths import is_url
from fx.linear.lsa import LSA
from fx.linear.pca import PCA
from fx.linear.scaling import TableScaler
from fx.model import Model
from fx.neighbors.estimator import Neighbors
from fx.preprocessing.column_selection import mark_encoded_columns
from fx.preprocessing.table_preparation import TablePreparation
from fx.runtime.memory import MAX_CACHE_BYTES

_logger = logging.getLogger("fx")

Metric = Literal["cosine", "euclidean"]

_MAX_SEARCH_FEATURES = 200  # Texts and wider tables are reduced to this before a search.
_MAX_FEATURES = 50  # shown on a map's page
_MAX_CELLS = 10_000_000
_MAX_NAME_WORDS = 4  # A column with a higher mean word count is treated as text.


@dataclass
class Collection:
    """A raw `source` and the fitted `steps` that compute its features."""

    source: Source
    steps: Model
    device: Device = "auto"
    items: Items | None = None  # from which `source` was computed in this process

    def fit_default_steps(
        self, max_features: int | None = _MAX_SEARCH_FEATURES, *, standardize: bool = True
    ) -> "Collection":
        """If there are no steps yet, fit LSA to texts, or prepare and scale a table.

        Steps that only encode or select a table's columns keep their units, so they are scaled too.
        """
        source, device, steps = self.source, self.device, self.steps
        is_final = len(steps) and not _keeps_column_units(steps)
        if is_final or not (len(steps) or source.schema.is_text or source.schema.is_table):
            return self
        max_dim = min(max_features or np.inf, source.row_count or np.inf)
        if source.schema.is_text:
            term_count = LSA(1, device=device).fit(source).n_features_in_
            lsa = LSA(int(min(max_dim, term_count, _MAX_SEARCH_FEATURES)), device=device)
            return replace(self, steps=Model.of(lsa.fit(source)))
        preparation, *selectors = [*steps] or [
            TablePreparation(preset="basic", device="cpu").fit(source)
        ]
        steps = Model.of(preparation, *selectors)
        if not standardize:
            return replace(self, steps=steps)
        features = preparation.transform_source(source, is_training=True)
        features = Model.of(*selectors).transform_source(features)
        scaler = TableScaler(device=device).fit(features)
        if scaler.n_features_in_ <= (max_features or np.inf):
            return replace(self, steps=Model.of(*steps, scaler))
        pca = PCA(int(max_dim), device=device).fit(scaler.transform_source(features))
        return replace(self, steps=Model.of(*steps, scaler, pca))

    @cached_property
    def features(self) -> Source:
        if not len(self.steps):
            return self.source
        output = self.steps.transform_source(self.source)
        arrays = output.map(lambda batch: batch.replace_values(np.asarray(batch.values)))
        return arrays.materialize()

    @cached_property
    def rows(self) -> Batch:
        """The identifiers, labels and row numbers, without values."""
        source = self.source if self.source.in_memory_batch else self.features
        return source.map(lambda batch: batch.replace_values(np.empty((len(batch), 0)))).collect()

    @property
    def row_numbers(self) -> np.ndarray:
        """The row numbers used in messages: line numbers for a text file."""
        return np.asarray(range(len(self.rows)) if self.rows.numbers is None else self.rows.numbers)

    @cached_property
    def identifiers(self) -> dict[str, np.ndarray]:
        """The passthrough columns, with the target first, and any text columns."""
        columns = {name: ids for name, ids in self.rows.ids.items() if not pd.isna(ids).all()}
        if (target := self.source.schema.target.name) in columns:
            columns = {target: columns[target]} | columns
        texts = self.source.schema.get_columns("text")
        return columns | {name: self.source.collect().values[name].to_numpy() for name in texts}

    def get_all_columns(self) -> tuple[dict[str, np.ndarray], int]:
        """Return `identifiers` plus a table's other columns, and the number of omitted columns."""
        head = self.source.head.values
        if not isinstance(head, pd.DataFrame) or self.source.schema.is_text:
            return self.identifiers, 0
        features = self.source.schema.get_columns("feature")
        names = head.columns.drop(features if len(features) > _MAX_FEATURES else [])
        subset = names[: max(_MAX_FEATURES, min(1000, _MAX_CELLS // len(self.rows)))]
        table = self.source.map(lambda batch: batch.replace_values(batch.values[subset])).collect()
        columns = {str(name): values.to_numpy() for name, values in table.values.items()}
        return self.identifiers | columns, len(names) - len(subset)

    def build_table(
        self, indices: np.ndarray, prefix: dict[str, Any], suffix: dict[str, Any] | None = None
    ) -> pd.DataFrame:
        """Return the row numbers and identifiers at `indices`, between `prefix` and `suffix`."""
        prefix, suffix = prefix | {"row": self.row_numbers[indices]}, suffix or {}
        id_columns = {}
        for name, values in self.identifiers.items():
            key = f"{name}_in_table" if name in prefix | suffix else name
            id_columns[key] = pd.array(values[indices], "string")
        return pd.DataFrame(prefix | id_columns | suffix, index=indices)

    @property
    def texts(self) -> np.ndarray | None:
        schema = self.source.schema
        name = schema.provenance.text_column or "".join(schema.get_columns("text"))
        return self.identifiers.get(name)

    @cached_property
    def files(self) -> Sequence[Any] | None:
        """The image file of each row, or None if the data did not come from image files."""
        if isinstance(self.items, FileItems) and self.items.modality == "images":
            return [*map(self.items.get_item, self.rows.ids["path"])]
        return resolve_images(self.source.schema, self.rows)

    def load_thumbnails(self, size: int, indices: Any = slice(None)) -> Any:
        """Return thumbnails of the rows at `indices`, or None if they are not images."""
        from fx.viz.image_utils import downsample_images, load_thumbnails, to_images

        if self.files is not None:
            return load_thumbnails(np.array(self.files, object)[indices].tolist(), size)
        head = self.source.head.values
        if head.ndim <= 2:
            return None
        images = to_images(self.source.collect().values, head.shape[1:])
        return None if images is None else downsample_images(images[indices], size)

    @property
    def default_metric(self) -> Metric:
        """Cosine for unreduced network embeddings and LSA features, otherwise Euclidean."""
        schema = self.source.schema
        embedder_class = (schema.provenance.embedder or {"class": "MFCC"}).get("class")
        is_directional = schema.is_text or embedder_class != "MFCC"
        is_reduced = sum(not isinstance(step, Embedder) for step in self.steps) > schema.is_text
        return "cosine" if is_directional and not is_reduced else "euclidean"

    @cached_property
    def matrix(self) -> np.ndarray:
        X = self.features.collect().values
        X = X.toarray() if hasattr(X, "toarray") else np.asarray(X)
        return X.reshape(len(X), -1)

    def find_neighbors(
        self, k: int, metric: Metric, indices: Any = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and indices of up to `k` neighbors within the subset `indices`."""
        x = self.matrix[indices]
        if len(x) < 2:
            return np.empty((len(x), 0)), np.empty((len(x), 0), int)
        return Neighbors(min(k, len(x) - 1), metric=metric, device=self.device).fit(x).kneighbors()


def load_features(
    location: Location,
    options: ReadOptions,
    model: Model | None,
    device: Device,
    *,
    is_supervised: bool = False,
) -> tuple[Dataset, Model]:
    """Return the data with any items embedded, and the fitted steps that lead to its features.

    With `is_supervised` and a target, the caller encodes a table's dates and texts.
    """
    steps = [] if model is None else list(model)
    if model is None:
        as_text = options.text is not None or None
        dataset = load_dataset(location, options, as_items=SUFFIXES, as_text=as_text)
        is_supervised &= dataset.schema.target.name is not None
        if not is_supervised:
            _check_ignored_text_columns(dataset, options)
    else:
        modality = get_input_modality(model.schema_)
        dataset = load_dataset(location, options, model.schema_, modality=modality)
    if modality := dataset.schema.modality:
        if model is None:
            steps = [create_embedder(modality, {"device": device})]
        else:
            steps = [*load_input_embedders(steps[0], device), *steps]
        steps[0], dataset = steps[0].transform_dataset(dataset)
    (dataset.map_splits(mark_encoded_columns) if is_supervised else dataset).log_schema()
    root = dataset.reader and dataset.reader.table.metadata.get("root")
    if is_url(root) and options.item_root is None:
        _logger.info(f"To read thumbnails from {root}, name it with --item-root")
    return dataset, Model.of(*steps)


def load_collection(dataset: Dataset, steps: Model, split: Split, device: Device) -> Collection:
    """Load a split into memory if it fits, and always if it is expensive to embed again."""
    is_embedded = dataset.items is not None and dataset.schema.provenance.embedder
    source = dataset.get_split(split).materialize(math.inf if is_embedded else MAX_CACHE_BYTES)
    return Collection(source, steps, device, dataset.items)


def _keeps_column_units(steps: Model) -> bool:
    """Return whether `steps` are a `TablePreparation` followed by nothing but selectors."""
    return isinstance(steps[-1], TablePreparation) or steps.get_selected_columns() is not None


def _check_ignored_text_columns(dataset: Dataset, options: ReadOptions) -> None:
    """Raise FxError if a table has an ignored text column and no numeric column."""
    schema = dataset.schema
    if not schema.is_table or schema.get_columns("number", "feature"):
        return
    for name, cells in dataset.train.head.ids.items():
        word_counts = [len(cell.split()) for cell in cells[:200] if cell]
        is_text = sum(word_counts) > _MAX_NAME_WORDS * len(word_counts)
        if is_text and name not in (*options.id, schema.target.name):
            raise FxError(
                f"the column {name!r} holds texts, and no other holds numbers: compare the rows "
                f"by those with --text {name}, or leave them out with --id {name}"
            )

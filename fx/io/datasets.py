"""`load_dataset`, the one function that turns a `DATA` argument into sources of batches."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from fx.core.batch import Batch
from fx.core.schema import (
    ENCODABLE_KINDS,
    Modality,
    Provenance,
    Schema,
    Target,
    infer_target_kind,
    require_same_settings,
)
from fx.core.source import Source
from fx.exceptions import FxError
from fx.formatting import pluralize
from fx.io import arrays, download, idx
from fx.io.archives.discovery import find_archives
from fx.io.batch_outputs import check_batch_outputs
from fx.io.discovery import Location
from fx.io.image_decoding import find_pixel_range
from fx.io.images import infer_image_layout, make_pixel_source
from fx.io.item_discovery import enter_zip, find_text_column, load_items
from fx.io.item_tables import get_column_types
from fx.io.items import ITEM_SUFFIXES, MODALITY_NOUNS, SUFFIXES, Items
from fx.io.options import ReadOptions
from fx.io.splits import Split, make_split_loader
from fx.io.tables.blocks import TableFile
from fx.io.tables.reader import TableReader
from fx.io.tables.table import Table
from fx.runtime.files import PathLike

_logger = logging.getLogger("fx")


@dataclass(frozen=True)
class Dataset:
    """Lazily loaded splits, and the `reader` of a table or the `items` that the rows come from."""

    load_split: Callable[[Split], Source | None]
    reader: TableReader | None = None
    items: Items | None = None

    @cached_property
    def train(self) -> Source:
        return self.get_split("train")

    @cached_property
    def test(self) -> Source | None:
        return self.load_split("test")

    @cached_property
    def schema(self) -> Schema:
        return self.get_split(
            "train" if self.items is None and self.reader is None else "all"
        ).schema

    @property
    def column_types(self) -> Mapping[str, pa.DataType]:
        """The types that the input gives to columns, which batches hold as strings."""
        if self.reader is not None:
            return get_column_types(self.reader.table)
        return {} if self.items is None else self.items.column_types

    def get_split(self, split: Split) -> Source:
        """Return one split, or for `all` both, with a `split` column that distinguishes them."""
        if split not in ("train", "test", "all"):
            raise FxError(f"split should be train, test or all, not {split!r}")
        if (source := self.load_split(split)) is None:
            raise FxError("this data has no test split")
        return source

    def map_splits(self, function: Callable[[Source], Source]) -> "Dataset":
        """Return a dataset whose splits are `function` of these."""
        return replace(self, load_split=cache(lambda s: (x := self.load_split(s)) and function(x)))

    def log_schema(self) -> None:
        """Log which columns are features, and why the others are excluded."""
        for line in self.schema.describe_columns():
            _logger.info(line)

    def log_summary(self, steps: Iterable[object] = ()) -> None:
        """Log what was read, and what the reader and the newly fitted `steps` changed."""
        if self.reader is not None:
            lines = self.reader.format_summary()
        elif self.items is not None and self.schema.provenance.embedder:
            items_text = pluralize(len(self.items), MODALITY_NOUNS[self.items.modality])
            lines = [f"Embedded {items_text} with {self.schema.provenance.embedder_class}"]
        else:
            rows_text = pluralize(self.train.row_count or 0, "row")
            test_text = f", and {self.test.row_count:,} to test on" if self.test else ""
            lines = [f"Read {rows_text} of shape {self.schema.shape}{test_text}"]
        for line in chain(lines, *(getattr(step, "changes_", ()) for step in steps)):
            _logger.info(line)


def read(data: PathLike, *, split: Split = "train", **options: Any) -> Source:
    """Open `data` for any `fit` or `transform`. Large files are streamed, not loaded.

    `data` is what the commands take: "digits", "mnist", a table, an array, a directory or a glob.
    The keywords are their options: `target`, `id`, `categorical`, `image_size` and so on. The
    result's `schema` gives the inferred type of each column.
    """
    as_text = "text" in options or None
    return load_dataset(data, ReadOptions(**options), as_text=as_text).get_split(split)


def load_dataset(
    data: PathLike | Location,
    options: ReadOptions,
    expected_schema: Schema | None = None,
    *,
    modality: Modality | None = None,
    as_items: Collection[Modality] = (),
    as_text: bool | None = False,
) -> Dataset:
    """Open `data`. The values are numbers or table cells, or else items for an embedder.

    Args:
        expected_schema: The input schema of the model that will take the data.
        modality: Read any data as these items; a table lists them. If `expected_schema` records an
            embedder, a file of embeddings is read as it is.
        as_items: The modalities of files to return as items. Other images are decoded to pixels.
        as_text: Whether a table is read as one text column. None infers it from the file.
    """
    location = data if isinstance(data, Location) else Location(data)
    schema = expected_schema or Schema()
    if isinstance(source := location.data, Source):
        if options != ReadOptions() or (modality and not schema.provenance.embedder):
            raise FxError("these rows are already read, so pass their path to read them otherwise")
        return Dataset(lambda split: None if split == "test" else source)
    if schema.provenance.embedder and has_features(location, options):
        column_schema = replace(schema, provenance=Provenance())
        dataset = load_dataset(location, options, None if schema.modality else column_schema)
        if embedder_config := dataset.schema.provenance.embedder:
            require_same_settings(embedder_config, schema, location.name)
        if embedder_config or not schema.modality:
            return dataset
    if modality is not None:
        return _make_item_dataset(load_items(location, options, modality))
    data_format, archives = location.format, None
    if data_format == "archive" or not (as_text or schema.kinds):
        is_text = as_text or schema.is_text
        archives = find_archives(location, options, "texts" if is_text else None)
    if (
        archives
        and data_format == "table"
        and not options.modality
        and _open_embeddings(location, options) is not None
    ):
        archives = None
    if data_format == "archive" and not archives:
        return load_dataset(
            enter_zip(location), options, schema, as_items=as_items, as_text=as_text
        )
    if archives or data_format in ITEM_SUFFIXES or options.modality in SUFFIXES:
        items = archives.list_items() if archives else load_items(location, options, None)
        return _convert_items(items, options, schema, as_items)
    if options.sample_weight and data_format != "table":
        raise FxError(f"{location.name} is not a table, so it has no column of weights")
    if options.transpose and data_format not in ("table", ".npy"):
        raise FxError(f"{location.name} cannot be transposed: only tables and npy files can")
    if data_format == "table":
        as_text = schema.is_text or as_text
        table = Table.from_paths(location.shards, options, schema, as_text=bool(as_text))
        check_batch_outputs(table.files, location.name)
        dataset = _make_table_dataset(table, as_text)
    else:
        dataset = _make_array_dataset(*_read_arrays(location, options, schema), options)
    if dataset.schema.provenance.embedder and "split" in dataset.train.head.ids:
        dataset = replace(dataset, load_split=make_split_loader(dataset.train))
    if options.item_root is None:
        return dataset
    provenance = replace(dataset.schema.provenance, file_root=options.item_root)
    new_schema = replace(dataset.schema, provenance=provenance)
    return dataset.map_splits(lambda source: replace(source, declared_schema=new_schema))


def _convert_items(
    items: Items, options: ReadOptions, schema: Schema, as_items: Collection[Modality]
) -> Dataset:
    """Return `items` as they are if `as_items` allows that, or else as pixels or a text column."""
    if options.transpose:
        raise FxError(f"{items.root} cannot be transposed: only tables and npy files can")
    if items.modality in as_items:
        return _make_item_dataset(items)
    if items.modality == "sounds":
        raise FxError(f"{items.root} holds audio: extract its features with fx embed or fx.MFCC")
    if items.modality == "images":
        return _make_pixel_dataset(items, options, schema)
    items.warn_unknown_files()
    columns = {k: pa.array(v, pa.string()) for k, v in items.columns.items() if k != "fingerprint"}
    file = replace(TableFile.from_arrow(items.root, pa.table(columns)), has_weak_types=True)
    text_options = ReadOptions(text=items.metadata["text"], target_kind=items.target_kind)
    return _make_table_dataset(Table([file], text_options, schema), True)


def has_features(location: Location, options: ReadOptions) -> bool:
    """Return whether the data holds features, rather than items or a table of them.

    Embeddings whose settings are not recorded may be another network's, so items take precedence.
    """
    if location.format != "table":
        return location.format not in (*ITEM_SUFFIXES, "archive")
    if (table := _open_embeddings(location, options)) is None:
        return False
    return "embedder" in table.metadata or not (
        options.modality or find_archives(location, options, None)
    )


def _open_embeddings(location: Location, options: ReadOptions) -> Table | None:
    """Return the first readable shard, if it has a column of embeddings."""
    for shard in location.shards:
        with suppress(FxError):  # A damaged shard is reported when it is read.
            table = Table.from_paths([shard], options, as_text=True)
            return None if {"embedding", "embedding_0"}.isdisjoint(table.names) else table
    return None


def _read_arrays(
    location: Location, options: ReadOptions, schema: Schema
) -> tuple[Batch, Batch | None, Schema | None]:
    """Return the training rows, the test rows and the schema that the file declares."""
    if isinstance(location.data, Batch):
        return location.data, None, None
    if location.path is None:
        return *_load_named_dataset(location.name), None
    paths = location.get_files()
    if location.format == "idx":
        return *idx.read_splits(paths), None
    if len(paths) > 1:
        raise FxError(f"{location.name} holds {len(paths)} arrays: name one, or use Parquet shards")
    if location.format == ".npz":
        return *arrays.read_npz(paths[0], options.target), None
    if location.format == "libsvm":
        batch, schema = arrays.read_libsvm(paths[0], schema)
    else:
        batch, schema = arrays.read_npy(paths[0], options)
    return batch, None, schema


def _load_named_dataset(name: str) -> tuple[Batch, Batch | None]:
    if name != "digits":
        return idx.read_splits(download.fetch_dataset(name))
    from sklearn.datasets import load_digits

    digits = load_digits()
    return Batch((digits.images / 16).astype(np.float32), digits.target, source_name=name), None


def _make_array_dataset(
    train_batch: Batch, test_batch: Batch | None, schema: Schema | None, options: ReadOptions
) -> Dataset:
    schema = schema or Schema(train_batch.values.shape[1:])
    if train_batch.labels is not None and schema.target.name is None:
        kind = options.target_kind or infer_target_kind(train_batch.labels)
        schema = replace(schema, target=Target("label", kind))

    def add_ids(batch: Batch, **columns: str) -> Batch:
        if not (ids := batch.ids) and batch.labels is not None:
            ids = {"label": batch.labels.astype(str).astype(object)}
        constant_ids = {name: np.full(len(batch), cell, object) for name, cell in columns.items()}
        return replace(batch, ids=ids | constant_ids)

    def load_split(split: Split) -> Source | None:
        if split != "all" or test_batch is None:
            batch = test_batch if split == "test" else train_batch
            return None if batch is None else Source.from_batch(add_ids(batch), schema)
        labeled_test = test_batch
        if train_batch.labels is not None and test_batch.labels is None:
            na_value = np.nan if train_batch.labels.dtype.kind in "fiu" else None
            na_labels, ids = np.full(len(test_batch), na_value), np.full(len(test_batch), None)
            labeled_test = replace(test_batch, labels=na_labels, ids={"label": ids})
        batches = [add_ids(train_batch, split="train"), add_ids(labeled_test, split="test")]
        return Source.from_batch(Batch.from_batches(batches), schema)

    return Dataset(cache(load_split))


def _make_item_dataset(items: Items) -> Dataset:
    split_items = cache(items.split_train_test)

    def load_split(split: Split) -> Source | None:
        selected_items = items if split == "all" else split_items()[split == "test"]
        return None if selected_items is None else selected_items.make_source()

    return Dataset(cache(load_split), items=items)


def _make_pixel_dataset(images: Items, options: ReadOptions, schema: Schema) -> Dataset:
    shape = schema.shape or (3, options.image_size, options.image_size)
    layout = infer_image_layout(shape)
    if layout is None or layout[0][0] not in (1, 3):
        raise FxError(
            f"{images.root} holds images, but the model takes rows of shape {shape}. "
            "If it was fitted on embeddings, run fx embed first"
        )
    images.warn_unknown_files()
    pixel_range = schema.dialect.pixel_range if schema.shape else "collection"
    levels = find_pixel_range(images) if pixel_range == "collection" else pixel_range
    return _make_item_dataset(images).map_splits(lambda x: make_pixel_source(x, shape, levels))


def _make_table_dataset(table: Table, as_text: bool | None) -> Dataset:
    schema, is_prose = table.model_schema, table.files[0].is_prose
    if is_prose and as_text is False:
        raise FxError(
            f"{table.source_name} reads as documents, one a line. If it is a table, name its "
            "--separator"
        )
    if as_text or is_prose:
        table.keeps_empty_rows = is_prose
        roles = table.assign_roles([], [find_text_column(table)])
        roles.categorical_kind = "text"
    elif schema.kinds:
        if len(table.match_columns([*schema.optional_kinds])) == len(schema.optional_kinds):
            schema = schema.assign_kinds(schema.optional_kinds)
        numeric_names = schema.get_columns("number", "feature")
        roles = table.assign_roles(numeric_names, schema.get_columns("category", *ENCODABLE_KINDS))
        roles.ignored = table.match_columns(schema.get_columns("identifier"))
    else:
        roles = table.infer_roles()
    reader = TableReader(table, roles)
    source = reader.make_source()
    encoded_kinds = {name: schema.kinds[name] for name in schema.get_columns(*ENCODABLE_KINDS)}
    dialect = replace(source.schema.dialect, date_order=table.options.date_order)
    schema = replace(source.schema.assign_kinds(encoded_kinds), dialect=dialect)
    source = replace(source, declared_schema=schema)
    return Dataset(lambda split: None if split == "test" else source, reader=reader)

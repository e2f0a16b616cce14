"""`find_similar`, the function behind `fx similar`."""

import io
import os
import re
from base64 import b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fx.collection import Collection, Metric, load_collection, load_features
from fx.core.batch import Batch
from fx.core.parameters import Count, Device
from fx.core.schema import Schema, require_same_settings
from fx.core.source import Source
from fx.embedding.base import Embedder
from fx.embedding.image.weights import IMAGE_TEXT_WEIGHTS
from fx.embedding.output import PASSAGE_COLUMNS
from fx.embedding.registry import get_input_modality, get_recorded_class, restore_embedder
from fx.exceptions import FxError
from fx.formatting import format_suggestion, truncate_text
from fx.io.datasets import Split
from fx.io.items import SUFFIXES
from fx.io.outputs import Inputs, OutputTransaction, make_outputs
from fx.io.paths import get_suffix
from fx.io.writers import write_frame
from fx.model import Model, ModelLike, resolve_model
from fx.neighbors.estimator import Neighbors
from fx.runtime.files import PathLike, write_bytes
from fx.workflows.base import Data, Result, resolve_arguments, validate_arguments

type Query = PathLike | int

_IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_MAX_CELL_LENGTH = 70  # characters
_MAX_NOTEBOOK_ROWS = 100
_IMAGE_SIZE = 160  # pixels, on the contact sheet
_MAX_IMAGES = 2000
_TEXT_SEARCH_HINT = f"To search by words, first run fx embed --weights {IMAGE_TEXT_WEIGHTS}"


@dataclass
class _QueryResult:
    """The neighbors of `query`. `query_index` is the row that it identifies, if any."""

    query: str
    query_index: int | None
    rows: np.ndarray
    distances: np.ndarray


@dataclass(repr=False)
class SimilarRows(Result):
    """The `table` of each query's nearest rows by `metric`, indexed by row position."""

    metric: Metric
    _collection: Collection
    _results: list[_QueryResult]
    _inputs: Inputs

    @cached_property
    def table(self) -> pd.DataFrame:
        return self._build_table(self._results)

    def format_summary(self, max_rows: int | None = None) -> str:
        """Return a table for each query, as far as they fit in `max_rows`."""
        lines, k = [], max(1, len(self._results[0].rows))
        for result in self._results[: max_rows and max(1, max_rows // k)]:
            index, row_numbers = result.query_index, self._collection.row_numbers
            row_label = "" if index is None else f"row {row_numbers[index]}"
            suffix = f" ({row_label})" if row_label not in result.query else ""
            lines += ["", f"Nearest to {result.query!r}{suffix}, by {self.metric} distance:"]
            lines += _format_table(self._build_table([result]).iloc[:max_rows, 2:])
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        html = self.table.to_html(index=False, max_rows=_MAX_NOTEBOOK_ROWS)
        if self._collection.files is None or len(self.table) > _MAX_NOTEBOOK_ROWS:
            return html
        image_base64 = b64encode(self._render_contact_sheet("JPEG")).decode()
        return f'<img src="data:image/jpeg;base64,{image_base64}" alt="The nearest images">{html}'

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the table as .csv, .tsv or .parquet, or a contact sheet as .png or .jpg."""
        with _open_output(path, self._inputs, overwrite).stage_writes():
            if image_format := _IMAGE_FORMATS.get(Path(path).suffix.lower()):
                write_bytes(path, self._render_contact_sheet(image_format))
            else:
                write_frame(Path(path), self.table)

    def _build_table(self, results: Sequence[_QueryResult]) -> pd.DataFrame:
        indices = np.concatenate([result.rows for result in results])
        columns = {
            "query": [result.query for result in results for _ in result.rows],
            "rank": [rank for result in results for rank in range(1, len(result.rows) + 1)],
            "distance": np.concatenate([result.distances for result in results]),
        }
        return self._collection.build_table(indices, columns)

    def _render_contact_sheet(self, image_format: str) -> bytes:
        """Return an image grid of each query and its nearest rows."""
        from fx.viz.image_utils import draw_contact_sheet, draw_text_tile, load_thumbnails

        collection = self._collection
        if sum(len(result.rows) for result in self._results) > _MAX_IMAGES:
            raise FxError(f"a contact sheet holds at most {_MAX_IMAGES:,} images: save a table")
        names = collection.identifiers.get("path", [f"row {n}" for n in collection.row_numbers])
        labels = collection.identifiers.get(collection.source.schema.target.name or "")
        grid = []
        for result in self._results:
            if (images := collection.load_thumbnails(_IMAGE_SIZE, result.rows)) is None:
                raise FxError("cannot draw a contact sheet: the rows are not images; save a .csv")
            if result.query_index is not None:
                [image] = collection.load_thumbnails(_IMAGE_SIZE, [result.query_index])
            elif file := _find_file(result.query):
                [image] = load_thumbnails([file], _IMAGE_SIZE)
            else:
                image = draw_text_tile(result.query, _IMAGE_SIZE)
            captions = [
                f"{distance:.3g}  {'' if labels is None else labels[row] or ''}\n{names[row]}"
                for row, distance in zip(result.rows, result.distances, strict=True)
            ]
            grid.append(
                [(image, f"Query\n{result.query[-200:]}"), *zip(images, captions, strict=True)]
            )
        buffer = io.BytesIO()
        draw_contact_sheet(grid, _IMAGE_SIZE).save(buffer, image_format)
        return buffer.getvalue()


def find_similar(
    data: Data,
    query: Query | Sequence[Query],
    k: Count = 10,
    *,
    metric: Metric | None = None,
    model: ModelLike = None,
    split: Split = "all",
    device: Device = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> SimilarRows:
    """Find the nearest rows of each query. The search is exact.

    Args:
        data: An output of fx embed, or other data such as a table or a directory of images. In
            Python, also a data frame, an array or a result of `embed_dataset`.
        query: Images, audio files, texts, identifiers of rows, or their numbers as in 'row 3'.
            Texts find images too, if these were embedded with CLIP or SigLIP.
        k: The number of neighbors per query.
        metric: cosine or euclidean; by default cosine for images and texts.
        model: Compare this fitted model's features of the rows.
        split: train, test or all, for data with predefined splits.
        device: The device: auto, cpu or cuda.
        out: A .csv, .tsv or .parquet file for the table, or a .png or .jpg for a contact sheet.
        overwrite: Replace that file.
        options: The options of `fx.read`.
    """
    validate_arguments(find_similar, k=k, metric=metric)
    terms = list(query) if isinstance(query, Iterable) and not isinstance(query, str) else [query]
    if not terms or not all(isinstance(term, str | os.PathLike | Integral) for term in terms):
        raise FxError(f"query should be texts, paths, identifiers or integers; got {query!r:.40}")
    queries = [f"row {term}" if isinstance(term, Integral) else str(term) for term in terms]
    location, read_options = resolve_arguments(data, options.pop("target", None), options)
    inputs = Inputs(location, model, *filter(os.path.isfile, queries))
    if out is not None:
        _open_output(out, inputs, overwrite)
    dataset, steps = load_features(location, read_options, resolve_model(model, device), device)
    collection = load_collection(dataset, steps, split, device).fit_default_steps()
    metric = metric or collection.default_metric
    report = SimilarRows(metric, collection, _find_matches(collection, queries, k, metric), inputs)
    if out is not None:
        report.save(out, overwrite=overwrite)
    return report


def _find_matches(
    collection: Collection, queries: Sequence[str], k: int, metric: Metric
) -> list[_QueryResult]:
    """Return the exact `k` nearest rows for each query, excluding the query's own row."""
    x, query_rows = collection.matrix, [_find_row(collection, query) for query in queries]
    items = [query for query, row in zip(queries, query_rows, strict=True) if row is None]
    embeddings = iter(_embed_queries(collection, items) if items else ())
    points = np.stack([next(embeddings) if row is None else x[row] for row in query_rows])
    index = Neighbors(min(k + 1, len(x)), metric=metric, recall=1, device="cpu").fit(x)
    matches = zip(queries, query_rows, *index.kneighbors(points), strict=True)
    return [
        _QueryResult(query, row, rows[rows != row][:k], distances[rows != row][:k])
        for query, row, distances, rows in matches
    ]


def _find_row(collection: Collection, query: str) -> int | None:
    """Return the row index whose identifier or number is `query`, or None to embed it."""
    schema = collection.source.schema
    id_columns = {
        name: values
        for name, values in collection.identifiers.items()
        if name not in (schema.target.name, "split") and values is not collection.texts
        if collection.texts is None or name not in PASSAGE_COLUMNS  # A number is no offset.
    }
    for name, values in id_columns.items():
        indices = np.flatnonzero(values == query)
        if len(indices) and (collection.matrix[indices] == collection.matrix[indices[0]]).all():
            return int(indices[0])
        if len(indices) and collection.texts is None:
            raise FxError(
                f"{len(indices):,} rows have the {name} {query!r}: choose one by its number, "
                f"such as 'row {collection.row_numbers[indices[0]]}'"
            )
    # A bare number is ambiguous with a missing identifier or a text query.
    prefix = "row " if id_columns or collection.texts is not None else "(?:row )?"
    if match := re.fullmatch(prefix + r"(\d{1,18})", query):
        indices = np.flatnonzero(collection.row_numbers == int(match[1]))
        if len(indices) != 1:
            minimum, maximum = collection.row_numbers.min(), collection.row_numbers.max()
            raise FxError(f"there is no single row {match[1]} in rows {minimum} to {maximum}")
        return int(indices[0])
    modality = _get_query_modality(schema)
    if modality == "texts" or (modality and _find_file(query)):
        return None
    # A missing image file is a mistake, and not a description.
    is_description = modality == "images" and get_suffix(query) not in SUFFIXES["images"]
    if is_description and hasattr(get_recorded_class(schema), "transform_texts"):
        return None
    known_ids = [item for ids in id_columns.values() for item in ids[:10_000] if item]
    hint = format_suggestion(query, known_ids) or "; a query can also be a row number, as 'row 3'"
    if is_description:
        hint = f"{hint}{'' if hint.endswith('?') else '.'} {_TEXT_SEARCH_HINT}"
    raise FxError(f"{query!r} matches no {'file and no ' * bool(modality)}identifier{hint}")


def _find_file(query: str) -> Path | None:
    path = os.path.expanduser(query)  # noqa: PTH111, since pathlib raises for a text such as "~5 cm"
    return Path(path) if os.path.isfile(path) else None  # noqa: PTH113


def _get_query_modality(schema: Schema) -> str | None:
    return get_input_modality(schema) or ("texts" if schema.is_text else None)


def _embed_queries(collection: Collection, items: list[str]) -> np.ndarray:
    schema, steps = collection.source.schema, collection.steps
    inputs: Any
    if not all(map(str.strip, items)):
        raise FxError("a query is empty")
    if schema.is_text:
        inputs = pd.DataFrame({schema.get_columns("text")[0]: items})
    else:
        embedder = next((step for step in steps if isinstance(step, Embedder)), None)
        embedder = embedder or restore_embedder(schema, collection.device)
        require_same_settings(embedder.settings_, schema, "the query")
        is_text = embedder.modality == "texts"
        inputs = embedder.transform(items) if is_text else _embed_files(embedder, items, steps)
    source = steps.transform_source(Source.from_batch(Batch(inputs), schema))
    features = np.asarray(source.collect().values)
    if schema.is_text and not (has_terms := features.any(axis=1)).all():
        raise FxError(f"no word of {items[has_terms.argmin()]!r} is in the vocabulary")
    return features


def _embed_files(embedder: Any, items: list[str], steps: Model) -> np.ndarray:
    """Embed the files that `items` name, and the other items as descriptions of images."""
    files = [*map(_find_file, items)]
    texts = [item for item, file in zip(items, files, strict=True) if file is None]
    if not texts:
        return embedder.transform(files)
    if any(step is not embedder for step in steps):
        # Texts lie far from all images, so a model that was fitted on images distorts them.
        raise FxError(f"{texts[0]!r} is no file, and a search by words cannot apply a fitted model")
    text_rows = iter(embedder.transform_texts(texts))
    file_rows = iter(embedder.transform([*filter(None, files)]))
    return np.stack([next(file_rows if file else text_rows) for file in files])


def _open_output(path: PathLike, inputs: Inputs, overwrite: bool) -> OutputTransaction:
    suffixes = (".csv", ".tsv", ".parquet", *_IMAGE_FORMATS)
    return OutputTransaction(make_outputs(Path(path), suffixes), inputs, overwrite)


def _format_table(table: pd.DataFrame) -> list[str]:
    table["distance"] = table["distance"].map("{:.4g}".format)
    cells = [[*table.columns], *table.astype(object).fillna("").to_numpy().tolist()]
    texts = [[truncate_text(cell, _MAX_CELL_LENGTH) for cell in line] for line in cells]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in texts]

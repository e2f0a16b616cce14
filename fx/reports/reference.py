"""What a saved map records about its rows, so that a later page can show them as neighbors."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fx.collection import Collection
from fx.core.batch import Batch
from fx.core.schema import Schema
from fx.core.source import Source
from fx.io.metadata import get_provenance
from fx.manifold.base import NeighborEmbedding
from fx.model import Model
from fx.typing import JsonDict

if TYPE_CHECKING:
    from fx.viz.interactive import Reference

MAX_TEXT_LENGTH = 160


def describe_rows(collection: Collection) -> JsonDict:
    """Return the row numbers and one column: the path, the start of the text or an identifier."""
    schema, columns = collection.source.schema, collection.identifiers
    metadata: JsonDict = {"row_numbers": collection.row_numbers.tolist()}
    if collection.texts is not None:
        texts = [text[:MAX_TEXT_LENGTH] for text in _to_strings(collection.texts)]
        return metadata | {"column": f"first {MAX_TEXT_LENGTH} characters", "names": texts}
    names = [name for name in columns if name not in (schema.target.name, "split")]
    if names:
        name = "path" if "path" in names else names[0]
        metadata |= {"column": name, "names": _to_strings(columns[name])}
    return metadata | ({"root": root} if (root := schema.provenance.file_root) else {})


def build_reference(
    method: NeighborEmbedding, metadata: JsonDict, indices: np.ndarray, thumbnail_size: int
) -> "Reference":
    """Return the points of `method`, with captions and images of its rows at `indices`."""
    from fx.viz.interactive import Reference

    numbers, names = metadata.get("row_numbers"), metadata.get("names")
    captions = {}
    for index in indices.tolist():
        caption = f"row {numbers[index]}" if numbers else f"point {index}"
        captions[index] = caption + (f" · {names[index]}" if names and names[index] else "")
    images = None
    if names and "root" in metadata and len(indices):
        paths = np.array(names, object)[indices]
        batch = Batch(np.empty((len(paths), 0)), ids={metadata["column"]: paths})
        source = Source.from_batch(batch, Schema(provenance=get_provenance(metadata)))
        images = Collection(source, Model.of()).load_thumbnails(thumbnail_size)
    return Reference(method.embedding_, method.labels_, captions, images)


def _to_strings(values: np.ndarray) -> list[str]:
    return pd.Series(values, dtype=object).fillna("").map(str).tolist()

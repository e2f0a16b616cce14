"""The job that writes one row for each passage of a text."""

from dataclasses import replace
from itertools import batched

import numpy as np
import pyarrow as pa

from fx.embedding.indexed_job import IndexedJob
from fx.embedding.output import PASSAGE_COLUMNS
from fx.embedding.summary import JobSummary
from fx.embedding.text.embedder import TextEmbedder
from fx.exceptions import FxError
from fx.io.item_columns import escape_column_name
from fx.io.items import Row, TextItems
from fx.runtime.progress import make_progress_bar
from fx.typing import JsonDict

_TEXTS_PER_CALL = 256  # between updates of the progress bar


class PassageJob(IndexedJob):
    """A passage is keyed by its text, so an edit costs only the passages that it changes.

    Texts are assigned to shards before they are split, so each text's passages are in one part.
    """

    items: TextItems

    def _prepare_embedder(self, old_settings: JsonDict | None) -> None:
        super()._prepare_embedder(old_settings)
        if not isinstance(self.embedder, TextEmbedder):
            raise FxError(f"--chunks needs a TextEmbedder, not {type(self.embedder).__name__}")
        self._text_count = len(self.items) + len(self.items.unreadable_files)
        self.items = _split_items(self.items, self.embedder)

    def _process_items(self) -> JobSummary:
        self.metadata["chunks"] = True
        return replace(super()._process_items(), text_count=self._text_count)

    def _find_removed_rows(self) -> list[Row]:
        """Without identifiers, a removed text looks like an edited one, and so keeps no rows."""
        id_names = self.items.id_columns
        has_ids = id_names and all(name in row for row in self._old_rows[:1] for name in id_names)
        return super()._find_removed_rows() if has_ids else []


def _split_items(texts: TextItems, embedder: TextEmbedder) -> TextItems:
    """Return a row for each passage, with its offsets and the other columns of its text."""
    cells, spans = texts.columns[texts.column], []
    with make_progress_bar("Splitting", len(texts), "texts") as progress_bar:
        for batch in batched(cells, _TEXTS_PER_CALL):
            spans += embedder.split_passages(list(batch))
            progress_bar.update(len(batch))
    triples = [(index, *span) for index, text_spans in enumerate(spans) for span in text_spans]
    indices, starts, ends = np.array(triples, int).reshape(-1, 3).T
    row_numbers = np.array(texts.row_numbers, int)[indices]
    positions = dict(zip(PASSAGE_COLUMNS, (row_numbers, starts, ends), strict=True))
    if texts.id_columns:
        del positions["text_row"]
    names = {name: escape_column_name(name, PASSAGE_COLUMNS) for name in texts.columns}
    columns = {names[k]: v[indices] for k, v in texts.columns.items() if k != "fingerprint"}
    del columns[names[texts.column]]
    columns |= {name: values.astype(str).astype(object) for name, values in positions.items()}
    passages = [(cells[index] or "")[start:end] for index, start, end in triples]
    column_types = {names.get(name, name): dtype for name, dtype in texts.column_types.items()}
    return replace(
        texts,
        columns=columns | {names[texts.column]: np.array(passages, object)},
        row_numbers=row_numbers.tolist(),
        column=names[texts.column],
        id_columns=[names[name] for name in texts.id_columns if name != texts.column],
        column_types=column_types | dict.fromkeys(positions, pa.int64()),
    )

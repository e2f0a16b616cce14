"""The fitted columns of a `TablePreparation`, and the parsing of their cells."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fx.core.batch import Batch
from fx.core.layout import Layout, normalize_name
from fx.core.matrix_extractor import MatrixExtractor
from fx.core.schema import ColumnKind, DateOrder, Dialect, Schema
from fx.core.state import Fitted
from fx.io.tables.dataframes import parse_text_columns
from fx.preprocessing import drift
from fx.preprocessing.categories import factorize_strings, find_categories
from fx.preprocessing.column_selection import join_passthrough_columns
from fx.preprocessing.column_stats import SplitColumns
from fx.preprocessing.date_features import DateEncoding, parse_dates
from fx.preprocessing.target_encoding import CategoryEncoder
from fx.preprocessing.text_features import factorize_texts, hash_texts
from fx.runtime.arrays import as_float, get_column_names, to_tensor


@dataclass
class ParsedRows:
    """A batch's cells as numbers, with NaN if missing. A column that was not read is absent."""

    numbers: Tensor  # (rows, numeric columns)
    categories: dict[str, Tensor] = field(default_factory=dict)  # indices, -1 if unseen
    dates: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # UTC and local
    texts: dict[str, tuple[np.ndarray, list[str]]] = field(default_factory=dict)

    def get_cells(self) -> list[Tensor]:
        """Return columns that identify a row, equally in a file and in a data frame."""
        numbers = self.numbers.cpu().float()  # CSV parsers differ in the last digit.
        dates = (utc.round() for utc, _ in self.dates.values())
        texts = (hash_texts(*column) for column in self.texts.values())
        return [*numbers.T, *self.categories.values(), *dates, *texts]


class TableParser(MatrixExtractor):
    """The base class of `TableEncoder`, which turns the parsed cells into features."""

    max_categories: int

    _fills: Tensor
    _range: Tensor  # (2, numeric columns): the lowest and highest values; absent in format 1
    _category_encoder: CategoryEncoder
    _categories = Fitted[dict[str, list[str]]]()  # of every column that is not numeric; may be []
    _spellings = Fitted[dict[str, dict[str, int]]](default={})  # each one's category in training
    _dates = Fitted[dict[str, DateEncoding]](default={})
    _text_names = Fitted[list[str]](default=[])
    _large_names = Fitted[list[str]](default=[])  # categorical, but without indicators
    _unused_names = Fitted[list[str]](default=[])
    _sparse_names = Fitted[list[str]](default=[])  # mostly missing in the training data

    @property
    def fills_(self) -> dict[str, float]:
        """The imputation value of each numeric column."""
        return dict(zip(self._get_numeric_names(), self._fills.tolist(), strict=True))

    @property
    def schema_(self) -> Schema:
        """The input schema, in which columns that later steps drop are identifiers."""
        schema = super().schema_
        kinds: dict[str, ColumnKind] = dict.fromkeys(self._categories, "category")
        kinds |= dict.fromkeys(self._dates, "date")
        kinds |= dict.fromkeys(self._text_names, "free text")
        schema = schema.assign_kinds(kinds)
        optional_kinds = {n: schema.kinds[n] for n in self._get_optional_names() if self._names}
        schema = schema.assign_kinds(dict.fromkeys(self._unused_names, "identifier"))
        return replace(schema, optional_kinds=optional_kinds)

    def impute_frame(self, batch: Batch) -> pd.DataFrame:
        """Return the columns of `batch` unencoded, with only missing numeric values imputed."""
        self._parse_rows(batch, warn=True)
        return self._align_frame(batch).fillna(self.fills_)

    @property
    def _dialect(self) -> Dialect:
        return Schema.from_model_state(self._schema).dialect

    def _get_numeric_names(self) -> list[str]:
        return [name for name in self._get_input_names() if name not in self._categories]

    def _get_optional_names(self) -> list[str]:
        """Return the unused columns by which a target encoding recognizes its training rows."""
        has_large_column = not set(self._large_names) <= set(self._unused_names)
        if not (self._unused_names and has_large_column and self._category_encoder.has_target):
            return []
        encoded_names = {*self._dates, *self._text_names}
        names = self._unused_names
        return [n for n in names if n in encoded_names or self._categories.get(n) != []]

    def _get_skipped_names(self, batch: Batch) -> set[str]:
        """Return the unused columns, except for the optional ones if `batch` has them all."""
        skipped_names = set(self._unused_names)
        if optional_names := self._get_optional_names():
            names = [*(get_column_names(batch.values) or self._get_input_names()), *batch.ids]
            if {*map(normalize_name, optional_names)} <= {*map(normalize_name, names)}:
                return skipped_names - set(optional_names)
        return skipped_names

    def _align_frame(self, batch: Batch) -> pd.DataFrame:
        """Return `batch` as a frame with the fitted column names; skipped columns are NaN."""
        skipped_names = self._get_skipped_names(batch)
        layout, names = self._layout, self._get_input_names()
        encoded_names = {*self._dates, *self._text_names, *filter(self._categories.get, names)}
        batch = join_passthrough_columns(batch, encoded_names - skipped_names)
        if skipped_names and get_column_names(batch.values):
            names = [name for name in names if name not in skipped_names]
            layout = Layout((len(names),), names)
        values = layout.align_columns(batch, type(self).__name__)
        frame = pd.DataFrame(values).set_axis(names, axis=1)
        return frame.reindex(columns=self._get_input_names()) if skipped_names else frame

    def _split_columns(self, batch: Batch, warn: bool = False) -> SplitColumns:
        """Return the numeric columns of `batch`, checked for infinities, and the others."""
        layout, names, other_columns = self._layout, self._get_numeric_names(), {}
        if self._categories or isinstance(batch.values, pd.DataFrame):
            frame = self._align_frame(batch)
            other_columns = {name: frame[name] for name in self._categories}
            frame = frame[names] if other_columns else frame
            frame = parse_text_columns(frame, self._dialect, batch)
            x, layout = to_tensor(frame), Layout((len(names),), names)
        else:
            x = super()._validate_batch(batch, check_finite=False).values
        layout.require_no_infinity(batch.replace_values(x))
        if warn and "_range" in self._buffers and x.numel():
            values, bounds = as_float(x).cpu().numpy(), self._range.cpu().numpy()
            drift.warn_drift(batch, values, bounds, names, self._unused_names, self._sparse_names)
        return x, other_columns

    def _parse_rows(
        self, batch: Batch, warn: bool = False, date_order: DateOrder | None = None
    ) -> ParsedRows:
        """Parse the cells of `batch`. `date_order` overrides the fitted orders."""
        x, columns = self._split_columns(batch, warn)
        rows, skipped_names = ParsedRows(as_float(x)), self._get_skipped_names(batch)
        for name in (name for name in self._get_input_names() if name in columns):
            if name in skipped_names:
                continue
            if name in self._dates:
                order = date_order or self._dates[name]["order"]
                rows.dates[name] = parse_dates(columns[name], order, batch)
            if name in self._text_names:
                rows.texts[name] = factorize_texts(columns[name])
            if self._categories[name]:
                rows.categories[name] = self._find_categories(name, columns[name], batch, warn)
        return rows

    def _find_categories(self, name: str, column: pd.Series, batch: Batch, warn: bool) -> Tensor:
        """Return the category index of each cell of `column`, or -1 if it has none."""
        categories, known_indices = self._categories[name], self._spellings.get(name, {})
        codes, spellings = factorize_strings(column)
        indices = np.array([known_indices.get(spelling, -1) for spelling in spellings], np.int64)
        if (is_new := indices < 0).any():
            new_spellings = [spellings[i] for i in np.flatnonzero(is_new)]
            indices[is_new] = find_categories(new_spellings, categories, self._dialect.na_values)
        if warn and name not in self._unused_names:
            is_complete = len(categories) < self.max_categories
            drift.warn_unseen_categories(batch, name, spellings, indices < 0, is_complete)
        return torch.from_numpy(indices[codes])

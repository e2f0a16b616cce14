"""The features of a fitted `TablePreparation`."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from fx.core.batch import Batch
from fx.core.extractor import Extractor
from fx.core.layout import Layout
from fx.core.schema import ColumnKind, DateOrder
from fx.core.source import Source, as_source
from fx.core.state import Fitted
from fx.exceptions import FxError
from fx.formatting import format_list
from fx.io.tables.cells import NA_CATEGORIES
from fx.preprocessing.categories import (
    MISSING_CATEGORY,
    factorize_strings,
    find_categories,
    normalize_category,
)
from fx.preprocessing.date_features import encode_dates
from fx.preprocessing.feature_names import format_value_label, make_safe_names
from fx.preprocessing.table_parser import ParsedRows, TableParser
from fx.preprocessing.text_features import TextEncoder
from fx.runtime.arrays import as_float
from fx.typing import DataLike

_EXPORTED_KINDS: tuple[ColumnKind, ...] = ("number", "date", "category")


class TableEncoder(TableParser):
    """The base class of `TablePreparation`, which adds the parameters and `fit`."""

    _text_encoder: TextEncoder
    _missing_names = Fitted[list[str]](default=[])  # with an indicator of missing values
    _has_safe_names = Fitted[bool](default=False)

    @property
    def groups_(self) -> list[str]:
        """For each feature, the name of the column that it came from."""
        return [column for column, _ in self._list_features()]

    @property
    def has_basic_features(self) -> bool:
        """Whether all features are numbers and indicators of categories."""
        return not (self._dates or self._text_names or self._large_names or self._missing_names)

    def get_numeric_mask(self) -> Tensor:
        """Return a mask of the features that are numeric columns rather than encodings."""
        return torch.tensor([not suffix for _, suffix in self._list_features()], device="cpu")

    def set_required_columns(self, names: Collection[str] | None) -> None:
        """Read only the columns `names`, since later steps drop the rest. None restores all."""
        used_names = set(self.groups_) if names is None else set(self.groups_) & set(names)
        self._unused_names = [name for name in self._get_input_names() if name not in used_names]

    def transform(self, X: DataLike) -> Any:
        """Return the features of `X`: a tensor on its device if it is a tensor, else an array."""
        if isinstance(X, Source) and X.schema.dialect.date_order:
            return self.transform_source(X).collect().values.to_numpy()
        return super().transform(X)

    def forward(self, x: Tensor) -> Tensor:
        """Impute the NaN values of `x`. Columns that are not numeric require `transform`."""
        if not self._categories.keys().isdisjoint(self.groups_):
            raise FxError("a tensor cannot hold this table's categories: use transform")
        indices = [i for i, n in enumerate(self._get_input_names()) if n not in self._categories]
        return self._encode_rows(
            ParsedRows(as_float(x[:, indices] if self._categories else x)), None
        )

    def transform_source(self, source: Source, *, is_training: bool = False) -> Source:
        """Return `source` as feature frames, whose schema groups the features of each column.

        If `is_training` is true, `source` is the training data, so drift warnings are disabled.
        """
        names, date_order = pd.Index(self.get_feature_names_out()), source.schema.dialect.date_order
        groups = dict(zip(names, self.groups_, strict=True))
        precisions = source.schema.precisions
        schema = replace(
            source.schema.derive_output_schema(len(names)),
            kinds=dict.fromkeys(names, "number"),
            is_inferred=source.schema.is_inferred,
            groups={name: group for name, group in groups.items() if name != group},
            precisions={
                name: precisions[group]
                for name, group in compress(groups.items(), self.get_numeric_mask().tolist())
                if group in precisions
            },
        )

        def transform_batch(batch: Batch) -> Batch:
            features = self.encode_batch(batch, warn=not is_training, date_order=date_order)
            frame = pd.DataFrame(features.cpu().numpy(), columns=names, copy=False)
            return batch.replace_values(frame)

        return source.map(transform_batch, schema)

    def transform_training_source(self, source: Source, next_step: Extractor) -> Source:
        """Transform `source`, with the unencoded categories if `next_step` uses them.

        Categories would not represent a text's terms, and tiny ones would memorize rows.
        """
        skipped_names = {*self._text_names}
        if self._large_names:
            skipped_names.update(compress(self._large_names, self._category_encoder.overfit_mask))
        names = [n for n, c in self._categories.items() if len(c) >= self.max_categories]
        names = [name for name in names if name not in skipped_names]
        na_values = self._dialect.na_values

        def attach_categories(batch: Batch) -> Batch:
            frame, categories = self._align_frame(batch), {}
            for name in names:
                codes, spellings = factorize_strings(frame[name])
                values = [
                    normalize_category(s, na_values, self._categories[name]) for s in spellings
                ]
                categories[name] = np.array(values, object)[codes]
            return replace(batch, categories=categories)

        if names and next_step.reads_categories:
            source = source.map(attach_categories)
        return self.transform_source(source, is_training=True)

    def inverse_transform(self, X: DataLike) -> pd.DataFrame:
        """Reconstruct the table from features. The largest indicator gives the category.

        Dates, texts, large categories and the columns that later steps drop are omitted.
        """
        groups = pd.Series(self.groups_, dtype=object)
        features = Layout((len(groups),)).to_matrix(as_source(X).collect(), type(self).__name__)
        values, columns = features.values.cpu().numpy(), {}
        for name, indices in groups.groupby(groups, sort=False).indices.items():
            block, categories = values[:, indices], np.array(self._categories.get(name, []), object)
            categories[categories == MISSING_CATEGORY] = None
            if name not in self._categories:
                columns[name] = block[:, 0]
            elif len(categories) and name not in self._large_names:
                columns[name] = categories[block[:, : len(categories)].argmax(axis=1)]
        return pd.DataFrame(columns).drop(columns=self._unused_names, errors="ignore")

    def encode_batch(
        self, batch: Batch, *, warn: bool, fill: bool = True, date_order: DateOrder | None = None
    ) -> Tensor:
        """Return the features of `batch`. Without `fill`, missing numbers stay NaN."""
        rows = self._parse_rows(batch, warn, date_order)
        folds = None
        if self._large_names and self._category_encoder.has_target:
            folds = self._category_encoder.find_folds(rows.get_cells(), batch)
        rows.numbers = rows.numbers.to(self.device_)
        return self._encode_rows(rows, folds, fill)

    # Export to ONNX.

    def get_export_error(self) -> str | None:
        names = format_list(self.schema_.get_columns("free text"))
        hint = "fit with texts='drop', or exclude such columns with --id"
        return f"ONNX cannot tokenize the text in {names}; {hint}" if names else None

    def forward_selected_columns(self, x: Tensor) -> Tensor:
        """Encode the required numbers, dates (as Unix time) and category indices, in that order.

        The features of the other columns are 0; later steps drop them.
        """
        names = [self.schema_.get_columns(kind) for kind in _EXPORTED_KINDS]
        if self._names is None:
            names[0] = [n for n in self._get_numeric_names() if n not in self._unused_names]
        indices = {name: i for i, name in enumerate(chain(*names))}
        numbers = (
            F.pad(x, (0, 1))[:, [indices.get(n, len(indices)) for n in self._get_numeric_names()]]
            if names[0]
            else x.new_zeros(x.shape[0], len(self._fills))
        )
        dates = {name: (x[:, indices[name]],) * 2 for name in names[1]}
        categories = {name: x[:, indices[name]] for name in names[2]}
        return self._encode_rows(ParsedRows(numbers, categories, dates), None)

    def generate_sample_rows(self, row_count: int, generator: torch.Generator) -> Tensor:
        is_used = [name not in self._unused_names for name in self._get_numeric_names()]
        number_bounds = self._range if "_range" in self._buffers else self._fills.expand(2, -1)
        date_bounds = [self._dates[name]["range"] for name in self.schema_.get_columns("date")]
        bounds = [*number_bounds.T[is_used].tolist(), *date_bounds]
        low, high = torch.tensor(bounds, dtype=torch.float64).reshape(-1, 2).T
        fractions = torch.rand(row_count, len(low), generator=generator)
        columns = [low.lerp(high, fractions.double()).masked_fill(fractions < 0.1, torch.nan)]
        for name in self.schema_.get_columns("category"):
            count = len(self._categories[name])
            columns.append(torch.randint(-1, count, (row_count, 1), generator=generator).double())
        return torch.cat(columns, dim=1)

    def list_spellings(self, name: str) -> dict[str, int]:
        """Return the category index of the known and the likely spellings in column `name`."""
        categories = self._categories[name]
        words = [*categories, *NA_CATEGORIES]
        variants = (case(w) for case in (str, str.upper, str.title, str.capitalize) for w in words)
        spellings = [*dict.fromkeys([*self._spellings.get(name, ()), *variants, "NaN"])]
        indices = find_categories(spellings, categories, self._dialect.na_values)
        return {s: index for s, index in zip(spellings, indices, strict=True) if index >= 0}

    def forget_training_rows(self) -> None:
        """Give all rows the target encoding of new rows, as an ONNX file does."""
        if self._large_names:
            self._category_encoder.forget_rows()

    # Feature names.

    def _list_features(self) -> list[tuple[str, str]]:
        """Return each feature's column and name suffix, in the order of `_encode_rows`."""
        features = []
        for name in self._get_input_names():
            suffixes = self._get_suffixes(name) if name in self._categories else [""]
            features += [(name, suffix) for suffix in suffixes]
        return features + [(name, "_missing") for name in self._missing_names]

    def _get_suffixes(self, name: str) -> list[str]:
        if name in self._dates:
            return [f"_{part}" for part in self._dates[name]["fills"]]
        if name in self._large_names:
            suffixes = self._category_encoder.suffixes
        else:
            labels = self._categories[name]
            if self._has_safe_names:
                labels = [format_value_label(c, f"category{i}") for i, c in enumerate(labels)]
            suffixes = [f"={label}" for label in labels]
        if name in self._text_names:
            suffixes += self._text_encoder.suffixes[self._text_names.index(name)]
        return suffixes

    def _get_output_names(self, input_features: Sequence[str] | None) -> list[str]:
        names = self._get_input_names(), self._get_input_names(input_features)
        prefixes = dict(zip(*names, strict=True))
        feature_names = [prefixes[name] + suffix for name, suffix in self._list_features()]
        return make_safe_names(feature_names) if self._has_safe_names else feature_names

    # Encoding.

    def _validate_batch(
        self, batch: Batch, layout: Layout | None = None, *, check_finite: bool = True
    ) -> Batch:
        return batch.replace_values(self.encode_batch(batch, warn=True))

    def _compute_features(self, x: Tensor) -> Tensor:
        return x

    def _encode_rows(self, rows: ParsedRows, folds: Tensor | None, fill: bool = True) -> Tensor:
        """Return the features of `rows`. Those of a column that was not read are 0."""
        x = rows.numbers.double() if self._dates else rows.numbers  # for the timestamps
        filled = torch.where(x.isnan(), self._fills.to(x), x) if fill else x
        blocks, start, positions = [], 0, {n: i for i, n in enumerate(self._get_numeric_names())}
        other_names = (p for p in enumerate(self._get_input_names()) if p[1] not in positions)
        for other_count, (index, name) in enumerate(other_names):
            blocks.append(filled[:, start : (start := index - other_count)])
            blocks += self._encode_column(name, rows, folds)
        blocks.append(filled[:, start:])
        for name in self._missing_names:
            if name in positions:
                blocks.append(x[:, positions[name], None].isnan())
            elif name in rows.dates:
                blocks.append(rows.dates[name][0][:, None].isnan())
            elif name in rows.texts:
                codes, texts = rows.texts[name]
                blocks.append(torch.from_numpy(np.array([not t for t in texts])[codes, None]))
            else:
                blocks.append(x.new_zeros(x.shape[0], 1))
        blocks = [block.to(x) for block in blocks if block.shape[1]]
        return torch.cat(blocks, dim=1) if len(blocks) > 1 else blocks[0]

    def _encode_column(self, name: str, rows: ParsedRows, folds: Tensor | None) -> list[Tensor]:
        """Return the blocks of features of a column that is not numeric."""
        blocks = []
        if name in rows.dates:
            blocks.append(encode_dates(*rows.dates[name], self._dates[name]))
        if (indices := rows.categories.get(name)) is not None:
            if name in self._large_names:
                number = self._large_names.index(name)
                blocks.append(self._category_encoder.encode(number, indices, folds))
            else:
                blocks.append(
                    indices[:, None] == torch.arange(len(self._categories[name]), device="cpu")
                )
        if name in rows.texts:
            number = self._text_names.index(name)
            blocks.append(self._text_encoder.encode(number, *rows.texts[name]))
        return blocks or [
            rows.numbers.new_zeros(rows.numbers.shape[0], len(self._get_suffixes(name)))
        ]

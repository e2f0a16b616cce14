"""Conversion of a table with categories, dates, text and missing values to a numeric matrix."""

import json
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from itertools import compress
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from torch import Tensor

from fx.core.batch import Batch
from fx.core.parameters import Count, Device, is_code_reference
from fx.core.schema import ColumnKind, DateOrder
from fx.core.serialization import compute_checksum
from fx.core.source import Source
from fx.core.state import Fitted
from fx.embedding.base import Embedder
from fx.embedding.registry import get_embedder_class
from fx.exceptions import FxError
from fx.formatting import format_list
from fx.io.tables.column_types import SHARED_IDENTIFIER, is_date_name
from fx.linalg.moments import Moments
from fx.preprocessing.categories import (
    find_categories,
    select_categories,
)
from fx.preprocessing.column_selection import (
    classify_columns,
    include_passthrough_columns,
)
from fx.preprocessing.column_stats import summarize_columns
from fx.preprocessing.date_features import (
    fit_date_encoding,
)
from fx.preprocessing.feature_names import make_safe_names
from fx.preprocessing.missing_values import MissingStats
from fx.preprocessing.table_encoder import TableEncoder
from fx.preprocessing.target_encoding import CategoryEncoder, index_rows
from fx.preprocessing.text_features import TextEncoder, create_embedder, factorize_texts
from fx.typing import DataLike, JsonDict

Preset = Literal["auto", "basic", "full"]
_SAMPLE_ROW_COUNT = 100_000  # from which dates and texts are fitted


class TablePreparation(TableEncoder):
    """Turn a table of numbers, categories, dates and free text into numeric features.

    A data frame's columns are typed as in `fx.read`, and identifiers are dropped. Missing numbers
    get the training mean, and categories get indicators. A target encoding never includes a row's
    own target, also when `transform` is given the training rows.

    Args:
        preset: What auto means below. basic drops dates and text, one-hot encodes all categories
            and adds no indicators. full encodes everything. auto is full if there is a target.
        dates: encode gives a timestamp and calendar parts; or drop, or auto.
        texts: For free text: lsa, drop, auto, or the name of a sentence-transformers model. In
            Python, also a `TextEmbedder`.
        large_categories: For a column of over max_categories values: target (with frequencies),
            frequency, one-hot (of the most frequent) or auto.
        missing_values: indicate adds a feature for each column that has any; or fill, or auto.
        max_categories: The largest number of indicators for one categorical column.
        text_components: The number of LSA features for each text column.
        date_order: The order in dates such as 01/02/2024: dmy, mdy or ymd; by default inferred.
            A dict gives the order by column name.
        keep: A data frame's columns that are features, even if they look like identifiers.
        device: Where the features go: cpu or cuda; auto leaves them where the data is.

    Attributes:
        fills_: The imputation value of each numeric column.
        categories_: The categories of each column that is not numeric; none for a date or text.
        groups_: For each feature, the column that it came from.
        has_missing_values_: Whether a numeric training column had missing values.
        changes_: Messages about what fitting encoded, merged or dropped.

    Examples:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"age": [20, None, 40], "town": ["Oslo", "Rome", "Oslo"]})
        >>> fx.TablePreparation().fit_transform(table).tolist()
        [[20.0, 1.0, 0.0], [30.0, 0.0, 1.0], [40.0, 1.0, 0.0]]
        >>> fx.TablePreparation().fit(table, [0, 1, 1]).get_feature_names_out().tolist()
        ['age', 'town=oslo', 'town=rome', 'age_missing']
    """

    _accepts_weights = True

    _embedder_spec = Fitted[JsonDict | None](default=None)
    categories_ = Fitted[dict[str, list[str]]]("The categories of each non-numeric column.")
    has_missing_values_ = Fitted[bool]("Whether training numbers were missing.", default=False)
    changes_ = Fitted[list[str]]("Messages about what fitting changed or dropped.", default=[])

    def __init__(
        self,
        *,
        preset: Preset = "auto",
        dates: Literal["auto", "encode", "drop"] = "auto",
        texts: str | Embedder = "auto",
        large_categories: Literal["auto", "target", "frequency", "one-hot"] = "auto",
        missing_values: Literal["auto", "indicate", "fill"] = "auto",
        max_categories: Count = 50,
        text_components: Count = 30,
        date_order: DateOrder | dict[str, DateOrder] | None = None,
        keep: Sequence[str] = (),
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.preset = preset
        self.dates = dates
        self.texts = texts
        self.large_categories = large_categories
        self.missing_values = missing_values
        self.max_categories = max_categories
        self.text_components = text_components
        self.date_order = date_order
        self.keep = keep
        self.device = device

    def fit(
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn the encodings. A row with a `sample_weight` of 3 counts as three."""
        source = self._make_source(X, y).apply_weights(sample_weight)
        return super().fit(include_passthrough_columns(source, self._get_encodable_kinds(source)))

    def is_identity(self, source: Source) -> bool:
        """Return whether the features of a file are its columns, provided that none is missing."""
        schema, names = source.schema, source.schema.get_columns("number", "feature")
        if not (names and schema.is_inferred) or schema.get_columns("category"):
            return False
        kinds = {*schema.exclusion_reasons.values(), *("date" for n in names if is_date_name(n))}
        is_encoded = not kinds.isdisjoint(self._get_encodable_kinds(source))
        return not is_encoded and make_safe_names(names) == names

    def move_to_device(self, device: Device) -> Self:
        super().move_to_device(device)
        if self._embedder_spec:
            self._text_encoder.get_model(0).move_to_device(device)
        return self

    # Statistics for incremental fits.

    def store_statistics(
        self, fills: Tensor, low: Tensor, high: Tensor, stats: MissingStats | None
    ) -> None:
        """Replace the fill values, ranges and missing-value statistics of the numeric columns."""
        tensors = {f"gap_{name}": tensor for name, tensor in vars(stats).items()} if stats else {}
        tensors |= {"fills": fills, "range": torch.stack([low, high])}
        self._set_buffers(**{name: tensor.to(self.device_) for name, tensor in tensors.items()})

    def keep_missing_values(self) -> None:
        """Leave missing numbers as NaN, for a next step that imputes them."""
        self._set_buffers(fills=torch.full_like(self._fills, torch.nan))

    def get_feature_fills(self) -> Tensor:
        """Return the fill value of each feature, which is 0 for an encoding."""
        mask = self.get_numeric_mask()
        return torch.zeros_like(mask, dtype=torch.float64).masked_scatter(mask, self._fills.cpu())

    def get_range(self, moments: Moments) -> Tensor:
        """Return the minima and maxima of the numeric columns, from `moments` in format 1."""
        fallback = torch.stack([moments.low, moments.high]).cpu()[:, self.get_numeric_mask()]
        return self._range.cpu() if "_range" in self._buffers else fallback

    def get_missing_stats(self, class_count: int) -> MissingStats:
        if "_gap_columns" not in self._buffers:
            return MissingStats.zeros(torch.arange(0, device="cpu"), class_count, len(self.groups_))
        return MissingStats(*(getattr(self, f"_gap_{f.name}").cpu() for f in fields(MissingStats)))

    def hash_encoders(self) -> str:
        """Return a checksum of the learned encodings, which merging cannot combine."""
        date_fills = [d["fills"] for name, d in self._dates.items() if name in self._missing_names]
        tensors = {key: tensor.cpu() for key, tensor in self.state_dict().items() if "." in key}
        return compute_checksum(json.dumps(date_fills), tensors)

    # Fitting.

    def _is_full(self, source: Source) -> bool:
        has_target = source.head.labels is not None
        return self.preset == "full" or (self.preset == "auto" and has_target)

    def _get_encodable_kinds(self, source: Source) -> list[str]:
        """Return the reasons for a column's exclusion that do not apply to this preparation."""
        options = {"date": self.dates, "free text": self.texts}
        if source.head.labels is not None:
            options[SHARED_IDENTIFIER] = self.large_categories
        dropping_values = ["drop", "one-hot", *["auto"] * (not self._is_full(source))]
        return [kind for kind, value in options.items() if value not in dropping_values]

    def _fit(self, source: Source) -> None:
        names, kinds = self._get_input_names(), self._get_encodable_kinds(source)
        columns = classify_columns(source, names, self.keep, kinds, self.max_categories)
        if len(columns.drop_reasons) == len(names):
            raise _make_no_features_error(columns.drop_reasons)
        if columns.dialect is not None:
            self._schema = self._schema | {"dialect": vars(columns.dialect)}
        other_names = (*columns.categories, *columns.encoded, *columns.drop_reasons)
        self._categories, self._has_safe_names = {name: [] for name in other_names}, True
        encoding = self.large_categories
        if encoding == "auto":
            full_encoding: Any = "frequency" if source.head.labels is None else "target"
            encoding = full_encoding if self._is_full(source) else "one-hot"
        elif encoding == "target" and source.head.labels is None:
            raise FxError("large_categories='target' requires a target: pass y, or --target")
        if columns.encoded or (columns.categories and encoding != "one-hot"):
            source = source if source.is_repeatable else source.materialize()
        missing_names, changes = self._fit_columns(source, columns.categories, encoding)
        missing_names += self._fit_dates_and_texts(source, columns.encoded)
        if self.missing_values == "indicate" or (
            self.missing_values == "auto" and self._is_full(source)
        ):
            self._missing_names = [*filter(set(missing_names).__contains__, names)]
        if self._large_names:
            self._fit_large_categories(source, encoding == "target")
        self.set_required_columns(None)
        changes[f"Encoded by {encoding}"] = self._large_names
        changes["Added an indicator of missing values"] = self._missing_names
        changes["Left out"] = _format_reasons(columns.drop_reasons)
        self.changes_ = [f"{title}: {format_list(c)}" for title, c in changes.items() if c]

    def _fit_columns(
        self, source: Source, category_names: list[str], encoding: str
    ) -> tuple[list[str], dict[str, list[str]]]:
        """Fit numbers and categories. Return the columns with missing numbers, and the changes."""
        na_values, names = self._dialect.na_values, self._get_numeric_names()
        stats, counts = summarize_columns(source, self._split_columns, names, category_names)
        means, low, high, observed_fractions = stats
        self.store_statistics(means, low, high, None)
        missing_names = [*compress(names, (observed_fractions < 1 - 1e-12).tolist())]
        self.has_missing_values_ = bool(missing_names)
        self._sparse_names = [*compress(names, (observed_fractions < 0.5).tolist())]
        max_count = self.max_categories if encoding == "one-hot" else None
        categories, changes = select_categories(counts, max_count, na_values)
        self._categories |= categories
        self._large_names = [name for name, c in categories.items() if len(c) > self.max_categories]
        self._spellings = {}
        for name, spellings in counts.items():
            indices = find_categories(spellings, categories[name], na_values)
            self._spellings[name] = {
                s: i for s, i in zip(spellings, indices, strict=True) if i >= 0
            }
        return missing_names, changes

    def _fit_dates_and_texts(self, source: Source, kinds: dict[str, ColumnKind]) -> list[str]:
        """Fit the columns `kinds` to a sample, and return those that have missing values."""
        if not kinds:
            return []

        def select_columns(batch: Batch) -> Batch:
            return replace(batch, values=self._align_frame(batch)[[*kinds]], ids={})

        samples = source.gather_results(
            lambda: source.map(select_columns).sample_rows(_SAMPLE_ROW_COUNT, seed=0)
        )
        sample = Batch.from_batches([batch for batch in samples if len(batch)])
        order, frame = self.date_order or source.schema.dialect.date_order, sample.values
        names = [name for name, kind in kinds.items() if kind == "date"]
        orders = order if isinstance(order, dict) else dict.fromkeys(names, order)
        self._dates = {n: fit_date_encoding(frame[n], orders.get(n), sample) for n in names}
        self._text_names = [name for name in kinds if name not in self._dates]
        if self._text_names:
            embedder = self._get_embedder()
            if embedder is not None:
                parameters = embedder.schema_.provenance.parameters
                self._embedder_spec = {"class": type(embedder).__name__, "parameters": parameters}
            columns = [frame[name] for name in self._text_names]
            encoder = TextEncoder(len(columns), self._embedder_spec)
            self._text_encoder = encoder.fit(columns, embedder, self.text_components)
        missing_names = [name for name, date in self._dates.items() if date["has_missing_values"]]
        return missing_names + [n for n in self._text_names if "" in factorize_texts(frame[n])[1]]

    def _fit_large_categories(self, source: Source, use_target: bool) -> None:
        def index_batch(batch: Batch) -> Batch:
            rows = self._parse_rows(batch)
            indices = [rows.categories[name] for name in self._large_names]
            return index_rows(indices, rows.get_cells(), batch, source.schema.target.group_column)

        def parse_cells(batch: Batch) -> Batch:
            return Batch(pd.DataFrame(np.column_stack(self._parse_rows(batch).get_cells())))

        def gather_rows(function: Callable[[Batch], Batch]) -> Batch:
            shards = source.gather_results(lambda: [*map(function, source)])
            return Batch.from_batches([batch for shard in shards for batch in shard])

        rows = gather_rows(index_batch)
        kind = (
            source.get_target_kind(rows.labels) if use_target and rows.labels is not None else None
        )
        category_counts = [len(self._categories[name]) for name in self._large_names]
        self._category_encoder = CategoryEncoder().fit(
            rows, category_counts, kind, lambda: gather_rows(parse_cells)
        )

    def _get_embedder(self) -> Embedder | None:
        """Return the embedder that `texts` specifies, or None for LSA."""
        if isinstance(self.texts, Embedder):
            if self.texts.modality != "texts":
                raise FxError(f"texts should be a TextEmbedder, not {type(self.texts).__name__}")
            return self.texts
        is_lsa = self.texts in ("auto", "lsa")
        return None if is_lsa else get_embedder_class("TextEmbedder")(self.texts)

    def _build_modules(self) -> None:
        self._modules.clear()
        if self._large_names:
            self._category_encoder = CategoryEncoder()
        if self._text_names:
            self._text_encoder = TextEncoder(len(self._text_names), self._embedder_spec)
        if self._embedder_spec and is_code_reference(self.texts):
            self.texts = create_embedder(self._embedder_spec)

    def _record_input_schema(self, source: Source) -> None:
        if source.schema.is_inferred and not source.head.values.shape[1]:
            raise _make_no_features_error(source.schema.exclusion_reasons)
        super()._record_input_schema(source)

    def _should_use_gpu(self, n_samples: int, n_features: int) -> bool:
        return False  # The transform mostly copies values.

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _format_reasons(reasons: dict[str, str]) -> list[str]:
    return [f"{name} ({reason})" for name, reason in reasons.items()]


def _make_no_features_error(reasons: dict[str, str]) -> FxError:
    return FxError(
        f"the table has no column to use as a feature: {format_list(_format_reasons(reasons))}. "
        "List columns in `keep` to use them as features, or set preset='full' for dates and text"
    )

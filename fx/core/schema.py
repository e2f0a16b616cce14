"""The schema of a data set, and heuristics that infer column and target types."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from fx.exceptions import FxError
from fx.formatting import format_differing_keys, format_list
from fx.runtime.arrays import get_column_names
from fx.typing import JsonDict

ColumnKind = Literal["number", "category", "identifier", "text", "feature", "date", "free text"]
TargetKind = Literal["classes", "quantity"]
Modality = Literal["images", "sounds", "texts"]
DecimalSeparator = Literal[".", ","]
DateOrder = Literal["dmy", "mdy", "ymd"]

ENCODABLE_KINDS: tuple[ColumnKind, ...] = ("date", "free text")
"""Columns that pass through, with this as the reason, unless a `TablePreparation` encodes them."""

CLASS_COUNT_THRESHOLD = 20
"""Up to this many distinct, repeated integers are always classes. More require evidence."""

_ID_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])(id|index|key|no|nr)$|^__index_level)|[a-z](Id|ID)$")
YEAR_VALUES = frozenset(range(1700, 2201))
"""Integers that most likely represent years."""

_MEASURE_NAME_PATTERN = re.compile(
    r"(?i)(^|[\W_])(year|age|day|hour|time|depth|wavelength|nm)s?($|[\W_])"
)
_MIN_UNIQUE_FRACTION = 0.9  # Real identifier columns contain some duplicates.
_MIN_SEQUENCE_LENGTH = 50  # A shorter sequence that starts above 1 is likely years or counts.


@dataclass(frozen=True)
class Dialect:
    """How a file encodes values. A model reads later files with the dialect of its training data.

    Attributes:
        decimals: The decimal separator of each column in which one was detected.
        separator: The field separator of the file in which `decimals` were detected.
        currency_columns: The columns in which a dash means zero.
        na_values: The user-specified strings that denote a missing value.
        ignore_flags: Whether to strip letters after a number.
        first_index: The index of the first column in a libsvm file: 0 or 1.
        pixel_range: The black and white levels of image files with over 8 bits; "collection" if
            there were none.
        date_order: The user-specified order of day, month and year in dates such as 01/02/2024.
    """

    decimals: dict[str, DecimalSeparator] = field(default_factory=dict)
    separator: str | None = None
    currency_columns: list[str] = field(default_factory=list)
    na_values: list[str] | None = None
    ignore_flags: bool = False
    first_index: int | None = None
    pixel_range: list[float] | Literal["collection"] | None = None
    date_order: DateOrder | None = None


@dataclass(frozen=True)
class Target:
    """The label and weight columns. `cased_classes` differ from another only in letter case.

    Rows with an equal value of the identifier `group_column` stay in one fold when cross-fitting.
    """

    name: str | None = None
    kind: TargetKind | None = None
    weight_column: str | None = None
    cased_classes: list[str] = field(default_factory=list)
    group_column: str | None = None


@dataclass(frozen=True)
class Provenance:
    """The items from which rows were computed.

    Attributes:
        embedder: For embeddings, every setting that determined them.
        parameters: The constructor parameters of that embedder.
        file_root: The directory to which the identifier `path` is relative.
        text_column: The identifier column that contains the embedded texts.
    """

    embedder: JsonDict | None = None
    parameters: JsonDict = field(default_factory=dict)
    file_root: str | None = None
    text_column: str | None = None

    @property
    def embedder_class(self) -> str:
        """The embedder's class name, which the settings of ResNet50 omit."""
        return (self.embedder or {}).get("class", "ResNet50Embedder")


@dataclass(frozen=True)
class Schema:
    """The column types and metadata of a data set or of a model's input.

    Attributes:
        shape: The shape of one row of values.
        kinds: The kind of each named column, in order. Learned features share one unit and are
            not standardized. Identifiers pass through and are never features.
        exclusion_reasons: The reason why each identifier is not a feature.
        optional_kinds: The kinds of identifiers that a model reads if the data has them all.
        groups: The table column that each feature encodes, except for numbers that keep their name.
        precisions: The machine epsilon of columns stored at lower precision than the others.
        is_inferred: Whether a reader inferred `kinds` from the cells, and so excluded identifiers.
        data_range: The value of a white pixel, if an autoencoder detected pixel data.
        modality: The type of the rows if they are items for an embedder, such as image paths.
    """

    shape: tuple[int, ...] = ()
    kinds: dict[str, ColumnKind] = field(default_factory=dict)
    exclusion_reasons: dict[str, str] = field(default_factory=dict)
    optional_kinds: dict[str, ColumnKind] = field(default_factory=dict)
    groups: dict[str, str] = field(default_factory=dict)
    precisions: dict[str, float] = field(default_factory=dict)
    is_inferred: bool = False
    data_range: float | None = None
    modality: Modality | None = None
    dialect: Dialect = field(default_factory=Dialect)
    target: Target = field(default_factory=Target)
    provenance: Provenance = field(default_factory=Provenance)

    @classmethod
    def from_values(cls, values: Any) -> "Schema":
        """Infer the schema of an array or a data frame."""
        names = get_column_names(values)
        if names is None:
            return cls(tuple(values.shape[1:]))
        dtypes = dict(zip(names, values.dtypes.tolist(), strict=True))
        kinds: dict[str, ColumnKind] = {
            n: "number" if t.kind in "fiu" else "category" for n, t in dtypes.items()
        }
        narrow_dtypes = {n: t for n, t in dtypes.items() if t.kind == "f" and t.itemsize < 8}
        precisions = {name: float(np.finfo(t.type).eps) for name, t in narrow_dtypes.items()}
        is_mixed = len(set(dtypes.values())) > 1
        return cls((len(names),), kinds, precisions=precisions if is_mixed else {})

    def get_columns(self, *kinds: ColumnKind) -> list[str]:
        """Return the names of the columns of `kinds`, in order."""
        return [name for name, kind in self.kinds.items() if kind in kinds]

    @property
    def is_text(self) -> bool:
        return "text" in self.kinds.values()

    @property
    def is_table(self) -> bool:
        """Whether there are raw columns, which may have missing values or need encoding."""
        has_only_encodable = self.shape == (0,)
        return has_only_encodable or bool(self.get_columns("number", "category", *ENCODABLE_KINDS))

    def assign_kinds(self, kinds: Mapping[str, ColumnKind]) -> "Schema":
        """Return a schema in which the existing columns among `kinds` are features of that kind."""
        kinds = {name: kind for name, kind in kinds.items() if name in self.kinds}
        reasons = {name: r for name, r in self.exclusion_reasons.items() if name not in kinds}
        return replace(self, kinds=self.kinds | kinds, exclusion_reasons=reasons)

    def derive_output_schema(self, n_features: int) -> "Schema":
        """Return the schema of `n_features` features computed from these rows."""
        provenance = Provenance(file_root=self.provenance.file_root)
        return Schema((n_features,), target=self.target, provenance=provenance)

    def to_model_state(self) -> JsonDict:
        """Return the JSON-serializable fields that a model stores in addition to its columns."""
        provenance = replace(self.provenance, file_root=None, text_column=None)
        sections = {"dialect": self.dialect, "target": self.target, "provenance": provenance}
        return {"groups": self.groups} | {k: dict(vars(v)) for k, v in sections.items()}

    @classmethod
    def from_model_state(cls, state: JsonDict) -> "Schema":
        return cls(
            groups=state.get("groups", {}),
            dialect=Dialect(**state.get("dialect", {})),
            target=Target(**state.get("target", {})),
            provenance=Provenance(**state.get("provenance", {})),
        )

    def describe_columns(self) -> list[str]:
        """Return lines of text that summarize how the columns are used."""
        titles: dict[ColumnKind, str] = {
            "number": "numbers",
            "feature": "learned features",
            "category": "categories",
            "date": "dates",
            "free text": "free text",
            "text": "documents",
        }
        lines = []
        for column_kind, title in titles.items():
            if names := self.get_columns(column_kind):
                lines += [f"Used as {title} ({len(names):,}): {format_list(names)}"]
        if self.exclusion_reasons:
            exclusions = [f"{name} ({reason})" for name, reason in self.exclusion_reasons.items()]
            lines += [f"Left out: {format_list(exclusions, 30)}"]
        if self.target.kind:
            kind = "a quantity" if self.target.kind == "quantity" else "classes"
            lines += [f"The target, {self.target.name}, is read as {kind}"]
        return lines


def find_conflicts(settings: JsonDict | None, other_settings: JsonDict | None) -> str:
    """Return the names of the settings that make two sets of embeddings incompatible, if any.

    A `pixel_range` of None means that no image had over 8 bits, and matches any value.
    """
    configs = [{"pixel_range": "image"} | (config or {}) for config in (settings, other_settings)]
    if any(config["pixel_range"] is None for config in configs):
        configs = [config | {"pixel_range": None} for config in configs]
    return format_differing_keys(*configs)


def require_same_settings(settings: JsonDict, schema: Schema, data_name: object) -> None:
    """Raise FxError if `settings` differ from the embedder settings in `schema`."""
    if conflicts := find_conflicts(settings, schema.provenance.embedder):
        raise FxError(f"{data_name} would be embedded with other {conflicts} than the model was")


def infer_target_kind(labels: np.ndarray) -> TargetKind:
    """Infer whether `labels` are classes or a quantity."""
    if labels.dtype.kind not in "fiu":
        return "classes"
    unique_labels, counts = np.unique(labels[np.isfinite(labels)].astype(float), return_counts=True)
    if (unique_labels % 1 != 0).any():
        return "quantity"
    if len(unique_labels) <= CLASS_COUNT_THRESHOLD // 2:
        return "classes"
    range_size, has_repeats = unique_labels[-1] - unique_labels[0] + 1, counts.mean() >= 2
    if len(unique_labels) <= CLASS_COUNT_THRESHOLD or not has_repeats:
        return "classes" if has_repeats else "quantity"
    # Class labels are nearly consecutive from 0 or 1. Count data has a sparse upper tail.
    are_frequent = counts.min() >= max(3, counts.mean() / 4)
    max_gap_count = len(unique_labels) if are_frequent else len(unique_labels) // 100 * 3
    if unique_labels[0] in (0, 1) and range_size - len(unique_labels) <= max_gap_count:
        return "classes"
    # Codes such as postal codes are widely spaced and all frequent. Ages and years are consecutive.
    return "classes" if are_frequent and range_size > 2 * len(unique_labels) else "quantity"


def is_identifier_name(name: str) -> bool:
    return bool(_ID_NAME_PATTERN.search(name))


def is_row_id_column(name: str, values: np.ndarray, row_count: int) -> bool:
    """Return whether a column is a row identifier, judging by its name or sequential values."""
    if not are_distinct_integers(values[:100], 100 if len(values) > 100 else row_count):
        return False  # The first 100 values reject most columns.
    if not are_distinct_integers(values, row_count) or len(np.unique(values)) < len(values):
        return False
    if is_identifier_name(name):
        return True
    if _MEASURE_NAME_PATTERN.search(name) or {values.min(), values.max()} <= YEAR_VALUES:
        return False
    range_size = values.max() - values.min() + 1
    if row_count < _MIN_SEQUENCE_LENGTH:
        return row_count >= 10 and range_size == len(values) and values.min() in (0, 1)
    return bool(range_size <= 2 * len(values))  # Some rows may have been deleted.


def are_distinct_integers(values: np.ndarray, row_count: int) -> bool:
    is_integral = np.isfinite(values).all() and not (values % 1).any()
    return bool(is_integral) and len(np.unique(values)) >= _MIN_UNIQUE_FRACTION * row_count


def infer_data_range(is_uint8: bool, min_value: float, max_value: float) -> float | None:
    """Return the value of a white pixel, or None if the dtype and range rule out pixel data."""
    if min_value >= 0 and max_value <= 1:
        return 1.0
    return 255.0 if is_uint8 else None

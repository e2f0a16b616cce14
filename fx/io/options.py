"""Options for reading data, shared by the Python API and the command line."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fx.core.parameters import Count, get_validators, validate_parameter
from fx.core.schema import DateOrder, DecimalSeparator, Modality, TargetKind
from fx.exceptions import FxError


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading data.

    Args:
        target: The column of labels, or of values to predict; by default one named label.
        target_kind: Whether the target is classes or a quantity; by default inferred.
        sample_weight: A column of frequency weights: how many times each row counts in a fit.
        id: Columns that pass through as text and are never features.
        categorical: Numeric columns to treat as categories.
        keep: Columns to use as features, regardless of their inferred role.
        drop: Columns to exclude.
        text: The column of texts, or their extension in tar or zip files.
        image: The column of images or of their paths, or their extension in tar or zip files.
        audio: The same for sounds.
        item_root: Where the images of an embedding output are, for thumbnails: a directory or URL.
        header: Whether a table's first row names its columns; by default inferred.
        header_rows: The header's row count. Later rows extend blank or duplicate names.
        decimal: A table's decimal separator, . or ,; by default inferred.
        date_order: The order in dates such as 01/02/2024: dmy, mdy or ymd; by default inferred.
        separator: A text file's delimiter: one character, tab, or space for any whitespace.
        encoding: A text file's encoding, such as cp1251 or gbk.
        skip_rows: The number of lines to skip before the table.
        skip_footer: The number of nonempty last rows to skip; by default detected footnotes.
        ignore_flags: Drop the letters after a number, as in 104 p.
        missing: Markers of missing values besides an empty cell, such as NA or -999.
        keep_totals: Read the last row as data even if it looks like totals.
        transpose: Read the file's columns as rows.
        sheet: The sheet of a workbook that has several tables.
        image_size: The side in pixels at which a directory of images is read as numbers.
    """

    target: str | None = None
    target_kind: TargetKind | None = None
    sample_weight: str | None = None
    id: Sequence[str] = ()
    categorical: Sequence[str] = ()
    keep: Sequence[str] = ()
    drop: Sequence[str] = ()
    text: str | None = None
    image: str | None = None
    audio: str | None = None
    item_root: str | None = None
    header: bool | None = None
    header_rows: Annotated[int, Field(ge=0, le=100)] | None = None
    decimal: DecimalSeparator | None = None
    date_order: DateOrder | None = None
    separator: str | None = None
    encoding: str | None = None
    skip_rows: Annotated[int, Field(ge=0)] = 0
    skip_footer: Annotated[int, Field(ge=0)] | None = None
    ignore_flags: bool = False
    missing: Sequence[str] | None = None
    keep_totals: bool = False
    transpose: bool = False
    sheet: str | None = None
    image_size: Count = 32

    def __post_init__(self) -> None:
        for name in ("id", "categorical", "keep", "drop", "missing"):
            if isinstance(value := getattr(self, name), str | int | float):
                object.__setattr__(self, name, [value])
        validators = get_validators(ReadOptions.__init__)
        for name in ("target_kind", "date_order", "header_rows", "skip_rows", "skip_footer"):
            validate_parameter(name, getattr(self, name), validators[name])
        if self.header_rows is not None:
            if self.header not in (None, self.header_rows > 0):
                raise FxError(f"header={self.header} contradicts header_rows={self.header_rows}")
            object.__setattr__(self, "header", self.header_rows > 0)
        if len(self.delimiter or ",") != 1:
            raise FxError(f"separator should be one character, tab or space: {self.separator!r}")
        if sum(map(bool, (self.text, self.image, self.audio))) > 1:
            raise FxError("give only one of --text, --image and --audio")

    @property
    def modality(self) -> Modality | None:
        """The modality that the options `image`, `audio` and `text` imply."""
        return (
            "images" if self.image else "sounds" if self.audio else "texts" if self.text else None
        )

    @property
    def delimiter(self) -> str | None:
        """The separator as a character."""
        return {"tab": "\t", r"\t": "\t", "space": " "}.get(self.separator or "", self.separator)

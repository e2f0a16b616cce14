"""A table in one or more files, and the roles of its columns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fx.core.layout import find_columns, normalize_name
from fx.core.schema import ENCODABLE_KINDS, Schema, find_conflicts, infer_target_kind
from fx.exceptions import FxError
from fx.io.label_variants import find_case_typos, find_case_variants, find_valid_codes
from fx.io.options import ReadOptions
from fx.io.parts import join_parts
from fx.io.tables import cells, column_types
from fx.io.tables.blocks import MAX_ROW_BYTES, Block, RowNumbers, TableFile, make_row_size_error
from fx.io.tables.column_types import ColumnRoles, get_drop_reason, is_numeric, is_vector
from fx.io.tables.formats import open_table_file

SAMPLE_ROWS = 20_000
SAMPLE_CELLS = 2_000_000
_SAMPLE_BYTES = 64 << 20  # reached only by long texts, or by vectors


class Table:
    """Files with the same columns, whose roles are inferred from the first rows.

    The decimal separators and NA markers of `model_schema` also apply to these files.
    """

    def __init__(self, files: list[TableFile], options: ReadOptions, model_schema: Schema) -> None:
        files = join_parts(files)
        for file in files[1:]:
            _require_same_columns(files[0], file)
        _require_same_embedder(files)
        self.files, self.options, self.model_schema = files, options, model_schema
        self.names, self.source_name = files[0].names, str(files[0].path)
        self.na_values = None if options.missing is None else [*map(str, options.missing)]
        self.keeps_empty_rows = False
        entries = [file.metadata for file in files]  # Any shard may have the pixel range.
        self.metadata = max(entries, key=lambda e: bool(e.get("embedder", {}).get("pixel_range")))

    @classmethod
    def from_paths(
        cls,
        paths: Sequence[Path | pd.DataFrame],
        options: ReadOptions | None = None,
        model_schema: Schema | None = None,
        *,
        as_text: bool = False,
    ) -> "Table":
        options, model_schema = options or ReadOptions(), model_schema or Schema()
        na_values = model_schema.dialect.na_values if options.missing is None else options.missing
        ignore_flags = options.ignore_flags or model_schema.dialect.ignore_flags
        options = replace(options, missing=na_values, ignore_flags=ignore_flags)
        files = [open_table_file(path, options, len(paths) == 1, as_text) for path in paths]
        return cls(files, options, model_schema)

    @cached_property
    def sample(self) -> list[pa.Array]:
        """The first rows, by column, independent of how the table is sharded."""
        if not (columns := self.read_sample(self.files)):
            raise FxError(f"{self.source_name} has no rows")
        return columns

    def get_indices(self, names: Sequence[str]) -> list[int]:
        return find_columns(list(names), self.names, self.source_name)

    def match_columns(self, names: Sequence[str]) -> list[int]:
        """Return the indices of those of `names` that the table has."""
        normalized_names = set(map(normalize_name, names))
        return [i for i, name in enumerate(self.names) if normalize_name(name) in normalized_names]

    def get_listed_columns(self, key: str) -> list[int]:
        """Return the indices of the columns that `metadata[key]` lists."""
        return self.get_indices([name for name in self.metadata.get(key, []) if name in self.names])

    def get_feature_names(self, index: int) -> list[str]:
        """Return the name of column `index`, or one name per element for a vector column."""
        column = self.sample[index]
        if not is_vector(column.type):
            return [self.names[index]]
        vector_size = pc.max(pc.list_value_length(column.slice(0, 1))).as_py() or 0
        return [f"{self.names[index]}_{i}" for i in range(vector_size)]

    def infer_roles(self) -> ColumnRoles:
        """Return the role of each column, from the options or else from the first rows."""
        options, names, file = self.options, self.names, self.files[0]
        id_indices = self.get_indices(options.id) + self.get_listed_columns("ids")
        roles = ColumnRoles(passthrough=dict.fromkeys(id_indices, "identifier"))
        roles.passthrough |= dict.fromkeys(self.match_columns(file.index_names), "index")
        if names[0] in ("column1", "Unnamed: 0") and names[1:2] not in ([], ["column2"]):
            roles.passthrough[0] = "row names"  # as pandas and R write them, under an empty name
        fx_columns = range(len(names) - column_types.count_trailing_features(names), len(names))
        if fx_columns and file.has_quoted_header:  # fx's CSV: identifiers, then features
            roles.passthrough |= dict.fromkeys(range(fx_columns.start), "identifier")
        cat_indices = set(self.get_indices(options.categorical))
        keep_indices = cat_indices | set(self.get_indices(options.keep))
        self._set_target_and_weight(roles, keep_indices)
        for i, (name, column) in enumerate(zip(names, self.sample, strict=True)):
            is_excluded = i in roles.passthrough and i not in keep_indices
            if i in (roles.target, roles.weight) or is_excluded:
                continue
            roles.passthrough.pop(i, None)
            is_typed = bool(file.types) and not (file.has_weak_types and cells.is_text(column))
            numbers = None if i in cat_indices else column_types.parse_sample(column, is_typed, 200)
            if is_vector(column.type):
                roles.numeric.append(i)
            elif i not in keep_indices and (reason := get_drop_reason(name, column, numbers, i)):
                roles.passthrough[i] = reason
            else:
                (roles.categorical if numbers is None else roles.numeric).append(i)
        is_encodable = roles.target is not None and {*roles.passthrough.values()} & {
            *ENCODABLE_KINDS
        }
        if not roles.numeric and not roles.categorical and not is_encodable:
            reasons = ", ".join(f"{names[i]} ({reason})" for i, reason in roles.passthrough.items())
            raise FxError(f"{self.source_name} has no column to use as a feature: {reasons}")
        fx_indices = {i for i in fx_columns if not self.sample[i].null_count}
        feature_mask = (i in fx_indices or is_vector(self.sample[i].type) for i in roles.numeric)
        if not roles.categorical and all(feature_mask):
            roles.numeric_kind = "feature"
        return roles

    def assign_roles(self, numeric_names: list[str], category_names: list[str]) -> ColumnRoles:
        """Return the roles that a fitted model expects. All other columns pass through."""
        features = [(name, i) for i in range(len(self.names)) for name in self.get_feature_names(i)]
        names, model_names = [name for name, _ in features], [*numeric_names, *category_names]
        indices = [features[i][1] for i in find_columns(model_names, names, self.source_name)]
        numeric_count = len(numeric_names)
        reasons = dict.fromkeys(sorted({*range(len(self.names))} - {*indices}), "not in the model")
        roles = ColumnRoles(sorted(set(indices[:numeric_count])), indices[numeric_count:], reasons)
        self._set_target_and_weight(roles, set(indices))
        return roles

    def align_block(self, file: TableFile, block: Block) -> tuple[list[pa.Array], RowNumbers]:
        """Return the non-empty rows of `block`, in the order of `names`, and their row numbers."""
        columns = block.columns
        if file.names != self.names:
            columns = [columns[i] for i in find_columns(self.names, file.names, str(file.path))]
        if sum(column.nbytes for column in columns) > MAX_ROW_BYTES:
            text_columns = filter(cells.is_text, columns)
            lengths = sum(pc.binary_length(text).fill_null(0).to_numpy() for text in text_columns)
            if np.max(lengths) > MAX_ROW_BYTES:
                raise make_row_size_error(file.path, block.first_row + int(np.argmax(lengths)))
        keeps_rows = file.types or self.keeps_empty_rows
        row_numbers = block.row_numbers if keeps_rows else block.find_nonempty_rows()
        if len(row_numbers) < len(block.row_numbers):
            columns = [column.take(np.subtract(row_numbers, block.first_row)) for column in columns]
        if self.options.ignore_flags:
            columns = [*map(cells.drop_flags, columns)]
        if na_values := self.na_values:
            columns = [cells.nullify_values(column, na_values) for column in columns]
        return columns, row_numbers

    def read_sample(self, files: Sequence[TableFile]) -> list[pa.Array]:
        row_limit = min(SAMPLE_ROWS, max(SAMPLE_CELLS // len(self.names), 100))
        blocks, row_count, byte_count = [], 0, 0
        for file, block in ((f, block) for f in files for block in f.read_blocks()):
            columns, row_numbers = self.align_block(file, block)
            blocks.append([column[: row_limit - row_count] for column in columns])
            row_count += len(row_numbers)
            byte_count += sum(column.nbytes for column in blocks[-1])
            if row_count >= row_limit or byte_count >= _SAMPLE_BYTES:
                break
        return [_concat_chunks(chunks) for chunks in zip(*blocks, strict=True)] if row_count else []

    def _set_target_and_weight(self, roles: ColumnRoles, feature_indices: set[int]) -> None:
        default_names = [n for n in (self.metadata.get("target"), "label") if n in self.names]
        if self.options.target is not None:
            self._set_target(roles, self.options.target)
        elif default_names:
            index = self.names.index(default_names[0])
            if index not in feature_indices and not cells.is_empty(self.sample[index]):
                self._set_target(roles, default_names[0])
        if self.options.sample_weight is not None:
            [roles.weight] = self.get_indices([self.options.sample_weight])
            roles.passthrough[roles.weight] = "weights"

    def _set_target(self, roles: ColumnRoles, name: str) -> None:
        [roles.target] = self.get_indices([name])
        roles.passthrough[roles.target] = "target"
        column, kind = self.sample[roles.target], self.options.target_kind
        is_typed = bool(self.files[0].types) and not cells.is_text(column)
        if (numbers := column_types.parse_sample(column, is_typed)) is not None and len(numbers):
            if name == self.metadata.get("target"):
                kind = kind or self.metadata.get("target_kind")
            roles.is_target_numeric, roles.target_kind = True, kind or infer_target_kind(numbers)
            return
        if kind == "quantity":
            raise FxError(f"the target {name!r} of {self.source_name} is text, not a quantity")
        labels = cells.cast_to_string(column).drop_null().to_pylist()
        counts = Counter(map(cells.normalize_label, labels))
        variants = self.model_schema.target.cased_classes
        roles.target_kind = "classes"
        roles.na_labels = set(cells.NA_LABELS) - find_valid_codes(counts)
        roles.target_typos = {k: v for k, v in find_case_typos(counts).items() if k not in variants}
        roles.cased_classes = find_case_variants({*variants, *counts} - set(roles.target_typos))


def _concat_chunks(chunks: Sequence[pa.Array]) -> pa.Array:
    """Concatenate the `chunks` of a column, whose type may differ between shards."""
    if len({chunk.type for chunk in chunks}) > 1:
        dtypes = [c.type for c in chunks if not cells.is_empty(c)] or [chunks[0].type]
        dtype = dtypes[0]
        if len(set(dtypes)) > 1 and not is_vector(dtype):
            dtype = pa.float64() if all(map(is_numeric, dtypes)) else pa.string()
        cast = partial(pc.cast, target_type=dtype, safe=False)
        chunks = [pa.nulls(len(c), dtype) if cells.is_empty(c) else cast(c) for c in chunks]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def _require_same_embedder(files: Sequence[TableFile]) -> None:
    configs = {file.path: file.metadata.get("embedder") for file in files}
    paths = {str(config): path for path, config in configs.items()}.values()
    for first_path, other_path in combinations(paths, 2):
        if conflicts := find_conflicts(configs[first_path], configs[other_path]):
            message = f"{other_path} and {first_path} were not embedded alike"
            raise FxError(f"{message}: they differ in {conflicts}")


def _require_same_columns(first: TableFile, other: TableFile) -> None:
    indices = find_columns(first.names, other.names, str(other.path))
    if len(other.names) > len(first.names):
        extra_name = next(name for i, name in enumerate(other.names) if i not in indices)
        raise FxError(f"{other.path} has a column {extra_name!r}, which {first.path} lacks")
    for name, dtype, i in zip(first.names, first.types or (), indices, strict=False):
        actual = other.types[i] if other.types else dtype
        kinds = {(is_numeric(t), is_vector(t), getattr(t, "list_size", 0)) for t in (actual, dtype)}
        if len(kinds) > 1 and pa.null() not in (actual, dtype):
            raise FxError(f"column {name!r} is {actual} in {other.path}, {dtype} in {first.path}")

"""Reading a table as a source of data frames, with its schema and a summary of what was read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, groupby

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fx.core.batch import Batch
from fx.core.layout import normalize_name
from fx.core.schema import ENCODABLE_KINDS, ColumnKind, DecimalSeparator, Dialect, Schema, Target
from fx.core.source import Source
from fx.exceptions import FxError
from fx.formatting import format_list, pluralize
from fx.io.metadata import get_provenance
from fx.io.tables import cells
from fx.io.tables.blocks import Block, Partition, TableFile
from fx.io.tables.cells import DecimalResolver, has_currency, is_empty
from fx.io.tables.column_types import ColumnRoles, get_drop_reason, is_numeric, is_vector
from fx.io.tables.table import Table
from fx.runtime.arrays import cast_to_int_if_exact
from fx.runtime.distributed import gather_results
from fx.runtime.memory import get_chunk_size
from fx.runtime.parallel import get_worker_count, parallel_map

type Decimals = dict[str, DecimalSeparator]
_MAX_THREAD_COUNT = 4  # More threads would wait for the single tokenizer thread.
_MAX_HEADER_ROW = 10
_STRING_DTYPE = pd.StringDtype("pyarrow", na_value=np.nan)
_EVENT_TITLES = {
    "missing": "Imputed missing values",
    "dashes": "Read dashes in currency columns as zero",
    "typos": "Merged letter case typos in the target",
}


class TableReader:
    """A table reader. It omits fx's internal columns unless `include_internal` is true."""

    def __init__(self, table: Table, roles: ColumnRoles, include_internal: bool = False) -> None:
        self.table, self.roles = table, roles
        ignored_indices = [] if include_internal else table.get_listed_columns("bookkeeping")
        # Ignore empty unnamed columns, from a sheet's margin or a trailing separator.
        unnamed_indices = (i for i in roles.passthrough if table.names[i] == f"column{i + 1}")
        ignored_indices += roles.ignored + [i for i in unnamed_indices if is_empty(table.sample[i])]
        self.id_indices = sorted(roles.passthrough.keys() - ({*ignored_indices} - {roles.target}))
        self.features = {i: table.get_feature_names(i) for i in roles.numeric + roles.categorical}
        names = chain(*self.features.values(), (table.names[i] for i in self.id_indices))
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            message = f"{table.source_name} has more than one column named {duplicates[0]!r}"
            hint = ". If its header has two rows, pass --header-rows 2"
            raise FxError(message if table.files[0].types else message + hint)
        numeric_names = [name for index in roles.numeric for name in self.features[index]]
        self.numeric_names = pd.Index(numeric_names, dtype=object)  # fastest to compare per batch
        forced_indices = table.match_columns(table.options.categorical) + [
            i
            for i in table.match_columns(table.options.keep)
            if i in roles.categorical  # Dates and free text stay encodable.
            and get_drop_reason(table.names[i], table.sample[i], None, i) not in ENCODABLE_KINDS
        ]
        self.forced_indices = set(forced_indices if roles.categorical_kind == "category" else ())
        model_indices = set(table.match_columns(table.model_schema.dialect.currency_columns))
        indices = (i for i in roles.numeric if i in model_indices or has_currency(table.sample[i]))
        self.currency_names = dict.fromkeys(table.names[i] for i in indices)
        first_file, *other_files = table.files
        resolver = self._make_resolver(first_file, {})
        # The decimal separators are stored only if they may differ from the default.
        is_default = not (first_file.has_commas or resolver.override)
        has_decimals = not first_file.types and not (resolver.is_point_safe and is_default)
        decimal_names = table.names if other_files else self.numeric_names
        self.decimals = resolver.get_separators(decimal_names if has_decimals else ())
        self.resolvers = {f.path: self._make_resolver(f, self.decimals) for f in other_files}
        self.resolvers[first_file.path] = resolver
        # Keyed by block, so that a second pass does not count rows twice.
        self.block_counts: dict[tuple[str, int], Counter[tuple[str, str]]] = {}

    def make_source(self) -> Source:
        """Return a source of feature frames: numbers with NaN if missing, categories as strings.

        A column that options made categorical has the dtype category, which exempts it from
        inference if the frame is used without its schema.
        """
        files = self.table.files
        # One thread tokenizes while the workers parse numbers. Query the core count now, because a
        # fit limits its thread to one core while it reads.
        max_workers = min(get_worker_count(), _MAX_THREAD_COUNT) - 1

        def read_batches(file: TableFile, part: Partition) -> Iterator[Batch]:
            def convert_block(block: Block) -> Batch:
                return BlockParser(self, file, block).make_batch()

            worker_count = 0 if file.types else max_workers
            return parallel_map(convert_block, file.read_blocks(part), worker_count=worker_count)

        partitions = [partial(read_batches, f, p) for f in files for p in self._get_partitions(f)]
        row_counts = [file.row_count for file in files if file.row_count is not None]
        row_count = sum(row_counts) if len(row_counts) == len(files) else None
        return Source(partitions, row_count, declared_schema=self._build_schema())

    def format_summary(self) -> list[str]:
        """Return lines on what all processes have read, dropped, merged or imputed so far."""
        rank_counts = gather_results(lambda: self.block_counts)
        block_counts = {key: counts for by_block in rank_counts for key, counts in by_block.items()}
        totals, files = sum(block_counts.values(), Counter()), self.table.files
        location = files[0].path if len(files) == 1 else pluralize(len(files), "file")
        rows_text = pluralize(totals["rows", ""], "row")
        lines = [f"Read {rows_text} of {location}{files[0].header_summary}"]
        if totals["empty", ""]:
            lines.append(f"Dropped {pluralize(totals['empty', ''], 'empty row')}")
        for kind, title in _EVENT_TITLES.items():
            if details := [f"{name} ({n:,})" for (k, name), n in totals.items() if k == kind]:
                lines.append(f"{title}: {format_list(details)}")
        return lines

    def _get_partitions(self, file: TableFile) -> Sequence[Partition]:
        """Return partitions whose blocks have parsed numbers, if one decimal separator applies."""
        is_plain = file.names == self.table.names and not self.table.na_values
        if file.read_typed and is_plain:
            resolver, names = self.resolvers[file.path], self.numeric_names
            decimals = {"." if resolver.is_point_safe else resolver.get_separator(n) for n in names}
            if len(decimals) == 1 and (decimal := decimals.pop()):
                return [partial(file.read_typed, self.roles.numeric, decimal)]
        return file.partitions

    def _make_resolver(self, file: TableFile, first_decimals: Decimals) -> DecimalResolver:
        """Return a resolver with priors from the model and the first file, if separated alike."""
        table, dialect, priors = self.table, self.table.model_schema.dialect, {}
        if file.separator == dialect.separator and dialect.decimals:
            names = {normalize_name(name): name for name in table.names}
            priors = {names.get(normalize_name(n), n): d for n, d in dialect.decimals.items()}
        if file.separator == table.files[0].separator:
            priors |= first_decimals

        def get_sample() -> dict[str, pa.Array]:
            columns = table.sample if len(table.files) == 1 else table.read_sample([file])
            return dict(zip(table.names, columns, strict=False))

        # If the model saw decimal commas, a point in a TSV may be a thousands separator.
        is_ambiguous = "," in dialect.decimals.values() and file.separator not in (",", None)
        has_semicolons = file.separator == ";" or is_ambiguous
        override = table.options.decimal or ("." if file.types else None)
        return DecimalResolver(get_sample, file.has_commas, has_semicolons, override, priors)

    def _build_schema(self) -> Schema:
        table, roles, names = self.table, self.roles, self.table.names
        samples = {i: table.sample[i] for i in roles.numeric}
        kinds: dict[str, ColumnKind] = {}
        for i in sorted([*self.features, *self.id_indices]):
            kind = roles.numeric_kind if i in samples else roles.categorical_kind
            kind = kind if i in self.features else "identifier"
            kinds |= dict.fromkeys(self.features.get(i, [names[i]]), kind)
        types = {i: c.type.value_type if is_vector(c.type) else c.type for i, c in samples.items()}
        is_mixed = len(set(types.values())) > 1
        float32_names = (n for i, t in types.items() if t == "float" for n in self.features[i])
        dialect = Dialect(
            decimals={names[i]: d for i in samples if (d := self.decimals.get(names[i]))},
            separator=table.files[0].separator,
            currency_columns=list(self.currency_names),
            na_values=table.na_values,
            ignore_flags=table.options.ignore_flags,
        )
        target, weights = (None if i is None else names[i] for i in (roles.target, roles.weight))
        return Schema(
            shape=(sum(map(len, self.features.values())),),
            kinds=kinds,
            exclusion_reasons={names[i]: roles.passthrough[i] for i in self.id_indices},
            precisions=dict.fromkeys(float32_names if is_mixed else (), float(np.finfo("f4").eps)),
            is_inferred=True,
            dialect=dialect,
            target=Target(target, roles.target_kind, weights, roles.cased_classes),
            provenance=get_provenance(table.metadata),
        )


class BlockParser:
    """A converter of one block to a batch. Errors name the file, the row and the column."""

    def __init__(self, reader: TableReader, file: TableFile, block: Block) -> None:
        self.reader, self.roles, self.names = reader, reader.roles, reader.table.names
        self.file, self.resolver = file, reader.resolvers[file.path]
        self.block_key = (str(file.path), block.first_row)
        self.columns, self.row_numbers = reader.table.align_block(file, block)
        empty_count = len(block.row_numbers) - len(self.row_numbers)
        self.matrix = None if empty_count else block.matrix
        self.counts = Counter({("rows", ""): len(self.row_numbers), ("empty", ""): empty_count})

    def make_batch(self) -> Batch:
        roles, features, frame = self.roles, self.reader.features, self._build_numeric_frame()
        if roles.categorical:
            columns = {}
            for i in roles.categorical:
                strings = pd.array(self._get_strings(i), _STRING_DTYPE)
                is_forced = i in self.reader.forced_indices
                columns[self.names[i]] = pd.Categorical(strings) if is_forced else strings
            frame = pd.concat([frame, pd.DataFrame(columns, copy=False)], axis=1)
            if list(features) != sorted(features):
                frame = frame[[name for i in sorted(features) for name in features[i]]]
        ids = {self.names[i]: np.asarray(self._get_strings(i)) for i in self.reader.id_indices}
        index = roles.weight
        weights = None if index is None else self._parse_column(index)[0].astype(float)
        labels = None if roles.target is None else self._parse_labels(roles.target)
        self.reader.block_counts[self.block_key] = self.counts
        return Batch(frame, labels, ids, str(self.file.path), self.row_numbers, weights)

    def _build_numeric_frame(self) -> pd.DataFrame:
        indices, names = self.roles.numeric, self.reader.numeric_names
        if not indices:
            return pd.DataFrame(index=range(len(self.row_numbers)))
        if not (matrices := self._parse_plain_columns(indices)):
            arrays = [self._parse_column(i, len(self.reader.features[i])) for i in indices]
            # Keep float32 columns next to float64 ones, so that their precision is not overstated.
            runs = [list(run) for _, run in groupby(arrays, lambda a: a.dtype == np.float32)]
            if np.result_type(*{array.dtype for array in arrays}) == np.float32:
                runs = [arrays]
            matrices = [run[0] if len(run) == 1 else np.concatenate(run) for run in runs]
        may_have_nan = self.roles.numeric_kind == "number"
        if may_have_nan and any(m.size and np.isnan(m.min()) for m in matrices):
            for name, is_missing in zip(names, chain(*map(np.isnan, matrices)), strict=True):
                if na_count := int(np.count_nonzero(is_missing)):
                    self.counts["missing", name] = na_count
        if len(matrices) == 1:
            return pd.DataFrame(matrices[0].T, columns=names, copy=False)
        frames = (pd.DataFrame(matrix.T, copy=False) for matrix in matrices)
        return pd.concat(frames, axis=1).set_axis(names, axis=1)

    def _parse_plain_columns(self, indices: list[int]) -> list[np.ndarray]:
        """Return one float64 matrix of shape (columns, rows), or none unless all cells are plain.

        Chunks of columns are converted in parallel, directly into the result.
        """
        if self.matrix is not None:
            return [np.ascontiguousarray(self.matrix)]
        columns = [self.columns[index] for index in indices]
        is_parsed = all(column.type == pa.float64() for column in columns)
        if self.file.types and not is_parsed:
            return []
        is_safe = is_parsed or self.resolver.is_point_safe
        decimals = ["." if is_safe else self._get_decimal(i) for i in indices]
        matrix = np.empty((len(indices), len(self.row_numbers)))
        chunk_size = get_chunk_size(matrix.shape[1], reused=True)

        def convert_chunk(chunk: slice) -> bool:
            if is_parsed:
                numbers = pa.chunked_array(columns[chunk])
            elif (numbers := cells.parse_plain_numbers(columns[chunk], decimals[chunk])) is None:
                return False
            matrix[chunk] = numbers.to_numpy().reshape(matrix[chunk].shape)
            return True

        chunks = (slice(start, start + chunk_size) for start in range(0, len(indices), chunk_size))
        n_jobs = get_worker_count()
        statuses = parallel_map(convert_chunk, chunks, enabled=n_jobs > 1, worker_count=n_jobs)
        return [self._mask_sentinels(matrix)] if all(statuses) else []

    def _parse_column(self, index: int, vector_size: int = 1) -> np.ndarray:
        """Return column `index` with shape (`vector_size`, rows), and NaN for missing values."""
        column, name = self._validate_column(index), self.names[index]
        if is_vector(column.type):
            is_invalid = pc.not_equal(pc.list_value_length(column), vector_size).fill_null(True)
            if (row := is_invalid.index(True).as_py()) >= 0:
                raise self._make_error(row, index, f" does not hold {vector_size} numbers")
            return column.flatten().to_numpy(zero_copy_only=False).reshape(-1, vector_size).T
        if pa.types.is_decimal(column.type) or pa.types.is_boolean(column.type):
            column = pc.cast(column, pa.float64())
        if is_numeric(column.type):
            return column.to_numpy(zero_copy_only=False)[None]
        strings = cells.cast_to_string(column)
        if name in self.reader.currency_names or has_currency(strings):
            strings, self.counts["dashes", name] = cells.replace_dashes(strings)
        numbers, is_invalid = cells.parse_numbers(strings, self._get_decimal(index))
        if is_invalid is None:
            return self._mask_sentinels(numbers.to_numpy(zero_copy_only=False)[None])
        row = is_invalid.index(True).as_py()
        cell, hint = strings[row : row + 1], "Correct it, or name it in --missing"
        if cells.drop_flags(cell) != cell:
            hint = "Pass --ignore-flags to drop the letters after numbers"
        if self.row_numbers[row] <= _MAX_HEADER_ROW and not self.file.types:
            hint += ". If the row is part of the header, pass --header-rows"
        hint += ". Or name the column in --categorical, --id or --drop"
        raise self._make_error(row, index, f": {column[row].as_py()!r} is not a number. {hint}")

    def _parse_labels(self, index: int) -> np.ndarray:
        """Return numeric labels with NaN if missing, or trimmed strings with None if missing."""
        if self.roles.is_target_numeric:
            return cast_to_int_if_exact(self._parse_column(index)[0])
        codes, uniques = pd.factorize(np.asarray(self._get_strings(index)))
        labels, typos = [*map(cells.normalize_label, uniques)], self.roles.target_typos
        for code, label in enumerate(labels):
            if label in typos:
                self.counts["typos", f"{label} to {typos[label]}"] += int((codes == code).sum())
        na_values = self.roles.na_labels if self.reader.table.na_values is None else ("",)
        classes = [None if label in na_values else typos.get(label, label) for label in labels]
        return np.array([*classes, None], object)[codes]  # A missing value has the code -1.

    def _mask_sentinels(self, numbers: np.ndarray) -> np.ndarray:
        """Replace numeric `na_values` with NaN, so that -999 also matches -999.0."""
        if not (na_values := self.reader.table.na_values):
            return numbers
        return np.where(np.isin(numbers, cells.parse_sentinels(na_values)), np.nan, numbers)

    def _get_strings(self, index: int) -> pa.Array:
        column = self._validate_column(index)
        return cells.cast_to_string(column) if self.file.types else cells.unescape_formulas(column)

    def _get_decimal(self, index: int) -> DecimalSeparator:
        if (name := self.names[index]) in self.file.point_columns:
            return "."
        return self.resolver.resolve_separator(name, self.columns[index], str(self.file.path))

    def _validate_column(self, index: int) -> pa.Array:
        """Return column `index`, validated as UTF-8, which the CSV reader does not check."""
        column = self.columns[index]
        try:
            column.validate(full=not self.file.types)
        except pa.ArrowInvalid:
            raw_cells = column.view(pa.binary()).fill_null(b"").to_pylist()
            row = [cell.decode(errors="ignore").encode() == cell for cell in raw_cells].index(False)
            raise self._make_error(row, index, " is not UTF-8: specify --encoding") from None
        return column

    def _make_error(self, row: int, index: int, message: str) -> FxError:
        location = f"{self.file.path}, row {self.row_numbers[row]}, column {self.names[index]!r}"
        return FxError(location + message)

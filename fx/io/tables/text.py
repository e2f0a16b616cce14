"""Readers for text files: delimited, whitespace-separated, or one document per line."""

import io
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain, groupby, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fx.core.schema import DecimalSeparator
from fx.io.options import ReadOptions
from fx.io.paths import get_suffix
from fx.io.tables import blocks
from fx.io.tables.blocks import MAX_ROW_BYTES, Block, Row, TableFile, iter_lines, open_stream
from fx.io.tables.crlf import CsvOptions, find_block_size, find_last_line_end, stream_batches
from fx.io.tables.dialect import choose_separator, is_prose, read_sample, split_lines
from fx.io.tables.header import count_nonempty, find_header
from fx.runtime.memory import get_chunk_size
from fx.runtime.parallel import get_worker_count, parallel_map

type _Chunk = tuple[pa.Buffer, bool]  # lines in UTF-8, and whether they are the last
_SAMPLE_SIZES = (4 << 20, MAX_ROW_BYTES // 2, 2 * MAX_ROW_BYTES)  # in bytes, until rows fit
_MAX_FAILURES = 2  # After this many consecutive chunks fail to parse as numbers, read only text.
_MIN_KERNEL_BYTES = 256 << 20  # From this file size on, the Numba parser repays its loading time.
_MAX_KERNEL_THREADS = 4  # Each holds a chunk in memory.


def open_text_file(path: Path, options: ReadOptions, is_eager: bool, as_text: bool) -> TableFile:
    """Open a delimited table, or a file of documents as a table with the single column `text`."""
    suffix = get_suffix(path.name)
    for sample_size in _SAMPLE_SIZES:
        text, encoding, is_complete = read_sample(path, sample_size, options.encoding)
        separator, is_quoted, rows = choose_separator(text, is_complete, suffix, options)
        if is_complete or len(rows) > 2:
            break
    if len(rows) < 2 and not is_complete:
        raise blocks.make_row_size_error(path, len(rows) + 1)
    encoding_summary = "" if encoding.startswith("utf") else f", in the encoding {encoding}"
    is_table = options.separator or options.target or options.text or options.header is not None
    if suffix == ".txt" and not is_table and is_prose(rows, separator, as_text):
        partitions = [partial(_read_documents, path, encoding)]
        summary = f", one document a line{encoding_summary}"
        return TableFile(path, ["text"], partitions, header_summary=summary, is_prose=True)
    names, body_index, summary = find_header(rows, path, options)
    first_row = options.skip_rows + body_index + 1
    # Readers count physical lines when they skip, and a title or a name may hold line breaks.
    skip_lines = first_row - 1 + sum(cell.count("\n") for row in rows[:body_index] for cell in row)
    uses_kernel = path.stat().st_size >= _MIN_KERNEL_BYTES and _suits_kernel(text)
    layout = (len(names), skip_lines, first_row, is_eager, uses_kernel, get_worker_count())
    reader = _BodyReader(path, encoding, separator, is_quoted, *layout)
    partition = reader.read_space_separated if separator == " " else reader.read_blocks
    has_rows = not is_complete or any(map(count_nonempty, rows[body_index:]))
    has_quoted_commas = separator == "," and '"' in text and re.search(r'"[^",\n]*\d,\d', text)
    return TableFile(
        path,
        names,
        [partition] if has_rows else [],
        header_summary=summary + encoding_summary,
        separator=separator,
        has_commas=bool(has_quoted_commas) if separator == "," else "," in text,
        has_quoted_header=text.startswith('"' + f'"{separator}"'.join(names) + '"'),
        # An eager file is cached as text for its sample, and casting that is as fast as parsing.
        read_typed=reader.read_blocks if has_rows and separator != " " and not is_eager else None,
    )


def _read_documents(path: Path, encoding: str) -> Iterator[Block]:
    """Yield a row per line, with all but trailing blank lines so that rows match line numbers."""
    start, documents = 1, []
    for lines in batched(iter_lines(path, encoding), 50_000):
        documents += [text if (text := line.strip("\n\ufeff")).strip() else "" for line in lines]
        if row_count := next((i for i in range(len(documents), 0, -1) if documents[i - 1]), 0):
            yield Block([pa.array(documents[:row_count], pa.string())], start)
            start, documents = start + row_count, documents[row_count:]


def _suits_kernel(text: str) -> bool:
    """Return whether the last rows of `text` have no quotes, and at most a few exponents."""
    tail = text[max(len(text) // 2, len(text) - (1 << 18)) :].lower()
    return '"' not in tail and 100 * (tail.count("e-") + tail.count("e+")) < len(tail)


def _has_quotes(chunk: pa.Buffer) -> bool:
    """Search copies that stay in cache, because only `bytes` has a vectorized search."""
    step = 1 << 18
    return any(b'"' in chunk[i : i + step].to_pybytes() for i in range(0, len(chunk), step))


def _drop_lines(chunk: pa.Buffer, line_count: int) -> pa.Buffer:
    """Drop a byte order mark and `line_count` physical lines, as Arrow does."""
    pattern = rb"(?:\xef\xbb\xbf)?(?:[^\r\n]*+(?:\r\n?+|\n)){%d}" % line_count
    match = re.match(pattern, memoryview(chunk))
    return chunk[match.end() if match else len(chunk) :]


def _ends_inside_quotes(last_column: pa.Array) -> bool:
    """Return whether the final line break of a chunk is part of its last cell."""
    last_cell = last_column[-1:].cast(pa.string())
    return any(pc.ends_with(last_cell, char).true_count for char in "\r\n")


@dataclass(frozen=True)
class _BodyReader:
    """A reader of data rows. It infers no types, since that is lossy: a late 007 becomes 7."""

    path: Path
    encoding: str
    separator: str
    is_quoted: bool
    column_count: int
    skip_lines: int
    first_row: int
    is_eager: bool  # whether to read all rows as one block
    uses_kernel: bool  # whether to try the Numba parser before Arrow's
    thread_count: int  # set early, because a fit limits its thread to one core while it reads

    def read_space_separated(self) -> Iterator[Block]:
        lines = islice(iter_lines(self.path, self.encoding), self.skip_lines, None)
        rows, start = split_lines(lines, " "), self.first_row
        for length, group in groupby((row or [""] * self.column_count for row in rows), len):
            is_ragged = length != self.column_count
            for chunk in batched(group, 1 if is_ragged else get_chunk_size(8 * length)):
                if is_ragged:
                    yield self._make_ragged_block(start, chunk[0])
                else:
                    yield Block(blocks.make_text_columns(chunk), start)
                start += len(chunk)

    def read_blocks(
        self, numeric_indices: Sequence[int] = (), decimal: DecimalSeparator = "."
    ) -> Iterator[Block]:
        """Parse each chunk of lines on all cores. From an irregular chunk on, stream the rows.

        The columns `numeric_indices` are float64 in a chunk where all their cells parse.
        """
        next_row, failure_count = self.first_row, 0
        for chunk, is_last, block in self._run_kernel(numeric_indices, decimal):
            if block:
                failure_count = 0
                yield replace(block, first_row=next_row)
                next_row += len(block.row_numbers)
                if is_last:
                    return
                continue
            is_quoted = self.is_quoted and _has_quotes(chunk)
            skip_lines = self.skip_lines if next_row == self.first_row else 1
            reader = replace(self, is_quoted=is_quoted, skip_lines=skip_lines, first_row=next_row)
            columns = None
            if numeric_indices and failure_count < _MAX_FAILURES:
                columns = reader._parse_chunk(chunk, numeric_indices, decimal)
                failure_count = 0 if columns else failure_count + 1
            columns = columns or reader._parse_chunk(chunk)
            if is_last:  # A footnote is a ragged row, which only streaming can locate.
                fallback = reader._stream_blocks(next_row, chunk)
                yield from [Block(columns, next_row)] if columns else fallback
                return
            if not columns or _ends_inside_quotes(columns[-1]):
                break
            yield Block(columns, next_row)
            next_row += len(columns[0])
        yield from self._stream_blocks(next_row)

    def _run_kernel(
        self, numeric_indices: Sequence[int], decimal: DecimalSeparator
    ) -> Iterator[tuple[pa.Buffer, bool, Block | None]]:
        """Yield the items of `_iter_chunks`, each with its rows if the Numba parser took it."""
        is_supported = self.separator in "\t;,|" and self.separator != decimal
        is_mostly_numeric = 2 * len(numeric_indices) >= self.column_count  # Arrow wins on text.
        if not (self.uses_kernel and is_supported and is_mostly_numeric):
            return ((chunk, is_last, None) for chunk, is_last in self._iter_chunks())
        from fx.io.tables.csv_kernels import parse_rows

        failure_count = 0  # Threads race for it, which affects only the speed.

        def parse_chunk(item: tuple[int, _Chunk]) -> tuple[pa.Buffer, bool, Block | None]:
            nonlocal failure_count
            index, (chunk, is_last) = item
            if failure_count > _MAX_FAILURES:
                return chunk, is_last, None
            rows = _drop_lines(chunk, 1 if index else self.skip_lines)
            layout = (self.separator, self.column_count, numeric_indices, decimal)
            block = parse_rows(rows, *layout)
            failure_count = 0 if block else failure_count + 1
            return chunk, is_last, block

        chunks = enumerate(self._iter_chunks())
        worker_count = min(self.thread_count, _MAX_KERNEL_THREADS) if self.thread_count > 1 else 0
        return parallel_map(parse_chunk, chunks, worker_count=worker_count, prefetch=0)

    def _iter_chunks(self) -> Iterator[_Chunk]:
        """Yield the lines of each block that streaming would give.

        Each later chunk starts with the previous line break, and so never with a byte order mark.
        """
        if not self.encoding.startswith("utf-8") or self.path.suffix.lower() == ".gz":
            if self.is_eager:
                content = open_stream(self.path).read().decode(self.encoding).encode()
                yield pa.py_buffer(content), True
            return
        with blocks.open_arrow_file(self.path) as file:
            size, block_size = file.size(), self._get_block_size()
            stride = size if self.is_eager else block_size * self._get_batch_count(block_size)
            for stop in range(stride, size, stride):
                start = file.tell()
                tail_length = find_last_line_end(file.read_at(block_size + 1, stop - block_size))
                file.seek(start)
                if not tail_length:
                    return
                end = stop - block_size + tail_length
                yield file.read_buffer(end - start), end == size
                if end == size:
                    return
                file.seek(-1, io.SEEK_CUR)
            yield file.read_buffer(size - file.tell()), True

    def _open_utf8_stream(self) -> pa.NativeFile:
        encoding = "utf8" if self.encoding.startswith("utf-8") else self.encoding
        return pa.transcoding_input_stream(open_stream(self.path), encoding, "utf8")

    def _parse_chunk(
        self, chunk: pa.Buffer, numeric_indices: Sequence[int] = (), decimal: DecimalSeparator = "."
    ) -> list[pa.Array] | None:
        """Return the columns, or None if there is an invalid number, a ragged row or no row."""
        block_size = find_block_size(chunk, self._get_block_size())
        options = self._make_options(block_size, self.thread_count > 1)
        options[2].column_types |= {str(index): pa.float64() for index in numeric_indices}
        options[2].decimal_point = decimal
        try:
            table = csv.read_csv(chunk, *options)
        except pa.ArrowException:
            return None
        combine, n_jobs = pa.ChunkedArray.combine_chunks, self.thread_count * self.is_eager
        columns = parallel_map(combine, table.columns, worker_count=n_jobs, prefetch=table.shape[1])
        return list(columns) if len(table) else None

    def _get_block_size(self) -> int:
        """Small blocks parse fastest, but each batch has Python overhead per column."""
        return max(1 << 20, self.column_count << 12)

    def _get_batch_count(self, block_size: int) -> int:
        return max(min(self.column_count << 17, 1 << 24) // block_size, 1)

    def _stream_blocks(self, next_row: int, chunk: pa.Buffer | None = None) -> Iterator[Block]:
        """Stream `chunk` or the file from `next_row`, with larger blocks if a row needs them."""
        block_size = self._get_block_size()
        while True:
            try:
                for block in self._read_blocks(chunk, block_size):
                    if block.row_numbers.stop > next_row:  # Skip empty and repeated blocks.
                        yield block if block.first_row == next_row else block.slice_rows(next_row)
                        next_row = block.row_numbers.stop
                return
            except GeneratorExit:  # At shutdown, `pa` may be None.
                raise
            except pa.ArrowException as error:
                if "block size" not in str(error) and "larger than block" not in str(error):
                    raise
                if block_size >= MAX_ROW_BYTES:
                    raise blocks.make_row_size_error(self.path, next_row) from None
                block_size = min(8 * block_size, MAX_ROW_BYTES)

    def _read_blocks(self, chunk: pa.Buffer | None, block_size: int) -> Iterator[Block]:
        # A chunk starts before a block boundary, and so may span one more block.
        batch_count = self._get_batch_count(block_size) + bool(chunk and not self.is_eager)
        stream = pa.BufferReader(chunk) if chunk else self._open_utf8_stream()
        ragged_rows: deque[tuple[int, Row]] = deque()  # by row number; Arrow may have parsed ahead

        def record_ragged_row(row: csv.InvalidRow) -> str:
            try:
                cells = next(split_lines([row.text], self.separator, self.is_quoted))
            except blocks.private_csv.Error:  # An unclosed quote must not hide the rows' numbers.
                cells = row.text.split(self.separator)
            ragged_rows.append((row.number - self.skip_lines - 1 + self.first_row, cells))
            return "skip"

        options = self._make_options(block_size, use_threads=False)  # Threads lose row numbers.
        options[1].invalid_row_handler = record_ragged_row
        batches = map(pa.concat_batches, batched(stream_batches(stream, options), batch_count))
        # A final empty batch flushes the ragged rows at the end of the file.
        last_batch = pa.RecordBatch.from_pylist([], pa.schema(options[2].column_types))
        start = self.first_row
        for batch in chain(batches, [last_batch]):
            while ragged_rows and (offset := ragged_rows[0][0] - start) <= len(batch):
                yield Block(batch[:offset].columns, start)
                yield self._make_ragged_block(*ragged_rows.popleft())
                start, batch = start + offset + 1, batch[offset:]
            yield Block(batch.columns, start)
            start += len(batch)

    def _make_options(self, block_size: int, use_threads: bool) -> CsvOptions:
        column_names = [*map(str, range(self.column_count))]
        read_options = csv.ReadOptions(column_names=column_names, skip_rows=self.skip_lines)
        read_options.block_size, read_options.use_threads = block_size, use_threads
        parse_options = csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False)
        parse_options.quote_char = '"' if self.is_quoted else False
        parse_options.newlines_in_values = self.is_quoted
        convert_options = csv.ConvertOptions(null_values=[""], strings_can_be_null=True)
        convert_options.column_types = dict.fromkeys(column_names, pa.string())
        convert_options.check_utf8 = False
        return read_options, parse_options, convert_options

    def _make_ragged_block(self, row_number: int, cells: Row) -> Block:
        """Return a block with the row's text in its first column, or else an empty row."""
        nulls = [pa.nulls(1, pa.string())] * self.column_count
        if row_text := self.separator.join(cells).strip(f"{self.separator} \t\x1a"):
            return Block([pa.array([row_text]), *nulls[1:]], row_number, cells)
        return Block(nulls, row_number)

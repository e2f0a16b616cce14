"""Discovery of the images, audio files or texts that `DATA` refers to."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fx.core.batch import Batch
from fx.core.layout import find_columns
from fx.core.schema import Modality, Schema, infer_target_kind, is_identifier_name
from fx.exceptions import FxError
from fx.io.archives.archive_set import ArchiveSet, open_columnar_file, resolve_members
from fx.io.archives.columns import sniff_modality
from fx.io.archives.discovery import find_archives
from fx.io.discovery import Location
from fx.io.documents import DocumentItems
from fx.io.images import infer_image_layout
from fx.io.item_columns import RESERVED_COLUMNS, escape_column_name, match_column_names
from fx.io.item_tables import (
    METADATA_NAMES,
    StringColumns,
    decode_class_labels,
    get_features,
    has_bytes,
    join_metadata,
    read_as_strings,
)
from fx.io.items import ITEM_SUFFIXES, SUFFIXES, ArrayItems, FileItems, Items, TextItems
from fx.io.options import ReadOptions
from fx.io.paths import get_archive_format, get_suffix, resolve_file
from fx.io.tables.blocks import TableFile
from fx.io.tables.cells import cast_to_string, is_mostly_numeric, is_text
from fx.io.tables.table import Table
from fx.io.virtual_paths import mount_archive, parse_path
from fx.runtime.arrays import to_tensor


def find_items(
    location: Location,
    options: ReadOptions,
    modality: Modality | None,
    path_column: str | None = None,
) -> Items | ArchiveSet:
    """Return the files in a directory, glob or table of paths, a table's texts, or archives.

    If `modality` is None, a table is a file list when a column has image or audio suffixes.
    """
    if options.sample_weight:
        raise FxError("only a table of features has a column of weights: run fx embed first")
    if isinstance(location.data, Batch):
        return _make_array_items(location.data, modality or "images")
    modality = modality or options.modality
    has_files = modality in SUFFIXES and location.directory_names and location.get_files(modality)
    may_have_archives = location.format == "archive" or not has_files
    if may_have_archives and (archives := find_archives(location, options, modality)):
        return archives
    if location.format == "archive":
        return find_items(enter_zip(location), options, modality, path_column)
    if location.format == "table" and not has_files:
        path_column = path_column or options.image or options.audio
        files = (
            None
            if modality == "texts"
            else _read_file_list(location, options, modality, path_column)
        )
        return _read_texts(location, options) if files is None else files
    modality = modality or next((m for m in ITEM_SUFFIXES if m == location.format), None)
    if location.path is None or modality is None or not location.get_files(modality):
        raise FxError(f"there are no {modality or 'images, sounds or texts'} in {location.name}")
    root, names = location.root, location.directory_names
    names = names or [file.relative_to(root).as_posix() for file in location.all_files]
    files = _add_metadata(FileItems.from_directory(modality, root, names), options)
    return DocumentItems.from_files(files, options.encoding) if modality == "texts" else files


def load_items(location: Location, options: ReadOptions, modality: Modality | None) -> Items:
    """Return what `find_items` finds, after scanning any archives."""
    items = find_items(location, options, modality)
    return items.list_items() if isinstance(items, ArchiveSet) else items


def enter_zip(location: Location) -> Location:
    """Return the directory in the only zip file of `location`."""
    return Location(mount_archive(location.get_files()[0], "zip"))


def _add_metadata(files: FileItems, options: ReadOptions) -> FileItems:
    """Add the columns of any metadata tables among the files, as in Hugging Face's ImageFolder.

    Raise if `options.target` or `options.drop` names a column that the files do not have.
    """
    names = [n for n in files.unknown_files if n.rpartition("/")[2].lower() in METADATA_NAMES]
    tables = {name: files.get_item(name) for name in names}
    joined = join_metadata(files.keys.tolist(), tables, options) if tables else StringColumns()
    columns = files.columns | joined.columns
    if options.target and not joined.columns:
        find_columns([options.target], ["label"], str(files.root))
    for name in options.drop:
        if not match_column_names(columns, [name]):
            find_columns([name], list(columns), str(files.root))
    for name in match_column_names(columns.keys() - {"path", "label"}, options.drop):
        del columns[name]
    if not options.target and match_column_names(["label"], options.drop):
        columns["label"] = np.full(len(files), None)
    return replace(
        files,
        columns=columns,
        target_kind=joined.target_kind,
        column_types=joined.types,
        unknown_files=[name for name in files.unknown_files if name not in tables],
        unreadable_files=[(name, "there is no such file") for name in joined.missing_names],
    )


def _make_array_items(batch: Batch, modality: Modality) -> ArrayItems:
    arrays = to_tensor(batch.values).cpu().numpy()
    layout = infer_image_layout(arrays.shape[1:])
    if modality == "images" and layout and layout[0][0] in (1, 3) and arrays.dtype == np.uint8:
        arrays = arrays if layout[1] else arrays.reshape(-1, *layout[0]).transpose(0, 2, 3, 1)
        arrays = arrays[..., 0] if layout[0][0] == 1 else arrays
    elif modality != "sounds" or arrays.ndim != 2:
        raise FxError(
            f"X has shape {arrays.shape} and dtype {arrays.dtype}, but an array to embed should "
            "hold uint8 images or, with an audio model, one waveform a row"
        )
    labels = [None] * len(batch) if batch.labels is None else batch.labels.astype(str)
    columns = {"row": np.arange(len(batch)).astype(str), "label": labels}
    kind = "classes" if batch.labels is None else infer_target_kind(batch.labels)
    cells = {name: np.array(column, object) for name, column in columns.items()}
    return ArrayItems(modality, Path("X"), cells, kind, range(len(batch)), list(arrays))


def find_text_column(table: Table) -> str:
    """Return the `text` option, else the model's text column, else the one with the most text."""
    options = table.options
    model_columns = [name for name in table.model_schema.get_columns("text") if name in table.names]
    if options.text or model_columns:
        return options.text or model_columns[0]
    lengths = {
        name: pc.sum(pc.binary_length(column)).as_py() or 0
        for name, column in zip(table.names, table.sample, strict=True)
        if is_text(column)
        and name not in (options.target, *options.id)
        and not is_mostly_numeric(column)
    }
    if not lengths:
        raise FxError(f"{table.source_name} has no column of text")
    return max(lengths, key=lengths.__getitem__)


def _read_file_list(
    location: Location, options: ReadOptions, modality: Modality | None, path_column: str | None
) -> FileItems | None:
    """Return the files that a table lists, or None if it lists none and `modality` is None."""
    options = replace(options, decimal=".")
    table = Table.from_paths(location.shards, options)
    # A list of paths has no tabs or numbers, so it is detected as prose.
    if table.files[0].is_prose:
        if modality is None and not _find_path_columns(table, modality):
            return None
        table = Table.from_paths(location.shards, replace(options, header=True))
    if options.header is None and any(_infer_modality(name, modality) for name in table.names):
        table = Table.from_paths(location.shards, replace(options, header=False))
    candidates = _find_path_columns(table, modality)
    if path_column is None:
        if not candidates and modality is None:
            return None
        if len(candidates) != 1:
            raise FxError(f"specify the path column of {table.source_name} with --path-column")
        [path_column] = candidates
    path_column = table.names[table.get_indices([path_column])[0]]
    rows = read_as_strings(table, path_column, "path")
    cells = rows.columns.pop(escape_column_name(path_column, (*RESERVED_COLUMNS, "path")))
    columns = {"path": np.array([(text or "").strip() for text in cells], object)} | rows.columns
    modality = modality or candidates.get(path_column, "images")
    root = table.files[0].path.parent
    return FileItems(modality, root, columns, rows.target_kind, column_types=rows.types)


def _infer_modality(file_name: str | None, modality: Modality | None) -> Modality | None:
    extension = get_suffix((file_name or "").strip())
    return next((k for k in SUFFIXES if extension in SUFFIXES[k] and modality in (None, k)), None)


def _find_path_columns(table: Table, modality: Modality | None) -> dict[str, Modality]:
    """Map path columns to their modality. Without `modality`, half the cells must be paths."""
    path_columns = {}
    for name, column in zip(table.names, table.sample, strict=True):
        cells = cast_to_string(column[:20]).drop_null().to_pylist()
        kinds = [kind for cell in cells if (kind := _infer_modality(cell, modality))]
        if kinds and (modality or 2 * len(kinds) >= len(cells)):
            path_columns[name] = kinds[0]
    return path_columns


def _read_texts(location: Location, options: ReadOptions) -> TextItems:
    table = Table.from_paths(location.shards, options, as_text=True)
    first_file = table.files[0]
    types = zip(first_file.names, first_file.types or (), strict=False)
    if file_columns := [name for name, dtype in types if has_bytes(dtype)]:
        if options.text is None:
            raise FxError(
                f"the column {file_columns[0]!r} of {table.source_name} holds bytes that are not "
                "recognized as images or sounds: name a column with --image, --audio or --text"
            )
        options = replace(options, drop=[*options.drop, *file_columns])
        table = Table.from_paths(location.shards, options, as_text=True)
    table.keeps_empty_rows = first_file.is_prose
    text_name = table.names[table.get_indices([find_text_column(table)])[0]]
    if text_name == options.target:
        raise FxError(f"the column {text_name!r} cannot be both the texts and the target")
    rows = read_as_strings(_decode_class_labels(table), text_name)
    text_name = escape_column_name(text_name, RESERVED_COLUMNS)
    id_names = [
        escape_column_name(table.names[index], RESERVED_COLUMNS)
        for index in table.get_indices(options.id)
    ] or [
        name
        for name, cells in rows.columns.items()
        if name != text_name and is_identifier_name(name) and len(set(cells)) == len(cells)
    ][:1]
    arguments = (rows.columns, rows.target_kind, rows.row_numbers, text_name, id_names)
    return TextItems("texts", first_file.path, *arguments, column_types=rows.types)


def _decode_class_labels(table: Table) -> Table:
    """Return `table` with class names in place of indices, if Hugging Face's metadata has them."""
    files = []
    for file in table.files:
        if get_archive_format(file.path.name) is None:
            return table
        schema = open_columnar_file(file.path, table.options).read_schema()
        if "ClassLabel" in get_features(schema).values() and file.row_count:
            blocks = (pa.table(block.columns, names=file.names) for block in file.read_blocks())
            rows = pa.concat_tables(blocks).replace_schema_metadata(schema.metadata)
            file = TableFile.from_arrow(file.path, decode_class_labels(rows))
        files.append(file)
    return Table(files, table.options, table.model_schema)


def resolve_images(schema: Schema, batch: Batch) -> Sequence[Any] | None:
    """Return the image file of each row of `batch`, or None if the data is not from images."""
    provenance, keys = schema.provenance, batch.ids.get("path", np.empty(0)).tolist()
    if provenance.file_root is None or provenance.text_column or not keys:
        return None
    if any(get_suffix(keys[0]) in ITEM_SUFFIXES[modality] for modality in ("sounds", "texts")):
        return None
    root = parse_path(provenance.file_root)
    if (members := resolve_members(root, keys)) is None:
        return [resolve_file(root, key) for key in keys]
    with suppress(OSError, ValueError):  # A column's name does not tell its modality.
        if sniff_modality(members[0].read_bytes()) == "sounds":
            return None
    return members

"""Recognition of archives in `DATA`, and of the modality of their items."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from fx.core.layout import find_columns
from fx.core.schema import Modality
from fx.exceptions import FxError
from fx.io.archives.archive_set import ArchiveSet, open_columnar_file
from fx.io.archives.columns import ArrowArchive, find_file_columns
from fx.io.archives.members import TarArchive, ZipArchive
from fx.io.discovery import Location
from fx.io.errors import describe_error
from fx.io.item_tables import METADATA_NAMES, is_file_dtype
from fx.io.items import ITEM_SUFFIXES
from fx.io.options import ReadOptions
from fx.io.paths import escape_file_name, get_archive_format, get_suffix
from fx.io.tables.formats import is_table_format


def find_archives(
    location: Location, options: ReadOptions, modality: Modality | None
) -> ArchiveSet | None:
    """Return the archives of `location`, or None if its items are not stored in archives.

    Without `modality` or an option that implies one, the first readable archive decides it.
    """
    modality = modality or options.modality
    if isinstance(location.data, pa.Table):
        archive = ArrowArchive(Path("X"), "images", options, table=location.data)
        column = _select_column(archive, modality)
        return column and ArchiveSet(column[1], Path(), ["X"], options, column[0], location.data)
    if location.path is None or location.format not in ("archive", "table"):
        return None
    files = location.get_files()
    names = sorted(escape_file_name(f.relative_to(location.root).as_posix()) for f in files)
    if location.format == "archive":
        modality = _infer_member_modality(files, modality)
        return modality and ArchiveSet(modality, location.root, names, options)
    if modality == "texts" or not all(map(get_archive_format, names)):
        return None
    for file in files:
        with suppress(pa.ArrowException, OSError):  # The reader that follows reports the damage.
            column = _select_column(open_columnar_file(file, options), modality)
            return column and ArchiveSet(column[1], location.root, names, options, column[0])
    return None


def _select_column(archive: ArrowArchive, modality: Modality | None) -> tuple[str, Modality] | None:
    """Return the column of files and its modality, or None if the table is not about files."""
    schema, name = archive.read_schema(), archive.options.image or archive.options.audio
    if name and modality:
        index = find_columns([name], schema.names, str(archive.path))[0]
        return (schema.names[index], modality) if is_file_dtype(schema.types[index]) else None
    is_known = modality is not None and sum(map(is_file_dtype, schema.types)) == 1
    columns = find_file_columns(archive, is_known=is_known)
    matches = [
        (n, m) for n, kind in columns.items() if (m := kind or modality) and modality in (m, None)
    ]
    if len(matches) > 1:
        raise FxError(
            f"{archive.path} has files in the columns {[name for name, _ in matches]}: name one "
            "with --image or --audio"
        )
    return matches[0] if matches else None


def _infer_member_modality(files: list[Path], modality: Modality | None) -> Modality | None:
    """Return `modality` or the most common one. None means a zip file of tables or arrays."""
    is_single_zip = len(files) == 1 and get_archive_format(files[0].name) == "zip"
    if modality and not is_single_zip:
        return modality
    errors = []
    for file in files:
        try:
            is_zip = get_archive_format(file.name) == "zip"
            names = (ZipArchive if is_zip else TarArchive).peek_names(file)
        except Exception as error:  # Decompressors raise many exception types.
            errors.append(f"cannot read {file}: {describe_error(error)}")
            continue
        counts = Counter(m for n in names for m, s in ITEM_SUFFIXES.items() if get_suffix(n) in s)
        if file_counts := [
            m for m, _ in counts.most_common() if m != "texts" and modality != "texts"
        ]:
            return modality or file_counts[0]
        table_names = [n for n in names if get_suffix(n) not in ITEM_SUFFIXES["texts"]]
        table_names = [n for n in table_names if n.rpartition("/")[2] not in METADATA_NAMES]
        has_tables = any(is_table_format(Path(name)) for name in table_names)
        if counts["texts"] > is_single_zip and not (is_single_zip and has_tables):
            return modality or "texts"
    if is_single_zip and not errors:
        return None
    raise FxError(errors[0] if errors else f"{files[0]} holds no images, sounds or texts")

"""Text files as items, one document a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fx.exceptions import FxError
from fx.io.errors import DecodeError, describe_error
from fx.io.items import FileItems, TextItems
from fx.io.tables.blocks import MAX_ROW_BYTES, open_stream
from fx.io.tables.dialect import decode_sample
from fx.runtime.parallel import get_worker_count, parallel_map

MAX_DOCUMENT_BYTES = MAX_ROW_BYTES  # A document is a cell of the output.


@dataclass(frozen=True)
class DocumentItems(TextItems):
    """The files under `root`, in the column `text`. Their `path` identifies them across runs."""

    @classmethod
    def from_texts(
        cls, files: FileItems, texts: Mapping[str, str | DecodeError]
    ) -> "DocumentItems":
        """Create from the text of each of `files`, or the reason why it has none."""
        errors = [(k, v.reason) for k, v in texts.items() if isinstance(v, DecodeError)]
        files = files.take_rows(np.array([isinstance(texts[key], str) for key in files.keys]))
        columns = {"text_in_table" if k == "text" else k: v for k, v in files.columns.items()}
        return cls(
            "texts",
            files.root,
            columns | {"text": np.array([texts[key] for key in files.keys], object)},
            files.target_kind,
            range(len(files)),
            "text",
            ["path"],
            column_types=files.column_types,
            unknown_files=files.unknown_files,
            unreadable_files=[*files.unreadable_files, *errors],
        )

    @classmethod
    def from_files(cls, files: FileItems, encoding: str | None) -> "DocumentItems":
        def read_document(path: Path) -> str | DecodeError:
            try:
                with open_stream(path) as stream:
                    size = MAX_DOCUMENT_BYTES if path.suffix == ".gz" else path.stat().st_size
                    return decode_document(stream.read(min(size, MAX_DOCUMENT_BYTES) + 1), encoding)
            except DecodeError as error:
                return error
            except OSError as error:
                return DecodeError(path, describe_error(error))

        paths = map(files.get_item, files.keys)
        texts = parallel_map(read_document, paths, worker_count=get_worker_count())
        return cls.from_texts(files, dict(zip(files.keys, texts, strict=True)))

    @property
    def row_names(self) -> tuple[str, Sequence[str | int]]:
        return "path", self.columns["path"].tolist()

    def make_error(self, row: int, reason: str) -> DecodeError:
        return DecodeError(self.root / self.columns["path"][row], reason)


def decode_document(content: bytes, encoding: str | None) -> str:
    """Return the text of a file, with Unix line endings. The encoding is detected as for tables."""
    if len(content) > MAX_DOCUMENT_BYTES:
        raise DecodeError(None, f"it is above {MAX_DOCUMENT_BYTES >> 20} MiB, the limit for a text")
    try:
        text = decode_sample(content, encoding, "it")[0]
    except (FxError, UnicodeError) as error:
        raise DecodeError(None, str(error)) from None
    if "\0" in text:
        raise DecodeError(None, "it is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")

"""`embed_dataset`, the function behind `fx embed`."""

import copy
import math
import os
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fx.core.schema import Schema
from fx.core.source import Source
from fx.embedding.archive_job import ArchiveJob
from fx.embedding.base import Embedder
from fx.embedding.indexed_job import IndexedJob
from fx.embedding.job import PruneMode
from fx.embedding.output import (
    get_embeddings,
    get_skip_list_path,
    is_skip_list,
    read_output,
    read_output_metadata,
    write_output,
)
from fx.embedding.passage_job import PassageJob
from fx.embedding.registry import create_embedder, get_input_modality, register_model_file
from fx.exceptions import FxError
from fx.io.archives.archive_set import ArchiveSet
from fx.io.documents import DocumentItems
from fx.io.item_discovery import find_items
from fx.io.items import FileItems, TextItems
from fx.io.metadata import get_provenance
from fx.io.options import ReadOptions
from fx.io.outputs import Inputs, Output, OutputTransaction, make_outputs
from fx.io.parts import Shard, parse_part_name, require_same_total
from fx.io.tables.blocks import TableFile
from fx.io.tables.reader import TableReader
from fx.io.tables.table import Table
from fx.model import ModelLike, resolve_model
from fx.runtime.distributed import get_world_size, run_on_rank_zero
from fx.runtime.files import PathLike
from fx.typing import JsonDict
from fx.workflows.base import Data, Result, resolve_arguments

_SUFFIXES = (".parquet", ".npy")


@dataclass(repr=False)
class EmbeddedDataset(Result):
    """The `embeddings` matrix, and data frames of its `rows` and of the `skipped` items."""

    skipped: pd.DataFrame
    _lines: list[str]
    _path: Path
    _inputs: Inputs

    @cached_property
    def _output(self) -> tuple[JsonDict, pa.Table]:
        metadata, tables = read_output(self._path)
        return metadata, pa.concat_tables([*tables] or [pq.read_table(self._path)])

    @property
    def embeddings(self) -> np.ndarray:
        return np.array(get_embeddings(self._output[1]))

    @property
    def rows(self) -> pd.DataFrame:
        return self._output[1].drop_columns(["embedding", "fingerprint"]).to_pandas()

    def to_source(self) -> Source:
        """Return the rows as `fx.read` does, for any `fit`."""
        metadata, rows = self._output
        file = replace(TableFile.from_arrow(self._path, rows), metadata=metadata)
        table = Table([file], ReadOptions(), Schema())
        return TableReader(table, table.infer_roles()).make_source().materialize(math.inf)

    def format_summary(self) -> str:
        return "\n".join(self._lines)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(self.format_summary())}</pre>{self.rows.to_html(max_rows=10)}"

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a .parquet or .npy file, to which `embed_dataset` can later add."""
        metadata, rows = self._output
        outputs = make_outputs(Path(path), _SUFFIXES)
        with OutputTransaction(outputs, self._inputs, overwrite).stage_writes():
            write_output(Path(path), [rows], metadata)


def embed_dataset(
    data: Data,
    out: PathLike | None = None,
    *,
    model: ModelLike = None,
    chunks: bool = False,
    shard: str | tuple[int, int] | None = None,
    path_column: str | None = None,
    logdir: PathLike | None = None,
    strict: bool = False,
    prune: bool = False,
    prune_folders: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> EmbeddedDataset:
    """Embed images, audio or texts. Run it again on the same output to resume or to add new items.

    Args:
        data: A directory, glob or URL of images, audio, documents or archives (tar, zip, Parquet,
            Arrow), a table with a column of paths, or a table or file of texts. In Python, also a
            data frame, a Hugging Face dataset, a list of texts, paths or bytes, or an array of
            uint8 images or, with `model`, of waveforms.
        out: A .parquet file, or an .npy file with a sidecar table of its rows. In Python, the
            result stays in memory without it.
        model: A saved embedder to use, such as one from fx fit sift. In Python, also an embedder.
        chunks: For texts, write one row for each passage that the network reads at once, with its
            start and end offsets, so that fx similar finds passages.
        shard: I/N, to embed only share I of N, counted from 0, as one task of a job array. The
            output is then a directory, in which each task writes one part.
        path_column: The table's column of paths; by default the one that has them.
        logdir: A directory in which to write the embeddings for TensorBoard's projector.
        strict: Stop at the first item that cannot be read, instead of listing it.
        prune: Drop the rows of deleted items, unless their whole directory is missing.
        prune_folders: Also drop those of a missing or empty directory, which may be unmounted.
        overwrite: Replace the output instead of adding to it.
        options: The embedder's parameters, such as `weights`, and the options of `fx.read`.
    """
    read_keys = {field.name for field in fields(ReadOptions)} - {"image_size"}  # the embedder's
    read_kwargs = {name: options.pop(name) for name in read_keys & options.keys()}
    location, read_options = resolve_arguments(data, read_kwargs.pop("target", None), read_kwargs)
    embedder = None if model is None else configure_embedder(model, options)
    part = None if shard is None else Shard.parse_argument(shard)
    if part is not None:
        out = _get_part_path(out, part, logdir)
    # The previous output knows the modality, so unchanged archives need not be opened for it.
    old_metadata = {} if out is None or overwrite else read_output_metadata(Path(out))
    modality = None if embedder is None else embedder.modality
    if "archives" in old_metadata and not (modality or read_options.modality):
        modality = get_input_modality(Schema(provenance=get_provenance(old_metadata)))
    items = find_items(location, read_options, modality, path_column)
    if chunks and items.modality != "texts":
        raise FxError(f"--chunks applies to texts, and {location.name} holds {items.modality}")
    has_files = isinstance(items, FileItems | DocumentItems) and location.format != "table"
    inputs = Inputs(
        location, options.get("weights"), model, kind=items.modality if has_files else None
    )
    if out is None and get_world_size() > 1:
        raise FxError("out is required when several processes embed together")
    with tempfile.TemporaryDirectory(prefix="fx-") if out is None else nullcontext() as directory:
        path = Path(out or Path(directory or "", "embeddings.parquet"))
        outputs = [*make_outputs(path, _SUFFIXES), Output(get_skip_list_path(path), is_skip_list)]
        OutputTransaction(outputs, inputs, overwrite=True)  # The job decides whether to replace.
        if logdir is not None:
            from fx.viz import projector

            log_files = ["events", *projector.get_projector_paths(path.stem)]
            inputs.check_log_directory(Path(logdir), log_files, "--logdir")
        embedder = create_embedder(items.modality, options) if embedder is None else embedder
        prune_mode: PruneMode = "folders" if prune_folders else "files" if prune else None
        arguments = (path, strict, prune_mode, overwrite, part, read_options.drop)
        if chunks:
            texts = items.list_items() if isinstance(items, ArchiveSet) else items
            summary = PassageJob(embedder, texts, *arguments).run()
        elif isinstance(items, ArchiveSet):
            summary = ArchiveJob(embedder, items, *arguments).run()
        else:
            summary = IndexedJob(embedder, items, *arguments).run()
        column = items.column if type(items) is TextItems else None
        summary_lines = summary.format_lines(items.modality, column, prune)
        if summary.skip_list and out is not None:
            item_noun = "texts" if items.modality == "texts" else "files"
            summary_lines.append(
                f"The skipped {item_noun} are listed, with reasons, in {outputs[-1].path}"
            )
        skip_table = pd.DataFrame(summary.skip_list, columns=[summary.skip_heading, "reason"])
        dataset = EmbeddedDataset(skip_table, summary_lines, path, inputs)
        if logdir is not None:
            item_root = items.metadata.get("root")
            message = run_on_rank_zero(
                lambda: projector.export_dataset(Path(logdir), path, item_root)
            )
            summary_lines += filter(None, [message])
        if out is None:
            _ = dataset.rows  # Read it before the directory is deleted.
    return dataset


def _get_part_path(out: PathLike | None, shard: Shard, logdir: PathLike | None) -> Path:
    if out is None or logdir is not None:
        raise FxError("shard needs out, a directory for the parts, and cannot be used with logdir")
    if (directory := Path(out)).is_file() or directory.suffix.lower() == ".npy":
        raise FxError(f"with --shard, {out} should be a directory for parts in Parquet")
    other_shards = filter(None, map(parse_part_name, directory.glob("part-*")))
    require_same_total(directory, [shard, *other_shards])
    return directory / shard.file_name


def configure_embedder(model: ModelLike, parameters: JsonDict) -> Embedder:
    """Return the embedder `model`, with those `parameters` that do not change its features."""
    pipeline = resolve_model(model, parameters.get("device", "auto"))
    if pipeline is None or len(pipeline) > 1 or not isinstance(embedder := pipeline[0], Embedder):
        raise FxError(f"{model} is not an embedder alone: apply it with fx transform")
    is_file = isinstance(model, str | os.PathLike)
    embedder = copy.copy(embedder)
    for name in parameters.keys() - ({"device"} if is_file else set()):
        if name not in ("precision", "batch_size") or name not in embedder.get_params():
            raise FxError(f"--{name.replace('_', '-')} cannot change the saved {model}")
        setattr(embedder, name, parameters[name])
    embedder.check_parameters()
    if is_file:
        register_model_file(embedder, Path(str(model)))
    return embedder

"""Base class of embedders, which map the items of one modality to feature vectors."""

import copy
import os
import warnings
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import clone
from sklearn.utils import Tags
from torch import Tensor

from fx.core.extractor import Extractor
from fx.core.parameters import serialize_parameters
from fx.core.schema import Modality, Provenance, Schema, require_same_settings
from fx.core.source import Source
from fx.core.state import restore_on_error
from fx.exceptions import FxError
from fx.io.datasets import Dataset
from fx.io.discovery import Location
from fx.io.errors import DecodeError, is_file
from fx.io.frames import convert_file_table
from fx.io.item_discovery import load_items
from fx.io.item_results import ItemResult, format_notices, map_items
from fx.io.metadata import cache_weights_path
from fx.io.options import ReadOptions
from fx.io.paths import get_archive_format
from fx.io.virtual_paths import is_url
from fx.runtime.arrays import match_input_type
from fx.runtime.devices import resolve_device, use_cpu_by_default
from fx.runtime.files import strip_directory
from fx.runtime.memory import translate_oom_error
from fx.runtime.parallel import ForkSafeLock
from fx.runtime.progress import make_progress_bar
from fx.typing import DataLike, JsonDict

ResultStream = Generator[ItemResult | DecodeError, None, None]

_load_lock = ForkSafeLock()


class Embedder(Extractor):
    """Subclasses implement `_load_state`, `_validate_items`, `embed_items` and `forward`.

    They also define `_embedding_dim`. Unless `requires_fit` is true, the state loads on first use.
    `Fitted` attributes must determine the features: outputs with equal settings count as equal.
    """

    modality: ClassVar[Modality]
    requires_fit: ClassVar[bool] = False

    @property
    def settings_(self) -> JsonDict:
        """The settings that determine the features, such as the weights' hash and the pooling."""
        self.ensure_ready()
        state = {key: value for key, value in self._state.items() if key != "commit"}
        return {"class": type(self).__name__} | copy.deepcopy(state)

    @property
    def schema_(self) -> Schema:
        """The input modality, and the provenance that outputs and downstream models record."""
        settings, parameters = self.settings_, serialize_parameters(self.get_params())
        parameters = {k: v for k, v in parameters.items() if k not in ("device", "batch_size")}
        if isinstance(parameters.get("weights"), str):
            parameters["weights"] = strip_directory(parameters["weights"])
        parameters.pop("revision", None)
        if "commit" in self._state:
            parameters["revision"] = self._state["commit"]
        return Schema(modality=self.modality, provenance=Provenance(settings, parameters))

    @property
    def precision_(self) -> str:
        """The compute dtype of `transform`: float32, bfloat16 or float16."""
        return "float32"

    def fit(self, X: DataLike | None = None, y: object = None) -> Self:
        """Initialize the embedder, which for a network loads its weights."""
        return self._reload_state(lambda: self._load_state(X))

    def fit_transform(self, X: DataLike, y: object = None) -> Any:
        """Return `transform(X)`."""
        return self.transform(X)

    def transform(self, X: DataLike) -> Any:
        """Return one row per item, sorted by path for a directory. Raise if one is unreadable."""
        self.ensure_ready()
        items = self._validate_items(X)
        results = self.adapt_to_dataset(items).embed_items(items, len(items))
        return self._stack_rows(self._unwrap_results(results, len(items)), X)

    def transform_source(self, source: Source) -> Source:
        """Lazily embed a source of items. A source of this embedder's output passes through."""
        if settings := source.schema.provenance.embedder:
            require_same_settings(settings, self.schema_, source.head.source_name)
            return source
        if source.schema.modality is None:
            return super().transform_source(source)
        items = (item for batch in source for item in batch.values)
        return self.adapt_to_dataset(items)._embed_source(source)

    def transform_dataset(self, dataset: Dataset) -> tuple[Self, Dataset]:
        """Return this embedder adapted to the items of all splits, and their lazy embeddings."""
        assert dataset.items is not None
        dataset.items.warn_unknown_files()
        embedder = self.adapt_to_dataset(dataset.items)
        return embedder, dataset.map_splits(embedder._embed_source)

    def _embed_source(self, source: Source) -> Source:
        self.require_one_row_per_item()
        self.register_weights_path()
        settings, parameters = self.settings_, self.schema_.provenance.parameters
        provenance = replace(source.schema.provenance, embedder=settings, parameters=parameters)
        schema = Schema((self._embedding_dim,), target=source.schema.target, provenance=provenance)
        return map_items(source, partial(self.embed_items, job_size=source.row_count or 0), schema)

    def embed_items(
        self, items: Iterable[Any], job_size: int, precision: str | None = None
    ) -> ResultStream:
        """Yield each item's embedding or decoding error, in order.

        `job_size` is the item count of the entire job, and may determine the batch size.
        """
        raise NotImplementedError

    def adapt_to_dataset(self, items: Iterable[object], settings: JsonDict | None = None) -> Self:
        """Return an embedder with dataset-dependent values from `settings`, or else `items`."""
        return self

    def adapt_to_provenance(self, provenance: Provenance) -> Self:
        """Return an embedder that loads the weights recorded in `provenance`."""
        return self

    def require_one_row_per_item(self) -> None:
        """Raise FxError unless each item produces exactly one row."""

    def register_weights_path(self) -> None:
        """Record the path of local weights in the cache, since outputs do not store it."""
        if isinstance(weights_name := getattr(self, "weights", None), str | os.PathLike):
            cache_weights_path(weights_name, self.settings_["weights_sha256"])

    def set_params(self, **parameters: object) -> Self:
        if not self.requires_fit and parameters.keys() - {"batch_size", "precision"}:
            self._reset_state()
        super().set_params(**parameters)
        if self._state and not self.requires_fit:
            self.check_parameters()
        return self

    def ensure_ready(self) -> None:
        """Load the weights on first use."""
        if self._state or self.requires_fit:
            return self.require_fitted()
        with _load_lock:  # Several threads may make the first call concurrently.
            if not self._state:
                fitted_copy = clone(self).fit()
                self.borrows_gpu_ = fitted_copy.borrows_gpu_
                self.share_state(fitted_copy)

    # Subclass hooks.

    def _load_state(self, X: object) -> None:
        raise NotImplementedError

    def _validate_items(self, X: Any) -> Sequence[object]:
        """Convert `X` to the items that `embed_items` accepts."""
        raise NotImplementedError

    @property
    def _embedding_dim(self) -> int:
        raise NotImplementedError

    # Shared helpers.

    def _reload_state(self, load_state: Callable[[], None]) -> Self:
        self.check_parameters()
        with restore_on_error(self), torch.inference_mode(False), use_cpu_by_default():
            self._reset_state()
            self._set_buffers(anchor=torch.empty(0))
            load_state()
            return self.move_to_device(self.device)

    def _unwrap_results(self, results: ResultStream, item_count: int | None) -> Iterable[Any]:
        """Yield the values of `results`, with a progress bar and a warning for each notice."""
        notices: dict[str, Collection[str]] = {}
        row_index = 0
        progress = make_progress_bar("Embedding", item_count, self.modality)
        with progress as progress_bar, closing(results):
            for row_index, result in enumerate(results):
                if isinstance(result, DecodeError):
                    raise result.attach_row(row_index)
                if result.notices:
                    notices[f"row {row_index}"] = result.notices
                progress_bar.update()
                yield result.values
        for line in format_notices(notices, row_index + 1, self.modality):
            warnings.warn(line, stacklevel=4)

    def _stack_rows(self, rows: Iterable[np.ndarray], X: object) -> Any:
        matrix = np.fromiter(rows, np.dtype((np.float32, (self._embedding_dim,))))
        return match_input_type(torch.from_numpy(matrix), X)

    def _get_compute_device(self) -> torch.device:
        """Use the GPU even for one item, so that features do not depend on the item count."""
        return resolve_device("auto") if self.borrows_gpu_ else self.device_

    def _translate_oom_error(self) -> AbstractContextManager[None]:
        return translate_oom_error(type(self).__name__, "free some of it")

    def _get_output_names(self, input_features: object) -> list[str]:
        return [f"embedding_{index}" for index in range(self._embedding_dim)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if not self.requires_fit:
            self.ensure_ready()  # Otherwise `.to(device)` has no tensors to move.
        return super()._apply(fn, recurse)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """Load the weights first: torch.export calls this before tracing, when it is still safe."""
        if not self.requires_fit:
            self.ensure_ready()
        return super().named_modules(*args, **kwargs)

    def _save_to_state_dict(self, *args: Any) -> None:
        if not self.requires_fit:
            self.ensure_ready()
        super()._save_to_state_dict(*args)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = self.requires_fit
        return tags


def list_items(X: Any, modality: Modality) -> list[Any]:
    """List the items of a directory, an archive or a frame, a single file, or the elements of X."""
    is_path = isinstance(X, str | os.PathLike) and not is_url(X)
    is_collection = is_path and (Path(X).is_dir() or get_archive_format(Path(X).name))
    table = None if isinstance(X, list | tuple | np.ndarray) else convert_file_table(X)
    if is_collection or table is not None:
        files = load_items(Location(X if table is None else table), ReadOptions(), modality)
        files.warn_unknown_files()
        return list(files)
    if getattr(X, "ndim", 1) == 2 and X.shape[1] == 1:
        X = np.asarray(X)[:, 0]
    return [X] if is_file(X) else list(require_row_order(X))


def require_row_order[T](X: T) -> T:
    """Return `X`, or raise FxError for a mapping or a set, which have no row order."""
    if isinstance(X, Mapping | Set):
        raise FxError(f"X is a {type(X).__name__}: give a list of the items to embed")
    return X

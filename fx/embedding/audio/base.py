"""Base class of audio embedders: their input types, and their output by frame."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fx.core.state import Fitted
from fx.embedding.base import Embedder, list_items
from fx.exceptions import FxError
from fx.io.audio import validate_clip
from fx.io.errors import DecodeError, is_file, read_file_object
from fx.io.item_results import ItemResult
from fx.runtime.arrays import match_input_type
from fx.typing import DataLike


class BaseAudioEmbedder(Embedder):
    """An embedder of clips. With the pooling "none", a clip's result has one row per frame."""

    modality = "sounds"

    _sample_rate = Fitted[int]()
    _pooling = Fitted[str]()

    def transform(self, X: DataLike) -> Any:
        """Return one row per clip. With `pooling="none"`, return a (frames, features) array
        per clip: stacked if `X` is an array, and otherwise in a list.
        """
        self.ensure_ready()
        if self._pooling != "none":
            return super().transform(X)
        clips = self._validate_items(X)
        frames = list(self._unwrap_results(self.embed_items(clips, len(clips)), len(clips)))
        return match_input_type(torch.from_numpy(np.stack(frames)), X) if _is_batch(X) else frames

    def require_one_row_per_item(self) -> None:
        if self.settings_["pooling"] == "none":
            raise FxError("a file has one row for each clip, so pooling must not be none")

    def _validate_items(self, X: Any) -> list[object]:
        if _is_batch(X):
            if X.ndim not in (1, 2):
                raise FxError(f"expected shape (clips, samples), got {tuple(X.shape)}")
            X = [X] if X.ndim == 1 else list(X.detach().cpu() if isinstance(X, Tensor) else X)
        items = []
        for row, item in enumerate([X] if _is_samples_and_rate(X) else list_items(X, "sounds")):
            try:
                pair = item if _is_samples_and_rate(item) else (item, self._sample_rate)
                items.append(read_file_object(item) if is_file(item) else validate_clip(*pair))
            except ValueError as error:
                raise FxError(f"X, row {row}: {error}") from None
        return items

    def _attach_sample_rate(self, item: object) -> object:
        """Return an array as an (array, rate) pair, and any other `item` unchanged."""
        return validate_clip(item, self._sample_rate) if _is_batch(item) else item


def require_waveforms(x: Tensor) -> None:
    if x.ndim != 2 or not x.is_floating_point() or not x.shape[1]:
        raise FxError(f"expected floats of shape (clips, samples), got {tuple(x.shape)}")


def validate_result(x: np.ndarray, item: object, notices: set[str]) -> ItemResult | DecodeError:
    reason = "its samples are far too large: they should lie between -1 and 1"
    return ItemResult(x, notices) if np.isfinite(x).all() else DecodeError(item, reason)


def _is_batch(X: object) -> bool:
    return isinstance(X, Tensor) or (isinstance(X, np.ndarray) and X.dtype.kind in "fiu")


def _is_samples_and_rate(X: object) -> bool:
    """Return whether `X` is a (samples, rate) pair, as soundfile and librosa return."""
    return isinstance(X, tuple) and len(X) == 2 and isinstance(X[1], int | np.integer)

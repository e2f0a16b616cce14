"""Mel-frequency cepstral coefficients of audio."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, chain
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from fx.core.parameters import Count, Device, NonNegative, Positive
from fx.core.state import Fitted
from fx.embedding.audio import cepstrum
from fx.embedding.audio.base import BaseAudioEmbedder, require_waveforms, validate_result
from fx.embedding.base import ResultStream
from fx.exceptions import FxError
from fx.io.audio import decode_audio
from fx.io.errors import DecodeError
from fx.io.item_results import ItemResult
from fx.runtime.devices import CPU, use_full_precision
from fx.runtime.parallel import get_worker_count, parallel_map
from fx.typing import JsonDict

_CPU_TILE_SIZE = 512
"""Frames per matmul. A tile fits in a core's cache, and its fixed shape fixes the rounding."""

_GPU_TILE_SIZE = 4096
_CLIPS_PER_BATCH = 32
_MAX_CLIP_SAMPLES = 1 << 19  # samples; a longer recording is read as a stream
_MAX_CACHED_LEVELS = 1 << 24  # values, 70 minutes by default; a longer recording is read twice


class MFCC(BaseAudioEmbedder):
    """Mel-frequency cepstral coefficients, as librosa defines them. It needs no `fit`.

    `transform` takes a directory, paths, bytes or open files of WAV, FLAC, Ogg or MP3; an array of
    shape (clips, samples) at `sample_rate`; or a list of arrays, or of (array, rate) pairs.

    Args:
        n_mfcc: How many coefficients to keep.
        sample_rate: The rate in Hz to which audio is resampled.
        pooling: statistics gives each coefficient's mean and then its standard deviation; none
            gives every frame.
        window_ms: The length of a frame, in milliseconds.
        hop_ms: The step from one frame to the next, in milliseconds.
        n_mels: The number of mel bands.
        fmin: The lowest frequency in Hz.
        fmax: The highest frequency in Hz; by default half of the rate.
        deltas: 1 appends each coefficient's first time derivative, and 2 also its second.
        log_mel: Give the bands' levels in decibels instead of the coefficients.
        device: Where to run: cpu or cuda. auto is the CPU, where decoding is most of the work.

    Attributes:
        settings_: The settings that determine the features.
        precision_: The compute dtype of `transform`.

    Examples:
        >>> import numpy as np
        >>> tone = np.sin(np.arange(8000) / 3)
        >>> fx.MFCC().transform([(tone, 8000)]).shape
        (1, 26)
    """

    _window: Tensor
    _filters: Tensor
    _basis: Tensor
    _hop_length = Fitted[int](key="hop")
    _mel_config = Fitted[JsonDict](key="bands")
    _deltas = Fitted[int]()

    def __init__(
        self,
        n_mfcc: Count = 13,
        *,
        sample_rate: Annotated[int, Field(ge=1000, le=768_000)] = 16000,
        pooling: Literal["statistics", "none"] = "statistics",
        window_ms: Annotated[float, Field(gt=0, le=1000)] = 25,
        hop_ms: Positive = 10,
        n_mels: Annotated[int, Field(ge=1, le=1024)] = 40,
        fmin: NonNegative = 0,
        fmax: Positive | None = None,
        deltas: Annotated[int, Field(ge=0, le=2)] | bool = 0,
        log_mel: bool = False,
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.n_mfcc = n_mfcc
        self.sample_rate = sample_rate
        self.pooling = pooling
        self.window_ms = window_ms
        self.hop_ms = hop_ms
        self.n_mels = n_mels
        self.fmin = fmin
        self.fmax = fmax
        self.deltas = deltas
        self.log_mel = log_mel
        self.device = device

    def forward(self, x: Tensor) -> Tensor:
        """Compute differentiable features for `x` of shape (clips, samples), at `sample_rate`."""
        self.ensure_ready()
        require_waveforms(x)
        x = x if x.dtype == torch.float64 else x.float()
        frames = F.pad(x, [self._padding] * 2).unfold(1, len(self._window), self._hop_length)
        levels = cepstrum.compute_log_mel(frames, self._window, self._filters)
        floor = levels.amax(dim=(1, 2), keepdim=True) - cepstrum.DYNAMIC_RANGE
        features = levels.maximum(floor) @ self._basis.to(x.dtype)
        features = cepstrum.append_deltas(features, self._deltas, 0, features.shape[1] - 1)
        if self._pooling == "none":
            return features
        mean = features.mean(dim=1, keepdim=True)
        # The gradient of a norm is zero for silence, whereas that of a square root is infinite.
        std = torch.linalg.vector_norm(features - mean, dim=1) / features.shape[1] ** 0.5
        return torch.cat([mean[:, 0], std], dim=1)

    def embed_items(
        self, items: Iterable[object], job_size: int, precision: str | None = None
    ) -> ResultStream:
        self.ensure_ready()
        items = map(self._attach_sample_rate, items)
        batches, is_cpu = batched(items, _CLIPS_PER_BATCH), self.device_ == CPU
        n_jobs = get_worker_count() if is_cpu else 1
        with self._translate_oom_error():
            for batch in parallel_map(self._embed_batch, batches, enabled=is_cpu, prefetch=n_jobs):
                for result in batch:
                    is_done = isinstance(result, ItemResult | DecodeError)
                    yield result if is_done else self._embed_recording(result, n_jobs)

    # Short clips, in batches.

    def _embed_batch(self, items: Sequence[object]) -> list[Any]:
        """Return each item's result, or the item itself if it is a long recording."""
        results, clips, notices = list(items), {}, [set[str]() for _ in items]
        for index, item in enumerate(items):
            try:
                if (clip := self._decode_short_clip(item, notices[index])) is not None:
                    clips[index] = clip
            except DecodeError as error:
                results[index] = error
        if clips:
            with use_full_precision(self.device_):
                for index, vector in zip(clips, self._embed_clips([*clips.values()]), strict=True):
                    results[index] = validate_result(vector, items[index], notices[index])
        return results

    def _decode_short_clip(self, item: object, notices: set[str]) -> np.ndarray | None:
        blocks, length = [], 0
        for block in decode_audio(item, self._sample_rate, notices):
            blocks.append(block)
            if (length := length + len(block)) > _MAX_CLIP_SAMPLES:
                return None
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def _embed_clips(self, clips: list[np.ndarray]) -> Iterable[np.ndarray]:
        """Embed `clips` as one signal, separated by zeros and aligned to frame boundaries."""
        hop, n_fft, device = self._hop_length, len(self._window), self.device_
        padded_lengths = np.array([len(clip) + 2 * self._padding for clip in clips])
        n_frames, n_hops = 1 + (padded_lengths - n_fft) // hop, -(-padded_lengths // hop)
        starts, ends = n_hops.cumsum() - n_hops, n_frames.cumsum()
        signal = np.zeros(n_hops.sum() * hop + n_fft, np.float32)
        for clip, start in zip(clips, starts * hop + self._padding, strict=True):
            signal[start : start + len(clip)] = clip
        indices = np.repeat(np.arange(len(clips)), n_frames)
        offsets = (ends - n_frames)[indices]
        frame_indices = np.arange(len(indices)) - offsets + starts[indices]
        arrays = (indices, offsets, ends[indices] - 1, frame_indices, n_frames)
        clip_indices, *bounds, rows, lengths = (torch.from_numpy(x).to(device) for x in arrays)
        levels = self._compute_levels(signal)[rows]
        peaks = torch.segment_reduce(levels.amax(dim=1), "max", lengths=lengths, unsafe=True)
        features = self._apply_dct(levels, peaks[clip_indices, None])
        features = cepstrum.append_deltas(features, self._deltas, *bounds)
        if self._pooling == "none":
            return np.split(features.cpu().numpy(), ends[:-1])
        mean = torch.segment_reduce(features.double(), "mean", lengths=lengths, unsafe=True)
        squares = (features - mean[clip_indices]).square()
        variance = torch.segment_reduce(squares, "mean", lengths=lengths, unsafe=True)
        return torch.cat([mean, variance.sqrt()], dim=1).float().cpu().numpy()

    # Long recordings, streamed in constant memory.

    def _embed_recording(self, item: object, worker_count: int) -> ItemResult | DecodeError:
        """Use two passes over the levels, since the floor depends on the recording's peak."""

        def stream_levels() -> Iterator[Tensor]:
            return parallel_map(
                self._compute_levels,
                self._stream_chunks(item, notices),
                enabled=worker_count > 1,
                worker_count=worker_count,  # The caller already holds the thread limit.
                prefetch=worker_count,
            )

        notices: set[str] = set()
        cache: list[Tensor] = []
        n_levels, peak = 0, torch.tensor(-torch.inf, device=self.device_)
        try:
            with use_full_precision(self.device_):
                for chunk in stream_levels():
                    peak, n_levels = peak.maximum(chunk.max()), n_levels + chunk.numel()
                    cache = [*cache, chunk] if n_levels <= _MAX_CACHED_LEVELS else []
                levels = cache or stream_levels()
                chunks = self._stream_deltas(self._apply_dct(x, peak) for x in levels)
                is_pooled = self._pooling != "none"
                features = cepstrum.compute_mean_std(chunks) if is_pooled else torch.cat([*chunks])
        except DecodeError as error:
            return error
        return validate_result(features.cpu().numpy(), item, notices)

    def _stream_chunks(self, item: object, notices: set[str]) -> Iterator[np.ndarray]:
        """Yield overlapping chunks of samples. All but the last hold complete tiles of frames."""
        step, overlap = _CPU_TILE_SIZE * self._hop_length, len(self._window) - self._hop_length
        buffer = padding = np.zeros(self._padding, np.float32)
        for block in chain(decode_audio(item, self._sample_rate, notices), [padding]):
            buffer = np.concatenate([buffer, block])
            if (length := (len(buffer) - max(overlap, 0)) // step * step) > 0:
                yield buffer[: length + overlap]
                buffer = buffer[length:]
        if len(buffer) >= len(self._window):
            yield buffer

    def _stream_deltas(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """Append deltas, buffering the last frames of a chunk until the next one arrives."""
        buffer, radius = None, cepstrum.DELTA_FRAMES // 2
        for chunk in chunks:
            frames = chunk if buffer is None else torch.cat([buffer, chunk])
            features = cepstrum.append_deltas(frames, self._deltas, 0, len(frames) - 1)
            yield features[0 if buffer is None else radius : -radius]
            buffer = frames[-2 * radius :]
        yield features[-radius:]

    # Shared helpers.

    def _compute_levels(self, signal: np.ndarray) -> Tensor:
        """Return the level of each mel band in each frame of `signal`."""
        with use_full_precision(self.device_):
            x = torch.from_numpy(signal).to(self.device_)
            frames = x.unfold(0, len(self._window), self._hop_length)
            return _map_tiles(cepstrum.compute_log_mel, frames, self._window, self._filters)

    def _apply_dct(self, levels: Tensor, peak: Tensor) -> Tensor:
        return _map_tiles(torch.matmul, levels.maximum(peak - cepstrum.DYNAMIC_RANGE), self._basis)

    @property
    def _padding(self) -> int:
        """The zero padding on each side that centers frames on multiples of the hop length."""
        return len(self._window) // 2

    def _load_state(self, X: object) -> None:
        rate, fmax = int(self.sample_rate), float(self.fmax or self.sample_rate / 2)
        n_fft, hop = (round(rate * ms / 1000) for ms in (self.window_ms, self.hop_ms))
        if not self.fmin < fmax <= rate / 2:
            raise FxError(f"fmin should be below fmax, and fmax at most {rate / 2:g} Hz")
        if n_fft < 2 or hop < 1:
            raise FxError("window_ms and hop_ms are shorter than a sample")
        if self.n_mfcc > self.n_mels and not self.log_mel:
            raise FxError(f"n_mfcc should be at most n_mels, {self.n_mels}; got {self.n_mfcc}")
        n_mels = int(self.n_mels)
        filters = cepstrum.build_mel_filters(rate, n_fft, n_mels, self.fmin, fmax)
        if not filters.any(dim=0).all():
            raise FxError(
                f"some of the {n_mels} mel bands are narrower than the frequency resolution of "
                f"window_ms={self.window_ms:g}, and are empty: lower n_mels, or raise window_ms"
            )
        basis = torch.eye(n_mels) if self.log_mel else cepstrum.build_dct_basis(n_mels, self.n_mfcc)
        self._set_buffers(window=torch.hann_window(n_fft), filters=filters, basis=basis)
        self._sample_rate, self._hop_length, self._deltas = rate, hop, int(self.deltas)
        self._pooling = self.pooling
        self._mel_config = {
            "window": n_fft,
            "n_mels": n_mels,
            "range": [float(self.fmin), fmax],
            "n_mfcc": None if self.log_mel else int(self.n_mfcc),
        }

    def _get_output_names(self, input_features: object) -> list[str]:
        prefix = "mfcc" if self._mel_config["n_mfcc"] else "mel"
        deltas = ("", "_delta", "_delta2")[: 1 + self._deltas]
        stats = ("",) if self._pooling == "none" else ("_mean", "_std")
        columns = range(self._basis.shape[1])
        return [f"{prefix}{i}{delta}{stat}" for stat in stats for delta in deltas for i in columns]

    @property
    def _embedding_dim(self) -> int:
        return len(self._get_output_names(None))


def _map_tiles(function: Callable[..., Tensor], rows: Tensor, *args: Tensor) -> Tensor:
    tile_size = _CPU_TILE_SIZE if rows.is_cpu else _GPU_TILE_SIZE
    *tiles, last_tile = rows.split(tile_size)
    if len(last_tile) < tile_size:
        last_tile = F.pad(last_tile, (0, 0, 0, tile_size - len(last_tile)))
    return torch.cat([function(tile, *args) for tile in (*tiles, last_tile)])[: len(rows)]

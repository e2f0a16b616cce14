"""Audio embedding with Whisper's encoder or a model of the wav2vec2 family."""

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fx.core.parameters import Device
from fx.core.state import Fitted
from fx.embedding.audio import segments
from fx.embedding.audio.base import BaseAudioEmbedder, require_waveforms
from fx.embedding.audio.networks import (
    SpeechNetwork,
    create_frame_mask,
    create_network,
    get_layer_count,
)
from fx.embedding.audio.segments import ItemEnd, SegmentFeatures, StreamEntry
from fx.embedding.audio.weights import SpeechModel
from fx.embedding.base import ResultStream
from fx.embedding.network_embedder import NetworkEmbedder
from fx.exceptions import FxError
from fx.runtime.devices import CPU
from fx.runtime.optional_dependencies import import_optional
from fx.runtime.parallel import get_worker_count, parallel_map
from fx.runtime.transfers import AsyncDownload, prefetch_items, upload_tensor
from fx.typing import JsonDict

DEFAULT_WEIGHTS = "openai/whisper-base"

_DEFAULT_PADDING_SECONDS = 3
_CPU_BATCH_FRAMES, _GPU_BATCH_FRAMES = 600, 24_000  # A frame is 20 ms.
# Per group of batches, which bounds the memory and the work that an interrupted job loses.
_CPU_GROUP_FRAMES_PER_CORE, _GPU_GROUP_FRAMES = 6000, 96_000


class _PendingGroup(NamedTuple):
    entries: list[StreamEntry]
    batches: list[dict[int, np.ndarray]]
    download: AsyncDownload


class AudioEmbedder(NetworkEmbedder, BaseAudioEmbedder):
    """A frozen speech network. It needs the extra `audio`, and no `fit`.

    `transform` takes what `MFCC` takes; an array without a rate is at `sample_rate_`. A recording
    is embedded in segments of 30 seconds, and padding is never part of the result.

    Args:
        weights: The hub name or directory of a Whisper, wav2vec2, HuBERT, WavLM, data2vec or
            UniSpeech model.
        revision: The commit, branch or tag of a model on the hub.
        layer: The number of transformer layers to run; by default all. 0 gives their input.
        pooling: mean averages a clip's frames; none gives every frame.
        padding_seconds: For Whisper, the silence after a clip; by default 3. 30 gives the window
            of its training, and is much slower for short clips.
        precision: auto is float16 on a GPU and bfloat16 on a CPU that has it, if the features
            stay the same; or float32.
        device: Where to run: cpu or cuda. auto keeps the module on the CPU, and embeds on a GPU.

    Attributes:
        sample_rate_: The rate in Hz to which audio is resampled.
        settings_: The settings that determine the features.
        precision_: The compute dtype of `transform`.

    Examples:
        >>> import numpy as np
        >>> tone = np.sin(np.arange(8000) / 3)
        >>> [frames] = fx.AudioEmbedder(pooling="none").transform([(tone, 8000)])
        >>> len(frames)
        50
    """

    not_exportable = "its segments and padding depend on the length of each clip"

    weights: str
    _network: SpeechNetwork
    _config = Fitted[JsonDict]()
    _preprocessing = Fitted[JsonDict]()
    _layer = Fitted[int]()
    _padding_seconds = Fitted[int | None]()
    sample_rate_ = Fitted[int]("The rate in Hz to which audio is resampled.")

    def __init__(
        self,
        weights: str = DEFAULT_WEIGHTS,
        *,
        revision: str | None = None,
        layer: Annotated[int, Field(ge=0)] | None = None,
        pooling: Literal["mean", "none"] = "mean",
        padding_seconds: Annotated[int, Field(ge=0, le=30)] | None = None,
        precision: Literal["auto", "float32"] = "auto",
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.weights = weights
        self.revision = revision
        self.layer = layer
        self.pooling = pooling
        self.padding_seconds = padding_seconds
        self.precision = precision
        self.device = device

    def forward(self, x: Tensor) -> Tensor:
        """Compute differentiable features for `x` of shape (clips, samples), at `sample_rate_`."""
        self.ensure_ready()
        require_waveforms(x)
        return self._embed_waveforms(self._network, x.float())

    def embed_items(
        self, items: Iterable[object], job_size: int, precision: str | None = None
    ) -> ResultStream:
        self.ensure_ready()
        dtype = getattr(torch, precision or self.precision_)
        with closing(self._embed_segments(items, dtype)) as entries:
            yield from segments.merge_segments(entries, self._pooling != "none")

    def _embed_segments(
        self, items: Iterable[object], dtype: torch.dtype
    ) -> Generator[SegmentFeatures | ItemEnd, None, None]:
        """On a GPU, decoding overlaps with inference. On the CPU, inference uses all cores."""
        network, is_gpu = self._network, self._get_compute_device() != CPU
        decoded_items = parallel_map(
            partial(segments.read_segments, sample_rate=self._sample_rate, network=network),
            map(self._attach_sample_rate, items),
            enabled=is_gpu,
            worker_count=get_worker_count(per_rank=True),
        )
        cpu_frames = _CPU_GROUP_FRAMES_PER_CORE * get_worker_count()
        groups = segments.split_into_groups(
            chain.from_iterable(decoded_items), network, _GPU_GROUP_FRAMES if is_gpu else cpu_frames
        )
        pending_groups = (self._submit_group(entries, dtype) for entries in groups)
        for group in prefetch_items(pending_groups) if is_gpu else pending_groups:
            rows = group.download.wait().numpy()
            if dtype == torch.float16 and not np.isfinite(rows).all():
                rows = self._submit_group(group.entries, torch.float32).download.wait().numpy()
            yield from self._assign_rows(group, rows)

    def _submit_group(self, entries: list[StreamEntry], dtype: torch.dtype) -> _PendingGroup:
        """Run the network on the segments in `entries`, and start to download the result."""
        device, network = self._get_compute_device(), self._get_inference_network(dtype)
        max_frames = _CPU_BATCH_FRAMES if device == CPU else _GPU_BATCH_FRAMES
        batches = segments.plan_batches(entries, self._network, max_frames)
        clips = [list(batch.values()) for batch in batches]
        rows = self._run_batches(partial(self._embed_clips, network), clips)
        return _PendingGroup(entries, batches, AsyncDownload(rows))

    def _embed_clips(self, network: nn.Module, clips: Sequence[np.ndarray]) -> Tensor:
        """Return the frames of `clips` without padding or, if pooled, their sum for each clip."""
        device, lengths = self._get_compute_device(), [*map(len, clips)]
        x = upload_tensor(torch.from_numpy(segments.pad_segments(clips)), device)
        frames, frame_counts = network(x, lengths), [*map(self._network.count_frames, lengths)]
        if self._pooling == "none":
            return torch.cat([row[:count] for row, count in zip(frames, frame_counts, strict=True)])
        return frames.where(create_frame_mask(frame_counts, device)[..., None], 0).sum(dim=1)

    def _assign_rows(
        self, group: _PendingGroup, rows: np.ndarray
    ) -> Iterator[SegmentFeatures | ItemEnd]:
        """Yield the entries of `group` in order, with each segment replaced by its `rows`."""
        features, end = {}, 0
        for index, segment in chain.from_iterable(batch.items() for batch in group.batches):
            frame_count = self._network.count_frames(len(segment))
            start, end = end, end + (frame_count if self._pooling == "none" else 1)
            features[index] = SegmentFeatures(rows[start:end], frame_count)
        for index, entry in enumerate(group.entries):
            yield entry if isinstance(entry, ItemEnd) else features[index]

    def _embed_waveforms(self, network: nn.Module, x: Tensor) -> Tensor:
        step, length = self._network.segment_step, self._network.segment_length
        starts = range(0, self._network.count_frames(x.shape[1]) * self._network.frame_step, step)
        frames = torch.cat([network(x[:, start : start + length]) for start in starts], dim=1)
        return frames if self._pooling == "none" else frames.mean(dim=1)

    def _embed_probe_samples(self, network: nn.Module) -> Tensor:
        x = _synthesize_vowels(self._sample_rate).to(self._get_compute_device())
        return self._embed_waveforms(network, x).flatten(0, -2)

    def _load_state(self, X: object) -> None:
        import_optional("transformers", "audio")
        name = os.fspath(self.weights)
        model = SpeechModel.from_name(name, self.revision)
        self._config = model.read_config()
        is_whisper = self._config["model_type"] == "whisper"
        if self.padding_seconds is not None and not is_whisper:
            raise FxError(f"padding_seconds applies to Whisper, which {name} is not")
        default_padding = _DEFAULT_PADDING_SECONDS if is_whisper else None
        padding = self.padding_seconds
        self._padding_seconds = default_padding if padding is None else int(padding)
        layer_count = get_layer_count(self._config)
        self._layer = layer_count if self.layer is None else int(self.layer)
        if self._layer > layer_count:
            raise FxError(f"layer should be at most {layer_count} for {name}; got {self.layer}")
        self._preprocessing = model.read_preprocessing(is_whisper=is_whisper)
        self._sample_rate, self._pooling = self._preprocessing["sampling_rate"], self.pooling
        self._commit, self._weights_sha256 = model.commit, model.compute_weights_sha256()
        self._build_modules(model.directory)
        self._n_features = self._network.module.config.hidden_size

    def _build_modules(self, directory: Path | None = None) -> None:
        self._network = create_network(
            self._config, self._preprocessing, self._layer, self._padding_seconds, directory
        )

    def _has_matching_modules(self, state: dict[str, Tensor]) -> bool:
        """Rebuild the network for any state dict, since equal shapes may have other settings."""
        return False


def _synthesize_vowels(sample_rate: int) -> Tensor:
    """Return one second each of a few harmonic sounds of varying pitch and level, with noise."""
    rng, time = np.random.default_rng(0), np.arange(sample_rate) / sample_rate
    pitches_hz, harmonics = np.array([[100], [160], [250]]), np.arange(1, 13)[:, None, None]
    phases = 2 * np.pi * pitches_hz * (time + time**2 / 8) * harmonics
    amplitudes = rng.uniform(size=(len(harmonics), len(pitches_hz), 1)) / harmonics
    vowels = (amplitudes * np.sin(phases)).sum(axis=0) * np.sin(3 * np.pi * time) ** 2
    return torch.from_numpy(vowels / 5 + rng.normal(size=vowels.shape) / 500).float()

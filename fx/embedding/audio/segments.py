"""Conversion of sounds to batches of segments of bounded length, and of their features back."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from fx.embedding.audio.base import validate_result
from fx.embedding.audio.networks import SpeechNetwork
from fx.embedding.base import ResultStream
from fx.io.audio import decode_audio
from fx.io.errors import DecodeError

_MAX_PADDING_FRACTION = 0.25


class ItemEnd(NamedTuple):
    """The marker that follows the segments of `item` in a stream."""

    item: object
    notices: set[str]
    error: DecodeError | None = None


class SegmentFeatures(NamedTuple):
    values: np.ndarray  # all frames, or one row with their sum
    frame_count: int


type StreamEntry = np.ndarray | ItemEnd


def read_segments(item: object, sample_rate: int, network: SpeechNetwork) -> Iterator[StreamEntry]:
    """Return the segments of `item` and then its end. Only a long recording is decoded lazily."""
    entries = _iter_segments(item, sample_rate, network)
    return chain(list(islice(entries, 2)), entries)


def _iter_segments(item: object, rate: int, network: SpeechNetwork) -> Iterator[StreamEntry]:
    notices: set[str] = set()
    buffer, is_split = np.empty(0, np.float32), False
    try:
        for block in decode_audio(item, rate, notices):
            buffer = np.concatenate([buffer, block])
            while len(buffer) >= network.segment_length:
                yield buffer[: network.segment_length]
                buffer, is_split = buffer[network.segment_step :], True
    except DecodeError as error:
        yield ItemEnd(item, notices, error)
        return
    if not is_split or len(buffer) >= network.frame_length:  # The rest holds another frame.
        yield buffer
    yield ItemEnd(item, notices)


def split_into_groups(
    entries: Iterable[StreamEntry], network: SpeechNetwork, max_frames: int
) -> Iterator[list[StreamEntry]]:
    """Yield consecutive `entries` with about `max_frames`, within which batches are formed."""
    group, frame_count = [], 0
    for entry in entries:
        group.append(entry)
        frame_count += 1 if isinstance(entry, ItemEnd) else network.count_padded_frames(len(entry))
        if frame_count >= max_frames:
            yield group
            group, frame_count = [], 0
    if group:
        yield group


def plan_batches(
    group: Sequence[StreamEntry], network: SpeechNetwork, max_frames: int
) -> list[dict[int, np.ndarray]]:
    """Return batches of segments of similar length, longest first, by their index in `group`."""
    segments = [(i, entry) for i, entry in enumerate(group) if not isinstance(entry, ItemEnd)]
    batches: list[dict[int, np.ndarray]] = []
    batch_frames = 0  # per row of the last batch
    for index, segment in sorted(segments, key=lambda pair: -len(pair[1])):
        frame_count = network.count_padded_frames(len(segment))
        min_frames = batch_frames * (1 - _MAX_PADDING_FRACTION * network.can_mask_padding)
        is_full = not batches or (len(batches[-1]) + 1) * batch_frames > max_frames
        if is_full or frame_count < min_frames:
            batches.append({})
            batch_frames = frame_count
        batches[-1][index] = segment
    return batches


def pad_segments(segments: Sequence[np.ndarray]) -> np.ndarray:
    batch = np.zeros((len(segments), max(map(len, segments))), np.float32)
    for row, segment in zip(batch, segments, strict=True):
        row[: len(segment)] = segment
    return batch


def merge_segments(entries: Iterable[SegmentFeatures | ItemEnd], is_pooled: bool) -> ResultStream:
    """Yield the mean or the concatenation of each item's frames."""
    parts: list[np.ndarray] = []
    frame_count = 0
    for entry in entries:
        if isinstance(entry, SegmentFeatures):
            parts.append(entry.values)
            frame_count += entry.frame_count
            if is_pooled:
                parts = [np.sum(parts, axis=0, dtype=np.float64)]
            continue
        if entry.error is not None:
            yield entry.error
        else:
            values = parts[0][0] / frame_count if is_pooled else np.concatenate(parts)
            yield validate_result(values.astype(np.float32, copy=False), entry.item, entry.notices)
        parts, frame_count = [], 0

"""Block-wise audio decoding of files and arrays to mono float32 at a given sample rate."""

import math
import threading
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from fx.exceptions import FxError
from fx.io.audio_files import BLOCK_LENGTH, Block, read_blocks
from fx.io.errors import DecodeError, open_item

SUFFIXES = {".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"}
SUFFIXES |= {".m4a", ".m4b", ".aac", ".mka", ".weba", ".wma", ".amr"}
VALID_RATES = range(1000, 768_001)
MAX_CHANNELS = 64
CANCELLATION_WARNING = "were nearly silent once the channels were averaged, as when one is inverted"

_MIN_MIXED_POWER = 0.05  # as a fraction of the power of uncorrelated channels
_resamplers = threading.local()


def decode_audio(item: object, rate: int, messages: set[str] | None = None) -> Iterator[np.ndarray]:
    """Yield mono blocks at `rate` from a path, a file's bytes or an (array, sample rate) pair.

    As in librosa, the channels are averaged, and the length is rounded up when the rate changes.
    Warnings for the user are added to `messages`.
    """
    messages = set() if messages is None else messages
    if isinstance(item, tuple):
        array, in_rate = item
        starts = range(0, len(array), BLOCK_LENGTH)
        blocks = ((array[start : start + BLOCK_LENGTH], in_rate) for start in starts)
        try:
            yield from _convert_blocks(blocks, rate, messages)
        except ValueError as error:
            raise DecodeError(item, str(error)) from None
        return
    with open_item(item, buffering=0) as file:
        yield from _convert_blocks(read_blocks(file, messages), rate, messages)


def validate_clip(array: object, rate: int) -> tuple[np.ndarray, int]:
    """Validate `array`, and return it in channels-last layout together with `rate`."""
    array = np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)
    channel_count = min(array.shape) if array.ndim == 2 else 1
    # A list of integers becomes int64, which does not define a full-scale amplitude.
    is_valid_dtype = array.dtype.kind == "f" or array.dtype.name in ("uint8", "int16", "int32")
    if array.ndim not in (1, 2) or channel_count > MAX_CHANNELS or not is_valid_dtype:
        raise FxError(
            "a clip should be floats, uint8, int16 or int32 with a time axis and an optional "
            f"channel axis; got {array.dtype} of shape {array.shape}"
        )
    return (array.T if array.shape[0] < array.shape[-1] else array), int(rate)


def _convert_blocks(blocks: Iterable[Block], rate: int, messages: set[str]) -> Iterator[np.ndarray]:
    """Downmix and resample `blocks`. Concatenated streams may differ in sample rate."""
    powers = np.zeros(2)  # of the channel mean, and its expected value for uncorrelated channels
    is_empty = True
    for in_rate, rate_blocks in groupby(filter(lambda block: block[0].size, blocks), itemgetter(1)):
        is_empty = False
        mono_blocks = (_mix_channels(block, powers) for block, _ in rate_blocks)
        yield from _resample_blocks(mono_blocks, in_rate, rate)
    if is_empty:
        raise ValueError("it has no samples")
    if powers[0] < _MIN_MIXED_POWER * powers[1]:
        messages.add(CANCELLATION_WARNING)


def _resample_blocks(blocks: Iterator[np.ndarray], in_rate: int, rate: int) -> Iterator[np.ndarray]:
    if in_rate not in VALID_RATES:
        raise ValueError(f"its rate, {in_rate:,} Hz, is not between 1 and 768 kHz")
    resampler = None if in_rate == rate else _acquire_resampler(in_rate, rate)
    in_count = out_count = 0
    block = next(blocks, None)
    while block is not None:
        samples, block = block, next(blocks, None)
        in_count += len(samples)
        if resampler is not None:
            samples = resampler.resample_chunk(samples, last=block is None)
        pad_length = math.ceil(in_count * rate / in_rate) - out_count - len(samples)
        if block is None and pad_length:
            samples = np.pad(samples, (0, pad_length)) if pad_length > 0 else samples[:pad_length]
        out_count += len(samples)
        yield samples
    if resampler is not None:
        resampler.clear()
        _resamplers.idle = ((in_rate, rate), resampler)


def _mix_channels(block: np.ndarray, powers: np.ndarray) -> np.ndarray:
    """Return the channel mean in float32, and update `powers` to detect phase cancellation."""
    x = block.astype(np.float32, copy=False)
    if block.dtype.kind != "f":
        full_scale = 2.0 ** (8 * block.itemsize - 1)
        x *= 1 / full_scale
        if block.dtype.kind == "u":
            x -= 1
    elif not np.isfinite(x).all():
        raise ValueError("it has samples that are NaN or infinite")
    if x.ndim == 1:
        return x
    if (channel_count := x.shape[1]) > MAX_CHANNELS:
        raise ValueError(f"it has {channel_count} channels, and the limit is {MAX_CHANNELS}")
    # A product, because NumPy's mean over so short an axis is ten times slower.
    mono_block = x @ np.full(channel_count, 1 / channel_count, np.float32)
    powers += np.vdot(mono_block, mono_block), np.vdot(x, x) / channel_count**2
    return mono_block


def _acquire_resampler(in_rate: int, rate: int) -> Any:
    """Reuse this thread's resampler if possible: creating one costs more than a short clip."""
    import soxr

    rates, resampler = vars(_resamplers).pop("idle", (None, None))
    return resampler if rates == (in_rate, rate) else soxr.ResampleStream(in_rate, rate, 1)

"""Reading audio files with libsndfile or FFmpeg.

libsndfile is faster and reads most files, but stops silently at the length in the header or at a
second stream. FFmpeg decodes such files, and the formats that libsndfile lacks.
"""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

MAX_HOURS = 100
BLOCK_LENGTH = 1 << 19  # samples of each channel
TRUNCATION_WARNING = "were shorter than the header says, so they may be truncated"

_LENGTH_TOLERANCE = 0.2  # seconds; a codec's delay and padding are less
# A playlist in another format could make FFmpeg open other files, or connections.
_FFMPEG_OPTIONS = {"format_whitelist": "wav,flac,ogg,mp3,mov,aac,matroska,asf,amr"}

Block = tuple[np.ndarray, int]
"""Samples of shape (time,) or (time, channels), and their rate."""


def read_blocks(file: BinaryIO, messages: set[str]) -> Iterator[Block]:
    """Yield all samples of `file` in blocks. Add a warning to `messages` if it is truncated."""
    has_wrong_length = _has_samples_beyond_header(file, messages)
    reader = None if has_wrong_length else _open_with_libsndfile(file)
    if reader is None:
        yield from _decode_with_ffmpeg(file, {"ignore_length": "1"} if has_wrong_length else {})
        return
    with reader:
        duration = reader.frames / reader.samplerate
        is_stream = reader.format in ("OGG", "MP3", "FLAC")
        if duration > MAX_HOURS * 3600 and reader.frames < 2**62:
            raise ValueError(f"it is longer than {MAX_HOURS} hours")
        if is_stream and _measure_duration(file) > duration + _LENGTH_TOLERANCE:
            yield from _decode_with_ffmpeg(file, {})
            return
        # libsndfile copies 16-bit samples 8 times faster than it converts them to float.
        frame_count, dtype = reader.frames, "int16" if reader.subtype == "PCM_16" else "float32"
        while frame_count > 0 and len(block := reader.read(min(frame_count, BLOCK_LENGTH), dtype)):
            frame_count -= len(block)
            yield block, reader.samplerate


def _has_samples_beyond_header(file: BinaryIO, messages: set[str]) -> bool:
    """Return whether a WAV file's data chunk is followed by bytes that are not a chunk or tag."""
    file_size, start = file.seek(0, io.SEEK_END), file.seek(0)
    chunk_id, chunk_end = b"", 12
    if file.read(4) == b"RIFF":
        while chunk_id != b"data" and (start := file.seek(chunk_end)) + 8 <= file_size:
            chunk_id, size = struct.unpack("<4sI", file.read(8))
            chunk_end = start + 8 + size + size % 2
        file.seek(min(chunk_end, file_size))
    trailer = file.read(8) if chunk_id == b"data" else b""
    file.seek(0)
    if chunk_id == b"data" and chunk_end > file_size + 1 and size < 2**31 - 4096:  # not "unknown"
        messages.add(TRUNCATION_WARNING)
    if trailer.startswith(b"RIFF"):
        raise ValueError("it is several concatenated WAV files, of which only the first is valid")
    is_tag = trailer[:3] in (b"ID3", b"TAG") or trailer.startswith(b"APETAG")
    has_chunk_name = trailer[:4].rstrip().replace(b"_", b"").isalnum()
    is_chunk = has_chunk_name and int.from_bytes(trailer[4:], "little") <= file_size - chunk_end
    return file_size - chunk_end > 512 and chunk_id == b"data" and not (is_tag or is_chunk)


def _open_with_libsndfile(file: BinaryIO) -> Any:
    import soundfile

    class Stream(soundfile.SoundFile):
        def seekable(self) -> bool:
            """Stop soundfile from seeking after each read, which corrupts MP3 frames."""
            return False

    try:
        # Reading by file descriptor releases the GIL.
        return Stream(file.fileno() if isinstance(file, io.FileIO) else file, closefd=False)
    except soundfile.LibsndfileError:
        return None


@contextmanager
def _open_with_ffmpeg(file: BinaryIO, options: dict[str, str]) -> Iterator[Any]:
    """Yield the container, then restore the file position, on which libsndfile depends."""
    import av

    position = file.tell()
    file.seek(0)
    try:
        with av.open(file, "r", container_options=_FFMPEG_OPTIONS | options) as container:
            if not container.streams.audio:
                raise ValueError("it has no audio stream")
            yield container
    except av.FFmpegError as error:
        raise ValueError(f"not a whole WAV, MP3 or other audio file ({error.strerror})") from None
    file.seek(position)


def _measure_duration(file: BinaryIO) -> float:
    """Return the total duration of the packets in seconds, without decoding them."""
    with _open_with_ffmpeg(file, {}) as container:
        stream = container.streams.audio[0]
        return float(sum(p.duration or 0 for p in container.demux(stream)) * stream.time_base)


def _decode_with_ffmpeg(file: BinaryIO, options: dict[str, str]) -> Iterator[Block]:
    chunks: list[np.ndarray] = []  # Frames are too short to be worth converting one by one.
    layout, length, duration = (0, 0), 0, 0.0
    with _open_with_ffmpeg(file, options) as container:
        for frame in container.decode(audio=0):
            frame_layout = (frame.sample_rate, frame.layout.nb_channels)
            if chunks and (frame_layout != layout or length >= BLOCK_LENGTH):
                yield np.concatenate(chunks), layout[0]
                chunks, length = [], 0
            if (duration := duration + frame.samples / frame.sample_rate) > MAX_HOURS * 3600:
                raise ValueError(f"it is longer than {MAX_HOURS} hours")
            layout, length, samples = frame_layout, length + frame.samples, frame.to_ndarray()
            chunks.append(samples.T if frame.format.is_planar else samples.reshape(-1, layout[1]))
    if chunks:
        yield np.concatenate(chunks), layout[0]

"""Audio files are decoded completely, for every container and codec."""

import io
import struct
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

import fx
from fx.io.audio import decode_audio

SAMPLE_RATE = 16000


def make_tone(seconds, frequency=440):
    return (
        np.sin(np.arange(int(seconds * SAMPLE_RATE)) * 2 * np.pi * frequency / SAMPLE_RATE) / 2
    ).astype("f4")


def encode_audio(waveform, file_format, **options):
    soundfile.write(buffer := io.BytesIO(), waveform, SAMPLE_RATE, format=file_format, **options)
    return buffer.getvalue()


def encode_with_ffmpeg(waveform, file_format, codec):
    with av.open("encoded", "w", format=file_format) as container:
        stream = container.add_stream(codec, rate=SAMPLE_RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(waveform[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = SAMPLE_RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return Path("encoded").read_bytes()


def remove_xing_frame(waveform):
    noise = (
        np.random.default_rng(0).normal(size=SAMPLE_RATE).astype("f4") / 5
    )  # at a far higher bit rate
    mp3_bytes = encode_audio(np.r_[noise, waveform[SAMPLE_RATE:]], "MP3", bitrate_mode="VARIABLE")
    return mp3_bytes[mp3_bytes.index(mp3_bytes[:2], mp3_bytes.index(b"LAME")) :]


def shorten_wav_header(waveform):
    wav_bytes = bytearray(encode_audio(waveform, "WAV"))
    struct.pack_into("<I", wav_bytes, wav_bytes.index(b"data") + 4, 2 * SAMPLE_RATE)
    struct.pack_into("<I", wav_bytes, 4, 36 + 2 * SAMPLE_RATE)
    return bytes(wav_bytes)


ENCODERS = {
    "joined.ogg": lambda x: (
        encode_audio(x[:SAMPLE_RATE], "OGG") + encode_audio(x[SAMPLE_RATE:], "OGG")
    ),
    "joined.mp3": lambda x: (
        encode_audio(x[:SAMPLE_RATE], "MP3") + encode_audio(x[SAMPLE_RATE:], "MP3")
    ),
    "variable.mp3": remove_xing_frame,
    "padded.mp3": lambda x: b"ID3\3\0\0\0\0\0\x0a" + bytes(700) + encode_audio(x, "MP3"),
    "short_header.wav": shorten_wav_header,
    "aac.m4a": lambda x: encode_with_ffmpeg(x, "ipod", "aac"),
    "flac.oga": lambda x: encode_with_ffmpeg(x, "ogg", "flac"),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_audio_is_decoded_completely(name, working_directory):
    Path(name).write_bytes(ENCODERS[name](np.r_[make_tone(4), make_tone(1, 2000)]))
    waveform = np.concatenate([*decode_audio(name, SAMPLE_RATE)])
    assert len(waveform) / SAMPLE_RATE == pytest.approx(5, abs=0.35)
    spectrum = np.abs(np.fft.rfft(waveform[-3 * SAMPLE_RATE // 4 : -SAMPLE_RATE // 4]))
    assert 2 * spectrum.argmax() == pytest.approx(2000, abs=4)
    Path("encoded").unlink(missing_ok=True)
    np.testing.assert_array_equal(fx.MFCC().transform("."), fx.MFCC().transform(name))


def test_canceling_channels_and_truncated_audio_warn(working_directory):
    tone = make_tone(1)
    with pytest.warns(UserWarning, match="1 of 2 sounds was nearly silent.*row 1"):
        fx.MFCC().transform([encode_audio(np.c_[tone, sign * tone], "WAV") for sign in (1, -1)])
    with pytest.warns(UserWarning, match="shorter than the header says"):
        fx.MFCC().transform(encode_audio(tone, "WAV")[:9000])


def test_channel_limit_applies_to_files():
    assert len(fx.MFCC().transform(encode_audio(np.ones((900, 64)) / 2, "WAV"))) == 1
    with pytest.raises(ValueError, match="65 channels, and the limit is 64"):
        fx.MFCC().transform(encode_audio(np.ones((900, 65)) / 2, "WAV"))


def test_playlist_is_rejected(working_directory):
    Path("real.wav").write_bytes(encode_audio(make_tone(1), "WAV"))
    Path("list.mp3").write_text("ffconcat version 1.0\nfile real.wav\n")
    with pytest.raises(ValueError, match="not a whole"):
        fx.MFCC().transform("list.mp3")

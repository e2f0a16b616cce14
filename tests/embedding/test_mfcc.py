import io
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import fx
from fx.embedding.audio import mfcc

LIBROSA_REFERENCE = dict(np.load(Path(__file__).with_name("librosa_reference.npz")))


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def test_mfcc_matches_librosa():
    clip, expected = (LIBROSA_REFERENCE["sound"], 8000), LIBROSA_REFERENCE["usual"]
    frame_embedder = fx.MFCC(pooling="none", deltas=2)
    for actual in (
        frame_embedder.transform(clip)[0],
        frame_embedder(torch.tensor(LIBROSA_REFERENCE["at_16000"])[None])[0],
    ):
        for column_slice in (slice(13), slice(13, 26), slice(26, 39)):
            assert_close(actual[:, column_slice], expected[:, column_slice])
    expected_statistics = np.r_[expected[:, :13].mean(axis=0), expected[:, :13].std(axis=0)]
    assert_close(fx.MFCC().transform(clip)[0], expected_statistics)
    assert_close(
        fx.MFCC()(torch.tensor(LIBROSA_REFERENCE["at_16000"])[None])[0], expected_statistics
    )
    mel_options = {"hop_ms": 15, "n_mels": 24, "fmin": 120, "fmax": 3500, "log_mel": True}
    [actual] = fx.MFCC(sample_rate=22050, pooling="none", **mel_options).transform(clip)
    assert_close(actual, LIBROSA_REFERENCE["log_mel"])
    feature_names = fx.MFCC(2, deltas=True).get_feature_names_out()
    assert feature_names[[0, 3, 4]].tolist() == ["mfcc0_mean", "mfcc1_delta_mean", "mfcc0_std"]


@pytest.mark.parametrize("options", [{}, {"deltas": 2}, {"deltas": 1, "pooling": "none"}])
def test_features_are_independent_of_batch(options, rng):
    lengths = [1, 50, 159, 160, 399, 1200, 1440, *rng.integers(1, 9000, 40)]
    clips = [
        rng.normal(size=length).astype("f4") * 10.0 ** rng.integers(-6, 1) for length in lengths
    ]
    clips[8] *= 0
    embedder = fx.MFCC(**options)
    for clip, actual in zip(clips, embedder.transform(clips), strict=True):
        np.testing.assert_array_equal(actual, embedder.transform([clip])[0])
        assert_close(actual, embedder(torch.tensor(clip)[None])[0].numpy(), 1e-5)


@pytest.mark.parametrize("max_cached_levels", [1 << 24, 10])
@pytest.mark.parametrize("options", [{"pooling": "none"}, {}, {"window_ms": 20, "hop_ms": 70}])
def test_streaming_matches_in_memory(options, max_cached_levels, rng, monkeypatch):
    embedder = fx.MFCC(deltas=2, **options)
    clips = [
        rng.normal(size=length) * np.geomspace(1e-6, 1, length)
        for length in (51_200, 53_000, 60_001)
    ]
    expected = embedder.transform([(clip, 22050) for clip in clips] + clips)
    for name, value in (
        ("_MAX_CLIP_SAMPLES", 0),
        ("_CPU_TILE_SIZE", 20),
        ("_MAX_CACHED_LEVELS", max_cached_levels),
    ):
        monkeypatch.setattr(mfcc, name, value)
    monkeypatch.setattr("fx.io.audio.BLOCK_LENGTH", 3001)
    actual = embedder.transform([(clip, 22050) for clip in clips] + clips)
    for streamed_features, in_memory_features in zip(actual, expected, strict=True):
        assert_close(streamed_features, in_memory_features, 1e-5)


def test_long_audio_file_is_not_fully_loaded(working_directory, rng):
    soundfile.write("long.wav", rng.integers(-999, 999, 16000 * 1200, np.int16), 16000)
    embedder = fx.MFCC().fit()
    tracemalloc.start()
    embedder.transform("long.wav")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 16000 * 1200 * 4 / 2


@pytest.mark.parametrize("extension", ["wav", "flac", "ogg", "mp3"])
def test_file_input_matches_array_input(extension, working_directory, rng, monkeypatch):
    monkeypatch.setattr("fx.io.audio_files.BLOCK_LENGTH", 5000)
    stereo_samples = (
        np.sin(np.arange(30_000)[:, None] * [0.05, 0.3]) / 3 + rng.normal(size=(30_000, 2)) / 30
    )
    soundfile.write(path := working_directory / f"a.{extension}", stereo_samples, 44100)
    samples, sample_rate = soundfile.read(path, dtype="float32")
    embedder = fx.MFCC(pooling="none")
    [expected] = embedder.transform((samples.mean(axis=1), sample_rate))
    for X in (
        path,
        working_directory,
        path.read_bytes(),
        io.BytesIO(path.read_bytes()),
        (samples.T, sample_rate),
    ):
        assert_close(embedder.transform(X)[0], expected)


def test_integer_samples_are_scaled_as_pcm(rng):
    samples = rng.integers(-128, 128, (2, 900))
    expected = fx.MFCC().transform(samples / 128)
    for X in (
        (samples + 128).astype("u1"),
        (samples << 8).astype("i2"),
        (samples << 24).astype("i4"),
    ):
        assert_close(fx.MFCC().transform(X), expected)


def test_gradients_pass_gradcheck_and_are_finite_for_silence(rng):
    embedder = fx.MFCC(3, sample_rate=1000, n_mels=4, deltas=1)
    x = torch.tensor(rng.normal(size=(1, 120)), requires_grad=True)
    assert torch.autograd.gradcheck(embedder, x, fast_mode=True)
    silence = torch.zeros(1, 120, requires_grad=True)
    embedder(silence).sum().backward()
    assert silence.grad.isfinite().all()


def test_invalid_parameters_and_clips_raise():
    for options, message in (({"n_mels": 400}, "lower n_mels"), ({"n_mfcc": 41}, "at most n_mels")):
        with pytest.raises(ValueError, match=message):
            fx.MFCC(**options).fit()
    for clip, message in (
        (np.array([0, np.nan]), "NaN"),
        (np.zeros(0), "no samples"),
        (np.full(9, 1e30), "far too large"),
        (np.arange(9), "int64"),
        ((np.zeros(9), 44), "44 Hz"),
        (b"RIFF", "not a whole WAV"),
    ):
        with pytest.raises(ValueError, match=f"X, row 1: .*{message}"):
            fx.MFCC().transform([np.zeros(9), clip])


def test_spoken_digit_accuracy_meets_threshold(data_directory):
    paths = np.array(sorted(data_directory.glob("speech/*/*")))
    labels = np.array([path.parent.name for path in paths])
    test_mask = np.array([int(path.stem[-2:]) < 5 for path in paths])
    model = make_pipeline(fx.MFCC(), StandardScaler(), SVC(C=10)).fit(
        paths[~test_mask], labels[~test_mask]
    )
    assert model.score(paths[test_mask], labels[test_mask]) >= 0.96


def test_commands_accept_audio_input(run_cli, make_audio_files, working_directory):
    paths = make_audio_files(working_directory / "sounds", 12)
    (working_directory / "sounds/low/broken.MP3").write_text("text")
    output = run_cli("embed", "sounds", "--deltas", 1, "--out", "e.parquet", "--logdir", "logs")
    assert "Found 13 sounds: 12 embedded (12 now, 0 before), 1 skipped" in output
    assert "warning" not in output
    expected = fx.MFCC(deltas=1).transform(sorted(paths))
    np.testing.assert_array_equal(fx.read("e.parquet").collect().values, expected)
    make_audio_files(working_directory / "sounds", 1, start=12)
    assert "(1 now, 12 before)" in run_cli("embed", "sounds", "--deltas", 1, "--out", "e.parquet")
    assert "must not be none" in run_cli(
        "embed", "sounds", "--pooling", "none", "--out", "x.npy", fails=True
    )
    pd.DataFrame({"file": paths}).to_csv("list.csv", index=False)
    assert "Found 12 sounds" in run_cli("embed", "list.csv", "--out", "listed.npy")
    for source in ("e.parquet", "sounds"):
        run_cli("fit", "lda", source, "--out", "lda", "--overwrite")
        run_cli("transform", "lda", "sounds", "--out", "f.csv", "--overwrite")
        assert pd.read_csv("f.csv").groupby("label")["lda0"].mean().prod() < 0
    assert "Mapped 13" in run_cli(
        "tsne", "sounds", "--perplexity", 3, "--max-iter", 30, "--out", "m.html"
    )

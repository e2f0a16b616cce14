"""`AudioEmbedder`, against transformers' own processors and models on one clip at a time."""

import json
import shutil
import sys
import tracemalloc
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from speech_model import write_speech_model

import fx

ARCHITECTURES = {
    "whisper": ("whisper", {}),
    "wav2vec2": ("wav2vec2", {}),
    "stable": ("wav2vec2", {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}),
    "hubert": ("hubert", {"conv_pos_batch_norm": True}),
    "wavlm": ("wavlm", {}),
    "data2vec": ("data2vec-audio", {}),
    "unispeech": ("unispeech", {}),
    "unispeech-sat": ("unispeech-sat", {}),
}
FAMILIES = ["whisper", "wav2vec2"]


@pytest.fixture(scope="module")
def get_model(tmp_path_factory):
    @cache
    def write_model(name):
        model_type, settings = ARCHITECTURES[name]
        return write_speech_model(tmp_path_factory.mktemp(name), model_type, **settings)

    return write_model


@pytest.fixture
def make_embedder(get_model):
    def create_embedder(name="whisper", **options):
        options = {"precision": "float32", "device": "cpu"} | options
        return fx.AudioEmbedder(get_model(name), **options)

    return create_embedder


@pytest.fixture
def clips(rng):
    lengths = [3000, 17_000, 641, 3001, 14_000, 3400]
    return [(rng.normal(0.1, rng.uniform(0.01, 0.3), n)).astype("f4") for n in lengths]


@torch.no_grad()
def compute_expected_frames(directory, clips, layer=None, window_seconds=30):
    processor = transformers.AutoFeatureExtractor.from_pretrained(directory)
    model, options = transformers.AutoModel.from_pretrained(directory), {}
    if is_whisper := model.config.model_type == "whisper":
        model, options = model.encoder, {"max_length": 16000 * window_seconds}
        model.config.max_source_positions = 50 * window_seconds
        positions = model.embed_positions.weight[: 50 * window_seconds]
        model.embed_positions = torch.nn.Embedding.from_pretrained(positions)
    frames = []
    for clip in clips:
        inputs = processor(clip, sampling_rate=16000, return_tensors="pt", **options)
        output = model(inputs[model.main_input_name], output_hidden_states=True)
        states = output.last_hidden_state if layer is None else output.hidden_states[layer]
        frames.append(states[0, : -(-len(clip) // 320) if is_whisper else None].numpy())
    return frames


def assert_frames_equal(actual, expected):
    assert [*map(len, actual)] == [*map(len, expected)]
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=2e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_batched_frames_match_transformers(name, make_embedder, clips):
    options = {"padding_seconds": 30} if name == "whisper" else {}
    embedder = make_embedder(name, pooling="none", **options)
    assert_frames_equal(embedder.transform(clips), compute_expected_frames(embedder.weights, clips))


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("name", [*FAMILIES, "stable"])
def test_layer_matches_hidden_states(name, layer, make_embedder, clips):
    embedder = make_embedder(name, layer=layer, pooling="none")
    expected = compute_expected_frames(embedder.weights, clips[:1], layer, window_seconds=4)
    assert_frames_equal(embedder.transform(clips[:1]), expected)


def test_window_is_clip_and_padding_in_whole_seconds(make_embedder, clips):
    embedder = make_embedder(padding_seconds=1, pooling="none")
    expected = [
        *compute_expected_frames(embedder.weights, clips[:1], window_seconds=2),
        *compute_expected_frames(embedder.weights, clips[1:2], window_seconds=3),
    ]
    assert_frames_equal(embedder.transform(clips[:2]), expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_mean_is_independent_of_batch_and_padding(name, make_embedder, rng, monkeypatch):
    monkeypatch.setattr("fx.embedding.audio.embedder._CPU_GROUP_FRAMES_PER_CORE", 300)
    clips = [rng.normal(size=n) / 9 for n in [1, 399, 400, *rng.integers(500, 40_000, 12)]]
    frame_embedder = make_embedder(name, pooling="none")
    expected = [frame_embedder.transform([clip])[0].mean(axis=0) for clip in clips]
    np.testing.assert_allclose(make_embedder(name).transform(clips), expected, atol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_recording_is_embedded_in_segments(name, make_embedder, rng, monkeypatch):
    monkeypatch.setattr("fx.io.audio.BLOCK_LENGTH", 100_001)
    recording = rng.normal(size=490_000).astype("f4") / 9
    embedder = make_embedder(name, pooling="none")
    parts = [recording[: 480_000 if name == "whisper" else 480_080], recording[480_000:]]
    expected = np.concatenate(embedder.transform(parts))
    assert_frames_equal(embedder.transform([recording]), [expected])
    assert_frames_equal(embedder(torch.tensor(recording)[None]).numpy(), [expected])
    mean = make_embedder(name).transform([recording])[0]
    np.testing.assert_allclose(mean, expected.mean(axis=0), atol=1e-4)


@pytest.mark.parametrize("length", [480_000, 480_080, 480_399, 480_400])
def test_segments_have_as_many_frames_as_the_whole_recording(length, make_embedder):
    [frames] = make_embedder("wav2vec2", layer=0, pooling="none").transform([np.ones(length)])
    assert len(frames) == (length - 400) // 320 + 1


def test_memory_does_not_grow_with_duration(make_embedder, tmp_path, monkeypatch):
    monkeypatch.setattr("fx.embedding.audio.embedder._CPU_GROUP_FRAMES_PER_CORE", 1)
    embedder, peaks = make_embedder("wav2vec2", layer=0).fit(), []
    for minutes in (3, 12):
        soundfile.write(tmp_path / "long.wav", np.ones(minutes * 60 * 16000, "i2"), 16000)
        tracemalloc.start()
        embedder.transform(tmp_path / "long.wav")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_error_late_in_a_recording_affects_no_other_item(make_embedder, clips):
    embedder = make_embedder(layer=0)
    damaged_recording = np.r_[np.zeros(1_100_000), np.nan]
    error, result = embedder.embed_items([damaged_recording, clips[0]], 2)
    assert "NaN" in error.reason
    np.testing.assert_allclose(result.values, embedder.transform(clips[:1])[0], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("whisper", {"layer": 3}, "layer should be at most 2"),
        ("wav2vec2", {"padding_seconds": 3}, "padding_seconds applies to Whisper"),
    ],
)
def test_invalid_parameter_raises(name, options, message, make_embedder):
    with pytest.raises(fx.FxError, match=message):
        make_embedder(name, **options).fit()


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("config.json", {"model_type": "bert"}, "model_type='bert'"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "never runs"),
        ("config.json", {"encoder_layers": 3}, "lack layers.2"),
        ("config.json", {"encoder_ffn_dim": 8}, "cannot load the weights"),
        ("preprocessor_config.json", {"dither": 0.1}, "sets dither=0.1"),
    ],
)
def test_unsupported_model_raises(file, settings, message, get_model, tmp_path):
    path = shutil.copytree(get_model("whisper"), tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(fx.FxError, match=message):
        fx.AudioEmbedder(str(path.parent)).fit()


def test_sharded_weights_give_the_same_features(make_embedder, clips, tmp_path):
    embedder = make_embedder("wav2vec2")
    model = transformers.AutoModel.from_pretrained(embedder.weights)
    model.save_pretrained(tmp_path, max_shard_size=8000)
    shutil.copy(Path(embedder.weights, "preprocessor_config.json"), tmp_path)
    actual = fx.AudioEmbedder(str(tmp_path), precision="float32", device="cpu").transform(clips)
    np.testing.assert_allclose(actual, embedder.transform(clips), atol=1e-5)


def test_missing_transformers_error_has_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"pip install 'fx-features\[audio\]'"):
        fx.AudioEmbedder().fit()


def test_state_dict_replaces_the_padding(make_embedder, clips):
    embedder, expected_embedder = make_embedder().fit(), make_embedder(padding_seconds=0)
    embedder.load_state_dict(expected_embedder.state_dict())
    np.testing.assert_array_equal(embedder.transform(clips), expected_embedder.transform(clips))


def test_command_resumes_and_never_mixes_settings(
    make_embedder, make_audio_files, run_cli, working_directory
):
    embedder = make_embedder(layer=1)
    command = ("embed", "speech", "--weights", embedder.weights, "--layer", 1)
    command += ("--precision", "float32", "--out", "speech.parquet")
    paths = make_audio_files(working_directory / "speech", 3)
    Path("speech/low/broken.wav").write_text("not audio")
    assert "(3 now, 0 before), 1 skipped" in run_cli(*command)
    paths += make_audio_files(working_directory / "speech", 1, start=3)
    assert "(1 now, 3 before)" in run_cli(*command)
    actual = fx.read("speech.parquet").collect().values
    np.testing.assert_allclose(actual, embedder.transform(sorted(paths)), atol=1e-4)
    assert "other padding_seconds" in run_cli(*command, "--padding-seconds", 30, fails=True)
    assert "one row for each clip" in run_cli(*command, "--pooling", "none", fails=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_frames_on_gpu_match_cpu(name, make_embedder, clips, monkeypatch):
    monkeypatch.setattr("fx.embedding.audio.embedder._GPU_GROUP_FRAMES", 60)
    actual, expected = (
        make_embedder(name, pooling="none", device=device).transform(clips)
        for device in ("cuda", "cpu")
    )
    assert_frames_equal(actual, expected)

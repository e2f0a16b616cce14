"""Speech networks on spoken digits from files, beside transformers. See also speech_quality."""

from functools import partial
from itertools import batched

import numpy as np
import soundfile
import soxr
import torch
import transformers
from common import make_speed_row, time_call
from suites.embedding import compute_min_cosine

import fx

PACKAGES = ["transformers"]
WHISPER, WAV2VEC2 = "openai/whisper-base", "facebook/wav2vec2-base-960h"


def run_suite(config):
    transformers.logging.set_verbosity_error()
    paths = sorted((config.data_directory / "speech").glob("*/*"))
    for name, benchmark in {"whisper": benchmark_whisper, "wav2vec2": benchmark_wav2vec2}.items():
        if config.name_filter in name:
            yield from benchmark(paths, config.device)


def read_clip(path):
    samples, sample_rate = soundfile.read(path, dtype="float32")
    return soxr.resample(samples, sample_rate, 16000)


class Peer:
    """transformers' processor and model, with the mean over each clip's own frames."""

    def __init__(self, name, device):
        self.processor = transformers.AutoFeatureExtractor.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name).to(device)
        self.is_whisper = name == WHISPER
        self.model = model.encoder if self.is_whisper else model

    @torch.inference_mode()
    def embed_files(self, paths, batch_size):
        clips, features = [*map(read_clip, paths)], {}
        options = {} if self.is_whisper else {"padding": True}
        for indices in batched(np.argsort([*map(len, clips)]), batch_size):
            batch = [clips[index] for index in indices]
            inputs = self.processor(batch, sampling_rate=16000, return_tensors="pt", **options)
            outputs = self.model(**inputs.to(self.model.device))[0].cpu()
            for index, clip, frames in zip(indices, batch, outputs, strict=True):
                frame_count = (len(clip) + (319 if self.is_whisper else -80)) // 320
                features[index] = frames[:frame_count].mean(dim=0).numpy()
        return np.stack([features[index] for index in range(len(clips))])


def benchmark_whisper(paths, device):
    """The full window takes the same time for every clip, so a CPU's is scaled from six clips."""
    paths = paths[::15] if device == "cpu" else paths
    sample = paths[::10] if device == "cpu" else paths
    peer, scale = Peer(WHISPER, device), len(paths) / len(sample)
    peer.embed_files(paths[:1], 1)
    peer_seconds, expected = min(
        (time_call(partial(peer.embed_files, sample, batch_size)) for batch_size in (1, 16)),
        key=lambda timing: timing[0],
    )
    embedder = fx.AudioEmbedder(WHISPER, device=device)
    embedder.transform(paths[:1])
    fx_seconds = time_call(partial(embedder.transform, paths))[0]
    workload = f"{len(paths)} spoken digits, Whisper-base"
    note = f"in {embedder.precision_}; the peer's time is from {len(sample)} clips"
    yield make_speed_row(workload, fx_seconds, "transformers", scale * peer_seconds, "5x", note)
    embedder.set_params(padding_seconds=30).transform(paths[:1])
    fx_seconds, features = time_call(partial(embedder.transform, sample))
    workload = f"{len(sample)} spoken digits, Whisper-base with the full window"
    note = f"in {embedder.precision_}; lowest cosine {compute_min_cosine(features, expected):.5f}"
    yield make_speed_row(workload, fx_seconds, "transformers", peer_seconds, note=note)


def benchmark_wav2vec2(paths, device):
    peer, sample = Peer(WAV2VEC2, device), paths[:: 15 if device == "cpu" else 1]
    embedder = fx.AudioEmbedder(WAV2VEC2, device=device)
    embedder.transform(paths[:2]), peer.embed_files(paths[:2], 1)
    fx_seconds, features = time_call(partial(embedder.transform, sample))
    single_seconds, expected = time_call(partial(peer.embed_files, sample, 1))
    batch_seconds, padded_features = time_call(partial(peer.embed_files, sample, 16))
    workload = f"{len(sample)} spoken digits, wav2vec2-base"
    note = f"in {embedder.precision_}; lowest cosine {compute_min_cosine(features, expected):.5f}"
    yield make_speed_row(
        workload, fx_seconds, "transformers, one at a time", single_seconds, "1.5x", note
    )
    note = (
        f"padding lowers the peer's cosine to {compute_min_cosine(padded_features, expected):.2f}"
    )
    yield make_speed_row(
        workload, fx_seconds, "transformers, sorted batches", batch_seconds, note=note
    )

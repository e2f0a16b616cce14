"""CLIP and SigLIP 2 on image files and texts, against transformers' batched loop."""

from functools import partial
from itertools import batched

import numpy as np
import torch
from common import make_metric_row, make_speed_row, measure_min_time, time_call
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import fx
from fx.runtime.parallel import get_worker_count, parallel_map

PACKAGES = ["transformers", "pillow"]
MODELS = {  # weights, image count, text count
    "CLIP": ("laion/CLIP-ViT-B-32-laion2B-s34B-b79K", 128, 128),
    "SigLIP 2": ("google/siglip2-base-patch16-224", 32, 48),
}
PEER_NAME = "transformers, batches of 32"


class TransformersLoop:
    """The usual loop. CLIP pads to the longest text of a batch, and SigLIP to 64 tokens."""

    def __init__(self, weights, device):
        from transformers import AutoModel, AutoProcessor

        self.model = AutoModel.from_pretrained(weights, local_files_only=True).to(device)
        self.processor = AutoProcessor.from_pretrained(weights, local_files_only=True)
        is_clip = self.model.config.model_type == "clip"
        self.text_options = {
            "padding": is_clip or "max_length",
            "max_length": 77 if is_clip else 64,
        }

    def embed_images(self, paths):
        batches = ([Image.open(p).convert("RGB") for p in group] for group in batched(paths, 32))
        inputs = (self.processor(images=images, return_tensors="pt") for images in batches)
        return self.run_batches(self.model.get_image_features, inputs)

    def embed_texts(self, texts):
        options = self.text_options | {"truncation": True, "return_tensors": "pt"}
        inputs = (self.processor(text=list(group), **options) for group in batched(texts, 32))
        return self.run_batches(self.model.get_text_features, inputs)

    @torch.inference_mode()
    def run_batches(self, tower, inputs):
        return torch.cat([tower(**x.to(self.model.device)).pooler_output for x in inputs]).cpu()


def measure_peak_flops():
    """Return the highest float32 rate of torch and NumPy, with shared or separate products."""
    x, core_count = torch.randn(2048, 2048), get_worker_count()
    seconds = []
    for a in (x, x.numpy()):
        multiply_per_core = partial(parallel_map, a.__matmul__, [a] * core_count)
        seconds.append(measure_min_time(partial(a.__matmul__, a), 0.5))
        seconds.append(measure_min_time(lambda f=multiply_per_core: [*f()], 1) / core_count)
    return 2 * len(x) ** 3 / min(seconds)


def count_flops(forward, x):
    with FlopCounterMode(display=False) as counter:
        forward(x)
    return counter.get_total_flops()


def time_twice(function):
    """Return the lower time of two calls, the first of which warms up, and the result."""
    return min((time_call(function) for _ in range(2)), key=lambda timing: timing[0])


def run_suite(config):
    all_paths = sorted((config.data_directory / "photos").glob("*/*"))
    lines = (config.data_directory / "text" / "sms_spam.tsv").read_text("utf-8").splitlines()
    all_texts = [*dict.fromkeys(line.partition("\t")[2].lower() for line in lines)]
    if is_cpu := config.device == "cpu":
        peak_flops = measure_peak_flops()
        yield make_metric_row("Peak of float32 products", f"{peak_flops / 1e9:.0f} GFLOPS")
    for name, (weights, image_count, text_count) in MODELS.items():
        if config.name_filter not in name:
            continue
        embedder = fx.ImageTextEmbedder(weights, device=config.device).fit()
        peer = TransformersLoop(weights, config.device)
        paths = [all_paths[i] for i in np.linspace(0, len(all_paths) - 1, image_count, dtype=int)]
        texts = all_texts[:text_count]
        image_flops = count_flops(embedder, torch.zeros(1, 3, 224, 224, device=embedder.device_))
        # Only SigLIP's texts have a fixed length, and so a fixed cost.
        text_flops = name != "CLIP" and count_flops(
            embedder.forward_tokens, embedder.tokenize(["a"])
        )
        for noun, items, transform, run_peer, flops in (
            ("web photos", paths, embedder.transform, peer.embed_images, image_flops),
            ("text messages", texts, embedder.transform_texts, peer.embed_texts, text_flops),
        ):
            peer_seconds, expected = time_twice(partial(run_peer, items))
            has_low_precision = embedder.set_params(precision="auto").precision_ != "float32"
            for precision in ["float32"] + ["auto"] * has_low_precision:
                embedder.set_params(precision=precision)
                fx_seconds, features = time_twice(partial(transform, items))
                cosine = torch.cosine_similarity(torch.from_numpy(features), expected).min()
                assert cosine >= 0.999, f"{name} differs from transformers: cosine {cosine}"
                note = f"{len(items) / fx_seconds:.1f} a second"
                if flops and is_cpu and precision == "float32":
                    note += f", {flops * len(items) / fx_seconds / peak_flops:.0%} of the peak"
                yield make_speed_row(
                    f"{name}, {len(items)} {noun}, in {embedder.precision_}",
                    fx_seconds,
                    PEER_NAME,
                    peer_seconds,
                    "1.5x, or the peak" if precision == "float32" else "2.5x",
                    f"{note}; lowest cosine {cosine:.5f}",
                )

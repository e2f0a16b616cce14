"""ResNet50 feature extraction from image files."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import torch
from common import make_metric_row, make_speed_row, profile_python, run_python, time_call
from inputs import get_resnet_weights
from peers.models import TimmEncoder
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fx

PACKAGES = ["timm", "onnxruntime", "pillow"]
TIMM_SCRIPT = """
import sys, timm, torch
from PIL import Image
model = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
with torch.no_grad():
    model.to(sys.argv[2])(transform(Image.open(sys.argv[1]).convert("RGB"))[None].to(sys.argv[2]))
"""
FX_SCRIPT = "import sys, fx; fx.ResNet50Embedder(device=sys.argv[2]).transform(sys.argv[1])"


class PeerImageDataset(torch.utils.data.Dataset):
    def __init__(self, paths, model):
        import timm

        self.paths, self.model = paths, model
        self.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))

    def run_timm_model(self, device, batch_size):
        use_gpu = device != "cpu"
        memory_format = torch.channels_last if use_gpu else torch.contiguous_format
        loader = torch.utils.data.DataLoader(
            self,
            batch_size,
            num_workers=os.cpu_count(),
            pin_memory=use_gpu,
            multiprocessing_context="fork",
        )
        model = self.model.to(device, memory_format=memory_format)
        with torch.no_grad(), torch.autocast("cuda", enabled=use_gpu):
            return (
                torch.cat([model(x.to(device, memory_format=memory_format)) for x in loader])
                .float()
                .cpu()
            )

    def run_onnx_session(self, session, batch_size=4):
        """Run `session` while a background thread decodes the images."""
        with ThreadPoolExecutor(1) as pool:
            images = pool.map(self.__getitem__, range(len(self)))
            for start in range(0, len(self), batch_size):
                x = np.stack([next(images) for _ in self.paths[start : start + batch_size]])
                session.run(None, {"x": x})


def run_suite(config):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Its official builds send telemetry by default.
    import onnxruntime

    device, paths = config.device, sorted((config.data_directory / "photos").glob("*/*"))
    large_paths = [config.temp_directory / f"{index}.jpg" for index in range(100)]
    for path, source in zip(large_paths, paths[::4], strict=False):
        noise = np.random.default_rng(0).integers(-4, 5, (3000, 4000, 1), np.int16)
        pixels = np.asarray(Image.open(source).resize((4000, 3000))) + noise
        Image.fromarray(pixels.clip(0, 255).astype("u1")).save(path, quality=90)
    weights, is_pretrained = get_resnet_weights(config.temp_directory)
    model = (
        TimmEncoder("resnet50.a1_in1k", weights, 235, "cpu")
        .fit()
        .network.to(memory_format=torch.contiguous_format)
    )
    onnx_path = config.temp_directory / "peer.onnx"
    with warnings.catch_warnings(action="ignore"):
        export_options = {
            "input_names": ["x"],
            "output_names": ["y"],
            "dynamic_axes": {"x": {0: "rows"}},
        }
        torch.onnx.export(
            model, (torch.zeros(1, 3, 224, 224),), onnx_path, dynamo=False, **export_options
        )
    embedder = fx.ResNet50Embedder(weights, device=device)
    float32_embedder = fx.ResNet50Embedder(weights, precision="float32", device=device)
    embedder.transform(paths[:40]), float32_embedder.transform(paths[:40])

    for workload, files, target_ratio in (
        ("400 web photos", paths, "0.95x"),
        ("100 JPEGs of 12 megapixels", large_paths, "1.5x"),
    ):
        dataset = PeerImageDataset(files, model)
        timings = [time_call(partial(embedder.transform, files)) for _ in range(2)]
        fx_seconds, features = min(timings, key=lambda timing: timing[0])
        peer_seconds, expected = time_call(
            partial(dataset.run_timm_model, device, 32 if device == "cpu" else 128)
        )
        min_cosine = torch.cosine_similarity(torch.from_numpy(features), expected).min()
        throughput_label = f"{len(files) / fx_seconds:.0f} images/s in {embedder.precision_}"
        note = f"{throughput_label}; lowest cosine against timm {min_cosine:.5f}"
        yield make_speed_row(
            workload, fx_seconds, "timm with a DataLoader", peer_seconds, "2x", note
        )
        if device == "cpu":
            session = onnxruntime.InferenceSession(onnx_path)
            peer_seconds = min(
                time_call(partial(dataset.run_onnx_session, session, batch_size))[0]
                for batch_size in (1, 4)
            )
            float32_seconds, float32_features = fx_seconds, features
            if embedder.precision_ != "float32":
                float32_seconds, float32_features = time_call(
                    partial(float32_embedder.transform, files)
                )
                min_cosine = torch.cosine_similarity(
                    *map(torch.from_numpy, (features, float32_features))
                ).min()
                note = f"lowest cosine against fx in float32 {min_cosine:.5f}"
                yield make_speed_row(
                    f"{workload}, in bfloat16",
                    fx_seconds,
                    "ONNX Runtime with Pillow",
                    peer_seconds,
                    "1.6x",
                    note,
                )
            yield make_speed_row(
                f"{workload}, in float32",
                float32_seconds,
                "ONNX Runtime with Pillow",
                peer_seconds,
                target_ratio,
            )
            del session
        if files is paths and is_pretrained:
            labels = [path.parent.name for path in paths]
            folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=5, random_state=0)
            classifier = make_pipeline(StandardScaler(), LogisticRegression())
            scores = (
                cross_val_score(classifier, np.asarray(x), labels, cv=folds).mean()
                for x in (features, expected)
            )
            yield make_metric_row(
                "Flowers named by logistic regression, five folds",
                "{:.1%} (timm's: {:.1%})".format(*scores),
                "about 86%",
            )

    if not is_pretrained:
        return
    offline_env = os.environ | {"HF_HUB_OFFLINE": "1"}
    fx_seconds, peer_seconds = (
        min(run_python("-c", script, paths[0], device, env=offline_env)[0] for _ in range(5))
        for script in (FX_SCRIPT, TIMM_SCRIPT)
    )
    yield make_speed_row(
        "One photo, from a cold start", fx_seconds, "a timm script", peer_seconds, "1x"
    )

    peak_memory_gb = []
    for copy_count in (2, 20):
        directory = config.temp_directory / f"{copy_count} copies"
        directory.mkdir()
        for index, path in enumerate(paths * copy_count):
            (directory / f"{index}.jpg").symlink_to(path)
        output_path = directory.with_suffix(".parquet")
        peak_memory_gb.append(
            profile_python(
                "-m", "fx", "embed", directory, "--out", output_path, "--device", device
            ).memory_gb
        )
        assert len(pd.read_parquet(output_path, columns=["path"])) == copy_count * len(paths)
    measurement = "{:.2f} GB and {:.2f} GB".format(*peak_memory_gb)
    yield make_metric_row(
        "Peak private memory of `fx embed`, 800 and 8,000 photos", measurement, "flat"
    )

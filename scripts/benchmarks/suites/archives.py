"""Embedding from tar, zip and Parquet: against a directory, webdataset and datasets, and at scale.

The parts "million" and "command" take about ten minutes each.
"""

import io
import shutil
import tarfile
from functools import partial
from itertools import batched

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import torch
from common import make_metric_row, make_speed_row, profile_python, time_call
from torch import nn
from torchvision import transforms

import fx

PACKAGES = ["webdataset", "datasets"]
REPEAT_COUNT = 6  # copies of each photo in the decoding benchmarks, made distinct by a suffix
GROWTH_SCRIPT = """
import sys, torch, fx
torch.manual_seed(0)
fx.embed_dataset(*sys.argv[1:], weights=torch.nn.Conv2d(3, 16, 8), image_size=8)
"""
PREPROCESS = transforms.Compose(
    [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def run_suite(config):
    benchmarks = {
        "photos": benchmark_photos,
        "decoding": benchmark_decoding,
        "million": benchmark_growth,
        "command": benchmark_command,
    }
    for name, benchmark in benchmarks.items():
        if config.name_filter in name:
            yield from benchmark(config)


def write_shards(directory, samples, shard_size, suffix, extension="jpg"):
    """Write (content, label) pairs as WebDataset's tar files or Hugging Face's Parquet files."""
    directory.mkdir()
    for shard_index, group in enumerate(batched(samples, shard_size)):
        path = directory / f"{shard_index:04}{suffix}"
        if suffix == ".parquet":
            images = [{"bytes": content, "path": None} for content, _ in group]
            dtype = pa.struct({"bytes": pa.binary(), "path": pa.string()})
            table = pa.table({"image": pa.array(images, dtype), "label": [y for _, y in group]})
            pq.write_table(table, path, row_group_size=100)
            continue
        with tarfile.open(path, "w") as archive:
            for index, (content, label) in enumerate(group):
                for name, data in ((extension, content), ("cls", b"%d" % label)):
                    member = tarfile.TarInfo(f"{shard_index:04}{index:05}.{name}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    return directory


def read_photos(config):
    paths = sorted((config.data_directory / "photos").glob("*/*"), key=str)
    class_names = sorted({path.parent.name for path in paths})
    return [(path.read_bytes(), class_names.index(path.parent.name)) for path in paths]


def measure_alternately(functions, round_count):
    """Return each function's least time and its last result, calling them in turn."""
    rounds = [[time_call(function) for function in functions] for _ in range(round_count)]
    return [(min(t for t, _ in calls), calls[-1][1]) for calls in zip(*rounds, strict=True)]


def benchmark_photos(config):
    directory, photos = config.temp_directory, config.data_directory / "photos"
    inputs = {
        "directory": photos,
        "tar": write_shards(directory / "tar", read_photos(config), 100, ".tar"),
        "zip": shutil.make_archive(directory / "photos", "zip", photos),
        "Parquet": write_shards(directory / "parquet", read_photos(config), 100, ".parquet"),
    }
    embedder = fx.ResNet50Embedder(device=config.device).fit()
    embedder.transform([content for content, _ in read_photos(config)[:32]])
    functions = [partial(fx.embed_dataset, data, model=embedder) for data in inputs.values()]
    (base_seconds, expected), *results = measure_alternately(functions, 2)
    for name, (seconds, actual) in zip(list(inputs)[1:], results, strict=True):
        difference = np.abs(actual.embeddings - expected.embeddings).max()
        workload, note = f"ResNet50, 400 photos from {name}", f"Largest difference {difference:g}"
        yield make_speed_row(workload, seconds, "fx, from a directory", base_seconds, "0.95x", note)


def make_trivial_network():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def embed_with_webdataset(directory):
    import webdataset

    dataset = webdataset.WebDataset(sorted(map(str, directory.iterdir())), shardshuffle=False)
    dataset = dataset.decode("pil").to_tuple("jpg", "cls").map_tuple(PREPROCESS, None)
    loader = torch.utils.data.DataLoader(
        dataset, 32, num_workers=torch.get_num_threads(), multiprocessing_context="fork"
    )
    network = make_trivial_network()
    return torch.cat([network(images) for images, _ in loader]).numpy()


def embed_batch(batch):
    images = torch.stack([PREPROCESS(image.convert("RGB")) for image in batch["image"]])
    return {"embedding": make_trivial_network()(images).numpy()}


def load_hub_dataset(directory):
    import datasets

    datasets.disable_caching()
    datasets.disable_progress_bars()
    files, cache = sorted(map(str, directory.iterdir())), str(directory.parent / "cache")
    return datasets.Dataset.from_parquet(files, cache_dir=cache).cast_column(
        "image", datasets.Image()
    )


def embed_with_datasets(directory, process_count):
    options = {"batched": True, "batch_size": 32, "remove_columns": "image"}
    dataset = load_hub_dataset(directory).map(embed_batch, num_proc=process_count, **options)
    return np.array(dataset["embedding"])


def benchmark_decoding(config):
    samples = [(x + bytes([i]), y) for i in range(REPEAT_COUNT) for x, y in read_photos(config)]
    embedder = fx.ImageEmbedder(make_trivial_network(), precision="float32", device=config.device)
    peers = {
        ".tar": {"webdataset, a DataLoader worker a core": embed_with_webdataset},
        ".parquet": {
            "datasets.map": partial(embed_with_datasets, process_count=None),
            "datasets.map, a process a core": partial(
                embed_with_datasets, process_count=torch.get_num_threads()
            ),
        },
    }
    for suffix, functions in peers.items():
        directory = write_shards(config.temp_directory / suffix[1:3], samples, 300, suffix)
        calls = [
            partial(f, directory)
            for f in (partial(fx.embed_dataset, model=embedder.fit()), *functions.values())
        ]
        (seconds, result), *peer_results = measure_alternately(calls, 3)
        for name, (peer_seconds, expected) in zip(functions, peer_results, strict=True):
            difference = np.abs(np.sort(result.embeddings, 0) - np.sort(expected, 0)).max()
            workload = f"Decoding {len(samples):,} photos from {suffix[1:]}"
            note = f"Largest difference {difference:.1g}"
            yield make_speed_row(workload, seconds, name, peer_seconds, "2x", note)


def benchmark_growth(config):
    """Embed distinct 8×8 images in a new process, and then do the same again."""
    peaks_gb = []
    for count in (100_000, 1_000_000):
        samples = ((b"P6 8 8 255 " + i.to_bytes(4) * 48, i % 10) for i in range(count))
        shards = write_shards(config.temp_directory / str(count), samples, 10_000, ".tar", "ppm")
        arguments = ("-c", GROWTH_SCRIPT, shards, f"{shards}.parquet")
        usage = profile_python(*arguments)
        peaks_gb.append(usage.memory_gb)
        yield make_metric_row(
            f"{count:,} images of 8×8 in tar files of 10,000, with a trivial network",
            f"{usage.seconds:.0f} s, {usage.memory_gb:.2f} GB",
        )
    yield make_metric_row("Their ratio of peak memory", f"{peaks_gb[1] / peaks_gb[0]:.2f}", "1.2")
    seconds = min(profile_python(*arguments).seconds for _ in range(2))
    yield make_metric_row(
        "The million again, unchanged, from Python, imports included", f"{seconds:.1f} s", "5 s"
    )


def benchmark_command(config):
    """Run `fx embed` on a million distinct sounds of 10 ms, and then again."""
    soundfile.write(buffer := io.BytesIO(), np.zeros(160), 16000, format="WAV")
    header = buffer.getvalue()[:-320]
    samples = ((header + i.to_bytes(4) * 80, i % 10) for i in range(1_000_000))
    shards = write_shards(config.temp_directory / "sounds", samples, 10_000, ".tar", "wav")
    arguments = ("-m", "fx", "embed", shards, "--out", f"{shards}.parquet")
    usage = profile_python(*arguments)
    yield make_metric_row(
        "`fx embed` of 1,000,000 sounds of 10 ms in tar files",
        f"{usage.seconds:.0f} s, {usage.memory_gb:.2f} GB",
    )
    seconds = min(profile_python(*arguments).seconds for _ in range(2))
    yield make_metric_row("The same command again, unchanged", f"{seconds:.1f} s", "5 s")

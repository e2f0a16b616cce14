"""GPU performance targets. `scripts/check_gpu.py` runs this suite offline after the tests.

MNIST is read from --data if present; otherwise generated digits replace it. Networks have random
weights, which run at the same speed as trained ones. Unless a row says otherwise, fx and its peer
both start from host memory, and each time is the minimum of several calls after a warm-up.
"""

import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
import yaml
from common import (
    ROOT,
    format_duration,
    make_metric_row,
    make_speed_row,
    measure_min_time,
    time_call,
)
from inputs import make_digit_images, make_messages, warp_images, write_jpegs, write_minilm
from peers import autoencoder
from safetensors.torch import save_file
from suites.embedder import PeerImageDataset
from suites.embedding import compute_min_cosine
from suites.training import FAST_HYPERPARAMETERS

import fx

PACKAGES = ["triton", "lightning", "timm", "sentence-transformers"]
ROW_COUNT, QUERY_COUNT, IMAGE_COUNT, TEXT_COUNT = 1_000_000, 10_000, 16_384, 100_000
TORCHDR_TIMEOUT = 60
TORCHDR_SCRIPT = """
import importlib.util, sys, time, numpy, torch, torchdr
x = torch.from_numpy(numpy.load(sys.argv[1]))
backend = "faiss" if importlib.util.find_spec("faiss") else None
options = dict(n_neighbors=15, max_iter=300, device=sys.argv[2], backend=backend)
torchdr.UMAP(**options | dict(max_iter=5)).fit_transform(x[:5000])
start = time.perf_counter()
y = torchdr.UMAP(**options).fit_transform(x).cpu()
print(time.perf_counter() - start, backend)
"""


def run_suite(config):
    has_mnist = (config.data_directory / "mnist").exists()
    images, labels = config.load_mnist("all") if has_mnist else make_digit_images(70_000)
    dataset_name = "MNIST" if has_mnist else "generated digits"
    indices = np.arange(ROW_COUNT) % len(images)
    warped_images, warped_labels = warp_images(images[indices], config.device), labels[indices]
    x_small, x_large = (fx.PCA(50).fit_transform(x) / 255 for x in (images, warped_images))
    benchmarks = {
        "training": partial(time_training, config.device, images, dataset_name),
        "tsne": partial(time_tsne, config.device, x_small, x_large),
        "umap": partial(time_umap, config, x_large),
        "neighbors": partial(time_neighbors, config.device, x_large),
        "images": partial(time_image_embedding, config),
        "texts": partial(time_text_embedding, config),
        "linear": partial(time_linear_models, config.device, warped_images, warped_labels),
    }
    for benchmark_name, benchmark in benchmarks.items():
        if not config.name_filter or benchmark_name in config.name_filter.split(","):
            yield from benchmark()
            torch.cuda.empty_cache()


def time_training(device, images, dataset_name):
    train_images, test_images = np.split(images, [len(images) * 6 // 7])
    pixels, test_pixels = (
        torch.from_numpy(split).flatten(1) / 255 for split in (train_images, test_images)
    )
    autoencoder.train_network(autoencoder.build_network(), pixels[:256], device)
    torch.manual_seed(0)
    network = autoencoder.build_network()
    peer_seconds = time_call(lambda: autoencoder.train_network(network, pixels, device))[0]
    peer_error = autoencoder.compute_error(network, test_pixels)
    model = fx.DenseAutoencoder(**FAST_HYPERPARAMETERS, random_state=0, device=device)
    model.fit(train_images)
    fx_seconds = measure_min_time(lambda: model.fit(train_images), 1)
    note = (
        f"test error {model.reconstruction_error(test_images).mean():.2f} against {peer_error:.2f}"
    )
    yield make_speed_row(
        f"To the plain loop's error on {dataset_name}",
        fx_seconds,
        "plain loop",
        peer_seconds,
        "10x",
        note,
    )

    hyperparameters = yaml.safe_load((ROOT / "configs" / "mnist_dense.yaml").read_text())
    del hyperparameters["data"], hyperparameters["model"]
    model = fx.DenseAutoencoder(**hyperparameters, random_state=0, device=device)
    seconds = time_call(lambda: model.fit(train_images))[0]
    test_error = model.reconstruction_error(test_images).mean()
    measurement = f"{format_duration(seconds)}, test error {test_error:.2f}"
    yield make_metric_row(f"`mnist_dense` on {dataset_name}", measurement, "5 s")


def time_manifold_fit(model, x, target):
    model.fit(x)
    seconds = measure_min_time(lambda: model.fit(x), 1)
    measurement = f"{format_duration(seconds)}, {model.neighbor_recall_:.1%} of neighbors kept"
    return seconds, make_metric_row(
        f"{model.title} of {len(x):,}×{x.shape[1]}", measurement, target
    )


def time_tsne(device, x_small, x_large):
    for x, target in ((x_small, "0.25 s"), (x_large, "5 s")):
        yield time_manifold_fit(fx.TSNE(random_state=0, device=device), x, target)[1]


def time_umap(config, x):
    fx_seconds, row = time_manifold_fit(fx.UMAP(random_state=0, device=config.device), x, "2 s")
    yield row
    workload, target = f"UMAP of {len(x):,}×{x.shape[1]}", "3x"
    if not find_spec("torchdr"):
        yield make_metric_row(f"{workload} by TorchDR", "not installed", target)
        return
    np.save(path := config.temp_directory / "digits.npy", x)
    command = [sys.executable, "-c", TORCHDR_SCRIPT, path, config.device]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=TORCHDR_TIMEOUT)
    except subprocess.TimeoutExpired:
        yield make_metric_row(
            f"{workload} by TorchDR", f"stopped after {TORCHDR_TIMEOUT} s", target
        )
        return
    if process.returncode:
        reason = process.stderr.strip().rpartition("\n")[2][:80]
        yield make_metric_row(f"{workload} by TorchDR", f"failed: {reason}", target)
    else:
        seconds, backend = process.stdout.split()[-2:]
        note = f"15 neighbors and 300 steps; TorchDR with backend={backend}"
        yield make_speed_row(workload, fx_seconds, "TorchDR", float(seconds), target, note)


def time_neighbors(device, x):
    points, queries = (torch.from_numpy(chunk).to(device) for chunk in (x, x[:QUERY_COUNT] + 0.1))
    half_norms = points.square().sum(dim=1) / 2

    def find_topk_neighbors():
        scores = (
            torch.addmm(half_norms, chunk, points.T, beta=-1) for chunk in queries.split(2048)
        )
        return torch.cat([chunk.topk(10).indices for chunk in scores])

    index = fx.Neighbors(10, metric="euclidean", device=device).fit(points)
    indices, expected = index.kneighbors(queries)[1], find_topk_neighbors()
    recall = (indices[:, :, None] == expected[:, None]).any(dim=2).float().mean()
    fx_seconds, peer_seconds = (
        measure_min_time(lambda: index.kneighbors(queries), 1),
        measure_min_time(find_topk_neighbors, 1),
    )
    workload = f"Ten neighbors of {len(queries):,} queries among {len(x):,}×{x.shape[1]}"
    note = f"recall {recall:.3f}; both from data on the GPU"
    yield make_speed_row(workload, fx_seconds, "a product with `topk`", peer_seconds, "5x", note)


def time_image_embedding(config):
    import timm

    torch.manual_seed(0)
    network = timm.create_model("resnet50.tv_in1k", num_classes=0, zero_init_last=False)
    with torch.no_grad():
        for _ in range(30):  # Populate the batch norm statistics.
            network.to(config.device)(torch.randn(8, 3, 224, 224, device=config.device))
    save_file(
        network.cpu().eval().state_dict(), weights := config.temp_directory / "random.safetensors"
    )
    files = write_jpegs(config.temp_directory, 512) * (IMAGE_COUNT // 512)
    embedder = fx.ResNet50Embedder(weights, device=config.device)
    (
        embedder.transform(files[:256]),
        PeerImageDataset(files[:256], network).run_timm_model(config.device, 128),
    )
    fx_seconds, features = time_call(lambda: embedder.transform(files))
    peer_seconds, expected = time_call(
        lambda: PeerImageDataset(files, network).run_timm_model(config.device, 128)
    )
    min_cosine = compute_min_cosine(features, expected)
    note = f"{len(files) / fx_seconds:,.0f} photos/s; lowest cosine {min_cosine:.4f}"
    workload = f"{len(files):,} JPEGs of 500×375 to ResNet50 features"
    yield make_speed_row(
        workload, fx_seconds, "timm with autocast and a DataLoader", peer_seconds, "3x", note
    )


def time_text_embedding(config):
    from sentence_transformers import SentenceTransformer

    texts, words = make_messages(TEXT_COUNT)
    directory = str(write_minilm(config.temp_directory / "minilm", words))
    embedder = fx.TextEmbedder(directory, device=config.device)
    encode_texts = partial(
        SentenceTransformer(directory, device=config.device).half().encode, batch_size=1024
    )
    embedder.transform(texts[:10_000]), encode_texts(texts[:10_000])
    fx_seconds, features = time_call(lambda: embedder.transform(texts))
    peer_seconds, expected = time_call(lambda: encode_texts(texts))
    min_cosine = compute_min_cosine(features, expected)
    note = f"{len(texts) / fx_seconds:,.0f} texts/s; lowest cosine {min_cosine:.4f}"
    peer_name = "sentence-transformers in float16, batches of 1,024"
    yield make_speed_row(
        f"{len(texts):,} short texts, MiniLM", fx_seconds, peer_name, peer_seconds, "2x", note
    )


def time_linear_models(device, images, y):
    x = torch.from_numpy(images).flatten(1).div(255).numpy()

    def fit_pca():
        inputs = torch.from_numpy(x).to(device)
        return torch.linalg.eigh(torch.cov(inputs.T)).eigenvalues[-50:].flip(0).cpu().numpy()

    def fit_lda():
        inputs, classes = torch.from_numpy(x).to(device), torch.from_numpy(y).to(device)
        one_hot = torch.nn.functional.one_hot(classes.long()).float()
        class_means = one_hot.T @ inputs / one_hot.sum(dim=0)[:, None]
        within_scatter = torch.cov((inputs - class_means[classes.long()]).T)
        cholesky_factor = torch.linalg.cholesky(
            within_scatter + 1e-3 * torch.eye(len(within_scatter), device=device)
        )
        whitened_means = torch.linalg.solve_triangular(
            cholesky_factor, (class_means - class_means.mean(0)).T, upper=False
        )
        return torch.linalg.svd(whitened_means, full_matrices=False).U.cpu()

    pca, lda = fx.PCA(50, device=device), fx.LDA(device=device)
    fx_seconds, peer_seconds = measure_min_time(lambda: pca.fit(x), 2), measure_min_time(fit_pca, 2)
    note = f"variances differ by {np.abs(pca.explained_variance_ / fit_pca() - 1).max():.0e}"
    yield make_speed_row(
        f"PCA-50 of {len(x):,}×784", fx_seconds, "plain torch", peer_seconds, "2x", note
    )
    fx_seconds, peer_seconds = (
        measure_min_time(lambda: lda.fit(x, y), 2),
        measure_min_time(fit_lda, 2),
    )
    yield make_speed_row(f"LDA of {len(x):,}×784", fx_seconds, "plain torch", peer_seconds, "2x")

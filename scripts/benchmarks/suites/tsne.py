"""t-SNE of MNIST reduced to 50 components, with default parameters in every library."""

import os
import shutil
from functools import partial

import numpy as np
import torch
from common import (
    format_duration,
    make_metric_row,
    make_speed_row,
    measure_min_time,
    run_python,
    time_call,
)

import fx
from fx.neighbors.exact import search_all_points
from fx.neighbors.index import Index
from fx.viz.interactive import MapPage

PACKAGES = ["numba", "openTSNE", "scikit-learn-intelex"]
FIRST_CALL_SCRIPT = """
import time, numpy, fx
x = numpy.random.default_rng(0).normal(size=(2500, 10))
model = fx.TSNE(max_iter=3, device="cpu")
start = time.perf_counter()
model.fit(x), model.fit(x[:100])
print(time.perf_counter() - start)
"""


def find_neighbors(points, sample_indices=slice(None), k=10):
    points = torch.from_numpy(np.array(points, np.float32))
    return search_all_points(points, points[sample_indices], k + 1).indices[:, 1:]


def compute_recall(expected, actual):
    return float((expected[:, :, None] == actual[:, None]).any(dim=2).float().mean())


def make_gpu_peers(device):
    """Return the peers that take minutes on two cores, or none if `device` is the CPU."""
    import sklearn.manifold
    import torchdr

    peers = {
        "TorchDR": torchdr.TSNE(device=device, backend=None, random_state=0),
        "scikit-learn, on the CPU": sklearn.manifold.TSNE(random_state=0, n_jobs=-1),
    }
    return {} if device == "cpu" else peers


def run_suite(config):
    import openTSNE
    import sklearnex.manifold

    environment = os.environ | {"NUMBA_CACHE_DIR": str(config.temp_directory)}
    cold_seconds, warm_seconds = (
        float(run_python("-c", FIRST_CALL_SCRIPT, env=environment)[1]) for _ in range(2)
    )
    yield make_metric_row(
        "Compiling, on the very first call",
        format_duration(cold_seconds - warm_seconds),
        "5 s or less",
    )

    images, _ = config.load_mnist("all")
    pca = fx.PCA(50).fit(images)
    digits = pca.transform(images) / 255
    model = fx.TSNE(random_state=0, device=config.device)
    model.fit(digits[-3000:])
    intelex_model = sklearnex.manifold.TSNE(random_state=0, n_jobs=-1)

    def format_recalls(x, *embeddings):
        expected = find_neighbors(x)
        return "recall {:.3f} against {:.3f}".format(
            *(compute_recall(expected, find_neighbors(y)) for y in embeddings)
        )

    x_small = digits[:5000]
    fx_seconds, peer_seconds = (
        measure_min_time(lambda: model.fit(x_small)),
        measure_min_time(lambda: intelex_model.fit(x_small)),
    )
    note = format_recalls(x_small, model.embedding_, intelex_model.embedding_)
    yield make_speed_row("5,000 digits", fx_seconds, "intelex", peer_seconds, "2x", note)
    for name, peer in make_gpu_peers(config.device).items():
        peer_seconds, peer_embedding = time_call(partial(peer.fit_transform, x_small))
        yield make_speed_row(
            "5,000 digits",
            fx_seconds,
            name,
            peer_seconds,
            "",
            format_recalls(x_small, model.embedding_, peer_embedding),
        )

    fx_seconds = min(time_call(lambda: model.fit(digits))[0] for _ in range(2))
    peer_seconds, peer_embedding = time_call(
        lambda: openTSNE.TSNE(random_state=0, n_jobs=-1).fit(digits)
    )
    note = format_recalls(digits, model.embedding_, peer_embedding)
    note += f", KL {model.kl_divergence_:.3f} against {peer_embedding.kl_divergence:.3f}"
    yield make_speed_row("70,000 digits", fx_seconds, "openTSNE", peer_seconds, "8x", note)
    peer_seconds, peer_embedding = time_call(lambda: intelex_model.fit_transform(digits))
    yield make_speed_row(
        "70,000 digits",
        fx_seconds,
        "intelex",
        peer_seconds,
        "2.5x",
        format_recalls(digits, model.embedding_, peer_embedding),
    )

    shifts = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)] + [(0, 2)]
    x_large = (
        np.concatenate([pca.transform(np.roll(images, shift, (1, 2))) for shift in shifts]) / 255
    )
    seconds = time_call(lambda: model.fit(x_large))[0]
    description = "700,000 points: the digits in ten shifts"
    yield make_metric_row(
        description,
        f"{format_duration(seconds)}, {seconds / fx_seconds:.1f}x the time of 70,000",
        "15x or less",
    )
    index = Index.from_clustering(torch.from_numpy(x_large).to(config.device))
    graph, row_order = index.build_knn_graph(90, index.calibrate_probe_count(90)), index.rows
    sample_indices = np.random.default_rng(1).choice(len(x_large), 2000)
    recall = compute_recall(
        find_neighbors(x_large[row_order.cpu()], sample_indices, 90),
        graph.indices[sample_indices].cpu(),
    )
    yield make_metric_row("True neighbours found among them", f"{recall:.1%}", "95% or more")

    yield benchmark_page_load(
        config, model.embedding_[:200_000], np.tile(images, (3, 1, 1))[:200_000]
    )


def benchmark_page_load(config, points, images):
    from playwright.sync_api import sync_playwright

    path, row_indices = config.temp_directory / "map.html", np.arange(len(points))
    columns = {
        "label": row_indices % 10,
        "name": np.array([f"image {row_index}.png" for row_index in row_indices]),
    }
    neighbors = fx.Neighbors(6, metric="euclidean").fit(points).kneighbors()
    MapPage(points, columns, images[..., None], neighbors=neighbors).save(path)
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        timing = time_call(
            lambda: (
                tab.goto(path.as_uri()),
                tab.wait_for_selector("[data-ready]"),
                tab.screenshot(),
            )
        )
    description = "Opening a page of 200,000 points with thumbnails"
    return make_metric_row(
        description,
        f"{format_duration(timing[0])}, {path.stat().st_size / 1e6:.0f} MB",
        "5 s or less",
    )

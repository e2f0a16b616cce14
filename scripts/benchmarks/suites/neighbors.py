"""10-nearest-neighbor search on 128 principal components of MNIST, against faiss.

Both are timed at the same recall.
"""

from functools import partial

import numpy as np
from common import format_duration, make_metric_row, make_speed_row, measure_min_time, time_call

import fx

PACKAGES = ["faiss-cpu", "numba"]
K = 10


def compute_recall(actual, expected):
    return float((actual[:, :, None] == expected[:, None]).any(axis=2).mean())


def build_ivf_index(x, list_count):
    """Train with as few iterations and points as fx does, which is faster than the default."""
    import faiss

    index = faiss.index_factory(x.shape[1], f"IVF{list_count},Flat")
    index.cp.niter, index.cp.max_points_per_centroid = 3, 40
    index.train(x), index.add(x)
    return index, lambda nprobe: setattr(index, "nprobe", nprobe)


def build_hnsw_index(x, link_count):
    import faiss

    index = faiss.IndexHNSWFlat(x.shape[1], link_count)
    index.add(x)
    return index, lambda search_depth: setattr(index.hnsw, "efSearch", 4 * search_depth)


def run_suite(config):
    train_images, test_images = (config.load_mnist(split)[0] for split in ("train", "test"))
    pca = fx.PCA(128).fit(train_images)
    x, queries = (pca.transform(images) / 255 for images in (train_images, test_images))
    make_index = partial(fx.Neighbors, K, metric="euclidean", device=config.device)
    expected = make_index(recall=1).fit(x).kneighbors(queries)[1]
    fx_seconds = measure_min_time(lambda: make_index().fit(x).kneighbors(queries))
    fx_recall = compute_recall(make_index().fit(x).kneighbors(queries)[1], expected)

    def time_peer_index(build_index, index_parameter):
        index, set_search_depth = build_index(x, index_parameter)
        for search_depth in range(4, 200):
            set_search_depth(search_depth)
            if (
                measured_recall := compute_recall(index.search(queries, K)[1], expected)
            ) >= fx_recall:
                break
        seconds = measure_min_time(lambda: build_index(x, index_parameter), 1) + measure_min_time(
            lambda: index.search(queries, K), 1
        )
        return seconds, measured_recall

    for name, build_index, index_parameters in (
        ("IVF", build_ivf_index, (128, 256, 512, 1024)),
        ("HNSW", build_hnsw_index, (8, 16)),
    ):
        peer_seconds, measured_recall = min(
            time_peer_index(build_index, index_parameter) for index_parameter in index_parameters
        )
        workload, note = (
            "Index 60,000×128, then query 10,000",
            f"recall {fx_recall:.3f} against {measured_recall:.3f}",
        )
        yield make_speed_row(
            workload,
            fx_seconds,
            f"faiss {name}, at its best size",
            peer_seconds,
            "2x, recall 0.98",
            note,
        )

    shifts = [(dy, dx) for dy in (-1, 0, 1) for dx in range(-3, 3)]
    x_large = (
        np.concatenate([pca.transform(np.roll(train_images, shift, (1, 2))) for shift in shifts])
        / 255
    )
    x_large, query_sample = x_large[:1_000_000], queries[:200]
    seconds, index = time_call(lambda: make_index().fit(x_large))
    index.save(config.temp_directory / "index")
    index = fx.load(config.temp_directory / "index", config.device)
    query_iterator = iter(np.tile(queries, (3, 1))[:, None])
    query_seconds = measure_min_time(lambda: index.kneighbors(next(query_iterator)))
    measured_recall = compute_recall(
        index.kneighbors(query_sample)[1],
        make_index(recall=1).fit(x_large).kneighbors(query_sample)[1],
    )
    measurement = f"{format_duration(query_seconds)} at recall {measured_recall:.3f}; "
    measurement += f"indexing takes {format_duration(seconds)}"
    yield make_metric_row("One query of a loaded index of 1,000,000×128", measurement, "10 ms")

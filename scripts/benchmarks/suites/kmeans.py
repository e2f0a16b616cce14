"""k-means on 128 principal components of MNIST, against scikit-learn and faiss.

Each library starts from the rows and ends with every row's cluster. Times and inertias are medians
over seeds.
"""

from functools import partial

import numpy as np
from common import make_speed_row, time_call
from sklearn.cluster import KMeans  # Before faiss, whose BLAS it would otherwise use.

import fx

PACKAGES = ["scikit-learn", "faiss-cpu", "numba"]


def run_faiss(x, n_clusters, seed):
    import faiss

    kmeans = faiss.Kmeans(x.shape[1], n_clusters, seed=seed)
    kmeans.train(x)
    return kmeans.index.search(x, 1)[0].sum(dtype=float)


def run_estimator(estimator_class, x, n_clusters, seed):
    return estimator_class(n_clusters, random_state=seed).fit(x).inertia_


def run_suite(config):
    x = fx.PCA(128).fit_transform(config.load_mnist()[0]) / 255
    run_fx = partial(run_estimator, partial(fx.KMeans, device=config.device))
    run_fx(x[:10_000], 100, 0), run_faiss(x, 10, 0)  # Load the kernels.
    for n_clusters, seed_count in ((10, 9), (1000, 1)):
        (fx_seconds, fx_inertia), *peer_results = (
            np.median([time_call(partial(run, x, n_clusters, s)) for s in range(seed_count)], 0)
            for run in (run_fx, partial(run_estimator, KMeans), run_faiss)
        )
        for name, (seconds, inertia) in zip(("scikit-learn", "faiss"), peer_results, strict=True):
            workload = f"{n_clusters:,} clusters of 60,000×128"
            note = f"fx's inertia differs by {fx_inertia / inertia - 1:+.2%}"
            yield make_speed_row(workload, fx_seconds, name, seconds, "2x, within 1%", note)

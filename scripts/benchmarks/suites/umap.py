"""UMAP of MNIST reduced to 50 components, against umap-learn's fastest configuration."""

import os

import numpy as np
from common import make_speed_row, run_python, time_call
from sklearn.manifold import trustworthiness
from sklearn.neighbors import KNeighborsClassifier

import fx

PACKAGES = ["numba", "umap-learn", "rinnd"]
COLD_START_SCRIPT = "import sys, numpy, {0}; {0}.UMAP({1}).fit(numpy.load(sys.argv[1]))"


def run_suite(config):
    import umap

    images, labels = config.load_mnist("all")
    x = fx.PCA(50).fit_transform(images) / 255
    sample_indices = np.random.default_rng(0).choice(len(x), 5000, replace=False)

    def measure_model(model):
        """Return the minimum time of three fits, and their mean accuracy and trustworthiness."""
        model.fit(x[:10_000])
        trial_metrics = []
        for _ in range(3):
            seconds, embedding = time_call(lambda: model.fit_transform(x))
            classifier = KNeighborsClassifier(10).fit(embedding[:60_000], labels[:60_000])
            trust_score = trustworthiness(
                x[sample_indices], embedding[sample_indices], n_neighbors=10
            )
            trial_metrics.append(
                (seconds, classifier.score(embedding[60_000:], labels[60_000:]), trust_score)
            )
        return np.min(trial_metrics, axis=0)[0], *np.mean(trial_metrics, axis=0)[1:]

    fx_metrics = measure_model(fx.UMAP(device=config.device))
    peer_metrics = measure_model(umap.UMAP(compatibility_layout=False))
    note = f"accuracy of 10 neighbours {fx_metrics[1]:.3f} against {peer_metrics[1]:.3f}, "
    note += f"trustworthiness {fx_metrics[2]:.3f} against {peer_metrics[2]:.3f}"
    yield make_speed_row(
        "70,000 digits, warm", fx_metrics[0], "umap-learn with rinnd", peer_metrics[0], "2x", note
    )

    np.save(path := config.temp_directory / "digits.npy", x)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(config.temp_directory)}
    fx_seconds = run_python(
        "-c", COLD_START_SCRIPT.format("fx", f"device={config.device!r}"), path, env=environment
    )[0]
    peer_seconds = run_python(
        "-c", COLD_START_SCRIPT.format("umap", "compatibility_layout=False"), path, env=environment
    )[0]
    workload = "The same in a new process, with imports and nothing compiled"
    yield make_speed_row(workload, fx_seconds, "umap-learn with rinnd", peer_seconds, "10x")

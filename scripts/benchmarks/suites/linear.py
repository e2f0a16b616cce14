"""PCA, batched PCA, LDA and LSA, each against the fastest peer that is accurate to 1e-4."""

from functools import partial

import numpy as np
import pandas as pd
import scipy.linalg
import torch
from common import format_duration, make_speed_row, measure_min_time, time_call
from inputs import make_documents, make_matrix
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA, IncrementalPCA, TruncatedSVD
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import TfidfVectorizer

import fx

PACKAGES = ["numpy", "scikit-learn", "scikit-learn-intelex", "statsmodels", "torchdr"]


def make_pca_peers(x, k, device):
    """Map each peer's name to a function that returns the `k` leading variances."""
    import torchdr

    def make_tensor():
        return torch.from_numpy(x).to(device, torch.float32)

    def fit_lowrank_pca():
        return torch.pca_lowrank(make_tensor(), 2 * k, niter=6)[1][:k].cpu().numpy() ** 2 / (
            len(x) - 1
        )

    peers = {
        "scikit-learn": lambda: PCA(k, svd_solver="covariance_eigh").fit(x).explained_variance_,
        "scikit-learn's default": lambda: PCA(k).fit(x).explained_variance_,
        "`torch.pca_lowrank`": fit_lowrank_pca,
        "TorchDR": lambda: (
            torchdr.PCA(k, device=device).fit_transform(make_tensor()).var(0).cpu().numpy()
        ),
    }
    try:
        from sklearnex.decomposition import PCA as IntelPCA
    except ImportError as error:  # It lags behind scikit-learn's releases.
        print(f"Without intelex: {error}")
        return peers
    return peers | {"intelex": lambda: IntelPCA(k).fit(x).explained_variance_}


def benchmark_pca(workload, x, k, device, target_ratio):
    exact_variances = scipy.linalg.eigvalsh(np.cov(x, rowvar=False, dtype=np.float64))[::-1][:k]

    def measure_fit(fit):
        return measure_min_time(fit, budget=1.5), np.abs(fit() / exact_variances - 1).max()

    fx_seconds, error = measure_fit(lambda: fx.PCA(k, device=device).fit(x).explained_variance_)
    peer_results = {name: measure_fit(fit) for name, fit in make_pca_peers(x, k, device).items()}
    fastest_peer = min(
        (name for name in peer_results if peer_results[name][1] <= 1e-4), key=peer_results.get
    )
    peer_notes = [
        f"{name} {format_duration(seconds)}"
        + (f" (off by {peer_error:.0e})" if peer_error > 1e-4 else "")
        for name, (seconds, peer_error) in peer_results.items()
        if name != fastest_peer
    ]
    note = f"fx is off by {error:.0e}; {', '.join(peer_notes)}"
    return make_speed_row(
        workload, fx_seconds, fastest_peer, peer_results[fastest_peer][0], target_ratio, note
    )


def make_embeddings(row_count, column_count, rng):
    """Return data with a nonzero mean, whose i-th principal component has variance 1/i."""
    basis = np.linalg.qr(rng.normal(size=(column_count, column_count)))[0] / np.sqrt(
        np.arange(1, column_count + 1)
    )
    return rng.standard_normal((row_count, column_count), np.float32) @ basis.T.astype(
        "f4"
    ) + np.float32(0.05)


def benchmark_em(workload, x, k, device):
    """Yield a row for each of statsmodels' solvers, with a fifth of the cells of `x` removed."""
    from statsmodels.multivariate.pca import PCA as StatsmodelsPCA

    incomplete = np.where(np.random.default_rng(0).random(x.shape) < 0.2, np.nan, x)
    true_ratio = np.linalg.eigvalsh(np.corrcoef(x.T))[-1] / x.shape[1]
    model = fx.PCA(k, standardize=True, missing="em", device=device)
    fx_seconds = measure_min_time(lambda: model.fit(incomplete), budget=1)
    # The default solver allocates a matrix of rows × rows.
    for method in ("eig", "svd") if len(x) < 1000 else ("eig",):
        fit_peer = partial(StatsmodelsPCA, incomplete, k, missing="fill-em", method=method)
        peer_seconds = measure_min_time(fit_peer, budget=1)
        note = (
            f"first component {model.explained_variance_ratio_[0]:.1%}, against "
            f"{fit_peer().rsquare[1]:.1%}; complete data {true_ratio:.1%}"
        )
        peer_name = f"statsmodels, `{method}`" + " (default)" * (method == "svd")
        yield make_speed_row(workload, fx_seconds, peer_name, peer_seconds, "5x", note)


def run_suite(config):
    device, rng = config.device, np.random.default_rng(0)
    cars = pd.read_csv(config.data_directory / "tables/mpg.csv").select_dtypes("number").dropna()
    yield from benchmark_em("PCA-2 of Auto MPG by EM", cars.to_numpy(), 2, device)
    yield from benchmark_em("PCA-20 of 10,000×50 by EM", make_matrix(10_000, 50, "f8"), 20, device)
    if config.name_filter == "EM":
        return

    pixels, labels = config.load_mnist()
    pixels = pixels.reshape(len(pixels), -1)
    x_float = (pixels / 255).astype(np.float32)
    yield benchmark_pca("PCA-50 of MNIST, float32", x_float, 50, device, "1x")
    yield benchmark_pca("The same from uint8", pixels, 50, device, "2x")
    yield benchmark_pca(
        "PCA-128 of 30,000×2,048", make_embeddings(30_000, 2048, rng), 128, device, "1.5x"
    )

    def fit_incremental_pca():
        model = fx.PCA(50, device=device)
        for batch in np.array_split(x_float, 16):
            model.partial_fit(batch)
        return model.components_

    peer_seconds = time_call(lambda: IncrementalPCA(50).fit(x_float))[0]
    yield make_speed_row(
        "PCA-50 of MNIST by `partial_fit`",
        measure_min_time(fit_incremental_pca),
        "`IncrementalPCA`",
        peer_seconds,
        "10x",
    )

    matrices = rng.standard_normal((5000, 200, 16), np.float32)
    fx_seconds = measure_min_time(lambda: fx.BatchedPCA(4, device=device).fit(matrices))
    yield make_speed_row(
        "5,000 PCAs of 200×16",
        fx_seconds,
        "a loop",
        measure_min_time(lambda: [PCA(4).fit(x) for x in matrices]),
        "15x",
    )

    fx_seconds = measure_min_time(lambda: fx.LDA(device=device).fit(x_float, labels))
    peer = LinearDiscriminantAnalysis(solver="eigen", shrinkage=0.01)
    default_seconds = time_call(lambda: LinearDiscriminantAnalysis().fit(x_float, labels))[0]
    peer_seconds = measure_min_time(lambda: peer.fit(x_float, labels))
    yield make_speed_row(
        "LDA of MNIST",
        fx_seconds,
        "eigen solver",
        peer_seconds,
        "5x",
        f"its default {format_duration(default_seconds)}",
    )

    texts = make_documents(100_000)
    term_matrix, peer = (
        TfidfVectorizer().fit_transform(texts),
        TruncatedSVD(100, algorithm="arpack"),
    )
    model = fx.LSA(100, device=device)
    fx_seconds, peer_seconds = (
        measure_min_time(lambda: model.fit(term_matrix)),
        measure_min_time(lambda: peer.fit(term_matrix)),
    )
    note = f"they differ by {np.abs(model.singular_values_ / peer.singular_values_ - 1).max():.0e}"
    yield make_speed_row(
        "LSA-100 of 100,000 documents' TF-IDF", fx_seconds, "ARPACK", peer_seconds, "2x", note
    )
    peer_seconds = measure_min_time(lambda: peer.fit(TfidfVectorizer().fit_transform(texts)))
    yield make_speed_row(
        "The same from their text",
        measure_min_time(lambda: model.fit(texts)),
        "ARPACK",
        peer_seconds,
        "2x",
    )

    iris = load_iris().data
    iris_model, peer = fx.PCA(2, device=device), PCA(2)
    fx_seconds, peer_seconds = (
        measure_min_time(lambda: iris_model.fit(iris)),
        measure_min_time(lambda: peer.fit(iris)),
    )
    yield make_speed_row("Fit of 150×4", fx_seconds, "scikit-learn", peer_seconds, "0.5x")
    fx_seconds, peer_seconds = (
        measure_min_time(lambda: iris_model.transform(iris[:1])),
        measure_min_time(lambda: peer.transform(iris[:1])),
    )
    yield make_speed_row("Transform of one row", fx_seconds, "scikit-learn", peer_seconds, "0.5x")

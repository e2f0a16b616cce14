"""Benchmark cases for every extractor, on input sizes that the other suites do not cover."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from inputs import (
    get_resnet_weights,
    make_correlated_frame,
    make_frame,
    make_labels,
    make_matrix,
    make_mixed_table,
)
from peers import models
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest, mutual_info_classif
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsTransformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import fx


@dataclass
class Case:
    """`fx_factory` and each value of `peers` create an unfitted model.

    `torch_factory` maps fx's fitted model to an equivalent `forward` in plain torch. `x_test` is
    the input of `transform`, if it is not `x`. `extra_method` names another method to time.
    """

    name: str
    fx_factory: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    x: Any
    y: Any = None
    torch_factory: Callable[[Any], Callable] | None = None
    x_test: Any = None
    extra_method: str | None = None


def make_projection_forward(model):
    mean, components = (
        torch.tensor(array, dtype=torch.float32, device=model.device_)
        for array in (model.mean_, model.components_)
    )
    return lambda x: (x - mean.unsqueeze(-2)) @ components.mT


def make_selection_forward(model):
    indices = torch.tensor(model.get_support(indices=True), device=model.device_)
    return lambda x: x[:, indices]


def generate_pca_cases(config):
    device = config.device
    for name, make_input, k in (
        ("2,000×60, float64", lambda: make_matrix(2000, 60, "f8"), 5),
        ("2,000,000×12", lambda: make_matrix(2_000_000, 12), 3),
        ("a frame of 50,000×120", lambda: make_frame(make_matrix(50_000, 120, "f8")), 10),
        ("40,000×300, column-major", lambda: np.asfortranarray(make_matrix(40_000, 300)), 15),
        ("30,000×200, int16", lambda: make_matrix(30_000, 200, "i2"), 15),
        ("400×30,000", lambda: make_matrix(400, 30_000), 10),
        ("8,000×6,000", lambda: make_matrix(8000, 6000), 10),
    ):
        x = make_input()
        solvers = ["covariance_eigh"] if x.shape[1] < 1000 else ["arpack", "randomized"]
        peers = {f"scikit-learn {solver}": partial(PCA, k, svd_solver=solver) for solver in solvers}
        if x.shape[1] < 1000 or (device != "cpu" and x.shape[1] < 10_000):
            peers["torch"] = partial(models.TorchPCA, k, device)
        fx_factory = partial(fx.PCA, k, device=device)
        yield Case(
            f"PCA, {name}",
            fx_factory,
            peers,
            x,
            torch_factory=make_projection_forward,
            extra_method="inverse_transform",
        )
    x = sp.random_array((30_000, 5000), density=0.004, format="csr", rng=0)
    x = x @ sp.diags_array(1 / np.sqrt(np.arange(1, 5001)))
    peers = {"scikit-learn": partial(PCA, 20, svd_solver="arpack")}
    yield Case("PCA, 30,000×5,000, sparse", partial(fx.PCA, 20, device=device), peers, x)
    for batch_size, n_samples, n_features in ((30, 50, 6), (1500, 300, 40)):
        yield Case(
            f"BatchedPCA, {batch_size:,}×{n_samples}×{n_features}",
            partial(fx.BatchedPCA, 3, device=device),
            {"torch": partial(models.TorchPCA, 3, device)},
            make_matrix(batch_size * n_samples, n_features).reshape(
                batch_size, n_samples, n_features
            ),
            torch_factory=make_projection_forward,
        )


def generate_lda_cases(config):
    for n_samples, n_features, n_classes in ((500, 20, 3), (50_000, 128, 1000), (200, 5000, 4)):
        labels = np.random.default_rng(0).integers(n_classes, size=n_samples)
        solvers = ("svd", "eigen")[: 1 + (n_samples > n_features)]
        peers = {
            f"scikit-learn {solver}": partial(LinearDiscriminantAnalysis, solver)
            for solver in solvers
        }
        if n_samples > n_features and config.device != "cpu":
            peers["torch"] = partial(models.TorchLDA, n_classes - 1, config.device)
        yield Case(
            f"LDA, {n_samples:,}×{n_features:,}, {n_classes:,} classes",
            partial(fx.LDA, device=config.device),
            peers,
            make_matrix(n_samples, n_features),
            np.array([f"class {label}" for label in labels], object),
            make_projection_forward,
            extra_method="predict",
        )


def generate_lsa_cases(config):
    lines = (config.data_directory / "text/sms_spam.tsv").read_text("utf-8").splitlines()
    for texts, k in ((lines[:300], 10), (lines, 40)):
        steps = (TfidfVectorizer(), TruncatedSVD(k, algorithm="arpack"))
        fx_factory, peer = partial(fx.LSA, k, device=config.device), partial(make_pipeline, *steps)
        yield Case(f"LSA, {len(texts):,} messages", fx_factory, {"scikit-learn": peer}, texts)


def generate_selector_cases(config):
    from feature_engine.selection import DropCorrelatedFeatures

    gain_factory = partial(SelectKBest, mutual_info_classif, k=10)
    pruner_factory = partial(DropCorrelatedFeatures, threshold=0.9)
    chain_factory = partial(make_pipeline, pruner_factory(), gain_factory())
    for n_samples, n_features in ((400, 25), (20_000, 80)):
        frame = make_correlated_frame(n_samples, n_features)
        array, y = np.ascontiguousarray(frame), make_labels(frame)
        for fx_factory, x, peer_name, peer_factory in (
            (partial(fx.InformationGainSelector, 10), array, "scikit-learn", gain_factory),
            (partial(fx.SEPCOR, 10), array, "`SelectKBest`", partial(SelectKBest, k=10)),
            (partial(fx.CorrelationMerger), frame, "feature-engine", pruner_factory),
            (partial(fx.VIFSelector), array, "NumPy", models.StepwiseVIF),
            (partial(fx.ChainSelector, 10), frame, "feature-engine, scikit-learn", chain_factory),
        ):
            shape_label = f"{'a frame of ' * (x is frame)}{n_samples:,}×{n_features}"
            name = f"{fx_factory.func.__name__}, {shape_label}"
            yield Case(
                name,
                partial(fx_factory, device=config.device),
                {peer_name: peer_factory},
                x,
                y,
                make_selection_forward,
            )


def build_column_transformer():
    text_columns = make_column_selector(dtype_exclude="number")
    encoder = OneHotEncoder(sparse_output=False, handle_unknown="ignore")
    return ColumnTransformer([("text", encoder, text_columns)], remainder=SimpleImputer())


def generate_table_cases(config):
    for n_samples in (500, 200_000):
        fx_factory, x = (
            partial(fx.TablePreparation, device=config.device),
            make_mixed_table(n_samples, 30)[0],
        )
        yield Case(
            f"TablePreparation, {n_samples:,}×35",
            fx_factory,
            {"scikit-learn": build_column_transformer},
            x,
        )


def generate_manifold_cases(config):
    peers = {"openTSNE": models.OpenTSNE}
    for n_samples in (300, 4000):
        x = make_matrix(n_samples + n_samples // 4, 80, "f8")
        fx_factory, name = partial(fx.TSNE, device=config.device), f"TSNE, {n_samples:,}×80"
        yield Case(
            f"{name}, and a quarter more", fx_factory, peers, x[:n_samples], x_test=x[n_samples:]
        )
    for n_samples in (300, 12_000):
        x, name = (
            make_matrix(n_samples + n_samples // 4, 80),
            f"UMAP, {n_samples:,}×80, and a quarter more",
        )
        fx_factory, peers = (
            partial(fx.UMAP, device=config.device),
            {"umap-learn": models.build_umap},
        )
        yield Case(name, fx_factory, peers, x[:n_samples], x_test=x[n_samples:])


def generate_neighbor_cases(config):
    peers = {"scikit-learn": partial(KNeighborsTransformer, n_neighbors=10)}
    fx_factory = partial(fx.Neighbors, 10, metric="euclidean", device=config.device)
    for n_samples, n_queries in ((2000, 500), (200_000, 5000)):
        x, name = (
            make_matrix(n_samples + n_queries, 64),
            f"Neighbors, {n_samples:,}×64, and {n_queries:,} queries",
        )
        yield Case(name, fx_factory, peers, x[:n_samples], x_test=x[n_samples:])


def generate_embedder_cases(config):
    """Yield the audio and text embedders, on in-memory inputs."""
    rng, device = np.random.default_rng(0), config.device
    for item_count, seconds in ((1, 2), (300, 5)):
        x = rng.normal(size=(item_count, 16_000 * seconds)).astype("f4") / 5
        name, peers = (
            f"MFCC, {item_count}×{seconds} s",
            {"torchaudio": partial(models.MFCC, device)},
        )
        yield Case(name, partial(fx.MFCC, device=device), peers, x)
    lines = (config.data_directory / "text/sms_spam.tsv").read_text("utf-8").splitlines()
    for item_count in (1, 100):
        texts = [" ".join(lines[start : start + 6]) for start in range(0, 6 * item_count, 6)]
        fx_factory = partial(fx.TextEmbedder, device=device)
        peers = {
            "sentence-transformers": partial(models.SentenceEncoder, fx_factory().weights, device)
        }
        yield Case(f"TextEmbedder, {item_count} of six messages", fx_factory, peers, texts)


def generate_network_cases(config):
    """Yield autoencoders and image embedders.

    The peer autoencoders train for five times as many epochs and still have a higher error.
    """
    device, digits = config.device, (load_digits().images[:, None] / 16).astype("f4")
    mnist = (config.load_mnist("test")[0][:, None] / 255).astype("f4")
    for fx_factory, x, k, epochs in (
        (fx.DenseAutoencoder, digits.reshape(len(digits), -1), 8, 10),
        (fx.DenseAutoencoder, mnist.reshape(len(mnist), -1), 16, 2),
        (fx.ConvAutoencoder, digits, 8, 5),
        (fx.ConvAutoencoder, mnist[:4000, :, 4:24, 4:24].copy(), 16, 2),
    ):
        yield Case(
            f"{fx_factory.__name__}, {'×'.join(f'{size:,}' for size in x.shape)}",
            partial(fx_factory, k, max_epochs=epochs, random_state=0, device=device),
            {"torch": partial(models.Autoencoder, x.shape[1:], k, 5 * epochs, device)},
            x,
            extra_method="inverse_transform",
        )
    weights, _ = get_resnet_weights(config.temp_directory)
    mobilenet_name = "timm/mobilenetv3_large_100.ra_in1k"
    for image_count in (1, 48):
        x = np.random.default_rng(0).random((image_count, 3, 256, 256), np.float32)
        for embedder_class, model_source, peer_arguments in (
            (fx.ResNet50Embedder, weights, ("resnet50.a1_in1k", weights, 235)),
            (fx.ImageEmbedder, mobilenet_name, (mobilenet_name.removeprefix("timm/"), None, 256)),
        ):
            fx_factory = partial(embedder_class, model_source, device=device)
            peers = {"timm": partial(models.TimmEncoder, *peer_arguments, device)}
            yield Case(f"{embedder_class.__name__}, {image_count}×3×256×256", fx_factory, peers, x)


CASE_GENERATORS = (
    generate_pca_cases,
    generate_lda_cases,
    generate_lsa_cases,
    generate_selector_cases,
    generate_table_cases,
    generate_manifold_cases,
    generate_neighbor_cases,
    generate_network_cases,
    generate_embedder_cases,
)

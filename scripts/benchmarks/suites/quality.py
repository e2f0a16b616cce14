"""Held-out errors of PCA on MNIST, and of the autoencoders' defaults on other data."""

import pandas as pd
from common import make_metric_row
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fx

PACKAGES = ["lightning"]


def run_suite(config):
    x_train, x_test = (config.load_mnist(split)[0] / 255 for split in ("train", "test"))
    for n_components, target in ((30, "13.87"), (2, "43.6")):
        pca = fx.PCA(n_components, device=config.device).fit(x_train)
        reconstruction = pca.inverse_transform(pca.transform(x_test))
        error, clamped_error = (
            ((x - x_test) ** 2).sum() / len(x_test)
            for x in (reconstruction, reconstruction.clip(0, 1))
        )
        yield make_metric_row(
            f"PCA, {n_components} components, MNIST, unclamped", f"{error:.2f}", target
        )
        yield make_metric_row(f"PCA, {n_components} components, MNIST", f"{clamped_error:.2f}")

    wine = pd.read_csv(config.data_directory / "tables" / "winequality-red.csv", sep=";")
    images = fx.read(config.data_directory / "photos").collect().values
    for name, model_class, n_components, dataset, target in (
        ("digits", fx.DenseAutoencoder, 8, load_digits().images / 16, "below PCA"),
        ("digits", fx.ConvAutoencoder, 8, load_digits().images / 16, "below PCA"),
        ("red wine", fx.DenseAutoencoder, 3, wine, "below PCA"),
        ("400 photos at 32×32", fx.DenseAutoencoder, 16, images, "within 10% of PCA"),
        ("400 photos at 32×32", fx.ConvAutoencoder, 16, images, "within 10% of PCA"),
    ):
        x_train, x_test = train_test_split(dataset, random_state=1)
        model = model_class(n_components, random_state=0, device=config.device).fit(x_train)
        fx_error, pca_error = (
            model.reconstruction_error(x_test, baseline=use_baseline).mean()
            for use_baseline in (False, True)
        )
        yield make_metric_row(
            f"`{model_class.__name__}({n_components})`, {name}",
            f"{fx_error:.3g} (PCA {pca_error:.3g})",
            target,
        )

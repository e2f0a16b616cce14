"""The bundled configurations, each trained by `fx train` on one thread."""

import os
import re
import resource

from common import format_duration, make_metric_row, run_python
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fx

PACKAGES = ["lightning"]


def run_suite(config):
    for config_name, target in (("dense", "2.40"), ("conv", "1.70"), ("2d", "24.5")):
        if config.name_filter in config_name:
            duration_label, stdout, _ = train_model(config, config_name, "mnist")
            error = float(re.search(r"autoencoder ([\d.]+)", stdout)[1])
            yield make_metric_row(
                f"`mnist_{config_name}`: test error", f"{error:.2f}, in {duration_label}", target
            )
    for dataset_name, options in (("mnist", ()), ("fashion-mnist", ("--max-epochs", 5))):
        if config.name_filter in "features" and (config.data_directory / dataset_name).exists():
            duration_label, _, model = train_model(config, "features", dataset_name, *options)
            counts_label = format_error_counts(config.data_directory / dataset_name, model)
            measurement = f"{counts_label}, in {duration_label}"
            description = (
                f"`mnist_features` on {dataset_name}: test mistakes, linear and by five neighbours"
            )
            yield make_metric_row(
                description, measurement, "200 and 170" if dataset_name == "mnist" else "below PCA"
            )
    if config.name_filter in "flowers":
        yield benchmark_flowers(config)


def benchmark_flowers(config):
    """Score codes that are fitted on all images without labels, as PCA is."""
    images = fx.read(config.data_directory / "photos").collect()
    folds, accuracies = RepeatedStratifiedKFold(n_splits=5, n_repeats=5, random_state=0), []
    model = fx.ConvAutoencoder(30, contrastive=0.3, temperature=0.5, random_state=0)
    model.set_params(max_epochs=60, device=config.device).fit(images.values)
    for features in (model.transform(images.values), model.pca_features(images.values)):
        for classifier in (
            make_pipeline(StandardScaler(), LogisticRegression()),
            KNeighborsClassifier(5),
        ):
            accuracies.append(cross_val_score(classifier, features, images.labels, cv=folds).mean())
    description = (
        "Contrastive codes of 400 flowers at 32×32: accuracy, linear and by five neighbours"
    )
    return make_metric_row(
        description, "{:.1%} and {:.1%} (PCA: {:.1%} and {:.1%})".format(*accuracies), "above PCA"
    )


def train_model(config, config_name, dataset_name, *options):
    output_directory, start_seconds = (
        config.temp_directory / f"{dataset_name}-{config_name}",
        get_child_cpu_seconds(),
    )
    options += (
        "--config",
        f"mnist_{config_name}",
        "--out",
        output_directory,
        "--device",
        config.device,
    )
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    stdout = run_python(
        "-m", "fx", "train", config.data_directory / dataset_name, *options, env=environment
    )[1]
    return (
        format_duration(get_child_cpu_seconds() - start_seconds),
        stdout,
        fx.load(output_directory / "model.safetensors"),
    )


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def format_error_counts(data_directory, model):
    train_batch, test_batch = (
        fx.read(data_directory, split=split).collect() for split in ("train", "test")
    )
    error_counts = []
    for encode in (model.transform, model.pca_features):
        x_train, x_test = encode(train_batch.values), encode(test_batch.values)
        for classifier in (LogisticRegression(max_iter=1000), KNeighborsClassifier(5)):
            error_counts.append(
                (
                    classifier.fit(x_train, train_batch.labels).predict(x_test) != test_batch.labels
                ).sum()
            )
    return "{:,} and {:,} (PCA: {:,} and {:,})".format(*error_counts)

"""Label errors against cleanlab, and selected samples against random ones."""

import contextlib
import io
from functools import partial

import numpy as np
import pandas as pd
from common import make_metric_row, make_speed_row, time_call
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize
from suites.inspection import DINOV2
from threadpoolctl import ThreadpoolController

import fx

PACKAGES = ["cleanlab", "scikit-learn"]
ERROR_FRACTION = 0.1
THREAD_POOLS = ThreadpoolController()


def load_flowers(config):
    flowers = fx.embed_dataset(config.data_directory / "photos", weights=DINOV2)
    return normalize(flowers.embeddings), pd.factorize(flowers.rows["label"])[0]


def load_messages(config):
    """Return LSA features, which fx computes by default for texts, and whether each is spam."""
    lines = (config.data_directory / "text/sms_spam.tsv").read_text("utf-8").splitlines()
    labels, texts = zip(*(line.split("\t", 1) for line in lines), strict=True)
    x = normalize(fx.LSA(200).fit_transform(list(texts)))
    rows = np.sort(np.unique(x.round(5), axis=0, return_index=True)[1])  # Datalab fails on copies.
    rows = rows[x[rows].any(axis=1)]  # A zero row would be the nearest sample of most others.
    return x[rows], pd.factorize(np.array(labels)[rows])[0]


def find_issues_by_regression(x, labels):
    """Follow cleanlab's recipe for features: cross-validate a logistic regression."""
    from cleanlab.filter import find_label_issues

    classifier = LogisticRegression(C=10 / np.square(x).sum(axis=1).mean(), max_iter=200)
    with THREAD_POOLS.limit(limits=1):  # Its thread pools contend, which is many times slower.
        probabilities = cross_val_predict(classifier, x, labels, method="predict_proba")
    return np.flatnonzero(find_label_issues(labels, probabilities, n_jobs=1))


def find_issues_by_datalab(x, labels):
    from cleanlab import Datalab

    with contextlib.redirect_stdout(io.StringIO()):
        datalab = Datalab({"label": labels}, label_name="label")
        options = {"find_label_issues_kwargs": {"n_jobs": 1}}  # Starting processes is slower.
        datalab.find_issues(features=x, issue_types={"label": {"clean_learning_kwargs": options}})
    return np.flatnonzero(datalab.get_issues("label")["is_label_issue"])


def compare_label_errors(name, x, y, trial_count, device):
    """Compare the precision of cleanlab's list with that of fx's, cut at the same recall."""
    peers = {"cleanlab, with regression": find_issues_by_regression}
    peers["cleanlab's Datalab"] = find_issues_by_datalab
    results = {peer: [] for peer in peers}
    for trial in range(trial_count):
        rng, class_count = np.random.default_rng(trial), y.max() + 1
        is_error = rng.random(len(y)) < ERROR_FRACTION
        labels = np.where(is_error, (y + rng.integers(1, class_count, len(y))) % class_count, y)
        fx_seconds, errors = time_call(partial(fx.find_label_errors, x, labels, device=device))
        fx_hits = is_error[errors.index].cumsum()
        for peer, find_issues in peers.items():
            seconds, rows = time_call(partial(find_issues, x, labels))
            hit_count = is_error[rows].sum()
            # If fx's list ends below that recall, the rest of the rows count as its continuation.
            fx_count = fx_hits.searchsorted(hit_count) + 1 if hit_count <= fx_hits[-1] else len(y)
            scores = hit_count / np.array([is_error.sum(), fx_count, len(rows)])
            results[peer].append([fx_seconds, seconds, *scores])
    for peer, trials in results.items():
        fx_seconds, seconds, recall, fx_precision, precision = np.median(trials, axis=0)
        note = f"precision {fx_precision:.1%} against {precision:.1%}, at recall {recall:.1%}"
        workload = f"Label errors in {name}"
        yield make_speed_row(workload, fx_seconds, peer, seconds, "5x, equal precision", note)


def compute_accuracy(x, y, indices):
    """Return the mean accuracy per class of the other rows, named after their nearest sample."""
    is_correct = KNeighborsClassifier(1).fit(x[indices], y[indices]).predict(x) == y
    return pd.Series(np.delete(is_correct, indices)).groupby(np.delete(y, indices)).mean().mean()


def compare_samples(name, x, y, sample_count, device, target):
    select = partial(fx.select_samples, x, sample_count, device=device)
    rng = np.random.default_rng(0)
    accuracy, baseline = (
        np.mean([compute_accuracy(x, y, indices) for indices in samples])
        for samples in (
            [select(random_state=seed) for seed in range(5)],
            [rng.permutation(len(y))[:sample_count] for _ in range(20)],
        )
    )
    description = f"{sample_count} selected rows of {name} name the rest"
    return make_metric_row(description, f"{accuracy:.1%}; random rows {baseline:.1%}", target)


def run_suite(config):
    images, digits = config.load_mnist()
    mnist = fx.PCA(128).fit_transform(images) / 255, digits.astype(int)
    fx.find_label_errors(mnist[0][:12_000], digits[:12_000])  # Load the kernels.
    for name, load_data, trial_count, sample_count, target in (
        ("400 flowers", load_flowers, 5, 10, "90%"),
        ("the distinct SMS messages", load_messages, 3, 50, "above random"),
        ("30,000 digits", lambda _: [a[:30_000] for a in mnist], 1, 50, "above random"),
    ):
        if config.name_filter in name:
            x, y = load_data(config)
            yield from compare_label_errors(name, x, y, trial_count, config.device)
            yield compare_samples(name, x, y, sample_count, config.device, target)

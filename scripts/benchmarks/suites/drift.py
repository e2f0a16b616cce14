"""False alarms and detections of `detect_drift`, on random splits of flowers and wines."""

from functools import partial

import numpy as np
import pandas as pd
from common import make_metric_row
from PIL import Image, ImageFilter
from suites.inspection import DINOV2

import fx

PACKAGES = []
CLEAN_TRIAL_COUNT, TRIAL_COUNT, BLURRED_COUNT = 200, 20, 50


def embed_flowers(config):
    """Return the flowers' features and classes, and some indices with their blurred features."""
    directory = config.data_directory / "photos"
    flowers = fx.embed_dataset(directory, weights=DINOV2)
    indices = np.random.default_rng(0).permutation(len(flowers.rows))[:BLURRED_COUNT]
    for number, path in enumerate(flowers.rows["path"][indices]):
        image = Image.open(directory / path).convert("RGB").filter(ImageFilter.GaussianBlur(2))
        image.save(config.temp_directory / f"{number:03}.png")
    blurred = fx.embed_dataset(config.temp_directory, weights=DINOV2).embeddings
    return flowers.embeddings, pd.factorize(flowers.rows["label"])[0], indices, blurred


def measure_false_alarms(name, compare_samples):
    alarm_rate = np.mean([compare_samples().has_drift for _ in range(CLEAN_TRIAL_COUNT)])
    description = f"False alarms in {CLEAN_TRIAL_COUNT} random splits of {name}, at the 5% level"
    return make_metric_row(description, f"{alarm_rate:.1%}", "at most 7%")


def measure_flowers(config):
    rng, (x, y, blurred_indices, blurred) = np.random.default_rng(1), embed_flowers(config)
    compare = partial(fx.detect_drift, metric="cosine", device=config.device)
    report = compare(np.delete(x, blurred_indices, axis=0), blurred)
    description = f"{BLURRED_COUNT} flowers blurred by 2 pixels, against the others"
    yield make_metric_row(description, f"p = {report.p_value:.2g}, AUC {report.auc:.2f}", "found")

    results = []
    for trial in range(TRIAL_COUNT):
        old_rows, new_rows = (rng.permutation(x[(y == trial % 5) == is_new]) for is_new in (0, 1))
        report = compare(old_rows[:185], np.r_[new_rows[:15], old_rows[185:320]])
        results.append([report.has_drift, (report.rows.index[:15] < 15).mean()])
    detection_rate, precision = np.mean(results, axis=0)
    measurement = f"found in {detection_rate:.0%} of trials; {precision:.0%} of the top 15 rows"
    yield make_metric_row("A new class as 15 of 150 flowers", measurement, "found")
    yield measure_false_alarms("flowers", lambda: compare(*np.split(rng.permutation(x)[:200], 2)))


def measure_wines(config):
    rng = np.random.default_rng(1)
    wines = pd.read_csv(config.data_directory / "tables/winequality-red.csv", sep=";")

    def compare_wines(shift=0):
        rows = wines.sample(600, random_state=rng).reset_index(drop=True)
        rows.loc[300:, "pH"] += shift * wines["pH"].std()
        return fx.detect_drift(rows[:300], rows[300:], device=config.device)

    reports = [compare_wines(0.5) for _ in range(TRIAL_COUNT)]
    hit_rate = np.mean([r.has_drift and r.columns["column"][0] == "pH" for r in reports])
    description = "One column of 300 wines shifted by half a standard deviation"
    yield make_metric_row(description, f"found and named in {hit_rate:.0%} of trials", "found")
    yield measure_false_alarms("wines", compare_wines)


def run_suite(config):
    for measure in (measure_flowers, measure_wines):
        if config.name_filter in measure.__name__:
            yield from measure(config)

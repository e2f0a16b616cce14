"""Accuracy of CLIP and SigLIP 2 on flowers, from class names alone. It takes a few minutes."""

from common import make_metric_row
from suites.image_text import MODELS

import fx

PACKAGES = ["transformers"]


def run_suite(config):
    directory = config.data_directory / "photos"
    labels = sorted(path.name for path in directory.iterdir() if path.is_dir())
    for name, (weights, *_) in MODELS.items():
        if config.name_filter not in name:
            continue
        photos = fx.embed_dataset(directory, weights=weights, device=config.device)
        accuracy = fx.classify_images(photos, labels, device=config.device).accuracy
        description = f"{name}: {len(photos.rows)} flowers named from class names alone"
        yield make_metric_row(description, f"{accuracy:.1%}", "93%")
        table = fx.find_similar(photos, labels, 10, device=config.device).table
        precision = (table["query"] == table["label"]).mean()
        description = f"{name}: precision at 10, with each class name as the query"
        yield make_metric_row(description, f"{precision:.2f}", "0.95")

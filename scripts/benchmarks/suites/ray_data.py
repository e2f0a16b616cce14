"""Two Ray workers, of which one is killed midway, against one process."""

import runpy
from pathlib import Path

import numpy as np
from common import ROOT, make_metric_row

import fx

PACKAGES = ["ray"]
BATCH_SIZE = 16


def run_suite(config):
    cluster = runpy.run_path(ROOT / "tests/support/ray_cluster.py")
    if requirement := cluster["find_missing_requirement"]():
        raise SystemExit(f"This suite needs {requirement}")
    photo_directory, directory = config.data_directory / "photos", config.temp_directory
    fx.save(fx.ResNet50Embedder().fit(), model_path := directory / "model.safetensors")
    expected = fx.embed_dataset(photo_directory, model=model_path, device="cpu")
    process_ids, addresses = cluster["run_cluster"](
        directory, photo_directory, model_path, BATCH_SIZE
    )
    assert (directory / "killed").exists()
    assert len(set(process_ids)) >= cluster["WORKER_COUNT"]
    rows = fx.read(directory / "embeddings").collect()
    paths = np.array([Path(p).relative_to(photo_directory).as_posix() for p in rows.ids["path"]])
    order = paths.argsort()
    assert paths[order].tolist() == expected.rows["path"].tolist()
    difference = np.abs(rows.values.to_numpy()[order] - expected.embeddings).max()
    yield make_metric_row(
        f"{len(expected.rows):,} photos on two Ray workers, one killed midway, against one process",
        f"each row exactly once; features differ by {difference:.1g}",
        "each row exactly once",
    )
    yield make_metric_row(
        "Addresses other than loopback that this cluster bound, connected or sent to",
        str(sum(not address.is_loopback for address in addresses)),
        "0",
    )

"""Time to reach the test error or ELBO of the baseline autoencoders."""

import gzip
import re

import torch
import yaml
from common import ROOT, make_speed_row, run_python, time_call
from peers import variational

import fx

PACKAGES = ["lightning", "torchvision", "transformers", "librosa"]
PEER_SCRIPT = ROOT / "scripts" / "benchmarks" / "peers" / "autoencoder.py"
EPOCHS = 2
FAST_HYPERPARAMETERS = {
    "n_components": 30,
    "hidden": [256, 128],
    "learning_rate": 0.01,
    "max_epochs": EPOCHS,
}
FIRST_CALL_SCRIPT = f"""
import sys, time, fx
train, test = (fx.read(sys.argv[1], split=split).collect().values for split in ("train", "test"))
start = time.perf_counter()
model = fx.DenseAutoencoder(**{FAST_HYPERPARAMETERS}, random_state=0, device=sys.argv[2]).fit(train)
print(time.perf_counter() - start, model.reconstruction_error(test).mean())
"""


def run_suite(config):
    for name, title in (("mnist", "MNIST"), ("fashion-mnist", "Fashion-MNIST")):
        if config.name_filter in name and (config.data_directory / name).exists():
            yield from benchmark_autoencoder(config, name, title)
    if config.name_filter in "variational":
        yield benchmark_vae(config)


def benchmark_autoencoder(config, name, title):
    root = config.temp_directory / name
    (raw_directory := root / "MNIST" / "raw").mkdir(parents=True)
    for path in (config.data_directory / name).glob("*.gz"):
        (raw_directory / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    peer_seconds, peer_error = map(
        float, run_python(PEER_SCRIPT, "loop", root, config.device)[1].split()
    )
    fx_seconds, error = map(
        float, run_python("-c", FIRST_CALL_SCRIPT, raw_directory, config.device)[1].split()
    )
    note = f"error {error:.2f} against {peer_error:.2f}"
    yield make_speed_row(
        f"{title}: `fit`, first call, with Lightning's import",
        fx_seconds,
        "plain loop",
        peer_seconds,
        "10x",
        note,
    )
    if name != "mnist":
        return
    peer_seconds, peer_stdout = run_python(PEER_SCRIPT, "lightning", root, config.device)
    options = ("--n-components", 30, "--max-epochs", EPOCHS, "--device", config.device)
    fx_seconds, fx_stdout = run_python(
        "-m", "fx", "train", raw_directory, "--out", root / "run", *options
    )
    error = float(re.search(r"autoencoder ([\d.]+)", fx_stdout)[1])
    note = f"error {error:.2f} against {float(peer_stdout.split()[-1]):.2f}"
    workload = f"{title}: `fx train`, whole process"
    yield make_speed_row(
        workload, fx_seconds, "Lightning and a DataLoader", peer_seconds, "8x", note
    )


def benchmark_vae(config):
    train_images, test_images = (config.load_mnist(split)[0] for split in ("train", "test"))
    tensors = [
        torch.tensor(x).flatten(1).to(config.device) / 255 for x in (train_images, test_images)
    ]
    peer_seconds, peer = time_call(lambda: variational.train_vae(tensors[0]))
    hyperparameters = yaml.safe_load((ROOT / "configs" / "mnist_vae.yaml").read_text())
    hyperparameters = {
        name: value for name, value in hyperparameters.items() if name not in ("data", "model")
    }
    model = fx.DenseAutoencoder(**hyperparameters, random_state=0, device=config.device)
    fx_seconds = time_call(lambda: model.fit(train_images))[0]
    note = f"test ELBO {model.elbo(test_images).mean():.1f} against {peer(tensors[1]):.1f}"
    return make_speed_row(
        "MNIST: `mnist_vae`'s `fit`, first call", fx_seconds, "plain loop", peer_seconds, "4x", note
    )

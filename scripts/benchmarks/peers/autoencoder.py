"""A baseline autoencoder, as a plain loop or under Lightning with torchvision's MNIST.

    autoencoder.py loop|lightning ROOT DEVICE

Prints the training time in seconds and the test error.
"""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.datasets import MNIST
from torchvision.transforms import ToTensor

EPOCHS, BATCH_SIZE = 20, 256


def build_network():
    layer_sizes = (784, 512, 256, 30, 256, 512, 784)
    layers = []
    for in_features, out_features in zip(layer_sizes, layer_sizes[1:], strict=False):  # noqa: RUF007
        layers += [
            nn.Linear(in_features, out_features),
            *([nn.ReLU()] if out_features in (256, 512) else []),
        ]
    return nn.Sequential(*layers)


def run_plain_training(model, data_directory, device):
    train_network(model, MNIST(data_directory).data.flatten(1) / 255, device)


@torch.no_grad()
def compute_error(model, x_test):
    return float((model.cpu()(x_test).sigmoid() - x_test).square().sum(dim=1).mean())


def train_network(model, images, device):
    images = images.to(device)
    optimizer = torch.optim.Adam(model.to(device).parameters(), 1e-3)
    for _ in range(EPOCHS):
        for indices in torch.randperm(len(images), device=device).split(BATCH_SIZE):
            x = images[indices]
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(x), x).backward()
            optimizer.step()


def run_lightning_training(model, data_directory, device):
    from lightning.pytorch import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            x = batch[0].flatten(1)
            loss = F.binary_cross_entropy_with_logits(self.model(x), x)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-3)

    loader = torch.utils.data.DataLoader(
        MNIST(data_directory, transform=ToTensor()), BATCH_SIZE, shuffle=True
    )
    options = {"default_root_dir": data_directory, "enable_progress_bar": False, "devices": 1}
    Trainer(max_epochs=EPOCHS, accelerator=device.partition(":")[0], **options).fit(
        Module(), loader
    )


if __name__ == "__main__":
    kind, root, device = sys.argv[1:]
    torch.manual_seed(0)
    model, start = build_network(), time.perf_counter()
    {"loop": run_plain_training, "lightning": run_lightning_training}[kind](model, root, device)
    model.cpu()
    seconds = time.perf_counter() - start
    print(seconds, compute_error(model, MNIST(root, train=False).data.flatten(1) / 255))

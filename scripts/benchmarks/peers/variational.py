"""A baseline 784-400-20 variational autoencoder, trained by a plain loop for 20 epochs."""

import torch
import torch.nn.functional as F
from torch import nn


class BaselineVAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 40))
        self.decoder = nn.Sequential(nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 784))

    def forward(self, x):
        """Return the mean ELBO of the images `x`."""
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        logits = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        return -(F.binary_cross_entropy_with_logits(logits, x, reduction="sum") + divergence) / len(
            x
        )


def train_vae(images):
    torch.manual_seed(0)
    model = BaselineVAE().to(images.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(20):
        for indices in torch.randperm(len(images), device=images.device).split(128):
            optimizer.zero_grad()
            (-model(images[indices])).backward()
            optimizer.step()
    return model.requires_grad_(False)

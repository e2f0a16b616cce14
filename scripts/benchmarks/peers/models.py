"""Baseline models with `fit` and `transform`, for methods that have no library equivalent."""

from itertools import pairwise

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn


class TorchPCA:
    """PCA by eigendecomposition of the covariance, of one matrix or of a batch."""

    def __init__(self, k, device):
        self.k, self.device = k, device

    def fit(self, x, y=None):
        x = self._to_tensor(x)
        self.mean = x.mean(dim=-2, keepdim=True)
        x_centered = x - self.mean
        self.axes = torch.linalg.eigh(x_centered.mT @ x_centered)[1][..., -self.k :]
        return self

    def transform(self, x):
        return ((self._to_tensor(x) - self.mean) @ self.axes).cpu().numpy()

    def inverse_transform(self, features):
        return (self._to_tensor(features) @ self.axes.mT + self.mean).cpu().numpy()

    def _to_tensor(self, x):
        x = torch.from_dlpack(np.asarray(x)).to(self.device)
        return x if x.is_floating_point() else x.float()


class TorchLDA(TorchPCA):
    """LDA as the PCA of the class means, after whitening the within-class scatter."""

    def fit(self, x, y):
        x, codes = self._to_tensor(x), torch.tensor(pd.factorize(y)[0], device=self.device)
        class_counts = codes.bincount()[:, None]
        class_means = (
            x.new_zeros(len(class_counts), x.shape[1]).index_add_(0, codes, x) / class_counts
        )
        self.mean, x_centered = x.mean(dim=0), x - class_means[codes]
        whitening_matrix = torch.linalg.cholesky(x_centered.T @ x_centered / len(x)).inverse().T
        between_factor = class_counts.sqrt() * (class_means - self.mean) @ whitening_matrix
        self.axes = (
            whitening_matrix @ torch.linalg.eigh(between_factor.T @ between_factor)[1][:, -self.k :]
        )
        return self


class StepwiseVIF:
    """Stepwise VIF that reinverts the correlations after each drop; faster than statsmodels."""

    def fit(self, x, y=None):
        correlation = np.corrcoef(x, rowvar=False)
        self.support = np.arange(len(correlation))
        while (
            vif := np.linalg.inv(correlation[self.support][:, self.support]).diagonal()
        ).max() > 10:
            self.support = np.delete(self.support, vif.argmax())
        return self

    def transform(self, x):
        return np.asarray(x)[:, self.support]


class OpenTSNE:
    def __init__(self):
        import openTSNE

        self.tsne = openTSNE.TSNE(n_jobs=-1, random_state=0)

    def fit(self, x, y=None):
        self.embedding = self.tsne.fit(x)
        return self

    def transform(self, x):
        return self.embedding.transform(x)


def build_umap():
    from umap import UMAP

    return UMAP(compatibility_layout=False)


class SentenceEncoder:
    def __init__(self, name, device):
        self.name, self.device = name, device

    def fit(self, x=None, y=None):
        from sentence_transformers import SentenceTransformer

        self.model = SentenceTransformer(self.name, device=self.device)
        return self

    def transform(self, texts):
        return self.model.encode(texts)


class TorchBaseline:
    """A baseline that wraps a torch network and is saved as a state dict."""

    batch_size = 1024

    def transform(self, x):
        return self.map_batches(self, x)

    def map_batches(self, function, x):
        with torch.no_grad():
            batches = torch.as_tensor(x).split(self.batch_size)
            return torch.cat([function(batch.to(self.device)) for batch in batches]).cpu().numpy()


class Autoencoder(TorchBaseline):
    """An autoencoder with fx's layer sizes, trained by a plain loop with Adam at 1e-3."""

    def __init__(self, shape, k, epochs, device):
        torch.manual_seed(0)
        self.epochs, self.device = epochs, device
        modules = (
            _build_dense_modules(shape[0], k)
            if len(shape) == 1
            else _build_conv_modules(shape[1], k)
        )
        self.network = nn.Sequential(*modules).to(device, memory_format=torch.channels_last)

    def __call__(self, x):
        return self.network[0](x)

    def fit(self, x, y=None):
        x = torch.as_tensor(x).to(self.device)
        optimizer = torch.optim.Adam(self.network.parameters(), 1e-3, fused=True)
        for _ in range(self.epochs):
            for indices in torch.randperm(len(x), device=self.device).split(128):
                optimizer.zero_grad()
                F.mse_loss(self.network(x[indices]), x[indices]).backward()
                optimizer.step()
        return self

    def inverse_transform(self, codes):
        return self.map_batches(self.network[1], codes)

    def reconstruction_error(self, x):
        with torch.no_grad():
            x = torch.as_tensor(x).to(self.device)
            return (self.network(x) - x).square().flatten(1).sum(dim=1).cpu().numpy()


def _build_dense_modules(feature_count, k):
    def build_mlp(*layer_sizes):
        layers = [
            layer
            for in_features, out_features in pairwise(layer_sizes)
            for layer in (nn.Linear(in_features, out_features), nn.ReLU())
        ]
        return nn.Sequential(*layers[:-1])

    return build_mlp(feature_count, 512, 256, k), build_mlp(k, 256, 512, feature_count)


def _build_conv_modules(image_size, k):
    def build_block(in_channels, out_channels, stride=1):
        return nn.Conv2d(in_channels, out_channels, 3, stride, 1), nn.ReLU()

    latent_shape = (64, image_size // 4, image_size // 4)
    encoder_layers = (*build_block(1, 32, 2), *build_block(32, 64, 2), *build_block(64, 64))
    decoder_layers = (
        *build_block(64, 64),
        *build_block(64, 128),
        nn.PixelShuffle(2),
        nn.Conv2d(32, 4, 3, 1, 1),
    )
    return (
        nn.Sequential(*encoder_layers, nn.Flatten(), nn.Linear(np.prod(latent_shape), k)),
        nn.Sequential(
            nn.Linear(k, np.prod(latent_shape)),
            nn.ReLU(),
            nn.Unflatten(1, latent_shape),
            *decoder_layers,
            nn.PixelShuffle(2),
        ),
    )


class TimmEncoder(TorchBaseline):
    """A frozen timm model for floats in [0, 1]. As in fx, `fit` loads the weights."""

    batch_size = 16

    def __init__(self, name, weights_path, image_size, device):
        self.name, self.weights_path, self.image_size, self.device = (
            name,
            weights_path,
            image_size,
            device,
        )

    def fit(self, x=None, y=None):
        import timm

        overlay = {"file": self.weights_path} if self.weights_path else None
        network = timm.create_model(self.name, True, pretrained_cfg_overlay=overlay, num_classes=0)
        self.network = network.eval().requires_grad_(False)
        self.network.to(self.device, memory_format=torch.channels_last)
        return self

    def __call__(self, x):
        crop = slice(start := round((self.image_size - 224) / 2), start + 224)
        x = F.interpolate(x, self.image_size, mode="bicubic", antialias=True)[..., crop, crop]
        mean, std = (x.new_tensor(self.network.pretrained_cfg[key]) for key in ("mean", "std"))
        x = (x - mean[:, None, None]) / std[:, None, None]
        return self.network(x.contiguous(memory_format=torch.channels_last))


class MFCC(TorchBaseline):
    """torchaudio's MFCC with fx's pooling. Its dB floor spans a batch, so batches have one clip."""

    batch_size = 1

    def __init__(self, device):
        self.device = device

    def fit(self, x=None, y=None):
        from torchaudio.transforms import MFCC

        mel_options = {"n_fft": 400, "hop_length": 160, "n_mels": 40}
        self.network = MFCC(16000, 13, melkwargs=mel_options).to(self.device)
        return self

    def __call__(self, x):
        return torch.cat(torch.std_mean(self.network(x), -1), -1)

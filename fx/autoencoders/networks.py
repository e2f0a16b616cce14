"""Autoencoder networks, with their input scaling and their PCA baseline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fx.autoencoders.layers import EncoderDecoder, make_mlp
from fx.autoencoders.pixels import PixelScale
from fx.core.source import Source
from fx.exceptions import FxError
from fx.linalg.moments import Moments
from fx.linear.pca import PCA
from fx.runtime.devices import preserve_dtypes

INPUT_GAIN = 0.2
"""Small inputs keep the first layer near its linear range, which allows a high learning rate."""

_INITIAL_LOG_VARIANCE = -3.0  # low, so that sampling noise does not dominate early training


@dataclass(frozen=True)
class Variant:
    """Optional features of a network. The default is a plain autoencoder."""

    variational: bool = False
    sparse: bool = False
    contrastive: bool = False


class BaselinePCA(nn.Module):
    """PCA of the normalized rows, for a network that was not initialized from that PCA."""

    centre: Tensor
    axes: Tensor

    def __init__(self, input_size: int, code_size: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(input_size))
        self.register_buffer("axes", torch.zeros(code_size, input_size))


class Network(nn.Module):
    """An encoder and a decoder that each add a learned residual to PCA.

    The residuals are initialized to zero, so training starts from the PCA error. A contrastive code
    must discard much of what PCA keeps, so it has no PCA skip connection. All methods take flat,
    normalized rows, shape (rows, n_features): see `normalize`.
    """

    mean: Tensor  # (n_features,), in the input's units
    scale: Tensor  # (n_features,), in the input's units
    axes: Tensor  # (code_size, n_features): principal axes of the normalized rows
    spread: Tensor  # (): the divisor of the PCA features
    bounds: Tensor  # (2, n_features): normalized clamp limits of the reconstructions
    error_unit: Tensor  # (): converts normalized squared error to the reported error
    noise_variance: Tensor  # (): of the Gaussian likelihood, in normalized units
    row_shape: tuple[int, ...] = (-1,)  # of the rows that the encoder and a custom loss take

    def __init__(
        self,
        layers: EncoderDecoder,
        n_features: int,
        code_size: int,
        pixels: PixelScale | None,
        variant: Variant,
    ) -> None:
        super().__init__()
        self.encoder, self.decoder = layers
        self.pixels, self.variant = pixels, variant
        self.register_buffer("mean", torch.zeros(n_features, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(n_features, dtype=torch.float64))
        self.register_buffer("axes", torch.zeros(code_size, n_features))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("bounds", torch.tensor([[-inf], [inf]]).repeat(1, n_features))
        self.register_buffer("error_unit", torch.ones(()))
        if variant.variational:
            self.register_buffer("noise_variance", torch.ones(()))
        # A projection head lets the codes retain more than the contrastive loss needs.
        self.head = make_mlp([code_size, 128, 64]) if variant.contrastive else None
        self.other_pca: BaselinePCA | None = None

    @property
    def is_bernoulli(self) -> bool:
        """Whether the decoder outputs pixel logits."""
        return self.variant.variational and self.pixels is not None

    @property
    def total_variance(self) -> Tensor | int:
        """The variance of the normalized training rows, summed over columns."""
        return len(self.mean)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with preserve_dtypes(self._buffers, ["mean", "scale"]):
            return super()._apply(fn, recurse)

    def normalize(self, x: Tensor) -> Tensor:
        """Convert rows of any shape from input units to flat rows of mean 0 and variance 1."""
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        x = x.flatten(1) if self.pixels is None else self.pixels.to_training_units(x.flatten(1))
        x = x.to(dtype, copy=True)
        return x.sub_(self.mean.to(dtype)).div_(self.scale.to(dtype)).to(self.axes.dtype)

    def check_range(self, x: Tensor) -> Tensor:
        return x if self.pixels is None else self.pixels.check_range(x)

    def denormalize(self, rows: Tensor) -> Tensor:
        """Invert `normalize`, returning flat float64 rows in the training units."""
        return rows * self.scale + self.mean

    def encode(self, rows: Tensor) -> Tensor:
        return self.compute_posterior(rows)[0]

    def compute_posterior(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the codes and, if the network is variational, their log-variance."""
        codes, log_variance = self.encoder(rows * INPUT_GAIN), None
        if self.variant.variational:
            codes, log_variance = codes.chunk(2, dim=1)
            log_variance = log_variance.to(rows.dtype) + _INITIAL_LOG_VARIANCE
        with torch.autocast(rows.device.type, enabled=False):  # bfloat16 would round the PCA term
            if self.variant.contrastive:
                codes = codes.to(rows.dtype)
            else:
                codes = torch.addcdiv(codes, F.linear(rows, self.axes), self.spread)
        return codes.relu() if self.variant.sparse else codes, log_variance

    def run_decoder(self, codes: Tensor) -> Tensor:
        """Return the raw decoder output: unclamped rows, or logits."""
        rows = self.decoder(codes)
        with torch.autocast(codes.device.type, enabled=False):
            if self.variant.contrastive:
                return rows.to(codes.dtype)
            rows = F.linear(codes * self.spread, self.axes.T) + rows
            if self.is_bernoulli:  # A decoder output of zero gives the mean image.
                return rows + self.to_unit_range(torch.zeros_like(self.axes[0])).logit(eps=1e-3)
            return rows

    def decode(self, codes: Tensor) -> Tensor:
        return self.to_rows(self.run_decoder(codes))

    def to_rows(self, output: Tensor) -> Tensor:
        low, high = self.bounds[0], self.bounds[1]
        return low.lerp(high, output.sigmoid()) if self.is_bernoulli else output.clamp(low, high)

    def to_unit_range(self, rows: Tensor) -> Tensor:
        return ((rows - self.bounds[0]) / (self.bounds[1] - self.bounds[0])).clamp(0, 1)

    def forward(self, rows: Tensor) -> Tensor:
        return self.decode(self.encode(rows))

    def compute_pca_codes(self, rows: Tensor) -> Tensor:
        pca = self.other_pca
        return F.linear(rows, self.axes) if pca is None else F.linear(rows - pca.centre, pca.axes)

    def compute_pca_output(self, rows: Tensor) -> Tensor:
        """Return the PCA reconstruction for the same code size, with the same clamp."""
        pca, codes = self.other_pca, self.compute_pca_codes(rows)
        components, center = (self.axes, None) if pca is None else (pca.axes, pca.centre)
        return F.linear(codes, components.T, center).clamp(self.bounds[0], self.bounds[1])

    def compute_errors(self, rows: Tensor, reconstruction: Tensor) -> Tensor:
        """Return each row's squared error, summed over columns, shape (rows,)."""
        return (reconstruction - rows).square().sum(dim=1) * self.error_unit


class CustomNetwork(Network):
    """User-defined modules without a PCA skip connection. Rows are uncentered, in error units.

    The encoder takes rows of `row_shape`, and the decoder takes codes of `code_shape`.
    """

    variance: Tensor
    is_bernoulli = False

    def __init__(
        self,
        layers: EncoderDecoder,
        row_shape: Sequence[int],
        code_shape: Sequence[int],
        pixels: PixelScale | None,
        variant: Variant,
    ) -> None:
        super().__init__(layers, prod(row_shape), prod(code_shape), pixels, variant)
        self.row_shape, self.code_shape = tuple(row_shape), tuple(code_shape)
        self.register_buffer("variance", torch.ones(()))

    @property
    def total_variance(self) -> Tensor:
        return self.variance

    def compute_posterior(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        codes = self.encoder(rows.unflatten(1, self.row_shape))
        if self.variant.variational:
            mean, log_variance = split_posterior(codes)
            return mean.flatten(1).to(rows.dtype), log_variance.flatten(1).to(rows.dtype)
        codes = codes.flatten(1).to(rows.dtype)
        return codes.relu() if self.variant.sparse else codes, None

    def run_decoder(self, codes: Tensor) -> Tensor:
        return self.decoder(codes.unflatten(1, self.code_shape)).flatten(1).to(codes.dtype)


def split_posterior(output: Tensor | Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the mean and log-variance from a pair of tensors or the two halves of one."""
    moments = output.chunk(2, dim=1) if isinstance(output, Tensor) else tuple(output)
    if len(moments) != 2 or moments[0].shape != moments[1].shape:
        raise FxError(
            "a variational encoder must return the mean and the log-variance of the code: as a "
            "pair, or as the two halves of one tensor"
        )
    return moments[0], moments[1]


def calibrate_network(network: Network, moments: Moments, is_shared: bool, source: Source) -> None:
    """Fill the network's buffers from the training rows."""
    mean, scale, is_custom = moments.mean, moments.scale, isinstance(network, CustomNetwork)
    data_range = network.pixels.data_range if network.pixels else None
    if is_shared:
        unit = data_range or 1.0
        shared_scale = unit if is_custom else float(moments.variance.mean().sqrt()) or 1.0
        mean, scale = 0 * mean if is_custom else mean, torch.full_like(scale, shared_scale)
        network.error_unit.fill_((shared_scale / unit) ** 2)
    network.mean.copy_(mean)
    network.scale.copy_(scale)
    if data_range:
        network.bounds.copy_((mean.new_tensor([[0.0], [data_range]]) - mean) / scale)
    if isinstance(network, CustomNetwork):
        network.variance.copy_((moments.variance / scale**2).sum())
        if network.variant.variational:
            network.noise_variance.copy_(network.variance / len(scale)).clamp_(min=1e-12)
        return
    rank = min(len(network.axes), int(moments.count), len(scale))
    pca = PCA(rank, standardize=not is_shared, device=scale.device).fit(source)
    variance = torch.from_numpy(pca.explained_variance_).to(scale)
    components = torch.from_numpy(pca.components_).to(scale)
    variance /= scale[0] ** 2 if is_shared else 1
    network.axes[:rank] = components * (variance > 0)[:, None]
    network.spread.fill_(float(variance.mean().sqrt()) or 1.0)


def fit_baseline(network: Network, train_rows: Source) -> None:
    """Fit a PCA of `train_rows` as the baseline, separate from the PCA skip connection."""
    device, (code_size, n_features) = network.axes.device, network.axes.shape
    source = train_rows.map(lambda b: b.replace_values(network.normalize(b.values.to(device))))
    rank = min(code_size, n_features, train_rows.row_count or sum(map(len, train_rows)))
    pca = PCA(rank, device=device).fit(source)
    network.other_pca = baseline = BaselinePCA(n_features, code_size).to(device)
    baseline.centre.copy_(torch.from_numpy(pca.mean_))
    baseline.axes[:rank] = torch.from_numpy(pca.components_).to(baseline.axes)

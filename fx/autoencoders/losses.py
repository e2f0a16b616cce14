"""The training objective: the reconstruction error, with optional augmentation and penalties."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from torch.autograd.function import FunctionCtx

from fx.autoencoders.networks import Network

_UNWARPED_FRACTION = 0.1  # of the contrastive views
_MIN_VARIANCE = 1e-4  # relative to the data variance; bounds the Gaussian likelihood

# Maxima at strength 1: rotation in radians, log scale, log aspect ratio, shear, and x and y shifts
# as fractions of half a side.
_MAX_MAGNITUDES = (0.5, 0.2, 0.15, 0.4, 0.25, 0.25)

type Gain = float | Tensor | None  # scales the augmentation strength; None disables augmentation


@dataclass(frozen=True)
class Objective:
    """The loss, configured by autoencoder parameters. `image` is (height, width, channels_last)."""

    noise: float = 0.0
    masking: float = 0.0
    sparsity: float = 0.0
    kl_weight: float = 1.0
    augment: float = 0.0
    contrastive: float = 0.0
    temperature: float = 0.3
    image: tuple[int, int, bool] | None = None
    loss: Callable[[Tensor, Tensor], Tensor] | None = None

    def is_plain_error(self, network: Network) -> bool:
        return not (self.sparsity or self.contrastive or self.loss or network.variant.variational)

    def move_loss(self, device: torch.device) -> None:
        if isinstance(self.loss, torch.nn.Module):
            self.loss.to(device)

    def corrupt_rows(self, network: Network, rows: Tensor, generator: Generator) -> Tensor:
        """Add noise and masking. Masked pixels become black, and other values normalized zero."""
        if self.noise:
            noise = torch.randn(rows.shape, generator=generator, device=rows.device)
            rows = torch.addcmul(rows, noise, self.noise * network.error_unit.rsqrt())
        if self.masking:
            mask = torch.rand(rows.shape, generator=generator, device=rows.device) >= self.masking
            rows = rows.where(mask, network.bounds[0] if network.pixels else 0.0)
        return rows

    def __call__(
        self, network: Network, rows: Tensor, targets: Tensor, generator: Generator, gain: Gain
    ) -> tuple[Tensor, Tensor]:
        """Return the mean loss and the detached sum of squared errors of the normalized rows."""
        rows, targets = self._make_views(network, rows, targets, generator, gain)
        codes, log_variance = network.compute_posterior(self.corrupt_rows(network, rows, generator))
        samples = codes if log_variance is None else _sample_codes(codes, log_variance, generator)
        output = network.run_decoder(samples[: len(targets)] if self.contrastive else samples)
        with torch.no_grad():
            residual = network.to_rows(output).sub_(targets)
            error_sum = residual.view(-1).dot(residual.view(-1))
        if self.is_plain_error(network):
            return _SquaredError.apply(output, residual, error_sum), error_sum

        scale: float | Tensor = 1.0  # the scale of the contrastive term
        if self.loss is not None:
            shape = network.row_shape
            loss = self.loss(output.unflatten(1, shape), targets.unflatten(1, shape)).mean()
        elif log_variance is not None:
            if network.training and not network.is_bernoulli:
                min_variance = _MIN_VARIANCE * network.total_variance / residual.shape[1]
                variance = (error_sum / residual.numel()).clamp(min=min_variance)
                network.noise_variance.lerp_(variance, 0.1)
            loss = -compute_log_likelihood(network, output, targets).mean()
        else:
            loss = _SquaredError.apply(output, residual, error_sum) * network.error_unit
            scale = network.total_variance * network.error_unit
        if log_variance is not None:
            loss = loss + self.kl_weight * compute_kl(codes, log_variance).mean()
        if self.sparsity:
            loss = loss + self.sparsity * codes.sum(dim=1).mean()
        if self.contrastive:
            loss = loss + self.contrastive * scale * self._compute_contrastive_loss(network, codes)
        return loss, error_sum

    def _make_views(
        self, network: Network, rows: Tensor, targets: Tensor, generator: Generator, gain: Gain
    ) -> tuple[Tensor, Tensor]:
        """Return the encoder's inputs and the decoder's targets."""
        if self.image is None or not (self.contrastive or (self.augment and gain is not None)):
            return rows, targets
        image_size, channels_last = self.image[:2], self.image[2]

        def apply_warp(x: Tensor, grids: Tensor, mode: str) -> Tensor:
            offset = (network.mean / network.scale).to(x.dtype)  # Each pixel has its own mean.
            return warp_images(x + offset, grids, channels_last, mode).sub_(offset)

        with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
            if self.contrastive:
                # Warping blurs, so keep some views unwarped to match sharp inputs at inference.
                samples = torch.rand(2 * len(rows), generator=generator, device=rows.device)
                strength = (samples > _UNWARPED_FRACTION) * (self.augment or 1.0)
                grids = sample_affine_grids(2 * len(rows), image_size, strength, generator)
                return apply_warp(rows.repeat(2, 1), grids, "bilinear"), targets
            # For augmentation, warps are mostly small, and bicubic to keep edges sharp.
            assert gain is not None
            strength = torch.rand(len(rows), generator=generator, device=rows.device)
            strength *= self.augment * gain
            grids = sample_affine_grids(len(rows), image_size, strength, generator)
            warped_targets = apply_warp(targets, grids, "bicubic")
            warped_targets = warped_targets.clamp(network.bounds[0], network.bounds[1])
            warped_rows = warped_targets if rows is targets else apply_warp(rows, grids, "bicubic")
            return warped_rows, warped_targets

    def _compute_contrastive_loss(self, network: Network, codes: Tensor) -> Tensor:
        """Return SimCLR's loss: the cross-entropy of identifying each image's other view."""
        assert network.head is not None
        projections = F.normalize(network.head(codes).float())
        self_mask = torch.eye(len(codes), dtype=torch.bool, device=codes.device)
        logits = (projections @ projections.T / self.temperature).masked_fill(self_mask, -1e4)
        labels = torch.arange(len(codes), device=codes.device).roll(len(codes) // 2)
        return F.cross_entropy(logits, labels)


def sample_affine_grids(
    n_grids: int, shape: tuple[int, int], strength: Tensor | float, generator: Generator
) -> Tensor:
    """Return the `grid_sample` grids of `n_grids` random affine transformations."""
    device, (height, width) = generator.device, shape
    samples = (2 * torch.rand(6, n_grids, generator=generator, device=device) - 1) * strength
    angle, zoom, aspect, shear, dx, dy = map(torch.mul, samples, _MAX_MAGNITUDES)
    x_scale, y_scale = (zoom + aspect).exp(), (zoom - aspect).exp()
    cos, sin = angle.cos(), angle.sin()
    # Both coordinates span -1 to 1, so rotating a non-square image needs its aspect ratio.
    x_row = [x_scale * cos, x_scale * (shear * cos - sin) * (height / width), dx]
    y_row = [y_scale * sin * (width / height), y_scale * (shear * sin + cos), dy]
    matrices = torch.stack([*x_row, *y_row], dim=1).view(n_grids, 2, 3)
    y, x = ((torch.arange(n, device=device) + 0.5) * (2 / n) - 1 for n in shape)
    points = torch.stack(torch.broadcast_tensors(x, y[:, None], x.new_ones(())), dim=2)
    return (points.view(-1, 3) @ matrices.mT).view(n_grids, height, width, 2)


def warp_images(rows: Tensor, grids: Tensor, channels_last: bool, mode: str) -> Tensor:
    """Resample flat images at `grids`, with border padding."""
    image_size = grids.shape[1:3]
    images = rows.unflatten(1, (*image_size, -1) if channels_last else (-1, *image_size))
    images = images.permute(0, 3, 1, 2) if channels_last else images
    images = F.grid_sample(images, grids.to(rows.dtype), mode, "border", align_corners=False)
    return (images.permute(0, 2, 3, 1) if channels_last else images).flatten(1)


def compute_elbo(network: Network, rows: Tensor, generator: Generator) -> Tensor:
    """Return each row's ELBO in nats, estimated from one sample of its code."""
    codes, log_variance = network.compute_posterior(rows)
    assert log_variance is not None
    output = network.run_decoder(_sample_codes(codes, log_variance, generator))
    return compute_log_likelihood(network, output, rows) - compute_kl(codes, log_variance)


def compute_log_likelihood(network: Network, output: Tensor, rows: Tensor) -> Tensor:
    """Return the log-likelihood: Bernoulli for pixels, else a Gaussian density in error units."""
    if network.is_bernoulli:
        targets = network.to_unit_range(rows)
        return -F.binary_cross_entropy_with_logits(output, targets, reduction="none").sum(dim=1)
    variance = network.noise_variance
    log_normalizer = rows.shape[1] * (2 * math.pi * variance * network.error_unit).log()
    return -((output - rows).square().sum(dim=1) / variance + log_normalizer) / 2


def compute_kl(mean: Tensor, log_variance: Tensor) -> Tensor:
    """Return the KL divergence of each row's posterior from the standard normal prior."""
    return (mean.square() + log_variance.exp() - 1 - log_variance).sum(dim=1) / 2


def _sample_codes(mean: Tensor, log_variance: Tensor, generator: Generator) -> Tensor:
    noise = torch.randn(mean.shape, generator=generator, device=mean.device)
    return torch.addcmul(mean, noise, (log_variance / 2).exp())


class _SquaredError(torch.autograd.Function):
    """Mean squared error per row, given the residuals after clamping and their sum of squares.

    The gradient passes straight through the clamp, so out-of-range outputs are still corrected.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, output: Tensor, residual: Tensor, error_sum: Tensor) -> Tensor:
        ctx.save_for_backward(residual)
        return error_sum / max(len(residual), 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (residual,) = ctx.saved_tensors
        return residual * (gradient * (2 / max(len(residual), 1))), None, None

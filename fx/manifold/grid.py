"""FFT-accelerated interpolation of the t-SNE repulsion in two dimensions.

Charges are spread and fields interpolated with cubic B-splines, which are deconvolved from the
kernels. The similarity of two points is wᵢⱼ = 1 / (1 + |yᵢ − yⱼ|²).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

type Repulsion = tuple[Tensor, Tensor]
"""Σⱼ wᵢⱼ²·(yᵢ − cⱼ), shaped like `y`, and Σⱼ wᵢⱼ, shape (rows,), over the charges c."""

SPACING = 0.5
MAX_NODES = 2048
"""The maximum node count per side. A wider embedding gets a coarser spacing."""

_MAX_SPLIT_ROW_COUNT = 100_000  # so that near-field cell indices fit in 16 bits
FFT_SIZES = sorted(n for k in (4, 5, 6, 7) for exp in range(2, 10) if (n := k << exp) <= MAX_NODES)

_BOUNDS_INTERVAL, _RESIZE_INTERVAL = 10, 50
"""Steps between updates of the grid's bounds, and between updates of its node count."""

_MARGIN = 10.0  # padding for points that move outward between updates of the bounds
_GROWTH_FACTOR = 1.25  # allows the embedding to expand until the next resize
FIXED_POINT = 2.0**36  # Integer sums do not depend on the order of addition.

# The cubic B-spline's weights of four nodes, as polynomials in the distance from the second.
_SPLINE_COEFFICIENTS = [[-1, 3, -3, 1], [3, -6, 3, 0], [-3, 0, 3, 0], [1, 4, 1, 0]]


@dataclass
class Grid:
    """A square interpolation grid that covers the embedding, for the CPU.

    With a nonzero `cutoff`, the grid is coarse and the near field is summed pairwise.
    """

    n_nodes: int = 0
    spacing: float = SPACING
    cutoff: float = 0.0
    lower_bound: float = 0.0
    span: float = 0.0

    def update_bounds(self, y: Tensor, margin: float = 0.0, *, can_split: bool = False) -> None:
        """Shift and resize the grid to cover `y` plus `margin`."""
        low, high = map(float, y.aminmax())
        self.lower_bound, self.span = low - margin, high - low + 2 * margin
        spacing, cutoff = SPACING / 2 if high - low < 16 else SPACING, 0.0
        # At low point density, near-field pairs cost less than the nodes that they save.
        sparse_spacing = self.span / math.sqrt(2 * len(y))
        if can_split and sparse_spacing > 0.75 and len(y) < _MAX_SPLIT_ROW_COUNT:
            spacing = 2 ** (math.ceil(3 * math.log2(sparse_spacing)) / 3)
            cutoff = 4.5 * spacing
        while self.span / spacing + 4 > MAX_NODES:
            spacing *= 1.25
        n_nodes = next(count for count in FFT_SIZES if count >= self.span / spacing + 4)
        if (n_nodes, spacing, cutoff) != (self.n_nodes, self.spacing, self.cutoff):
            self.n_nodes, self.spacing, self.cutoff = n_nodes, spacing, cutoff
            self._spectra = compute_kernel_spectra(2 * n_nodes, spacing, cutoff, y.device)
            # In a real FFT, each column except the first and last represents two.
            self._weights = torch.view_as_real(self._spectra[2].real * (1 + 1j))
            self._weights[:, 1:-1] *= 2

    def compute_repulsion(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return Σⱼ wᵢⱼ²·(yᵢ − yⱼ), shaped like `y`, and the normalizer Z = Σ wᵢⱼ over i ≠ j."""
        positions = self._scale_points(y)
        spectrum = self._compute_spectrum(positions)
        normalizer = torch.view_as_real(spectrum).square().mul_(self._weights).sum()  # Parseval
        forces = _gather_fields(positions, self._convolve_charges(spectrum, self._spectra[:2]))
        if self.cutoff:
            near_force, w_sum = compute_near_repulsion(y, self.lower_bound, self.span, self.cutoff)
            forces, normalizer = forces + near_force, normalizer + w_sum.sum()
        return forces, normalizer - len(y)

    def prepare_repulsion(self, reference: Tensor) -> Callable[[Tensor], Repulsion]:
        """Return a function that interpolates the repulsion from the fixed `reference`."""
        self.update_bounds(reference, margin=5)
        spectrum = self._compute_spectrum(self._scale_points(reference))
        fields = self._convolve_charges(spectrum, self._spectra).contiguous()
        return lambda y: _split_fields(_gather_fields(self._scale_points(y), fields))

    def _scale_points(self, y: Tensor) -> Tensor:
        """Return the origin of each point's 4×4 stencil in node units, clamped to the grid."""
        return (y - self.lower_bound).mul_(1 / self.spacing).clamp_(0, self.n_nodes - 3.001)

    def _compute_spectrum(self, positions: Tensor) -> Tensor:
        from fx.manifold import tsne_kernels

        charges = torch.zeros(self.n_nodes, self.n_nodes)
        tsne_kernels.spread_charges(positions.numpy(), charges.numpy())
        fft_size = 2 * self.n_nodes  # Zero padding keeps the convolution from wrapping around.
        return torch.fft.fft(torch.fft.rfft(charges, fft_size), fft_size, dim=0)

    def _convolve_charges(self, charge_spectrum: Tensor, spectra: Tensor) -> Tensor:
        row_spectra = torch.fft.ifft(charge_spectrum * spectra, dim=1, norm="forward")
        return torch.fft.irfft(row_spectra[:, : self.n_nodes], norm="forward")


class DeviceGrid:
    """A square grid that covers the embedding `y`, zero-padded to twice its side for the FFT.

    A step launches the same kernels on the same shapes without host synchronization, so a CUDA
    graph can capture it. The grid's offset and spacing are therefore device tensors.
    """

    def __init__(self, y: Tensor) -> None:
        self._spline = (y.new_tensor(_SPLINE_COEFFICIENTS) / 6).unbind()
        self.offset, self.density = y.new_zeros(()), y.new_zeros(())  # nodes per unit length
        self.n_nodes = 0
        self.update_grid(y)

    def update_grid(self, y: Tensor, step: int = 0) -> bool:
        """Update size and bounds if they are due at `step`. Return whether the shape changed."""
        previous_count = self.n_nodes
        if step % _RESIZE_INTERVAL == 0:  # This is the only host synchronization.
            min_node_count = (_GROWTH_FACTOR * float(y.amax() - y.amin()) + 2 * _MARGIN) / SPACING
            n_nodes = next((n for n in FFT_SIZES if n >= max(min_node_count, 128)), FFT_SIZES[-1])
            if n_nodes > self.n_nodes:
                taps = torch.arange(4, device=y.device)
                self.n_nodes, self._stencil = n_nodes, (taps[:, None] * 2 * n_nodes + taps).ravel()
                self._spectra = y.new_empty(3, 2 * n_nodes, n_nodes + 1, dtype=torch.complex64)
        if step % _BOUNDS_INTERVAL == 0:  # Shift and scale the grid in place to cover `y`.
            low, high = y.aminmax()
            spacing = (high - low + 2 * _MARGIN) / (self.n_nodes - 4)
            torch.reciprocal(spacing, out=self.density)
            torch.mul(_MARGIN - low, self.density, out=self.offset)
            spectra = compute_kernel_spectra(2 * self.n_nodes, spacing, 0.0, y.device)
            torch.div(spectra, FIXED_POINT, out=self._spectra)
        return self.n_nodes != previous_count

    def compute_repulsion(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return Σⱼ wᵢⱼ²·(yᵢ − yⱼ), shaped like `y`, and the normalizer Z = Σ wᵢⱼ over i ≠ j."""
        stencils = self._compute_stencils(y)
        forces, w_sums = _gather_stencils(self._convolve_stencils(*stencils), *stencils)
        return forces, w_sums.sum() - len(y)

    def prepare_repulsion(self, reference: Tensor) -> Callable[[Tensor], Repulsion]:
        """Return a function that interpolates the repulsion from the fixed `reference`."""
        fields = self._convolve_stencils(*self._compute_stencils(reference))
        return lambda y: _gather_stencils(fields, *self._compute_stencils(y))

    def convolve_charges(self, charges: Tensor) -> Tensor:
        """Return the fields of padded `charges`, which are scaled by `FIXED_POINT`."""
        return torch.fft.irfft2(torch.fft.rfft2(charges) * self._spectra, norm="forward")

    def _compute_stencils(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return each point's 16 nodes and weights. Points outside are clamped to the grid."""
        positions = torch.addcmul(self.offset, y, self.density).clamp_(0, self.n_nodes - 3.001)
        base_nodes, distance = positions.long(), positions.frac()[..., None]
        weights, *coefficients = self._spline
        for coefficient in coefficients:  # Horner's rule
            weights = torch.addcmul(coefficient, weights, distance)
        corners = torch.add(base_nodes[:, 1:], base_nodes[:, :1], alpha=2 * self.n_nodes)
        return corners + self._stencil, (weights[:, 0, :, None] * weights[:, 1, None]).flatten(1)

    def _convolve_stencils(self, nodes: Tensor, weights: Tensor) -> Tensor:
        fft_size = 2 * self.n_nodes
        charges = nodes.new_zeros(fft_size * fft_size)
        charges.index_add_(0, nodes.flatten(), (weights * FIXED_POINT).long().flatten())
        return self.convolve_charges(charges.view(fft_size, fft_size).float())


def compute_kernel_spectra(
    size: int, spacing: float | Tensor, cutoff: float, device: torch.device
) -> Tensor:
    """Return the spectra of w²·x, w²·y and w, spline-deconvolved, shape (3, size, size/2 + 1)."""
    frequencies = torch.fft.fftfreq(size, device=device)
    offsets = frequencies * (size * spacing)
    sq_distances = offsets[:, None] ** 2 + offsets**2
    w, w2 = 1 / (1 + sq_distances), (1 + sq_distances) ** -2
    if cutoff:
        near_w, near_w2 = compute_near_kernels(sq_distances, cutoff)
        w, w2 = w - near_w, w2 - near_w2
    kernels = torch.stack([w2 * offsets[:, None], w2 * offsets, w])
    gain = ((2 + torch.cos(2 * math.pi * frequencies)) / 3) ** 2  # spread and interpolate
    spectra = torch.fft.rfft2(kernels, norm="forward") / (gain[:, None] * gain[: size // 2 + 1])
    return spectra.mT.contiguous().mT  # the memory layout of the charge spectrum


def compute_near_kernels(sq_distances: Tensor, cutoff: float) -> tuple[Tensor, Tensor]:
    """Return the near-field parts of w and w², which are zero beyond `cutoff`.

    The remainder of w is a polynomial within `cutoff`, smooth enough for a coarse grid.
    """
    w, scale = 1 / (1 + sq_distances), 1 / (cutoff**2 + 1)
    u = (1 - (1 + sq_distances) * scale).clamp(min=0)
    return w * u**4, w * u**3 * (w * u + 4 * scale)


def compute_near_repulsion(y: Tensor, lower_bound: float, span: float, cutoff: float) -> Repulsion:
    """Return the near-field part of the repulsion of a 2D embedding on the CPU."""
    from fx.manifold import tsne_kernels

    points, stride = y.numpy(), int(span / cutoff) + 4
    cell_x, cell_y = ((points - lower_bound) / cutoff).astype(np.uint16).T + 1
    cells = cell_x * stride + cell_y
    cell_offsets = np.zeros(stride * stride + 1, np.int64)
    np.cumsum(np.bincount(cells, minlength=stride * stride), out=cell_offsets[1:])
    out = torch.empty(len(y), 3)
    order = cells.argsort(kind="stable")
    args = (points, stride, order, cell_offsets, np.float32(cutoff), out.numpy())
    tsne_kernels.compute_near_repulsion(*args)
    return _split_fields(out)


def _gather_fields(positions: Tensor, fields: Tensor) -> Tensor:
    """Return `fields` interpolated at `positions`, shape (points, fields)."""
    from fx.manifold import tsne_kernels

    out = torch.empty(len(positions), len(fields))
    tsne_kernels.gather_fields(positions.numpy(), fields.contiguous().numpy(), out.numpy())
    return out


def _gather_stencils(fields: Tensor, nodes: Tensor, weights: Tensor) -> Repulsion:
    field_values = fields.flatten(1).index_select(1, nodes.flatten()).view(-1, *nodes.shape)
    return _split_fields(field_values.mul_(weights).sum(dim=2).T)


def _split_fields(field_values: Tensor) -> Repulsion:
    return field_values[:, :2], field_values[:, 2]

"""MFCC formulas with librosa's conventions. Time is the second-to-last axis."""

import math
from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
from torch import Tensor

MIN_POWER = 1e-10
"""Lower bound on the power, which keeps its logarithm finite."""

DYNAMIC_RANGE = 80.0
"""Levels are clamped to this many decibels below a clip's peak."""

DELTA_FRAMES = 9

# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


def build_mel_filters(rate: int, n_fft: int, n_mels: int, fmin: float, fmax: float) -> Tensor:
    """Return triangular filters of equal area, of shape (frequencies, n_mels)."""

    def convert_to_mel(hz: float) -> float:
        log_term = math.log(max(hz, _KNEE_HZ) / _KNEE_HZ) / _LOG_STEP
        return min(hz, _KNEE_HZ) * _KNEE_MELS / _KNEE_HZ + log_term

    mels = np.linspace(convert_to_mel(fmin), convert_to_mel(fmax), n_mels + 2)
    log_term = _KNEE_HZ * np.exp(_LOG_STEP * (mels - _KNEE_MELS))
    edges_hz = np.where(mels < _KNEE_MELS, mels * _KNEE_HZ / _KNEE_MELS, log_term)
    left, center, right = edges_hz[:-2], edges_hz[1:-1], edges_hz[2:]
    hz = np.fft.rfftfreq(n_fft, 1 / rate)[:, None]
    triangles = np.minimum((hz - left) / (center - left), (right - hz) / (right - center))
    return torch.from_numpy(triangles.clip(min=0) * 2 / (right - left)).float()


def build_dct_basis(n_mels: int, n_mfcc: int) -> Tensor:
    """Return the orthonormal DCT-II matrix, of shape (n_mels, n_mfcc)."""
    angles = np.outer(np.arange(n_mels) + 0.5, np.arange(n_mfcc)) * np.pi / n_mels
    scale = np.sqrt(np.where(np.arange(n_mfcc) == 0, 1, 2) / n_mels)
    return torch.from_numpy(np.cos(angles) * scale).float()


def compute_log_mel(frames: Tensor, window: Tensor, filters: Tensor) -> Tensor:
    """Return the level in decibels of each mel band, for `frames` of shape (..., samples)."""
    squared_parts = torch.view_as_real(torch.fft.rfft(frames * window.to(frames.dtype))).square()
    power = squared_parts[..., 0] + squared_parts[..., 1]
    return 10 * (power @ filters.to(power.dtype)).clamp(min=MIN_POWER).log10()


def append_deltas(x: Tensor, max_order: int, start: Tensor | int, end: Tensor | int) -> Tensor:
    """Append the time derivatives of `x` up to `max_order`, using a Savitzky-Golay filter.

    Frame `t` is in the clip from `start[t]` to `end[t]`. The window stays inside the
    clip, and a clip that is shorter than the window repeats its last frame.
    """
    if not max_order:
        return x
    indices = torch.arange(x.shape[-2], device=x.device)
    window_start = (indices - DELTA_FRAMES // 2).clamp(max=end - DELTA_FRAMES + 1).clamp(min=start)
    deltas: list[Tensor] = [torch.zeros_like(x) for _ in range(max_order)]
    for offset, weights in enumerate(zip(*_DELTA_FILTERS[:max_order], strict=True)):
        neighbors = x.index_select(-2, (window_start + offset).clamp(max=end))
        deltas = [d + w * neighbors for d, w in zip(deltas, weights, strict=True)]
    return torch.cat([x, *deltas], dim=-1)


def compute_mean_std(chunks: Iterable[Tensor]) -> Tensor:
    """Return means and standard deviations, from float64 sums shifted by the first frame."""
    first_chunk = next(chunks := filter(len, chunks))
    shift, n_frames = first_chunk[0].double(), 0
    sums, sq_sums = torch.zeros_like(shift), torch.zeros_like(shift)
    for chunk in chain([first_chunk], chunks):
        x = chunk - shift
        n_frames += len(x)
        sums += x.sum(dim=0)
        sq_sums += x.square().sum(dim=0)
    mean = sums / n_frames
    return torch.cat([shift + mean, (sq_sums / n_frames - mean**2).clamp(min=0).sqrt()]).float()


def _build_delta_filter(order: int) -> list[float]:
    """Return the weights for the highest derivative of a polynomial fitted to the window."""
    powers = np.vander(np.arange(DELTA_FRAMES) - DELTA_FRAMES // 2, order + 1)
    return (np.linalg.pinv(powers)[0] * math.factorial(order)).tolist()


_DELTA_FILTERS = [_build_delta_filter(1), _build_delta_filter(2)]

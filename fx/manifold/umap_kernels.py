"""Numba kernel for UMAP's forces on the CPU. A test compares it with the torch implementation.

Each loop runs along one axis of a block of pairs, so that it vectorizes in any dimension.
"""

import numba
import numpy as np

from fx.manifold.umap_loss import EPS, FORCE_CLIP, N_NEGATIVES
from fx.runtime.jit import compile_kernel

Array = np.ndarray
f32 = np.float32

_BLOCK = 128  # rows


@numba.njit(inline="always")
def _approximate_power(x: f32, exponent: f32) -> f32:
    """Return `x ** exponent` within 3e-4, by polynomials, because `pow` does not vectorize."""
    bits = f32(x + f32(1e-12)).view(np.int32)
    m = np.int32(bits & 0x7FFFFF | 0x3F800000).view(np.float32) - f32(1)
    log2 = m * (f32(1.4390150) + m * (f32(-0.6799619) + m * (f32(0.3256357) + m * f32(-0.0847942))))
    biased_log = exponent * (log2 + f32(np.int32(bits >> 23)) - f32(127)) + f32(127)
    integer_part = np.int32(biased_log)
    fraction = biased_log - f32(integer_part)
    exp2 = f32(1) + fraction * (
        f32(0.6951786) + fraction * (f32(0.2276447) + fraction * f32(0.0770670))
    )
    return exp2 * np.int32(integer_part << 23).view(np.float32)


@compile_kernel
def compute_forces(
    start: int,
    stop: int,
    y: Array,
    offsets: Array,
    rows: Array,
    columns: Array,
    weights: Array,
    negatives: Array,
    strengths: Array,
    a: f32,
    b: f32,
    out: Array,
) -> None:
    """Write the result of `AdamDescent.compute_forces_torch` for the points `start:stop`."""
    capacity = _BLOCK
    for block_start in range(start, stop, _BLOCK):
        capacity = max(capacity, offsets[min(block_start + _BLOCK, stop)] - offsets[block_start])
    deltas, factor = np.empty((len(y), capacity), f32), np.empty(capacity, f32)
    for block_start in range(start, stop, _BLOCK):
        block_end = min(block_start + _BLOCK, stop)
        edge_start = np.uint64(offsets[block_start])
        edge_count = np.uint64(offsets[block_end] - offsets[block_start])
        for i in range(edge_count):
            factor[i] = 0
        for axis in range(len(y)):
            for i in range(edge_count):
                delta = y[axis, rows[edge_start + i]] - y[axis, columns[edge_start + i]]
                deltas[axis, i] = delta
                factor[i] += delta * delta
        for i in range(edge_count):
            power = a * _approximate_power(factor[i], b)
            denominator = (f32(1) + power) * (factor[i] + f32(1e-12))
            factor[i] = weights[edge_start + i] * f32(2) * b * power / denominator
        for axis in range(len(y)):
            for row in range(block_start, block_end):
                attraction = f32(0)
                row_start = np.uint64(offsets[row]) - edge_start
                for i in range(row_start, np.uint64(offsets[row + 1]) - edge_start):
                    attraction -= factor[i] * deltas[axis, i]
                out[axis, row] = attraction

        base, row_count = np.uint64(block_start), np.uint64(block_end - block_start)
        for j in range(base, base + np.uint64(N_NEGATIVES)):
            for i in range(row_count):
                factor[i] = 0
            for axis in range(len(y)):
                for i in range(row_count):
                    delta = y[axis, base + i] - negatives[axis, j + i]
                    deltas[axis, i] = delta
                    factor[i] += delta * delta
            for i in range(row_count):
                power = a * _approximate_power(factor[i], b)
                factor[i] = f32(2) * b / ((f32(1) + power) * (factor[i] + f32(EPS)))
            for axis in range(len(y)):
                for i in range(row_count):
                    force = min(max(factor[i] * deltas[axis, i], f32(-FORCE_CLIP)), f32(FORCE_CLIP))
                    out[axis, base + i] += strengths[base + i] * force

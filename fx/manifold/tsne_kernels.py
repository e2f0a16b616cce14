"""Numba kernels for t-SNE on the CPU. Tests compare each with its torch implementation.

All take float32 and release the GIL, so threads can process separate row ranges. Indices are
unsigned, which avoids the negative-index check and lets loops vectorize.
"""

import numba
import numpy as np

from fx.runtime.jit import compile_kernel

Array = np.ndarray
_ONE, _ZERO = np.float32(1), np.float32(0)
_SIXTH, _HALF = np.float32(1 / 6), np.float32(0.5)


@compile_kernel
def compute_attraction(
    start: int, stop: int, y: Array, offsets: Array, columns: Array, affinities: Array, out: Array
) -> None:
    """Write Σⱼ pᵢⱼ·wᵢⱼ·(yᵢ − yⱼ) for CSR rows `start:stop`. `y` holds 2D points as complex."""
    for row in range(start, stop):
        point, force_x, force_y = y[row], _ZERO, _ZERO
        for entry in range(offsets[row], offsets[row + 1]):
            neighbor = y[columns[entry]]
            dx, dy = point.real - neighbor.real, point.imag - neighbor.imag
            weight = affinities[entry] / (_ONE + dx * dx + dy * dy)
            force_x += weight * dx
            force_y += weight * dy
        out[row, 0], out[row, 1] = force_x, force_y


@compile_kernel
def compute_repulsion(start: int, stop: int, y: Array, charges: Array, out: Array) -> None:
    """Write the exact Σⱼ wᵢⱼ²·(yᵢ − cⱼ) and Σⱼ wᵢⱼ. `y` and `charges` have shape (3, points)."""
    xs, ys, zs = charges[0], charges[1], charges[2]
    for row in range(start, stop):
        px, py, pz = y[0, row], y[1, row], y[2, row]
        force_x = force_y = force_z = w_sum = _ZERO
        for j in range(len(xs)):
            dx, dy, dz = px - xs[j], py - ys[j], pz - zs[j]
            w = _ONE / (_ONE + dx * dx + dy * dy + dz * dz)
            w_sum += w
            force_x += w * w * dx
            force_y += w * w * dy
            force_z += w * w * dz
        out[row, 0], out[row, 1], out[row, 2], out[row, 3] = force_x, force_y, force_z, w_sum


@numba.njit(inline="always")
def _compute_spline(position: np.float32) -> tuple[np.uint64, tuple[np.floating, ...]]:
    node = np.uint32(position)
    t = position - np.float32(node)
    s = _ONE - t
    end_weights, max_weight = (s * s * s * _SIXTH, t * t * t * _SIXTH), np.float32(2 / 3)
    w1, w2 = max_weight - t * t * (_ONE - _HALF * t), max_weight - s * s * (_ONE - _HALF * s)
    return np.uint64(node), (end_weights[0], w1, w2, end_weights[1])


@compile_kernel
def spread_charges(positions: Array, grid: Array) -> None:
    """Add each point's unit charge to its 4×4 stencil in `grid`, with cubic B-spline weights."""
    for row in range(len(positions)):
        i, x_weights = _compute_spline(positions[row, 0])
        j, y_weights = _compute_spline(positions[row, 1])
        for a in range(4):
            for b in range(4):
                grid[i + np.uint64(a), j + np.uint64(b)] += x_weights[a] * y_weights[b]


@compile_kernel
def gather_fields(positions: Array, fields: Array, out: Array) -> None:
    """Interpolate `fields`, shape (fields, nodes, nodes), at `positions` with cubic B-splines."""
    for row in range(len(positions)):
        i, wx = _compute_spline(positions[row, 0])
        j, wy = _compute_spline(positions[row, 1])
        for field in range(len(fields)):
            field_sum = _ZERO
            for a in range(4):
                for b in range(4):
                    field_sum += wx[a] * wy[b] * fields[field, i + np.uint64(a), j + np.uint64(b)]
            out[row, field] = field_sum


@compile_kernel
def compute_near_repulsion(
    y: Array, stride: int, order: Array, offsets: Array, cutoff: np.float32, out: Array
) -> None:
    """Write the near-field repulsion and Σⱼ wᵢⱼ over each point's pairs within `cutoff`.

    `order` sorts the points by cell, and `offsets` holds each cell's offset. Cells are `cutoff`
    wide, `stride` per row, and the border cells are empty.
    """
    xs, ys = np.empty(len(y) + 32, np.float32), np.empty(len(y) + 32, np.float32)
    scale = _ONE / (cutoff * cutoff + _ONE)
    for cell in range(len(offsets) - 1):
        if offsets[cell] == offsets[cell + 1]:
            continue
        pair_count = 0
        for center_cell in (cell - stride, cell, cell + stride):
            for i in range(offsets[center_cell - 1], offsets[center_cell + 2]):
                xs[pair_count], ys[pair_count] = y[order[i], 0], y[order[i], 1]
                pair_count += 1
        while pair_count % 32:  # Pad to the SIMD width with points beyond the cutoff.
            xs[pair_count] = ys[pair_count] = 1e9
            pair_count += 1
        for i in range(offsets[cell], offsets[cell + 1]):
            row = order[i]
            px, py = y[row, 0], y[row, 1]
            force_x = force_y = w_sum = _ZERO
            for j in range(pair_count):
                dx, dy = px - xs[j], py - ys[j]
                denominator = _ONE + dx * dx + dy * dy
                w, u = _ONE / denominator, max(_ONE - denominator * scale, _ZERO)
                weight = w * u * u * u * (w * u + np.float32(4) * scale)
                w_sum += w * u * u * u * u
                force_x += weight * dx
                force_y += weight * dy
            out[row, 0], out[row, 1], out[row, 2] = force_x, force_y, w_sum

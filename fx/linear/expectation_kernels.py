"""Fused Numba kernel for EM's expectation step. A test compares it with the torch form."""

import numpy as np

from fx.runtime.jit import compile_kernel

Array = np.ndarray

_LANE_COUNT = 64  # rows whose matrices are inverted together, as one vector per element


@compile_kernel
def impute_rows(
    weights: Array,
    columns: Array,
    precision: Array,
    observed: Array,
    completed: Array,
    scatter: Array,
) -> None:
    """Impute `columns` of each row in `completed`, and sum their covariances into `scatter`.

    The sweep operator turns each row's block of `precision` into the negative conditional
    covariance, and its gradient, which is the last row of `blocks`, into the negative mean.
    """
    row_count, count = columns.shape
    blocks = np.ones((count + 1, count + 1, _LANE_COUNT))  # Only the lower triangle is used.
    vector, scaled = np.empty((count + 1, _LANE_COUNT)), np.empty((count + 1, _LANE_COUNT))
    factors = np.empty(_LANE_COUNT)
    for start in range(0, row_count, _LANE_COUNT):
        lane_count = min(_LANE_COUNT, row_count - start)  # A constant would not be vectorized.
        for lane in range(lane_count):
            row = np.uint64(start + lane)
            for i in range(count):
                column, gradient = np.uint64(columns[row, i]), 0.0
                for axis in range(len(precision)):
                    gradient += precision[column, axis] * observed[row, axis]
                blocks[count, i, lane] = gradient
                for j in range(i + 1):
                    blocks[i, j, lane] = precision[column, np.uint64(columns[row, j])]

        for pivot in range(count):
            for lane in range(lane_count):
                factors[lane] = 1 / blocks[pivot, pivot, lane]
            for i in range(count + 1):
                for lane in range(lane_count):
                    vector[i, lane] = blocks[max(i, pivot), min(i, pivot), lane]
                    scaled[i, lane] = vector[i, lane] * factors[lane]
            for i in range(count + 1):
                for j in range(i + 1):
                    for lane in range(lane_count):
                        blocks[i, j, lane] -= vector[i, lane] * scaled[j, lane]
            for i in range(count + 1):
                for lane in range(lane_count):
                    blocks[max(i, pivot), min(i, pivot), lane] = scaled[i, lane]
            for lane in range(lane_count):
                blocks[pivot, pivot, lane] = -factors[lane]

        for lane in range(lane_count):
            row = np.uint64(start + lane)
            weight = weights[row]
            for i in range(count):
                column = np.uint64(columns[row, i])
                completed[row, column] = -blocks[count, i, lane]
                for j in range(i + 1):
                    scatter[column, np.uint64(columns[row, j])] -= weight * blocks[i, j, lane]
    for i in range(len(scatter)):
        for j in range(i):
            scatter[j, i] = scatter[i, j]

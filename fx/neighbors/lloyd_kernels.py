"""Fused Numba kernel for a k-means iteration. A test compares it with the torch implementation."""

import numpy as np

from fx.runtime.jit import compile_kernel

Array = np.ndarray


@compile_kernel
def assign_rows(
    x: Array,
    weights: Array,
    centers: Array,
    candidates: Array,
    labels: Array,
    sq_distances: Array,
    totals: Array,
) -> None:
    """Replace each label by the nearest of `candidates[label]`, and add the row to its `totals`.

    Ties go to the first candidate. The last column of `totals` accumulates the weights.
    """
    feature_count, last_slot, zero = x.shape[1], candidates.shape[1] - 1, x.dtype.type(0)
    for row in range(len(x)):
        old_label, label, min_distance = np.uint64(labels[row]), np.uint64(0), zero
        for slot in range(0, last_slot + 1, 5):  # Five centers share each load of the row.
            a = np.uint64(candidates[old_label, slot])
            b = np.uint64(candidates[old_label, min(slot + 1, last_slot)])
            c = np.uint64(candidates[old_label, min(slot + 2, last_slot)])
            d = np.uint64(candidates[old_label, min(slot + 3, last_slot)])
            e = np.uint64(candidates[old_label, min(slot + 4, last_slot)])
            sum_a = sum_b = sum_c = sum_d = sum_e = zero
            for axis in range(feature_count):
                value = x[row, axis]
                sum_a += np.square(value - centers[a, axis])
                sum_b += np.square(value - centers[b, axis])
                sum_c += np.square(value - centers[c, axis])
                sum_d += np.square(value - centers[d, axis])
                sum_e += np.square(value - centers[e, axis])
            if slot == 0:
                label, min_distance = a, sum_a
            for index, distance in ((a, sum_a), (b, sum_b), (c, sum_c), (d, sum_d), (e, sum_e)):
                label = index if distance < min_distance else label
                min_distance = min(min_distance, distance)
        labels[row], sq_distances[row], weight = label, min_distance, weights[row]
        for axis in range(feature_count):
            totals[label, axis] += weight * x[row, axis]
        totals[label, feature_count] += weight

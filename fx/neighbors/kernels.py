"""Fused Numba kernel for the CPU search. A test compares it with the torch implementation.

A neighbor is one 64-bit key: the bits of its squared distance, which sort like the distance,
followed by its index. Ties therefore go to the lowest index, regardless of traversal order.
"""

from collections.abc import Callable, Sequence

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Signature
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from fx.runtime.jit import compile_kernel

Array = np.ndarray
type Lowering = tuple[Signature, Callable[..., ir.Value | None]]

# A block of query-by-lane distances fills half of the vector registers.
_QUERY_BLOCK = 4
_LANE_COUNT = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16


@compile_kernel
def search_cells(
    start: int,
    stop: int,
    order: Array,
    queries: Array,
    probe_cells: Array,
    points: Array,
    offsets: Array,
    keys: Array,
) -> None:
    """Update each query's row of `keys`, ordered farthest first, from its `probe_cells`.

    The outer loop is over cells, so that a tile of points serves all queries that probe it.
    """
    n_probes, n_cells, last_slot = probe_cells.shape[1], len(offsets) - 1, keys.shape[1] - 1
    # Linked lists of the probes of each cell. A query's nearest cell is in an earlier list than its
    # other cells, since finding near candidates first avoids most later insertions.
    heads, links = np.empty(2 * n_cells, np.int64), np.empty(n_probes * (stop - start), np.int64)
    for list_index in range(2 * n_cells):
        heads[list_index] = -1
    for probe in range(len(links)):
        rank = probe % n_probes
        list_index = probe_cells[order[start + probe // n_probes], rank] + n_cells * (rank > 0)
        links[probe], heads[list_index] = heads[list_index], probe

    rows = np.empty(stop - start + _QUERY_BLOCK, np.int64)
    tile = _allocate_aligned_rows(points.shape[1])
    distances = _allocate_aligned_rows(_QUERY_BLOCK).view(np.int32)
    for list_index in range(2 * n_cells):
        row_count, probe = 0, heads[list_index]
        while probe >= 0:
            rows[row_count] = order[start + probe // n_probes]
            row_count, probe = row_count + 1, links[probe]
        if not row_count:
            continue
        for pad_index in range(_QUERY_BLOCK):
            rows[row_count + pad_index] = rows[0]
        end = offsets[list_index % n_cells + 1]
        for tile_start in range(offsets[list_index % n_cells], end, _LANE_COUNT):
            lane_count = min(_LANE_COUNT, end - tile_start)
            lane_mask = (2 << (lane_count - 1)) - 1  # a bit for each lane that holds a point
            for lane in range(lane_count):
                point_index = np.uint64(tile_start + lane)
                for axis in range(len(tile)):
                    tile[axis, lane] = points[point_index, axis]
            for block_start in range(0, row_count, _QUERY_BLOCK):
                _compute_sq_distances(queries, rows, block_start, tile, distances)  # type: ignore[call-arg, arg-type]
                for i in range(min(_QUERY_BLOCK, row_count - block_start)):
                    row = np.uint64(rows[block_start + i])
                    hit_mask = _compare_lanes(distances, i, keys[row, 0] >> 32) & lane_mask
                    while hit_mask:
                        lane = trailing_zeros(hit_mask)
                        hit_mask &= hit_mask - 1
                        key = np.int64(distances[i, lane]) << 32 | tile_start + np.int64(lane)
                        if key < keys[row, 0]:  # Branchless sorted insertion.
                            for j in range(last_slot):
                                keys[row, j] = max(keys[row, j + 1], min(keys[row, j], key))
                            keys[row, last_slot] = min(keys[row, last_slot], key)
                            hit_mask &= _compare_lanes(distances, i, keys[row, 0] >> 32)


@numba.njit(inline="always")
def _allocate_aligned_rows(row_count: int) -> Array:
    """Allocate rows aligned to a cache line. An unaligned vector access takes twice as long."""
    buffer = np.empty(row_count * _LANE_COUNT + 16, np.float32)
    offset = (64 - np.int64(buffer.ctypes.data) % 64) // 4
    return buffer[offset : offset + row_count * _LANE_COUNT].reshape(row_count, _LANE_COUNT)


# Numba's vectorizer would keep the sums in memory, which is three times slower. These two
# intrinsics emit vector operations directly, which LLVM lowers for any processor.

_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), _LANE_COUNT)
_INT_VECTOR = ir.VectorType(ir.IntType(32), _LANE_COUNT)


@intrinsic
def _compute_sq_distances(
    _: object, queries: Type, rows: Type, offset: Type, tile: Type, out: Type
) -> Lowering:
    """Set `out[i, j]` to the bits of Σ (queries[rows[offset + i]] − tile[:, j])²."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        queries, rows, tile, out = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 1, 3, 4)
        )
        dim, flags = builder.extract_value(tile.shape, 0), ["contract"]
        indices = [builder.add(args[2], dim.type(i)) for i in range(_QUERY_BLOCK)]
        starts = [builder.mul(builder.load(builder.gep(rows.data, [i])), dim) for i in indices]
        sums = [cgutils.alloca_once_value(builder, _FLOAT_VECTOR(None)) for _ in starts]
        with cgutils.for_range(builder, dim) as axis:
            pointer = _get_row_pointer(builder, tile, axis.index, _FLOAT_VECTOR)
            vector = builder.load(pointer, align=4)
            for start, sum_ptr in zip(starts, sums, strict=True):
                value = builder.load(builder.gep(queries.data, [builder.add(start, axis.index)]))
                delta = builder.fsub(vector, _broadcast_scalar(builder, value, _FLOAT_VECTOR))
                square = builder.fmul(delta, delta, flags=flags)
                builder.store(builder.fadd(builder.load(sum_ptr), square, flags=flags), sum_ptr)
        for i, sum_ptr in enumerate(sums):
            pointer = _get_row_pointer(builder, out, dim.type(i), _FLOAT_VECTOR)
            builder.store(builder.load(sum_ptr), pointer, align=4)

    return types.void(queries, rows, types.int64, tile, out), generate_code


@intrinsic
def _compare_lanes(_: object, distances: Type, row: Type, limit: Type) -> Lowering:
    """Return a bit mask whose bit j is `distances[row, j] <= limit`."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        distances = context.make_array(signature.args[0])(context, builder, args[0])
        vector = builder.load(_get_row_pointer(builder, distances, args[1], _INT_VECTOR), align=4)
        mask = builder.icmp_signed("<=", vector, _broadcast_scalar(builder, args[2], _INT_VECTOR))
        return builder.zext(builder.bitcast(mask, ir.IntType(_LANE_COUNT)), ir.IntType(64))

    return types.int64(distances, types.int64, types.int32), generate_code


def _get_row_pointer(
    builder: ir.IRBuilder, array: cgutils.ValueStructProxy, row: ir.Value, vector_type: ir.Type
) -> ir.Value:
    pointer = builder.gep(array.data, [builder.mul(row, row.type(_LANE_COUNT))])
    return builder.bitcast(pointer, vector_type.as_pointer())


def _broadcast_scalar(builder: ir.IRBuilder, value: ir.Value, vector_type: ir.Type) -> ir.Value:
    vector = builder.insert_element(vector_type(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, _INT_VECTOR(None))

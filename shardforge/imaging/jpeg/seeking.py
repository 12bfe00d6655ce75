"""Finding the seek points of a JPEG that someone else has encoded."""

import numpy as np
from numba import types

from shardforge.imaging.jit import array_of, kernel
from shardforge.imaging.jpeg.bits import unstuff
from shardforge.imaging.jpeg.huffman import (
    LEVELS,
    MAX_MCU_BYTES,
    TABLES_LENGTH,
    read_mcus,
    read_tables,
    room_for,
)
from shardforge.imaging.jpeg.layout import (
    LEVEL_BIAS,
    MARKER_BYTES,
    POINTS_AT,
    POSITION_MASK,
    SCAN_AT,
    STRIDE,
    grid,
    is_sound,
    seek_point,
)


@kernel(array_of(types.uint8), array_of(types.int64, writable=True))
def find_points(data: np.ndarray, fields: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the seek points and the index after the last coded byte, or -1 for that if the scan is invalid."""
    tables = np.empty(TABLES_LENGTH, np.int64)
    if not (is_sound(fields, len(data) - MARKER_BYTES) and read_tables(data, fields, tables)):
        return np.empty(0, np.int64), -1
    columns, rows, per_row = grid(fields)
    start, stop, stride = fields[SCAN_AT], fields[POINTS_AT], fields[STRIDE]
    stream = np.empty(stop - start + MAX_MCU_BYTES, np.uint8)
    _, size = unstuff(data, start, stop, stream, stop)
    points, levels = np.empty(rows * per_row + 1, np.int64), np.zeros(LEVELS, np.int64)
    (plan, coefficients), bit = room_for(stride, fields), np.int64(0)
    for point in range(len(points)):
        if max(abs(levels[0]), abs(levels[1]), abs(levels[2])) >= LEVEL_BIAS:
            return points, -1
        points[point] = seek_point(bit, levels)
        if point < rows * per_row:
            column = point % per_row * stride
            first, count = point // per_row * columns + column, min(stride, columns - column)
            bit = read_mcus(stream, bit, size, first, count, fields, tables, levels, plan, coefficients)
            if bit < 0:
                return points, -1

    # Positions so far are in the unstuffed bytes. Going over the file again finds them there.
    at, done = start, 0
    for point in range(len(points)):
        byte = (points[point] & POSITION_MASK) >> 3
        at, _ = unstuff(data, at, stop, stream, byte - done)
        points[point] += 8 * (at - start - byte)
        done = byte
    return points, unstuff(data, at, stop, stream, (bit + 7) // 8 - done)[0]

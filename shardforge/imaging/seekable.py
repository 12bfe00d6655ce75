"""Seekable JPEG: an ordinary baseline JPEG followed by a table of places where decoding can start.

No library can start in the middle of a JPEG's row, so regions are decoded by the kernels in `jpeg/`. A build checks
their pixels against libjpeg's for every file that it keeps. docs/format.md gives the layout.
"""

from typing import Any

import numpy as np
from numba import types

from shardforge.imaging import jpeg_segments
from shardforge.imaging.jit import array_of, kernel, leaf, subroutine
from shardforge.imaging.jpeg.bits import SLACK, unstuff
from shardforge.imaging.jpeg.colour import GUTTER, RING_ROWS, row_start, write_row
from shardforge.imaging.jpeg.huffman import MAX_MCU_BYTES, POSITIONS, TABLES_SHAPE, read_mcus, read_tables
from shardforge.imaging.jpeg.idct import inverse_dct
from shardforge.imaging.jpeg.layout import (
    ACROSS,
    COMPONENTS,
    DOWN,
    FIELDS,
    HEIGHT,
    POINT_BYTES,
    POINTS_AT,
    SCAN_AT,
    STRIDE,
    TABLES,
    WIDTH,
    grid,
    is_sound,
    read_layout,
)
from shardforge.imaging.lanes import LANES

MAGIC = b"SFSEEK01"
_FOOTER_BYTES = 4 * FIELDS + len(MAGIC)

# A seek point is 64 bits: a bit position in the scan, then the three DC values that decoding carries to there.
_POSITION_BITS, _LEVEL_BITS = 28, 12
_POSITION_MASK, _LEVEL_BIAS = (1 << _POSITION_BITS) - 1, 1 << (_LEVEL_BITS - 1)


def make_seekable(data: bytes) -> bytes | None:
    """Return a JPEG without its metadata and with a seek table, or None unless it is whole, baseline and one scan."""
    bare = jpeg_segments.without_metadata(data)
    fields = read_layout(bare)
    if fields is None or 8 * (fields[POINTS_AT] - fields[SCAN_AT]) > _POSITION_MASK:
        return None
    points, end = _find_points.call(np.frombuffer(bare + bytes(SLACK), np.uint8), fields)
    if end < 0:
        return None
    fields[POINTS_AT] = end + len(jpeg_segments.END)
    return b"".join([memoryview(bare)[:end], jpeg_segments.END, points, fields.astype("<i4").data, MAGIC])


def decode_region(data: Any, width: int, height: int, left: int, top: int, out: np.ndarray) -> None:
    """Fill RGB uint8 `out` [h,w,3] from (left, top) of a seekable JPEG, whose size must be `width` × `height`."""
    if out.shape[2] != 3 or not _decode_region.call(np.frombuffer(data, np.uint8), width, height, left, top, out):
        raise ValueError("its seek table does not fit its data")


@subroutine
def _coefficients_for(mcus: int, fields: np.ndarray) -> np.ndarray:
    return np.zeros((fields[DOWN] + 2, -(-mcus * fields[ACROSS] // LANES) * POSITIONS * LANES), np.int16)


@kernel(array_of(types.uint8), array_of(types.int64, writable=True))
def _find_points(data: np.ndarray, fields: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the seek points and the index after the last coded byte, or -1 for that if the scan is invalid."""
    tables = np.empty(TABLES_SHAPE, np.int64)
    if not (is_sound(fields, len(data) - SLACK) and read_tables(data, fields, tables)):
        return np.empty(0, np.int64), -1
    columns, rows, per_row = grid(fields)
    start, stop, stride = fields[SCAN_AT], fields[POINTS_AT], fields[STRIDE]
    stream = np.empty(stop - start + MAX_MCU_BYTES, np.uint8)
    _, size = unstuff(data, start, stop, stream, stop)
    points, levels = np.empty(rows * per_row + 1, np.int64), np.zeros(3, np.int64)
    coefficients, bit = _coefficients_for(stride, fields), np.int64(0)
    for point in range(len(points)):
        points[point] = bit
        for component in range(3):
            if abs(levels[component]) >= _LEVEL_BIAS:
                return points, -1
            points[point] |= (levels[component] + _LEVEL_BIAS) << (_POSITION_BITS + component * _LEVEL_BITS)
        if point < rows * per_row:
            column = point % per_row * stride
            first, count = point // per_row * columns + column, min(stride, columns - column)
            bit = read_mcus(stream, bit, size, first, count, fields, tables, levels, coefficients)
            if bit < 0:
                return points, -1

    # Positions so far are in the unstuffed bytes. Going over the file again finds them there.
    at, done = start, 0
    for point in range(len(points)):
        byte = (points[point] & _POSITION_MASK) >> 3
        at, _ = unstuff(data, at, stop, stream, byte - done)
        points[point] += 8 * (at - start - byte)
        done = byte
    return points, unstuff(data, at, stop, stream, (bit + 7) // 8 - done)[0]


@leaf
def _little_endian(data: np.ndarray, at: int, size: int) -> int:
    value = 0
    for byte in range(size):
        value |= np.int64(data[at + byte]) << (8 * byte)
    return value


@kernel(array_of(types.uint8), *[types.int64] * 4, array_of(types.uint8, 3, writable=True))
def _decode_region(data: np.ndarray, width: int, height: int, left: int, top: int, out: np.ndarray) -> bool:
    footer_at = len(data) - _FOOTER_BYTES
    if footer_at < 0:
        return False
    fields, tables = np.empty(FIELDS, np.int64), np.empty(TABLES_SHAPE, np.int64)
    for field in range(FIELDS):
        fields[field] = _little_endian(data, footer_at + 4 * field, np.int64(4))
    if not (is_sound(fields, footer_at) and read_tables(data, fields, tables)):
        return False
    columns, rows, per_row = grid(fields)
    across, down, stride, scan_at, points_at = (
        fields[ACROSS],
        fields[DOWN],
        fields[STRIDE],
        fields[SCAN_AT],
        fields[POINTS_AT],
    )
    right, bottom = left + out.shape[1], top + out.shape[0]
    if not (
        0 <= left < right <= width == fields[WIDTH]
        and 0 <= top < bottom <= height == fields[HEIGHT]
        and points_at == footer_at - POINT_BYTES * (rows * per_row + 1)
    ):
        return False

    # Upsampled chroma depends on the sample next to it.
    margin_x, margin_y = int(across == 2), int(down == 2)
    first_point = max(left - margin_x, 0) // (8 * across * stride)
    first_column, last_column = first_point * stride, min(-(-(right + margin_x) // (8 * across)), columns)
    count, last_point, x = last_column - first_column, -(-last_column // stride), first_column * 8 * across
    decoded = min(count * 8 * across, width - x)

    stream, levels = np.empty(points_at - scan_at + MAX_MCU_BYTES, np.uint8), np.empty(3, np.int64)
    coefficients, work = _coefficients_for(count, fields), np.empty((64, LANES), np.int32)
    planes = np.empty((3, RING_ROWS + 1, 3 * GUTTER - count * 8 * across // (-8 * LANES) * 8 * LANES), np.uint8)
    y = top
    for row in range(max(top - margin_y, 0) // (8 * down), min(-(-(bottom + margin_y) // (8 * down)), rows)):
        row_at = points_at + POINT_BYTES * row * per_row
        point = _little_endian(data, row_at + POINT_BYTES * first_point, np.int64(POINT_BYTES))
        stop = _little_endian(data, row_at + POINT_BYTES * last_point, np.int64(POINT_BYTES)) & _POSITION_MASK
        for component in range(3):
            levels[component] = (
                point >> (_POSITION_BITS + component * _LEVEL_BITS) & 2 * _LEVEL_BIAS - 1
            ) - _LEVEL_BIAS
        end = min(scan_at + stop // 8 + 1, points_at)
        _, size = unstuff(data, scan_at + (point & _POSITION_MASK) // 8, end, stream, end)
        if (
            read_mcus(
                stream, point & 7, size, row * columns + first_column, count, fields, tables, levels, coefficients
            )
            < 0
        ):
            return False

        for block_row in range(down + fields[COMPONENTS] - 1):
            component = max(block_row - down + 1, 0)
            at = row_start(planes, component, 8 * (row if component else row * down + block_row))
            steps = data[fields[TABLES + 3 * component + 2] :]
            blocks = count if component else count * across
            inverse_dct(coefficients, block_row * coefficients.shape[1], blocks, steps, work, planes, at)
        while y < bottom and (y + margin_y < (row + 1) * 8 * down or row == rows - 1):
            write_row(planes, y, left - x, decoded, fields, out, y - top)
            y += 1
    return True

"""The decoder's kernel, which takes each row of MCUs through the other stages."""

import numpy as np
from numba import carray, types

from shardforge.imaging.jit import array_of, bytes_at, kernel, leaf
from shardforge.imaging.jpeg.bits import count_stuffing, unstuff
from shardforge.imaging.jpeg.colour import GUTTER, RING_ROWS, row_start, write_row
from shardforge.imaging.jpeg.huffman import (
    LEVELS,
    MAX_MCU_BYTES,
    OVERRUN,
    TABLES_LENGTH,
    read_mcus,
    read_tables,
    room_for,
)
from shardforge.imaging.jpeg.idct import inverse_dct
from shardforge.imaging.jpeg.layout import (
    ACROSS,
    COMPONENTS,
    DOWN,
    FIELDS,
    FOOTER_BYTES,
    HEIGHT,
    MARKER_BYTES,
    POINT_BYTES,
    POINTS_AT,
    POSITION_MASK,
    SCAN_AT,
    STRIDE,
    TABLES,
    WIDTH,
    grid,
    is_sound,
    level_at,
)
from shardforge.imaging.lanes import LANES, aligned_ints


@leaf
def _little_endian(data: np.ndarray, at: int, size: int) -> int:
    value = 0
    for byte in range(size):
        value |= np.int64(data[at + byte]) << (8 * byte)
    return value


@kernel(array_of(types.uint8), array_of(types.int64, 2), array_of(types.uint8, writable=True), array_of(types.int64, 2))
def decode(files: np.ndarray, regions: np.ndarray, pixels: np.ndarray, layouts: np.ndarray) -> int:
    """Fill `pixels` with RGB regions of seekable JPEGs, up to the first that is invalid. Return how many were filled.

    A row of `regions` holds where a file starts and stops in `files`, its width and height, the region's left, top,
    right and bottom, and where that goes in `pixels`. Given `layouts`, files need no seek tables, and their starts
    and stops are addresses. A region is then a whole image, and the scan must hold just that, with nothing odd in it.
    """
    fields, tables, levels = np.empty(FIELDS, np.int64), np.empty(TABLES_LENGTH, np.int64), np.empty(LEVELS, np.int64)
    work, seeks = aligned_ints(np.int64(64 * LANES)), len(layouts) == 0
    for n in range(len(regions)):
        start, stop, width, height = regions[n, 0], regions[n, 1], regions[n, 2], regions[n, 3]
        data, out = files[start:stop] if seeks else carray(bytes_at(start), stop - start), pixels[regions[n, 8] :]
        left, top, right, bottom = regions[n, 4], regions[n, 5], regions[n, 6], regions[n, 7]
        footer_at = len(data) - (FOOTER_BYTES if seeks else MARKER_BYTES)
        if footer_at < 0:
            return n
        for field in range(FIELDS):
            fields[field] = _little_endian(data, footer_at + 4 * field, np.int64(4)) if seeks else layouts[n, field]
        if not (is_sound(fields, footer_at) and read_tables(data, fields, tables)):
            return n
        columns, rows, per_row = grid(fields)
        across, down, stride = fields[ACROSS], fields[DOWN], fields[STRIDE]
        scan_at, points_at = fields[SCAN_AT], fields[POINTS_AT]
        if not (
            0 <= left < right <= width == fields[WIDTH]
            and 0 <= top < bottom <= height == fields[HEIGHT]
            and 3 * (right - left) * (bottom - top) <= len(out)
            and (points_at == footer_at - POINT_BYTES * (rows * per_row + 1) or not seeks)
        ):
            return n

        # Upsampled chroma depends on the sample next to it.
        margin_x, margin_y = int(across == 2), int(down == 2)
        first_point = max(left - margin_x, 0) // (8 * across * stride)
        first_column, last_column = first_point * stride, min(-(-(right + margin_x) // (8 * across)), columns)
        count, last_point, x = last_column - first_column, -(-last_column // stride), first_column * 8 * across
        decoded = min(count * 8 * across, width - x)

        stream, (plan, coefficients) = np.empty(points_at - scan_at + MAX_MCU_BYTES, np.uint8), room_for(count, fields)
        planes = np.empty((3, RING_ROWS + 1, 3 * GUTTER - count * 8 * across // (-8 * LANES) * 8 * LANES), np.uint8)
        y, start, stop, bit, size = top, scan_at, points_at, np.int64(0), np.int64(0)
        levels[0] = levels[1] = levels[2] = levels[OVERRUN] = 0
        for row in range(max(top - margin_y, 0) // (8 * down), min(-(-(bottom + margin_y) // (8 * down)), rows)):
            if seeks:
                row_at = points_at + POINT_BYTES * row * per_row
                point = _little_endian(data, row_at + POINT_BYTES * first_point, np.int64(POINT_BYTES))
                last = _little_endian(data, row_at + POINT_BYTES * last_point, np.int64(POINT_BYTES))
                start, bit = scan_at + (point & POSITION_MASK) // 8, point & 7
                stop = min(scan_at + (last & POSITION_MASK) // 8 + 1, points_at)
                for component in range(3):
                    levels[component] = level_at(point, component)
            if seeks or row == 0:
                _, size = unstuff(data, start, stop, stream, stop)
            first = row * columns + first_column
            bit = read_mcus(stream, bit, size, first, count, fields, tables, levels, plan, coefficients)
            if bit < 0 or (levels[OVERRUN] and not seeks):
                return n

            for block_row in range(down + fields[COMPONENTS] - 1):
                component = max(block_row - down + 1, 0)
                at = row_start(planes, component, 8 * (row if component else row * down + block_row))
                steps = data[fields[TABLES + 3 * component + 2] :]
                blocks = count if component else count * across
                first = block_row * (len(coefficients) // (down + 2))
                if not (inverse_dct(coefficients, first, blocks, steps, work, planes, at) or seeks):
                    return n
            while y < bottom and (y + margin_y < (row + 1) * 8 * down or row == rows - 1):
                write_row(planes, y, left - x, decoded, fields, out, y - top, right - left)
                y += 1
        if not (seeks or (bit + 7) // 8 == size == stop - start - count_stuffing(stream, np.int64(0), size)):
            return n
    return len(regions)

"""Affine warps with Pillow's pixels.

OpenCV rounds positions differently, blends the fill into the edge and has another cubic, so these are our own kernels.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from shardforge.imaging.jit import array_of, kernel, subroutine
from shardforge.imaging.resample import Colour

# (a, b, c, d, e, f) sends (x, y) to (a·x + b·y + c, d·x + e·y + f).
Matrix = tuple[float, float, float, float, float, float]
IDENTITY: Matrix = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)

_FRACTION_BITS = 16
_MARGIN = 2
_STRIP = 32
_OUTSIDE = -(1 << 61)


class Grid(NamedTuple):
    """Output pixel (x, y) shows the source pixel that contains `columns[x] + rows[y]`.

    Both hold (source x, source y) pairs with 16 fractional bits.
    """

    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def identity(cls, size: tuple[int, int]) -> "Grid":
        return cls.affine(IDENTITY, size)

    @classmethod
    def affine(cls, inverse: Matrix, size: tuple[int, int]) -> "Grid":
        """Sample at pixel centres. `inverse` leads from an output of `size` (height, width) to the source."""
        grid = cls(np.empty((size[0], 2), np.int64), np.empty((size[1], 2), np.int64))
        _lay_out.call(inverse, *grid)
        return grid

    def select(self, rows: np.ndarray, columns: np.ndarray) -> "Grid":
        """Keep these rows and columns, in this order. An index of -1 is padding."""
        return Grid(*(np.where(picks[:, None] < 0, _OUTSIDE, old[picks]) for old, picks in zip(self, (rows, columns))))

    def indices(self) -> tuple[np.ndarray, np.ndarray]:
        """For a grid that neither turns nor shears: the source row of each row, and the same for columns."""
        return self.rows[:, 1] >> _FRACTION_BITS, self.columns[:, 0] >> _FRACTION_BITS


def warp_planes(planes: np.ndarray, grid: Grid, fill: np.ndarray, out: np.ndarray) -> None:
    """Sample [N,H,W] numbers of any type into the contiguous `out`. `fill` is one number of that type."""
    source = np.ascontiguousarray(planes)[..., None].view(np.uint8)
    _pick.call(source, *grid, fill.reshape(1).view(np.uint8), out.reshape(-1).view(np.uint8))


def warp_image(pixels: np.ndarray, inverse: Matrix, size: tuple[int, int], radius: int, fill: Colour) -> np.ndarray:
    """Warp contiguous RGB uint8 [H,W,3]. `radius` is 0 for nearest, 1 for bilinear and 2 for bicubic."""
    out, colour = np.empty((*size, 3), np.uint8), np.array(fill, np.uint8)
    if radius:
        _interpolate.call(pixels, inverse, radius == 2, colour, out)
    else:
        _pick.call(pixels[None], *Grid.affine(inverse, size), colour, out.reshape(-1))
    return out


_MATRIX, _BYTES = types.UniTuple(types.float64, 6), array_of(types.uint8)
_POSITIONS, _NEW_POSITIONS = array_of(types.int64, 2), array_of(types.int64, 2, writable=True)


@subroutine
def _fixed(value: float) -> int:
    return math.floor(value * (1 << _FRACTION_BITS) + 0.5)


@kernel(_MATRIX, _NEW_POSITIONS, _NEW_POSITIONS)
def _lay_out(inverse: Any, rows: np.ndarray, columns: np.ndarray) -> None:
    a, b, c, d, e, f = inverse
    x, y = c + a * 0.5 + b * 0.5, f + d * 0.5 + e * 0.5
    if b == 0 and d == 0:  # Here Pillow adds up floats, and ties fall as that rounding has them.
        for column in range(len(columns)):
            columns[column, 0], columns[column, 1] = math.floor(x) << _FRACTION_BITS, 0
            x += a
        for row in range(len(rows)):
            rows[row, 0], rows[row, 1] = 0, math.floor(y) << _FRACTION_BITS
            y += e
        return
    for column in range(len(columns)):
        columns[column, 0], columns[column, 1] = column * _fixed(a), column * _fixed(d)
    for row in range(len(rows)):
        rows[row, 0], rows[row, 1] = _fixed(x) + row * _fixed(b), _fixed(y) + row * _fixed(e)


@subroutine
def _pick_plane(
    plane: np.ndarray, size: Any, rows: np.ndarray, columns: np.ndarray, fill: Any, out: np.ndarray
) -> None:
    (height, width), depth = size, len(fill)
    for row in range(len(rows)):
        row_x, row_y = rows[row, 0], rows[row, 1]
        for column in range(len(columns)):
            x, y = (columns[column, 0] + row_x) >> _FRACTION_BITS, (columns[column, 1] + row_y) >> _FRACTION_BITS
            at = (row * len(columns) + column) * depth
            if np.uintp(x) < np.uintp(width) and np.uintp(y) < np.uintp(height):
                for byte in range(depth):
                    out[np.uintp(at + byte)] = plane[np.uintp((y * width + x) * depth + byte)]
            else:
                for byte in range(depth):
                    out[np.uintp(at + byte)] = fill[byte]


@subroutine
def _pick_mask(plane: np.ndarray, size: Any, rows: np.ndarray, columns: np.ndarray, fill: Any, out: np.ndarray) -> None:
    """Most of a mask equals the fill, so each row is sampled only between the strips that can reach the rest."""
    (height, width), count = size, len(columns)
    used_columns, top, bottom = np.zeros(width, np.uint8), height, 0
    for y in range(height):
        used = np.uint8(0)
        for x in range(width):
            differs = np.uint8(plane[np.uintp(y * width + x)] ^ fill)
            used_columns[x], used = used_columns[x] | differs, np.uint8(used | differs)
        top, bottom = (min(top, y), y + 1) if used else (top, bottom)
    left, right = width, 0
    for x in range(width):
        left, right = (min(left, x), x + 1) if used_columns[x] else (left, right)
    lows, highs = columns[::_STRIP].copy(), columns[::_STRIP].copy()
    for column in range(count):
        for axis in range(2):
            lows[column // _STRIP, axis] = min(lows[column // _STRIP, axis], columns[column, axis])
            highs[column // _STRIP, axis] = max(highs[column // _STRIP, axis], columns[column, axis])
    out[: len(rows) * count] = fill
    for row in range(len(rows)):
        start, stop = count, 0
        for strip in range(len(lows)):
            if (
                (highs[strip, 0] + rows[row, 0]) >> _FRACTION_BITS >= left
                and (lows[strip, 0] + rows[row, 0]) >> _FRACTION_BITS < right
                and (highs[strip, 1] + rows[row, 1]) >> _FRACTION_BITS >= top
                and (lows[strip, 1] + rows[row, 1]) >> _FRACTION_BITS < bottom
            ):
                start, stop = min(start, strip * _STRIP), (strip + 1) * _STRIP
        if start < stop:
            _pick_plane(plane, size, rows[row : row + 1], columns[start:stop], (fill,), out[row * count + start :])


@kernel(array_of(types.uint8, 4), _POSITIONS, _POSITIONS, _BYTES, array_of(types.uint8, writable=True))
def _pick(source: np.ndarray, rows: np.ndarray, columns: np.ndarray, fill: np.ndarray, out: np.ndarray) -> None:
    count, height, width, depth = source.shape
    for number in range(count):
        plane, target = source[number].reshape(-1), out[number * len(rows) * len(columns) * depth :]
        # A tuple's length is known when compiling, so images and masks each get an unrolled loop.
        if depth == 3:
            _pick_plane(plane, (height, width), rows, columns, (fill[0], fill[1], fill[2]), target)
        elif depth == 1:
            _pick_mask(plane, (height, width), rows, columns, fill[0], target)
        else:
            _pick_plane(plane, (height, width), rows, columns, fill, target)


@subroutine
def _packed(source: np.ndarray) -> np.ndarray:
    """Return one int32 for each pixel, red in its low byte, with the edges repeated `_MARGIN` times."""
    height, width, _ = source.shape
    words = np.empty((height + 2 * _MARGIN, width + 2 * _MARGIN), np.int32)
    for row in range(len(words)):
        line, target = source[min(max(row - _MARGIN, 0), height - 1)].reshape(-1), words[row]
        for x in range(width):
            target[x + _MARGIN] = line[3 * x] | np.int32(line[3 * x + 1]) << 8 | np.int32(line[3 * x + 2]) << 16
        for x in range(_MARGIN):
            target[x], target[width + _MARGIN + x] = target[_MARGIN], target[width + _MARGIN - 1]
    return words.reshape(-1)


@subroutine
def _gather(words: np.ndarray, corners: np.ndarray, offset: int, out: np.ndarray) -> None:
    for at in range(len(corners)):
        out[at] = words[np.uintp(corners[at] + offset)]


@subroutine
def _between(taps: np.ndarray, shift: int, cubic: bool, shares: np.ndarray, out: np.ndarray) -> None:
    """Interpolate between rows 1 and 2 of `taps`: floats, or the channel at `shift` of packed pixels."""
    if cubic:
        for at in range(len(shares)):
            before, first = _value(taps[0, at], shift), _value(taps[1, at], shift)
            second, after, share = _value(taps[2, at], shift), _value(taps[3, at], shift), shares[at]
            square, cube = 2 * (before - first) + second - after, first - before - second + after
            out[at] = first + share * (second - before + share * (square + share * cube))
    else:
        for at in range(len(shares)):
            first = _value(taps[1, at], shift)
            out[at] = first + (_value(taps[2, at], shift) - first) * shares[at]


@subroutine
def _value(tap: Any, shift: int) -> Any:
    return tap if isinstance(tap, float) else np.float64(np.int32(tap >> shift & 255))


@kernel(array_of(types.uint8, 3), _MATRIX, types.boolean, _BYTES, array_of(types.uint8, 3, writable=True))
def _interpolate(source: np.ndarray, inverse: Any, cubic: bool, fill: np.ndarray, out: np.ndarray) -> None:
    """Each stage is a loop of its own over one output row, so that the arithmetic is vectorised."""
    a, b, c, d, e, f = inverse
    (height, width, _), count = source.shape, out.shape[1]
    words, pitch, reach = _packed(source), width + 2 * _MARGIN, range(4) if cubic else range(1, 3)
    inside, corners = np.empty(count, np.bool_), np.empty(count, np.int64)
    across, down, values = np.empty(count), np.empty(count), np.empty((3, count))
    taps, lines = np.empty((4, count), np.int32), np.empty((3, 4, count))
    red, green, blue = fill[0], fill[1], fill[2]
    for row in range(len(out)):
        for at in range(count):
            x, y = a * (at + 0.5) + b * (row + 0.5) + c, d * (at + 0.5) + e * (row + 0.5) + f
            inside[at] = found = (x >= 0) & (x < width) & (y >= 0) & (y < height)
            x, y = (x - 0.5 if found else 0.0), (y - 0.5 if found else 0.0)
            left, top = np.floor(x), np.floor(y)
            across[at], down[at], corners[at] = x - left, y - top, (top + _MARGIN - 1) * pitch + left + _MARGIN - 1
        for line in reach:
            for tap in reach:
                _gather(words, corners, line * pitch + tap, taps[tap])
            for channel in range(3):
                _between(taps, 8 * channel, cubic, across, lines[channel, line])
        for channel in range(3):
            _between(lines[channel], 0, cubic, down, values[channel])
        target = out[row].reshape(-1)
        for at in range(count):
            first, second, third = _byte(values[0, at]), _byte(values[1, at]), _byte(values[2, at])
            target[3 * at] = first if inside[at] else red
            target[3 * at + 1] = second if inside[at] else green
            target[3 * at + 2] = third if inside[at] else blue


@subroutine
def _byte(value: float) -> Any:
    return np.uint8(np.int32(min(max(value, 0.0), 255.0)))

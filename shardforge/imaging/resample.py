"""One pass from source pixels to their place in a batch: crop, resize, flip, pad and normalise.

The arithmetic is Pillow's (22-bit weights, columns first, rounding to 8 bits between the axes), so the pixels are too.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from shardforge.imaging.axis import Axis
from shardforge.imaging.jit import array_of, kernel, leaf, subroutine
from shardforge.imaging.lanes import (
    LANES,
    clamp_to_byte,
    load,
    load_pixels,
    reverse,
    splat,
    store,
    store_pixels,
    transpose,
)

# A filter goes by its radius in source pixels.
FILTER_RADII = {"nearest": 0, "bilinear": 1, "bicubic": 2, "lanczos": 3}
_WEIGHT_BITS = 22
_HALF = 1 << (_WEIGHT_BITS - 1)

Colour = tuple[int, int, int]


class Scaling(NamedTuple):
    """Turns a byte into a float: `value * gain[channel] + offset[channel]`."""

    gain: tuple[float, float, float]
    offset: tuple[float, float, float]


UNIT_RANGE = Scaling((1 / 255,) * 3, (0.0,) * 3)


def resample(
    source: np.ndarray,
    origin: tuple[int, int],
    x: Axis,
    y: Axis,
    radius: int,
    fill: Colour,
    out: np.ndarray,
    scaling: Scaling = UNIT_RANGE,
) -> None:
    """Render into the top left of `out`, and zero the rest of it.

    `source` is contiguous RGB uint8 [h,w,3], and its first pixel has the source coordinates `origin`. `out` is a uint8
    or float32 [H,W,3] view of memory that is contiguous in that order, or as [3,H,W]. Only floats are scaled.
    """
    height, width, _ = out.shape
    planar = not out.flags.c_contiguous
    memory = np.frombuffer(out.transpose(2, 0, 1) if planar else out, np.uint8)  # type: ignore[call-overload]
    if x.size > width or y.size > height or source.shape[2] != 3:
        raise ValueError(f"Cannot render {x.size}×{y.size} pixels from {source.shape} into {out.shape}.")
    _resample.call(
        source, memory, width, height, out.itemsize == 4, planar, radius, fill, *scaling,
        (x.start, x.step), (x.count, int(x.flipped), x.low, x.high, origin[0], x.padding, x.size),
        (y.start, y.step), (y.count, int(y.flipped), y.low, y.high, origin[1], y.padding, y.size),
    )  # fmt: skip


@subroutine
def _filter(radius: int, distance: float) -> float:
    distance = abs(distance)
    if distance >= radius:
        return 0.0
    if radius == 1:
        return 1.0 - distance
    if radius == 2:
        if distance < 1.0:
            return (1.5 * distance - 2.5) * distance * distance + 1
        return (((distance - 5) * distance + 8) * distance - 4) * -0.5
    angle = distance * math.pi
    return 1.0 if distance == 0 else math.sin(angle) / angle * (math.sin(angle / 3) / (angle / 3))


@subroutine
def _taps(span: Any, axis: Any, radius: int, available: int) -> np.ndarray:
    """One row for each output position, in source order: the first source index, the number of taps, their weights."""
    start, step = span
    count, _, low, high, origin, _, _ = axis
    stretch = max(step, 1.0)
    support = radius * stretch
    # Counting from `low` repeats Pillow's rounding on a cropped image.
    start, shift = start - low, low - origin
    lowest, highest = max(0, -shift), min(high - low, available - shift)
    most = int(2 * support) + 3
    taps = np.empty((count, 2 + most), np.int32)
    weights = np.empty(most)
    nearest = start + step * 0.5
    for position in range(count):
        centre = start + (position + 0.5) * step
        first = max(int(centre - support + 0.5), lowest)
        number = min(int(centre + support + 0.5), highest) - first
        total = 0.0
        for tap in range(number):
            weights[tap] = _filter(radius, (tap + first - centre + 0.5) * (1.0 / stretch))
            total += weights[tap]
        if total == 0:
            first, number, weights[0], total = min(max(int(nearest), lowest), highest - 1), 1, 1.0, 1.0
        nearest += step
        while weights[number - 1] == 0:
            number -= 1
        skipped = 0
        while weights[skipped] == 0 and step == 1:
            skipped += 1
        taps[position, 0], taps[position, 1] = first + skipped + shift, number - skipped
        for tap in range(skipped, number):
            weight = weights[tap] / total * (1 << _WEIGHT_BITS)
            taps[position, 2 + tap - skipped] = int(weight - 0.5 if weight < 0 else weight + 0.5)
    return taps


@leaf
def _resample_strip(
    source: np.ndarray, top: int, taps: np.ndarray, flipped: int, scratch: Any, ring: np.ndarray, slot: int
) -> None:
    """Resample 16 source rows horizontally, into 16 rows of `ring`. They are transposed, so that each has a lane."""
    tile, columns = scratch
    height, width, _ = source.shape
    count, pitch = len(taps), ring.shape[2]
    left = taps[0, 0]
    for x in range(left, left + len(columns), LANES):
        if x >= width:
            break
        for row in range(LANES):
            store(tile, row * LANES, load_pixels(source, (min(top + row, height - 1) * width + x) * 3, width - x))
        transpose(tile)
        for column in range(LANES):
            pixels, at = load(tile, column * LANES), (x - left + column) * 3 * LANES
            store(columns, at, pixels)
            store(columns, at + LANES, pixels >> 8)
            store(columns, at + 2 * LANES, pixels >> 16)
    for x in range(0, count, LANES):
        for column in range(min(LANES, count - x)):
            position = count - 1 - x - column if flipped else x + column
            at = (taps[position, 0] - left) * 3 * LANES
            red = green = blue = splat(_HALF)
            for tap in range(taps[position, 1]):
                weight = splat(taps[position, 2 + tap])
                red += load(columns, at) * weight
                green += load(columns, at + LANES) * weight
                blue += load(columns, at + 2 * LANES) * weight
                at += 3 * LANES
            red, green = clamp_to_byte(red >> _WEIGHT_BITS), clamp_to_byte(green >> _WEIGHT_BITS)
            store(tile, column * LANES, red | green << 8 | clamp_to_byte(blue >> _WEIGHT_BITS) << 16)
        transpose(tile)
        for row in range(LANES):
            pixels, at = load(tile, row * LANES), (slot + row) * 3 * pitch + x
            store(ring, at, pixels)
            store(ring, at + pitch, pixels >> 8)
            store(ring, at + 2 * pitch, pixels >> 16)


@leaf
def _paint(out: np.ndarray, start: int, stop: int, colour: Any, form: Any) -> None:
    channels = (splat(colour[0]), splat(colour[1]), splat(colour[2]))
    for pixel in range(start, stop, LANES):
        store_pixels(out, pixel, stop - pixel, channels, form)


_SPAN, _AXIS = types.UniTuple(types.float64, 2), types.UniTuple(types.int64, 7)
_TRIPLE = types.UniTuple(types.float64, 3)


@kernel(
    array_of(types.uint8, 3), array_of(types.uint8, writable=True), types.int64, types.int64, types.boolean,
    types.boolean, types.int64, types.UniTuple(types.int64, 3), _TRIPLE, _TRIPLE, _SPAN, _AXIS, _SPAN, _AXIS,
)  # fmt: skip
def _resample(
    source: np.ndarray, out: np.ndarray, width: int, height: int, as_float: bool, planar: bool, radius: int, fill: Any,
    gain: Any, offset: Any, x_span: Any, x: Any, y_span: Any, y: Any,
) -> None:  # fmt: skip
    plane, zero = width * height if planar else 0, np.float32(0)
    gain = (np.float32(gain[0]), np.float32(gain[1]), np.float32(gain[2]))
    form = (as_float, plane, gain, (np.float32(offset[0]), np.float32(offset[1]), np.float32(offset[2])))
    black = (np.int64(0), np.int64(0), np.int64(0))
    blank = (as_float, plane, gain, (zero, zero, zero))
    count, flip_x, _, _, _, left, canvas_width = x
    rows, flip_y, _, _, _, top, canvas_height = y

    for row in range(height):
        at = row * width
        if row < canvas_height:
            covered = top <= row < top + rows
            _paint(out, at, at + (left if covered else canvas_width), fill, form)
            _paint(out, at + (left + count if covered else canvas_width), at + canvas_width, fill, form)
        _paint(out, at + (canvas_width if row < canvas_height else 0), at + width, black, blank)
    if count == 0 or rows == 0:
        return

    if x_span[1] == y_span[1] == 1 and x_span[0] % 1 == y_span[0] % 1 == 0:  # Nothing is resized.
        source_x, source_y, tile = int(x_span[0]) - x[4], int(y_span[0]) - y[4], np.empty(2 * LANES, np.int32)
        if 0 <= source_x <= source.shape[1] - count and 0 <= source_y <= source.shape[0] - rows:
            for row in range(rows):
                at = (source_y + (rows - 1 - row if flip_y else row)) * source.shape[1] + source_x
                for column in range(0, count, LANES):
                    number = min(count - column, LANES)
                    pixels = load_pixels(source, 3 * (at + (count - column - number if flip_x else column)), number)
                    if flip_x:
                        store(tile, 0, reverse(pixels))
                        pixels = load(tile, LANES - number)
                    channels = (pixels & 255, pixels >> 8 & 255, pixels >> 16 & 255)
                    store_pixels(out, (top + row) * width + left + column, number, channels, form)
            return

    across = _taps(x_span, x, radius, source.shape[1])
    down = _taps(y_span, y, radius, source.shape[0])
    used = across[count - 1, 0] + across.shape[1] - across[0, 0]
    scratch = np.empty((LANES, LANES), np.int32), np.empty(((used + LANES) & -LANES, 3, LANES), np.uint8)
    # Rows pass through a ring just tall enough for one filter window, so they are still in the cache when used.
    slots = 2 * LANES
    while slots < down.shape[1] + LANES:
        slots *= 2
    pitch = (count + LANES - 1) & -LANES
    ring = np.empty((slots, 3, pitch), np.uint8)
    first_row, ready = down[0, 0], 0
    for row in range(rows):
        first, number = down[row, 0] - first_row, down[row, 1]
        while ready < first + number:
            _resample_strip(source, first_row + ready, across, flip_x, scratch, ring, ready & (slots - 1))
            ready += LANES
        start = (top + (rows - 1 - row if flip_y else row)) * width + left
        for column in range(0, count, LANES):
            red = green = blue = splat(_HALF)
            for tap in range(number):
                weight, at = splat(down[row, 2 + tap]), ((first + tap) & (slots - 1)) * 3 * pitch + column
                red += load(ring, at) * weight
                green += load(ring, at + pitch) * weight
                blue += load(ring, at + 2 * pitch) * weight
            red, green = clamp_to_byte(red >> _WEIGHT_BITS), clamp_to_byte(green >> _WEIGHT_BITS)
            store_pixels(out, start + column, count - column, (red, green, clamp_to_byte(blue >> _WEIGHT_BITS)), form)

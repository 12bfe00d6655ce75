"""One pass from source pixels to their place in a batch: crop, resize, flip, pad and normalise.

The arithmetic is Pillow's (22-bit weights, columns first, rounding to 8 bits between the axes), so the pixels are too.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from shardforge.imaging.axis import Axis
from shardforge.imaging.filters import WEIGHT_BITS, find_taps
from shardforge.imaging.jit import array_of, kernel, leaf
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
from shardforge.imaging.numbers import table

_HALF = 1 << (WEIGHT_BITS - 1)

Colour = tuple[int, int, int]


class Scaling(NamedTuple):
    """Turns a byte into a float: `value * gain[channel] + offset[channel]`."""

    gain: tuple[float, float, float]
    offset: tuple[float, float, float]


UNIT_RANGE = Scaling((1 / 255,) * 3, (0.0,) * 3)


class Source(NamedTuple):
    """RGB uint8 [height,width,3] pixels from byte `at` of some memory. The first has the coordinates (left, top)."""

    at: int
    width: int
    height: int
    left: int = 0
    top: int = 0


def plan(source: Source, x: Axis, y: Axis) -> np.ndarray:
    """Return what `resample` must know of each image, as a row."""
    across = x.start, x.step, x.count, x.flipped, x.low, x.high, source.left, x.padding, x.size
    down = y.start, y.step, y.count, y.flipped, y.low, y.high, source.top, y.padding, y.size
    return table((source.at, source.width, source.height, *across, *down), np.float64)


def resample(
    memory: np.ndarray, plans: np.ndarray, radius: int, fill: Colour, out: np.ndarray, scaling: Scaling | None
) -> None:
    """Render each plan into the top left of its image in `out`, and zero the rest of that.

    `out` is a uint8 or float32 [N,H,W,3] view of memory that is contiguous in that order, or as [N,3,H,W]. Only floats
    are scaled.
    """
    count, height, width, _ = out.shape
    planar = not out.flags.c_contiguous
    target = np.frombuffer(out.transpose(0, 3, 1, 2) if planar else out, np.uint8)  # type: ignore[call-overload]
    if count != len(plans) or not _resample.call(
        memory, plans, target, width, height, out.itemsize == 4, planar, radius, fill, *(scaling or UNIT_RANGE)
    ):
        raise ValueError(f"Cannot render the plans {plans.tolist()} from {len(memory)} bytes into {out.shape}.")


@leaf
def _resample_strip(
    source: Any, top: int, taps: np.ndarray, flipped: int, scratch: Any, ring: np.ndarray, slot: int
) -> None:
    """Resample 16 source rows horizontally, into 16 rows of `ring`. They are transposed, so that each has a lane."""
    tile, columns = scratch
    memory, start, width, height = source
    count, pitch = len(taps), ring.shape[2]
    left = taps[0, 0]
    for x in range(left, left + len(columns), LANES):
        if x >= width:
            break
        for row in range(LANES):
            at = start + (min(top + row, height - 1) * width + x) * 3
            store(tile, row * LANES, load_pixels(memory, at, width - x))
        transpose(tile, 0, tile, 0)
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
            red, green = clamp_to_byte(red >> WEIGHT_BITS), clamp_to_byte(green >> WEIGHT_BITS)
            store(tile, column * LANES, red | green << 8 | clamp_to_byte(blue >> WEIGHT_BITS) << 16)
        transpose(tile, 0, tile, 0)
        for row in range(LANES):
            pixels, at = load(tile, row * LANES), (slot + row) * 3 * pitch + x
            store(ring, at, pixels)
            store(ring, at + pitch, pixels >> 8)
            store(ring, at + 2 * pitch, pixels >> 16)


@leaf
def _paint(out: np.ndarray, start: int, stop: int, end: int, colour: Any, form: Any) -> None:
    """Whole vectors are quicker, so this also paints up to 15 more pixels before `end`, for later steps to cover."""
    channels = (splat(colour[0]), splat(colour[1]), splat(colour[2]))
    for pixel in range(start, stop, LANES):
        store_pixels(out, pixel, end - pixel, channels, form)


@leaf
def _paint_surroundings(out: np.ndarray, width: int, height: int, x: Any, y: Any, fill: Any, form: Any) -> None:
    """Fill the padding, and zero what lies beyond it."""
    count, _, _, _, _, left, canvas_width = x
    rows, _, _, _, _, top, canvas_height = y
    black, zero = (np.int64(0), np.int64(0), np.int64(0)), np.float32(0)
    blank = (form[0], form[1], form[2], (zero, zero, zero))
    for row in range(height if count < width or rows < height else 0):
        at, filled = row * width, canvas_width if row < canvas_height else 0
        first, stop = (left, left + count) if top <= row < top + rows else (filled, filled)
        if first:
            _paint(out, at, at + first, width * height, fill, form)
        if stop < filled:
            _paint(out, at + stop, at + filled, width * height, fill, form)
        if filled < width:
            _paint(out, at + filled, at + width, width * height, black, blank)


@leaf
def _axis(plans: np.ndarray, n: int, at: int) -> Any:
    """An axis' start and step, and its count, flipped, low, high, origin, padding and size."""
    return (plans[n, at], plans[n, at + 1]), (
        np.int64(plans[n, at + 2]), np.int64(plans[n, at + 3]), np.int64(plans[n, at + 4]), np.int64(plans[n, at + 5]),
        np.int64(plans[n, at + 6]), np.int64(plans[n, at + 7]), np.int64(plans[n, at + 8]),
    )  # fmt: skip


_TRIPLE = types.UniTuple(types.float64, 3)


@kernel(
    array_of(types.uint8), array_of(types.float64, 2), array_of(types.uint8, writable=True), types.int64, types.int64,
    types.boolean, types.boolean, types.int64, types.UniTuple(types.int64, 3), _TRIPLE, _TRIPLE,
)  # fmt: skip
def _resample(
    memory: np.ndarray, plans: np.ndarray, target: np.ndarray, width: int, height: int, as_float: bool, planar: bool,
    radius: int, fill: Any, gain: Any, offset: Any,
) -> bool:  # fmt: skip
    plane, image_bytes = width * height if planar else 0, width * height * (12 if as_float else 3)
    gain = (np.float32(gain[0]), np.float32(gain[1]), np.float32(gain[2]))
    form = (as_float, plane, gain, (np.float32(offset[0]), np.float32(offset[1]), np.float32(offset[2])))
    tile = np.empty((LANES, LANES), np.int32)
    for image in range(len(plans)):
        out = target[image * image_bytes : (image + 1) * image_bytes]
        source = memory, np.int64(plans[image, 0]), np.int64(plans[image, 1]), np.int64(plans[image, 2])
        _, source_at, source_width, source_height = source
        (x_span, x), (y_span, y) = _axis(plans, image, np.int64(3)), _axis(plans, image, np.int64(12))
        count, flip_x, _, _, _, left, canvas_width = x
        rows, flip_y, _, _, _, top, canvas_height = y
        if canvas_width > width or canvas_height > height or source_at + 3 * source_width * source_height > len(memory):
            return False
        _paint_surroundings(out, width, height, x, y, fill, form)
        if count == 0 or rows == 0:
            continue

        source_x, source_y = int(x_span[0]) - x[4], int(y_span[0]) - y[4]
        is_unscaled = x_span[1] == y_span[1] == 1 and x_span[0] == int(x_span[0]) and y_span[0] == int(y_span[0])
        if is_unscaled and 0 <= source_x <= source_width - count and 0 <= source_y <= source_height - rows:
            for row in range(rows):
                at = (source_y + (rows - 1 - row if flip_y else row)) * source_width + source_x
                for first in range(0, count, LANES):
                    column = max(min(first, count - LANES), 0)  # Overlapping is quicker than a part of a vector.
                    number = min(count, LANES)
                    pixel = at + (count - column - number if flip_x else column)
                    pixels = load_pixels(memory, source_at + 3 * pixel, number)
                    if flip_x:
                        store(tile, 0, reverse(pixels))
                        pixels = load(tile, LANES - number)
                    channels = (pixels & 255, pixels >> 8 & 255, pixels >> 16 & 255)
                    store_pixels(out, (top + row) * width + left + column, number, channels, form)
            continue

        across, down = find_taps(x_span, x, radius, source_width), find_taps(y_span, y, radius, source_height)
        used = across[count - 1, 0] + across.shape[1] - across[0, 0]
        scratch = tile, np.empty(((used + LANES) & -LANES, 3, LANES), np.uint8)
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
                red, green = clamp_to_byte(red >> WEIGHT_BITS), clamp_to_byte(green >> WEIGHT_BITS)
                channels = (red, green, clamp_to_byte(blue >> WEIGHT_BITS))
                store_pixels(out, start + column, count - column, channels, form)
    return True

"""One pass from source pixels to their place in a batch: crop, resize, flip, pad and normalise.

The arithmetic is Pillow's (22-bit weights, columns first, rounding to 8 bits between the axes), so the pixels are too.
"""

import numpy as np

from shardforge.backends.cpu.filters import WEIGHT_BITS, find_taps
from shardforge.backends.cpu.signatures import output_kernel
from shardforge.jit import no_alloc
from shardforge.lanes import (
    LANES,
    PixelFormat,
    clamp,
    lane_numbers,
    load,
    load_pixels,
    move_up,
    reverse,
    splat,
    store,
    store_pixels,
    transpose,
    where,
)
from shardforge.plan.passes import COPY, RESAMPLE, AxisRecord, PassRecord

_HALF = 1 << (WEIGHT_BITS - 1)
_Box = tuple[int, int, int, int]  # Left, top, right and bottom.


@no_alloc
def _resample_strip(
    source: tuple[np.ndarray, int, int],
    top: int,
    taps: np.ndarray,
    flipped: int,
    scratch: tuple[np.ndarray, np.ndarray],
    ring: np.ndarray,
    slot: int,
) -> None:
    """Resample 16 source rows horizontally, into 16 rows of `ring`. They are transposed, so that each has a lane."""
    tile, columns = scratch
    memory, width, height = source
    count, pitch = len(taps), ring.shape[2]
    left = taps[0, 0]
    for x in range(left, left + len(columns), LANES):
        if x >= width:
            break
        for row in range(LANES):
            at = (min(top + row, height - 1) * width + x) * 3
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
            red, green = clamp(red >> WEIGHT_BITS, 0, 255), clamp(green >> WEIGHT_BITS, 0, 255)
            store(tile, column * LANES, red | green << 8 | clamp(blue >> WEIGHT_BITS, 0, 255) << 16)
        transpose(tile, 0, tile, 0)
        for row in range(LANES):
            pixels, at = load(tile, row * LANES), (slot + row) * 3 * pitch + x
            store(ring, at, pixels)
            store(ring, at + pitch, pixels >> 8)
            store(ring, at + 2 * pitch, pixels >> 16)


@no_alloc
def _paint(out: np.ndarray, start: int, stop: int, colour: int, form: PixelFormat) -> None:
    """Fill the pixels [start, stop), in vectors that start at multiples of 16, as cache lines do."""
    channels = (splat(colour & 255), splat(colour >> 8 & 255), splat(colour >> 16))
    while start < stop:
        end = min(start + LANES & -LANES, stop)
        store_pixels(out, start, end - start, channels, form)
        start = end


@no_alloc
def _paint_around(out: np.ndarray, width: int, outer: _Box, inner: _Box, colour: int, form: PixelFormat) -> None:
    """Fill what lies in the `outer` box and not in the `inner` one."""
    (left, top, right, bottom), (inner_left, inner_top, inner_right, inner_bottom) = outer, inner
    for row in range(top, bottom if outer != inner else top):
        gap = (inner_left, inner_right) if inner_top <= row < inner_bottom else (right, right)
        _paint(out, row * width + left, row * width + gap[0], colour, form)
        _paint(out, row * width + gap[1], row * width + right, colour, form)


@no_alloc
def _zero_beyond(out: np.ndarray, width: int, height: int, this: PassRecord, form: PixelFormat) -> None:
    """Zero the part of a batch's canvas that the image and its padding leave free."""
    zero, none = np.int64(0), np.float32(0)
    blank = (form[0], form[1], form[2], (none, none, none), form[4])
    _paint_around(out, width, (zero, zero, width, height), (zero, zero, this.x.size, this.y.size), zero, blank)


@output_kernel
def copy(
    this: PassRecord,
    before: PassRecord,
    pixels: np.ndarray,
    out: np.ndarray,
    width: int,
    height: int,
    form: PixelFormat,
) -> bool:
    """For a mapping that moves whole pixels. Padding is merged into their vectors, so that each is written once."""
    _zero_beyond(out, width, height, this, form)
    x, y = this.x, this.y
    count, rows, size, padding, flip_x, flip_y = x.count, y.count, x.size, x.padding, x.flipped, y.flipped
    left, top = int(x.start) + x.skipped - before.left, int(y.start) + y.skipped - before.top
    pitch, number, fill, available = before.right - before.left, min(size, LANES), splat(this.fill), len(pixels) // 3
    for row in range(-y.padding, y.size - y.padding):
        line = (top + (rows - 1 - row if flip_y else row)) * pitch + left
        shown, start = count if 0 <= row < rows else 0, (row + y.padding) * width + padding
        for first in range(0, size, LANES):
            words, column = fill, min(first, size - number) - padding  # Overlapping is quicker than a part of a vector.
            if max(column, 0) < min(column + LANES, shown):
                at = line + (count - column - LANES if flip_x else column)
                words = load_pixels(pixels, 3 * max(at, 0), available - max(at, 0))
                if at < 0:
                    words = move_up(words, -at)
                columns = lane_numbers() + column
                words = where((columns >= 0) & (columns < count), reverse(words) if flip_x else words, fill)
            store_pixels(out, start + column, number, (words & 255, words >> 8 & 255, words >> 16 & 255), form)
    return True


@no_alloc
def _reading_content(taps: np.ndarray, source: AxisRecord) -> tuple[int, int]:
    """The range of output positions whose filter reads anything but the source's constant padding."""
    first, stop = 0, len(taps) if source.count else 0
    while first < stop and taps[first, 0] + taps[first, 1] <= source.padding:
        first += 1
    while first < stop and taps[stop - 1, 0] >= source.padding + source.count:
        stop -= 1
    return first, stop


@output_kernel
def resample(
    this: PassRecord,
    before: PassRecord,
    pixels: np.ndarray,
    out: np.ndarray,
    width: int,
    height: int,
    form: PixelFormat,
) -> bool:
    """For a mapping that filters: horizontally in strips of 16 rows, and then vertically."""
    _zero_beyond(out, width, height, this, form)
    count, rows, flip_x, flip_y = this.x.count, this.y.count, this.x.flipped, this.y.flipped
    left, top, zero = this.x.padding, this.y.padding, np.int64(0)
    content = left, top, left + count, top + rows
    _paint_around(out, width, (zero, zero, this.x.size, this.y.size), content, this.fill, form)
    if count == 0 or rows == 0:
        return True
    source = pixels, before.right - before.left, before.bottom - before.top
    across, down = (
        find_taps(this.x, this.radius, before.left, source[1]),
        find_taps(this.y, this.radius, before.top, source[2]),
    )
    if before.kind in (COPY, RESAMPLE):
        # A filter leaves a constant as it is, so the source's padding (most of a zoomed-out image) is just painted.
        (x0, x1), (y0, y1) = _reading_content(across, before.x), _reading_content(down, before.y)
        left, top = left + (count - x1 if flip_x else x0), top + (rows - y1 if flip_y else y0)
        across, down, count, rows = across[x0:x1], down[y0:y1], x1 - x0, y1 - y0
        _paint_around(out, width, content, (left, top, left + count, top + rows), before.fill, form)
        if count == 0 or rows == 0:
            return True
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
            red, green = clamp(red >> WEIGHT_BITS, 0, 255), clamp(green >> WEIGHT_BITS, 0, 255)
            channels = (red, green, clamp(blue >> WEIGHT_BITS, 0, 255))
            store_pixels(out, start + column, count - column, channels, form)
    return True

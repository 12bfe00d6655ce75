"""Bilinear and bicubic warps, and all perspective ones, with Pillow's pixels.

OpenCV rounds positions differently, blends the fill into the edge and has another cubic, so these are our own kernels.
A filter gives its pixel exactly where a position is that pixel's centre, so every shortcut here changes no result.
"""

from collections.abc import Sequence

import numpy as np

from shardforge.backends.cpu.signatures import pass_kernel
from shardforge.backends.cpu.warp import put
from shardforge.jit import inlined, no_alloc, subroutine
from shardforge.lanes import (
    LANES,
    Channels,
    Lanes,
    aligned_ints,
    all_zero,
    clamp,
    convert,
    gather_four_words,
    gather_two_words,
    lane_numbers,
    load,
    load_pixels,
    splat,
    store,
    where,
)
from shardforge.plan.operations import PERSPECTIVE, OperationRecord, inverse_of
from shardforge.plan.passes import PassRecord

# How far a cubic's taps reach beyond an image.
_BORDER = 2
# If no tap differs from the centre by more than d, float32's roundings add up to less than 36 × 2⁻²⁴ × d levels.
_ERROR = 48 / 2**24
# Each channel's change from the centre tap, and then the bits in which any tap that counts differs from it.
_Sums = tuple[Lanes, Lanes, Lanes, Lanes]


@inlined
def _centres(first: int) -> Lanes:
    return convert(lane_numbers() + first, np.float64) + 0.5


@inlined
def _centre_of(position: Lanes, inside: Lanes) -> Lanes:
    return convert(convert(where(inside, position, 0.0), np.int32), np.float64) + 0.5


@inlined
def _split(position: Lanes, length: int) -> tuple[Lanes, Lanes]:
    """The pixel whose centre is at or before each position, and how far the position lies past that centre."""
    position = clamp(position - 0.5, -1.0, length)
    whole = where(position >= 0.0, convert(position, np.int32), -1)
    return whole, position - convert(whole, np.float64)


@inlined
def _clamp_to_window(pixel: Lanes, low: int, high: int) -> Lanes:
    """The nearest pixel in [low, high), counted from `low`."""
    return clamp(pixel, low, high - 1) - low


@inlined
def _unpack(words: Lanes) -> Channels:
    return (
        convert(words & 255, np.float64),
        convert(words >> 8 & 255, np.float64),
        convert(words >> 16 & 255, np.float64),
    )


@inlined
def _pack(red: Lanes, green: Lanes, blue: Lanes) -> Lanes:
    return convert(red, np.int32) | convert(green, np.int32) << 8 | convert(blue, np.int32) << 16


@inlined
def _linear(first: Channels, second: Channels, share: Lanes) -> Channels:
    return (
        first[0] + (second[0] - first[0]) * share,
        first[1] + (second[1] - first[1]) * share,
        first[2] + (second[2] - first[2]) * share,
    )


@inlined
def _pairs(x: Lanes, share: Lanes, before: PassRecord) -> tuple[Lanes, Lanes]:
    """The offsets of pairs of pixels, and the second one's share. At an edge, where the first repeats, that is 0."""
    has_second = (x >= before.left) & (x < before.right - 1)
    return _clamp_to_window(x, before.left, before.right) * 3, where(has_second, share, 0.0)


@inlined
def _linear_line(source: np.ndarray, offsets: Lanes, share: Lanes) -> Channels:
    low, high = gather_two_words(source, offsets)
    return _linear(_unpack(low), _unpack(low >> 24 & 255 | high << 8), share)


@inlined
def _cubic(before: Lanes, first: Lanes, second: Lanes, after: Lanes, share: Lanes) -> Lanes:
    square, cube = (before - first) * 2.0 + second - after, first - before - second + after
    return first + share * (second - before + share * (square + share * cube))


@inlined
def _exact_line(padded: np.ndarray, first: Lanes, shift: int, share: Lanes) -> Lanes:
    a, b, c, d = gather_four_words(padded, first)
    before, after = convert(a >> shift & 255, np.float64), convert(d >> shift & 255, np.float64)
    return _cubic(before, convert(b >> shift & 255, np.float64), convert(c >> shift & 255, np.float64), after, share)


@no_alloc
def _exact_bicubic(padded: np.ndarray, corners: Lanes, pitch: int, across: Lanes, down: Lanes) -> Lanes:
    """Pillow's arithmetic, in doubles. `corners` are the first of each pixel's 4×4 taps."""
    words = splat(0)
    for shift in range(0, 24, 8):
        a, b = _exact_line(padded, corners, shift, across), _exact_line(padded, corners + pitch, shift, across)
        c = _exact_line(padded, corners + 2 * pitch, shift, across)
        d = _exact_line(padded, corners + 3 * pitch, shift, across)
        words |= convert(clamp(_cubic(a, b, c, d, down), 0, 255), np.int32) << shift
    return words


@inlined
def _weights(share: Lanes) -> Sequence[Lanes]:
    """The weights that `_cubic` gives its four taps."""
    rest = splat(np.float32(1)) - share
    before, after = (share - 1) * share * rest, (share - 1) * share * share
    return before, rest - before, share - after, after


@inlined
def _weighted(taps: Sequence[Lanes], centre: Lanes, shift: int, weights: Sequence[Lanes]) -> Lanes:
    """The weighted sum of one channel's differences from the `centre`."""
    level = centre >> shift & 255
    a, b = convert((taps[0] >> shift & 255) - level, np.float32), convert((taps[1] >> shift & 255) - level, np.float32)
    c, d = convert((taps[2] >> shift & 255) - level, np.float32), convert((taps[3] >> shift & 255) - level, np.float32)
    return (a * weights[0] + b * weights[1]) + (c * weights[2] + d * weights[3])


@inlined
def _level(centre: Lanes, spread: Lanes, shift: int, change: Lanes) -> tuple[Lanes, Lanes]:
    """One channel's bits of the result, and a number that is not zero where rounding may have changed them."""
    whole = convert(change, np.int32)
    whole = where(change < convert(whole, np.float32), whole - 1, whole)
    fraction, error = change - convert(whole, np.float32), convert(spread >> shift & 255, np.float32) * _ERROR
    is_sure = (fraction >= error) & (fraction + error < 1)
    return clamp((centre >> shift & 255) + whole, 0, 255) << shift, where(is_sure, splat(0), 1)


@inlined
def _add_line(sums: _Sums, taps: Sequence[Lanes], centre: Lanes, weights: Sequence[Lanes], weight: Lanes) -> _Sums:
    (red, green, blue, spread), zero = sums, np.int64(0)
    beside = where(splat(np.float32(0)) < weights[2], taps[0] ^ centre | taps[2] ^ centre | taps[3] ^ centre, 0)
    return (
        red + _weighted(taps, centre, zero, weights) * weight,
        green + _weighted(taps, centre, zero + 8, weights) * weight,
        blue + _weighted(taps, centre, zero + 16, weights) * weight,
        spread | taps[1] ^ centre | beside,
    )


@inlined
def _quick_bicubic(padded: np.ndarray, corners: np.ndarray, at: int, across: Lanes, down: Lanes) -> tuple[Lanes, Lanes]:
    """As `_exact_bicubic`, in half the time, with floats. The second result is not zero where the two may differ."""
    horizontal, vertical, zero, nothing = _weights(across), _weights(down), np.int64(0), splat(np.float32(0))
    taps = gather_four_words(padded, load(corners, at + LANES))
    centre = taps[1]
    sums = _add_line((nothing, nothing, nothing, splat(0)), taps, centre, horizontal, vertical[1])
    if not all_zero(down):  # As it is for a shear or a shift along x.
        sums = _add_line(sums, gather_four_words(padded, load(corners, at)), centre, horizontal, vertical[0])
        sums = _add_line(
            sums, gather_four_words(padded, load(corners, at + 2 * LANES)), centre, horizontal, vertical[2]
        )
        sums = _add_line(
            sums, gather_four_words(padded, load(corners, at + 3 * LANES)), centre, horizontal, vertical[3]
        )
    red, green = _level(centre, sums[3], zero, sums[0]), _level(centre, sums[3], zero + 8, sums[1])
    blue = _level(centre, sums[3], zero + 16, sums[2])
    return red[0] | green[0] | blue[0], red[1] | green[1] | blue[1]


@subroutine
def _with_border(source: np.ndarray, width: int, height: int) -> np.ndarray:
    """The pixels as one word each, with those at the edges repeated, so that a cubic's taps are always neighbours."""
    pitch = width + 2 * _BORDER
    words = np.empty(pitch * (height + 2 * _BORDER) + LANES, np.int32)
    for row in range(height + 2 * _BORDER if width else 0):
        line, start = min(max(row - _BORDER, 0), height - 1) * width, row * pitch + _BORDER
        for at in range(0, width, LANES):
            store(words, start + at, load_pixels(source, 3 * (line + at), len(source) // 3 - line - at))
        for step in range(1, _BORDER + 1):
            words[start - step], words[start + width - 1 + step] = words[start], words[start + width - 1]
    return words


@inlined
def _positions(operation: OperationRecord, before: PassRecord, first: int, row: int) -> tuple[Lanes, Lanes, Lanes]:
    """Where 16 pixels of a row lie in the source, and whether that is inside it."""
    a, b, c, d, e, f = inverse_of(operation)
    centres = _centres(first)
    x, y = centres * a + b * (row + 0.5) + c, centres * d + e * (row + 0.5) + f
    if operation.kind == PERSPECTIVE:
        depth = centres * operation.terms[0] + operation.terms[1] * (row + 0.5) + operation.terms[2]
        x, y = x / depth, y / depth
    return x, y, (x >= 0.0) & (x < before.width) & (y >= 0.0) & (y < before.height)


@pass_kernel
def bicubic(
    operation: OperationRecord, this: PassRecord, before: PassRecord, source: np.ndarray, target: np.ndarray
) -> bool:
    left, top, right, bottom = before.left, before.top, before.right, before.bottom
    count, pitch, colour = this.right - this.left, right - left + 2 * _BORDER, splat(operation.fill)
    padded, room = _with_border(source, right - left, bottom - top), count + LANES - 1 & -LANES
    memory = aligned_ints(9 * room)
    shows, corners, shares = memory[:room], memory[room : 5 * room], memory[5 * room :].view(np.float64)
    for row in range(this.top, this.bottom):
        for at in range(0, count, LANES):
            x, y, inside = _positions(operation, before, this.left + at, row)
            (x, across), (y, down) = _split(x, before.width), _split(y, before.height)
            corner = _clamp_to_window(y, top - 1, bottom) * pitch + _clamp_to_window(x, left - 1, right)
            store(shows, at, where(inside, splat(right - left), 0))
            for line in range(4):
                store(corners, 4 * at + line * LANES, corner + line * pitch)
            store(shares, at, across)
            store(shares, room + at, down)
        for at in range(0, count, LANES):
            words, shown = colour, load(shows, at) >= 1
            if not all_zero(load(shows, at)):
                across, down = load(shares, at), load(shares, room + at)
                words, doubts = _quick_bicubic(
                    padded, corners, 4 * at, convert(across, np.float32), convert(down, np.float32)
                )
                if not all_zero(where(shown, doubts, 0)):
                    words = _exact_bicubic(padded, load(corners, 4 * at), pitch, across, down)
                words = where(shown, words, colour)
            put(target, (row - this.top) * count + at, words)
    return True


@pass_kernel
def bilinear(
    operation: OperationRecord, this: PassRecord, before: PassRecord, source: np.ndarray, target: np.ndarray
) -> bool:
    """Also the nearest filter, for a perspective. Two short loops over each row run faster than one long one."""
    top, bottom, count, pitch = before.top, before.bottom, this.right - this.left, 3 * (before.right - before.left)
    room, colour, is_nearest = count + LANES - 1 & -LANES, splat(operation.fill), operation.mode == 0
    uppers, lowers, shows = aligned_ints(room), aligned_ints(room), aligned_ints(room)
    shares = aligned_ints(4 * room).view(np.float64)
    for row in range(this.top, this.bottom):
        for at in range(0, count, LANES):
            x, y, inside = _positions(operation, before, this.left + at, row)
            if is_nearest:
                x, y = _centre_of(x, inside), _centre_of(y, inside)
            (columns, across), (rows, down) = _split(x, before.width), _split(y, before.height)
            offsets, across = _pairs(columns, across, before)
            store(shows, at, where(inside, splat(pitch), 0))
            store(uppers, at, _clamp_to_window(rows, top, bottom) * pitch + offsets)
            store(lowers, at, _clamp_to_window(rows + 1, top, bottom) * pitch + offsets)
            store(shares, at, across)
            store(shares, room + at, down)
        for at in range(0, count, LANES):
            words = colour
            if not all_zero(load(shows, at)):
                upper = _linear_line(source, load(uppers, at), load(shares, at))
                lower = _linear_line(source, load(lowers, at), load(shares, at))
                words = where(load(shows, at) >= 1, _pack(*_linear(upper, lower, load(shares, room + at))), colour)
            put(target, (row - this.top) * count + at, words)
    return True


@inlined
def _load_levels(lines: np.ndarray, at: int) -> Channels:
    return load(lines, at), load(lines, at + LANES), load(lines, at + 2 * LANES)


@pass_kernel
def zoom(
    operation: OperationRecord, this: PassRecord, before: PassRecord, source: np.ndarray, target: np.ndarray
) -> bool:
    """A bilinear warp that only scales and shifts. Each source row is filtered across once, and kept for the next."""
    count, pitch, colour = this.right - this.left, 3 * (before.right - before.left), splat(operation.fill)
    room, (a, _, c, _, e, f) = count + LANES - 1 & -LANES, inverse_of(operation)
    offsets, shows, shares = aligned_ints(room), aligned_ints(room), aligned_ints(2 * room).view(np.float64)
    lines, held = aligned_ints(12 * room).view(np.float64), np.empty(2, np.int64)
    held[0] = held[1] = -1
    first, stop = room, 0
    for at in range(0, room, LANES):
        x = _centres(this.left + at) * a + c
        pairs, across = _pairs(*_split(x, before.width), before)
        store(offsets, at, pairs)
        store(shares, at, across)
        store(shows, at, where((x >= 0.0) & (x < before.width), splat(1), 0))
        if not all_zero(load(shows, at)):
            first, stop = min(first, at), at + LANES
    for row in range(this.top, this.bottom):
        y, start = e * (row + 0.5) + f, (row - this.top) * count
        is_shown, down, upper, lower = pitch > 0 and 0 <= y < before.height, 0.0, 0, 0
        if is_shown:
            above = int(np.floor(y - 0.5))
            down, upper, lower = y - 0.5 - above, 3 * room * (above & 1), 3 * room * (above + 1 & 1)
            for number in range(above, above + 2):
                line, slot = min(max(number, before.top), before.bottom - 1) - before.top, number & 1
                pixels = source[line * pitch :]
                for at in range(first, stop if held[slot] != line else first, LANES):
                    found = _linear_line(pixels, load(offsets, at), load(shares, at))
                    for channel in range(3):
                        store(lines, 3 * (room * slot + at) + channel * LANES, found[channel])
                held[slot] = line
        for at in range(0, count, LANES):
            words = colour
            if is_shown and first <= at < stop:
                found = _linear(_load_levels(lines, upper + 3 * at), _load_levels(lines, lower + 3 * at), splat(down))
                words = where(load(shows, at) >= 1, _pack(*found), colour)
            put(target, start + at, words)
    return True

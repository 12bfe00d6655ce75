"""From coefficients to samples, 16 blocks at a time: libjpeg's accurate integer inverse DCT, with a block to a lane."""

from typing import Any

import numpy as np

from shardforge.imaging.jit import inlined, leaf
from shardforge.imaging.jpeg.huffman import POSITIONS
from shardforge.imaging.lanes import LANES, all_zero, clamp_to_byte, load, splat, store, store_word_pairs

CONSTANT_BITS, KEPT_BITS = 13, 2
# libjpeg's SIMD code adds results of the first pass in 16 bits. Only damaged files come near that.
_RANGE = 1 << 14


def _zigzag() -> np.ndarray:
    """Each coefficient's place in the stream, by [row, column]."""
    rows, columns = np.indices((8, 8))
    diagonals = rows + columns
    return np.argsort(np.argsort(diagonals * 8 + np.where(diagonals % 2, rows, columns), axis=None)).reshape(8, 8)


ZIGZAG = _zigzag()


@inlined
def _transform(values: np.ndarray, at: int, step: int, bias: int) -> Any:
    """The one-dimensional transform, times 2¹³ and plus `bias`. The factors are cosine terms on that scale."""
    x0, x1, x2, x3 = load(values, at), load(values, at + step), load(values, at + 2 * step), load(values, at + 3 * step)
    at += 4 * step
    x4, x5, x6, x7 = load(values, at), load(values, at + step), load(values, at + 2 * step), load(values, at + 3 * step)

    total, difference = ((x0 + x4) << CONSTANT_BITS) + bias, ((x0 - x4) << CONSTANT_BITS) + bias
    turned = (x2 + x6) * 4433
    outer, inner = turned + x2 * 6270, turned - x6 * 15137
    even0, even1, even2, even3 = total + outer, difference + inner, difference - inner, total - outer

    shared = (x7 + x3 + x5 + x1) * 9633
    ends, middles = (x7 + x1) * -7373, (x5 + x3) * -20995
    high, low = shared - (x7 + x3) * 16069, shared - (x5 + x1) * 3196
    odd0, odd1 = x1 * 12299 + ends + low, x3 * 25172 + middles + high
    odd2, odd3 = x5 * 16819 + middles + low, x7 * 2446 + ends + high
    return (
        even0 + odd0,
        even1 + odd1,
        even2 + odd2,
        even3 + odd3,
        even3 - odd3,
        even2 - odd2,
        even1 - odd1,
        even0 - odd0,
    )


@inlined
def _four_samples(a: Any, b: Any, c: Any, d: Any) -> Any:
    shift = CONSTANT_BITS + KEPT_BITS + 3
    low = clamp_to_byte(a >> shift) | clamp_to_byte(b >> shift) << 8
    return low | clamp_to_byte(c >> shift) << 16 | clamp_to_byte(d >> shift) << 24


@leaf
def inverse_dct(
    coefficients: np.ndarray, start: int, blocks: int, steps: np.ndarray, work: np.ndarray, planes: np.ndarray, at: int
) -> bool:
    """Turn the row of blocks at flat index `start` into 8 rows of `planes` from flat index `at`, and zero it again.

    `steps` is the quantisation table, and `work` is int32 [64,16]. Return whether libjpeg gives the same.
    """
    first_shift, reached = CONSTANT_BITS - KEPT_BITS, splat(0)
    for group in range(-(-blocks // LANES)):
        for column in range(8):
            for row in range(8):
                position = ZIGZAG[row, column]
                index = start + (group * POSITIONS + position) * LANES
                store(work, (row * 8 + column) * LANES, load(coefficients, index) * steps[np.uintp(position)])
                store(coefficients, index, splat(0))
            results = _transform(work, column * LANES, 8 * LANES, np.int64(1 << (first_shift - 1)))
            for row in range(8):
                store(work, (row * 8 + column) * LANES, results[row] >> first_shift)
                reached |= (results[row] >> first_shift) + _RANGE
        for row in range(8):
            # The bias rounds, and moves samples up by 128.
            bias = np.int64(257 << (CONSTANT_BITS + KEPT_BITS + 2))
            a, b, c, d, e, f, g, h = _transform(work, row * 8 * LANES, np.int64(LANES), bias)
            index = at + row * planes.shape[2] + group * 8 * LANES
            store_word_pairs(planes, index, _four_samples(a, b, c, d), _four_samples(e, f, g, h))
    return all_zero(reached & -2 * _RANGE)

"""Reading and writing a JPEG's bit stream inside kernels.

For speed these touch up to `SLACK` bytes past the position that they are given. Callers make sure that those exist.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from shardforge.imaging.jit import address, subroutine

SLACK = 32
_WORD = ir.IntType(64)


@intrinsic
def peek(typing: Any, data: Any, bit: Any) -> Any:
    """The 56 bits from position `bit`, most significant first."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = address(context, builder, data, args[0], builder.ashr(args[1], _WORD(3)), _WORD, 8)
        word = builder.bswap(builder.load(place, align=1))
        return builder.lshr(builder.shl(word, builder.and_(args[1], _WORD(7))), _WORD(8))

    return types.int64(data, types.int64), generate


@intrinsic
def poke(typing: Any, data: Any, index: Any, bits: Any) -> Any:
    """Write 56 bits as the seven bytes from `index`, and a zero after them."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = builder.bswap(builder.shl(args[2], _WORD(8)))
        builder.store(word, address(context, builder, data, args[0], args[1], _WORD, 8), align=1)

    return types.void(data, types.int64, types.int64), generate


@intrinsic
def _copy_chunk(typing: Any, source: Any, start: Any, target: Any, at: Any) -> Any:
    """Copy `SLACK` bytes, and return how many of them come before the first 0xFF."""
    chunk = ir.VectorType(ir.IntType(8), SLACK)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = builder.load(address(context, builder, source, args[0], args[1], chunk, SLACK), align=1)
        builder.store(data, address(context, builder, target, args[2], args[3], chunk, SLACK), align=1)
        found = builder.bitcast(builder.icmp_signed("==", data, ir.Constant(chunk, [-1] * SLACK)), ir.IntType(SLACK))
        return builder.zext(builder.cttz(found, ir.IntType(1)(0)), _WORD)

    return types.int64(source, types.int64, target, types.int64), generate


@subroutine
def put(target: np.ndarray, at: int, value: int, length: int) -> int:
    """Append up to 48 bits at bit position `at`, and return the position after them."""
    used = at & 7
    kept = np.int64(target[at >> 3]) >> (8 - used)
    poke(target, at >> 3, (kept << length | value) << (56 - used - length))
    return at + length


@subroutine
def copy_bits(source: np.ndarray, start: int, stop: int, target: np.ndarray, at: int) -> int:
    """Append the bits [start, stop) at bit position `at`, and return the position after them."""
    head = -at & 7
    index = put(target, at, peek(source, start) >> (56 - head), head) >> 3
    for bit in range(start + head, stop, 56):
        poke(target, index, peek(source, bit))
        index += 7
    return at + stop - start


@subroutine
def unstuff(source: np.ndarray, start: int, stop: int, target: np.ndarray) -> tuple[int, int]:
    """Copy bytes without the zero after each 0xFF, up to `stop` or a marker. Return where it ended, and the count."""
    count = 0
    while start < stop:
        plain = min(_copy_chunk(source, start, target, count), stop - start)
        start, count = start + plain, count + plain
        if plain < SLACK and start < stop:
            if source[start + 1] != 0:
                break
            start, count = start + 2, count + 1
    return start, count


@subroutine
def stuff(source: np.ndarray, start: int, stop: int, target: np.ndarray, at: int) -> int:
    """Copy bytes to index `at`, with a zero after each 0xFF, and return the index after them."""
    while start < stop:
        plain = min(_copy_chunk(source, start, target, at), stop - start)
        start, at = start + plain, at + plain
        if plain < SLACK and start < stop:
            target[at + 1] = 0
            start, at = start + 1, at + 2
    return at

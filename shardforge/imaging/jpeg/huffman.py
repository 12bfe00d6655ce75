"""From a baseline JPEG's bit stream to coefficients, starting at any MCU.

Each look-up must wait for the one before it, so the tables decode two symbols at once wherever both fit.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from shardforge.imaging.jit import address, inlined, leaf, subroutine
from shardforge.imaging.jpeg.bits import SLACK, shift_down, word_at
from shardforge.imaging.jpeg.layout import ACROSS, COMPONENTS, DOWN, MAX_LUMA_BLOCKS, RESTART_INTERVAL, TABLES
from shardforge.imaging.lanes import LANES

# Coefficients are kept as [row of blocks, group of 16 blocks, zigzag position, block]. The positions past 63 take
# whatever two symbols may write beyond a block's end, which then needs no branch.
POSITIONS = 95
# No MCU reads more than this, whatever its bytes are.
MAX_MCU_BYTES = (MAX_LUMA_BLOCKS + 2) * 64 * 4 + SLACK
# `levels` holds each component's DC value, and then whether any run of zeros has gone past the end of its block.
LEVELS, OVERRUN = 4, 3

# A decoding table is one int64 row: entries for the short codes, the bound and offset of each code length, then an
# entry for each symbol. The last row is scratch.
_FAST_BITS = 10
_BOUNDS = 1 << _FAST_BITS
_OFFSETS = _BOUNDS + 17
_SYMBOLS = _OFFSETS + 17
TABLES_SHAPE = (7, _SYMBOLS + 256)
_SCRATCH = 6

# An entry's bytes: all the bits that it takes; those of its first symbol, that one's move along the zigzag, and its
# value; both symbols' move; and a mask for the last one's value. A lone symbol is both first and last, and has the
# length of its code in place of the first value. A position counts `_STEP`, which an address can scale for nothing.
_FIRST_BITS, _FIRST_MOVE, _FIRST_VALUE, _MOVE, _MASK = 8, 16, 24, 32, 48
_STEP, _END_OF_BLOCK = 4, 512
_LAST = 63 * _STEP


def _part(shift: int, width: int, signed: bool = False) -> Any:
    @intrinsic
    def read(typing: Any, table: Any, slot: Any) -> Any:
        """Loading a part of an entry takes one instruction, where shifting it out takes three."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            entry = address(context, builder, table, args[0], args[1], ir.IntType(width), 1)
            value = builder.load(builder.gep(entry, [ir.IntType(64)(shift // width)]))
            return (builder.sext if signed else builder.zext)(value, ir.IntType(64))

        return types.int64(table, types.int64), generate

    return read


_bits, _first_bits, _first_move = _part(0, 8), _part(_FIRST_BITS, 8), _part(_FIRST_MOVE, 8)
_first_value, _move, _mask = _part(_FIRST_VALUE, 8, signed=True), _part(_MOVE, 16), _part(_MASK, 16)


@subroutine
def coefficients_for(mcus: int, fields: np.ndarray) -> np.ndarray:
    return np.zeros((fields[DOWN] + 2, -(-mcus * fields[ACROSS] // LANES) * POSITIONS * LANES), np.int16)


@inlined
def _value(bits: int, taken: int, mask: int) -> int:
    """The signed value that ends the first `taken` of `bits`."""
    value = shift_down(bits, -taken) & mask
    return value if value > mask - value else value - mask


@inlined
def _shares_tables(fields: np.ndarray) -> bool:
    """Whether both chroma components use the same codes, as they nearly always do."""
    return fields[TABLES + 3] == fields[TABLES + 6] and fields[TABLES + 4] == fields[TABLES + 7]


@leaf
def read_tables(data: np.ndarray, fields: np.ndarray, tables: np.ndarray) -> bool:
    """Fill rows 2c and 2c + 1 from component c's DC and AC codes. Return whether they are valid."""
    for row in range(2 * min(fields[COMPONENTS], 3 - _shares_tables(fields))):
        start, table, lone = fields[TABLES + row // 2 * 3 + row % 2], tables[row], tables[_SCRATCH if row % 2 else row]
        if start + 16 > len(data):
            return False
        code = count = filled = 0
        for length in range(1, 17):
            number = np.int64(data[start + length - 1])
            if count + number > 256 or start + 16 + count + number > len(data) or code + number >= 1 << length:
                return False
            table[_OFFSETS + length] = count - code
            for index in range(count, count + number):
                run, size = np.int64(data[start + 16 + index]) >> 4, np.int64(data[start + 16 + index]) & 15
                if run and not row % 2:
                    return False
                move = _STEP * (run + 1) if size or run == 15 else _STEP + _END_OF_BLOCK
                entry = (length + size) * 257 | (move & 255) << _FIRST_MOVE | length << _FIRST_VALUE | move << _MOVE
                table[_SYMBOLS + index] = entry = entry | ((1 << size) - 1) << _MASK
                for slot in range(filled, filled + (_BOUNDS >> length)):
                    lone[np.uintp(slot)] = entry
                filled += _BOUNDS >> length
            code, count = code + number, count + number
            table[_BOUNDS + length] = code
            code <<= 1
        for slot in range(filled, _BOUNDS):
            lone[np.uintp(slot)] = 0
        for slot in range(_BOUNDS * (row % 2)):
            entry, taken = lone[np.uintp(slot)], _bits(lone, slot)
            second = slot << taken & _BOUNDS - 1
            fits = entry != 0 and 0 < _first_value(lone, second) <= _FAST_BITS - taken
            if fits and _move(lone, slot) < _END_OF_BLOCK and _mask(lone, slot) < 128:
                value = _value(slot << (64 - _FAST_BITS), taken, _mask(lone, slot))
                entry = entry & ~(255 << _FIRST_VALUE | -1 << _MASK) | (value & 255) << _FIRST_VALUE
                entry += lone[np.uintp(second)] & (255 | -1 << _MOVE)
            table[np.uintp(slot)] = entry
    return True


@inlined
def _window(stream: np.ndarray, bit: int) -> int:
    return word_at(stream, bit >> 3) << (bit & 7)


@inlined
def _look_up(table: np.ndarray, ahead: int, bits: int) -> tuple[int, int]:
    """Return the slot for `bits` and how many it takes, 0 if invalid. `ahead` is their start, and is known sooner."""
    slot = shift_down(ahead, -_FAST_BITS)
    if _bits(table, slot):
        return slot, _bits(table, slot)
    for length in range(_FAST_BITS + 1, 17):
        code = shift_down(bits, -length)
        if code < table[_BOUNDS + length]:
            slot = _SYMBOLS + code + table[_OFFSETS + length]
            return slot, _bits(table, slot)
    return slot, np.int64(0)


@leaf
def read_mcus(
    stream: np.ndarray,
    bit: int,
    size: int,
    first: int,
    count: int,
    fields: np.ndarray,
    tables: np.ndarray,
    levels: np.ndarray,
    coefficients: np.ndarray,
) -> int:
    """Read `count` MCUs, from number `first` at position `bit` of `size` unstuffed bytes, into zeroed `coefficients`.

    Return the position after them, or -1 if they are invalid. `levels` is carried along.
    """
    across, down, interval = fields[ACROSS], fields[DOWN], fields[RESTART_INTERVAL]
    block_rows, last_tables = down + fields[COMPONENTS] - 1, 2 - _shares_tables(fields)
    until_restart, ahead = -first % interval if interval else -1, _window(stream, bit)
    for mcu in range(count):
        if until_restart == 0:
            bit, until_restart = (bit + 7) & ~7, interval
            ahead = _window(stream, bit)
            levels[0] = levels[1] = levels[2] = 0
        until_restart -= 1
        for row in range(block_rows):
            component, blocks = (np.uintp(0), across) if row < down else (np.uintp(row - down + 1), 1)
            pair = 2 * min(np.int64(component), last_tables)
            dc, ac, own = tables[np.uintp(pair)], tables[np.uintp(pair + 1)], coefficients[np.uintp(row)]
            for column in range(mcu * blocks, (mcu + 1) * blocks):
                start = (column & -LANES) * POSITIONS + (column & LANES - 1)
                bits = _window(stream, bit)
                slot, taken = _look_up(dc, ahead, bits)
                if taken == 0:
                    return -1
                levels[component] += _value(bits, taken, _mask(dc, slot))
                own[np.uintp(start)] = levels[component]
                middle = position = 0
                while position < _LAST:
                    ahead, bit = bits << (taken & 63), bit + taken
                    bits = _window(stream, bit)
                    slot, taken = _look_up(ac, ahead, bits)
                    if taken == 0:
                        return -1
                    middle, position = position + _first_move(ac, slot), position + _move(ac, slot)
                    value, last_value = _first_value(ac, slot), _value(bits, taken, _mask(ac, slot))
                    own[np.uintp(start + middle * (LANES // _STEP))] = value
                    own[np.uintp(start + (position & _END_OF_BLOCK - 1) * (LANES // _STEP))] = last_value
                if middle >= _LAST:  # If the first of two symbols filled the block, the other is the next block's.
                    taken, position = _first_bits(ac, slot), middle
                ahead, bit = bits << (taken & 63), bit + taken
                levels[OVERRUN] |= position & _END_OF_BLOCK - 1 > _LAST
        if bit > 8 * size:
            return -1
    return bit

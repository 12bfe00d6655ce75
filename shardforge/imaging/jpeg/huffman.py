"""From a baseline JPEG's bit stream to coefficients, starting at any MCU.

Each look-up must wait for the one before it, so the tables decode two symbols at once wherever both fit.
"""

import numpy as np

from shardforge.imaging.jit import inlined, leaf, subroutine
from shardforge.imaging.jpeg.bits import SLACK, part_of, select, shift_down, word_at
from shardforge.imaging.jpeg.layout import ACROSS, COMPONENTS, DOWN, MAX_LUMA_BLOCKS, RESTART_INTERVAL, TABLES
from shardforge.imaging.lanes import LANES

# Coefficients are kept as [row of blocks, group of 16 blocks, zigzag position, block]. The positions past 63 take
# whatever two symbols may write beyond a block's end, which then needs no branch.
POSITIONS = 95
# No MCU reads more than this, whatever its bytes are.
MAX_MCU_BYTES = (MAX_LUMA_BLOCKS + 2) * 64 * 4 + SLACK
# `levels` holds each component's DC value, and then whether any run of zeros has gone past the end of its block.
LEVELS, OVERRUN = 4, 3

# A decoding table is a stretch of int64: entries for the short codes, the bound and offset of each code length, then an
# entry for each symbol. The last table is scratch.
_FAST_BITS = 10
_BOUNDS = 1 << _FAST_BITS
_OFFSETS = _BOUNDS + 17
_SYMBOLS = _OFFSETS + 17
_TABLE = _SYMBOLS + 256
_SCRATCH, TABLES_LENGTH = 6, 7 * _TABLE

# An entry's bytes: all the bits that it takes; those of its first symbol, that one's move along the zigzag, and its
# value; both symbols' move; and a mask for the last one's value. A lone symbol is both first and last, and has the
# length of its code in place of the first value. A position counts `_STEP`, which an address can scale for nothing.
_FIRST_BITS, _FIRST_MOVE, _FIRST_VALUE, _MOVE, _MASK = 8, 16, 24, 32, 48
_STEP, _END_OF_BLOCK = 4, 512
_LAST = 63 * _STEP

_bits, _first_bits, _first_move = part_of(0, 8), part_of(_FIRST_BITS, 8), part_of(_FIRST_MOVE, 8)
_first_value, _move, _mask = part_of(_FIRST_VALUE, 8, signed=True), part_of(_MOVE, 16), part_of(_MASK, 16)


@inlined
def _blocks_per_mcu(fields: np.ndarray) -> int:
    return fields[ACROSS] * fields[DOWN] + fields[COMPONENTS] - 1


@subroutine
def room_for(mcus: int, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a plan, with each block's DC table, place and component in the stream's order, and zeroed coefficients.

    Working these out between blocks would add to the wait after each block's mispredicted end.
    """
    across, down, at = fields[ACROSS], fields[DOWN], 0
    pitch, last_tables = -(-mcus * across // LANES) * POSITIONS * LANES, 2 - _shares_tables(fields)
    plan = np.zeros(3 * mcus * _blocks_per_mcu(fields) + 1, np.int64)
    for mcu in range(mcus):
        for row in range(down + fields[COMPONENTS] - 1):
            component, blocks = (0, across) if row < down else (row - down + 1, 1)
            for column in range(mcu * blocks, (mcu + 1) * blocks):
                plan[at], plan[at + 2] = 2 * min(component, last_tables) * _TABLE, component
                plan[at + 1] = row * pitch + (column & -LANES) * POSITIONS + (column & LANES - 1)
                at += 3
    return plan, np.zeros((down + 2) * pitch, np.int16)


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
    """Fill tables 2c and 2c + 1 from component c's DC and AC codes. Return whether they are valid."""
    for row in range(2 * min(fields[COMPONENTS], 3 - _shares_tables(fields))):
        start, table = fields[TABLES + row // 2 * 3 + row % 2], tables[row * _TABLE :]
        lone = tables[_SCRATCH * _TABLE :] if row % 2 else table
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
def _look_up(table: np.ndarray, at: int, ahead: int, bits: int) -> tuple[int, int]:
    """Return the slot for `bits` and how many it takes, 0 if invalid. `ahead` is their start, and is known sooner."""
    slot = at + shift_down(ahead, -_FAST_BITS)
    if _bits(table, slot):
        return slot, _bits(table, slot)
    for length in range(_FAST_BITS + 1, 17):
        code = shift_down(bits, -length)
        if code < table[np.uintp(at + _BOUNDS + length)]:
            slot = at + _SYMBOLS + code + table[np.uintp(at + _OFFSETS + length)]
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
    plan: np.ndarray,
    coefficients: np.ndarray,
) -> int:
    """Read `count` MCUs, from number `first` at position `bit` of `size` unstuffed bytes, into zeroed `coefficients`.

    Return the position after them, or -1 if they are invalid. `levels` is carried along.
    """
    interval, per_mcu, seen, dc_at = fields[RESTART_INTERVAL], _blocks_per_mcu(fields), 0, plan[0]
    restart, ahead = -first % interval * per_mcu if interval else -1, _window(stream, bit)
    for block in range(count * per_mcu):
        if block == restart:
            bit, restart = (bit + 7) & ~7, restart + interval * per_mcu
            ahead = _window(stream, bit)
            levels[0] = levels[1] = levels[2] = 0
        bits, start, component = _window(stream, bit), plan[np.uintp(3 * block + 1)], plan[np.uintp(3 * block + 2)]
        slot, taken = _look_up(tables, dc_at, ahead, bits)
        ac, dc_at = tables[np.uintp(dc_at + _TABLE) :], plan[np.uintp(3 * block + 3)]
        if taken == 0:
            return -1
        levels[np.uintp(component)] += _value(bits, taken, _mask(tables, slot))
        coefficients[np.uintp(start)] = levels[np.uintp(component)]
        middle = position = 0
        while position < _LAST:
            ahead, bit = bits << (taken & 63), bit + taken
            bits = _window(stream, bit)
            slot, taken = _look_up(ac, np.int64(0), ahead, bits)
            if taken == 0:
                return -1
            middle, position = position + _first_move(ac, slot), position + _move(ac, slot)
            value, last_value = _first_value(ac, slot), _value(bits, taken, _mask(ac, slot))
            coefficients[np.uintp(start + middle * (LANES // _STEP))] = value
            coefficients[np.uintp(start + (position & _END_OF_BLOCK - 1) * (LANES // _STEP))] = last_value
        # If the first of two symbols filled the block, the other is the next block's.
        taken = select(middle >= _LAST, _first_bits(ac, slot), taken)
        position = select(middle >= _LAST, middle, position)
        ahead, bit, seen = bits << (taken & 63), bit + taken, seen | position
        if bit > 8 * size:
            return -1
    levels[OVERRUN] |= seen & (_LAST + _STEP)
    return bit

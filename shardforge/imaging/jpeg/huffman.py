"""From a baseline JPEG's bit stream to coefficients, starting at any MCU.

Each look-up must wait for the one before it, so the tables decode two symbols at once wherever both fit.
"""

import numpy as np

from shardforge.imaging.jit import inlined, leaf, subroutine
from shardforge.imaging.jpeg.bits import SLACK, shift_down, word_at
from shardforge.imaging.jpeg.layout import ACROSS, COMPONENTS, DOWN, MAX_LUMA_BLOCKS, RESTART_INTERVAL, TABLES
from shardforge.imaging.lanes import LANES

# Coefficients are kept as [row of blocks, group of 16 blocks, zigzag position, block]. A 65th position takes the
# writes of end-of-block symbols, which then need no branch.
POSITIONS = 65
# No MCU reads more than this, whatever its bytes are.
MAX_MCU_BYTES = (MAX_LUMA_BLOCKS + 2) * 64 * 4 + SLACK

# A decoding table is one int64 row: entries for the short codes, the bound and offset of each code length, then an
# entry for each symbol. The last row is scratch.
_FAST_BITS = 10
_BOUNDS = 1 << _FAST_BITS
_OFFSETS = _BOUNDS + 17
_SYMBOLS = _OFFSETS + 17
TABLES_SHAPE = (7, _SYMBOLS + 256)
_SCRATCH = 6

# An entry's low byte counts all the bits that it takes. Above that are the bits that its first symbol takes, how far
# each symbol moves the zigzag position, a mask for the last symbol's value, and the first symbol's value. A lone symbol
# is both first and last, and has the length of its code in place of that value.
_FIRST_BITS, _FIRST_MOVE, _LAST_MOVE, _LAST_MASK, _FIRST_VALUE = 8, 16, 24, 32, 48
_END_OF_BLOCK = 128
# `levels` holds each component's DC value, and then whether any run of zeros has gone past the end of its block.
LEVELS, OVERRUN = 4, 3


@subroutine
def coefficients_for(mcus: int, fields: np.ndarray) -> np.ndarray:
    return np.zeros((fields[DOWN] + 2, -(-mcus * fields[ACROSS] // LANES) * POSITIONS * LANES), np.int16)


@inlined
def _last_value(bits: int, entry: int) -> int:
    mask = entry >> _LAST_MASK & 0xFFFF
    value = shift_down(bits, -entry) & mask
    return value - (mask & (2 * value - mask) >> 63)


@inlined
def _shares_tables(fields: np.ndarray) -> bool:
    """Whether both chroma components use the same codes, as they nearly always do."""
    return fields[TABLES + 3] == fields[TABLES + 6] and fields[TABLES + 4] == fields[TABLES + 7]


@leaf
def read_tables(data: np.ndarray, fields: np.ndarray, tables: np.ndarray) -> bool:
    """Fill rows 2c and 2c + 1 from component c's DC and AC codes. Return whether they are valid."""
    for row in range(2 * min(fields[COMPONENTS], 3 - _shares_tables(fields))):
        start, lone = fields[TABLES + row // 2 * 3 + row % 2], np.uintp(_SCRATCH if row % 2 else row)
        if start + 16 > len(data):
            return False
        code = count = filled = 0
        for length in range(1, 17):
            number = np.int64(data[start + length - 1])
            if count + number > 256 or start + 16 + count + number > len(data) or code + number >= 1 << length:
                return False
            tables[row, _OFFSETS + length] = count - code
            for index in range(count, count + number):
                run, size = np.int64(data[start + 16 + index]) >> 4, np.int64(data[start + 16 + index]) & 15
                if run and not row % 2:
                    return False
                entry = (length + size) * 257 | (run + 1 if size or run == 15 else _END_OF_BLOCK) << _FIRST_MOVE
                tables[row, _SYMBOLS + index] = entry = entry | ((1 << size) - 1) << _LAST_MASK | length << _FIRST_VALUE
                for slot in range(filled, filled + (_BOUNDS >> length)):
                    tables[lone, np.uintp(slot)] = entry
                filled += _BOUNDS >> length
            code, count = code + number, count + number
            tables[row, _BOUNDS + length] = code
            code <<= 1
        for slot in range(filled, _BOUNDS):
            tables[lone, np.uintp(slot)] = 0
        for slot in range(_BOUNDS * (row % 2)):
            entry = tables[lone, np.uintp(slot)]
            taken = entry & 255
            second = tables[lone, np.uintp(slot << taken & _BOUNDS - 1)]
            if entry and second and taken + (second >> _FIRST_VALUE) <= _FAST_BITS:
                move, value = entry >> _FIRST_MOVE & 255, _last_value(slot << (64 - _FAST_BITS), entry)
                if move != _END_OF_BLOCK:
                    entry = taken * 257 + (second & 255) | move << _FIRST_MOVE | value << _FIRST_VALUE
                    entry |= (second >> _FIRST_MOVE & 255) << _LAST_MOVE | second & 0xFFFF << _LAST_MASK
            tables[np.uintp(row), np.uintp(slot)] = entry
    return True


@inlined
def _look_up(stream: np.ndarray, tables: np.ndarray, row: int, bits: int, spare: int, at: int) -> tuple[int, ...]:
    """Return the entry for `bits` (0 if invalid), then those refilled, their number and the next byte's index."""
    entry = tables[np.uintp(row), np.uintp(shift_down(bits, -_FAST_BITS))]
    # At least 25 bits were left, so the look-up need not wait for the refill.
    bits |= shift_down(word_at(stream, at), spare)
    if entry == 0:
        for length in range(_FAST_BITS + 1, 17):
            code = shift_down(bits, -length)
            if code < tables[np.uintp(row), _BOUNDS + length]:
                entry = tables[np.uintp(row), np.uintp(_SYMBOLS + code + tables[np.uintp(row), _OFFSETS + length])]
                break
    return entry, bits, spare | 56, at + 7 - (spare >> 3)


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
    across, luma_blocks, interval = fields[ACROSS], fields[ACROSS] * fields[DOWN], fields[RESTART_INTERVAL]
    blocks, last_tables = luma_blocks + fields[COMPONENTS] - 1, 2 - _shares_tables(fields)
    until_restart = -first % interval if interval else -1
    bits, spare, at = word_at(stream, bit >> 3) << (bit & 7), 56 - (bit & 7), (bit >> 3) + 7
    for mcu in range(count):
        if until_restart == 0:
            bits, spare, until_restart = bits << (spare & 7), spare & ~7, interval
            levels[0] = levels[1] = levels[2] = 0
        until_restart -= 1
        next_row = offset = 0
        for block in range(blocks):
            component, row = max(block - luma_blocks + 1, 0), np.uintp(next_row)
            column, table = mcu if component else mcu * across + offset, 2 * min(component, last_tables)
            start = (column & -LANES) * POSITIONS + (column & LANES - 1)
            next_row, offset = (next_row + 1, 0) if component or offset == across - 1 else (next_row, offset + 1)

            entry, bits, spare, at = _look_up(stream, tables, table, bits, spare, at)
            levels[np.uintp(component)] += _last_value(bits, entry)
            coefficients[row, np.uintp(start)] = levels[np.uintp(component)]
            middle = position = 0
            while position < 63:
                if entry == 0:
                    return -1
                bits, spare = bits << (entry & 63), spare - (entry & 255)
                entry, bits, spare, at = _look_up(stream, tables, table + 1, bits, spare, at)
                middle = position + (entry >> _FIRST_MOVE & 255)
                position = middle + (entry >> _LAST_MOVE & 255)
                coefficients[row, np.uintp(start + min(middle, 64) * LANES)] = entry >> _FIRST_VALUE
                coefficients[row, np.uintp(start + min(position, 64) * LANES)] = _last_value(bits, entry)
            # If the first of two symbols filled the block, the other was none: those bits are the next block's.
            taken = (entry >> _FIRST_BITS if middle >= 63 else entry) & 63
            bits, spare = bits << taken, spare - taken
            levels[OVERRUN] |= (middle if middle >= 63 else position) >> 6 == 1
        if 8 * at - spare > 8 * size:
            return -1
    return 8 * at - spare

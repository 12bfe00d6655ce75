"""From a baseline JPEG's bit stream to coefficients, starting at any MCU."""

import numpy as np

from shardforge.imaging.jit import inlined, subroutine
from shardforge.imaging.jpeg.bits import SLACK, shift_down, word_at
from shardforge.imaging.jpeg.layout import ACROSS, COMPONENTS, DOWN, MAX_LUMA_BLOCKS, RESTART_INTERVAL, TABLES
from shardforge.imaging.lanes import LANES

# Coefficients are kept as [row of blocks, group of 16 blocks, zigzag position, block]. A 65th position takes the
# writes of end-of-block symbols, which then need no branch.
POSITIONS = 65
# No MCU reads more than this, whatever its bytes are.
MAX_MCU_BYTES = (MAX_LUMA_BLOCKS + 2) * 64 * 4 + SLACK

# A decoding table is one row: entries for the short codes, the bound and offset of each code length, then the symbols.
_FAST_BITS = 10
_BOUNDS = 1 << _FAST_BITS
_OFFSETS = _BOUNDS + 17
_SYMBOLS = _OFFSETS + 17
TABLES_SHAPE = (6, _SYMBOLS + 256)


@subroutine
def read_tables(data: np.ndarray, fields: np.ndarray, tables: np.ndarray) -> bool:
    """Fill rows 2c and 2c + 1 from component c's DC and AC codes. Return whether they are valid.

    An entry packs the bits that a symbol takes with its value, how far it moves the zigzag position, and a mask for
    the value.
    """
    for row in range(2 * fields[COMPONENTS]):
        start = fields[TABLES + row // 2 * 3 + row % 2]
        if start + 16 > len(data):
            return False
        code = count = filled = 0
        for length in range(1, 17):
            number = np.int64(data[start + length - 1])
            if count + number > 256 or start + 16 + count + number > len(data) or code + number > 1 << length:
                return False
            tables[row, _OFFSETS + length] = count - code
            for index in range(count, count + number):
                run, size = divmod(np.int64(data[start + 16 + index]), 16)
                entry = length + size | (run + 1 if size or run == 15 else 64) << 8 | ((1 << size) - 1) << 16
                tables[row, _SYMBOLS + index] = entry
                for slot in range(np.uintp(filled), np.uintp(filled + (_BOUNDS >> length))):
                    tables[row, slot] = entry
                filled += _BOUNDS >> length
            code, count = code + number, count + number
            tables[row, _BOUNDS + length] = code
            code <<= 1
        for index in range(filled, _BOUNDS):
            tables[row, index] = 0
    return True


@inlined
def _symbol(
    stream: np.ndarray, tables: np.ndarray, row: int, bits: int, spare: int, at: int
) -> tuple[int, int, int, int, int]:
    """Read a symbol. Return its entry (0 if invalid) and value, then `bits`, their number and the next byte's index."""
    entry = np.int64(tables[np.uintp(row), np.uintp(shift_down(bits, -_FAST_BITS))])
    # At least 25 bits were left, so the look-up need not wait for this refill.
    bits, at, spare = bits | shift_down(word_at(stream, at), spare), at + ((63 - spare) >> 3), spare | 56
    if entry == 0:
        for length in range(_FAST_BITS + 1, 17):
            code = shift_down(bits, -length)
            if code < tables[np.uintp(row), _BOUNDS + length]:
                entry = tables[np.uintp(row), np.uintp(_SYMBOLS + code + tables[np.uintp(row), _OFFSETS + length])]
                break
    mask = entry >> 16
    value = shift_down(bits, -entry) & mask
    return entry, value - (mask & (2 * value - mask) >> 63), bits << (entry & 63), spare - (entry & 63), at


@subroutine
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

    Return the position after them, or -1 if they are invalid. `levels` carries each component's DC value along.
    """
    across, luma_blocks, interval = fields[ACROSS], fields[ACROSS] * fields[DOWN], fields[RESTART_INTERVAL]
    blocks, row_length = luma_blocks + fields[COMPONENTS] - 1, coefficients.shape[1]
    flat = coefficients.reshape(-1)
    until_restart = -first % interval if interval else -1
    bits, spare, at = word_at(stream, bit >> 3) << (bit & 7), 56 - (bit & 7), (bit >> 3) + 7
    for mcu in range(count):
        if until_restart == 0:
            bits, spare, until_restart = bits << (spare & 7), spare & ~7, interval
            levels[0] = levels[1] = levels[2] = 0
        until_restart -= 1
        row = offset = 0
        for block in range(blocks):
            component = max(block - luma_blocks + 1, 0)
            column = mcu if component else mcu * across + offset
            start = row * row_length + column // LANES * (POSITIONS * LANES) + column % LANES
            row, offset = (row + 1, 0) if component or offset == across - 1 else (row, offset + 1)

            entry, value, bits, spare, at = _symbol(stream, tables, 2 * component, bits, spare, at)
            levels[np.uintp(component)] = flat[np.uintp(start)] = levels[np.uintp(component)] + value
            position = 0
            while position < 63:
                if entry == 0:
                    return -1
                entry, value, bits, spare, at = _symbol(stream, tables, 2 * component + 1, bits, spare, at)
                position += entry >> 8 & 255
                flat[np.uintp(start + min(position, 64) * LANES)] = value
        if 8 * at - spare > 8 * size:
            return -1
    return 8 * at - spare

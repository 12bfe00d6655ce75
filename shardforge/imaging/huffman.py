"""Walking a baseline JPEG's Huffman stream one MCU (minimum coded unit) at a time, without decoding pixels."""

from typing import Any

import numpy as np

from shardforge.imaging.bits import SLACK, copy_bits, peek, put
from shardforge.imaging.jit import subroutine

# Every stored JPEG codes DC differences with the JPEG standard's luminance table. A file's own table may lack a code
# for the large differences that appear where rows are joined.
DC_TABLE = bytes([0, 1, 5, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, *range(12)])
_DC_LENGTHS = np.array([2, 3, 3, 3, 3, 3, 4, 5, 6, 7, 8, 9])
_DC_CODES = np.array([0, 2, 3, 4, 5, 6, 14, 30, 62, 126, 254, 510])
DC_BIAS = 1024

MAX_BLOCKS = 10
# No MCU reads or writes more than this, whatever its bytes are.
MAX_MCU_BYTES = MAX_BLOCKS * 64 * 4 + SLACK

# A decoding table is one row: entries for the short codes, the bound and offset of each code length, then the symbols.
_FAST_BITS = 9
_BOUNDS = 1 << _FAST_BITS
_OFFSETS = _BOUNDS + 17
_SYMBOLS = _OFFSETS + 17
TABLE_SIZE = _SYMBOLS + 256


@subroutine
def _entry(length: int, symbol: int, is_ac: bool) -> int:
    """Pack the bits that a symbol takes with either its DC size or the number of coefficients that it covers."""
    size, run = symbol & 15, symbol >> 4
    if not is_ac:
        return length + size | symbol << 8
    return length + size | (run + 1 if size or run == 15 else 128) << 8


@subroutine
def read_table(data: np.ndarray, start: int, is_ac: bool, table: np.ndarray) -> bool:
    """Fill `table` from the code counts and symbols at `start`. Return whether they are valid."""
    if start < 0 or start + 16 > len(data):
        return False
    code = count = filled = 0
    for length in range(1, 17):
        number = np.int64(data[start + length - 1])
        if count + number > 256 or start + 16 + count + number > len(data) or code + number > 1 << length:
            return False
        table[_OFFSETS + length] = count - code
        for index in range(count, count + number):
            symbol = np.int64(data[start + 16 + index])
            table[_SYMBOLS + index] = entry = _entry(length, symbol, is_ac)
            for _ in range(_BOUNDS >> length):
                table[filled] = entry
                filled += 1
        code, count = code + number, count + number
        table[_BOUNDS + length] = code
        code <<= 1
    for index in range(filled, _BOUNDS):
        table[index] = 0
    return True


@subroutine
def _look_up(tables: np.ndarray, row: int, bits: int) -> int:
    """The entry for the code at the top of 56 bits, or 0 if there is no such code."""
    entry = tables[np.uintp(row), np.uintp(bits >> (56 - _FAST_BITS))]
    if entry:
        return entry
    for length in range(_FAST_BITS + 1, 17):
        code = bits >> (56 - length)
        if code < tables[row, _BOUNDS + length]:
            return tables[row, _SYMBOLS + code + tables[row, _OFFSETS + length]]
    return 0


@subroutine
def copy_mcu(
    source: np.ndarray, bit: int, target: np.ndarray, at: int, tables: np.ndarray, blocks: Any, levels: np.ndarray
) -> tuple[int, int]:
    """Copy one MCU from bit position `bit` to `at`. Return the positions after it, with -1 first if it is invalid.

    `blocks` counts each component's blocks; rows 2c and 2c + 1 of `tables` are component c's DC and AC tables.
    `levels[0]` holds each component's last DC value in the source and `levels[1]` in the target. Both are updated.
    """
    for component in range(3):
        for _ in range(blocks[component]):
            bits = peek(source, bit)
            entry = _look_up(tables, 2 * component, bits)
            length, size = entry & 255, entry >> 8
            if entry == 0 or size > 11:
                return -1, at
            difference = bits >> (56 - length) & ((1 << size) - 1)
            if 2 * difference < 1 << size:
                difference -= (1 << size) - 1
            level = levels[0, component] + difference
            difference = level - levels[1, component]
            if not -DC_BIAS <= level < DC_BIAS or abs(difference) >= 2 * DC_BIAS:
                return -1, at
            levels[0, component] = levels[1, component] = level
            size = 0
            while abs(difference) >> size:
                size += 1
            extra = (difference - 1 if difference < 0 else difference) & ((1 << size) - 1)
            at = put(target, at, _DC_CODES[size] << size | extra, _DC_LENGTHS[size] + size)

            bit = start = bit + length
            coefficient = 1
            while coefficient < 64:
                entry = _look_up(tables, 2 * component + 1, peek(source, bit))
                if entry == 0:
                    return -1, at
                bit += entry & 255
                coefficient += entry >> 8
            at = copy_bits(source, start, bit, target, at)
    return bit, at

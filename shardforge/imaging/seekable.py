"""Seekable JPEG: an ordinary baseline JPEG followed by a table of places where decoding can start.

To decode a region, the stretches of the bit stream that cover it are joined into a smaller JPEG. Restart markers would
make the joining simpler, but libjpeg-turbo then leaves its fast Huffman decoder. docs/format.md gives the layout.
"""

import math
from typing import Any

import numpy as np
from numba import types

from shardforge.errors import ImageError
from shardforge.imaging import jpeg_segments as jpeg
from shardforge.imaging.bits import SLACK, copy_bits, put, stuff, unstuff
from shardforge.imaging.huffman import DC_BIAS, DC_TABLE, MAX_BLOCKS, MAX_MCU_BYTES, TABLE_SIZE, copy_mcu, read_table
from shardforge.imaging.jit import array_of, kernel, subroutine

MAGIC = b"SFSEEK01"

# The footer is these int32 fields, then MAGIC. _BLOCKS has three entries, and _TABLES a DC and an AC offset for each.
_WIDTH, _HEIGHT, _MCU_WIDTH, _MCU_HEIGHT, _STRIDE, _SIZE_AT, _SCAN_AT, _POINTS_AT, _BLOCKS = range(9)
_TABLES = _BLOCKS + 3
_FIELDS = _TABLES + 6
_FOOTER_BYTES = 4 * _FIELDS + len(MAGIC)

# A seek point is 64 bits: a bit position in the scan, then the three DC values that decoding carries to there.
_POINT_BYTES, _POSITION_BITS, _LEVEL_BITS = 8, 28, 12
_TABLE_SHARE = 0.06
_MAX_STRIDE_PIXELS = 64
# Upsampled chroma depends on its neighbours, and libjpeg treats images narrower than five pixels differently.
_CHROMA_MARGIN = 4


def make_seekable(data: bytes) -> bytes | None:
    """Return a seekable JPEG with the same coefficients, or None unless `data` is a whole one-scan baseline JPEG."""
    try:
        header, source, stored, restart_interval = _rewrite_header(data)
    except (LookupError, ValueError):
        return None
    padded = np.frombuffer(data + bytes(SLACK), np.uint8)
    scan, points = _transcode.call(padded, source, restart_interval)
    if not len(points):
        return None
    stored[_POINTS_AT] = len(header) + len(scan) + len(jpeg.END)
    return b"".join([header, scan, jpeg.END, points, stored.astype("<i4").data, MAGIC])


def splice(data: Any, left: int, top: int, right: int, bottom: int) -> tuple[np.ndarray, int, int]:
    """Return a JPEG that holds at least this region of a seekable one, and the position of its first pixel."""
    region, x, y = _splice.call(np.frombuffer(data, np.uint8), left, top, right, bottom)
    if x < 0:
        raise ImageError("the JPEG's seek table does not fit its data")
    return region, x, y


def _rewrite_header(data: bytes) -> tuple[bytes, np.ndarray, np.ndarray, int]:
    """Return the header to store, the footer fields that describe `data` and the stored file, and the restarts."""
    header = bytearray(jpeg.START)
    table_places: dict[int, int] = {}
    frame, restart_interval, size_at = b"", 0, 0
    *leading, scan = (each for each in jpeg.segments(data) if not each.is_metadata)
    for marker, payload, start, _ in leading:
        if marker == jpeg.HUFFMAN:
            at = 0
            while at < len(payload):
                table_places[payload[at]] = start + at + 1
                at += 17 + sum(payload[at + 1 : at + 17])
        elif marker == jpeg.RESTARTS:
            restart_interval = int.from_bytes(payload[:2])
        elif marker == jpeg.SCAN:
            raise ValueError("several scans")
        else:
            if marker in (jpeg.BASELINE, jpeg.EXTENDED):
                frame, size_at = payload, len(header) + 5
            header += jpeg.pack(marker, payload)

    count = frame[5]
    identifiers = frame[6::3]
    if scan.marker != jpeg.SCAN or frame[0] != 8 or count not in (1, 3) or scan.payload[1:-3:2] != identifiers:
        raise ValueError("not one interleaved 8-bit scan of grey or three components")
    sampling = [divmod(factors, 16) for factors in frame[7::3]] if count == 3 else [(1, 1)]
    width, height = int.from_bytes(frame[3:5]), int.from_bytes(frame[1:3])
    mcu_width, mcu_height = (8 * max(factors) for factors in zip(*sampling))
    if 0 in (width, height, mcu_width, mcu_height) or scan.stop - scan.start >= 1 << (_POSITION_BITS - 3):
        raise ValueError("empty or too large")
    mcus = math.ceil(width / mcu_width) * math.ceil(height / mcu_height)
    stride = math.ceil(_POINT_BYTES * mcus / (_TABLE_SHARE * (scan.stop - scan.start + 1)))

    source = np.zeros(_FIELDS, np.int64)
    source[:_SIZE_AT] = width, height, mcu_width, mcu_height, max(min(stride, _MAX_STRIDE_PIXELS // mcu_width), 1)
    source[_BLOCKS : _BLOCKS + count] = [across * down for across, down in sampling]
    stored = source.copy()

    def add_table(slot: int, table: bytes) -> int:
        header.extend(jpeg.pack(jpeg.HUFFMAN, bytes([slot]) + table))
        return len(header) - len(table)

    stored_places = {0: add_table(0, DC_TABLE)}
    selectors = bytearray([count])
    for component, selector in enumerate(scan.payload[2:-3:2]):
        ac_slot = 16 + selector % 16
        ac_at = table_places[ac_slot]
        if ac_slot not in stored_places:
            stored_places[ac_slot] = add_table(ac_slot, data[ac_at : ac_at + 16 + sum(data[ac_at : ac_at + 16])])
        fields = slice(_TABLES + 2 * component, _TABLES + 2 * component + 2)
        source[fields] = table_places[selector // 16], ac_at
        stored[fields] = stored_places[0], stored_places[ac_slot]
        selectors += bytes([identifiers[component], selector % 16])
    header += jpeg.pack(jpeg.SCAN, bytes(selectors) + b"\0\x3f\0")
    source[_SCAN_AT] = scan.start + len(scan.payload)
    stored[_SIZE_AT], stored[_SCAN_AT] = size_at, len(header)
    return bytes(header), source, stored, restart_interval


@subroutine
def _read_tables(data: np.ndarray, fields: np.ndarray, tables: np.ndarray) -> bool:
    total = 0
    for row in range(6):
        blocks = fields[_BLOCKS + row // 2]
        total += blocks
        if blocks < 0 or (blocks and not read_table(data, fields[_TABLES + row], row % 2 == 1, tables[row])):
            return False
    return 0 < total <= 2 * MAX_BLOCKS


@subroutine
def _finish_byte(target: np.ndarray, at: int) -> int:
    spare = -at & 7
    return put(target, at, (1 << spare) - 1, spare) >> 3


@subroutine
def _grid(fields: np.ndarray) -> tuple[int, int, int]:
    """The MCUs in a row, the rows of MCUs, and the seek points in a row."""
    columns = -(-fields[_WIDTH] // fields[_MCU_WIDTH])
    return columns, -(-fields[_HEIGHT] // fields[_MCU_HEIGHT]), -(-columns // fields[_STRIDE])


@kernel(array_of(types.uint8), array_of(types.int64, writable=True), types.int64)
def _transcode(data: np.ndarray, fields: np.ndarray, restart_interval: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the scan with our DC table and no restart markers, and its seek points; none if the scan is invalid."""
    failure = np.empty(0, np.uint8), np.empty(0, np.int64)
    columns, rows, per_row = _grid(fields)
    blocks = (fields[_BLOCKS], fields[_BLOCKS + 1], fields[_BLOCKS + 2])
    block_count = columns * rows * (blocks[0] + blocks[1] + blocks[2])
    tables = np.empty((6, TABLE_SIZE), np.int32)
    if not _read_tables(data, fields, tables) or block_count > 4 * len(data):  # A block takes at least two bits.
        return failure
    plain = np.empty(len(data) + MAX_MCU_BYTES, np.uint8)
    recoded = np.empty(len(data) + 3 * block_count + 2 * MAX_MCU_BYTES, np.uint8)
    points = np.empty(rows * per_row + 1, np.int64)
    levels = np.zeros((2, 3), np.int64)
    cursor, end = np.int64(fields[_SCAN_AT]), len(data) - SLACK
    bit = at = count = point = np.int64(0)
    for mcu in range(columns * rows + 1):
        if mcu % columns % fields[_STRIDE] == 0:
            points[point] = at
            for component in range(3):
                points[point] |= (levels[1, component] + DC_BIAS) << (_POSITION_BITS + component * _LEVEL_BITS)
            point += 1
        if mcu == columns * rows:
            break
        if mcu == 0 or (restart_interval and mcu % restart_interval == 0):
            if mcu:
                while cursor < end and data[cursor] == 0xFF:
                    cursor += 1
                if cursor >= end or data[cursor] != 0xD0 + (mcu // restart_interval - 1) % 8:
                    return failure
                cursor += 1
            cursor, count = unstuff(data, cursor, end, plain)
            bit = levels[0, 0] = levels[0, 1] = levels[0, 2] = 0
        bit, at = copy_mcu(plain, bit, recoded, at, tables, blocks, levels)
        if not 0 <= bit <= 8 * count or at >> _POSITION_BITS:
            return failure

    size = _finish_byte(recoded, at)
    scan = np.empty(2 * size + SLACK, np.uint8)
    done = written = np.int64(0)
    for point in range(len(points)):
        byte = (points[point] & ((1 << _POSITION_BITS) - 1)) >> 3
        written, done = stuff(recoded, done, byte, scan, written), byte
        points[point] += 8 * (written - byte)
    written = stuff(recoded, done, size, scan, written)
    return failure if written >> (_POSITION_BITS - 3) else (scan[:written], points)


@subroutine
def _little_endian(data: np.ndarray, at: int, size: int) -> int:
    value = 0
    for byte in range(size):
        value |= np.int64(data[at + byte]) << (8 * byte)
    return value


@subroutine
def _read_point(data: np.ndarray, at: int, levels: np.ndarray) -> int:
    point = _little_endian(data, at, _POINT_BYTES)
    for component in range(3):
        levels[component] = (point >> (_POSITION_BITS + component * _LEVEL_BITS) & ((1 << _LEVEL_BITS) - 1)) - DC_BIAS
    return point & ((1 << _POSITION_BITS) - 1)


@kernel(array_of(types.uint8), types.int64, types.int64, types.int64, types.int64)
def _splice(data: np.ndarray, left: int, top: int, right: int, bottom: int) -> tuple[np.ndarray, int, int]:
    failure = np.empty(0, np.uint8), -1, -1
    footer_at = len(data) - _FOOTER_BYTES
    if footer_at < 0:
        return failure
    fields = np.empty(_FIELDS, np.int64)
    for field in range(_FIELDS):
        fields[field] = _little_endian(data, footer_at + 4 * field, 4)
        if field <= _POINTS_AT and fields[field] == 0:
            return failure
    width, height, mcu_width, mcu_height = fields[_WIDTH], fields[_HEIGHT], fields[_MCU_WIDTH], fields[_MCU_HEIGHT]
    size_at, scan_at, points_at = fields[_SIZE_AT], fields[_SCAN_AT], fields[_POINTS_AT]
    _, rows, per_row = _grid(fields)
    tables = np.empty((6, TABLE_SIZE), np.int32)
    if not (
        0 <= left < right <= width < 1 << 16
        and 0 <= top < bottom <= height < 1 << 16
        and max(mcu_width, mcu_height, fields[_STRIDE]) < 1 << 16
        and size_at + 4 <= scan_at < points_at == footer_at - _POINT_BYTES * (rows * per_row + 1)
        and _read_tables(data, fields, tables)
    ):
        return failure

    margin_x, margin_y = _CHROMA_MARGIN * (mcu_width > 8), _CHROMA_MARGIN * (mcu_height > 8)
    span = mcu_width * fields[_STRIDE]
    first_point, last_point = max(left - margin_x, 0) // span, min(-(-(right + margin_x) // span), per_row)
    first_row, last_row = max(top - margin_y, 0) // mcu_height, min(-(-(bottom + margin_y) // mcu_height), rows)

    blocks = (fields[_BLOCKS], fields[_BLOCKS + 1], fields[_BLOCKS + 2])
    levels = np.zeros((2, 3), np.int64)
    room = points_at - scan_at + 3 * MAX_BLOCKS * rows
    plain = np.empty(room + MAX_MCU_BYTES, np.uint8)
    joined = np.empty(room + 2 * MAX_MCU_BYTES, np.uint8)
    at = np.int64(0)
    for row in range(first_row, last_row):
        row_at = points_at + _POINT_BYTES * row * per_row
        start = _read_point(data, row_at + _POINT_BYTES * first_point, levels[0])
        stop = _little_endian(data, row_at + _POINT_BYTES * last_point, _POINT_BYTES) & ((1 << _POSITION_BITS) - 1)
        end = scan_at + (stop + 7) // 8
        if start >= stop or end > points_at or (at + stop - start) // 8 > room:
            return failure
        _, count = unstuff(data, scan_at + start // 8, end, plain)
        # Only the first MCU's DC differences depend on what came before. The rest is copied as it is.
        bit, at = copy_mcu(plain, start & 7, joined, at, tables, blocks, levels)
        last_bit = 8 * count - (-stop & 7)
        if not 0 <= bit <= last_bit:
            return failure
        at = copy_bits(plain, bit, last_bit, joined, at)
        _read_point(data, row_at + _POINT_BYTES * last_point, levels[1])

    size = _finish_byte(joined, at)
    region = np.empty(scan_at + 2 * size + SLACK + 2, np.uint8)
    for index in range(scan_at):
        region[index] = data[index]
    x, y = first_point * span, first_row * mcu_height
    new_width, new_height = min(last_point * span, width) - x, min(last_row * mcu_height, height) - y
    region[size_at], region[size_at + 1] = new_height >> 8, new_height & 255
    region[size_at + 2], region[size_at + 3] = new_width >> 8, new_width & 255
    end = stuff(joined, np.int64(0), size, region, scan_at)
    region[end], region[end + 1] = 0xFF, 0xD9
    return region[: end + 2], x, y

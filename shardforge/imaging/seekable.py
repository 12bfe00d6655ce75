"""Seekable JPEG: an ordinary baseline JPEG followed by a table of places where decoding can start.

No library can start in the middle of a JPEG's row, so the kernels in `jpeg/` do the work. A lossless build checks their
pixels against libjpeg's for every file that it keeps. docs/format.md gives the layout.
"""

from functools import cache
from typing import Any

import numpy as np
import simplejpeg

from shardforge.imaging.buffers import scratch
from shardforge.imaging.jpeg import decoder, encoder
from shardforge.imaging.jpeg import segments as jpeg_segments
from shardforge.imaging.jpeg.bits import SLACK
from shardforge.imaging.jpeg.layout import (
    ACROSS,
    HEIGHT,
    MAGIC,
    POINTS_AT,
    POSITION_MASK,
    SCAN_AT,
    STRIDE,
    WIDTH,
    read_layout,
    stride_for,
)
from shardforge.imaging.jpeg.seeking import find_points
from shardforge.imaging.jpeg.segments import END, Segment
from shardforge.imaging.numbers import table

_FROM_FOOTER = np.empty(0, np.int64)


def make_seekable(data: bytes) -> bytes | None:
    """Return a JPEG without its metadata and with a seek table, or None unless it is whole, baseline and one scan."""
    bare = jpeg_segments.without_metadata(data)
    fields = read_layout(list(jpeg_segments.segments(bare)))
    if fields is None or 8 * (fields[POINTS_AT] - fields[SCAN_AT]) > POSITION_MASK:
        return None
    points, end = find_points.call(np.frombuffer(bare + bytes(SLACK), np.uint8), fields)
    if end < 0:
        return None
    fields[POINTS_AT] = end + len(END)
    return b"".join([memoryview(bare)[:end], END, points, _footer(fields)])


def encode(pixels: np.ndarray, quality: int, subsampling: str) -> bytes:
    """Return the JPEG that libjpeg makes of RGB uint8 [H,W,3], with a seek table unless it is too long for one."""
    height, width, _ = pixels.shape
    header, frame, scan_header_bytes, fields, tables = _template(quality, subsampling)
    scan, points = encoder.encode.call(np.ascontiguousarray(pixels), fields, *tables)
    parts = [header[: frame + 1], height.to_bytes(2), width.to_bytes(2), header[frame + 5 :], scan, END]
    if 8 * len(scan) <= POSITION_MASK:
        fields, across = fields.copy(), int(fields[ACROSS])
        stride = stride_for(len(points) - 1, across, scan_header_bytes + len(scan))
        fields[WIDTH], fields[HEIGHT], fields[STRIDE] = width, height, stride
        fields[POINTS_AT] = len(header) + len(scan) + len(END)
        parts += points[:-1].reshape(-1, -(-width // (8 * across)))[:, ::stride].tobytes(), points[-1:], _footer(fields)
    return b"".join(parts)


@cache
def _template(quality: int, subsampling: str) -> tuple[bytes, int, int, np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """libjpeg chooses the tables. Return its header, where the frame starts, the scan header's size, and the rest."""
    one_pixel = simplejpeg.encode_jpeg(np.zeros((1, 1, 3), np.uint8), quality, colorsubsampling=subsampling)
    found = list(jpeg_segments.segments(one_pixel))
    fields = read_layout(found)
    assert fields is not None
    frame = next(each.start for each in found if each.marker == jpeg_segments.BASELINE)
    header = one_pixel[: fields[SCAN_AT]]
    return header, frame, len(found[-1].payload), fields, encoder.coding_tables(header, fields)


def _footer(fields: np.ndarray) -> bytes:
    return fields.astype("<i4").tobytes() + MAGIC


def regions(start: Any, stop: Any, width: Any, height: Any, box: tuple[Any, ...], at: Any) -> np.ndarray:
    """Describe files that lie in [start, stop), and a box (left, top, right, bottom) of each that is to go to `at`."""
    return table((start, stop, width, height, *box, at), np.int64)


def decode_regions(files: np.ndarray, wanted: np.ndarray, pixels: np.ndarray) -> None:
    """Fill the bytes `pixels` with the `regions` that are wanted of the seekable JPEGs in `files`."""
    if not decoder.decode.call(files, wanted, pixels, _FROM_FOOTER):
        raise ValueError("its seek table does not fit its data")


def decode_ordinary(data: bytes, header: list[Segment]) -> np.ndarray | None:
    """Return libjpeg's pixels in about half its time, or None unless the file is baseline and plainly sound."""
    if not data.endswith(END) or (fields := read_layout(header)) is None or not _has_sound_header(data):
        return None
    width, height = int(fields[WIDTH]), int(fields[HEIGHT])
    files, pixels = np.frombuffer(data + bytes(SLACK), np.uint8), scratch((height, width, 3), np.uint8)
    whole = regions(0, len(files), width, height, (0, 0, width, height), 0)
    return pixels if decoder.decode.call(files, whole, pixels.reshape(-1), fields) else None


def _has_sound_header(data: bytes) -> bool:
    try:
        return simplejpeg.decode_jpeg_header(data)[2] in ("YCbCr", "Gray")
    except (ValueError, KeyError):  # It has no name for some kinds of subsampling.
        return False

"""What image files say about themselves, read without a decoder. A file that is cut short is a ValueError."""

import struct
import zlib
from typing import NamedTuple

from shardforge.imaging.jpeg import segments as jpeg_segments

PNG_START = b"\x89PNG\r\n\x1a\n"
_EXIF_TAG = b"Exif\0\0"
_ORIENTATION = 0x0112
_JPEG_EXIF = 0xE1


class Header(NamedTuple):
    width: int
    height: int
    exif: bytes
    is_cmyk: bool = False


def exif_orientation(exif: bytes) -> int:
    """Return the orientation, from 1 to 8. Like viewers, take 1 if the block is damaged."""
    exif = exif.removeprefix(_EXIF_TAG)
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, start)
        for position in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", exif, position)
            if tag == _ORIENTATION:
                (value,) = struct.unpack_from(order + {1: "B", 4: "I", 9: "i"}.get(kind, "H"), exif, position + 8)
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def jpeg_header(segments: list[jpeg_segments.Segment]) -> Header:
    frame, exif = b"", b""
    for segment in segments:
        if segment.marker in jpeg_segments.FRAMES:
            frame = frame or segment.payload
        elif segment.marker == _JPEG_EXIF and segment.payload.startswith(_EXIF_TAG):
            exif = exif or segment.payload
    if len(frame) < 6:
        raise ValueError("the JPEG has no frame header")
    _, height, width, channels = struct.unpack_from(">BHHB", frame)
    return Header(width, height, exif, channels == 4)


def check_jpeg_length(segments: list[jpeg_segments.Segment], header: Header, length: int) -> None:
    """A Huffman code takes at least a bit for each block. Decoders allocate the pixels before they find that out."""
    is_arithmetic = next(each.marker for each in segments if each.marker in jpeg_segments.FRAMES) > 0xC8
    if header.width * header.height > 1024 * length and not is_arithmetic:
        raise ValueError(f"{length:,} bytes cannot hold {header.width:,}×{header.height:,} pixels")


def has_jpeg_end(data: bytes) -> bool:
    """Whether the end mark follows the first image's last scan."""
    *_, last = jpeg_segments.segments(data)
    return data.find(jpeg_segments.END, last.stop) >= 0


def is_single_scan(data: bytes) -> bool:
    """Whether a JPEG's first scan holds all of it. If not, a file cut between scans decodes to a coarser image."""
    found = list(jpeg_segments.segments(data))
    frame = next(each for each in found if each.marker in jpeg_segments.FRAMES)
    channels = [each.payload[:1] for each in found if each.marker == jpeg_segments.SCAN]
    return frame.marker in (jpeg_segments.BASELINE, jpeg_segments.EXTENDED) and channels == [frame.payload[5:6]]


def bare_png(data: bytes) -> tuple[bytes, bytes]:
    """Return a PNG with its checksums verified and only the chunks that hold pixels, and its EXIF block.

    Decoders refuse or warn about faults in the other chunks, such as a large or outdated colour profile.
    """
    view, position, kind, exif = memoryview(data), len(PNG_START), b"", b""
    kept = [view[:position]]
    while kind != b"IEND":
        kind, stop = data[position + 4 : position + 8], position + 12 + int.from_bytes(view[position : position + 4])
        if stop > len(data):
            raise ValueError("the PNG ends before its last chunk")
        if kind in (b"IHDR", b"PLTE", b"IDAT", b"IEND"):
            if zlib.crc32(view[position + 4 : stop - 4]) != int.from_bytes(view[stop - 4 : stop]):
                raise ValueError(f"the PNG's {kind.decode()} chunk fails its checksum")
            kept.append(view[position:stop])
        elif kind == b"eXIf":
            exif = data[position + 8 : stop - 4]
        position = stop
    return b"".join(kept), exif


def is_webp(data: bytes) -> bool:
    return data.startswith(b"RIFF") and data[8:12] == b"WEBP"


def webp_header(data: bytes) -> Header:
    end, position, exif = 8 + _little(data, 4, 4), 12, b""
    if end > len(data):
        raise ValueError(f"the WebP file has {len(data):,} of its {end:,} bytes")
    while position < end:
        length = _little(data, position + 4, 4)
        if data.startswith(b"EXIF", position):
            exif = data[position + 8 : position + 8 + length]
        position += 8 + length + length % 2
    if data.startswith(b"VP8X", 12):
        return Header(_little(data, 24, 3) + 1, _little(data, 27, 3) + 1, exif)
    if data.startswith(b"VP8L", 12):
        sides = _little(data, 21, 4)
        return Header((sides & 0x3FFF) + 1, (sides >> 14 & 0x3FFF) + 1, exif)
    return Header(_little(data, 26, 2) & 0x3FFF, _little(data, 28, 2) & 0x3FFF, exif)


def check_tiff_directory(data: bytes) -> None:
    """Most writers put a TIFF's directory last, where a cut takes it first."""
    order = "<" if data.startswith(b"II") else ">"
    if struct.unpack_from(f"{order}H", data, 2) != (42,):  # BigTIFF has another layout.
        return
    (start,) = struct.unpack_from(f"{order}I", data, 4)
    end = start + 2
    if end <= len(data):
        end += 12 * struct.unpack_from(f"{order}H", data, start)[0] + 4
    if end <= len(data):
        for _, kind, count, offset in struct.iter_unpack(f"{order}HHII", data[start + 2 : end - 4]):
            if (length := count * {3: 2, 4: 4, 5: 8}.get(kind, 0)) > 4:
                end = max(end, offset + length)
    if end > len(data):
        raise ValueError("the TIFF ends before its directory does")


def _little(data: bytes, start: int, length: int) -> int:
    return int.from_bytes(data[start : start + length], "little")

"""Images as shards hold them: how each is encoded, and how a region of it is decoded."""

from enum import IntEnum
from typing import Any, NamedTuple

import cv2
import numpy as np
import simplejpeg

from shardforge.errors import ImageError
from shardforge.imaging import containers, seekable
from shardforge.imaging.buffers import scratch
from shardforge.imaging.decode import Picture
from shardforge.imaging.jpeg import segments as jpeg_segments
from shardforge.imaging.jpeg.layout import MAGIC

MAX_JPEG_SIDE = 65500
# Photographs shrink by about half as PNG, and then decode several times slower than as JPEG. Drawings shrink far more.
_PNG_WORTH_IT = 4
_PNG_TRIAL_ROWS = 32
# The allocator maps fresh pages for larger regions than this, and each must be faulted in and zeroed.
_POOLED_PIXELS = 1 << 20


class Codec(IntEnum):
    """The numbers are part of the shard format. Compare arrays with `value`: NumPy probes an enum, and loses Ctrl-C."""

    SEEKABLE_JPEG = 0
    JPEG = 1
    PPM = 2
    PNG = 3

    @property
    def extension(self) -> str:
        return ("jpg", "jpg", "ppm", "png")[self]


class StoredImage(NamedTuple):
    """An encoded image. `name` says where it came from, for error messages."""

    data: Any
    codec: int
    width: int
    height: int
    name: str = "image"

    def region(self, left: int, top: int, right: int, bottom: int) -> tuple[np.ndarray, tuple[int, int]]:
        """Decode at least this region. Return RGB uint8 pixels, possibly read-only, and the position of the first."""
        data, codec, width, height, name = self
        try:
            if codec == Codec.SEEKABLE_JPEG:
                shape = bottom - top, right - left, 3
                pixels = (scratch if shape[0] * shape[1] > _POOLED_PIXELS else np.empty)(shape, np.uint8)
                wanted = seekable.regions(0, len(data), width, height, (left, top, right, bottom), 0)
                seekable.decode_regions(np.frombuffer(data, np.uint8), wanted, pixels.reshape(-1))
                return pixels, (left, top)
            if (pixels := self._decode_whole()).shape == (height, width, 3):
                return pixels, (0, 0)
            raise ValueError(f"it is not {width}×{height} pixels, as the index says")
        except (ValueError, cv2.error) as error:
            raise ImageError(f"{name} cannot be decoded: {error}. Build the dataset again.") from None

    def _declared_size(self) -> tuple[int, int] | None:
        if self.codec != Codec.PNG:
            return containers.jpeg_header(list(jpeg_segments.segments(bytes(self.data), header_only=True)))[:2]
        if self.data[:16] != containers.PNG_START + b"\0\0\0\rIHDR":
            return None
        return int.from_bytes(self.data[16:20]), int.from_bytes(self.data[20:24])

    def _decode_whole(self) -> np.ndarray:
        if self.codec == Codec.PPM:
            header = _ppm_header(self.width, self.height)
            if self.data[: len(header)] != header:
                raise ValueError("its header does not match the index")
            return np.frombuffer(self.data, np.uint8, offset=len(header)).reshape(self.height, self.width, 3)
        if self._declared_size() != (self.width, self.height):  # A decoder allocates whatever the header asks for.
            raise ValueError("its header does not match the index")
        if self.codec != Codec.PNG:
            return simplejpeg.decode_jpeg(self.data)
        pixels = cv2.imdecode(np.frombuffer(self.data, np.uint8), cv2.IMREAD_COLOR_RGB)
        if pixels is None:
            raise ValueError("the PNG data is invalid")
        return pixels


def encode_lossless(pixels: np.ndarray, original: Picture | None = None) -> StoredImage:
    """Return the encoding that is quickest to decode to exactly `pixels`: the original's JPEG data, if that does."""
    height, width, _ = pixels.shape
    if original and original.is_jpeg and original.pixels.shape == pixels.shape:
        if _decodes_to(image := _jpeg(original.bare_jpeg, width, height), pixels):
            return image
        # Our decoder knows YCbCr and grey only.
        if _decodes_to(image := _jpeg(jpeg_segments.without_metadata(image.data), width, height), pixels):
            return image
    middle = max(height - _PNG_TRIAL_ROWS, 0) // 2
    trial = pixels[middle : middle + _PNG_TRIAL_ROWS]
    if len(_png(trial)) * _PNG_WORTH_IT < trial.size and len(data := _png(pixels)) * _PNG_WORTH_IT < pixels.size:
        return StoredImage(data, Codec.PNG, width, height)
    return StoredImage(_ppm_header(width, height) + pixels.tobytes(), Codec.PPM, width, height)


def encode_jpegs(images: list[np.ndarray], quality: int, subsampling: str) -> list[StoredImage]:
    """Return a lossy, seekable encoding of each."""
    sizes = [(width, height) for height, width, _ in (each.shape for each in images)]
    for width, height in sizes:
        if max(width, height) > MAX_JPEG_SIDE:
            raise ImageError(f"{width}×{height} pixels is more than JPEG holds ({MAX_JPEG_SIDE} a side); add LimitSize")
    return [_jpeg(data, *size) for data, size in zip(seekable.encode_all(images, quality, subsampling), sizes)]


def _jpeg(data: bytes, width: int, height: int) -> StoredImage:
    return StoredImage(data, Codec.SEEKABLE_JPEG if data.endswith(MAGIC) else Codec.JPEG, width, height)


def _decodes_to(image: StoredImage, pixels: np.ndarray) -> bool:
    try:
        return np.array_equal(image.region(0, 0, image.width, image.height)[0], pixels)
    except ValueError:
        return False


def _png(pixels: np.ndarray) -> bytes:
    return cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()


def check_ppms(
    memory: np.ndarray, starts: np.ndarray, stops: np.ndarray, widths: np.ndarray, heights: np.ndarray
) -> None:
    """Raise unless these stretches of `memory` are PPMs of these sizes. The pixels are a PPM's last bytes."""
    for width, height in set(zip(widths.tolist(), heights.tolist())):
        header, is_alike = _ppm_header(width, height), (widths == width) & (heights == height)
        are_whole = ((stops - starts)[is_alike] == len(header) + 3 * width * height).all()
        if not are_whole or memory[starts[is_alike, None] + np.arange(len(header))].tobytes() != header * int(
            is_alike.sum()
        ):
            raise ValueError("its header does not match the index")


def _ppm_header(width: int, height: int) -> bytes:
    return b"P6\n%d %d\n255\n" % (width, height)

"""Decoding a dataset's own image files, whatever their format, at build time."""

import io
from functools import cached_property

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from shardforge.errors import ImageError
from shardforge.imaging import jpeg_segments
from shardforge.imaging.seekable import make_seekable

# Of libjpeg's warnings, these leave every pixel as it was meant to be.
_HARMLESS_WARNINGS = ("extraneous bytes before marker", "Invalid SOS parameters", "Unknown Adobe color transform")


class Picture:
    """An image file, decoded in full. Raises `ImageError` unless it is whole.

    `pixels` is RGB uint8 [H,W,3] as the file stores it: grey is repeated, alpha is dropped, and 16-bit samples keep
    their high byte. `orientation` is the EXIF value, from 1 to 8, which `upright()` applies.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.is_jpeg = data.startswith(jpeg_segments.START)
        try:
            with Image.open(io.BytesIO(data)) as header:
                self.pixels = self._decode_jpeg(header) if self.is_jpeg else _decode_with_opencv(data, header)
                orientation = Image.Image.getexif(header).get(ExifTags.Base.Orientation, 1)
        except UnidentifiedImageError:
            found = f"it starts with {data[:12]!r}" if data else "it is empty"
            raise ImageError(f"not an image in a known format ({found})") from None
        except (OSError, ValueError, SyntaxError, cv2.error, Image.DecompressionBombError) as error:
            raise ImageError(f"damaged or cut short ({error})") from None
        self.orientation: int = orientation if orientation in range(1, 9) else 1

    def upright(self) -> np.ndarray:
        """Return the pixels as a viewer shows them."""
        if self.orientation == 1:
            return self.pixels
        pixels = self.pixels.transpose(1, 0, 2) if self.orientation >= 5 else self.pixels
        down = -1 if self.orientation in (3, 4, 7, 8) else 1
        across = -1 if self.orientation in (2, 3, 6, 7) else 1
        return np.ascontiguousarray(pixels[::down, ::across])

    @cached_property
    def bare_jpeg(self) -> bytes:
        """A JPEG's coded pixels without its metadata, seekable if it can be."""
        return make_seekable(self.data) or jpeg_segments.without_metadata(self.data)

    def _decode_jpeg(self, header: Image.Image) -> np.ndarray:
        try:
            pixels = simplejpeg.decode_jpeg(self.data)
        except ValueError:
            # Decoding stops at the first warning. With the harmless causes removed, a later one can show.
            try:
                pixels = simplejpeg.decode_jpeg(self.bare_jpeg)
            except ValueError as error:
                if not any(warning in str(error) for warning in (*_HARMLESS_WARNINGS, "subsampling")):
                    raise
                return np.array(header.convert("RGB"))
        return np.array(header.convert("RGB")) if header.mode == "CMYK" else pixels


def _decode_with_opencv(data: bytes, header: Image.Image) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels is None:
        raise ValueError(f"the {header.format} data cannot be decoded")
    return pixels

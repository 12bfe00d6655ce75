"""An image whose crops, resizes, flips and pads are only noted, then decoded and resampled in one pass."""

from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from shardforge.errors import TransformError
from shardforge.imaging.axis import Axis
from shardforge.imaging.filters import FILTER_RADII
from shardforge.imaging.numbers import every, some
from shardforge.imaging.resample import Colour, Scaling, Source, plan, resample
from shardforge.imaging.stored import StoredImage

BLACK = (0, 0, 0)
_NOTHING = np.zeros((1, 1, 3), np.uint8), (0, 0)
# Two resizes merge unless the first is this much coarser than both source and result: then its blur is wanted.
_MAX_FUSED_LOSS = 2


class Size(NamedTuple):
    height: int
    width: int


class ImageView:
    """Pixels still to be made from a stored image or an array, which is never written to.

    `scaling` is set once the image has been normalised, and is applied when it is rendered as floats.
    """

    __slots__ = ("_fill", "_filter", "_source", "_x", "_y", "scaling", "size")

    def __init__(self, source: StoredImage | np.ndarray) -> None:
        self.scaling: Scaling | None = None
        self.replace(source)

    def replace(self, source: StoredImage | np.ndarray) -> None:
        """Start again from a stored image or from RGB uint8 [H,W,3] pixels."""
        if isinstance(source, StoredImage):
            self.size = Size(source.height, source.width)
        else:
            source = np.ascontiguousarray(source)
            self.size = Size(*source.shape[:2])
        self._source = source
        self._start()

    def _start(self) -> None:
        self._y, self._x = Axis(self.size.height), Axis(self.size.width)
        self._filter: str | None = None
        self._fill = BLACK

    @property
    def is_encoded(self) -> bool:
        """Whether no step has needed the pixels yet."""
        return isinstance(self._source, StoredImage)

    @property
    def _is_padded(self) -> bool:
        return some((self._x.count < self._x.size) | (self._y.count < self._y.size))

    @property
    def _radius(self) -> int:
        return FILTER_RADII[self._filter or "bilinear"]

    def crop(self, left: int, top: int, size: Size) -> None:
        self._x.window(left, size.width)
        self._y.window(top, size.height)
        self.size = size

    def pad(self, left: int, top: int, size: Size, fill: Colour) -> None:
        if self._is_padded and fill != self._fill:
            self.pixels()
        self._fill = fill
        self.crop(-left, -top, size)

    def flip(self, horizontal: bool) -> None:
        (self._x if horizontal else self._y).flip()

    def resize(self, size: Size, interpolation: str) -> None:
        if every((size.width == self._x.size) & (size.height == self._y.size)):
            return
        if not self._can_merge_resize(size, interpolation):
            self.pixels()
        self._filter, self.size = interpolation, size
        self._x.resize(size.width)
        self._y.resize(size.height)

    def _can_merge_resize(self, size: Size, interpolation: str) -> bool:
        x, y = self._x, self._y
        if self._is_padded:
            return False
        if interpolation == "nearest":  # Its ties fall to one side, so it does not commute with a flip.
            return self._filter is None and not some(x.flipped | y.flipped)
        if self._filter is None:
            return True
        return self._filter == interpolation and all(
            min(axis.step, new / axis.size) <= _MAX_FUSED_LOSS for axis, new in ((x, size.width), (y, size.height))
        )

    def pixels(self) -> np.ndarray:
        """Render, and return RGB uint8 [H,W,3] without the scaling. The array may be shared or read-only."""
        source, x, y = self._source, self._x, self._y
        whole = (source.height, source.width) if isinstance(source, StoredImage) else source.shape[:2]
        if self._filter or x.flipped or y.flipped or not (y.size, x.size) == (y.count, x.count) == whole:
            self.render_into(source := np.empty((y.size, x.size, 3), np.uint8))
        elif isinstance(source, StoredImage):
            source, _ = source.region(0, 0, x.size, y.size)
        self.replace(source)
        return source

    def finished(self) -> np.ndarray | torch.Tensor:
        """Return writable pixels or, once normalised, a float32 [3,H,W] tensor."""
        if self.scaling is None:
            return np.require(self.pixels(), requirements="W")
        planes = np.empty((3, *self.size), np.float32)
        self.render_into(planes.transpose(1, 2, 0))
        return torch.from_numpy(planes)

    def render_into(self, out: np.ndarray) -> None:
        """Write into the top left of a uint8 or float32 [H,W,3] view, and zero the rest. Floats are scaled."""
        source, x, y = self._source, self._x, self._y
        radius = self._radius
        if not isinstance(source, StoredImage):
            pixels, origin = source, (0, 0)
        elif x.count and y.count:
            (left, right), (top, bottom) = x.reach(radius), y.reach(radius)
            pixels, origin = source.region(left, top, right, bottom)
        else:
            pixels, origin = _NOTHING
        plans = plan(Source(0, pixels.shape[1], pixels.shape[0], *origin), x, y)
        resample(pixels.reshape(-1), plans, radius, self._fill, out[None], self.scaling)


def is_float_image(image: Any) -> bool:
    """Whether `image` is a float [3,H,W] tensor, as a model takes it."""
    return isinstance(image, torch.Tensor) and image.is_floating_point() and image.ndim == 3 and len(image) == 3


def as_pixels(image: Any) -> np.ndarray:
    """Return RGB uint8 [H,W,3] for such an array, a grey one, a uint8 [3,H,W] tensor or a Pillow image."""
    if isinstance(image, Image.Image):
        return np.asarray(image.convert("RGB"))
    if isinstance(image, torch.Tensor) and image.dtype == torch.uint8:
        channels_first = image.ndim == 3 and len(image) in (1, 3)
        image = (image.permute(1, 2, 0) if channels_first else image).numpy(force=True)
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.size:
        if image.ndim == 3 and image.shape[2] == 3:
            return image
        if image.ndim >= 2 and image.shape[2:] in ((), (1,)):
            return np.repeat(np.atleast_3d(image), 3, axis=2)
    found = f"{image.dtype} {list(image.shape)}" if hasattr(image, "shape") else type(image).__name__
    raise TransformError(f"The image must be RGB uint8 [H,W,3] here, but it is {found}. Convert to floats last.")

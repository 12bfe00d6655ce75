"""The plain values that geometric transforms draw. One value moves the image and all of its annotations alike.

Coordinates are continuous: the image covers [0, W] × [0, H], and pixel (0, 0) has its centre at (0.5, 0.5).
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from shardforge.errors import TransformError
from shardforge.imaging.filters import FILTER_RADII
from shardforge.imaging.numbers import every, smaller, some
from shardforge.imaging.resample import Colour
from shardforge.imaging.view import BLACK, ImageView, Size
from shardforge.imaging.warp import Grid, Matrix, warp_image

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
WarpInterpolation = Literal["nearest", "bilinear", "bicubic"]
PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]


class Move(ABC):
    """In each method, `size` is that of the image before the move."""

    __slots__ = ()
    cuts: ClassVar[bool] = False
    """Whether annotations can end up outside the image."""

    @abstractmethod
    def move_image(self, image: ImageView) -> None: ...

    @abstractmethod
    def matrix(self, size: Size) -> Matrix:
        """Where points go."""


class AxisMove(Move):
    """Treats rows and columns separately, so that a run of such moves is one look-up along each axis."""

    __slots__ = ()

    @abstractmethod
    def index_maps(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """For each new row and each new column of a mask, the old one that it shows, or -1 on padding."""


@dataclass(slots=True)
class Crop(AxisMove):
    """Keep a rectangle that lies inside the image."""

    left: int
    top: int
    size: Size
    cuts = True

    def move_image(self, image: ImageView) -> None:
        (height, width), (new_height, new_width) = image.size, self.size
        fits_across = (self.left >= 0) & (new_width > 0) & (self.left + new_width <= width)
        if not every(fits_across & (self.top >= 0) & (new_height > 0) & (self.top + new_height <= height)):
            raise TransformError(f"{self} does not lie inside an image of {width}×{height} pixels.")
        image.crop(self.left, self.top, self.size)

    def matrix(self, size: Size) -> Matrix:
        return 1.0, 0.0, -self.left, 0.0, 1.0, -self.top

    def index_maps(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(self.size.height) + self.top, np.arange(self.size.width) + self.left


@dataclass(slots=True)
class Scale(AxisMove):
    """Stretch the whole image to a new size."""

    size: Size
    interpolation: Interpolation = "bilinear"

    def move_image(self, image: ImageView) -> None:
        if some(smaller(*self.size) < 1):
            raise TransformError(f"{self} would leave no pixels.")
        image.resize(self.size, self.interpolation)

    def matrix(self, size: Size) -> Matrix:
        return self.size.width / size.width, 0.0, 0.0, 0.0, self.size.height / size.height, 0.0

    def index_maps(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = (np.arange(new) * old // new for old, new in zip(size, self.size))
        return rows, columns


@dataclass(slots=True)
class Flip(AxisMove):
    """Mirror left to right, or top to bottom."""

    horizontal: bool = True

    def move_image(self, image: ImageView) -> None:
        image.flip(self.horizontal)

    def matrix(self, size: Size) -> Matrix:
        return (-1.0, 0.0, size.width, 0.0, 1.0, 0.0) if self.horizontal else (1.0, 0.0, 0.0, 0.0, -1.0, size.height)

    def index_maps(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = map(np.arange, size)
        return (rows, columns[::-1]) if self.horizontal else (rows[::-1], columns)


@dataclass(slots=True)
class Border(AxisMove):
    """Add pixels round the image."""

    left: int
    top: int
    right: int
    bottom: int
    fill: Colour = BLACK
    mode: PaddingMode = "constant"

    def result(self, size: Size) -> Size:
        return Size(size.height + self.top + self.bottom, size.width + self.left + self.right)

    def move_image(self, image: ImageView) -> None:
        if some(smaller(smaller(self.left, self.top), smaller(self.right, self.bottom)) < 0):
            raise TransformError(f"{self} has a negative side. Use Crop to remove pixels.")
        if self.mode == "constant":
            image.pad(self.left, self.top, self.result(image.size), self.fill)
        else:
            pixels, (rows, columns) = image.pixels(), self.index_maps(image.size)
            image.replace(pixels.take(rows, axis=0).take(columns, axis=1))

    def matrix(self, size: Size) -> Matrix:
        return 1.0, 0.0, self.left, 0.0, 1.0, self.top

    def index_maps(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        return self._indices(size.height, self.top, self.bottom), self._indices(size.width, self.left, self.right)

    def _indices(self, length: int, before: int, after: int) -> np.ndarray:
        indices = np.arange(-before, length + after)
        if self.mode == "constant":
            return np.where((indices >= 0) & (indices < length), indices, -1)
        if self.mode == "edge" or length == 1:
            return indices.clip(0, length - 1)
        repeats_edge = self.mode == "symmetric"
        period = 2 * length if repeats_edge else 2 * length - 2
        return np.minimum(indices % period, period - repeats_edge - indices % period)


@dataclass(slots=True)
class Affine(Move):
    """Turn, shear, scale or shift onto a canvas of `size`. `inverse` leads from that canvas back to the image."""

    inverse: Matrix
    size: Size
    interpolation: WarpInterpolation = "nearest"
    fill: Colour = BLACK
    cuts = True

    def move_image(self, image: ImageView) -> None:
        a, b, _, d, e, _ = self.inverse
        if a * e == b * d or not math.isfinite(sum(self.inverse)) or min(self.size) < 1:
            raise TransformError(f"{self} needs a finite matrix that can be inverted, and at least one pixel.")
        image.replace(warp_image(image.pixels(), self.inverse, self.size, FILTER_RADII[self.interpolation], self.fill))

    def matrix(self, size: Size) -> Matrix:
        a, b, c, d, e, f = self.inverse
        det = a * e - b * d
        return e / det, -b / det, (b * f - c * e) / det, -d / det, a / det, (c * d - a * f) / det

    def grid(self) -> Grid:
        """The old pixel that each new pixel of a mask shows."""
        return Grid.affine(self.inverse, self.size)


def chain(first: Matrix, then: Matrix) -> Matrix:
    """Return the matrix of one move after another."""
    (a, b, c, d, e, f), (g, h, i, j, k, m) = first, then
    return g * a + h * d, g * b + h * e, g * c + h * f + i, j * a + k * d, j * b + k * e, j * c + k * f + m

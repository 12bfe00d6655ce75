"""Transforms that turn, shear and shift. A box becomes the one that encloses its four moved corners."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from shardforge.imaging.view import Size
from shardforge.imaging.warp import IDENTITY
from shardforge.options import Positive, Probability, Range, options
from shardforge.registry import register
from shardforge.transforms.base import Geometric, Random
from shardforge.transforms.moves import Affine, Matrix, Move
from shardforge.transforms.parameters import Fill, WarpInterpolation, either_side
from shardforge.transforms.rng import Rng

Point = tuple[float, float]
Degrees = Annotated[Range[float], either_side(0)]
_Slant = Annotated[float, Field(gt=-90, lt=90)]


def rotation(size: Size, degrees: float, centre: Point | None = None, expand: bool = False) -> tuple[Matrix, Size]:
    """Return the inverse matrix and the canvas of a counter-clockwise turn, rounded as Pillow rounds them."""
    radians = math.radians(degrees % 360)
    cos, sin = round(math.cos(radians), 15), round(math.sin(radians), 15)
    x, y = centre or (size.width / 2, size.height / 2)
    c, f = sin * y - cos * x + x, -sin * x - cos * y + y
    if not expand:
        return (cos, -sin, c, sin, cos, f), size
    corners = [(x, y) for x in (0, size.width) for y in (0, size.height)]
    spans = [sin * x + cos * y + f for x, y in corners], [cos * x - sin * y + c for x, y in corners]
    canvas = Size(*(size[::-1] if cos == 0 else (math.ceil(max(span)) - math.floor(min(span)) for span in spans)))
    x, y = (size.width - canvas.width) / 2, (size.height - canvas.height) / 2
    return (cos, -sin, cos * x - sin * y + c, sin, cos, sin * x + cos * y + f), canvas


@register
@options
class RandomRotation(Random, Geometric):
    """Turn counter-clockwise by an angle from `degrees`. With `expand`, the canvas grows to hold the whole image."""

    degrees: Degrees
    interpolation: WarpInterpolation = "nearest"
    expand: bool = False
    center: Point | None = None
    fill: Fill = (0, 0, 0)

    def __post_init__(self) -> None:
        if self.expand and self.center:
            raise ValueError("RandomRotation: expand fits the canvas to the whole image, so leave out center.")

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        inverse, canvas = rotation(size, rng.uniform(*self.degrees), self.center, self.expand)
        return () if inverse == IDENTITY else (Affine(inverse, canvas, self.interpolation, self.fill),)


@register
@options
class RandomAffine(Random, Geometric):
    """Shear, scale and turn clockwise about `center`, then shift by up to the shares `translate` of width and height.

    `shear` is in degrees: one number or a range along x, or four numbers for a range along x and one along y.
    """

    degrees: Degrees
    translate: tuple[Probability, Probability] | None = None
    scale: Range[Positive] | None = None
    shear: Annotated[tuple[_Slant, ...], either_side(0)] | None = None
    interpolation: WarpInterpolation = "nearest"
    fill: Fill = (0, 0, 0)
    center: Point | None = None

    def __post_init__(self) -> None:
        shear = (0.0, 0.0) if self.shear is None else self.shear
        self._shears = shear[:2], shear[2:] or (0.0, 0.0)
        if any(len(bounds) != 2 or bounds[0] > bounds[1] for bounds in self._shears):
            raise ValueError(f"RandomAffine: shear is {shear}, but it should be one or two ranges, lower bound first.")

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        angle = math.radians(rng.uniform(*self.degrees))
        reach = zip(self.translate or (0, 0), (size.width, size.height))
        shift_x, shift_y = (round(rng.uniform(-share * side, share * side)) for share, side in reach)
        scale = rng.uniform(*self.scale) if self.scale else 1.0
        slant_x, slant_y = (math.radians(rng.uniform(*bounds)) for bounds in self._shears)

        # Where one step to the right ends up. A step down is a turned one, less the slant's share of this.
        right_x, right_y = math.cos(angle - slant_y) / math.cos(slant_y), math.sin(angle - slant_y) / math.cos(slant_y)
        down_x, down_y = -math.sin(angle) - right_x * math.tan(slant_x), math.cos(angle) - right_y * math.tan(slant_x)
        a, b, d, e = down_y / scale, -down_x / scale, -right_y / scale, right_x / scale
        x, y = self.center or (size.width / 2, size.height / 2)
        c, f = x - a * (x + shift_x) - b * (y + shift_y), y - d * (x + shift_x) - e * (y + shift_y)
        return (Affine((a, b, c, d, e, f), size, self.interpolation, self.fill),)

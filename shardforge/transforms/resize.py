"""Transforms that stretch the whole image."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from shardforge.imaging.numbers import larger, pick, rounded, smaller
from shardforge.imaging.view import Size
from shardforge.options import Positive, Range, options
from shardforge.registry import register
from shardforge.transforms.base import Geometric, Random
from shardforge.transforms.moves import Move, Scale
from shardforge.transforms.parameters import HeightWidth, Interpolation, Side
from shardforge.transforms.rng import Rng


def with_short_side(size: Size, short: int, max_size: int | None) -> Size:
    """Keep the aspect ratio, with DETR's rounding: it can carry the long side a little past `max_size`."""
    low, high = smaller(*size), larger(*size)
    if max_size is not None:
        short = pick(short * high / low > max_size, larger(rounded(max_size * low / high), 1), short)
    long = short * high // low
    if max_size is not None:  # A sliver's long side would otherwise keep its length.
        long = pick((short == 1) & (long > max_size), max_size, long)
    return Size(pick(size.height == low, short, long), pick(size.height == low, long, short))


def with_long_side(size: Size, long: int) -> Size:
    """Keep the aspect ratio. The short side is rounded down, as torchvision does."""
    return Size(*(larger(side * long // larger(*size), 1) for side in size))


@register
@options
class Resize(Geometric):
    """Resize the short side to `size`, or the image to `size` = (height, width), or with None the long side."""

    draws_for_many = True

    size: Side | tuple[Side] | tuple[Side, Side] | None
    interpolation: Interpolation = "bilinear"
    max_size: Side | None = None
    antialias: Literal[True] = True

    def __post_init__(self) -> None:
        if isinstance(self.size, tuple) and len(self.size) == 1:
            self.size = self.size[0]
        if self.size is None and self.max_size is None:
            raise ValueError("Resize needs a size, a max_size or both.")
        if isinstance(self.size, tuple) and self.max_size is not None:
            raise ValueError("Resize: max_size applies only when size is one number, the short side.")

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        if isinstance(self.size, int):
            size = with_short_side(size, self.size, self.max_size)
        else:
            size = with_long_side(size, self.max_size) if self.max_size else Size(*self.size)  # type: ignore[misc]
        return (Scale(size, self.interpolation),)


@register
@options
class LimitSize(Geometric):
    """Shrink the long side to `max_size` if it is longer. Never enlarges."""

    max_size: Side
    interpolation: Interpolation = "bicubic"

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        return (Scale(with_long_side(size, self.max_size), self.interpolation),) if max(size) > self.max_size else ()


@register
@options
class RandomShortestSize(Random, Geometric):
    """Resize the short side to one of `min_size`, or less if the long side would pass `max_size`."""

    min_size: Side | Annotated[list[Side], Field(min_length=1)]
    max_size: Side | None = None
    interpolation: Interpolation = "bilinear"
    antialias: Literal[True] = True

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        short = self.min_size if isinstance(self.min_size, int) else rng.choice(self.min_size)
        return (Scale(with_short_side(size, short, self.max_size), self.interpolation),)


@register
@options
class ScaleJitter(Random, Geometric):
    """Resize to fit within `target_size` (width, height, as in torchvision) times a factor drawn from `scale_range`."""

    target_size: HeightWidth
    scale_range: Range[Positive] = (0.1, 2.0)
    interpolation: Interpolation = "bilinear"
    antialias: Literal[True] = True

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        ratio = min(target / side for target, side in zip(self.target_size[::-1], size)) * rng.uniform(
            *self.scale_range
        )
        return (Scale(Size(*(max(int(side * ratio), 1) for side in size)), self.interpolation),)

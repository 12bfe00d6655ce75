"""Transforms that add pixels round the image."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from shardforge.imaging.view import Size
from shardforge.options import Probability, Range, options
from shardforge.registry import register
from shardforge.transforms.base import Geometric, Random
from shardforge.transforms.moves import Border, Move, PaddingMode
from shardforge.transforms.parameters import Fill, Sides
from shardforge.transforms.rng import Rng


@register
@options
class Pad(Geometric):
    """Add `padding`: one number, (left and right, top and bottom), or (left, top, right, bottom)."""

    draws_for_many = True

    padding: Sides
    fill: Fill = (0, 0, 0)
    padding_mode: PaddingMode = "constant"

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        return (Border(*self.padding, self.fill, self.padding_mode),)


@register
@options
class RandomZoomOut(Random, Geometric):
    """With probability `p`, place the image anywhere on a canvas whose sides are `side_range` times as long."""

    fill: Fill = (0, 0, 0)
    side_range: Range[Annotated[float, Field(ge=1, le=100)]] = (1.0, 4.0)
    p: Probability = 0.5

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        if rng.random() >= self.p:
            return ()
        ratio = rng.uniform(*self.side_range)
        rows, columns = (int(side * ratio) - side for side in size)
        left, top = int(columns * rng.random()), int(rows * rng.random())
        return (Border(left, top, columns - left, rows - top, self.fill),)

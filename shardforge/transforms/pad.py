"""Transforms that add pixels round the image."""

from collections.abc import Sequence

from shardforge.imaging.view import Size
from shardforge.options import options
from shardforge.registry import register
from shardforge.transforms.base import Geometric
from shardforge.transforms.moves import Border, Move, PaddingMode
from shardforge.transforms.parameters import Fill, Sides
from shardforge.transforms.rng import Rng


@register
@options
class Pad(Geometric):
    """Add `padding`: one number, (left and right, top and bottom), or (left, top, right, bottom)."""

    padding: Sides
    fill: Fill = (0, 0, 0)
    padding_mode: PaddingMode = "constant"

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        return (Border(*self.padding, self.fill, self.padding_mode),)

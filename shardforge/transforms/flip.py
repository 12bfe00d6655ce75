"""Mirror images. Keypoints that have a left and a right are swapped."""

from collections.abc import Sequence

from shardforge.imaging.view import Size
from shardforge.options import Probability, options
from shardforge.registry import register
from shardforge.transforms.base import Geometric, Random
from shardforge.transforms.moves import Flip, Move
from shardforge.transforms.rng import Rng


@register
@options
class RandomHorizontalFlip(Random, Geometric):
    """Mirror left to right with probability `p`."""

    p: Probability = 0.5

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        return (Flip(horizontal=True),) if rng.random() < self.p else ()


@register
@options
class RandomVerticalFlip(Random, Geometric):
    """Mirror top to bottom with probability `p`."""

    p: Probability = 0.5

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        return (Flip(horizontal=False),) if rng.random() < self.p else ()

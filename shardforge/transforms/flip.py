"""Mirror images. Keypoints that have a left and a right are swapped."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardforge.imaging.many import ManyViews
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

    draws_for_many = True

    p: Probability = 0.5

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        return _flips(True, rng.random() < self.p)


@register
@options
class RandomVerticalFlip(Random, Geometric):
    """Mirror top to bottom with probability `p`."""

    draws_for_many = True

    p: Probability = 0.5

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        return _flips(False, rng.random() < self.p)


class _FlipSome(NamedTuple):
    horizontal: bool
    chosen: np.ndarray

    def move_image(self, images: ManyViews) -> None:
        images.flip_some(*self)


def _flips(horizontal: bool, is_drawn: Any) -> Sequence[Any]:
    if type(is_drawn) is np.ndarray:
        return (_FlipSome(horizontal, is_drawn),)
    return (Flip(horizontal),) if is_drawn else ()

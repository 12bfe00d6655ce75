"""Crops, resizes, flips and pads along one axis, folded into one mapping."""

from typing import Any

from shardforge.imaging.numbers import larger, pick, rounded_down, smaller


class Axis:
    """Where the `size` positions along one axis of the output come from. Any number may be an array, for many images.

    After `padding` filled positions, `count` positions each cover `step` source pixels, from the source coordinate
    `start` upwards, in reverse order if `flipped`. The rest is filled too. Only source pixels in [low, high) are read.
    """

    __slots__ = ("count", "flipped", "high", "low", "padding", "size", "start", "step")

    def __init__(self, size: int) -> None:
        self.size = self.count = self.high = size
        self.padding = self.low = 0
        self.start, self.step, self.flipped = 0.0, 1.0, False

    def window(self, offset: int, size: int) -> None:
        """Keep `size` positions from `offset`. Those outside the present output become padding."""
        count, first = self.count, offset - self.padding
        last = smaller(larger(first + size, 0), count)
        self.padding = smaller(larger(-first, 0), size)
        first = smaller(larger(first, 0), count)
        self.start = self.start + self.step * pick(self.flipped, count - last, first)
        self.count, self.size = last - first, size

    def flip(self, chosen: Any = True) -> None:
        self.flipped = self.flipped ^ chosen
        self.padding = pick(chosen, self.size - self.padding - self.count, self.padding)

    def resize(self, size: int) -> None:
        """Stretch an unpadded axis. What earlier windows removed stays out of the filter's reach."""
        extent = self.step * self.count
        self.low = larger(self.low, rounded_down(self.start + 1e-6))
        self.high = smaller(self.high, -rounded_down(1e-6 - (self.start + extent)))
        self.step = extent / size
        self.size = self.count = size

    def reach(self, radius: int) -> tuple[int, int]:
        """The range of source pixels that the output depends on."""
        start, step, spare = self.start, self.step, int(radius == 0)
        margin = radius * larger(step, 1.0) - step / 2
        low, high = rounded_down(start - margin + 0.499), rounded_down(start + step * self.count + margin + 0.501)
        return larger(low - spare, self.low), smaller(high + spare, self.high)

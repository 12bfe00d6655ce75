"""Crops, resizes, flips and pads along one axis, folded into one mapping."""

import math


class Axis:
    """Where the `size` positions along one axis of the output come from.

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
        # This runs for every sample, and conditions are several times quicker than min and max.
        count, first = self.count, offset - self.padding
        last = 0 if first + size < 0 else first + size if first + size < count else count
        self.padding = 0 if first > 0 else -first if -first < size else size
        first = 0 if first < 0 else first if first < count else count
        self.start += self.step * (count - last if self.flipped else first)
        self.count, self.size = last - first, size

    def flip(self) -> None:
        self.flipped = not self.flipped
        self.padding = self.size - self.padding - self.count

    def resize(self, size: int) -> None:
        """Stretch an unpadded axis. What earlier windows removed stays out of the filter's reach."""
        extent = self.step * self.count
        self.low = max(self.low, math.floor(self.start + 1e-6))
        self.high = min(self.high, math.ceil(self.start + extent - 1e-6))
        self.step = extent / size
        self.size = self.count = size

    def reach(self, radius: int) -> tuple[int, int]:
        """The range of source pixels that the output depends on."""
        step = self.step
        margin = (radius * step if step > 1 else radius) - step / 2
        low, high = int(self.start - margin + 0.499), int(self.start + step * self.count + margin + 0.501)
        if radius == 0:
            low, high = low - 1, high + 1
        return (low if low > self.low else self.low), (high if high < self.high else self.high)

"""Transforms that change colours and leave everything in its place."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from shardforge.imaging import colour
from shardforge.imaging.blur import gaussian_blur
from shardforge.options import NonNegative, Positive, Probability, Range, options
from shardforge.registry import register
from shardforge.transforms.base import Pixel, Random, Run
from shardforge.transforms.parameters import either_side, repeated
from shardforge.transforms.rng import Rng
from shardforge.transforms.scene import Scene

Adjustment = tuple[Callable[[np.ndarray, float], np.ndarray], float]
_Factors = Range[NonNegative]
_Turns = Range[Annotated[float, Field(ge=-0.5, le=0.5)]]
_Taps = Annotated[int, Field(gt=0, lt=1024)]


@register
@options
class ColorJitter(Random, Pixel):
    """Change each of the four in a random order. Each is a range, or one number for how far to go either way."""

    brightness: Annotated[_Factors, either_side(1, lowest=0)] | None = None
    contrast: Annotated[_Factors, either_side(1, lowest=0)] | None = None
    saturation: Annotated[_Factors, either_side(1, lowest=0)] | None = None
    hue: Annotated[_Turns, either_side(0)] | None = None

    def draw(self, rng: Rng) -> list[Adjustment]:
        ranges = [
            (colour.brightness, self.brightness, 1),
            (colour.contrast, self.contrast, 1),
            (colour.saturation, self.saturation, 1),
            (colour.hue, self.hue, 0),
        ]
        wanted = [(adjust, bounds) for adjust, bounds, neutral in ranges if bounds and bounds != (neutral, neutral)]
        return [(adjust, rng.uniform(*bounds)) for adjust, bounds in rng.shuffled(wanted)]

    def paint(self, image: np.ndarray, rng: Rng) -> np.ndarray:
        return _adjusted(image, self.draw(rng))


@register
@options
class RandomPhotometricDistort(Random, Pixel):
    """SSD's distortion: each of the four changes, and then a shuffle of the channels, happens with probability `p`."""

    brightness: _Factors = (0.875, 1.125)
    contrast: _Factors = (0.5, 1.5)
    saturation: _Factors = (0.5, 1.5)
    hue: _Turns = (-0.05, 0.05)
    p: Probability = 0.5

    def draw(self, rng: Rng) -> tuple[list[Adjustment], tuple[int, ...] | None]:
        """Return the adjustments, and the new order of the channels."""
        ranges: list[tuple[Any, tuple[float, float]]]
        ranges = [(colour.brightness, self.brightness), (colour.saturation, self.saturation), (colour.hue, self.hue)]
        ranges.insert(rng.choice((1, 3)), (colour.contrast, self.contrast))
        adjustments = [(adjust, rng.uniform(*bounds)) for adjust, bounds in ranges if rng.random() < self.p]
        return adjustments, tuple(rng.shuffled(range(3))) if rng.random() < self.p else None

    def paint(self, image: np.ndarray, rng: Rng) -> np.ndarray:
        adjustments, order = self.draw(rng)
        image = _adjusted(image, adjustments)
        return colour.reorder_channels(image, order) if order else image


def _adjusted(image: np.ndarray, adjustments: list[Adjustment]) -> np.ndarray:
    for adjust, amount in adjustments:
        image = adjust(image, amount)
    return image


@register
@options
class RandomGrayscale(Random, Pixel):
    """With probability `p`, put each pixel's grey in all three channels."""

    p: Probability = 0.1

    def apply(self, value: Any, run: Run) -> Scene:
        # Deciding before the pixels are asked for keeps the geometry round this step fused most of the time.
        return super().apply(value, run) if run.rng.random() < self.p else Scene.of(value)

    def paint(self, image: np.ndarray, rng: Rng) -> np.ndarray:
        return colour.saturation(image, 0)


@register
@options
class GaussianBlur(Pixel):
    """Blur with a `sigma` drawn from a range. `kernel_size` is one odd number, or (width, height) as in torchvision."""

    kernel_size: Annotated[tuple[_Taps, _Taps], repeated(2)]
    sigma: Annotated[Range[Positive], repeated(2)] = (0.1, 2.0)

    def __post_init__(self) -> None:
        if not all(taps % 2 for taps in self.kernel_size):
            raise ValueError(f"GaussianBlur: kernel_size is {self.kernel_size}, but it should be odd.")

    @property
    def is_random(self) -> bool:
        return self.sigma[0] < self.sigma[1]

    def draw(self, rng: Rng) -> float:
        return rng.uniform(*self.sigma) if self.is_random else self.sigma[0]

    def paint(self, image: np.ndarray, rng: Rng) -> np.ndarray:
        return gaussian_blur(image, self.kernel_size, self.draw(rng))

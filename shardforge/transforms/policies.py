"""TrivialAugment and RandAugment: fourteen operations, of which five move the image and its annotations."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from shardforge.imaging import colour
from shardforge.imaging.resample import Colour
from shardforge.imaging.view import Size
from shardforge.options import NonNegative, options
from shardforge.registry import register
from shardforge.transforms.affine import rotation
from shardforge.transforms.base import Random, Run, Transform, make_move
from shardforge.transforms.moves import Affine, Matrix
from shardforge.transforms.parameters import Fill, WarpInterpolation
from shardforge.transforms.rng import Rng
from shardforge.transforms.scene import Scene

_Bins = Annotated[int, Field(ge=2)]

_INVERSES: dict[str, Callable[[Size, float], Matrix]] = {
    "ShearX": lambda size, amount: (1.0, amount, 0.0, 0.0, 1.0, 0.0),
    "ShearY": lambda size, amount: (1.0, 0.0, 0.0, amount, 1.0, 0.0),
    "TranslateX": lambda size, amount: (1.0, 0.0, float(-int(amount)), 0.0, 1.0, 0.0),
    "TranslateY": lambda size, amount: (1.0, 0.0, 0.0, 0.0, 1.0, float(-int(amount))),
    "Rotate": lambda size, amount: rotation(size, amount)[0],
}
_PAINTS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "Brightness": lambda image, amount: colour.brightness(image, 1 + amount),
    "Color": lambda image, amount: colour.saturation(image, 1 + amount),
    "Contrast": lambda image, amount: colour.contrast(image, 1 + amount),
    "Sharpness": lambda image, amount: colour.sharpness(image, 1 + amount),
    "Posterize": lambda image, amount: colour.posterize(image, round(8 - amount)),
    "Solarize": lambda image, amount: colour.solarize(image, 255 - amount),
    "AutoContrast": lambda image, amount: colour.autocontrast(image),
    "Equalize": lambda image, amount: colour.equalize(image),
}
_NAMES = ("Identity", *_INVERSES, *_PAINTS)
_ENHANCEMENTS = ("Brightness", "Color", "Contrast", "Sharpness")
_SIGNED = frozenset((*_INVERSES, *_ENHANCEMENTS))


class Operation(NamedTuple):
    """`amount` is a slope, pixels, degrees, a factor less 1, the bits to drop, or 255 less the threshold."""

    name: str
    amount: float


def _largest(shear: float, degrees: float, enhancement: float, bits: int) -> dict[str, float]:
    enhancements = dict.fromkeys(_ENHANCEMENTS, enhancement)
    return {"ShearX": shear, "ShearY": shear, "Rotate": degrees, "Posterize": bits, "Solarize": 255, **enhancements}


_WIDE = _largest(shear=0.99, degrees=135, enhancement=0.99, bits=6) | {"TranslateX": 32, "TranslateY": 32}
_NARROW = _largest(shear=0.3, degrees=30, enhancement=0.9, bits=4)
_NARROW_SHIFT = 150 / 331


class _Policy(Random, Transform):
    needs_bytes = True
    num_magnitude_bins: int
    interpolation: WarpInterpolation
    fill: Colour

    @abstractmethod
    def draw(self, size: Size, rng: Rng) -> list[Operation]:
        """Return the operations to make, in order."""

    def _pick(self, largest: dict[str, float], level: float, rng: Rng) -> Operation:
        name = rng.choice(_NAMES)
        amount = largest.get(name, 0) * level / (self.num_magnitude_bins - 1)
        return Operation(name, -amount if name in _SIGNED and rng.random() < 0.5 else amount)

    def apply(self, value: Any, run: Run) -> Scene:
        scene = Scene.of(value)
        size = scene.image.size
        for name, amount in self.draw(size, run.rng):
            if name in _PAINTS:
                scene.image.replace(_PAINTS[name](scene.pixels(), amount))
            elif amount:
                make_move(scene, Affine(_INVERSES[name](size, amount), size, self.interpolation, self.fill), run)
        return scene


@register
@options
class TrivialAugmentWide(_Policy):
    """One operation, chosen uniformly, at a uniformly chosen level."""

    num_magnitude_bins: _Bins = 31
    interpolation: WarpInterpolation = "nearest"
    fill: Fill = (0, 0, 0)

    def draw(self, size: Size, rng: Rng) -> list[Operation]:
        return [self._pick(_WIDE, rng.integers(self.num_magnitude_bins), rng)]


@register
@options
class RandAugment(_Policy):
    """`num_ops` operations, chosen uniformly, at the level `magnitude`.

    `magnitude_std` adds timm's Gaussian noise to each operation's level, which then stays within the bins.
    """

    num_ops: Annotated[int, Field(ge=0, le=100)] = 2
    magnitude: NonNegative = 9
    num_magnitude_bins: _Bins = 31
    interpolation: WarpInterpolation = "nearest"
    fill: Fill = (0, 0, 0)
    magnitude_std: NonNegative = 0

    def __post_init__(self) -> None:
        if self.magnitude > (top := self.num_magnitude_bins - 1):
            raise ValueError(f"RandAugment: magnitude is {self.magnitude:g}, but the bins run from 0 to {top}.")

    def draw(self, size: Size, rng: Rng) -> list[Operation]:
        largest = _NARROW | {"TranslateX": _NARROW_SHIFT * size.width, "TranslateY": _NARROW_SHIFT * size.height}
        levels = (rng.gauss(self.magnitude, self.magnitude_std) for _ in range(self.num_ops))
        return [self._pick(largest, min(max(level, 0), self.num_magnitude_bins - 1), rng) for level in levels]

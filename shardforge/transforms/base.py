"""The kinds of transform."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from shardforge.errors import TransformError
from shardforge.imaging.view import Size, as_pixels
from shardforge.transforms.moves import Move
from shardforge.transforms.rng import Rng
from shardforge.transforms.scene import Scene


@dataclass(slots=True)
class Run:
    """What the steps share while they work on one sample. `partner` draws another, untransformed, sample."""

    rng: Rng
    fuse: bool = True
    partner: Callable[[Rng], Scene] | None = None


class Transform(ABC):
    """A step of a pipeline. One object serves many threads at once, so it keeps no state between samples."""

    works_on: ClassVar[Literal["sample", "batch", "either"]] = "sample"
    needs_bytes: ClassVar[bool] = False
    """Whether it takes 8-bit pixels, and so cannot follow `Normalize`."""

    @abstractmethod
    def apply(self, value: Any, run: Run) -> Any:
        """Take and return a sample, or the `Scene` that stands for one between built-in steps."""

    @property
    def is_random(self) -> bool:
        """Whether it draws at random, which rules it out of a recipe's `offline` list."""
        return False

    def walk(self) -> Iterator["Transform"]:
        """Yield this step, then every step inside it."""
        yield self

    def __call__(self, sample: Any, rng: Rng | np.random.Generator | None = None, *, fuse: bool = True) -> Any:
        """Transform one sample. Without `rng`, random draws follow torch's global generator."""
        run = Run(Rng.of(rng) if self.is_random or rng is not None else _NO_DRAWS, fuse)
        return finished(self.apply(sample, run))


class Geometric(Transform):
    """Subclasses say how the image moves, from its size alone. Boxes, keypoints and masks follow."""

    needs_bytes = True
    draws_for_many: ClassVar[bool] = False
    """Whether `draw` is written with `imaging.numbers`, and so also takes a whole batch's sizes and `ManyRngs`."""

    @abstractmethod
    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        """Return the moves to make, in order."""

    def apply(self, value: Any, run: Run) -> Scene:
        scene = Scene.of(value)
        for move in self.draw(scene.image.size, run.rng):
            make_move(scene, move, run)
        return scene


class Pixel(Transform):
    """Subclasses change colours and leave everything in its place."""

    needs_bytes = True

    @abstractmethod
    def paint(self, image: np.ndarray, rng: Rng) -> np.ndarray:
        """Return RGB uint8 [H,W,3] of the same size. `image` may be returned, but must not be written to."""

    def apply(self, value: Any, run: Run) -> Scene:
        scene = Scene.of(value)
        image = scene.pixels()
        painted = as_pixels(self.paint(image, run.rng))
        if painted.shape != image.shape:
            raise TransformError(f"{type(self).__name__} changed the image's size, which would strand its annotations.")
        scene.image.replace(painted)
        return scene


class Random:
    """Listed before a transform's base class, it marks one that draws at random."""

    @property
    def is_random(self) -> bool:
        return True


class _NoDraws(Rng):
    def _word(self) -> int:
        raise TransformError("A step drew a random number but does not say that it is random. Derive it from `Random`.")


_NO_DRAWS = _NoDraws()


def make_move(scene: Scene, move: Move, run: Run) -> None:
    """Note a move, and unless the run fuses, carry it out at once."""
    scene.move(move)
    if not run.fuse:
        scene.pixels()
        scene.with_masks()


def deterministic_run() -> Run:
    """Return a run in which any random draw is an error."""
    return Run(_NO_DRAWS)


def finished(value: Any) -> Any:
    """Return what a step produced, with the pixels in place if it is a scene."""
    return value.finished() if type(value) is Scene else value

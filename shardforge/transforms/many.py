"""Drawing the steps for a whole batch at once, where they only move and normalise its images."""

from dataclasses import dataclass
from typing import Any

from shardforge.imaging.many import ManyViews
from shardforge.imaging.resample import Scaling
from shardforge.imaging.view import Size
from shardforge.transforms.base import Geometric
from shardforge.transforms.compose import Compose
from shardforge.transforms.normalize import Normalize
from shardforge.transforms.rng import ManyRngs


@dataclass(frozen=True)
class StepsForMany:
    steps: list[Geometric]
    scaling: Scaling | None

    @classmethod
    def of(cls, transforms: Compose) -> "StepsForMany | None":
        """Return None unless every step can draw for many. A subclass may draw otherwise, so it must say so too."""
        steps: list[Any] = [step for step in transforms.walk() if type(step) is not Compose or step.profiling]
        scaling = steps.pop().scaling if steps and type(steps[-1]) is Normalize else None
        return cls(steps, scaling) if all(vars(type(step)).get("draws_for_many") for step in steps) else None

    def draw(self, sizes: Size, rngs: ManyRngs) -> ManyViews:
        """Return what the steps would make of each image alone, or raise `NeedsPixels`."""
        views = ManyViews(sizes)
        for step in self.steps:
            for move in step.draw(views.size, rngs):
                move.move_image(views)
        views.scaling = self.scaling
        return views

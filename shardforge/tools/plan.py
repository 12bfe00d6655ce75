"""What a split's run-time steps do to an image. Whether steps fuse depends on sizes and draws, so they are watched."""

from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from shardforge.imaging.stored import StoredImage
from shardforge.imaging.view import ImageView, Size
from shardforge.shards.reader import ShardReader
from shardforge.structures import DataSample
from shardforge.structures.keypoints import KEYPOINTS_FIELD
from shardforge.tools.stored_recipe import settings_of
from shardforge.tools.text import size_text
from shardforge.transforms.base import Geometric, Pixel, Run, Transform, finished
from shardforge.transforms.compose import Compose
from shardforge.transforms.rng import Rng
from shardforge.transforms.scene import Scene

TRIALS = 48


@dataclass
class PlannedStep:
    """Of the trials, those in which the step was only noted, and those in which it made the image be rendered."""

    name: str
    fused: int = 0
    rendered: int = 0

    def __str__(self) -> str:
        if not self.rendered:
            return "fused" if self.fused else "left the image alone"
        if self.rendered == TRIALS:
            return "not fused: renders the image"
        rest = ", else fused" if self.fused else ""
        return f"renders the image in {self.rendered / TRIALS:.0%} of the trials{rest}"


@dataclass
class Plan:
    """`offline` counts the leading steps that could run in the build. They would leave `offline_bytes` of pixels."""

    steps: list[PlannedStep]
    decoded_share: float
    offline: int
    offline_bytes: int | None
    stored_bytes: int
    trials: int = TRIALS

    def lines(self) -> list[str]:
        width = max((len(step.name) for step in self.steps), default=0)
        lines = [f"decode {self.decoded_share:.0%} of the stored pixels"]
        lines += (f"{step.name:<{width}}  {step}" for step in self.steps)
        if self.steps and not any(step.rendered for step in self.steps):
            lines.append("Each image is written once, straight into the batch.")
        if self.offline_bytes is None:
            return [*lines, "Nothing could move offline."]
        names = ", ".join(step.name for step in self.steps[: self.offline])
        sizes = f"up to {size_text(self.offline_bytes)} losslessly, against {size_text(self.stored_bytes)} now"
        return [*lines, f"Could move offline: {names}. An image would then take {sizes}."]


class _WatchedView(ImageView):
    __slots__ = ("events",)

    def __init__(self, source: StoredImage | np.ndarray, events: Counter[str]) -> None:
        self.events = Counter[str]()
        super().__init__(source)
        self.events = events

    def replace(self, source: StoredImage | np.ndarray) -> None:
        self.events["rendered"] += 1
        super().replace(source)

    def crop(self, left: int, top: int, size: Size) -> None:
        self.events["noted"] += 1
        super().crop(left, top, size)

    def flip(self, horizontal: bool) -> None:
        self.events["noted"] += 1
        super().flip(horizontal)

    def resize(self, size: Size, interpolation: str) -> None:
        self.events["noted"] += size != self.size
        super().resize(size, interpolation)


def watch(reader: ShardReader) -> Plan:
    """Run the recipe's `runtime` on samples from all over the split."""
    settings = settings_of(reader)
    transforms = list(settings.transforms)
    steps = [PlannedStep(str(spec["type"])) for spec in reader.description.runtime]
    movable = len(list(takewhile(_could_run_offline, transforms)))
    totals, events = Counter[str](), Counter[str]()

    class CountedImage(StoredImage):
        def region(self, left: int, top: int, right: int, bottom: int) -> tuple[np.ndarray, tuple[int, int]]:
            pixels, origin = super().region(left, top, right, bottom)
            totals["decoded"] += pixels.shape[0] * pixels.shape[1]
            return pixels, origin

    def scene(number: int) -> Scene:
        fields, image = reader.read(number)
        totals.update(images=1, pixels=image.width * image.height, bytes=len(image.data))
        return Scene(fields, _WatchedView(CountedImage(*image), events))

    for trial in range(TRIALS):
        run = Run(Rng(0, 0, trial), settings.values.fuse, lambda rng: scene(rng.integers(len(reader))))
        value: Any = scene(trial * len(reader) // TRIALS)
        for number, (step, transform) in enumerate(zip(steps, transforms), start=1):
            events.clear()
            before, scaling = value, type(value) is Scene and value.image.scaling
            if (value := transform.apply(value, run)) is None:
                break
            if value is not before or type(value) is not Scene:
                step.rendered, value = step.rendered + 1, _watched_again(value, events)
            elif events["rendered"]:
                step.rendered += 1
            elif events["noted"] or value.image.scaling != scaling:
                step.fused += 1
            if number == movable and type(value) is Scene:
                totals["offline"] += 3 * value.image.size.height * value.image.size.width
        if type(value) is Scene and "features" not in value.with_points().get(KEYPOINTS_FIELD, ()):
            value.image.finished()

    if not any(step.fused or step.rendered for step in steps[:movable]):
        movable = 0
    offline_bytes = totals["offline"] // TRIALS if movable else None
    return Plan(
        steps, totals["decoded"] / totals["pixels"], movable, offline_bytes, totals["bytes"] // totals["images"]
    )


def _could_run_offline(step: Transform) -> bool:
    """A plain function is not vouched for: it may draw from a global generator."""
    return not step.is_random and all(isinstance(each, Geometric | Pixel | Compose) for each in step.walk())


def _watched_again(value: Any, events: Counter[str]) -> Any:
    """A step that hands back another scene, or a plain sample, has had the pixels."""
    sample = finished(value)
    image = sample.get("image") if isinstance(sample, DataSample) else None
    if not isinstance(image, np.ndarray) or image.dtype != np.uint8:
        return sample
    scene = Scene.of(sample)
    scene.image = _WatchedView(scene.image.pixels(), events)
    return scene

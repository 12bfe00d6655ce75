"""Transforms that look at the boxes."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from shardforge.errors import TransformError
from shardforge.imaging.view import Size
from shardforge.options import Count, NonNegative, Positive, options
from shardforge.registry import register
from shardforge.structures import InstanceData
from shardforge.transforms.base import Random, Run, Transform, make_move
from shardforge.transforms.moves import Crop
from shardforge.transforms.rng import Rng
from shardforge.transforms.scene import Scene

_MAX_OPTIONS_TRIED = 100


@register
@options
class RandomIoUCrop(Random, Transform):
    """SSD's crop: it overlaps some box by at least one of `sampler_options`, where 1 or more means no crop.

    Instances whose centre lies outside the crop are dropped. An image without boxes is left as it is.
    """

    min_scale: Annotated[float, Field(gt=0, le=1)] = 0.3
    max_scale: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_aspect_ratio: Positive = 0.5
    max_aspect_ratio: Positive = 2.0
    sampler_options: Annotated[list[NonNegative], Field(min_length=1)] | None = None
    trials: Count = 40

    def __post_init__(self) -> None:
        if self.min_scale > self.max_scale or self.min_aspect_ratio > self.max_aspect_ratio:
            raise ValueError(f"{self}: a minimum is above its maximum.")

    def apply(self, value: Any, run: Run) -> Scene:
        scene = Scene.of(value)
        instances = _instances(scene, self)
        if len(instances) and (drawn := self.draw(scene.image.size, np.asarray(instances["bboxes"]), run.rng)):
            crop, kept = drawn
            _keep(scene, instances, kept)
            make_move(scene, crop, run)
        return scene

    def draw(self, size: Size, boxes_xyxy: np.ndarray, rng: Rng) -> tuple[Crop, np.ndarray] | None:
        """Return a crop and which boxes have their centre in it, or None for no crop."""
        lows, highs = boxes_xyxy[:, :2], boxes_xyxy[:, 2:]
        centres, areas, sides = (lows + highs) / 2, (highs - lows).prod(axis=1), np.array(size[::-1])
        for _ in range(_MAX_OPTIONS_TRIED):
            if (least := rng.choice(self.sampler_options or (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0))) >= 1:
                break
            # All trials at once, as [trial, box, axis]. The first that passes is taken.
            shares, places = rng.numpy.random((2, self.trials, 1, 2))
            extents = (sides * (self.min_scale + (self.max_scale - self.min_scale) * shares)).astype(np.int64)
            starts = ((sides - extents) * places).astype(np.int64)
            stops, (widths, heights) = starts + extents, extents[:, 0].T
            inside = ((starts < centres) & (centres < stops)).all(axis=2)
            shared = (np.minimum(stops, highs) - np.maximum(starts, lows)).clip(0).prod(axis=2)
            overlapping = shared >= least * (areas + (widths * heights)[:, None] - shared)
            shaped = (self.min_aspect_ratio * heights <= widths) & (widths <= self.max_aspect_ratio * heights)
            for trial in np.flatnonzero(shaped & (inside & overlapping).any(axis=1)):
                (left, top), (width, height) = starts[trial, 0].tolist(), extents[trial, 0].tolist()
                return Crop(left, top, Size(height, width)), inside[trial]
        return None


@register
@options
class SanitizeBoundingBoxes(Transform):
    """Drop the instances whose box has a side under `min_size`, an area under `min_area`, or lies off the image."""

    min_size: Positive = 1.0
    min_area: Positive = 1.0

    def apply(self, value: Any, run: Run) -> Scene:
        scene = Scene.of(value)
        instances = _instances(scene, self)
        boxes, (height, width) = np.asarray(instances["bboxes"]), scene.image.size
        extents = boxes[:, 2:] - boxes[:, :2]
        # Rounding can leave a box that touches the edge a hair outside it.
        inside = ((boxes >= -1e-2) & (boxes <= np.array([width, height] * 2) + 1e-2)).all(axis=1)
        _keep(
            scene, instances, inside & (extents >= self.min_size).all(axis=1) & (extents.prod(axis=1) >= self.min_area)
        )
        return scene


def _instances(scene: Scene, step: Transform) -> InstanceData:
    instances = scene.with_points().get("gt_instances")
    if instances is None or "bboxes" not in instances or "box_format" in instances:
        raise TransformError(
            f"{type(step).__name__} needs gt_instances with bboxes in pixels, which this sample lacks."
        )
    return instances


def _keep(scene: Scene, instances: InstanceData, kept: np.ndarray) -> None:
    if not kept.all():
        scene.with_points()["gt_instances"] = instances[kept]

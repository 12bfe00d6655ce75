"""The step from 8-bit pixels to a model's input."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardforge.errors import TransformError
from shardforge.imaging.resample import Scaling
from shardforge.imaging.view import is_float_image
from shardforge.options import options
from shardforge.registry import register
from shardforge.structures import DataSample
from shardforge.structures.boxes import to_relative_cxcywh
from shardforge.transforms.base import Run, Transform
from shardforge.transforms.parameters import PerChannel
from shardforge.transforms.scene import Scene, as_sample


@register
@options
class Normalize(Transform):
    """Make the image float32 [3,H,W] with the values (v / 255 − mean) / std. It comes after other built-in steps.

    Boxes stay pixel corners unless `normalize_boxes` asks for DETR's (centre x, centre y, w, h), from 0 to 1.
    """

    mean: PerChannel = (0.485, 0.456, 0.406)
    std: PerChannel = (0.229, 0.224, 0.225)
    normalize_boxes: bool = False

    def __post_init__(self) -> None:
        if min(self.std) <= 0:
            raise ValueError(f"Normalize: std is {self.std}, but it should be greater than 0.")
        if max(self.mean) > 1:
            raise ValueError(f"Normalize: mean is {self.mean}, but pixels run from 0 to 1. Divide mean and std by 255.")
        gain, offset = zip(*((1 / (255 * std), -mean / std) for mean, std in zip(self.mean, self.std)))
        self.scaling = Scaling(gain, offset)

    def apply(self, value: Any, run: Run) -> Any:
        if type(value) is not Scene and isinstance(value, Mapping) and is_float_image(value.get("image")):
            image = value["image"]
            sample = as_sample(value)
            sample.image = (image - image.new_tensor(self.mean)[:, None, None]) / image.new_tensor(self.std)[
                :, None, None
            ]
            if self.normalize_boxes:
                _normalize_boxes(sample, image.shape[1:])
            return sample
        scene = Scene.of(value)
        if scene.image.scaling:
            raise TransformError("The image is already normalised. Keep one Normalize.")
        scene.image.scaling = self.scaling
        if self.normalize_boxes:
            _normalize_boxes(scene.with_points(), scene.image.size)
        return scene


def normalises(step: Transform) -> bool:
    """Whether a step is, or holds, a `Normalize`."""
    return any(isinstance(each, Normalize) for each in step.walk())


def _normalize_boxes(sample: DataSample, size: tuple[int, ...]) -> None:
    if (instances := sample.get("gt_instances")) is not None:
        sample.gt_instances = instances = instances.clone()
        instances.bboxes = to_relative_cxcywh(np.asarray(instances.bboxes), size)
        instances.set_metainfo({"box_format": "relative_cxcywh"})

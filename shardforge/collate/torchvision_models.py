"""Batches for torchvision's detection models."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardforge.collate.base import Collate, required
from shardforge.collate.detection import as_tensors, target_of, with_origins
from shardforge.collate.images import OnDevice, StackedImages, Stacker
from shardforge.errors import TransformError
from shardforge.imaging.view import ImageView, is_float_image
from shardforge.options import options
from shardforge.registry import COLLATES, register
from shardforge.structures import DataSample


@register(group=COLLATES)
@options
class Torchvision(Collate):
    """`image`: a list of unpadded images in [0,1]. `target`: B dicts whose labels count from 1, as 0 is background."""

    def check_normalised(self) -> None:
        raise TransformError(
            "torchvision's detection models normalise by themselves, so the Torchvision collate takes no Normalize. "
            "Remove that step."
        )

    def assemble(self, samples: Sequence[DataSample], stack: Stacker) -> dict[str, Any]:
        images, sizes, targets = [], [], []
        for sample in samples:
            image = required(sample, "image", self)
            if image.scaling if type(image) is ImageView else is_float_image(image) and image.min() < 0:
                self.check_normalised()
            alone = stack([image])
            target = target_of(sample, alone.sizes[0], self)
            target["labels"] = target["labels"] + 1
            if "masks" in target:
                target["masks"] = np.asarray(target["masks"]).astype(bool, copy=False).view(np.uint8)
            images.append(_first_of(alone))
            sizes += alone.sizes
            targets.append(as_tensors(target))
        return with_origins({"image": images, "target": targets}, samples, sizes, first_label=1)


def _first_of(images: StackedImages) -> OnDevice:
    return OnDevice(lambda device: images.to(device)[0])

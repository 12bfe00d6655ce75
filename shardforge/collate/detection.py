"""Batches for detectors, as DETR takes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardforge.collate.base import Collate, required, with_keys_and_extras
from shardforge.collate.extras import as_tensor_if_numeric
from shardforge.collate.images import OnDevice, Stacker
from shardforge.imaging.view import Size
from shardforge.options import options
from shardforge.registry import COLLATES, register
from shardforge.structures import DataSample

DETECTION_FIELDS = {"gt_instances", "ignored_instances"}
_INT64 = range(-(1 << 63), 1 << 63)


@register(group=COLLATES)
@options
class Detection(Collate):
    """`image`, padded at the right and bottom to a multiple of `size_divisor`; `pad_mask`; and B `target` dicts."""

    size_divisor: int = 1

    def assemble(self, samples: Sequence[DataSample], stack: Stacker) -> dict[str, Any]:
        images = stack([sample["image"] for sample in samples], self.size_divisor)
        targets = [detection_target(sample, size, self) for sample, size in zip(samples, images.sizes)]
        batch = {"image": images, "pad_mask": OnDevice(images.pad_mask), "target": targets}
        return with_keys_and_extras(batch, samples, DETECTION_FIELDS)


def detection_target(sample: DataSample, size: Size, collate: Collate) -> dict[str, Any]:
    """Return `boxes`, every other column of `gt_instances`, `iscrowd`, `image_id`, `orig_size` and `size`."""
    columns = dict(required(sample, "gt_instances", collate).items())
    columns.pop("flip_indices", None)
    target = {"boxes": columns.pop("bboxes"), **columns}
    target.setdefault("iscrowd", np.zeros(len(target["boxes"]), np.int64))
    image_id = sample.get("img_id")
    target["image_id"] = np.array([image_id]) if type(image_id) is int and image_id in _INT64 else image_id
    target["orig_size"], target["size"] = np.array(sample.get("ori_shape", size)), np.array(size)
    return {name: as_tensor_if_numeric(value) for name, value in target.items()}

"""Batches for detectors, as DETR takes them, and the parts that the other detection layouts share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardforge.collate.base import Collate, required, with_keys_and_extras
from shardforge.collate.extras import as_tensor_if_numeric
from shardforge.collate.images import OnDevice, Stacker
from shardforge.errors import TransformError
from shardforge.imaging.view import Size
from shardforge.imaging.warp import IDENTITY
from shardforge.options import options
from shardforge.registry import COLLATES, register
from shardforge.structures import DataSample

_INT64 = range(-(1 << 63), 1 << 63)


@register(group=COLLATES)
@options
class Detection(Collate):
    """`image`, padded at the right and bottom to a multiple of `size_divisor`; `pad_mask`; and B `target` dicts."""

    size_divisor: int = 1

    def assemble(self, samples: Sequence[DataSample], stack: Stacker) -> dict[str, Any]:
        images = stack([required(sample, "image", self) for sample in samples], self.size_divisor)
        targets = [as_tensors(target_of(sample, size, self)) for sample, size in zip(samples, images.sizes)]
        batch = {"image": images, "pad_mask": OnDevice(images.pad_mask), "target": targets}
        return with_origins(batch, samples, images.sizes)


def target_of(sample: DataSample, size: Size, collate: Collate) -> dict[str, Any]:
    """Return `boxes`, every other column of `gt_instances`, `iscrowd`, `image_id`, `orig_size` and `size`."""
    columns = dict(required(sample, "gt_instances", collate).items())
    if lacking := {"bboxes", "labels"} - columns.keys():
        raise TransformError(f"The gt_instances of {sample.get('key')} have no {min(lacking)}. Keep that column.")
    columns.pop("flip_indices", None)
    target = {"boxes": columns.pop("bboxes"), **columns}
    target.setdefault("iscrowd", np.zeros(len(target["boxes"]), np.int64))
    image_id = sample.get("img_id")
    target["image_id"] = np.array([image_id]) if type(image_id) is int and image_id in _INT64 else image_id
    target["orig_size"], target["size"] = np.array(sample.get("ori_shape", size)), np.array(size)
    return target


def has_relative_boxes(sample: DataSample) -> bool:
    """Whether `Normalize` has already turned the boxes into DETR's format."""
    return sample["gt_instances"].get("box_format") == "relative_cxcywh"


def as_tensors(target: dict[str, Any]) -> dict[str, Any]:
    return {name: as_tensor_if_numeric(value) for name, value in target.items()}


def with_origins(
    batch: dict[str, Any], samples: Sequence[DataSample], sizes: Sequence[Size], first_label: int = 0
) -> dict[str, Any]:
    """Add `key`, the users' fields, and `origin`: what `coco_results` needs to map each image's predictions back."""
    batch["origin"] = [
        {
            "image_id": sample.get("img_id"),
            "orig_size": tuple(sample.get("ori_shape", size)),
            "size": tuple(size),
            "from_original": sample.get("from_original", IDENTITY),
            "first_label": first_label,
        }
        for sample, size in zip(samples, sizes)
    ]
    return with_keys_and_extras(batch, samples, {"gt_instances", "ignored_instances"})

"""Batches for the DETR family in Hugging Face Transformers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shardforge.collate.base import Collate, required
from shardforge.collate.detection import as_tensors, has_relative_boxes, target_of, with_origins
from shardforge.collate.images import OnDevice, Stacker
from shardforge.options import options
from shardforge.registry import COLLATES, register
from shardforge.structures import DataSample
from shardforge.structures.boxes import to_relative_cxcywh


@register(group=COLLATES)
@options
class HFDetr(Collate):
    """`pixel_values`, `pixel_mask` (1 on the image) and `labels`, with boxes as cxcywh shares of the unpadded image."""

    size_divisor: int = 1

    def assemble(self, samples: Sequence[DataSample], stack: Stacker) -> dict[str, Any]:
        images = stack([required(sample, "image", self) for sample in samples], self.size_divisor)
        labels = []
        for sample, size in zip(samples, images.sizes):
            target = target_of(sample, size, self)
            target["class_labels"] = target.pop("labels")
            if not has_relative_boxes(sample):
                target["boxes"] = to_relative_cxcywh(np.asarray(target["boxes"]), size)
            labels.append(as_tensors(target))
        mask = OnDevice(lambda device: images.pad_mask(device, torch.int64, on_padding=0))
        return with_origins({"pixel_values": images, "pixel_mask": mask, "labels": labels}, samples, images.sizes)

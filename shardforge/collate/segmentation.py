"""Batches for semantic segmentation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shardforge.collate.base import Collate, required, with_keys_and_extras
from shardforge.collate.images import OnDevice, Stacker, send
from shardforge.errors import TransformError
from shardforge.options import options
from shardforge.registry import COLLATES, register
from shardforge.structures import DataSample
from shardforge.structures.sample import ignore_index_of


@register(group=COLLATES)
@options
class Segmentation(Collate):
    """`image` and `pad_mask` as for detection, and `target`: int64 [B,H,W], with the ignore value on padding."""

    size_divisor: int = 1

    def assemble(self, samples: Sequence[DataSample], stack: Stacker) -> dict[str, Any]:
        images = stack([required(sample, "image", self) for sample in samples], self.size_divisor)
        maps = [np.asarray(required(sample, "gt_sem_seg", self)) for sample in samples]
        ignored = [ignore_index_of(sample) for sample in samples]
        # Labels travel in their own narrow type, and are widened on the device.
        narrow = np.result_type(*maps, *map(np.min_scalar_type, ignored))
        labels = np.empty((len(maps), *images.host.shape[2:]), narrow)
        for sample, out, values, size, ignore in zip(samples, labels, maps, images.sizes, ignored):
            if values.shape not in (size, (1, *size)) or values.dtype.kind not in "biu":
                raise TransformError(
                    f"The gt_sem_seg of {sample.get('key')} is {values.dtype} {list(values.shape)}, but it must be "
                    f"integers of the image's size, {list(size)}."
                )
            out[: size.height, : size.width] = values
            out[size.height :] = out[:, size.width :] = ignore
        target = OnDevice(lambda device: send(torch.from_numpy(labels), device).long())
        batch = {"image": images, "pad_mask": OnDevice(images.pad_mask), "target": target}
        return with_keys_and_extras(batch, samples, {"gt_sem_seg"})

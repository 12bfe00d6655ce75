"""Batches for classifiers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shardforge.collate.base import Collate, required, with_keys_and_extras
from shardforge.collate.images import StackedImages, Stacker
from shardforge.errors import TransformError
from shardforge.options import options
from shardforge.registry import COLLATES, register
from shardforge.structures import DataSample


@register(group=COLLATES)
@options
class Classification(Collate):
    """`image` [B,3,H,W] and `target`, int64 [B]."""

    def assemble(self, samples: Sequence[DataSample], stack: Stacker) -> dict[str, Any]:
        labels = [required(sample, "gt_label", self) for sample in samples]
        try:
            target = np.array([label if type(label) is int else np.asarray(label).item() for label in labels])
            target = target.astype(np.int64, casting="safe")
        except (TypeError, ValueError):
            raise TransformError(f"Classification needs one whole gt_label for each sample, found {labels}.") from None
        images = stack([required(sample, "image", self) for sample in samples])
        return with_keys_and_extras(labelled_batch(images, target), samples, {"gt_label"})


def labelled_batch(images: StackedImages, labels: np.ndarray) -> dict[str, Any]:
    return {"image": images, "target": torch.from_numpy(labels)}

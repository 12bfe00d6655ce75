"""COCO's three forms of segmentation, as run-lengths."""

from collections import Counter
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask


def segmentation_runs(segmentation: Any, height: int, width: int, counts: Counter[str]) -> np.ndarray:
    """Return the runs of a list of polygons, or of either form of RLE. They equal those of pycocotools."""
    if isinstance(segmentation, dict):
        if list(segmentation["size"]) != [height, width]:
            raise ValueError(f"its mask's size is {segmentation['size']}, but the image's is {[height, width]}")
        encoded = segmentation["counts"]
        runs = _decompress(encoded.encode()) if isinstance(encoded, str) else np.array(encoded, np.int64)
    else:
        polygons = [polygon for polygon in segmentation if len(polygon) >= 6]
        if too_short := len(segmentation) - len(polygons):
            counts["polygons dropped: under 3 points"] += too_short
        if not polygons:
            return np.array([height * width], np.uint32)
        runs = _decompress(coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))["counts"])
    if runs.sum() != height * width or runs.min() < 0:
        raise ValueError(f"its mask's runs do not add up to the image's {width}×{height} pixels")
    return runs.astype(np.uint32)


def _decompress(text: bytes) -> np.ndarray:
    """Each number is groups of 5 bits, lowest first. From the fourth on, it is a difference from the last but one."""
    groups = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(groups & 32 == 0)
    if not len(ends) or ends[-1] != len(groups) - 1:
        raise ValueError("its compressed mask is cut short")
    lengths = np.diff(ends, prepend=-1)
    starts = ends - lengths + 1
    groups[ends] -= (groups[ends] & 16) << 1
    values = np.where(groups < 0, groups, groups & 31) << 5 * (np.arange(len(groups)) - np.repeat(starts, lengths))
    runs = np.add.reduceat(values, starts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs

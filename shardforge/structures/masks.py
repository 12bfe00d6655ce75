"""Instance masks in their compact form."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class RunLengthMasks:
    """N masks of one size. Each is COCO's counts as uint32: alternating runs, zeros first, down the columns."""

    __slots__ = ("height", "runs", "width")

    def __init__(self, height: int, width: int, runs: Sequence[np.ndarray]) -> None:
        self.height, self.width, self.runs = height, width, list(runs)

    @classmethod
    def from_array(cls, masks: Any) -> "RunLengthMasks":
        """Encode an [N,H,W] array, in which any value but zero is set."""
        masks = np.asarray(masks, dtype=bool)
        _, height, width = masks.shape
        edges = (np.flatnonzero(np.diff(mask.ravel("F"), prepend=False)) for mask in masks)
        return cls(height, width, [np.diff(each, prepend=0, append=height * width).astype(np.uint32) for each in edges])

    def to_array(self) -> np.ndarray:
        """Decode to bool [N,H,W]."""
        masks = np.empty(self.shape, bool)
        for mask, runs in zip(masks, self.runs):
            mask[:] = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(self.width, self.height).T
        return masks

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.runs), self.height, self.width

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, rows: slice) -> "RunLengthMasks":
        if not isinstance(rows, slice):
            raise TypeError("RunLengthMasks takes slices only. Call to_array() for the pixels.")
        return RunLengthMasks(self.height, self.width, self.runs[rows])

    @staticmethod
    def cat(parts: Sequence["RunLengthMasks"]) -> "RunLengthMasks":
        """Join masks of one size."""
        if len(sizes := {(part.height, part.width) for part in parts}) != 1:
            raise ValueError(f"Cannot join masks of the sizes {sorted(sizes)}.")
        return RunLengthMasks(*sizes.pop(), [runs for part in parts for runs in part.runs])

    def __repr__(self) -> str:
        return f"RunLengthMasks(shape={self.shape})"

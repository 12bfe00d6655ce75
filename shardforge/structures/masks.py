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
    def from_array(
        cls, masks: Any, canvas: tuple[int, int] | None = None, corner: tuple[int, int] = (0, 0)
    ) -> "RunLengthMasks":
        """Encode an [N,H,W] array, in which any value but zero is set.

        With `canvas` (height, width), the masks are first placed on one of that size, at `corner` (top, left).
        """
        masks = np.asarray(masks, dtype=bool)
        height, width = canvas or masks.shape[1:]
        return cls(height, width, [_runs(mask, height, width, *corner) for mask in masks])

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


def _runs(mask: np.ndarray, height: int, width: int, top: int, left: int) -> np.ndarray:
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not len(rows):
        return np.array([height * width], np.uint32)
    box = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    framed = np.zeros((box.shape[1], box.shape[0] + 2), bool)
    framed[:, 1:-1] = box.T
    x, y = np.divmod(np.flatnonzero(framed[:, 1:] != framed[:, :-1]), box.shape[0] + 1)
    # A run that ends at the foot of one column and one that starts at the head of the next are the same run.
    edges, repeats = np.unique((x + left + columns[0]) * height + y + top + rows[0], return_counts=True)
    edges = edges[(repeats == 1) & (edges < height * width)]
    return np.diff(edges, prepend=0, append=height * width).astype(np.uint32)

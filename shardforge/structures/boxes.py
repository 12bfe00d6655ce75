"""Conversions between box formats."""

import numpy as np


def to_relative_cxcywh(boxes_xyxy: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Turn [N,4] pixel corners into (centre x, centre y, width, height) as shares of `size` (height, width)."""
    low, high = boxes_xyxy[:, :2], boxes_xyxy[:, 2:]
    return np.concatenate([(low + high) / 2, high - low], axis=1) / np.array([size[1], size[0]] * 2, np.float32)

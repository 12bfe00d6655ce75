"""Moving boxes and keypoints."""

import numpy as np

from shardforge.imaging.view import Size
from shardforge.structures import InstanceData
from shardforge.transforms.moves import Matrix, Move


def move_points(instances: InstanceData, move: Move, before: Size, after: Size) -> InstanceData:
    """Return a table with `bboxes`, `area` and `keypoints` moved, less the instances whose box a cut emptied."""
    if not len(instances):
        return instances
    matrix = move.matrix(before)
    determinant = matrix[0] * matrix[4] - matrix[1] * matrix[3]
    columns, kept = dict(instances.items()), None
    if "area" in columns and abs(determinant) != 1:
        columns["area"] = np.asarray(columns["area"], np.float32) * np.float32(abs(determinant))
    if "bboxes" in columns:
        columns["bboxes"] = boxes = move_boxes(np.asarray(columns["bboxes"], np.float32), matrix)
        if move.cuts:
            np.minimum(np.maximum(boxes, 0, out=boxes), np.array(after[::-1] * 2, np.float32), out=boxes)
            extents = boxes[:, 2:] - boxes[:, :2]
            kept = (extents > 0).all(axis=1)
            if "area" in columns:
                columns["area"] = extents[:, 0] * extents[:, 1]
    if "keypoints" in columns:
        keypoints = _move_keypoints(np.asarray(columns["keypoints"], np.float32), matrix, after if move.cuts else None)
        if determinant < 0 and "flip_indices" in columns:
            keypoints = np.take_along_axis(keypoints, np.asarray(columns["flip_indices"])[:, :, None], axis=1)
        columns["keypoints"] = keypoints
    moved = instances.from_groups(instances.metainfo, columns)
    return moved if kept is None or kept.all() else moved[kept]


def move_boxes(boxes_xyxy: np.ndarray, matrix: Matrix) -> np.ndarray:
    """Return the [N,4] boxes that enclose the moved ones."""
    a, b, c, d, e, f = matrix
    if b == d == 0 and a > 0 and e > 0:
        return boxes_xyxy * np.array((a, e, a, e), boxes_xyxy.dtype) + np.array((c, f, c, f), boxes_xyxy.dtype)
    x, y = boxes_xyxy[:, [0, 2, 0, 2]], boxes_xyxy[:, [1, 1, 3, 3]]
    corners = np.stack([a * x + b * y + c, d * x + e * y + f], axis=1)
    return np.concatenate([corners.min(axis=2), corners.max(axis=2)], axis=1)


def _move_keypoints(keypoints: np.ndarray, matrix: Matrix, bounds: Size | None) -> np.ndarray:
    """Move [N,K,3] rows of (x, y, visibility). Those unlabelled, or now out of `bounds`, are all zero, as in COCO."""
    a, b, c, d, e, f = matrix
    x, y, visibility = np.moveaxis(keypoints, -1, 0)
    x, y = a * x + b * y + c, d * x + e * y + f
    labelled = visibility > 0
    if bounds:
        labelled &= (x >= 0) & (x <= bounds.width) & (y >= 0) & (y <= bounds.height)
    return np.where(labelled[..., None], np.stack([x, y, visibility], axis=-1), np.float32(0))

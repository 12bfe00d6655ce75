"""Moving boxes and keypoints."""

import numpy as np

from shardforge.imaging.view import Size
from shardforge.structures import InstanceData
from shardforge.transforms.moves import Crop, Matrix, Move

# Rounding can leave this much of a box that a cut removed. The next flip could then make its two sides equal.
_SLIVER = 0.005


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
            columns["bboxes"] = cut = clip_boxes(boxes, after)
            kept = have_area(cut)
            if "area" in columns and isinstance(move, Crop):  # As in DETR.
                columns["area"] = box_areas(cut)
            elif "area" in columns:  # A turned box outgrows its object, so its own area will not do.
                columns["area"] = scaled_area(columns["area"], box_areas(boxes), box_areas(cut))
    if "keypoints" in columns:
        a, b, c, d, e, f = matrix
        x, y, _ = np.moveaxis(np.asarray(columns["keypoints"], np.float64), -1, 0)
        bounds = after if move.cuts else None
        columns["keypoints"] = place_keypoints(instances, a * x + b * y + c, d * x + e * y + f, bounds, determinant < 0)
    moved = instances.from_groups(instances.metainfo, columns)
    return moved if kept is None or kept.all() else moved[kept]


def clip_boxes(boxes_xyxy: np.ndarray, size: Size) -> np.ndarray:
    """Return a clipped copy of [N,4] float32 boxes. Emptied ones stay."""
    return np.minimum(np.maximum(boxes_xyxy, 0), np.array(size[::-1] * 2, np.float32))


def have_area(boxes_xyxy: np.ndarray) -> np.ndarray:
    return (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2] > _SLIVER).all(axis=1)


def box_areas(boxes_xyxy: np.ndarray) -> np.ndarray:
    return (boxes_xyxy[:, 2] - boxes_xyxy[:, 0]) * (boxes_xyxy[:, 3] - boxes_xyxy[:, 1])


def scaled_area(area: np.ndarray, box_area_before: np.ndarray, box_area_after: np.ndarray) -> np.ndarray:
    return np.asarray(area, np.float32) * (box_area_after / np.where(box_area_before > 0, box_area_before, 1))


def move_boxes(boxes_xyxy: np.ndarray, matrix: Matrix) -> np.ndarray:
    """Return the [N,4] boxes that enclose the moved ones."""
    a, b, c, d, e, f = matrix
    if b == d == 0 and a > 0 and e > 0:
        return boxes_xyxy * np.array((a, e, a, e), boxes_xyxy.dtype) + np.array((c, f, c, f), boxes_xyxy.dtype)
    x, y = boxes_xyxy[:, [0, 2, 0, 2]], boxes_xyxy[:, [1, 1, 3, 3]]
    corners = np.stack([a * x + b * y + c, d * x + e * y + f], axis=1)
    return np.concatenate([corners.min(axis=2), corners.max(axis=2)], axis=1)


def place_keypoints(
    instances: InstanceData, x: np.ndarray, y: np.ndarray, bounds: Size | None, mirrored: bool
) -> np.ndarray:
    """Return the table's [N,K,3] keypoints at new places. Those unlabelled or out of `bounds` are zero, as in COCO."""
    visibility = np.asarray(instances.keypoints, np.float32)[..., 2]
    labelled = visibility > 0
    if bounds:
        labelled &= (x >= 0) & (x <= bounds.width) & (y >= 0) & (y <= bounds.height)
    keypoints = np.where(labelled[..., None], np.stack([x, y, visibility], axis=-1, dtype=np.float32), np.float32(0))
    if mirrored and "flip_indices" in instances:
        return np.take_along_axis(keypoints, np.asarray(instances.flip_indices)[:, :, None], axis=1)
    return keypoints

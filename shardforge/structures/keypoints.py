"""How a sample for graph matching holds its keypoints: as a table with one row for each."""

from collections.abc import Sequence

import numpy as np

from shardforge.structures.instances import InstanceData

KEYPOINTS_FIELD = "gt_keypoints"
# How far a keypoint may lie beyond the left or top edge, as a share of the image's side.
EDGE_TOLERANCE = 1e-5


def keypoint_table(points: np.ndarray, names: Sequence[str]) -> InstanceData:
    """Return `names`, and `keypoints` as [n,1,3] rows of (x, y, visibility), the shape that transforms move.

    They stay float64: rounding would bend a slanted line of points, and so change its triangulation.
    """
    keypoints = np.ones((len(points), 1, 3))
    keypoints[:, 0, :2] = points
    return InstanceData(keypoints=keypoints, names=list(names))

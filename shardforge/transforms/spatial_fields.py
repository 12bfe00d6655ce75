"""Which of a sample's fields lie in the image's frame, and so must follow it."""

from typing import Any

import numpy as np

from shardforge.errors import TransformError
from shardforge.imaging.view import Size
from shardforge.structures import DataSample, InstanceData
from shardforge.structures.sample import ignore_index_of

_MAP_ENDINGS = ("_seg", "_map", "mask")
_UNMOVABLE_NAMES = frozenset(("bbox", "bboxes", "boxes", "gt_bboxes", "keypoints", "masks", "points", "polygons"))
_MOVED_COLUMNS = frozenset(("bboxes", "keypoints", "masks"))


def is_map(name: str, value: Any) -> bool:
    """Whether a sample's field is a value per pixel: a label map, a mask or a depth map."""
    return name.endswith(_MAP_ENDINGS) and len(getattr(value, "shape", ())) >= 2


def map_fill(sample: DataSample, name: str) -> int:
    """The value that a map takes on padding."""
    return ignore_index_of(sample) if name.endswith("_seg") else 0


def _check_fill(name: str, values: np.ndarray, fill: int) -> None:
    if np.array(fill).astype(values.dtype) != fill:
        raise TransformError(
            f"{name} is {values.dtype}, which cannot hold {fill}, the value that marks padding. Store it in a wider "
            "type, or set the sample's meta `ignore_index`."
        )


def check_spatial_fields(sample: DataSample, size: Size) -> bool:
    """Return whether anything besides the image must move. Raise for a field that should move but cannot."""
    found = False
    for name, value in sample.items():
        if isinstance(value, InstanceData):
            _check_instances(name, value, size)
            found = True
        elif name == "gt_label":
            continue
        elif is_map(name, value):
            _check_shape(name, value, (..., *size))
            _check_fill(name, np.asarray(value), map_fill(sample, name))
            found = True
        elif name in _UNMOVABLE_NAMES or _is_image_sized(value, size):
            raise TransformError(
                f"A geometric transform cannot move the field {name!r} with the image. Put boxes, masks and keypoints "
                "in an InstanceData, give a per-pixel array a name that ends in '_seg' or '_map', or make the field "
                "meta if it must stay as it is."
            )
    return found


def _check_instances(name: str, instances: InstanceData, size: Size) -> None:
    shapes = {"bboxes": (None, 4), "keypoints": (None, None, 3), "masks": (None, *size)}
    if "keypoints" in instances and "flip_indices" in instances:
        _check_shape(f"{name}.flip_indices", instances.flip_indices, np.shape(instances.keypoints)[:2])
    for column, value in instances.items():
        if column in _MOVED_COLUMNS:
            _check_shape(f"{name}.{column}", value, shapes[column])
        elif column in _UNMOVABLE_NAMES or _is_image_sized(value, size, leading_axes=1):
            raise TransformError(
                f"A geometric transform cannot move {name}.{column} with the image. It moves the columns "
                f"{', '.join(sorted(_MOVED_COLUMNS))}: use one of these names, or remove the column first."
            )


def _is_image_sized(value: Any, size: Size, leading_axes: int = 0) -> bool:
    shape = tuple(getattr(value, "shape", ()))[leading_axes:]
    return size in (shape[:2], shape[-2:])


def _check_shape(name: str, value: Any, wanted: tuple[Any, ...]) -> None:
    """In `wanted`, None is any length, and a leading ellipsis any number of axes."""
    shape = tuple(getattr(value, "shape", ()))
    found, expected = (shape[1 - len(wanted) :], wanted[1:]) if wanted[0] is ... else (shape, wanted)
    if len(found) != len(expected) or any(length not in (None, actual) for actual, length in zip(found, expected)):
        text = ", ".join("…" if length in (None, ...) else str(length) for length in wanted)
        what = f"has the shape {list(shape)}" if shape else f"is a {type(value).__name__}"
        raise TransformError(f"{name} must be an array of shape [{text}] to move with the image, but it {what}.")

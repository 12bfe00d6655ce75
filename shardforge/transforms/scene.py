"""A sample on its way through built-in transforms. Nothing is rendered or moved until something needs it."""

import copy
import math
import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from shardforge.errors import TransformError
from shardforge.imaging.buffers import BufferPool
from shardforge.imaging.view import ImageView, Size, as_pixels
from shardforge.imaging.warp import IDENTITY
from shardforge.structures import DataSample, InstanceData, RunLengthMasks
from shardforge.transforms.maps import move_map, move_masks
from shardforge.transforms.moves import Flip, Move, chain
from shardforge.transforms.points import move_points
from shardforge.transforms.spatial_fields import check_spatial_fields, is_map, map_fill

# A few bytes of runs can stand for any number of pixels.
_SMALL_MASK_PIXELS = 1 << 20
_DIRECTIONS = (None, "horizontal", "vertical", "diagonal")


class Scene:
    """Owns `fields`, a sample without its image, and changes it in place. The arrays in it are only ever replaced."""

    __slots__ = ("_fields", "_has_spatial_fields", "_path", "_points_done", "image")

    def __init__(self, fields: DataSample, image: ImageView) -> None:
        self._fields, self.image = fields, image
        self._path: list[tuple[Move, Size]] = []
        self._points_done = 0
        self._has_spatial_fields: bool | None = None

    @classmethod
    def of(cls, value: Any) -> "Scene":
        """Return `value` if it is a scene, or else a scene that leaves that sample untouched."""
        if type(value) is Scene:
            return value
        fields = as_sample(value)
        return cls(fields, ImageView(as_pixels(fields.pop("image"))))

    @property
    def is_as_stored(self) -> bool:
        """Whether this is a sample straight from a shard."""
        return self.image.is_encoded and self._has_spatial_fields is None

    def move(self, move: Move) -> None:
        self._refuse_if_normalised()
        size = self.image.size
        if self._has_spatial_fields is None:
            self._has_spatial_fields = check_spatial_fields(self._fields, size)
        self._path.append((move, size))
        move.move_image(self.image)

    def pixels(self) -> np.ndarray:
        """Return RGB uint8 [H,W,3], which must not be written to. Hand new pixels to `image.replace`."""
        self._refuse_if_normalised()
        return self.image.pixels()

    def _refuse_if_normalised(self) -> None:
        if self.image.scaling:
            raise TransformError("This step needs 8-bit pixels, but it comes after Normalize. Put Normalize last.")

    def with_points(self) -> DataSample:
        """Return the scene's own fields, with boxes, keypoints and meta up to date. Masks and maps may lag behind."""
        fields, pending = self._fields, self._path[self._points_done :]
        if not pending:
            return fields
        self._points_done = len(self._path)
        sizes = [size for _, size in pending[1:]] + [self.image.size]
        for name, value in fields.items():
            if isinstance(value, InstanceData):
                for (move, before), after in zip(pending, sizes):
                    value = move_points(value, move, before, after)
                fields[name] = value
        _record(fields, pending, sizes[-1])
        return fields

    def with_masks(self, buffers: BufferPool | None = None, *, decoded: bool = True) -> DataSample:
        """Return the scene's own fields, all up to date. Unless `decoded`, masks that never moved stay run-lengths."""
        fields, path = self.with_points(), self._path
        for name, value in fields.items():
            if isinstance(value, InstanceData):
                masks = value.get("masks")
                if masks is not None and (path or (decoded and isinstance(masks, RunLengthMasks))):
                    if not path and masks.height * masks.width > max(math.prod(self.image.size), _SMALL_MASK_PIXELS):
                        raise TransformError(
                            f"{name}.masks are {masks.width}×{masks.height} pixels, which is larger than the image. "
                            "Store masks of the image's size."
                        )
                    columns = dict(value.items(), masks=move_masks(masks, path, buffers))
                    fields[name] = value.from_groups(value.metainfo, columns)
            elif path and is_map(name, value):
                fields[name] = move_map(np.asarray(value), path, map_fill(fields, name))
        self._path, self._points_done = [], 0
        return fields

    def finished(self) -> DataSample:
        """Return the sample with its pixels."""
        return self._with_image(self.with_masks(), self.image.finished())

    def ready_for_batch(self, buffers: BufferPool) -> DataSample:
        """Return the sample with its image still a view, for a collate to place."""
        fields = self._fields
        return self._with_image(fields if self._has_spatial_fields is False else self.with_masks(buffers), self.image)

    @staticmethod
    def _with_image(fields: DataSample, image: Any) -> DataSample:
        return fields.from_groups(fields.metainfo, dict(fields.items(), image=image))


def as_sample(value: Any) -> DataSample:
    """Return a shallow copy of a sample, or of a mapping, that has an image."""
    if not isinstance(value, Mapping):
        raise TransformError(f"Expected a sample, found {type(value).__name__}. A step must return the sample.")
    if "image" not in value:
        raise TransformError(f"The sample has no 'image'; its fields are {list(value)}. Keep that field.")
    return copy.copy(value) if isinstance(value, DataSample) else DataSample.from_groups({}, dict(value))


def _record(fields: DataSample, path: list[tuple[Move, Size]], size: Size) -> None:
    """Note in the meta what has happened to the image since it was read from its source."""
    matrix = fields.get("from_original", IDENTITY)
    for move, before in path:
        matrix = matrix and chain(matrix, move.matrix(before))
    original_height, original_width = fields.get("ori_shape", path[0][1])
    meta = {
        "ori_shape": (original_height, original_width),
        "img_shape": tuple(size),
        "scale_factor": (size.width / original_width, size.height / original_height),
        "from_original": matrix,
    }
    if flips := [1 if move.horizontal else 2 for move, _ in path if isinstance(move, Flip)]:
        direction = _DIRECTIONS[reduce(operator.xor, flips, _DIRECTIONS.index(fields.get("flip_direction")))]
        meta |= {"flip": direction is not None, "flip_direction": direction}
    for name, value in meta.items():
        fields.pop(name, None)
        fields.set_field(value, name, field_type="metainfo")

"""Cutting a large image into overlapping tiles, as is done with DOTA's."""

from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from shardforge.backends import cpu
from shardforge.errors import TransformError
from shardforge.options import Positive, Probability, Whole, options
from shardforge.plan.plan import Plan
from shardforge.plan.rows import Rows
from shardforge.registry import register
from shardforge.structures import DataSample, InstanceData
from shardforge.structures.images import Size
from shardforge.structures.sample import ignore_index_of
from shardforge.structures.tile_keys import tile_key
from shardforge.transforms.base import Transform, make_move
from shardforge.transforms.moves import Border, Crop, Scale
from shardforge.transforms.parameters import Fill, HeightWidth, Interpolation

ONLY_OFFLINE = "Tiles makes several samples of one, which only a build can do. Put it in the `offline` list, once."
# A scale at which the image fills no more than this share of a window is left out, unless none does better.
_LEAST_FILLED = 0.6
_ROUNDING = 1e-6


class Window(NamedTuple):
    """A tile's place in the image. It reaches past the right or lower edge only if the image is smaller."""

    left: int
    top: int
    width: int
    height: int


@register
@options
class Tiles(Transform):
    """Cut each image into overlapping tiles, which become samples. It runs only in a recipe's `offline` list.

    Args:
        size: One number for a square, or (height, width).
        overlap: The pixels that neighbours share. At the right and lower edges they share more.
        min_visible: An object of which a tile shows less than this share goes to its `ignored_instances`.
        drop_empty: Leave out tiles with no object or, for a label map, with only class 0 and ignored pixels.
        scales: Cut the image as if it had been resized by each of these factors.
        interpolation: `nearest`, `bilinear`, `bicubic` or `lanczos`.
        pad: Pad an image that is smaller than a tile.
        fill: The padding's colour: one level from 0 to 255, or (red, green, blue).
    """

    needs_bytes = True

    size: HeightWidth = (1024, 1024)
    overlap: Whole = 200
    min_visible: Probability = 0.7
    drop_empty: bool = False
    scales: Annotated[tuple[Positive, ...], Field(min_length=1)] = (1,)
    interpolation: Interpolation = "bilinear"
    pad: bool = True
    fill: Fill = (0, 0, 0)

    def __post_init__(self) -> None:
        for scale in (1, *self.scales):
            if int(self.overlap / scale) >= int(min(self.size) / scale):
                at_scale = f" at the scale {scale:g}" * (scale != 1)
                raise ValueError(f"Tiles: overlap {self.overlap} must be less than size {min(self.size)}{at_scale}.")

    def apply(self, rows: Rows) -> None:
        raise TransformError(ONLY_OFFLINE)

    def windows(self, image: Size) -> list[Window]:
        found, filled = {}, {}
        for scale in self.scales:
            (height, width), overlap = (int(side / scale) for side in self.size), int(self.overlap / scale)
            corners = product(_starts(image.height, height, overlap), _starts(image.width, width, overlap))
            found[height, width] = [Window(left, top, width, height) for top, left in corners]
            filled[height, width] = min(image.height / height, 1) * min(image.width / width, 1)
        best = max(filled.values())
        kept = (size for size, share in filled.items() if share > _LEAST_FILLED or share == best)
        return [window for size in kept for window in found[size]]

    def cut(self, sample: DataSample, counts: Counter[str]) -> Iterator[tuple[dict[str, object], Rows]]:
        """Yield the meta that each tile gains, and a plan that makes it from the sample's pixels."""
        image, objects = Size(*sample.image.shape[:2]), _Objects.of(sample)
        for window in self.windows(image):
            key = tile_key(sample.key, *window)
            meta: dict[str, object] = {"key": key, "source_key": sample.key, "tile": tuple(window)}
            tables = objects.in_window(window, self.min_visible) if objects else {}
            tile = sample.from_groups(sample.metainfo | meta, dict(sample.items(), **tables))
            if self.drop_empty and _is_empty(tile, window):
                counts["tiles dropped: empty"] += 1
                continue
            rows = Rows(Plan.of([tile], None), np.arange(1), cpu)
            self._move(rows, window, image)
            yield meta, rows
        if objects:
            counts["instances dropped: no tile shows enough of them"] += int((~objects.are_shown).sum())

    def _move(self, rows: Rows, window: Window, image: Size) -> None:
        shown = Size(min(window.height, image.height), min(window.width, image.width))
        make_move(rows, Crop(window.left, window.top, shown), rows.size())
        for table in rows.plan.tables():
            if "rboxes" in table.columns:  # As in mmrotate, they stay whole, where a crop would shrink them.
                whole = np.asarray(table.example["rboxes"], np.float32)[table.places]
                table.columns["rboxes"] = whole - np.array([window.left, window.top, 0, 0, 0], np.float32)
        sides = zip(shown, self.size, (window.height, window.width))
        if (scaled := Size(*(max(round(side * wanted / whole), 1) for side, wanted, whole in sides))) != shown:
            make_move(rows, Scale(scaled, self.interpolation), rows.size())
        if self.pad and scaled != self.size:
            border = Border(0, 0, self.size[1] - scaled.width, self.size[0] - scaled.height, self.fill)
            make_move(rows, border, rows.size())


def _starts(length: int, size: int, overlap: int) -> list[int]:
    """The last window is moved back, to end at the edge."""
    return [*range(0, length - size, size - overlap), max(length - size, 0)]


def _is_empty(tile: DataSample, window: Window) -> bool:
    if "gt_instances" in tile:
        return not len(tile["gt_instances"])
    if "gt_sem_seg" not in tile:
        raise TransformError("Tiles has `drop_empty`, but this sample has no gt_instances or gt_sem_seg. Remove that.")
    shown = np.asarray(tile["gt_sem_seg"])[..., window.top :, window.left :][..., : window.height, : window.width]
    return not ((shown != 0) & (shown != ignore_index_of(tile))).any()


class _Objects:
    """An image's `gt_instances`. `are_shown` says which of them some tile has taken so far."""

    def __init__(self, sample: DataSample) -> None:
        self._all: InstanceData = sample["gt_instances"]
        self._ignored: InstanceData = sample.get("ignored_instances", self._all[:0])
        if "rboxes" in self._all:
            self._outlines = _corners(np.asarray(self._all["rboxes"], np.float64))
        else:
            self._outlines = np.asarray(self._all["bboxes"], np.float64)[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
        self._lowest, self._highest = self._outlines.min(axis=1), self._outlines.max(axis=1)
        self._size = np.array(sample.image.shape[1::-1])
        self._areas = _areas_within(self._outlines, np.zeros(2), self._size)
        self.are_shown = np.zeros(len(self._all), bool)

    @classmethod
    def of(cls, sample: DataSample) -> "_Objects | None":
        return cls(sample) if "gt_instances" in sample and "bboxes" in sample["gt_instances"] else None

    def in_window(self, window: Window, min_visible: float) -> dict[str, InstanceData]:
        start = np.array(window[:2])
        stop = np.minimum(start + window[2:], self._size)
        near = np.flatnonzero(((self._lowest < stop) & (self._highest > start)).all(axis=1))
        visible, whole = _areas_within(self._outlines[near], start, stop), self._areas[near]
        is_there = visible > whole * _ROUNDING
        is_enough = is_there & (visible >= whole * (min_visible - _ROUNDING))
        self.are_shown[near[is_enough]] = True
        tables = {"gt_instances": self._all[near[is_enough]]}
        if set(self._ignored.all_keys()) == set(self._all.all_keys()):
            tables["ignored_instances"] = InstanceData.cat([self._ignored, self._all[near[is_there & ~is_enough]]])
        return tables


def _corners(rboxes: np.ndarray) -> np.ndarray:
    cos, sin = np.cos(np.radians(rboxes[:, 4:])), np.sin(np.radians(rboxes[:, 4:]))
    along, across = rboxes[:, 2:3] * (-0.5, 0.5, 0.5, -0.5), rboxes[:, 3:4] * (-0.5, -0.5, 0.5, 0.5)
    return rboxes[:, None, :2] + np.stack([along * cos + across * sin, across * cos - along * sin], axis=-1)


def _areas_within(polygons: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """Return the area that each of [N,K,2] polygons has in a rectangle.

    Each edge is divided where it crosses the line of a side. Pushing all those points into the rectangle then gives an
    outline of the part inside.
    """
    edges = np.roll(polygons, -1, axis=1) - polygons
    crossings = [(side - polygons) / np.where(edges == 0, np.inf, edges) for side in (start, stop)]
    steps = np.sort(np.concatenate([np.zeros_like(edges[..., :1]), *crossings], axis=-1).clip(0, 1))
    points = (polygons[:, :, None] + steps[..., None] * edges[:, :, None]).clip(start, stop) - start
    x, y = points.reshape(len(polygons), polygons.shape[1] * steps.shape[2], 2).transpose(2, 0, 1)
    return np.abs((x * np.roll(y, -1, axis=1) - y * np.roll(x, -1, axis=1)).sum(axis=1)) / 2

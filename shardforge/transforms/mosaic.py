"""Four samples in one image."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from shardforge.errors import TransformError
from shardforge.imaging.view import ImageView, Size
from shardforge.options import Probability, Range, options
from shardforge.registry import register
from shardforge.structures import DataSample, InstanceData, RunLengthMasks
from shardforge.transforms.base import Random, Run, Transform, make_move
from shardforge.transforms.compose import Compose
from shardforge.transforms.moves import Border, Crop, Scale
from shardforge.transforms.parameters import Fill, HeightWidth, Interpolation
from shardforge.transforms.points import move_points
from shardforge.transforms.scene import Scene
from shardforge.transforms.spatial_fields import is_map, map_fill


class _Tile(NamedTuple):
    fields: DataSample
    pixels: np.ndarray
    top: int
    left: int

    @property
    def place(self) -> tuple[slice, slice]:
        height, width, _ = self.pixels.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)


@register
@options
class Mosaic(Random, Transform):
    """With probability `p`, join the sample and three others round a random centre, on a canvas of twice `size`.

    Each is first put through `transforms`, then resized to fit `size`. The centre is at `center_range` times `size`.
    Fields that do not lie in the image come from the first sample. Mosaic must be a pipeline's first step.
    """

    size: HeightWidth = (640, 640)
    center_range: Range[Annotated[float, Field(gt=0, lt=2)]] = (0.5, 1.5)
    fill: Fill = (114, 114, 114)
    interpolation: Interpolation = "bilinear"
    transforms: Any = ()
    p: Probability = 1.0

    def __post_init__(self) -> None:
        self.transforms = Compose.of(self.transforms, "transforms")

    def walk(self) -> Iterator[Transform]:
        yield self
        yield from self.transforms.walk()

    def apply(self, value: Any, run: Run) -> Any:
        if run.partner is None:
            raise TransformError("Mosaic draws other samples, so it runs only in a loader or a Dataset.")
        if type(value) is not Scene or not value.is_as_stored:
            raise TransformError(
                "Mosaic must be the first step, or its other three samples would miss the steps before it. Move those "
                "into Mosaic's `transforms`."
            )
        if run.rng.random() >= self.p:
            return self.transforms.apply(value, run)
        canvas = Size(2 * self.size[0], 2 * self.size[1])
        centre = [max(int(side * run.rng.uniform(*self.center_range)), 1) for side in self.size]
        scenes = [value, *(run.partner(run.rng) for _ in range(3))]
        tiles = [
            self._tile(Scene.of(self.transforms.apply(each, run)), n, centre, run) for n, each in enumerate(scenes)
        ]

        pixels = np.empty((*canvas, 3), np.uint8)
        pixels.reshape(canvas.height, -1)[:] = np.tile(np.array(self.fill, np.uint8), canvas.width)
        for tile in tiles:
            pixels[tile.place] = tile.pixels
        return Scene(_joined_fields(tiles, canvas), ImageView(pixels))

    def _tile(self, scene: Scene, quarter: int, centre: list[int], run: Run) -> _Tile:
        """Fit a sample to its quarter: top left, top right, bottom left or bottom right."""
        ratio = min(limit / side for limit, side in zip(self.size, scene.image.size))
        scaled = Size(*(max(int(side * ratio), 1) for side in scene.image.size))
        spans = []
        for is_after, side, middle, limit in zip(divmod(quarter, 2), scaled, centre, self.size):
            shown = min(side, 2 * limit - middle if is_after else middle)
            spans.append((shown, 0, middle) if is_after else (shown, side - shown, middle - shown))
        (height, crop_top, top), (width, crop_left, left) = spans
        make_move(scene, Scale(scaled, self.interpolation), run)
        if (height, width) != scaled:
            make_move(scene, Crop(crop_left, crop_top, Size(height, width)), run)
        return _Tile(scene.with_masks(), scene.pixels(), top, left)


def _joined_fields(tiles: list[_Tile], canvas: Size) -> DataSample:
    first = tiles[0].fields
    if "gt_label" in first:
        raise TransformError("Mosaic cannot give four images one gt_label. For classification use CutMix.")
    data = dict(first.items())
    for name, value in data.items():
        if isinstance(value, InstanceData):
            data[name] = InstanceData.cat([_placed(tile, tile.fields[name], canvas) for tile in tiles])
        elif is_map(name, value):
            data[name] = np.full((*value.shape[:-2], *canvas), map_fill(first, name), value.dtype)
            for tile in tiles:
                data[name][..., *tile.place] = tile.fields[name]
    return first.from_groups(first.metainfo | {"img_shape": tuple(canvas), "from_original": None}, data)


def _placed(tile: _Tile, instances: InstanceData, canvas: Size) -> InstanceData:
    shift = Border(tile.left, tile.top, 0, 0)
    columns = dict(move_points(instances, shift, Size(*tile.pixels.shape[:2]), canvas).items())
    if "masks" in columns:  # As run-lengths they are painted once, at whatever size later steps leave.
        columns["masks"] = RunLengthMasks.from_array(columns["masks"], canvas, (tile.top, tile.left))
    return instances.from_groups(instances.metainfo, columns)

"""Transforms that keep a part of the image. Instances whose box is left empty are dropped."""

from collections.abc import Sequence
from typing import Literal

from shardforge.errors import TransformError
from shardforge.imaging.numbers import every, larger, pick, rounded, some, square_root
from shardforge.imaging.view import Size
from shardforge.options import Positive, Range, options
from shardforge.registry import register
from shardforge.transforms.base import Geometric, Random
from shardforge.transforms.moves import Border, Crop, Move, PaddingMode, Scale
from shardforge.transforms.parameters import Fill, HeightWidth, Interpolation, Side, Sides
from shardforge.transforms.rng import Rng

_ATTEMPTS = 10


def crop_anywhere(size: Size, height: int, width: int, rng: Rng) -> Crop:
    """Place a crop uniformly inside an image of `size`."""
    return Crop(rng.integers(0, size.width - width + 1), rng.integers(0, size.height - height + 1), Size(height, width))


@register
@options
class CenterCrop(Geometric):
    """Keep the middle. A side that is too short is padded with black."""

    draws_for_many = True

    size: HeightWidth

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        spare_rows, spare_columns = (old - new for old, new in zip(size, self.size))
        rows, columns = larger(-spare_rows, 0), larger(-spare_columns, 0)
        moves: list[Move] = []
        if some(rows + columns > 0):
            moves.append(Border(columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2))
        if some(larger(spare_rows, spare_columns) > 0):
            left, top = larger(rounded(spare_columns / 2), 0), larger(rounded(spare_rows / 2), 0)
            moves.append(Crop(left, top, Size(*self.size)))
        return moves


@register
@options
class RandomCrop(Random, Geometric):
    """Pad, then crop `size` at a random place. `pad_if_needed` adds what a side lacks at both of its ends."""

    draws_for_many = True

    size: HeightWidth
    padding: Sides | None = None
    pad_if_needed: bool = False
    fill: Fill = (0, 0, 0)
    padding_mode: PaddingMode = "constant"

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        (left, top, right, bottom), (height, width) = self.padding or (0, 0, 0, 0), self.size
        rows, columns = larger(height - size.height - top - bottom, 0), larger(width - size.width - left - right, 0)
        if not self.pad_if_needed and some(rows + columns > 0):
            raise TransformError(
                f"RandomCrop cannot take {width}×{height} pixels from an image of {size.width}×{size.height}. "
                "Set pad_if_needed, or resize first."
            )
        border = Border(left + columns, top + rows, right + columns, bottom + rows, self.fill, self.padding_mode)
        padded = border.result(size)
        crop = crop_anywhere(padded, height, width, rng)
        return (border, crop) if some(sum(padded) > sum(size)) else (crop,)


@register
@options
class RandomResizedCrop(Random, Geometric):
    """Crop a random share (`scale`) of the area at a random aspect `ratio`, and resize it to `size`."""

    draws_for_many = True

    size: HeightWidth
    scale: Range[Positive] = (0.08, 1.0)
    ratio: Range[Positive] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: Literal[True] = True

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        return self._draw_crop(size, rng), Scale(Size(*self.size), self.interpolation)

    def _draw_crop(self, size: Size, rng: Rng) -> Crop:
        (full_height, full_width), (narrowest, widest) = size, self.ratio
        height = width = 0
        for _ in range(_ATTEMPTS):
            trying = rng.only(is_open := width == 0)
            area = full_width * full_height * trying.uniform(*self.scale)
            ratio = narrowest * (widest / narrowest) ** trying.random()
            across, down = rounded(square_root(area * ratio)), rounded(square_root(area / ratio))
            fits = is_open & (across > 0) & (across <= full_width) & (down > 0) & (down <= full_height)
            height, width = pick(fits, down, height), pick(fits, across, width)
            if every(width > 0):
                return crop_anywhere(size, height, width, rng)
        # Where nothing fitted, keep as much of the middle as the ratio allows.
        drawn, shape = crop_anywhere(size, height, width, rng.only(is_drawn := width > 0)), full_width / full_height
        height = pick(
            is_drawn, height, pick(shape < narrowest, larger(rounded(full_width / narrowest), 1), full_height)
        )
        width = pick(is_drawn, width, pick(shape > widest, larger(rounded(full_height * widest), 1), full_width))
        left, top = (full_width - width) // 2, (full_height - height) // 2
        return Crop(pick(is_drawn, drawn.left, left), pick(is_drawn, drawn.top, top), Size(height, width))


@register
@options
class RandomSizeCrop(Random, Geometric):
    """DETR's crop: width and height are each uniform from `min_size` to `max_size`, as far as the image allows."""

    min_size: Side
    max_size: Side

    def __post_init__(self) -> None:
        if self.min_size > self.max_size:
            raise ValueError(f"RandomSizeCrop: min_size {self.min_size} is above max_size {self.max_size}.")

    def draw(self, size: Size, rng: Rng) -> Sequence[Move]:
        height, width = (rng.integers(min(side, self.min_size), min(side, self.max_size) + 1) for side in size)
        return (crop_anywhere(size, height, width, rng),)

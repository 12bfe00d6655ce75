"""Laying out a batch's images and label maps, for the backend that will render them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from shardforge.backends.cpu import program_for
from shardforge.backends.gpu.work import Work
from shardforge.collate.deferred import (
    Allocate,
    GpuImages,
    HostImages,
    HostMemory,
    ImageFormat,
    OnDevice,
    StackedImages,
    StackedViews,
)
from shardforge.errors import TransformError
from shardforge.imaging.stored import array_layout
from shardforge.plan.placeholders import PlannedImage, PlannedImages, PlannedMaps, SampleImage, ViewImages
from shardforge.plan.plan import UNIT_RANGE, Plan
from shardforge.plan.planes import PlannedPlanes
from shardforge.structures.images import Size, is_float_image

_MAX_DIVISOR, _ALIGNMENT = 65535, 64


class Stacker:
    """What a collate calls to stack images. It returns placeholders, and the pixels are rendered later.

    The rendering is added to `work` for the GPU, or else divided among about `threads` threads.
    """

    def __init__(
        self,
        image_format: ImageFormat | None = None,
        allocate: Allocate = np.empty,
        threads: int = 1,
        work: Work | None = None,
    ) -> None:
        self._format, self._threads, self.work = image_format or ImageFormat(), threads, work
        self._allocate = allocate
        self._image: StackedImages | None = None
        self._waiting: list[Callable[[], list[Callable[[], None]]]] = []

    def planes(
        self, values: Sequence[np.ndarray | PlannedPlanes], size: tuple[int, ...]
    ) -> Callable[[], torch.Tensor] | None:
        """If the GPU can draw these masks or maps, return a getter for them as uint8 [N,H,W], padded to `size`."""
        planned = [each for each in values if type(each) is PlannedPlanes]
        return self.work.add_planes(planned, Size(*size)) if self.work and len(planned) == len(values) else None

    def label_maps(self, maps: PlannedMaps, size: tuple[int, ...]) -> OnDevice:
        """Return a placeholder for int64 [B,H,W], padded to `size`. The rendering threads read and draw the maps."""
        planes, places = maps.unread(), range(len(maps.rows))
        if drawn := self.planes(planes, size):
            self._waiting.append(lambda: [partial(maps.read, planes, place) for place in places])
            return OnDevice(lambda _: drawn().long())
        # Labels that will travel do so as bytes, and are widened on the device.
        dtype, made = np.uint8 if self._format.scale_on_device else np.int64, list[np.ndarray]()

        def draw(own: range) -> None:
            for place in own:
                maps.read(planes, place)
                out, (height, width) = made[0][place], planes[place].shape
                out[:height, :width] = planes[place].draw()
                out[height:] = out[:, width:] = planes[place].fill
                planes[place].layers.clear()

        def renders() -> list[Callable[[], None]]:
            made.append(allocate((len(places), *size), dtype))
            return [partial(draw, places[at::threads]) for at in range(threads)]

        allocate, threads = self._allocate, max(self._threads, 1)
        self._waiting.append(renders)
        return OnDevice(lambda device: torch.from_numpy(made[0]).to(device, non_blocking=device.type == "cuda").long())

    def renders(self) -> list[Callable[[], None]]:
        """Allocate all that has been stacked, and return the calls that fill it."""
        return [call for start in self._waiting for call in start()]

    def __call__(self, images: Sequence[SampleImage], size_divisor: int | None = None) -> StackedImages:
        """Stack images of one size or, given `size_divisor`, pad them with zeros to a multiple of it."""
        if not isinstance(images, ViewImages):
            (stacked,) = self._stack(images, 1, size_divisor)
            self._image = self._image or stacked
            return stacked
        views = self._stack(images.images, images.view_count, size_divisor)
        return StackedViews(views[0].shape, views[0].sides, self._format, self._allocate, views)

    def beside_image(self, images: Sequence[SampleImage]) -> StackedImages:
        """Stack an extra image, padded to the shape of the batch's first images times its own scale."""
        return self._stack(images, 1, None, self._image)[0]

    def _stack(
        self, images: Sequence[SampleImage], count: int, size_divisor: int | None, like: StackedImages | None = None
    ) -> list[StackedImages]:
        """Put image i into tensor i % `count`. The tensors share one allocation, so that views can share a decode."""
        planned, floats = _by_plan(images)
        sides, wanted = np.empty((len(images), 2), np.int64), self._format
        for places, plan, rows in planned:
            sides[places, 0], sides[places, 1] = plan.heights[rows], plan.widths[rows]
        for place, image in floats.items():
            sides[place] = image.shape[1:]
        if wanted.dtype == torch.uint8 and (floats or any(plan.normalised[rows].any() for _, plan, rows in planned)):
            raise TransformError("dtype uint8 cannot hold normalised images. Pass transforms without Normalize.")

        is_deep = any(plan.has_deep and plan.is_deep[rows].any() for _, plan, rows in planned)
        channels, wanted = _deep_format(planned, bool(floats), wanted) if is_deep else (3, wanted)
        work = None if floats or is_deep else self.work
        if work and not work.has_room([(plan, rows) for _, plan, rows in planned]):
            work = None
        as_bytes = wanted.dtype == torch.uint8 or (wanted.scale_on_device and not (floats or is_deep or work))
        canvases, layouts, starts, end = np.empty((len(images), 5), np.int64), [], [], 0
        for number in range(count):
            own = np.ascontiguousarray(sides[number::count])
            height, width = _scaled_size(own, like) if like else _common_size(own, size_divisor)
            layouts.append(((len(own), channels, height, width), own, wanted, self._allocate))
            starts.append(start := -(-end // _ALIGNMENT) * _ALIGNMENT)
            end = start + channels * height * width * len(own)
            canvases[number::count] = 0, height, width, not as_bytes, wanted.memory_format != torch.channels_last
            canvases[number::count, 0] = np.arange(start, end, channels * height * width)
        programs = [program_for(plan, rows, canvases[places], self._threads) for places, plan, rows in planned]
        if work:
            rendered = work.add_images(programs, end)
            return [GpuImages(*layout, rendered, start) for layout, start in zip(layouts, starts)]
        scalings = _scalings(planned, len(images)) if as_bytes and wanted.dtype != torch.uint8 else None
        memory = HostMemory(end, torch.uint8 if as_bytes else torch.float32, canvases, programs, floats)
        self._waiting.append(partial(memory.renders, self._allocate))
        return [
            HostImages(*layout, memory, start, None if scalings is None else scalings[number::count].copy())
            for number, (layout, start) in enumerate(zip(layouts, starts))
        ]


class _PlanRows(NamedTuple):
    """The `rows` of a plan that render the images at `places` in a batch."""

    places: slice | list[int]
    plan: Plan
    rows: np.ndarray


def _by_plan(images: Sequence[SampleImage]) -> tuple[list[_PlanRows], dict[int, torch.Tensor]]:
    """Group the images by their plan, and give plain arrays one. Float tensors are returned apart, by their place."""
    if isinstance(images, PlannedImages):
        return [_PlanRows(slice(None), images.plan, images.rows)], {}
    floats, arrays, rows = dict[int, torch.Tensor](), list[int](), defaultdict[Plan, dict[int, int]](dict)
    for place, image in enumerate(images):
        if type(image) is PlannedImage:
            rows[image.plan][place] = image.row
        elif isinstance(image, torch.Tensor) and is_float_image(image):
            floats[place] = image
        else:
            arrays.append(place)
    planned = [_PlanRows(list(own), plan, np.array(list(own.values()))) for plan, own in rows.items()]
    if arrays:
        plan = Plan.of([{"image": images[place]} for place in arrays], None)
        planned.append(_PlanRows(arrays, plan, np.arange(len(arrays))))
        plan.adopt(planned[-1].rows)
    return planned, floats


def _scalings(planned: list[_PlanRows], count: int) -> np.ndarray:
    """Return the [count,2,3] gains and offsets with which the device turns the images' bytes into floats."""
    scalings = np.empty((count, 2, 3), np.float32)
    for places, plan, rows in planned:
        scalings[places] = UNIT_RANGE if plan.scalings is UNIT_RANGE else plan.scalings[rows]
    return scalings


def _deep_format(planned: list[_PlanRows], has_rgb: bool, wanted: ImageFormat) -> tuple[int, ImageFormat]:
    """Return the images' channels, and the format that they get."""
    codecs = {codec for _, plan, rows in planned for codec in np.unique(plan.images["codec"][rows]).tolist()}
    layouts = {array_layout(max(codec, 0)) for codec in codecs} | ({array_layout(0)} if has_rgb else set())
    if len(layouts) > 1:
        found = " and ".join(sorted(f"{channels} × {dtype}" for dtype, channels in layouts))
        raise TransformError(f"Images of {found} cannot share a batch. Give all of them one type.")
    ((dtype, channels),) = layouts
    if wanted.dtype != torch.uint8 or dtype == np.uint8:
        return channels, wanted
    if planned[0].plan.fill is None:
        raise TransformError(f"dtype uint8 cannot hold images of {dtype}. Leave it out.")
    return channels, replace(wanted, dtype=torch.float32)


def _scaled_size(sides: np.ndarray, like: StackedImages) -> Size:
    scale = max(int(sides[0, 0] // like.sides[0, 0]), 1)
    if len(sides) != len(like.sides) or (sides != scale * like.sides).any():
        raise TransformError("An extra image must have the image's size times one whole number in all of a batch.")
    return Size(scale * like.shape[2], scale * like.shape[3])


def _common_size(sides: np.ndarray, divisor: int | None) -> Size:
    largest = sides.max(axis=0)
    if divisor is not None:
        if (divisor := max(divisor, 1)) > _MAX_DIVISOR:
            raise TransformError(f"size_divisor is {divisor:,}, and the limit is {_MAX_DIVISOR:,}. Lower it.")
        return Size(*(-(-side // divisor) * divisor for side in largest.tolist()))
    if (sides != largest).any():
        distinct = list(dict.fromkeys(map(tuple, sides.tolist())))
        found = " and ".join(f"{width}×{height}" for height, width in distinct[:2])
        raise TransformError(
            f"Images of {found} pixels cannot share a batch. Add a step that gives one size, such as "
            "RandomResizedCrop, or Resize and then CenterCrop."
        )
    return Size(*largest.tolist())

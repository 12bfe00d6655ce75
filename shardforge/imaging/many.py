"""The stored images of a whole batch as one view, rendered several to a call so that Python hardly runs."""

from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shardforge.imaging import seekable
from shardforge.imaging.buffers import scratch
from shardforge.imaging.resample import Source, plan, resample
from shardforge.imaging.stored import Codec, StoredImage, check_ppms
from shardforge.imaging.view import ImageView, Size

# A part's bytes and pixels should still be in the processor's cache when they are used.
_PART_BYTES = 3 << 20
_ALIGNMENT = 64


class NeedsPixels(Exception):
    """The steps cannot be folded into one resampling for all of these images."""


class ManyViews(ImageView):
    """Each number in it may be an array, with a value for each image."""

    __slots__ = ()

    def __init__(self, sizes: Size) -> None:
        self.scaling, self.size = None, sizes
        self._start()

    def flip_some(self, horizontal: bool, chosen: np.ndarray) -> None:
        (self._x if horizontal else self._y).flip(chosen)

    def _can_merge_resize(self, size: Size, interpolation: str) -> bool:
        # Whether two resizes merge, and what the second may read, differs from image to image.
        return self._filter is None and super()._can_merge_resize(size, interpolation)

    def pixels(self) -> NoReturn:
        raise NeedsPixels


class Files(NamedTuple):
    """Stored images, as an array for each field. Each lies `offset` bytes into a record of `record_bytes`."""

    codecs: Any
    widths: Any
    heights: Any
    lengths: Any
    record_bytes: Any
    offset: int


class Rendering:
    """How the images get from their stored bytes into a batch. Each of `parts` may be done in a thread of its own.

    The caller copies each of the part's records to its place in `starts`, in the part's `memory`.
    """

    def __init__(self, views: ManyViews, stored: Files) -> None:
        x, y, radius = views._x, views._y, views._radius
        codecs, widths, heights, lengths, room, offset = stored
        (left, right), (top, bottom) = x.reach(radius), y.reach(radius)
        is_seekable, is_ppm = codecs == Codec.SEEKABLE_JPEG, codecs == Codec.PPM
        is_cut = is_seekable & (x.count > 0) & (y.count > 0)
        size: tuple[Any, Any] = (
            np.where(is_seekable, (right - left) * is_cut, widths),
            np.where(is_seekable, bottom - top, heights),
        )
        room = room + -room % _ALIGNMENT
        needs = room + 3 * size[0] * size[1] * ~is_ppm

        before = np.cumsum(needs) - needs
        firsts = np.unique(before // _PART_BYTES, return_index=True)[1].tolist()
        self.parts = [slice(*bounds) for bounds in pairwise([*firsts, len(needs)])]
        self.starts = before - before[np.searchsorted(before, before // _PART_BYTES * _PART_BYTES)]
        self._ends = self.starts + needs

        files = self.starts + offset
        pixels: Any = np.where(is_ppm, files + lengths - 3 * widths * heights, self.starts + room)
        self._regions = seekable.regions(files, files + lengths, widths, heights, (left, top, right, bottom), pixels)
        self._plans = plan(Source(pixels, *size, left * is_seekable, top * is_seekable), x, y)
        self._is_cut, self._is_whole, self._codecs, self._views = is_cut, ~(is_seekable | is_ppm), codecs, views

    def memory(self, part: slice) -> np.ndarray:
        return scratch((int(self._ends[part.stop - 1]),), np.uint8)

    def decode(self, part: slice, memory: np.ndarray) -> None:
        """Raises a ValueError if a file is not what its fields say."""
        regions, codecs = self._regions[part], self._codecs[part]
        if (is_cut := self._is_cut[part]).any():
            seekable.decode_regions(memory, regions[is_cut], memory)
        if is_cut.all():
            return
        for start, stop, width, height, *_, at, codec in np.column_stack((regions, codecs))[
            self._is_whole[part]
        ].tolist():
            pixels, _ = StoredImage(memory.data[start:stop], codec, width, height).region(0, 0, width, height)
            memory[at : at + pixels.size] = pixels.reshape(-1)
        if len(ppms := regions[codecs == Codec.PPM]):
            check_ppms(memory, *ppms[:, :4].T)

    def render(self, part: slice, memory: np.ndarray, out: np.ndarray) -> None:
        """Write a decoded part into its place in `out`, which is as `resample` takes it."""
        views = self._views
        resample(memory, self._plans[part], views._radius, views._fill, out[part], views.scaling)

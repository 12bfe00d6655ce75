"""The stored images of a whole batch as one view, rendered several to a call so that Python hardly runs."""

from bisect import bisect_left
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shardforge.imaging import seekable
from shardforge.imaging.buffers import scratch
from shardforge.imaging.resample import Source, plan, resample
from shardforge.imaging.stored import Codec, StoredImage, check_ppms
from shardforge.imaging.view import ImageView, Size

# Python runs several times slower after a kernel has swept the processor's caches, so it should have few turns.
_PART_BYTES = 12 << 20
_ALIGNMENT = 64


class NeedsPixels(Exception):
    """The steps cannot be folded into one resampling, to one size, for all of these images."""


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


class Part(NamedTuple):
    """Some `images` of one batch, at `places` in it, that one thread takes from their records to the batch."""

    images: slice
    places: slice
    size: int
    seekable: np.ndarray
    uncompressed: np.ndarray
    others: list[list[int]]

    def memory(self) -> np.ndarray:
        return scratch((self.size,), np.uint8)

    def decode(self, memory: np.ndarray) -> None:
        """The records must be in `memory`. Raises a ValueError if a file is not what its fields say."""
        if len(self.seekable):
            seekable.decode_regions(memory, self.seekable, memory)
        if len(self.uncompressed):
            check_ppms(memory, *self.uncompressed[:, :4].T)
        for start, stop, width, height, *_, at, codec in self.others:
            pixels, _ = StoredImage(memory.data[start:stop], codec, width, height).region(0, 0, width, height)
            memory[at : at + pixels.size] = pixels.reshape(-1)


class Rendering:
    """How the images of some batches get from their stored bytes into those. `parts` has a list for each batch.

    The caller copies each of a part's records to its place in `starts`, in the part's memory.
    """

    def __init__(self, views: ManyViews, files: Files, batch_sizes: list[int]) -> None:
        if any(np.ptp(side) for side in views.size):
            raise NeedsPixels
        self.size, self.scaling = Size(*(int(np.max(side)) for side in views.size)), views.scaling
        self._radius, self._fill, x, y = views._radius, views._fill, views._x, views._y
        codecs, widths, heights, lengths, record_bytes, offset = files
        (left, right), (top, bottom) = x.reach(self._radius), y.reach(self._radius)
        is_seekable, is_ppm = codecs == Codec.SEEKABLE_JPEG.value, codecs == Codec.PPM.value
        is_cut = is_seekable & (x.count > 0) & (y.count > 0)
        width: Any = np.where(is_seekable, (right - left) * is_cut, widths)
        height: Any = np.where(is_seekable, bottom - top, heights)

        room = record_bytes + -record_bytes % _ALIGNMENT
        needs = room + 3 * width * height * ~is_ppm
        bounds = _part_bounds(ends := np.cumsum(needs), batch_sizes)
        firsts = [first for batch in bounds for first in batch[:-1]]
        ends -= np.repeat((ends - needs)[firsts], np.diff([*firsts, len(needs)]))
        self.starts = ends - needs

        file_at = self.starts + offset
        pixels_at: Any = np.where(is_ppm, file_at + lengths - 3 * widths * heights, self.starts + room)
        self._plans = plan(Source(pixels_at, width, height, left * is_seekable, top * is_seekable), x, y)
        regions = seekable.regions(file_at, file_at + lengths, widths, heights, (left, top, right, bottom), pixels_at)
        others, is_other = np.column_stack((regions, codecs)), ~(is_seekable | is_ppm)

        def part(first: int, stop: int, batch_start: int) -> Part:
            own, places = slice(first, stop), slice(first - batch_start, stop - batch_start)
            chosen = regions[own][is_cut[own]], regions[own][is_ppm[own]], others[own][is_other[own]].tolist()
            return Part(own, places, int(ends[stop - 1]), *chosen)

        self.parts = [[part(first, stop, batch[0]) for first, stop in pairwise(batch)] for batch in bounds]

    def render(self, part: Part, memory: np.ndarray, out: np.ndarray) -> None:
        """Write a decoded part into its batch, which is as `resample` takes it."""
        resample(memory, self._plans[part.images], self._radius, self._fill, out[part.places], self.scaling)


def _part_bounds(ends: np.ndarray, batch_sizes: list[int]) -> list[list[int]]:
    """Cut each batch into parts that need about equal memory. `ends` is the running total of that."""
    totals, bounds = [0, *ends.tolist()], []
    for first, stop in pairwise(accumulate(batch_sizes, initial=0)):
        count = -(-(size := totals[stop] - totals[first]) // _PART_BYTES)
        bounds.append(sorted({bisect_left(totals, totals[first] + size * n // count) for n in range(count + 1)}))
    return bounds

"""Painting run-length masks straight at their final size."""

import numpy as np
from numba import types

from shardforge.imaging.jit import array_of, kernel


def paint_runs(runs: np.ndarray, size: tuple[int, int], rows: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    """Set `out[y, x]` to the mask's pixel at `(rows[y], columns[x])`, or to false where either index is negative.

    `runs` are COCO's counts for a mask of `size` (height, width): zeros first, down the columns.
    """
    if out.shape != (len(rows), len(columns)):
        raise ValueError(f"Cannot paint {len(rows)}×{len(columns)} pixels into {out.shape}.")
    _paint_runs.call(runs, *size, rows, columns, out.view(np.uint8))


_INDICES = array_of(types.int64)


@kernel(array_of(types.uint32), types.int64, types.int64, _INDICES, _INDICES, array_of(types.uint8, 2, writable=True))
def _paint_runs(
    runs: np.ndarray, height: int, width: int, rows: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    flat = out.reshape(-1)
    for index in range(len(flat)):
        flat[index] = 0
    left, right, top, bottom, at = width, 0, height, 0, 0
    for run in range(len(runs)):
        stop = min(at + np.int64(runs[run]), height * width)
        if run & 1 and stop > at:
            first, last = at // height, (stop - 1) // height
            left, right = min(left, first), last + 1
            top = min(top, at % height if first == last else 0)
            bottom = max(bottom, (stop - 1) % height + 1 if first == last else height)
        at = stop
    if right == 0:
        return

    # The mask's bounding box as a bitmap, with one more column of zeros for the positions that miss it.
    extent = right - left
    box = np.zeros((bottom - top, extent + 1), np.uint8)
    at = 0
    for run in range(len(runs)):
        stop = min(at + np.int64(runs[run]), height * width)
        while run & 1 and at < stop:
            column, row = divmod(at, height)
            length = min(stop - at, height - row)
            for y in range(row - top, row - top + length):
                box[np.uintp(y), np.uintp(column - left)] = 1
            at += length
        at = stop

    picks = np.empty(len(columns), np.uintp)
    start, stop = len(columns), 0
    for x in range(len(columns)):
        inside = left <= columns[x] < right
        picks[x] = columns[x] - left if inside else extent
        if inside:
            start, stop = min(start, x), x + 1
    for y in range(len(rows)):
        if top <= rows[y] < bottom and start < stop:
            line, source = out[y], box[rows[y] - top]
            for x in range(np.uintp(start), np.uintp(stop)):
                line[x] = source[picks[x]]

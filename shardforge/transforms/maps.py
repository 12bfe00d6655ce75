"""Moving instance masks and label maps. Each is sampled once, however many moves it follows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardforge.imaging.buffers import BufferPool
from shardforge.imaging.runs import paint_runs
from shardforge.imaging.view import Size
from shardforge.structures import RunLengthMasks
from shardforge.transforms.moves import Move

# A move, with the image's size before it.
Path = Sequence[tuple[Move, Size]]


def move_masks(masks: Any, path: Path, buffers: BufferPool | None = None) -> np.ndarray:
    """Return [N,H,W] masks after `path`: bool for run-length masks, and otherwise of the array's own type."""
    if not isinstance(masks, RunLengthMasks):
        return move_map(np.asarray(masks), path, 0)
    size = Size(masks.height, masks.width)
    rows, columns = _index_maps(size, path)
    moved = (buffers.empty if buffers else np.empty)((len(masks), len(rows), len(columns)), bool)
    for runs, out in zip(masks.runs, moved):
        paint_runs(runs, size, rows, columns, out)
    return moved


def move_map(values: np.ndarray, path: Path, fill: int) -> np.ndarray:
    """Return an array whose last two axes are the image's, after `path`, with `fill` on padding."""
    if not path:
        return values
    rows, columns = _index_maps(path[0][1], path)
    moved = values.take(rows, axis=-2).take(columns, axis=-1)
    moved[..., rows < 0, :] = moved[..., columns < 0] = fill
    return moved


def _index_maps(size: Size, path: Path) -> tuple[np.ndarray, np.ndarray]:
    # One more entry, of -1, makes padding map to padding.
    rows, columns = (np.append(np.arange(length), -1) for length in size)
    for move, before in path:
        new_rows, new_columns = move.index_maps(before)
        rows, columns = rows[np.append(new_rows, -1)], columns[np.append(new_columns, -1)]
    return rows[:-1], columns[:-1]

"""Moving instance masks and label maps. They are sampled once, and once more for each affine move."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from shardforge.imaging.buffers import BufferPool
from shardforge.imaging.runs import paint_runs
from shardforge.imaging.view import Size
from shardforge.imaging.warp import Grid, warp_planes
from shardforge.structures import RunLengthMasks
from shardforge.transforms.moves import Affine, AxisMove, Move

# A move, with the image's size before it.
Path = Sequence[tuple[Move, Size]]


def move_masks(masks: Any, path: Path, buffers: BufferPool | None = None) -> np.ndarray:
    """Return [N,H,W] masks after `path`: bool for run-length masks, and otherwise of the array's own type."""
    if not isinstance(masks, RunLengthMasks):
        return move_map(np.asarray(masks), path, 0, buffers)
    size = Size(masks.height, masks.width)
    grid, path = _follow(Grid.identity(size), path)
    rows, columns = grid.indices()
    painted = (buffers.empty if buffers else np.empty)((len(masks), len(rows), len(columns)), bool)
    for runs, out in zip(masks.runs, painted):
        paint_runs(runs, size, rows, columns, out)
    return move_map(painted, path, 0, buffers)


def move_map(values: np.ndarray, path: Path, fill: int, buffers: BufferPool | None = None) -> np.ndarray:
    """Return an array whose last two axes are the image's, after `path`, with `fill` on padding."""
    while path:
        move, size = path[0]
        if values.shape[-2:] != size:
            raise ValueError(f"Cannot move an array of the shape {list(values.shape)} with an image of {size}.")
        grid, path = _follow(move.grid(), path[1:]) if isinstance(move, Affine) else _follow(Grid.identity(size), path)
        shape = (*values.shape[:-2], len(grid.rows), len(grid.columns))
        planes, values = values.reshape(-1, *size), (buffers.empty if buffers else np.empty)(shape, values.dtype)
        warp_planes(planes, grid, np.array(fill, values.dtype), values)
    return values


def _follow(grid: Grid, path: Path) -> tuple[Grid, Path]:
    """Fold the moves before the next affine one into `grid`. Return it with the rest of the path."""
    for number, (move, size) in enumerate(path):
        if isinstance(move, Affine):
            return grid, path[number:]
        grid = grid.select(*cast(AxisMove, move).index_maps(size))
    return grid, ()

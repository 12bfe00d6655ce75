"""Pools of buffers for batches, images and masks. Reuse avoids page faults, which cost more than filling a page."""

import math
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64
_SMALLEST_POOLED = 1 << 16
# A large request with no free buffer of its own size takes one up to four times as big, as a short last batch does.
_LARGE, _SIZE_FACTORS = 4 << 20, (1, 2, 4)
# A training loop releases a batch just after the next has been started. Waiting for that beats faulting in new pages.
_WAIT_SECONDS_PER_BYTE, _POLL_SECONDS = 1e-10, 0.001
_USUALLY_IN_USE = 4  # One batch in the training loop, and three being made
# Small images make short epochs, which new pages would slow by a third. So a few small buffers outlast a pass.
_LARGEST_KEPT, _KEPT_IN_ALL = 16 << 20, 64 << 20
# An array, and the first aligned address in it.
_Buffer = tuple[np.ndarray, int]
# A capacity (a power of two) and a dtype. Only pages that were written take up memory, so each dtype has its own
# buffers: otherwise encoded files would touch the unused part of the buffers of float batches.
_SizeClass = tuple[int, str]


class BufferPool:
    """Hands out uninitialised arrays. Memory is used again only once no array or tensor refers to it."""

    def __init__(self, spares_per_size: int) -> None:
        self._spares_per_size = spares_per_size
        self._spares: defaultdict[_SizeClass, list[_Buffer]] = defaultdict(list)
        self._allocated: Counter[_SizeClass] = Counter()
        self._is_resting = False

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Like `np.empty`. Safe to call from any thread."""
        dtype, self._is_resting = np.dtype(dtype), False
        length = math.prod(shape) * dtype.itemsize
        if length < _SMALLEST_POOLED:
            return np.empty(shape, dtype)
        size = 1 << length.bit_length(), dtype.str
        if (found := self._take_spare(size) or self._new(size)) is None:
            return np.empty(shape, dtype)
        return np.asarray(_Lease(self, *found, shape))  # type: ignore[arg-type]

    def _take_spare(self, size: _SizeClass) -> tuple[_SizeClass, _Buffer] | None:
        capacity, kind = size
        for factor in _SIZE_FACTORS if capacity >= _LARGE else (1,):
            try:
                return (size := (capacity * factor, kind)), self._spares[size].pop()
            except IndexError:
                pass
        return None

    def _new(self, size: _SizeClass) -> tuple[_SizeClass, _Buffer] | None:
        capacity, kind = size
        if capacity > 4 * _LARGE:
            self._allocated[size] += 1
            has_enough = sum(self._allocated[capacity * factor, kind] for factor in _SIZE_FACTORS) > _USUALLY_IN_USE
            for _ in range(int(capacity * _WAIT_SECONDS_PER_BYTE / _POLL_SECONDS) * has_enough):
                time.sleep(_POLL_SECONDS)
                if found := self._take_spare(size):
                    return found
            for smaller in (capacity // 2, capacity // 4):  # The new buffer can serve their requests.
                self._spares[smaller, kind].clear()
        array = np.empty(capacity + _ALIGNMENT, np.uint8)
        return size, (array, array.ctypes.data + -array.ctypes.data % _ALIGNMENT)

    def rest(self) -> None:
        """Free all but a few small spare buffers, and treat those that come back alike until the next `empty`."""
        self._is_resting, spares, self._spares = True, self._spares, defaultdict(list)
        self._allocated.clear()
        for size, buffers in list(spares.items()):
            for memory in buffers:
                self._take_back(size, memory)

    def close(self) -> None:
        """Free the spare buffers now, and the others as they are released."""
        self._spares_per_size = 0
        self._spares.clear()

    def _take_back(self, size: _SizeClass, memory: _Buffer) -> None:
        if self._is_resting:
            kept = sum(capacity * len(spares) for (capacity, _), spares in list(self._spares.items()))
            if size[0] > min(_LARGEST_KEPT, _KEPT_IN_ALL - kept):
                return
        if len(spares := self._spares[size]) < self._spares_per_size:
            spares.append(memory)


class StockedPool(BufferPool):
    """A pool of pinned memory, which only one thread may allocate.

    A request that finds no buffer gets ordinary memory, and that thread's next `restock` adds a buffer for it. The pool
    frees nothing until it is closed, and holds no more than was once in use at the same time.
    """

    def __init__(self) -> None:
        super().__init__(sys.maxsize)
        self._missed: list[_SizeClass] = []

    def _new(self, size: _SizeClass) -> None:
        self._missed.append(size)

    def rest(self) -> None:
        """Do nothing: torch would keep pinned memory anyway."""

    def restock(self, allocate: Callable[[int], np.ndarray]) -> None:
        """Add a buffer from `allocate(bytes)` for each request that found none."""
        while self._missed:
            array = allocate((size := self._missed.pop())[0])
            self._take_back(size, (array, array.ctypes.data))


class _Lease:
    """Returns a buffer to its pool. It is the `base` of the array and all its views, so it is deleted after them."""

    def __init__(self, pool: BufferPool, size: _SizeClass, memory: _Buffer, shape: tuple[int, ...]) -> None:
        self._pool, self._size, self._memory = pool, size, memory
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": size[1], "data": (memory[1], False)}

    def __del__(self) -> None:
        self._pool._take_back(self._size, self._memory)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.buffers = BufferPool(spares_per_size=32)  # It never holds more than were once in use together.
        self.workspace = np.empty(0, np.uint8)


_this_thread = _PerThread()


def scratch(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, from memory that this thread has used before. The spare memory is freed when the thread ends."""
    return _this_thread.buffers.empty(shape, dtype)


def workspace(size: int) -> np.ndarray:
    """Return this thread's one buffer for use within a call, with at least `size` bytes."""
    if len(memory := _this_thread.workspace) < size:
        memory = _this_thread.workspace = np.empty(size + size // 2, np.uint8)
    return memory

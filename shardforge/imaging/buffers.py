"""Recycled memory for batches and masks. Touching a fresh page costs more than filling it."""

import math
import threading
from collections import defaultdict
from typing import Any

import numpy as np

_ALIGNMENT = 64
_SMALLEST_POOLED = 1 << 16


class BufferPool:
    """Hands out uninitialised arrays. Memory is used again only once no array or tensor refers to it."""

    def __init__(self, spares_per_size: int) -> None:
        self._spares_per_size = spares_per_size
        self._spares: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Like `np.empty`. Safe to call from any thread."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _SMALLEST_POOLED:
            return np.empty(shape, dtype)
        capacity = 1 << size.bit_length()
        spares = self._spares[capacity]
        try:
            memory = spares.pop()
        except IndexError:
            memory = np.empty(capacity + _ALIGNMENT, np.uint8)
        return np.asarray(_Lease(self, capacity, memory, size)).view(dtype).reshape(shape)

    def close(self) -> None:
        """Free the spare memory, and the rest as its users let go of it."""
        self._spares_per_size = 0
        self._spares.clear()

    def _take_back(self, capacity: int, memory: np.ndarray) -> None:
        if len(spares := self._spares[capacity]) < self._spares_per_size:
            spares.append(memory)


class _Lease:
    """The base of every view of one handed-out array, so it dies with the last of them."""

    def __init__(self, pool: BufferPool, capacity: int, memory: np.ndarray, size: int) -> None:
        self._pool, self._capacity, self._memory = pool, capacity, memory
        start = memory.__array_interface__["data"][0]
        aligned = start + -start % _ALIGNMENT
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (aligned, False)}

    def __del__(self) -> None:
        self._pool._take_back(self._capacity, self._memory)


class _OwnedByThread(threading.local):
    def __init__(self) -> None:
        self.buffers = BufferPool(spares_per_size=32)  # It never holds more than were once in use together.


_own = _OwnedByThread()


def scratch(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Like `np.empty`, from memory that this thread has used before. The spare memory is freed when the thread ends."""
    return _own.buffers.empty(shape, dtype)

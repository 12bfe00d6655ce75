"""The time that each thread has spent reading and decoding samples, for a loader's statistics."""

import threading
from time import perf_counter

import numpy as np

from shardforge.imaging.stored import StoredImage


class _Spent(threading.local):
    reading = 0.0
    decoding = 0.0


spent = _Spent()


class TimedImage(StoredImage):
    """Decoding happens late, wherever pixels are first needed, so the image itself keeps the time."""

    __slots__ = ()

    def region(self, left: int, top: int, right: int, bottom: int) -> tuple[np.ndarray, tuple[int, int]]:
        started = perf_counter()
        result = StoredImage.region(self, left, top, right, bottom)
        spent.decoding += perf_counter() - started
        return result

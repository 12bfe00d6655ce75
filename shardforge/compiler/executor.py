"""Running a job over a split's entries."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_WAITING_PER_WORKER = 4


class ThreadExecutor:
    """Decoding, resampling and encoding all release the GIL, so threads use every core and nothing is pickled."""

    def __init__(self, workers: int) -> None:
        self._workers = workers

    def map(self, job: Callable[[T], R], inputs: Iterable[T]) -> Generator[R, None, None]:
        """Yield the results in order, with only a few in memory at a time."""
        pool = ThreadPoolExecutor(self._workers, "shardforge-build")
        try:
            futures = (pool.submit(job, each) for each in inputs)
            waiting = deque(islice(futures, self._workers * _WAITING_PER_WORKER))
            while waiting:
                waiting.extend(islice(futures, 1))
                yield waiting.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

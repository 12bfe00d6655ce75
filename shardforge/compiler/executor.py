"""Running a job over a split's entries."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from itertools import islice
from typing import Protocol, TypeVar

from shardforge.errors import BuildError
from shardforge.storage.threads import Pool

T = TypeVar("T")
R = TypeVar("R")

_WAITING_PER_WORKER = 8
_POLL_SECONDS = 0.5


class Executor(Protocol):
    def map(self, job: Callable[[T], R], inputs: Iterable[T]) -> Generator[R, None, None]:
        """Yield the results in order, with only a few in memory at a time. Closing the generator stops the work."""


class ThreadExecutor:
    """Decoding, resampling and encoding all release the GIL, so threads use every core and nothing is pickled."""

    def __init__(self, workers: int) -> None:
        self._workers = workers

    def map(self, job: Callable[[T], R], inputs: Iterable[T]) -> Generator[R, None, None]:
        pool = Pool(self._workers)
        try:
            futures = (pool.submit(job, each) for each in inputs)
            waiting = deque(islice(futures, self._workers * _WAITING_PER_WORKER))
            while waiting:
                waiting.extend(islice(futures, 1))
                if not waiting[0].done():  # Waking for each result would take the GIL from the workers as often.
                    _wait_for(waiting[len(waiting) // 2])
                yield result_of(waiting.popleft())
        finally:
            pool.close()


def result_of(future: Future[R]) -> R:
    _wait_for(future)
    if isinstance(stop := future.exception(), SystemExit):  # In the main thread, it would pass for the build's own end.
        raise BuildError(f"A worker was ended by {stop!r}. A step must return or raise.")
    return future.result()


def _wait_for(future: Future[R]) -> None:
    """Python does not see a Ctrl-C that comes just as a wait begins until that wait ends, so each is short."""
    while not future.done():
        wait([future], _POLL_SECONDS)

"""Running a job over a split's entries."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from contextlib import closing
from itertools import islice
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from shardforge.errors import BuildError

T = TypeVar("T")
R = TypeVar("R")

_WAITING_PER_WORKER = 8
_SECONDS_TO_STOP = 3
_POLL_SECONDS = 0.5


class Executor(Protocol):
    def map(self, job: Callable[[T], R], inputs: Iterable[T]) -> Generator[R, None, None]:
        """Yield the results in order, with only a few in memory at a time. Closing the generator stops the work."""


class ThreadExecutor:
    """Decoding, resampling and encoding all release the GIL, so threads use every core and nothing is pickled."""

    def __init__(self, workers: int) -> None:
        self._workers = workers

    def map(self, job: Callable[[T], R], inputs: Iterable[T]) -> Generator[R, None, None]:
        with closing(Pool(self._workers)) as pool:
            futures = (pool.submit(job, each) for each in inputs)
            waiting = deque(islice(futures, self._workers * _WAITING_PER_WORKER))
            while waiting:
                waiting.extend(islice(futures, 1))
                yield result_of(waiting.popleft())


def result_of(future: Future[R]) -> R:
    """Python does not see a Ctrl-C that comes just as a wait begins until that wait ends, so each is short."""
    while not future.done():
        wait([future], _POLL_SECONDS)
    return future.result()


class Pool:
    """The standard pool waits for its threads without limit, so one that is stuck in a read would make Ctrl-C hang."""

    def __init__(self, workers: int) -> None:
        self._workers, self._is_closed = workers, False
        self._tasks: SimpleQueue[Any] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, function: Callable[..., R], *arguments: Any) -> Future[R]:
        if len(self._threads) < self._workers:
            thread = threading.Thread(target=self._work, name="shardforge-build", daemon=True)
            thread.start()
            self._threads.append(thread)
        future: Future[R] = Future()
        self._tasks.put((future, function, arguments))
        return future

    def close(self) -> None:
        """Drop the tasks that have not begun, and wait a little for the others."""
        self._is_closed = True
        for _ in range(self._workers):
            self._tasks.put(None)
        deadline = time.monotonic() + _SECONDS_TO_STOP
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _work(self) -> None:
        while (task := self._tasks.get()) and not self._is_closed:
            future, function, arguments = task
            try:
                future.set_result(function(*arguments))
            except SystemExit as stop:  # In the main thread, it would pass for the build's own end.
                future.set_exception(BuildError(f"A worker was ended by {stop!r}. A step must return or raise."))
            except BaseException as error:
                future.set_exception(error)

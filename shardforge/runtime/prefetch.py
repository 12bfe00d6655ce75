"""Prefetchers for any DataLoader or iterable. `shardforge.loader` needs none of them."""

import queue
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch.utils.data import DataLoader

from shardforge.runtime.device import InFlight, Transfer
from shardforge.runtime.world import resolve_device

# A source that is stuck inside `next` must not hang its consumer too.
_JOIN_SECONDS = 10


class PrefetchGenerator(Iterator[Any]):
    """Iterates in a thread, up to `num_data_prefetch_queue` items ahead (without limit if that is 0 or less).

    The source's exception is raised here, after the items before it. The thread ends on `close` or on disposal.
    """

    def __init__(self, generator: Iterable[Any], num_data_prefetch_queue: int) -> None:
        self._items: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(num_data_prefetch_queue)
        stopping = threading.Event()
        thread = threading.Thread(
            target=_produce, args=(iter(generator), self._items, stopping), name="shardforge-prefetch", daemon=True
        )
        thread.start()
        self._stop = weakref.finalize(self, _stop, thread, self._items, stopping)

    def __next__(self) -> Any:
        if not self._stop.alive:
            raise StopIteration
        item, error = self._items.get()
        if error is None:
            return item
        self.close()
        raise error

    def close(self) -> None:
        self._stop()


def _produce(source: Iterator[Any], items: queue.Queue[Any], stopping: threading.Event) -> None:
    try:
        while not stopping.is_set():
            items.put((next(source), None))
    except BaseException as error:
        del source  # The traceback holds this frame, and a DataLoader's workers stop only when their iterator is freed.
        if not stopping.is_set():
            items.put((None, error))


def _stop(thread: threading.Thread, items: queue.Queue[Any], stopping: threading.Event) -> None:
    stopping.set()
    while not items.empty():  # This makes room for the one item that the thread may still put.
        items.get_nowait()
    if thread is not threading.current_thread():
        thread.join(_JOIN_SECONDS)


class PrefetchDataLoader(DataLoader[Any]):
    """A DataLoader whose every pass runs in a `PrefetchGenerator`."""

    def __init__(self, num_data_prefetch_queue: int, **kwargs: Any) -> None:
        self.num_data_prefetch_queue = num_data_prefetch_queue
        self._last_pass: weakref.ref[PrefetchGenerator] | None = None
        super().__init__(**kwargs)

    def __iter__(self) -> PrefetchGenerator:  # type: ignore[override]
        if self.persistent_workers and (earlier := self._last_pass and self._last_pass()):
            earlier.close()  # Passes share one iterator then, so the old thread would take the new pass's batches.
        batches = PrefetchGenerator(super().__iter__(), self.num_data_prefetch_queue)
        self._last_pass = weakref.ref(batches)
        return batches


class CPUPrefetcher:
    """`next()` gives a batch, or None once the pass is over. `reset()` begins a new pass."""

    def __init__(self, dataloader: Any) -> None:
        self.dataloader = dataloader
        self._batches: Iterator[Any] = iter(())
        self.reset()

    def next(self) -> Any:
        return next(self._batches, None)

    def reset(self) -> None:
        self.close()
        self._batches = iter(self.dataloader)

    def close(self) -> None:
        """End the pass, and with it the loader's threads and workers."""
        self._batches = iter(())

    def __len__(self) -> int:
        return len(self.dataloader)

    def __iter__(self) -> Iterator[Any]:
        """Yield what is left of the pass."""
        while (batch := self.next()) is not None:
            yield batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class CUDAPrefetcher(CPUPrefetcher):
    """Stays one batch ahead, copying its tensors, however nested, to `device` on a side stream."""

    def __init__(self, dataloader: Any, device: torch.device | str | int = "cuda") -> None:
        self._transfer = Transfer(resolve_device(device))
        self._ahead: InFlight | Exception | None = None
        super().__init__(dataloader)

    def next(self) -> Any:
        if (current := self._ahead) is None:
            return None
        if isinstance(current, Exception):
            self.close()
            raise current
        batch = self._transfer.finish(current)
        self._read_ahead()
        return batch

    def reset(self) -> None:
        super().reset()
        self._read_ahead()

    def close(self) -> None:
        super().close()
        self._ahead = None

    def _read_ahead(self) -> None:
        try:
            batch = super().next()
            self._ahead = None if batch is None else self._transfer.start(batch)
        except Exception as error:  # It belongs to the next batch, not to the one being returned.
            self._ahead = error

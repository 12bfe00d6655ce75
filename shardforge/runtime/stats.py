"""Where a loader's time goes."""

import threading
from collections.abc import Callable
from time import perf_counter

from shardforge.shards.clock import spent

_COUNTS = ("batches", "items", "fetched_bytes", "cached_bytes", "retries")
_SECONDS = ("elapsed", "waiting", "reading", "decoding", "transforms")
_lock = threading.Lock()


class Stats:
    """Threads keep their own time, and add it here after a whole round of work, so a sample costs no lock."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = dict.fromkeys(_COUNTS, 0) | dict.fromkeys(_SECONDS, 0.0)
        self._at_reset = dict(self._totals)

    def add(self, **amounts: float) -> None:
        with _lock:
            for name, amount in amounts.items():
                self._totals[name] += amount

    def measure(self, work: Callable[..., None], *arguments: object) -> None:
        """Run some work. What is neither reading nor decoding counts as transforms."""
        reading, decoding, started = spent.reading, spent.decoding, perf_counter()
        work(*arguments)
        busy, reading, decoding = perf_counter() - started, spent.reading - reading, spent.decoding - decoding
        self.add(reading=reading, decoding=decoding, transforms=busy - reading - decoding)

    def report(self, counters: tuple[int, int, int], reset: bool) -> dict[str, float]:
        with _lock:
            totals = self._totals | dict(zip(("fetched_bytes", "cached_bytes", "retries"), counters, strict=True))
        report = {name: total - self._at_reset[name] for name, total in totals.items()}
        if reset:
            self._at_reset = totals
        return report

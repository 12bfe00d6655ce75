"""Where a loader's items come from, step by step: built shards here, and other people's tars in `tar_feed`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import repeat, tee
from math import gcd
from typing import Any, NamedTuple

from shardforge.collate.images import Stacker
from shardforge.errors import LoaderError
from shardforge.imaging.buffers import BufferPool
from shardforge.runtime.items import Items
from shardforge.runtime.order import Grouping, Order
from shardforge.runtime.progress import Progress
from shardforge.runtime.read_ahead import ReadAhead
from shardforge.runtime.schedule import Schedule
from shardforge.runtime.whole_batch import WholeBatches
from shardforge.runtime.workers import Job
from shardforge.runtime.world import World
from shardforge.shards.loader_defaults import LoaderDefaults
from shardforge.shards.reader import ShardReader


class Step(NamedTuple):
    """`make(position, buffers)` returns an item. Positions from `end` on are padding.

    `make_whole(stack)` is a quicker way to the batch, whose result is None if it does not apply after all.
    """

    make: Callable[[int, BufferPool | None], Any]
    positions: range
    end: int
    after: Progress
    make_whole: Callable[[Stacker], Job] | None = None


@dataclass
class Feed(ABC):
    options: LoaderDefaults
    batch_size: int

    @property
    @abstractmethod
    def count(self) -> int | None:
        """The items in an epoch, on all ranks together, if that is known."""

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON values that must be the same for a saved state to apply."""

    @abstractmethod
    def steps(self, start: Progress, world: World, in_flight: int, cleanup: ExitStack) -> Iterator[Step]:
        """Yield this rank's steps for the rest of an epoch. Only the last `in_flight` of them are ever unfinished.

        `cleanup` is closed, possibly from another thread, when the pass ends.
        """

    @abstractmethod
    def counters(self) -> tuple[int, int, int]:
        """Return the bytes fetched, the bytes found in the cache, and the requests repeated."""

    @abstractmethod
    def close(self) -> None:
        """Let go of files and memory."""

    @property
    def items_per_call(self) -> int:
        """About how many items a thread takes at a time."""
        return 1

    def schedule(self, count: int, start: int, world: World) -> Schedule:
        options = self.options
        schedule = Schedule(
            count, start, world.size, self.batch_size, options.shuffle, options.drop_last, options.pad_last
        )
        if start == 0 and not len(schedule):
            raise LoaderError(
                f"{count} items cannot fill a step of {world.size} × {self.batch_size if options.drop_last else 1}."
                " Use fewer ranks, a smaller batch without drop_last, or pad_last=True."
            )
        return schedule


def progress_after(step: int, schedule: Schedule, rank: int, start: Progress) -> Progress:
    if step + 1 == schedule.steps_of(rank):
        return Progress(start.epoch + 1)
    return Progress(start.epoch, schedule.boundary(step + 1), start.lanes or schedule.world_size)


@dataclass
class ShardFeed(Feed):
    reader: ShardReader
    items: Items
    whole_batches: WholeBatches | None

    @property
    def count(self) -> int:
        return self.items.layout.count

    @property
    def identity(self) -> dict[str, Any]:
        return self.items.identity

    @property
    def items_per_call(self) -> int:
        return min(24, self.batch_size) if self.whole_batches else 1

    def steps(self, start: Progress, world: World, in_flight: int, cleanup: ExitStack) -> Iterator[Step]:
        options, items, layout = self.options, self.items, self.items.layout
        seed, epoch, count, lanes = options.seed, start.epoch, layout.count, start.lanes or world.size
        schedule = self.schedule(count, start.position, world)
        grouping = Grouping(self.batch_size, items.grouper(seed, epoch)) if options.group_by_aspect_ratio else None
        order = Order(
            layout,
            lanes,
            shuffle=options.shuffle,
            seed=seed,
            epoch=epoch,
            grouping=grouping,
            lanes_in_use=lanes // gcd(lanes, world.size),
        )

        def make(position: int, buffers: BufferPool | None) -> Any:
            neighbours, index = order.neighbourhood(position % count)
            return items.make(int(neighbours[index]), neighbours, seed, epoch, buffers)

        def reads(step: Step) -> list[int]:
            if self.whole_batches:
                return order.items(step.positions).tolist()
            numbers: list[int] = []
            for position in step.positions:
                neighbours, index = order.neighbourhood(position % count)
                numbers += items.reads(int(neighbours[index]), neighbours, seed, epoch)
            return numbers

        numbers = range(schedule.steps_of(world.rank))
        batches, again = tee(schedule.positions(number, world.rank) for number in numbers)
        afters = (progress_after(number, schedule, world.rank, start) for number in numbers)
        wholes = self.whole_batches.jobs(order, again, seed, epoch) if self.whole_batches else (None for _ in again)
        steps = map(Step, repeat(make), batches, repeat(count), afters, wholes)
        if not self.reader.is_far:
            return steps
        now, later = tee(steps)
        read_ahead = ReadAhead(self.reader, map(reads, later), layout.window // self.batch_size + 1, in_flight)
        cleanup.callback(read_ahead.close)
        return read_ahead.before_each(now)

    def counters(self) -> tuple[int, int, int]:
        fetcher = self.reader.fetcher
        return fetcher.storage.fetched_bytes, fetcher.cached_bytes, fetcher.storage.remote.retried

    def close(self) -> None:
        self.reader.close()

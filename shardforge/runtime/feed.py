"""Where a loader's items come from, step by step: built shards here, and other people's tars in `tars/feed.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from math import gcd
from threading import Lock
from typing import NamedTuple, TypeVar

from shardforge.backends.cpu.workers import Job
from shardforge.errors import LoaderError
from shardforge.runtime.batching import Batcher
from shardforge.runtime.items import Items, SampleItems
from shardforge.runtime.planning import SharedPlans, batches_per_plan, draft_alone, draft_in_turn, piece_size
from shardforge.runtime.progress import Progress, State
from shardforge.runtime.read_ahead import ReadAhead, samples_ahead
from shardforge.runtime.world import World
from shardforge.sampling.grouping import GroupedOrder, Grouping
from shardforge.sampling.order import EpochOrder, Order
from shardforge.sampling.repeats import RepeatedOrder
from shardforge.sampling.schedule import Schedule
from shardforge.shards.loader_defaults import LoaderDefaults
from shardforge.shards.reader import ShardReader
from shardforge.transforms.by_epoch import has_barrier

T = TypeVar("T")

# About the stored bytes that one thread renders at a time.
_BYTES_PER_CALL = 1 << 20


class BatchJob(NamedTuple):
    """One step's work: `make()` is the job that gives its `Draft`, and `after` the progress once it is delivered."""

    make: Callable[[], Job]
    items: int
    after: Progress


@dataclass
class Feed(ABC):
    """A source of batch jobs for a loader."""

    options: LoaderDefaults
    batch_size: int

    @property
    @abstractmethod
    def count(self) -> int | None:
        """The items in an epoch, on all ranks together, if that is known."""

    @property
    @abstractmethod
    def identity(self) -> State:
        """JSON values that must be the same for a saved state to apply."""

    @abstractmethod
    def steps(self, start: Progress, world: World, in_flight: int, batcher: Batcher) -> Iterator[BatchJob]:
        """Yield this rank's steps for the rest of an epoch. Only the last `in_flight` of them are ever unfinished.

        The workers' `cleanup` is closed, possibly from another thread, when the pass ends.
        """

    @abstractmethod
    def counters(self) -> tuple[int, int, int]:
        """Return the bytes fetched, the bytes found in the cache, and the requests repeated."""

    @abstractmethod
    def close(self) -> None:
        """Let go of files and memory."""

    def items_per_call(self, threads: int) -> int:
        """About how many items a thread takes at a time."""
        return piece_size(self.batch_size, threads)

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


def _computed_ahead(values: Iterator[T]) -> Iterator[T]:
    """Compute values 64 at a time, while the code for that is in the CPU's caches."""
    return chain.from_iterable(iter(lambda: list(islice(values, 64)), []))


def progress_after(step: int, schedule: Schedule, rank: int, start: Progress) -> Progress:
    """Return the progress once this step has been delivered."""
    if step + 2 >= len(schedule) and step + 1 == schedule.steps_of(rank):
        return Progress(start.epoch + 1)
    return Progress(start.epoch, schedule.boundary(step + 1), start.lanes or schedule.world_size, start.groupings)


@dataclass
class ShardFeed(Feed):
    """The feed for built shards, which can be read in any order."""

    reader: ShardReader
    items: Items
    is_grouped: bool = False

    @property
    def count(self) -> int:
        return self.items.count

    @property
    def identity(self) -> State:
        return self.items.identity | ({"grouped": True} if self.is_grouped else {})

    def _shares_plans(self, epoch: int | None = None) -> bool:
        return isinstance(self.items, SampleItems) and not has_barrier(self.items.pipeline.steps, epoch)

    def _item_bytes(self, epoch: int | None = None) -> int:
        partners = self.items.pipeline.partners(epoch) if isinstance(self.items, SampleItems) else 0
        return self.reader.size // len(self.reader) * (1 + partners)

    def items_per_call(self, threads: int) -> int:
        if not self._shares_plans():
            return super().items_per_call(threads)
        return min(max(_BYTES_PER_CALL // self._item_bytes(), 1), self.batch_size)

    def _order(self, items: Items, start: Progress, world: World) -> EpochOrder:
        options, layout, times, lanes = self.options, items.layout, items.repeats, start.lanes or world.size
        order: EpochOrder = Order(
            # A rank may then read in several lanes at once, which must share the memory of one window.
            replace(layout, window=max(layout.window // times, 1)),
            RepeatedOrder.inner_lanes(lanes, times),
            shuffle=options.shuffle,
            seed=options.seed,
            epoch=start.epoch,
            lanes_in_use=lanes if start.groupings[1:] else times * lanes // gcd(lanes, world.size),
        )
        for grouping in start.groupings:
            groups = partial(items.groups, epoch=start.epoch)
            order = GroupedOrder(order, grouping, groups, layout.window, options.shuffle)
        return RepeatedOrder(order, times, items.count) if times > 1 else order

    def steps(self, start: Progress, world: World, in_flight: int, batcher: Batcher) -> Iterator[BatchJob]:
        batcher.workers.afterwards.callback(self.reader.fetcher.storage.close)
        self.reader.fetcher.ranks = world.size
        schedule, epoch = self.schedule(self.count, start.position, world), start.epoch
        if self.is_grouped:
            start = start.grouped_as(Grouping(start.position, world.size, self.batch_size))
        items = self.items.in_epoch(epoch)
        order = self._order(items, start, world)
        numbers = range(schedule.steps_of(world.rank))

        def batches() -> Iterator[range]:
            return (schedule.positions(number, world.rank) for number in numbers)

        on_gpu = batcher.backend.uses_gpu
        per_plan = (
            batches_per_plan(self._item_bytes(epoch), self.batch_size, on_gpu) if self._shares_plans(epoch) else 0
        )
        if isinstance(items, SampleItems) and (most := items.pipeline.most_rows):
            per_plan = min(per_plan, max(most // self.batch_size, 1))
        planned = batches()
        if self.reader.is_remote_or_cached:
            # A plan waits for all of its samples, so it should be a small part of those under way.
            per_plan = min(per_plan, samples_ahead(self.reader) // (8 * self.batch_size) + 1)
            reads = map(partial(items.sample_numbers, order), batches())
            horizon = items.layout.window // self.batch_size + 1
            read_ahead = ReadAhead(self.reader, reads, horizon, in_flight + 2 * per_plan, items.leaves_gaps)
            batcher.workers.cleanup.callback(read_ahead.close)
            planned = read_ahead.before_each(planned)
        if isinstance(items, SampleItems) and per_plan:
            jobs = SharedPlans(batcher, items, order).jobs(planned, per_plan, in_flight)
        elif batcher.needs_pixels or has_barrier(items.pipeline.steps, epoch):
            jobs = (partial(draft_alone, batcher, items, order, each) for each in planned)
        else:  # Pairs, whose keypoints are matched in Python.
            turn = Lock()
            jobs = (partial(draft_in_turn, batcher, items, order, turn, each) for each in planned)
        afters = (progress_after(number, schedule, world.rank, start) for number in numbers)
        return map(BatchJob, jobs, _computed_ahead(map(len, batches())), _computed_ahead(afters))

    def counters(self) -> tuple[int, int, int]:
        fetcher = self.reader.fetcher
        return fetcher.storage.fetched_bytes, fetcher.cached_bytes, fetcher.storage.remote.retried

    def close(self) -> None:
        self.reader.close()

"""From a step's positions to the draft of its batch.

Where no step needs pixels, one plan serves several batches. A plan with a barrier holds pixels and runs a user's code,
so it is made for a few rows at a time, in as many threads as there are.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, chain, islice, pairwise, starmap
from threading import Lock
from typing import Any

import numpy as np

from shardforge.backends import cpu
from shardforge.backends.cpu.workers import Job, Ticket
from shardforge.plan.batch import PlannedSamples, Samples
from shardforge.plan.columns import PlanColumns
from shardforge.plan.rows import NeedsBackend
from shardforge.runtime.batching import Batcher, Draft
from shardforge.runtime.items import Items, SampleItems
from shardforge.sampling.order import EpochOrder
from shardforge.shards.records import RecordsRead

# Planning takes some hundreds of calls, however few the rows are. The bytes bound the memory that it holds.
_ROWS_PER_PLAN, _BYTES_PER_PLAN = 2048, 64 << 20
_MOST_ROWS_PER_PIECE = 16


def draft_in_pieces(
    batcher: Batcher, make: Callable[[range], list[Any]], rows: range, positions: range, end: int
) -> Job:
    """The job of drafting a batch from the samples that `make` gives for parts of its `rows`, in parallel."""
    size = piece_size(len(rows), batcher.workers.count)
    pieces = yield make, [rows[at : at + size] for at in range(0, len(rows), size)]
    return batcher.draft(Samples(list(chain.from_iterable(pieces))), positions, end)


def draft_alone(batcher: Batcher, items: Items, order: EpochOrder, positions: range) -> Job:
    """The job of reading, planning and drafting one batch."""

    def make(rows: range) -> list[Any]:
        return items.make(order, positions, slice(rows.start, rows.stop), batcher.samples)

    return draft_in_pieces(batcher, make, range(len(positions)), positions, order.count)


def draft_in_turn(batcher: Batcher, items: Items, order: EpochOrder, turn: Lock, positions: range) -> Job:
    """Like `draft_alone`, for work that is nearly all Python. Threads that share the GIL slow each other down."""

    def draft(positions: range) -> Draft:
        with turn:
            samples = items.make(order, positions, slice(None), batcher.samples)
            return batcher.draft(Samples(samples), positions, order.count)

    (drafted,) = yield draft, [positions]
    return drafted


def piece_size(batch_size: int, threads: int) -> int:
    """Return how many rows of a batch one thread takes at a time."""
    return min(max(batch_size // max(2 * threads, 1), 1), _MOST_ROWS_PER_PIECE)


def batches_per_plan(sample_bytes: int, batch_size: int, on_gpu: bool) -> int:
    """Return how many batches one plan may serve. More on the GPU, where planning is most of the host's work."""
    memory = _BYTES_PER_PLAN * (2 if on_gpu else 1)
    return max(min(_ROWS_PER_PLAN, memory // sample_bytes) // batch_size, 1)


class SharedPlans:
    """Reads, plans and drafts groups of batches together, one group ahead of need.

    Python runs many times slower just after a kernel has flushed the CPU's caches, so it should do much at a time.
    """

    def __init__(self, batcher: Batcher, items: SampleItems, order: EpochOrder) -> None:
        self._batcher, self._items, self._order = batcher, items, order
        self._needs_pixels = False

    def jobs(self, batches: Iterator[range], most: int, in_flight: int) -> Iterator[Callable[[], Job]]:
        """Yield the job that gives each batch's draft. The first groups are small, so that batches start soon.

        A group is read once the one before the last has been delivered, so that only two are in memory.
        """
        count, waiting = 1, deque[Callable[[], Job]]()
        while group := list(islice(batches, count)):
            ticket = self._batcher.workers.submit(self._plan(group))
            waiting.extend(partial(self._draft, ticket, positions) for positions in group)
            while len(waiting) > max(len(group) - in_flight, 0):
                yield waiting.popleft()
            count = min(4 * count, most)
        yield from waiting

    def _plan(self, group: list[range]) -> Job:
        """The job that plans a group. Its result maps each batch's positions to a draft, or to a job that makes one."""
        if self._needs_pixels:
            return None
        batcher, end = self._batcher, self._order.count
        selection = self._items.select(self._order, group)
        reading = RecordsRead(self._items.reader, selection.numbers, batcher.buffers.empty)
        yield reading.read, reading.parts(batcher.workers.count)
        try:
            columns = PlanColumns(plan := self._items.plan(reading.records(), selection, None))
        except NeedsBackend:
            self._needs_pixels = True
            return None
        rows = dict(zip(group, starmap(range, pairwise(accumulate(map(len, group), initial=0)))))
        if batcher.takes(columns):
            return {each: batcher.draft(PlannedSamples(columns, rows[each], cpu), each, end) for each in group}
        return {
            each: draft_in_pieces(batcher, lambda own: batcher.samples(plan, np.array(own)), rows[each], each, end)
            for each in group
        }

    def _draft(self, ticket: Ticket, positions: range) -> Job:
        yield ticket
        for error in ticket.errors.values():
            if not isinstance(error, Exception):  # Such as Ctrl-C, when there are no threads.
                raise error
        # An error must stop only the batch that has it, so each batch is tried again alone.
        if ticket.errors or ticket.results is None:
            return (yield from draft_alone(self._batcher, self._items, self._order, positions))
        found = ticket.results.pop(positions)
        return found if isinstance(found, Draft) else (yield from found)

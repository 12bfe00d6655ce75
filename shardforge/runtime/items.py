"""What a loader iterates over. An item is one sample, or whatever a task makes from several."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from shardforge.backends import cpu
from shardforge.errors import LoaderError
from shardforge.plan.backend import Backend
from shardforge.plan.plan import Plan
from shardforge.runtime.progress import State
from shardforge.sampling.grouping import ASPECT_RATIO_EDGES
from shardforge.sampling.order import BATCH_DRAWS, DRAWS, PARTNER_DRAWS, PARTNERS, EpochOrder, ShuffleLayout
from shardforge.sampling.permutation import hashes
from shardforge.sampling.picks import Picks
from shardforge.sampling.population import Population
from shardforge.sampling.samplers import Sampling
from shardforge.shards.reader import ShardReader
from shardforge.shards.records import RecordsRead
from shardforge.structures.records import Records
from shardforge.transforms.pipeline import Pipeline

_ALL = slice(None)

Finish = Callable[[Plan, np.ndarray], list[Any]]
"""Turns rows of a plan into the samples that the collate takes."""


def draw_keys(items: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """The key of each item's random draws."""
    return hashes(items, seed, epoch, DRAWS)


def batch_keys(batches: list[range], seed: int, epoch: int) -> np.ndarray:
    """The key of the draws that a batch's rows share. It is the same for a step's batches on all ranks."""
    return hashes(np.array([positions.stop for positions in batches]), seed, epoch, BATCH_DRAWS)


class Items(ABC):
    """The items of an epoch, numbered from 0. Each method takes a batch's positions in its `order`, in any thread."""

    pipeline: Pipeline
    repeats = 1
    """How many times in a row each item of the `layout` comes."""
    leaves_gaps = False
    """Whether samples that an epoch leaves out lie scattered among the others."""

    @property
    @abstractmethod
    def layout(self) -> ShuffleLayout: ...

    @property
    def count(self) -> int:
        return self.layout.count

    @property
    @abstractmethod
    def identity(self) -> State:
        """JSON values that must be the same for a saved state to apply."""

    def in_epoch(self, epoch: int) -> Self:
        """Return these items with what a pass over that epoch needs."""
        return self

    @abstractmethod
    def make(self, order: EpochOrder, batch: range, part: slice, finish: Finish) -> list[Any]:
        """Return what the collate takes for each item in this part of a batch."""

    @abstractmethod
    def sample_numbers(self, order: EpochOrder, batch: range) -> list[int]:
        """Return the samples that `make` will read, so that they can be fetched ahead of it."""

    def groups(self, items: np.ndarray, batch_size: int, epoch: int) -> np.ndarray:
        """Return a number for each item, equal for those of a similar shape."""
        return np.zeros(len(items), np.int64)

    def changed(self, **changes: object) -> "Items":
        """Return these items with some entries of `pairs` replaced."""
        raise LoaderError("set_cls and set_num_graphs apply to graph matching only.")


class Selection(NamedTuple):
    """The sample number and draw keys of each row of a plan. The first `count` are outputs, the rest partners."""

    numbers: np.ndarray
    keys: np.ndarray
    count: int  # type: ignore[assignment]
    epoch: int
    batch_keys: np.ndarray
    bucket_sizes: np.ndarray | None = None

    def new_plan(self, records: Records, fuse: bool) -> Plan:
        plan = Plan(records, self.keys, fuse, self.count)
        plan.epoch, plan.batch_keys, plan.bucket_sizes = self.epoch, self.batch_keys, self.bucket_sizes
        return plan


class SampleItems(Items):
    """Each item is one sample: the one that `picks` names, by default the one with its number."""

    def __init__(
        self,
        reader: ShardReader,
        pipeline: Pipeline,
        picks: Picks | None = None,
        sampling: Sampling | None = None,
        count: int | None = None,
    ) -> None:
        self.reader, self.pipeline, self.picks = reader, pipeline, picks or Picks(Population(reader))
        self.repeats, self._buckets = (sampling.repeats, sampling.buckets) if sampling else (1, None)
        self.leaves_gaps, self._count = self.picks.leaves_gaps, count or self.picks.count
        self._partners, self._layout = pipeline.partners(), self.picks.layout  # Any index that it needs is read now.

    @property
    def layout(self) -> ShuffleLayout:
        return self._layout

    @property
    def count(self) -> int:
        return self._count

    @property
    def identity(self) -> State:
        return {**self.picks.identity, **({"items": self.count} if self.repeats > 1 else {})}

    def in_epoch(self, epoch: int) -> Self:
        items = copy.copy(self)
        items.picks, items._partners = self.picks.in_epoch(epoch), self.pipeline.partners(epoch)
        return items

    def select(self, order: EpochOrder, batches: list[range], part: slice = _ALL) -> Selection:
        """Choose the samples for a `part` of the rows that these batches have together."""
        (seed, epoch), lengths = order.key, np.array(list(map(len, batches)))
        positions = np.concatenate(list(map(order.arranged, batches)))
        all_items = order.items(positions)
        items, owners = all_items[part], np.arange(len(batches)).repeat(lengths)[part]
        keys, count = draw_keys(items, seed, epoch), len(items)
        if self._partners:
            slots, partners = self._partners_of(order, positions[part], items)
            keys = np.concatenate([keys, hashes(slots, seed, epoch, PARTNER_DRAWS)])
            items, owners = np.concatenate([items, partners]), np.concatenate([owners, owners.repeat(self._partners)])
        sizes = self._buckets.sizes_of(self._ratios(all_items, epoch), lengths)[owners] if self._buckets else None
        return Selection(
            self._numbers(items, epoch), keys, count, epoch, batch_keys(batches, seed, epoch)[owners], sizes
        )

    def _partners_of(
        self, order: EpochOrder, positions: np.ndarray, items: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each partner's draw number and item. They come from the same shuffle window, so reads stay long."""
        slots = (self._partners * items[:, None] + np.arange(self._partners)).ravel()
        return slots, order.near(positions, hashes(slots, *order.key, PARTNERS).reshape(len(items), -1)).ravel()

    def plan(self, records: Records, selection: Selection, backend: Backend | None) -> Plan:
        return self.pipeline.write(selection.new_plan(records, self.pipeline.fuse), backend)

    def make(self, order: EpochOrder, batch: range, part: slice, finish: Finish) -> list[Any]:
        selection = self.select(order, [batch], part)
        plan = self.plan(RecordsRead(self.reader, selection.numbers).now(), selection, cpu)
        return finish(plan, np.arange(selection.count))

    def sample_numbers(self, order: EpochOrder, batch: range) -> list[int]:
        items = order.items(positions := order.arranged(batch))
        if self._partners:
            items = np.concatenate([items, self._partners_of(order, positions, items)[1]])
        return self._numbers(items, order.key[1]).tolist()

    def groups(self, items: np.ndarray, batch_size: int, epoch: int) -> np.ndarray:
        ratios = self._ratios(items, epoch)
        return (
            self._buckets.groups(ratios, batch_size)
            if self._buckets
            else ASPECT_RATIO_EDGES.searchsorted(ratios, "right")
        )

    def _ratios(self, items: np.ndarray, epoch: int) -> np.ndarray:
        rows = self.reader.rows(self._numbers(items, epoch))
        return rows["width"] / rows["height"]

    def _numbers(self, items: np.ndarray, epoch: int) -> np.ndarray:
        return self.picks.numbers(items // self.repeats, epoch)

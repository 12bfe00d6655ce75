"""The loader: epochs, their state, and the threads that serve a pass."""

import operator
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, NoReturn, Self

import torch
import webdataset
from pycocotools.coco import COCO

from shardforge.collate.choose import CollateSpec
from shardforge.collate.images import ImageFormat
from shardforge.errors import LoaderError
from shardforge.imaging.buffers import BufferPool
from shardforge.runtime.batching import Batcher
from shardforge.runtime.coco_ground_truth import categories, coco_ground_truth
from shardforge.runtime.device import Transfer
from shardforge.runtime.items import Items, SampleMaker
from shardforge.runtime.order import Grouping, Order
from shardforge.runtime.progress import Progress
from shardforge.runtime.schedule import Schedule
from shardforge.runtime.settings import Settings
from shardforge.runtime.tasks import items_for
from shardforge.runtime.workers import Workers
from shardforge.runtime.world import World, default_workers, resolve_device
from shardforge.shards.reader import ShardReader
from shardforge.storage.reading import Urls
from shardforge.transforms.compose import Steps

_SPARE_BUFFERS = 16


def loader(
    urls: Urls,
    batch_size: int = 1,
    *,
    transforms: Steps | None = None,
    batch_transforms: Steps | None = None,
    collate: CollateSpec | None = None,
    pairs: Mapping[str, Any] | None = None,
    shuffle: bool | None = None,
    seed: int | None = None,
    drop_last: bool | None = None,
    pad_last: bool | None = None,
    group_by_aspect_ratio: bool | None = None,
    fuse: bool | None = None,
    dtype: torch.dtype | str | None = None,
    memory_format: torch.memory_format | str | None = None,
    num_workers: int | None = None,
    device: torch.device | str | int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> "Loader":
    """Return the batches of a built split. Each pass over the result is one epoch.

    `urls` is a split's folder, its manifest, a tar, a glob, a brace pattern, or a list of these. An option left as None
    takes the recipe's value. docs/loader.md describes them all.
    """
    reader = ShardReader(urls)
    arguments = {
        "transforms": transforms,
        "batch_transforms": batch_transforms,
        "collate": collate,
        "pairs": pairs,
        "shuffle": shuffle,
        "seed": seed,
        "drop_last": drop_last,
        "pad_last": pad_last,
        "group_by_aspect_ratio": group_by_aspect_ratio,
        "fuse": fuse,
        "dtype": dtype,
        "memory_format": memory_format,
    }
    settings = Settings(reader.descriptions, arguments)
    items = items_for(SampleMaker(reader, settings.transforms, settings.values.fuse), settings.values)
    return Loader(reader, items, settings, batch_size, num_workers, device, rank, world_size)


class Loader(webdataset.DataPipeline):
    """Made by `shardforge.loader`. Threads run only during a pass, and end with it however it ends."""

    def __init__(
        self,
        reader: ShardReader,
        items: Items,
        settings: Settings,
        batch_size: int,
        num_workers: int | None,
        device: torch.device | str | int | None,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        super().__init__()
        self.batch_size = _whole_number("batch_size", batch_size, 1)
        self.num_workers = None if num_workers is None else _whole_number("num_workers", num_workers, 0)
        self._reader, self._items, self._settings = reader, items, settings
        self._requested_device, self._requested_world = device, (rank, world_size)
        self._progress = Progress()
        self._is_mid_pass = False
        self._current_pass: object = None
        self._passes: weakref.WeakSet[Workers] = weakref.WeakSet()
        self._buffers = BufferPool(_SPARE_BUFFERS)

    @property
    def classes(self) -> list[str]:
        """The class names, by label."""
        return list(self._reader.description.classes)

    @property
    def category_ids(self) -> list[Any]:
        """The source's category id for each label, or None for a class that only another split has."""
        return [category and category["id"] for category in categories(self._reader)]

    def coco_ground_truth(self) -> COCO:
        """Read the whole split's annotations, in the original images' frames, for `COCOeval`."""
        return coco_ground_truth(self._reader)

    @property
    def epoch(self) -> int:
        """The epoch that is running, or that the next pass will run."""
        return self._progress.epoch

    @property
    def sampler(self) -> Self:
        """For frameworks that call `loader.sampler.set_epoch`."""
        return self

    # Loaders are often made before the process group, so these wait for the first `len` or pass.
    @cached_property
    def _world(self) -> World:
        return World.resolve(*self._requested_world)

    @cached_property
    def _transfer(self) -> Transfer:
        return Transfer(resolve_device(self._requested_device))

    def __len__(self) -> int:
        """The batches that this rank gets in a whole epoch."""
        return len(self._steps(self._schedule(0)))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass run `epoch` from its start, or from where a state that was just loaded left it."""
        if _whole_number("epoch", epoch, 0) != self._progress.epoch or self._is_mid_pass:
            self._go_to(Progress(int(epoch)))

    def set_cls(self, cls: str | int | None) -> None:
        """For graph matching: from the next pass, draw from this class only. None or "none" lifts the limit."""
        self._change_items(cls=cls)

    def set_num_graphs(self, k: int) -> None:
        """For graph matching: from the next pass, draw `k` objects for each item."""
        self._change_items(k=k)

    def _change_items(self, **changes: Any) -> None:
        earlier, self._items = self._items, self._items.changed(**changes)
        if self._items.identity != earlier.identity and self._progress.position:
            self._go_to(Progress(self._progress.epoch + 1))

    def state_dict(self) -> dict[str, Any]:
        """Return a few JSON values, the same on every rank, that count the batches delivered so far."""
        return self._progress.to_state(self._identity())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue where `state` was saved."""
        self._go_to(Progress.from_state(state, self._identity(), self._items.layout.count))

    def close(self) -> None:
        """End any pass, and let go of files and spare memory."""
        for workers in list(self._passes):
            workers.close()
        self._buffers.close()
        self._buffers = BufferPool(_SPARE_BUFFERS)
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        if torch.utils.data.get_worker_info() is not None:
            raise LoaderError(
                "This loader is inside a DataLoader's worker, where its batches would be doubled or lost. It batches "
                "and works in parallel by itself: iterate over it directly, or wrap a shardforge.Dataset."
            )
        return self._pass()

    def _identity(self) -> dict[str, Any]:
        values = self._settings.values
        grouping = {"grouped_batch_size": self.batch_size} if values.group_by_aspect_ratio else {}
        return {**self._items.identity, "seed": values.seed, "shuffle": values.shuffle, **grouping}

    def _go_to(self, progress: Progress) -> None:
        self._progress, self._is_mid_pass, self._current_pass = progress, False, None

    def _schedule(self, start: int) -> Schedule:
        values, count, world_size = self._settings.values, self._items.layout.count, self._world.size
        schedule = Schedule(
            count, start, world_size, self.batch_size, values.shuffle, values.drop_last, values.pad_last
        )
        if start == 0 and not len(schedule):
            raise LoaderError(
                f"{count} items cannot fill a step of {world_size} × {self.batch_size if values.drop_last else 1}."
                " Use fewer ranks, a smaller batch without drop_last, or pad_last=True."
            )
        return schedule

    def _steps(self, schedule: Schedule) -> range:
        """The steps in which this rank has a batch."""
        return range(len(schedule) - (not schedule.positions(len(schedule) - 1, self._world.rank)))

    def _pass(self) -> Iterator[Any]:
        if self._is_mid_pass or not len(self._schedule(self._progress.position)):
            self._go_to(Progress(self._progress.epoch + 1))
        values, epoch = self._settings.values, self._progress.epoch
        schedule = self._schedule(self._progress.position)
        steps = self._steps(schedule)
        lanes = self._progress.lanes or self._world.size
        grouping = Grouping(self.batch_size, self._items.aspect_ratio_groups) if values.group_by_aspect_ratio else None
        order = Order(
            self._items.layout, lanes, shuffle=values.shuffle, seed=values.seed, epoch=epoch, grouping=grouping
        )
        batcher = self._batcher()
        self._current_pass = this_pass = object()
        if not steps:
            self._go_to(Progress(epoch + 1))

        threads = default_workers() if self.num_workers is None else self.num_workers
        workers = Workers(threads)
        try:
            self._passes.add(workers)
            jobs = (batcher.job(order, epoch, schedule.positions(step, self._world.rank)) for step in steps)
            # Enough batches to keep every thread busy while the oldest waits for its last sample.
            tickets = deque(map(workers.submit, islice(jobs, 2 + -(-threads // self.batch_size))))
            for step in steps:
                ready = [batcher.transfer.finish(workers.result(tickets.popleft()))]
                tickets.extend(map(workers.submit, islice(jobs, 1)))
                if step == steps[-1]:  # Some frameworks take len() batches and never ask again.
                    workers.close()
                    if self._current_pass is this_pass:
                        self._go_to(Progress(epoch + 1))
                elif self._current_pass is this_pass:
                    self._progress, self._is_mid_pass = Progress(epoch, schedule.boundary(step + 1), lanes), True
                yield ready.pop()  # With no name for the batch here, its memory is free once the caller drops it.
        finally:
            workers.close()

    def _batcher(self) -> Batcher:
        settings, values, transfer = self._settings, self._settings.values, self._transfer
        image_format = ImageFormat(
            getattr(torch, values.dtype), getattr(torch, values.memory_format), transfer.device.type != "cpu"
        )
        return Batcher(
            self._items,
            settings.collate,
            settings.batch_stage,
            image_format,
            transfer,
            self._buffers,
            values.seed,
            values.pad_last,
        )

    iterator = iterator1 = __iter__

    def _refuse_stage(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise LoaderError(
            "Changing the pipeline would make len() and state_dict() untrue. Use transforms= or batch_transforms=, "
            "loop over epochs, or put the loader first in a webdataset.DataPipeline of your own."
        )

    append = compose = repeat = with_epoch = with_length = _refuse_stage


def _whole_number(name: str, value: Any, lowest: int) -> int:
    if not hasattr(value, "__index__") or value < lowest:
        raise LoaderError(f"{name} must be a whole number of at least {lowest}, not {value!r}.")
    return operator.index(value)

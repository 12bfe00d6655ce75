"""Epochs over other people's tars, which can be neither counted nor entered in the middle."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from shardforge.errors import LoaderError
from shardforge.imaging.buffers import BufferPool
from shardforge.runtime.feed import Feed, Step, progress_after
from shardforge.runtime.items import transformed
from shardforge.runtime.permutation import Permutation
from shardforge.runtime.progress import Progress
from shardforge.runtime.tars.samples import scene_of
from shardforge.runtime.tars.stream import RawSample, Tar, TarStreams
from shardforge.runtime.world import World
from shardforge.storage.reading import Storage
from shardforge.storage.threads import map_ahead
from shardforge.storage.urls import file_name, is_pipe, shown
from shardforge.transforms.base import Run
from shardforge.transforms.compose import Compose
from shardforge.transforms.rng import Rng


def find_tars(urls: list[str], storage: Storage) -> list[Tar]:
    """Note each file's version, so that a missing tar fails now and a replaced one is noticed later."""
    return list(map_ahead(lambda url: Tar(url, None if is_pipe(url) else storage.version(url)), urls))


@dataclass
class TarFeed(Feed):
    """Without `epoch_size`, every rank reads all tars and keeps its share, so an epoch is exact.

    With it, the tars are dealt to the ranks, and each goes round its own until it has had its share of that number.
    """

    storage: Storage
    tars: list[Tar]
    transforms: Compose
    epoch_size: int | None

    def __post_init__(self) -> None:
        if self.options.group_by_aspect_ratio or self.options.pairs is not None:
            raise LoaderError("group_by_aspect_ratio and pairs need an index. Build these tars with a recipe first.")
        if self.epoch_size is not None and not self.options.shuffle:
            raise LoaderError(
                "epoch_size may repeat some samples of these tars and miss others, so it needs shuffle=True. Leave it "
                "out for an exact pass."
            )

    @property
    def count(self) -> int | None:
        return self.epoch_size

    @property
    def identity(self) -> dict[str, Any]:
        names = [(file_name(url), version.size) if version else shown(url) for url, version in self.tars]
        return {"dataset": xxh3_64_hexdigest(ascii(names).encode()), "epoch_size": self.epoch_size}

    def steps(self, start: Progress, world: World, in_flight: int, cleanup: ExitStack) -> Iterator[Step]:
        streams = TarStreams(self.storage, cleanup)
        if self.epoch_size is None:
            return self._exact_steps(self._samples(streams, start.epoch, World(0, 1), 0), start, world)
        if len(self.tars) < world.size:
            raise LoaderError(f"{len(self.tars)} tars cannot be dealt to {world.size} ranks. Leave epoch_size out.")
        if start.lanes not in (0, world.size):
            raise LoaderError(
                f"This epoch's tars were dealt to {start.lanes} ranks, so {world.size} cannot finish it. Go on with "
                f"set_epoch({start.epoch + 1})."
            )
        rounds = (self._samples(streams, start.epoch, world, number) for number in itertools.count())
        return self._dealt_steps(itertools.chain.from_iterable(rounds), self.epoch_size, start, world)

    def _samples(self, streams: TarStreams, epoch: int, world: World, round_number: int) -> Iterator[RawSample]:
        tars, rng = self.tars, None
        if self.options.shuffle:
            key = self.options.seed, epoch, round_number
            tars = [tars[number] for number in Permutation(len(tars), *key)[np.arange(len(tars))]]
            rng = Rng(*key, world.rank, 0)  # Five numbers keep it apart from the draws of items and steps.
        own = tars[world.rank :: world.size]
        samples = streams.samples(own, rng)
        if (first := next(samples, None)) is None:
            raise LoaderError(f"There are no samples in {', '.join(shown(tar.url) for tar in own[:3])}.")
        return itertools.chain([first], samples)

    def _exact_steps(self, samples: Iterator[RawSample], start: Progress, world: World) -> Iterator[Step]:
        samples, progress = islice(samples, start.position, None), start
        coming: deque[RawSample] = deque()
        while progress.epoch == start.epoch:
            # With two steps' worth in view, this step is the same as if the whole count were known.
            coming.extend(islice(samples, 2 * self.batch_size * world.size - len(coming)))
            if not coming:
                raise LoaderError(f"These tars end before the state's position of {start.position}, so they changed.")
            schedule = self.schedule(progress.position + len(coming), progress.position, world)
            if not schedule.steps_of(world.rank):
                return
            positions = schedule.positions(0, world.rank)
            taken = [coming.popleft() for _ in range(min(schedule.boundary(1), schedule.count) - schedule.start)]
            own = [taken[(position - schedule.start) % len(taken)] for position in positions]
            progress = progress_after(0, schedule, world.rank, progress)
            yield Step(partial(self._make, own, positions, start.epoch), positions, schedule.count, progress)

    def _dealt_steps(self, samples: Iterator[RawSample], count: int, start: Progress, world: World) -> Iterator[Step]:
        schedule = self.schedule(count, start.position, world)
        samples = islice(samples, start.position // world.size, None)
        for step in range(schedule.steps_of(world.rank)):
            positions = schedule.positions(step, world.rank)
            make = partial(self._make, list(islice(samples, len(positions))), positions, start.epoch)
            yield Step(make, positions, count, progress_after(step, schedule, world.rank, start))

    def _make(
        self, samples: Sequence[RawSample], positions: range, epoch: int, position: int, buffers: BufferPool | None
    ) -> Any:
        raw, run = samples[positions.index(position)], Run(Rng(self.options.seed, epoch, position), self.options.fuse)
        return transformed(scene_of(raw), self.transforms, run, buffers, f"{raw.key} in {raw.tar}")

    def counters(self) -> tuple[int, int, int]:
        return self.storage.fetched_bytes, 0, self.storage.remote.retried

    def close(self) -> None:
        self.storage.close()

"""Classification batches made as a whole: one draw for many images, then a few calls that read and render them.

They are exactly the batches that going sample by sample gives. Whatever is unusual or wrong is left to that way.
"""

import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from time import perf_counter
from typing import Any

import numpy as np

from shardforge.collate.classification import Classification, labelled_batch
from shardforge.collate.images import Stacker
from shardforge.errors import TransformError
from shardforge.imaging.many import Files, NeedsPixels, Part, Rendering
from shardforge.imaging.view import Size
from shardforge.runtime.items import Items, Samples
from shardforge.runtime.order import Order
from shardforge.runtime.read_ahead import samples_ahead
from shardforge.runtime.settings import Settings
from shardforge.runtime.workers import Job
from shardforge.shards.clock import spent
from shardforge.shards.gathering import Gathering
from shardforge.shards.index import BLOCK
from shardforge.shards.reader import ShardReader
from shardforge.transforms.many import StepsForMany
from shardforge.transforms.rng import ManyRngs

# A draw takes some hundreds of NumPy calls, however few its images are.
_SAMPLES_PER_DRAW = 2048
# The index alone is not trusted with the memory for a larger image.
_MAX_PIXELS = 1 << 26


@dataclass(frozen=True)
class WholeBatches:
    reader: ShardReader
    steps: StepsForMany
    batches_per_draw: int

    @classmethod
    def of(cls, reader: ShardReader, items: Items, settings: Settings, batch_size: int) -> "WholeBatches | None":
        """Return None unless the loader's options allow it."""
        is_plain = type(items) is Samples and type(settings.collate) is Classification and settings.values.fuse
        steps = is_plain and os.name == "posix" and StepsForMany.of(settings.transforms)
        # A draw needs its samples' indexes, and only reading ahead fetches those in parallel.
        samples = min(_SAMPLES_PER_DRAW, samples_ahead(reader)) if reader.is_far else _SAMPLES_PER_DRAW
        return cls(reader, steps, max(samples // batch_size, 1)) if steps else None

    def jobs(self, order: Order, batches: Iterator[range], seed: int, epoch: int) -> Iterator[Callable[[Stacker], Job]]:
        """Yield for each batch's positions a job whose result is that batch, or None if it must go sample by sample."""
        gave_up = threading.Event()  # After one such batch, the next is unlikely to be different.
        count = 1  # The first batch should not wait for the indexes that later ones need.
        while group := list(islice(batches, count)):
            count = min(4 * count, self.batches_per_draw)
            draw = _SharedDraw(partial(self._draw, order, group, seed, epoch), gave_up)
            yield from (partial(draw.job, number) for number in range(len(group)))

    def _draw(self, order: Order, batches: list[range], seed: int, epoch: int) -> tuple[Gathering, Rendering] | None:
        numbers = np.concatenate(list(map(order.items, batches)))
        samples = Gathering(self.reader, numbers)
        columns = (samples.rows[name].astype(np.int64) for name in ("codec", "width", "height", "image_bytes"))
        files = Files._make([*columns, samples.lengths, BLOCK])
        if np.multiply(files.widths, files.heights, dtype=float).max() > _MAX_PIXELS:
            return None
        try:
            views = self.steps.draw(Size(files.heights, files.widths), ManyRngs(seed, epoch, numbers.tolist()))
            rendering = Rendering(views, files, list(map(len, batches)))
        except (NeedsPixels, TransformError):
            return None
        samples.place(rendering.starts)
        return samples, rendering


class _SharedDraw:
    """The first of a few batches to be started draws for all of them."""

    def __init__(self, draw: Callable[[], tuple[Gathering, Rendering] | None], gave_up: threading.Event) -> None:
        self._draw, self._gave_up, self._lock = draw, gave_up, threading.Lock()
        self._drawn: tuple[Gathering, Rendering] | None = None

    def job(self, number: int, stack: Stacker) -> Job:
        with self._lock:
            if not (self._drawn or self._gave_up.is_set()):
                try:
                    self._drawn = self._draw()
                finally:
                    if not self._drawn:
                        self._gave_up.set()
        if not self._drawn or self._gave_up.is_set():
            return None
        samples, rendering = self._drawn
        parts = rendering.parts[number]
        images, out = stack.empty([rendering.size] * parts[-1].places.stop, [rendering.scaling])

        def fill(part: Part) -> tuple[list[str], list[int]] | None:
            memory = part.memory()
            if found := samples.read(part.images, memory):
                started = perf_counter()
                try:
                    part.decode(memory)
                except ValueError:
                    return None
                spent.decoding += perf_counter() - started
                rendering.render(part, memory, out)
            return found

        results: list[Any] = yield fill, parts
        if None in results:
            self._gave_up.set()
            return None
        keys, labels = (list(chain.from_iterable(column)) for column in zip(*results))
        return labelled_batch(images, np.array(labels, np.int64)) | {"key": keys}

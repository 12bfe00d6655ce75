"""A classification batch made as a whole: one draw for all its images, then a few calls that read and render them.

It gives exactly the batch that going sample by sample does, and leaves to that way whatever is unusual or wrong.
"""

import os
from dataclasses import dataclass
from itertools import chain
from time import perf_counter
from typing import Any

import numpy as np

from shardforge.collate.classification import Classification, labelled_batch
from shardforge.collate.images import Stacker
from shardforge.errors import TransformError
from shardforge.imaging.many import Files, NeedsPixels, Rendering
from shardforge.imaging.view import Size
from shardforge.runtime.items import Items, Samples
from shardforge.runtime.settings import Settings
from shardforge.runtime.workers import Job
from shardforge.shards.clock import spent
from shardforge.shards.index import BLOCK
from shardforge.shards.reader import ShardReader
from shardforge.transforms.many import StepsForMany
from shardforge.transforms.rng import ManyRngs

# For fewer images, NumPy's calls cost more than they save.
_SMALLEST_BATCH = 16
# The index alone is not trusted with more memory than this for one image.
_LARGEST_IMAGE_BYTES = 1 << 28


@dataclass(frozen=True)
class WholeBatches:
    reader: ShardReader
    steps: StepsForMany

    @classmethod
    def of(cls, reader: ShardReader, items: Items, settings: Settings, batch_size: int) -> "WholeBatches | None":
        """Return None unless the loader's options allow it."""
        is_plain = type(items) is Samples and type(settings.collate) is Classification and settings.values.fuse
        steps = (
            is_plain and batch_size >= _SMALLEST_BATCH and os.name == "posix" and StepsForMany.of(settings.transforms)
        )
        return cls(reader, steps) if steps else None

    def job(self, numbers: np.ndarray, seed: int, epoch: int, stack: Stacker) -> Job:
        """Return the job whose result is the batch of these samples, or None if they must go one by one."""
        started = perf_counter()
        records = self.reader.records(numbers)
        spent.reading += perf_counter() - started
        columns = (records.rows[name].astype(np.int64) for name in ("codec", "width", "height", "image_bytes"))
        files = Files._make([*columns, records.lengths, BLOCK])
        if (np.multiply(files.widths, files.heights, dtype=float) * 3).max() > _LARGEST_IMAGE_BYTES:
            return None
        try:
            views = self.steps.draw(Size(files.heights, files.widths), ManyRngs(seed, epoch, numbers.tolist()))
        except (NeedsPixels, TransformError):
            return None
        heights, widths = (np.ravel(side) for side in views.size)
        if heights.min() < heights.max() or widths.min() < widths.max():
            return None
        images, out = stack.empty([Size(int(heights[0]), int(widths[0]))] * len(numbers), [views.scaling])
        rendering = Rendering(views, files)

        def fill(part: slice) -> tuple[list[str], list[int]] | None:
            memory = rendering.memory(part)
            if found := self.reader.read_labelled(records, part, memory, rendering.starts[part]):
                started = perf_counter()
                try:
                    rendering.decode(part, memory)
                except ValueError:
                    return None
                spent.decoding += perf_counter() - started
                rendering.render(part, memory, out)
            return found

        parts: list[Any] = yield fill, rendering.parts
        if None in parts:
            return None
        keys, labels = (list(chain.from_iterable(column)) for column in zip(*parts))
        return labelled_batch(images, np.array(labels, np.int64)) | {"key": keys}

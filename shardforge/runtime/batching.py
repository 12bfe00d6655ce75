"""The making of one batch: draw for all its items, allocate it, render into it, and send it to the device."""

import operator
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardforge.collate import Collate
from shardforge.collate.images import ImageFormat, Stacker
from shardforge.errors import LoaderError
from shardforge.imaging.buffers import BufferPool
from shardforge.runtime.device import Transfer
from shardforge.runtime.feed import Step
from shardforge.runtime.workers import Job
from shardforge.transforms.batch import BatchStage
from shardforge.transforms.rng import Rng


@dataclass(frozen=True)
class Batcher:
    """A `collate` that is a plain function gets samples that hold their pixels."""

    collate: Callable[[Any], Any]
    batch_stage: BatchStage
    image_format: ImageFormat
    transfer: Transfer
    buffers: BufferPool
    seed: int
    marks_valid: bool

    def job(self, step: Step, epoch: int) -> Job:
        """Return the job whose result is this step's batch, in flight to the device."""
        make, positions, end, _, make_whole = step
        collate, stack = self.collate, Stacker(self.image_format, partial(self.transfer.allocate, self.buffers))
        if not isinstance(collate, Collate):
            batch = collate((yield (lambda position: make(position, None)), positions))
        elif not (batch := make_whole and (yield from make_whole(stack))):
            batch = collate.assemble((yield (lambda position: make(position, self.buffers)), positions), stack)
            yield operator.call, stack.renders
        if self.marks_valid:
            if not isinstance(batch, MutableMapping):
                raise LoaderError("pad_last adds `valid` to each batch, so the collate must return a dict.")
            batch["valid"] = torch.tensor([position < end for position in positions])
        # The final zero keeps a step's draws apart from those of the item with the same number.
        return self.transfer.start(batch, partial(self.batch_stage, rng=Rng(self.seed, epoch, positions[0], 0)))

"""The making of one batch: lay it out, allocate it, render into it, and send it to the device."""

import operator
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from shardforge.backends import cpu
from shardforge.backends.cpu.workers import Job, Workers
from shardforge.backends.gpu.planes import can_draw
from shardforge.backends.gpu.staging import Staging
from shardforge.backends.gpu.trust import BackendChoice
from shardforge.backends.gpu.work import Work
from shardforge.collate import Collate, Segmentation
from shardforge.collate.deferred import ImageFormat
from shardforge.collate.images import Stacker
from shardforge.collate.nested import finishers, tensors_in, to_device
from shardforge.errors import LoaderError
from shardforge.imaging.buffers import BufferPool
from shardforge.plan.batch import Samples
from shardforge.plan.columns import PlanColumns
from shardforge.plan.plan import Plan
from shardforge.plan.planes import PlannedPlanes
from shardforge.plan.samples import finished_samples, samples_for_batch
from shardforge.registry import is_built_in
from shardforge.rng import Rng
from shardforge.runtime.device import HostBatch, InFlight, Transfer
from shardforge.stats import USER_CODE, timed
from shardforge.structures.schema import Schema
from shardforge.transforms.batch import BatchStage


class Draft(NamedTuple):
    """A batch that is laid out, but whose images are still to be allocated and rendered.

    If it needs no conversion after rendering, `unfinished` has the `finishers` of its placeholders. Otherwise it is
    None, and all entries are checked.
    """

    batch: Any
    stack: Stacker
    unfinished: dict[str, Callable[[torch.device], object]] | None
    batch_stage: Callable[[Any], Any]


@dataclass(frozen=True)
class Batcher:
    """Makes the batches of one pass. A `collate` that is a plain function gets samples that hold their pixels."""

    collate: Callable[[Any], Any]
    batch_stage: BatchStage
    image_format: ImageFormat
    transfer: Transfer
    backend: BackendChoice
    buffers: BufferPool
    workers: Workers
    seed: int
    epoch: int
    marks_valid: bool
    schema: Schema

    @property
    def needs_pixels(self) -> bool:
        return not isinstance(self.collate, Collate)

    def takes(self, columns: PlanColumns) -> bool:
        """Whether the collate can work from a plan's columns, without a `DataSample` for each row."""
        takes_maps = columns.is_complete_but_for_maps and type(self.collate) is Segmentation
        return takes_maps or (columns.is_complete and not self.needs_pixels)

    def samples(self, plan: Plan, rows: np.ndarray) -> list[Any]:
        """Return rows of a plan as the collate takes them."""
        if self.needs_pixels:
            return finished_samples(plan, rows, cpu)
        return samples_for_batch(plan, rows, cpu, self._finish_planes)

    def _finish_planes(self, name: str, planes: PlannedPlanes) -> np.ndarray | PlannedPlanes:
        is_wanted = self.backend.uses_gpu and is_built_in(type(self.collate))
        if is_wanted and name == getattr(self.collate, "planned_planes", "") and can_draw(name, planes):
            return planes
        return planes.draw(self.buffers.empty)

    def draft(self, samples: Samples, positions: range, end: int) -> Draft:
        """Do all that needs no memory for images. Positions from `end` on are padding."""
        work = Work(self.image_format.dtype) if self.backend.uses_gpu else None
        stack = Stacker(self.image_format, self.buffers.empty, self.workers.count, work)
        if isinstance(self.collate, Collate):
            samples.schema = self.schema
            batch = self.collate.lay_out(samples, stack)
        else:
            with timed(USER_CODE):
                batch = self.collate(list(samples))
        if self.marks_valid:
            if not isinstance(batch, MutableMapping):
                raise LoaderError("pad_last adds `valid` to each batch, so the collate must return a dict.")
            batch["valid"] = torch.from_numpy(np.arange(positions.start, positions.stop, positions.step) < end)
        is_final = not self.image_format.scale_on_device and self.image_format.dtype in (torch.float32, torch.uint8)
        is_simple = is_final and not (self.needs_pixels or work) and type(batch) is dict
        unfinished = finishers(batch) if is_simple else None
        return Draft(batch, stack, unfinished, partial(self.batch_stage, rng=Rng(self.seed, self.epoch, positions[0])))

    def job(self, make_draft: Callable[[], Job]) -> Job:
        """Return the job whose result is for `send`."""
        batch, stack, unfinished, batch_stage = yield from make_draft()
        work, device = stack.work, self.transfer.device
        calls = stack.renders() + (work.decodes() if work else [])
        for name, finish in unfinished.items() if unfinished else ():
            batch[name] = finish(device)
        if len(calls) == 1:
            calls[0]()
        elif calls:
            yield operator.call, calls
        if device.type == "cpu" and not work:
            return InFlight(batch_stage(to_device(batch, device) if unfinished is None else batch))
        staging = work.stage() if work else Staging()
        if work or device.type == "cuda":
            staging.pack(tensors_in(batch))
        staging.gather(self.buffers)
        return HostBatch(batch, batch_stage, staging, work)

    def send(self, made: HostBatch | InFlight) -> InFlight:
        """Queue a finished batch for the device. Only the thread that takes the batches may call it."""
        if isinstance(made, InFlight):
            return made
        return self.transfer.send(made, self.backend, self.buffers, self.workers.stats)

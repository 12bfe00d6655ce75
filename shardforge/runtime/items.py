"""What a loader iterates over. An item is one sample, or whatever a task makes from several."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from shardforge.errors import LoaderError, ShardError, TransformError
from shardforge.imaging.buffers import BufferPool
from shardforge.imaging.view import ImageView
from shardforge.runtime.order import Layout
from shardforge.shards.reader import ShardReader
from shardforge.structures import DataSample
from shardforge.transforms.base import Run, finished
from shardforge.transforms.compose import Compose
from shardforge.transforms.mosaic import Mosaic
from shardforge.transforms.rng import Rng
from shardforge.transforms.scene import Scene, as_sample

# The edges of torchvision's seven-step grouping of width / height.
_ASPECT_RATIO_EDGES = 2 ** np.linspace(-1, 1, 7)
_MOSAIC_PARTNERS = 3


class SampleMaker:
    """Reads samples by number and runs the transforms on them."""

    def __init__(self, reader: ShardReader, transforms: Compose, fuse: bool) -> None:
        self.reader, self.transforms, self.fuse = reader, transforms, fuse

    def scene(self, number: int) -> Scene:
        fields, image = self.reader.read(number)
        return Scene(fields, ImageView(image))

    def make(
        self,
        number: int,
        rng: Rng,
        buffers: BufferPool | None,
        partner: Callable[[Rng], int] | None = None,
        key: str | None = None,
    ) -> DataSample:
        """Return a transformed sample. With `buffers` it is for a `Collate`, and its image may be left to render."""
        fields, image = self.reader.read(number)
        if key is not None and fields.get("key") != key:
            raise ShardError(f"{image.name} is listed as {key!r} in that shard's index. Build the dataset again.")
        run = Run(rng, self.fuse, partner and (lambda rng: self.scene(partner(rng))))
        return transformed(Scene(fields, ImageView(image)), self.transforms, run, buffers, image.name)


def transformed(scene: Scene, transforms: Compose, run: Run, buffers: BufferPool | None, name: str) -> DataSample:
    try:
        if (value := transforms.apply(scene, run)) is None:
            raise TransformError(
                "A transform returned None. Dropping samples while loading would leave ranks with unequal steps: "
                "move that filter to the recipe's `offline` list."
            )
        if buffers is None:
            return finished(value)
        return value.ready_for_batch(buffers) if type(value) is Scene else as_sample(value)
    except Exception as error:
        error.add_note(f"While transforming {name}.")
        raise


class Items(ABC):
    """The items of an epoch, numbered from 0. `make` is called from several threads."""

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON values that must be the same for a saved state to apply."""

    @abstractmethod
    def make(self, item: int, neighbours: np.ndarray, seed: int, epoch: int, buffers: BufferPool | None) -> Any:
        """Return what the collate takes for one item. `neighbours` are the items that are read at about this time."""

    @abstractmethod
    def sample_numbers(self, item: int, seed: int, epoch: int) -> Sequence[int]:
        """Return the samples that `make` will read, so that they can be fetched ahead of it."""

    @abstractmethod
    def aspect_ratio_groups(self, items: np.ndarray) -> np.ndarray:
        """Return a number for each item, equal for those of a similar shape."""

    def reads(self, item: int, neighbours: np.ndarray, seed: int, epoch: int) -> Sequence[int]:
        """Return `sample_numbers`, and the samples that the transforms may draw from `neighbours`."""
        return self.sample_numbers(item, seed, epoch)

    def grouper(self, seed: int, epoch: int) -> Callable[[np.ndarray], np.ndarray]:
        """Return the `aspect_ratio_groups` of one epoch."""
        return self.aspect_ratio_groups

    def changed(self, **changes: Any) -> "Items":
        """Return these items with some entries of `pairs` replaced."""
        raise LoaderError("set_cls and set_num_graphs apply to graph matching only.")


class Samples(Items):
    """Item i is sample i."""

    def __init__(self, maker: SampleMaker) -> None:
        self._maker, self._reader = maker, maker.reader
        self._partner_count = _MOSAIC_PARTNERS * sum(isinstance(step, Mosaic) for step in maker.transforms.walk())

    @property
    def layout(self) -> Layout:
        return Layout.for_samples(len(self._reader), self._reader.size)

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": self._reader.fingerprint}

    def number(self, item: int, epoch: int) -> int:
        """Return the sample that an item stands for."""
        return item

    def make(self, item: int, neighbours: np.ndarray, seed: int, epoch: int, buffers: BufferPool | None) -> DataSample:
        partners = self._partners(item, neighbours, seed, epoch)
        return self._maker.make(self.number(item, epoch), Rng(seed, epoch, item), buffers, lambda _: next(partners))

    def _partners(self, item: int, neighbours: np.ndarray, seed: int, epoch: int) -> Iterator[int]:
        """They have draws of their own, so they are known without running the transforms."""
        rng = Rng(seed, epoch, item, 1)
        while True:
            yield self.number(int(neighbours[rng.integers(len(neighbours))]), epoch)

    def sample_numbers(self, item: int, seed: int, epoch: int) -> Sequence[int]:
        return (self.number(item, epoch),)

    def reads(self, item: int, neighbours: np.ndarray, seed: int, epoch: int) -> Sequence[int]:
        own = self.sample_numbers(item, seed, epoch)
        return (*own, *islice(self._partners(item, neighbours, seed, epoch), self._partner_count))

    def aspect_ratio_groups(self, items: np.ndarray) -> np.ndarray:
        rows = self._reader.rows(items)
        return np.searchsorted(_ASPECT_RATIO_EDGES, rows["width"] / rows["height"], side="right")

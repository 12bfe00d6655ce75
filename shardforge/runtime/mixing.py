"""Several datasets as one, each with a chosen share of every epoch."""

import math
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any

import numpy as np

from shardforge.errors import LoaderError
from shardforge.imaging.stored import StoredImage
from shardforge.runtime.items import SampleMaker, Samples
from shardforge.runtime.order import Layout
from shardforge.shards.fetching import Span
from shardforge.shards.loader_defaults import LoaderDefaults
from shardforge.shards.reader import ShardReader
from shardforge.storage.urls import Urls
from shardforge.structures import DataSample, InstanceData
from shardforge.structures.sample import ignore_index_of
from shardforge.transforms.rng import Rng


@dataclass(frozen=True, repr=False)  # The URLs may be signed.
class Mix:
    """What `shardforge.mix` returns, for `shardforge.loader`."""

    datasets: list[Urls]
    weights: list[float] | None


def mix(datasets: Sequence[Urls] | Mapping[Any, float], weights: Sequence[float] | None = None) -> Mix:
    """Join built splits, given as a list or as a mapping to weights. Their classes are matched by name.

    A dataset's share of each epoch is its weight over the sum of all. Without weights, it is its share of the samples.
    """
    if isinstance(datasets, Mapping):
        if weights is not None:
            raise LoaderError("mix was given weights twice: in the mapping, and as `weights`.")
        return mix(list(datasets), list(datasets.values()))
    if isinstance(datasets, str | os.PathLike) or not datasets or any(isinstance(each, Mix) for each in datasets):
        raise LoaderError("mix takes a list of splits, such as mix(['a/train', 'b/train'], weights=[3, 1]).")
    if weights is None:
        return Mix(list(datasets), None)
    are_numbers = all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in weights)
    if len(weights) != len(datasets) or not are_numbers or not any(weights):
        raise LoaderError(f"mix needs {len(datasets)} weights, none negative and not all zero, but got {weights!r}.")
    return Mix(list(datasets), list(map(float, weights)))


class MixedReader(ShardReader):
    """Numbers the samples of a `Mix` one dataset after another, with labels from one list of classes."""

    def _open(self, urls: Mix) -> None:
        self.weights, self.bounds = urls.weights, [0]
        self.sample_bytes: list[float] = []
        self._labels: list[np.ndarray | None] = []
        numbers: dict[tuple[str, int], int] = {}
        descriptions = []
        for dataset in urls.datasets:
            shards_before = len(self.shards)
            descriptions += (own := self._add(dataset))
            size = sum(entry.bytes for entry in self.shards.entries[shards_before:])
            self.sample_bytes.append(size / (len(self) - self.bounds[-1]))
            self.bounds.append(len(self))
            seen: Counter[str] = Counter()
            labels = []
            for name in own[0].classes:  # A name that one dataset lists twice is two classes.
                seen[name] += 1
                labels.append(numbers.setdefault((name, seen[name]), len(numbers)))
            self._labels.append(None if labels == list(range(len(labels))) else np.array(labels))
        if len(tasks := sorted({each.task for each in descriptions})) > 1 or tasks == ["matching"]:
            raise LoaderError(f"mix takes datasets of one task other than matching, not for {' and '.join(tasks)}.")
        shared = {"classes": [name for name, _ in numbers], "facts": {}}
        self.descriptions = [each.model_copy(update=shared) for each in descriptions]

    def read(self, number: int, span: Span | None = None) -> tuple[DataSample, StoredImage]:
        sample, image = super().read(number, span)
        dataset = bisect_right(self.bounds, number) - 1
        if (labels := self._labels[dataset]) is not None:
            _relabel(sample, labels, image.name)
        sample["dataset_index"] = dataset
        return sample, image


def _relabel(sample: DataSample, labels: np.ndarray, name: str) -> None:
    def renumbered(old: Any) -> np.ndarray:
        old = np.asarray(old)
        if old.size and not (old.dtype.kind in "iu" and old.min() >= 0 and old.max() < len(labels)):
            raise LoaderError(f"{name} has a label that names no class, so mix cannot renumber it.")
        return np.take(labels, old.astype(np.intp))

    for field, value in [*sample.items(), *sample.get("original", {}).items()]:
        if field == "gt_label":
            sample[field] = renumbered(value).item() if type(value) is int else renumbered(value)
        elif isinstance(value, InstanceData) and "labels" in value:
            value["labels"] = renumbered(value["labels"])
        elif field == "gt_sem_seg":
            if (ignored := ignore_index_of(sample)) in labels:
                raise LoaderError(
                    f"In this mix a class gets the label {ignored}, which {name} uses for unlabelled pixels. Build the "
                    "datasets as splits of one recipe."
                )
            label_map = np.asarray(value)
            dtype, is_ignored = np.result_type(label_map, np.min_scalar_type(labels.max())), label_map == ignored
            sample[field] = np.where(is_ignored, label_map, renumbered(label_map * ~is_ignored).astype(dtype))


class MixedSamples(Samples):
    """Each dataset is a ring, of which every epoch takes the next stretch. So all its samples are seen equally often.

    A build shuffles the samples, so a stretch is a random subset that can still be fetched in long reads.
    """

    def __init__(self, maker: SampleMaker, options: LoaderDefaults, epoch_size: int | None) -> None:
        super().__init__(maker)
        if options.pairs is not None:
            raise LoaderError("`pairs` is for graph matching, which cannot be mixed.")
        reader = maker.reader
        assert isinstance(reader, MixedReader)
        self._shuffle, self._firsts = options.shuffle, reader.bounds
        self._sizes = [stop - start for start, stop in pairwise(reader.bounds)]
        self._quotas = _quotas(reader.weights or self._sizes, epoch_size or len(reader))
        self._bounds = [0, *accumulate(self._quotas)]
        self._offsets = [
            Rng(options.seed, each).integers(size) * options.shuffle for each, size in enumerate(self._sizes)
        ]
        self._bytes = int(np.dot(self._quotas, reader.sample_bytes))

    @property
    def layout(self) -> Layout:
        return Layout.for_samples(self._bounds[-1], self._bytes)

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | {"mix": ", ".join(f"{n} of {size}" for n, size in zip(self._quotas, self._sizes))}

    def number(self, item: int, epoch: int) -> int:
        if self._shuffle:
            dataset = bisect_right(self._bounds, item) - 1
            place = self._offsets[dataset] + epoch * self._quotas[dataset] + item - self._bounds[dataset]
        else:
            dataset, place = self._interleaved(item)
        return self._firsts[dataset] + place % self._sizes[dataset]

    def _interleaved(self, item: int) -> tuple[int, int]:
        """Spread each dataset evenly over the places that those before it leave."""
        places = self._bounds[-1]
        for dataset, quota in enumerate(self._quotas):
            if (item + 1) * quota // places > (taken := item * quota // places):
                return dataset, taken
            item, places = item - taken, places - quota
        raise IndexError(item)

    def grouper(self, seed: int, epoch: int) -> Callable[[np.ndarray], np.ndarray]:
        return lambda items: self.aspect_ratio_groups(np.array([self.number(each, epoch) for each in items.tolist()]))


def _quotas(weights: Sequence[float], count: int) -> list[int]:
    """Share out `count` by largest remainders."""
    exact = [Fraction(weight) * count / sum(map(Fraction, weights)) for weight in weights]
    quotas = list(map(math.floor, exact))
    for dataset in sorted(range(len(exact)), key=lambda each: quotas[each] - exact[each])[: count - sum(quotas)]:
        quotas[dataset] += 1
    if starved := [number for number, weight in enumerate(weights) if weight and not quotas[number]]:
        raise LoaderError(
            f"Dataset {starved[0]} gets none of an epoch's {count} items. Raise its weight or epoch_size."
        )
    return quotas

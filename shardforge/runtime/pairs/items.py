"""Items for graph matching: k objects of one class, their graphs, and the matrices that join them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardforge.errors import TransformError
from shardforge.imaging.buffers import BufferPool
from shardforge.runtime.items import Items, SampleMaker
from shardforge.runtime.order import Layout
from shardforge.runtime.pairs.draws import Draw, are_enough, fewest_cells, kept_names
from shardforge.runtime.pairs.index import PairIndex
from shardforge.runtime.pairs.records import Record, as_item, is_mirrored
from shardforge.shards.pair_options import PairOptions
from shardforge.structures import DataSample
from shardforge.transforms.rng import Rng

DEFAULT_LENGTH = 1000
_MAX_ATTEMPTS = 200
_MAX_MIRROR_ATTEMPTS = 8
# The streams of an attempt's draws. Those of the transforms follow, one for each object.
_OBJECTS, _KEYPOINT_ORDER, _TRANSFORMS = range(3)


class Pairs(Items):
    """Item i is a pure function of (seed, epoch, i). Unless the loader shuffles, every epoch counts as the first."""

    def __init__(
        self, maker: SampleMaker, given: Mapping[str, Any], shuffle: bool, index: PairIndex | None = None
    ) -> None:
        self._maker, self._shuffle = maker, shuffle
        self._index = index or PairIndex(maker.reader)
        defaults = {} if self._index.is_listed else {"length": DEFAULT_LENGTH}
        self._options = PairOptions.parse({**defaults, **given}, maker.reader.description.classes)
        self._draws = self._index.draws(self._options)

    @property
    def layout(self) -> Layout:
        return Layout(len(self._draws))

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": self._maker.reader.fingerprint, **self._options.model_dump()}

    def changed(self, **changes: Any) -> "Pairs":
        return Pairs(self._maker, self._options.model_dump() | changes, self._shuffle, self._index)

    def aspect_ratio_groups(self, items: np.ndarray) -> np.ndarray:
        return np.zeros(len(items), np.int64)

    def sample_numbers(self, item: int, seed: int, epoch: int) -> Sequence[int]:
        return self._draws.draw(item, Rng(*self._key(item, seed, epoch, 0), _OBJECTS)).samples

    def _key(self, item: int, seed: int, epoch: int, attempt: int) -> tuple[int, ...]:
        return seed, epoch if self._shuffle else 0, item, attempt

    def make(self, item: int, neighbours: np.ndarray, seed: int, epoch: int, buffers: BufferPool | None) -> Any:
        options = self._options
        # The index vouches for every draw, so only transforms that remove keypoints cause a second attempt.
        for attempt in range(_MAX_ATTEMPTS):
            key = self._key(item, seed, epoch, attempt)
            draw = self._draws.draw(item, Rng(*key, _OBJECTS))
            samples = self._transformed(draw, key, buffers)
            records = [Record(sample, draw.names[at] if draw.names else None) for at, sample in enumerate(samples)]
            for record, names in zip(records, kept_names(options.mode, [record.names for record in records])):
                record.keep(names)
            if are_enough([len(record) for record in records], fewest_cells(options)):
                break
        else:
            raise TransformError(
                f"In {_MAX_ATTEMPTS} attempts, the transforms left too few keypoints to match, last in "
                f"{' and '.join(str(sample.get('key')) for sample in samples)}. Crop less."
            )
        if options.shuffle_keypoints:
            rng = Rng(*key, _KEYPOINT_ORDER)
            for record in records:
                record.shuffle(rng)
        return as_item(records, self._index.class_of[draw.samples[0]])

    def _transformed(self, draw: Draw, key: tuple[int, ...], buffers: BufferPool | None) -> list[DataSample]:
        """Transform each object with draws of its own, but mirror all of them or none.

        In a mirror image a left wing looks like a right one, so matching it to an unmirrored left wing would be wrong.
        """
        first_stream = (*key, _TRANSFORMS, 0)
        samples = [self._maker.make(draw.samples[0], Rng(*first_stream), buffers)]
        for slot, number in enumerate(draw.samples[1:], 1):
            for attempt in range(_MAX_MIRROR_ATTEMPTS + 1):
                stream = (*key, _TRANSFORMS + slot, attempt) if attempt < _MAX_MIRROR_ATTEMPTS else first_stream
                sample = self._maker.make(number, Rng(*stream), buffers)
                if is_mirrored(sample) == is_mirrored(samples[0]):
                    break
            samples.append(sample)
        return samples

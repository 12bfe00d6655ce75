"""Items for graph matching: k objects of one class, their graphs, and the matrices that join them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardforge.backends import cpu
from shardforge.errors import TransformError
from shardforge.plan.draws import key_of
from shardforge.plan.plan import Plan
from shardforge.rng import Rng
from shardforge.runtime.items import Finish, Items, batch_keys
from shardforge.runtime.pairs.records import MatchedObject, as_item, is_mirrored
from shardforge.runtime.progress import State
from shardforge.sampling.order import EpochOrder, ShuffleLayout
from shardforge.sampling.pair_index import PairIndex
from shardforge.sampling.pairs import Draw, have_enough_keypoints, kept_names, min_matrix_cells
from shardforge.sampling.population import Population
from shardforge.shards.pair_options import PairOptions
from shardforge.shards.records import RecordsRead
from shardforge.structures import DataSample
from shardforge.transforms.pipeline import Pipeline

DEFAULT_LENGTH = 1000
_MAX_ATTEMPTS = 200
# The streams of an attempt's draws.
_OBJECTS, _KEYPOINT_ORDER, _TRANSFORMS = range(3)


class PairItems(Items):
    """Item i is a pure function of (seed, epoch, i). Unless the loader shuffles, every epoch counts as the first."""

    def __init__(
        self,
        population: Population,
        pipeline: Pipeline,
        given: Mapping[str, object],
        shuffle: bool,
        index: PairIndex | None = None,
    ) -> None:
        self._population, self.pipeline, self._shuffle = population, pipeline, shuffle
        self._reader = reader = population.reader
        self._index = index or PairIndex(reader, population.subset)
        defaults = {} if self._index.is_listed else {"length": DEFAULT_LENGTH}
        self._options = PairOptions.parse({**defaults, **given}, reader.description.classes)
        self._draws = self._index.draws(self._options)

    @property
    def layout(self) -> ShuffleLayout:
        return ShuffleLayout(len(self._draws))

    @property
    def identity(self) -> State:
        return {**self._population.identity, **self._options.model_dump()}

    def changed(self, **changes: object) -> "PairItems":
        return PairItems(
            self._population, self.pipeline, self._options.model_dump() | changes, self._shuffle, self._index
        )

    def sample_numbers(self, order: EpochOrder, batch: range) -> list[int]:
        keys = (self._key(order, item, 0) for item in order.items(batch).tolist())
        return [number for key in keys for number in self._draw(key).samples]

    def _key(self, order: EpochOrder, item: int, attempt: int) -> tuple[int, ...]:
        seed, epoch = order.key
        return seed, epoch if self._shuffle else 0, item, attempt

    def _draw(self, key: tuple[int, ...]) -> Draw:
        return self._draws.draw(key[2], Rng(*key, _OBJECTS))

    def make(self, order: EpochOrder, batch: range, part: slice, finish: Finish) -> list[Any]:
        items, (seed, epoch) = order.items(batch[part]).tolist(), order.key

        def write(plan: Plan) -> list[DataSample]:
            plan.epoch, plan.batch_keys = epoch, batch_keys([batch], seed, epoch * self._shuffle).repeat(plan.count)
            return finish(self.pipeline.write(plan, cpu), np.arange(plan.count))

        made, waiting = dict[int, Any](), list(range(len(items)))
        # The index vouches for every draw, so only transforms that remove keypoints cause a second attempt.
        for attempt in range(_MAX_ATTEMPTS):
            keys = [self._key(order, items[place], attempt) for place in waiting]
            draws = list(map(self._draw, keys))
            for place, key, draw, samples in zip(waiting, keys, draws, self._transformed(draws, keys, write)):
                if item := self._item(draw, key, samples):
                    made[place] = item
                else:
                    failed = samples
            if not (waiting := [place for place in waiting if place not in made]):
                return [made[place] for place in range(len(items))]
        raise TransformError(
            f"In {_MAX_ATTEMPTS} attempts, the transforms left too few keypoints to match, last in "
            f"{' and '.join(str(sample.get('key')) for sample in failed)}. Crop less."
        )

    def _item(self, draw: Draw, key: tuple[int, ...], samples: list[DataSample]) -> dict[str, Any] | None:
        options = self._options
        records = [MatchedObject(sample, draw.names[at] if draw.names else None) for at, sample in enumerate(samples)]
        for record, names in zip(records, kept_names(options.mode, [record.names for record in records])):
            record.keep(names)
        if not have_enough_keypoints([len(record) for record in records], min_matrix_cells(options)):
            return None
        if options.shuffle_keypoints:
            rng = Rng(*key, _KEYPOINT_ORDER)
            for record in records:
                record.shuffle(rng)
        return as_item(records, self._index.class_of[draw.samples[0]])

    def _transformed(
        self,
        draws: list[Draw],
        keys: list[tuple[int, ...]],
        write: Callable[[Plan], list[DataSample]],
        *,
        alike: bool = False,
    ) -> list[list[DataSample]]:
        """Transform each object with draws of its own, but mirror all of an item's objects or none.

        In a mirror image a left wing looks like a right one, so matching it to an unmirrored left wing would be wrong.
        Built-in flips draw once for an item. If a user's step mirrors only some objects, all get the same draws.
        """
        k = self._options.k
        shared = np.array([key_of(Rng(*key, _TRANSFORMS)) for key in keys], np.uint64).repeat(k)
        own = shared if alike else shared + np.arange(len(shared), dtype=np.uint64) % np.uint64(k)
        plan = Plan(
            RecordsRead(self._reader, np.array([draw.samples for draw in draws]).ravel()).now(),
            own,
            self.pipeline.fuse,
        )
        plan.mirror_keys = shared
        samples = write(plan)
        items = [samples[at : at + k] for at in range(0, len(samples), k)]
        for place, item in enumerate(() if alike else items):
            if len(set(map(is_mirrored, item))) > 1:
                (items[place],) = self._transformed([draws[place]], [keys[place]], write, alike=True)
        return items

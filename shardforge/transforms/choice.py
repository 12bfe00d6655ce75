"""Transforms that choose at random which steps to run. They hold steps for samples or for batches alike."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from shardforge.options import NonNegative, Probability, options
from shardforge.registry import register
from shardforge.transforms.base import Random, Run, Transform
from shardforge.transforms.compose import Compose, build_steps
from shardforge.transforms.rng import Rng


class _Branching(Random, Transform):
    works_on = "either"
    _branches: Sequence[Transform]

    @abstractmethod
    def _choose(self, rng: Rng) -> Transform | None: ...

    def apply(self, value: Any, run: Run) -> Any:
        branch = self._choose(run.rng)
        return value if branch is None else branch.apply(value, run)

    def walk(self) -> Iterator[Transform]:
        yield self
        for branch in self._branches:
            yield from branch.walk()


@register
@options
class RandomSelect(_Branching):
    """Run `transforms1` with probability `p`, and otherwise `transforms2`. Each is a step or a list of steps."""

    transforms1: Any
    transforms2: Any
    p: Probability = 0.5

    def __post_init__(self) -> None:
        self.transforms1 = Compose.named(self.transforms1, "transforms1")
        self.transforms2 = Compose.named(self.transforms2, "transforms2")
        self._branches = self.transforms1, self.transforms2

    def _choose(self, rng: Rng) -> Transform:
        return self.transforms1 if rng.random() < self.p else self.transforms2


@register
@options
class RandomApply(_Branching):
    """Run all of `transforms` with probability `p`, and otherwise none."""

    transforms: Any
    p: Probability = 0.5

    def __post_init__(self) -> None:
        self.transforms = Compose.named(self.transforms, "transforms")
        self._branches = (self.transforms,)
        if not len(self.transforms):
            raise ValueError("RandomApply needs at least one step in transforms.")

    def _choose(self, rng: Rng) -> Transform | None:
        return self.transforms if rng.random() < self.p else None


@register
@options
class RandomChoice(_Branching):
    """Run one of `transforms`. `p` gives each a weight; by default they are equally likely."""

    transforms: Any
    p: list[NonNegative] | None = None

    def __post_init__(self) -> None:
        self.transforms = self._branches = build_steps(self.transforms, "transforms")
        if not self._branches:
            raise ValueError("RandomChoice needs at least one step in transforms.")
        weights = [1.0] * len(self._branches) if self.p is None else self.p
        if len(weights) != len(self._branches) or not any(weights):
            raise ValueError(f"RandomChoice: p is {self.p}, but it needs {len(self._branches)} weights, not all zero.")
        *edges, total = accumulate(weights)
        self._edges = [edge / total for edge in edges]

    def _choose(self, rng: Rng) -> Transform:
        return self._branches[bisect_right(self._edges, rng.random())]

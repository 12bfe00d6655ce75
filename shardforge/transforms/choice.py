"""Transforms that choose at random which steps to run."""

from collections.abc import Iterator
from typing import Any

from shardforge.options import Probability, options
from shardforge.registry import register
from shardforge.transforms.base import Random, Run, Transform
from shardforge.transforms.compose import Compose


@register
@options
class RandomSelect(Random, Transform):
    """Run `transforms1` with probability `p`, and otherwise `transforms2`. Each is a step or a list of steps."""

    transforms1: Any
    transforms2: Any
    p: Probability = 0.5

    def __post_init__(self) -> None:
        self.transforms1 = Compose.of(self.transforms1, "transforms1")
        self.transforms2 = Compose.of(self.transforms2, "transforms2")

    def apply(self, value: Any, run: Run) -> Any:
        return (self.transforms1 if run.rng.random() < self.p else self.transforms2).apply(value, run)

    def walk(self) -> Iterator[Transform]:
        yield self
        yield from self.transforms1.walk()
        yield from self.transforms2.walk()

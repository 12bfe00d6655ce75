"""Random draws that depend on a key alone."""

import copy
import math
import struct
from collections.abc import Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Any, TypeVar

import numpy as np
import torch

from shardforge.imaging.numbers import some

T = TypeVar("T")

_WORDS_PER_HASH = 8
_WORDS = struct.Struct(f"<{_WORDS_PER_HASH}Q")


class Rng:
    """A stream of draws keyed by whole numbers, such as (seed, epoch, item).

    It is ten times cheaper to make than NumPy's generator. Its scalar methods are named as that one's are, and `numpy`
    gives a real one for anything else.
    """

    def __init__(self, *key: int) -> None:
        self._state = repr(key).encode()
        self._words: list[int] = []

    @classmethod
    def of(cls, rng: "Rng | np.random.Generator | None") -> "Rng":
        """Adapt a caller's generator. With none, follow torch's, which a DataLoader seeds anew in each worker."""
        if isinstance(rng, Rng):
            return rng
        return cls(int(torch.randint(1 << 62, ()) if rng is None else rng.integers(1 << 62)))

    def _word(self) -> int:
        if not self._words:
            self._state = blake2b(self._state).digest()
            self._words = list(_WORDS.unpack(self._state))
        return self._words.pop()

    def random(self) -> float:
        """A float in [0, 1)."""
        return (self._word() >> 11) * 2.0**-53

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * ((self._word() >> 11) * 2.0**-53)

    def integers(self, low: int, high: int | None = None) -> int:
        """An integer in [low, high), or in [0, low) if `high` is left out."""
        if high is None:
            low, high = 0, low
        if some(high <= low):
            raise ValueError(f"There is no integer in [{low}, {high}).")
        return low + self._below(high - low)

    def _below(self, count: int) -> int:
        return self._word() * int(count) >> 64

    def only(self, is_wanted: Any) -> "Rng":
        """This stream where `is_wanted`. Elsewhere draws mean nothing, and leave it as it is."""
        return self if is_wanted else Rng()

    def choice(self, values: Sequence[T]) -> T:
        return values[self.integers(len(values))]

    def shuffled(self, values: Sequence[T]) -> list[T]:
        return sorted(values, key=lambda _: self._word())

    def gauss(self, mean: float, std: float) -> float:
        return mean + std * math.sqrt(-2 * math.log(1 - self.random())) * math.cos(math.tau * self.random())

    @cached_property
    def numpy(self) -> np.random.Generator:
        """A NumPy generator that continues this stream."""
        return np.random.default_rng([self._word(), self._word()])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.random.Generator, name):
            raise AttributeError(name)
        return getattr(self.numpy, name)


class ManyRngs(Rng):
    """The streams `Rng(seed, epoch, item)` of several items. `random`, `uniform` and `integers` give arrays."""

    def __init__(self, seed: int, epoch: int, items: list[int]) -> None:
        key = b"(%d, %d, %%d)" % (seed, epoch)
        self._states = [key % item for item in items]
        self._table = np.zeros((len(items), _WORDS_PER_HASH), np.uint64)
        self._unused, self._rows = np.zeros(len(items), np.int64), np.arange(len(items))
        self._is_wanted: Any = True

    def _word(self) -> Any:
        states, unused = self._states, self._unused
        if spent := np.flatnonzero((unused == 0) & self._is_wanted).tolist():
            hashes = [blake2b(states[row]).digest() for row in spent]
            for row, state in zip(spent, hashes):
                states[row] = state
            self._table[spent] = np.frombuffer(b"".join(hashes), "<u8").reshape(len(spent), -1)
            unused[spent] = _WORDS_PER_HASH
        unused -= self._is_wanted
        return self._table[self._rows, unused % _WORDS_PER_HASH]

    def _below(self, count: Any) -> Any:
        """The top 64 bits of a 96-bit product."""
        word, count = self._word(), np.asarray(count, np.uint64).reshape(-1)
        return ((word >> 32) * count + ((word & 0xFFFFFFFF) * count >> 32) >> 32).astype(np.int64)

    def only(self, is_wanted: Any) -> "Rng":
        chosen = copy.copy(self)
        chosen._is_wanted = is_wanted
        return chosen

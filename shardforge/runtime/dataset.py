"""Random access to a built split."""

import operator
import os
from functools import cached_property
from typing import Any

import torch

from shardforge.errors import LoaderError, suggest
from shardforge.runtime.items import SampleMaker
from shardforge.runtime.mixing import Mix, MixedReader
from shardforge.shards.reader import ShardReader
from shardforge.storage.cache import open_cache
from shardforge.storage.reading import Storage, Urls
from shardforge.storage.remote import StorageOptions
from shardforge.structures import DataSample
from shardforge.transforms.compose import Compose, Steps
from shardforge.transforms.rng import Rng

_MAX_KEYS_TO_SEARCH = 10_000


class Dataset(torch.utils.data.Dataset[DataSample]):
    """Samples by index or key, each with its pixels in `image`: RGB uint8 [H,W,3], or a tensor after `Normalize`.

    Without `transforms`, samples come as they are stored; `recipe_transforms` holds the loader's default list. Random
    draws follow torch's global generator, as torchvision's do, so a stock DataLoader varies them by worker and epoch.
    """

    def __init__(
        self,
        urls: Urls | Mix,
        transforms: Steps | None = None,
        *,
        fuse: bool = True,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        reader_type = MixedReader if isinstance(urls, Mix) else ShardReader
        if isinstance(urls, Mix) and urls.weights:
            raise LoaderError("A Dataset holds each sample once, so it cannot follow a mix's weights. Leave them out.")
        self._reader = reader_type(urls, Storage(storage_options), open_cache(cache_dir, cache_limit))
        self._maker = SampleMaker(
            self._reader, Compose.of(() if transforms is None else transforms, "transforms"), fuse
        )
        self._is_random = self._maker.transforms.is_random

    @property
    def classes(self) -> list[str]:
        """The class names, by label."""
        return list(self._reader.description.classes)

    @property
    def recipe_transforms(self) -> list[dict[str, Any]]:
        """The recipe's `runtime` list."""
        return self._reader.description.model_dump()["runtime"]

    def keys(self) -> list[str]:
        """Return each sample's key, by index."""
        return self._reader.column("key")

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {key: number for number, key in enumerate(self.keys())}

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int | str) -> DataSample:
        if isinstance(index, str):
            if (number := self._numbers.get(index)) is None:
                keys = list(self._numbers)
                hint = suggest(index, keys) if len(keys) <= _MAX_KEYS_TO_SEARCH else ""
                raise KeyError(
                    f"No sample has the key {index!r}. {hint if '?' in hint else f'Keys look like {keys[0]!r}.'}"
                )
        elif not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"Index {index} is out of range for {len(self)} samples.")
        number %= len(self)
        rng = Rng.of(None) if self._is_random else Rng(number)
        key = index if isinstance(index, str) else None
        return self._maker.make(number, rng, None, lambda rng: rng.integers(len(self)), key)

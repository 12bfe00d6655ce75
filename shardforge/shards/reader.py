"""Random access to the samples of a list of shards."""

import os
import pickle
from bisect import bisect_right
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from shardforge.errors import LoaderError, MissingFileError, ShardError
from shardforge.imaging.stored import StoredImage
from shardforge.shards import safe_pickle
from shardforge.shards.description import Description
from shardforge.shards.index import BLOCK, ShardIndex, damaged, padded
from shardforge.shards.manifest import MANIFEST_NAME, Manifest
from shardforge.storage.reading import Storage, Urls
from shardforge.structures import DataSample

_MAX_CACHED_INDEXES = 2048


class Shard(NamedTuple):
    """What a shard must turn out to be when it is opened."""

    url: str
    samples: int
    size: int
    index_hash: str
    description_bytes: bytes


class ShardReader:
    """Numbers the samples of `urls` from 0, shard after shard, and checks each as it is read. Safe in threads."""

    def __init__(self, urls: Urls, storage: Storage | None = None) -> None:
        self._storage = storage or Storage()
        self.shards: list[Shard] = []
        self.descriptions: list[Description] = []
        for url in self._storage.expand(urls):
            self._add(url)
        self._starts = [0, *accumulate(shard.samples for shard in self.shards)]
        if not len(self):
            raise LoaderError(f"{urls!r} names no samples. Give a split's folder, its manifest or its tars.")
        self._forget_indexes()

    def _add(self, url: str) -> None:
        if os.path.isdir(url):
            url = _manifest_in(url)
        if url.endswith(".json"):
            manifest = Manifest.parse(url, self._storage.read(url, 0, self._storage.size(url)))
            description, folder = manifest.description, url.removesuffix(os.path.basename(url))
            encoded = description.to_bytes()
            self.shards += (
                Shard(folder + each.name, each.samples, each.bytes, each.index_xxh3, encoded)
                for each in manifest.shards
            )
        else:
            index = _read_index(self._storage, url)
            description = index.description()
            self.shards.append(Shard(url, len(index), index.size, index.hash, index.description_bytes))
        if description not in self.descriptions:
            self.descriptions.append(description)
        if (description.task, description.classes) != (self.description.task, self.description.classes):
            raise LoaderError(
                f"{url} has another task or other classes than {self.shards[0].url}, so their labels would be mixed "
                "up. Build them as splits of one recipe."
            )

    def _forget_indexes(self) -> None:
        self.index = lru_cache(_MAX_CACHED_INDEXES)(partial(_checked_index, self._storage, self.shards))

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def description(self) -> Description:
        return self.descriptions[0]

    @cached_property
    def size(self) -> int:
        """The bytes in all shards."""
        return sum(shard.size for shard in self.shards)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the samples and their order, wherever the shards are kept."""
        return xxh3_64_hexdigest("".join(shard.index_hash for shard in self.shards).encode())

    def locate(self, number: int) -> tuple[int, int]:
        """Return a sample's shard, and its row there."""
        shard = bisect_right(self._starts, number) - 1
        return shard, number - self._starts[shard]

    def read(self, number: int) -> tuple[DataSample, StoredImage]:
        """Return a sample's fields and its image, still encoded."""
        shard, row = self.locate(number)
        index = self.index(shard)
        offset, checksum, image_bytes, pickle_bytes, width, height, codec, _ = index.row(row)
        pickle_at = 2 * BLOCK + padded(image_bytes)
        data = self._storage.read(index.url, offset, pickle_at + pickle_bytes)
        if xxh3_64_intdigest(data) != checksum:
            raise damaged(index.url, f"the sample {index.columns['key'][row]!r} does not match its checksum")
        try:
            sample = safe_pickle.loads(data[pickle_at:])
        except pickle.UnpicklingError as error:
            raise ShardError(f"{index.url}: refused the pickle of {index.columns['key'][row]!r}: {error}.") from None
        image = memoryview(data)[BLOCK : BLOCK + image_bytes]
        return sample, StoredImage(image, codec, width, height, f"{sample.get('key')} in {index.url}")

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """Return these samples' index rows, which hold their `width`, `height` and `label`."""
        places = map(self.locate, numbers.tolist())
        return np.array([self.index(shard).row(row) for shard, row in places], self.index(0).rows.dtype)

    def column(self, name: str) -> list[Any]:
        """Return `key` or `sampling` for every sample."""
        indexes = map(self.index, range(len(self.shards)))
        return [value for index in indexes for value in index.columns.get(name) or [None] * len(index)]

    def close(self) -> None:
        """Let go of files and memory. The reader stays usable."""
        self._storage.close()
        self._forget_indexes()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "index"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_indexes()


def _manifest_in(folder: str) -> str:
    path = os.path.join(folder, MANIFEST_NAME)
    if os.path.exists(path):
        return path
    splits = [name for name in sorted(os.listdir(folder)) if os.path.exists(os.path.join(folder, name, MANIFEST_NAME))]
    remedy = f"Name one of its splits: {', '.join(splits)}." if splits else "Has `shardforge build` finished there?"
    raise MissingFileError(f"{folder} has no {MANIFEST_NAME}. {remedy}")


def _read_index(storage: Storage, url: str) -> ShardIndex:
    return ShardIndex(url, storage.size(url), partial(storage.read, url))


def _checked_index(storage: Storage, shards: list[Shard], number: int) -> ShardIndex:
    shard = shards[number]
    if (size := storage.size(shard.url)) != shard.size:
        raise damaged(shard.url, f"it has {size:,} bytes, not {shard.size:,}, so it was cut short or replaced")
    index = _read_index(storage, shard.url)
    if (index.hash, len(index), index.description_bytes) != (shard.index_hash, shard.samples, shard.description_bytes):
        raise damaged(shard.url, "it is not the shard that the manifest describes, so one of the two has changed")
    index.description_bytes = shard.description_bytes  # One copy of a long class list serves all cached indexes.
    return index

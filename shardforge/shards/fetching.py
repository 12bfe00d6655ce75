"""Getting a shard's index, and runs of its samples, from the cache or from where the shard is kept."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from xxhash import xxh3_64_intdigest

from shardforge.errors import ShardError
from shardforge.shards.index import ShardIndex, damaged
from shardforge.storage.cache import Cache, Content
from shardforge.storage.reading import Storage
from shardforge.storage.urls import is_remote, shown

# A guess at what an index takes besides its description, so that one request nearly always gets all of it.
_INDEX_BYTES_PER_SAMPLE, _INDEX_OVERHEAD = 112, 2048
# The guess rests on the manifest, which may lie.
_MAX_GUESS = 1 << 26
_LOCKS = 256


class Shard(NamedTuple):
    """What a shard must turn out to be when it is opened."""

    url: str
    samples: int
    size: int
    index_hash: str
    description_bytes: bytes


class Span:
    """Neighbouring samples of one shard. `data` starts at `offset` in it.

    `extent` is that offset, and the length and address of `data`, for a kernel.
    """

    __slots__ = ("data", "extent", "offset", "rows")

    def __init__(self, rows: ShardIndex, offset: int, data: bytes | memoryview) -> None:
        self.rows, self.offset, self.data = rows, offset, memoryview(data)
        self.extent = offset, len(data), np.frombuffer(data, np.uint8).ctypes.data


class Fetcher:
    """Safe in threads. Of several that want one index at the same time, only the first asks for it."""

    def __init__(self, storage: Storage, cache: Cache | None) -> None:
        self.storage, self.cache = storage, cache
        self.cached_bytes = 0
        self._held: WeakValueDictionary[Shard, ShardIndex] = WeakValueDictionary()
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def unlisted_index(self, url: str) -> ShardIndex:
        """Return the index of a shard that no manifest describes."""
        size = self.storage.version(url).size
        return ShardIndex(shown(url), size, lambda offset, length: bytes(self.storage.read(url, offset, length)[0]))

    def rows(self, shard: Shard) -> ShardIndex:
        """Return a shard's index without its columns, which take most of its memory."""
        with self._locks[hash(shard.url) % _LOCKS]:
            if (index := self._held.get(shard)) is None:
                index = self._held[shard] = self.index(shard).without_columns(shard.description_bytes)
            return index

    def index(self, shard: Shard) -> ShardIndex:
        """Return a shard's whole index, checked against what the shard must be."""
        content = Content(shard.index_hash, shard.size)
        if cache := self.cache:
            try:
                return _checked(shard, lambda offset, length: cache.read(content, offset, length))
            except ShardError:
                pass
        guess = _INDEX_OVERHEAD + len(shard.description_bytes) + _INDEX_BYTES_PER_SAMPLE * shard.samples
        start = max(shard.size - min(guess, _MAX_GUESS), 0)
        tail = bytes(self._read(shard, start, shard.size - start))

        def read(offset: int, length: int) -> bytes:
            nonlocal start, tail
            if offset < start:
                start, tail = offset, bytes(self._read(shard, offset, start - offset)) + tail
            return tail[offset - start :][:length]

        index = _checked(shard, read)
        if cache:
            cache.write(content, start, tail)
        return index

    def span(self, shard: Shard, index: ShardIndex, first: int, stop: int) -> Span:
        """Return the samples in rows [first, stop). Only those that pass their checksums go into the cache."""
        start, end = index.extent(first)[0], index.extent(stop - 1)[1]
        if not self.cache:
            return Span(index, start, self._read(shard, start, end - start))
        content = Content(shard.index_hash, shard.size)
        span = Span(index, start, self.cache.read(content, start, end - start))
        if not (missing := [row for row in range(first, stop) if not _is_whole(span, row)]):
            self.cached_bytes += end - start
            return span
        gap_start, gap_end = index.extent(missing[0])[0], index.extent(missing[-1])[1]
        gap = Span(index, gap_start, self._read(shard, gap_start, gap_end - gap_start))
        if all(_is_whole(gap, row) for row in range(missing[0], missing[-1] + 1)):
            self.cache.write(content, gap_start, gap.data)
        if (gap_start, gap_end) == (start, end):
            return gap
        self.cached_bytes += (end - start) - (gap_end - gap_start)
        parts = span.data[: gap_start - start], gap.data, span.data[gap_end - start :]
        return Span(index, start, b"".join(parts))

    def _read(self, shard: Shard, offset: int, length: int) -> bytes | memoryview:
        data, (size, _) = self.storage.read(shard.url, offset, length)
        if self.cache and not is_remote(shard.url):
            self.storage.count(len(data))
        if size != shard.size:
            raise damaged(shown(shard.url), f"it has {size:,} bytes, not {shard.size:,}, so it was cut or replaced")
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self.storage, self.cache)


def _checked(shard: Shard, read: Callable[[int, int], bytes]) -> ShardIndex:
    index = ShardIndex(shown(shard.url), shard.size, read)
    if (index.hash, len(index), index.description_bytes) != (shard.index_hash, shard.samples, shard.description_bytes):
        raise damaged(index.url, "it is not the shard that the manifest describes, so one of the two has changed")
    return index


def _is_whole(span: Span, row: int) -> bool:
    start, end = span.rows.extent(row)
    return xxh3_64_intdigest(span.data[start - span.offset : end - span.offset]) == span.rows.row(row)[1]

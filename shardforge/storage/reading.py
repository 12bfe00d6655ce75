"""Ranged reads of the files that make up a dataset, wherever they are."""

import os
import threading
from functools import lru_cache
from typing import Any, NamedTuple

from shardforge.errors import MissingFileError
from shardforge.storage.failures import RangeError
from shardforge.storage.patterns import expand
from shardforge.storage.remote import Remote, StorageOptions
from shardforge.storage.urls import Urls, is_remote

__all__ = ["Storage", "Urls", "Version"]

# Well under the usual limits on open files: 256 on macOS and 1,024 on Linux.
MAX_OPEN_FILES = 128


class Version(NamedTuple):
    """`stamp` changes when the file is written again."""

    size: int
    stamp: object


class Storage:
    """Finds and reads files. It is safe to use from several threads, and can be pickled."""

    def __init__(self, options: StorageOptions | None = None) -> None:
        self._options = options
        self.remote = Remote(options)
        self.fetched_bytes = 0
        self.open_local = lru_cache(MAX_OPEN_FILES)(_OpenFile)

    def expand(self, urls: Urls) -> list[str]:
        """Return the absolute paths and URLs that names, globs and brace patterns stand for."""
        return expand(urls, self.remote)

    def version(self, url: str) -> Version:
        """Return what the file is now. It takes a GET, since a signed URL allows no HEAD."""
        if not is_remote(url):
            return _OpenFile(url).version()
        try:
            return self.read(url, 0, 1)[1]
        except RangeError:  # An empty file has no first byte.
            return self._get(url, {})[1]

    def read(self, url: str, offset: int, length: int) -> tuple[bytes | memoryview, Version]:
        """Return `length` bytes from `offset`, or fewer if the file ends first, and the version that they are from."""
        if is_remote(url):
            return self._get(url, {"range": (offset, offset + length)})
        file = self.open_local(url)
        return file.read(offset, length), file.version()

    def read_whole(self, url: str) -> bytes:
        if is_remote(url):
            return bytes(self._get(url, {})[0])
        file = _OpenFile(url)
        return file.read(0, file.version().size)

    def _get(self, url: str, options: dict[str, Any]) -> tuple[memoryview, Version]:
        def get(store: Any, path: str) -> tuple[memoryview, Version]:
            answer = store.get(path, options=options)
            (start, stop), meta = answer.range, answer.meta
            if len(data := memoryview(answer.bytes())) != stop - start:
                raise ConnectionError("The body is shorter than its headers say.")
            return data, Version(meta["size"], meta["e_tag"] or meta["last_modified"])

        data, version = self.remote.call(url, get)
        self.count(len(data))
        return data, version

    def count(self, fetched_bytes: int) -> None:
        self.fetched_bytes += fetched_bytes  # With no call inside it, no other thread can cut into this.

    def close(self) -> None:
        """Close open files. Later reads open them again."""
        self.open_local.cache_clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self._options,)


class _OpenFile:
    """Closes when the last reader lets go, so it can leave the cache in the middle of a read."""

    descriptor = None

    def __init__(self, path: str) -> None:
        try:
            self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        except FileNotFoundError:
            raise MissingFileError(f"{path} does not exist. Copy or build the dataset again.") from None
        self._lock = threading.Lock()

    def version(self) -> Version:
        assert self.descriptor is not None
        status = os.fstat(self.descriptor)
        return Version(status.st_size, status.st_mtime_ns)

    def read(self, offset: int, length: int) -> bytes:
        assert self.descriptor is not None
        if hasattr(os, "pread"):
            return os.pread(self.descriptor, length, offset)
        with self._lock:
            os.lseek(self.descriptor, offset, os.SEEK_SET)
            return os.read(self.descriptor, length)

    def __del__(self, close: Any = os.close) -> None:
        if self.descriptor is not None:
            close(self.descriptor)

"""Ranged reads of the files that make up a dataset."""

import glob
import os
import threading
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from braceexpand import braceexpand

from shardforge.errors import LoaderError, MissingFileError

Urls = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# Well under the usual limits on open files: 256 on macOS and 1,024 on Linux.
_MAX_OPEN_FILES = 128


class Storage:
    """Finds and reads files. It is safe to use from several threads, and can be pickled."""

    def __init__(self) -> None:
        self._open = lru_cache(_MAX_OPEN_FILES)(_OpenFile)

    def expand(self, urls: Urls) -> list[str]:
        """Return the absolute paths that names, globs and brace patterns stand for. An existing name is no pattern."""
        if not isinstance(urls, str | os.PathLike):
            return [path for each in urls for path in self.expand(each)]
        pattern = os.path.expanduser(urls)
        if "://" in pattern:
            raise LoaderError(
                f"{pattern.split('://')[0]}:// URLs are not supported. Copy the shards to a local folder."
            )
        try:
            names = [pattern] if os.path.exists(pattern) else list(braceexpand(pattern, escape=False))
        except ValueError:  # The braces are unbalanced.
            names = [pattern]
        paths: list[str] = []
        for name in names:
            if not (found := [name] if os.path.exists(name) else sorted(glob.glob(name))):
                raise MissingFileError(
                    f"{name} does not exist. Give a split's folder, as `shardforge build` prints it."
                )
            paths += map(os.path.abspath, found)
        return paths

    def size(self, url: str) -> int:
        """Return the file's length in bytes."""
        return self._open(url).size

    def read(self, url: str, offset: int, length: int) -> bytes:
        """Return `length` bytes from `offset`, or fewer if the file ends first."""
        return self._open(url).read(offset, length)

    def close(self) -> None:
        """Close open files. Later reads open them again."""
        self._open.cache_clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, ()


class _OpenFile:
    """Closes when the last reader lets go, so it can leave the cache in the middle of a read."""

    _descriptor = None

    def __init__(self, path: str) -> None:
        try:
            self._descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        except FileNotFoundError:
            raise MissingFileError(f"{path} does not exist. Copy or build the dataset again.") from None
        self.size = os.fstat(self._descriptor).st_size
        self._lock = threading.Lock()

    def read(self, offset: int, length: int) -> bytes:
        assert self._descriptor is not None
        if hasattr(os, "pread"):
            return os.pread(self._descriptor, length, offset)
        with self._lock:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.read(self._descriptor, length)

    def __del__(self, close: Any = os.close) -> None:
        if self._descriptor is not None:
            close(self._descriptor)

"""The shards that a user's URLs name, and what each says about its split."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from shardforge.errors import MissingFileError, ShardforgeError
from shardforge.shards.description import Description
from shardforge.shards.fetching import Fetcher, Shard
from shardforge.shards.index import has_index
from shardforge.shards.manifest import MANIFEST_NAME, Manifest, ShardEntry
from shardforge.shards.writer import starts_as_shard
from shardforge.storage.patterns import children
from shardforge.storage.reading import Storage
from shardforge.storage.threads import map_ahead
from shardforge.storage.urls import file_name, is_pipe, is_remote, is_web, join, parent, shown

_TAR_ENDINGS = (".tar", ".tar.gz", ".tgz")
_MAX_SPLITS_TO_NAME = 20


class Part(NamedTuple):
    """A manifest or a lone tar. An entry with no name is the file at `url` itself."""

    url: str
    description: Description
    entries: list[ShardEntry]


class Listing:
    """Numbers the shards of several parts. It adds no object per shard, since a manifest may list 400,000."""

    def __init__(self) -> None:
        self.entries: list[ShardEntry] = []
        self._firsts: list[int] = []
        self._origins: list[tuple[str, bytes]] = []

    def add(self, part: Part) -> None:
        encoded = part.description.to_bytes()
        if self._origins and encoded == self._origins[-1][1]:
            encoded = self._origins[-1][1]  # One copy of a long class list serves all lone tars.
        self._firsts.append(len(self.entries))
        self._origins.append((part.url, encoded))
        self.entries += part.entries

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, number: int) -> Shard:
        entry, (url, description) = self.entries[number], self._origins[bisect_right(self._firsts, number) - 1]
        url = join(parent(url), entry.name) if entry.name else url
        return Shard(url, entry.samples, entry.bytes, entry.index_xxh3, description)


def find_parts(urls: list[str], fetcher: Fetcher) -> Iterator[Part]:
    """Yield the part at each of these expanded URLs."""

    def part(url: str) -> Part:
        if is_pipe(url):
            raise MissingFileError(f"{shown(url)} can be read only from start to end. Name the shards themselves.")
        if is_tar(url):
            index = fetcher.unlisted_index(url)
            return Part(url, index.description(), [ShardEntry("", len(index), index.size, "", index.hash)])
        is_folder = not file_name(url).endswith(".json") or os.path.isdir(url)
        manifest_url = join(url, MANIFEST_NAME) if is_folder else url
        try:
            manifest = Manifest.parse(shown(manifest_url), fetcher.storage.read_whole(manifest_url))
        except MissingFileError as error:
            raise _no_manifest(url, fetcher.storage, error) if is_folder else error from None
        return Part(manifest_url, manifest.description, manifest.shards)

    return (map_ahead if any(map(is_remote, urls)) else map)(part, urls)


def is_tar(url: str) -> bool:
    if is_remote(url):
        return file_name(url).lower().endswith(_TAR_ENDINGS)
    return is_pipe(url) or not (url.endswith(".json") or os.path.isdir(url))


def is_foreign(url: str, storage: Storage) -> bool:
    """Whether a URL names a tar that can only be streamed. A shard of ours that has lost its index is not one."""
    if not is_tar(url) or is_pipe(url):
        return is_pipe(url)
    size = storage.version(url).size

    def read(offset: int, length: int) -> bytes:
        return bytes(storage.read(url, offset, length)[0]) if offset < size else b""

    return not (has_index(size, read) or starts_as_shard(read))


def _no_manifest(folder: str, storage: Storage, error: MissingFileError) -> MissingFileError:
    names: list[str] = []
    splits = []
    with suppress(ShardforgeError):
        if not is_remote(folder):
            names = sorted(os.listdir(folder))
        elif not is_web(folder) and not folder.startswith("hf://"):
            names = list(map(file_name, children(folder, storage.remote)))
    tars = [name for name in names if name.endswith(_TAR_ENDINGS)]
    for name in [] if tars else names[:_MAX_SPLITS_TO_NAME]:
        with suppress(ShardforgeError, OSError):
            storage.version(join(join(folder, name), MANIFEST_NAME))
            splits.append(name)
    if is_remote(folder) and not (splits or tars):
        return error
    remedy = f"Name one of its splits: {', '.join(splits)}." if splits else "Has `shardforge build` finished there?"
    if tars:
        remedy += f" For tars that it did not write, give a pattern such as {shown(join(folder, '*.tar'))}."
    return MissingFileError(f"{shown(folder)} has no {MANIFEST_NAME}. {remedy}")

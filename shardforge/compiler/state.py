"""What a build remembers for the next one. It depends on the machine, so it is kept apart from shards and manifest."""

from typing import Annotated, TypeVar

import msgspec

from shardforge.shards.manifest import ShardEntry

T = TypeVar("T")

UNKNOWN = 0
"""A stamp or digest that matches nothing."""

FileName = Annotated[str, msgspec.Meta(pattern=r"^\.?\w[\w.-]*\Z")]


class Record(msgspec.Struct, array_like=True, gc=False):
    """One compiled entry. `stamp` and `digest` stand for its inputs, and `size` is 0 if a transform dropped it."""

    name: str
    stamp: int
    digest: int
    size: int
    counts: dict[str, int]


class Reading(msgspec.Struct, array_like=True, gc=False):
    """A file or folder as an offline step found it. With an unknown digest, `path` may name anything else it used."""

    path: bytes
    stamp: int = UNKNOWN
    digest: int = UNKNOWN


class Note(msgspec.Struct):
    """A finished shard. `entry` goes into the manifest, renamed. `description` hashes the one in its index."""

    file: FileName
    version: str
    entry: ShardEntry
    description: str
    records: list[Record]

    @property
    def hash(self) -> str:
        return self.entry.xxh3

    @property
    def is_staged(self) -> bool:
        return not self.file.endswith(".tar")


class State(msgspec.Struct):
    """Shards, and the entries dropped among them, as the code with this `fingerprint` made them from `readings`."""

    fingerprint: str = ""
    shards: list[Note] = []
    dropped: list[Record] = []
    readings: list[Reading] = []


class Written(msgspec.Struct):
    """How to recognise a file that a build wrote: at once by its version, or else by its hash."""

    hash: str
    version: str = ""


class Journal(msgspec.Struct):
    """A commit that has been decided. It replaces the files in `before` by those in `after`."""

    before: dict[FileName, Written]
    after: dict[FileName, Written]
    state: State


def encode(value: State | Journal) -> bytes:
    return msgspec.msgpack.encode(value)


def decode(data: bytes | None, kind: type[T]) -> T | None:
    """Return None for what is absent, damaged or from another release."""
    try:
        return msgspec.msgpack.decode(data or b"", type=kind)
    except (msgspec.DecodeError, UnicodeError):
        return None

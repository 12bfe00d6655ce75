"""Finding the samples that earlier builds have compiled already, and reading them back."""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from shardforge.compiler.executor import Executor
from shardforge.compiler.inputs import Inputs
from shardforge.compiler.state import UNKNOWN, Note, Record, State
from shardforge.errors import BuildError
from shardforge.shards.index import ShardIndex
from shardforge.shards.writer import PackedSample, unpack_sample
from shardforge.sources import Entry
from shardforge.storage.folder import Folder

_READ_AT_ONCE = 8 << 20
_SHARDS_AT_ONCE = 8


class Kept(NamedTuple):
    """A sample that is in `row` of an existing shard. A dropped sample is in none."""

    record: Record
    note: Note | None = None
    row: int = 0


def find_unchanged(
    entries: Mapping[str, Entry], earlier: list[State], inputs: Inputs, threads: Executor
) -> dict[str, Kept]:
    """Return, by name, the entries whose inputs are as they were. The first state that has one is preferred."""
    unchanged: dict[str, Kept] = {}
    suspects: dict[str, list[Kept]] = {}
    for kept in _contents(earlier):
        name = kept.record.name
        if name in entries and name not in unchanged and kept.record.digest != UNKNOWN:
            if kept.record.stamp != UNKNOWN and kept.record.stamp == inputs.stamp(entries[name]):
                unchanged[name] = kept
                suspects.pop(name, None)
            else:
                suspects.setdefault(name, []).append(kept)

    doubtful = [entries[name] for name in suspects]
    inputs.hash_shared_files(doubtful, threads)
    readings = list(threads.map(lambda entry: (inputs.stamp(entry), inputs.digest(entry)), doubtful))
    for (name, candidates), (stamp, digest) in zip(suspects.items(), readings):
        if same := next((each for each in candidates if each.record.digest == digest), None):
            if same.record.stamp == UNKNOWN:  # Changed in the old state too, so that this alone causes no write.
                same.record.stamp = stamp
            unchanged[name] = same._replace(record=replace(same.record, stamp=stamp))
    return unchanged


def _contents(states: list[State]) -> Iterator[Kept]:
    for state in states:
        for note in state.shards:
            yield from (Kept(record, note, row) for row, record in enumerate(note.records))
        yield from map(Kept, state.dropped)


class Copier:
    """Reads kept samples, which come nearly in order, in long stretches: each read of a bucket is a request."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._shard = lru_cache(_SHARDS_AT_ONCE)(self._open)
        self._notes: dict[str, Note] = {}

    def read(self, note: Note, row: int) -> PackedSample:
        self._notes[note.file] = note
        return self._shard(note.file).read(row, note.records[row].size)

    def _open(self, file: str) -> "_Shard":
        return _Shard(self._folder, self._notes[file])


class _Shard:
    def __init__(self, folder: Folder, note: Note) -> None:
        self._read = partial(folder.read_range, note.file)
        self._index = ShardIndex(f"{folder.url}/{note.file}", note.entry.bytes, self._read)
        self._start, self._data = 0, b""

    def read(self, row: int, size: int) -> PackedSample:
        offset = self._index.row(row)[0]
        if not self._start <= offset <= self._start + len(self._data) - size:
            length = min(max(size, _READ_AT_ONCE), self._index.size - offset)
            self._start, self._data = offset, self._read(offset, length)
        start = offset - self._start
        if sample := unpack_sample(self._index, row, self._data[start : start + size]):
            return sample
        raise BuildError(f"{self._index.url} does not match its checksums. Delete it, and build again.")

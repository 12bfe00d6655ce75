"""Reading the samples of a whole batch with hardly any Python for each."""

from time import perf_counter
from typing import Any

import numpy as np
from numba import types
from xxhash import xxh3_64_intdigest

from shardforge.imaging.jit import array_of, kernel
from shardforge.imaging.numbers import table
from shardforge.shards.clock import spent
from shardforge.shards.index import BLOCK, gather_rows, padded
from shardforge.shards.labelled import keys_and_labels
from shardforge.shards.reader import ShardReader
from shardforge.storage.reading import MAX_OPEN_FILES

_memcpy = types.ExternalFunction("memcpy", types.uintp(types.uintp, types.uintp, types.uintp))
_pread = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.uintp, types.int64))


class Gathering:
    """Samples by number, with their index `rows`, and the `lengths` that their checksums cover."""

    def __init__(self, reader: ShardReader, numbers: np.ndarray) -> None:
        started = perf_counter()
        indexes, places = reader.locate_all(numbers)
        self._reader, self._numbers, self._urls = reader, numbers.tolist(), [index.url for index in indexes]
        self.rows: Any = gather_rows(indexes, places)
        image_bytes: Any = self.rows["image_bytes"].astype(np.int64)
        self.lengths = 2 * BLOCK + padded(image_bytes) + self.rows["pickle_bytes"]
        spent.reading += perf_counter() - started

    def place(self, starts: np.ndarray) -> None:
        """Say where each sample is to go in the memory that `read` is given."""
        rows, ends = self.rows, starts + self.lengths
        self._reads = table((self.lengths, rows["offset"], starts, 0), np.int64)
        self._columns = [each.tolist() for each in (starts, ends - rows["pickle_bytes"], ends, rows["checksum"])]

    def read(self, part: slice, memory: np.ndarray) -> tuple[list[str], list[int]] | None:
        """Copy some of the samples into `memory`, and return their keys and labels.

        Return None if any is damaged or holds more than that. The reader's own `read` says what is wrong, if anything.
        """
        started, reader, reads, data = perf_counter(), self._reader, self._reads[part], memory.data
        if reader.is_far:
            spans = list(map(reader.span_with, self._numbers[part]))
            if not copy.call(reads, np.array([span.extent for span in spans]), memory):
                return None
        else:
            for first in range(0, len(reads), MAX_OPEN_FILES):
                some = slice(first, first + MAX_OPEN_FILES)
                files = list(map(reader.fetcher.storage.open_local, self._urls[part][some]))
                reads[some, 3] = [file.descriptor for file in files]
                if not gather.call(reads[some], memory):
                    return None
        starts, pickle_starts, ends, checksums = (column[part] for column in self._columns)
        are_whole = checksums == [xxh3_64_intdigest(data[start:end]) for start, end in zip(starts, ends)]
        found = keys_and_labels(data, pickle_starts, ends) if are_whole else None
        spent.reading += perf_counter() - started
        return found


@kernel(array_of(types.int64, 2), array_of(types.uint8, writable=True))
def gather(reads: np.ndarray, memory: np.ndarray) -> bool:
    """A row of `reads` is a length, an offset, a place in `memory` and a file descriptor. Return whether all came.

    From Python, every read would hand the GIL to another thread.
    """
    for n in range(len(reads)):
        length, at = reads[n, 0], reads[n, 2]
        if not 0 <= at <= at + length <= len(memory):
            return False
        if _pread(reads[n, 3], memory.ctypes.data + np.uintp(at), length, reads[n, 1]) != length:
            return False
    return True


@kernel(array_of(types.int64, 2), array_of(types.int64, 2), array_of(types.uint8, writable=True))
def copy(reads: np.ndarray, extents: np.ndarray, memory: np.ndarray) -> bool:
    """As `gather`, but each read is from the span with that row of `extents`. Python would copy with the GIL held."""
    for n in range(len(reads)):
        length, skipped, at = reads[n, 0], reads[n, 1] - extents[n, 0], reads[n, 2]
        if not (0 <= at <= at + length <= len(memory) and 0 <= skipped <= extents[n, 1] - length):
            return False
        _memcpy(memory.ctypes.data + np.uintp(at), extents[n, 2] + skipped, length)
    return True

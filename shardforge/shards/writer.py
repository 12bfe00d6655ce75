"""Writing one shard."""

import re
import tarfile
from typing import IO, Any, NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest, xxh3_128_hexdigest

from shardforge.imaging.stored import Codec, StoredImage
from shardforge.shards import safe_pickle
from shardforge.shards.description import Description
from shardforge.shards.index import BLOCK, END_OF_TAR, INDEX_NAME, Read, ShardIndex, encode_index, index_hash, padded
from shardforge.shards.manifest import ShardEntry
from shardforge.structures import DataSample

# One read returns at most 2 GiB on Linux.
MAX_SAMPLE_BYTES = (1 << 31) - (1 << 20)
# Each write gives up the GIL, and must win it back from the threads that compile samples.
_WRITTEN_AT_ONCE = 1 << 20

# Its owner and time are zero, so a rebuild gives the same bytes. `tarfile` is too slow to make each header.
_HEADER = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_SIZE_FIELD, _SUM_FIELD = slice(124, 135), slice(148, 154)
_FIXED_SUM = int(_HEADER[_SUM_FIELD], 8) - sum(_HEADER[_SIZE_FIELD])
_IMAGE_HEADER = re.compile(rb"([0-9a-f]{32})(\.[a-z]{3})\0.{87}([0-7]{11})", re.DOTALL)
_PICKLE_STARTS = (slice(3), b"\x80\x04\x95"), (slice(11, 42), b"\x8c\x1dshardforge.structures.restore")


def member_name(key: str) -> str:
    """Return the dot-free name that a sample's tar members share. Shards hold samples in the order of these names."""
    return xxh3_128_hexdigest(key.encode(errors="surrogatepass"))


class PackedSample(NamedTuple):
    """A sample as its tar members, with its entries in the index."""

    members: bytes
    row: tuple[int, ...]
    key: str
    sampling: Any


def pack_sample(sample: DataSample, image: StoredImage, label: int = -1, sampling: Any = None) -> PackedSample:
    """Serialise a sample that holds no pixels. `label` and the JSON value `sampling` go into the index."""
    name, pickled = member_name(sample.key), safe_pickle.dumps(sample)
    if len(image.data) + len(pickled) > MAX_SAMPLE_BYTES:
        raise ValueError("it takes more than 2 GiB. Shrink it with LimitSize")
    image_name = f"{name}.{Codec(image.codec).extension}"
    members = b"".join([*_member(image_name, image.data), *_member(f"{name}.pkl", pickled)])
    row = _checksum(members, len(pickled)), len(image.data), len(pickled), image.width, image.height, image.codec, label
    return PackedSample(members, row, sample.key, sampling)


def unpack_sample(index: ShardIndex, number: int, members: bytes) -> PackedSample | None:
    """Return a sample of an existing shard, ready for another, or None if `members` are not its bytes."""
    row = index.row(number)[1:]
    if _checksum(members, row[2]) != row[0]:
        return None
    sampling = index.columns.get("sampling")
    return PackedSample(members, row, index.columns["key"][number], sampling and sampling[number])


class ShardWriter:
    """Appends samples to an open file, then ends it with the index."""

    def __init__(self, name: str, file: IO[bytes], description: Description) -> None:
        self._size = self._written = 0
        self._unwritten: list[bytes | bytearray] = []
        self._name, self._file, self._description = name, file, description
        self._hash = xxh3_64()
        self._rows: list[tuple[int, ...]] = []
        self._columns: dict[str, list[Any]] = {"key": [], "sampling": []}

    def add(self, sample: PackedSample) -> None:
        self._rows.append((self._size, *sample.row))
        self._columns["key"].append(sample.key)
        self._columns["sampling"].append(sample.sampling)
        self._unwritten.append(sample.members)
        self._size += len(sample.members)
        if self._size - self._written >= _WRITTEN_AT_ONCE:
            self._write()

    def finish(self) -> ShardEntry:
        columns = {name: column for name, column in self._columns.items() if any(each is not None for each in column)}
        index = encode_index(self._rows, self._description, columns)
        self._unwritten += *_member(INDEX_NAME, index), END_OF_TAR
        self._write()
        return ShardEntry(
            name=self._name,
            samples=len(self._rows),
            bytes=self._written,
            xxh3=self._hash.hexdigest(),
            index_xxh3=index_hash(index),
        )

    def _write(self) -> None:
        data, self._unwritten = b"".join(self._unwritten), []
        self._file.write(data)
        self._hash.update(data)
        self._written += len(data)


def starts_as_shard(read: Read) -> bool:
    """Whether a file starts as the writer starts one, up to where it was cut or zeros took the place of the rest."""
    if not (found := _IMAGE_HEADER.match(header := read(0, BLOCK))):
        return False
    name, extension, size = found[1].decode(), found[2].decode(), int(found[3], 8)
    if header != _header(name + extension, size):
        return False
    following = read(BLOCK + padded(size), 2 * BLOCK)
    parts = [
        (following[:100], f"{name}.pkl".encode()),
        *((following[BLOCK:][at], start) for at, start in _PICKLE_STARTS),
    ]
    return all(expected.startswith(part.rstrip(b"\0")) for part, expected in parts)


def _checksum(members: bytes, pickle_bytes: int) -> int:
    return xxh3_64_intdigest(memoryview(members)[: len(members) - -pickle_bytes % BLOCK])


def _member(name: str, data: bytes) -> tuple[bytes | bytearray, ...]:
    return _header(name, len(data)), data, bytes(-len(data) % BLOCK)


def _header(name: str, size: int) -> bytearray:
    header, encoded, digits = bytearray(_HEADER), name.encode(), b"%011o" % size
    header[: len(encoded)], header[_SIZE_FIELD] = encoded, digits
    header[_SUM_FIELD] = b"%06o" % (_FIXED_SUM + sum(encoded) + sum(digits))
    return header

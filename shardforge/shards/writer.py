"""Writing one shard."""

from collections import defaultdict
from itertools import chain
from typing import IO

import msgspec
import numpy as np
from xxhash import xxh3_64

from shardforge.errors import BuildError
from shardforge.shards.description import Description, canonical_json
from shardforge.shards.index_layout import (
    END_OF_TAR,
    INDEX_NAME,
    ROW,
    PartData,
    encode_index,
    index_hash,
    numbers_part,
)
from shardforge.shards.manifest import ShardEntry
from shardforge.shards.packing import PackedSample, member, name_number
from shardforge.structures.schema import Field, Schema, merged
from shardforge.structures.tile_keys import image_key

# Each write gives up the GIL, and must win it back from the threads that compile samples.
_WRITTEN_AT_ONCE = 1 << 20


class ShardWriter:
    """Appends samples to an open file, then ends it with the index. `schema` is that of the samples so far."""

    def __init__(self, name: str, file: IO[bytes], description: Description) -> None:
        self.schema: Schema = {}
        self._size = self._written = 0
        self._unwritten: list[bytes | bytearray | memoryview] = []
        self._name, self._file, self._description = name, file, description
        self._hash = xxh3_64()
        self._rows: list[tuple[int, ...]] = []
        self._keys: list[str] = []
        self._samplings: list[object] = []
        self._classes: list[list[int] | None] = []
        self._columns: defaultdict[str, dict[int, object]] = defaultdict(dict)

    def add(self, sample: PackedSample) -> None:
        if sample.schema != self.schema:
            try:
                self.schema = merged([self.schema, sample.schema]) if self._rows else sample.schema
            except ValueError as error:
                raise BuildError(f"{sample.key} is unlike {self._keys[0]}: {error}.") from None
        for name, value in sample.columns.items():
            self._columns[name][len(self._rows)] = value
        self._rows.append((self._size, *sample.row))
        self._keys.append(sample.key)
        self._samplings.append(sample.sampling)
        self._classes.append(sample.classes)
        self._unwritten.append(sample.members)
        self._size += len(sample.members)
        if self._size - self._written >= _WRITTEN_AT_ONCE:
            self._write()

    def finish(self) -> ShardEntry:
        rows = np.array(self._rows, ROW)
        names = [name_number(image_key(key)) for key in self._keys]
        index = encode_index(rows, self._size, (min(names), max(names)), self._contents(rows))
        self._unwritten += *member(INDEX_NAME, index), END_OF_TAR
        self._write()
        return ShardEntry(
            name=self._name,
            samples=len(rows),
            bytes=self._written,
            xxh3=self._hash.hexdigest(),
            index_xxh3=index_hash(index),
            names=(min(names), max(names)),
        )

    def _contents(self, rows: np.ndarray) -> dict[str, PartData]:
        contents = {"key": PartData(canonical_json(self._keys))}
        if any(each is not None for each in self._samplings):
            contents["sampling"] = PartData(canonical_json(self._samplings))
        # They are in the rows too, but these parts are a twelfth of the size.
        contents |= {name: numbers_part(rows[name].astype("<i4")) for name in ("label", "width", "height")}
        if any(each is not None for each in self._classes):
            contents["class_counts"] = numbers_part(np.array([len(each or ()) for each in self._classes], "<i4"))
            contents["classes"] = numbers_part(np.fromiter(chain.from_iterable(filter(None, self._classes)), "<i4"))
        for name, field in sorted(self.schema.items()):
            if field.column and (name, field.kind) != ("gt_label", "int"):
                contents[f"field.{name}"] = _column(field, self._columns[name], len(rows))
        contents["description"] = PartData(self._description.to_bytes())
        contents["schema"] = PartData(canonical_json(msgspec.to_builtins(self.schema)))
        return contents

    def _write(self) -> None:
        data, self._unwritten = b"".join(self._unwritten), []
        self._file.write(data)
        self._hash.update(data)
        self._written += len(data)


def _column(field: Field, values: dict[int, object], count: int) -> PartData:
    if field.kind == "text":
        return PartData(canonical_json([values.get(row, "") for row in range(count)]))
    column = np.full((count, *field.shape), np.nan if field.optional else 0, field.column_dtype)
    column[list(values)] = list(values.values())
    return numbers_part(column)

"""`manifest.json`: the list of a split's shards. A split exists once it does."""

import json
from typing import Annotated, Any

import msgspec

from shardforge.errors import ShardError
from shardforge.shards.description import FORMAT_VERSION, Description, check_version

MANIFEST_NAME = "manifest.json"

_Count = Annotated[int, msgspec.Meta(ge=0)]


class ShardEntry(msgspec.Struct, gc=False):
    """`xxh3` is the hash of the whole file, and `index_xxh3` the one that its index ends with."""

    name: Annotated[str, msgspec.Meta(pattern=r"^[\w-]+\.tar\Z")]
    samples: _Count
    bytes: _Count
    xxh3: str
    index_xxh3: str


class Manifest(msgspec.Struct, kw_only=True):
    """`recipe` and `counts` record how the split was built. Readers do not depend on them."""

    format_version: int = FORMAT_VERSION
    samples: _Count
    description: Description
    recipe: dict[str, Any]
    counts: dict[str, int]
    shards: list[ShardEntry]

    def to_bytes(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self, enc_hook=Description.model_dump), indent=1).encode() + b"\n"

    @classmethod
    def parse(cls, url: str, data: bytes) -> "Manifest":
        try:
            manifest = cls._decode(url, data)
        except (ValueError, LookupError, TypeError, RecursionError, msgspec.MsgspecError) as error:
            problem = " ".join(str(error).splitlines()[:2])
        else:
            check_version(url, manifest.format_version)
            if (listed := sum(shard.samples for shard in manifest.shards)) == manifest.samples:
                return manifest
            problem = f"its shards hold {listed} samples, not {manifest.samples}"
        raise ShardError(f"{url} is not a whole shardforge manifest ({problem}). Copy or build the dataset again.")

    @classmethod
    def _decode(cls, url: str, data: bytes) -> "Manifest":
        """msgspec keeps 400,000 shards small, but only `json` reads all that `json` writes, such as Infinity."""
        try:
            return msgspec.json.decode(data, type=cls, dec_hook=_description)
        except msgspec.DecodeError:
            content = json.loads(data)
        check_version(url, content["format_version"])
        return msgspec.convert(content, cls, dec_hook=_description)


def _description(kind: type, value: Any) -> Description:
    return Description.model_validate(value)

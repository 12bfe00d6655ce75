"""`manifest.json`: the list of a split's shards. A split exists once it does."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from shardforge.errors import ShardError
from shardforge.shards.description import FORMAT_VERSION, Description, check_version

MANIFEST_NAME = "manifest.json"


class ShardEntry(BaseModel):
    """`xxh3` is the hash of the whole file, and `index_xxh3` the one that its index ends with."""

    name: Annotated[str, Field(pattern=r"^[\w-]+\.tar$")]
    samples: NonNegativeInt
    bytes: NonNegativeInt
    xxh3: str
    index_xxh3: str


class Manifest(BaseModel):
    """`recipe` and `counts` record how the split was built. Readers do not depend on them."""

    format_version: int = FORMAT_VERSION
    samples: NonNegativeInt
    description: Description
    recipe: dict[str, Any]
    counts: dict[str, int]
    shards: list[ShardEntry]

    def to_bytes(self) -> bytes:
        return json.dumps(self.model_dump(), indent=1).encode() + b"\n"

    @classmethod
    def parse(cls, url: str, data: bytes) -> "Manifest":
        try:
            content = json.loads(data)
            check_version(url, content["format_version"])
            manifest = cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            problem = repr(error)
        else:
            if (listed := sum(shard.samples for shard in manifest.shards)) == manifest.samples:
                return manifest
            problem = f"its shards hold {listed} samples, not {manifest.samples}"
        raise ShardError(f"{url} is not a whole shardforge manifest ({problem}). Copy or build the dataset again.")

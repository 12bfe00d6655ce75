"""A split's output folder. Shards are written out of sight, and the manifest appears last."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO, Self

from shardforge.errors import BuildError, ShardError
from shardforge.shards.manifest import MANIFEST_NAME, Manifest


class Output:
    """Until `publish`, whatever dataset the folder held stays as it was."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._previous = self._previous_shards()
        if foreign := sorted({path.name for path in self._folder.glob("shard-*.tar")} - self._previous):
            raise self._not_ours(foreign[0])
        self._staging = Path(tempfile.mkdtemp(prefix=".staging-", dir=self._folder))
        return self

    def __exit__(self, *exception: object) -> None:
        shutil.rmtree(self._staging)

    def create(self, name: str) -> BinaryIO:
        return open(self._staging / name, "wb")

    def publish(self, manifest: Manifest) -> None:
        with self.create(MANIFEST_NAME) as file:
            file.write(manifest.to_bytes())
        names = [shard.name for shard in manifest.shards]
        for name in [*names, MANIFEST_NAME]:
            os.replace(self._staging / name, self._folder / name)
        for name in self._previous.difference(names):
            (self._folder / name).unlink(missing_ok=True)

    def _previous_shards(self) -> set[str]:
        path = self._folder / MANIFEST_NAME
        try:
            return {shard.name for shard in Manifest.parse(str(path), path.read_bytes()).shards}
        except FileNotFoundError:
            return set()
        except ShardError:
            raise self._not_ours(MANIFEST_NAME) from None

    def _not_ours(self, name: str) -> BuildError:
        return BuildError(
            f"{self._folder / name} is not part of an earlier build, and would be overwritten or mistaken for one. "
            "Move it away, or choose another output."
        )

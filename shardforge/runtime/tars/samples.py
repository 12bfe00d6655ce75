"""What the members of a sample in someone else's tar become, and the batches that they make."""

import json
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from shardforge.collate import Classification, Collate
from shardforge.collate.base import with_keys_and_extras
from shardforge.collate.images import Stacker
from shardforge.errors import ImageError, ShardError
from shardforge.imaging.decode import Picture
from shardforge.imaging.view import ImageView
from shardforge.runtime.tars.stream import RawSample
from shardforge.shards.clock import spent
from shardforge.structures import DataSample
from shardforge.transforms.scene import Scene

_IMAGES = ("jpg", "jpeg", "png", "webp", "avif", "jp2", "ppm", "pgm", "bmp", "gif", "tif", "tiff")
_FIELDS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "cls": ("gt_label", int),
    "txt": ("txt", str),
    "json": ("json", json.loads),
}


def scene_of(raw: RawSample) -> Scene:
    """Members of unknown kinds stay bytes. Nothing is ever unpickled."""
    members = dict(raw.members)
    plain = [each for each in _IMAGES if each in members]
    named = [each for each in members if each.rpartition(".")[2] in _IMAGES]
    if not plain and len(named) != 1:
        raise ShardError(
            f"{raw.key} in {raw.tar} has the members {', '.join(members)}, but needs one image. A sample's files must "
            "be next to each other, as after `tar --sort=name`, with no dot in a name but before its extension."
        )
    extension, started = (plain or named)[0], perf_counter()
    try:
        pixels = Picture(members.pop(extension)).upright()
    except ImageError as error:
        raise ImageError(f"{raw.key}.{extension} in {raw.tar}: {error}. Replace or remove this sample.") from None
    spent.decoding += perf_counter() - started

    fields: dict[str, Any] = {}
    for extension, data in members.items():
        field, parse = _FIELDS.get(extension, (extension, None))
        try:
            fields[field] = parse(data.decode("utf-8-sig")) if parse else data
        except (ValueError, RecursionError) as error:
            raise ShardError(f"{raw.key}.{extension} in {raw.tar} cannot be read ({error}). Correct it.") from None
    meta = {"key": raw.key, "ori_shape": pixels.shape[:2], "img_shape": pixels.shape[:2]}
    return Scene(DataSample.from_groups(meta, fields), ImageView(pixels))


class TarCollate(Collate):
    """As `Classification`, but samples without a label make a batch without `target`."""

    def assemble(self, samples: Sequence[DataSample], stack: Stacker) -> dict[str, Any]:
        if any("gt_label" in sample for sample in samples):
            return Classification().assemble(samples, stack)
        return with_keys_and_extras({"image": stack([sample["image"] for sample in samples])}, samples, set())

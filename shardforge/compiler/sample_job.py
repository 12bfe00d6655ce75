"""The work for one sample: read, decode, transform, encode and serialise."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardforge.compiler.schema import Store
from shardforge.errors import BuildError, ImageError, MissingFileError, ShardforgeError, SourceError
from shardforge.imaging.decode import Picture
from shardforge.imaging.stored import Codec, StoredImage, encode_jpeg, encode_lossless
from shardforge.shards.writer import PackedSample, pack_sample
from shardforge.sources import Entry
from shardforge.structures import DataSample, InstanceData, RunLengthMasks
from shardforge.transforms import Compose
from shardforge.transforms.base import deterministic_run
from shardforge.transforms.moves import IDENTITY
from shardforge.transforms.scene import Scene

_EVALUATED = ("gt_instances", "ignored_instances")


class Outcome(NamedTuple):
    """`sample` is None if an offline transform dropped it."""

    sample: PackedSample | None
    counts: Counter[str]


@dataclass(frozen=True)
class SampleJob:
    """A pure function of an entry's files, so any thread or machine gives the same bytes."""

    offline: Compose
    store: Store
    labels: list[int]

    def __call__(self, entry: Entry) -> Outcome:
        counts: Counter[str] = Counter()
        try:
            data = entry.read()
        except FileNotFoundError:
            raise MissingFileError(f"The image {entry.path} does not exist. Restore it, or unlist it.") from None
        try:
            return Outcome(self._compile(entry, Picture(data), counts), counts)
        except SourceError:
            raise
        except ImageError as error:
            raise ImageError(f"{entry.path}: {error}. Replace or remove this file.") from None
        except Exception as error:
            problem = error if isinstance(error, ShardforgeError | ValueError) else f"{type(error).__name__}: {error}"
            raise BuildError(f"{entry.key}: {str(problem).removesuffix('.')}.") from error

    def _compile(self, entry: Entry, picture: Picture, counts: Counter[str]) -> PackedSample | None:
        sample = entry.sample(picture, self.labels, counts)
        size = sample.image.shape[:2]
        meta = {"key": entry.key, "ori_shape": size, "img_shape": size} | sample.metainfo
        sample = DataSample.from_groups(meta, dict(sample.items()))
        original = {name: sample[name].deepcopy() for name in _EVALUATED if name in sample and len(self.offline)}

        if (result := self.offline.apply(Scene.of(sample), deterministic_run())) is None:
            counts["samples dropped: an offline transform returned None"] += 1
            return None
        scene = Scene.of(result)
        pixels, fields = scene.pixels(), scene.with_masks(decoded=False)
        fields.pop("key", None)
        fields.set_field(entry.key, "key", field_type="metainfo")
        if original and fields.get("from_original", IDENTITY) != IDENTITY:
            # Evaluation happens in the original frame, with what the offline steps cut off or blurred.
            fields.set_field(original, "original", field_type="metainfo")
            if lost := len(original.get("gt_instances", ())) - len(fields.get("gt_instances", ())):
                counts["instances dropped: removed by an offline transform"] += max(lost, 0)
        _compress_masks(fields)
        label, sampling = fields.get("gt_label"), fields.pop("sampling", None)
        return pack_sample(fields, self._encode(pixels, picture, counts), _class_of(label), sampling)

    def _encode(self, pixels: np.ndarray, picture: Picture, counts: Counter[str]) -> StoredImage:
        if self.store.format == "jpeg":
            return encode_jpeg(pixels, self.store.quality, self.store.subsampling)
        image = encode_lossless(pixels, picture)
        if image.codec == Codec.PPM:
            counts["images stored uncompressed, to stay lossless (`store: {format: jpeg}` is smaller)"] += 1
        return image


def _compress_masks(fields: DataSample) -> None:
    for name, table in fields.items():
        masks = table.get("masks") if isinstance(table, InstanceData) else None
        if isinstance(masks, np.ndarray) and masks.dtype == bool and masks.ndim == 3:
            fields[name] = table.from_groups(
                table.metainfo, dict(table.items(), masks=RunLengthMasks.from_array(masks))
            )


def _class_of(label: Any) -> int:
    label = np.asarray(label)
    return int(label.item()) if label.size == 1 and label.dtype.kind in "iu" and 0 <= label.item() < 1 << 31 else -1

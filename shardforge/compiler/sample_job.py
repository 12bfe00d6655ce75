"""The work for one sample: read, decode, transform, encode and serialise."""

import errno
import os
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from shardforge.backends import cpu
from shardforge.compiler.bad_samples import NEEDS_CONVERSION, BadSample
from shardforge.compiler.inputs import Inputs
from shardforge.compiler.libraries import is_users
from shardforge.compiler.schema import Store
from shardforge.compiler.state import UNKNOWN
from shardforge.errors import BuildError, ImageError, MissingFileError, ShardforgeError, SourceError
from shardforge.imaging.conversion import ConversionError
from shardforge.imaging.decode import Picture
from shardforge.imaging.stored import Codec, StoredImage, encode_array, encode_jpeg, encode_lossless
from shardforge.plan.annotations import moved_fields
from shardforge.plan.plan import Plan
from shardforge.plan.rows import Rows
from shardforge.plan.samples import add_extra_images
from shardforge.shards.packing import PackedSample, pack_sample
from shardforge.sources import Entry
from shardforge.sources.label_maps import BLANK
from shardforge.structures import DataSample, InstanceData, RunLengthMasks
from shardforge.structures.boxes import IDENTITY
from shardforge.structures.extra_images import ENCODED_FROM, extra_images
from shardforge.structures.images import KEEPS_PIXELS, is_rgb
from shardforge.structures.sample import ignore_index_of
from shardforge.transforms import Compose
from shardforge.transforms.pipeline import calls_python
from shardforge.transforms.tiles import Tiles

S = TypeVar("S")
T = TypeVar("T")

_EVALUATED = ("gt_instances", "ignored_instances")
_DROPPED = "samples dropped: an offline transform returned None"
_KINDS = {
    MissingFileError: "missing file",
    ConversionError: NEEDS_CONVERSION,
    ImageError: "bad image",
    SourceError: "bad annotation",
}
# These say nothing about the sample, so they must not get it skipped.
_SYSTEM_ERRNOS = (
    *(errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC),
    *(errno.ENOTCONN, errno.ESTALE, errno.ETIMEDOUT),
)


Transformed = tuple[np.ndarray, DataSample]
"""A sample's pixels, and its other fields."""
_Encoded = tuple[DataSample, StoredImage]


class Offline(NamedTuple):
    """A split's offline steps. Those `after` the `tiles` run on each tile."""

    before: Compose
    tiles: Tiles | None
    after: Compose

    @classmethod
    def of(cls, steps: Compose) -> "Offline":
        listed = list(steps)
        for number, step in enumerate(listed):
            if isinstance(step, Tiles):
                return cls(Compose(listed[:number]), step, Compose(listed[number + 1 :]))
        return cls(Compose(listed), None, Compose([]))


class Outcome(NamedTuple):
    """The result for one entry. It has no `samples` if it is `bad`, or if an offline step dropped it."""

    samples: list[PackedSample]
    counts: dict[str, int]
    stamp: int = UNKNOWN
    digest: int = UNKNOWN
    bad: BadSample | None = None


class _File(NamedTuple):
    """An entry's image file, with the entry's stamp and digest."""

    data: bytes
    stamp: int
    digest: int


@dataclass(slots=True)
class _Loaded:
    """A decoded sample, before the offline steps.

    `pictures` are its image files by field, and `original` copies of its annotations. `results` gets its one result
    if it is transformed together with others.
    """

    key: str
    sample: DataSample
    pictures: dict[str, Picture]
    original: dict[str, InstanceData]
    counts: Counter[str]
    file: _File
    results: Sequence[Transformed | None] = ()


@dataclass(frozen=True)
class SampleJob:
    """Compiles entries. The result depends only on their files, so any thread or machine gives the same bytes."""

    offline: Offline
    store: Store
    labels: list[int]
    root: Path
    inputs: Inputs

    def __call__(self, entry: Entry) -> Outcome:
        return self.many([entry])[0]

    def many(self, entries: list[Entry]) -> list[Outcome]:
        """Compile several entries, a stage at a time: Python is much slower just after a codec has run."""

        def each(stage: Callable[[Entry, S], T], values: Sequence[S | Outcome]) -> list[T | Outcome]:
            return [
                value if isinstance(value, Outcome) else self._attempt(stage, entry, value)
                for entry, value in zip(entries, values)
            ]

        loaded = each(self._load, each(self._decode, each(self._read, [None] * len(entries))))
        good = [one for one in loaded if isinstance(one, _Loaded)]
        # If the shared call fails, each sample is tried again alone. A user's step must not see a sample twice.
        if len(good) > 1 and not self._calls_python:
            with suppress(Exception):
                for one, result in zip(good, self._transform([one.sample for one in good])):
                    one.results = [result]
        return each(self._pack, each(self._encode, loaded))

    def _attempt(self, stage: Callable[[Entry, S], T], entry: Entry, value: S) -> T | Outcome:
        """Return what the stage returns. If it raises, return the outcome of a bad sample."""
        try:
            return stage(entry, value)
        except Exception as error:
            if fault := _system_error(error):
                problem = f"{type(fault).__name__}: {fault}".removesuffix(": ")
                raise BuildError(
                    f"This machine failed while it compiled {entry.key}: {problem}. Build again."
                ) from error
            kind, reason = _diagnosis(error)
            # Without the root, the list of skipped samples is the same wherever the dataset lies.
            reason = reason.replace(os.path.join(self.root, ""), "") if self.root.name else reason
            return Outcome([], {}, bad=BadSample(entry.key, kind, reason.removesuffix(".") + "."))

    def _read(self, entry: Entry, _: None) -> _File:
        stamp = self.inputs.stamp(entry)
        return _File(data := entry.read(), stamp, self.inputs.digest(entry, data))

    def _decode(self, entry: Entry, file: _File) -> tuple[_File, Picture]:
        # A lossless build checks the region decoder against these pixels, so there they must be libjpeg's own.
        return file, Picture(file.data, self.store.conversion, fast_jpeg=self.store.format == "jpeg")

    def _load(self, entry: Entry, decoded: tuple[_File, Picture]) -> _Loaded:
        file, picture = decoded
        counts = Counter(picture.changes)
        sample = entry.sample(picture, self.labels, counts)
        size, (before, tiles, _) = sample.image.shape[:2], self.offline
        meta = {"key": entry.key, "ori_shape": size, "img_shape": size} | sample.metainfo
        pictures = {"image": picture, **meta.pop(ENCODED_FROM, {})}
        if self.store.pixels == "keep" and not is_rgb(sample.image):
            meta[KEEPS_PIXELS] = True
        sample = DataSample.from_groups(meta, dict(sample.items()))
        original = {name: sample[name].deepcopy() for name in _EVALUATED if name in sample and (len(before) or tiles)}
        return _Loaded(entry.key, sample, pictures, original, counts, file)

    def _encode(self, entry: Entry, loaded: _Loaded) -> tuple[_Loaded, Iterable[_Encoded]]:
        """A user's step may reuse what it returns, so each of its results is made only as it is packed."""
        encoded = self._encoded_samples(loaded)
        return loaded, encoded if self._calls_python else list(encoded)

    def _pack(self, entry: Entry, encoded: tuple[_Loaded, Iterable[_Encoded]]) -> Outcome:
        loaded, samples = encoded[0], []
        for fields, image in encoded[1]:
            _compress_masks(fields)
            sampling = fields.pop("sampling", None)
            samples.append(pack_sample(fields, image, class_of(fields), sampling))
        counts = {reason: int(count) for reason, count in loaded.counts.items() if count > 0}
        return Outcome(samples, counts, loaded.file.stamp, loaded.file.digest)

    def _encoded_samples(self, loaded: _Loaded) -> Iterator[_Encoded]:
        """Yield the transformed sample, or each of its tiles, with its images encoded."""
        (result,) = loaded.results or self._transform([loaded.sample])
        if result is None:
            loaded.counts[_DROPPED] += 1
            return
        fields, original, counts, tiles = result[1], loaded.original, loaded.counts, self.offline.tiles
        _set_meta(fields, {"key": loaded.key})
        if BLANK not in counts and "gt_sem_seg" in fields:  # Built-in sources have checked this already.
            counts[BLANK] += bool(np.isin(fields["gt_sem_seg"], (0, ignore_index_of(fields))).all())
        has_moved = fields.get("from_original", IDENTITY) != IDENTITY
        if has_moved and (lost := len(original.get("gt_instances", ())) - len(fields.get("gt_instances", ()))) > 0:
            counts["instances dropped: removed by an offline transform"] += lost

        for number, (pixels, fields) in enumerate(self._tiles(tiles, result, counts) if tiles else [result]):
            # Evaluation needs the annotations from before the offline steps. Of an image's tiles, the first has them.
            if original and (has_moved or tiles) and not number:
                _set_meta(fields, {"original": original})
            image = self._stored(pixels, loaded.pictures["image"])
            for name, follows in extra_images(fields).items():
                own = fields[name]
                fields[name] = self._stored(own, loaded.pictures.get(name)) if follows.picture else encode_array(own)
            if image.codec == Codec.PPM:
                counts["images stored uncompressed, to stay lossless (`store: {format: jpeg}` is smaller)"] += 1
            yield fields, image

    @cached_property
    def _calls_python(self) -> bool:
        return any(map(calls_python, chain(self.offline.before.walk(), self.offline.after.walk())))

    def _transform(self, samples: list[DataSample]) -> list[Transformed | None]:
        rows = Rows(plan := Plan.of(samples, None), np.arange(len(samples)), cpu)
        plan.adopt(rows.index)
        return _apply_and_render(self.offline.before, rows)

    def _tiles(self, tiles: Tiles, whole: Transformed, counts: Counter[str]) -> Iterator[Transformed]:
        pixels, fields = whole
        for meta, rows in tiles.cut(fields.from_groups(fields.metainfo, dict(fields.items(), image=pixels)), counts):
            if (tile := _apply_and_render(self.offline.after, rows)[0]) is None:
                counts[_DROPPED] += 1
            else:
                _set_meta(tile[1], meta)
                yield tile

    def _stored(self, pixels: np.ndarray, original: Picture | None) -> StoredImage:
        if self.store.format == "jpeg":
            return encode_jpeg(pixels, self.store.quality, self.store.subsampling)
        return encode_lossless(pixels, original)


def _apply_and_render(steps: Compose, rows: Rows) -> list[Transformed | None]:
    """Run the steps, and return each row's pixels and fields, or None where they drop it."""
    steps.apply(rows)
    rows.plan.adopt(kept := rows.remaining().index)
    if not len(kept):
        return [None] * len(rows.index)
    samples = moved_fields(rows.plan, kept, cpu, decode_masks=False)
    add_extra_images(rows.plan, kept, samples, _rendered)
    made = zip(_rendered(rows.plan, kept), samples)
    return list(map(dict(zip(kept.tolist(), made)).get, range(len(rows.index))))


def _rendered(plan: Plan, rows: np.ndarray) -> list[np.ndarray]:
    return list(map(np.asarray, cpu.images(plan, rows)))


def _set_meta(fields: DataSample, meta: Mapping[str, object]) -> None:
    """A user's step may have removed these, or made data of them."""
    for name, value in meta.items():
        fields.pop(name, None)
        fields.set_field(value, name, field_type="metainfo")


def _system_error(error: BaseException | None) -> BaseException | None:
    """Return the error, or the one that led to it, if that is the machine's fault and not the sample's."""
    while error and not isinstance(error, MemoryError) and getattr(error, "errno", None) not in _SYSTEM_ERRNOS:
        error = error.__context__
    return error


def _diagnosis(error: Exception) -> tuple[str, str]:
    """Return the kind and the reason for a `BadSample`."""
    if isinstance(error, OSError) and error.filename:
        is_missing = isinstance(error, FileNotFoundError)
        problem = "does not exist" if is_missing else f"cannot be read ({error.strerror})"
        return "missing file" if is_missing else "unreadable file", f"the file {error.filename} {problem}"
    for fault, kind in _KINDS.items():
        if isinstance(error, fault):
            return kind, str(error)
    frames = [each for each in traceback.walk_tb(error.__traceback__) if is_users(each[0].f_globals.get("__name__"))]
    if not frames and isinstance(error, ShardforgeError | ValueError):
        return "cannot be compiled", str(error)
    place = f" ({os.path.basename(frames[-1][0].f_code.co_filename)}, line {frames[-1][1]})" if frames else ""
    return "cannot be compiled", f"{type(error).__name__}: {error}{place}"


def _compress_masks(fields: DataSample) -> None:
    for name, table in fields.items():
        masks = table.get("masks") if isinstance(table, InstanceData) else None
        if isinstance(masks, np.ndarray) and masks.dtype == bool and masks.ndim == 3:
            fields[name] = table.from_groups(
                table.metainfo, dict(table.items(), masks=RunLengthMasks.from_array(masks))
            )


def class_of(fields: DataSample) -> int:
    """Return the label for the shard's index."""
    label = np.asarray(fields.get("gt_label"))
    return int(label.item()) if label.size == 1 and label.dtype.kind in "iu" and 0 <= label.item() < 1 << 31 else -1

"""SPair-71k: a table of image pairs with corresponding keypoints. Each image is stored once, with its share of it."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from shardforge.errors import SourceError
from shardforge.options import options
from shardforge.registry import SOURCES, register
from shardforge.sources.base import Catalog, existing, key_prefix
from shardforge.sources.keypoint_objects import Absences, KeypointObject, MatchingSource, is_plain_name

_COMBINED = "combined"
# Windows allows no colon in a name, so its archivers put one of the others there.
_COLONS = (":", "_", "\uf03a")

_Points = list[tuple[float, float]]


class _Pair(msgspec.Struct):
    category: str
    src_imname: str
    trg_imname: str
    src_kps: _Points
    trg_kps: _Points


class _Triplet(msgspec.Struct):
    category: str
    filename: str
    im1_kpts: _Points
    im2_kpts: _Points
    im3_kpts: _Points


class _Tuple(NamedTuple):
    category: str
    images: list[str]
    points: list[_Points]


Difficulty = Literal["mirror", "viewpoint_variation", "scale_variation", "truncation", "occlusion"]


@register(group=SOURCES)
@options
class SPair71k(MatchingSource):
    """`difficulty` keeps the pairs that have exactly these values. Triplets are read too, where there are any."""

    split: Literal["train", "trn", "val", "test"] = "train"
    layout: Literal["large", "small"] = "large"
    difficulty: dict[Difficulty, int] = field(default_factory=dict)
    combine_classes: bool = False

    @property
    def _split_name(self) -> str:
        return "trn" if self.split == "train" else self.split

    def scan(self, root: Path) -> Catalog:
        folder, counts = self.dataset_folder(root, "SPair-71k"), Counter[str]()
        layout = _read_layout(existing(folder, f"Layout/{self.layout}/{self._split_name}.txt", "layout file"), counts)
        classes: set[str] = set()
        for pair_id, name in layout:
            if name not in classes and (not self.difficulty or self._is_wanted(self._pair_file(folder, pair_id, name))):
                classes.add(name)
        listed = [_COMBINED] if self.combine_classes else sorted(classes)
        return Catalog(listed, self._entries(folder, key_prefix(root, folder), layout, listed, counts), counts=counts)

    def _pair_file(self, folder: Path, pair_id: str, name: str) -> str:
        paths = [f"{folder}/PairAnnotation/{self._split_name}/{pair_id}{colon}{name}.json" for colon in _COLONS]
        return next(filter(os.path.isfile, paths), paths[0])

    def _is_wanted(self, path: str) -> bool:
        return os.path.isfile(path) and self._has_difficulty(path, _read_json(path))

    def _has_difficulty(self, path: str, content: dict[str, Any]) -> bool:
        found = {name: content.get(name) for name in self.difficulty}
        return _convert(path, found, dict[str, int]) == self.difficulty

    def _entries(
        self, folder: Path, prefix: str, layout: list[tuple[str, str]], classes: list[str], counts: Counter[str]
    ) -> Iterator[KeypointObject]:
        pairs = list(self._pairs(folder, layout, counts))
        images: dict[str, KeypointObject] = {}
        numbers: dict[str, dict[tuple[float, float], int]] = {}
        for place, found in enumerate([*pairs, *self._triplets(folder, pairs, counts)]):
            keys = [f"{prefix}JPEGImages/{found.category}/{name}" for name in found.images]
            class_name = _COMBINED if self.combine_classes else found.category
            for key, path in zip(keys, _image_files(folder, found)):
                if key not in images:
                    label = classes.index(class_name), class_name
                    images[key], numbers[key] = KeypointObject(key, path, *label, self.height_width, tuples=[]), {}
            rows = [
                [numbers[key].setdefault(point, len(numbers[key])) for point in each]
                for key, each in zip(keys, found.points)
            ]
            images[keys[0]].tuples.append([place, keys[1:], rows])  # type: ignore[union-attr]
        for key, image in images.items():
            image.points, image.names = list(numbers[key]), list(map(str, numbers[key].values()))
            yield image

    def _pairs(self, folder: Path, layout: list[tuple[str, str]], counts: Counter[str]) -> Iterator[_Tuple]:
        absences = Absences(self, "pairs")
        for pair_id, name in layout:
            if absences.lacks(path := self._pair_file(folder, pair_id, name)):
                continue
            content = _read_json(path)
            if self.difficulty and not self._has_difficulty(path, content):
                counts["pairs dropped: of another difficulty"] += 1
                continue
            pair = _convert(path, content, _Pair)
            if pair.category != name:
                raise SourceError(f"{path} has the category {pair.category!r}, but the layout says {name!r}.")
            found = _checked(path, _Tuple(name, [pair.src_imname, pair.trg_imname], [pair.src_kps, pair.trg_kps]))
            if not absences.lacks(*_image_files(folder, found)):
                counts["pairs that are never drawn: no keypoints"] += not pair.src_kps
                yield found
        absences.settle(len(layout), counts)

    def _triplets(self, folder: Path, pairs: list[_Tuple], counts: Counter[str]) -> Iterator[_Tuple]:
        """Yield those in the split's own folder, then those of the shared folder whose images are all in this split."""
        shared = folder / "TripletAnnotation"
        paths = [*sorted((shared / self._split_name).glob("[!.]*.json")), *sorted(shared.glob("[!.]*.json"))]
        if self.difficulty:
            counts["triplets dropped: they have no difficulty to filter by"] += len(paths)
            return
        in_split = {(pair.category, name) for pair in pairs for name in pair.images}
        categories, absences = {category for category, _ in in_split}, Absences(self, "triplets")
        for path in paths:
            triplet = _convert(path, _read_json(path), _Triplet)
            stems = triplet.filename.partition(":")[0].removesuffix(".json").split("-")[1:]
            points = [triplet.im1_kpts, triplet.im2_kpts, triplet.im3_kpts]
            if len(stems) != len(points):
                raise SourceError(f"{path}: filename is {triplet.filename!r}, not <id>-<image>-<image>-<image>.")
            found = _checked(path, _Tuple(triplet.category, [f"{stem}.jpg" for stem in stems], points))
            is_foreign = path.parent == shared and any((found.category, name) not in in_split for name in found.images)
            if is_foreign or found.category not in categories:
                counts["triplets passed over: their images or class are not in this split"] += 1
            elif not absences.lacks(*_image_files(folder, found)):
                yield found
        absences.settle(len(paths), counts)


def _read_layout(path: Path, counts: Counter[str]) -> list[tuple[str, str]]:
    """Return each pair's id without its class, and that class."""
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise SourceError(f"{path} is not UTF-8 text. Save it in that encoding.") from None
    pairs = []
    for number, line in enumerate(lines, 1):
        pair_id, _, name = line.rpartition(":")
        if is_plain_name(pair_id) and is_plain_name(name):
            pairs.append((pair_id, name))
        elif line:
            raise SourceError(f"{path}, line {number}: found {line[:80]!r}, not <number>-<source>-<target>:<class>.")
    distinct = list(dict.fromkeys(pairs))
    counts["pairs dropped: listed a second time"] += len(pairs) - len(distinct)
    return distinct


def _read_json(path: str | Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            return _convert(path, json.load(file), dict)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SourceError(f"{path} is not valid JSON ({error}). Correct or restore it.") from None


def _convert(path: str | Path, content: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(content, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SourceError(f"{path}: {error}. Correct or restore it.") from None


def _checked(path: str | Path, found: _Tuple) -> _Tuple:
    if len(set(lengths := [len(each) for each in found.points])) > 1:
        raise SourceError(f"{path} has lists of {lengths} keypoints. They correspond by position, so must be as long.")
    if not math.isfinite(sum(x + y for each in found.points for x, y in each)):
        raise SourceError(f"{path} has a keypoint that is not a finite number. Correct it.")
    for name in (found.category, *found.images):
        if not is_plain_name(name):
            raise SourceError(f"{path} names {name!r}, which should be a bare name, with no folder.")
    return found


def _image_files(folder: Path, found: _Tuple) -> list[str]:
    return [f"{folder}/JPEGImages/{found.category}/{name}" for name in found.images]

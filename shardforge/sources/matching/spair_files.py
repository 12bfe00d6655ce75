"""SPair-71k's layouts, pair files and triplet files."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from shardforge.errors import SourceError
from shardforge.sources.base import read_file
from shardforge.sources.matching.base import is_plain_name
from shardforge.sources.values import MAX_TEXT_BYTES, read_lines

_Points = list[tuple[float, float]]


class Correspondence(NamedTuple):
    """Two or three images' file names, and for each its keypoints, which correspond by position."""

    category: str
    images: list[str]
    points: list[_Points]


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


def read_layout(path: Path) -> list[tuple[str, str]]:
    """Return each pair's id without its class, and that class."""
    pairs = []
    for number, line in read_lines(path, "layout file"):
        pair_id, _, category = line.rpartition(":")
        if not (is_plain_name(pair_id) and is_plain_name(category)):
            raise SourceError(f"{path}, line {number}: found {line[:80]!r}, not <number>-<source>-<target>:<class>.")
        pairs.append((pair_id, category))
    return pairs


def read_pair(path: str, category: str, difficulty: Mapping[Any, int]) -> Correspondence | None:
    """Return None if the pair has another difficulty."""
    content = _read_json(path)
    pair = _convert(path, content, _Pair)
    if pair.category != category:
        raise SourceError(f"{path} has the category {pair.category!r}, but the layout says {category!r}.")
    for name, wanted in difficulty.items():
        if _convert(f"{path}, {name}", content.get(name), int) != wanted:
            return None
    return _checked(path, Correspondence(category, [pair.src_imname, pair.trg_imname], [pair.src_kps, pair.trg_kps]))


def read_triplet(path: str) -> Correspondence:
    triplet = _convert(path, _read_json(path), _Triplet)
    stems = triplet.filename.partition(":")[0].removesuffix(".json").split("-")[1:]
    points = [triplet.im1_kpts, triplet.im2_kpts, triplet.im3_kpts]
    if len(stems) != len(points):
        raise SourceError(f"{path}: filename is {triplet.filename!r}, not <id>-<image>-<image>-<image>.")
    return _checked(path, Correspondence(triplet.category, [f"{stem}.jpg" for stem in stems], points))


def _read_json(path: str) -> Any:
    data = read_file(path, "annotation file", MAX_TEXT_BYTES)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{path} is not valid JSON ({error}). Correct or restore it.") from None


def _convert(place: str, content: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(content, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SourceError(f"{place}: {error}. Correct or restore it.") from None


def _checked(path: str, found: Correspondence) -> Correspondence:
    if len(set(lengths := [len(each) for each in found.points])) > 1:
        raise SourceError(f"{path} has lists of {lengths} keypoints. They correspond by position, so must be as long.")
    if not math.isfinite(sum(x + y for each in found.points for x, y in each)):
        raise SourceError(f"{path} has a keypoint that is not a finite number. Correct it.")
    for name in (found.category, *found.images):
        if not is_plain_name(name):
            raise SourceError(f"{path} names {name!r}, which should be a bare name, with no folder.")
    return found

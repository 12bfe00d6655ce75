"""PascalVOC 2011's objects, with the Berkeley keypoint annotations."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from shardforge.errors import SourceError
from shardforge.options import options
from shardforge.registry import SOURCES, register
from shardforge.sources.base import Catalog, existing, key_prefix
from shardforge.sources.keypoint_objects import Absences, KeypointObject, MatchingSource, is_plain_name
from shardforge.sources.voc_split_file import read_split

_USUAL_VOC_FOLDERS = ("VOC2011", "VOCdevkit/VOC2011", "TrainVal/VOCdevkit/VOC2011")
_LISTED_PATH = re.compile(r"(\w[\w -]*)/((\d{4})_[\w-]+)_(\d{1,6})\.xml")
_LAST_PERSON_YEAR = 2008


class _Listed(NamedTuple):
    path: str
    class_name: str
    image_id: str
    year: int
    number: int


@register(group=SOURCES)
@options
class VocKeypoints(MatchingSource):
    """`path` holds `annotations/<class>/`. `voc` (with JPEGImages and Annotations) and `split_file` start there too."""

    voc: Path | None = None
    split_file: Path = Path("voc2011_pairs.npz")
    exclude_willow_classes: bool = False

    def scan(self, root: Path) -> Catalog:
        folder = existing(root, self.path, "dataset folder")
        split_file = existing(folder, self.split_file, "split file")
        listed = [_parse_listed(split_file, path) for path in read_split(split_file, self.split)]
        classes, counts = sorted({each.class_name for each in listed}), Counter[str]()
        usual = next((name for name in _USUAL_VOC_FOLDERS if (folder / name).is_dir()), _USUAL_VOC_FOLDERS[0])
        voc = existing(folder, self.voc or usual, "VOC folder")
        annotations = existing(folder, "annotations", "folder of keypoint annotations")
        entries = self._entries(listed, classes, voc, annotations, key_prefix(root, annotations), counts)
        return Catalog(classes, entries, counts=counts)

    def _entries(
        self, listed: list[_Listed], classes: list[str], voc: Path, annotations: Path, prefix: str, counts: Counter[str]
    ) -> Iterator[KeypointObject]:
        absences = Absences(self, "objects")
        for each in listed:
            if reason := self._excluded(each):
                counts[f"objects dropped: {reason}"] += 1
            elif absences.lacks(scene := voc / "Annotations" / f"{each.image_id}.xml"):
                continue
            elif _is_hard(scene, each):
                counts["objects dropped: difficult, occluded or truncated"] += 1
            elif not absences.lacks(path := annotations / each.path):
                image_id, bounds, points, names = _read_object(path)
                if not absences.lacks(image := voc / "JPEGImages" / f"{image_id}.jpg"):
                    label = classes.index(each.class_name), each.class_name
                    yield KeypointObject(
                        prefix + each.path, str(image), *label, self.height_width, points, names, bounds
                    )
        absences.settle(len(listed), counts)

    def _excluded(self, listed: _Listed) -> str | None:
        if listed.class_name == "person" and listed.year > _LAST_PERSON_YEAR:
            return f"a person from after {_LAST_PERSON_YEAR}"
        is_in_willow = listed.class_name in ("car", "motorbike") and listed.year == 2007
        if self.exclude_willow_classes and self.split == "train" and is_in_willow:
            return "a car or motorbike from 2007"
        return None


def _parse_listed(split_file: Path, path: str) -> _Listed:
    if not (match := _LISTED_PATH.fullmatch(path.replace("\\", "/"))):
        raise SourceError(f"{split_file} lists {path!r}, but its paths must look like aeroplane/2008_002773_8.xml.")
    return _Listed(match[0], match[1], match[2], int(match[3]), int(match[4]))


def _is_hard(path: Path, listed: _Listed) -> bool:
    objects = _parse(path).findall("object")
    if len(objects) < max(listed.number, 1):
        raise SourceError(
            f"{path} has {len(objects)} objects, so {listed.path} is not one of them. Use VOC2011's file."
        )
    # Number 0 reads the last object. It is an accident, but the published splits' sizes depend on it.
    flags = {
        tag: objects[listed.number - 1].findtext(tag, "").strip() for tag in ("difficult", "occluded", "truncated")
    }
    return any(_number(path, tag, text or "0") for tag, text in flags.items())


def _read_object(path: Path) -> tuple[str, tuple[float, float, float, float], list[tuple[float, float]], list[str]]:
    """Return the image's id, the object's bounds, and its keypoints with their names."""
    root = _parse(path)
    image_id, bounds = root.findtext("image", "").strip(), root.find("visible_bounds")
    if not is_plain_name(image_id) or bounds is None:
        raise SourceError(f"{path} needs an <image> with the image's id, and <visible_bounds>.")
    left, top, width, height = (_number(path, name, bounds.get(name)) for name in ("xmin", "ymin", "width", "height"))
    keypoints = root.findall("keypoints/keypoint")
    points = [(_number(path, "x", each.get("x")), _number(path, "y", each.get("y"))) for each in keypoints]
    if "" in (names := [each.get("name", "").strip() for each in keypoints]):
        raise SourceError(f"{path} has a keypoint without a name. Keypoints are matched by name, so give it one.")
    return image_id, (left, top, width, height), points, names


def _parse(path: Path) -> Element:
    try:
        return ElementTree.fromstring(path.read_bytes())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise SourceError(f"{path} is not valid XML ({error}). Correct or restore it.") from None


def _number(path: Path, name: str, text: str | None) -> float:
    try:
        if math.isfinite(value := float(text or "")):
            return value
    except ValueError:
        pass
    raise SourceError(f"{path}: {name} is {'absent' if text is None else repr(text)}, but it should be a number.")

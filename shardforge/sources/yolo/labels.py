"""One image with its YOLO label file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from reprlib import repr as brief

import numpy as np

from shardforge.imaging.decode import Picture
from shardforge.sources.base import Entry, blame
from shardforge.sources.objects import Masks, Object, check_count, detection_sample
from shardforge.sources.orientation import Exif, annotated_pixels
from shardforge.sources.values import number, read_lines
from shardforge.structures import DataSample

# An object may reach past the image, but a value beyond these is in pixels or percent.
_LOWEST, _HIGHEST = -1, 2
_SEPARATORS = re.compile(r",?\s+|;\s*")


@dataclass
class YoloRules:
    """What all of a split's samples depend on. `digest` stands for the part that comes from files."""

    class_numbers: dict[int, int]
    values_per_keypoint: int
    flip_indices: np.ndarray | None
    digest: bytes
    masks: Masks
    exif: Exif


@dataclass(slots=True)
class YoloImage(Entry):
    """An image without a `label_path` shows no objects."""

    label_path: str | None
    rules: YoloRules

    def files(self) -> Sequence[str]:
        return (self.path, self.label_path) if self.label_path else (self.path,)

    def content(self) -> bytes:
        return self.rules.digest

    def sample(self, picture: Picture, labels: Sequence[int], counts: Counter[str]) -> DataSample:
        lines = read_lines(self.label_path, "label file") if self.label_path else []
        with blame(self.key):
            image = annotated_pixels(picture, self.rules.exif, counts)
        with blame(self.label_path):
            check_count(len(lines))
            objects = []
            for at, line in lines:
                if text := line.partition("#")[0].strip(" \t,;"):
                    with blame(f"{self.label_path}:{at}"):
                        objects.append(self._object(f"line {at}", _numbers(text), *image.shape[:2]))
            return detection_sample(image, self.key, objects, labels, counts, self.rules.masks, self.rules.flip_indices)

    def _object(self, place: str, numbers: list[float], height: int, width: int) -> Object:
        rules, (given_class, *values) = self.rules, numbers
        if (class_number := rules.class_numbers.get(given_class)) is None:  # type: ignore[call-overload]
            raise ValueError(
                f"the class {given_class:g} is not among the {len(rules.class_numbers)} that are named, which count "
                f"from {min(rules.class_numbers)}"
            )
        keypoints = None
        if rules.flip_indices is not None:
            values, keypoints = values[:4], self._keypoints(values[4:], rules.flip_indices.shape[1], height, width)
        if len(values) < 4 or len(values) % 2:
            raise ValueError(
                f"it has {len(values)} numbers after the class. A box has 4 (centre x, centre y, width, height), and "
                "a polygon 3 or more pairs; keypoints need `kpt_shape` in the data file"
            )
        _check_shares(values)
        if len(values) == 4:
            x, y, across, down = values[0] * width, values[1] * height, values[2] * width / 2, values[3] * height / 2
            return Object(place, class_number, (x - across, y - down, x + across, y + down), keypoints=keypoints)
        points = np.reshape(values, (-1, 2)) * (width, height)
        box = *points.min(axis=0).tolist(), *points.max(axis=0).tolist()
        return Object(place, class_number, box, segmentation=[points.ravel().tolist()])

    def _keypoints(self, values: list[float], count: int, height: int, width: int) -> np.ndarray:
        each = self.rules.values_per_keypoint
        if len(values) != count * each:
            raise ValueError(f"it has {len(values)} numbers after the box, but kpt_shape asks for {count} × {each}")
        given = np.reshape(values, (count, each))
        _check_shares(given[:, :2].ravel().tolist())
        # Without a visibility, a point that was not labelled is at 0, 0 or below.
        is_placed = (given[:, :2] >= 0).all(axis=1) & given[:, :2].any(axis=1)
        return np.column_stack([given[:, :2] * (width, height), given[:, 2] if each == 3 else 2 * is_placed])


def _numbers(line: str) -> list[float]:
    words = _SEPARATORS.split(line)
    # Between spaces, a comma is a decimal one: no value here reaches a thousand.
    words = line.split(",") if len(words) == 1 else [word.replace(",", ".") for word in words]
    return [number(word, "each value") for word in words]


def _check_shares(values: list[float]) -> None:
    if min(values, default=0) < _LOWEST or max(values, default=0) > _HIGHEST:
        raise ValueError(f"coordinates must be shares of the image's sides, from 0 to 1, but these are {brief(values)}")

"""COCO's JSON format: boxes, and optionally masks and keypoints."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from shardforge.errors import SourceError
from shardforge.imaging.decode import Picture
from shardforge.options import options
from shardforge.registry import SOURCES, register
from shardforge.sources.base import Catalog, Entry, Source, existing, key_prefix
from shardforge.sources.coco_masks import segmentation_runs
from shardforge.structures import DataSample, InstanceData, RunLengthMasks


@register(group=SOURCES)
@options
class Coco(Source):
    """The images in the folder `images`, as the file `annotations` describes them.

    `keypoints` defaults to whether the file has any. `drop_empty` leaves out images that have no annotation.
    """

    task = "detection"

    images: Path
    annotations: Path
    masks: bool = False
    keypoints: bool | None = None
    drop_empty: bool = False
    exif: Literal["auto", "apply", "ignore"] = "auto"

    def scan(self, root: Path) -> Catalog:
        path = existing(root, self.annotations, "annotation file")
        try:
            content = json.loads(path.read_bytes())
            categories = content["categories"]
            names = [str(category["name"]) for category in categories]
            numbers = {category["id"]: number for number, category in enumerate(categories)}
            by_image: dict[Any, list[dict[str, Any]]] = {image["id"]: [] for image in content["images"]}
            counts: Counter[str] = Counter()
            for annotation in content.get("annotations", ()):
                if annotation["image_id"] not in by_image:
                    counts["annotations dropped: image not listed"] += 1
                elif not annotation.get("bbox"):
                    counts["annotations dropped: no box"] += 1
                else:
                    by_image[annotation["image_id"]].append(annotation)
        except (KeyError, TypeError, ValueError) as error:
            problem = f"an entry lacks {error}" if isinstance(error, KeyError) else error
            raise SourceError(f"{path} is not a COCO annotation file: {problem}.") from None
        points = max((len(each.get("keypoints", ())) // 3 for group in by_image.values() for each in group), default=0)
        if self.keypoints and not points:
            raise SourceError(f"{path} has no keypoints. Use a file such as person_keypoints_train2017.json.")
        points *= self.keypoints is not False
        shared = _File(
            path, self, numbers, np.array([_mirrored(each.get("keypoints", ()), points) for each in categories])
        )

        def entries() -> Iterator[Entry]:
            folder = existing(root, self.images, "image folder")
            prefix = key_prefix(root, folder)
            for image in content["images"]:
                if by_image[image["id"]] or not self.drop_empty:
                    name = image["file_name"]
                    yield _CocoImage(prefix + name, os.path.join(folder, name), image, by_image[image["id"]], shared)
                else:
                    counts["images dropped: no annotation"] += 1

        return Catalog(names, entries(), class_facts={"categories": categories}, counts=counts)


@dataclass
class _File:
    path: Path
    source: Coco
    class_numbers: dict[Any, int]
    flip_indices: np.ndarray


@dataclass(slots=True)
class _CocoImage(Entry):
    record: dict[str, Any]
    annotations: list[dict[str, Any]]
    file: _File

    def content(self) -> Any:
        return self.record, self.annotations

    def sample(self, picture: Picture, labels: Sequence[int], counts: Counter[str]) -> DataSample:
        try:
            image = self._pixels(picture)
            objects, crowds = (
                self._instances(
                    [each for each in self.annotations if bool(each.get("iscrowd")) == crowd], image, labels, counts
                )
                for crowd in (False, True)
            )
        except (KeyError, TypeError, ValueError) as error:
            problem = f"an annotation lacks {error}" if isinstance(error, KeyError) else error
            raise SourceError(f"{self.file.path}, image {self.record['id']} ({self.key}): {problem}.") from None
        meta = {"img_id": self.record["id"]}
        return DataSample(metainfo=meta, image=image, gt_instances=objects, ignored_instances=crowds)

    def _pixels(self, picture: Picture) -> np.ndarray:
        exif, recorded = self.file.source.exif, (self.record.get("height"), self.record.get("width"))
        image = picture.pixels if exif == "ignore" else picture.upright()
        if exif == "auto" and picture.orientation != 1 and not recorded == image.shape[:2] != picture.pixels.shape[:2]:
            raise ValueError(
                f"it has EXIF orientation {picture.orientation}, and nothing shows whether it was annotated upright. "
                "Set `exif: apply` in the source if it was, or `exif: ignore` if not"
            )
        if None not in recorded and recorded != image.shape[:2]:
            raise ValueError(
                f"annotated as {recorded[1]}×{recorded[0]}, but the file is {image.shape[1]}×{image.shape[0]}"
            )
        return image

    def _instances(
        self, annotations: list[dict[str, Any]], image: np.ndarray, labels: Sequence[int], counts: Counter[str]
    ) -> InstanceData:
        height, width, _ = image.shape
        given = np.array([each["bbox"] for each in annotations], np.float32).reshape(len(annotations), 4)
        if not np.isfinite(given).all():
            raise ValueError("a box holds something that is not a finite number")
        given[:, 2:] += given[:, :2]
        boxes = given.clip(0, np.array([width, height] * 2, np.float32))
        kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        clipped = (np.abs(boxes - given) > 0.01).any(axis=1) & kept
        counts.update({"boxes clipped to the image": int(clipped.sum()), "boxes dropped: empty": int((~kept).sum())})
        boxes, annotations = boxes[kept], [each for each, keep in zip(annotations, np.ravel(kept)) if keep]

        if unknown := [
            each["category_id"] for each in annotations if each["category_id"] not in self.file.class_numbers
        ]:
            raise ValueError(f"the category_id {unknown[0]!r} is not among the file's categories")
        classes = [self.file.class_numbers[each["category_id"]] for each in annotations]
        box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        instances = InstanceData(
            bboxes=boxes,
            labels=np.array([labels[number] for number in classes], np.int64),
            area=np.array([each.get("area", area) for each, area in zip(annotations, box_areas)], np.float32),
        )
        if self.file.source.masks:
            runs = [segmentation_runs(each["segmentation"], height, width, counts) for each in annotations]
            instances.masks = RunLengthMasks(height, width, runs)
        if points := self.file.flip_indices.shape[-1]:
            instances.keypoints = np.zeros((len(annotations), points, 3), np.float32)
            for row, annotation in zip(instances.keypoints, annotations):
                values = np.reshape(annotation.get("keypoints", ()), (-1, 3))
                row[: len(values)] = values
            instances.flip_indices = self.file.flip_indices[classes]
        return instances


def _mirrored(names: Sequence[str], count: int) -> np.ndarray:
    """For each of `count` keypoints, the one whose name has left and right swapped, or else itself."""
    numbers = {name.lower(): number for number, name in enumerate(names[:count])}
    indices = np.arange(count, dtype=np.int16)
    for name, number in numbers.items():
        indices[number] = numbers.get(re.sub("left|right", lambda side: _OTHER_SIDE[side[0]], name), number)
    return indices


_OTHER_SIDE = {"left": "right", "right": "left"}

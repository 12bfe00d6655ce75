"""Regrouping a COCO file's annotations into one small JSON record for each image.

The annotations are visited in the file's order, and only their texts are moved. Visiting them image by image would
miss the processor's cache at every step, and take more than ten times as long for ten times the file.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from shardforge.errors import SourceError
from shardforge.sources.coco_file import NULL, Annotation, Id, Image, Positions, is_empty

_decode_box = msgspec.json.Decoder(tuple[float, float, float, float]).decode
_encode = msgspec.json.Encoder().encode


def locates(annotation: Annotation) -> bool:
    """Whether it says where its object is."""
    return not (is_empty(annotation.bbox) and is_empty(annotation.segmentation))


def owners_of(path: Path, images: list[Image], ids: list[Id], counts: Counter[str]) -> np.ndarray:
    """Return the position of the image that each of the annotations' `ids` names, or -1."""
    positions = Positions(image.id for image in images)
    spread: Any = slice(None)
    if set(map(type, ids)) == {int} and (numbers := np.array(ids)).dtype == np.int64:
        distinct, spread = np.unique(numbers, return_inverse=True)  # Sorting is kinder to the cache than look-ups.
        ids = distinct.tolist()
    owners = np.fromiter(map(positions.__getitem__, ids), np.int64)[spread]
    if unlisted := int((owners < 0).sum()):
        if unlisted == len(owners) and images:
            raise SourceError(
                f"No annotation in {path} belongs to a listed image: one has the image_id "
                f"{ids[0]!r}, and the first image has the id {images[0].id!r}."
            )
        counts["annotations dropped: image not listed"] += unlisted
    return owners


def reduce_to_text(annotations: list[Any], masks: bool, keypoints: bool) -> None:
    """Replace each annotation with the JSON of the parts that are needed, freeing it and at last the file's bytes."""
    for number, each in enumerate(annotations):
        each.image_id = None
        if not keypoints:
            each.keypoints = NULL
        if each.segmentation is not NULL and ((not masks and _needs_no_mask(each)) or is_empty(each.segmentation)):
            each.segmentation = NULL
        annotations[number] = _encode(each)


def records(images: list[Image], texts: list[Any], owners: np.ndarray) -> Iterator[bytes]:
    """Yield `[[id, height, width], [annotation, …]]` for each image."""
    order = np.sort(owners << 32 | np.arange(len(owners)))
    bounds = np.searchsorted(order, np.arange(len(images) + 1) << 32).tolist()
    texts = np.fromiter(texts, object, len(texts))[order & 0xFFFFFFFF].tolist()
    for image, (start, stop) in zip(images, pairwise(bounds)):
        yield b"[%b,[%b]]" % (_encode((image.id, image.height, image.width)), b",".join(texts[start:stop]))


def _needs_no_mask(annotation: Annotation) -> bool:
    """Whether the box and the area are plainly there, so that the segmentation need not be kept."""
    try:
        is_turned = annotation.attributes is not NULL and b'"rotation"' in bytes(annotation.attributes)
        return _decode_box(annotation.bbox)[2] > 0 and annotation.area > 0 and not is_turned
    except (TypeError, ValueError):
        return False

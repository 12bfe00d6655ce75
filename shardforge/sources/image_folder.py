"""One folder of images for each class, as in ImageNet."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shardforge.errors import MissingFileError
from shardforge.imaging.decode import Picture
from shardforge.options import options
from shardforge.registry import SOURCES, register
from shardforge.sources.base import Catalog, Entry, Source, existing, key_prefix
from shardforge.structures import DataSample

IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


@register(group=SOURCES)
@options
class ImageFolder(Source):
    """The subfolders of `images` are the classes, and the image files anywhere below each are its samples."""

    task = "classification"
    sorts_classes = True

    images: Path = Path()
    exif: Literal["apply", "ignore"] = "apply"

    def scan(self, root: Path) -> Catalog:
        folder = existing(root, self.images, "image folder")
        children = _visible(folder)
        classes = [child.name for child in children if child.is_dir()]
        if not classes:
            raise MissingFileError(f"{folder} has no subfolders. ImageFolder needs one for each class.")
        counts: Counter[str] = Counter()
        if loose := sum(child.name.lower().endswith(IMAGE_EXTENSIONS) and not child.is_dir() for child in children):
            counts["images dropped: in no class folder"] = loose
        prefix = key_prefix(root, folder)
        entries = (
            _Photo(f"{prefix}{name}/{relative}", path, number, self.exif == "apply")
            for number, name in enumerate(classes)
            for relative, path in find_images(folder / name, counts)
        )
        return Catalog(classes, entries, counts=counts)


def find_images(folder: Path, counts: Counter[str], ancestors: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Yield the relative and the full path of each image below `folder`, following links but not their loops."""
    if (real := os.path.realpath(folder)) in ancestors:
        return
    for child in _visible(folder):
        if child.is_dir():
            for relative, path in find_images(Path(child.path), counts, (*ancestors, real)):
                yield f"{child.name}/{relative}", path
        elif child.name.lower().endswith(IMAGE_EXTENSIONS):
            yield child.name, child.path
        else:
            counts[f"files passed over: {os.path.splitext(child.name)[1].lower() or 'no'} extension"] += 1


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as children:
        kept = (child for child in children if not child.name.startswith(".") and child.name != "__MACOSX")
        return sorted(kept, key=lambda child: child.name)


@dataclass(slots=True)
class _Photo(Entry):
    class_number: int
    applies_exif: bool

    def content(self) -> int:
        return self.class_number

    def sample(self, picture: Picture, labels: Sequence[int], counts: Counter[str]) -> DataSample:
        image = picture.upright() if self.applies_exif else picture.pixels
        return DataSample(image=image, gt_label=labels[self.class_number])

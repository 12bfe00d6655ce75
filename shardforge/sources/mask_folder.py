"""A folder of images and a folder of masks, for semantic segmentation."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from shardforge.errors import MissingFileError, SourceError, at
from shardforge.options import options
from shardforge.registry import SOURCES, register
from shardforge.sources.base import BadEntry, Catalog, Entry, Source, existing, key_prefix
from shardforge.sources.files import IMAGE_EXTENSIONS, Stems, find_files, folded, stem_of
from shardforge.sources.label_maps import IGNORED, Coding, MaskedImage
from shardforge.sources.orientation import Exif
from shardforge.sources.values import ClassNames, class_name, class_names

_COLOUR = re.compile(r"#[0-9a-fA-F]{6}")
_LEVEL = re.compile(r"-?[0-9]{1,10}")


@register(group=SOURCES)
@options
class MaskFolder(Source):
    """Each image below `images` has the mask at the same relative path below `masks`, but for suffix and extension.

    `classes` lists the names of the values 0, 1, …, or maps values or "#rrggbb" colours to names. `ignore` lists the
    values of pixels that have no label; by default that is 255, unless it is a class.
    """

    task = "segmentation"

    images: Path
    masks: Path
    classes: ClassNames | dict[str, str]
    ignore: list[str] | str | None = None
    image_suffix: str = ""
    mask_suffix: str = ""
    exif: Exif = "auto"

    def __post_init__(self) -> None:
        self.ignore = [self.ignore] if isinstance(self.ignore, str) else self.ignore
        for name, values in (("classes", self.classes), ("ignore", self.ignore)):
            for value in values if isinstance(values, dict if name == "classes" else list) else ():
                if not (_LEVEL.fullmatch(value) or _COLOUR.fullmatch(value)):
                    with at(name):
                        raise ValueError(f'MaskFolder: {value!r} is neither a whole number nor a colour, "#rrggbb".')

    def scan(self, root: Path) -> Catalog:
        if isinstance(self.classes, dict):
            by_value = {value: class_name(name) for value, name in self.classes.items()}
            names = list(dict.fromkeys(by_value.values()))
            numbers = {name: number for number, name in enumerate(names)}
            meanings = {value: numbers[name] for value, name in by_value.items()}
        else:
            names = class_names(root, self.classes)
            meanings = {str(number): number for number in range(len(names))}
        if not names:
            raise SourceError("MaskFolder: `classes` is empty. Name the class of each value in the masks.")
        ignores_255 = self.ignore is None and "255" not in meanings and any(map(_LEVEL.fullmatch, meanings))
        meanings |= dict.fromkeys(["255"] if ignores_255 else self.ignore or (), IGNORED)
        coding = Coding(
            levels={int(value): number for value, number in meanings.items() if value[0] != "#"},
            colours={int(value[1:], 16): number for value, number in meanings.items() if value[0] == "#"},
            doubts_255=ignores_255 and len(names) <= 2,
        )
        folders = existing(root, self.images, "image folder"), existing(root, self.masks, "mask folder")
        counts: Counter[str] = Counter()
        return Catalog(names, self._entries(root, *folders, coding, counts), counts=counts)

    def _entries(
        self, root: Path, folder: Path, mask_folder: Path, coding: Coding, counts: Counter[str]
    ) -> Iterator[Entry]:
        images = list(find_files(folder, IMAGE_EXTENSIONS, counts))
        masks = [each for each in find_files(mask_folder, IMAGE_EXTENSIONS) if _without(each, self.mask_suffix)]
        if folder == mask_folder and not self.mask_suffix:  # Then only the format tells them apart.
            photos = {each for each in masks if self.image_suffix and _without(each, self.image_suffix)}
            masks = [each for each in masks if each.lower().endswith(".png") and each not in photos]
        elif folder.is_relative_to(mask_folder) and folder != mask_folder:
            masks = [each for each in masks if not (mask_folder / each).is_relative_to(folder)]
        mask_paths, stems, unused = {f"{mask_folder}/{each}" for each in masks}, Stems(masks), set(masks)
        prefix = key_prefix(root, folder)

        for image in images:
            if (path := f"{folder}/{image}") in mask_paths:
                continue
            if not (stem := _without(image, self.image_suffix)):
                counts[f"images passed over: name does not end in {self.image_suffix}"] += 1
                continue
            found = stems.matching(stem + self.mask_suffix) or stems.matching(image + self.mask_suffix)
            unused.difference_update(found)
            if len(found) == 1:
                yield MaskedImage(prefix + image, path, f"{mask_folder}/{found[0]}", coding, self.exif)
            elif found:
                error = SourceError(f"{path} has two masks, {found[0]} and {found[1]}. Remove one.")
                yield BadEntry(prefix + image, path, error)
            else:
                wanted = f"{mask_folder}/{stem}{self.mask_suffix}.png"
                missing = MissingFileError(f"The mask {wanted} does not exist. Check `mask_suffix`, or remove {image}.")
                yield BadEntry(prefix + image, path, missing)
        counts["masks passed over: no image"] += len(unused)


def _without(file: str, suffix: str) -> str | None:
    """Return a file's stem less `suffix`, or None if it does not end so."""
    stem = stem_of(file)
    kept = len(stem) - len(suffix)
    return stem[:kept] if kept > 0 and folded(stem[kept:]) == folded(suffix) else None

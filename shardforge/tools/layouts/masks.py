"""A folder of images with a folder of masks."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from shardforge.compiler.executor import ThreadExecutor
from shardforge.cores import usable_cores
from shardforge.errors import SourceError
from shardforge.sources.files import find_files, stem_of
from shardforge.sources.label_maps import codes_of, read_mask
from shardforge.sources.values import class_names
from shardforge.tools.layouts.base import Layout, Options, Relative, places
from shardforge.tools.layouts.split_names import by_split
from shardforge.tools.layouts.tree import Tree, holds_masks, probes

_EXTENSIONS = (".png", ".tif", ".tiff", ".bmp", ".gif")
_VOC_FOLDERS = ("SegmentationClass", "SegmentationObject")
_CLASS_LISTS = ("classes.txt", "class_names.txt", "labels.txt")
_SUFFIX = re.compile(r"[_.-][A-Za-z]+$")
_MAX_CLASSES = 255


def mask_layouts(tree: Tree) -> Iterator[Layout]:
    found: dict[Relative, Options] = {}
    for folder, names in tree.having(*_EXTENSIONS):
        if not holds_masks(folder) or folder.name in _VOC_FOLDERS:
            continue
        if holds_masks(Relative(folder.name)) and _is_one_of_many_classes(tree, folder):
            continue
        stems = [stem_of(name) for name in probes(names)]
        ending = match[0] if (match := _SUFFIX.search(stems[0])) else ""
        for suffix in dict.fromkeys(["", ending] if all(stem.endswith(ending) for stem in stems) else [""]):
            pairs = tree.annotated([(folder, [f"{stem.removesuffix(suffix)}.png" for stem in stems])])
            for masks, images in pairs.items():
                # Folders such as with_mask/ and without_mask/ are classes, even if their files are numbered alike.
                if not holds_masks(Relative(*(part for part in images.parts if part not in masks.parts))) and (
                    holds_masks(Relative(*(part for part in masks.parts if part not in images.parts)))
                ):
                    source = {"type": "MaskFolder", "images": images, "masks": masks}
                    found.setdefault(masks, source | ({"mask_suffix": suffix} if suffix else {}))
    for group in by_split(found):
        splits = {split: source for split, (_, source) in group.items()}
        classes = partial(_classes, tree, [masks for masks, _ in group.values()])
        yield Layout("masks", f"class masks in {places(group)}", splits, complete=classes)


def _is_one_of_many_classes(tree: Tree, folder: Relative) -> bool:
    """Such as face_mask/ beside hat/ and scarf/, with files that are numbered alike."""
    others = [each for each in tree.children[folder.parent] if each in tree.with_images and each != folder]
    plain = [each for each in others if not holds_masks(Relative(each.name))]
    return len(plain) > 1 and not any(re.search(r"im(age|g)|rgb|photo|frame", each.name.lower()) for each in plain)


def _classes(tree: Tree, folders: list[Relative]) -> tuple[Options, str]:
    """Read every mask, since one value that the recipe lacks would stop the build."""
    paths = [f"{tree.root / each}/{file}" for each in folders for file in find_files(tree.root / each, _EXTENSIONS)]
    levels, colours = set[int](), set[int]()
    for mask, (is_colour, values) in zip(paths, ThreadExecutor(usable_cores()).map(_values_in, paths)):
        (colours if is_colour else levels).update(values)
        if max(len(levels - {255}), len(colours)) > _MAX_CLASSES - 1:
            raise SourceError(
                f"{mask} and the masks before it have {_MAX_CLASSES} or more values, as blurred or lossy masks do. "
                "If these are classes, write a recipe with the source MaskFolder."
            )
    remark = "No file names the classes, so they are called by their values in the masks. Rename them in `classes`."
    if colours:
        names = [f"#{colour:06x}" for colour in sorted(colours | {level * 0x010101 for level in levels})]
        return {"classes": dict(zip(names, names))}, remark
    if 255 in levels and levels <= {0, 255}:
        return {"classes": {0: "background", 255: "object"}}, ""
    ignored, levels = " The value 255 marks pixels to ignore." * (255 in levels), levels - {255}
    for path in tree.nearest(folders[0], _CLASS_LISTS):
        if max(levels, default=0) < len(class_names(tree.root, Path(path))):
            return {"classes": path}, ignored.strip()
    return {"classes": {level: str(level) for level in sorted(levels)}}, remark + ignored


def _values_in(path: str) -> tuple[bool, list[int]]:
    try:
        values, _ = read_mask(path, "ignore")
    except ValueError:  # The build reports it with its sample.
        return False, []
    codes, are_colours = codes_of(values)
    return are_colours, np.unique(codes).tolist()

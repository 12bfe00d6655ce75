"""A folder of images for each class, with or without a folder for each split above them."""

import re
from collections.abc import Iterator
from functools import partial

from shardforge.sources.files import IMAGE_EXTENSIONS
from shardforge.tools.layouts.base import Layout, Options, Relative, place, places
from shardforge.tools.layouts.split_names import by_split, split_in
from shardforge.tools.layouts.tree import Tree

_SPLIT = re.compile(r"(train(ing|val)?|val(id(ation)?)?|test(ing)?)\d*")
# Such a folder is part of some other layout. To take it for a class would give labels that mean nothing.
_ROLE = re.compile(rf"(jpeg)?images?|imgs?|masks?|labels?|annotations?|{_SPLIT.pattern}")


def class_folder_layouts(tree: Tree) -> Iterator[Layout]:
    folder = Relative()
    while len(inside := _with_images(tree, folder)) == 1 and not _SPLIT.fullmatch(inside[0].name.lower()):
        folder = inside[0]  # An archive's own folder.
    named = [each for each in inside if split_in(Relative(each.name))]
    splits = {each: None for each in named if _holds_classes(tree, each, at_least=1 + (split_in(each) == "train"))}
    if not splits and _holds_classes(tree, folder, at_least=2):
        strays = partial(_strays, tree, [folder])
        yield Layout(
            "folders", f"a folder for each class in {place(folder)}", {"train": _source(folder)}, complete=strays
        )
    for group in by_split(splits):
        sources = {split: _source(path) for split, (path, _) in group.items()}
        strays = partial(_strays, tree, [path for path, _ in group.values()])
        yield Layout("folders", f"a folder for each class in {places(group)}", sources, complete=strays)
    if splits:
        tree.remarks += (
            f"Passed over {each}: it is no split of class folders." for each in inside if each not in splits
        )


def _strays(tree: Tree, folders: list[Relative]) -> tuple[Options, str]:
    empty = [each for folder in folders for each in tree.children[folder] if each not in tree.with_images]
    remark = f"Folders with no image, such as {''.join(map(str, empty[:1]))}, count as classes. Move any that is none."
    return {}, remark if empty else ""


def _source(folder: Relative) -> Options:
    return {"type": "ImageFolder", "images": folder}


def _with_images(tree: Tree, folder: Relative) -> list[Relative]:
    return [each for each in tree.children[folder] if each in tree.with_images]


def _holds_classes(tree: Tree, folder: Relative, at_least: int) -> bool:
    """One class may be called `train`, as in VOC and CIFAR-100, if it holds images itself and has many others."""
    classes = _with_images(tree, folder)
    roles = [each for each in classes if _ROLE.fullmatch(each.name.lower())]
    is_vehicle = len(roles) == 1 < len(classes) - 1 and roles[0].name.lower() in ("train", "mask")
    has_own = is_vehicle and any(name.lower().endswith(IMAGE_EXTENSIONS) for name in tree.files[roles[0]])
    return len(classes) >= at_least and (not roles or has_own)

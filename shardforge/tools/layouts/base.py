"""A listing of the dataset's folder, and what a layout found in it says."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from shardforge.sources.files import IMAGE_EXTENSIONS, folded, path_parts, stem_of, visible

T = TypeVar("T")
Relative = PurePosixPath
Options = dict[str, Any]

SPLITS = ("train", "val", "test")
MAX_DEPTH = 8
_PROBES = 64
_NEARLY_ALL = 0.9
_SPLIT_WORD = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?![a-z])", re.IGNORECASE)


@dataclass
class Layout:
    """`splits` holds each split's source, as a recipe has it.

    `remedy` has options to add to a source that cannot be listed without them. `complete` reads, only once the layout
    is chosen, the options that take a pass over its files; it returns them with a remark.
    """

    kind: str
    what: str
    splits: dict[str, Options]
    has_keypoints: bool = False
    remedy: Options = field(default_factory=dict)
    complete: Callable[[], tuple[Options, str]] | None = None

    def with_masks(self) -> "Layout":
        splits = {name: source | {"masks": True} for name, source in self.splits.items()}
        return Layout(
            f"{self.kind}-masks", f"{self.what}, with instance masks", splits, False, self.remedy, self.complete
        )


class Tree:
    """The names of the files in each folder below `root`. `remarks` collects why something was passed over."""

    def __init__(self, root: Path) -> None:
        self.root, self.remarks = root, list[str]()
        self.has_unread_labels = False
        self.files: dict[Relative, list[str]] = {}
        self.children: dict[Relative, list[Relative]] = {}
        self._list(Relative(), ())

    def _list(self, folder: Relative, above: tuple[str, ...]) -> None:
        self.files[folder], self.children[folder] = [], []
        if (real := os.path.realpath(self.root / folder)) in above or len(above) > MAX_DEPTH:
            return
        try:
            found = visible(self.root / folder)
        except PermissionError:
            self.remarks.append(f"The folder {folder} cannot be read.")
            return
        for child in found:
            if os.path.isdir(child) if child.is_symlink() else child.is_dir():
                self.children[folder].append(folder / child.name)
                self._list(folder / child.name, (*above, real))
            else:
                self.files[folder].append(child.name)

    def pass_over(self, why: object) -> None:
        """Note a file that seems to hold labels, but cannot be used."""
        self.remarks.append(f"Passed over {why}")
        self.has_unread_labels = True

    def having(self, *extensions: str) -> Iterator[tuple[Relative, list[str]]]:
        """Yield each folder that directly holds such files, with their names."""
        for folder, files in self.files.items():
            if names := [name for name in files if name.lower().endswith(extensions)]:
                yield folder, names

    @cached_property
    def with_images(self) -> set[Relative]:
        """The folders that have images anywhere below them."""
        return {each for folder, _ in self.having(*IMAGE_EXTENSIONS) for each in (folder, *folder.parents)}

    @cached_property
    def _image_folders(self) -> dict[str, list[Relative]]:
        folders = defaultdict(list)
        for folder, names in self.having(*IMAGE_EXTENSIONS):
            for name in names:
                folders[folded(stem_of(name))].append(folder)
        return folders

    def images_for(self, names: Sequence[str], annotations: Relative) -> Relative | None:
        """Return the folder, of no other split than `annotations`, in which most of these file names lead to images."""
        by_parents, is_image = defaultdict[tuple[str, ...], Counter[Relative]](Counter), False
        for *parents, name in filter(None, map(path_parts, probes(names))):
            by_parents[tuple(parents)].update(self._image_folders.get(folded(stem_of(name)), ()))
            is_image = name.lower().endswith(IMAGE_EXTENSIONS)
        votes, split = Counter[Relative](), split_in(annotations)
        for written, found in by_parents.items():
            for folder, count in found.items():
                is_itself = is_image and folder == annotations  # Masks are images too.
                if not is_itself and (split is None or split_in(folder) in (split, None)):
                    votes[_without_ending(folder, written)] += count
        around = {annotations, *annotations.parents}

        def fitness(folder: Relative) -> tuple[int, ...]:
            """Folders of frames that are numbered alike can be told apart only by their names and places."""
            nearness = len(around.intersection([folder, *folder.parents]))
            is_namesake = folder.name == annotations.name
            return not holds_masks(folder), is_namesake, split_in(folder) == split, nearness, votes[folder]

        enough = _NEARLY_ALL * max(votes.values(), default=0)
        return max((folder for folder in votes if votes[folder] >= enough), key=fitness, default=None)

    def annotated(self, folders: Iterable[tuple[Relative, list[str]]]) -> dict[Relative, Relative]:
        """Map folders that have a file for each image to their images. Parallel subfolders count as their parents."""
        pairs = {}
        for folder, names in folders:
            if (images := self.images_for(names, folder)) is None:
                continue
            while images != folder and images.name == folder.name and not split_in(Relative(folder.name)):
                if not (images.parent.name and folder.parent.name):
                    break
                images, folder = images.parent, folder.parent
            pairs[folder] = images
        # Sibling folders that each keep labels beside their images are parts of one split, unless named as splits.
        beside = {each: 0 for each, images in pairs.items() if each == images and not split_in(Relative(each.name))}
        for parent, count in Counter(each.parent for each in beside if each.name).items():
            if count > 1 and all(each in beside for each in self.children[parent] if each in self.with_images):
                pairs = {each: pairs[each] for each in pairs if each.parent != parent} | {parent: parent}
        return pairs


def probes(values: Sequence[T]) -> Sequence[T]:
    """Return a few values from all over the list."""
    return values[:: len(values) // _PROBES + 1]


def holds_masks(folder: Relative) -> bool:
    return any(re.search(r"mask|label|annot|seg|trimap|truth|(?<![a-z])gt", part.lower()) for part in folder.parts[-3:])


@lru_cache(1 << 16)
def split_in(path: Relative) -> str | None:
    """Return the split that the last such word in a path stands for."""
    words = _SPLIT_WORD.findall(str(path))
    return next(split for split in SPLITS if words[-1].lower().startswith(split)) if words else None


def by_split(found: dict[Relative, T]) -> list[dict[str, tuple[Relative, T]]]:
    """Group the paths that differ only in a split's name, the largest group first. A path with none is `train`."""
    groups: dict[tuple[str, int], dict[str, tuple[Relative, T]]] = defaultdict(dict)
    for path, value in found.items():
        family, split = _SPLIT_WORD.sub("*", str(path)), split_in(path) or "train"
        number = next(number for number in range(len(found)) if split not in groups[family, number])
        groups[family, number][split] = path, value
    ordered = [{split: group[split] for split in SPLITS if split in group} for group in groups.values()]
    return sorted(ordered, key=lambda group: (-len(group), "train" not in group))


def places(group: dict[str, tuple[Relative, Any]]) -> str:
    return ", ".join(place(path) for path, _ in group.values())


def place(path: Relative) -> str:
    return str(path) if path.name else "the top folder"


def _without_ending(folder: Relative, parents: Sequence[str]) -> Relative:
    for name in reversed(parents):
        if folded(name) != folded(folder.name):
            break
        folder = folder.parent
    return folder

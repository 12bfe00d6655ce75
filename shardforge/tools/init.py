"""`shardforge init`: from a dataset's folder to a recipe that builds."""

import os
import shlex
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from shardforge.errors import MissingFileError, RecipeError, ShardforgeError, SourceError, suggest
from shardforge.registry import REGISTRY, SOURCES
from shardforge.sources.base import BadEntry
from shardforge.sources.matching.base import KeypointObject
from shardforge.tools.layouts import find_layouts
from shardforge.tools.layouts.base import Layout, Options, Tree
from shardforge.tools.recipe_draft import draft
from shardforge.tools.text import lines_text, some

_MAX_LISTED = 12
_KNOWN = (
    "init knows COCO JSON (also from Roboflow, CVAT and Label Studio), VOC XML, YOLO text files, image and mask "
    "folders, a folder for each class, Willow, VOC keypoints and SPair-71k. Give the folder that holds both the images "
    "and their labels."
)


@dataclass
class Written:
    """`splits` has the samples that each lists. `others` describes the layouts that were not chosen, by name."""

    recipe: str
    layout: str
    what: str
    task: str
    output: str
    splits: dict[str, int]
    others: dict[str, str]
    remarks: list[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def notes(self) -> list[str]:
        counts = ", ".join(f"{name} has {some(count, 'sample')}" for name, count in self.splits.items())
        others = [f"Also found, for --layout {name}: {what}." for name, what in self.others.items()]
        return [
            f"Layout {self.layout}: {self.what}.",
            f"For {self.task}: {counts}.",
            *_few(self.remarks),
            *_few(others),
        ]

    def __str__(self) -> str:
        recipe = shlex.quote(self.recipe)
        steps = [f"Wrote {self.recipe}. Next:", f"  shardforge preview {recipe}", f"  shardforge build {recipe}"]
        return lines_text([*self.notes(), *steps])


class _Listed(NamedTuple):
    source: Options
    task: str
    samples: int


def init(folder: str, output: str = "recipe.yaml", *, layout: str | None = None, force: bool = False) -> Written:
    """Write a recipe for the first layout in `folder` that has samples, or for the one named."""
    if "://" in folder:
        raise RecipeError("A dataset is built from a local folder. Download or mount it, and give its path.")
    root, recipe = (Path(os.path.abspath(os.path.expanduser(each))) for each in (folder, output))
    if not root.is_dir():
        raise MissingFileError(f"{folder} is not a folder. Give the one that holds the images and their labels.")
    if os.path.lexists(recipe) and not force:
        raise RecipeError(f"{output} exists. Choose another name with -o, or pass --force to replace it.")
    tree = Tree(root)
    layouts = find_layouts(tree)
    name, splits = _choose(tree, layouts, layout)

    # Shards among class folders would become a class.
    is_among_classes = any(
        each.source["type"] == "ImageFolder" and recipe.is_relative_to(root / each.source["images"])
        for each in splits.values()
    )
    shards = (
        root.with_name(f"{root.name}-shards") if is_among_classes else recipe.parent / "shards" / (root.name or "data")
    )
    written = Written(
        recipe=output,
        layout=name,
        what=layouts[name].what,
        task=next(iter(splits.values())).task,
        output=str(shards),
        splits={split: each.samples for split, each in splits.items()},
        others={other: each.what for other, each in layouts.items() if other != name},
        remarks=list(dict.fromkeys(tree.remarks)),
    )
    sources = {split: each.source for split, each in splits.items()}
    paths = _seen_from(recipe, root), _seen_from(recipe, shards)
    text = draft(written.notes(), *paths, written.task, sources, layouts[name].has_keypoints)
    recipe.parent.mkdir(parents=True, exist_ok=True)
    with open(recipe, "w" if force else "x", encoding="utf-8") as file:
        file.write(text)
    return written


def _choose(tree: Tree, layouts: dict[str, Layout], wanted: str | None) -> tuple[str, dict[str, _Listed]]:
    if wanted is not None and wanted not in layouts:
        raise RecipeError(f"{tree.root} has no layout {wanted!r}. {suggest(wanted, layouts)}")
    for place, name in enumerate([wanted] if wanted else layouts):
        # Labels that could not be read are more likely to be meant than the folders' names.
        if layouts[name].kind == "folders" and not wanted and (place or tree.has_unread_labels):
            tree.remarks.append("To take its folders for classes, pass --layout folders.")
            break
        if splits := _usable_splits(tree, name, layouts[name]):
            return name, splits
    raise SourceError(lines_text([f"{tree.root} holds no dataset that can be built.", *_few(tree.remarks), _KNOWN]))


def _usable_splits(tree: Tree, name: str, layout: Layout) -> dict[str, _Listed]:
    try:
        shared, remark = layout.complete() if layout.complete else ({}, "")
    except ShardforgeError as error:
        tree.remarks.append(f"Passed over the layout {name}: {error}")
        return {}
    tree.remarks += filter(None, [remark])
    splits = {}
    for split, source in layout.splits.items():
        try:
            splits[split] = _list_with_remedy(tree, split, source | shared, layout.remedy)
        except ShardforgeError as error:
            tree.remarks.append(f"Left out the split {split} of the layout {name}: {error}")
    return splits


def _list_with_remedy(tree: Tree, split: str, source: Options, remedy: Options) -> _Listed:
    try:
        return _list(tree, split, source)
    except ShardforgeError as error:
        if not remedy:
            raise
        listed = _list(tree, split, source | remedy)
        settings = ", ".join(f"`{key}: {value}`" for key, value in remedy.items())
        tree.remarks.append(f"Gave the split {split} {settings}, as the build would otherwise stop with: {error}")
        return listed


def _list(tree: Tree, split: str, options: Options) -> _Listed:
    """List the samples as the build will. No image is opened."""
    source = REGISTRY.build(
        {key: str(value) if isinstance(value, PurePath) else value for key, value in options.items()}, SOURCES
    )
    good, bad, first_fault, unlisted = 0, 0, None, Counter[int]()
    catalog = source.scan(tree.root)
    for entry in catalog.entries:
        if isinstance(entry, BadEntry):
            bad, first_fault = bad + 1, first_fault or entry.error
        else:
            good += 1
            if isinstance(entry, KeypointObject) and entry.tuples is None:
                unlisted[entry.class_number] += 1
    if not good:
        reasons = "".join(f" {count:,} {reason}." for reason, count in catalog.counts.items() if count)
        raise first_fault or SourceError(f"it has no samples.{reasons}")
    if unlisted and max(unlisted.values()) < 2:
        raise SourceError("no class has two objects, so no pair can be drawn.")
    if bad:
        tree.remarks.append(
            f"Mend {some(bad, 'sample')} in {split}, or build with --skip-bad. The first: {first_fault}"
        )
    return _Listed(options, source.task, good)


def _seen_from(recipe: Path, path: Path) -> str:
    """A path below the recipe moves with it."""
    return (
        f"./{path.relative_to(recipe.parent).as_posix()}".removesuffix("/.")
        if path.is_relative_to(recipe.parent)
        else str(path)
    )


def _few(lines: list[str]) -> list[str]:
    more = len(lines) - _MAX_LISTED
    return [*lines[:_MAX_LISTED], f"And {more:,} more like that."] if more > 1 else lines

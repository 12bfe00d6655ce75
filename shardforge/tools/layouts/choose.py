"""Choosing among the layouts that were found, by listing their samples as a build would."""

from collections import Counter
from pathlib import PurePath
from typing import NamedTuple

from shardforge.errors import RecipeError, ShardforgeError, SourceError, suggest
from shardforge.registry import REGISTRY, SOURCES
from shardforge.sources.base import BadEntry
from shardforge.sources.matching.base import KeypointObject
from shardforge.tools.layouts.base import Layout, Options
from shardforge.tools.layouts.tree import Tree
from shardforge.tools.text import few, lines_text, some

_KNOWN = (
    "init knows COCO JSON (also from Roboflow, CVAT and Label Studio), VOC XML, YOLO text files, image and mask "
    "folders, a folder for each class, Willow, VOC keypoints and SPair-71k. Give the folder that holds both the images "
    "and their labels."
)


class Listed(NamedTuple):
    source: Options
    task: str
    samples: int


def choose(tree: Tree, layouts: dict[str, Layout], wanted: str | None) -> tuple[str, dict[str, Listed]]:
    """Return the name and the usable splits of the `wanted` layout, or else of the first that has any."""
    if wanted is not None and wanted not in layouts:
        raise RecipeError(f"{tree.root} has no layout {wanted!r}. {suggest(wanted, layouts)}")
    for place, name in enumerate([wanted] if wanted else layouts):
        # Labels that could not be read are more likely to be meant than the folders' names.
        if layouts[name].kind == "folders" and not wanted and (place or tree.has_unread_labels):
            tree.remarks.append("To take its folders for classes, pass --layout folders.")
            break
        if splits := _usable_splits(tree, name, layouts[name]):
            return name, splits
    raise SourceError(lines_text([f"{tree.root} holds no dataset that can be built.", *few(tree.remarks), _KNOWN]))


def _usable_splits(tree: Tree, name: str, layout: Layout) -> dict[str, Listed]:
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


def _list_with_remedy(tree: Tree, split: str, source: Options, remedy: Options) -> Listed:
    try:
        return _list(tree, split, source)
    except ShardforgeError as error:
        if not remedy:
            raise
        listed = _list(tree, split, source | remedy)
        settings = ", ".join(f"`{key}: {value}`" for key, value in remedy.items())
        tree.remarks.append(f"Gave the split {split} {settings}, as the build would otherwise stop with: {error}")
        return listed


def _list(tree: Tree, split: str, options: Options) -> Listed:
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
    return Listed(options, source.task, good)

"""Building just enough of a recipe to look at."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shardforge.compiler.build import build
from shardforge.compiler.recipe import Recipe
from shardforge.sources import Catalog, Entry, Source
from shardforge.sources.matching.base import KeypointObject
from shardforge.structures.tile_keys import image_key
from shardforge.tools.preview.keys import find_keys
from shardforge.tools.text import some

# More than are shown, since offline steps may drop some, and Mosaic and pairs need others to draw from.
_SPARE = 2
_PER_CLASS = 8


class _Excerpt(Source):
    """A few of another source's entries, picked at random, after those that `keys` name."""

    def __init__(self, source: Source, count: int, per_class: int, seed: int, keys: Sequence[str]) -> None:
        self.source, self.count, self.per_class, self.seed, self.keys = source, count, per_class, seed, keys
        self.task, self.sorts_classes = source.task, source.sorts_classes

    def scan(self, root: Path) -> Catalog:
        catalog = self.source.scan(root)
        entries = list(catalog.entries)
        random.Random(self.seed).shuffle(entries)
        named = set(find_keys(list(map(image_key, self.keys)), [each.key for each in entries]))
        entries = [entries[at] for at in sorted(range(len(entries)), key=lambda at: at not in named)]
        objects = [each for each in entries if isinstance(each, KeypointObject)]
        chosen = _with_partners(objects, self.per_class) if objects else entries[: self.count]
        return replace(catalog, entries=chosen)


def _with_partners(objects: list[KeypointObject], per_class: int) -> list[Entry]:
    """Objects are matched within a class or, where the dataset lists pairs, with the partners that it names."""
    by_class, keys = defaultdict[int, int](int), set[str]()
    for each in objects:
        if each.tuples != [] and by_class[each.class_number] < per_class:
            by_class[each.class_number] += 1
            one_of_each_size = {len(partners): partners for _, partners, _ in each.tuples or ()}
            keys.update([each.key], *one_of_each_size.values())
    return [
        replace(each, tuples=each.tuples and [row for row in each.tuples if keys.issuperset(row[1])])
        for each in objects
        if each.key in keys
    ]


def build_excerpt(
    recipe: str,
    output: str,
    split: str | None,
    count: int,
    seed: int,
    root: str | None,
    overrides: Sequence[str],
    keys: Sequence[str],
) -> tuple[list[str], list[str]]:
    """Return the URL of the split that was built in `output`, as a list, and any remarks."""
    plan = Recipe.load(recipe, root, output, overrides)
    chosen = plan.select(split or ("train" if "train" in plan.splits else None))[0]
    # The other splits are not built, but they count in the numbering of the classes.
    splits = {name: {"source": each.source} for name, each in plan.splits.items()}
    section, k = chosen.section, (chosen.section.loader.pairs or {}).get("k")
    excerpt = _Excerpt(
        chosen.source, _SPARE * max(count, len(keys)), _PER_CLASS + (k if isinstance(k, int) else 0), seed, keys
    )
    splits[chosen.name] = {name: getattr(section, name) for name in section.model_fields_set} | {"source": excerpt}
    summary = build(
        {"splits": splits}, root=plan.root, output=output, split=chosen.name, skip_bad=True, max_bad_share=1
    )[chosen.name]
    remark = f"Left out {some(summary.skipped, 'bad sample')}. `shardforge build` names them."
    return [summary.url], [remark] if summary.skipped else []

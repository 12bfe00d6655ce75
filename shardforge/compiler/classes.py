"""One numbering of the classes for all of a recipe's splits, and for those already in its output."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from shardforge.errors import BuildError


class Numbering(NamedTuple):
    """A name that one split lists twice is two classes."""

    names: list[str]

    def labels(self, classes: list[str]) -> list[int]:
        """Return the numbers that a split's own classes get."""
        numbers = {each: number for number, each in enumerate(_identities(self.names))}
        return [numbers[each] for each in _identities(classes)]


def number_classes(splits: Mapping[str, list[str]], *, sort: bool) -> Numbering:
    """Unsorted, the longest list sets the order (`train` among equals), and the names that it lacks follow."""
    by_priority = sorted(splits, key=lambda name: (-len(splits[name]), name != "train"))
    merged = [name for name, _ in dict.fromkeys(each for split in by_priority for each in _identities(splits[split]))]
    return Numbering(sorted(merged) if sort else merged)


def agree_with_built(wanted: Numbering, built: Mapping[str, list[str]], remarks: Counter[str]) -> Numbering:
    """Return the numbering of the `built` splits, which must have every class that is wanted."""
    built = {split: classes for split, classes in built.items() if classes}
    if not built or not wanted.names:
        return wanted
    first = min(built)
    for split, classes in built.items():
        if lacking := Counter(wanted.names) - Counter(classes):
            problem = f"lacks the class {next(iter(lacking))!r}"
        elif classes != built[first]:
            problem = f"numbers its classes otherwise than {first!r}"
        else:
            continue
        raise BuildError(
            f"The output already has the split {split!r}, which {problem}, so one label would mean two things. "
            f"Build {split!r} in the same run, or delete it, or choose another output."
        )
    if built[first] != wanted.names:
        remarks[f"classes numbered as in a split that is already built: {first}"] = len(built[first])
    return Numbering(built[first])


def _identities(classes: list[str]) -> list[tuple[str, int]]:
    seen: Counter[str] = Counter()
    identities = []
    for name in classes:
        identities.append((name, seen[name]))
        seen[name] += 1
    return identities

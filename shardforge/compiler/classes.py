"""One numbering of the classes for all of a recipe's splits."""

from collections import Counter
from collections.abc import Mapping


def number_classes(splits: Mapping[str, list[str]], *, sort: bool) -> tuple[list[str], dict[str, list[int]]]:
    """Return the classes of all splits, and for each split the numbers that its own classes get.

    Unsorted, the longest list sets the order (`train` among equals), and the names that it lacks follow. A name that
    one split lists twice is two classes.
    """
    identities = {name: _identities(classes) for name, classes in splits.items()}
    by_priority = sorted(splits, key=lambda name: (-len(splits[name]), name != "train"))
    merged = list(dict.fromkeys(each for name in by_priority for each in identities[name]))
    numbers = {each: number for number, each in enumerate(sorted(merged) if sort else merged)}
    return [name for name, _ in numbers], {name: [numbers[each] for each in own] for name, own in identities.items()}


def _identities(classes: list[str]) -> list[tuple[str, int]]:
    seen: Counter[str] = Counter()
    identities = []
    for name in classes:
        identities.append((name, seen[name]))
        seen[name] += 1
    return identities

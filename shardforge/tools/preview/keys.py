"""Finding the samples that `--key` names."""

from collections.abc import Sequence

from shardforge.errors import RecipeError, suggest
from shardforge.structures.tile_keys import image_key

# Comparing a key with each of millions would take minutes.
_MOST_COMPARED = 10_000


def find_keys(wanted: Sequence[str], keys: Sequence[str]) -> list[int]:
    """Return the positions of these keys. An image's key stands for its tiles, and a path's end for all that end so."""
    positions: list[int] = []
    for each in wanted:
        found = [at for at, key in enumerate(keys) if key == each]
        found = found or [at for at, key in enumerate(keys) if each in key and _ends_with(key, each)]
        if not found:
            hint = suggest(each, keys[:_MOST_COMPARED])
            hint = hint if hint.endswith("?") or not len(keys) else f"Keys look like {keys[0]!r}."
            raise RecipeError(f"No sample has the key {each!r}. {hint}")
        positions += found
    return sorted(set(positions))


def _ends_with(key: str, end: str) -> bool:
    return any(f"/{each}".endswith(f"/{end}") for each in (key, image_key(key)))

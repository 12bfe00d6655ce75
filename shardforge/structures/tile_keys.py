"""A tile's key, which is its image's key and its window, written as a W3C media fragment."""

import re

_MARK = "#xywh="
_ENDING = re.compile(rf"{_MARK}\d+,\d+,\d+,\d+\Z")


def tile_key(image: str, left: int, top: int, width: int, height: int) -> str:
    return f"{image}{_MARK}{left},{top},{width},{height}"


def is_tile(key: object) -> bool:
    return _ENDING.search(str(key)) is not None


def image_key(key: str) -> str:
    """Return the key of the image that a tile was cut from, or any other key as it is."""
    return key.partition(_MARK)[0]

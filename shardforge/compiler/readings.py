"""Telling whether the files that offline steps have read are still as they were."""

import os
import stat
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

from shardforge.compiler.inputs import Inputs, file_digest
from shardforge.compiler.state import UNKNOWN, Reading
from shardforge.storage.threads import map_ahead

_ABSENT = 1


def take_reading(path: str, inputs: Inputs) -> Reading:
    return Reading(os.fsencode(path), inputs.file_stamp(path), _digest(path))


def are_unchanged(readings: Iterable[Reading]) -> bool:
    """Also brings their stamps up to date, so that the next build need not read the files."""
    inputs = Inputs()

    def has_same_content(earlier: Reading) -> bool:
        if earlier.digest == UNKNOWN:
            return False
        if (now := take_reading(os.fsdecode(earlier.path), inputs)).digest == earlier.digest:
            earlier.stamp = now.stamp
        return now.digest == earlier.digest

    def is_suspect(each: Reading) -> bool:
        return UNKNOWN in (each.stamp, each.digest) or each.stamp != inputs.file_stamp(os.fsdecode(each.path))

    return all(map_ahead(has_same_content, filter(is_suspect, readings)))


def _digest(path: str) -> int:
    """A folder counts by the names in it. A pipe or a device is left unread, since the step needs what it holds."""
    try:
        if stat.S_ISDIR(mode := os.stat(path).st_mode):
            return xxh3_64_intdigest(ascii(sorted(os.listdir(path))).encode())
        return file_digest(path) if stat.S_ISREG(mode) else UNKNOWN
    except FileNotFoundError:
        return _ABSENT
    except OSError:
        return UNKNOWN

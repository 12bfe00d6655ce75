"""Recognising the pickles of samples that hold only a key and a label, which is quicker than unpickling them."""

import re
from itertools import repeat
from typing import Any

_INTEGER, _FLOAT = rb"(?:K.|M..|J....)", rb"G.{8}"
_LABELLED = re.compile(
    rb"\x80\x04\x95.{8}\x8c\x1dshardforge\.structures\.restore\x8c\x06sample\x93}\("
    + rb"\x8c\tori_shape%b\x86\x8c\timg_shape%b\x86" % (2 * _INTEGER, 2 * _INTEGER)
    + rb"(?:\x8c\x0cscale_factor%b\x86\x8c\rfrom_original\((?:%b|%b){6}t)?" % (2 * _FLOAT, _FLOAT, _INTEGER)
    + rb"\x8c\x03key\x8c(.)(.{0,255})u}"
    + rb"\x8c\x08gt_label.((?<=K).|(?<=M)..|(?<=J)...[\0-\x7f])s\x86R\.",
    re.DOTALL,
)


def keys_and_labels(data: Any, starts: list[int], stops: list[int]) -> tuple[list[str], list[int]] | None:
    """Read the pickles at these places. Return None if any is of another kind, which may still be a valid sample."""
    found: list[Any] = list(map(_LABELLED.fullmatch, repeat(data), starts, stops))
    if not all(found):
        return None
    lengths, keys, labels = zip(*map(re.Match.groups, found))
    if b"".join(lengths) != bytes(map(len, keys)):
        return None
    try:
        return list(map(bytes.decode, keys)), [int.from_bytes(label, "little") for label in labels]
    except UnicodeDecodeError:
        return None

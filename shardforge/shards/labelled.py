"""Recognising the pickle of a sample that holds only a key and a label, which is quicker than unpickling it."""

import re
from typing import Any

_INTEGER, _FLOAT = rb"(?:K.|M..|J....)", rb"G.{8}"
_SHAPES = rb"\x8c\tori_shape%b{2}\x86\x8c\timg_shape%b{2}\x86" % (_INTEGER, _INTEGER)
_MOVED = rb"\x8c\x0cscale_factor(?:%b){2}\x86\x8c\rfrom_original\((?:%b|%b){6}t" % (_FLOAT, _FLOAT, _INTEGER)
_LABELLED = re.compile(
    rb"\x80\x04\x95.{8}\x8c\x1dshardforge\.structures\.restore\x8c\x06sample\x93"
    rb"}\(%b(?:%b)?\x8c\x03key\x8c(.)(.*)u"
    % (_SHAPES, _MOVED)
    + rb"}\x8c\x08gt_label(?:K(.)|M(..)|J(...[\0-\x7f]))s\x86R\.",
    re.DOTALL,
)


def key_and_label(pickled: Any) -> tuple[str, int] | None:
    """Return None for any other bytes. Those may still be a valid sample."""
    found = _LABELLED.fullmatch(pickled)
    if not found or len(key := found[2]) != found[1][0]:
        return None
    try:
        return key.decode(errors="surrogatepass"), int.from_bytes(found[found.lastindex or 0], "little")
    except UnicodeDecodeError:
        return None

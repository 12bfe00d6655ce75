"""The targets of `scripts/fuzz.py` and `tests/test_fuzz.py`.

A target makes one input from `rng`, gives it to a parser, and returns a few words on the result. It may use `folder`.
A `ShardforgeError` is a clear refusal. Any other exception, a failed assertion included, is a fault.
"""

import re
import warnings
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import NamedTuple

from fuzzing import images, masks, pickles, shards, tars
from shardforge.errors import ShardforgeError


class Target(NamedTuple):
    """`warm_up` runs sound input, so that compiling kernels counts against no case's time or memory."""

    run: Callable[[Random, Path], str]
    warm_up: Callable[[], object] = lambda: None


TARGETS = {
    "source_jpeg": Target(images.source_jpeg, images.warm_up),
    "seekable_jpeg": Target(images.seekable_jpeg, images.warm_up),
    "stored_image": Target(images.stored_image, images.warm_up),
    "foreign_tar": Target(tars.foreign_tar),
    "pickle": Target(pickles.pickle_opcodes),
    "pickle_calls": Target(pickles.pickle_calls),
    "stored_runs": Target(masks.stored_runs, shards.warm_up),
    "coco_masks": Target(masks.coco_masks),
    "shard_bytes": Target(shards.shard_bytes, shards.warm_up),
    "index": Target(shards.index, shards.warm_up),
    "manifest": Target(shards.manifest, shards.warm_up),
    "description": Target(shards.description, shards.warm_up),
}


def run_case(name: str, seed: int, case: int, folder: Path) -> str:
    """Return a case's outcome, without the names and numbers that would make each one different."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return TARGETS[name].run(Random(f"{name} {seed} {case}"), folder)
    except ShardforgeError as error:
        assert "MemoryError" not in str(error), error
        words = re.sub(r"\S*/\S*|(?<!\w)b?'[^']*'|-?\d[\d,.]*", "_", str(error).partition(". ")[0])
        return f"refused: {repr(words[:100])[1:-1]}"

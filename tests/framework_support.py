"""What the tests of training frameworks share."""

import importlib.util
import os

import numpy as np
import pytest
from support import encoded

import shardforge

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_UPDATE_CHECK="1", DO_NOT_TRACK="1")

TRAIN, VAL = range(22), range(100, 107)


def require(*libraries):
    """Skip without importing, which takes seconds."""
    for library in libraries:
        if importlib.util.find_spec(library) is None:
            pytest.skip(f"{library} is not installed")


def build_numbered(folder):
    """Build `train` and `val` from images whose grey level is their number, and whose class is that modulo 3."""
    splits = {}
    for split, numbers in {"train": TRAIN, "val": VAL}.items():
        for number in numbers:
            path = folder / split / str(number % 3) / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encoded(np.full((224, 224, 3), number, np.uint8), "PNG"))
        splits[split] = {"source": {"type": "ImageFolder", "images": split}, "loader": {"shuffle": split == "train"}}
    shardforge.build({"splits": splits}, root=folder, output=folder / "shards")
    return folder / "shards"

"""A source and a transform of your own, which custom_types.yaml names.

shardforge build scripts/examples/custom_types.yaml --import scripts/examples/custom_types.py

Import this module before making the loader too: reading a dataset never imports code.
"""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import shardforge
from shardforge.imaging.decode import Picture
from shardforge.sources import Catalog, Entry, Source


@shardforge.register(group="sources")
@dataclass
class CsvTable(Source):
    """A table with the columns `image`, `class` and `weight`."""

    task = "classification"

    table: str

    def scan(self, root: Path) -> Catalog:
        with open(root / self.table, newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        classes = sorted({row["class"] for row in rows})
        numbers = {name: number for number, name in enumerate(classes)}
        entries = [
            Row(row["image"], str(root / row["image"]), numbers[row["class"]], float(row["weight"])) for row in rows
        ]
        return Catalog(classes, entries)


@dataclass
class Row(Entry):
    class_number: int
    weight: float

    def content(self) -> list[float]:
        """What the sample depends on besides its file, so that a rebuild can keep those that have not changed."""
        return [self.class_number, self.weight]

    def sample(self, picture: Picture, labels: Sequence[int], counts: Counter[str]) -> shardforge.DataSample:
        return shardforge.DataSample(image=picture.upright(), gt_label=labels[self.class_number], weight=self.weight)


@shardforge.register
@dataclass
class Speckle:
    """Turns a share of the pixels white."""

    share: float = 0.01

    def __call__(self, sample: shardforge.DataSample, rng: np.random.Generator) -> shardforge.DataSample:
        is_white = rng.random((*sample.image.shape[:2], 1)) < self.share
        sample.image = np.where(is_white, np.uint8(255), sample.image)
        return sample

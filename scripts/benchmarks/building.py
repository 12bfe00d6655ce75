"""Building work B's dataset. For the figures in the docs, pass --samples 20000."""

import contextlib
import io
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from torchvision.datasets import ImageFolder

import shardforge
from benchmarks.harness import Contenders, Setting, work
from benchmarks.linked_data import linked_imagenet

MAX_SIDE, QUALITY = 500, 90
SPLIT = {
    "source": {"type": "ImageFolder", "images": "train"},
    "offline": [{"type": "LimitSize", "max_size": MAX_SIDE}],
    "store": {"format": "jpeg", "quality": QUALITY},
}


@work("build")
def first_build(setting: Setting) -> Contenders:
    """Write ImageNet as JPEG of quality 90, long side at most 500, flushed to disk"""
    root = linked_imagenet(setting)
    contenders = {"shardforge": builder(setting, root, from_nothing=True)}
    try:
        contenders["FFCV DatasetWriter"] = ffcv_writer(setting, root)
    except ImportError as error:
        print(f"  FFCV is left out, since it cannot be imported: {error}")
    return contenders


@work("rebuild")
def unchanged_rebuild(setting: Setting) -> Contenders:
    """The same build again, with nothing changed, beside a first one"""
    root = linked_imagenet(setting)
    return {
        "shardforge, nothing changed": builder(setting, root, from_nothing=False),
        "shardforge, first build": builder(setting, root, from_nothing=True),
    }


def builder(setting: Setting, root: Path, *, from_nothing: bool) -> Callable[[], int]:
    output = setting.scratch / "shards"

    def build() -> int:
        if from_nothing:
            shutil.rmtree(output, ignore_errors=True)
        recipe = {"splits": {"train": SPLIT}}
        summaries = shardforge.build(recipe, root=root, output=output, workers=setting.workers, progress=False)
        return summaries["train"].samples

    return build


def ffcv_writer(setting: Setting, root: Path) -> Callable[[], int]:
    """As FFCV's own ImageNet example writes it."""
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    path = setting.scratch / "train.beton"

    def write() -> int:
        path.unlink(missing_ok=True)
        dataset = ImageFolder(root / "train")
        fields = {"image": RGBImageField("jpg", max_resolution=MAX_SIDE, jpeg_quality=QUALITY), "label": IntField()}
        with contextlib.redirect_stderr(io.StringIO()):  # Its progress bar.
            DatasetWriter(str(path), fields, num_workers=setting.workers).from_indexed_dataset(dataset)
        with open(path, "r+b") as file:
            os.fsync(file.fileno())
        return len(dataset)

    return write

"""FFCV: `pip install ffcv`, which compiles against the system's OpenCV and libturbojpeg."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torchvision.datasets import ImageFolder

from benchmarks.harness import Epoch, Setting, quietly
from benchmarks.peers import MEAN_LEVELS, STD_LEVELS


def write(setting: Setting, dataset: Any, **storage: Any) -> Path:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    path = Path(tempfile.mkdtemp(dir=setting.scratch)) / "data.beton"
    fields = {"image": RGBImageField(**storage), "label": IntField()}
    with quietly():
        DatasetWriter(str(path), fields, num_workers=setting.workers).from_indexed_dataset(dataset)
    return path


def _epochs(setting: Setting, path: Path, batch_size: int, steps: Callable[[Any, Any], list[Any]]) -> Epoch:
    """Its floats come in channels-last order, which spares it a transpose."""
    from ffcv import transforms
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption

    normalise = transforms.NormalizeImage(np.array(MEAN_LEVELS), np.array(STD_LEVELS), np.float32)
    pipelines = {
        "image": [*steps(decoders, transforms), normalise, transforms.ToTensor(), transforms.ToTorchImage()],
        "label": [decoders.IntDecoder(), transforms.ToTensor()],
    }
    loader = Loader(str(path), batch_size, setting.workers, order=OrderOption.RANDOM, pipelines=pipelines)
    return lambda: (images.to(setting.device) for images, _ in loader)


def write_as_jpeg(setting: Setting, folder: Path) -> Path:
    return write(setting, ImageFolder(folder), write_mode="jpg", max_resolution=500, jpeg_quality=90)


def training(setting: Setting, folder: Path) -> Epoch:
    def steps(decoders: Any, transforms: Any) -> list[Any]:
        return [decoders.RandomResizedCropRGBImageDecoder((224, 224)), transforms.RandomHorizontalFlip()]

    return _epochs(setting, write_as_jpeg(setting, folder), 64, steps)


def validation(setting: Setting, folder: Path) -> Epoch:
    path = write_as_jpeg(setting, folder)
    return _epochs(setting, path, 64, lambda decoders, _: [decoders.CenterCropRGBImageDecoder((224, 224), 224 / 256)])


def cropped_validation(setting: Setting, folder: Path, crop: Callable[[Any], Any]) -> Epoch:
    path = write(setting, ImageFolder(folder, crop), write_mode="jpg", jpeg_quality=90)
    return _epochs(setting, path, 64, lambda decoders, _: [decoders.SimpleRGBImageDecoder()])


def tiny(setting: Setting, folder: Path, batch_size: int) -> Epoch:
    def steps(decoders: Any, transforms: Any) -> list[Any]:
        return [decoders.SimpleRGBImageDecoder(), transforms.RandomTranslate(4), transforms.RandomHorizontalFlip()]

    return _epochs(setting, write(setting, ImageFolder(folder), write_mode="raw"), batch_size, steps)

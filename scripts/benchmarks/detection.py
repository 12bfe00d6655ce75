"""COCO's works."""

import random
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torchvision import transforms

from benchmarks.classification import STANDARDISE
from benchmarks.harness import Contenders, Setting, build_train, data_loader, ours, work
from benchmarks.linked_data import linked_coco


@work("C")
def detr_training(setting: Setting) -> Contenders:
    """COCO through DETR's training pipeline, padded with a mask; batch 4, float32. Only we also move the boxes"""
    root = linked_coco(setting)
    return {
        "shardforge": ours(setting, build_train(setting, "coco.yaml", root), 4),
        "Pillow + DataLoader": data_loader(setting, PillowDetr(root), 4, pad_batch),
    }


class PillowDetr(torch.utils.data.Dataset):
    def __init__(self, root: Path) -> None:
        self.paths = sorted((root / "train2017").iterdir())
        self.standardise = transforms.Compose(STANDARDISE)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        image = Image.open(self.paths[index]).convert("RGB")
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if random.random() < 0.5:
            image = resize(image, random.choice([400, 500, 600]), float("inf"))
            width, height = (random.randint(384, min(side, 600)) for side in image.size)
            left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
            image = image.crop((left, top, left + width, top + height))
        return self.standardise(resize(image, random.randrange(480, 801, 32), 1333))


def resize(image: Image.Image, short: int, cap: float) -> Image.Image:
    low, high = sorted(image.size)
    if short * high / low > cap:
        short = round(cap * low / high)
    long = int(short * high / low)
    return image.resize((short, long) if image.width == low else (long, short), Image.Resampling.BICUBIC)


def pad_batch(images: list[torch.Tensor]) -> Any:
    height, width = (-(-max(image.shape[axis] for image in images) // 32) * 32 for axis in (1, 2))
    batch, mask = torch.zeros(len(images), 3, height, width), torch.ones(len(images), height, width, dtype=torch.bool)
    for number, image in enumerate(images):
        batch[number, :, : image.shape[1], : image.shape[2]] = image
        mask[number, : image.shape[1], : image.shape[2]] = False
    return batch, mask

"""Steps for a recipe's `offline` and `runtime` lists. docs/transforms.md describes them."""

from shardforge.imaging.view import Size
from shardforge.structures import to_tensor
from shardforge.transforms.base import Geometric, Pixel, Random, Transform
from shardforge.transforms.boxes import RandomIoUCrop, SanitizeBoundingBoxes
from shardforge.transforms.choice import RandomSelect
from shardforge.transforms.compose import Compose
from shardforge.transforms.crop import CenterCrop, RandomCrop, RandomResizedCrop, RandomSizeCrop
from shardforge.transforms.fields import Filter, ToTensor
from shardforge.transforms.flip import RandomHorizontalFlip, RandomVerticalFlip
from shardforge.transforms.mosaic import Mosaic
from shardforge.transforms.moves import Border, Crop, Flip, Move, Scale
from shardforge.transforms.normalize import Normalize
from shardforge.transforms.pad import Pad, RandomZoomOut
from shardforge.transforms.resize import LimitSize, RandomShortestSize, Resize, ScaleJitter
from shardforge.transforms.rng import Rng

__all__ = [
    "Border",
    "CenterCrop",
    "Compose",
    "Crop",
    "Filter",
    "Flip",
    "Geometric",
    "LimitSize",
    "Mosaic",
    "Move",
    "Normalize",
    "Pad",
    "Pixel",
    "Random",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomIoUCrop",
    "RandomResizedCrop",
    "RandomSelect",
    "RandomShortestSize",
    "RandomSizeCrop",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Resize",
    "Rng",
    "SanitizeBoundingBoxes",
    "Scale",
    "ScaleJitter",
    "Size",
    "ToTensor",
    "Transform",
    "to_tensor",
]

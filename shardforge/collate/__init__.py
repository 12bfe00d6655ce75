"""Batch layouts. docs/loader.md describes them."""

from shardforge.collate.base import Collate
from shardforge.collate.classification import Classification
from shardforge.collate.delaunay import delaunay_graph
from shardforge.collate.detection import Detection
from shardforge.collate.hf_detr import HFDetr
from shardforge.collate.matching import Matching
from shardforge.collate.paddle_vit import NestedTensor, PaddleViT
from shardforge.collate.recursive import pad_and_stack
from shardforge.collate.segmentation import Segmentation
from shardforge.collate.torchvision_models import Torchvision

__all__ = [
    "Classification",
    "Collate",
    "Detection",
    "HFDetr",
    "Matching",
    "NestedTensor",
    "PaddleViT",
    "Segmentation",
    "Torchvision",
    "delaunay_graph",
    "pad_and_stack",
]

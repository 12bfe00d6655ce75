"""Batch layouts. docs/loader.md describes them."""

from shardforge.collate.base import Collate
from shardforge.collate.classification import Classification
from shardforge.collate.detection import Detection

__all__ = ["Classification", "Collate", "Detection"]

"""A preprocessing compiler for vision data: `build` writes shards, and `loader` streams batches from them."""

import importlib
from typing import TYPE_CHECKING, Any

from shardforge.errors import ShardforgeError
from shardforge.registry import register

if TYPE_CHECKING:
    from shardforge.compiler.build import build
    from shardforge.runtime.dataset import Dataset
    from shardforge.runtime.loader import Loader, loader
    from shardforge.structures import DataSample, InstanceData, to_tensor
    from shardforge.transforms import Compose

__all__ = [
    "Compose",
    "DataSample",
    "Dataset",
    "InstanceData",
    "Loader",
    "ShardforgeError",
    "build",
    "loader",
    "register",
    "to_tensor",
]

# Imported on first use, so that the command line answers without waiting for torch.
_HOMES = {
    "Compose": "transforms",
    "DataSample": "structures",
    "Dataset": "runtime.dataset",
    "InstanceData": "structures",
    "Loader": "runtime.loader",
    "build": "compiler.build",
    "loader": "runtime.loader",
    "to_tensor": "structures",
}
_SUBPACKAGES = ("collate", "sources", "structures", "transforms")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]

"""Walking the containers that a batch is made of."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from shardforge.collate.images import OnDevice, StackedImages, send
from shardforge.structures import BaseDataElement

_LEAVES = (torch.Tensor, StackedImages, OnDevice)


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild mappings, lists, tuples, dataclasses and samples, with `change` applied to the other values in them."""
    kind = type(value)
    if kind is dict:
        return {name: map_leaves(each, change) for name, each in value.items()}
    if isinstance(value, _LEAVES):
        return change(value)
    if kind is list and set(map(type, value)) == {str}:  # A batch's keys.
        return value.copy()
    if isinstance(value, list | tuple):
        changed = [map_leaves(each, change) for each in value]
        return kind(*changed) if hasattr(value, "_fields") else kind(changed)
    if isinstance(value, BaseDataElement):
        return value.from_groups(value.metainfo, map_leaves(dict(value.items()), change))
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        mapping.update(map_leaves(dict(value), change))
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_leaves(getattr(value, field.name), change))
        return record
    return change(value)


def to_device(batch: Any, device: torch.device) -> Any:
    """Return a new batch, finished and on `device`."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return send(leaf, device)
        if isinstance(leaf, StackedImages):
            return leaf.to(device)
        return leaf.make(device) if isinstance(leaf, OnDevice) else leaf

    return map_leaves(batch, move)

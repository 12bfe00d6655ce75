"""Walking the containers that a batch is made of."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch

from shardforge.collate.deferred import OnDevice, StackedImages, send
from shardforge.structures import BaseDataElement

_LEAVES = (torch.Tensor, OnDevice, StackedImages)
_PLAIN = frozenset((str, int, float, type(None)))
_FINISHED = _PLAIN | {torch.Tensor}


def map_leaves(value: Any, change: Callable[[object], object]) -> Any:
    """Rebuild mappings, lists, tuples, dataclasses and samples, with `change` applied to the objects in them."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is dict:
        return {name: map_leaves(each, change) for name, each in value.items()}
    if isinstance(value, _LEAVES):
        return change(value)
    if kind in (list, tuple) and _PLAIN.issuperset(map(type, value)):
        return kind(value)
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


def to_device(batch: object, device: torch.device, sent: Mapping[int, torch.Tensor] | None = None) -> Any:
    """Return a new batch, finished and on `device`. `sent` has the tensors that are there already, by their `id`."""
    return map_leaves(batch, partial(_move, device, sent or {}))


def _move(device: torch.device, sent: Mapping[int, torch.Tensor], leaf: object) -> object:
    if id(leaf) in sent:
        return sent[id(leaf)]
    if isinstance(leaf, torch.Tensor):
        return send(leaf, device)
    if type(leaf) is OnDevice:
        return leaf.make(device)
    return leaf.to(device) if isinstance(leaf, StackedImages) else leaf


def tensors_in(batch: object) -> list[torch.Tensor]:
    leaves: list[object] = []
    map_leaves(batch, lambda leaf: leaves.append(leaf) or leaf)  # type: ignore[func-returns-value]
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def finishers(batch: Mapping[str, object]) -> dict[str, Callable[[torch.device], object]]:
    """Return, for each entry that is or holds a placeholder, the function that finishes it on a device."""
    return {name: _finisher(value) for name, value in batch.items() if not _is_finished(value)}


def _finisher(value: object) -> Callable[[torch.device], object]:
    if type(value) is OnDevice:
        return value.make
    return value.to if isinstance(value, StackedImages) else partial(to_device, value)


def _is_finished(value: object) -> bool:
    values: Collection[object]
    if type(value) is dict:
        values = value.values()
    elif type(value) is list or type(value) is tuple:
        values = value
    else:
        return type(value) in _FINISHED
    return _FINISHED.issuperset(map(type, values)) or all(map(_is_finished, values))

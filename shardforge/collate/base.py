"""What a collate is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from shardforge.collate.extras import collate_extras
from shardforge.collate.images import Stacker
from shardforge.collate.nested import to_device
from shardforge.errors import TransformError
from shardforge.structures import DataSample


class Collate(ABC):
    """Lays out a batch. It also works as the `collate_fn` of a stock DataLoader over `shardforge.Dataset`."""

    @abstractmethod
    def assemble(self, samples: Sequence[Any], stack: Stacker) -> dict[str, Any]:
        """Return the batch. Each sample's `image` may not be rendered yet: hand it to `stack`, and use the result."""

    def for_order(self, shuffle: bool) -> "Collate":
        """Return the collate for a loader that does or does not shuffle."""
        return self

    def check_normalised(self) -> None:  # noqa: B027
        """Called when the transforms include `Normalize`. Raise if the layout's models must not get such images."""

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        stack = Stacker()
        batch = self.assemble(samples, stack)
        for render in stack.renders:
            render()
        return to_device(batch, torch.device("cpu"))


def required(sample: DataSample, name: str, collate: Collate) -> Any:
    """Return a field without which `collate` cannot work."""
    if (value := sample.get(name)) is None:
        raise TransformError(
            f"The {type(collate).__name__} collate needs the field {name!r}, which {sample.get('key')} lacks. "
            "Keep that field, or choose the collate for this dataset's task."
        )
    return value


def with_keys_and_extras(batch: dict[str, Any], samples: Sequence[DataSample], used: set[str]) -> dict[str, Any]:
    """Add `key`, and the samples' data fields other than `image` and those `used`."""
    batch["key"] = [sample.get("key") for sample in samples]
    extras = collate_extras(samples, used | {"image", "key"})
    if clashes := extras.keys() & batch.keys():
        raise TransformError(f"The field {min(clashes)!r} has a name that the batch needs. Call it something else.")
    return batch | extras

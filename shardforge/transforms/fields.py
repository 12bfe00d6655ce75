"""Steps that convert or select the fields of any mapping."""

import copy
from collections.abc import Mapping
from typing import Any

from shardforge.errors import TransformError
from shardforge.options import options
from shardforge.registry import register
from shardforge.structures import BaseDataElement, DataSample, to_tensor


class _NotNumeric(TransformError, TypeError):
    pass


@register
@options
class ToTensor:
    """Convert the listed `keys` of a mapping, or all of them, with `to_tensor`. Anything else is converted whole."""

    keys: list[Any] | None = None

    def __call__(self, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return to_tensor(data)
        converted: Any = copy.copy(data) if isinstance(data, DataSample) else dict(data)
        for key in data if self.keys is None else self.keys:
            value = data[key]
            try:
                converted[key] = value.to_tensor() if isinstance(value, BaseDataElement) else to_tensor(value)
            except (TypeError, ValueError) as error:
                raise _NotNumeric(f"ToTensor cannot convert {key!r}: {error} Give `keys` that leave it out.") from None
        return converted


@register
@options
class Filter:
    """Return a new dict of just the `reserved_keys`, in that order."""

    reserved_keys: list[Any]

    def __call__(self, data: Mapping[Any, Any]) -> dict[Any, Any]:
        if not isinstance(data, Mapping):
            raise TypeError(f"Filter needs a mapping, not {type(data).__name__}.")
        return {key: data[key] for key in self.reserved_keys}

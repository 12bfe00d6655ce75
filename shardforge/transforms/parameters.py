"""Parameter types that several transforms share, in the forms that torchvision accepts."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from shardforge.options import Count, Whole
from shardforge.transforms import moves

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def _repeated(times: int) -> BeforeValidator:
    def repeat(value: Any) -> Any:
        values = list(value) if isinstance(value, list | tuple) else [value]
        return values * (times // len(values)) if values and times % len(values) == 0 else values

    return BeforeValidator(repeat)


def _filter_name(value: Any) -> Any:
    """Accept torchvision's and Pillow's enums. Pillow's nearest filter is what torchvision calls nearest-exact."""
    value = getattr(value, "value", value)
    return value.lower().removesuffix("-exact") if isinstance(value, str) else _PILLOW_FILTERS.get(value, value)


Byte = Annotated[int, Field(ge=0, le=255)]
Side = Annotated[Count, Field(le=65535)]
HeightWidth = Annotated[tuple[Side, Side], _repeated(2)]
"""One number for a square, or (height, width)."""
Fill = Annotated[tuple[Byte, Byte, Byte], _repeated(3)]
"""One grey level, or (red, green, blue)."""
Sides = Annotated[tuple[Whole, Whole, Whole, Whole], _repeated(4)]
"""One number, (left and right, top and bottom), or (left, top, right, bottom)."""
PerChannel = Annotated[tuple[float, float, float], _repeated(3)]
Interpolation = Annotated[moves.Interpolation, BeforeValidator(_filter_name)]

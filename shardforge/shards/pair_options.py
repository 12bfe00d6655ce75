"""The loader's `pairs` option."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shardforge.errors import LoaderError, suggest

Mode = Literal["all", "intersection", "superset", "rectangle"]
# An item has k·(k − 1)/2 matrices.
MAX_GRAPHS = 1024


class PairOptions(BaseModel):
    """`length` is the number of random draws in an epoch. None asks for a true epoch: each listed pair once."""

    model_config = ConfigDict(frozen=True, strict=True)

    k: Annotated[int, Field(ge=1, le=MAX_GRAPHS)] = 2
    mode: Mode = "intersection"
    cls: str | int | None = None
    length: Annotated[int, Field(ge=1, lt=1 << 62)] | None = None
    shuffle_keypoints: bool = True

    @classmethod
    def parse(cls, given: Mapping[str, Any], classes: list[str] | None) -> Self:
        """Check the values and, once the classes are known, turn a class's number into its name."""
        for name in given:
            if name not in cls.model_fields:
                raise LoaderError(f"`pairs` has no option {name!r}. {suggest(name, cls.model_fields)}")
        plain = {name: value.item() if getattr(value, "ndim", None) == 0 else value for name, value in given.items()}
        try:
            options = cls.model_validate(plain)
        except ValidationError as error:
            name, reason = str(error.errors()[0]["loc"][0]), f"{error.errors()[0]['msg']}."
            hints = {"mode": suggest(plain.get("mode"), get_args(Mode)), "cls": "Give a class's name or number."}
            raise LoaderError(f"In `pairs`, {name} is {plain[name]!r}. {hints.get(name, reason)}") from None
        return options if classes is None else options.model_copy(update={"cls": _class_name(options.cls, classes)})


def _class_name(chosen: str | int | None, classes: list[str]) -> str | None:
    if isinstance(chosen, int):
        if chosen not in range(len(classes)):
            raise LoaderError(f"There is no class number {chosen}. This dataset's run from 0 to {len(classes) - 1}.")
        return classes[chosen]
    if chosen in classes:
        return chosen
    if chosen not in (None, "none"):
        raise LoaderError(f"There is no class {chosen!r}. {suggest(chosen, classes)}")
    return None

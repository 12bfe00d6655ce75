"""The keys that a recipe may have."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ByteSize, ConfigDict, Field, JsonValue, ValidationError, model_validator

from shardforge.compiler.recipe_text import RecipeText
from shardforge.errors import Place, suggest
from shardforge.shards.loader_defaults import LoaderDefaults


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        return {name: value for name, value in content.items() if value is not None or name not in cls.model_fields}


class Store(_Section):
    """`quality` and `subsampling` apply to JPEG only."""

    format: Literal["lossless", "jpeg"] = "lossless"
    quality: Annotated[int, Field(ge=1, le=100)] = 90
    subsampling: Literal["420", "422", "444"] = "420"
    max_shard_bytes: Annotated[ByteSize, Field(gt=0)] = ByteSize(256 << 20)

    @model_validator(mode="after")
    def _lossless_has_no_quality(self) -> Self:
        if self.format == "lossless" and (given := self.model_fields_set & {"quality", "subsampling"}):
            raise ValueError(f"{min(given)} has no effect on lossless storage. Add `format: jpeg`, or remove it")
        return self


class SplitSection(_Section):
    source: Any
    offline: list[Any] = []
    store: Store = Store()
    runtime: list[dict[str, JsonValue]] = []
    loader: LoaderDefaults = LoaderDefaults()


class RecipeFile(_Section):
    root: Path = Path()
    output: str | Path | None = None
    splits: Annotated[dict[Annotated[str, Field(pattern=r"^\w[\w. -]*$")], SplitSection], Field(min_length=1)]


_MESSAGES = {
    "missing": "this key is required.",
    "model_type": "expected keys with values, found {input!r}.",
    "dict_type": "expected keys with values, such as {{type: Name}}, found {input!r}.",
    "string_pattern_mismatch": "a split's name becomes a folder, so use letters, digits, '_', '-' and '.'.",
    "invalid-json-value": "the manifest keeps this as data, which {input!r} is not. Name a registered type.",
}


def validate(text: RecipeText) -> RecipeFile:
    """Return the recipe's content, or raise an error that points to the first fault."""
    try:
        return RecipeFile.model_validate(text.content)
    except ValidationError as error:
        # A mistyped key also makes the right one go missing. The first is the cause.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    place = tuple(step for step in fault["loc"] if step != "[key]")
    if fault["type"] == "extra_forbidden":
        raise text.error(place, f"unknown key {place[-1]!r}. {suggest(place[-1], _keys_at(place[:-1]))}")
    if fault["type"] == "value_error":
        raise text.error(place, f"{fault['ctx']['error']}.")
    fallback = "found {input!r}. {msg}."
    raise text.error(place, _MESSAGES.get(fault["type"], fallback).format(**fault))


def _keys_at(place: Place) -> list[str]:
    section: Any = RecipeFile
    for step in place:
        section = get_args(section)[1] if get_args(section) else section.model_fields[step].annotation
    return list(section.model_fields)

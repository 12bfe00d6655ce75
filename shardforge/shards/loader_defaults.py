"""The loader options that a recipe may set and a manifest may carry."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, JsonValue, NonNegativeInt, field_validator


class LoaderDefaults(BaseModel):
    """They shape batches only. Where data goes, or on what it runs, is never up to the dataset."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    shuffle: bool = False
    seed: NonNegativeInt = 0
    drop_last: bool = False
    pad_last: bool = False
    group_by_aspect_ratio: bool = False
    fuse: bool = True
    dtype: Literal["float32", "float16", "bfloat16", "uint8"] = "float32"
    memory_format: Literal["contiguous_format", "channels_last"] = "contiguous_format"
    collate: dict[str, JsonValue] | None = None
    batch_transforms: list[dict[str, JsonValue]] = []
    pairs: dict[str, JsonValue] | None = None

    @field_validator("collate", mode="before")
    @classmethod
    def _name_alone(cls, value: object) -> object:
        return {"type": value} if isinstance(value, str) else value

"""The only callables that a shard's pickles name. Their names and arguments are part of the shard format."""

import zlib
from typing import Any

import numpy as np

from shardforge.structures.instances import InstanceData
from shardforge.structures.masks import RunLengthMasks
from shardforge.structures.sample import DataSample
from shardforge.structures.tensors import unpack_tensor

ARRAY_KINDS = "biufcSU"
MAX_ARRAY_BYTES = 1 << 31


def sample(meta: dict[str, Any], data: dict[str, Any]) -> DataSample:
    return DataSample.from_groups(dict(meta), dict(data))


def instances(meta: dict[str, Any], data: dict[str, Any]) -> InstanceData:
    table = InstanceData.from_groups(dict(meta), {})
    table.set_data(data)
    return table


def array(dtype: str, shape: tuple[int, ...], data: bytes) -> np.ndarray:
    if dtype[1] not in ARRAY_KINDS or not isinstance(data, bytes):
        raise ValueError(f"{dtype!r} is not a plain array type")
    return np.frombuffer(bytearray(data), dtype).reshape(shape)


def deflated_array(dtype: str, shape: tuple[int, ...], data: bytes) -> np.ndarray:
    return array(dtype, shape, zlib.decompressobj().decompress(data, MAX_ARRAY_BYTES))


def scalar(dtype: str, data: bytes) -> Any:
    return array(dtype, (), data)[()]


def tensor(values: np.ndarray, dtype: str) -> Any:
    return unpack_tensor(values, dtype, requires_grad=False)


def run_length_masks(height: int, width: int, runs: list[bytes]) -> RunLengthMasks:
    masks = RunLengthMasks(int(height), int(width), [np.frombuffer(each, "<u4") for each in runs])
    if min(height, width) < 1 or any(each.sum() != height * width for each in masks.runs):
        raise ValueError(f"a mask's runs do not add up to {width}×{height} pixels")
    return masks

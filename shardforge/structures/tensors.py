"""Conversions between Python values, NumPy arrays and tensors."""

from collections.abc import Sequence

import numpy as np
import torch

# NumPy lacks types such as bfloat16, so those travel as integers of the same width.
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def to_tensor(value: object) -> torch.Tensor:
    """Convert a number (to shape [1]), a sequence or an array. An array is shared unless torch cannot wrap it."""
    if isinstance(value, np.ndarray):
        try:
            return torch.from_numpy(value if value.flags.writeable else value.copy())
        except ValueError:  # Its strides are negative, or its bytes are in another order.
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, int | np.integer | np.bool_):
        return torch.tensor([int(value)], dtype=torch.int64)
    if isinstance(value, float | np.floating):
        return torch.tensor([float(value)], dtype=torch.float32)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return torch.tensor(_plain(value))
    raise TypeError(f"Cannot convert {type(value).__name__} to a tensor. Give a number, a sequence or an array.")


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, str | bytes):
        raise TypeError(f"Cannot convert the text {value!r} to a tensor.")
    return [_plain(each) for each in value] if isinstance(value, Sequence) else value


def pack_tensor(tensor: torch.Tensor) -> tuple[np.ndarray, str, bool]:
    """Return the arguments from which `unpack_tensor` makes an equal tensor on the CPU."""
    host = tensor.detach().cpu().resolve_conj().resolve_neg()
    try:
        array = host.numpy()
    except TypeError:
        array = host.view(_SAME_WIDTH[host.element_size()]).numpy()
    return array, str(tensor.dtype).removeprefix("torch."), tensor.requires_grad


def unpack_tensor(array: np.ndarray, dtype_name: str, requires_grad: bool) -> torch.Tensor:
    """The reverse of `pack_tensor`."""
    dtype = vars(torch).get(dtype_name)
    # Viewing plain values as a quantised type gives a tensor that crashes the process when it is used.
    if not isinstance(dtype, torch.dtype) or dtype_name.startswith("q") or dtype.itemsize != array.itemsize:
        raise ValueError(f"{dtype_name!r} is not a tensor type for values of {array.dtype}")
    return to_tensor(array).view(dtype).requires_grad_(requires_grad)

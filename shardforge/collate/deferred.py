"""Placeholders for a batch's tensors. They are laid out first, filled by many threads, and finished on the device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from numba import types
from numpy.typing import DTypeLike

from shardforge.backends.cpu import Program
from shardforge.jit import WRITABLE_BYTES, address_of, array_of, kernel
from shardforge.structures.images import Size

Allocate = Callable[[tuple[int, ...], DTypeLike], np.ndarray]
"""Like `np.empty`. Host memory becomes a tensor only at the end, since each call of torch costs several of NumPy."""
_CPU = torch.device("cpu")
_NUMPY_TYPES = {
    torch.bool: np.bool_,
    torch.int32: np.int32,
    torch.int64: np.int64,
    torch.float32: np.float32,
    torch.uint8: np.uint8,
}


@dataclass(frozen=True)
class ImageFormat:
    """The form of a batch's images.

    With `scale_on_device`, pixels stay uint8 on the host, so only a quarter of the bytes are copied.
    """

    dtype: torch.dtype = torch.float32
    memory_format: torch.memory_format = torch.contiguous_format
    scale_on_device: bool = False


@dataclass(eq=False)
class StackedImages(ABC):
    """A placeholder for a tensor of `shape` [B,C,H,W]. Once it is rendered, `to` gives the tensor.

    `sides` are the images' [B,2] heights and widths before padding.
    """

    shape: tuple[int, int, int, int]
    sides: np.ndarray
    format: ImageFormat
    allocate: Allocate

    @abstractmethod
    def to(self, device: torch.device) -> torch.Tensor: ...

    @cached_property
    def sizes(self) -> list[Size]:
        return list(map(Size._make, self.sides.tolist()))

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        count, channels, height, width = self.shape
        return (count, height, width, channels) if self.format.memory_format is torch.channels_last else self.shape

    def _as_shaped(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.permute(0, 3, 1, 2) if self.format.memory_format is torch.channels_last else stored

    def pad_mask(self, device: torch.device, dtype: torch.dtype = torch.bool, on_padding: int = 1) -> torch.Tensor:
        """Return [B,H,W] of ones and zeros."""
        count, _, height, width = self.shape
        if device == _CPU:  # Much quicker than broadcasting, and it starts no pool of threads.
            mask = self.allocate((count, height, width), _NUMPY_TYPES[dtype])
            _mark_padding.call(self.sides, height, width, mask.itemsize, on_padding, mask.reshape(-1).view(np.uint8))
            return torch.from_numpy(mask)
        heights, widths = send(torch.from_numpy(self.sides), device)[..., None, None].unbind(1)
        outside = (torch.arange(height, device=device)[:, None] >= heights) | (
            torch.arange(width, device=device) >= widths
        )
        return (outside if on_padding else ~outside).to(dtype)


@dataclass(eq=False)
class GpuImages(StackedImages):
    """Images that the GPU backend renders, into its flat output from the element `start` on."""

    rendered: Callable[[], torch.Tensor]
    start: int

    def to(self, device: torch.device) -> torch.Tensor:
        return self._as_shaped(
            self.rendered()[self.start : self.start + math.prod(self.shape)].view(self._stored_shape)
        )


@dataclass(eq=False)
class StackedViews(StackedImages):
    """A placeholder for a list of tensors, one for each view. Its own `shape` and `sides` are the first one's."""

    views: list[StackedImages]

    def to(self, device: torch.device) -> list[torch.Tensor]:  # type: ignore[override]
        return [each.to(device) for each in self.views]


@dataclass(eq=False)
class HostMemory:
    """One flat host tensor, with a canvas for each image. `programs` render some, and `floats` are copied in."""

    elements: int
    dtype: torch.dtype
    canvases: np.ndarray
    programs: list[Program]
    floats: dict[int, torch.Tensor]
    flat: np.ndarray = field(init=False)

    def renders(self, allocate: Allocate) -> list[Callable[[], None]]:
        """Allocate the images on the host. Calling each of the results, in any order or thread, fills them."""
        self.flat = allocate((self.elements,), _NUMPY_TYPES[self.dtype])
        calls: list[Callable[[], None]] = [
            partial(self._render, program, part) for program in self.programs for part in program.parts
        ]
        return calls + [partial(self._copy, place) for place in self.floats]

    def _render(self, program: Program, part: tuple[int, int]) -> None:
        program.run(part, address_of(self.flat))

    def _copy(self, place: int) -> None:
        (start, rows, columns, _, in_planes), image = self.canvases[place].tolist(), self.floats[place]
        out, (_, height, width) = self.flat[start : start + 3 * rows * columns], image.shape
        out = out.reshape(3, rows, columns) if in_planes else out.reshape(rows, columns, 3).transpose(2, 0, 1)
        out[:, height:] = out[:, :, width:] = 0
        out[:, :height, :width] = image.float().numpy(force=True)


@dataclass(eq=False)
class HostImages(StackedImages):
    """Images that lie in `memory` from the element `start` on. `scalings` are [B,2,3], if the device is to scale."""

    memory: HostMemory
    start: int
    scalings: np.ndarray | None

    @property
    def host_dtype(self) -> torch.dtype:
        return self.memory.dtype

    def to(self, device: torch.device) -> torch.Tensor:
        stored = self.memory.flat[self.start : self.start + math.prod(self.shape)].reshape(self._stored_shape)
        images = self._as_shaped(torch.from_numpy(stored))
        if device != _CPU:
            images = images.to(device, non_blocking=device.type == "cuda")
        if self.format.dtype is self.host_dtype:
            return images
        if self.scalings is not None:
            gain, offset = send(torch.from_numpy(self.scalings), device)[..., None, None].unbind(1)
            # Two operations, not a fused one, round exactly as the CPU kernel does.
            images = images.mul(gain).add_(offset)
            if (self.sides != images.shape[2:]).any():
                images.masked_fill_(self.pad_mask(device)[:, None], 0)
        return images.to(self.format.dtype).contiguous(memory_format=self.format.memory_format)


@kernel(array_of(types.int64, 2), *[types.int64] * 4, WRITABLE_BYTES)
def _mark_padding(sides: np.ndarray, height: int, width: int, depth: int, on_padding: int, out: np.ndarray) -> None:
    pitch = width * depth
    # A row of the image's value and then one of the padding's. Each row of the mask is a stretch of that.
    lines = np.zeros(2 * pitch, np.uint8)
    for column in range(width):
        lines[on_padding * pitch + column * depth] = 1
    for image in range(len(sides)):
        for row in range(height):
            start, at = pitch - depth * sides[image, 1] * (row < sides[image, 0]), (image * height + row) * pitch
            for byte in range(pitch):
                out[np.uintp(at + byte)] = lines[np.uintp(start + byte)]


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor on `device`. A copy to a GPU is pinned, and queued on the current stream."""
    if device == _CPU and tensor.is_cpu:
        return tensor
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(eq=False)
class OnDevice:
    """A placeholder for a tensor that is cheaper to make on the device than to copy there."""

    make: Callable[[torch.device], torch.Tensor]

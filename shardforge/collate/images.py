"""A batch's image tensors: allocated first, rendered into by many threads, and finished on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from shardforge.errors import TransformError
from shardforge.imaging.resample import UNIT_RANGE
from shardforge.imaging.view import ImageView, Size, as_pixels, is_float_image

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]
_MAX_DIVISOR = 65535


@dataclass(frozen=True)
class ImageFormat:
    """With `scale_on_device`, pixels stay uint8 on the host, so a quarter of the bytes are copied."""

    dtype: torch.dtype = torch.float32
    memory_format: torch.memory_format = torch.contiguous_format
    scale_on_device: bool = False


@dataclass(eq=False)
class StackedImages:
    """Stands for a [B,3,H,W] tensor in a batch until `to` makes it one. `sizes` are the images' before padding."""

    host: torch.Tensor
    sizes: list[Size]
    scalings: list[Any]
    format: ImageFormat
    allocate: Allocate

    def to(self, device: torch.device) -> torch.Tensor:
        images = send(self.host, device)
        if images.dtype == torch.uint8 != self.format.dtype:
            scalings = send(torch.from_numpy(np.array(self.scalings, np.float32)), device)
            gain, offset = scalings[..., None, None].unbind(1)
            # Two operations, not a fused one, round exactly as the CPU kernel does.
            images = images.mul(gain).add_(offset)
            if set(self.sizes) != {tuple(images.shape[2:])}:
                images.masked_fill_(self.pad_mask(device)[:, None], 0)
        return images.to(self.format.dtype).contiguous(memory_format=self.format.memory_format)

    def pad_mask(self, device: torch.device, dtype: torch.dtype = torch.bool, on_padding: int = 1) -> torch.Tensor:
        """Return [B,H,W] of ones and zeros."""
        count, _, height, width = self.host.shape
        if device.type == "cpu":  # Much quicker than broadcasting, and it starts no pool of threads.
            mask = self.allocate((count, height, width), dtype)
            for plane, size in zip(mask.numpy(), self.sizes):
                plane[: size.height, : size.width] = 1 - on_padding
                plane[size.height :] = plane[: size.height, size.width :] = on_padding
            return mask
        heights, widths = send(torch.tensor(self.sizes), device)[..., None, None].unbind(1)
        outside = (torch.arange(height, device=device)[:, None] >= heights) | (
            torch.arange(width, device=device) >= widths
        )
        return (outside if on_padding else ~outside).to(dtype)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor on `device`. A copy to a GPU is pinned, and queued on the current stream."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(eq=False)
class OnDevice:
    """Stands for a value in a batch that is cheaper to make on the device than to copy there."""

    make: Callable[[torch.device], Any]


class Stacker:
    """Allocates the image tensors of one batch. Calling each of `renders`, in any order or thread, fills them."""

    def __init__(self, image_format: ImageFormat | None = None, allocate: Allocate | None = None) -> None:
        self._format = image_format or ImageFormat()
        self._allocate = allocate or (lambda shape, dtype: torch.empty(shape, dtype=dtype))
        self.renders: list[Callable[[], None]] = []

    def __call__(self, images: Sequence[Any], size_divisor: int | None = None) -> StackedImages:
        """Stack images of one size or, given `size_divisor`, pad them with zeros to a multiple of it."""
        views: list[Any] = [
            each if type(each) is ImageView or is_float_image(each) else ImageView(as_pixels(each)) for each in images
        ]
        sizes = [each.size if type(each) is ImageView else Size(*each.shape[1:]) for each in views]
        scalings = [each.scaling if type(each) is ImageView else None for each in views]
        stacked, outs = self.empty(sizes, scalings, size_divisor, any(type(each) is not ImageView for each in views))
        for view, out in zip(views, outs):
            self.renders.append(
                partial(view.render_into, out) if type(view) is ImageView else partial(_copy, view, out)
            )
        return stacked

    def empty(
        self, sizes: list[Size], scalings: list[Any], size_divisor: int | None = None, has_floats: bool = False
    ) -> tuple[StackedImages, np.ndarray]:
        """Return images that are still to be rendered, and their memory as [B,H,W,3]. One scaling may serve all."""
        (height, width), wanted = _common_size(sizes, size_divisor), self._format
        if wanted.dtype == torch.uint8 and (has_floats or any(scalings)):
            raise TransformError("dtype uint8 cannot hold normalised images. Pass transforms without Normalize.")
        as_bytes = wanted.dtype == torch.uint8 or (wanted.scale_on_device and not has_floats)
        dtype = torch.uint8 if as_bytes else torch.float32
        if wanted.memory_format == torch.channels_last:
            host = self._allocate((len(sizes), height, width, 3), dtype).permute(0, 3, 1, 2)
        else:
            host = self._allocate((len(sizes), 3, height, width), dtype)
        stacked = StackedImages(host, sizes, [each or UNIT_RANGE for each in scalings], wanted, self._allocate)
        return stacked, host.numpy().transpose(0, 2, 3, 1)


def _common_size(sizes: list[Size], divisor: int | None) -> Size:
    if divisor is not None:
        if (divisor := max(divisor, 1)) > _MAX_DIVISOR:
            raise TransformError(f"size_divisor is {divisor:,}, and the limit is {_MAX_DIVISOR:,}. Lower it.")
        return Size(*(-(-max(sides) // divisor) * divisor for sides in zip(*sizes)))
    if len(distinct := list(dict.fromkeys(sizes))) > 1:
        found = " and ".join(f"{size.width}×{size.height}" for size in distinct[:2])
        raise TransformError(
            f"Images of {found} pixels cannot share a batch. Add a step that gives one size, such as "
            "RandomResizedCrop, or Resize and then CenterCrop."
        )
    return sizes[0]


def _copy(image: Any, out: np.ndarray) -> None:
    _, height, width = image.shape
    out[height:] = out[:, width:] = 0
    out[:height, :width] = image.float().numpy(force=True).transpose(1, 2, 0)

"""Getting batches onto the device while the model is busy with the one before."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from shardforge.collate.nested import map_leaves, to_device
from shardforge.imaging.buffers import BufferPool

_NUMPY_TYPES = {getattr(torch, name): np.dtype(name) for name in ("bool", "uint8", "int32", "int64", "float32")}


class InFlight(NamedTuple):
    """A batch that may be used once `arrival` has passed. On the CPU there is no such event."""

    batch: Any
    arrival: torch.cuda.Event | None


class Transfer:
    """Copies to a CUDA device on a stream of its own. `start` may be called from any thread."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def catch_up(self) -> None:
        """Make later work wait for the caller's stream, which may still be filling tensors that a batch step uses."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def allocate(self, buffers: BufferPool, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return host memory to render into. Torch recycles pinned memory itself, once copies from it have ended."""
        if self._stream is None:
            return torch.from_numpy(buffers.empty(shape, _NUMPY_TYPES[dtype]))
        with torch.cuda.device(self.device):
            return torch.empty(shape, dtype=dtype, pin_memory=True)

    def start(self, batch: Any, then: Callable[[Any], Any] = lambda batch: batch) -> InFlight:
        """Queue the copy of a batch, and whatever `then` does to it on the device."""
        if self._stream is None:
            return InFlight(then(to_device(batch, self.device)), None)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            return InFlight(then(to_device(batch, self.device)), self._stream.record_event())

    def finish(self, in_flight: InFlight) -> Any:
        """Return the batch, safe to use on the caller's current stream. The host does not wait."""
        if in_flight.arrival is None:
            return in_flight.batch
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(in_flight.arrival)

        def hand_over(leaf: Any) -> Any:
            # Otherwise the next copy could reuse this memory while the consumer's kernels still read it.
            if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                leaf.record_stream(consumer)
            return leaf

        return map_leaves(in_flight.batch, hand_over)

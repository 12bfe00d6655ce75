"""Gaussian blur. OpenCV's filters hand their work to its own pool of threads, which has one size for the process."""

import numpy as np
from numba import types

from shardforge.imaging.jit import array_of, kernel, subroutine

# A tap this many sigmas out has less weight than float32 can tell from the centre's.
_REACH = 6


def gaussian_blur(image: np.ndarray, kernel_size: tuple[int, int], sigma: float) -> np.ndarray:
    """Blur contiguous RGB uint8 [H,W,3], mirrored at its edges. `kernel_size` is an odd (width, height)."""
    out = np.empty(image.shape, np.uint8)
    across, down = (min(taps // 2, int(_REACH * sigma)) for taps in kernel_size)
    _blur.call(image.reshape(len(image), -1), across, down, sigma, out.reshape(len(out), -1))
    return out


@subroutine
def _half_kernel(radius: int, sigma: float) -> np.ndarray:
    """The weights from the centre outwards. The centre's is halved, since it is used for both sides."""
    weights, total = np.empty(radius + 1, np.float32), 0.0
    for tap in range(radius + 1):
        weights[tap] = np.exp(-0.5 * (tap / sigma) ** 2) if tap else 0.5
        total += 2 * weights[tap]
    for tap in range(radius + 1):
        weights[tap] /= total
    return weights


@subroutine
def _mirrored(index: int, length: int) -> int:
    period = max(2 * length - 2, 1)
    return min(index % period, -index % period)


@kernel(array_of(types.uint8, 2), types.int64, types.int64, types.float64, array_of(types.uint8, 2, writable=True))
def _blur(image: np.ndarray, across: int, down: int, sigma: float, out: np.ndarray) -> None:
    height, pitch = image.shape
    width, margin = pitch // 3, 3 * across
    x_weights, y_weights = _half_kernel(across, sigma), _half_kernel(down, sigma)
    padded, sums = np.empty(pitch + 2 * margin, np.float32), np.empty(pitch, np.float32)
    line = padded[margin:]
    for row in range(height):
        for at in range(pitch):
            line[at], sums[at] = 0, 0.5
        for tap in range(down + 1):
            above, below = image[_mirrored(row - tap, height)], image[_mirrored(row + tap, height)]
            weight = y_weights[tap]
            for at in range(pitch):
                line[at] += weight * (np.float32(above[at]) + np.float32(below[at]))
        for tap in range(1, across + 1):
            for x in (-tap, width - 1 + tap):
                inside = 3 * _mirrored(x, width)
                for channel in range(3):
                    padded[margin + 3 * x + channel] = line[inside + channel]
        for tap in range(across + 1):
            left, right, weight = padded[margin - 3 * tap :], padded[margin + 3 * tap :], x_weights[tap]
            for at in range(pitch):
                sums[at] += weight * (left[at] + right[at])
        target = out[row]
        for at in range(pitch):
            target[at] = np.int32(sums[at])

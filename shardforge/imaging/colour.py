"""Colour operations on contiguous RGB uint8 [H,W,3]. Each returns new pixels: Pillow's, unless it says otherwise.

OpenCV rounds where Pillow truncates, and would hand large images to its own pool of threads.
"""

from typing import Any

import numpy as np
from numba import types

from shardforge.imaging.jit import array_of, kernel, subroutine


def brightness(image: np.ndarray, factor: float) -> np.ndarray:
    return _run(_fade, image, 0, factor)


def contrast(image: np.ndarray, factor: float) -> np.ndarray:
    return _run(_fade, image, _mean_grey.call(image.reshape(-1)), factor)


def saturation(image: np.ndarray, factor: float) -> np.ndarray:
    """A factor of 0 gives grey."""
    return _run(_saturate, image, factor)


def sharpness(image: np.ndarray, factor: float) -> np.ndarray:
    return _run(_sharpen, image, 3 * image.shape[1], factor)


def hue(image: np.ndarray, turns: float) -> np.ndarray:
    """Works in floats, as torchvision does on tensors. Pillow's 8-bit HSV changes colours even for a turn of 0."""
    return _run(_turn_hue, image, turns % 1 * 6)


def posterize(image: np.ndarray, bits: int) -> np.ndarray:
    """Keep the top `bits` of each value."""
    return image & np.uint8(256 - (256 >> bits))


def solarize(image: np.ndarray, threshold: float) -> np.ndarray:
    """Invert the values from `threshold` up."""
    return _run(_solarize, image, threshold)


def autocontrast(image: np.ndarray) -> np.ndarray:
    """Stretch each channel to the full range."""
    return _run(_level, image, False)


def equalize(image: np.ndarray) -> np.ndarray:
    """Flatten each channel's histogram."""
    return _run(_level, image, True)


def reorder_channels(image: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
    return _run(_reorder, image, order)


def _run(operation: Any, image: np.ndarray, *arguments: Any) -> np.ndarray:
    out = np.empty(image.shape, np.uint8)
    operation.call(image.reshape(-1), out.reshape(-1), *arguments)
    return out


_IN, _OUT = array_of(types.uint8), array_of(types.uint8, writable=True)


@subroutine
def _blend(base: Any, value: Any, factor: Any) -> Any:
    mixed = np.float32(base) + factor * (np.float32(value) - np.float32(base))
    return np.int32(min(max(mixed, np.float32(0)), np.float32(255)))


@subroutine
def _grey(red: Any, green: Any, blue: Any) -> Any:
    return np.int32(19595 * np.int32(red) + 38470 * np.int32(green) + 7471 * np.int32(blue) + 32768) >> 16


@kernel(_IN)
def _mean_grey(values: np.ndarray) -> int:
    total, count = 0, len(values) // 3
    for pixel in range(count):
        total += _grey(values[3 * pixel], values[3 * pixel + 1], values[3 * pixel + 2])
    return int(total / count + 0.5)


@kernel(_IN, _OUT, types.int64, types.float32)
def _fade(values: np.ndarray, out: np.ndarray, base: int, factor: float) -> None:
    for index in range(len(values)):
        out[index] = _blend(base, values[index], factor)


@kernel(_IN, _OUT, types.float32)
def _saturate(values: np.ndarray, out: np.ndarray, factor: float) -> None:
    for pixel in range(len(values) // 3):
        red, green, blue = values[3 * pixel], values[3 * pixel + 1], values[3 * pixel + 2]
        grey = np.int32(_grey(red, green, blue))
        out[3 * pixel] = _blend(grey, red, factor)
        out[3 * pixel + 1] = _blend(grey, green, factor)
        out[3 * pixel + 2] = _blend(grey, blue, factor)


@kernel(_IN, _OUT, types.int64, types.float32)
def _sharpen(values: np.ndarray, out: np.ndarray, pitch: int, factor: float) -> None:
    for index in range(len(values)):  # For the border, which stays as it is.
        out[index] = values[index]
    for start in range(pitch, len(values) - pitch, pitch):
        above, line, below, target = values[start - pitch :], values[start:], values[start + pitch :], out[start:]
        for at in range(pitch - 6):
            total = 4 * np.int32(line[at + 3]) + 6
            for offset in (0, 3, 6):
                total += np.int32(above[at + offset]) + np.int32(line[at + offset]) + np.int32(below[at + offset])
            target[at + 3] = _blend(np.uint16(np.uint16(total) // np.uint16(13)), line[at + 3], factor)


@subroutine
def _on_wheel(sixths: Any, highest: Any, chroma: Any) -> Any:
    """One channel of a colour whose hue is `sixths` of a turn, from 0 to 18, past where that channel starts to fall."""
    sixths -= np.float32(6) * np.floor(sixths * np.float32(1 / 6))
    fallen = min(max(min(sixths, np.float32(4) - sixths), np.float32(0)), np.float32(1))
    return np.int32((highest - chroma * fallen) * np.float32(255.999 / 255))


@kernel(_IN, _OUT, types.float32)
def _turn_hue(values: np.ndarray, out: np.ndarray, shift: float) -> None:
    for pixel in range(len(values) // 3):
        red, green = np.float32(values[3 * pixel]), np.float32(values[3 * pixel + 1])
        blue = np.float32(values[3 * pixel + 2])
        highest = max(red, green, blue)
        chroma = highest - min(red, green, blue)
        rise = green - blue if highest == red else blue - red if highest == green else red - green
        sector = np.float32(0) if highest == red else np.float32(2) if highest == green else np.float32(4)
        sixths = sector + rise / max(chroma, np.float32(1)) + shift
        out[3 * pixel] = _on_wheel(sixths + np.float32(5), highest, chroma)
        out[3 * pixel + 1] = _on_wheel(sixths + np.float32(3), highest, chroma)
        out[3 * pixel + 2] = _on_wheel(sixths + np.float32(1), highest, chroma)


@kernel(_IN, _OUT, types.float32)
def _solarize(values: np.ndarray, out: np.ndarray, threshold: float) -> None:
    for index in range(len(values)):
        out[index] = values[index] ^ (255 if np.float32(values[index]) >= threshold else 0)


@subroutine
def _fill_table(counts: np.ndarray, flatten: bool, table: np.ndarray) -> None:
    total, lowest, highest = 0, 255, 0
    for level in range(256):
        if counts[level]:
            total, lowest, highest = total + counts[level], min(lowest, level), level
    step = (total - counts[highest]) // 255
    below, gain = step // 2, 255 / max(highest - lowest, 1)
    for level in range(lowest, highest + 1):
        if flatten:
            table[level] = min(below // step, 255) if step else level
        else:
            table[level] = int(level * gain - lowest * gain) if highest > lowest else level
        below += counts[level]


@kernel(_IN, _OUT, types.boolean)
def _level(values: np.ndarray, out: np.ndarray, flatten: bool) -> None:
    counts, tables = np.zeros((3, 256), np.int64), np.empty((3, 256), np.uint8)
    for pixel in range(len(values) // 3):
        for channel in range(3):
            counts[channel, values[3 * pixel + channel]] += 1
    for channel in range(3):
        _fill_table(counts[channel], flatten, tables[channel])
    for pixel in range(len(values) // 3):
        for channel in range(3):
            out[3 * pixel + channel] = tables[channel, values[3 * pixel + channel]]


@kernel(_IN, _OUT, types.UniTuple(types.uintp, 3))
def _reorder(values: np.ndarray, out: np.ndarray, order: Any) -> None:
    for pixel in range(len(values) // 3):
        for channel in range(3):
            out[3 * pixel + channel] = values[np.uintp(3 * pixel) + order[channel]]

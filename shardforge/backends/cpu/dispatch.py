"""The loop that runs passes, by calling the kernel for each one's kind."""

from functools import cache

import numpy as np
from numba import types

from shardforge.backends.cpu import blur, colour, hsv, interpolation, resample, warp
from shardforge.imaging.jpeg.codes import no_codes
from shardforge.imaging.jpeg.decoder import decode_region
from shardforge.imaging.stored import Codec, is_ppm
from shardforge.jit import INTEGERS, WRITABLE_BYTES, Kernel, array_of, bytes_at, call_at, kernel, seconds_now
from shardforge.lanes import INTERLEAVED_BYTES, LANES, finish_stores
from shardforge.plan import operations
from shardforge.plan.passes import (
    BICUBIC,
    BILINEAR,
    COPY,
    DECODE,
    LOAD,
    PASS,
    PASS_KINDS,
    PICK,
    RESAMPLE,
    SLACK,
    ZOOM,
    window_bytes,
)
from shardforge.plan.points import OPERATIONS, STORED_IMAGES

_KERNELS: dict[int, Kernel] = {
    DECODE: decode_region,
    COPY: resample.copy,
    RESAMPLE: resample.resample,
    PICK: warp.pick,
    ZOOM: interpolation.zoom,
    BILINEAR: interpolation.bilinear,
    BICUBIC: interpolation.bicubic,
    operations.JOIN: warp.fill,
    operations.PLACE: warp.place_tile,
    operations.BLEND: warp.mix,
    operations.PASTE: warp.paste,
    operations.BRIGHTNESS: colour.brightness_or_contrast,
    operations.CONTRAST: colour.brightness_or_contrast,
    operations.SATURATION: colour.saturate,
    operations.SHARPNESS: colour.sharpen,
    operations.HUE: colour.turn_hue,
    operations.POSTERIZE: colour.posterize,
    operations.SOLARIZE: colour.solarize,
    operations.AUTOCONTRAST: colour.equalize_or_autocontrast,
    operations.EQUALIZE: colour.equalize_or_autocontrast,
    operations.REORDER: colour.reorder,
    operations.LINEAR: colour.linear,
    operations.HSV: hsv.scale_hsv,
    operations.BLUR: blur.blur,
}
_PPM = Codec.PPM.value


@cache
def kernel_addresses(kinds: int) -> np.ndarray:
    """Return the kernel's address for each kind of pass. Only those with a bit in `kinds` are compiled."""
    return np.array(
        [_KERNELS[n].address if kinds >> n & 1 and n in _KERNELS else 0 for n in range(PASS_KINDS)], np.int64
    )


@kernel(
    array_of(PASS), INTEGERS, types.int64, types.int64, OPERATIONS, STORED_IMAGES, INTEGERS, array_of(types.int64, 2),
    types.int64, array_of(types.float32, 3), INTEGERS, WRITABLE_BYTES,
)  # fmt: skip
def run_passes(
    passes: np.ndarray, starts: np.ndarray, first: int, stop: int, operations: np.ndarray, images: np.ndarray,
    rows: np.ndarray, canvases: np.ndarray, address: int, scalings: np.ndarray, kernels: np.ndarray, memory: np.ndarray,
) -> tuple[int, float]:  # fmt: skip
    """Run the groups [first, stop). Return a row whose file does not match the index, or -1, and the decoding time."""
    codes, decoding = no_codes(), 0.0
    memory = bytes_at(np.int64(memory.ctypes.data), (len(memory),))  # Its slices now need no reference counts.
    for at in range(starts[first], starts[stop]):
        this = passes[at]
        before, kind = passes[this.source], this.kind
        image = images[before.row]
        file = bytes_at(image.address, (image.length,))
        if kind == LOAD:
            if image.codec == _PPM and not is_ppm(file, image.height, image.width):
                return this.row, decoding
            continue
        if this.right == this.left:
            continue
        target = memory[this.offset : this.offset + window_bytes(this) + SLACK] if this.output < 0 else memory
        if kind == DECODE:
            box, started = (this.left, this.top, this.right, this.bottom), seconds_now()
            if not call_at(kernels[kind], (file, (this.height, this.width), box, codes, target)):
                return this.row, decoding
            decoding += seconds_now() - started
            continue
        if before.kind == LOAD:
            source = file[len(file) - 3 * before.height * before.width :]
        else:
            source = memory[before.offset : before.offset + window_bytes(before) + SLACK]
        if kind not in (COPY, RESAMPLE):
            call_at(kernels[kind], (operations[this.slot, this.row], this, before, source, target))
            continue
        width, height, form = this.x.size, this.y.size, INTERLEAVED_BYTES
        if this.output >= 0:
            canvas, scaling = canvases[this.output], scalings[min(rows[this.output], len(scalings) - 1)]
            height, width, as_float = canvas[1], canvas[2], canvas[3] != 0
            if this.height > height or this.width > width:
                raise ValueError("An image is larger than its place in the batch.")
            gain, offset = (
                (scaling[0, 0], scaling[0, 1], scaling[0, 2]),
                (scaling[1, 0], scaling[1, 1], scaling[1, 2]),
            )
            # A batch would only flush the caches. But rows that share cache lines are quicker to write through them.
            form = as_float, height * width * canvas[4], gain, offset, width % LANES == 0
            depth = 4 if as_float else 1
            target = bytes_at(address + depth * canvas[0], (3 * depth * height * width,))
        call_at(kernels[kind], (this, before, source, target, width, height, form))
    finish_stores()
    return -1, decoding

"""Reading many ranges of local files in one call. From Python, every read would hand the GIL to another thread."""

import numpy as np
from numba import types

from shardforge.imaging.jit import array_of, kernel

_pread = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.uintp, types.int64))


@kernel(array_of(types.int64, 2), array_of(types.uint8, writable=True))
def gather(reads: np.ndarray, memory: np.ndarray) -> bool:
    """A row of `reads` is a length, an offset, a file descriptor and a place in `memory`. Return whether all came."""
    for n in range(len(reads)):
        length, at = reads[n, 0], reads[n, 3]
        if not 0 <= at <= at + length <= len(memory):
            return False
        if _pread(reads[n, 2], memory.ctypes.data + np.uintp(at), length, reads[n, 1]) != length:
            return False
    return True

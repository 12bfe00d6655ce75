"""The arguments of the kernels that each carry out one kind of pass."""

import numba
from numba import types

from shardforge.jit import BYTES, WRITABLE_BYTES, kernel
from shardforge.plan.operations import OPERATION
from shardforge.plan.passes import PASS

_PASS, _TRIPLE = numba.from_dtype(PASS), types.UniTuple(types.float32, 3)

# (operation, this, before, source, target): `this` is the pass to run, and `before` the pass that made its source. The
# arrays hold the RGB bytes of their windows, and each has SLACK bytes to spare.
pass_kernel = kernel(numba.from_dtype(OPERATION), _PASS, _PASS, BYTES, WRITABLE_BYTES)
# For a pass that may write into a batch: (this, before, source, target, the target's width, height and `PixelFormat`).
output_kernel = kernel(
    _PASS,
    _PASS,
    BYTES,
    WRITABLE_BYTES,
    types.int64,
    types.int64,
    types.Tuple((types.boolean, types.int64, _TRIPLE, _TRIPLE, types.boolean)),
)

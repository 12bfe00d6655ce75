"""`call_at` follows Numba's calling convention, which is private. These fail if that changes."""

import numba
import numpy as np
import pytest

from shardforge.jit import call_at


@numba.njit((numba.int64[::1], numba.types.UniTuple(numba.int64, 2), numba.float64), nogil=True)
def store_product(target, factors, limit):
    if factors[0] < 0:
        raise ValueError("negative")
    target[1] = factors[0] * factors[1]
    return target[1] > limit


@numba.njit
def call(address, target, first, limit):
    return call_at(address, (target, (first, 7), limit))


@pytest.fixture
def address():
    (compiled,) = store_product.overloads.values()
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


@pytest.mark.parametrize(("limit", "is_above"), [(41.5, True), (42.5, False)])
def test_a_call_by_address_passes_arrays_tuples_and_floats_and_returns_the_result(address, limit, is_above):
    target = np.zeros(3, np.int64)
    assert call(address, target, 6, limit) is is_above
    assert target.tolist() == [0, 42, 0]


def test_a_call_by_address_passes_an_exception_on(address):
    with pytest.raises(ValueError, match="negative"):
        call(address, np.zeros(3, np.int64), -1, 0.0)

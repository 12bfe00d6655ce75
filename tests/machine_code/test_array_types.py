"""Kernels in a process where Numba's shared array types are edited, as by an FFCV loader."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys
import numba, numpy as np
from shardforge.jit import BYTES, WRITABLE_BYTES, kernel

@kernel(WRITABLE_BYTES)
def increment(data):
    data[0] += 1

@kernel(WRITABLE_BYTES)
def double(data):
    data[0] *= 2

@kernel(BYTES)
def first(data):
    return data[0]

data = np.array([20], np.uint8)
for step in sys.argv[1:]:
    if step == "edit":
        numba.uint8[::1].mutable = False
    else:
        globals()[step].call(data)
print(first.call(data))
data.flags.writeable = False
try:
    double.call(data)
except TypeError:
    print("refused")
"""


@pytest.mark.slow
def test_kernels_keep_their_declared_types_and_their_cache_entries(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    for steps in ("increment edit double", "increment edit double", "edit increment edit double", "increment double"):
        command = [sys.executable, tmp_path / "program.py", *steps.split()]
        ran = subprocess.run(
            command, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
        )
        assert ran.stdout.split() == ["42", "refused"], ran.stderr
        assert len(list(tmp_path.rglob("*.kernel"))) == 3

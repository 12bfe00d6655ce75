import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from shardforge.compiler.code_hash import CodeHash
from shardforge.registry import REGISTRY

# Each is a module with a `step`, whose behaviour depends on VALUE in another way.
STEPS = {
    "constant": "def step(s): return s + VALUE",
    "global": "K = VALUE\ndef step(s): return s + K",
    "default": "def step(s, *, k=VALUE): return s + k",
    "closure": "step = (lambda k: lambda s: s + k)(VALUE)",
    "helper": "def a(): return VALUE\ndef b(): return b and a()\ndef step(s): return [b() for _ in s]",
    "attribute of a function": "def step(s): return step.k\nstep.k = VALUE",
    "other module": "import my_helper\ndef step(s): return getattr(my_helper, 'get')()",
    "late import": "def step(s):\n from my_helper import get\n return get()",
    "late import from a package": "def step(s):\n from my_package import inner\n return inner.K",
    "installed package": "import my_installed\ndef step(s): return my_installed.get()",
    "partial": "import functools\nstep = functools.partial(lambda s, *, k: k, k=VALUE)",
    "cached helper": "import functools\n@functools.cache\ndef k(): return VALUE\ndef step(s): return k()",
    "library's decorator": "import torch\n@torch.no_grad()\ndef step(s): return VALUE",
    "Numba": "import numba\n@numba.njit\ndef k(): return VALUE\ndef step(s): return k()",
    "base class": "class A:\n @property\n def k(s): return VALUE\nclass B(A):\n def __call__(s, x): s.k\nstep = B()",
    "method": "class A:\n __slots__ = 'k'\n def f(s, x): s.k\na = A()\na.k = VALUE\nstep = a.f",
    "hidden from pickle": "class A:\n def __getstate__(s): pass\n def __call__(s, x): s.k\nstep = A()\nstep.k = VALUE",
    "dataclass": "import dataclasses as d\n@d.dataclass\nclass A:\n k: int\n def __call__(s, x): 0\nstep = A(VALUE)",
    "enum": "import enum\nclass E(enum.Enum): A = VALUE\ndef step(s): return E.A.value",
    "array": "import numpy\nK = numpy.zeros(9999); K[5000] = VALUE\ndef step(s): return K",
    "model": "import torch\nstep = torch.nn.Linear(1, 1, False).requires_grad_(False)\nstep.weight[0] = VALUE",
    "torchvision": "from torchvision.transforms import v2\nstep = v2.Resize(VALUE)",
    "set": "K = {'a', 'b', 'c', 'd', 'VALUE'}\ndef step(s): return s in K or s in {'e', 'f', 'g'}",
    "pattern": "import re\nK = re.compile('VALUE')\ndef step(s): return K",
    "lock": "import logging, threading\nK = threading.Lock(), logging.getLogger('a'), VALUE\nstep = lambda s: K",
    "helper's helper": "from my_package.outer import get\ndef step(s): return get()",
    "global set as the program runs": "import os\nK = os.environ['MY_SETTING']\ndef step(s): return K",
    "parsed arguments": "import argparse, os\nA = argparse.Namespace(k=os.environ['MY_SETTING'])\nstep = lambda s: A",
    "helper's global": "import my_fixed, os\nmy_fixed.K = os.environ['MY_SETTING']\ndef step(s): return my_fixed.K",
    "class attribute": "import os\nclass A:\n k = os.environ['MY_SETTING']\n def __call__(s, x): s.k\nstep = A()",
    "one of two lambdas": "import os\nstep = [lambda s: 1, lambda s: 2][os.environ['MY_SETTING'] == '1']",
    "one of two functions": "import os\ndef a(s): 1\ndef b(s): 2\nstep = a if os.environ['MY_SETTING'] == '1' else b",
    "named tuple": "import typing\nclass A(typing.NamedTuple): k: int\nK = A(VALUE)\ndef step(s): return K",
    "albumentations": "import albumentations as A\nstep = A.Compose([A.Resize(VALUE, 9)], seed=1)",
    "data frame": "import pandas\nK = pandas.DataFrame({'a': [VALUE], 'b': ['x']})\ndef step(s): return K",
    "cycle": "class A:\n def __call__(s, x): s.k\nstep = A()\nstep.k = VALUE\nstep.call = step.__call__",
    "registered type": (
        "import shardforge\nshardforge.register(lambda: VALUE, name='MyType', force=True)\n"
        "def step(s): return shardforge.Compose({'type': 'MyType'})(s)"
    ),
}


@pytest.fixture
def fingerprint_of(tmp_path, monkeypatch):
    """Write the modules with a value in them, import them afresh, and return the fingerprint of `step`."""
    for folder in ("my_package", "site-packages"):
        (tmp_path / folder).mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.chdir(tmp_path)
    for name in ("NO_ALBUMENTATIONS_UPDATE", "ALBUMENTATIONS_NO_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(REGISTRY._groups, "default", dict(REGISTRY._groups["default"]))

    def fingerprint_of(code, value, after_import=lambda: None):
        files = {
            "my_steps.py": code,
            "my_helper.py": "def get(): return VALUE",
            "my_package/inner.py": "K = VALUE",
            "site-packages/my_installed.py": "def get(): return VALUE",
            "my_package/outer.py": "def get():\n from .inner import K\n return K",
            "my_fixed.py": "K = 0",
        }
        for name, text in files.items():
            (tmp_path / name).write_text(text.replace("VALUE", str(value)))
        monkeypatch.setenv("MY_SETTING", str(value))
        importlib.invalidate_caches()
        try:
            step, found = importlib.import_module("my_steps").step, CodeHash()
            after_import()
            found.add(step)
            return found
        finally:
            for name in [name for name in sys.modules if name.startswith("my_")]:
                del sys.modules[name]

    return fingerprint_of


@pytest.mark.parametrize("kind", STEPS)
def test_a_change_is_seen_and_no_change_is_not(fingerprint_of, kind):
    first, same, changed = (fingerprint_of(STEPS[kind], value) for value in (1, 1, 2))
    assert first.doubt == ""
    assert first.hash.digest() == same.hash.digest() != changed.hash.digest()


@pytest.mark.parametrize("kind", [kind for kind, code in STEPS.items() if "VALUE" in code])
def test_values_count_when_the_source_file_stays_the_same(fingerprint_of, kind):
    code = STEPS[kind].replace("'VALUE'", "str(VALUE)").replace("VALUE", "N")
    code = f"import os\nN = int(os.environ['MY_SETTING'])\n{code}"
    assert fingerprint_of(code, 1).hash.digest() != fingerprint_of(code, 2).hash.digest()


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import functools\n@functools.cache\ndef k(): return 1\nk()\ndef step(s): return k()", "k has cached results"),
        ("K = (each for each in [1])\ndef step(s): return K", "a generator in the code cannot be hashed"),
        ("step = (lambda k: lambda s: k)(memoryview(b''))", "a memoryview in the code cannot be hashed"),
        ("K = []\nfor _ in range(50000): K = [K]\ndef step(s): return K", "a list in the code cannot be hashed"),
        ("cell = {'__name__': '__main__'}\nexec('def f(s): 1', cell)\nstep = cell['f']", "f has no source file"),
        ("exec('def step(s): 1')", "step is not as"),
    ],
)
def test_what_cannot_be_known_is_named(fingerprint_of, code, reason):
    assert reason in fingerprint_of(code, 1).doubt


def test_a_file_edited_after_its_import_does_not_vouch_for_the_old_code(fingerprint_of):
    found = fingerprint_of(STEPS["other module"], 1, lambda: Path("my_helper.py").write_text("def get(): return 2"))
    assert "get is not as" in found.doubt and "my_helper.py" in found.doubt


@pytest.mark.slow
def test_it_is_the_same_in_another_process_and_folder(tmp_path):
    kinds = ["set", "dataclass", "enum", "model", "base class", "cached helper", "lock"]
    report = "code = CodeHash(); code.add(step); print(code.doubt or code.hash.hexdigest())"
    script = "from shardforge.compiler.code_hash import CodeHash\n"
    script += "".join(f"{STEPS[kind].replace('VALUE', '1')}\n{report}\n" for kind in kinds)
    runs = []
    for seed in "12":
        (tmp_path / seed).mkdir()
        (tmp_path / seed / "run.py").write_text(script)
        command, environment = [sys.executable, tmp_path / seed / "run.py"], os.environ | {"PYTHONHASHSEED": seed}
        runs.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
    first, second = (run.communicate()[0].split() for run in runs)
    assert first == second and len(set(first)) == len(kinds)

"""One hash of everything that decides how samples are compiled: the recipe, and all the code that it can reach.

It is taken from the live objects, not from source files, so it also sees closures, notebooks and changed globals.
"""

import copyreg
import dis
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import torch
from xxhash import xxh3_128, xxh3_128_hexdigest

from shardforge.compiler.inputs import file_digest
from shardforge.compiler.libraries import is_users, library_identity, own_identity
from shardforge.registry import REGISTRY

_PLAIN = (type(None), bool, int, float, complex, type(...), type(NotImplemented))
_STATELESS = (type(threading.Lock()), type(threading.RLock()), type(sys.stdout), type(sys.__stdout__))
# With these, code can reach what its text does not name.
_DYNAMIC_BUILTINS = {"__import__", "eval", "exec", "globals"}
_DYNAMIC_IMPORTS = {"import_module", "run_path", "run_module", "exec_module"}
# These look at files from native code or from other threads, where `step_reads` cannot watch them.
_UNWATCHED_CALLS = {
    *("imread", "imreadmulti", "VideoCapture", "FileStorage", "read_image", "read_file", "decode_image"),
    *("exists", "lexists", "isfile", "isdir", "is_file", "is_dir", "stat", "getsize", "getmtime"),
    *("Thread", "ThreadPool", "ThreadPoolExecutor", "ProcessPoolExecutor"),
}
_UNWATCHED_LIBRARIES = {
    *("duckdb", "h5py", "lmdb", "netCDF4", "onnxruntime", "OpenEXR", "openslide", "osgeo"),
    *("polars", "pyarrow", "pyvips", "rasterio", "safetensors", "SimpleITK"),
}
_BOOKKEEPING = {
    *("__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__", "__warningregistry__"),
    *("__annotations__", "__dict__", "__doc__", "__firstlineno__", "__slotnames__", "__weakref__", "_abc_impl"),
}


class Fingerprint:
    """`doubt` names something whose changes cannot be seen, if there is any.

    `imported` and `registered` are the user's modules and types that the code looks up only as it runs.
    """

    def __init__(self, source: Any, steps: Any, store: Any) -> None:
        self.doubt = ""
        self.imported: dict[str, ModuleType] = {}
        self.registered: dict[str, Any] = {}
        self._hash = xxh3_128(own_identity().encode())
        self._seen: dict[int, tuple[int, Any]] = {}
        self._libraries: set[str] = set()
        try:
            self._reads_files = True
            self._add(steps, store)
            self._reads_files = False  # A source's files are followed entry by entry.
            self._add(source)
        except Exception as error:  # Such as a proxy that answers oddly, or very deep nesting.
            self._doubt(f"a value that cannot be examined ({type(error).__name__})")
        self._seen.clear()

    def with_values(self, *values: Any) -> str:
        """Return the hash together with some JSON values, or nothing if there is doubt."""
        return "" if self.doubt else xxh3_128_hexdigest(self._hash.digest() + ascii(values).encode())

    def _doubt(self, cause: str) -> None:
        self.doubt = self.doubt or cause

    def _doubt_unwatched(self, names: Iterable[str], unwatched: set[str]) -> None:
        if self._reads_files and (found := unwatched.intersection(names)):
            self._doubt(f"`{min(found)}`, which may look at files")

    def _write(self, label: str, data: Any = b"") -> None:
        self._hash.update(f"{label!a} {len(data)} ".encode())
        self._hash.update(data)

    def _add(self, *values: Any) -> None:
        self._write(f"{len(values)} values")
        for value in values:
            kind = type(value)
            if kind in _PLAIN:
                self._write(hex(value) if kind is int else repr(value))
            elif kind in (bytes, bytearray):
                self._write(kind.__name__, value)
            elif kind is str or isinstance(value, PurePath):
                self._add_text(str(value))
            elif kind is tuple:
                self._add(*value)
            elif kind in (set, frozenset):
                self._add("set", *sorted(value, key=repr))
            elif id(value) in self._seen:
                self._write(f"again {self._seen[id(value)][0]}")
            else:
                self._seen[id(value)] = len(self._seen), value  # Held, so that its id is not used again.
                self._write(kind.__qualname__)
                self._add(*self._parts(value))

    def _add_text(self, text: str) -> None:
        """Text may be the name of a file, an environment variable or a registered type."""
        self._write("text", text.encode(errors="surrogatepass"))
        if text.isidentifier():
            self._write(os.environ.get(text, "") if text.isupper() else "")
            if (target := REGISTRY.get(text)) and is_users(_home(target)):
                self.registered[text] = target
                self._add(target)
        elif self._reads_files and "." in text and os.path.isfile(text):
            with suppress(OSError):
                self._write(str(file_digest(text)))

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind is list:
            return value
        if kind in (dict, MappingProxyType):
            return list(value.items())
        if isinstance(value, ModuleType):
            return self._module_parts(value)
        if isinstance(value, type):
            if not is_users(home := _home(value)):
                return [self._library(home), value.__qualname__]
            return [kind, value.__bases__, *_namespace(value)]
        if kind is FunctionType:
            return self._function_parts(value)
        if kind is CodeType:
            shape = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
            return [*shape, value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, value.co_varnames]
        if kind is MethodType:
            return [value.__func__, value.__self__]
        if kind is BuiltinFunctionType:
            self._doubt_unwatched([value.__name__], _UNWATCHED_CALLS)
            return [value.__qualname__, value.__self__, sys.modules.get(value.__module__)]
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is property:
            return [value.fget, value.fset]
        if kind in _STATELESS and (not hasattr(value, "readable") or not value.readable()):
            return []
        if _home(kind).startswith("numba.") and hasattr(value, "py_func"):
            return [value.py_func, value.targetoptions]
        return self._object_parts(value)

    def _object_parts(self, value: Any) -> list[Any]:
        """An object is what pickle would keep of it, and any attribute that its class hides from pickle."""
        kind = type(value)
        try:
            if isinstance(value, torch.Tensor):  # Its pickle holds an address.
                data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
                return [kind, str(value.dtype), tuple(value.shape), data]
            reducer = copyreg.dispatch_table.get(kind)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            self._doubt(f"a {_home(kind)}.{kind.__qualname__}")
            return []
        attributes = getattr(value, "__dict__", None)
        if isinstance(reduced, str):  # It is pickled by name, as a function under `functools.cache` is.
            if self._reads_files and is_users(_home(value)) and hasattr(value, "cache_info") and value.cache_info()[3]:
                self._doubt(f"what {reduced} has cached in this process")
            return [kind, reduced, attributes if hasattr(value, "__wrapped__") else sys.modules.get(_home(value))]
        parts = [list(each) if isinstance(each, Iterator) else each for each in reduced]
        return [kind, *parts, attributes if is_users(_home(kind)) else None]

    def _module_parts(self, module: ModuleType) -> list[Any]:
        if not is_users(module.__name__):
            return [self._library(module.__name__)]
        file = getattr(module, "__file__", None) or ""
        return [file_digest(file)] if file.endswith((".so", ".pyd")) else _namespace(module)

    def _function_parts(self, function: FunctionType) -> list[Any]:
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It has no value yet.
                cells.append(cell.cell_contents)
        space = function.__globals__
        if not is_users(home := space.get("__name__", "")):
            if function.__name__ in _DYNAMIC_IMPORTS:
                self._doubt(f"`{function.__name__}`")
            self._doubt_unwatched([function.__name__], _UNWATCHED_CALLS)
            # A library's decorator may have wrapped a user's function, or closed over a user's values.
            return [self._library(home), function.__qualname__, function.__defaults__, *cells]
        parts = [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), *cells]
        for code in _with_nested(function.__code__):
            self._doubt_unwatched(code.co_names, _UNWATCHED_CALLS)
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for number, step in enumerate(steps):
                name, is_global = step.argval, step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
                if step.opname == "IMPORT_NAME":
                    level, names = steps[number - 2].argval, steps[number - 1].argval
                    parts += self._import("." * level + name, space.get("__package__"), names or ())
                elif is_global and name in space and (name not in _BOOKKEEPING or name == "__file__"):
                    parts.append((name, space[name]))
                elif is_global and name in _DYNAMIC_BUILTINS:
                    self._doubt(f"`{name}` in {function.__qualname__}")
            for first, second in pairwise(step.argval for step in steps if step.opcode in dis.hasname):
                if second in _DYNAMIC_IMPORTS or (first, second) == ("sys", "modules"):
                    self._doubt(f"`{second}` in {function.__qualname__}")
        return parts

    def _import(self, name: str, package: str | None, children: tuple[str, ...]) -> list[Any]:
        """Follow an import inside a function."""
        try:
            name = importlib.util.resolve_name(name, package)
            if not is_users(name):
                return [self._library(name)]
            __import__(name, fromlist=children)
        except Exception as error:  # The code may allow for that. If not, it fails on the first sample.
            return [type(error)]
        top = name.partition(".")[0]
        modules = {each: sys.modules[each] for each in sorted(sys.modules) if each.partition(".")[0] == top}
        self.imported |= modules
        return list(modules.values())

    def _library(self, module: str) -> str:
        if (top := module.partition(".")[0]) not in self._libraries:
            self._libraries.add(top)
            self._doubt_unwatched([top], _UNWATCHED_LIBRARIES)
            self._write(library_identity(top))
        return module


def _home(owner: Any) -> str:
    """Cython's own types have no module."""
    return home if isinstance(home := getattr(owner, "__module__", ""), str) else "builtins"


def _namespace(owner: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(owner).items() if name not in _BOOKKEEPING]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)

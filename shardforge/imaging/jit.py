"""How kernels are compiled: on first use, with the GIL released, and cached on disk where that is possible."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.extending import intrinsic
from xxhash import xxh32_hexdigest

from shardforge.collector import collector_paused

_COMPILING = threading.Lock()


def array_of(dtype: Any, ndim: int = 1, *, writable: bool = False) -> Any:
    """The Numba type of a C-contiguous array. A read-only type accepts writable arrays too."""
    return types.Array(dtype, ndim, "C", readonly=not writable)


class _Kernel:
    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function, self._arguments = function, arguments

    @cached_property
    def call(self) -> Callable[..., Any]:
        with _COMPILING, collector_paused():  # Threads that arrive together share one compilation.
            return self._compiled

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        flags = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
        # The name is that of the cache's file. Numba itself sees no change in a subroutine from another file.
        self._function.__qualname__ += f"_{_sources_hash()}"
        try:
            return self._loaded(flags) or numba.njit(self._arguments, cache=True, **flags)(self._function)
        except (RuntimeError, OSError):  # No cache folder is writable.
            return numba.njit(self._arguments, **flags)(self._function)

    def _loaded(self, flags: dict[str, Any]) -> Callable[..., Any] | None:
        """Numba would first import its whole compiler, and SciPy, which takes half a second and is not needed."""
        dispatcher = numba.njit(cache=True, **flags)(self._function)
        with suppress(AttributeError, TypeError), global_compiler_lock:
            rtsys.initialize(dispatcher.targetctx)
            if compiled := dispatcher._cache._load_overload(self._arguments, dispatcher.targetctx):
                dispatcher.add_overload(compiled)
                dispatcher.disable_compile()
                return dispatcher
        return None


@cache
def _sources_hash() -> str:
    """Covers every file of this folder that holds kernel code, and whether indices are checked."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    kernels = (source for source in sources if b"imaging.jit" in source)
    return xxh32_hexdigest(b"".join([*kernels, bytes(bool(numba.config.BOUNDSCHECK))]))


def kernel(*arguments: Any) -> Callable[[Callable[..., Any]], _Kernel]:
    """Mark an entry point, run as `name.call(...)`. Fixed argument types mean that it is compiled only once."""
    return lambda function: _Kernel(function, arguments)


class _ForLinkingOnly(JITCodeLibrary):
    """A kernel takes a copy of each subroutine's LLVM code, so machine code for the subroutine alone would never run.

    If Numba renames these private methods, they are not called, and compiling only takes longer.
    """

    _final_module: Any

    def _optimize_final_module(self) -> None:
        """The kernel's copy is optimised."""

    def _finalize_final_module(self) -> None:
        whole = self._final_module.clone()
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_final_module()
        self._final_module = whole


class _SubroutineCompiler(Compiler):
    def __init__(self, typing: Any, target: Any, library: Any, *rest: Any) -> None:
        super().__init__(typing, target, library or _ForLinkingOnly(target.codegen(), "subroutine"), *rest)


def subroutine(function: Callable[..., Any], **flags: bool) -> Callable[..., Any]:
    """Mark a function that only kernels call."""
    flags |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(error_model="numpy", pipeline_class=_SubroutineCompiler, **flags)(function)


def leaf(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a subroutine that makes no array. It is spared reference counting, whose atomic operations are slow."""
    return subroutine(function, _nrt=False)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a leaf that is too small or too hot to be worth a call."""
    return subroutine(function, forceinline=True, _nrt=False)


def pasted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function that becomes part of its caller. Each level of calls compiles all below it again."""
    return numba.njit(inline="always")(function)


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, pointee: Any, span: Any) -> Any:
    """Emit a `pointee` pointer to flat element `index`. Under NUMBA_BOUNDSCHECK, `span` elements there must exist."""
    record = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        last = builder.add(index, index.type(span - 1) if isinstance(span, int) else builder.sub(span, span.type(1)))
        for element in (index, last):
            cgutils.do_boundscheck(context, builder, element, record.nitems)
    return builder.bitcast(builder.gep(record.data, [index]), pointee.as_pointer())


@intrinsic
def bytes_at(typing: Any, place: Any, shape: Any) -> Any:
    """The read-only uint8 array at an address, so that a kernel can take many. Its caller keeps them alive."""
    kind = array_of(types.uint8, len(shape))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        from numba.np.arrayobj import populate_array

        array, sides = context.make_array(kind)(context, builder), cgutils.unpack_tuple(builder, args[1])
        strides = list(accumulate(sides[:0:-1], builder.mul, initial=cgutils.intp_t(1)))[::-1]
        return populate_array(array, builder.inttoptr(args[0], array.data.type), sides, strides, 1, None)._getvalue()

    return kind(types.int64, types.UniTuple(types.int64, len(shape))), generate

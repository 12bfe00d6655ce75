"""A kernel, which is loaded or compiled on first use."""

import importlib
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numba

from shardforge.cores import usable_cores
from shardforge.forks import fork_safe_lock
from shardforge.machine_code import entries, serialising
from shardforge.machine_code.array_types import accept_writable_arrays, as_declared
from shardforge.machine_code.claims import Claim
from shardforge.machine_code.helpers import start_helper

if TYPE_CHECKING:
    from numba.core.dispatcher import Dispatcher

KERNELS: dict[str, "Kernel"] = {}
# The kernels that a first batch waits longest for. On a cold start, a helper process compiles each group.
FIRST_NEEDED = (
    ("imaging.jpeg.decoder.decode_region",),
    ("plan.passes.lower",),
    ("backends.cpu.resample.resample", "backends.cpu.dispatch.run_passes"),
)

_COMPILING = fork_safe_lock()
_logger = logging.getLogger("shardforge")


class Kernel:
    """A Numba function with fixed argument types. `call(...)` runs it, after loading or compiling it the first time."""

    def __init__(
        self, function: Callable[..., object], arguments: tuple[object, ...], flags: Mapping[str, object]
    ) -> None:
        self._function, self._arguments, self._flags = function, arguments, flags
        self._sources = entries.sources_of(function.__code__.co_filename)  # Now, before anyone can edit them.
        label = f"{function.__module__.removeprefix('shardforge.')}.{function.__name__}"
        namesakes = sum(each.partition("-")[0] == label for each in list(KERNELS))  # A factory makes several.
        self.label = f"{label}-{namesakes}" if namesakes else label
        function.__qualname__ += f"_{namesakes}"
        self.call: Callable[..., Any] = lambda *arguments: self._ready()(*arguments)
        self._dispatcher: Dispatcher | None = None
        KERNELS[self.label] = self

    @cached_property
    def address(self) -> int:
        """Where its machine code starts, for `call_at`."""
        (compiled,) = self._ready().overloads.values()
        return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)

    @property
    def entry(self) -> str:
        """The name of its file in the cache."""
        captured = [cell.cell_contents for cell in self._function.__closure__ or ()]
        constants = [each for each in captured if not callable(each)]
        return entries.entry_name(self.label, (self._sources, as_declared(self._arguments), self._flags, constants))

    @property
    def is_cached(self) -> bool:
        return entries.read(self.entry) is not None

    def _ready(self) -> "Dispatcher":
        with _COMPILING:  # Threads that arrive together share one compilation.
            if self._dispatcher is None:
                dispatcher = self._load() or self._compile_once()
                accept_writable_arrays(dispatcher)
                self.call = self._dispatcher = dispatcher
            return self._dispatcher

    def _compile_once(self) -> "Dispatcher":
        """Of the processes that share the cache, one compiles, and the others wait and load its result."""
        if (folder := entries.writable_folder()) is None:
            _warn_of_no_cache()
            return self._compile(None)
        _start_helpers(folder)
        with closing(Claim(folder / self.entry)) as claim:
            claim.take(wait=True)
            dispatcher = self._load() or self._compile(folder)
            claim.settle()
            return dispatcher

    def store(self, folder: Path, *, wait: bool) -> None:
        """Compile it into the cache if it is missing. Without `wait`, skip it if another process is compiling it."""
        if self.is_cached:
            return
        with _COMPILING, closing(Claim(folder / self.entry)) as claim:
            if claim.take(wait=wait):
                if not self.is_cached:
                    self._compile(folder)
                claim.settle()

    def _load(self) -> "Dispatcher | None":
        content = entries.read(self.entry)
        return None if content is None else serialising.load(numba.njit(**self._flags)(self._function), content)

    def _compile(self, folder: Path | None) -> "Dispatcher":
        """Compile the kernel, and save it in `folder` if that can be done."""
        dispatcher = numba.njit(**self._flags)(self._function)
        dispatcher.compile(as_declared(self._arguments))
        dispatcher.disable_compile()
        if folder and (content := serialising.dump(dispatcher)):
            with suppress(OSError):
                entries.write(folder / self.entry, content)
        return dispatcher


@cache
def _warn_of_no_cache() -> None:
    _logger.warning(
        "Kernels are being compiled, and cannot be kept, so every process will spend seconds on this. Run `shardforge "
        "warm` when the image is built, on this kind of processor, or set NUMBA_CACHE_DIR to a writable folder."
    )


@cache
def _start_helpers(folder: Path) -> None:
    """The claims are taken first and handed over, so that of many ranks only one starts a helper for a kernel."""
    for group in FIRST_NEEDED[: usable_cores() - 1]:
        with ExitStack() as stack:
            missing = [KERNELS[label] for label in group if label in KERNELS and not KERNELS[label].is_cached]
            claims = {each.label: stack.enter_context(closing(Claim(folder / each.entry))) for each in missing}
            taken = {label: each.descriptor for label, each in claims.items() if each.take(wait=False)}
            if descriptors := [each for each in taken.values() if each is not None]:
                start_helper(list(taken), descriptors)


def compile_labelled(labels: Iterable[str], are_claimed: bool) -> None:
    """Compile these kernels into the cache. It runs in a helper, whose parent may have claimed them for it."""
    if folder := entries.writable_folder():
        for label in labels:
            importlib.import_module(f"shardforge.{label.rpartition('.')[0]}")
            if not are_claimed:
                KERNELS[label].store(folder, wait=False)
                continue
            KERNELS[label]._compile(folder)
            with closing(Claim(folder / KERNELS[label].entry)) as claim:
                claim.settle()

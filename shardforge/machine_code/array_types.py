"""Keeps kernels callable when another library edits Numba's shared array types.

An FFCV loader marks the one object that stands for `uint8[::1]` as read-only. Numba then makes a new object, but its
dispatcher goes on knowing arrays by the old one.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from numba.types import Array

if TYPE_CHECKING:
    from numba.core.dispatcher import Dispatcher

# Every object that has stood for a writable type, by the type's name and the object's id.
_writable: defaultdict[str, dict[int, Array]] = defaultdict(dict)


def as_declared(arguments: Iterable[object]) -> tuple[object, ...]:
    """Return argument types without any edits. A type's name still tells what it was."""
    return tuple(each.copy(readonly="readonly" in each.name) if isinstance(each, Array) else each for each in arguments)


def accept_writable_arrays(dispatcher: "Dispatcher") -> None:
    """Let a kernel take writable arrays, by whichever object the dispatcher knows them.

    This also makes their types before the first call. Threads that make one at the same time can get two objects.
    """
    for declared in dispatcher.signatures[0]:
        if isinstance(declared, Array):
            current = declared.copy(readonly=False)
            _writable[current.name][id(current)] = current
            for each in _writable[current.name].values():
                if each is not declared:
                    with suppress(AttributeError):  # This is Numba's private interface. A test notices a change.
                        dispatcher.typingctx.tm.set_safe_convert(each, declared)

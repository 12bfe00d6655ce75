"""Python's garbage collector, each full pass of which takes a tenth of a second once torch is imported."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_FROZEN_BY_PYTHON = 1000  # Python 3.12 freezes a few hundred objects by itself.


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects which last, and would otherwise set off pass after pass."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def collector_limited() -> Iterator[None]:
    """For long work that must still be collected: its passes leave out every object that exists now."""
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON:  # Thawing would undo what someone else has frozen.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()

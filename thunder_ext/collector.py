"""Importing and compiling make millions of objects that live on. Python's collector would walk them again and again."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_MANY_OBJECTS = 50_000
# The interpreter starts with a few hundred.
_FROZEN_BY_PYTHON = 1000


@contextlib.contextmanager
def paused() -> Iterator[bool]:
    """Says whether it was on."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield was_on
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def collecting_once(*, leaves_garbage: bool = True) -> Iterator[None]:
    """At the end. If many objects are left, they join the oldest generation at once, with no full collection."""
    with paused() as was_on:
        if was_on:
            # The program's own garbage must not grow old with them.
            gc.collect(1)
        yield
        # Unfreezing would also undo the program's own `gc.freeze()`.
        if was_on and gc.get_count()[0] > _MANY_OBJECTS and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            if leaves_garbage:
                gc.collect(0)
            gc.freeze()
            gc.unfreeze()

"""Giving up on a kernel: for a reason, or because it takes too long."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class Refused(Exception):
    """There is no proven equivalent. `what` continues "the kernel ...", or else "the launcher ..."."""

    def __init__(self, what: str, line: str | None = None, kernel: str | None = None) -> None:
        super().__init__(what)
        self.what, self.line, self.kernel = what, line, kernel

    def __str__(self) -> str:
        subject = "launcher" if self.kernel is None else f"Triton kernel `{self.kernel}`"
        return f"{subject} {self.what}" + (f", at {self.line}" if self.line else "")


class StateChanged(Refused):
    def __init__(self) -> None:
        super().__init__("changes Python state outside its arguments")


@contextlib.contextmanager
def at_line(line: str | None) -> Iterator[None]:
    """A refusal that has no line yet gets this one."""
    try:
        yield
    except Refused as refused:
        refused.line = refused.line or line
        raise


class _Budget(threading.local):
    left: float = float("inf")


_budget = _Budget()


@contextlib.contextmanager
def limited(steps: int) -> Iterator[None]:
    """Work is counted and not timed, so that a busy machine reaches the same verdict."""
    before, _budget.left = _budget.left, steps
    try:
        yield
    except RecursionError:
        raise Refused("is too large to be proven") from None
    finally:
        _budget.left = before


def spend(steps: int = 1) -> None:
    _budget.left -= steps
    if _budget.left < 0:
        raise Refused("is too large to be proven")

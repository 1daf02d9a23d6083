"""A trace's first run, which may show that the trace should not have been planned as it was."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Iterator
from typing import Protocol

from ..errors import CompilationError
from ..reasons import Reason


class Audit(Protocol):
    """Compares one fused call with its original."""

    @property
    def is_due(self) -> bool: ...

    @property
    def doubt(self) -> str | None:
        """Why the call has not been compared."""

    def distrusted_for(self, reason: Reason) -> Distrusted: ...

    def rehearse(self, *args: object) -> object:
        """What the call's line returns, by the original if that can run. Nothing is changed. Raises Distrusted."""


class Distrusted(Exception):
    """What is now known of an op changes the plan."""

    def __init__(self, audit: Audit, reason: Reason, *, is_built_on: bool) -> None:
        self.audit, self.reason = audit, reason
        # Whether the rest of the trace relies on the fusion, so that running the region unfused would not help.
        self.is_built_on = is_built_on


class _Current(threading.local):
    audits: Collection[Audit] = ()


_restarting = _Current()


@contextlib.contextmanager
def restarting_for(audits: Collection[Audit]) -> Iterator[None]:
    """If one of these distrusts its op, the caller will plan anew and start again."""
    outer, _restarting.audits = _restarting.audits, audits
    try:
        yield
    finally:
        _restarting.audits = outer


def go_on_unfused(distrusted: Distrusted) -> None:
    """Raises if the run is to start again, or cannot be put right."""
    if distrusted.audit in _restarting.audits:
        raise distrusted
    if distrusted.is_built_on:
        raise CompilationError(
            f"An op cannot fuse, because {distrusted.reason}; and its backward or a write relies on that. "
            f"{distrusted.reason.remedy}"
        ) from None

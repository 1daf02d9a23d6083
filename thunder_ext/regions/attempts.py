"""A trace's first run, which may show that the trace should not have been planned as it was."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from ..errors import CompilationError
from ..reasons import Reason


class Audit(Protocol):
    """Compares one fused call with its original."""

    @property
    def is_due(self) -> bool: ...

    @property
    def doubt(self) -> str | None:
        """Why the call has not been compared."""

    def rehearse(self, *args: Any) -> Any:
        """What the call's line returns, by the original if that can run. Nothing is changed. Raises Distrusted."""


class Distrusted(Exception):
    """What is now known of an op changes the plan."""

    def __init__(self, audit: Audit, reason: Reason, *, spoils_backward: bool) -> None:
        self.audit, self.reason, self.spoils_backward = audit, reason, spoils_backward


@dataclass
class Attempt:
    # If one of these distrusts its op, the caller plans anew and starts again.
    restarts_for: Collection[Audit] = ()
    # The run was finished without the fusion, and the next one needs a new plan.
    is_stale: bool = False


class _Current(threading.local):
    attempt: Attempt | None = None


_current = _Current()


@contextlib.contextmanager
def attempting(restarts_for: Collection[Audit]) -> Iterator[Attempt]:
    outer, _current.attempt = _current.attempt, Attempt(restarts_for)
    try:
        yield _current.attempt
    finally:
        _current.attempt = outer


def go_on_unfused(distrusted: Distrusted) -> None:
    """Raises if the run is to start again, or cannot be put right."""
    attempt = _current.attempt or Attempt()
    if distrusted.audit in attempt.restarts_for:
        raise distrusted
    if distrusted.spoils_backward:
        raise CompilationError(
            f"A fused backward cannot be trusted, because {distrusted.reason}. {distrusted.reason.remedy} Until then, "
            'pass backward="original".'
        ) from None
    attempt.is_stale = True

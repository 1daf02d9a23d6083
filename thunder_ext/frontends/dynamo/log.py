"""What happened in one call of a compiled function, for `explain` and `last_traces`."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, slots=True)
class Visit:
    """One run of a graph."""

    graph: Any
    schedule: Any
    # The ids of its arguments, by which a module's own tensors are known again.
    arguments: tuple[int, ...]
    # The value of each of its symbols.
    sizes: dict[Any, int] = field(default_factory=dict)
    # What ran for each stage that has a choice.
    outcomes: dict[Any, Any] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Call:
    visits: list[Visit] = field(default_factory=list)
    # The frames that ran eagerly and may have called custom ops.
    eager: list[Any] = field(default_factory=list)
    has_compiled: bool = False
    # Dynamo has never looked at the function.
    is_unread: bool = False
    # Why something that had been compiled was compiled again.
    recompilations: list[str] = field(default_factory=list)


class _Current(threading.local):
    call: Call | None = None
    visit: Visit | None = None


current = _Current()


def note_compilation(reason: str | None) -> None:
    if (call := current.call) is not None:
        # Once something new has been compiled, the rest of the call is new too.
        if reason is not None and not call.has_compiled:
            call.recompilations.append(reason)
        call.has_compiled = True

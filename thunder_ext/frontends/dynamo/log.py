"""What happened in one call of a compiled function, for `explain` and `last_traces`."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy

from ...ops.operator import Target
from ...reasons import Reason
from ...runtime.compiled import Compiled
from ...upstream.frames import Frame
from ...upstream.library import OpOverloadPacket
from .schedule import Schedule


@dataclass(eq=False, slots=True)
class Visit:
    """One run of a graph."""

    graph: Any
    schedule: Schedule
    # The ids of its arguments, by which a module's own tensors are known again.
    arguments: tuple[int, ...]
    # The value of each of its symbols.
    sizes: dict[sympy.Symbol, int] = field(default_factory=dict)
    # What ran for each stage that has a choice.
    outcomes: dict[Hashable, Compiled | Schedule | Visit] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Unseen:
    """Code that Dynamo left to eager PyTorch, and the custom ops that it names."""

    frame: Frame
    reason: Reason
    ops: Sequence[Target | OpOverloadPacket]


@dataclass(eq=False, slots=True)
class Call:
    visits: list[Visit] = field(default_factory=list)
    # The frames that ran eagerly and may have called custom ops.
    eager: list[Unseen] = field(default_factory=list)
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

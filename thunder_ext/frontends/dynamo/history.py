"""A call's log as the list of what ran, in order, and as one pair of traces."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...runtime.compiled import Compiled
from ...upstream import lines, nvfuser, traces
from ...upstream.traces import TraceCtx
from . import log
from .cuda_graphs import Segment
from .cutting import VIEW_OUTSIDE, Stretch
from .graph import Checkpoint, Site
from .ops import Op
from .schedule import Schedule


@dataclass(frozen=True, eq=False)
class Traced:
    stretch: Stretch
    compiled: Compiled
    # Each piece counts its regions from zero. These are their names in the whole call.
    names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpointed:
    op: Op
    visit: log.Visit
    legs: Sequence[Leg]


# An op stands for itself, run as it is.
Leg = Traced | Checkpointed | Op


def legs_of(call: log.Call) -> list[tuple[log.Visit, list[Leg]]]:
    found = [(visit, [*_legs(visit.schedule, visit)]) for visit in call.visits]
    traced = [leg for _, legs in found for leg in flattened(legs) if isinstance(leg, Traced)]
    series = [(leg, leg.compiled.forward_traces) for leg in traced]
    series += [(leg, leg.compiled.backward_traces) for leg in reversed(traced) if leg.compiled.backward_traces]
    numbers = itertools.count()
    for leg, own in series:
        renumbered: dict[str, str] = {}
        for name in (line.sym.name for line in own[-1].bound_symbols if lines.is_region(line)):
            # The parts of a long region share its number.
            if (stem := re.sub(r"_\d+$", "", name)) not in renumbered:
                renumbered[stem] = f"nvFusion{next(numbers)}" if len(traced) > 1 else stem
            leg.names[name] = renumbered[stem] + name.removeprefix(stem)
    return found


def _legs(schedule: Schedule, visit: log.Visit) -> Iterator[Leg]:
    for stage in schedule.stages:
        runner = getattr(stage.run, "inner", stage.run)
        outcome = visit.outcomes.get(runner) if isinstance(runner, (Site, Checkpoint)) else None
        if isinstance(runner, Segment):
            yield from _legs(runner.schedule, visit)
        elif isinstance(outcome, Schedule):
            yield from _legs(outcome, visit)
        elif isinstance(outcome, Compiled):
            assert isinstance(stage.part, Stretch)
            yield Traced(stage.part, outcome)
        elif isinstance(outcome, log.Visit):
            assert isinstance(stage.part, Op)
            yield Checkpointed(stage.part, outcome, [*_legs(outcome.schedule, outcome)])
        elif isinstance(stage.part, Op) and stage.part.reason != VIEW_OUTSIDE:
            yield stage.part


def flattened(legs: Sequence[Leg]) -> Iterator[Traced | Op]:
    for leg in legs:
        yield from flattened(leg.legs) if isinstance(leg, Checkpointed) else [leg]


def traces_of(call: log.Call) -> tuple[list[TraceCtx], list[TraceCtx]]:
    """The forward's and the backward's, from the first to the one that ran.

    For a call of several pieces these are two traces each, for reading, with the pieces' lines in a row.
    """
    legs = [leg for _, own in legs_of(call) for leg in flattened(own)]
    if len(legs) == 1 and isinstance(legs[0], Traced):
        return legs[0].compiled.forward_traces, legs[0].compiled.backward_traces
    forward = [_joined("computation", legs, index, is_backward=False) for index in (0, -1)]
    trains = any(isinstance(leg, Traced) and leg.compiled.backward_traces for leg in legs)
    return forward, [_joined("backward_fn", legs[::-1], index, is_backward=True) for index in (0, -1) if trains]


def _joined(name: str, legs: Sequence[Traced | Op], index: int, *, is_backward: bool) -> TraceCtx:
    found = []
    for leg in legs:
        if isinstance(leg, Op):
            if not is_backward:
                found.append(traces.comment(f"`{leg.name}` at {leg.source} runs as it is: {leg.reason}"))
        elif series := leg.compiled.backward_traces if is_backward else leg.compiled.forward_traces:
            found.append(traces.comment(f"A piece from {leg.stretch.ops[0].source} on, with variables of its own"))
            for line in (line for line in series[index].bound_symbols if not lines.is_plumbing(line)):
                found.append(nvfuser.renamed(line, leg.names[line.sym.name]) if line.sym.name in leg.names else line)
    return traces.for_reading(name, found, "The pieces of one call, joined by thunder_ext")

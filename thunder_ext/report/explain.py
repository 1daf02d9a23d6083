"""Reading a report off a function's traces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import ThunderExtError
from ..planning.call import Call, call_of
from ..regions.region import region_of
from ..upstream import compilation, nvfuser
from ..upstream.steps import BoundSymbol
from .model import CallReport, RegionReport, Report
from .plan import plan


def explain(fn: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Say which custom-op calls fuse, and why the others do not.

    `explain(fn, *args, **kwargs)` plans for CUDA; it needs no GPU and runs nothing. If `fn` is jitted, its executors
    and options are used. `explain(jitted)` describes that function's last call.
    """
    if args or kwargs or not compilation.is_jitted(fn):
        return _read(plan(fn, args, kwargs), "planned")
    simulated = any(map(nvfuser.is_simulated, compilation.jit_settings(fn)[1]["executors"]))
    return _read(fn, "simulated" if simulated else "ran")


def _read(jitted: Any, mode: str) -> Report:
    if (found := compilation.last_traces(jitted)) is None:
        raise ThunderExtError("This function has not been called yet. Call it first, or pass its arguments to explain.")
    forward, backward = found
    final = list(_lines(forward[-1].bound_symbols))
    # A cheap call can be repeated in a later region; its first place counts.
    places = {call_of(line): region for line, region in reversed(final)}
    calls = [call for line in forward[0].bound_symbols for call in _calls(line)]
    return Report(
        [_call_report(call, call in places, places.get(call)) for call in calls],
        _regions(forward[-1].bound_symbols),
        _regions(backward[-1].bound_symbols) if backward else [],
        mode,
    )


def _calls(line: BoundSymbol) -> list[Call]:
    call = call_of(line)
    return [call] if call is not None else [inner for sub in line.subsymbols for inner in _calls(sub)]


def _lines(lines: Sequence[BoundSymbol]) -> Iterator[tuple[BoundSymbol, BoundSymbol | None]]:
    """Each line, with the nvFuser region that holds it. A CUDA graph's line holds whole regions."""
    for line in lines:
        if line.sym.is_fusion and nvfuser.is_nvfuser(line.sym.executor):
            yield from ((sub, line) for sub in line.subsymbols)
        else:
            yield line, None
            yield from _lines(line.subsymbols)


def _call_report(call: Call, runs: bool, place: BoundSymbol | None) -> CallReport:
    reason = call.reason
    if reason is None and place is None:
        reason = "nvFuser's pass left it alone" if runs else "its result is never used, so it was removed"
    if place is not None and (region := region_of(place)) is not None:
        reason = region.failure
    op, gradient = call.invocation.op, call.gradient
    return CallReport(
        op=op.name,
        overload=op.overload,
        fused=reason is None,
        reason=reason,
        region=place.sym.name if place is not None and reason is None else None,
        source=call.source,
        backward=None if gradient is None else gradient.kind,
        backward_reason=call.backward_reason,
    )


def _regions(lines: Sequence[BoundSymbol]) -> list[RegionReport]:
    places = {place.sym.name: place for _, place in _lines(lines) if place is not None}
    return [RegionReport(name, tuple(sub.sym.name for sub in place.subsymbols)) for name, place in places.items()]

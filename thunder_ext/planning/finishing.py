"""What is done to a trace after Thunder has fused it."""

from __future__ import annotations

from collections.abc import Sequence

from ..partition import barriers
from ..runtime.region import in_parts, region_of, take_over, without_echoes
from ..upstream import compilation, nvfuser, steps, traces
from ..upstream.traces import TraceCtx
from . import stores
from .required import Requirement


def finish(trace: TraceCtx) -> TraceCtx:
    """While compiling: a forward or backward trace that Thunder has fused, with thunder_ext running its regions."""
    lines = [take_over(line) if nvfuser.is_stock_region(line) else line for line in trace.bound_symbols]
    lines = [traces.with_tensor_first(part) for line in lines for own in without_echoes(line) for part in in_parts(own)]
    if traces.is_backward_trace(trace):
        was_cut = len(lines) != len(trace.bound_symbols)
        if (unread := traces.backward_arguments(trace)) is not None:
            lines.insert(0, steps.Opaque("release", _release).bind(*unread, output=None))
        backward = traces.with_lines(trace, lines, "Regions run by thunder_ext")
        return traces.with_deletes(backward) if was_cut else backward
    for executor in compilation.executors():
        if isinstance(requirement := getattr(executor, "requirement", None), Requirement):
            requirement.check(lines)
    served = (traces.is_delete, steps.is_keep_in_forward, barriers.is_a_boundary)
    lines = [line for line in lines if not any(has_served(line) for has_served in served)]
    lines = stores.merge_stores(lines) if any(map(region_of, lines)) else lines
    return traces.with_deletes(traces.with_lines(trace, lines, "Regions run by thunder_ext"))


def _release(saved: Sequence[list[object]], cotangents: list[object]) -> None:
    saved[0].clear()
    cotangents.clear()

"""thunder_ext's passes over a trace: `plan` runs before Thunder's own, and `finish` after them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..config import Settings
from ..errors import UnsupportedCallError
from ..ops.operator import FunctionOperator
from ..regions import segments, stores
from ..regions.region import in_parts, region_of, take_over, without_echoes
from ..upstream import compilation, nvfuser, proxies, steps, traces
from ..upstream.steps import BoundSymbol
from ..upstream.traces import TraceCtx
from . import habits, launches, writes
from .audit import CallAudit
from .backward import attach_gradients
from .call import Call, call_of
from .flow import Flow
from .memory import Memory, Place, without_idle_copies
from .products import side_by_side
from .required import Requirement
from .rewrite import Rewriter
from .verdicts import judge


@dataclass(frozen=True)
class Planned:
    trace: TraceCtx
    # Which of its tensors need a gradient.
    flow: Flow
    # Whether it holds only for inputs that share memory as the given ones do.
    has_writes: bool


def plan(trace: TraceCtx, inputs: Mapping[str, Place]) -> Planned:
    """While compiling. `inputs` has the place in memory of each of the trace's tensors, by name."""
    memo: dict[Any, Any] = {}
    executor = next(filter(nvfuser.is_nvfuser, compilation.executors()), None)
    trains = compilation.builds_backward() and any(t.requires_grad for t in proxies.tensors(trace.args))
    lines = writes.separate_writes(trace.bound_symbols, trains)
    lines = without_idle_copies(lines, inputs) if trains else lines
    calls = [(line, call) for line in lines if (call := call_of(line)) is not None]
    derived = [(line, call) for line, call in calls if call.is_derived]
    for line in lines:
        for inner in filter(call_of, traces.primitives(line)):
            if all(inner is not own for own, _ in derived):
                judge(inner, executor, memo)
            if inner is not line:
                _refuse_hidden_effect(inner)
    memory_of = functools.cache(functools.partial(Memory, lines, inputs))
    # What a kernel computes depends on its tensors' strides, so these come last.
    if derived:
        for line, call in derived:
            _note_layouts(line, call, memory_of())
            judge(line, executor, memo)
        launches.review(lines, memory_of(), executor)
    habits.refuse_visible_overwrites(lines, memory_of)
    has_writes = any(map(writes.destinations, lines))
    runs_originals = trains or not all(call.fuses for _, call in calls)
    if has_writes or (executor is not None and calls and runs_originals):
        memory = memory_of()
        for line, call in calls:
            _note_layouts(line, call, memory)
    if has_writes:
        rewriter = Rewriter(memory, writes.plan_storages(lines, memory, trains), Flow(trains), executor)
        with traces.recording(trace, rewriter.lines):
            for line in lines:
                rewriter.add(line)
        lines = rewriter.lines
    planned: list[BoundSymbol] = []
    flow = Flow(trains)
    with traces.recording(trace, planned):
        # A fused result need not have the layout that a later `view` relied on in eager.
        attach_gradients([*map(traces.as_reshape, lines)], planned, flow, executor, memo)
    habits.refuse_constant_results(planned)
    launches.leave_out_the_unfused(planned)
    if (settings := Settings.current()).audits:
        for call in filter(None, (call_of(inner) for line in planned for inner in traces.primitives(line))):
            call.audit = CallAudit(call, is_strict=settings.strict) if call.fuses else None
    _protect(planned, trace, trains)
    planned = side_by_side(planned, is_patient=settings.tune)
    return Planned(traces.with_lines(trace, planned, "Planned by thunder_ext"), flow, has_writes)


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
    served = (traces.is_delete, steps.is_keep_in_forward, segments.is_a_boundary)
    lines = [line for line in lines if not any(has_served(line) for has_served in served)]
    lines = stores.merge_stores(lines) if any(map(region_of, lines)) else lines
    return traces.with_deletes(traces.with_lines(trace, lines, "Regions run by thunder_ext"))


def _release(saved: Sequence[list[Any]], cotangents: list[Any]) -> None:
    saved[0].clear()
    cotangents.clear()


def _refuse_hidden_effect(line: BoundSymbol) -> None:
    """For a call inside a Function that Thunder differentiates, where this pass cannot keep it in order."""
    if (call := call_of(line)) is not None and (call.invocation.mutated or call.invocation.op.has_effect):
        raise UnsupportedCallError(
            f"{call.description} writes in place or has a side effect, and is called inside an autograd.Function "
            "that needs a gradient. Register that Function class itself, or run under torch.no_grad()."
        )


def _note_layouts(line: BoundSymbol, call: Call, memory: Memory) -> None:
    places = [memory[tensor] for tensor in (*call.tensor_arguments(line.args), *traces.tensor_outputs(line))]
    call.layouts = [place.layout if place.known else None for place in places]


def _keep_random_numbers(lines: Sequence[BoundSymbol]) -> None:
    """Under a checkpoint Thunder would draw them again for the backward, and get others."""
    for line in filter(traces.draws_random_numbers, lines):
        for output in line.flat_proxy_outs:
            proxies.set_recomputed(output, False)
        _keep_random_numbers(line.subsymbols)


def _protect(lines: list[BoundSymbol], trace: TraceCtx, trains: bool) -> None:
    """Make every original op run once, in order and in the forward."""
    reorders = compilation.option("fusion_type", "Choose the type of fusion to use") not in (None, "consecutive")
    for index, line in enumerate(lines):
        if (call := call_of(line)) is None:
            continue
        # Binding it anew gives it the tags of its verdict.
        lines[index] = line = line.from_bsym()
        if call.lowered is not None:
            if call.lowered.is_costly:
                steps.mark_costly(line)
            continue
        # A Function may overwrite an input without saying so.
        call.barrier |= reorders or isinstance(call.invocation.op, FunctionOperator)
    effects: Sequence[BoundSymbol] = [line for line in lines if steps.is_effect(line)]
    for line in lines:
        if (step := steps.step_of(line)) is not None and (step.barrier or steps.is_effect(line)):
            for output in line.flat_proxy_outs:
                proxies.set_recomputed(output, False)
    _keep_random_numbers(lines)
    if trains and effects:
        tokens = [line.flat_proxy_outs[-1] for line in effects]
        lines.insert(-1, steps.keep_in_forward(tokens, proxies.tensors(trace.args)[0]))
    if any(step.barrier for step in filter(None, map(steps.step_of, lines))):
        segments.respect_barriers()
